"""Steps of a few prompt tokens, replayed as single-token rows, give what eager steps give."""

import pytest
import torch

from ktserve.kernels.references import relative_error
from ktserve.kvcache.sizes import SCRATCH
from ktserve.operators.base import Mixer
from ktserve.runner import runner
from ktserve.scheduler.short_steps import ShortSteps
from tests import models
from tests.devices import on_a_gpu
from tests.models import random_tokens
from tests.stand_in import StandIn, request
from tests.stream_heads import write_with_head
from tests.stream_models import write_stream_model
from tests.test_runner import GREEDY, assert_right, tiny
from tests.test_scheduler import words
from tests.watching import Watched

WRITERS = {"qwen4-exp": write_stream_model}


def count_eager_steps(llm):
    eager = []
    llm._engine.model.trunk.register_forward_hook(lambda *_: eager.append(1))
    return eager


def conversations(llm, **options):
    """Three prompts that join one another's decode steps, and then a next turn of each."""
    prompts = [random_tokens(n, length) for n, length in enumerate([2, 45, 30])]
    first = llm.generate(prompts, max_tokens=6, **GREEDY | options)
    turns = [prompt[:-1] + random_tokens(9, 7) for prompt in prompts]
    return prompts + turns, first + llm.generate(turns, max_tokens=2, **GREEDY)


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-next", "qwen4-exp"])
def test_rows_give_the_same_bits(monkeypatch, tmp_path, family):
    model = WRITERS.get(family, models.write_tiny_safetensors)(tmp_path, family)
    # Only a GPU has such graphs. The CPU's rows are in order as long as it has one thread.
    flags = {"cpu_infer": 1, "speculation": "off", "max_batch_size": 3}
    plain = Watched(monkeypatch, model, "cpu", **flags).llm
    monkeypatch.setattr(runner, "short_step_sizes", lambda _: [16, 32])
    llm = Watched(monkeypatch, model, "cpu", **flags).llm
    llm._engine.scheduler._short_steps = ShortSteps(32, per_eager_step=3)
    eager = count_eager_steps(llm)
    got, expected = (conversations(each, prompt_logprobs=1)[1] for each in (llm, plain))
    assert not eager
    assert got[4].cached_tokens == 32
    for field in ("tokens", "logprobs", "prompt_logprobs", "cached_tokens"):
        assert [getattr(each, field) for each in got] == [getattr(each, field) for each in expected]


@pytest.mark.parametrize("gpu_experts", on_a_gpu(1, 99))
@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-next", "deepseek-v3"])
def test_on_a_gpu(monkeypatch, tmp_path, family, gpu_experts):
    ungrouped = {"n_routed_experts": 5, "n_group": 1, "topk_group": 1}
    model = tiny(tmp_path, family, **ungrouped if family == "deepseek-v3" else {})
    flags = {"chunk_size": 512, "max_batch_size": 3}
    llm = Watched(monkeypatch, model, "gpu", gpu_experts=gpu_experts, **flags).llm
    llm._engine.scheduler._short_steps = ShortSteps(64, per_eager_step=2)
    eager = count_eager_steps(llm)
    assert_right(model, *conversations(llm))
    assert not eager


@pytest.mark.parametrize("device", ["cpu", *on_a_gpu("gpu")])
def test_an_mtp_head_gets_every_tokens_state(monkeypatch, tmp_path, device):
    model, keys = write_with_head(tmp_path, "qwen4-exp"), []
    for sizes in ([], [16]):
        monkeypatch.setattr(runner, "short_step_sizes", lambda _, sizes=sizes: sizes)
        llm = Watched(monkeypatch, model, device, cpu_infer=1, speculation="mtp").llm
        eager = count_eager_steps(llm)
        llm.generate([random_tokens(0, 11)], max_tokens=1, **GREEDY)
        assert len(eager) == (not sizes)
        mixer = llm._engine.model.plan.meta_model.operators(Mixer, with_head=True)[-1]
        keys.append(mixer.paged_tensors()[0][SCRATCH + 1 :].view(torch.float16).float())
    assert keys[0].any()
    assert relative_error(*keys) <= (1e-2 if device == "gpu" else 0)


@pytest.mark.parametrize(
    ("prompts", "cached", "steps"),
    [
        ([20, 20, 20], 0, [60]),
        ([100, 50], 0, [64, 64, 22]),
        ([100, 100], 0, [200]),
        ([100], 1024, [64, 36]),
        ([100], 8192, [100]),
    ],
)
def test_prompts_are_cut_only_where_that_beats_an_eager_step(prompts, cached, steps):
    model, history = StandIn(16384, 8192, 4), words(-1, cached)
    model.scheduler._short_steps = ShortSteps(64, per_eager_step=3)
    if history:
        model.run(request(-1, [*history, 0]))
    model.steps.clear()
    model.run(*(request(n, history + words(n, length)) for n, length in enumerate(prompts)))
    assert [step.tokens for step in model.steps] == steps
