"""Biases, and penalties on repetition. A draw takes in only the tokens since the last."""

import math
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ktserve.scheduler.requests import BANNED, Dry, Generate

# At a prompt's end, a repeat is measured to this many tokens past the allowed length.
_MEASURED_IN_PROMPT = 64
# The natural logarithm of DRY's largest penalty, which float32 must hold.
_MOST_EXPONENT = 60.0

Costs = list[tuple[int, float]]


class Penalties:
    def __init__(self, request: Generate) -> None:
        self._text = array("i")
        self._counts = _Counts(request, self._text)
        self._repeats = _Repeats(dry, self._text) if (dry := request.sampling.dry) else None

    def changes(
        self, tokens: list[int], drafts: Sequence[int] = (), banned: Iterable[int] = ()
    ) -> np.ndarray:
        """As RowEdits has them, for the token that follows `tokens` and then `drafts`.

        `tokens` extends those of the last call. Drafts leave no trace.
        """
        text, known = self._text, len(tokens)
        text.extend(tokens[len(text) :])
        text.extend(drafts)
        costs = self._repeats.costs(known) if self._repeats else []
        self._counts.cover(len(text))
        changes = self._counts.changes(costs + [(token, -BANNED) for token in banned])
        if drafts:
            self._counts.cover(known)
            del text[known:]
        return changes


class _Counts:
    """The repetition penalty looks at the prompt too; presence and frequency only at the reply."""

    def __init__(self, request: Generate, text: "array[int]") -> None:
        self._settings, self._prompt_length = request.sampling, len(request.prompt)
        self._text, self._covered = text, range(0)
        # A slot for each token that has been met: its change, and its uses in all and in the reply.
        self._slots: dict[int, int] = {}
        self._changes, self._uses, self._reply_uses = array("f"), array("i"), array("i")
        for token in self._settings.logit_bias:
            self._count(token, 0, 0)

    def cover(self, end: int) -> None:
        """Counts the positions that the penalties look at, if the text ends there."""
        settings, old = self._settings, self._covered
        if not settings.has_penalties:
            return
        first = 0 if settings.repetition_penalty != 1 else self._prompt_length
        if settings.penalty_window > 0:
            first = max(first, end - settings.penalty_window)
        new = self._covered = range(first, end)
        for these, others, change in ((old, new, -1), (new, old, 1)):
            before = range(these.start, min(these.stop, others.start))
            for at in (*before, *range(max(these.start, others.stop), these.stop)):
                self._count(self._text[at], at, change)

    def changes(self, more_costs: Costs) -> np.ndarray:
        slots = [self._slot(token) for token, _ in more_costs]
        changes = np.array(self._changes).reshape(-1, 3)
        if slots:
            np.add.at(changes[:, 2], slots, [cost for _, cost in more_costs])
        return changes

    def _slot(self, token: int) -> int:
        slot = self._slots.setdefault(token, len(self._uses))
        if slot == len(self._uses):
            self._changes.extend((token, 1, 0))
            self._uses.append(0)
            self._reply_uses.append(0)
        return slot

    def _count(self, token: int, at: int, change: int) -> None:
        settings, slot = self._settings, self._slot(token)
        self._uses[slot] += change
        if at >= self._prompt_length:
            self._reply_uses[slot] += change
        uses = self._reply_uses[slot]
        cost = bool(uses) * settings.presence_penalty + uses * settings.frequency_penalty
        self._changes[3 * slot + 1] = settings.repetition_penalty if self._uses[slot] else 1
        self._changes[3 * slot + 2] = cost - settings.logit_bias.get(token, 0)


class _Repeats:
    """DRY. The last `lengths[i]` tokens of the text also occur earlier, ending at `ends[i]`."""

    def __init__(self, settings: Dry, text: "array[int]") -> None:
        self._settings, self._text, self._known = settings, text, 0
        self._places: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))
        self._ends = self._lengths = np.zeros(0, np.int64)

    def costs(self, known: int) -> Costs:
        """The text past `known` is drafts."""
        settings, text = self._settings, self._text
        measured = known - min(settings.allowed, _MEASURED_IN_PROMPT) - _MEASURED_IN_PROMPT
        first = self._first(known)
        for at in range(max(self._known, first), known):
            if at >= measured:
                self._extend(at, first)
            self._places[text[at]].append(at)
        self._known, before_drafts = known, (self._ends, self._lengths)
        for at in range(known, len(text)):
            self._extend(at, first)
            self._places[text[at]].append(at)
        costs = self._costs_of_repeats()
        self._ends, self._lengths = before_drafts
        for token in text[known:]:
            self._places[token].pop()
        return costs

    def _first(self, end: int) -> int:
        return max(0, end - self._settings.window) if self._settings.window > 0 else 0

    def _costs_of_repeats(self) -> Costs:
        settings = self._settings
        lengths = np.minimum(self._lengths, self._ends - self._first(len(self._text)) + 1)
        counted = lengths >= max(1, settings.allowed)
        if not counted.any():
            return []
        following = np.frombuffer(self._text, np.int32)[self._ends[counted] + 1]
        ids, which = np.unique(following, return_inverse=True)
        longest = np.zeros(len(ids), np.int64)
        np.maximum.at(longest, which, lengths[counted])
        exponents = (longest - settings.allowed) * math.log(settings.base)
        costs = settings.multiplier * np.exp(np.minimum(exponents, _MOST_EXPONENT))
        pairs = zip(ids.tolist(), costs.tolist(), strict=True)
        return [pair for pair in pairs if pair[0] not in settings.breakers]

    def _extend(self, at: int, first: int) -> None:
        settings, text = self._settings, self._text
        places = self._places[text[at]]
        breaks = text[at] in settings.breakers or any(
            text[max(0, at + 1 - len(run)) : at + 1].tolist() == run
            for run in settings.breaker_runs
        )
        ends = np.array([] if breaks else places[bisect_left(places, first) :], np.int64)
        lengths = np.ones(len(ends), np.int64)
        if len(self._ends):
            before = np.searchsorted(self._ends, ends - 1).clip(max=len(self._ends) - 1)
            lengths += np.where(self._ends[before] == ends - 1, self._lengths[before], 0)
        self._ends, self._lengths = ends, lengths
