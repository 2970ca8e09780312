"""Triton's first launch loads its driver and hashes its own library, whatever the kernel."""

import torch
import triton
import triton.language as tl


@triton.jit
def _clear(word: tl.tensor) -> None:
    tl.store(word, 0)


def start_triton(device: torch.device) -> None:
    with torch.cuda.device(device):
        _clear[(1,)](torch.empty(1, dtype=torch.int32, device=device))
