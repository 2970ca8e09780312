"""Tiny random models, each with transformers' own implementation as its reference."""

import copy
from dataclasses import dataclass
from pathlib import Path

import gguf
import torch
import transformers

from benchmarks import synthetic
from benchmarks.blocks import dequantise

VOCABULARY = 320
TINY = synthetic.Shape(
    layers=2,
    hidden=256,
    inner=256,
    experts=6,
    top_k=2,
    heads=4,
    kv_heads=2,
    head_dim=64,
    vocabulary=VOCABULARY,
    positions=1024,
    branch_gain=0.5,
    expert_gain=2.0,
)


@dataclass
class TinyModel:
    folder: Path
    flags: dict
    reference: torch.nn.Module

    @torch.no_grad()
    def logprobs(self, tokens):
        return self.reference(torch.tensor([tokens])).logits[0].log_softmax(dim=1)


def write_tiny_gguf(folder):
    file = synthetic.write_model(folder, TINY)
    return TinyModel(folder, {"gguf_path": file}, load_dequantised(folder, file))


def load_dequantised(folder, file):
    """The transformers model with the file's values, found through the gguf package's own names."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    is_granite = config.model_type == "granitemoe"
    architecture = gguf.MODEL_ARCH.GRANITE_MOE if is_granite else gguf.MODEL_ARCH.QWEN3MOE
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)

    def read(name):
        return torch.from_numpy(dequantise(tensors[name].data, tensors[name].tensor_type.name))

    for name, parameter in model.named_parameters():
        block = "blk." + name.removeprefix("model.layers.").partition(".")[0]
        if name.endswith("experts.gate_up_proj"):
            value = torch.cat([read(f"{block}.ffn_{p}_exps.weight") for p in ("gate", "up")], dim=1)
        elif name.endswith("experts.down_proj"):
            value = read(f"{block}.ffn_down_exps.weight")
        elif name.endswith("router.weight"):
            value = read(f"{block}.ffn_gate_inp.weight")
        else:
            value = read(names.get_name(name, try_suffixes=[".weight"]))
        if is_granite and name.endswith(("q_proj.weight", "k_proj.weight")):
            heads = value.view(-1, config.hidden_size // config.num_attention_heads, value.shape[1])
            value = torch.cat([heads[:, 0::2], heads[:, 1::2]], dim=1).view_as(value)
        parameter.data.copy_(value)
    return model


_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 16,
    "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
}
_GROUPED = {
    "n_routed_experts": 6,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "num_nextn_predict_layers": 1,
}
_SPARSE = {"index_topk": 16, "index_n_heads": 8, "index_head_dim": 32}
_RECURRENT = {
    "num_experts": 5,
    "head_dim": 32,
    "shared_expert_intermediate_size": 24,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "mtp_num_hidden_layers": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
_FAMILIES = {
    "granite": (
        "GraniteMoe",
        {
            "num_local_experts": 5,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.4,
            "attention_multiplier": 0.3,
            "logits_scaling": 2.0,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3": (
        "Qwen3Moe",
        {
            "num_experts": 5,
            "head_dim": 32,
            "norm_topk_prob": True,
            "rope_parameters": _YARN,
        },
    ),
    "qwen2": ("Qwen2Moe", {"num_experts": 5, "shared_expert_intermediate_size": 24}),
    "mixtral": ("Mixtral", {"num_local_experts": 5}),
    "minimax": (
        "MiniMaxM2",
        {"num_local_experts": 5, "head_dim": 32, "rotary_dim": 16, "partial_rotary_factor": 0.5},
    ),
    "glm4": ("Glm4Moe", _GROUPED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}),
    "gpt-oss": (
        "GptOss",
        {
            "num_local_experts": 5,
            "head_dim": 16,
            "sliding_window": 9,
            "rope_parameters": _YARN | {"truncate": False},
        },
    ),
    "deepseek-v2-lite": (
        "DeepseekV2",
        _LATENT | _GROUPED | {"q_lora_rank": None, "n_group": 1, "topk_group": 1},
    ),
    "deepseek-v2": ("DeepseekV2", _LATENT | _GROUPED | {"topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("DeepseekV3", _LATENT | _GROUPED),
    "deepseek-v32": ("DeepseekV32", _LATENT | _GROUPED | _SPARSE),
    "glm-dsa": ("GlmMoeDsa", _LATENT | _GROUPED | _SPARSE | {"indexer_types": ["full", "shared"]}),
    "qwen3-next": ("Qwen3Next", _RECURRENT),
    "qwen3.5": ("Qwen3_5MoeText", _RECURRENT),
}
FAMILIES = list(_FAMILIES)
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# These need few kernels that the families above do not, so they are checked in fewer ways.
_PLAINER = {
    "llama": ("Llama", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("Mistral", {"head_dim": 32, "sliding_window": None}),
    "qwen2-dense": ("Qwen2", {}),
    "qwen3-dense": ("Qwen3", {"head_dim": 32}),
    "qwen3.5-dense": ("Qwen3_5Text", {k: v for k, v in _RECURRENT.items() if "expert" not in k}),
    "glm4-lite": ("Glm4MoeLite", _LATENT | _GROUPED | {"n_group": 1, "topk_group": 1}),
    "gemma4": (
        "Gemma4Text",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 7,
            "head_dim": 32,
            "global_head_dim": 64,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 2.0,
        },
    ),
}
PLAINER_FAMILIES = list(_PLAINER)


def tiny_reference(family, top_k=2, inner=40, **changes):
    name, fields = (_FAMILIES | _PLAINER)[family]
    kind = getattr(transformers, f"{name}Config")
    has_dense_layers = hasattr(kind(), "moe_intermediate_size")
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 72 if has_dense_layers else inner,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": VOCABULARY - 1,
    } | ({"moe_intermediate_size": inner} if has_dense_layers else {})
    sizes |= {"num_experts_per_tok": top_k} if hasattr(kind(), "num_experts_per_tok") else {}
    torch.manual_seed(0)
    config = kind(**copy.deepcopy(sizes | fields | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, values in model.state_dict().items():
        is_gain = "norm" in name or name.endswith(("layer_scalar", "router.scale", "expert_scale"))
        values.normal_(1.0 if is_gain and values.mean() > 0.5 else 0.0, 0.15)
    return model


def write_tiny_safetensors(folder, family, top_k=2, **changes):
    model = tiny_reference(family, top_k, **changes)
    model.save_pretrained(folder)
    synthetic.write_tokenizer(folder, VOCABULARY)
    return TinyModel(folder, {}, model)


def random_tokens(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY - 1, (count,), generator=generator).tolist()
