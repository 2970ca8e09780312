"""Activation functions. ACTIVATION is the numbers of weights.tensors.Activation, as a tuple."""

import math

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.launch import StartsEarly, await_briefly
from ktserve.kernels.gpu.rowwise import sigmoid
from ktserve.weights.tensors import Activation

_NO_LIMIT = tl.constexpr(math.inf)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    ALPHA: tl.constexpr = ACTIVATION[0]
    CUBIC: tl.constexpr = ACTIVATION[1]
    GATE_LIMIT: tl.constexpr = ACTIVATION[2]
    UP_LIMIT: tl.constexpr = ACTIVATION[3]
    UP_SHIFT: tl.constexpr = ACTIVATION[4]
    if GATE_LIMIT != _NO_LIMIT:
        gate = tl.minimum(gate, GATE_LIMIT)
    if UP_LIMIT != _NO_LIMIT:
        up = tl.maximum(tl.minimum(up, UP_LIMIT), -UP_LIMIT)
    share = sigmoid((ALPHA + CUBIC * gate * gate if CUBIC != 0 else ALPHA) * gate)
    return (up + UP_SHIFT) * gate * share if UP_SHIFT != 0 else gate * share * up


@StartsEarly
@triton.jit
def _activate(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_briefly()
    row = tl.program_id(0).to(tl.int64) * WIDTH
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row + column, column < WIDTH)
    up = tl.load(gate_up + 2 * row + WIDTH + column, column < WIDTH)
    tl.store(out + row + column, gated(gate, up, ACTIVATION), column < WIDTH)


def activate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _activate[tokens, triton.cdiv(width, 1024)](gate_up, out, width, tuple(activation), 1024)
    return out


@triton.jit
def _soft_cap(x: tl.tensor, WIDTH: tl.constexpr, LIMIT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = x + tl.program_id(0).to(tl.int64) * WIDTH + column
    share = sigmoid(tl.load(at, column < WIDTH) * (2 / LIMIT))
    tl.store(at, share * (2 * LIMIT) - LIMIT, column < WIDTH)


def soft_cap(x: torch.Tensor, limit: float) -> torch.Tensor:
    width = x.shape[-1]
    _soft_cap[x.numel() // width, triton.cdiv(width, 1024)](x, width, float(limit), 1024)
    return x
