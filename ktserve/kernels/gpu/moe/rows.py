"""Moves some rows of a prompt between VRAM and pinned RAM, where they lie packed."""

import torch
import triton
import triton.language as tl

_BLOCK = 1024


@triton.jit(do_not_specialize=["width"])
def _move_rows(
    whole: tl.tensor,
    rows: tl.tensor,
    packed: tl.tensor,
    width: tl.tensor,
    ADDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    whole += tl.load(rows + place, volatile=True) * width
    packed += place * width
    for first in range(0, width, BLOCK):
        column = first + tl.arange(0, BLOCK)
        values = tl.load(whole + column, column < width)
        if ADDS:
            values += tl.load(packed + column, column < width, volatile=True)
        tl.store((whole if ADDS else packed) + column, values, column < width)


def take_rows(whole: torch.Tensor, rows: torch.Tensor, packed: torch.Tensor) -> None:
    """packed = whole[rows]"""
    _move_rows[(len(rows),)](whole, rows, packed, whole.shape[1], False, _BLOCK)


def add_rows(whole: torch.Tensor, rows: torch.Tensor, packed: torch.Tensor) -> None:
    """whole[rows] += packed, where no row is named twice."""
    _move_rows[(len(rows),)](whole, rows, packed, whole.shape[1], True, _BLOCK)
