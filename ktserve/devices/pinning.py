"""Host memory that a GPU reads and writes directly."""

import ctypes
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from ktserve.errors import EngineError

_PORTABLE_AND_MAPPED = 3
# Were these freed, CUDA would read their old pages for whatever is next mapped at their addresses.
_still_pinned: list[torch.Tensor] = []


@cache
def _driver() -> ctypes.CDLL:
    """Its calls need a thread that has used CUDA through torch."""
    driver, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p
    driver.cuMemcpyHtoDAsync_v2.argtypes = [pointer, pointer, ctypes.c_size_t, pointer]
    return driver


def pinned_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros(*shape, dtype=dtype, pin_memory=device.type == "cuda")


def pin(memory: torch.Tensor, owner: object, device: torch.device) -> int:
    """Pins `memory` in place while `owner` lives, or raises MemoryError with CUDA's reason.

    Returns where kernels on `device` find it, which under WSL2 is not the host's address. Triton
    looks that up by itself for tensors, but not for addresses in a table.
    """
    if device.type != "cuda":
        return memory.data_ptr()
    runtime, address = torch.cuda.cudart(), ctypes.c_uint64()
    with torch.cuda.device(device):
        error = runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE_AND_MAPPED)
        if int(error):
            _forget_last_error(device)
            raise MemoryError(runtime.cudaGetErrorString(error))
        weakref.finalize(owner, _unpin, memory).atexit = False
        look_up = _driver().cuMemHostGetDevicePointer_v2
        if code := look_up(ctypes.byref(address), ctypes.c_void_p(memory.data_ptr()), 0):
            raise MemoryError(f"it has no address on {device}: error {code}")
    return address.value


def _unpin(memory: torch.Tensor) -> None:
    if int(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())):
        _still_pinned.append(memory)


def queue_copies(target: torch.Tensor, runs: Sequence[Sequence[int]], stream: Any) -> None:
    """Fills `target` from these host addresses and sizes, one after another.

    A layer has dozens of runs, which are too dear to slice and copy through torch.
    """
    assert sum(size for _, size in runs) <= target.nbytes
    to = target.data_ptr()
    for source, size in runs:
        if not target.is_cuda:
            ctypes.memmove(to, source, size)
        elif code := _driver().cuMemcpyHtoDAsync_v2(to, source, size, stream.cuda_stream):
            raise EngineError(f"copying experts to {target.device} failed with CUDA error {code}")
        to += size


def _forget_last_error(device: torch.device) -> None:
    """CUDA keeps a call's error until someone asks for it, and torch asks after every launch."""
    try:
        torch.ones(1, device=device)
    except RuntimeError:
        return
