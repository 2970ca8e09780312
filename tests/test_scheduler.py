"""Which tokens each step computes: any traffic gets right answers, and nobody is held up."""

import itertools
import random

import pytest

from ktserve.kvcache.groups import FullGroup
from ktserve.kvcache.store import PrefixStore
from ktserve.scheduler.requests import Sampling
from ktserve.scheduler.sequence import Sample
from ktserve.scheduler.short_steps import ShortSteps
from ktserve.scheduler.speculation.head import HeadDrafter
from ktserve.scheduler.speculation.speculator import Speculator
from tests.stand_in import VOCABULARY, Oracle, StandIn, alone, request

STOP = 0
KINDS = {"full": {}, "window": {"windows": (0, 40)}, "recurrent": {"slots": 20}}


def words(seed, count):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


def next_token(tokens):
    return alone(request(0, tokens))[0]


class OracleHead:
    """Checks that it has a page for each key that a head would store."""

    def __init__(self, rng):
        self._oracle = Oracle(next_token, rng, mistakes=0.4)
        self.can_guess, self.keep_up = lambda _: True, lambda _: None

    def guess(self, drafts):
        texts = {stream: stream.tokens + own for stream, own in drafts.items()}
        for stream, text in texts.items():
            assert all(table.pages[(len(text) - 2) // 16] for table in stream.tables.values())
        return [next(self._oracle.guesses(text)) for text in texts.values()]


@pytest.mark.parametrize("seed", range(240))
def test_random_traffic(seed):
    rng, has_drafts = random.Random(seed), seed >= 160
    pages, chunk, most = rng.randint(14, 60), rng.choice([2, 7, 40, 200]), rng.randint(1, 6)
    # Drafts need spare rows, and steps without a prompt's tokens.
    chunk, most = (chunk + 9, most + 2) if has_drafts else (chunk, most)
    head = HeadDrafter(OracleHead(rng), lambda: 0) if seed % 2 else None
    lookup = None if head else lambda: Oracle(next_token, rng)
    speculator = Speculator(lookup, most, head) if has_drafts else None
    model = StandIn(
        *(16 * pages, chunk, most),
        windows=rng.choice([(0,), (0,), (0, 9), (0, 20, 70), (33,)]),
        slots=rng.choice([0, most + rng.randint(2, 6)]),
        store=rng.choice([None, PrefixStore(1600)]),
        ahead=(ahead := rng.choice([None, "overlap", "pipeline"])),
        unpaused=None if ahead == "pipeline" or seed % 5 < 2 else 4,
        costly=rng.random() < 0.5,
        cost=(lambda tokens: 10 + tokens) if has_drafts else float,
        speculator=speculator,
    )
    model.scheduler._short_steps = ShortSteps(min(chunk, 16), 3) if seed % 3 == 0 else None
    stems = [words(rng.random(), 170) for _ in range(3)]
    arrivals = [
        request(
            n,
            rng.choice(stems)[: rng.randint(1, rng.choice([10, 170]))]
            + words(n, rng.choice([0, 5])),
            rng.randint(1, 48),
            [STOP] * (n % 2),
        )
        for n in range(20)
    ]
    unsent, cancelled = list(arrivals), set()
    while unsent or not model.idle:
        assert len(model.steps) < 5000
        while unsent and rng.random() < 0.3:
            model.add(unsent.pop())
        if rng.random() < 0.03 and (victim := rng.randrange(20)) >= len(unsent):
            model.cancel(victim)
            model.ended_at[victim] = model.now
            cancelled.add(victim)
        before, is_idle = model.now, model.idle
        model.step()
        assert is_idle or model.now > before
    assert all(len(step.chunks) <= most and step.tokens <= chunk + most for step in model.steps)
    assert all(group.pool.available == group.pool.capacity for group in model.cache.groups)
    for each in arrivals:
        got = model.tokens(each.id)
        assert got == (alone(each)[: len(got)] if each.id in cancelled else alone(each))
    assert not has_drafts or 0 < speculator.accepted < speculator.drafted


def test_a_cancelled_request_leaves_its_prefix():
    model = StandIn(320, 512, 4)
    model.add(request(0, [1] * 100, 50))
    for _ in range(20):
        model.step()
    model.scheduler.cancel(0)
    assert model.run(request(1, [1] * 100 + model.tokens(0) + [2] * 5)) == [112]


def test_streams_go_on_during_a_long_prompt():
    model = StandIn(1600, 512, 4)
    model.add(request(0, [1], 50))
    model.step()
    model.add(request(1, [2] * 1000))
    for _ in range(5):
        model.step()
    assert (len(model.tokens(0)), model.tokens(1)) == (6, [])


def test_non_finite_logits_fail_one_request_and_are_not_cached():
    scheduler = StandIn(320, 512, 4).scheduler
    for number in range(2):
        scheduler.add(request(number, [number] * 40, 5))
    outputs = scheduler.finish(scheduler.schedule(), [Sample(-1), Sample(3)])
    assert [output.finish for output in outputs] == ["error", None]
    scheduler.add(request(2, [0] * 40))
    assert scheduler.schedule().chunks[-1].start == 0


def test_progress_is_reported_after_each_chunk_if_asked_for():
    model = StandIn(1600, 100, 4)
    model.run(request(0, words(0, 40)))
    model.add(request(1, words(0, 300), report_progress=True))
    model.run()
    reports = [(output.prefilled, output.cached_tokens) for output in model.outputs[1]]
    assert reports == [(132, 32), (232, 32), (0, 32)]


def on_the_cpu(tokens):
    return 0.012 + 0.008 * tokens


def over_pcie(tokens):
    """Each token needs 8 of 128 experts, and copying all of them takes 0.7 seconds."""
    return 0.003 + max(
        0.7 * (1 - (1 - 8 / 128) ** tokens) / (3 if tokens < 16 else 1), tokens / 2e4
    )


MACHINES = {
    "cpu": ({"chunk": 512, "cost": on_the_cpu}, 5000),
    "gpu": ({"chunk": 8192, "cost": over_pcie, "costly": True}, 40000),
}


def race(machine, arrivals, long_tokens=None):
    """Requests that arrive in the first step of a long prompt. Returns the prompt's slowdown."""
    options, length = MACHINES[machine]
    models = [StandIn(65536, batch=8, **options) for _ in range(2)]
    for model, others in zip(models, ([], arrivals), strict=True):
        model.add(request(-1, words(-1, long_tokens or length)))
        model.step()
        for each in others:
            model.add(each)
        while -1 not in model.ended_at:
            model.step()
    return models[1], models[1].now / models[0].now


@pytest.mark.parametrize("machine", MACHINES)
def test_a_short_request_passes_long_prompts(machine):
    model, slowdown = race(machine, [request(0, words(0, 4000)), request(1, words(1, 12), 4)])
    options, _ = MACHINES[machine]
    # It waits for the step that is running. Where steps are costly it rides with the next one.
    steps = 2 if machine == "gpu" else 1
    assert model.ended_at[1] < (steps + 0.2) * options["cost"](options["chunk"])
    assert model.tokens(1) == alone(request(1, words(1, 12), 4))
    assert slowdown < 1.1


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("count", "prompt", "reply"), [(300, 30, 2), (1, 10, 2000), (40, 300, 9)])
def test_no_crowd_costs_a_long_prompt_a_tenth(machine, count, prompt, reply):
    model, slowdown = race(machine, [request(n, words(n, prompt), reply) for n in range(count)])
    assert model.tokens(0)
    assert slowdown < 1.1


@pytest.mark.parametrize("length", [8192, 40000])
def test_a_stream_decodes_between_the_layers_of_a_costly_step(length):
    def run(stream_tokens, unpaused):
        model = StandIn(65536, batch=8, unpaused=unpaused, **MACHINES["gpu"][0])
        model.add(request(0, words(0, 20), stream_tokens))
        model.step()
        model.add(request(1, words(1, length)))
        while 1 not in model.ended_at:
            model.step()
        assert model.tokens(0) == alone(request(0, words(0, 20), len(model.tokens(0))))
        waits = itertools.pairwise([*model.times[0], model.now])
        return model.now - model.times[0][0], max(later - earlier for earlier, later in waits)

    (undisturbed, _), (_, whole), (seconds, paused) = run(1, 2048), run(999, None), run(999, 2048)
    assert paused < whole / 2
    assert seconds < 1.1 * undisturbed


def test_passing_adds_no_costly_step_to_a_prompt_of_whole_chunks():
    assert race("gpu", [request(0, words(0, 500))], long_tokens=3 * 8192)[1] < 1.1


def test_a_long_conversation_with_a_short_turn_counts_as_short():
    model, history = StandIn(16384, 512, 4), words(0, 3000)
    model.run(request(0, history))
    model.add(request(1, words(1, 5000)))
    model.step()
    model.add(request(2, history + words(2, 40)))
    model.step()
    assert 2 in model.ended_at


@pytest.mark.parametrize("costly", [False, True])
@pytest.mark.parametrize("chunk", [128, 8192])
@pytest.mark.parametrize("tail", [0, 100])
@pytest.mark.parametrize("kind", KINDS)
def test_equal_prefixes_that_arrive_together_are_computed_once(kind, tail, chunk, costly):
    model = StandIn(16384, chunk, 8, costly=costly, **KINDS[kind])
    model.run(*(request(n, words(-1, 1000) + words(n, tail), 3) for n in range(8)))
    assert model.computed <= 1000 + 8 * (tail + 16 + 2)
    assert sum(not step.is_decode for step in model.steps) <= (1000 + 8 * tail) // chunk + 4


def test_a_costly_step_is_not_added_to_share_a_few_pages():
    model = StandIn(16384, 8192, 8, costly=True)
    model.run(*(request(n, words(-1, 100) + words(n, 900)) for n in range(8)))
    assert len(model.steps) == 1


def test_those_that_wait_for_a_cancelled_prefix_compute_it():
    model = StandIn(4096, 128, 8)
    for number in range(3):
        model.add(request(number, words(0, 500), 2))
    model.step()
    model.scheduler.cancel(0)
    model.run()
    assert model.tokens(1) == model.tokens(2) == alone(request(1, words(0, 500), 2))
    assert model.computed < 530


def test_a_prompt_that_is_scored_waits_for_nobody():
    model, scored = StandIn(4096, 512, 8), Sampling(prompt_logprobs=0)
    model.run(request(0, words(0, 100)), request(1, words(0, 100), sampling=scored))
    assert [step.tokens for step in model.steps] == [200]


def test_a_waiting_request_is_not_looked_up_at_every_step(monkeypatch):
    model, probes, has = StandIn(2048, 2048, 4), [], FullGroup.has
    model.run(request(0, words(0, 800)))
    model.add(request(1, words(1, 800), 200))
    model.step()
    monkeypatch.setattr(FullGroup, "has", lambda *args: probes.append(1) or has(*args))
    assert model.run(request(2, words(0, 1600))) == [800]
    # One probe a step, and the prefix's 50 pages a few times over.
    assert len(probes) < 200 + 5 * 50


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_of_a_long_prompt_follow_each_other_down_a_pipeline(kind):
    model = StandIn(4096, 256, 4, ahead="pipeline", costly=True, **KINDS[kind])
    model.add(request(0, [1], 30))
    model.step()
    model.run(request(1, words(1, 3000)))
    lengths = [c.end - c.start for s in model.steps for c in s.chunks if c.sequence.request.id == 1]
    assert (model.most_running, lengths[:-1]) == (3, [256] * 11)
    assert model.tokens(0) == alone(request(0, [1], 30))
