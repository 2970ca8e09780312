"""An engine that verifies drafts says exactly what one without them does."""

import random

import pytest

from ktserve.api.metrics import Metrics
from ktserve.errors import StartupError
from ktserve.kvcache.tables import StateSlots
from ktserve.operators import GatedDeltaNet
from ktserve.operators.base import Mixer
from ktserve.runner import draws, logits_processors
from ktserve.scheduler.speculation.row_cost import RowCost
from ktserve.settings import Settings
from tests import models
from tests.models import random_tokens
from tests.stand_in import Oracle
from tests.watching import Watched

PROMPTS = [random_tokens(n, 9 + 4 * n) * 2 for n in range(3)]
COMMON = {"max_tokens": 40, "seed": 3, "temperature": 0.9, "logprobs": 3, "ignore_eos": True}
OPTIONS = {
    "greedy": {"temperature": 0},
    "filters": {"top_k": 20, "top_p": 0.9, "xtc_probability": 0.5, "xtc_threshold": 0.05},
    "penalties": {"frequency_penalty": 1.5, "repetition_penalty": 1.5, "repeat_last_n": 12},
    "dry": {"dry_multiplier": 2.0, "dry_allowed_length": 1, "top_k": 4},
    "grammar": {"grammar": "root ::= ([a-f] [0-9] [x-z]){9}", "ignore_eos": False},
    "stop tokens": {"stop_token_ids": range(20), "min_tokens": 11, "ignore_eos": False},
    "stop strings": {"stop": list("abcdefghijklmnop")},
    "scores": {"prompt_logprobs": 1, "max_tokens": 3},
}


@pytest.fixture(autouse=True)
def _free_rows(monkeypatch):
    """So that what is drafted does not depend on the machine's load."""
    monkeypatch.setattr(RowCost, "of", lambda *_: 1.0)


def engines(monkeypatch, model, **flags):
    return [Watched(monkeypatch, model, "cpu", speculation=s, **flags).llm for s in ("off", "auto")]


def said(llm, prompts, options):
    return [
        (done.tokens, done.logprobs, done.prompt_logprobs, done.text, done.finish_reason)
        for done in llm.generate(prompts, **COMMON | options)
    ]


def foresee(llm, texts, mistakes=0.25):
    """Makes it draft from these texts."""

    def next_token(tokens):
        fitting = (text for text in texts if text[: len(tokens)] == tokens != text)
        return next((text[len(tokens)] for text in fitting), 0)

    rng = random.Random(0)
    llm._engine.scheduler.speculator._make_drafter = lambda: Oracle(next_token, rng, mistakes)


def compare(plain, drafting, prompts, options):
    """Returns the prompts with their replies."""
    expected, before = said(plain, prompts, options), drafting._engine.status()
    texts = [prompt + reply[0] for prompt, reply in zip(prompts, expected, strict=True)]
    foresee(drafting, texts)
    assert said(drafting, prompts, options) == expected, "the replies differ"
    assert drafting._engine.status().drafts_accepted > before.drafts_accepted
    return texts


def test_every_option_is_exact(monkeypatch, tiny_gguf):
    plain, drafting = engines(monkeypatch, tiny_gguf)
    for options in OPTIONS.values():
        for prompts in (PROMPTS[:1], PROMPTS):
            compare(plain, drafting, prompts, options)
    status = drafting._engine.status()
    assert status.drafts_accepted < status.drafted
    metrics = Metrics().render(status, True).decode()
    assert f"ktserve_draft_tokens_total {status.drafted}.0" in metrics
    assert f"ktserve_accepted_draft_tokens_total {status.drafts_accepted}.0" in metrics


