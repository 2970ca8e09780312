"""Absorbed latent attention over a paged cache of [page][16 tokens] vectors.

All heads read the same cached vectors, so the rows of a tile are heads of one token. With a
selection they read only the chosen vectors. The rotated part may be 0 wide.
"""

import itertools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu.attention.kv_pages import load_vectors, store_vector
from ktserve.kernels.gpu.attention.mla_prefill import attend_to_prompt
from ktserve.kernels.gpu.attention.rotation import normalise_and_rotate
from ktserve.kernels.gpu.attention.selection import (
    count_skipped,
    listed_slots,
    sparsity_constants,
)
from ktserve.kernels.gpu.attention.shared_memory import has_large_shared_memory
from ktserve.kernels.gpu.attention.softmax import (
    Splits,
    add_to_softmax,
    count_splits,
    nothing_seen,
    split_length,
)
from ktserve.kernels.gpu.gemm.linear import linear_by_heads
from ktserve.kernels.gpu.launch import StartsEarly, await_inputs
from ktserve.kernels.layers import LatentLayer
from ktserve.kernels.selection import Selection
from ktserve.kernels.sizes import LATENT_TOKENS

_MOST_SPLITS = 32


@StartsEarly
@triton.jit
def _store_latents(
    latents: tl.tensor,
    cache: tl.tensor,
    angles: tl.tensor,
    weight: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    epsilon: tl.tensor,
    STRIDE: tl.constexpr,
    RANK: tl.constexpr,
    ROTATED: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    latents += token * STRIDE
    slot = tl.load(slots + token).to(tl.int64)
    at = tl.arange(0, RANK)[None, :]
    await_inputs()
    x = tl.load(latents + at)
    x *= tl.rsqrt(tl.sum(x * x) / RANK + epsilon) * tl.load(weight + at)
    store_vector(cache, slot, x, 0, RANK + ROTATED, BITS)
    if ROTATED:
        turning = tl.arange(0, ROTATED)[None, :]
        angles += tl.load(positions + token) * ROTATED
        turned = normalise_and_rotate(
            latents + RANK, turning < ROTATED, None, epsilon, angles, turning, ROTATED, ROTATED
        )
        store_vector(cache, slot, turned, RANK, RANK + ROTATED, BITS)


@StartsEarly
@triton.jit(do_not_specialize=["first_token"])
def _attend_to_latents(
    absorbed: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    first_pages: tl.tensor,
    pages: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    lasts: tl.tensor,
    scale: tl.tensor,
    first_token: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    RANK: tl.constexpr,
    ROTATED: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    chosen: tl.tensor = None,
    TOP_K: tl.constexpr = 0,
    SPAN: tl.constexpr = 1,
    RECENT: tl.constexpr = 0,
) -> None:
    """`absorbed` and the outputs start at `first_token`, and the other tensors at token 0.

    The outputs are a `Splits`, or `parts` alone. With `chosen`, only the tokens seen are split.
    """
    local, split, splits = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    token = first_token + local
    length = tl.load(positions + token) + 1
    await_inputs()
    seen = length
    if chosen is not None:
        seen -= count_skipped(length, TOP_K, SPAN, RECENT)
        chosen += token * TOP_K
    if lasts is not None:
        tl.store(lasts + local, seen - 1, (tl.program_id(0) == 0) & (split == 0))
    start = split * split_length(seen, splits, KEYS)
    if start < seen:
        end = tl.minimum(seen, start + split_length(seen, splits, KEYS))
        head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        real = head[:, None] < HEADS
        dim = tl.arange(0, RANK)[None, :]
        plain = tl.load(absorbed + (local * HEADS + head[:, None]) * RANK + dim, real, other=0.0)
        if ROTATED:
            turning = tl.arange(0, ROTATED)[None, :]
            own = queries + token * STRIDE + head[:, None] * (PLAIN + ROTATED) + PLAIN
            angles += (length - 1) * ROTATED
            turned = normalise_and_rotate(own, real, None, 0.0, angles, turning, ROTATED, ROTATED)
        plain = (plain * scale).to(tl.float16)
        if ROTATED:
            turned = (turned * scale).to(tl.float16)
        pages += tl.load(first_pages + token)
        state = nothing_seen(ROWS, RANK)
        listing = length - seen, pages, end
        upcoming = listed_slots(chosen, listing, start, KEYS, TOP_K, SPAN)
        for first in range(start, end, KEYS):
            listed, slot = first + tl.arange(0, KEYS), upcoming.to(tl.int64)
            upcoming = listed_slots(chosen, listing, first + KEYS, KEYS, TOP_K, SPAN)
            latents = load_vectors(cache, slot, dim, RANK + ROTATED, BITS)
            if ROTATED:
                keys = load_vectors(cache, slot, RANK + turning, RANK + ROTATED, BITS)
                scores = tl.dot(turned, tl.trans(keys))
                scores = tl.dot(plain, tl.trans(latents), scores)
            else:
                scores = tl.dot(plain, tl.trans(latents))
            scores = tl.where(listed[None, :] < end, scores, -float("inf"))
            state = add_to_softmax(state, scores, latents)
        peak, total, mixed = state
        part = (local * HEADS + head) * splits + split
        tl.store(parts + part[:, None] * RANK + dim, mixed / total[:, None], real)
        if log_totals is not None:
            tl.store(log_totals + part, peak + tl.log2(total), head < HEADS)


def latent_tiles(heads: int, decoding: bool, bits: int) -> dict[str, Any]:
    roomy = has_large_shared_memory() and bits == 16 and not decoding
    most, keys = (64, 64) if roomy else (32 if bits == 16 else 16, 32)
    rows = min(most, max(16, triton.next_power_of_2(heads)))
    return {"ROWS": rows, "KEYS": keys, "num_warps": 8, "num_stages": 2 if bits == 16 else 1}


def latent_attention(
    layer: LatentLayer,
    batch: Batch,
    queries: torch.Tensor,
    latents: torch.Tensor,
    selection: Selection | None = None,
) -> torch.Tensor:
    heads, plain = layer.heads, layer.key_up.shape.columns
    rank, rotated = layer.value_up.shape.columns, layer.angles.shape[1]
    _store_latents[(batch.tokens,)](
        *(latents, layer.keys.data, layer.angles, layer.norm.weight, batch.positions, batch.slots),
        *(float(layer.norm.epsilon), latents.stride(0), rank, rotated, layer.keys.bits),
    )
    out = queries.new_empty(batch.tokens, heads, layer.value_up.shape.rows // heads)
    by_head = queries.unflatten(1, (heads, plain + rotated))

    def attend(first: int, end: int, first_pages: torch.Tensor, decoding: bool) -> None:
        count, options = end - first, latent_tiles(heads, decoding, layer.keys.bits)
        mixed = absorbed = out.new_empty(count, heads, rank)
        linear_by_heads(layer.key_up, by_head[first:end, :, :plain], absorbed)
        tiles = triton.cdiv(heads, options["ROWS"])
        splits = count_splits(count * tiles, _MOST_SPLITS) if decoding else 1
        # A program has read its queries before it writes, so one split needs no memory of its own.
        parts = Splits.new(out, count, heads, splits, rank) if decoding else None
        if selection:
            options |= {"chosen": selection.chosen, **sparsity_constants(selection.sparsity)}
        _attend_to_latents[tiles, count, splits](
            *(absorbed, queries, layer.keys.data, layer.angles, batch.positions, first_pages),
            *(batch.pages, *(parts or (mixed, None, None)), layer.scale / math.log(2), first),
            *(queries.stride(0), heads, plain, rank, rotated, layer.keys.bits),
            **options,
        )
        if parts:
            parts.join(options["KEYS"], mixed)
        linear_by_heads(layer.value_up, mixed, out[first:end])

    if singles := batch.single_token_sequences:
        attend(0, singles, batch.page_starts, decoding=True)
    if singles == batch.tokens:
        return out.flatten(1)
    first_pages = batch.first_pages()
    # Queries that each see other tokens cannot share an expansion.
    fewest = layer.fewest_expanded if rotated and not selection else math.inf
    starts = list(itertools.accumulate(map(len, batch.spans), initial=0))
    for is_long, group in itertools.groupby(
        range(singles, batch.sequences), lambda s: len(batch.spans[s]) >= fewest
    ):
        sequences = list(group)
        if is_long:
            for sequence in sequences:
                attend_to_prompt(layer, batch, sequence, starts[sequence], queries, out)
        else:
            end = starts[sequences[-1] + 1]
            for first in range(starts[sequences[0]], end, LATENT_TOKENS):
                attend(first, min(first + LATENT_TOKENS, end), first_pages, decoding=False)
    return out.flatten(1)
