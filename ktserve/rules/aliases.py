"""The classes that KTransformers' rule files name, and the files that it ships."""

import pkgutil
import re
from pathlib import Path

from torch import nn

_OPERATORS = {
    "linear": "KTransformersLinear",
    "experts": """KTransformersExperts KTransformersExpertsV2 KGlm4Experts KSmallthinkerExperts
        KDeepseekV2MoE KDeepseekV3MoE KDeepseekV3MoEV2 KQwen2MoeSparseMoeBlock
        KQwen2MoeSparseMoeBlockV2 KQwen3MoeSparseMoeBlockV2 KQwen3NextSparseMoeBlockV2 KGlm4MoeMoE
        KSmallthinkerMoeBlock KMistralSparseMoEBlock""",
    # The last of each of these two is in the files of earlier releases.
    "gate": "KMoEGate KMoEGateDeepSeekV3",
    "attention": "KDeepseekV2Attention KLlamaAttention flashinfer_attn",
    "balance_serve_attention": """flashinfer_attn KQwen2MoeAttention KQwen3MoeAttention
        KGlm4MoeAttention KSmallthinkerAttention KQwen3NextAttention KQwen3NextGatedDeltaNet""",
    "RoPE": """YarnRotaryEmbedding YarnRotaryEmbeddingV3 RotaryEmbedding RotaryEmbeddingV2
        RotaryEmbeddingV3 RotaryEmbeddingV4 KQwen3MoeRotaryEmbedding KGlm4MoeRotaryEmbedding
        KSmallthinkerRotaryEmbedding""",
    "layernorm": """RMSNorm KQwen2MoeRMSNorm KQwen3MoeRMSNorm KQwen3NextRMSNorm KGlm4MoeRMSNorm
        KSmallthinkerRMSNorm""",
    "mlp": "kDeepseekV3MLP KGlm4MoeMLP KSmallthinkerDenseMlpBlock KQwen2MoeMLP",
    "models": "KDeepseekV2Model KQwen2MoeModel KLlamaModel",
}
# Each stands for whichever operator the family's own rules give the module.
OPERATOR_ALIASES = {
    f"ktransformers.operators.{module}.{name}"
    for module, names in _OPERATORS.items()
    for name in names.split()
}

_MODEL_CLASS = re.compile(r"ktransformers\.models\.modeling_(\w+)\.(\w+)")
_RENAMED = {
    ("deepseek", "MoEGate"): "DeepseekV2TopkRouter",
    ("deepseek", "DeepseekV2MoE"): "DeepseekV2Moe",
    ("deepseek", "DeepseekV2YarnRotaryEmbedding"): "DeepseekV2RotaryEmbedding",
    ("deepseek_v3", "MoEGate"): "DeepseekV3TopkRouter",
}

_SHIPPED_FILE = re.compile(
    r"(DeepSeek-V[23](-Lite)?-Chat|Moonlight-16B-A3B|Qwen2-57B-A14B-Instruct|Mixtral"
    r"|(Qwen2|Qwen3Moe|Qwen3Next|Glm4Moe)-serve)(-[\w-]+)?\.yaml"
)


def is_shipped_rule_file(file: Path) -> bool:
    """By its name and its folder, so that a mistyped path to a user's own file is an error."""
    is_placed = file.parent.name in ("optimize_rules", "")
    return is_placed and bool(_SHIPPED_FILE.fullmatch(file.name))


class _Unserved(nn.Module):
    """Stands for the modules of a family that is not served, and so matches nothing."""


def resolve_class(path: str) -> object:
    """Imports `path`. KTransformers' copies of model classes resolve to transformers' own."""
    if not (found := _MODEL_CLASS.fullmatch(path)):
        return pkgutil.resolve_name(path)
    if found[1] == "smallthinker":
        return _Unserved
    family = "deepseek_v2" if found[1] == "deepseek" else found[1]
    name = _RENAMED.get((found[1], found[2]), found[2])
    return pkgutil.resolve_name(f"transformers.models.{family}.modeling_{family}.{name}")
