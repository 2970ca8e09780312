"""Grouped-query attention over a paged cache of float16 [page][head][16 tokens][dim]."""

import math

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.interface import AttentionLayer

# A decoding sequence's context is shared among at most this many programs for each head.
_SPLITS = 64


@triton.jit
def _normalise_and_rotate(
    heads: tl.tensor,
    inside: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    angles: tl.tensor,
    at: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tuple:
    """The two halves of each head. `at` counts through one half."""
    HALF: tl.constexpr = DIM // 2
    a = tl.load(heads + at, inside, other=0.0)
    b = tl.load(heads + HALF + at, inside, other=0.0)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, axis=1, keep_dims=True) / DIM + epsilon)
        a *= scale * tl.load(weight + at, at < HALF)
        b *= scale * tl.load(weight + HALF + at, at < HALF)
    cosine, sine = tl.load(angles + at, at < HALF), tl.load(angles + HALF + at, at < HALF)
    return a * cosine - b * sine, b * cosine + a * sine


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    angles: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    epsilon: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    qkv += token.to(tl.int64) * (KV_HEADS * (GROUP + 2) * DIM)
    angles += tl.load(positions + token) * DIM
    slot = tl.load(slots + token)
    at, member = tl.arange(0, DIM_BLOCK // 2)[None, :], tl.arange(0, GROUP_BLOCK)[:, None]
    inside = at < DIM // 2
    queries, members = qkv + (head * GROUP + member) * DIM, inside & (member < GROUP)
    key = qkv + (KV_HEADS * GROUP + head) * DIM
    value = key + KV_HEADS * DIM
    qa, qb = _normalise_and_rotate(queries, members, query_norm, epsilon, angles, at, DIM)
    ka, kb = _normalise_and_rotate(key, inside, key_norm, epsilon, angles, at, DIM)
    va, vb = tl.load(value + at, inside), tl.load(value + DIM // 2 + at, inside)
    tl.store(queries + at, qa, members)
    tl.store(queries + DIM // 2 + at, qb, members)
    cached = ((slot.to(tl.int64) // 16 * KV_HEADS + head) * 16 + slot % 16) * DIM + at
    tl.store(keys + cached, ka, inside)
    tl.store(keys + cached + DIM // 2, kb, inside)
    tl.store(values + cached, va, inside)
    tl.store(values + cached + DIM // 2, vb, inside)


@triton.jit
def _attend(
    state: tl.tuple,
    queries: tl.tensor,
    cache: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    last_seen: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Adds positions [start, end) to a running softmax in base 2.

    Row r sees up to last_seen[r]. If that is None, it sees all, and the range is whole blocks.
    """
    peak, total, mixed = state
    keys, values, pages, head = cache
    dim = tl.arange(0, queries.shape[1])[None, :]
    for first in range(start, end, KEYS):
        position = first + tl.arange(0, KEYS)
        # What lies past the end may be another request's, and need not be finite.
        stored = position if last_seen is None else tl.minimum(position, end - 1)
        page = tl.load(pages + stored // 16).to(tl.int64)
        at = (((page * KV_HEADS + head) * 16 + stored % 16) * DIM)[:, None] + dim
        scores = tl.dot(queries, tl.trans(tl.load(keys + at, dim < DIM, other=0.0)))
        if last_seen is not None:
            scores = tl.where(position[None, :] <= last_seen[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, axis=1)
        block = tl.load(values + at, dim < DIM, other=0.0)
        mixed = tl.dot(weights.to(tl.float16), block, mixed * shrink[:, None])
        peak = new_peak
    return peak, total, mixed


@triton.jit
def _nothing_seen(ROWS: tl.constexpr, DIM_BLOCK: tl.constexpr) -> tl.tuple:
    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIM_BLOCK), tl.float32)


@triton.jit(do_not_specialize=["first_sequence"])
def _attend_to_prompts(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    scale: tl.tensor,
    token_starts: tl.tensor,
    out: tl.tensor,
    first_sequence: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head, sequence = tl.program_id(0), first_sequence + tl.program_id(2)
    # The blocks with the most to attend to start first.
    block = tl.num_programs(1) - 1 - tl.program_id(1)
    first = tl.load(token_starts + sequence) + block * ROWS
    count = tl.minimum(ROWS, tl.load(token_starts + sequence + 1) - first)
    if count > 0:
        row, dim = tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
        token = (first + row).to(tl.int64)[:, None]
        inside = (row[:, None] < count) & (dim < DIM)
        at = (token * (KV_HEADS * (GROUP + 2)) + head) * DIM + dim
        queries = (tl.load(qkv + at, inside, other=0.0) * scale).to(tl.float16)
        position = tl.load(positions + first)
        cache = keys, values, pages + tl.load(page_starts + sequence), head // GROUP
        edge = position // KEYS * KEYS
        state = _nothing_seen(ROWS, DIM_BLOCK)
        state = _attend(state, queries, cache, 0, edge, None, KV_HEADS, DIM, KEYS)
        _, total, mixed = _attend(
            state, queries, cache, edge, position + count, position + row, KV_HEADS, DIM, KEYS
        )
        tl.store(
            out + (token * (KV_HEADS * GROUP) + head) * DIM + dim, mixed / total[:, None], inside
        )


@triton.jit
def _split_length(length: tl.tensor, SPLITS: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(length, SPLITS * KEYS) * KEYS


@triton.jit
def _attend_to_splits(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    scale: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One token's query heads that share a cache head, over one split of its context."""
    head, token, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length = tl.load(positions + token) + 1
    cache = keys, values, pages + tl.load(page_starts + token), head
    start = split * _split_length(length, SPLITS, KEYS)
    if start < length:
        end = tl.minimum(length, start + _split_length(length, SPLITS, KEYS))
        member, dim = tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
        inside = (member[:, None] < GROUP) & (dim < DIM)
        at = (token * (KV_HEADS * (GROUP + 2)) + head * GROUP + member[:, None]) * DIM + dim
        queries = (tl.load(qkv + at, inside, other=0.0) * scale).to(tl.float16)
        last = tl.zeros((ROWS,), tl.int32) + (end - 1)
        peak, total, mixed = _attend(
            _nothing_seen(ROWS, DIM_BLOCK), queries, cache, start, end, last, KV_HEADS, DIM, KEYS
        )
        part = ((token * KV_HEADS + head) * GROUP + member) * SPLITS + split
        tl.store(parts + part[:, None] * DIM + dim, mixed / total[:, None], inside)
        tl.store(log_totals + part, peak + tl.log2(total), member < GROUP)


@triton.jit
def _join_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    token = tl.program_id(1)
    head = token * tl.num_programs(0) + tl.program_id(0)
    length = tl.load(positions + token) + 1
    split, dim = tl.arange(0, SPLITS)[:, None], tl.arange(0, DIM_BLOCK)
    used = split * _split_length(length, SPLITS, KEYS) < length
    logs = tl.load(log_totals + head * SPLITS + split, used, other=-float("inf"))
    at = (head * SPLITS + split) * DIM + dim[None, :]
    mixed = tl.load(parts + at, used & (dim[None, :] < DIM), other=0.0)
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(out + head * DIM + dim, tl.sum(mixed * weights, axis=0) / tl.sum(weights), dim < DIM)


def attention(layer: AttentionLayer, batch: Batch, qkv: torch.Tensor) -> torch.Tensor:
    group, dim = layer.query_heads // layer.kv_heads, layer.head_dim
    group_block, dim_block = triton.next_power_of_2(group), triton.next_power_of_2(dim)
    norms = [norm.weight if norm else None for norm in (layer.query_norm, layer.key_norm)]
    epsilon = float(layer.query_norm.epsilon) if layer.query_norm else 0.0
    _rotate_and_store[batch.tokens, layer.kv_heads](
        *(qkv, layer.keys, layer.values, layer.angles, *norms, batch.positions, batch.slots),
        *(epsilon, layer.kv_heads, group, dim, group_block, dim_block),
    )
    out = qkv.new_empty(batch.tokens, layer.query_heads * dim)
    inputs = (qkv, layer.keys, layer.values, batch.positions, batch.page_starts, batch.pages)
    scale, shape = layer.scale / math.log(2), (layer.kv_heads, group, dim, dim_block)
    # Sized for the 100 KB of shared memory that consumer cards have.
    keys, rows = (64, 128) if dim_block <= 128 else (32, 64)
    if singles := batch.single_token_sequences:
        parts = qkv.new_empty(singles, layer.query_heads, _SPLITS, dim)
        log_totals = qkv.new_empty(singles, layer.query_heads, _SPLITS)
        _attend_to_splits[layer.kv_heads, singles, _SPLITS](
            *inputs, scale, parts, log_totals, *shape, max(16, group_block), _SPLITS, keys
        )
        _join_splits[layer.query_heads, singles](
            parts, log_totals, batch.positions, out, dim, dim_block, _SPLITS, keys
        )
    if prompts := batch.sequences - singles:
        _attend_to_prompts[layer.query_heads, triton.cdiv(batch.longest_run, rows), prompts](
            *inputs, scale, batch.token_starts, out, singles, *shape, rows, keys, num_warps=8
        )
    return out
