"""Routed experts, found by address, so that they may lie anywhere in VRAM.

A *pick* is one token's choice of one expert:

    out[t] = sum over picks of weight * down(silu(gate(x[t])) * up(x[t]))

BIASES is where an expert's biases start, or 0 if it has none; ALPHA and LIMIT are its Clamp.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.codebooks import codebooks_on
from ktserve.kernels.gpu.formats import strip_at
from ktserve.kernels.gpu.products import (
    TILE_ROWS,
    operand_dtype,
    strip_product,
    strip_warps,
    tile_options,
    tile_product,
)
from ktserve.kernels.gpu.rowwise import sigmoid, silu
from ktserve.kernels.matrices import STRIP_ROWS, ExpertShape


@triton.jit
def _address_of_pick(ids: tl.tensor, addresses: tl.tensor, pick: tl.tensor) -> tl.tensor:
    expert = tl.load(ids + pick)
    return tl.load(addresses + expert, expert >= 0, other=0)


@triton.jit
def _biases(
    address: tl.tensor, rows: tl.tensor, FIRST: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(tl.float32)) + FIRST + rows, rows < ROWS, other=0.0)


@triton.jit
def _activate(
    gate: tl.tensor,
    up: tl.tensor,
    address: tl.tensor,
    rows: tl.tensor,
    INNER: tl.constexpr,
    BIASES: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    if BIASES:
        gate = tl.minimum(gate + _biases(address + BIASES, rows, 0, INNER), LIMIT)
        up += _biases(address + BIASES, rows, INNER, INNER)
        result = (tl.maximum(tl.minimum(up, LIMIT), -LIMIT) + 1) * gate * sigmoid(ALPHA * gate)
    else:
        result = silu(gate) * up
    return result


def _bias_constants(shape: ExpertShape) -> tuple[float, ...]:
    return (shape.bias_offset, *shape.clamp) if shape.clamp else (0, 0.0, 0.0)


@triton.jit
def _activate_picks(
    codebooks: tl.tensor,
    ids: tl.tensor,
    addresses: tl.tensor,
    x: tl.tensor,
    inner: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    BIASES: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    GATE_FORMAT: tl.constexpr,
    UP_FORMAT: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    strip, pick = tl.program_id(0), tl.program_id(1)
    address = _address_of_pick(ids, addresses, pick)
    if address != 0:
        x += pick // TOP_K * HIDDEN
        gate_strips = strip_at(address, codebooks, strip, HIDDEN, GATE_FORMAT)
        up_strips = strip_at(address + UP_OFFSET, codebooks, strip, HIDDEN, UP_FORMAT)
        gate = strip_product(gate_strips, x, HIDDEN, GATE_FORMAT, WARPS)
        up = strip_product(up_strips, x, HIDDEN, UP_FORMAT, WARPS)
        rows = strip * 16 + tl.arange(0, 16)
        activations = _activate(gate, up, address, rows, INNER, BIASES, ALPHA, LIMIT)
        tl.store(inner + pick * INNER + rows, activations, rows < INNER)


@triton.jit
def _project_picks(
    codebooks: tl.tensor,
    ids: tl.tensor,
    addresses: tl.tensor,
    inner: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    DOWN_OFFSET: tl.constexpr,
    BIASES: tl.constexpr,
    FORMAT: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    strip, pick = tl.program_id(0), tl.program_id(1)
    address = _address_of_pick(ids, addresses, pick)
    sums, rows = tl.zeros((16,), tl.float32), strip * 16 + tl.arange(0, 16)
    if address != 0:
        strips = strip_at(address + DOWN_OFFSET, codebooks, strip, INNER, FORMAT)
        sums = strip_product(strips, inner + pick * INNER, INNER, FORMAT, WARPS)
        if BIASES:
            sums += _biases(address + BIASES, rows, 2 * INNER, HIDDEN)
        sums *= tl.load(weights + pick)
    tl.store(out + pick * HIDDEN + rows, sums, rows < HIDDEN)


@triton.jit
def _add_up(
    parts: tl.tensor,
    from_cpu: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if from_cpu is not None:
        total = tl.load(from_cpu + token * HIDDEN + column, column < HIDDEN, volatile=True)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (token * PARTS + part) * HIDDEN + column, column < HIDDEN)
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)


def add_up(parts: torch.Tensor, from_cpu: torch.Tensor | None = None) -> torch.Tensor:
    """Sums [tokens, parts, hidden] over its parts, and adds rows that lie in pinned RAM."""
    tokens, count, hidden = parts.shape
    out = parts.new_empty(tokens, hidden)
    _add_up[tokens, triton.cdiv(hidden, 512)](parts, from_cpu, out, hidden, count, 512)
    return out


def run_picks(
    shape: ExpertShape,
    addresses: torch.Tensor,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """Each pick's term, [tokens, top_k, hidden]; zero where the id is negative or the address 0."""
    (tokens, top_k), hidden, width = ids.shape, shape.down.rows, shape.gate.rows
    inner, out = x.new_empty(tokens * top_k, width), x.new_empty(tokens, top_k, hidden)
    warps = strip_warps(shape.gate)
    _activate_picks[triton.cdiv(width, STRIP_ROWS), tokens * top_k](
        codebooks_on(x.device),
        *(ids, addresses, x, inner, hidden, width, top_k, shape.offsets[1]),
        *(*_bias_constants(shape), shape.gate.format.name, shape.up.format.name, warps),
        num_warps=warps,
    )
    warps = strip_warps(shape.down)
    _project_picks[triton.cdiv(hidden, STRIP_ROWS), tokens * top_k](
        codebooks_on(x.device),
        *(ids, addresses, inner, weights, out, hidden, width, shape.offsets[2]),
        *(_bias_constants(shape)[0], shape.down.format.name, warps),
        num_warps=warps,
    )
    return out


