"""What the front end and the engine say to each other."""

from typing import Literal

from msgspec import Struct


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
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    # How many alternatives to report with each token's log-probability; None reports nothing.
    logprobs: int | None = None
    prompt_logprobs: int | None = None


class Generate(Struct, tag=True, frozen=True, kw_only=True):
    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    stop_tokens: frozenset[int] = frozenset()
    grammar: str | None = None  # In llguidance's Lark syntax.
    grammar_ends: list[int] = []  # The tokens that may follow a complete text.

    @property
    def needs_history(self) -> bool:
        """Whether a draw depends on the tokens before it by more than their logits."""
        sampling = self.sampling
        penalties = (
            sampling.presence_penalty,
            sampling.frequency_penalty,
            sampling.repetition_penalty - 1,
        )
        return bool(self.grammar) or any(penalties)


class Cancel(Struct, tag=True):
    id: int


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


class Outputs(Struct, tag=True):
    outputs: list[Output]


class Loading(Struct, tag=True):
    phase: str
    share: float


class Ready(Struct, tag=True):
    context_tokens: int
    vocabulary: int
    family: str
    weight_bytes: int


class Inspect(Struct, tag=True):
    """Asks for a Status."""


class LayerUse(Struct, array_like=True):
    picks: list[float]  # For each expert, in any unit; recent ones if VRAM caches the layer.
    in_vram: list[bool]


class Status(Struct, tag=True):
    running: int = 0
    waiting: int = 0
    kv_tokens: int = 0
    kv_tokens_used: int = 0
    # Experts that decode steps have needed: found in VRAM, fetched to it, left to the CPU.
    expert_tally: tuple[int, ...] = (0, 0, 0)
    memory: dict[str, dict[str, int]] = {}
    layers: list[LayerUse] = []


class Failed(Struct, tag=True):
    reason: str


Command = Generate | Cancel | Inspect
Report = Outputs | Loading | Ready | Status | Failed
