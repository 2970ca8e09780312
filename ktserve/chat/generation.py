"""One generation, from a caller's options to the engine's request, and from its tokens to text."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ktserve.chat.decoding import IncrementalDecoder, StopStrings
from ktserve.chat.tokenizer import Tokenizer
from ktserve.engine.messages import Generate, Logprobs, Output, Ready, Sampling
from ktserve.errors import RequestError

MOST_STOP_STRINGS = 64
LONGEST_STOP_STRING = 1024
MOST_LOGPROBS = 20

_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 2**31 - 1),
    "min_p": (0, 1),
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": (1, 2**63),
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
    seed: int | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                raise RequestError(f"{name} must be from {least} to {most}", name)
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", [self.stop])
        if len(self.stop) > MOST_STOP_STRINGS or any(
            len(s) > LONGEST_STOP_STRING for s in self.stop
        ):
            raise RequestError(
                f"stop takes at most {MOST_STOP_STRINGS} strings "
                f"of {LONGEST_STOP_STRING} characters",
                "stop",
            )


@dataclass
class Completion:
    """What a generation has produced so far. It has ended once `finish_reason` is set."""

    prompt_tokens: int
    cached_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)


class Generation:
    def __init__(self, request: Generate, options: Options, tokenizer: Tokenizer) -> None:
        self.request = request
        self.completion = Completion(len(request.prompt))
        self._decoder = IncrementalDecoder(tokenizer.decode, request.prompt)
        self._stops = StopStrings(options.stop)

    def push(self, output: Output) -> str:
        """Takes the next output, and returns the text that it adds."""
        completion = self.completion
        if not completion.tokens:
            completion.cached_tokens = output.cached_tokens
            completion.prompt_logprobs = output.prompt_logprobs or []
        completion.tokens.append(output.token)
        if output.logprobs:
            completion.logprobs.append(output.logprobs)
        text = "" if output.finish == "stop" else self._decoder.push(output.token)
        if output.finish:
            text = self._stops.push(text + self._decoder.flush()) + self._stops.flush()
        else:
            text = self._stops.push(text)
        completion.text += text
        completion.finish_reason = output.finish if self._stops.matched is None else "stop"
        return text


class Generations:
    """Makes generations that the engine is sure to accept."""

    def __init__(self, tokenizer: Tokenizer, limits: Ready, default_max_tokens: int | None) -> None:
        self.tokenizer = tokenizer
        self.limits = limits
        self._default_max_tokens = default_max_tokens
        self._ids = itertools.count()

    def start(self, prompt: list[int], options: Options) -> Generation:
        self._check_prompt(prompt)
        room = self.limits.context_tokens - len(prompt)
        request = Generate(
            id=next(self._ids),
            prompt=prompt,
            max_tokens=min(room, options.max_tokens or self._default_max_tokens or room),
            sampling=self._sampling(options),
            stop_tokens=frozenset() if options.ignore_eos else self.tokenizer.end_tokens,
        )
        return Generation(request, options, self.tokenizer)

    def _check_prompt(self, prompt: list[int]) -> None:
        context, vocabulary = self.limits.context_tokens, self.limits.vocabulary
        if not prompt:
            raise RequestError("the prompt is empty", "prompt")
        if len(prompt) >= context:
            raise RequestError(
                f"prompt is too long: {len(prompt)} tokens > {context - 1} maximum",
                "prompt",
                "context_length_exceeded",
            )
        if min(prompt) < 0 or max(prompt) >= vocabulary:
            raise RequestError(f"token ids must be from 0 to {vocabulary - 1}", "prompt")

    def _sampling(self, options: Options) -> Sampling:
        def setting(name: str, neutral: float) -> Any:
            choices = (getattr(options, name), self.tokenizer.defaults.get(name), neutral)
            return next(value for value in choices if isinstance(value, int | float))

        return Sampling(
            temperature=float(setting("temperature", 1)),
            top_p=float(setting("top_p", 1)),
            top_k=max(0, int(setting("top_k", 0))),
            min_p=float(setting("min_p", 0)),
            seed=random.getrandbits(63) if options.seed is None else options.seed,
            logprobs=options.logprobs,
            prompt_logprobs=options.prompt_logprobs,
        )