@triton.jit
def _read_tile(tiles: tl.tensor, first_tile: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """A tile is an expert's address, and a first place and a count among the sorted picks."""
    tile = tiles + 3 * (first_tile + tl.program_id(1))
    member, count = tl.arange(0, TOKENS), tl.load(tile + 2)
    return tl.load(tile), tl.load(tile + 1) + tl.minimum(member, count - 1), member < count


@triton.jit(do_not_specialize=["first_tile"])
def _activate_tiles(
    codebooks: tl.tensor,
    tiles: tl.tensor,
    first_tile: tl.tensor,
    order: tl.tensor,
    x: tl.tensor,
    inner: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    BIASES: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    GATE_FORMAT: tl.constexpr,
    UP_FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    address, places, real = _read_tile(tiles, first_tile, TOKENS)
    tokens, first = tl.load(order + places) // TOP_K, tl.program_id(0) * ROWS
    strips = strip_at(address, codebooks, first // 16, HIDDEN, GATE_FORMAT)
    gate = tile_product(strips, INNER - first, x, tokens, HIDDEN, GATE_FORMAT, ROWS)
    strips = strip_at(address + UP_OFFSET, codebooks, first // 16, HIDDEN, UP_FORMAT)
    up = tile_product(strips, INNER - first, x, tokens, HIDDEN, UP_FORMAT, ROWS)
    row = first + tl.arange(0, ROWS)[:, None]
    activations = _activate(gate, up, address, row, INNER, BIASES, ALPHA, LIMIT)
    tl.store(inner + places[None, :] * INNER + row, activations, real[None, :] & (row < INNER))


@triton.jit(do_not_specialize=["first_tile"])
def _project_tiles(
    codebooks: tl.tensor,
    tiles: tl.tensor,
    first_tile: tl.tensor,
    order: tl.tensor,
    inner: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    DOWN_OFFSET: tl.constexpr,
    BIASES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    address, places, real = _read_tile(tiles, first_tile, TOKENS)
    first = tl.program_id(0) * ROWS
    strips = strip_at(address + DOWN_OFFSET, codebooks, first // 16, INNER, FORMAT)
    sums = tile_product(strips, HIDDEN - first, inner, places, INNER, FORMAT, ROWS)
    picks, row = tl.load(order + places)[None, :], first + tl.arange(0, ROWS)[:, None]
    if BIASES:
        sums += _biases(address + BIASES, row, 2 * INNER, HIDDEN)
    # Keeping each pick's term apart would take top_k times the memory of the output.
    tl.atomic_add(
        out + picks // TOP_K * HIDDEN + row,
        sums * tl.load(weights + picks),
        real[None, :] & (row < HIDDEN),
        sem="relaxed",
    )


class SortedPicks:
    """Many tokens' picks, sorted by expert, run on tensor cores a group of experts at a time."""

    def __init__(
        self,
        shape: ExpertShape,
        count: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
    ) -> None:
        self._shape, self._weights, self._top_k = shape, weights, ids.shape[1]
        ordered, self._order = ids.flatten().int().sort()
        bounds = torch.arange(count + 1, dtype=torch.int32, device=ids.device)
        starts = torch.searchsorted(ordered, bounds)
        self._x = x.to(torch.promote_types(operand_dtype(shape.gate), operand_dtype(shape.up)))
        self._inner = x.new_empty(ids.numel(), shape.gate.rows, dtype=operand_dtype(shape.down))
        self.out = torch.zeros_like(x)
        self._starts = starts.cpu().numpy()
        self.counts = np.diff(self._starts)
        widest = torch.promote_types(self._x.dtype, self._inner.dtype)
        self._options = tile_options(ids.numel() / count, widest)

    def lay_out(self, groups: Sequence[np.ndarray], addresses: np.ndarray) -> None:
        """Each group lists experts, and `addresses` says where each will be when its group runs."""
        size = self._options["TOKENS"]
        experts, tiles_of = np.concatenate(groups), -(-self.counts // size)
        owners = np.repeat(experts, tiles_of[experts])
        firsts = np.cumsum(tiles_of[experts]) - tiles_of[experts]
        done = (np.arange(len(owners)) - np.repeat(firsts, tiles_of[experts])) * size
        counts = np.minimum(size, self.counts[owners] - done)
        tiles = np.stack([addresses[owners], self._starts[owners] + done, counts], axis=1)
        self._tiles = torch.from_numpy(tiles).to(self.out.device, non_blocking=True)
        self._group_tiles = np.cumsum([0, *(tiles_of[group].sum() for group in groups)]).tolist()

    def run_group(self, group: int) -> None:
        first, end = self._group_tiles[group : group + 2]
        if first == end:
            return
        shape, hidden, width = self._shape, self._shape.down.rows, self._shape.gate.rows
        _activate_tiles[triton.cdiv(width, TILE_ROWS), end - first](
            codebooks_on(self.out.device),
            *(self._tiles, first, self._order, self._x, self._inner, hidden, width, self._top_k),
            *(shape.offsets[1], *_bias_constants(shape)),
            *(shape.gate.format.name, shape.up.format.name, TILE_ROWS),
            **self._options,
        )
        _project_tiles[triton.cdiv(hidden, TILE_ROWS), end - first](
            codebooks_on(self.out.device),
            *(self._tiles, first, self._order, self._inner, self._weights, self.out),
            *(hidden, width, self._top_k, shape.offsets[2], _bias_constants(shape)[0]),
            *(shape.down.format.name, TILE_ROWS),
            **self._options,
        )


def run_resident(
    shape: ExpertShape,
    addresses: torch.Tensor,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    most_pick_tokens: int,
) -> torch.Tensor:
    """For a layer whose experts are all in VRAM. Only up to `most_pick_tokens` can be recorded."""
    if len(x) <= most_pick_tokens:
        return add_up(run_picks(shape, addresses, x, ids, weights))
    picks = SortedPicks(shape, len(addresses), x, ids, weights)
    picks.lay_out([np.arange(len(addresses))], addresses.cpu().numpy())
    picks.run_group(0)
    return picks.out
