"""`ktserve plan`, on real configs and KTransformers' own rule files."""

import json
import re

import pytest

from ktserve import operators
from tests.real_data import DATA, names_in, needs_real_data

MACHINE = ["--assume_ram", 1024, "--assume_ram_speed", 100]
CONFIG_OF_RULES = {
    "DeepSeek-V2": "DeepSeek-V2-Lite",
    "DeepSeek-V3": "DeepSeek-V3",
    "Glm4Moe": "GLM-4.5",
    "Mixtral": "Mixtral-8x7B-v0.1",
    "Qwen2": "Qwen1.5-MoE-A2.7B",
    "Qwen3Moe": "Qwen3-30B-A3B",
    "Qwen3Next": "Qwen3-Next-80B-A3B",
}


@pytest.fixture
def plan(command):
    def run(name, *flags, gpus="1x24"):
        config = DATA / f"configs/{name}.json"
        text, failure = command("plan", config, "--json", "--assume_gpus", gpus, *MACHINE, *flags)
        assert failure is None
        return json.loads(text)

    return run


def places(report):
    groups = report["replacements"]
    return {path: (g["operator"], g["device"]) for g in groups for path in g["modules"]}


@needs_real_data
@pytest.mark.parametrize("name", names_in("configs"))
def test_every_config_fits_one_gpu(plan, name):
    report = plan(name, "--assume_quant", "Q4_K_M")
    assert all(sizes["total"] <= sizes["available"] for sizes in report["devices"].values())
    assert report["context_tokens"] >= 8192


@needs_real_data
def test_deepseek_v3_on_one_gpu(plan):
    flags = ["--cache_lens", 32768, "--assume_quant", "Q4_K_M", "--speculation", "off"]
    report = plan("DeepSeek-V3", *flags)
    assert report["context_tokens"] == 32768
    assert report["devices"]["cuda:0"]["kv_cache"] == (32768 + 16) * 61 * 576 * 2
    # The published Q4_K_M files add up to 404 GB.
    weights = sum(sizes["weights"] for sizes in report["devices"].values())
    assert weights == pytest.approx(404e9, rel=0.01)
    assert 7 < report["decode_ceiling"]["tokens_per_second"] < 8


@needs_real_data
def test_a_cap_covers_cuda_itself_and_a_long_chunk_comes_before_the_cache(command):
    flags = ["--assume_gpus", 80, *MACHINE, "--gpu_memory_gb", 16, "--cache_lens", 9216]
    text, _ = command("plan", DATA / "configs/DeepSeek-V3.json", *flags, "--assume_quant", "Q4_K_M")
    assert "in chunks of 8192" in text
    assert re.search(r"^cuda:0 .* 0\.84 +14\.90 +14\.90", text, re.MULTILINE)


@needs_real_data
def test_what_does_not_fit_says_what_would(command):
    def plan(gpus, ram, quantisation):
        flags = ["--assume_gpus", gpus, "--assume_ram", ram, "--assume_quant", quantisation]
        config = ["--model_path", DATA / "configs/Qwen3-235B-A22B.json", "--assume_ram_speed", 50]
        return command(*config, "--dry-run", *flags)

    text, failure = plan(24, 80, "Q4_K_M")
    assert "Decode ceiling" in text and "mostly reading experts from disk" in text
    advice = r"about [\d.]+ tokens/s.*; (\d+) GiB of RAM would fit, or (\w+) experts$"
    ram, quantisation = re.search(advice, failure).groups()
    assert plan(24, ram, "Q4_K_M")[1] is plan(24, 80, quantisation)[1] is None
    assert "from disk" in plan(24, int(ram) - 1, "Q4_K_M")[1]
    assert "more memory on cuda:0" in plan(4, 512, "Q4_K_M")[1]


@needs_real_data
@pytest.mark.parametrize(
    ("name", "gpus", "ram", "context", "flags"),
    [
        ("Qwen3.5-122B-A10B-FP8", "24", 64, 65536, ["--assume_quant", "Q4_K_M"]),
        ("Qwen3-235B-A22B", "2x24", 128, 32768, []),
        ("gpt-oss-120b", "32", 48, 131072, []),
        ("Qwen3.5-35B-A3B", "16", 16, 32768, []),
        ("Qwen3-30B-A3B", "24", 8, 32768, []),
        ("MiniMax-M2", "24", 128, 16384, ["--assume_quant", "Q4_K_M"]),
    ],
)
def test_vram_and_ram_add_up_and_leave_the_system_room(plan, name, gpus, ram, context, flags):
    report = plan(name, "--assume_ram", ram, *flags, gpus=gpus)
    assert (report["experts_on_disk"], report["context_tokens"] >= context) == (0, True)
    host = report["devices"]["cpu"]
    assert host["available"] == ram * 2**30 > 1.02 * host["total"]


@needs_real_data
@pytest.mark.parametrize("name", names_in("rules"))
def test_ktransformers_rule_files(plan, name, caplog):
    config = next(config for start, config in CONFIG_OF_RULES.items() if name.startswith(start))
    rules = ["--optimize_config_path", DATA / f"rules/{name}.yaml", "--assume_quant", "Q4_K_M"]
    placed = places(plan(config, *rules, gpus="2x96" if "multi-gpu" in name else "24"))
    assert {operator for operator, _ in placed.values()} <= {*operators.__all__, "MtpHead"}
    assert placed["model.embed_tokens"] == ("Embedding", "cpu")
    expected = {"model.layers.3.mlp.experts": "cpu", "model.layers.3.self_attn": "cuda:0"}
    if "multi-gpu" in name:
        expected |= {"model.layers.29.input_layernorm": "cuda:0", "model.norm": "cuda:1"}
        expected |= {f"model.layers.30.mlp.{n}": "cuda:1" for n in ("gate", "shared_experts")}
    if "marlin" in name:
        expected |= {
            "model.layers.3.mlp.experts": "cuda:0",
            "model.layers.30.mlp.experts": "cuda:1",
        }
    if "gpu-cpu" in name:
        expected |= {"model.layers.10.self_attn": "cpu", "model.layers.10.mlp.gate": "cpu"}
    assert {path: placed[path][1] for path in expected} == expected
    assert "lossy" not in caplog.text


@needs_real_data
def test_layers_are_split_by_the_gpus_memory(plan, caplog):
    placed = places(plan("Qwen3-30B-A3B", "--tensor-parallel-size", 2, gpus="24,12,80"))
    gpus = [placed[f"model.layers.{n}.self_attn.o_proj"][1] for n in range(48)]
    assert (gpus, placed["lm_head"][1]) == (["cuda:0"] * 34 + ["cuda:1"] * 14, "cuda:1")


def test_an_absent_rule_file_of_ktransformers_falls_back(command, tiny_granite, caplog):
    flags = [
        "plan",
        tiny_granite.folder,
        *MACHINE,
        "--tp",
        4,
        "--assume_gpus",
        0,
        "--optimize_config_path",
    ]
    text, failure = command(*flags, "ktransformers/optimize/optimize_rules/Qwen3Moe-serve.yaml")
    assert (failure, "default.yaml:" in text) == (None, True)
    assert "using our own rules" in caplog.text
    assert "no GPU, so these have no effect: --tensor_parallel_size" in caplog.text
    assert "cannot read mine/rules.yaml" in command(*flags, "mine/rules.yaml")[1]
