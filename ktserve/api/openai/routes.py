"""OpenAI's chat, completion and model routes."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter, Request, Response

from ktserve.api.exchange import EventStream, json_response, read_body, to_json, while_connected
from ktserve.api.openai.bodies import ChatBody, CompletionBody, GenerationBody
from ktserve.api.service import Service
from ktserve.chat.generation import Completion, Generation
from ktserve.errors import EngineError, RequestError

router = APIRouter(prefix="/v1")


def error_body(error: Exception, status: int) -> dict[str, Any]:
    detail = error if isinstance(error, RequestError) else RequestError("")
    kind = "invalid_request_error" if status < 500 else "server_error"
    fields = {"message": str(error), "type": kind, "param": detail.parameter, "code": detail.code}
    return {"error": fields}


def _model_card(service: Service) -> dict[str, Any]:
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "ktserve",
        "max_model_len": service.generations.limits.context_tokens,
    }


@router.get("/models")
async def list_models(request: Request) -> Response:
    return json_response({"object": "list", "data": [_model_card(request.app.state.service)]})


@router.get("/models/{_name:path}")
async def show_model(request: Request) -> Response:
    return json_response(_model_card(request.app.state.service))


@router.post("/chat/completions")
async def chat(request: Request) -> Response:
    generations = request.app.state.service.generations
    body = await read_body(request, ChatBody)

    def prepare() -> Generation:
        options, tokenizer = body.options(), generations.tokenizer
        text = tokenizer.render([message.for_template() for message in body.messages])
        return generations.start(tokenizer.encode(text, add_special_tokens=False), options)

    return await _Reply(request, body, await asyncio.to_thread(prepare)).response()


@router.post("/completions")
async def complete(request: Request) -> Response:
    generations = request.app.state.service.generations
    body = await read_body(request, CompletionBody)

    def prepare() -> Generation:
        options, prompt = body.options(), body.prompt
        tokens = generations.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        return generations.start(tokens, options)

    return await _Reply(request, body, await asyncio.to_thread(prepare)).response()


def _usage(completion: Completion) -> dict[str, Any]:
    return {
        "prompt_tokens": completion.prompt_tokens,
        "completion_tokens": len(completion.tokens),
        "total_tokens": completion.prompt_tokens + len(completion.tokens),
        "prompt_tokens_details": {"cached_tokens": completion.cached_tokens},
    }


class _Reply:
    def __init__(self, request: Request, body: GenerationBody, generation: Generation) -> None:
        self._request = request
        self._service: Service = request.app.state.service
        self._body = body
        self._generation = generation
        self._is_chat = isinstance(body, ChatBody)
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._heading = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": self._service.model_name,
        }

    async def response(self) -> Response:
        if self._body.stream:
            return EventStream(self._events())
        return json_response(await while_connected(self._request.receive, self._whole()))

    async def _whole(self) -> dict[str, Any]:
        async for _ in self._service.stream(self._generation):
            pass
        completion = self._generation.completion
        choice = self._choice(completion.text, completion.finish_reason, with_role=True)
        return self._heading | {"choices": [choice], "usage": _usage(completion)}

    async def _events(self) -> AsyncGenerator[str, None]:
        def event(**fields: Any) -> str:
            return f"data: {to_json(self._heading | fields)}\n\n"

        completion = self._generation.completion
        try:
            async with contextlib.aclosing(self._service.stream(self._generation)) as texts:
                async for text in texts:
                    # The role goes with the first token: harnesses time the first chunk they get.
                    first = len(completion.tokens) == 1
                    if text or first:
                        yield event(choices=[self._choice(text, None, with_role=first)])
            yield event(choices=[self._choice("", completion.finish_reason, with_role=False)])
            if self._body.stream_options and self._body.stream_options.include_usage:
                yield event(choices=[], usage=_usage(completion))
        except EngineError as error:
            yield f"data: {to_json(error_body(error, 500))}\n\n"
        yield "data: [DONE]\n\n"

    def _choice(self, text: str, finish_reason: str | None, with_role: bool) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": 0, "logprobs": None, "finish_reason": finish_reason}
        if not self._is_chat:
            return choice | {"text": text}
        message = {"role": "assistant"} if with_role else {}
        if text or with_role:
            message["content"] = text
        return choice | {"delta" if self._body.stream else "message": message}
