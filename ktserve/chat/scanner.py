"""Reading text that is still arriving. Each method is a generator that yields to get more."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from ktserve.chat.decoding import overlap

Value = TypeVar("Value")
Reading = Generator[None, None, Value]
Sink = Callable[[str], object]


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.ended = False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Passes text on up to the first marker, and returns that; None if the text ends first."""
        while True:
            free = len(self.text) - (0 if self.ended else overlap(self.text, markers))
            found = [(at, -len(m), m) for m in markers if 0 <= (at := self.text.find(m)) < free]
            if found:
                at, _, marker = min(found)
                sink(self.take(at))
                self.take(len(marker))
                return marker
            sink(self.take(free))
            if self.ended:
                return None
            yield

    def gather(self, markers: Sequence[str]) -> Reading[tuple[str, str | None]]:
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def peek(self, skipped: str = " \t\r\n") -> Reading[str]:
        """Drops `skipped` characters, and shows the next; nothing at the end."""
        while True:
            self.text = self.text.lstrip(skipped)
            if self.text or self.ended:
                return self.text[:1]
            yield

    def json_value(self, sink: Sink) -> Reading[bool]:
        """Passes on one JSON value, without checking it. False if the text ends first."""
        depth, in_string, escaped = 0, False, False
        while True:
            for at, character in enumerate(self.text):
                if in_string:
                    in_string = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                    closed = not in_string
                elif depth == 0 and character in ",}]":
                    sink(self.take(at))
                    return True
                else:
                    in_string, closed = character == '"', character in "}]"
                    depth += (character in "{[") - closed
                if closed and depth == 0:
                    sink(self.take(at + 1))
                    return True
            sink(self.take(len(self.text)))
            if self.ended:
                return False
            yield
