"""Ollama's routes."""

import asyncio
import contextlib
import datetime
import hashlib
from collections.abc import AsyncGenerator, Callable
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from ktserve.api.bodies import Body, post
from ktserve.api.exchange import Deferred, Stream, json_response, to_json
from ktserve.api.openai.chat import ChatMessage, ChatTool
from ktserve.api.service import Service
from ktserve.chat.arguments import as_object
from ktserve.chat.conversation import Conversation, Message, ToolCall
from ktserve.chat.events import Reasoning, Text
from ktserve.chat.generation import Completion, Generation
from ktserve.chat.grammar import schema_grammar
from ktserve.chat.options import Options
from ktserve.chat.prompts import Prompt
from ktserve.errors import EngineError, RequestError

router = APIRouter()

# Clients choose features by this: it is the Ollama release whose routes these follow.
_PROTOCOL_VERSION = "0.9.0"

# Writes a route's own fields from text, reasoning and calls.
Fields = Callable[[str, str, list[ToolCall]], dict[str, Any]]


class OllamaOptions(Body):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    num_predict: int | None = None
    stop: list[str] | None = None

    def translated(self) -> Options:
        given = self.model_dump(exclude_none=True)
        limit, penalty = given.pop("num_predict", -1), given.pop("repeat_penalty", None)
        return Options(
            max_tokens=limit if limit >= 0 else None, repetition_penalty=penalty, **given
        )


class OllamaBody(Body):
    stream: bool | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | str | None = None
    options: OllamaOptions | None = None

    def answer_schema(self) -> dict[str, Any] | None:
        return (
            self.format
            if isinstance(self.format, dict)
            else {"type": "object"}
            if self.format
            else None
        )

    def sampling(self) -> Options:
        return (self.options or OllamaOptions()).translated()

    def conversation(self, messages: list[Message]) -> Conversation:
        conversation = Conversation(messages=messages, schema=self.answer_schema())
        if isinstance(self.think, str):
            conversation.set_effort(self.think)
        else:
            conversation.thinking = self.think
        return conversation


def _refuse_images(images: list[Any] | None) -> None:
    if images:
        raise RequestError("this server reads only text, so images cannot be served", "images")


class OllamaMessage(ChatMessage):
    thinking: str | None = None
    tool_name: str | None = None
    images: list[Any] | None = None

    def translated(self) -> Message:
        _refuse_images(self.images)
        message = super().translated()
        message.reasoning = self.thinking or message.reasoning
        message.call_id = message.call_id or self.tool_name or ""
        return message


class OllamaChatBody(OllamaBody):
    messages: list[OllamaMessage] | None = None
    tools: list[ChatTool] | None = None


class GenerateBody(OllamaBody):
    prompt: str | None = None
    system: str | None = None
    raw: bool | None = None
    images: list[Any] | None = None


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat()


def _totals(done: Completion) -> dict[str, Any]:
    prefill, decode = int(done.prefill_seconds * 1e9), int(done.decode_seconds * 1e9)
    return {
        "done_reason": "length" if done.finish_reason == "length" else "stop",
        "total_duration": prefill + decode,
        "load_duration": 0,
        "prompt_eval_count": done.prompt_tokens,
        "prompt_eval_duration": prefill,
        "eval_count": len(done.tokens),
        "eval_duration": decode,
    }


