"""Scores each token's candidates and chooses the best, as kernels/selection.py defines them.

Shapes follow the longest context, and the work follows each token's own position.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu.launch import StartsEarly, await_inputs
from ktserve.kernels.selection import Selector, Sparsity, score_room

# Enough programs to fill a GPU, which few tokens reach by sharing out their keys.
_PROGRAMS = 512
_PROMPT_ROWS, _KEYS = 64, 64
_MOST_RANKED = 8192


@triton.jit
def _candidates(length: tl.tensor, SPAN: tl.constexpr, RECENT: tl.constexpr) -> tl.tensor:
    return tl.maximum(length - RECENT, 0) // SPAN


@triton.jit
def count_skipped(
    length: tl.tensor, TOP_K: tl.constexpr, SPAN: tl.constexpr, RECENT: tl.constexpr
) -> tl.tensor:
    """How many of `length` tokens the last one does not see."""
    return tl.maximum(_candidates(length, SPAN, RECENT) - TOP_K, 0) * SPAN


@triton.jit
def listed_slots(
    chosen: tl.tensor,
    seen: tl.tuple,
    first: tl.tensor,
    KEYS: tl.constexpr,
    TOP_K: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """The slots of KEYS tokens, as a column. `first` and `end` count through the tokens that are
    seen, of which the last is repeated. `chosen` points to the query's list, or is None."""
    skipped, pages, end = seen
    position = tl.minimum(first + tl.arange(0, KEYS)[:, None], end - 1)
    if chosen is not None:
        is_chosen = position < tl.where(skipped > 0, TOP_K * SPAN, 0)
        candidate = tl.load(chosen + position // SPAN, is_chosen, other=0)
        position = tl.where(is_chosen, candidate * SPAN + position % SPAN, position + skipped)
    return tl.load(pages + (position >> 4)) * 16 + (position & 15)


@triton.jit
def _key_indices(
    pages: tl.tensor, first: tl.tensor, end: tl.tensor, PER_PAGE: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    key = tl.minimum(first + tl.arange(0, KEYS)[:, None], end - 1)
    return tl.load(pages + key // PER_PAGE) * PER_PAGE + key % PER_PAGE


@StartsEarly
@triton.jit(do_not_specialize=["first_token", "tokens", "sequence", "score_stride"])
def _score(
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    scores: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    sequence: tl.tensor,
    score_stride: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    POOLED: tl.constexpr,
    BY_HEAD: tl.constexpr,
    TOP_K: tl.constexpr,
    SPAN: tl.constexpr,
    RECENT: tl.constexpr,
    DECODING: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A tile's rows are the heads of some tokens of one sequence. `scores` starts at `first_token`.

    Each token gets as many scores as the tile's last one. With BY_HEAD, KEYS is SPAN.
    """
    await_inputs()
    first = tl.program_id(0) * TOKEN_BLOCK
    last = tl.minimum(first + TOKEN_BLOCK, tokens) - 1
    candidates = _candidates(tl.load(positions + first_token + last) + 1, SPAN, RECENT)
    PER_PAGE: tl.constexpr = 16 // POOLED
    end = candidates * (SPAN // POOLED)
    if (candidates > TOP_K) & (tl.program_id(1) * KEYS < end):
        pages += tl.load(page_starts + (first_token + first if DECODING else sequence))
        row, dim = tl.arange(0, TOKEN_BLOCK * HEAD_BLOCK), tl.arange(0, DIM)[None, :]
        local, head = (first + row // HEAD_BLOCK).to(tl.int64), row % HEAD_BLOCK
        real, token = (local < tokens) & (head < HEADS), first_token + local
        own = queries + token * QUERY_STRIDE + head * DIM
        tile = tl.load(own[:, None] + dim, real[:, None], other=0.0).to(tl.float16)
        if weights is not None:
            weight = tl.load(weights + token * WEIGHT_STRIDE + head, real, other=0.0)[:, None]
        step = tl.num_programs(1) * KEYS
        upcoming = _key_indices(pages, tl.program_id(1) * KEYS, end, PER_PAGE, KEYS)
        for start in range(tl.program_id(1) * KEYS, end, step):
            key, at = start + tl.arange(0, KEYS), upcoming.to(tl.int64)
            upcoming = _key_indices(pages, start + step, end, PER_PAGE, KEYS)
            dots = tl.dot(tile, tl.trans(tl.load(keys + at * DIM + dim)))
            if BY_HEAD:
                to = scores + (local * HEADS + head) * score_stride + start // KEYS
                tl.store(to, tl.max(dots, axis=1), real)
            else:
                dots = tl.maximum(dots, 0.0)
                if weights is not None:
                    dots *= weight
                sums = tl.sum(tl.reshape(dots, (TOKEN_BLOCK, HEAD_BLOCK, KEYS)), axis=1)
                member = (first + tl.arange(0, TOKEN_BLOCK)).to(tl.int64)[:, None]
                inside = (member < tokens) & (key[None, :] < end)
                tl.store(scores + member * score_stride + key[None, :], sums, inside)


@triton.jit
def _load_ranks(scores: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, NaNs included. Past `count` they are the least."""
    bits = tl.load(scores.to(tl.pointer_type(tl.int32)) + at, at < count, other=-1)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _bracket(
    scores: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Ranks `low` and `high`, and how many lie above both. The rest of the best lie between them,
    among equals or alone. Each pass over the scores keeps a quarter of the range.
    """
    low, step = tl.full((), -(2**31), tl.int32), tl.full((), 2**30, tl.int32)
    high, above, reached = tl.full((), 2**31 - 1, tl.int32), tl.full((), 0, tl.int32), count
    while (step > 0) & (reached > TOP_K):
        edges = low + step, low + step + step, low + step + step + step
        zeros = tl.zeros((BLOCK,), tl.int32)
        lower, middle, upper = zeros, zeros, zeros
        for first in range(0, count, BLOCK):
            ranks = _load_ranks(scores, first + tl.arange(0, BLOCK), count)
            lower += (ranks >= edges[0]).to(tl.int32)
            middle += (ranks >= edges[1]).to(tl.int32)
            upper += (ranks >= edges[2]).to(tl.int32)
        counts = tl.sum(lower), tl.sum(middle), tl.sum(upper)
        for n in tl.static_range(3):
            is_enough = counts[n] >= TOP_K
            low = tl.where(is_enough, edges[n], low)
            reached = tl.where(is_enough, counts[n], reached)
            above = tl.where(is_enough, above, tl.maximum(above, counts[n]))
        high = low + (step - 1)
        step = step >> 2
    return low, high, above


@StartsEarly
@triton.jit(do_not_specialize=["first_token", "score_stride"])
def _choose(
    scores: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    first_token: tl.tensor,
    score_stride: tl.tensor,
    LISTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SPAN: tl.constexpr,
    RECENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    count = _candidates(tl.load(positions + first_token + row // LISTS) + 1, SPAN, RECENT)
    chosen += (first_token * LISTS + row) * TOP_K
    scores += row * score_stride
    await_inputs()
    if count <= TOP_K:
        for first in range(0, TOP_K, BLOCK):
            place = first + tl.arange(0, BLOCK)
            tl.store(chosen + place, tl.where(place < count, place, -1), place < TOP_K)
    else:
        low, high, above = _bracket(scores, count, TOP_K, BLOCK)
        room = TOP_K - above
        better_before, close_before = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
        for first in range(0, count, BLOCK):
            at = first + tl.arange(0, BLOCK)
            ranks = _load_ranks(scores, at, count)
            is_better, is_close = ranks > high, (ranks >= low) & (ranks <= high) & (at < count)
            # Two counts of 16 bits in one scan.
            flags = is_better.to(tl.int32) + (is_close.to(tl.int32) << 16)
            so_far, total = tl.cumsum(flags, 0), tl.sum(flags)
            close = close_before + (so_far >> 16)
            to = chosen + better_before + (so_far & 0xFFFF) + tl.minimum(close, room) - 1
            tl.store(to, at, is_better | (is_close & (close <= room)))
            better_before += total & 0xFFFF
            close_before += total >> 16


class _Turn(NamedTuple):
    """Tokens whose scores fit at once. Without a sequence, each is a sequence of its own."""

    tokens: range
    sequence: int | None
    candidates: int  # The most that any of them has.


def _turns(selector: Selector, batch: Batch, room: int) -> Iterator[_Turn]:
    singles, sparsity = batch.single_token_sequences, selector.sparsity
    runs = [_Turn(range(singles), None, sparsity.candidates(selector.context))]
    starts = itertools.accumulate(map(len, batch.spans[singles:]), initial=singles)
    for sequence, first in zip(range(singles, batch.sequences), starts, strict=False):
        span = batch.spans[sequence]
        tokens = range(first, first + len(span))
        runs.append(_Turn(tokens, sequence, sparsity.candidates(span.stop)))
    for run in runs:
        size = room // (selector.lists * max(1, run.candidates))
        for first in range(0, len(run.tokens), size):
            yield run._replace(tokens=run.tokens[first : first + size])


def sparsity_constants(sparsity: Sparsity) -> dict[str, int]:
    return {"TOP_K": sparsity.top_k, "SPAN": sparsity.span, "RECENT": sparsity.recent}


def _score_turn(
    selector: Selector,
    batch: Batch,
    turn: _Turn,
    queries: torch.Tensor,
    weights: torch.Tensor | None,
    scores: torch.Tensor,
) -> None:
    decoding, heads = turn.sequence is None, triton.next_power_of_2(selector.heads)
    token_block = 1 if decoding else max(1, _PROMPT_ROWS // heads)
    keys = selector.span if selector.by_head else _KEYS
    tiles = triton.cdiv(len(turn.tokens), token_block)
    blocks = triton.cdiv(turn.candidates * selector.span // selector.pooled, keys)
    _score[tiles, max(1, min(blocks, triton.cdiv(_PROGRAMS, tiles)))](
        queries=queries,
        weights=weights,
        keys=selector.keys,
        positions=batch.positions,
        page_starts=batch.page_starts,
        pages=batch.pages,
        scores=scores,
        first_token=turn.tokens.start,
        tokens=len(turn.tokens),
        sequence=turn.sequence or 0,
        score_stride=turn.candidates,
        QUERY_STRIDE=queries.stride(0),
        WEIGHT_STRIDE=0 if weights is None else weights.stride(0),
        HEADS=selector.heads,
        DIM=selector.keys.shape[2],
        POOLED=selector.pooled,
        BY_HEAD=selector.by_head,
        **sparsity_constants(selector.sparsity),
        DECODING=decoding,
        TOKEN_BLOCK=token_block,
        HEAD_BLOCK=max(heads, 16 // token_block),
        KEYS=keys,
        num_stages=2,
    )


def select(
    selector: Selector, batch: Batch, queries: torch.Tensor, weights: torch.Tensor | None
) -> torch.Tensor:
    lists, most = selector.lists, selector.sparsity.candidates(selector.context)
    chosen = queries.new_empty(batch.tokens, lists, selector.top_k, dtype=torch.int32)
    scores = queries.new_empty(score_room(batch.tokens, lists, most))
    block = min(_MOST_RANKED, max(64, triton.next_power_of_2(most)))
    for turn in _turns(selector, batch, len(scores)):
        # Also for a prompt too short to need it, so that warming up compiles the kernel.
        _score_turn(selector, batch, turn, queries, weights, scores)
        _choose[(len(turn.tokens) * lists,)](
            scores=scores,
            positions=batch.positions,
            chosen=chosen,
            first_token=turn.tokens.start,
            score_stride=turn.candidates,
            LISTS=lists,
            **sparsity_constants(selector.sparsity),
            BLOCK=block,
            num_warps=max(1, block // 512),
        )
    return chosen
