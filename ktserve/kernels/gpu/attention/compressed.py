"""Attention to a window and to compressed entries. kernels/compressed.py gives the formulas.

All heads read the same cached vectors, so the rows of a tile are heads of one token.
"""

import math

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.compressed import CompressedLayer
from ktserve.kernels.gpu.attention.compressor import first_pages, rotated
from ktserve.kernels.gpu.attention.kv_pages import load_vectors, store_vector
from ktserve.kernels.gpu.attention.mla import latent_tiles
from ktserve.kernels.gpu.attention.softmax import (
    LOG2_E,
    Splits,
    add_to_softmax,
    count_splits,
    nothing_seen,
    split_length,
)
from ktserve.kernels.gpu.gemm.linear import linear_by_heads
from ktserve.kernels.gpu.launch import StartsEarly, await_inputs

_MOST_SPLITS = 16


@StartsEarly
@triton.jit
def _store_keys(
    keys: tl.tensor,
    cache: tl.tensor,
    angles: tl.tensor,
    weight: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    epsilon: tl.tensor,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    token, dim = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)[None, :]
    await_inputs()
    x = tl.load(keys + token * STRIDE + dim)
    x *= tl.rsqrt(tl.sum(x * x) / DIM + epsilon) * tl.load(weight + dim)
    x = rotated(x, angles + tl.load(positions + token) * ROTATED, ROTATED, 1)
    store_vector(cache, tl.load(slots + token).to(tl.int64), x, 0, DIM, BITS)


