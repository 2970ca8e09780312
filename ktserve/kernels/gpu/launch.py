"""Programmatic dependent launch: a kernel starts while the one before it is still running.

A decode step is hundreds of kernels of a few microseconds each, so their starts count. Hopper and
Blackwell have it. Elsewhere these kernels start in the ordinary way.
"""

from functools import cache, partial
from typing import Any

import torch
import triton
import triton.language as tl  # noqa: F401 (the interpreter looks for it)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from ktserve.kernels.gpu.quant.fields import INTERPRETED


@cache
def _has_dependent_launch(device: int) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 9


class StartsEarly:
    """Decorates a kernel that touches nothing but weights until it has called `await_inputs`.

    Every one of its programs must make that call, or later kernels could overtake earlier ones.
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
