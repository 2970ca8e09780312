"""Models with sparse attention, at lengths where most tokens are not seen."""

import copy
import functools
import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from ktserve.errors import StartupError
from ktserve.loading import loader
from ktserve.loading.gguf.indexers import indexer_values
from ktserve.operators import LatentIndexer, mla
from ktserve.planning.split_search import plan_model
from ktserve.scheduler.speculation.head import HeadDrafter
from ktserve.scheduler.speculation.row_cost import RowCost
from ktserve.settings import Settings
from tests import models
from tests.devices import machine
from tests.heads import write_with_head
from tests.minimax_m3 import write_minimax_m3
from tests.models import random_tokens
from tests.real_data import DATA, needs_real_data
from tests.test_prefix_store import answer, start
from tests.test_several_gpus import ALIAS, rule
from tests.test_speculation import OPTIONS, PROMPTS, compare, engines, said
from tests.watching import Watched, errors_against_transformers

pytestmark = pytest.mark.xdist_group("sparse")
TOLERANCE = 5e-3
FAMILIES = ["deepseek-v32", "glm-dsa", "minimax-m3"]
PROMPT = random_tokens(0, 61)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        if family == "minimax-m3":
            return write_minimax_m3(folder)
        return models.write_tiny_safetensors(folder, family)

    return write


@pytest.fixture(autouse=True)
def _free_drafts(monkeypatch):
    monkeypatch.setattr(RowCost, "of", lambda *_: 1.0)
    monkeypatch.setattr(HeadDrafter, "cost", 0.0)


def worst_error(engine, model, prompt=PROMPT, count=6):
    """Over the log-probability of every token of the prompt, and the logits of every later one."""
    [scored] = engine.llm.generate([prompt], max_tokens=1, prompt_logprobs=0)
    got = torch.tensor([each.chosen for each in scored.prompt_logprobs])
    errors = got - model.logprobs(prompt)[range(len(prompt) - 1), prompt[1:]]
    later = errors_against_transformers(model, prompt, *engine.run(prompt, count))
    return max(*errors.abs().tolist(), *later)


def seeing_everything(model):
    reference = copy.deepcopy(model.reference)
    for module in reference.modules():
        for budget in {"index_topk", "token_budget", "topk_blocks"} & set(vars(module)):
            setattr(module, budget, 512)
    return replace(model, reference=reference)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_token_matches_transformers_and_not_dense_attention(monkeypatch, written, family):
    model = written(family)
    monkeypatch.setattr(mla, "PIECE_TOKENS", 19)
    engine = Watched(monkeypatch, model, "cpu", chunk_size=43, max_batch_size=2)
    assert engine.llm._engine.limits.context_tokens == 512
    assert worst_error(engine, model) < TOLERANCE
    assert worst_error(engine, seeing_everything(model)) > 50 * TOLERANCE


def test_local_blocks_count_against_the_budget_with_stock_routers_too(monkeypatch, tmp_path):
    model = write_minimax_m3(tmp_path, sparse_topk_blocks=4, sparse_local_block=2)
    (tmp_path / "rules.yaml").write_text("- {match: {name: gate$}, replace: {class: default}}")
    flags = {"optimize_config_path": tmp_path / "rules.yaml", "max_batch_size": 1}
    engine = Watched(monkeypatch, model, "cpu", **flags)
    assert worst_error(engine, model, random_tokens(1, 100), 2) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_rejected_drafts_and_preemption_leave_nothing_behind(monkeypatch, written, family):
    plain, drafting = engines(monkeypatch, written(family), cache_lens=144, max_batch_size=4)
    texts = compare(plain, drafting, PROMPTS, {"max_tokens": 50})
    assert drafting._engine.status().drafts_accepted < drafting._engine.status().drafted
    compare(plain, drafting, texts[-1:], {"max_tokens": 10})


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_index_keys_come_back_from_ram_and_from_disk(written, family, tmp_path):
    llm = start(written(family).folder, prefix_cache_ram_gb=1)
    _, expected = answer(llm)
    for seed in range(1, 8):
        answer(llm, random_tokens(seed, 120))
    assert answer(llm) == (96, expected)
    for cached in (0, 96):
        assert answer(start(written(family).folder, prefix_cache_dir=tmp_path)) == (
            cached,
            expected,
        )


def test_a_selection_passes_through_a_stage_that_only_shares_it(monkeypatch, tmp_path):
    def stages(called, runtime, layers):
        units = [range(2), range(2, 3), range(3, 5), range(5, 8)]
        return list(map(loader.Stage, [runtime.cpu, copy.copy(runtime.cpu)] * 2, units))

    kinds = ["full", "shared", "shared", "full", "shared"]
    model = models.write_tiny_safetensors(
        tmp_path, "glm-dsa", num_hidden_layers=5, indexer_types=kinds
    )
    flags = {"chunk_size": 24, "max_batch_size": 3}
    whole = Watched(monkeypatch, model, "cpu", **flags).llm
    monkeypatch.setattr(loader, "_find_stages", stages)
    split = Watched(monkeypatch, model, "cpu", **flags).llm
    assert split._engine._runner.depth == 2
    assert said(split, PROMPTS, {"max_tokens": 9}) == said(whole, PROMPTS, {"max_tokens": 9})


