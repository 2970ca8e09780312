"""Tiles are sized for the 99 KB of shared memory that a GeForce card gives a block, or for more."""

from functools import cache

import torch
from triton.runtime import driver


@cache
def _bytes_of(device: int) -> int:
    return int(driver.active.utils.get_device_properties(device)["max_shared_mem"])


def has_large_shared_memory() -> bool:
    """Whether the current GPU gives a block Hopper's 227 KB."""
    return torch.cuda.is_initialized() and _bytes_of(torch.cuda.current_device()) >= 227 << 10
