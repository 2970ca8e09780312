"""The running softmax of every attention kernel, and the join of a context's splits."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.launch import StartsEarly, await_inputs
from ktserve.kernels.gpu.rowwise import sigmoid

LOG2_E = tl.constexpr(1 / math.log(2))
# Enough to fill a GPU. Splits past those would only cost memory.
_PROGRAMS = 512
_MOST_SPLITS = 64
_JOINED_COLUMNS, _JOIN_WARPS = 64, 1


@triton.jit
def nothing_seen(ROWS: tl.constexpr, DIM_BLOCK: tl.constexpr) -> tl.tuple:
    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIM_BLOCK), tl.float32)


@triton.jit
def add_to_softmax(state: tl.tuple, scores: tl.tensor, values: tl.tensor) -> tl.tuple:
    """A running softmax in base 2: each row's peak score, total weight and weighted values."""
    peak, total, mixed = state
    new_peak = tl.maximum(peak, tl.max(scores, axis=1))
    weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(tl.float16), values, mixed * shrink[:, None])
    return new_peak, total * shrink + tl.sum(weights, axis=1), mixed


@triton.jit
def split_length(length: tl.tensor, splits: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(length, splits * KEYS) * KEYS


def count_splits(tiles: int, most: int) -> int:
    """Among how many programs each tile of single tokens' queries shares out its context."""
    return max(2, min(most, _MOST_SPLITS, _PROGRAMS // tiles))


@StartsEarly
@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    lasts: tl.tensor,
    out: tl.tensor,
    gates: tl.tensor,
    sinks: tl.tensor,
    gate_stride: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head, token = tl.program_id(0), tl.program_id(1)
    row, split = token * tl.num_programs(0) + head, tl.arange(0, SPLIT_BLOCK)[:, None]
    dim = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    await_inputs()
    seen = tl.load(lasts + token) + 1
    used, part = split * split_length(seen, splits, KEYS) < seen, row * splits + split
    logs = tl.load(log_totals + part, used, other=-float("inf"))
    values = tl.load(parts + part * DIM + dim, used & (dim < DIM), other=0.0)
    scale = 1.0
    if gates is not None:
        scale = sigmoid(tl.load(gates + token * gate_stride + 2 * head * DIM + dim, dim < DIM))
    weights = tl.exp2(logs - tl.max(logs))
    total = tl.sum(weights)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * LOG2_E - tl.max(logs))
    mixed = tl.sum(values * weights, axis=0, keep_dims=True)
    tl.store(out + row * DIM + dim, mixed * scale / total, dim < DIM)


class Splits(NamedTuple):
    """A token's splits share out places 0 to its entry in `lasts`, as `split_length` says."""

    parts: torch.Tensor  # [tokens, heads, splits, width]: each one's mix of values.
    log_totals: torch.Tensor  # [tokens, heads, splits]: the base-2 logarithm of its weight.
    lasts: torch.Tensor

    @staticmethod
    def new(like: torch.Tensor, tokens: int, heads: int, splits: int, width: int) -> "Splits":
        parts, lasts = (
            like.new_empty(tokens, heads, splits, width),
            like.new_empty(tokens, dtype=torch.int32),
        )
        return Splits(parts, like.new_empty(tokens, heads, splits), lasts)

    def join(
        self,
        keys: int,
        out: torch.Tensor,
        gates: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        """`keys` is the length of a block. Heads' gates are two widths apart."""
        tokens, heads, splits, dim = self.parts.shape
        columns = min(_JOINED_COLUMNS, triton.next_power_of_2(dim))
        _join_splits[heads, tokens, triton.cdiv(dim, columns)](
            *(*self, out, gates, sinks),
            gate_stride=0 if gates is None else gates.stride(0),
            splits=splits,
            DIM=dim,
            KEYS=keys,
            SPLIT_BLOCK=_MOST_SPLITS,
            COLUMNS=columns,
            num_warps=_JOIN_WARPS,
        )
