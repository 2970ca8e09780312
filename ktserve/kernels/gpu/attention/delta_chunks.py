"""Solves the delta rule within each chunk of 64 tokens of a prompt, for delta_prefill.py's scan.

Within a chunk that starts from the state S, let D(i, j) be the decay from token j to token i, and
D(i) that from the start. Token i adds outer(k_i, u_i) to the state, where

    u_i = sigmoid(b_i) * (v_i - D(i) k_i . S - sum over j < i of (D(i, j) k_i . k_j) u_j)
    out_i = D(i) q_i . S + sum over j <= i of (D(i, j) q_i . k_j) u_j

The first is a triangular system whose matrix does not depend on S. So all chunks invert theirs at
once, and a scan then needs only products. No decay is ever divided by, so none can overflow.

A snapshot ends a chunk, and the next one starts there.
"""

import triton
import triton.language as tl

from ktserve.kernels.gpu.attention.delta_heads import key_head_of, log_decay
from ktserve.kernels.gpu.attention.state_slots import read_prompt
from ktserve.kernels.gpu.rowwise import sigmoid

_LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(2**_LEVELS.value)
# A token that decays more leaves nothing either way. The limit keeps sums of logarithms precise.
_LEAST_LOG_DECAY = tl.constexpr(-30.0)


@triton.jit
def _pairs_at(level: tl.tensor) -> tl.tensor:
    """In each block of 2 << level tokens, the second half against the first.

    Every pair of a token and an earlier one is at exactly one level.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return ((i ^ j) >> level == 1) & (i > j)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """The inverse of I + `lower`, by joining the inverses of diagonal blocks in pairs.

    Each step's result is the inverse of a shorter run of tokens, so it stays small. A series of
    powers would take as many products, but cancels disastrously when keys are alike.
    """
    diagonal = tl.arange(0, CHUNK)[:, None] == tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(diagonal, 1.0, tl.where(_pairs_at(0), -lower, 0.0)).to(tl.float32)
    for level in tl.static_range(1, _LEVELS):
        rounded = inverse.to(lower.dtype)
        left = tl.dot(tl.where(_pairs_at(level), -lower, 0.0).to(lower.dtype), rounded)
        inverse = tl.dot(rounded, left.to(lower.dtype), inverse)
    return inverse


@triton.jit
def _decay_over(tokens: tl.tensor, logs: tl.tensor) -> tl.tensor:
    """Row i is the product of the decays of the tokens that row i of the mask has."""
    return tl.exp(tl.dot(tokens.to(logs.dtype), logs))


@triton.jit
def _overlaps_by_channel(queries: tl.tensor, keys: tl.tensor, logs: tl.tensor) -> tl.tuple:
    """D(i, j) k_i . k_j and D(i, j) q_i . k_j, where each channel has its own decay.

    A pair's decay is split at the middle of its block, into a factor for each of the two.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    of_keys = tl.zeros((CHUNK, CHUNK), tl.float32)
    of_queries = tl.where(i == j, tl.dot(queries, tl.trans(keys)), 0.0)
    for level in range(_LEVELS):
        to_middle = (i >> level == j >> level) & ((j <= i) == ((i >> level) % 2 == 1))
        decays = _decay_over(to_middle, logs)
        decayed = (keys * decays).to(keys.dtype)
        pairs = _pairs_at(level)
        of_keys = tl.where(pairs, tl.dot(decayed, tl.trans(decayed)), of_keys)
        asking = (queries * decays).to(keys.dtype)
        of_queries = tl.where(pairs, tl.dot(asking, tl.trans(decayed)), of_queries)
    return of_keys, of_queries


