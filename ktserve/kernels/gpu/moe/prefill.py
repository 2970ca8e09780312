"""Routed experts for many tokens, on tensor cores. decode.py gives the formula.

Assignments are sorted by expert and cut into *tiles*. A tile is three numbers: its expert's
address, and a first place and a count among the sorted assignments. The GPU does both, so the host
need not wait.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.gemm.products import (
    empty_inputs,
    prepare_inputs,
    store_inputs,
    tile_products,
)
from ktserve.kernels.gpu.gemm.tilings import expert_tilings
from ktserve.kernels.gpu.moe.decode import (
    activate,
    add_up,
    bias_offset,
    load_biases,
)
from ktserve.kernels.gpu.moe.grouped import decode_terms
from ktserve.kernels.gpu.quant.codebooks import codebooks_on
from ktserve.kernels.gpu.quant.formats import strip_at
from ktserve.kernels.matrices import ExpertShape

# All tiles add to this many columns of the output before the next ones, so those stay in L2.
_BAND_ROWS = 512


@triton.jit(do_not_specialize=["assignments"])
def _sort_assignments(
    ids: tl.tensor, assignments: tl.tensor, order: tl.tensor, spans: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Each program lists one expert's assignments. `spans` has first places, then counts."""
    expert, earlier = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, assignments, BLOCK):
        assignment = first + tl.arange(0, BLOCK)
        chosen = tl.load(ids + assignment, assignment < assignments, other=-1)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, assignments, BLOCK):
        assignment = first + tl.arange(0, BLOCK)
        own = (tl.load(ids + assignment, assignment < assignments, other=-1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, assignment, own > 0)
        end += tl.sum(own)
    tl.store(spans + expert, start)
    tl.store(spans + tl.num_programs(0) + expert, end - start)


@triton.jit
def _list_tiles(
    spans: tl.tensor,
    turns: tl.tensor,
    addresses: tl.tensor,
    tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Experts come in the order of `turns`, if given, up to a -1. Spare tiles get address 0."""
    tile, turn = tl.program_id(0), tl.arange(0, BLOCK)
    expert = tl.where(turn < EXPERTS, turn, -1)
    if turns is not None:
        expert = tl.load(turns + turn, turn < EXPERTS, other=-1).to(tl.int32)
    located = tl.load(addresses + expert, expert >= 0, other=0)
    counts = tl.load(spans + EXPERTS + expert, located != 0, other=0)
    needed = (counts + TOKENS - 1) // TOKENS
    done = (tile - tl.cumsum(needed, 0) + needed) * TOKENS
    own = (done >= 0) & (done < counts)
    tl.store(tiles + 3 * tile, tl.sum(tl.where(own, located, 0)))
    tl.store(tiles + 3 * tile + 1, tl.sum(tl.where(own, tl.load(spans + expert, own) + done, 0)))
    tl.store(tiles + 3 * tile + 2, tl.sum(tl.where(own, tl.minimum(counts - done, TOKENS), 0)))


@triton.jit
def _read_tile(tiles: tl.tensor, first_tile: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """Its expert's address, its places among the sorted assignments, and which are real."""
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
    ACTIVATION: tl.constexpr,
    GATE_FORMAT: tl.constexpr,
    UP_FORMAT: tl.constexpr,
    TILING: tl.constexpr,
    DOWN_ORDER: tl.constexpr,
) -> None:
    """`inner` is left as prepare_inputs would leave it for the down matrix."""
    ROWS: tl.constexpr = TILING.rows
    TOKENS: tl.constexpr = TILING.tokens
    address, places, real = _read_tile(tiles, first_tile, TOKENS)
    if address == 0:
        return
    tokens, first = tl.load(order + places) // TOP_K, tl.program_id(0) * ROWS
    matrices = (
        strip_at(address, codebooks, first // 16, HIDDEN, GATE_FORMAT),
        strip_at(address + UP_OFFSET, codebooks, first // 16, HIDDEN, UP_FORMAT),
    )
    gate, up = tile_products(
        matrices, INNER - first, x, tokens, HIDDEN, GATE_FORMAT, UP_FORMAT, TILING
    )
    row = first + tl.arange(0, ROWS)[:, None]
    activations = activate(gate, up, address, row, INNER, BIASES, ACTIVATION)
    by_token = tl.trans(tl.where(row < INNER, activations, 0.0))
    store_inputs(by_token, inner, places[:, None], real[:, None], first, INNER, DOWN_ORDER)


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
    TILING: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = TILING.rows
    TOKENS: tl.constexpr = TILING.tokens
    address, places, real = _read_tile(tiles, first_tile, TOKENS)
    if address == 0:
        return
    first = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * ROWS
    if first >= HIDDEN:
        return
    strips = strip_at(address + DOWN_OFFSET, codebooks, first // 16, INNER, FORMAT)
    sums, _ = tile_products((strips,), HIDDEN - first, inner, places, INNER, FORMAT, None, TILING)
    assignments, row = tl.load(order + places)[None, :], first + tl.arange(0, ROWS)[:, None]
    if BIASES:
        sums += load_biases(address + BIASES, row, 2 * INNER, HIDDEN)
    # Keeping each assignment's term apart would take top_k times the memory of the output.
    tl.atomic_add(
        out + assignments // TOP_K * HIDDEN + row,
        sums * tl.load(weights + assignments),
        real[None, :] & (row < HIDDEN),
        sem="relaxed",
    )


class SortedAssignments:
    """A step's assignments in one layer. Running them adds their terms to `out`."""

    def __init__(
        self,
        shape: ExpertShape,
        count: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
    ) -> None:
        self._shape, self._weights, self._top_k = shape, weights, ids.shape[1]
        self._order = ids.new_empty(ids.numel())
        self._spans = ids.new_empty(2, count, dtype=torch.int32)
        _sort_assignments[(count,)](ids, ids.numel(), self._order, self._spans, 4096, num_warps=8)
        self._first, self._down = expert_tilings(shape, ids.numel() / count, x.device)
        self._x = prepare_inputs(x, self._first)
        self._inner = empty_inputs(ids.numel(), shape.gate.rows, self._down, x.device)
        self.out = torch.zeros_like(x)

    def run_all(self, addresses: torch.Tensor, count: int) -> None:
        """Runs the `count` experts whose address is not 0."""
        # No expert has more than one tile that is not full.
        most = len(self._order) // self._first.tokens + min(count, len(self._order))
        self._list_tiles(most, None, addresses)
        self._run_tiles(0, most)

    def lay_out(
        self, groups: Sequence[np.ndarray], addresses: np.ndarray, counts: np.ndarray
    ) -> None:
        """Groups list experts. Each has its address when its group runs, and a count of uses."""
        tiles_of, experts = -(-counts // self._first.tokens), np.concatenate(groups)
        self._group_tiles = np.cumsum([0, *(tiles_of[group].sum() for group in groups)]).tolist()
        # An even width keeps the second row aligned.
        table = np.full((2, len(addresses) + len(addresses) % 2), -1, dtype=np.int64)
        table[0, : len(experts)], table[1, : len(addresses)] = experts, addresses
        on_gpu = torch.from_numpy(table).to(self.out.device, non_blocking=True)
        self._list_tiles(max(1, self._group_tiles[-1]), on_gpu[0], on_gpu[1])

    def run_group(self, group: int) -> None:
        first, end = self._group_tiles[group : group + 2]
        if first < end:
            self._run_tiles(first, end)

    def _list_tiles(self, count: int, turns: torch.Tensor | None, addresses: torch.Tensor) -> None:
        experts, self._tiles = self._spans.shape[1], addresses.new_empty(count, 3)
        _list_tiles[(count,)](
            *(self._spans, turns, addresses, self._tiles),
            *(experts, triton.next_power_of_2(experts), self._first.tokens),
            num_warps=1,
        )

    def _run_tiles(self, first: int, end: int) -> None:
        shape, hidden, width = self._shape, self._shape.down.rows, self._shape.gate.rows
        _activate_tiles[-(-width // self._first.rows), end - first](
            codebooks_on(self.out.device),
            *(self._tiles, first, self._order, self._x, self._inner, hidden, width, self._top_k),
            *(shape.offsets[1], bias_offset(shape), tuple(shape.activation)),
            *(shape.gate.format.name, shape.up.format.name, self._first, self._down.order),
            **self._first.options,
        )
        band = min(hidden, _BAND_ROWS)
        _project_tiles[-(-band // self._down.rows), end - first, -(-hidden // band)](
            codebooks_on(self.out.device),
            *(self._tiles, first, self._order, self._inner, self._weights, self.out),
            *(hidden, width, self._top_k, shape.offsets[2], bias_offset(shape)),
            *(shape.down.format.name, self._down),
            **self._down.options,
        )


def run_resident(
    shape: ExpertShape,
    addresses: torch.Tensor,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    most_decode_tokens: int,
) -> torch.Tensor:
    """For a layer whose experts are all in VRAM."""
    if len(x) <= most_decode_tokens:
        return add_up(decode_terms(shape, addresses, x, ids, weights))
    assignments = SortedAssignments(shape, len(addresses), x, ids, weights)
    assignments.run_all(addresses, len(addresses))
    return assignments.out
