"""The delta rule for prompts, a chunk of 64 tokens at a time, on tensor cores.

Within a chunk that starts from the state S, let D(i, j) be the decay from token j to token i, and
D(i) that from the start. Token i adds outer(k_i, u_i) to the state, where

    u_i = sigmoid(b_i) * (v_i - D(i) k_i . S - sum over j < i of (D(i, j) k_i . k_j) u_j)
    out_i = D(i) q_i . S + sum over j <= i of (D(i, j) q_i . k_j) u_j

The first is a triangular system whose matrix does not depend on S. So all chunks invert theirs at
once, and a scan then needs only products. No decay is ever divided by, so none can overflow.

The state and all sums are float32. A snapshot ends a chunk, and the next one starts there.
"""

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu.attention.convolution import convolve_prompts
from ktserve.kernels.gpu.attention.delta_heads import (
    DeltaInputs,
    head_sizes,
    key_head_of,
    log_decay,
    normalise_and_gate,
)
from ktserve.kernels.gpu.attention.shared_memory import has_large_shared_memory
from ktserve.kernels.gpu.attention.state_slots import is_slot, read_prompt
from ktserve.kernels.gpu.quant.fields import INTERPRETED
from ktserve.kernels.gpu.rowwise import sigmoid
from ktserve.kernels.layers import Convolution, DeltaLayer

_LEVELS = tl.constexpr(6)
_CHUNK = tl.constexpr(2**_LEVELS.value)
# A token that decays more leaves nothing either way. The limit keeps sums of logarithms precise.
_LEAST_LOG_DECAY = tl.constexpr(-30.0)
# Of products. The interpreter does not round them, so that tests there see any other error.
_OPERANDS = torch.float32 if INTERPRETED else torch.float16
_GATED_ROWS = 16
_TUNE = {"solve": 4, "columns": 64, "stages": 3, "scan": 4, "eye": 1}


