"""Splits a model's text into reasoning, answer and tool calls, wherever the text is cut."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from ktserve.chat.arguments import ANY_BUT_TEXT, allowed_types, typed_value
from ktserve.chat.events import Arguments, CallStart, Event, Reasoning, Text
from ktserve.chat.reply_format import Parameter, ReplyFormat
from ktserve.chat.scanner import Reading, Scanner


class _Trimmed:
    """Passes text on without the white space that touches a marker."""

    def __init__(self, emit: Callable[[str], None], after_marker: bool) -> None:
        self._emit, self._after_marker = emit, after_marker
        self.held = ""
        self.is_blank = True

    def __call__(self, text: str) -> None:
        text = self.held + (text.lstrip() if self.is_blank and self._after_marker else text)
        if kept := text.rstrip():
            self.is_blank = False
            self._emit(kept)
        self.held = text[len(kept) :]


class ReplyParser:
    """`tools` maps names to parameter schemas. Without any, a call is just text.

    With `forced`, whatever follows the reasoning is a JSON list of calls.
    """

    def __init__(
        self, form: ReplyFormat, tools: Mapping[str, Any], thinking: bool, forced: bool = False
    ) -> None:
        self._form, self._tools, self._forced = form, tools, forced
        self._opens = form.call_opens if tools else []
        self._scanner = Scanner()
        self._events: list[Event] = []
        self._reading = self._reply(thinking)

    def push(self, text: str, last: bool = False) -> list[Event]:
        self._scanner.text += text
        self._scanner.ended = last
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _emit(self, kind: Callable[[str], Event]) -> Callable[[str], None]:
        return lambda text: self._events.append(kind(text)) if text else None

    def _reply(self, thinking: bool) -> Reading[None]:
        form = self._form
        others = [m for m in form.ignored if self._tools or "call" not in m] + self._opens
        marker: str | None = form.thinking_opens if thinking else ""
        # Reasoning can only come first: later on, its marker is something the model is quoting.
        may_think, text = True, _Trimmed(self._emit(Text), False)
        while marker is not None:
            if marker == form.thinking_opens:
                may_think = False
                # Some models open a call without closing their reasoning.
                ends = [form.thinking_closes, *(m for m in others if not self._forced)]
                marker = yield from self._scanner.until(ends, _Trimmed(self._emit(Reasoning), True))
            elif self._forced:
                yield from self._json_calls()
                return
            else:
                is_markup = bool(marker)
                if marker in self._opens:
                    may_think, is_markup = False, (yield from self._call(text.held + marker))
                text = _Trimmed(self._emit(Text), is_markup)
                marker = yield from self._answer(text, others, may_think)
                may_think &= text.is_blank

    def _answer(self, text: _Trimmed, markers: list[str], may_think: bool) -> Reading[str | None]:
        opens = self._form.thinking_opens
        marker = yield from self._scanner.until([*markers, *[opens] * may_think], text)
        if marker == opens and not text.is_blank:
            text(opens)
            marker = yield from self._scanner.until(markers, text)
        if marker is None and not text.is_blank:
            self._emit(Text)(text.held)
        return marker

    def _call(self, opener: str) -> Reading[bool]:
        """Reads what follows a call's marker. If it is no call, it is given back as text."""
        form, scanner = self._form, self._scanner
        if not form.header_ends:
            space = ""
            while (first := (yield from scanner.peek(""))).isspace():
                space += scanner.take(1)
            if not first or first not in "[{":
                self._emit(Text)(opener + space)
                return False
            yield from self._json_calls()
            return (yield from self._close_json_calls())
        ends = [
            *form.header_ends,
            *form.call_closes,
            *([form.parameter.opens] if form.parameter else []),
        ]
        header, marker = yield from scanner.gather(ends)
        name = re.search(form.name_in_header, header)
        if marker is None or not name or not name[1].strip():
            self._emit(Text)(opener + header + (marker or ""))
            return False
        self._events.append(CallStart(name[1].strip()))
        if form.parameter:
            yield from self._parameters(form.parameter, self._tools.get(name[1].strip()), marker)
        elif marker in form.call_closes or (yield from scanner.peek()) != "{":
            self._emit(Arguments)("{}")
        else:
            yield from scanner.json_value(self._emit(Arguments))
        if not form.parameter and marker not in form.call_closes:
            yield from scanner.gather(form.call_closes)
        return True

    def _close_json_calls(self) -> Reading[bool]:
        """Granite often leaves the closing marker out."""
        scanner, closes = self._scanner, self._form.call_closes
        yield from scanner.peek()
        while not scanner.ended and any(
            m.startswith(scanner.text) and m != scanner.text for m in closes
        ):
            yield
        scanner.take(next((len(m) for m in closes if scanner.text.startswith(m)), 0))
        return True

    def _json_calls(self) -> Reading[None]:
        scanner = self._scanner
        if (yield from scanner.peek()) != "[":
            yield from self._json_call()
            return
        scanner.take(1)
        while (first := (yield from scanner.peek(" \t\r\n,"))) == "{":
            yield from self._json_call()
        scanner.take(first == "]")

    def _json_call(self) -> Reading[None]:
        """Arguments stream if the name came first. An object with no name is given back as text."""
        scanner, raw, named, sent = self._scanner, [self._scanner.take(1)], False, False
        waiting = "{}"
        while (first := (yield from scanner.peek(" \t\r\n,"))) == '"':
            key: list[str] = []
            value: list[str] = []
            yield from scanner.json_value(key.append)
            is_arguments = "".join(key) in ('"arguments"', '"parameters"') and not sent
            if (yield from scanner.peek(" \t\r\n:")) == "{" and is_arguments and named:
                sent = True
                yield from scanner.json_value(self._emit(Arguments))
                continue
            whole = yield from scanner.json_value(value.append)
            text = "".join(value)
            raw.append(f"{', ' * (len(raw) > 1)}{''.join(key)}: {text}")
            if is_arguments:
                waiting = _unquoted(text)
            elif "".join(key) == '"name"' and whole and not named:
                named = True
                self._events.append(CallStart(_unquoted(text)))
        raw.append(scanner.take(first == "}"))
        if not named:
            self._emit(Text)("".join(raw))
        elif not sent and first:
            self._emit(Arguments)(waiting)

    def _parameters(self, form: Parameter, schema: Any, marker: str | None) -> Reading[None]:
        emit, closes, separator = self._emit(Arguments), self._form.call_closes, ""
        emit("{")
        while True:
            if marker != form.opens and marker not in closes:
                _, marker = yield from self._scanner.gather([form.opens, *closes])
            if marker != form.opens:
                emit("}" if marker else "")
                return
            header, marker = yield from self._scanner.gather([form.key_ends])
            if marker is None:
                return
            found = re.search(form.key_in_header, header)
            fields = found.groupdict() if found else {"key": header}
            key, is_text = fields["key"].strip(), fields.get("is_text")
            types = allowed_types(schema, key) or (ANY_BUT_TEXT if is_text == "false" else set())
            emit(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            if not (
                yield from self._value(form, types - {"string"} if is_text != "true" else set())
            ):
                return

    def _value(self, form: Parameter, types: set[str]) -> Reading[bool]:
        """Text streams as it comes. Other types have to be seen whole."""
        emit, scanner, ends = self._emit(Arguments), self._scanner, [form.closes]
        if form.on_own_lines:
            ends.append("\n" + form.closes)
            scanner.take((yield from scanner.peek("")) == "\n")
        if types:
            text, marker = yield from scanner.gather(ends)
            emit(json.dumps(typed_value(text, types), ensure_ascii=False) if marker else "")
        else:
            emit('"')
            marker = yield from scanner.until(
                ends, lambda t: emit(json.dumps(t, ensure_ascii=False)[1:-1])
            )
            emit('"' if marker else "")
        return marker is not None


def _unquoted(text: str) -> str:
    try:
        return str(json.loads(text)) if text.startswith('"') else text
    except ValueError:
        return text