@triton.jit
def _indices(
    pages: tl.tensor,
    listed: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    SPAN: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Where KEYS vectors are cached, as a column. The range may be empty."""
    # What lies past the end may be another request's, and need not be finite.
    number = tl.minimum(first + tl.arange(0, KEYS)[:, None], end - 1)
    exists = number >= 0
    if listed is not None:
        number = tl.load(listed + number, exists, other=0)
    last = number * SPAN + SPAN - 1
    return (
        tl.load(pages + (last >> 4), exists, other=0) * ((15 + SPAN) // SPAN) + (last & 15) // SPAN
    )


@triton.jit
def _attend_to_range(
    state: tl.tuple,
    queries: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    listed: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    SPAN: tl.constexpr,
    KEYS: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tuple:
    """Adds vectors [start, end) of SPAN tokens each, or those that `listed` has at those places."""
    dim = tl.arange(0, queries.shape[1])[None, :]
    upcoming = _indices(pages, listed, start, end, SPAN, KEYS)
    for first in range(start, end, KEYS):
        place, index = first + tl.arange(0, KEYS), upcoming.to(tl.int64)
        upcoming = _indices(pages, listed, first + KEYS, end, SPAN, KEYS)
        vectors = load_vectors(cache, index, dim, queries.shape[1], BITS)
        scores = tl.where(place[None, :] < end, tl.dot(queries, tl.trans(vectors)), -float("inf"))
        state = add_to_softmax(state, scores, vectors)
    return state


@StartsEarly
@triton.jit(do_not_specialize=["first_token"])
def _attend_to_window_and_entries(
    queries: tl.tensor,
    keys: tl.tensor,
    entries: tl.tensor,
    chosen: tl.tensor,
    angles: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    first_key_pages: tl.tensor,
    first_entry_pages: tl.tensor,
    pages: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    lasts: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    first_token: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    TOP_K: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Splits share out one list: the window, then the entries. `lasts` gets its last place.

    With several splits, the sink is left to their join.
    """
    token = first_token + tl.program_id(0).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    length = tl.load(positions + token) + 1
    await_inputs()
    near = tl.minimum(length, WINDOW)
    count = near
    if chosen is not None:
        count += tl.minimum(length // SPAN, TOP_K)
        chosen += token * TOP_K
    elif entries is not None:
        count += length // SPAN
    if log_totals is not None:
        tl.store(lasts + token, count - 1, (split == 0) & (tl.program_id(1) == 0))
    start = split * split_length(count, splits, KEYS)
    if start < count:
        end = tl.minimum(count, start + split_length(count, splits, KEYS))
        head, dim = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
        row, real = token * HEADS + head, head < HEADS
        turn = angles + (length - 1) * ROTATED
        x = tl.load(queries + row[:, None] * DIM + dim, real[:, None], other=0.0)
        x *= scale * tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / DIM + epsilon)
        heads = rotated(x, turn, ROTATED, 1).to(tl.float16)
        state = _attend_to_range(
            state=nothing_seen(ROWS, DIM),
            queries=heads,
            cache=keys,
            pages=pages + tl.load(first_key_pages + token),
            listed=None,
            start=length - near + start,
            end=length - near + tl.minimum(end, near),
            SPAN=1,
            KEYS=KEYS,
            BITS=BITS,
        )
        if entries is not None:
            state = _attend_to_range(
                state=state,
                queries=heads,
                cache=entries,
                pages=pages + tl.load(first_entry_pages + token),
                listed=chosen,
                start=tl.maximum(start - near, 0),
                end=end - near,
                SPAN=SPAN,
                KEYS=KEYS,
                BITS=BITS,
            )
        peak, total, mixed = state
        part = row * splits + split
        if log_totals is not None:
            tl.store(log_totals + part, peak + tl.log2(total), real)
        else:
            total += tl.exp2(tl.load(sinks + head, real, other=0.0) * LOG2_E - peak)
        mixed = rotated(mixed / total[:, None], turn, ROTATED, -1)
        tl.store(parts + part[:, None] * DIM + dim, mixed, real[:, None])


def _attend(
    layer: CompressedLayer,
    batch: Batch,
    queries: torch.Tensor,
    chosen: torch.Tensor | None,
    tokens: range,
    decoding: bool,
) -> None:
    """Replaces the queries of `tokens` by their mixes. Those that are decoding start at 0."""
    heads, dim, bits, compressor = layer.heads, layer.keys.width, layer.keys.bits, layer.compressor
    tiles = latent_tiles(heads, decoding, bits)
    blocks = triton.cdiv(heads, tiles["ROWS"])
    count = count_splits(len(tokens) * blocks, _MOST_SPLITS) if decoding else 1
    # A program has read its queries before it writes, so one split needs no memory of its own.
    splits = Splits.new(queries, len(tokens), heads, count, dim) if decoding else None
    parts, log_totals, lasts = splits or (queries, None, None)
    _attend_to_window_and_entries[len(tokens), blocks, count](
        queries=queries,
        keys=layer.keys.data,
        entries=compressor.entries.data if compressor else None,
        chosen=chosen,
        angles=layer.angles,
        sinks=layer.sinks,
        positions=batch.positions,
        first_key_pages=first_pages(batch.for_group(layer.group)),
        first_entry_pages=first_pages(batch),
        pages=batch.pages,
        parts=parts,
        log_totals=log_totals,
        lasts=lasts,
        scale=layer.scale / math.log(2),
        epsilon=float(layer.query_epsilon),
        first_token=tokens.start,
        HEADS=heads,
        DIM=dim,
        ROTATED=layer.angles.shape[1],
        WINDOW=layer.window,
        SPAN=compressor.span if compressor else 1,
        TOP_K=0 if chosen is None else chosen.shape[-1],
        BITS=bits,
        **tiles,
    )
    if splits:
        splits.join(tiles["KEYS"], queries, sinks=layer.sinks)


def compressed_attention(
    layer: CompressedLayer,
    batch: Batch,
    queries: torch.Tensor,
    keys: torch.Tensor,
    chosen: torch.Tensor | None,
) -> torch.Tensor:
    _store_keys[(batch.tokens,)](
        keys=keys,
        cache=layer.keys.data,
        angles=layer.angles,
        weight=layer.key_norm.weight,
        positions=batch.positions,
        slots=batch.for_group(layer.group).slots,
        epsilon=float(layer.key_norm.epsilon),
        STRIDE=keys.stride(0),
        DIM=layer.keys.width,
        ROTATED=layer.angles.shape[1],
        BITS=layer.keys.bits,
    )
    if singles := batch.single_token_sequences:
        _attend(layer, batch, queries, chosen, range(singles), decoding=True)
    if singles < batch.tokens:
        _attend(layer, batch, queries, chosen, range(singles, batch.tokens), decoding=False)
    groups = layer.output_groups
    out = queries.new_empty(batch.tokens, groups, layer.output.shape.rows // groups)
    linear_by_heads(layer.output, queries.view(batch.tokens, groups, -1), out)
    return out.flatten(1)
