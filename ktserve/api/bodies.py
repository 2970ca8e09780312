"""Reading request bodies. Unknown fields are ignored."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar, get_type_hints

import pydantic
from fastapi import APIRouter, Request, Response

from ktserve.api.service import Service
from ktserve.chat.arguments import parse_json
from ktserve.chat.tokenizer import well_formed
from ktserve.errors import RequestError, one_line

MOST_BODY_BYTES = 32 << 20
MOST_DEPTH = 100
_SMALL_BODY = 1 << 14

Handler = TypeVar("Handler", bound=Callable[[Service, Any], Awaitable[Response]])

# The bodies of all routes, for the OpenAPI document.
SCHEMAS: list[type["Body"]] = []


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(allow_inf_nan=False)


class Part(Body):
    type: str = "text"
    text: str = ""


class TooLargeError(RequestError):
    """The body is over the limit."""


def text_of(content: str | Iterable[Part] | None, parameter: str = "messages") -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = list(content)
    for part in parts:
        if part.type not in ("text", "input_text", "output_text", "refusal"):
            kind = "images" if "image" in part.type else f"{part.type[:40]!r} parts"
            raise RequestError(
                f"this server reads only text, so {kind} cannot be served", parameter
            )
    return "\n".join(part.text for part in parts)


def post(router: APIRouter, path: str) -> Callable[[Handler], Handler]:
    """Routes to handler(service, body). The body is JSON, whatever its content type says."""

    def add(handler: Handler) -> Handler:
        schema = get_type_hints(handler)["body"]

        async def route(request: Request) -> Response:
            service = request.app.state.service
            service.check_ready()
            data = await read_bytes(request)
            if len(data) < _SMALL_BODY:
                return await handler(service, _parse(data, schema))
            return await handler(service, await asyncio.to_thread(_parse, data, schema))

        SCHEMAS.append(schema)
        reference = {"schema": {"$ref": f"#/components/schemas/{schema.__name__}"}}
        described = {"requestBody": {"required": True, "content": {"application/json": reference}}}
        router.add_api_route(
            path, route, methods=["POST"], name=handler.__name__, openapi_extra=described
        )
        return handler

    return add


async def read_bytes(request: Request) -> bytearray:
    too_large = TooLargeError(f"the body is over the limit of {MOST_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MOST_BODY_BYTES:
            raise too_large
    return data


def _parse(data: bytearray, schema: type[Body]) -> Body:
    try:
        return schema.model_validate(_cleaned(parse_json(data), 0))
    except pydantic.ValidationError as error:
        first = max(error.errors(), key=lambda each: len(each["loc"]))
        path = [str(part)[:40] for part in first["loc"]]
        message = f"{'.'.join(path) or 'the body'}: {first['msg']}"
        raise RequestError(message, path[0] if path else None) from error
    except RecursionError as error:
        raise RequestError(f"the body is nested more than {MOST_DEPTH} deep") from error
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {one_line(error)}") from error


def _cleaned(value: Any, depth: int) -> Any:
    if depth > MOST_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {well_formed(key): _cleaned(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_cleaned(item, depth + 1) for item in value]
    return well_formed(value) if isinstance(value, str) else value
