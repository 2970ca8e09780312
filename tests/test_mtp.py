"""MTP heads: they compute what the reference does, and their drafts change no token."""

import functools
import itertools
import logging
from dataclasses import replace

import gguf
import pytest
import torch

from ktserve.errors import StartupError
from ktserve.kernels import sizes
from ktserve.kernels.references import relative_error
from ktserve.operators.mtp import MtpHead
from ktserve.planning.split_search import plan_model
from ktserve.runner import mtp
from ktserve.scheduler.speculation.head import HeadDrafter
from ktserve.scheduler.speculation.row_cost import RowCost
from ktserve.settings import Settings
from tests import stream_heads
from tests.devices import machine
from tests.heads import write_with_head
from tests.models import random_tokens
from tests.test_checkpoints import gguf_tensors, write_gguf
from tests.test_disk import leave_experts_on_disk
from tests.test_prefix_migration import same_transformers, with_released_entries
from tests.test_runner import split_the_cpu
from tests.test_speculation import OPTIONS, PROMPTS, said
from tests.watching import Watched

pytestmark = pytest.mark.xdist_group("mtp")
TOLERANCE = 5e-3
FAMILIES = ["deepseek-v3", "glm4", "glm-dsa", "qwen3-next", "qwen3.5-dense"]
PROMPT = random_tokens(0, 37)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda family: write_with_head(tmp_path_factory.mktemp(family), family))


@pytest.fixture(autouse=True)
def _free_drafts(monkeypatch):
    """So that what is drafted does not depend on the machine's load."""
    monkeypatch.setattr(RowCost, "of", lambda *_: 1.0)
    monkeypatch.setattr(HeadDrafter, "cost", 0.0)


@pytest.fixture
def guesses(monkeypatch):
    """Gathers the text, the earlier drafts and the logits behind each of the head's guesses."""
    seen, asked, guess, sample = [], [], mtp.HeadRunner.guess, mtp.sample

    def watch_guess(self, drafts):
        asked[:] = [(list(stream.tokens), list(own)) for stream, own in drafts.items()]
        return guess(self, drafts)

    def watch_sample(logits, *args):
        seen.extend((*each, row.cpu().clone()) for each, row in zip(asked, logits, strict=True))
        return sample(logits, *args)

    monkeypatch.setattr(mtp.HeadRunner, "guess", watch_guess)
    monkeypatch.setattr(mtp, "sample", watch_sample)
    return seen


def start(monkeypatch, model, **flags):
    flags = {"speculation": "mtp", "max_batch_size": 1, "chunk_size": 16, "cpu_infer": 1} | flags
    return Watched(monkeypatch, model, "cpu", **flags).llm


