"""The native kernels on tensors."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.cpu.extension import native
from ktserve.kernels.cpu.memory import huge_pages
from ktserve.kernels.cpu.operands import address, batch_of, cache_of, norm_of, rotary_of, rows_of
from ktserve.kernels.interface import AttentionLayer, DeltaLayer, LatentLayer, Norm, Routing
from ktserve.kernels.matrices import Arena, ExpertSet, ExpertShape, Matrix, MatrixShape
from ktserve.weights.tensors import StoredExpert, StoredTensor

_REPACKED_AT_ONCE = 8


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

        shape, targets = ExpertShape.of(experts[0]), iter(targets)
        repacked = any((tensor.original or tensor).repack for tensor in experts[0])
        # Repacking is NumPy's work, done for a few experts at a time to bound its memory.
        with ThreadPoolExecutor(_REPACKED_AT_ONCE) as threads:
            for first in range(0, len(experts), _REPACKED_AT_ONCE):
                some = experts[first : first + _REPACKED_AT_ONCE]
                made = list((threads.map if repacked else map)(blocks_of, some))
                for expert, three, to in zip(some, made, targets, strict=False):
                    for tensor, blocks, offset in zip(expert, three, shape.offsets, strict=True):
                        self.interleave(tensor, to[offset:], blocks)
                    if expert.biases:
                        biases = expert.biases.values().view(np.uint8)
                        to[shape.bias_offset :][: len(biases)] = torch.from_numpy(biases)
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

    def copy_each(self, targets: Sequence[np.ndarray], sources: Sequence[np.ndarray]) -> None:
        """On every thread: one alone is far slower than PCIe, above all into untouched memory."""
        arrays = [*targets, *sources]
        fits = all(a.flags.c_contiguous and a.nbytes == arrays[0].nbytes for a in arrays)
        if not fits or len(targets) != len(sources):
            raise ValueError("copies need pairs of contiguous arrays of one size")
        to, origins = ([array.ctypes.data for array in side] for side in (targets, sources))
        self.context.run(native.copy_each(to, origins, arrays[0].nbytes))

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
            norm_of(norm, width),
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

    def normalise(self, x: torch.Tensor, norm: Norm, out: torch.Tensor) -> torch.Tensor:
        tokens, width = x.shape
        source, target = rows_of(x, tokens, width), rows_of(out, tokens, width)
        call = native.normalise(source, norm_of(norm, width), tokens, width, target)
        self._run(call, x, norm, out)
        return out

    def add_gated(
        self, total: torch.Tensor, x: torch.Tensor, gates: torch.Tensor | None
    ) -> torch.Tensor:
        addresses = (address(total), address(x, *total.shape), address(gates, len(total), 1))
        self._run(native.add_gated(*addresses, *total.shape), total, x, gates)
        return total

    def route(
        self, logits: torch.Tensor, routing: Routing, bias: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        (tokens, experts), top_k = logits.shape, routing.top_k
        ids, weights = (
            torch.empty(tokens, top_k, dtype=torch.int64),
            logits.new_empty(tokens, top_k),
        )
        call = native.route(
            *(address(logits), address(bias, experts), tokens, experts, native.Routing(*routing)),
            *(ids.data_ptr(), address(weights)),
        )
        self._run(call, logits, bias, ids, weights)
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
        heads, dim = layer.query_heads, layer.head_dim
        width = (heads * (1 + layer.gated) + 2 * layer.kv_heads) * dim
        out = qkv.new_empty(batch.tokens, heads * dim)
        call = native.attention(
            *(cache_of(layer), heads, layer.scale, rotary_of(layer)),
            *(norm_of(layer.query_norm, dim), norm_of(layer.key_norm, dim)),
            *(layer.window, address(layer.sinks, heads), layer.gated),
            *(batch_of(batch), address(qkv, batch.tokens, width), address(out)),
        )
        self._run(call, layer, batch, qkv, out)
        return out

    def latent_attention(
        self, layer: LatentLayer, batch: Batch, queries: torch.Tensor, latents: torch.Tensor
    ) -> torch.Tensor:
        rank, rotated = layer.value_up.shape.columns, layer.angles.shape[1]
        out = queries.new_empty(batch.tokens, layer.value_up.shape.rows)
        call = native.latent_attention(
            *(cache_of(layer), layer.heads, layer.scale, rotary_of(layer)),
            *(norm_of(layer.norm, rank), layer.key_up.native, layer.value_up.native),
            batch_of(batch),
            rows_of(queries, batch.tokens, layer.heads * (layer.key_up.shape.columns + rotated)),
            rows_of(latents, batch.tokens, rank + rotated),
            address(out),
        )
        self._run(call, layer, batch, queries, latents, out)
        return out

    def delta_net(
        self, layer: DeltaLayer, batch: Batch, qkvz: torch.Tensor, ba: torch.Tensor
    ) -> torch.Tensor:
        (_, heads, key_dim, dim), (taps, channels) = layer.states.shape, layer.filter.shape
        out = qkvz.new_empty(batch.tokens, heads * dim)
        call = native.delta_net(
            *(layer.key_heads, heads, key_dim, dim, layer.tiled_heads, taps),
            *(address(layer.filter), address(layer.rates), address(layer.rate_biases)),
            *(norm_of(layer.norm, dim), address(layer.histories), address(layer.states)),
            *(batch_of(batch), address(qkvz, batch.tokens, channels + heads * dim)),
            *(address(ba, batch.tokens, 2 * heads), address(out)),
        )
        self._run(call, layer, batch, qkvz, ba, out)
        return out
