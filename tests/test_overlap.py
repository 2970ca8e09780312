"""A step that is launched before the last one's tokens are read draws what it otherwise would."""

import pytest

from ktserve.runner.runner import Runner
from ktserve.scheduler.requests import GrammarError
from tests.devices import on_a_gpu
from tests.models import random_tokens
from tests.stand_in import request
from tests.stream_models import write_stream_model
from tests.test_speculation import COMMON, OPTIONS
from tests.watching import Watched


class Switch:
    """An engine with overlap on or off. The CPU gets the one kernel that overlap needs."""

    def __init__(self, monkeypatch, model, device):
        self.llm = Watched(monkeypatch, model, device, speculation="off", cache_lens=1024).llm
        self.is_on, self.steps_ahead = False, 0
        engine, runner = self.llm._engine, self.llm._engine._runner
        assert runner.overlaps == (device == "gpu")
        monkeypatch.setattr(Runner, "overlaps", property(lambda _: self.is_on))
        begin = runner.feed.begin

        def begin_and_fill(*args, **kwargs):
            self.steps_ahead += len(engine._running)
            packed = begin(*args, **kwargs)
            if device == "cpu":
                ids = runner.feed.batch(packed).token_ids
                ids[ids < 0] = runner.feed.sampled[-1 - ids[ids < 0]].clamp(min=0)
            return packed

        monkeypatch.setattr(runner.feed, "begin", begin_and_fill)

    def replies(self, is_on, options):
        self.is_on = is_on
        prompts = [random_tokens(n, 5 + n) for n in range(len(options))]
        pairs = zip(prompts, options, strict=True)
        generations = [self.llm._start_texts([p], 1, COMMON | each)[0] for p, each in pairs]
        return [(d.tokens, d.logprobs, d.finish_reason) for d in self.llm._finish(generations)]


@pytest.mark.parametrize("device", ["cpu", *on_a_gpu("gpu")])
def test_every_option_overlaps(monkeypatch, tiny_gguf, device):
    switch = Switch(monkeypatch, tiny_gguf, device)
    # A GPU rounds by the batch, which is larger for one step after a stream has stopped.
    together = [list(OPTIONS.values())] if device == "cpu" else []
    for options in [*together, *([each] for each in OPTIONS.values())]:
        expected, switch.steps_ahead = switch.replies(False, options), 0
        assert switch.replies(True, options) == expected
        assert switch.steps_ahead >= max(len(reply[0]) for reply in expected) - len(options)


@pytest.mark.parametrize("name", ["penalties", "grammar"])
def test_the_comparison_notices_a_draw_that_comes_too_soon(monkeypatch, tiny_gguf, name):
    switch, launch = Switch(monkeypatch, tiny_gguf, "cpu"), Runner.launch
    options = [OPTIONS[name] | {"top_k": 4, "logit_bias": {5: 5}}]
    expected = switch.replies(False, options)
    monkeypatch.setattr(Runner, "launch", lambda *args: (now := launch(*args), now.resume())[0])
    try:
        assert switch.replies(True, options) != expected
    except GrammarError:
        assert name == "grammar"


@pytest.mark.parametrize("device", ["cpu", *on_a_gpu("gpu")])
def test_ngram_rows_wait_for_their_tokens(monkeypatch, tmp_path, device):
    switch = Switch(monkeypatch, write_stream_model(tmp_path, "qwen4-exp"), device)
    options = [{"max_tokens": 8}]
    assert switch.replies(True, options) == switch.replies(False, options)
    assert switch.steps_ahead == 7
    stages = switch.llm._engine._runner._stages
    assert [stage.units.start for stage in stages.cut] == ([0, 2] if device == "cpu" else [0, 2, 3])
    assert stages.early == 1
    # A stream that is cancelled leaves a row without a token in the step ahead.
    engine, switch.is_on = switch.llm._engine, True
    engine.add(request(0, [1, 2], 9))
    engine.step()
    engine.cancel(0)
    assert engine.step() == engine.step() == []
    assert engine.idle
