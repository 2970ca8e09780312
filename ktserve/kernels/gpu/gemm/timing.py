"""Chooses between int8 and bfloat16 tiles, by timing both at start-up."""

import itertools

import torch

from ktserve.kernels.gpu.gemm import tilings
from ktserve.kernels.gpu.gemm.products import prepare_inputs
from ktserve.kernels.gpu.gemm.tiles import multiply_tiled
from ktserve.kernels.matrices import Matrix, MatrixShape
from ktserve.logs import log
from ktserve.weights.formats import FORMATS

# Enough tiles to fill any GPU, in about 30 MB and a millisecond.
_SHAPE, _TOKENS = MatrixShape(FORMATS["Q4_K"], 4096, 2048), 1024
# Bytes round the inputs more coarsely, which a small gain is not worth.
_LEAST_GAIN = 1.2


def _operations_a_second(tiling: tilings.Tiling, device: torch.device) -> float:
    matrix = Matrix(_SHAPE, torch.zeros(_SHAPE.bytes, dtype=torch.uint8, device=device))
    x = prepare_inputs(torch.zeros(_TOKENS, _SHAPE.columns, device=device), tiling)
    out, module = torch.empty(_TOKENS, _SHAPE.rows, device=device), torch.get_device_module(device)
    ends = [module.Event(enable_timing=True) for _ in range(6)]
    for end in ends:
        multiply_tiled([matrix], None, x, out, tiling)
        end.record()
    ends[-1].synchronize()
    seconds = min(before.elapsed_time(end) for before, end in itertools.pairwise(ends)) / 1e3
    return 2 * _TOKENS * _SHAPE.rows * _SHAPE.columns / seconds


def choose_tiles(device: torch.device) -> None:
    """`device` must be the current one. Hopper is not timed: int8 tiles are slower there."""
    tilings.int8_devices.discard(device)
    if device.type != "cuda" or tilings.has_warpgroups(device):
        return
    rivals = tilings.INT8, tilings.linear_tiling(_SHAPE, device)
    int8, bfloat16 = (_operations_a_second(tiling, device) for tiling in rivals)
    if is_faster := int8 > _LEAST_GAIN * bfloat16:
        tilings.int8_devices.add(device)
    log.info(
        "%s multiplies prompts in %s: int8 tiles reach %.0f TOP/s, and bfloat16 tiles %.0f",
        *(device, "int8" if is_faster else "bfloat16", int8 / 1e12, bfloat16 / 1e12),
    )
