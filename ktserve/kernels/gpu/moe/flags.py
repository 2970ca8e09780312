"""Holds a stream's later kernels back until the host sets a word of pinned memory."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["value", "patience"])
def _await_flag(flag: tl.tensor, value: tl.tensor, patience: tl.tensor, expired: tl.tensor) -> None:
    left = tl.where(tl.load(expired, volatile=True) == 0, patience, 0)
    while (tl.load(flag, volatile=True) != value) & (left > 0):
        left -= 1
    if left == 0:
        tl.store(expired, 1)


def await_flag(flag: torch.Tensor, value: int, patience: int, expired: torch.Tensor) -> None:
    """After `patience` polls it sets `expired`. No later wait then spins, so the stream drains."""
    _await_flag[(1,)](flag, value, patience, expired, num_warps=1)
