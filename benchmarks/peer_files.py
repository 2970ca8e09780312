"""What llama.cpp needs of a synthetic GGUF file, which ktserve takes from the config instead.

Tensors get the names, shapes and formats that its converter and quantiser would give them.
"""

import re
from typing import Any

import gguf

from benchmarks.synthetic import EMBEDDING_MEAN, Tensor
from ktserve.weights.formats import FORMATS

ARCHITECTURES = (
    "deepseek2",
    "deepseek32",
    "deepseek4",
    "glm-dsa",
    "glm5-next",
    "gpt-oss",
    "qwen35moe",
    "qwen4exp",
)

# Each key takes the first of these that the config, or its rotary parameters, has.
_WHOLE = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_count": "n_routed_experts num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.sliding_window": "sliding_window",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.indexer.head_count": "index_n_heads indexer_n_heads",
    "attention.indexer.key_length": "index_head_dim indexer_head_dim",
    "attention.indexer.top_k": "index_topk indexer_budget",
    "attention.indexer.kpool": "index_kpool",
    "hyper_connection.count": "hc_mult hc_count",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.low_rank": "hc_lowrank",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "kda.head_dim": "linear_head_dim",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "ple.eos_token_id": "eos_token_id",
    "rope.dimension_count": "qk_rope_head_dim",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_REAL = {
    "expert_weights_scale": "routed_scaling_factor",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.compress_rope_freq_base": "compress_rope_theta",
    "hyper_connection.epsilon": "hc_eps",
    "kda.gate_lower_bound": "linear_lower_bound",
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_SIGMOID, _ROOT_OF_SOFTPLUS = 2, 4
_UNQUANTISED = {
    "deepseek4": {"F32": r"hc_|_ape", "BF16": r"compressor_|indexer\.proj"},
    "glm5-next": {
        "F32": r"hc_|indexer_compressor",
        "BF16": r"indexer\.|ssm_[fg]_|ssm_beta|attn_kv_a_mqa|attn_[kv]_b",
    },
    "qwen4exp": {"BF16": r"indexer\.[qk]_proj"},
}
# Qwen3.8-Flash-Next's matrices that read one input are one tensor.
_MERGED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    **{f"hc_{n}_down_inject": (f"hc_{n}_down", f"hc_{n}_inject") for n in ("attn", "ffn")},
}


def describe(writer: gguf.GGUFWriter, config: Any, has_head: bool) -> None:
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("compress", rope)
    keys: dict[str, Any] = {}
    for kind, table in ((int, _WHOLE), (float, _REAL)):
        for key, names in table.items():
            values = (getattr(config, name, rope.get(name)) for name in names.split())
            if (value := next((each for each in values if each is not None), None)) is not None:
                keys[key] = kind(value)
    keys |= _rotation(rope) | _experts(config)
    keys |= _latent_attention(config) if "attention.kv_lora_rank" in keys else {}
    keys |= _delta_nets(config, rope) if "ssm.state_size" in keys else {}
    keys |= _compression(config) if "attention.compress_rope_freq_base" in keys else {}
    if has_head:
        keys |= {"block_count": config.num_hidden_layers + 1, "nextn_predict_layers": 1}
    for key, value in keys.items():
        kind_of_value = gguf.GGUFValueType.get_type(value)
        is_whole = kind_of_value == gguf.GGUFValueType.INT32
        writer.add_key_value(
            f"{writer.arch}.{key}", value, gguf.GGUFValueType.UINT32 if is_whole else kind_of_value
        )


def _rotation(rope: dict[str, Any]) -> dict[str, Any]:
    if rope.get("rope_type") != "yarn":
        return {}
    keys = {"rope.scaling.type": "yarn", "rope.scaling.yarn_truncate": rope.get("truncate", True)}
    if scale := rope.get("mscale_all_dim"):
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * scale
    return keys


