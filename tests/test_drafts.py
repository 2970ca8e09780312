"""What lookup guesses, and how many of its guesses a step verifies. Time here is simulated."""

import itertools
import random
from collections import deque

import pytest

from ktserve.scheduler.speculation.head import HeadDrafter
from ktserve.scheduler.speculation.lookup import Lookup
from ktserve.scheduler.speculation.overlapped import Guessed, OverlappedSpeculator
from ktserve.scheduler.speculation.row_cost import RowCost
from ktserve.scheduler.speculation.speculator import Speculator
from tests.stand_in import StandIn, request


def guessed(lookup, tokens, count=4):
    return [guess.token for guess in itertools.islice(lookup.guesses(tokens), count)]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3, 1], []),
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 1, 2, 4, 1, 2], [4, 1, 2, 4]),
        ([0, 1, 2, 3, 1, 2, 4, 0, 1, 2], [3, 1, 2, 4]),
        ([7, 7, 7], [7, 7, 7, 7]),
        ([0xD800, 2**21, 5, 0xD800, 2**21], [5, 0xD800, 2**21, 5]),
    ],
)
def test_lookup_continues_the_latest_of_the_longest_matches(tokens, expected):
    assert guessed(Lookup(), tokens) == expected


@pytest.mark.parametrize("seed", range(5))
def test_lookup_keeps_a_longest_match_as_the_text_grows(seed):
    rng, lookup, tokens = random.Random(seed), Lookup(), []
    for _ in range(100):
        tokens += rng.choices(range(3), k=rng.randint(1, 4))
        following = [
            {tokens[at] for at in range(n, len(tokens)) if tokens[at - n : at] == tokens[-n:]}
            for n in range(2, 17)
        ]
        best = next(filter(None, reversed(following)), None)
        assert guessed(lookup, tokens, 1) in ([[token] for token in best] if best else [[]])


@pytest.mark.parametrize("share", [0.05, 0.3, 1.0])
def test_a_rows_cost_is_found_through_noise_stalls_and_drift(share):
    rng, cost = random.Random(0), RowCost()
    for step in range(200):
        rows, stall = rng.choice([1, 1, 2, 5, 8]), 20 if rng.random() < 0.05 else 1
        cost.note(rows, (1 + step / 50) * (1 + share * (rows - 1)) * rng.uniform(0.9, 1.1) * stall)
    assert cost.share == pytest.approx(share, rel=0.3)


def rewritten(rng):
    """A file, and then the same with a change in about every fortieth token."""
    file = rng.choices(range(200), k=600)
    return file + [rng.randrange(200) if rng.random() < 0.025 else token for token in file]


def prose(rng):
    """Few words, so that short matches abound and are seldom right."""
    return rng.choices(range(12), k=1200)


def speed_up(text, share, streams=1):
    """Of writing the second half of the text, if a row adds `share(model)` of a step."""

    def seconds(speculator):
        def cost(rows):
            return 1 + share(model) * (rows - 1) if rows <= 8 else 0

        def draw(_, position):
            return text[position]

        model = StandIn(8192, 4096, 8, cost=cost, speculator=speculator, draw=draw)
        for number in range(streams):
            model.add(request(number, text[:600], 600))
        while not model.idle:
            model.step()
        assert all(model.tokens(number) == text[600:] for number in range(streams))
        return model.now

    return seconds(None) / seconds(Speculator(Lookup, 8))


@pytest.mark.parametrize(
    ("write", "share", "streams", "least"),
    [
        (rewritten, 0.1, 1, 3.3),
        (rewritten, 0.4, 1, 1.6),
        (rewritten, 0.1, 3, 1.7),
        (rewritten, 1.5, 1, 0.97),
        (prose, 0.1, 1, 0.97),
        (prose, 0.4, 1, 0.97),
        (prose, 1.5, 1, 0.96),
        (prose, 0.4, 3, 0.97),
    ],
)
def test_drafts_follow_acceptance_and_cost(write, share, streams, least):
    assert speed_up(write(random.Random(0)), lambda _: share, streams) > least


def test_drafting_resumes_once_rows_are_cheap_again():
    text = rewritten(random.Random(0))
    assert speed_up(text, lambda model: 2 if len(model.tokens(0)) < 100 else 0.1) > 1.2


class SimulatedHead:
    """Right at `rate(position)`, and a pass takes `cost` of a step."""

    def __init__(self, text, rate, cost):
        self._text, self._rate, self._cost, self._rng = text, rate, cost, random.Random(1)
        self.model = None

    def can_guess(self, _):
        return True

    def guess(self, drafts):
        self.model.now += self._cost
        places = [len(stream.tokens) + len(own) for stream, own in drafts.items()]
        return [(self._text[at] ^ (self._rng.random() > self._rate(at)), 0.7) for at in places]

    def keep_up(self, _):
        pass


def speed_up_with_head(text, rate, share, cost, requests=1):
    """Of writing the second half of the text in so many replies, one after another."""
    head, length = SimulatedHead(text, rate, cost), 600 // requests
    model = head.model = StandIn(
        *(8192, 4096, 8),
        cost=lambda rows: 1 + share * (rows - 1) if rows <= 8 else 0,
        speculator=Speculator(Lookup, 8, HeadDrafter(head, lambda: model.now)),
        draw=lambda _, position: text[position],
    )
    for start in range(600, 1200, length):
        model.add(request(start, text[:start], length))
        while not model.idle:
            model.step()
        assert model.tokens(start) == text[start : start + length]
    return (600 - requests) / model.now


