"""The tensors of a model's weight files, handed out once each as its parameters claim them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ktserve.errors import StartupError
from ktserve.weights.formats import FORMATS, OWN_FORMATS
from ktserve.weights.gguf_files import find_gguf_shards, read_gguf
from ktserve.weights.names import text_model_names
from ktserve.weights.quantised import join_quantised
from ktserve.weights.safetensors_files import find_safetensors, read_safetensors
from ktserve.weights.tensors import StoredTensor

_MISMATCH_FIX = "--model_path must describe the same model as the weights"


class NoWeightsError(StartupError):
    """The folder exists, and holds no weight file."""


class WeightFiles:
    def __init__(
        self, path: Path, tensors: Mapping[str, StoredTensor], gguf_architecture: str | None
    ) -> None:
        self.path, self.paths = path, sorted({tensor.file for tensor in tensors.values()})
        self.gguf_architecture = gguf_architecture
        self._unclaimed = {n: tensors[old] for old, n in text_model_names(list(tensors)).items()}
        self.has_gguf_names = gguf_architecture is not None or "output_norm.weight" in tensors

    def has(self, names: list[str]) -> bool:
        return any(name in self._unclaimed for name in names)

    def peek(self, names: list[str]) -> StoredTensor | None:
        return next((self._unclaimed[name] for name in names if name in self._unclaimed), None)

    def take(self, names: list[str], shape: tuple[int, ...]) -> StoredTensor:
        """The first of `names` that is there. Dimensions of 1 may be missing from it."""
        name = next((name for name in names if name in self._unclaimed), None)
        if name is None:
            raise StartupError(f"{self.path} has no tensor {names[0]}; {_MISMATCH_FIX}")
        tensor = self._unclaimed.pop(name)
        is_flat = tensor.shape == (math.prod(shape),) and shape[-1] % tensor.format.columns == 0
        if tensor.shape == shape:
            return tensor
        if not is_flat and [n for n in tensor.shape if n > 1] != [n for n in shape if n > 1]:
            raise StartupError(
                f"{tensor.name} in {tensor.file} has shape {list(tensor.shape)} where the config "
                f"needs {list(shape)}; {_MISMATCH_FIX}"
            )
        return replace(tensor, shape=shape, mapped=tensor.mapped.reshape(math.prod(shape[:-1]), -1))

    def check_formats(self, formats: Collection[str]) -> None:
        for tensor in self._unclaimed.values():
            if tensor.format_name not in formats:
                usual = [name for name in formats if name not in OWN_FORMATS]
                raise StartupError(
                    f"{tensor.name} in {tensor.file} is {tensor.format_name}, which has no "
                    f"kernels; use a file made of {', '.join(usual)}"
                )

    def check_all_claimed(self) -> None:
        for tensor in self._unclaimed.values():
            raise StartupError(
                f"{tensor.file} has {tensor.name}, which the config has no place for; "
                + _MISMATCH_FIX
            )


def open_weights(path: Path, prefer_gguf: bool, quantisation: Mapping[str, Any]) -> WeightFiles:
    if not path.exists():
        raise StartupError(f"{path} does not exist; --gguf_path takes a weight file or its folder")
    if prefer_gguf and (shards := find_gguf_shards(path)):
        architecture, tensors = read_gguf(shards)
        return WeightFiles(path, tensors, architecture)
    if files := find_safetensors(path):
        tensors = read_safetensors(files)
        if any(".numa." in name for name in tensors):
            raise StartupError(
                f"{path} holds experts converted for KTransformers' AMX kernels; ktserve serves "
                "the original weights directly, so give it those, with --kt_method to quantise them"
            )
        return WeightFiles(path, join_quantised(_with_ggml_types(tensors), quantisation), None)
    kinds = ".gguf or .safetensors" if prefer_gguf else ".safetensors"
    raise NoWeightsError(f"{path} has no {kinds} file; give the weights with --gguf_path")


def _with_ggml_types(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """KTransformers' hybrid files hold GGUF blocks as flat bytes, with their type beside them."""
    for name in [name for name in tensors if name.endswith(".ggml_type")]:
        marker, target = tensors.pop(name), name.removesuffix("ggml_type") + "weight"
        number = int.from_bytes(marker.mapped.tobytes(), "little")
        kind = next((kind for kind in gguf.GGMLQuantizationType if kind == number), None)
        raw = tensors.get(target)
        if kind is None or raw is None or raw.mapped.size % FORMATS[kind.name].bytes:
            raise StartupError(f"{name} in {marker.file} does not describe {target}")
        shape = (raw.mapped.size // FORMATS[kind.name].bytes * FORMATS[kind.name].columns,)
        tensors[target] = replace(raw, format_name=kind.name, shape=shape)
    return tensors


# The formats of experts, of other matrices and of the head. Q4_K_M also has some Q6_K in layers.
ASSUMED_QUANTISATIONS = {
    "Q4_K_M": ("Q4_K", "Q4_K", "Q6_K"),
    "FP8": ("FP8_128", "FP8_128", "BF16"),
    "INT4": ("INT4_32S", "BF16", "BF16"),
    "MXFP4": ("MXFP4", "BF16", "BF16"),
} | {name: (name, name, name) for name in ("BF16", "Q8_0", "Q6_K", "Q5_K")}
ASSUMED_QUANTISATIONS |= {name: (name, "Q4_K", "Q6_K") for name in ("Q3_K", "Q2_K", "IQ2_XXS")}


class AssumedFiles(WeightFiles):
    """Has every tensor that is asked for, with a size and no values: for planning."""

    def __init__(self, quantisation: str, layers: int) -> None:
        super().__init__(Path(quantisation), {}, None)
        self.has_gguf_names = True
        self._quantisation, self._layers = quantisation, layers

    def has(self, names: list[str]) -> bool:
        return names[0].endswith("attn_k_b.weight")

    def take(self, names: list[str], shape: tuple[int, ...]) -> StoredTensor:
        name, (experts, others, head) = names[0], ASSUMED_QUANTISATIONS[self._quantisation]
        kind = experts if "_exps" in name else others if name.startswith("blk") else head
        if self._quantisation == "Q4_K_M" and name.startswith("token_embd"):
            kind = "Q4_K"
        elif self._quantisation == "Q4_K_M" and ("ffn_down" in name or "attn_v." in name):
            kind = "Q6_K" if gets_more_bits(int(name.split(".")[1]), self._layers) else kind
        if len(shape) == 1 or name.endswith("bias") or "gate_inp" in name or "conv1d" in name:
            kind = "F32"
        fitting = (n for n in (kind, "Q8_0", "BF16") if shape[-1] % FORMATS[n].columns == 0)
        block = FORMATS[next(fitting)]
        size = (math.prod(shape[:-1]), block.row_bytes(shape[-1]))
        return StoredTensor(name, self.path, block.name, shape, np.broadcast_to(np.uint8(0), size))


def gets_more_bits(layer: int, layers: int) -> bool:
    """Q4_K_M favours the first and last eighth of the layers, and every third between."""
    eighth = layers // 8
    return not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
