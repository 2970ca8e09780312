"""Turns an indexer's queries and stores its keys, as kernels/selection.py's IndexLayer says."""

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu.attention.rotation import normalise_and_rotate
from ktserve.kernels.gpu.launch import StartsEarly, await_inputs
from ktserve.kernels.selection import IndexLayer


@StartsEarly
@triton.jit
def _rotate_queries(
    queries: tl.tensor,
    angles: tl.tensor,
    angle_rows: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, at = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, DIM)[None, :]
    queries += token * STRIDE + head * DIM
    angles += tl.load(angle_rows + token).to(tl.int64) * ROTATED
    inside = (head < HEADS) & (at < DIM)
    await_inputs()
    turned = normalise_and_rotate(queries, inside, weight, epsilon, angles, at, DIM, ROTATED)
    tl.store(queries + at, turned, inside)


@triton.jit
def _normalise(x: tl.tensor, key: tl.tensor, at: tl.tensor, norm: tl.tuple) -> tl.tensor:
    """`x` is the columns `at` of `key`."""
    weight, bias, epsilon = norm
    if bias is not None:
        mean = tl.sum(key) / key.shape[0]
        x, key = x - mean, key - mean
    x *= tl.rsqrt(tl.sum(key * key) / key.shape[0] + epsilon) * tl.load(weight + at)
    if bias is not None:
        x += tl.load(bias + at)
    return x


@StartsEarly
@triton.jit
def _store_unpooled(
    keys: tl.tensor,
    gates: tl.tensor,
    unpooled: tl.tensor,
    slots: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    KEY_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, at = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    unpooled += tl.load(slots + token).to(tl.int64) * WIDTH
    await_inputs()
    key = tl.load(keys + token * KEY_STRIDE + at)
    if gates is not None:
        key = _normalise(key, key, at, (weight, bias, epsilon))
        tl.store(unpooled + DIM + at, tl.load(gates + token * GATE_STRIDE + at).to(tl.float16))
    tl.store(unpooled + at, key.to(tl.float16))


@triton.jit
def _pool(
    members: tl.tensor,
    gate_biases: tl.tensor,
    at: tl.tensor,
    WIDTH: tl.constexpr,
    POOLED: tl.constexpr,
) -> tl.tensor:
    """The columns `at` of a group's key, from its members' consecutive rows."""
    DIM: tl.constexpr = at.shape[0]
    member = tl.arange(0, POOLED)[:, None]
    members += member * WIDTH + at[None, :]
    keys = tl.load(members).to(tl.float32)
    if gate_biases is None:
        pooled = tl.sum(keys, axis=0) / POOLED
    else:
        gates = tl.load(members + DIM).to(tl.float32)
        gates += tl.load(gate_biases + member * DIM + at[None, :])
        shares = tl.exp(gates - tl.max(gates, axis=0, keep_dims=True))
        pooled = tl.sum(shares * keys, axis=0) / tl.sum(shares, axis=0)
    return pooled


@StartsEarly
@triton.jit
def _store_keys(
    keys: tl.tensor,
    unpooled: tl.tensor,
    gate_biases: tl.tensor,
    stored: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    angle_rows: tl.tensor,
    slots: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    KEY_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    POOLED: tl.constexpr,
) -> None:
    """The last token of a group stores its key."""
    HALF: tl.constexpr = ROTATED // 2
    token, at = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    await_inputs()
    if (tl.load(positions + token) + 1) % POOLED == 0:
        slot = tl.load(slots + token).to(tl.int64)
        partner = tl.where(at < HALF, at + HALF, at - HALF)
        if unpooled is None:
            members = keys + token * KEY_STRIDE
            key, other = tl.load(members + at), tl.load(members + partner)
        else:
            members = unpooled + (slot + 1 - POOLED) * WIDTH
            key = _pool(members, gate_biases, at, WIDTH, POOLED)
            other = _pool(members, gate_biases, partner, WIDTH, POOLED)
        if gate_biases is None:
            other = _normalise(other, key, partner, (weight, bias, epsilon))
            key = _normalise(key, key, at, (weight, bias, epsilon))
        if ROTATED:
            row = angles + (tl.load(angle_rows + token).to(tl.int64) + 1 - POOLED) * ROTATED
            cosine = tl.load(row + at % HALF, at < ROTATED, other=1.0)
            sine = tl.load(row + HALF + at % HALF, at < ROTATED, other=0.0)
            key = key * cosine + other * tl.where(at < HALF, -sine, sine)
        tl.store(stored + slot // POOLED * DIM + at, key.to(tl.float16))


def store_index_keys(
    layer: IndexLayer,
    batch: Batch,
    queries: torch.Tensor,
    keys: torch.Tensor,
    gates: torch.Tensor | None,
) -> None:
    selector, grid = layer.selector, (batch.tokens,)
    dim, rotated = selector.keys.shape[2], layer.angles.shape[1]
    assert rotated or not layer.query_norm
    if rotated:
        _rotate_queries[grid](
            queries=queries,
            angles=layer.angles,
            angle_rows=batch.angle_rows,
            weight=layer.query_norm.weight if layer.query_norm else None,
            epsilon=float(layer.query_norm.epsilon) if layer.query_norm else 0.0,
            STRIDE=queries.stride(0),
            HEADS=selector.heads,
            DIM=dim,
            ROTATED=rotated,
            HEAD_BLOCK=triton.next_power_of_2(selector.heads),
        )
    shared = {
        "keys": keys,
        "unpooled": layer.unpooled,
        "slots": batch.slots,
        "weight": layer.key_norm.weight,
        "bias": layer.key_bias,
        "epsilon": float(layer.key_norm.epsilon),
        "KEY_STRIDE": keys.stride(0),
        "DIM": dim,
        "WIDTH": dim if gates is None else 2 * dim,
    }
    if layer.unpooled is not None:
        gate_stride = 0 if gates is None else gates.stride(0)
        _store_unpooled[grid](gates=gates, GATE_STRIDE=gate_stride, **shared)
    _store_keys[grid](
        gate_biases=layer.gate_biases,
        stored=selector.keys,
        angles=layer.angles,
        positions=batch.positions,
        angle_rows=batch.angle_rows,
        ROTATED=rotated,
        POOLED=selector.pooled,
        **shared,
    )
