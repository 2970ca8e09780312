"""Qwen3.8-Flash-Next and GLM-5.3-Flash. tests/test_families.py has their GGUF files."""

import copy
import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ktserve.loading import loader
from ktserve.scheduler.speculation.row_cost import RowCost
from tests.devices import HAS_GPU
from tests.models import VOCABULARY, random_tokens
from tests.real_data import DATA, needs_real_data
from tests.stream_models import STREAM_FAMILIES, write_stream_model
from tests.test_speculation import compare
from tests.watching import Watched, errors_against_transformers

TOLERANCE = 5e-3
# No n-gram reaches back past the token that ends a text. A query selects 8 of these.
PROMPT = [*random_tokens(0, 19), VOCABULARY - 1, 7, 7, 7, VOCABULARY - 1, 9]


@pytest.fixture(scope="module", params=STREAM_FAMILIES)
def model(request, tmp_path_factory):
    return write_stream_model(tmp_path_factory.mktemp(request.param), request.param)


def worst_error(engine, model, prompt=PROMPT, count=4):
    return max(errors_against_transformers(model, prompt, *engine.run(prompt, count)))


def with_config(model, folder, **changes):
    """The same weights and reference."""
    shutil.copytree(model.folder, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    return replace(model, folder=folder)


def test_it_matches_transformers_only_with_selection(monkeypatch, model, tmp_path, caplog):
    flags = {"max_batch_size": 1, "speculation": "off"}
    assert worst_error(Watched(monkeypatch, model, "cpu", **flags), model) < TOLERANCE
    assert "eagerly" not in caplog.text
    dense = with_config(model, tmp_path, index_topk=256, indexer_budget=256)
    assert worst_error(Watched(monkeypatch, dense, "cpu", **flags), model) > 10 * TOLERANCE


@pytest.mark.skipif(not hasattr(transformers, "Qwen4MoeConfig"), reason="needs transformers 5.27")
def test_qwen4_moe_is_the_same_model(monkeypatch, tmp_path):
    model = write_stream_model(tmp_path, "qwen4-moe")
    engine = Watched(monkeypatch, model, "cpu", max_batch_size=1, speculation="off")
    assert worst_error(engine, model, count=2) < TOLERANCE


def test_stages_chunks_hits_preemption_and_drafts_change_no_bit(monkeypatch, model):
    def stages(called, runtime, layers):
        units = [range(1), range(1, 2), range(2, 3), range(3, 4), range(4, 5), range(5, 6)]
        return list(map(loader.Stage, [runtime.cpu, copy.copy(runtime.cpu)] * 3, units))

    flags = {"max_batch_size": 1, "chunk_size": 128, "prefix_caching": False, "speculation": "off"}
    alone = Watched(monkeypatch, model, "cpu", **flags).llm
    monkeypatch.setattr(loader, "_find_stages", stages)
    monkeypatch.setattr(RowCost, "of", lambda *_: 1.0)
    flags = {"max_batch_size": 3, "chunk_size": 17, "cache_lens": 160, "prefix_cache_ram_gb": 0.01}
    crowded = Watched(monkeypatch, model, "cpu", **flags).llm
    cache, released = crowded._engine.scheduler.cache, []
    release = cache.release
    monkeypatch.setattr(cache, "release", lambda each: released.append(each) or release(each))
    prompts = [random_tokens(n, length) for n, length in enumerate([70, 30, 1])]
    texts = compare(alone, crowded, prompts, {"max_tokens": 30})
    assert len(released) > len(prompts)
    assert crowded.generate(texts[:1], max_tokens=1)[0].cached_tokens >= 64
    compare(alone, crowded, texts[:1], {"max_tokens": 12})


@pytest.mark.parametrize(("family", "layer"), [("glm5-next", 0), ("qwen4-exp", 1)])
def test_a_gpu_and_the_cpu_hand_on_the_streams(monkeypatch, tmp_path, family, layer, caplog):
    """The interpreter is slow, so it gets one narrow layer: KDA's, or the one with n-grams."""
    inner = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    sizes = dict.fromkeys(("hidden_size", "hc_lowrank", *inner), 16) | {"hc_count": 2, "hc_mult": 2}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_experts": 2}
    model = write_stream_model(tmp_path, family, **sizes, **heads)
    split = {0: "cpu"} | {layer: "cuda:0", layer + 1: "cpu"}
    trunk = {"class": "ktserve.operators.Trunk", "kwargs": {"transfer_map": split}}
    (tmp_path / "r.yaml").write_text(f"- {{match: {{name: ^model$}}, replace: {trunk}}}")
    flags = {"optimize_config_path": tmp_path / "r.yaml", "max_batch_size": 1, "gpu_experts": 1}
    engine = Watched(monkeypatch, model, "gpu", **flags)
    assert len({stage.kernels for stage in engine.llm._engine.model.stages}) == 2
    assert worst_error(engine, model, PROMPT[:1], 2) < (3e-2 if HAS_GPU else TOLERANCE)
    assert "eagerly" not in caplog.text


@pytest.mark.parametrize("family", STREAM_FAMILIES)
def test_block_fp8(monkeypatch, tmp_path, family):
    model = write_stream_model(tmp_path, family, hidden_size=128, moe_intermediate_size=640)
    file, scale = tmp_path / "model.safetensors", 2.0**-8
    tensors = load_file(file)
    for name, values in list(tensors.items()):
        if ".shard_" in name:
            tensors[name.split(".shard_")[0] + ".weight_scale"] = torch.tensor([scale]).bfloat16()
        elif ".experts." in name:
            tiles = [*values.shape[:-2], *(size // 128 for size in values.shape[-2:])]
            tensors[f"{name}_scale_inv"] = torch.full(tiles, scale)
        else:
            continue
        tensors[name] = (values / scale).to(torch.float8_e4m3fn)
    save_file(tensors, file)
    for name, values in model.reference.named_parameters():
        if ".experts." in name or "ngram_embedding" in name:
            values.data = (values / scale).to(torch.float8_e4m3fn).float() * scale
    engine = Watched(monkeypatch, model, "cpu", max_batch_size=1, speculation="off")
    assert worst_error(engine, model, PROMPT[:6], 2) < TOLERANCE


@needs_real_data
@pytest.mark.parametrize(
    ("name", "vram", "ram", "table"),
    [("Qwen3.8-Flash-Next", 16, 96, 51.2e9 * 22 / 32), ("GLM-5.3-Flash", 24, 256, 0)],
)
def test_the_real_models_fit_at_128k(command, name, vram, ram, table):
    flags = ["--assume_gpus", vram, "--assume_ram", ram, "--assume_ram_speed", 100]
    flags += ["--assume_quant", "Q4_K_M", "--max_model_len", 131072, "--json"]
    text, failure = command("plan", DATA / f"next/configs/{name}.json", *flags)
    report = json.loads(text)
    assert failure is None
    assert report["fits"] and report["context_tokens"] == 131072
    assert report["tables_on_disk"] == pytest.approx(table, rel=1e-3)
