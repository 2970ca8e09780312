"""What the delta net's kernels share. kernels/layers.py gives the formula."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.rowwise import sigmoid, silu
from ktserve.kernels.layers import DeltaLayer


class DeltaInputs(NamedTuple):
    """Each has a row for each token, and may be columns of a wider tensor."""

    qkv: torch.Tensor
    z: torch.Tensor
    b: torch.Tensor
    a: torch.Tensor


def head_sizes(layer: DeltaLayer) -> dict[str, Any]:
    _, heads, key_dim, dim = layer.states.shape
    return {
        "KEY_HEADS": layer.key_heads,
        "HEADS": heads,
        "KEY_DIM": key_dim,
        "DIM": dim,
        "TILED": layer.tiled_heads,
        "LEAST": layer.least_log_decay,
    }


@triton.jit
def key_head_of(
    head: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, TILED: tl.constexpr
) -> tl.tensor:
    return head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)


@triton.jit
def log_decay(a: tl.tensor, rate: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    """`a` has its bias already."""
    if LEAST != 0:
        result = LEAST * sigmoid(-rate * a)
    else:
        result = rate * (tl.maximum(a, 0) + tl.log(1 + tl.exp(-tl.abs(a))))
    return result


@triton.jit
def normalise_and_gate(
    x: tl.tensor,
    z: tl.tensor,
    norm: tl.tuple,
    KEY_DIM: tl.constexpr,
    SIGMOID: tl.constexpr,
) -> tl.tensor:
    """The rows of `x` are unit(q) . state: the scale of queries is folded into the epsilon."""
    weight, epsilon = norm
    x *= tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / x.shape[1] + epsilon * KEY_DIM)
    return x * weight * (sigmoid(z) if SIGMOID else silu(z))
