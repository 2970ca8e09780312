"""A request for tokens, and the outputs that answer it."""

from typing import Literal

from msgspec import Struct

from ktserve.errors import EngineError, RequestError

# A bias that no logit outweighs. It is finite, so that a row always has a largest value.
BANNED = -1e30
# How the error begins when a grammar turns out to be at fault only while it is followed.
UNENFORCEABLE = "the schema cannot be enforced"


class GrammarError(RequestError, EngineError):
    """The request's own fault, though it was found by the engine."""


class Dry(Struct, frozen=True, kw_only=True):
    """Lowers a token that would extend a repeat of n tokens by multiplier * base ** (n - allowed).

    A repeat reaches back no further than the last breaker: one of `breakers`, or of `breaker_runs`.
    """

    multiplier: float
    base: float = 1.75
    allowed: int = 2
    window: int = -1
    breakers: frozenset[int] = frozenset()
    breaker_runs: list[list[int]] = []


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Temperature 0 is greedy, and top_k 0 keeps every token."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    penalty_window: int = -1  # How many of the last tokens those three look at; -1 is all.
    dry: Dry | None = None
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    # How many alternatives to report with each token's log-probability; None reports nothing.
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    @property
    def has_penalties(self) -> bool:
        penalties = (self.presence_penalty, self.frequency_penalty, self.repetition_penalty - 1)
        return any(penalties) and self.penalty_window != 0


class Sight(Struct, frozen=True, kw_only=True):
    """How a model takes images."""

    tower: Literal["qwen", "kimi", "gemma", "glm"]
    token_side: int  # A token stands for a square of this many pixels a side.
    most_tokens: int  # For one image.
    placeholder: int | None = None  # The token's id, if the config has it. A GGUF file does not.


class Image(Struct, frozen=True, kw_only=True):
    """Stands for a run of a prompt's tokens: one for each square of it, row by row."""

    offset: int
    rows: int
    columns: int
    digest: bytes  # Equal only for images with equal pixels.
    pixels: bytes  # RGB bytes of [rows * token_side, columns * token_side, 3], compressed by zlib.
    # The engine sets these two. Text after the image adds `shift` to its rotary position.
    shift: int = 0
    is_bidirectional: bool = False  # Its tokens see each other, so one step must compute them.

    @property
    def length(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.offset + self.length


class Generate(Struct, tag=True, frozen=True, kw_only=True):
    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    stop_tokens: frozenset[int] = frozenset()
    grammar: str | None = None  # In llguidance's Lark syntax.
    grammar_ends: list[int] = []  # The tokens that may follow a complete text.
    grammar_prefix: str = ""  # The start of that text, which the prompt already holds.
    report_progress: bool = False
    images: list[Image] = []  # In the prompt's order.

    def shift_at(self, position: int) -> int:
        """What text at this position adds to it, for rotation."""
        return sum(image.shift for image in self.images if image.end <= position)

    def image_cut_at(self, position: int) -> Image | None:
        """The one, if any, that keeps a chunk from ending there."""
        whole = (image for image in self.images if image.is_bidirectional)
        return next((image for image in whole if image.offset < position < image.end), None)


class Logprobs(Struct, array_like=True):
    chosen: float
    top: list[tuple[int, float]]


class Output(Struct, omit_defaults=True):
    """One generated token, or the failure of its request. The last one has `finish`."""

    id: int
    token: int = -1
    finish: Literal["stop", "length", "error"] | None = None
    error: str = ""
    logprobs: Logprobs | None = None
    # Only the first output has these two. The prompt's first token has no log-probability.
    cached_tokens: int = 0
    prompt_logprobs: list[Logprobs] | None = None
    prefilled: int = 0  # If set, there is no token: this many of the prompt's are computed.

    def failure(self) -> EngineError:
        return (GrammarError if self.error.startswith(UNENFORCEABLE) else EngineError)(self.error)
