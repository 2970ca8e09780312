"""OpenAI's /v1/chat/completions."""

import asyncio
import json
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from ktserve.api.bodies import Body, Part, post, text_of
from ktserve.api.openai.choices import ChoicesBody, reply
from ktserve.api.service import Service
from ktserve.chat.conversation import Conversation, Message, Tool, ToolCall
from ktserve.chat.events import Arguments, CallStart, Event, Reasoning
from ktserve.chat.generation import Generation
from ktserve.chat.tokenizer import Tokenizer

router = APIRouter()


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] | None = None


class ChatCall(Body):
    id: str | None = None
    function: CalledFunction

    def translated(self) -> ToolCall:
        arguments = self.function.arguments or ""
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return ToolCall(self.function.name, text, self.id or self.function.name)


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ChatCall] | None = None
    tool_call_id: str | None = None

    def translated(self) -> Message:
        reasoning = self.reasoning_content or self.reasoning or ""
        calls = [call.translated() for call in self.tool_calls or []]
        return Message(self.role, text_of(self.content), reasoning, calls, self.tool_call_id or "")


class Function(Body):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ChatTool(Body):
    function: Function

    def translated(self) -> Tool:
        return Tool(self.function.name, self.function.description or "", self.function.parameters)


class ChatBody(ChoicesBody):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChatTool | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def conversation(self) -> Conversation:
        choice = self.tool_choice or "auto"
        conversation = Conversation(
            messages=[message.translated() for message in self.messages],
            tools=[tool.translated() for tool in self.tools or []],
            tool_choice="required" if isinstance(choice, ChatTool) else choice,
            required_tool=choice.function.name if isinstance(choice, ChatTool) else None,
            parallel_calls=self.parallel_tool_calls is not False,
            schema=self.response_format.translated() if self.response_format else None,
            template_options=self.chat_template_kwargs or {},
        )
        conversation.set_effort(self.reasoning_effort)
        return conversation


def _call(call: ToolCall, arguments: str) -> dict[str, Any]:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


class _Writer:
    def __init__(self, generation: Generation, tokenizer: Tokenizer) -> None:
        self.generation, self._tokenizer = generation, tokenizer
        self._started = False
        self._calls_sent = self._tokens_sent = 0

    def whole(self) -> dict[str, Any]:
        done = self.generation.completion
        message: dict[str, Any] = {
            "role": "assistant",
            "content": done.text or (None if done.calls else ""),
        }
        if done.reasoning:
            message["reasoning_content"] = done.reasoning
        if done.calls:
            message["tool_calls"] = [_call(call, call.arguments) for call in done.calls]
        return {"message": message} | self._logprobs()

    def piece(self, events: list[Event]) -> dict[str, Any] | None:
        # The role goes with the first token: harnesses time the first chunk that they get.
        delta: dict[str, Any] = {} if self._started else {"role": "assistant", "content": ""}
        calls: list[dict[str, Any]] = []
        self._started = True
        for each in events:
            if isinstance(each, CallStart):
                call = self.generation.completion.calls[self._calls_sent]
                calls.append({"index": self._calls_sent} | _call(call, ""))
                self._calls_sent += 1
            elif isinstance(each, Arguments):
                calls = calls or [{"index": self._calls_sent - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += each.text
            else:
                key = "reasoning_content" if isinstance(each, Reasoning) else "content"
                delta[key] = delta.get(key, "") + each.text
        delta |= {"tool_calls": calls} if calls else {}
        logprobs = self._logprobs()
        return {"delta": delta} | logprobs if delta or logprobs else None

    def nothing(self) -> dict[str, Any]:
        return {"delta": {}}

    def _logprobs(self) -> dict[str, Any]:
        def entry(token: int, value: float) -> dict[str, Any]:
            text = self._tokenizer.spell(token)
            # A token that is part of a character has no text to take its bytes from.
            return {
                "token": text,
                "logprob": value,
                "bytes": None if "\ufffd" in text else list(text.encode()),
            }

        done, first = self.generation.completion, self._tokens_sent
        self._tokens_sent = len(done.logprobs)
        content = [
            entry(token, score.chosen) | {"top_logprobs": [entry(*pair) for pair in score.top]}
            for token, score in zip(done.tokens[first:], done.logprobs[first:], strict=False)
        ]
        return {"logprobs": {"content": content}} if content else {}


@post(router, "/v1/chat/completions")
async def chat(service: Service, body: ChatBody) -> Response:
    def prepare() -> list[_Writer]:
        prompts = service.prompts
        prompt = prompts.from_conversation(body.conversation())
        top = (body.top_logprobs or 0) if body.logprobs else None
        started = (prompts.start(prompt, body.options(n, logprobs=top)) for n in range(body.n or 1))
        return [_Writer(generation, prompts.tokenizer) for generation in started]

    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return reply(service, body, kind, await asyncio.to_thread(prepare))
