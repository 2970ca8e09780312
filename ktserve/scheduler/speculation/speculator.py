"""Chooses the drafts that a decode step verifies: as many as pay for their rows, or none."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ktserve.scheduler.sequence import Chunk, Sequence, Step
from ktserve.scheduler.speculation.drafter import Drafter, Guess
from ktserve.scheduler.speculation.head import HeadDrafter
from ktserve.scheduler.speculation.row_cost import RowCost

# After this many steps of one size, one is given another size, to measure the cost again.
_STEPS_BETWEEN_PROBES = 64
# This often the head makes one more pass than seems to pay, to measure its acceptance again.
STEPS_BETWEEN_HEAD_PROBES = 32

Chains = Mapping[Sequence, list[Guess]]
# Gives a sequence pages that the head may write to, up to a position. False if it cannot.
Reserve = Callable[[Sequence, int], bool]


class _Offer(NamedTuple):
    """A row that a step may take."""

    chance: float  # That it yields a token.
    sequence: Sequence
    drafts: tuple[int, ...]

    def row(self) -> Chunk:
        end = len(self.sequence.tokens) + len(self.drafts)
        return Chunk(self.sequence, end - 1, end, logits=1, samples=True, drafts=self.drafts)


class Speculator:
    """A draft is one more row of the step, which has `most_rows` at most.

    The row computes the draft as if it had been drawn. It counts only if it then is.
    """

    def __init__(
        self,
        make_drafter: Callable[[], Drafter] | None,
        most_rows: int,
        head: HeadDrafter | None = None,
    ) -> None:
        self._make_drafter, self._most_rows, self._head = make_drafter, most_rows, head
        self.cost = RowCost()
        self.drafted = self.accepted = self._steps_since_head_probe = 0

    def lets_overlap(self, sequences: list[Sequence]) -> bool:
        """Whether the next step should do without drafts, which follow from this one's tokens."""
        return False

    def choose(self, sequences: list[Sequence], reserve: Reserve) -> list[Chunk]:
        """Rows to follow those of the sequences' last tokens. A sequence's are in order."""
        room = max(0, self._most_rows - len(sequences))
        chains = {sequence: self._free_guesses(sequence, room) for sequence in sequences}
        drafting = 0.0
        if self._head:
            ready = [s for s in sequences if reserve(s, len(s.tokens))]
            passes = self._ask_head(self._head, chains, ready, reserve) if room else 0
            self._head.keep_up(ready)
            drafting = passes * self._head.cost
        return self._rows(chains, drafting)

    def note(self, step: Step, seconds: float) -> None:
        if not step.is_decode:
            return
        seconds -= sum(self._head.seconds) if self._head else 0
        self.cost.note(len(step.chunks), seconds)
        self.drafted += sum(bool(chunk.drafts) for chunk in step.chunks)
        if self._head:
            self._head.note_step(seconds / self.cost.of(len(step.chunks)))

    @property
    def _is_probe_due(self) -> bool:
        return self.cost.age >= _STEPS_BETWEEN_PROBES

    def _probe_size(self, chances: list[float]) -> int:
        """How many drafts to measure the cost by, when none seems to pay."""
        return 1

    def _rows(self, chains: Chains, drafting: float) -> list[Chunk]:
        offers = self._best_offers(chains)
        rates = self._rates(len(chains), offers, drafting)
        count = rates.index(max(rates))
        if self._is_probe_due and len(chains) + count == self.cost.last_rows:
            count = 0 if count else self._probe_size([offer.chance for offer in offers])
        return [offer.row() for offer in offers[:count]]

    def _free_guesses(self, sequence: Sequence, room: int) -> list[Guess]:
        if not (self._make_drafter and room):
            return []
        sequence.drafter = sequence.drafter or self._make_drafter()
        return list(itertools.islice(sequence.drafter.guesses(sequence.tokens), room))

    def _ask_head(
        self,
        head: HeadDrafter,
        chains: dict[Sequence, list[Guess]],
        sequences: list[Sequence],
        reserve: Reserve,
    ) -> int:
        """Puts its guesses in place of worse ones while that pays. Returns the passes it made."""
        free_chances = {s: chain[0].chance if chain else -1.0 for s, chain in chains.items()}
        wanted = (s for s in sequences if head.expects(s, 0) - head.cost > free_chances[s])
        own: dict[Sequence, list[Guess]] = {s: [] for s in wanted if head.can_guess(s)}
        self._steps_since_head_probe += 1
        for passes in itertools.count():
            own = {
                s: chain
                for s, chain in own.items()
                if passes < min(self._most_rows - len(chains), most_drafts(s))
                and reserve(s, len(s.tokens) + passes - 1)
            }
            if not own:
                break
            hoped = {s: [*chain, Guess(-1, head.expects(s, passes))] for s, chain in own.items()}
            spent = passes * head.cost
            if self._best_rate(chains | hoped, spent + head.cost) <= self._best_rate(chains, spent):
                if self._steps_since_head_probe < STEPS_BETWEEN_HEAD_PROBES:
                    break
                self._steps_since_head_probe = 0
            head.extend(own)
            own = {s: chain for s, chain in own.items() if chain[0].chance > free_chances[s]}
            chains |= own
        return passes

    def _best_offers(self, chains: Chains) -> list[_Offer]:
        offers = [offer for pair in chains.items() for offer in _offers(*pair)]
        offers.sort(key=lambda offer: -offer.chance)
        return offers[: max(0, self._most_rows - len(chains))]

    def _best_rate(self, chains: Chains, drafting: float) -> float:
        return max(self._rates(len(chains), self._best_offers(chains), drafting))

    def _rates(self, streams: int, offers: list[_Offer], drafting: float) -> list[float]:
        """The tokens that a step is expected to give for its cost, by the offers that it takes."""
        tokens = itertools.accumulate((offer.chance for offer in offers), initial=float(streams))
        return [n / (self.cost.of(rows) + drafting) for rows, n in enumerate(tokens, streams)]


def most_drafts(sequence: Sequence) -> int:
    return sequence.request.max_tokens - sequence.generated - 1


def _offers(sequence: Sequence, guesses: list[Guess]) -> Iterator[_Offer]:
    chance = 1.0
    drafts: tuple[int, ...] = ()
    for guess in guesses[: most_drafts(sequence)]:
        if guess.token in sequence.request.stop_tokens:
            return
        chance, drafts = chance * guess.chance, (*drafts, guess.token)
        yield _Offer(chance, sequence, drafts)
