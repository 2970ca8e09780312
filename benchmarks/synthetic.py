"""Writes a Qwen3-MoE model with random weights, which both ktserve and llama.cpp load.

    python -m benchmarks.synthetic FOLDER [--layers N] [--skewed] [--small]

By default it has the shapes and the Q4_K_M formats of Qwen3-30B-A3B. The embedding dominates the
residual stream, so that routing follows the token and does not collapse onto a few experts.
"""

import argparse
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.blocks import random_rows
from ktserve.weights.file_pages import file_offset
from ktserve.weights.formats import FORMATS, GGUF_TYPES
from ktserve.weights.gguf_files import read_gguf
from ktserve.weights.recipes import gets_more_bits

# Every embedding has this mean, through which a router row can favour its expert for all tokens.
EMBEDDING_MEAN = 0.5
# The spread of those favours. With the default shape, an LRU over a quarter of the experts then
# hits 76% of the time in decode. Other widths and gains need other values.
SKEW = 1.07
# Larger tensors repeat their rows. Those of experts do so sooner, out of step with the experts.
_MOST_DISTINCT_ROWS, _MOST_DISTINCT_EXPERT_ROWS = 299_992, 19_014
_TYPE_NUMBERS: dict[str, Any] = {block.name: number for number, block in GGUF_TYPES.items()}
_END = "<|endoftext|>"
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@dataclass(frozen=True)
class Shape:
    layers: int = 48
    hidden: int = 2048
    inner: int = 768
    experts: int = 128
    top_k: int = 8
    heads: int = 32
    kv_heads: int = 4
    head_dim: int = 128
    vocabulary: int = 151936
    positions: int = 40960
    # The size of what attention and an expert add to the stream, against the embedding's 1. With
    # more in a deep model, one tipped tie tips the later routers, and no two engines agree.
    branch_gain: float = 0.05
    expert_gain: float = 0.05
    expert_format: str | None = None  # In place of the mix of Q4_K_M.


SMALL = Shape(2, 256, 256, 8, 2, 4, 2, 64, vocabulary=512)


class Tensor(NamedTuple):
    name: str
    format_name: str
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0


def _tensors(shape: Shape) -> Iterator[Tensor]:
    def matrix(name: str, format_name: str, *sizes: int, gain: float = 1.0) -> Tensor:
        return Tensor(f"{name}.weight", format_name, sizes, gain * sizes[-1] ** -0.5)

    def norm(name: str, width: int) -> Tensor:
        return Tensor(f"{name}.weight", "F32", (width,), 0.02, 1.0)

    hidden, inner, experts, gain = shape.hidden, shape.inner, shape.experts, shape.branch_gain
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    chosen = shape.expert_format
    yield Tensor("token_embd.weight", "Q4_K", (shape.vocabulary, hidden), 1.0, EMBEDDING_MEAN)
    yield norm("output_norm", hidden)
    yield matrix("output", "Q6_K", shape.vocabulary, hidden)
    for layer in range(shape.layers):
        block, better = f"blk.{layer}", "Q6_K" if gets_more_bits(layer, shape.layers) else "Q4_K"
        yield norm(f"{block}.attn_norm", hidden)
        yield matrix(f"{block}.attn_q", "Q4_K", queries, hidden)
        yield matrix(f"{block}.attn_k", "Q4_K", keys, hidden)
        yield matrix(f"{block}.attn_v", better, keys, hidden)
        yield matrix(f"{block}.attn_output", "Q4_K", hidden, queries, gain=gain)
        yield norm(f"{block}.attn_q_norm", shape.head_dim)
        yield norm(f"{block}.attn_k_norm", shape.head_dim)
        yield norm(f"{block}.ffn_norm", hidden)
        yield matrix(f"{block}.ffn_gate_inp", "F32", experts, hidden)
        yield matrix(f"{block}.ffn_gate_exps", chosen or "Q4_K", experts, inner, hidden)
        yield matrix(f"{block}.ffn_up_exps", chosen or "Q4_K", experts, inner, hidden)
        down = f"{block}.ffn_down_exps", chosen or better
        yield matrix(*down, experts, hidden, inner, gain=shape.expert_gain)


def write_model(folder: Path, shape: Shape, skewed: bool = False) -> Path:
    """Writes the config, the tokenizer and the weights. Returns the GGUF file."""
    folder.mkdir(parents=True, exist_ok=True)
    _write_config(folder, shape)
    file = folder / "synthetic-Q4_K_M.gguf"
    writer = gguf.GGUFWriter(file, "qwen3moe")
    _describe(writer, shape, write_tokenizer(folder, shape.vocabulary))
    write_tensors(writer, list(_tensors(shape)))
    set_routing(file, SKEW * skewed)
    return file


