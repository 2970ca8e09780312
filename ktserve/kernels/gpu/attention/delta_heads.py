"""What the delta net's kernels share. kernels/layers.py gives the formula."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.launch import StartsEarly, await_briefly
from ktserve.kernels.gpu.rowwise import sigmoid, silu
from ktserve.kernels.layers import DeltaLayer

_GATED_HEADS = 16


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


@StartsEarly
@triton.jit(do_not_specialize=["first_token"])
def _gate(
    results: tl.tensor,
    z: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    z_stride: tl.tensor,
    first_token: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SIGMOID: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, dim = first_token + tl.program_id(0).to(tl.int64), tl.arange(0, DIM)[None, :]
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    at, inside, weight = head * DIM + dim, head < HEADS, tl.load(norm_weight + dim)
    await_briefly()
    x = tl.load(results + token * stride + at, inside, other=0.0).to(tl.float32)
    gates = tl.load(z + token * z_stride + at, inside, other=0.0)
    x *= tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / DIM + epsilon) * weight
    x *= sigmoid(gates) if SIGMOID else silu(gates)
    tl.store(out + token * (HEADS * DIM) + at, x, inside)


def normalise_and_gate(
    layer: DeltaLayer, rows: range, mixed: torch.Tensor, z: torch.Tensor, out: torch.Tensor
) -> None:
    """`mixed` ends in unit(q) . state, so the scale of queries is folded into the epsilon."""
    _, heads, key_dim, dim = layer.states.shape
    _gate[len(rows), triton.cdiv(heads, _GATED_HEADS)](
        *(mixed[:, -heads * dim :], z, layer.norm.weight, float(layer.norm.epsilon * key_dim), out),
        *(mixed.stride(0), z.stride(0), rows.start, heads, dim, layer.sigmoid_gate, _GATED_HEADS),
        num_warps=8,
    )