def worst_errors(llm, model, guesses, prompts=(PROMPT,), count=6):
    """Of first guesses, and of later ones."""
    guesses.clear()
    llm.generate(list(prompts), max_tokens=count, temperature=0, ignore_eos=True)
    errors = [(bool(d), relative_error(got, model.draft_logits(t, d))) for t, d, got in guesses]
    return [max(error for kind, error in errors if kind == is_later) for is_later in (False, True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_have_the_references_logits(monkeypatch, written, guesses, family, caplog):
    caplog.set_level(logging.INFO, "ktserve")
    model = written(family)
    assert max(worst_errors(start(monkeypatch, model), model, guesses)) < TOLERANCE
    assert "up to 3 drafts a step, by the MTP head in model.safetensors" in caplog.text
    assert "eagerly" not in caplog.text


@pytest.mark.parametrize("fault", ["swapped halves", "no keys of the prompt", "unnormed feedback"])
def test_a_miswired_head_is_noticed(monkeypatch, written, guesses, fault):
    model, project, guess = written("glm4"), MtpHead._project, mtp.HeadRunner.guess

    def guess_then_undo_the_norm(self, drafts):
        found, norm = guess(self, drafts), self._head.module.norm.norm
        self._latest = {stream: state / norm.weight for stream, state in self._latest.items()}
        return found

    if fault == "swapped halves":
        monkeypatch.setattr(MtpHead, "_project", lambda self, a, b: project(self, b, a))
    elif fault == "no keys of the prompt":
        monkeypatch.setattr(mtp.HeadRunner, "_store_keys", lambda *_: None)
    else:
        monkeypatch.setattr(mtp.HeadRunner, "guess", guess_then_undo_the_norm)
    first, later = worst_errors(start(monkeypatch, model), model, guesses, count=4)
    assert later > 2 * TOLERANCE
    assert (first < TOLERANCE) == (fault == "unnormed feedback")


@pytest.mark.parametrize("family", stream_heads.FAMILIES)
def test_heads_of_models_with_several_streams(monkeypatch, guesses, tmp_path, family):
    model = stream_heads.write_with_head(tmp_path, family)
    llm, prompt = start(monkeypatch, model, prefix_caching=False), PROMPT[:18]
    [rejected] = said(llm, [prompt], {"temperature": 0, "max_tokens": 5})
    # The head is random, so now it is told the text, but for one token.
    text, sample = [*prompt, *rejected[0][:2], 0, *rejected[0][3:]], mtp.sample
    monkeypatch.setattr(mtp, "sample", lambda *args: sample(*args).fill_(text[args[2][0]]))
    assert max(worst_errors(llm, model, guesses, [prompt], count=5)) < TOLERANCE
    assert llm._engine.status().drafts_accepted == 2
    assert said(llm, [prompt], {"temperature": 0, "max_tokens": 5}) == [rejected]


def test_a_head_that_rests_catches_up_in_a_batch_and_a_pipeline(monkeypatch, written, guesses):
    model = written("qwen3.5")
    split_the_cpu(monkeypatch)
    llm = start(monkeypatch, model, max_batch_size=2)
    head = llm._engine.scheduler.speculator._head
    turns, can_guess = itertools.cycle([False] * 37 + [True] * 4), head.can_guess
    head.can_guess = lambda stream: next(turns) and can_guess(stream)
    assert max(worst_errors(llm, model, guesses, [PROMPT[:5], PROMPT], count=30)) < TOLERANCE


@pytest.mark.parametrize(("family", "kind"), [("qwen3.5", "mtp"), ("deepseek-v3", "auto")])
def test_every_option_is_exact_with_preemption(monkeypatch, written, family, kind):
    flags = {"max_batch_size": 8, "cache_lens": 128, "prefix_cache_ram_gb": 1}
    plain, drafting = (
        start(monkeypatch, written(family), speculation=each, **flags) for each in ("off", kind)
    )
    cache, released = drafting._engine.scheduler.cache, []
    release = cache.release
    monkeypatch.setattr(cache, "release", lambda each: released.append(each) or release(each))
    before = drafting._engine.status()
    for name, options in OPTIONS.items():
        options = {"top_k": 3, "max_tokens": 24} | options
        assert said(drafting, PROMPTS, options) == said(plain, PROMPTS, options), name
    assert len(released) > len(OPTIONS) * len(PROMPTS)
    status = drafting._engine.status()
    assert before.drafted == 0 and 50 < status.drafts_accepted < status.drafted - 50


def test_stored_prefixes_hit_with_and_without_the_head(monkeypatch, written, guesses, tmp_path):
    model = written("qwen3-next")

    def serve(kind, prompt):
        llm = start(monkeypatch, model, speculation=kind, prefix_cache_dir=tmp_path)
        guesses.clear()
        [done] = llm.generate([prompt], max_tokens=3, temperature=0, logprobs=1, ignore_eos=True)
        llm._engine.store.disk.flush()
        errors = [relative_error(got, model.draft_logits(*asked)) for *asked, got in guesses]
        return done.cached_tokens, done.logprobs, max(errors, default=0)

    prompt, other = random_tokens(1, 42), random_tokens(2, 42)
    _, expected, _ = serve("mtp", prompt)
    assert serve("off", prompt)[:2] == (32, expected)
    cached, logprobs, error = serve("mtp", prompt)
    assert (cached, logprobs) == (32, expected) and 0 < error < TOLERANCE
    # These entries have no keys of the head, which only makes its guesses worse.
    _, expected, _ = serve("off", other)
    cached, logprobs, error = serve("mtp", other)
    assert (cached, logprobs) == (32, expected) and TOLERANCE < error < 0.5


def head_as_gguf(model):
    """The head's own modules have the gguf package's names."""
    block = model.head.mtp_block.trunk
    layer = gguf_tensors(replace(model, reference=torch.nn.ModuleDict({"model": block})))
    tensors = {n.replace("blk.0.", "blk.2."): t for n, t in layer.items() if n.startswith("blk.")}
    names, head = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, 3), model.head
    modules = {"eh_proj": head.eh_proj, "enorm": head.enorm, "hnorm": head.hnorm}
    for name, module in (modules | {"shared_head.norm": block.norm}).items():
        tensors[f"{names.get_name(f'model.layers.2.{name}')}.weight"] = module.weight.detach()
    return tensors


@pytest.mark.parametrize("is_apart", [False, True])
def test_heads_in_gguf_files(monkeypatch, written, guesses, tmp_path, is_apart):
    model = written("glm4")
    trunk, head = gguf_tensors(model), head_as_gguf(model)
    [file] = write_gguf(tmp_path / "g", "glm4moe", trunk | ({} if is_apart else head))
    if is_apart:
        leave_experts_on_disk(monkeypatch)
        monkeypatch.setattr(sizes, "_SEGMENT_BYTES", 1)
        head["token_embd.weight"] = trunk["token_embd.weight"]
        write_gguf(tmp_path / "h", "glm4moe", head)[0].rename(file.with_name("mtp-other.gguf"))
        write_gguf(tmp_path / "i", "qwen35", head)[0].rename(file.with_name("mtp-m.gguf"))
    llm = start(monkeypatch, model, gguf_path=file.parent)
    assert bool(llm._engine.model.plan.bytes_on_disk) == is_apart
    assert max(worst_errors(llm, model, guesses, count=4)) < TOLERANCE


@same_transformers
def test_released_entries_still_hit_once_a_head_is_beside_the_model(monkeypatch, written, tmp_path):
    model = with_released_entries(tmp_path, "deepseek-v3")
    [file] = write_gguf(tmp_path / "g", "deepseek2", head_as_gguf(written("deepseek-v3")))
    file.rename(model.folder / "mtp-model.gguf")
    llm, prompt = start(monkeypatch, model, prefix_cache_dir=tmp_path), random_tokens(0, 60)
    [done] = llm.generate([prompt], max_tokens=3, temperature=0, ignore_eos=True)
    expected = model.logprobs(prompt + done.tokens[:-1])[-3:].argmax(dim=1).tolist()
    assert (done.cached_tokens, done.tokens) == (48, expected)
    assert llm._engine.status().drafted


def planned(model, gpus=0, ram=1 << 40, **flags):
    return plan_model(Settings(model_path="m", **flags), model.folder, machine(gpus, ram=ram))


def test_a_missing_or_damaged_head_is_named(written, tmp_path, caplog):
    model = written("glm4")
    [file] = write_gguf(tmp_path / "g", "glm4moe", gguf_tensors(model))
    with pytest.raises(StartupError, match="these weights have none"):
        planned(model, gguf_path=str(file), speculation="mtp")
    file.with_name("mtp-m.gguf").write_text("half a download")
    with pytest.raises(StartupError, match=r"cannot use the head: .*mtp-m\.gguf is cut short"):
        planned(model, gguf_path=str(file), speculation="mtp")
    chosen = planned(model, gguf_path=str(file)).meta_model.speculation
    assert chosen.looks_up and not chosen.head
    assert "The MTP head is left out" in caplog.text


def test_the_plan_counts_the_head_and_auto_gives_it_only_spare_memory(written, caplog):
    caplog.set_level(logging.INFO, "ktserve")
    model = written("glm4")
    with_head, without = planned(model), planned(model, speculation="ngram")
    more = {
        name: size - without.sizes("cpu")[name] for name, size in with_head.sizes("cpu").items()
    }
    matrices = [p for p in model.head.mtp_block.trunk.layers.parameters() if p.dim() > 1]
    assert more["weights"] >= sum(p.nbytes for p in (*matrices, model.head.eh_proj.weight))
    assert more["kv_cache"] == without.sizes("cpu")["kv_cache"] // 2
    assert planned(model, gpus=1).meta_model.speculation.head

    unused = without.budgets["cpu"].limit - sum(without.sizes("cpu").values())
    ram = (1 << 40) - int((unused - more["weights"] / 2) / 0.97)
    tight = planned(model, ram=ram)
    assert tight.meta_model.speculation.looks_up and not tight.meta_model.speculation.head
    assert "The MTP head is left out, as memory is short" in caplog.text
