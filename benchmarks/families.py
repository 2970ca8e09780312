"""Writes random weights for any family's real config, with fewer layers if asked.

    python -m benchmarks.families CONFIG FOLDER [--layers [FIRST:]END] [--quantisation Q4_K_M]

llama.cpp also loads the result for the architectures of benchmarks.peer_files, whose routing can be
skewed. For Qwen3.5-MoE, --head adds an MTP head (benchmarks.qwen35).
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.torch
import torch

from benchmarks import peer_files, qwen35, synthetic
from ktserve.kernels.cpu.extension import native
from ktserve.planning.empty_model import build_empty_model
from ktserve.planning.meta_model import parameter_shapes
from ktserve.weights.checkpoint import Checkpoint, GgufChanges
from ktserve.weights.files import AssumedFiles
from ktserve.weights.gguf_files import Reader
from ktserve.weights.recipes import ASSUMED_QUANTISATIONS
from ktserve.weights.tensors import StoredTensor

_BRANCH_ENDS = ("attn_output", "ffn_down", "ssm_out", "ple_value", "ple_conv1d")
_GAINS = (".scale", "_scale.weight")
_TOKEN_TABLE = "tid2eid"
_LEADING_LAYERS = ("first_k_dense_replace", "num_hash_layers")
_BY_LAYER = ("layer_types", "mlp_layer_types", "indexer_types", "attn_type_list", "compress_ratios")


class _Listed(AssumedFiles):
    def __init__(self, quantisation: str, layers: int) -> None:
        super().__init__(quantisation, layers)
        self.tensors: list[StoredTensor] = []

    def take(self, names: list[str], shape: tuple[int, ...]) -> StoredTensor:
        self.tensors.append(super().take(names, shape))
        return self.tensors[-1]


def write_model(
    config_file: Path,
    folder: Path,
    quantisation: str,
    gain: float = 0.05,
    head: str | None = None,
    for_peer: bool = False,
    first_layer: int = 0,
    **changes: Any,
) -> None:
    """`changes` go into the config. `gain` is what each branch adds, against the embedding's 1."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_cut(config_file, first_layer, changes)))
    family, model = build_empty_model(folder / "config.json")
    if head and (family.name != "qwen3.5-moe" or quantisation == "FP8"):
        raise ValueError("a head is written only into a GGUF file of Qwen3.5-MoE")
    config, files = model.config, _Listed(quantisation, model.config.num_hidden_layers)
    checkpoint = Checkpoint(files, parameter_shapes(model), native.formats(), config, GgufChanges())
    tokens = synthetic.write_tokenizer(folder, config.vocab_size)
    if quantisation == "FP8":
        tensors = (pair for tensor in files.tensors for pair in _fp8_tensors(tensor, gain))
        safetensors.torch.save_file(dict(tensors), folder / "model.safetensors")
        return
    file = folder / f"synthetic-{quantisation}.gguf"
    writer = gguf.GGUFWriter(file, family.gguf.architecture)
    specs = [_describe_tensor(tensor, gain) for tensor in files.tensors]
    if family.name == "gemma4":  # It multiplies embeddings by the root of their width.
        at = [spec.name for spec in specs].index("token_embd.weight")
        specs[at] = specs[at]._replace(deviation=config.hidden_size**-0.5)
    for path, table in checkpoint.ngram_tables.items():
        _describe_ngram_hash(writer, model.get_submodule(path))
        at = files.tensors.index(table.shards[0])
        specs[at] = specs[at]._replace(name="per_layer_token_embd.weight")
    for_peer = bool(head or for_peer) and writer.arch in peer_files.ARCHITECTURES
    if for_peer:
        peer_files.describe(writer, config, has_head=bool(head))
        synthetic.describe_tokenizer(writer, tokens)
        specs = peer_files.respelt(specs, writer.arch, config)
    synthetic.write_tensors(writer, qwen35.with_head(specs, config) if head else specs)
    _assign_experts_to_tokens(file, config)
    if for_peer:
        synthetic.set_routing(file, skew=0)
    if head:
        qwen35.link_tokens(file)
        qwen35.set_head(file, head)