@triton.jit
def _pairs_at(level: tl.tensor) -> tl.tensor:
    """In each block of 2 << level tokens, the second half against the first.

    Every pair of a token and an earlier one is at exactly one level.
    """
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    return ((i ^ j) >> level == 1) & (i > j)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """The inverse of I + `lower`, by joining the inverses of diagonal blocks in pairs.

    Each step's result is the inverse of a shorter run of tokens, so it stays small. A series of
    powers would take as many products, but cancels disastrously when keys are alike.
    """
    diagonal = tl.arange(0, _CHUNK)[:, None] == tl.arange(0, _CHUNK)[None, :]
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
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    of_keys = tl.zeros((_CHUNK, _CHUNK), tl.float32)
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
def _solve_chunks(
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
    """Fills in a `_Solved` for one chunk and head."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    head, chunk, sequence = tl.program_id(0), tl.program_id(1), first_sequence + tl.program_id(2)
    first, count, _, _, _, after = read_prompt(token_starts, states, sequence)
    later = chunk - tl.cdiv(after, _CHUNK)
    start = tl.where(later < 0, chunk * _CHUNK, after + later * _CHUNK)
    length = tl.where(later < 0, after, count) - start
    if length > 0:
        place, key_at = tl.arange(0, _CHUNK), tl.arange(0, KEY_DIM)[None, :]
        i, j, token = place[:, None], place[None, :], first + start + place
        inside, own = place < length, token * HEADS + head
        at = (
            mixed + token[:, None] * CHANNELS + key_head_of(head, KEY_HEADS, HEADS, TILED) * KEY_DIM
        )
        queries = tl.load(at + key_at, i < length, other=0.0)
        keys = tl.load(at + KEY_HEADS * KEY_DIM + key_at, i < length, other=0.0)
        strengths = sigmoid(tl.load(b + token * b_stride + head, inside, other=0.0))
        rate = tl.load(rates + head)
        number = _chunk_number(first + start, sequence, later >= 0) * HEADS + head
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
            tl.store(decays + 2 * number * _CHUNK + place, tl.exp(sums))
            tl.store(decays + (2 * number + 1) * _CHUNK + place, tl.exp(tl.sum(logs) - sums))
            between = tl.exp(tl.where(j <= i, sums[:, None] - sums[None, :], -float("inf")))
            of_keys = tl.dot(keys, tl.trans(keys)) * between
            of_queries = tl.dot(queries, tl.trans(keys)) * between
        rows = triangles + own[:, None] * (2 * _CHUNK) + j
        tl.store(rows + _CHUNK, of_queries, i < length)
        inverse = _invert((of_keys * strengths[:, None]).to(keys.dtype))
        tl.store(rows, inverse * strengths[None, :], i < length)


@triton.jit
def _chunk_number(token: tl.tensor, sequence: tl.tensor, is_past_snapshot: tl.tensor) -> tl.tensor:
    """From its first token. Only a sequence's start or its snapshot follows a short chunk."""
    return token // _CHUNK + 2 * sequence + is_past_snapshot


@triton.jit(do_not_specialize=["first_sequence"])
def _scan_chunks(
    mixed: tl.tensor,
    triangles: tl.tensor,
    decayed: tl.tensor,
    decays: tl.tensor,
    memory: tl.tensor,
    token_starts: tl.tensor,
    states: tl.tensor,
    first_sequence: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILED: tl.constexpr,
    LEAST: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    EYE: tl.constexpr,
) -> None:
    """Some columns of a head's state go through a prompt. Outputs replace the values in `mixed`.

    All is transposed. What depends on the state is then the left operand of every product, which
    tensor cores take from registers.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    SLOT: tl.constexpr = HEADS * KEY_DIM * DIM
    OPERAND: tl.constexpr = mixed.dtype.element_ty
    head, sequence = tl.program_id(1), first_sequence + tl.program_id(2)
    first, count, read, write, snapshot, after = read_prompt(token_starts, states, sequence)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    place, key_at = tl.arange(0, _CHUNK), tl.arange(0, KEY_DIM)[None, :]
    i, j = place[:, None], place[None, :]
    v_at = i * CHANNELS + 2 * KEY_HEADS * KEY_DIM + head * DIM + column[None, :]
    memory += (head * KEY_DIM + key_at) * DIM + column[:, None]
    state = tl.load(memory + read * SLOT, is_slot(read, memory), other=0.0)
    for part in range(tl.where(snapshot >= 0, 0, 1), 2):
        end = tl.where(part == 0, after, count)
        for start in tl.range(part * after, end, _CHUNK, num_stages=STAGES):
            length, token = end - start, first + start
            own, rows = token * HEADS + head, mixed + token * CHANNELS
            number = _chunk_number(token, sequence, part) * HEADS + head
            if LEAST != 0:
                at = decayed + own * (3 * KEY_DIM) + (i * (3 * HEADS * KEY_DIM) + key_at)
                queries = tl.load(at, i < length, other=0.0)
                keys = tl.load(at + KEY_DIM, i < length, other=0.0)
                lasting_keys = tl.load(at + 2 * KEY_DIM, i < length, other=0.0)
                whole = tl.load(decays + number * KEY_DIM + key_at)
                from_start, to_end = 1.0, 1.0
            else:
                at = (
                    rows
                    + key_head_of(head, KEY_HEADS, HEADS, TILED) * KEY_DIM
                    + (i * CHANNELS + key_at)
                )
                queries = tl.load(at, i < length, other=0.0)
                keys = tl.load(at + KEY_HEADS * KEY_DIM, i < length, other=0.0)
                lasting_keys = keys
                from_start = tl.load(decays + 2 * number * _CHUNK + j)
                to_end = tl.load(decays + (2 * number + 1) * _CHUNK + j)
                whole = tl.min(from_start, axis=1, keep_dims=True)
            at = triangles + own * (2 * _CHUNK) + (i * (2 * HEADS * _CHUNK) + j)
            inverse = tl.load(at, i < length, other=0.0)
            overlaps = tl.load(at + _CHUNK, i < length, other=0.0)
            values = tl.trans(tl.load(rows + v_at, i < length, other=0.0))
            rounded = state.to(OPERAND)
            recalled = tl.dot(rounded, tl.trans(keys)) * from_start
            if EYE:
                unexplained = tl.dot(values, (i == j).to(OPERAND), -recalled)
            else:
                unexplained = values - recalled
            result = tl.dot(rounded, tl.trans(queries)) * from_start
            updates = tl.dot(unexplained.to(OPERAND), tl.trans(inverse))
            result = tl.dot(updates.to(OPERAND), tl.trans(overlaps), result)
            state = tl.dot((updates * to_end).to(OPERAND), lasting_keys, state * whole)
            tl.store(rows + v_at, tl.trans(result.to(OPERAND)), i < length)
        tl.store(memory + tl.where(part == 0, snapshot, write) * SLOT, state)


@triton.jit(do_not_specialize=["first_token"])
def _gate_prompts(
    results: tl.tensor,
    z: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    z_stride: tl.tensor,
    first_token: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    SIGMOID: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token, dim = first_token + tl.program_id(0).to(tl.int64), tl.arange(0, DIM)[None, :]
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    at, inside = head * DIM + dim, head < HEADS
    x = tl.load(results + token * stride + at, inside, other=0.0).to(tl.float32)
    gates = tl.load(z + token * z_stride + at, inside, other=0.0)
    gated = normalise_and_gate(x, gates, (tl.load(norm_weight + dim), epsilon), KEY_DIM, SIGMOID)
    tl.store(out + token * (HEADS * DIM) + at, gated, inside)


def _apply_rule(layer: DeltaLayer, batch: Batch, inputs: DeltaInputs, mixed: torch.Tensor) -> None:
    """For each head, the scan is handed:

    - `triangles`, by token: its row of the inverse, times sigmoid(b), and of D(i, j) q_i . k_j.
    - `decays`, by chunk: each token's D(i), and then each one's decay to the chunk's end.

    With a decay for each channel, `decayed` has q and k times the first of those and k times the
    second, and `decays` has only the whole chunk's.
    """
    (_, heads, key_dim, dim), singles = layer.states.shape, batch.single_token_sequences
    chunk, prompts = _CHUNK.value, batch.sequences - singles
    triangles, decayed = mixed.new_empty(batch.tokens, heads, 2, chunk), None
    if layer.least_log_decay:
        decayed = mixed.new_empty(batch.tokens, heads, 3, key_dim)
    chunks = batch.tokens // chunk + 2 * batch.sequences
    decays = inputs.a.new_empty(chunks, heads, max(key_dim, 2 * chunk))
    shared = {"triangles": triangles, "decayed": decayed, "decays": decays, **head_sizes(layer)}
    shared |= {"token_starts": batch.token_starts, "states": batch.states}
    _solve_chunks[heads, triton.cdiv(batch.longest_run, chunk) + 1, prompts](
        *(mixed, inputs.b, inputs.a, inputs.b.stride(0), inputs.a.stride(0)),
        rates=layer.rates,
        rate_biases=layer.rate_biases,
        first_sequence=singles,
        **shared,
        num_warps=_TUNE["solve"],
    )
    columns = min(dim, _TUNE["columns"])
    _scan_chunks[dim // columns, heads, prompts](
        mixed,
        memory=layer.states,
        first_sequence=singles,
        **shared,
        COLUMNS=columns,
        EYE=_TUNE["eye"],
        STAGES=_TUNE["stages"] if has_large_shared_memory() and not layer.least_log_decay else 2,
        num_warps=_TUNE["scan"],
    )


def prefill(layer: DeltaLayer, batch: Batch, inputs: DeltaInputs) -> torch.Tensor:
    """The step's output. The rows of its single tokens are left to be filled in."""
    (_, heads, key_dim, dim), singles = layer.states.shape, batch.single_token_sequences
    mixed = inputs.qkv.new_empty(batch.tokens, layer.filter.shape[1], dtype=_OPERANDS)
    convolution = Convolution(layer.filter, layer.histories)
    convolve_prompts(convolution, batch, inputs.qkv, mixed, key_dim, 2 * layer.key_heads)
    _apply_rule(layer, batch, inputs, mixed)
    out = inputs.qkv.new_empty(batch.tokens, heads * dim)
    _gate_prompts[batch.tokens - singles, triton.cdiv(heads, _GATED_ROWS)](
        *(mixed[:, -heads * dim :], inputs.z, layer.norm.weight, float(layer.norm.epsilon), out),
        stride=mixed.stride(0),
        z_stride=inputs.z.stride(0),
        first_token=singles,
        HEADS=heads,
        KEY_DIM=key_dim,
        DIM=dim,
        SIGMOID=layer.sigmoid_gate,
        ROWS=_GATED_ROWS,
    )
    return out
