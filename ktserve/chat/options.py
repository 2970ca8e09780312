"""What a caller can choose about one generation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ktserve.errors import RequestError

MOST_STOP_STRINGS = 64
LONGEST_STOP_STRING = 1024
MOST_LOGPROBS = 20

_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 2**31 - 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": (0, 2**63),
    "min_tokens": (0, 2**31 - 1),
    "logprobs": (0, MOST_LOGPROBS),
    "prompt_logprobs": (0, MOST_LOGPROBS),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """`None` takes the model's own default, from its generation config."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                raise RequestError(f"{name} must be from {least} to {most}", name)
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise RequestError("logit_bias must be from -100 to 100", "logit_bias")
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stop) > MOST_STOP_STRINGS or any(len(text) > LONGEST_STOP_STRING for text in stop):
            limit = f"{MOST_STOP_STRINGS} strings of {LONGEST_STOP_STRING} characters"
            raise RequestError(f"stop takes at most {limit}", "stop")
        object.__setattr__(self, "stop", stop)
