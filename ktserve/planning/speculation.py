"""Where drafts come from. It is settled with the plan, as they take memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ktserve.errors import StartupError
from ktserve.logs import log
from ktserve.operators import NgramMixer
from ktserve.operators.base import Mixer
from ktserve.planning.mtp import Head
from ktserve.rules.rewrite import Placement
from ktserve.settings import Settings

# Streams and drafts share this many rows of a step, which is then still replayed on the CPU.
_MOST_ROWS = 8
# A smaller batch gets this many rows more than it has streams.
_SPARE_ROWS = 3


@dataclass(frozen=True)
class Speculation:
    looks_up: bool = False
    head: Head | None = None
    why_not: str = ""

    @property
    def is_on(self) -> bool:
        return self.looks_up or self.head is not None

    def rows(self, sequences: int) -> int:
        """The most that a step with drafts has; 0 if there are none."""
        return min(_MOST_ROWS, sequences + _SPARE_ROWS) * self.is_on

    def describe(self, sequences: int) -> str:
        if not self.is_on:
            return f"Speculation is off: {self.why_not}"
        sources = [self.head.description] if self.head else []
        sources += ["lookup in the context"] * self.looks_up
        most = self.rows(sequences) - 1
        return f"Speculation is on: up to {most} drafts a step, by {' and '.join(sources)}"


def wanted_speculation(
    kind: str, placements: list[Placement], find_head: Callable[[], Head | None]
) -> Speculation:
    """What --speculation asks of this model, if there is memory for it."""
    if reason := _why_not(kind, placements):
        return Speculation(why_not=reason)
    if kind != "mtp":
        return Speculation(looks_up=True, head=_usable(find_head) if kind == "auto" else None)
    try:
        head = find_head()
    except StartupError as error:
        raise StartupError(f"--speculation mtp cannot use the head: {error}") from error
    if head is None:
        raise StartupError(
            "--speculation mtp needs a multi-token prediction head, and these weights have none; "
            "put the model's mtp-*.gguf beside them, or use --speculation auto"
        )
    return Speculation(head=head)


def is_replayable(placements: Iterable[Placement]) -> bool:
    return all(getattr(type(p.module), "replayable", False) for p in placements if p.is_called)


def why_head_waits(settings: Settings, placements: list[Placement]) -> str | None:
    """With a GPU, what keeps the head's passes from being queued behind the model's step."""
    called = [placement for placement in placements if placement.is_called]
    mixers = [placement.module for placement in called if isinstance(placement.module, Mixer)]
    if len({placement.step_device for placement in called}) > 1:
        return "the model is on several devices"
    if not (settings.use_cuda_graph and is_replayable(called)):
        return "decode runs without CUDA graphs"
    if settings.attention_backend == "flashinfer":
        return "FlashInfer plans on the host"
    if any(isinstance(mixer, NgramMixer) for mixer in mixers):
        return "the model's n-gram layers read tokens on the host"
    if any(mixer.window for mixer in mixers):
        return "the model has sliding windows"
    return None


def _usable(find_head: Callable[[], Head | None]) -> Head | None:
    try:
        head = find_head()
    except StartupError as error:
        log.warning("The MTP head is left out: %s", error)
        return None
    if head and not is_replayable(head.placements):
        log.warning("The MTP head is left out: the rules leave parts of it to plain torch")
        return None
    return head


def _why_not(kind: str, placements: list[Placement]) -> str | None:
    if kind == "off":
        return "--speculation is off"
    for each in placements:
        if isinstance(each.module, Mixer) and not each.module.verifies_drafts:
            return f"{each.path} ({type(each.module).__name__}) cannot take back a wrong draft"
    if kind == "auto" and not is_replayable(placements):
        return "torch's modules round by the batch's size; --speculation mtp or ngram turns it on"
    return None
