"""Drafts by a multi-token prediction head, with what they cost and how often they are right."""

import bisect
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from ktserve.scheduler.sequence import Sequence
from ktserve.scheduler.speculation.acceptance import Acceptance
from ktserve.scheduler.speculation.drafter import Guess

# Assumed rates of a step's first, second and later guesses.
_BY_DEPTH = (0.8, 0.7, 0.6)
# Guesses are also classed by the probability that the head gave them, between these bounds.
_SURENESS_BOUNDS, _BY_SURENESS = (0.3, 0.6, 0.9), (0.3, 0.5, 0.7, 0.9)
# What a pass is assumed to take, in steps of one row, and how many timings replace that.
_ASSUMED_COST, _TIMED_PASSES = 0.15, 9


class Predictor(Protocol):
    """The head itself. It is asked between steps, about sequences with one token to compute."""

    def can_guess(self, stream: Sequence, /) -> bool:
        """Not if the prefix cache spared the model the token before the last."""

    def guess(self, drafts: Mapping[Sequence, list[int]], /) -> list[tuple[int, float]]:
        """For each, the token that follows its guesses of this step, and its probability."""

    def keep_up(self, streams: Iterable[Sequence], /) -> None:
        """Follows a step's guesses, if it had any."""


class _Unscored(NamedTuple):
    start: int
    tokens: list[int]  # The guess, after those that it builds on.
    kinds: tuple[Acceptance, ...]


class _Record:
    def __init__(self, by_depth: list[Acceptance], by_sureness: list[Acceptance]) -> None:
        self.by_depth = list(map(Acceptance, by_depth))
        self.by_sureness = list(map(Acceptance, by_sureness))
        self.unscored: list[_Unscored] = []

    def at(self, depth: int) -> Acceptance:
        return self.by_depth[min(depth, len(self.by_depth) - 1)]

    def score(self, tokens: list[int]) -> None:
        """Against the text, whether or not a step verified them."""
        due = [each for each in self.unscored if each.start + len(each.tokens) <= len(tokens)]
        self.unscored = [each for each in self.unscored if each not in due]
        for start, guessed, kinds in due:
            *before, last = tokens[start : start + len(guessed)]
            for kind in kinds if before == guessed[:-1] else ():
                kind.note(last == guessed[-1])


class HeadRecord:
    """What a pass of the head costs, and how often its guesses are right.

    Acceptance is measured for each request, starting from that of the requests before it.
    """

    def __init__(self) -> None:
        self._overall = list(map(Acceptance, _BY_DEPTH)), list(map(Acceptance, _BY_SURENESS))
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()
        self._costs = deque([_ASSUMED_COST], maxlen=_TIMED_PASSES)
        self.seconds: list[float] = []  # Of each pass for the step that is running.

    @property
    def cost(self) -> float:
        """Of a pass, in steps of one row."""
        return statistics.median_low(self._costs)

    def note_step(self, seconds_for_one_row: float) -> None:
        if seconds_for_one_row > 0:
            self._costs.extend(each / seconds_for_one_row for each in self.seconds)
        self.seconds = []

    def expects(self, sequence: Sequence, depth: int) -> float:
        """The chance of a guess that is not made yet, after `depth` right ones."""
        if sequence not in self._records:
            self._records[sequence] = _Record(*self._overall)
        self._records[sequence].score(sequence.tokens)
        return self._records[sequence].at(depth).rate

    def add_chain(self, sequence: Sequence, start: int, tokens: list[int]) -> None:
        """Guesses of the tokens from `start` on, to be scored once those are known."""
        record = self._records[sequence]
        for depth in range(len(tokens)):
            record.unscored.append(_Unscored(start, tokens[: depth + 1], (record.at(depth),)))


class HeadDrafter(HeadRecord):
    """A pass of the head gives each of several sequences one more guess, at once."""

    def __init__(self, head: Predictor, clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__()
        self._head, self._clock = head, clock
        self.can_guess, self.keep_up = head.can_guess, head.keep_up

    def extend(self, chains: Mapping[Sequence, list[Guess]]) -> None:
        """Adds a guess to each, once it has been asked what it `expects` of them."""
        began = self._clock()
        drafts = {sequence: [g.token for g in chain] for sequence, chain in chains.items()}
        for sequence, (token, share) in zip(drafts, self._head.guess(drafts), strict=True):
            record, before = self._records[sequence], drafts[sequence]
            kind = record.by_sureness[bisect.bisect(_SURENESS_BOUNDS, share)]
            kinds = (kind, record.at(len(before)))
            record.unscored.append(_Unscored(len(sequence.tokens), [*before, token], kinds))
            chains[sequence].append(Guess(token, kind.rate))
        self.seconds.append(self._clock() - began)
