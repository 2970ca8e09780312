"""The bounds on every token forgive a near tie, and nothing else."""

import pytest

from ktserve.kernels.references import relative_error
from tests import models
from tests.test_families import TOLERANCE, WORST_ON_A_GPU
from tests.ties import NEAR_TIE_ON_A_GPU, error_at_best_routing, errors_at_best_ties
from tests.watching import Watched, errors_against_transformers

PROMPT = models.random_tokens(0, 12)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.write_tiny_safetensors(tmp_path_factory.mktemp("ties"), "qwen3")


@pytest.mark.parametrize("is_near", [True, False])
def test_another_expert_passes_only_at_a_near_tie(monkeypatch, model, is_near):
    """One router's runner-up is brought close for the last token. We then choose it instead."""
    router = model.reference.model.layers[-1].mlp.gate
    seen = []
    with router.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][-1])):
        model.logprobs(PROMPT)
    weight = router.weight.detach().clone()
    logits, ids = (weight @ seen[0]).sort(descending=True)
    last, runner_up = router.top_k - 1, ids[router.top_k]
    wanted = logits[last] - (1e-3 if is_near else 0.3)
    weight[runner_up] += (wanted - logits[last + 1]) * seen[0] / seen[0].square().sum()
    monkeypatch.setattr(router.weight, "data", weight)

    engine = Watched(monkeypatch, model, "cpu", prefix_caching=False)
    cpu, calls = engine.llm._engine.model.runtime.cpu, []
    route = cpu.route

    def swap(scores, *arguments):
        calls.append(scores)
        if len(calls) == len(model.reference.model.layers):
            scores[-1, runner_up], scores[-1, ids[last]] = logits[last], wanted
        return route(scores, *arguments)

    monkeypatch.setattr(cpu, "route", swap)
    run = engine.run(PROMPT, 1)

    def find_errors():
        return errors_against_transformers(model, PROMPT, *run)

    assert max(find_errors()) > WORST_ON_A_GPU
    best = errors_at_best_ties(find_errors, TOLERANCE, NEAR_TIE_ON_A_GPU)
    assert best.max() < TOLERANCE if is_near else best.max() > WORST_ON_A_GPU


def test_nudged_routers_do_not_explain_another_tokens_logits(monkeypatch, model):
    engine = Watched(monkeypatch, model, "cpu")
    other = engine.run([*PROMPT[:-2], 7, PROMPT[-1]], 1)[1][0]

    def find_error():
        return relative_error(other, engine.run(PROMPT, 1)[1][0])

    assert error_at_best_routing(engine, find_error, 0.05) > 0.05