def write_tensors(writer: gguf.GGUFWriter, tensors: list[Tensor]) -> None:
    end, spans = 0, []
    for name, format_name, sizes, _, _ in tensors:
        size = math.prod(sizes[:-1]) * FORMATS[format_name].row_bytes(sizes[-1])
        # Unless it is told of unsigned bytes, the writer takes a type that it does not know.
        writer.add_tensor_info(name, sizes, np.dtype(np.int8), size, _TYPE_NUMBERS[format_name])
        spans.append(slice(end, end + size))
        end += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    assert writer.path
    start = writer.ggml_pad(writer.path.stat().st_size, writer.data_alignment)
    os.truncate(writer.path, start + end)
    data = np.asarray(np.memmap(writer.path, np.uint8, "r+", start))
    on_every_cpu(lambda pair: np.copyto(*pair), _copies(tensors, [data[span] for span in spans]))


def _copies(tensors: list[Tensor], targets: list[np.ndarray]) -> Iterator[tuple[np.ndarray, ...]]:
    """Targets and sources. Tensors of one kind are overlapping runs of the same random rows."""
    rng = np.random.default_rng(0)
    pools: dict[tuple[object, ...], np.ndarray] = {}
    for tensor, target in zip(tensors, targets, strict=True):
        if not (tensor.deviation or tensor.mean):
            continue
        rows, key = math.prod(tensor.shape[:-1]), tensor[1:]
        if key not in pools:
            most = _MOST_DISTINCT_EXPERT_ROWS if len(tensor.shape) > 2 else _MOST_DISTINCT_ROWS
            count = min(rows, most) + 997
            pools[key] = random_rows(rng, tensor.format_name, count, tensor.shape[-1], *key[2:])
        pool, left = pools[key], target.reshape(rows, -1)
        source = pool[rng.integers(997) :]
        while len(left):
            yield left[: len(source)], source[: len(left)]
            left, source = left[len(source) :], pool


def on_every_cpu(work: Callable[[Any], object], items: Iterable[Any]) -> None:
    """For work in NumPy, which lets other threads run."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(work, items))


def set_routing(file: Path, skew: float) -> None:
    """Rewrites the routers in place, so that one file serves every workload. 0 is uniform."""
    rng = np.random.default_rng(1)
    for tensor in read_gguf([file])[1].values():
        if tensor.name.endswith("ffn_gate_inp.weight"):
            experts, hidden = tensor.shape
            rows = rng.standard_normal((experts, hidden)) * hidden**-0.5
            favours = rng.standard_normal((experts, 1)) * skew
            rows += favours / (hidden * EMBEDDING_MEAN) - rows.mean(axis=1, keepdims=True)
            np.memmap(file, np.float32, "r+", file_offset(tensor) or 0, rows.shape)[:] = rows


def write_tokenizer(folder: Path, size: int) -> list[str]:
    """Single bytes, then made-up words, then the end token. Returns them in order."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġw"]
    tokens += [f"Ġw{number}" for number in range(size - len(tokens) - 1)] + [_END]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [("Ġ", "w")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "TokenizersBackend", "eos_token": _END, "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokens


def _write_config(folder: Path, shape: Shape) -> None:
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "moe_intermediate_size": shape.inner,
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.top_k,
        "norm_topk_prob": True,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": shape.positions,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "transformers_version": "5.17.0",
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _describe(writer: gguf.GGUFWriter, shape: Shape, tokens: list[str]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.positions)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.inner * shape.top_k)
    writer.add_expert_feed_forward_length(shape.inner)
    writer.add_expert_count(shape.experts)
    writer.add_expert_used_count(shape.top_k)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    describe_tokenizer(writer, tokens)


def describe_tokenizer(writer: gguf.GGUFWriter, tokens: list[str]) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * (len(tokens) - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["Ġ w"])
    writer.add_bos_token_id(len(tokens) - 1)
    writer.add_eos_token_id(len(tokens) - 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=Shape.layers)
    parser.add_argument("--skewed", action="store_true")
    parser.add_argument("--small", action="store_true", help="two narrow layers")
    arguments = parser.parse_args()
    shape = SMALL if arguments.small else Shape(layers=arguments.layers)
    print(write_model(arguments.folder, shape, arguments.skewed))
