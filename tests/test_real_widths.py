"""A few quantised layers at each family's real widths: the GPU with graphs against the CPU."""

import pytest
from transformers import AutoConfig

from benchmarks.families import write_model
from ktserve.kernels.references import relative_error
from tests.devices import needs_gpu
from tests.models import TinyModel, random_tokens
from tests.real_data import DATA, needs_real_data
from tests.ties import error_at_best_routing
from tests.watching import Watched

# The CPU rounds inputs to bytes.
TOLERANCE = 0.05
FEWER = {"vocab_size": 2048, "first_k_dense_replace": 1} | dict.fromkeys(
    ["num_experts", "n_routed_experts"], 32
)
# One layer of each kind, and budgets of sparse attention that the prompt exceeds.
V4 = {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
V4 |= {"n_routed_experts": 8, "index_topk": 64}
GLM = {"mlp_layer_types": ["dense", "sparse"], "n_routed_experts": 16, "index_topk": 256}
GLM_FLASH_LAYERS = ["linear_attention", "deepseek_sparse_attention"]
FLASH_NEXT = {"layer_types": ["linear_attention", "full_attention"], "ple_layer_ids": [1]}
FLASH_NEXT |= {"ngram_vocab_size_base": 1000, "indexer_budget": 256}

# transformers' defaults are a released model's sizes, but not Granite 3.1 1B-A400M's.
SIZES_BY_TYPE = {
    "glm_moe_dsa": {"mlp_layer_types": ["dense", "sparse"], "num_hidden_layers": 2},
    "glm4_moe_lite": {"mlp_layer_types": ["dense", "sparse"], "num_hidden_layers": 2},
    "minimax_m3_vl_text": {"mlp_layer_types": ["dense", "sparse"], "num_hidden_layers": 2}
    | {"layer_types": ["full_attention", "minimax_m3_sparse"], "index_topk_blocks": 2},
    "mistral": {},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2},
    "granitemoe": {"hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16}
    | {"num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8}
    | {"attention_multiplier": 1 / 64},
}


def config_file(name, folder):
    if name not in SIZES_BY_TYPE:
        return next(DATA.glob(f"**/configs/{name}.json"))
    config = AutoConfig.for_model(name, **SIZES_BY_TYPE[name])
    config.architectures = [
        type(config).__name__.removesuffix("Config").removesuffix("Text") + "ForCausalLM"
    ]
    config.to_json_file(folder / "real.json", use_diff=False)
    return folder / "real.json"


@needs_real_data
@needs_gpu
@pytest.mark.parametrize(
    ("name", "quantisation", "changes"),
    [
        ("DeepSeek-V2-Lite", "Q4_K_M", {}),
        ("DeepSeek-V3", "Q4_K_M", {}),
        ("DeepSeek-V3.2", "Q4_K_M", {}),
        ("DeepSeek-V4-Flash", "MXFP4_MOE", V4),
        ("gemma-4-26B-A4B", "Q4_K_M", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("GLM-4.5", "Q4_K_M", {}),
        ("GLM-5.3", "Q4_K_M", GLM | {"indexer_types": ["full", "shared"]}),
        ("GLM-5.3-Flash", "Q4_K_M", GLM | {"layer_types": GLM_FLASH_LAYERS}),
        ("glm_moe_dsa", "Q4_K_M", {}),
        ("glm4_moe_lite", "Q4_K_M", {}),
        ("granitemoe", "Q4_K_M", {}),
        ("Kimi-K2.5", "Q4_K_M", {}),
        ("MiniMax-M2", "FP8", {"num_local_experts": 16}),
        ("minimax_m3_vl_text", "Q4_K_M", {"num_local_experts": 8}),
        ("mistral", "Q4_K_M", {}),
        ("Mixtral-8x7B-v0.1", "Q4_K_M", {}),
        ("Qwen1.5-MoE-A2.7B", "Q4_K_M", {}),
        ("Qwen3-30B-A3B", "IQ2_XXS", {}),
        ("Qwen3-Next-80B-A3B", "Q4_K_M", {"num_hidden_layers": 4}),
        ("Qwen3.5-35B-A3B", "FP8", {"num_hidden_layers": 4}),
        ("qwen3_5_text", "Q4_K_M", {}),
        ("Qwen3.8-Flash-Next", "Q4_K_M", FLASH_NEXT),
        ("gpt-oss-20b", "MXFP4", {}),
    ],
)
def test_gpu_against_cpu(monkeypatch, tmp_path, caplog, name, quantisation, changes):
    changes = FEWER | {"num_hidden_layers": 2} | changes
    write_model(config_file(name, tmp_path), tmp_path, quantisation, 0.5, **changes)
    model = TinyModel(tmp_path, {"gguf_path": tmp_path}, None)
    prompt, flags = random_tokens(0, 350), {"max_batch_size": 2, "chunk_size": 288}
    with monkeypatch.context() as patch:
        done, logits = Watched(patch, model, "gpu", gpu_experts=2, **flags).run(prompt, 9)
    assert "eagerly" not in caplog.text
    cpu = Watched(monkeypatch, model, "cpu", **flags)
    cpu.llm._engine._runner.captured.graphs = None  # A replayed step's routers cannot be nudged.

    def error_of(count):
        def find_error():
            return relative_error(logits[count], cpu.run(prompt + done.tokens[:count], 1)[1][0])

        return error_at_best_routing(cpu, find_error, TOLERANCE)

    errors = list(map(error_of, range(9)))
    print(name, *(f"{error:.3f}" for error in errors))
    assert max(errors) < TOLERANCE
