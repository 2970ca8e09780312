"""Open streams decode between the layers of a long prompt's step, which changes no answer."""

import time

import pytest

from ktserve.operators.ngram_rows import RowReader
from ktserve.runner import runner
from ktserve.scheduler import scheduler
from tests import deepseek_v4, heads, models, stream_heads
from tests.devices import on_a_gpu
from tests.models import random_tokens
from tests.test_runner import GREEDY, assert_right, tiny
from tests.test_towers import Served
from tests.towers import write_seeing
from tests.watching import Watched

FLAGS = {"chunk_size": 128, "cache_lens": 1024, "max_batch_size": 3}
WRITERS = {
    "qwen3.5": heads.write_with_head,
    "qwen4-exp": stream_heads.write_with_head,
    "deepseek-v4": lambda folder, _: deepseek_v4.write_saved(folder),
}
STREAM, HISTORY = random_tokens(0, 9), random_tokens(1, 60)
LONG = HISTORY[:-1] + random_tokens(2, 240)


@pytest.fixture
def pauses(monkeypatch):
    """The pauses so far. Each step of over 64 prompt tokens has one after every layer."""
    made, pause = [], scheduler.Scheduler.pause
    monkeypatch.setattr(runner.Runner, "streams_experts", True)
    monkeypatch.setattr(runner, "_MOST_UNPAUSED_TOKENS", 64)
    monkeypatch.setattr(scheduler, "seconds_between_pauses", lambda _: 0)

    def count(self, step):
        made.extend(filter(None, [result := pause(self, step)]))
        return result

    monkeypatch.setattr(scheduler.Scheduler, "pause", count)
    return made


def interrupted(llm):
    """A stream's completion, and that of a next turn which arrives once it is open."""
    llm.generate([HISTORY], max_tokens=1)
    stream = llm.stream(STREAM, max_tokens=30, **GREEDY)
    next(stream)
    [long] = llm.generate([LONG], max_tokens=3, **GREEDY)
    assert long.cached_tokens >= 48
    return [list(stream)[-1].completion, long]


def test_no_pause_comes_while_ngram_rows_are_read(monkeypatch, tmp_path, pauses):
    llm = Watched(monkeypatch, WRITERS["qwen4-exp"](tmp_path, "qwen4-exp"), "cpu", **FLAGS).llm
    read, during = RowReader.read, []

    def slowly(self, rows, pinned):
        if len(rows) > 500:
            time.sleep(0.2)
            during.append(len(pauses))
        return read(self, rows, pinned)

    monkeypatch.setattr(RowReader, "read", slowly)
    interrupted(llm)
    assert pauses and during == [0]


@pytest.mark.parametrize("family", ["gpt-oss", "glm-dsa", "gemma4", *WRITERS])
def test_the_same_bits(monkeypatch, tmp_path, pauses, family):
    model = WRITERS.get(family, models.write_tiny_safetensors)(tmp_path, family)
    got = interrupted(Watched(monkeypatch, model, "cpu", **FLAGS).llm)
    count = len(pauses)
    monkeypatch.setattr(runner, "_MOST_UNPAUSED_TOKENS", 1000)
    expected = interrupted(Watched(monkeypatch, model, "cpu", **FLAGS).llm)
    assert 2 <= count == len(pauses)
    assert [(c.tokens, c.logprobs) for c in got] == [(c.tokens, c.logprobs) for c in expected]


@pytest.mark.parametrize("device", on_a_gpu("gpu"))
def test_with_streamed_experts(monkeypatch, tmp_path, pauses, device):
    model = tiny(tmp_path, "qwen3-next")
    llm = Watched(monkeypatch, model, device, gpu_experts=1, **FLAGS).llm
    assert_right(model, [STREAM, LONG], interrupted(llm))
    assert pauses


def test_with_an_image_and_a_cancelled_prompt(monkeypatch, tmp_path, pauses):
    served = Served(monkeypatch, model := write_seeing(tmp_path, "qwen3-vl"), **FLAGS)
    stream, outputs = model.request(0, 5, count=20), []
    seeing = model.request(1, 40, model.picture(1, 3, 4), 50, count=2)
    served.engine.add(stream)
    outputs += served.engine.step()
    served.engine.add(model.request(2, 100, count=2))
    outputs += served.engine.step()
    served.engine.cancel(2)
    assert len(pauses) == 1
    outputs += served.engine.step()
    assert len(pauses) == 1
    served.engine.add(seeing)
    while not served.engine.idle:
        outputs += served.engine.step()
    assert len(pauses) > 1
    for each in (stream, seeing):
        assert served.error(each, [o for o in outputs if o.id == each.id]) < 5e-3
