"""Grouped-query attention over a paged cache of [page][head][16 tokens] vectors."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu.attention.kv_pages import load_vectors
from ktserve.kernels.gpu.attention.rotation import head_shape, query_at, rotate_and_store
from ktserve.kernels.gpu.attention.shared_memory import has_large_shared_memory
from ktserve.kernels.gpu.attention.softmax import (
    LOG2_E,
    Splits,
    add_to_softmax,
    count_splits,
    nothing_seen,
    split_length,
)
from ktserve.kernels.gpu.launch import StartsEarly, await_inputs
from ktserve.kernels.gpu.rowwise import sigmoid
from ktserve.kernels.layers import AttentionLayer


@triton.jit
def _pages_of(pages: tl.tensor, position: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(pages + (tl.maximum(tl.minimum(position, end - 1), 0) >> 4))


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
    BITS: tl.constexpr,
    AHEAD: tl.constexpr,
    WINDOW: tl.constexpr = 0,
    own: tl.tensor = None,
) -> tl.tuple:
    """Adds positions [start, end) to a running softmax.

    Row r sees up to last_seen[r]. If that is None, it sees all, and the range is whole blocks.
    A window reaches back from the row's `own` position.
    """
    keys, values, pages, head = cache
    dim = tl.arange(0, queries.shape[1])[None, :]
    # Pages are looked up a block ahead: Triton only pipelines a gather behind more stages than fit.
    if AHEAD:
        upcoming = _pages_of(pages, start + tl.arange(0, KEYS)[:, None], end)
    for first in range(start, end, KEYS):
        position = first + tl.arange(0, KEYS)
        # What lies past the end may be another request's, and need not be finite.
        stored = position if last_seen is None else tl.minimum(position, end - 1)
        if AHEAD:
            page, upcoming = upcoming, _pages_of(pages, position[:, None] + KEYS, end)
        else:
            page = tl.load(pages + (stored >> 4))[:, None]
        at = (page.to(tl.int64) * KV_HEADS + head) * 16 + (stored & 15)[:, None]
        scores = tl.dot(queries, tl.trans(load_vectors(keys, at, dim, DIM, BITS)))
        # Finite, as a row may see none of a block. Its first real score wipes these out.
        if last_seen is not None:
            scores = tl.where(position[None, :] <= last_seen[:, None], scores, -1e30)
        if WINDOW:
            scores = tl.where(position[None, :] > own[:, None] - WINDOW, scores, -1e30)
        state = add_to_softmax(state, scores, load_vectors(values, at, dim, DIM, BITS))
    return state


@triton.jit(do_not_specialize=["first_sequence"])
def _attend_to_prompts(
    rotated: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    gates: tl.tensor,
    sinks: tl.tensor,
    token_starts: tl.tensor,
    out: tl.tensor,
    first_sequence: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    AHEAD: tl.constexpr,
    last_seen: tl.tensor,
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
        at = (token * (KV_HEADS * GROUP) + head) * DIM + dim
        queries = tl.load(rotated + at, inside, other=0.0)
        position = tl.load(positions + first)
        cache = keys, values, pages + tl.load(page_starts + sequence), head // GROUP
        state = nothing_seen(ROWS, DIM_BLOCK)
        if WINDOW:
            edge = tl.maximum(position + 1 - WINDOW, 0)
        else:
            edge = position // KEYS * KEYS
            state = _attend(state, queries, cache, 0, edge, None, KV_HEADS, DIM, KEYS, BITS, AHEAD)
        end, own = position + count, position + row
        last = own
        if last_seen is not None:
            given = tl.load(last_seen + first + row, row < count, other=0)
            end, last = tl.max(given) + 1, tl.maximum(given, own)
        peak, total, mixed = _attend(
            state, queries, cache, edge, end, last, KV_HEADS, DIM, KEYS, BITS, AHEAD, WINDOW, own
        )
        if sinks is not None:
            total += tl.exp2(tl.load(sinks + head) * LOG2_E - peak)
        mixed /= total[:, None]
        if gates is not None:
            gate = gates + query_at(token, head, KV_HEADS, GROUP, DIM, 1) + dim
            mixed *= sigmoid(tl.load(gate, inside, other=0.0))
        tl.store(out + at, mixed, inside)


@triton.jit
def _run_at(token: tl.tensor, batch: tl.tuple, tokens: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    """How many single tokens from this one on follow each other in one text, as drafts do.

    Runs are cut at every multiple of MOST. It is 0 for a token in an earlier one's run.
    """
    positions, slots, page_starts, pages = batch
    step = tl.arange(0, 64)
    later = token + step
    may_follow = (later % MOST != 0) & (later < tokens)
    before = tl.load(positions + later - 1, may_follow, other=0)
    may_follow &= tl.load(positions + later, may_follow, other=0) == before + 1
    page = tl.load(
        pages + tl.load(page_starts + later, may_follow, other=0) + before // 16, may_follow
    )
    follows = may_follow & (page == tl.load(slots + later - 1, may_follow, other=0) // 16)
    return tl.min(tl.where(follows == (step == 0), step, MOST))


@StartsEarly
@triton.jit
def _attend_to_splits(
    rotated: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    slots: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    lasts: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """A run of tokens' query heads that share a cache head, over one split of their context."""
    first, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position, splits = tl.load(positions + first), tl.num_programs(2)
    batch = positions, slots, page_starts, pages
    count = _run_at(first, batch, tl.num_programs(0), ROWS // GROUP)
    oldest = tl.maximum(position + 1 - WINDOW, 0) if WINDOW else 0
    seen = position + count - oldest
    start = oldest + split * split_length(seen, splits, KEYS)
    if (count > 0) & (start < position + count):
        end = tl.minimum(position + count, start + split_length(seen, splits, KEYS))
        cache = keys, values, pages + tl.load(page_starts + first + count - 1), head
        step, member = tl.arange(0, ROWS) // GROUP, tl.arange(0, ROWS) % GROUP
        row, dim = (
            ((first + step) * KV_HEADS + head) * GROUP + member,
            tl.arange(0, DIM_BLOCK)[None, :],
        )
        inside, own = (step[:, None] < count) & (dim < DIM), position + step
        await_inputs()
        queries = tl.load(rotated + row[:, None] * DIM + dim, inside, other=0.0)
        state, last = nothing_seen(ROWS, DIM_BLOCK), tl.minimum(own, end - 1)
        peak, total, mixed = _attend(
            state, queries, cache, start, end, last, KV_HEADS, DIM, KEYS, BITS, AHEAD, WINDOW, own
        )
        part = row * splits + split
        tl.store(parts + part[:, None] * DIM + dim, mixed / total[:, None], inside)
        tl.store(log_totals + part, peak + tl.log2(total), step < count)
        tl.store(lasts + first + step, seen - 1, (step < count) & (member + head + split == 0))


def _options(rows: int, keys: int, warps: int, stages: int, ahead: bool = True) -> dict[str, Any]:
    return {"ROWS": rows, "KEYS": keys, "num_warps": warps, "num_stages": stages, "AHEAD": ahead}


def _small_tiles(width: int, bits: int) -> tuple[int, int, int]:
    """The rows, keys and stages that fit in 99 KB of shared memory."""
    rows, keys = (128, 64) if width <= 128 else (64, 32) if width <= 256 else (32, 16)
    return rows, keys, 1 if bits < 16 else 3 if width <= 64 else 2


def _prompt_tiles(width: int, bits: int) -> dict[str, Any]:
    if has_large_shared_memory() and bits == 16 and width <= 256:
        return _options(128, 64, 8, 3, ahead=width < 256)
    rows, keys, stages = _small_tiles(width, bits)
    return _options(rows, keys, 8, stages)


def _split_tiles(width: int, bits: int, group: int) -> dict[str, Any]:
    _, keys, stages = _small_tiles(width, bits)
    if has_large_shared_memory() and bits == 16:
        stages = 3
    return _options(
        max(32 if width <= 256 else 16, triton.next_power_of_2(group)),
        keys,
        4 if width <= 256 else 8,
        stages,
    )


def attention(layer: AttentionLayer, batch: Batch, qkv: torch.Tensor) -> torch.Tensor:
    queries = rotate_and_store(layer, batch, qkv, layer.scale / math.log(2))
    _, group, dim, _, width = head_shape(layer)
    out = qkv.new_empty(batch.tokens, layer.query_heads * dim)
    if batch.keys_only:
        return out
    inputs = (queries, layer.keys.data, layer.values.data, batch.positions, batch.page_starts)
    bits, gates = layer.keys.bits, qkv[:, dim:] if layer.gated else None
    sizes = {"KV_HEADS": layer.kv_heads, "GROUP": group, "DIM": dim, "DIM_BLOCK": width}
    sizes |= {"WINDOW": layer.window, "BITS": bits}
    if singles := batch.single_token_sequences:
        splits, tiles = count_splits(singles * layer.kv_heads, 64), _split_tiles(width, bits, group)
        outputs = Splits.new(qkv, singles, layer.query_heads, splits, dim)
        _attend_to_splits[singles, layer.kv_heads, splits](
            *inputs, batch.pages, batch.slots, *outputs, **sizes, **tiles
        )
        outputs.join(tiles["KEYS"], out, gates, layer.sinks)
    if prompts := batch.sequences - singles:
        last_seen, tiles = batch.last_seen if layer.window else None, _prompt_tiles(width, bits)
        blocks = triton.cdiv(batch.longest_run, tiles["ROWS"])
        _attend_to_prompts[layer.query_heads, blocks, prompts](
            *(*inputs, batch.pages, gates, layer.sinks, batch.token_starts, out, singles),
            **sizes,
            last_seen=None if last_seen is None else last_seen.to(qkv.device),
            **tiles,
        )
    return out
