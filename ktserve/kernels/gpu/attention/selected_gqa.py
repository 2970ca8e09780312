"""Grouped-query attention over the tokens that an indexer chose, in gqa.py's cache.

Each token has a list of its own, so a tile's rows are the heads of one token, in a prompt too.
"""

import math

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu.attention.kv_pages import load_vectors
from ktserve.kernels.gpu.attention.rotation import rotate_and_store
from ktserve.kernels.gpu.attention.selection import (
    count_skipped,
    listed_slots,
    sparsity_constants,
)
from ktserve.kernels.gpu.attention.softmax import (
    Splits,
    add_to_softmax,
    count_splits,
    nothing_seen,
    split_length,
)
from ktserve.kernels.gpu.launch import StartsEarly, await_inputs
from ktserve.kernels.gpu.rowwise import sigmoid
from ktserve.kernels.layers import AttentionLayer
from ktserve.kernels.selection import Selection

_MOST_SPLITS = 32


@StartsEarly
@triton.jit(do_not_specialize=["first_token"])
def _attend_to_selected(
    rotated: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    chosen: tl.tensor,
    positions: tl.tensor,
    first_pages: tl.tensor,
    pages: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    lasts: tl.tensor,
    first_token: tl.tensor,
    STRIDE: tl.constexpr,
    LISTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SPAN: tl.constexpr,
    RECENT: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    GATED: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """With one split, `parts` is the output. Otherwise the three outputs are a `Splits`."""
    token = first_token + tl.program_id(0).to(tl.int64)
    head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    length = tl.load(positions + token) + 1
    skipped = count_skipped(length, TOP_K, SPAN, RECENT)
    seen = length - skipped
    start = split * split_length(seen, splits, KEYS)
    if start < seen:
        end = tl.minimum(seen, start + split_length(seen, splits, KEYS))
        member, dim = tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
        inside = (member[:, None] < GROUP) & (dim < DIM)
        own = qkv + token * STRIDE + (head * GROUP + member[:, None]) * (DIM * (1 + GATED)) + dim
        await_inputs()
        row = (token * KV_HEADS + head) * GROUP + member
        queries = tl.load(rotated + row[:, None] * DIM + dim, inside, other=0.0)
        chosen += (token * LISTS + head % LISTS) * TOP_K
        pages += tl.load(first_pages + token)
        state = nothing_seen(ROWS, DIM_BLOCK)
        upcoming = listed_slots(chosen, (skipped, pages, end), start, KEYS, TOP_K, SPAN)
        for first in range(start, end, KEYS):
            listed, slot = first + tl.arange(0, KEYS), upcoming
            upcoming = listed_slots(chosen, (skipped, pages, end), first + KEYS, KEYS, TOP_K, SPAN)
            at = ((slot >> 4).to(tl.int64) * KV_HEADS + head) * 16 + (slot & 15)
            scores = tl.dot(queries, tl.trans(load_vectors(keys, at, dim, DIM, BITS)))
            scores = tl.where(listed[None, :] < end, scores, -float("inf"))
            state = add_to_softmax(state, scores, load_vectors(values, at, dim, DIM, BITS))
        peak, total, mixed = state
        mixed /= total[:, None]
        part = row * splits + split
        if log_totals is not None:
            tl.store(log_totals + part, peak + tl.log2(total), member < GROUP)
            tl.store(lasts + token, seen - 1, (head == 0) & (split == 0))
        elif GATED:
            mixed *= sigmoid(tl.load(own + DIM, inside, other=0.0))
        tl.store(parts + part[:, None] * DIM + dim, mixed, inside)


def selected_attention(
    layer: AttentionLayer, batch: Batch, qkv: torch.Tensor, selection: Selection
) -> torch.Tensor:
    queries = rotate_and_store(layer, batch, qkv, layer.scale / math.log(2))
    heads, dim, bits = layer.query_heads, layer.head_dim, layer.keys.bits
    group, singles = heads // layer.kv_heads, batch.single_token_sequences
    out = qkv.new_empty(batch.tokens, heads * dim)
    shape = {
        "KV_HEADS": layer.kv_heads,
        "GROUP": group,
        "DIM": dim,
        "GATED": int(layer.gated),
        "DIM_BLOCK": triton.next_power_of_2(dim),
        "KEYS": 64 if dim <= 128 else 32,
    }

    def attend(tokens: range, first_pages: torch.Tensor, splits: Splits | None) -> None:
        parts, log_totals, lasts = splits or (out, None, None)
        _attend_to_selected[len(tokens), layer.kv_heads, parts.shape[2] if splits else 1](
            rotated=queries,
            qkv=qkv,
            keys=layer.keys.data,
            values=layer.values.data,
            chosen=selection.chosen,
            positions=batch.positions,
            first_pages=first_pages,
            pages=batch.pages,
            parts=parts,
            log_totals=log_totals,
            lasts=lasts,
            first_token=tokens.start,
            STRIDE=qkv.stride(0),
            LISTS=selection.chosen.shape[1],
            **sparsity_constants(selection.sparsity),
            BITS=bits,
            ROWS=max(16, triton.next_power_of_2(group)),
            **shape,
            num_warps=4 if splits or bits < 16 or group > 16 else 2,
            num_stages=2 if bits == 16 else 1,
        )

    if singles:
        count = count_splits(singles * layer.kv_heads, _MOST_SPLITS)
        splits = Splits.new(qkv, singles, heads, count, dim)
        attend(range(singles), batch.page_starts, splits)
        splits.join(shape["KEYS"], out, qkv[:, dim:] if layer.gated else None)
    if singles < batch.tokens:
        attend(range(singles, batch.tokens), batch.first_pages(), None)
    return out
