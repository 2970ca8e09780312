"""Renders a conversation with a model's chat template, in the shape that the template needs."""

import datetime
import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from ktserve.chat.arguments import as_object
from ktserve.chat.conversation import Conversation, Message, Tool
from ktserve.chat.reply_format import format_for
from ktserve.errors import RequestError, StartupError, one_line

# transformers' tags for training masks, which write nothing.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    """Templates are other people's programs, so they run in Jinja's sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        # Not the immutable sandbox: some templates append to lists, and all get their own data.
        sandbox = jinja2.sandbox.SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters |= {"tojson": _to_json, "from_json": json.loads}
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
        plain = _GENERATION_TAG.sub(
            lambda m: f"{m[1]}{'endif' if m[2] else 'if true'}{m[3]}", source
        )
        try:
            self._template = sandbox.from_string(plain, globals=dict(special_tokens))
        except jinja2.TemplateError as error:
            raise StartupError(f"the chat template is damaged: {one_line(error)}") from error
        self.source, self.format = source, format_for(source)
        probe = [Message("system", "S"), Message("user", "U")]
        self._has_system_role = self._try(probe, [], {}) is not None
        self._lists_tools = "probed" in (self._try(probe[1:], [Tool("probed")], {}) or "")

    def render(self, conversation: Conversation) -> str:
        tools = conversation.tools
        options = dict(conversation.template_options)
        choices = (options.get("enable_thinking"), options.get("thinking"), conversation.thinking)
        if (thinking := next((c for c in choices if isinstance(c, bool)), None)) is not None:
            options |= {"enable_thinking": thinking, "thinking": thinking}
        messages = self._arrange(conversation.messages, [] if self._lists_tools else tools)
        try:
            return self._render(messages, tools, options)
        # A template fails on messages that it does not expect in any way at all.
        except Exception as error:
            raise RequestError(
                f"the model's chat template refused the messages: {one_line(error)}", "messages"
            ) from error

    def _try(self, *arguments: Any) -> str | None:
        try:
            return self._render(*arguments)
        except Exception:
            return None

    def _render(self, messages: list[Message], tools: list[Tool], options: dict[str, Any]) -> str:
        given = {"messages": self._as_dicts(messages), "documents": None} | {
            "tools": [tool.for_template() for tool in tools] or None
        }
        return self._template.render({"add_generation_prompt": True} | options | given)

    def _arrange(self, messages: list[Message], unlisted: list[Tool]) -> list[Message]:
        """One system message at most, first. Moving later ones up would change a cached prefix."""
        leading = list(itertools.takewhile(lambda m: m.role in ("system", "developer"), messages))
        system = [message.content for message in leading]
        if unlisted:
            listing = "\n".join(_to_json(tool.for_template()["function"]) for tool in unlisted)
            system.append(
                f"You can call these tools:\n{listing}\n\nTo call one, write this, with its "
                f"arguments as a JSON object:\n{self.format.example}"
            )
        role = "system" if self._has_system_role else "user"
        arranged = [Message(role, "\n\n".join(system))] if system else []
        recast = bool(system)
        for message in messages[len(leading) :]:
            role = {"system": "user", "developer": "user", "tool": self.format.tool_role}.get(
                message.role, message.role
            )
            # Some templates insist that the turns alternate.
            if (
                role == "user"
                and arranged
                and arranged[-1].role == role
                and (recast or role != message.role)
            ):
                arranged[-1].content += "\n\n" + message.content
            else:
                arranged.append(replace(message, role=role))
            recast = role != message.role
        return arranged

    def _as_dicts(self, messages: list[Message]) -> list[dict[str, Any]]:
        form, numbers, dicts = self.format, itertools.count(), []
        answered: dict[str, dict[str, str]] = {}
        for message in messages:
            entry: dict[str, Any] = {"role": message.role, "content": message.content}
            if message.reasoning:
                entry[form.reasoning_key] = message.reasoning
                # Harmony has one place for the words before a call.
                if message.calls and form.reasoning_key == "thinking":
                    entry |= {
                        "thinking": f"{message.reasoning}\n{message.content}".strip(),
                        "content": "",
                    }
            if message.role == "tool":
                entry |= answered.get(message.call_id, {"tool_call_id": message.call_id})
            functions, calls = [], []
            for call in message.calls:
                arguments = as_object(call.arguments)
                functions.append({"name": call.name, "arguments": arguments})
                own_id = form.history_id and form.history_id.format(
                    name=call.name, number=next(numbers)
                )
                answered[call.id] = {"tool_call_id": own_id or call.id, "name": call.name}
                text = {"arguments": _to_json(arguments)} if form.arguments_as_text else {}
                calls.append(
                    {"id": own_id or call.id, "type": "function", "function": functions[-1] | text}
                )
            if calls and form.written_calls:
                entry["content"] += form.written_calls.format(calls=_to_json(functions))
            elif calls:
                entry["tool_calls"] = calls
            dicts.append(entry)
        return dicts
