"""Holds a stream's later kernels back until the host sets a word of pinned memory."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["value"])
def _await_flag(flag: tl.tensor, value: tl.tensor) -> None:
    while tl.load(flag, volatile=True) != value:
        pass


def await_flag(flag: torch.Tensor, value: int) -> None:
    _await_flag[(1,)](flag, value, num_warps=1)