def _cut(config_file: Path, first: int, changes: dict[str, Any]) -> dict[str, Any]:
    """The config of `num_hidden_layers` layers, from the real model's `first`."""
    values = json.loads(config_file.read_bytes())
    text = values.get("text_config", values)
    text |= {key: value for key, value in changes.items() if key in text}
    end = first + text["num_hidden_layers"]
    text |= {key: text[key][first:end] for key in _BY_LAYER if key in text}
    text |= {key: max(0, text[key] - first) for key in _LEADING_LAYERS if key in text}
    text |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    if "ple_layer_ids" in text:
        text["ple_layer_ids"] = [n - first for n in text["ple_layer_ids"] if first < n <= end]
        text["eos_token_id"] = text["vocab_size"] - 1  # N-grams do not reach past it.
    return values


def _describe_tensor(tensor: StoredTensor, gain: float) -> synthetic.Tensor:
    if _TOKEN_TABLE in tensor.name:
        return synthetic.Tensor(tensor.name, "I32", tensor.shape, 0)
    return synthetic.Tensor(tensor.name, tensor.format_name, tensor.shape, *_spread(tensor, gain))


def _describe_ngram_hash(writer: gguf.GGUFWriter, embedding: Any) -> None:
    constants = {
        "layer_multipliers": [1_000_003 + 2 * n for n in range(embedding.ngram_size)],
        "head_vocab_sizes": embedding.head_vocab_sizes,
        "head_offsets": embedding.head_offsets,
    }
    for key, values in constants.items():
        kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
        writer.add_key_value(f"{writer.arch}.ple.{key}", values, *kinds)


def _assign_experts_to_tokens(file: Path, config: Any) -> None:
    """For routers that go by the token's id. Each token gets consecutive experts."""
    for tensor in Reader(file, "r+").tensors:
        if _TOKEN_TABLE in tensor.name:
            tensor.data[:] = np.indices(tensor.data.shape).sum(axis=0) % config.n_routed_experts


def _spread(tensor: StoredTensor, gain: float) -> tuple[float, float]:
    """The deviation and mean of its values."""
    if "norm" in tensor.name or tensor.name.endswith("ssm_a"):
        return 0.02, 1.0 if "norm" in tensor.name else -1.0
    if tensor.name.endswith(_GAINS):
        return 0.02, 1.0
    if tensor.name.endswith("bias") or len(tensor.shape) == 1:
        return 0.01, 0.0
    if tensor.name.startswith("token_embd"):
        return 1.0, 0.0
    return (
        gain if any(end in tensor.name for end in _BRANCH_ENDS) else 1
    ) * tensor.columns**-0.5, 0.0


def _fp8_tensors(tensor: StoredTensor, gain: float) -> Iterator[tuple[str, torch.Tensor]]:
    deviation, mean = _spread(tensor, gain)
    if tensor.format_name != "FP8_128":
        yield tensor.name, (torch.randn(tensor.shape) * deviation + mean).bfloat16()
        return
    pool = torch.randn(1_000_003).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    codes = torch.from_numpy(np.resize(pool, tensor.shape)).view(torch.float8_e4m3fn)
    tiles = (*tensor.shape[:-2], *(math.ceil(size / 128) for size in tensor.shape[-2:]))
    yield tensor.name, codes
    yield f"{tensor.name}_scale_inv", (0.5 + torch.rand(tiles)) * deviation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", help="how many, or a range of the real model's such as 4:8")
    parser.add_argument("--quantisation", choices=ASSUMED_QUANTISATIONS, default="Q4_K_M")
    parser.add_argument("--head", choices=qwen35.HEADS)
    parser.add_argument("--set", type=json.loads, default={}, help="changes to the config, as JSON")
    arguments = parser.parse_args()
    options = arguments.set | {"head": arguments.head, "for_peer": True}
    if arguments.layers:
        first, end = (int(each or 0) for each in arguments.layers.rpartition(":")[::2])
        options |= {"first_layer": first, "num_hidden_layers": end - first}
    write_model(arguments.config, arguments.folder, arguments.quantisation, **options)


if __name__ == "__main__":
    main()
