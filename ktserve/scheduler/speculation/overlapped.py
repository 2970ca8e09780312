"""Chooses drafts for a GPU, which should never wait for the host.

A step without drafts lets the next be launched ahead of its tokens. After a step with drafts, the
host works while the head's passes run, and so chooses among guesses that it has not seen.
"""

import itertools
import operator
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

from ktserve.scheduler.sequence import Chunk, Sequence, Step
from ktserve.scheduler.speculation.drafter import Drafter, Guess
from ktserve.scheduler.speculation.head import HeadRecord
from ktserve.scheduler.speculation.row_cost import RowCost
from ktserve.scheduler.speculation.speculator import (
    STEPS_BETWEEN_HEAD_PROBES,
    Chains,
    Reserve,
    Speculator,
    most_drafts,
)
from ktserve.settings import PAGE_TOKENS

# What the GPU is assumed to lose, in steps of one row, by waiting for the host before a step.
_STALL = 0.15
# Drafts with this chance are worth measuring the cost by, even when they do not seem to pay.
_LIKELY = 0.3

Order = tuple[list[Sequence], int]  # The streams to guess for, and the number of passes.


class Guessed(NamedTuple):
    """What the passes behind one step gave."""

    chains: dict[Sequence, tuple[int, list[int]]]  # Where each one's guesses begin, and they.
    seconds_a_pass: float
    passes: int


class QueuedPredictor(Protocol):
    def order(self, decide: Callable[[], Order], /) -> None:
        """For passes behind the step being scheduled. `decide` is called once that is launched."""

    def coming(self) -> dict[Sequence, list[int]]:
        """Negative stand-ins for the guesses behind the latest step, good as the next's drafts."""

    def made_before(self, step: Step, /) -> Iterator[Guessed]:
        """Each is given once. The step must be over."""


class OverlappedSpeculator(Speculator):
    def __init__(
        self,
        make_drafter: Callable[[], Drafter] | None,
        most_rows: int,
        head: QueuedPredictor | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        super().__init__(make_drafter, most_rows)
        self._queued, self._record, self._clock = head, HeadRecord(), clock
        self._is_verifying, self._last_finish = False, clock()
        self.cost = RowCost(on_gpu=True)
        self._sizes_run: set[int] = set()

    def lets_overlap(self, sequences: list[Sequence]) -> bool:
        room = self._most_rows - len(sequences)
        if self._is_verifying or room <= 0:
            return not self._is_verifying
        coming = self._coming(sequences)
        # Lookup's first guess is of the token that is being drawn.
        chains = {s: _after_the_first(self._free_guesses(s, room + 1)) for s in sequences}
        offers = self._best_offers(chains | coming)
        if not offers or offers[0].chance < _LIKELY:
            return True
        rates = self._rates(len(sequences), offers, 0 if coming else _STALL)
        return max(rates) <= self._rates(len(sequences), [], 0)[0] and not self._is_probe_due

    def choose(self, sequences: list[Sequence], reserve: Reserve) -> list[Chunk]:
        room = self._most_rows - len(sequences)
        if room <= 0:
            return []
        free = {sequence: self._free_guesses(sequence, room) for sequence in sequences}
        rows = []
        if all(sequence.awaited == 1 for sequence in sequences):
            coming = self._coming(sequences).items()
            own = {
                s: chain
                for s, chain in coming
                if _expected(chain) > _expected(free[s][: len(chain)])
            }
            rows = self._rows(
                free | own, max(map(len, own.values()), default=0) * self._record.cost
            )
        self._is_verifying = bool(rows)
        if self._queued:
            ends = {s: s.computed for s in sequences} | {row.sequence: row.end for row in rows}
            ready = [s for s in sequences if _has_pages(s, ends[s] + room - 1, reserve)]
            self._queued.order(partial(self._passes_to_make, free, ready))
        return rows

    def note(self, step: Step, seconds: float) -> None:
        """Steps overlap each other, so a step's time is that since the last one ended."""
        began, self._last_finish = self._last_finish, self._clock()
        seconds, self._is_verifying = self._last_finish - began, False
        for guessed in self._queued.made_before(step) if self._queued else ():
            seconds -= guessed.passes * guessed.seconds_a_pass
            self._record.seconds.append(guessed.seconds_a_pass)
            for sequence, (start, tokens) in guessed.chains.items():
                self._record.add_chain(sequence, start, tokens)
        if step.is_decode and len(step.chunks) not in self._sizes_run:
            self._sizes_run.add(len(step.chunks))
            seconds = 0  # A graph's first replay uploads it.
        super().note(step, seconds)
        self._record.note_step(seconds / self.cost.of(len(step.chunks)) if step.is_decode else 0)

    def _coming(self, sequences: list[Sequence]) -> dict[Sequence, list[Guess]]:
        coming = self._queued.coming() if self._queued else {}
        return {s: self._hoped(s, coming[s]) for s in sequences if s in coming}

    def _hoped(self, sequence: Sequence, tokens: list[int]) -> list[Guess]:
        return [Guess(t, self._record.expects(sequence, n)) for n, t in enumerate(tokens)]

    def _passes_to_make(self, free: Chains, ready: list[Sequence]) -> Order:
        """As many as pay in the step after this, where lookup is taken to be as good as now."""
        cost, room = self._record.cost, self._most_rows - len(free)
        hoped = {
            s: self._hoped(s, [-1] * room) for s in ready if not s.ended and most_drafts(s) > 1
        }
        # The GPU would wait for the host after a step with drafts, so there one pass is free.
        spare = [
            s for s, chain in hoped.items() if self._is_verifying and chain[0].chance > _LIKELY
        ]
        hoped = {s: c for s, c in hoped.items() if c[0].chance - cost > _first_chance(free[s])}
        if not hoped:
            return spare, min(1, len(spare))
        likeliest = max(hoped.values(), key=_expected)
        chances = list(itertools.accumulate((guess.chance for guess in likeliest), operator.mul))
        rates = [self._best_rate(free, 0)]
        # One pass may lose where several pay, so each number is tried.
        for passes in range(1, 1 + sum(chance > cost for chance in chances)):
            longer = {sequence: chain[:passes] for sequence, chain in hoped.items()}
            rates.append(self._best_rate({**free, **longer}, passes * cost))
        passes = rates.index(max(rates))
        self._steps_since_head_probe += 1
        if self._steps_since_head_probe >= STEPS_BETWEEN_HEAD_PROBES:
            passes = min(room, passes + 1) if passes else self._probe_size(chances)
            self._steps_since_head_probe = 0
        return list(hoped), passes

    def _probe_size(self, chances: list[float]) -> int:
        return max(1, sum(chance > _LIKELY for chance in chances))


def _after_the_first(guesses: list[Guess]) -> list[Guess]:
    if len(guesses) < 2:
        return []
    return [Guess(guesses[1].token, guesses[0].chance * guesses[1].chance), *guesses[2:]]


def _first_chance(guesses: list[Guess]) -> float:
    return guesses[0].chance if guesses else -1.0


def _expected(guesses: list[Guess]) -> float:
    """How many of them are right."""
    return guesses[0].chance * (1 + _expected(guesses[1:])) if guesses else 0.0


def _has_pages(sequence: Sequence, end: int, reserve: Reserve) -> bool:
    """The passes follow the step, and so any copying out of the pages that they take."""
    end = min(end, sequence.prompt_length + sequence.request.max_tokens)
    reserve(sequence, end)
    return all(len(table.pages) * PAGE_TOKENS >= end for table in sequence.tables.values())
