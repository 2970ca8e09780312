"""A reply as a list of blocks, for the protocols that announce, fill and close one at a time."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Literal

from ktserve.api.service import Service
from ktserve.chat.conversation import ToolCall
from ktserve.chat.events import Arguments, CallStart, Reasoning
from ktserve.chat.generation import Generation


@dataclass
class Block:
    index: int
    kind: Literal["text", "reasoning", "call"]
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Change = tuple[Literal["opened", "grew", "closed"], Block]


async def block_changes(service: Service, generation: Generation) -> AsyncGenerator[Change, None]:
    """When a block grows, the new text is its last piece."""
    block, calls = None, 0
    async with contextlib.aclosing(service.stream(generation)) as stream:
        async for _, events in stream:
            for each in events:
                fresh = Block(block.index + 1 if block else 0, "text")
                if isinstance(each, CallStart):
                    fresh.kind, fresh.call = "call", generation.completion.calls[calls]
                    calls += 1
                elif isinstance(each, Reasoning):
                    fresh.kind = "reasoning"
                goes_on = isinstance(each, Arguments) or (
                    block and not fresh.call and block.kind == fresh.kind
                )
                if block is None or not goes_on:
                    if block:
                        yield "closed", block
                    block = fresh
                    yield "opened", block
                if not isinstance(each, CallStart):
                    block.pieces.append(each.text)
                    yield "grew", block
    if block:
        yield "closed", block
