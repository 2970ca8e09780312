"""The scheduler over a stand-in model whose tokens depend on what the KV pages really hold."""

import random
import zlib

import pytest

from ktserve.engine.messages import Generate, Sampling
from ktserve.engine.scheduler import Scheduler
from ktserve.engine.sequence import Sample

STOP = 0


def next_token(context):
    return zlib.crc32(bytes(context)) % 50


def alone(request):
    tokens = list(request.prompt)
    while len(tokens) - len(request.prompt) < request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_tokens:
            break
    return tokens[len(request.prompt) :]


class Model:
    def __init__(self):
        self.slots = {}
        self.sampled = []
        self.computed = 0

    def launch(self, step):
        sampled = []
        for sequence, start, end, _, samples, source_row in step.chunks:
            tokens = sequence.tokens[start:end] or [self.sampled[source_row]]
            slots = [(sequence.pages[at // 16], at % 16) for at in range(end)]
            self.slots.update(zip(slots[start:], tokens, strict=True))
            self.computed += end - start
            if samples:
                sampled.append(next_token([self.slots[slot] for slot in slots]))
        self.sampled = sampled
        return step, [Sample(token) for token in sampled]


def request(number, prompt, max_tokens, stops=()):
    return Generate(
        id=number,
        prompt=prompt,
        max_tokens=max_tokens,
        sampling=Sampling(),
        stop_tokens=frozenset(stops),
    )


@pytest.mark.parametrize("seed", range(60))
def test_random_traffic(seed):
    rng, model = random.Random(seed), Model()
    pages, chunk, most = rng.randint(8, 30), rng.choice([1, 7, 40, 200]), rng.randint(1, 6)
    scheduler = Scheduler(pages, chunk, most)
    stems = [rng.choices(range(50), k=80) for _ in range(3)]
    arrivals = [
        request(n, rng.choice(stems)[: rng.randint(1, 80)], rng.randint(1, 48), [STOP] * (n % 2))
        for n in range(25)
    ]
    unsent, tokens, ended, cancelled = list(arrivals), [[] for _ in arrivals], set(), set()
    running = None
    for _ in range(5000):
        if unsent and rng.random() < 0.3:
            scheduler.add(unsent.pop())
        if rng.random() < 0.03 and (victim := rng.randrange(25)) >= len(unsent):
            scheduler.cancel(victim)
            cancelled.add(victim)
        step, samples = running or model.launch(scheduler.schedule())
        assert len(step.chunks) <= most
        assert sum(each.end - each.start for each in step.chunks) <= chunk + most
        ahead = seed % 2 and step.chunks and scheduler.can_run_ahead
        running = model.launch(scheduler.schedule()) if ahead else None
        for output in scheduler.finish(step, samples):
            assert output.id not in ended | cancelled
            tokens[output.id].append(output.token)
            ended |= {output.id} if output.finish else set()
        if scheduler.idle and not unsent:
            break
    assert scheduler.idle
    assert scheduler.pool.available == pages
    for each, got in zip(arrivals, tokens, strict=True):
        assert got == (alone(each)[: len(got)] if each.id in cancelled else alone(each))


def run(scheduler, model, steps):
    return [
        output
        for _ in range(steps)
        for output in scheduler.finish(*model.launch(scheduler.schedule()))
    ]


def test_a_cancelled_request_leaves_its_prefix():
    scheduler, model = Scheduler(20, 512, 4), Model()
    scheduler.add(request(0, [1] * 100, 50))
    answer = [output.token for output in run(scheduler, model, 20)]
    scheduler.cancel(0)
    scheduler.add(request(1, [1] * 100 + answer + [2] * 5, 1))
    assert run(scheduler, model, 1)[0].cached_tokens == 112


def test_streams_go_on_during_a_long_prompt():
    scheduler, model = Scheduler(100, 512, 4), Model()
    scheduler.add(request(0, [1], 50))
    run(scheduler, model, 1)
    scheduler.add(request(1, [2] * 1000, 1))
    assert [output.id for output in run(scheduler, model, 5)] == [0] * 5


def test_non_finite_logits_fail_one_request_and_are_not_cached():
    scheduler = Scheduler(20, 512, 4)
    for number in range(2):
        scheduler.add(request(number, [number] * 40, 5))
    outputs = scheduler.finish(scheduler.schedule(), [Sample(-1), Sample(3)])
    assert [output.finish for output in outputs] == ["error", None]
    scheduler.add(request(2, [0] * 40, 1))
    assert scheduler.schedule().chunks[-1].start == 0