def best_fixed_speed_up(rate, share, cost):
    return max(sum(rate**n for n in range(k + 1)) / (1 + k * (share + cost)) for k in range(8))


@pytest.mark.parametrize(
    ("rate", "share", "cost"),
    [(0.75, 0.05, 0.05), (0.75, 0.3, 0.15), (0.9, 0.3, 0.05), (0.5, 0.6, 0.2), (0.9, 0.1, 1.2)],
)
def test_a_head_is_used_about_as_well_as_any_fixed_number_of_drafts(rate, share, cost):
    text = random.Random(0).choices(range(200), k=1200)
    found = speed_up_with_head(text, lambda _: rate, share, cost)
    assert found > 0.92 * best_fixed_speed_up(rate, share, cost)


@pytest.mark.parametrize("requests", [1, 10])
def test_a_head_that_is_never_right_costs_little(requests):
    text = random.Random(0).choices(range(200), k=1200)
    assert speed_up_with_head(text, lambda _: 0, 0.3, 0.15, requests) > 0.97


def test_a_head_is_used_again_once_it_is_right():
    text = random.Random(0).choices(range(200), k=1200)
    assert speed_up_with_head(text, lambda at: at > 800, 0.1, 0.1) > 1.3


def test_lookup_serves_where_it_is_better_than_the_head():
    assert speed_up_with_head(rewritten(random.Random(0)), lambda _: 0.75, 0.1, 0.15) > 3.3


class SimulatedGpu(StandIn):
    """With a head that is right at `rate`. A step that nothing hides the host behind is longer."""

    ROW, PASS, STALL = 0.1, 0.1, 0.15

    def __init__(self, text, rate, jump):
        self._jump = jump
        self.now, head = 0, None if rate is None else self
        options = {"slots": 40, "ahead": "overlap", "cost": self._seconds}
        options["speculator"] = OverlappedSpeculator(Lookup, 8, head, lambda: self.now)
        super().__init__(8192, 4096, 8, draw=lambda _, position: text[position], **options)
        self._text, self._rate, self._rng = text, rate, random.Random(1)
        self._decide, self._behind, self._delays = None, deque(), deque()
        schedule = self.scheduler.schedule
        self.scheduler.schedule = lambda *args: self._queue(schedule(*args))

    def order(self, decide):
        self._decide = decide

    def coming(self):
        chains = self._behind[-1][1] if self._behind else {}
        return {s: [-1 - n for n in range(len(tokens))] for s, (_, tokens) in chains.items()}

    def made_before(self, step):
        while self._behind[0][0] is not step:
            _, chains, passes = self._behind.popleft()
            yield from [Guessed(chains, self.PASS, passes)] * bool(passes)

    def cost(self, rows):
        return 1 + self.ROW * (rows - 1) + self._jump * (rows > 1)

    def _seconds(self, rows):
        return self._delays.popleft() + (self.cost(rows) if rows <= 8 else 0)

    def _queue(self, step):
        if not step.chunks:
            return step
        _, chains, passes = self._behind[-1] if self._behind else (None, {}, 0)
        self._delays.append(max(passes * self.PASS, 0 if self.running else self.STALL))
        starts = {}
        for row, chunk in enumerate(step.chunks):
            drafts = [t if t >= 0 else chains[chunk.sequence][1][-1 - t] for t in chunk.drafts]
            step.chunks[row] = chunk._replace(drafts=tuple(drafts))
            if drafts == self._text[chunk.end - len(drafts) : chunk.end]:
                starts[chunk.sequence] = chunk.end + 1
        (streams, passes), self._decide = self._decide() if self._decide else ([], 0), None
        chains = {s: (starts[s], self._guess(starts[s], passes)) for s in streams if passes}
        self._behind.append((step, chains, passes))
        return step

    def _guess(self, start, count):
        following = [*self._text[start : start + count], *[0] * count][:count]
        return [token ^ (self._rng.random() > self._rate) for token in following]


def speed_up_on_a_gpu(text, rate, streams=1, jump=0):
    """Of writing the second half of the text, over plain steps that all overlap."""
    model = SimulatedGpu(text, rate, jump)
    for number in range(streams):
        model.add(request(number, text[:600], 600))
    while not model.idle:
        model.step()
    assert all(model.tokens(number) == text[600:] for number in range(streams))
    return 599 * model.cost(streams) / model.now


@pytest.mark.parametrize(
    ("write", "rate", "streams", "least"),
    [
        (prose, None, 1, 0.99),
        (prose, 0, 1, 0.98),
        (prose, 0, 3, 0.98),
        (prose, 0.72, 1, 0.95 * best_fixed_speed_up(0.72, 0.1, 0.1)),
        (prose, 0.72, 2, 1.3),
        (rewritten, None, 1, 2.8),
        (rewritten, 0.72, 1, 3.0),
    ],
)
def test_a_gpu_gives_up_overlap_only_for_drafts_that_pay(write, rate, streams, least):
    assert speed_up_on_a_gpu(write(random.Random(0)), rate, streams) > least


def test_several_drafts_are_found_to_pay_where_one_does_not():
    best = max(sum(0.72**n for n in range(k + 1)) / (1.6 + 0.2 * k) for k in range(8))
    assert speed_up_on_a_gpu(prose(random.Random(0)), 0.72, jump=0.6) > 0.93 * best > 1.1