def _reply(
    service: Service, body: OllamaBody, generation: Generation | None, fields: Fields
) -> Response:
    def piece(text: str, reasoning: str, calls: list[ToolCall], done: bool) -> dict[str, Any]:
        heading = {"model": service.model_name, "created_at": _now(), "done": done}
        return heading | fields(text, reasoning, calls)

    # A request with no prompt asks for the model to be loaded.
    if generation is None:
        return json_response(piece("", "", [], True) | {"done_reason": "load"})
    done = generation.completion

    async def whole() -> dict[str, Any]:
        await service.finish(generation)
        return piece(done.text, done.reasoning, done.calls, True) | _totals(done)

    async def lines() -> AsyncGenerator[str, None]:
        try:
            async with contextlib.aclosing(service.stream(generation)) as stream:
                async for _, events in stream:
                    text = "".join(each.text for each in events if isinstance(each, Text))
                    thought = "".join(each.text for each in events if isinstance(each, Reasoning))
                    # This protocol has no partial calls.
                    calls = done.calls if done.finish_reason else []
                    if text or thought or calls:
                        yield to_json(piece(text, thought, calls, False)) + "\n"
            yield to_json(piece("", "", [], True) | _totals(done)) + "\n"
        except EngineError as error:
            yield to_json({"error": str(error)}) + "\n"

    if body.stream is False:
        return Deferred(whole)
    return Stream(lines(), lambda: to_json(piece("", "", [], False)) + "\n", "application/x-ndjson")


@post(router, "/api/chat")
async def ollama_chat(service: Service, body: OllamaChatBody) -> Response:
    def fields(text: str, reasoning: str, calls: list[ToolCall]) -> dict[str, Any]:
        functions = [
            {"function": {"name": c.name, "arguments": as_object(c.arguments)}} for c in calls
        ]
        more = {"thinking": reasoning, "tool_calls": functions}
        return {
            "message": {"role": "assistant", "content": text} | {k: v for k, v in more.items() if v}
        }

    conversation = body.conversation([message.translated() for message in body.messages or []])
    conversation.tools = [tool.translated() for tool in body.tools or []]
    generation = await service.start(conversation, body.sampling()) if body.messages else None
    return _reply(service, body, generation, fields)


@post(router, "/api/generate")
async def generate(service: Service, body: GenerateBody) -> Response:
    def fields(text: str, reasoning: str, _: list[ToolCall]) -> dict[str, Any]:
        return {"response": text} | ({"thinking": reasoning} if reasoning else {})

    def start(text: str) -> Generation:
        prompts, schema = service.prompts, body.answer_schema()
        if body.raw or not prompts.tokenizer.template:
            prompt = Prompt(
                prompts.encode(text), None if schema is None else schema_grammar(schema)
            )
        else:
            system = [Message("system", body.system)] if body.system else []
            prompt = prompts.from_conversation(body.conversation([*system, Message("user", text)]))
        return prompts.start(prompt, body.sampling())

    _refuse_images(body.images)
    service.check_room(1)
    generation = await asyncio.to_thread(start, body.prompt) if body.prompt else None
    return _reply(service, body, generation, fields)


def _description(service: Service) -> dict[str, Any]:
    service.check_ready()
    limits, started = (
        service.prompts.limits,
        datetime.datetime.fromtimestamp(service.started_at, datetime.UTC),
    )
    kind = "gguf" if service.settings.gguf_path else "safetensors"
    details = {"format": kind, "family": limits.family, "families": [limits.family]}
    return {"modified_at": started.isoformat(), "details": details}


@router.get("/api/tags")
async def tags(request: Request) -> Response:
    service = request.app.state.service
    name, description = service.model_name, _description(service)
    identity = {"name": name, "model": name, "digest": hashlib.sha256(name.encode()).hexdigest()}
    return json_response(
        {"models": [identity | description | {"size": service.prompts.limits.weight_bytes}]}
    )


@post(router, "/api/show")
async def show(service: Service, body: Body) -> Response:
    limits, template = service.prompts.limits, service.prompts.tokenizer.template
    facts = {
        "general.architecture": limits.family,
        f"{limits.family}.context_length": limits.context_tokens,
    }
    thinks = template and template.format.thinking_closes in template.source
    abilities = ["completion", *["tools"] * bool(template), *["thinking"] * bool(thinks)]
    more = {
        "model_info": facts,
        "capabilities": abilities,
        "template": template.source if template else "",
    }
    return json_response(_description(service) | more)


@router.get("/api/version")
async def version() -> Response:
    return json_response({"version": _PROTOCOL_VERSION})
