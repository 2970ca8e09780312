"""The pieces of a reply, as they come. Every protocol is a translation of these."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class Arguments:
    """More JSON for the call that started last."""

    text: str


Event = Text | Reasoning | CallStart | Arguments