@triton.jit(do_not_specialize=["first_sequence"])
def solve_chunks(
    mixed: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    b_stride: tl.tensor,
    a_stride: tl.tensor,
    rates: tl.tensor,
    rate_biases: tl.tensor,
    token_starts: tl.tensor,
    states: tl.tensor,
    first_sequence: tl.tensor,
    triangles: tl.tensor,
    decayed: tl.tensor,
    decays: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILED: tl.constexpr,
    LEAST: tl.constexpr,
) -> None:
    """For each head, the scan is handed:

    - `triangles`, by token: its row of the inverse, times sigmoid(b), and of D(i, j) q_i . k_j.
    - `decays`, by chunk: each token's D(i), and then each one's decay to the chunk's end.

    With a decay for each channel, `decayed` has q and k times the first of those and k times the
    second, and `decays` has only the whole chunk's.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    head, chunk, sequence = tl.program_id(0), tl.program_id(1), first_sequence + tl.program_id(2)
    first, count, _, _, _, after = read_prompt(token_starts, states, sequence)
    later = chunk - tl.cdiv(after, CHUNK)
    start = tl.where(later < 0, chunk * CHUNK, after + later * CHUNK)
    length = tl.where(later < 0, after, count) - start
    if length > 0:
        place, key_at = tl.arange(0, CHUNK), tl.arange(0, KEY_DIM)[None, :]
        i, j, token = place[:, None], place[None, :], first + start + place
        inside, own = place < length, token * HEADS + head
        at = (
            mixed + token[:, None] * CHANNELS + key_head_of(head, KEY_HEADS, HEADS, TILED) * KEY_DIM
        )
        queries = tl.load(at + key_at, i < length, other=0.0)
        keys = tl.load(at + KEY_HEADS * KEY_DIM + key_at, i < length, other=0.0)
        strengths = sigmoid(tl.load(b + token * b_stride + head, inside, other=0.0))
        rate = tl.load(rates + head)
        number = chunk_number(first + start, sequence, later >= 0) * HEADS + head
        if LEAST != 0:
            a_at = head * KEY_DIM + key_at
            a_in = tl.load(a + token[:, None] * a_stride + a_at, i < length, other=0.0)
            logs = log_decay(a_in + tl.load(rate_biases + a_at), rate, LEAST)
            logs = tl.where(i < length, logs, 0.0)
            tl.store(decays + number * KEY_DIM + key_at, tl.exp(tl.sum(logs, 0, keep_dims=True)))
            logs, rows = logs.to(keys.dtype), decayed + own[:, None] * (3 * KEY_DIM) + key_at
            from_start = _decay_over(j <= i, logs)
            tl.store(rows, queries * from_start, i < length)
            tl.store(rows + KEY_DIM, keys * from_start, i < length)
            tl.store(rows + 2 * KEY_DIM, keys * _decay_over(j > i, logs), i < length)
            of_keys, of_queries = _overlaps_by_channel(queries, keys, logs)
        else:
            a_in = tl.load(a + token * a_stride + head, inside, other=0.0)
            logs = log_decay(a_in + tl.load(rate_biases + head), rate, LEAST)
            logs = tl.where(inside, tl.maximum(logs, _LEAST_LOG_DECAY), 0.0)
            sums = tl.cumsum(logs)
            tl.store(decays + 2 * number * CHUNK + place, tl.exp(sums))
            tl.store(decays + (2 * number + 1) * CHUNK + place, tl.exp(tl.sum(logs) - sums))
            between = tl.exp(tl.where(j <= i, sums[:, None] - sums[None, :], -float("inf")))
            of_keys = tl.dot(keys, tl.trans(keys)) * between
            of_queries = tl.dot(queries, tl.trans(keys)) * between
        rows = triangles + own[:, None] * (2 * CHUNK) + j
        tl.store(rows + CHUNK, of_queries, i < length)
        inverse = _invert((of_keys * strengths[:, None]).to(keys.dtype))
        tl.store(rows, inverse * strengths[None, :], i < length)


@triton.jit
def chunk_number(token: tl.tensor, sequence: tl.tensor, is_past_snapshot: tl.tensor) -> tl.tensor:
    """From its first token. Only a sequence's start or its snapshot follows a short chunk."""
    return token // CHUNK + 2 * sequence + is_past_snapshot
