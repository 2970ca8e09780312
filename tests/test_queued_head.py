"""On a GPU, an MTP head's passes follow the step with no word from the host."""

from functools import partial
from typing import Any, NamedTuple

import pytest
import torch

from ktserve.kernels.references import relative_error
from ktserve.planning import speculation
from ktserve.runner import common_tokens, queued_head
from ktserve.runner.queued_head import QueuedHead
from ktserve.runner.runner import Runner
from ktserve.runner.sampler import sample
from ktserve.scheduler.speculation.head import HeadRecord
from ktserve.scheduler.speculation.row_cost import RowCost
from tests.devices import HAS_GPU, needs_gpu
from tests.heads import write_with_head
from tests.models import VOCABULARY, random_tokens
from tests.ties import NEAR_TIE_ON_A_GPU, errors_at_best_ties
from tests.watching import Watched

# The interpreter is slow, so everything is as small as it can be.
TINY = dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 1)
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "linear_key_head_dim": 16}
TINY |= {"hidden_size": 16, "inner": 16, "shared_expert_intermediate_size": 16, "num_experts": 2}


class Pass(NamedTuple):
    stream: Any
    known: int  # How many of its tokens the guesses follow.
    guesses: list[int]  # This pass's is the last.
    logits: torch.Tensor


def start(monkeypatch, model, **flags):
    """An engine that finds drafts free, and the list that each stream's passes are added to."""
    monkeypatch.setattr(RowCost, "of", lambda *_: 1.0)
    monkeypatch.setattr(HeadRecord, "cost", 0.0)
    monkeypatch.setattr(common_tokens, "COMMON_TOKENS", VOCABULARY // 32 * 16)
    monkeypatch.setattr(queued_head, "ends_in_common_tokens", lambda tokens: len(tokens) % 4 == 0)
    passes, logits, chains, draw, accept = [], {}, {}, queued_head.draw_tokens, QueuedHead._accept

    def keep_logits(own, parameters):
        """In memory that a graph's replays write to as well."""
        return draw(logits.setdefault(own.shape, torch.empty_like(own)).copy_(own), parameters)

    def watch_accept(self, step, streams, count):
        batch = accept(self, step, streams, count)
        chains.clear()
        chains.update(
            {s: [at + 2] for s, at in zip(streams, batch.positions.tolist(), strict=True)}
        )
        return batch

    def watch_pass(is_common, replay):
        shape = len(chains), common_tokens.COMMON_TOKENS if is_common else VOCABULARY
        for row, (token, stream) in enumerate(zip(replay().tolist(), chains, strict=True)):
            chains[stream].append(token)
            known, *guesses = chains[stream]
            passes.append(Pass(stream, known, guesses, logits[shape][row].cpu().clone()))

    monkeypatch.setattr(queued_head, "draw_tokens", keep_logits)
    with monkeypatch.context() as patch:
        if not HAS_GPU:  # Steps before a capture only load kernels.
            patch.setattr(Runner, "launch", lambda *_: list)
        engine = Watched(monkeypatch, model, "gpu", **flags)
    monkeypatch.setattr(QueuedHead, "_accept", watch_accept)
    assert len(engine.llm._engine._runner._stages.cut) == 2
    graphs = engine.llm._engine._runner.feed.mtp._pass_graphs
    graphs |= {key: partial(watch_pass, key[1], replay) for key, replay in graphs.items()}
    return engine, passes


def check(model, engine, passes, prompts, count, **options):
    """Rounding on a GPU depends on the batch, so logits are judged, on the text that was drawn."""
    tolerance, passes[:] = 3e-2 if HAS_GPU else 5e-3, []

    @torch.no_grad()
    def assert_close(rows, reference, *arguments):
        def errors():
            expected = reference(*arguments).reshape(-1, VOCABULARY)[-len(rows) :, : rows.shape[1]]
            return list(map(relative_error, rows, expected))

        assert errors_at_best_ties(errors, tolerance, NEAR_TIE_ON_A_GPU).max() < tolerance

    engine.llm.generate(prompts, max_tokens=count, ignore_eos=True, **options)
    streams = {each.stream for each in passes}
    assert len(streams) == len(prompts)
    for stream, known, guesses, logits in passes:
        if (position := known + len(guesses) - 1) < len(stream.tokens):
            assert_close(logits[None], model.draft_logits, stream.tokens[:known], guesses[:-1])
            assert sample(logits[None], [stream.request.sampling], [position]) == guesses[-1]
    for stream in streams:
        settings, first = stream.request.sampling, stream.prompt_length
        places = range(first, first + count)
        logits = torch.stack([engine.logits[settings.seed, at] for at in places])
        assert sample(logits, [settings] * count, places).tolist() == stream.tokens[first:]
        assert_close(
            logits, lambda ids: model.reference(ids).logits, torch.tensor([stream.tokens[:-1]])
        )
    assert len({len(each.logits) for each in passes}) == 2 or len(prompts) > 1
    status = engine.llm._engine.status()
    assert 0 < status.drafts_accepted < status.drafted


def test_guesses_have_the_references_logits_after_right_and_wrong_drafts(monkeypatch, tmp_path):
    model = write_with_head(tmp_path, "qwen3.5", **TINY)
    monkeypatch.setattr(speculation, "_SPARE_ROWS", 2)
    engine, passes = start(monkeypatch, model, speculation="mtp", max_batch_size=1, gpu_experts=1)
    check(model, engine, passes, [random_tokens(0, 2)], 7, top_k=3, seed=3)


@needs_gpu
@pytest.mark.parametrize(("family", "gpu_experts"), [("qwen3.5", 1), ("deepseek-v3", None)])
def test_several_streams_over_several_pages(monkeypatch, tmp_path, family, gpu_experts):
    model = write_with_head(tmp_path, family)
    engine, passes = start(
        monkeypatch, model, speculation="mtp", max_batch_size=4, gpu_experts=gpu_experts
    )
    for streams in (1, 3):
        prompts = [random_tokens(n + streams, 5 + 37 * n) for n in range(streams)]
        check(model, engine, passes, prompts, 40, top_k=3)


def test_text_of_rare_tokens_is_guessed_from_the_whole_vocabulary():
    common, rare = [common_tokens.COMMON_TOKENS - 1], [common_tokens.COMMON_TOKENS]
    assert common_tokens.ends_in_common_tokens(rare * 100 + common * 70 + rare)
    assert not common_tokens.ends_in_common_tokens(common * 100 + (rare + common * 9) * 5)
