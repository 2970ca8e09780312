"""How products of many tokens are cut up. Each choice is one more kernel to compile."""

from functools import cache
from typing import NamedTuple

import torch

from ktserve.kernels.gpu.gemm import int8
from ktserve.kernels.gpu.gemm.operands import is_hopper
from ktserve.kernels.matrices import ExpertShape, MatrixShape


class Tiling(NamedTuple):
    """A program covers `rows` by `tokens`, and takes `width` columns at each turn of its loop."""

    rows: int
    tokens: int
    width: int
    warps: int
    stages: int
    # Inputs are bfloat16 in operand order, unless they stay float32 or are rounded to bytes.
    is_exact: bool = False
    is_int8: bool = False

    @property
    def order(self) -> int:
        return 0 if self.is_exact else self.width

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


class _Tilings(NamedTuple):
    linear: Tiling
    # For gate and up, and for down. They take the same tokens, and the rows of the first are a
    # multiple of the second's width.
    sparse_experts: tuple[Tiling, Tiling]
    crowded_experts: tuple[Tiling, Tiling]


_HOPPER = _Tilings(
    Tiling(64, 128, 64, 4, 3),
    (Tiling(64, 32, 128, 4, 2), Tiling(128, 32, 64, 4, 3)),
    (Tiling(64, 128, 64, 4, 3), Tiling(128, 128, 64, 4, 3)),
)
# Other GPUs also split a tile's tokens among warps, each of which then unpacks the same weights.
# Tiles at least as high as wide keep that rare. They fit in 99 KB of shared memory.
_OTHERS = _Tilings(
    Tiling(128, 64, 64, 4, 3),
    (Tiling(64, 32, 64, 4, 3), Tiling(128, 32, 64, 4, 3)),
    (Tiling(64, 64, 64, 4, 3), Tiling(128, 64, 64, 4, 3)),
)
_EXACT = Tiling(64, 64, 32, 4, 4, is_exact=True)
INT8 = Tiling(128, 64, int8.WIDTH.value, 8, 3, is_int8=True)
_MOST_SPARSE_TOKENS = 40

# The GPUs on which int8 tiles were timed, and were faster.
int8_devices: set[torch.device] = set()


@cache
def has_warpgroups(device: torch.device) -> bool:
    """`device` must be the current one."""
    return bool(is_hopper())


def is_exact(shape: MatrixShape) -> bool:
    """F16 and F32 weights would lose bits as bfloat16."""
    return shape.format.name in ("F16", "F32")


def _choose(shapes: list[MatrixShape], device: torch.device, rounded: Tiling) -> Tiling:
    """For matrices that share their inputs."""
    if any(map(is_exact, shapes)):
        return _EXACT._replace(tokens=min(rounded.tokens, _EXACT.tokens))
    # With fewer tokens the weights' bytes set the pace.
    is_int8 = device in int8_devices and rounded.tokens == INT8.tokens
    return INT8 if is_int8 and all(int8.covers(s.format.name) for s in shapes) else rounded


def linear_tiling(shape: MatrixShape, device: torch.device) -> Tiling:
    return _choose([shape], device, (_HOPPER if has_warpgroups(device) else _OTHERS).linear)


def expert_tilings(shape: ExpertShape, tokens: float, device: torch.device) -> list[Tiling]:
    """For gate and up, and for down, where an expert has about this many tokens."""
    tilings = _HOPPER if has_warpgroups(device) else _OTHERS
    is_exact_anywhere = any(map(is_exact, (shape.gate, shape.up, shape.down)))
    is_sparse = tokens <= _MOST_SPARSE_TOKENS or is_exact_anywhere
    first, down = tilings.sparse_experts if is_sparse else tilings.crowded_experts
    return [_choose([shape.gate, shape.up], device, first), _choose([shape.down], device, down)]
