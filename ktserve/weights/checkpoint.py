"""A model's weight files, matched against the parameters that its config calls for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ktserve.errors import StartupError
from ktserve.weights import names
from ktserve.weights.formats import OWN_FORMATS
from ktserve.weights.gguf_files import find_gguf_shards, read_gguf
from ktserve.weights.quantised import join_quantised
from ktserve.weights.safetensors_files import find_safetensors, read_safetensors
from ktserve.weights.tensors import StoredExpert, StoredTensor

_MISMATCH_FIX = "--model_path must describe the same model as the weights"


@dataclass(frozen=True)
class WeightFiles:
    path: Path
    tensors: dict[str, StoredTensor]
    gguf_architecture: str | None


def open_weights(path: Path, prefer_gguf: bool, quantisation: Mapping[str, Any]) -> WeightFiles:
    if not path.exists():
        raise StartupError(f"{path} does not exist; --gguf_path takes a weight file or its folder")
    if prefer_gguf and (shards := find_gguf_shards(path)):
        architecture, tensors = read_gguf(shards)
        return WeightFiles(path, tensors, architecture)
    if files := find_safetensors(path):
        return WeightFiles(path, join_quantised(read_safetensors(files), quantisation), None)
    kinds = ".gguf or .safetensors" if prefer_gguf else ".safetensors"
    raise StartupError(f"{path} has no {kinds} file; give the weights with --gguf_path")


class Checkpoint:
    """Stored tensors under the model's parameter names. Operators get it as `gguf_loader`.

    Construction reads only headers, and refuses a tensor that is missing, left over, of the wrong
    shape or in a format outside `formats`.
    """

    def __init__(
        self,
        files: WeightFiles,
        shapes: dict[str, tuple[int, ...]],
        formats: Collection[str],
        tied_head: bool,
    ) -> None:
        self._files = files
        self._is_gguf = files.gguf_architecture is not None
        self._unused = dict(files.tensors)
        self._tensors: dict[str, StoredTensor] = {}
        self._experts: dict[str, list[StoredExpert]] = {}
        for tensor in files.tensors.values():
            if tensor.format_name not in formats:
                usual = [name for name in formats if name not in OWN_FORMATS]
                raise StartupError(
                    f"{tensor.name} in {tensor.file} is {tensor.format_name}, which has no "
                    f"kernels; use a file made of {', '.join(usual)}"
                )
        for name, shape in shapes.items():
            candidates = names.file_names(name, self._is_gguf)
            if name.endswith(".experts.gate_up_proj"):
                self._find_experts(name.rpartition(".")[0], shape[0], shape[1] // 2, shape[2])
            elif name == "lm_head.weight" and tied_head and not self._has(candidates):
                self._tensors[name] = self._tensors["model.embed_tokens.weight"]
            elif not name.endswith(".experts.down_proj"):
                self._tensors[name] = self._take(candidates, shape)
        for tensor in self._unused.values():
            if not tensor.name.endswith("rotary_emb.inv_freq"):
                raise StartupError(
                    f"{tensor.file} has {tensor.name}, which the config has no place for; "
                    + _MISMATCH_FIX
                )

    def tensor(self, parameter: str) -> StoredTensor:
        return self._tensors[parameter]

    def experts(self, module: str) -> list[StoredExpert]:
        return self._experts[module]

    def format_name(self, parameter: str) -> str:
        module = parameter.rpartition(".")[0]
        stored = (
            self._experts[module][0].down if module in self._experts else self.tensor(parameter)
        )
        return stored.format_name

    def read(self, parameter: str) -> np.ndarray:
        """The parameter as float32, in the shape that transformers gives it."""
        module, _, leaf = parameter.rpartition(".")
        if module not in self._experts:
            return self.tensor(parameter).to_floats()
        if leaf == "down_proj":
            return np.stack([expert.down.to_floats() for expert in self._experts[module]])
        return np.stack(
            [np.concatenate([e.gate.to_floats(), e.up.to_floats()]) for e in self._experts[module]]
        )

    def unpair_rotary_rows(self, head_dim: int) -> None:
        """Undoes the reordering of each query and key head from two halves to adjacent pairs."""
        for name, tensor in self._tensors.items():
            if name.rpartition(".")[0].endswith((".q_proj", ".k_proj")):
                order = np.arange(tensor.shape[0]).reshape(-1, head_dim // 2, 2).swapaxes(1, 2)
                # A bias has one value for each row of its matrix.
                rows = tensor.mapped.reshape(tensor.shape[0], -1)
                self._tensors[name] = replace(tensor, mapped=rows, row_order=order.ravel())

    def _has(self, candidates: list[str]) -> bool:
        return any(name in self._files.tensors for name in candidates)

    def _take(self, candidates: list[str], shape: tuple[int, ...]) -> StoredTensor:
        for name in candidates:
            if tensor := self._unused.pop(name, None):
                if tensor.shape != shape:
                    raise StartupError(
                        f"{name} in {tensor.file} has shape {list(tensor.shape)} where the config "
                        f"needs {list(shape)}; {_MISMATCH_FIX}"
                    )
                return tensor
        raise StartupError(f"{self._files.path} has no tensor {candidates[0]}; {_MISMATCH_FIX}")

    def _find_experts(self, module: str, count: int, inner: int, hidden: int) -> None:
        def stacked(projection: str) -> list[str]:
            return names.stacked_expert_names(module, projection, self._is_gguf)

        def each(projection: str, rows: int, columns: int) -> list[StoredTensor]:
            if self._is_gguf or self._has(stacked(projection)):
                whole = self._take(stacked(projection), (count, rows, columns))
                return [whole.row_slice(expert * rows, rows) for expert in range(count)]
            tensors = [
                self._take(names.single_expert_names(module, expert, projection), (rows, columns))
                for expert in range(count)
            ]
            for tensor in tensors:
                if tensor.format_name != tensors[0].format_name:
                    raise StartupError(
                        f"{tensor.name} is {tensor.format_name} but {tensors[0].name} is "
                        f"{tensors[0].format_name}; a layer's experts must share a format"
                    )
            return tensors

        if self._has(stacked("gate_up")):
            fused = each("gate_up", 2 * inner, hidden)
            gates = [tensor.row_slice(0, inner) for tensor in fused]
            ups = [tensor.row_slice(inner, inner) for tensor in fused]
        else:
            gates, ups = each("gate", inner, hidden), each("up", inner, hidden)
        self._experts[module] = list(map(StoredExpert, gates, ups, each("down", hidden, inner)))
