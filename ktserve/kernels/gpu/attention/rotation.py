"""Normalises and rotates heads, and stores a step's keys and values in gqa.py's cache."""

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu.attention.kv_pages import store_vector
from ktserve.kernels.gpu.launch import StartsEarly, await_inputs
from ktserve.kernels.layers import AttentionLayer


@triton.jit
def normalise_and_rotate(
    heads: tl.tensor,
    inside: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    angles: tl.tensor,
    at: tl.tensor,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
) -> tl.tensor:
    """`at` counts through a head. Threads read each other's values, so it ends with a barrier."""
    HALF: tl.constexpr = ROTATED // 2
    turns = at < ROTATED
    partner = tl.where(at < HALF, at + HALF, at - HALF)
    own = tl.load(heads + at, inside, other=0.0)
    other = tl.load(heads + partner, inside & turns, other=0.0)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(own * own, axis=1, keep_dims=True) / DIM + epsilon)
        own *= scale * tl.load(weight + at, at < DIM, other=0.0)
        other *= scale * tl.load(weight + partner, turns, other=0.0)
    cosine = tl.load(angles + at % HALF, turns, other=1.0)
    sine = tl.load(angles + HALF + at % HALF, turns, other=0.0)
    tl.debug_barrier()
    return own * cosine + other * tl.where(at < HALF, -sine, sine)


@triton.jit
def query_at(
    token: tl.tensor,
    head: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """Where a query starts in `qkv`. The keys start where one more head would."""
    STEP: tl.constexpr = DIM * (1 + GATED)
    return token.to(tl.int64) * (KV_HEADS * (GROUP * STEP + 2 * DIM)) + head * STEP


@StartsEarly
@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    rotated: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    angles: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    angle_rows: tl.tensor,
    slots: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    GATED: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROTATED: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    angles += tl.load(angle_rows + token) * ROTATED
    slot = tl.load(slots + token)
    at, member = tl.arange(0, DIM_BLOCK)[None, :], tl.arange(0, GROUP_BLOCK)[:, None]
    inside, members = at < DIM, (at < DIM) & (member < GROUP)
    queries = qkv + query_at(token, head * GROUP + member, KV_HEADS, GROUP, DIM, GATED)
    key = qkv + query_at(token, KV_HEADS * GROUP, KV_HEADS, GROUP, DIM, GATED) + head * DIM
    await_inputs()
    value = tl.load(key + KV_HEADS * DIM + at, inside, other=0.0)
    if value_norm is not None:
        value *= tl.rsqrt(tl.sum(value * value) / DIM + epsilon)
        value *= tl.load(value_norm + at, inside, other=0.0)
    turned = normalise_and_rotate(queries, members, query_norm, epsilon, angles, at, DIM, ROTATED)
    row = (token.to(tl.int64) * KV_HEADS + head) * GROUP + member
    tl.store(rotated + row * DIM + at, turned * scale, members)
    cached = (slot.to(tl.int64) // 16 * KV_HEADS + head) * 16 + slot % 16
    turned_key = normalise_and_rotate(key, inside, key_norm, epsilon, angles, at, DIM, ROTATED)
    store_vector(keys, cached, turned_key, 0, DIM, BITS)
    store_vector(values, cached, value, 0, DIM, BITS)


def head_shape(layer: AttentionLayer) -> tuple[int, int, int, int, int]:
    group, dim = layer.query_heads // layer.kv_heads, layer.head_dim
    return layer.kv_heads, group, dim, int(layer.gated), triton.next_power_of_2(dim)


def rotate_and_store(
    layer: AttentionLayer, batch: Batch, qkv: torch.Tensor, scale: float
) -> torch.Tensor:
    """Gives the queries times `scale`, as float16 [tokens, heads, width].

    A kernel that loads them just as they are can leave them in shared memory, and not in registers.
    """
    queries = qkv.new_empty(batch.tokens, layer.query_heads, layer.head_dim, dtype=torch.float16)
    three, shape = (layer.query_norm, layer.key_norm, layer.value_norm), head_shape(layer)
    norms = [norm.weight if norm else None for norm in three]
    epsilon = next((float(norm.epsilon) for norm in three if norm), 0.0)
    _rotate_and_store[batch.tokens, layer.kv_heads](
        *(qkv, queries, layer.keys.data, layer.values.data, layer.angles, *norms),
        *(batch.angle_rows, batch.slots, epsilon, scale, *shape, layer.angles.shape[1]),
        *(triton.next_power_of_2(shape[1]), layer.keys.bits),
    )
    return queries
