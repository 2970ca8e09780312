"""Tiny random models, each with transformers' own implementation as its reference."""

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


_FAMILIES = {
    "granite": lambda inner, **sizes: transformers.GraniteMoeConfig(
        intermediate_size=inner,
        num_local_experts=5,
        embedding_multiplier=3.0,
        residual_multiplier=0.4,
        attention_multiplier=0.3,
        logits_scaling=2.0,
        tie_word_embeddings=True,
        **sizes,
    ),
    "qwen3": lambda inner, **sizes: transformers.Qwen3MoeConfig(
        intermediate_size=72,
        moe_intermediate_size=inner,
        num_experts=5,
        head_dim=32,
        mlp_only_layers=[0],
        attention_bias=True,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        },
        **sizes,
    ),
}
FAMILIES = list(_FAMILIES)


def write_tiny_safetensors(folder, family, top_k=2, hidden_size=64, inner=40):
    config = _FAMILIES[family](
        vocab_size=VOCABULARY,
        inner=inner,
        hidden_size=hidden_size,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts_per_tok=top_k,
        max_position_embeddings=512,
        bos_token_id=None,
        eos_token_id=VOCABULARY - 1,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.15)
    model.save_pretrained(folder)
    synthetic.write_tokenizer(folder, VOCABULARY)
    return TinyModel(folder, {}, model)


def random_tokens(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY - 1, (count,), generator=generator).tolist()