@pytest.mark.parametrize(
    ("family", "kv_cache_dtype"),
    [("gpt-oss", "float16"), ("qwen3-next", "int8"), ("deepseek-v3", "float16"), ("qwen3", "int4")],
)
def test_preemption_and_prefix_hits_are_exact(monkeypatch, tmp_path, family, kv_cache_dtype):
    model = models.write_tiny_safetensors(tmp_path, family)
    plain, drafting = engines(monkeypatch, model, cache_lens=144, kv_cache_dtype=kv_cache_dtype)
    cache, released = drafting._engine.scheduler.cache, []
    release = cache.release
    monkeypatch.setattr(cache, "release", lambda each: released.append(each) or release(each))
    compare(plain, drafting, PROMPTS, OPTIONS["penalties"] | {"max_tokens": 90})
    assert len(released) > len(PROMPTS)
    # The next turn reads the pages that rejected drafts were written to.
    [text] = compare(plain, drafting, PROMPTS[:1], {"max_tokens": 70})
    assert drafting.generate([text], max_tokens=1)[0].cached_tokens == 80
    compare(plain, drafting, [text], {})


def test_lookup_is_exact_and_stays_in_captured_steps(monkeypatch, tiny_gguf):
    plain, drafting = engines(monkeypatch, tiny_gguf, max_batch_size=20)
    options, eager = {"logit_bias": {5: 30, 6: 30}, "max_tokens": 100}, []
    drafting._engine.model.trunk.register_forward_hook(lambda *_: eager.append(1))
    assert said(drafting, PROMPTS[:1], options) == said(plain, PROMPTS[:1], options)
    status = drafting._engine.status()
    assert 0 < status.drafts_accepted < status.drafted
    assert len(eager) == 1


@pytest.mark.parametrize("fault", ["every draft counts", "penalties miss the drafts"])
def test_the_comparison_notices_broken_verification(monkeypatch, tiny_granite, fault):
    plain, drafting = engines(monkeypatch, tiny_granite)

    class Anything(int):
        def __eq__(self, other):
            return True

        __hash__ = int.__hash__

    def guesses(self, tokens, guess=Oracle.guesses):
        return (each._replace(token=Anything(each.token)) for each in guess(self, tokens))

    def process_logits(logits, chunks):
        logits_processors.process_logits(logits, [each._replace(drafts=()) for each in chunks])

    if fault == "every draft counts":
        monkeypatch.setattr(Oracle, "guesses", guesses)
    else:
        monkeypatch.setattr(draws, "process_logits", process_logits)
    with pytest.raises(AssertionError, match="the replies differ"):
        compare(plain, drafting, PROMPTS, OPTIONS["penalties"] | {"top_k": 4})


def test_a_batch_of_one_drafts_and_notices_a_state_that_keeps_wrong_drafts(monkeypatch, tmp_path):
    model = models.write_tiny_safetensors(tmp_path, "qwen3.5")
    plain, drafting = engines(monkeypatch, model, max_batch_size=1)
    compare(plain, drafting, PROMPTS[:2], {})
    cache = drafting._engine.scheduler.cache

    def in_place(sequence, end, read):
        cache.extend(sequence, end)
        return StateSlots(read, read)

    monkeypatch.setattr(cache, "add_draft", in_place)
    monkeypatch.setattr(cache.groups[-1].pool, "release", lambda _: None)
    with pytest.raises(AssertionError, match="the replies differ"):
        compare(plain, drafting, PROMPTS[2:], {})


def test_a_mixer_that_cannot_verify_drafts_turns_them_off(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(GatedDeltaNet, "verifies_drafts", Mixer.verifies_drafts)
    model = models.write_tiny_safetensors(tmp_path, "qwen3-next")
    llm = Watched(monkeypatch, model, "cpu", speculation="ngram").llm
    assert llm._engine.scheduler.speculator is None
    assert "Speculation is off: model.layers.0.linear_attn (GatedDeltaNet) cannot" in caplog.text


def test_other_kinds_are_refused():
    with pytest.raises(StartupError, match="choose from"):
        Settings(model_path="model", speculation="on")
