"""What files call the parameters of a transformers model."""

import re

_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")

_GGUF_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}

_GGUF_LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.router": "ffn_gate_inp",
}


def file_names(parameter: str, is_gguf: bool) -> list[str]:
    """The names to look for, likeliest first. Routed experts have their own functions."""
    module, _, leaf = parameter.rpartition(".")
    if not is_gguf:
        return [parameter, f"{module}.layer.{leaf}"]
    if layer := _LAYER.fullmatch(module):
        return [f"blk.{layer[1]}.{_GGUF_LAYER_MODULES.get(layer[2], layer[2])}.{leaf}"]
    return [f"{_GGUF_MODULES.get(module, module)}.{leaf}"]


def stacked_expert_names(module: str, projection: str, is_gguf: bool) -> list[str]:
    """Tensors that hold `projection` (gate, up, gate_up or down) for every expert of `module`."""
    if is_gguf:
        layer = _LAYER.fullmatch(module)
        assert layer
        return [f"blk.{layer[1]}.ffn_{projection}_exps.weight"]
    names = [f"{module}.{projection}_proj"]
    if linear := {"gate_up": "input_linear", "down": "output_linear"}.get(projection):
        names.append(f"{module.removesuffix('.experts')}.{linear}.weight")
    return names


def single_expert_names(module: str, expert: int, projection: str) -> list[str]:
    return [f"{module}.{expert}.{projection}_proj.weight"]
