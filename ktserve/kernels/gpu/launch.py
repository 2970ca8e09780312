"""Programmatic dependent launch: a kernel starts while the one before it is still running.

A decode step is hundreds of kernels of a few microseconds each, so their starts count. Hopper and
Blackwell have it. Elsewhere these kernels start in the ordinary way.
"""

from functools import cache, partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from ktserve.kernels.gpu.quant.fields import INTERPRETED


@cache
def _has_dependent_launch(device: int) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 9


class StartsEarly:
    """Decorates a kernel that touches nothing but weights until it has awaited its inputs.

    Every one of its programs must do so, or later kernels could overtake earlier ones.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Any:
        if torch.cuda.is_initialized() and _has_dependent_launch(torch.cuda.current_device()):
            return partial(self.kernel[grid], launch_pdl=True)
        return self.kernel[grid]


@triton.jit
def await_inputs() -> None:
    """Waits until every earlier kernel is done, and then lets the next one start."""
    if not INTERPRETED:  # noqa: SIM102 (the interpreter has no target to ask about)
        if cuda_capability_geq(9):
            gdc_wait()
            gdc_launch_dependents()


@triton.jit
def await_briefly() -> None:
    """For a kernel too short to hide the next one's start, which so begins before the wait."""
    if not INTERPRETED:  # noqa: SIM102
        if cuda_capability_geq(9):
            gdc_launch_dependents()
            gdc_wait()


@triton.jit
def once_awaited(pointer: tl.tensor) -> tl.tensor:
    """The same address. Loads from it stay after the wait, even those that count as pure."""
    address = pointer.to(tl.int64)
    if not INTERPRETED:
        address = tl.inline_asm_elementwise(
            "mov.b64 $0, $1;", "=l,l", [address], tl.int64, False, 1
        )
    return address.to(pointer.dtype)


@triton.jit
def zero_after_loads() -> tl.tensor:
    """A barrier. Arithmetic that uses its zero starts only once all earlier loads are in flight.

    Otherwise the assembler saves registers by waiting for each load in turn.
    """
    if INTERPRETED:
        zero = tl.full((), 0, tl.int32)
    else:
        zero = tl.inline_asm_elementwise(
            "{.reg .pred no; setp.ne.u32 no, 0, 0; bar.red.popc.u32 $0, 0, no;}",
            "=r",
            [],
            tl.int32,
            is_pure=False,
            pack=1,
        )
    return zero
