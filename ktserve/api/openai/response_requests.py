"""The request of OpenAI's /v1/responses. Nothing is stored, so `input` has the whole history."""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from ktserve.api.bodies import Body, Part, text_of
from ktserve.api.openai.choices import ResponseFormat
from ktserve.chat.conversation import Conversation, Message, Tool, ToolCall
from ktserve.chat.options import Options
from ktserve.errors import RequestError

# A custom tool takes free text. The model sees it as a function with this one argument.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ResponseTool(Body):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    format: dict[str, Any] | None = None
    tools: list["ResponseTool"] | None = None


class Offered(NamedTuple):
    tool: Tool
    name: str
    namespace: str | None
    is_custom: bool


def _flatten(tools: list[ResponseTool], namespace: str | None = None) -> Iterator[Offered]:
    """Tools that OpenAI's own servers would run, such as web search, are left out."""
    for tool in tools:
        if tool.type == "namespace":
            yield from _flatten(tool.tools or [], tool.name)
        elif tool.type in ("function", "custom"):
            custom, description = tool.type == "custom", tool.description or ""
            if grammar := (tool.format or {}).get("definition"):
                description += f"\nThe input follows this grammar:\n{grammar}"
            flat = Tool(
                _flat_name(namespace, tool.name),
                description,
                _FREE_TEXT if custom else tool.parameters,
            )
            yield Offered(flat, tool.name, namespace, custom)


class Item(Body):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Any = ""
    input: str = ""
    output: str | list[Part] | dict[str, Any] | None = None
    tools: list[ResponseTool] | None = None

    def add_to(self, messages: list[Message]) -> None:
        """A turn's reasoning, text and calls are separate items, and become one message."""

        def own_turn(is_new: bool = False) -> Message:
            if is_new or not messages or messages[-1].role != "assistant":
                messages.append(Message("assistant"))
            return messages[-1]

        spoken = bool(messages and (messages[-1].content or messages[-1].calls))
        if self.type in (None, "message") and self.role != "assistant":
            messages.append(Message(self.role, text_of(self.content, "input")))
        elif self.type in (None, "message"):
            own_turn(spoken).content = text_of(self.content, "input")
        elif self.type == "reasoning":
            parts = self.content or self.summary or ""
            own_turn(spoken).reasoning += (
                parts if isinstance(parts, str) else "".join(p.text for p in parts)
            )
        elif self.type in ("function_call", "custom_tool_call"):
            arguments = {"input": self.input} if self.type == "custom_tool_call" else self.arguments
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            own_turn().calls.append(
                ToolCall(_flat_name(self.namespace, self.name), text, self.call_id)
            )
        elif self.type in ("function_call_output", "custom_tool_call_output"):
            messages.append(Message("tool", self._output_text(), call_id=self.call_id))
        elif self.type == "item_reference":
            raise RequestError("items are not stored; send them whole", "input")

    def _output_text(self) -> str:
        if isinstance(self.output, list):
            # Refusing an image here would end the agent's run for good, as it resends its history.
            return "\n".join(
                p.text or f"[{p.type} left out: this model reads only text]" for p in self.output
            )
        return json.dumps(self.output) if isinstance(self.output, dict) else self.output or ""


class Effort(Body):
    effort: str | None = None


class TextOptions(Body):
    format: ResponseFormat | None = None


class ResponsesBody(Body):
    input: str | list[Item]
    instructions: str | None = None
    tools: list[ResponseTool] | None = None
    additional_tools: list[ResponseTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponseTool | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Effort | None = None
    text: TextOptions | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool | None = None
    previous_response_id: str | None = None

    def _items(self) -> list[Item]:
        return [Item(content=self.input)] if isinstance(self.input, str) else self.input

    def offered(self) -> dict[str, Offered]:
        lists = [self.tools, self.additional_tools, *(item.tools for item in self._items())]
        return {each.tool.name: each for tools in lists for each in _flatten(tools or [])}

    def conversation(self) -> Conversation:
        if self.previous_response_id:
            reason = "responses are not stored; send the whole history in input"
            raise RequestError(reason, "previous_response_id")
        messages = [Message("system", self.instructions)] if self.instructions else []
        for item in self._items():
            item.add_to(messages)
        choice = self.tool_choice or "auto"
        conversation = Conversation(
            messages=messages,
            tools=[each.tool for each in self.offered().values()],
            tool_choice="required" if isinstance(choice, ResponseTool) else choice,
            required_tool=choice.name if isinstance(choice, ResponseTool) else None,
            parallel_calls=self.parallel_tool_calls is not False,
            schema=self.text.format.translated() if self.text and self.text.format else None,
        )
        conversation.set_effort(self.reasoning.effort if self.reasoning else None)
        return conversation

    def options(self) -> Options:
        return Options(
            max_tokens=self.max_output_tokens, temperature=self.temperature, top_p=self.top_p
        )
