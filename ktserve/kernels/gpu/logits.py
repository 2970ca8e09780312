"""Penalties, biases and grammars' masks for all of a step's rows, in one launch."""

import torch
import triton
import triton.language as tl

from ktserve.kernels.logit_edits import RowEdits, pack_edits

_BLOCK = 1024


@triton.jit
def _is_banned(mask: tl.tensor, token: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return wanted & ((tl.load(mask + token // 32, wanted, other=0) >> (token % 32)) & 1 == 0)


@triton.jit
def _edit_logits(
    logits: tl.tensor,
    packed: tl.tensor,
    stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes a block of one row's changes, and a block of its mask."""
    header = packed + 4 * tl.program_id(0)
    row = logits + tl.load(header).to(tl.int64) * stride
    at, mask_start = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.load(header + 3)
    changes, is_change = packed + tl.load(header + 1) + 3 * at, at < tl.load(header + 2)
    token = tl.load(changes, is_change, other=0).to(tl.float32, bitcast=True).to(tl.int32)
    factor = tl.load(changes + 1, is_change, other=1).to(tl.float32, bitcast=True)
    cost = tl.load(changes + 2, is_change, other=0).to(tl.float32, bitcast=True)
    if mask_start >= 0:
        tl.store(row + at, -float("inf"), _is_banned(packed + mask_start, at, at < VOCABULARY))
        # So that no logit is written by two programs.
        is_change ^= _is_banned(packed + mask_start, token, is_change)
    value = tl.load(row + token, is_change, other=0.0)
    tl.store(row + token, tl.where(value > 0, value / factor, value * factor) - cost, is_change)


def edit_logits(logits: torch.Tensor, edits: list[RowEdits]) -> None:
    """In place, without waiting for the device."""
    packed = pack_edits(edits, pinned=logits.is_cuda).to(logits.device, non_blocking=True)
    width = logits.shape[1]
    longest = max(len(each.changes) if each.mask is None else width for each in edits)
    with torch.cuda.device_of(logits):
        _edit_logits[len(edits), triton.cdiv(longest, _BLOCK)](
            logits, packed, logits.stride(0), VOCABULARY=width, BLOCK=_BLOCK
        )
