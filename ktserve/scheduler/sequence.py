"""A request inside the engine, and the pieces of it that steps compute."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ktserve.kvcache.keys import image_key
from ktserve.kvcache.moves import Moves
from ktserve.kvcache.tables import CachedSequence, StateSlots
from ktserve.scheduler.requests import Generate, Logprobs, Output
from ktserve.scheduler.speculation.drafter import Drafter
from ktserve.settings import PAGE_TOKENS


class Sequence(CachedSequence):
    def __init__(self, request: Generate, matcher: Any = None) -> None:
        super().__init__(request.prompt)
        self.request = request
        for image in request.images:
            page = image.offset // PAGE_TOKENS
            key = image_key(image.digest, image.offset, image.rows, image.columns)
            self.image_keys[page] = self.image_keys.get(page, b"") + key
        self.matcher = matcher  # Its grammar's, which has seen `matched` generated tokens.
        self.matched = 0
        self.penalties: Any = None  # With what they have counted of its tokens.
        self.drafter: Drafter | None = None
        self.failure = "the model's logits are not finite"  # Reported if a draw fails.
        self.awaited = 0  # Tokens that running steps are sampling.
        self.sample_row = 0  # Where the newest of them is, among its step's samples.
        self.cached_tokens = 0
        self.prompt_logprobs: list[Logprobs] = []
        self.ended = False
        # While it waits for a prefix that another is computing: that one, and the prefix's length.
        self.follows: tuple[Sequence, int] | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def uncomputed(self) -> int:
        """None are left once the last token that may be generated is on its way."""
        if self.generated + self.awaited >= self.request.max_tokens:
            return 0
        return len(self.tokens) + self.awaited - self.computed

    @property
    def first_needed_logits(self) -> int:
        if self.request.sampling.prompt_logprobs is not None and not self.generated:
            return len(self.prompt_logprobs)
        return len(self.tokens) + self.awaited - 1

    def accept(self, sample: "Sample") -> Output:
        """Adds a token that was drawn, and says whether that finishes the request."""
        request = self.request
        output = Output(request.id, sample.token, logprobs=sample.logprobs)
        if not self.generated:
            output.cached_tokens = self.cached_tokens
            if request.sampling.prompt_logprobs is not None:
                output.prompt_logprobs = self.prompt_logprobs
        self.awaited -= 1
        self.tokens.append(sample.token)
        if sample.token < 0:
            output = Output(request.id, finish="error", error=self.failure)
        elif sample.token in request.stop_tokens:
            output.finish = "stop"
        elif self.generated >= request.max_tokens:
            output.finish = "length"
        return output


class Chunk(NamedTuple):
    """Positions [start, end) of a sequence. The last `logits` of them need their logits."""

    sequence: Sequence
    start: int
    end: int
    logits: int
    samples: bool
    # If its token is not known yet: where that is among the samples of the step before.
    source_row: int = 0
    states: StateSlots = StateSlots()
    # If it verifies a draft: the guesses that follow the sequence's tokens, up to its own.
    drafts: tuple[int, ...] = ()


class Sample(NamedTuple):
    token: int  # Negative if the logits were not finite.
    logprobs: Logprobs | None = None


@dataclass
class Step:
    """Chunks of one token come first, and those of drafts follow the rest of a decode step.

    Samples are in the order of the chunks that have one.
    """

    chunks: list[Chunk] = field(default_factory=list)
    moves: dict[int, Moves] = field(default_factory=dict)  # By group of the KV cache.
    # It leaves out open streams, whose own steps are its *pauses*, and run between its layers.
    may_pause: bool = False
    is_pause: bool = False

    @property
    def tokens(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self.chunks)

    @property
    def is_decode(self) -> bool:
        return all(chunk.end - chunk.start == 1 and chunk.samples for chunk in self.chunks)
