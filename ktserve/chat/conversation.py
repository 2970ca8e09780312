"""A conversation, as every protocol hands it over."""

import uuid
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class ToolCall:
    name: str
    arguments: str = ""  # JSON, unless the model was cut short.
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")


@dataclass
class Message:
    role: str  # system, developer, user, assistant or tool
    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""  # The call that a tool's message answers.


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None

    def for_template(self) -> dict[str, Any]:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(kw_only=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None
    parallel_calls: bool = True
    schema: dict[str, Any] | None = None  # The JSON schema that the answer has to follow.
    thinking: bool | None = None
    template_options: dict[str, Any] = field(default_factory=dict)

    def set_effort(self, effort: str | None) -> None:
        """Most templates only switch reasoning on or off. Those that grade it get the word too."""
        if effort:
            self.thinking = effort not in ("none", "minimal")
            self.template_options = {
                "reasoning_effort": effort if self.thinking else "low"
            } | self.template_options
