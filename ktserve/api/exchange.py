"""Reading request bodies, and writing responses that stop when their client leaves."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Awaitable, Coroutine
from typing import Any, TypeVar

import pydantic
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ktserve.errors import RequestError, one_line

MOST_BODY_BYTES = 32 << 20

Body = TypeVar("Body", bound=pydantic.BaseModel)
Value = TypeVar("Value")


async def read_body(request: Request, schema: type[Body]) -> Body:
    """Takes the body as JSON whatever its content type says."""
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MOST_BODY_BYTES:
            raise RequestError(f"the body is over the limit of {MOST_BODY_BYTES >> 20} MiB")
    try:
        return schema.model_validate(json.loads(data))
    except pydantic.ValidationError as error:
        first = max(error.errors(), key=lambda each: len(each["loc"]))
        path = [str(part) for part in first["loc"]]
        message = f"{'.'.join(path) or 'the body'}: {first['msg']}"
        raise RequestError(message, path[0] if path else None) from error
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {one_line(error)}") from error


def to_json(value: Any) -> str:
    # ASCII only: some clients split events at U+2028, U+2029 and U+0085.
    return json.dumps(value, separators=(",", ":"))


def json_response(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


async def while_connected(receive: Receive, work: Coroutine[Any, Any, Value]) -> Value:
    """Cancels `work` and raises ClientDisconnect if the client leaves first."""

    async def disconnected() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(disconnected())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


class EventStream(Response):
    """Server-sent events. Starlette's stream would notice a disconnect only on its next write."""

    def __init__(self, events: AsyncGenerator[str, None]) -> None:
        self._events = events
        self.status_code = 200
        self.background = None
        self.media_type = "text/event-stream"
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(ClientDisconnect):
            await while_connected(receive, self._write(send))

    async def _write(self, send: Send) -> None:
        def send_body(text: str, more: bool) -> Awaitable[None]:
            return send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async with contextlib.aclosing(self._events) as events:
            async for event in events:
                await send_body(event, more=True)
        await send_body("", more=False)