def _experts(config: Any) -> dict[str, Any]:
    if not hasattr(config, "routed_scaling_factor"):
        return {}
    keys = {"expert_weights_norm": config.norm_topk_prob, "expert_gating_func": _SIGMOID}
    if limit := getattr(config, "swiglu_limit", None):
        keys["swiglu_clamp_exp"] = [float(limit)] * config.num_hidden_layers
    return keys


def _latent_attention(config: Any) -> dict[str, Any]:
    kinds = getattr(config, "mlp_layer_types", None)
    dense = kinds.count("dense") if kinds else config.first_k_dense_replace
    keys = {
        "leading_dense_block_count": dense,
        "attention.head_count_kv": 1,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
    }
    if indexers := getattr(config, "indexer_types", None):
        keys["attention.indexer.types"] = [kind == "full" for kind in indexers]
    if hasattr(config, "linear_head_dim"):
        keys["attention.head_count_kv"] = [int(k != "linear_attention") for k in config.layer_types]
        keys["attention.layer_norm_epsilon"] = 1e-6
    return keys


def _delta_nets(config: Any, rope: dict[str, Any]) -> dict[str, Any]:
    is_full = [kind != "linear_attention" for kind in config.layer_types]
    keys = {
        "full_attention_interval": is_full.index(True) + 1,
        "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }
    if ratio := getattr(config, "indexer_compress_ratio", None):
        keys["attention.compress_ratios"] = [ratio * each for each in is_full]
    if layers := getattr(config, "ple_layer_ids", None):
        heads = (config.ngram_size - 1) * config.heads_per_ngram
        keys["ple.layers"] = [layer - 1 for layer in layers]
        keys["embedding_length_per_layer_input"] = config.ple_embed_dim // heads
    return keys


def _compression(config: Any) -> dict[str, Any]:
    return {
        "attention.compress_ratios": [config.compress_rates.get(k, 0) for k in config.layer_types],
        "hash_layer_count": config.mlp_layer_types.count("hash_moe"),
        "expert_gating_func": _ROOT_OF_SOFTPLUS,
    }


def respelt(tensors: list[Tensor], architecture: str, config: Any) -> list[Tensor]:
    if architecture == "qwen4exp":
        tensors = [part for each in _merged(tensors) for part in _split_indexer(each, config)]
    return [_respelt(tensor, architecture) for tensor in tensors]


def _merged(tensors: list[Tensor]) -> list[Tensor]:
    by_name = {tensor.name: tensor for tensor in tensors}
    for merged, (first, second) in _MERGED.items():
        for name in [name for name in by_name if f".{second}." in name]:
            upper, lower = by_name.pop(name.replace(second, first)), by_name.pop(name)
            shape = (upper.shape[0] + lower.shape[0], upper.shape[1])
            by_name[name] = upper._replace(name=name.replace(second, merged), shape=shape)
    return list(by_name.values())


def _split_indexer(tensor: Tensor, config: Any) -> list[Tensor]:
    block, joint, _ = tensor.name.partition("self_attn.indexer.index_qk_proj")
    if not joint:
        return [tensor]
    (rows, columns), keys = tensor.shape, config.indexer_head_dim
    return [
        tensor._replace(name=f"{block}indexer.{part}_proj.weight", shape=(count, columns))
        for part, count in (("q", rows - keys), ("k", keys))
    ]


def _respelt(tensor: Tensor, architecture: str) -> Tensor:
    name, format_name, shape = tensor[:3]
    if name == "token_embd.weight":  # Only formats with mins can have a mean.
        format_name = "Q4_1" if shape[1] % FORMATS["Q4_K"].columns else "Q4_K"
        return tensor._replace(format_name=format_name, mean=EMBEDDING_MEAN)
    for kept, pattern in _UNQUANTISED.get(architecture, {}).items():
        if format_name != "F32" and re.search(pattern, name):
            format_name = kept
    if architecture not in ("gpt-oss", "qwen35moe"):
        name = name.replace("post_attention_norm", "ffn_norm")
    if "ssm_conv1d_" not in name:
        shape = tuple(n for n in shape if n > 1) or (1,)
    return tensor._replace(name=name, format_name=format_name, shape=shape)
