"""Latent attention for long runs of a prompt, over keys and values expanded for the occasion.

With DeepSeek's sizes an expanded key and value are 320 numbers where the absorbed ones are 1088, so
the expansion is repaid once a few hundred queries share it. Heads take turns in one buffer of
[head][position][plain key | rotated key | value], so its size does not follow the context.
"""

import math

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu.attention.kv_pages import load_vectors
from ktserve.kernels.gpu.attention.rotation import normalise_and_rotate
from ktserve.kernels.gpu.attention.shared_memory import has_large_shared_memory
from ktserve.kernels.gpu.attention.softmax import add_to_softmax, nothing_seen
from ktserve.kernels.gpu.quant.codebooks import codebooks_on
from ktserve.kernels.gpu.quant.formats import strip_at, weight_tile
from ktserve.kernels.layers import LatentLayer
from ktserve.kernels.sizes import expanded_bytes

_VARYING = ["sequence", "first_head", "length", "first_token", "count"]


@triton.constexpr_function
def _block(width: int) -> int:
    return triton.next_power_of_2(width)


@triton.jit(do_not_specialize=_VARYING)
def _expand(
    key_up: tl.tensor,
    value_up: tl.tensor,
    codebooks: tl.tensor,
    cache: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    expanded: tl.tensor,
    sequence: tl.tensor,
    first_head: tl.tensor,
    length: tl.tensor,
    PLAIN: tl.constexpr,
    ROTATED: tl.constexpr,
    VALUE: tl.constexpr,
    RANK: tl.constexpr,
    BITS: tl.constexpr,
    KEY_FORMAT: tl.constexpr,
    VALUE_FORMAT: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    STEP: tl.constexpr = min(RANK, 64 if PLAIN + VALUE <= 256 else 32)
    head = first_head + tl.program_id(0)
    position = tl.minimum(tl.program_id(1) * POSITIONS + tl.arange(0, POSITIONS), length - 1)
    page = tl.load(pages + tl.load(page_starts + sequence) + position // 16)
    slot = (page.to(tl.int64) * 16 + position % 16)[:, None]
    row = tl.program_id(0).to(tl.int64) * length + position
    expanded += row[:, None] * (PLAIN + ROTATED + VALUE)
    step, turning = tl.arange(0, STEP), tl.arange(0, ROTATED)[None, :]
    turned = load_vectors(cache, slot, RANK + turning, RANK + ROTATED, BITS)
    tl.store(expanded + PLAIN + turning, turned)

    # Weights are the left operand: on Hopper, Triton cannot compile an unpacked tile on the right.
    keys = tl.zeros((_block(PLAIN), POSITIONS), tl.float32)
    for first in range(0, RANK, STEP):
        latents = load_vectors(cache, slot, first + step[None, :], RANK + ROTATED, BITS)
        strips = strip_at(key_up, codebooks, (head * RANK + first) // 16, PLAIN, KEY_FORMAT)
        rows = step // 16, step % 16
        tile = weight_tile(strips, rows, PLAIN, 0, KEY_FORMAT, _block(PLAIN), tl.float16)
        keys = tl.dot(tl.trans(tile), tl.trans(latents), keys)
    column = tl.arange(0, _block(PLAIN))[None, :]
    tl.store(expanded + column, tl.trans(keys), column < PLAIN)

    dim = tl.arange(0, _block(VALUE))
    values = tl.zeros((_block(VALUE), POSITIONS), tl.float32)
    for first in range(0, RANK, STEP):
        latents = load_vectors(cache, slot, first + step[None, :], RANK + ROTATED, BITS)
        strips = strip_at(value_up, codebooks, head * VALUE // 16, RANK, VALUE_FORMAT)
        dims = tl.minimum(dim // 16, VALUE // 16 - 1), dim % 16
        weights = weight_tile(strips, dims, RANK, first, VALUE_FORMAT, STEP, tl.float16)
        values = tl.dot(weights, tl.trans(latents), values)
    tl.store(expanded + PLAIN + ROTATED + dim[None, :], tl.trans(values), dim[None, :] < VALUE)


@triton.jit
def _attend(
    state: tl.tuple,
    queries: tl.tuple,
    expanded: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    last_seen: tl.tensor,
    PLAIN: tl.constexpr,
    VALUE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Row r sees up to last_seen[r]. If that is None, it sees all of a range of whole blocks."""
    plain, turned = queries
    ROTATED: tl.constexpr = turned.shape[1]
    column, dim = tl.arange(0, _block(PLAIN))[None, :], tl.arange(0, _block(VALUE))[None, :]
    for first in range(start, end, KEYS):
        position = first + tl.arange(0, KEYS)
        stored = position if last_seen is None else tl.minimum(position, end - 1)
        at = expanded + stored[:, None] * (PLAIN + ROTATED + VALUE)
        scores = tl.dot(turned, tl.trans(tl.load(at + PLAIN + tl.arange(0, ROTATED)[None, :])))
        scores = tl.dot(plain, tl.trans(tl.load(at + column, column < PLAIN, other=0.0)), scores)
        if last_seen is not None:
            scores = tl.where(position[None, :] <= last_seen[:, None], scores, -float("inf"))
        values = tl.load(at + PLAIN + ROTATED + dim, dim < VALUE, other=0.0)
        state = add_to_softmax(state, scores, values)
    return state


@triton.jit(do_not_specialize=_VARYING)
def _attend_to_expanded(
    queries: tl.tensor,
    expanded: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    first_head: tl.tensor,
    length: tl.tensor,
    first_token: tl.tensor,
    count: tl.tensor,
    PLAIN: tl.constexpr,
    ROTATED: tl.constexpr,
    VALUE: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The `count` queries are those of the sequence's last positions."""
    head = first_head + tl.program_id(1)
    expanded += tl.program_id(1).to(tl.int64) * length * (PLAIN + ROTATED + VALUE)
    # The blocks with the most to attend to start first.
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS
    member = tl.minimum(first + tl.arange(0, ROWS), count - 1)
    token, position = (first_token + member).to(tl.int64)[:, None], length - count + member
    own = queries + token * STRIDE + head * (PLAIN + ROTATED)
    column, turning = tl.arange(0, _block(PLAIN))[None, :], tl.arange(0, ROTATED)[None, :]
    plain = tl.load(own + column, column < PLAIN, other=0.0)
    angles += position[:, None] * ROTATED
    turned = normalise_and_rotate(
        own + PLAIN, turning < ROTATED, None, 0.0, angles, turning, ROTATED, ROTATED
    )
    both = (plain * scale).to(tl.float16), (turned * scale).to(tl.float16)
    edge, end = (
        (length - count + first) // KEYS * KEYS,
        length - tl.maximum(count - first - ROWS, 0),
    )
    state = _attend(
        nothing_seen(ROWS, _block(VALUE)), both, expanded, 0, edge, None, PLAIN, VALUE, KEYS
    )
    _, total, mixed = _attend(state, both, expanded, edge, end, position, PLAIN, VALUE, KEYS)
    dim = tl.arange(0, _block(VALUE))[None, :]
    inside = (first + tl.arange(0, ROWS)[:, None] < count) & (dim < VALUE)
    tl.store(out + (token * HEADS + head) * VALUE + dim, mixed / total[:, None], inside)


def attend_to_prompt(
    layer: LatentLayer,
    batch: Batch,
    sequence: int,
    first_token: int,
    queries: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """Fills one sequence's rows of `out`, [tokens, heads, value]. Its latents are in the cache."""
    count, length = len(batch.spans[sequence]), batch.spans[sequence].stop
    sizes = layer.key_up.shape.columns, layer.angles.shape[1], out.shape[2]
    room = expanded_bytes(layer.heads, sum(sizes), len(layer.angles)) // 2
    expanded = out.new_empty(room, dtype=torch.float16)
    turns = triton.cdiv(layer.heads, room // (length * sum(sizes)))
    narrow, roomy = sum(sizes) <= 320, has_large_shared_memory()
    rows, positions = 128 if roomy else 64 if narrow else 32, 128 if narrow else 64
    for turn in range(turns):
        first, end = (layer.heads * n // turns for n in (turn, turn + 1))
        _expand[end - first, triton.cdiv(length, positions)](
            *(layer.key_up.data, layer.value_up.data, codebooks_on(out.device), layer.keys.data),
            *(batch.page_starts, batch.pages, expanded, sequence, first, length, *sizes),
            *(layer.value_up.shape.columns, layer.keys.bits),
            *(layer.key_up.shape.format.name, layer.value_up.shape.format.name, positions),
            num_warps=8,
            num_stages=2 if layer.keys.bits == 16 else 1,
        )
        _attend_to_expanded[triton.cdiv(count, rows), end - first](
            *(queries, expanded, layer.angles, out, layer.scale / math.log(2)),
            *(first, length, first_token, count, *sizes, queries.stride(0), layer.heads),
            *(rows, 64 if roomy and narrow else 32),
            num_warps=8 if roomy else 4,
            num_stages=3 if narrow else 2 if roomy else 1,
        )
