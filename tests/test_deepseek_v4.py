"""DeepSeek-V4 against transformers, at a length where its window, entries and selection matter."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from ktserve.errors import StartupError
from ktserve.kernels.references import relative_error
from ktserve.operators import compressed
from ktserve.scheduler.speculation.row_cost import RowCost
from tests import deepseek_v4
from tests.models import random_tokens
from tests.real_data import DATA, needs_real_data
from tests.test_families import TOLERANCE, needs_llama_cpp
from tests.test_speculation import compare
from tests.watching import Watched, errors_against_transformers

pytestmark = pytest.mark.xdist_group("deepseek_v4")
# Decoding crosses the end of the second long entry, and of three short ones.
PROMPT, DECODED = random_tokens(0, 250), 12
GREEDY = {"ignore_eos": True, "logprobs": 2, "temperature": 0}
# MXFP4 and Q8_0 take inputs rounded to bytes, and the converter rounds FP8 to Q8_0.
QUANTISED_TOLERANCE = 5e-2


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Its last layer routes by token id too, though it keeps only the rows that have logits."""
    kinds = ["hash_moe", "moe", "hash_moe"]
    return deepseek_v4.write_saved(tmp_path_factory.mktemp("saved"), mlp_layer_types=kinds)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Inputs rounded to bytes would tip near ties, so biases choose experts and all entries fit."""
    folder = tmp_path_factory.mktemp("released")
    return deepseek_v4.write_released(folder, bias_spread=30, index_topk=99)


def errors(monkeypatch, model, device="cpu", prompt=PROMPT, decoded=DECODED, **flags):
    engine = Watched(monkeypatch, model, device, **{"max_batch_size": 1} | flags)
    return errors_against_transformers(model, prompt, *engine.run(prompt, decoded))


def changed(model, folder, **values):
    """The same weights and reference, under another config."""
    for file in model.folder.glob("*.*"):
        (folder / file.name).write_bytes(file.read_bytes())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | values))
    return replace(model, folder=folder)


def test_as_transformers_saves_it(monkeypatch, saved, caplog):
    monkeypatch.setattr(compressed, "PIECE_TOKENS", 27)
    assert max(errors(monkeypatch, saved)) < TOLERANCE
    assert "eagerly" not in caplog.text


@pytest.mark.parametrize("change", [{"index_topk": 128}, {"sliding_window": 512}])
def test_the_check_fails_without_selection_or_the_window(monkeypatch, saved, tmp_path, change):
    assert min(errors(monkeypatch, changed(saved, tmp_path, **change))) > QUANTISED_TOLERANCE


def assert_released_matches(monkeypatch, model, **flags):
    engine = Watched(monkeypatch, model, "cpu", max_batch_size=1, **flags)
    found = errors_against_transformers(model, PROMPT, *engine.run(PROMPT, DECODED))
    assert max(found) < QUANTISED_TOLERANCE
    # The logits do not depend on the indexer here.
    meta_model = engine.llm._engine.model.plan.meta_model
    assert meta_model.config.index_topk == 99
    for name, values in model.reference.state_dict().items():
        if ".indexer." in name:
            assert relative_error(torch.from_numpy(meta_model.checkpoint.read(name)), values) < 0.01


def test_as_deepseek_releases_it(monkeypatch, released):
    assert_released_matches(monkeypatch, released)


@needs_llama_cpp
def test_from_llama_cpps_gguf(monkeypatch, released):
    command = [sys.executable, "-m", "tests.llama_cpp", "convert", str(released.folder)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    for config in (released.folder, None):
        flags = {"gguf_path": released.folder / "gguf", "model_path": config}
        assert_released_matches(monkeypatch, released, **flags)


def test_on_the_gpu(monkeypatch, tmp_path, caplog):
    """With shorter spans, as the interpreter is slow."""
    rates = {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}
    small = {"hidden_size": 32, "moe_intermediate_size": 32, "q_lora_rank": 16, "o_lora_rank": 16}
    small |= {"head_dim": 16, "index_head_dim": 16, "qk_rope_head_dim": 8, "num_attention_heads": 2}
    layers = {
        "num_hidden_layers": 2,
        "compress_ratios": [128, 4],
        "num_hash_layers": 1,
        "hc_sinkhorn_iters": 2,
    }
    reach = {"compress_rates": rates, "sliding_window": 3, "index_topk": 2, "index_n_heads": 6}
    model = deepseek_v4.write_saved(tmp_path, **small | layers | reach)
    assert max(errors(monkeypatch, model, "gpu", PROMPT[:11], 2, gpu_experts=1)) < TOLERANCE
    assert "eagerly" not in caplog.text


def test_chunks_preemption_drafts_and_stored_prefixes_are_exact(monkeypatch, saved, tmp_path):
    monkeypatch.setattr(RowCost, "of", lambda *_: 1.0)
    flags = {"kv_cache_dtype": "int8", "max_batch_size": 3}
    plain = {"chunk_size": 256, "prefix_caching": False, "speculation": "off"}
    alone = Watched(monkeypatch, saved, "cpu", cache_lens=1024, **flags | plain).llm
    flags |= {"chunk_size": 27, "cache_lens": 384, "speculation": "auto"}
    crowded = Watched(monkeypatch, saved, "cpu", prefix_cache_dir=tmp_path, **flags).llm
    for mixer in crowded._engine.model.plan.meta_model.operators(compressed.CompressedAttention):
        # Whatever is read before it is written then shows.
        for tensor in mixer.paged_tensors():
            tensor.data.fill_(255)
    cache, released = crowded._engine.scheduler.cache, []
    release = cache.release
    monkeypatch.setattr(cache, "release", lambda each: released.append(each) or release(each))
    prompts = [random_tokens(n, 100 + 7 * n) for n in range(3)]
    texts = compare(alone, crowded, prompts, {"max_tokens": 50})
    assert len(released) > len(prompts), "nothing was preempted"
    # The three do not fit in the cache together, so some come back from the disk.
    turns = [[*text, 5, 6] for text in texts]
    expected = alone.generate(turns, max_tokens=4, **GREEDY)
    for turn, other in zip(turns, expected, strict=True):
        [done] = crowded.generate([turn], max_tokens=4, **GREEDY)
        assert (done.cached_tokens >= 144, done.logprobs) == (True, other.logprobs)


@pytest.mark.parametrize("row", [[0, 5], [-1, 0], [2, 2]])
def test_a_wrong_table_of_experts_is_refused(monkeypatch, saved, tmp_path, row):
    model, tensors = changed(saved, tmp_path), load_file(saved.folder / "model.safetensors")
    tensors["model.layers.0.ffn.gate.tid2eid"][7] = torch.tensor(row)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match="tid2eid must give each token 2 different experts"):
        Watched(monkeypatch, model, "cpu")


@needs_real_data
def test_the_real_model_fits_24_and_192_gib_at_128k(command):
    machine = ["--assume_gpus", 24, "--assume_ram", 192, "--assume_ram_speed", 100]
    config = DATA / "next/configs/DeepSeek-V4-Flash.json"
    # With its MTP head, and then without.
    for speculation in ("auto", "off"):
        flags = ["--max_model_len", 131072, "--speculation", speculation]
        text, failure = command("plan", config, "--json", *machine, *flags)
        assert failure is None
        report = json.loads(text)
        assert report["context_tokens"] == 131072
    # 43 layers of 256 experts, at 4.25 bits.
    experts = 43 * 256 * 3 * 4096 * 2048 * 17 // 32
    assert experts < report["devices"]["cpu"]["weights"] < 1.01 * experts
    gpu = report["devices"]["cuda:0"]
    assert gpu["kv_cache"] < 4 << 30
    # One chunk's index scores would take another GiB, if they were all kept at once.
    assert gpu["workspace"] < 3.25 * (1 << 30)
