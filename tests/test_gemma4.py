"""What Gemma 4 adds. test_families.py checks it from each kind of file."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from ktserve.errors import StartupError
from ktserve.kernels import references
from ktserve.kernels.layers import Routing
from ktserve.planning.meta_model import build_meta_model
from ktserve.settings import Settings
from tests import models
from tests.devices import machine, random_floats
from tests.real_data import DATA, needs_real_data
from tests.test_attention import BOUNDS, attention_error, attention_layer, norm
from tests.test_families import TOLERANCE, assert_matches
from tests.test_runner import split_the_cpu
from tests.test_speculation import compare
from tests.watching import Watched, errors_against_transformers

pytestmark = pytest.mark.xdist_group("gemma4")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return models.write_tiny_safetensors(tmp_path_factory.mktemp("gemma4"), "gemma4")


def with_config(model, folder, **changes):
    for file in model.folder.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return replace(model, folder=folder)


def test_values_are_normalised_in_heads_of_512(kernels):
    value_norm = norm(3, 512, kernels.device)
    layer = attention_layer(kernels, 2, 1, 512, normed=True, value_norm=value_norm)
    assert attention_error(kernels, layer, [{0: range(35)}, {0: range(35, 36)}]) < BOUNDS[16]


def test_experts_gains_and_capped_logits(kernels):
    logits, gains, routing = 3 * random_floats(0, 2, 1100), random_floats(1, 1100), Routing(2, True)
    logits[0, -1] = -1e4
    there = logits.to(kernels.device, copy=True)
    ids, weights = kernels.route(there, routing, None, None, gains.to(kernels.device))
    got = torch.zeros_like(logits).scatter_(1, ids.cpu(), weights.cpu())
    torch.testing.assert_close(got, references.route(logits, routing, None) * gains)
    torch.testing.assert_close(kernels.soft_cap(there, 4.0).cpu(), 4 * (logits / 4).tanh())


def test_the_check_notices_another_window(monkeypatch, saved, tmp_path):
    model, prompt = with_config(saved, tmp_path, sliding_window=8), models.random_tokens(0, 23)
    run = Watched(monkeypatch, model, "cpu").run(prompt, 3)
    assert max(errors_against_transformers(model, prompt, *run)) > 10 * TOLERANCE


def test_batches_chunks_drafts_and_prefix_hits(monkeypatch, saved):
    alone = assert_matches(monkeypatch, saved, speculation="off", prefix_caching=False).llm
    crowded = Watched(monkeypatch, saved, "cpu", chunk_size=27, speculation="auto").llm
    prompts = [models.random_tokens(n, 45 + 7 * n) for n in range(3)]
    turns = [[*text, 5] for text in compare(alone, crowded, prompts, {"max_tokens": 14})]
    options = {"max_tokens": 3, "ignore_eos": True, "logprobs": 0, "temperature": 0}
    pairs = zip(*(llm.generate(turns, **options) for llm in (crowded, alone)), strict=True)
    for done, expected in pairs:
        assert (done.cached_tokens >= 48, done.logprobs) == (True, expected.logprobs)


def test_stages_hand_on_the_whole_stream(monkeypatch, saved):
    split_the_cpu(monkeypatch)
    assert assert_matches(monkeypatch, saved, chunk_size=16).llm._engine._runner.depth == 2


def test_inside_a_checkpoint_that_sees_and_with_its_own_modules(monkeypatch, saved, tmp_path):
    model = with_config(saved, tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())
    wrapper = {"architectures": ["Gemma4ForConditionalGeneration"], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(wrapper))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = {k.replace("model.", "model.language_model."): v for k, v in tensors.items()}
    tensors["model.embed_vision.embedding_projection.weight"] = torch.ones(4, 4)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "rules.yaml").write_text("- {match: {name: ''}, replace: {class: default}}")
    assert_matches(monkeypatch, model, optimize_config_path=tmp_path / "rules.yaml")


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"hidden_size_per_layer_input": 8}, {}, "no embeddings for each layer"),
        ({"use_bidirectional_attention": "all"}, {}, "causal attention"),
        ({}, {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "proportional RoPE"),
    ],
)
def test_what_is_not_served_is_refused(saved, tmp_path, changes, flags, message):
    folder = with_config(saved, tmp_path, **changes).folder
    with pytest.raises(StartupError, match=message):
        build_meta_model(Settings(model_path=str(folder), **flags), folder, machine(1), "BF16")


@needs_real_data
def test_64k_tokens_fit_12_and_32_gib(command):
    flags = ["--json", "--assume_gpus", 12, "--assume_ram", 32, "--assume_ram_speed", 50]
    flags += ["--max_model_len", 65536]
    text, failure = command("plan", DATA / "next/configs/gemma-4-26B-A4B.json", *flags)
    report = json.loads(text)
    assert (failure, report["context_tokens"]) == (None, 65536)
    assert all(sizes["total"] <= sizes["available"] for sizes in report["devices"].values())
    in_ram = {group["operator"] for group in report["replacements"] if group["device"] == "cpu"}
    assert in_ram == {"Embedding", "Experts"}
    # Chunks of 8192 would take 1.6 GiB of keys in the window layers.
    assert report["chunk_tokens"] < 8192 and report["experts_cached"]["cuda:0"] > 0.25