def test_the_cpu_shares_what_a_gpu_chose(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("ktserve.kernels.gpu.attention.mla._MOST_SPLITS", 2)
    model = models.write_tiny_safetensors(tmp_path, "glm-dsa", index_topk=2)
    trunk = rule("^model$", "cuda", f"{ALIAS}models.KDeepseekV2Model", transfer_map={1: "cpu"})
    (rules := tmp_path / "rules.yaml").write_text(trunk)
    flags = {"optimize_config_path": rules, "max_batch_size": 1, "max_model_len": 64}
    engine, prompt = Watched(monkeypatch, model, "gpu", **flags), PROMPT[:3]
    done, logits = engine.run(prompt, 2)
    assert max(errors_against_transformers(model, prompt, done, logits)) < TOLERANCE
    assert min(errors_against_transformers(seeing_everything(model), prompt, done, logits)) > 0.1
    assert "eagerly" not in caplog.text


def rewritten(model, folder, change):
    for file in model.folder.glob("*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    save_file(change(load_file(model.folder / "model.safetensors")), folder / "model.safetensors")
    return replace(model, folder=folder)


def without(part):
    return lambda tensors: {name: t for name, t in tensors.items() if part not in name}


def test_files_without_indexers_are_served_while_dense_is_exact(
    monkeypatch, written, tmp_path, caplog
):
    model = rewritten(written("glm-dsa"), tmp_path, without(".indexer."))
    engine = Watched(monkeypatch, model, "cpu", max_batch_size=1)
    assert engine.llm._engine.limits.context_tokens == 16
    assert "has no indexers" in caplog.text
    assert worst_error(engine, model, PROMPT[:12], 4) < TOLERANCE


def planned(model, **flags):
    return plan_model(Settings(model_path=str(model.folder), **flags), model.folder, machine(0))


def test_a_spare_indexer_is_not_loaded(written, tmp_path):
    def repeated(tensors):
        spare = {n.replace(".0.", ".1."): t.clone() for n, t in tensors.items() if "indexer" in n}
        return tensors | spare

    plan = planned(rewritten(written("glm-dsa"), tmp_path, repeated))
    assert len(plan.meta_model.operators(LatentIndexer)) == 1


@pytest.mark.parametrize("max_model_len", [16, None])
def test_an_mtp_head_selects_if_the_model_does(monkeypatch, tmp_path, max_model_len):
    model = write_with_head(tmp_path, "deepseek-v32")
    flags = {"max_batch_size": 1, "max_model_len": max_model_len, "speculation": "mtp"}
    llm = Watched(monkeypatch, model, "cpu", **flags).llm
    indexers = llm._engine.model.plan.meta_model.operators(LatentIndexer, with_head=True)
    assert len(indexers) == (0 if max_model_len else 3)
    prompt = PROMPT[: 4 if max_model_len else 40]
    [(tokens, *_)] = said(llm, [prompt], OPTIONS["greedy"] | {"max_tokens": 12})
    assert tokens == model.logprobs(prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist()
    assert llm._engine.status().drafts_accepted


@pytest.mark.parametrize(
    ("context", "stored", "expected"),
    [(202752, range(8), None), (1 << 20, range(8), "FFFSSSFS"), (4096, [0, 5], "FSSSSFSS")],
)
def test_early_gguf_files_do_not_say_which_layers_share(context, stored, expected):
    keys = {"general.architecture": "glm-dsa", "context_length": context}
    keys |= {"attention.indexer.head_count": 32, "attention.indexer.key_length": 128}
    values = indexer_values(keys, [f"blk.{n}.indexer.attn_k.weight" for n in stored], 8)
    kinds = values.get("indexer_types")
    assert (kinds and "".join(kind[0].upper() for kind in kinds)) == expected


def test_a_file_without_compress_ratios_is_served_only_at_a_known_models_sizes(caplog):
    own = {"head_count": 4, "key_length": 128, "top_k": 2048}
    keys = {f"attention.indexer.{key}": value for key, value in own.items()}
    keys |= {"general.architecture": "qwen4exp", "embedding_length": 2560}

    def ratio(*ratios, **changes):
        values = indexer_values(keys | changes | {"attention.compress_ratios": ratios}, [], 2)
        return values["indexer_compress_ratio"]

    assert ratio(0, 0, 8) == 8 and not caplog.text
    assert ratio(0, 0) == 4 and "all 0" in caplog.text
    with pytest.raises(StartupError, match=r"all 0.*--model_path"):
        ratio(0, 0, embedding_length=64)


@needs_real_data
@pytest.mark.parametrize(
    ("config", "vram", "layers", "indexers"),
    [("configs/DeepSeek-V3.2", 24, 61, 61), ("next/configs/GLM-5.3", 32, 78, 21)],
)
def test_64k_tokens_fit(command, config, vram, layers, indexers):
    flags = ["--assume_gpus", vram, "--assume_ram", 512, "--assume_ram_speed", 100, "--json"]
    flags += ["--assume_quant", "Q4_K_M", "--max_model_len", 65536]
    report = json.loads(command("plan", DATA / f"{config}.json", *flags)[0])
    assert (report["context_tokens"], report["experts_on_disk"]) == (65536, 0)
    # The MTP head is one more layer, with an indexer of its own.
    widths = (layers + 1) * 576 + (indexers + 1) * 128
    assert report["devices"]["cuda:0"]["kv_cache"] == 65552 * 2 * widths
