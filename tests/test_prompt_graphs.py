"""Piecewise graphs, captured once, serve prompts of any length and the streams beside them."""

from functools import partial

import pytest
import torch

from ktserve.kernels.references import relative_error
from ktserve.kvcache.sizes import SCRATCH
from ktserve.operators import GroupedQueryAttention
from ktserve.operators.base import Mixer
from ktserve.runner import prompt_graphs, start
from tests import deepseek_v4, models
from tests.devices import HAS_GPU, needs_gpu, on_a_gpu
from tests.heads import write_with_head
from tests.minimax_m3 import write_minimax_m3
from tests.models import random_tokens
from tests.stream_models import write_stream_model
from tests.test_families import WORST_ON_A_GPU, assert_logprobs_match
from tests.test_runner import GREEDY
from tests.test_short_steps import count_eager_steps
from tests.test_towers import Served
from tests.towers import write_seeing
from tests.watching import Watched

# The interpreter is slow.
SIZES, LENGTHS = ((80, 128), (3, 170, 40)) if HAS_GPU else ((6, 12), (2, 13))
# Each has a middle layer that reads no token's id.
WRITERS = {
    "deepseek-v4": partial(deepseek_v4.write_saved, compress_ratios=[0, 4, 128], num_hash_layers=1),
    "qwen4-exp": partial(
        write_stream_model,
        family="qwen4-exp",
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        ple_layer_ids=[1],
    ),
    "glm5-next": partial(write_stream_model, family="glm5-next"),
    "minimax-m3": write_minimax_m3,
    "glm-dsa": partial(models.write_tiny_safetensors, family="glm-dsa", index_topk=4),
}


def write(folder, family):
    return WRITERS.get(family, partial(models.write_tiny_safetensors, family=family))(folder)


def with_graphs(monkeypatch, model, useful=SIZES, kind=Watched, **flags):
    """Graphs of the `useful` sizes seem quicker than any eager step, and the others slower."""

    def seconds(_, tokens):
        return 1 if tokens in useful else 3 if tokens in SIZES else 2

    monkeypatch.setattr(prompt_graphs, "_SIZES", SIZES)
    monkeypatch.setattr(start, "_seconds", seconds)
    flags = {"chunk_size": SIZES[-1], "max_batch_size": len(LENGTHS), "speculation": "off"} | flags
    return kind(monkeypatch, model, "gpu", **flags)


def most_tokens(engine):
    graphs = engine.llm._engine._runner.captured.prompt_graphs
    return graphs.most_tokens if graphs else 0


@pytest.mark.parametrize(
    "family",
    [
        *("gpt-oss", "glm-dsa"),
        *on_a_gpu("qwen3", "qwen3.5", "deepseek-v3", "gemma4", "llama"),
        *on_a_gpu("deepseek-v4", "qwen4-exp", "glm5-next", "minimax-m3"),
    ],
)
def test_against_transformers(monkeypatch, tmp_path, family):
    engine = with_graphs(monkeypatch, model := write(tmp_path, family))
    eager, prompts = count_eager_steps(engine.llm), list(map(random_tokens, range(3), LENGTHS))
    runs = engine.run_together(prompts, max_tokens=3 if HAS_GPU else 2, **GREEDY)
    assert most_tokens(engine) == SIZES[-1]
    assert not eager
    for prompt, (done, logits) in zip(prompts, runs, strict=True):
        assert_logprobs_match(model, prompt, done, logits, "gpu")


@needs_gpu
def test_a_head_scores_and_a_cached_prefix_are_as_without_graphs(monkeypatch, tmp_path):
    model, prompt, runs = write_with_head(tmp_path, "qwen3.5", top_k=5), random_tokens(0, 190), []
    for useful in (SIZES, ()):
        engine = with_graphs(monkeypatch, model, useful, speculation="mtp")
        [first] = engine.llm.generate([prompt[:100]], max_tokens=1, prompt_logprobs=0, **GREEDY)
        second, logits = engine.run(prompt, 1)
        assert second.cached_tokens == 80
        mixer = engine.llm._engine.model.plan.meta_model.operators(Mixer, with_head=True)[-1]
        keys = mixer.paged_tensors()[0][SCRATCH + 1 :].view(torch.float16).float()
        scores = torch.tensor([each.chosen for each in first.prompt_logprobs[1:]])
        runs.append((most_tokens(engine), keys, scores, logits))
    (with_them, *got), (without, *expected) = runs
    assert (with_them, without) == (SIZES[-1], 0)
    assert all(error < 1e-2 for error in map(relative_error, got, expected))


@pytest.mark.parametrize("useful", [SIZES[:1], ()])
def test_sizes_that_lose_to_an_eager_step_are_not_used(monkeypatch, tiny_granite, useful):
    assert most_tokens(with_graphs(monkeypatch, tiny_granite, useful)) == max(useful, default=0)


def test_streamed_experts_have_no_graphs(monkeypatch, tiny_granite):
    assert most_tokens(with_graphs(monkeypatch, tiny_granite, gpu_experts=1)) == 0


def test_images_run_eagerly_and_the_text_after_them_does_not(monkeypatch, tmp_path):
    model = write_seeing(tmp_path, "qwen3-vl")
    served = with_graphs(monkeypatch, model, kind=Served, gpu_experts=99)
    eager = count_eager_steps(served.llm)
    request = model.request(0, 1, model.picture(1, 2, 3), SIZES[-1] + LENGTHS[0], count=1)
    [outputs] = served.serve(request)
    assert served.error(request, outputs) < WORST_ON_A_GPU
    assert len(eager) == 1


def test_graphs_take_only_memory_that_the_plan_and_its_tower_leave(monkeypatch, tmp_path):
    model = with_graphs(monkeypatch, write_seeing(tmp_path, "qwen3-vl")).llm._engine.model
    plan, budget = model.plan, model.plan.budgets["cuda:0"]
    plan.images.bytes["cuda:0"] = tower = 1000
    taken = budget.limit - plan.costs.room("cuda:0", plan.chosen) + plan.homes["cuda:0"].vram
    smaller = plan.costs.activations("cuda:0", plan.chosen._replace(chunk_tokens=SIZES[0]))
    for free, expected in [(smaller, [SIZES[0]]), (smaller - 1, [])]:
        budget.limit = taken + tower + free
        assert prompt_graphs.possible_sizes(model) == expected


def test_an_operator_that_reads_the_batch_runs_eagerly(monkeypatch, tiny_granite, caplog):
    forward = GroupedQueryAttention.forward

    def with_positions(self, x, batch):
        return forward(self, x + 0 * batch.positions[:, None], batch)

    monkeypatch.setattr(GroupedQueryAttention, "forward", with_positions)
    assert most_tokens(with_graphs(monkeypatch, tiny_granite)) == 0
    assert "Prompts run eagerly" in caplog.text
