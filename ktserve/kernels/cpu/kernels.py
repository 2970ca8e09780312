"""The native kernels on tensors. The extension takes bare addresses, so the checks are here."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.cpu.extension import native
from ktserve.kernels.cpu.memory import huge_pages
from ktserve.kernels.interface import AttentionLayer, Norm
from ktserve.kernels.matrices import Arena, ExpertSet, ExpertShape, Matrix, MatrixShape
from ktserve.weights.tensors import StoredExpert, StoredTensor

_REPACKED_AT_ONCE = 8


def address(tensor: torch.Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if not (tensor.is_cpu and tensor.dtype is dtype and tensor.is_contiguous()) or (
        shape and tensor.shape != shape
    ):
        raise ValueError(
            f"a CPU kernel needs a contiguous {dtype} tensor of shape {shape}, and got "
            f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        )
    return tensor.data_ptr()


class CpuKernels:
    """`cpus` has one entry a thread: the CPU to pin it to, or -1. Nodes take equal runs."""

    device = torch.device("cpu")

    def __init__(
        self,
        level: str,
        cpus: Sequence[int],
        weight_bytes: int,
        map_experts: bool = False,
        nodes: int = 1,
    ) -> None:
        self.context = native.Context(level, list(cpus), nodes)
        self.leader_cpu = cpus[0]
        # A matrix is split between nodes, in parts that can be smaller than a huge page.
        self.arena = Arena(huge_pages(weight_bytes, wanted=nodes == 1))
        self._map_experts = map_experts
        self._matrices: dict[StoredTensor, Matrix] = {}
        self._recording: list[tuple[Any, tuple[object, ...]]] | None = None

    def interleave(
        self, tensor: StoredTensor, strips: torch.Tensor, blocks: np.ndarray | None = None
    ) -> None:
        """`blocks` are the tensor's, if someone has made them already."""
        shape, stored = MatrixShape.of(tensor), tensor.original or tensor
        blocks = stored.blocks() if blocks is None else blocks
        assert blocks.flags.c_contiguous and len(strips) >= shape.bytes
        source = MatrixShape.of(stored).at(blocks.ctypes.data, interleaved=False)
        to = address(strips, dtype=torch.uint8)
        if tensor.original:
            self.context.run(native.quantise(source, shape.at(to), to))
        else:
            self.context.run(native.interleave(source, to))
        tensor.unmap_pages()

    def interleave_experts(
        self, experts: list[StoredExpert], targets: Iterable[torch.Tensor]
    ) -> Iterator[torch.Tensor]:
        """Fills a target with each expert, and yields it."""

        def blocks_of(expert: StoredExpert) -> list[np.ndarray]:
            return [(tensor.original or tensor).blocks() for tensor in expert]

        offsets, targets = ExpertShape.of(experts[0]).offsets, iter(targets)
        repacked = any((tensor.original or tensor).repack for tensor in experts[0])
        # Repacking is NumPy's work, done for a few experts at a time to bound its memory.
        with ThreadPoolExecutor(_REPACKED_AT_ONCE) as threads:
            for first in range(0, len(experts), _REPACKED_AT_ONCE):
                some = experts[first : first + _REPACKED_AT_ONCE]
                made = list((threads.map if repacked else map)(blocks_of, some))
                for expert, three, to in zip(some, made, targets, strict=False):
                    for tensor, blocks, offset in zip(expert, three, offsets, strict=True):
                        self.interleave(tensor, to[offset:], blocks)
                    yield to

    def load_matrix(self, tensor: StoredTensor) -> Matrix:
        if tensor not in self._matrices:
            shape = MatrixShape.of(tensor)
            matrix = self._matrices[tensor] = Matrix(shape, self.arena.take(shape.bytes))
            self.interleave(tensor, matrix.data)
        return self._matrices[tensor]

    def load_experts(self, experts: list[StoredExpert]) -> ExpertSet:
        shape = ExpertShape.of(experts[0])
        if self._map_experts:
            assert all(tensor.is_usable_in_place for tensor in experts[0])
            return ExpertSet(shape, experts, None)
        data = self.arena.take(len(experts) * shape.bytes).view(len(experts), -1)
        for _ in self.interleave_experts(experts, data):
            pass
        return ExpertSet(shape, experts, data)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return huge_pages(math.prod(shape) * dtype.itemsize).view(dtype).view(*shape)

    def record(self, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        recording = self._recording = []
        try:
            out = step()
        finally:
            self._recording = None
        program = native.Program([call for call, _ in recording])

        def replay(_operands: object = recording) -> torch.Tensor:
            self.context.replay(program)
            return out

        return replay

    def read_later(self, values: torch.Tensor) -> Callable[[], list[int]]:
        return values.tolist().copy

    def _run(self, call: Any, *operands: object) -> None:
        """`operands` own the memory that the call points to."""
        if self._recording is None:
            self.context.run(call)
        else:
            self._recording.append((call, operands))

    def embed(self, table: Matrix, ids: torch.Tensor, scale: float) -> torch.Tensor:
        out = torch.empty(len(ids), table.shape.columns, dtype=torch.float32)
        ids_at = address(ids, len(ids), dtype=torch.int32)
        self._run(
            native.embed(table.native, ids_at, len(ids), scale, address(out)), table, ids, out
        )
        return out

    def linear(
        self, matrices: Sequence[Matrix], bias: torch.Tensor | None, x: torch.Tensor
    ) -> torch.Tensor:
        tokens, width = x.shape[0], sum(matrix.shape.rows for matrix in matrices)
        out = x.new_empty(tokens, width)
        call = native.linear(
            [matrix.native for matrix in matrices],
            address(bias, width),
            address(x, tokens, matrices[0].shape.columns),
            tokens,
            address(out),
        )
        self._run(call, matrices, bias, x, out)
        return out

    def add_and_norm(
        self,
        residual: torch.Tensor,
        branch: torch.Tensor | None,
        branch_scale: float,
        norm: Norm,
        gain: float,
    ) -> torch.Tensor:
        tokens, width = residual.shape
        out = torch.empty_like(residual)
        call = native.add_and_norm(
            address(residual),
            address(branch, tokens, width),
            branch_scale,
            address(norm.weight, width),
            norm.epsilon,
            gain,
            tokens,
            width,
            address(out),
        )
        self._run(call, residual, branch, norm, out)
        return out

    def swiglu(self, gate_up: torch.Tensor) -> torch.Tensor:
        tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
        out = gate_up.new_empty(tokens, width)
        call = native.swiglu(address(gate_up, tokens, 2 * width), tokens, width, address(out))
        self._run(call, gate_up, out)
        return out

    def route(
        self, logits: torch.Tensor, top_k: int, renormalise: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, experts = logits.shape
        ids, weights = (
            torch.empty(tokens, top_k, dtype=torch.int64),
            logits.new_empty(tokens, top_k),
        )
        call = native.route(
            address(logits), tokens, experts, top_k, renormalise, ids.data_ptr(), address(weights)
        )
        self._run(call, logits, ids, weights)
        return ids, weights

    def experts(
        self,
        experts: ExpertSet,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        tokens, top_k = ids.shape
        out = torch.empty_like(x) if out is None else out
        call = native.experts(
            experts.native,
            address(x, tokens, experts.shape.gate.columns),
            address(ids, dtype=torch.int64),
            address(weights, tokens, top_k),
            address(out, *x.shape),
            tokens,
            top_k,
        )
        self._run(call, experts, x, ids, weights, out)
        return out

    def attention(self, layer: AttentionLayer, batch: Batch, qkv: torch.Tensor) -> torch.Tensor:
        norms = [norm.weight if norm else None for norm in (layer.query_norm, layer.key_norm)]
        native_layer = native.AttentionLayer(
            address(layer.keys, dtype=torch.float16),
            address(layer.values, dtype=torch.float16),
            layer.kv_heads,
            layer.head_dim,
            layer.query_heads,
            layer.scale,
            address(layer.angles),
            *(address(weight, layer.head_dim) for weight in norms),
            layer.query_norm.epsilon if layer.query_norm else 0.0,
        )
        lists = (batch.positions, batch.slots, batch.token_starts, batch.page_starts, batch.pages)
        packed = native.PackedBatch(
            batch.tokens, batch.sequences, *(address(ints, dtype=torch.int32) for ints in lists)
        )
        width = (layer.query_heads + 2 * layer.kv_heads) * layer.head_dim
        out = qkv.new_empty(batch.tokens, layer.query_heads * layer.head_dim)
        call = native.attention(
            native_layer, packed, address(qkv, batch.tokens, width), address(out)
        )
        self._run(call, layer, batch, qkv, out)
        return out
