"""A causal convolution of each channel, then silu. A slot's history is the last TAPS - 1 inputs."""

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu.attention.state_slots import (
    CHAIN_ROWS,
    launches_of_rows,
    link_rows,
    read_links,
    read_prompt,
)
from ktserve.kernels.gpu.launch import StartsEarly, await_briefly
from ktserve.kernels.gpu.rowwise import silu
from ktserve.kernels.layers import Convolution

_PROMPT_TOKENS = 32
_BLOCK, _ROW_BLOCK = 128, 32


@triton.jit
def unit(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, axis=AXIS, keep_dims=True) + 1e-6)


@StartsEarly
@triton.jit(do_not_specialize=["rows"])
def _convolve_rows(
    x: tl.tensor,
    filter: tl.tensor,
    histories: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    UNIT_BLOCKS: tl.constexpr,
) -> None:
    """A program takes some channels of every row, so no other touches those of any history.

    It reads the batch and the histories before it awaits its inputs, as both predate the step.
    """
    PAST: tl.constexpr = TAPS - 1
    channel, row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, ROWS)
    inside, links = (row < rows)[:, None] & (channel < CHANNELS), read_links(states, rows, ROWS)
    before, write = link_rows(links)
    snapshot = tl.load(states + 4 * row + 2, row < rows, other=-1)
    # Each input, the latest first, is an earlier row's or lies this deep in a chain's history.
    source, depth = row, tl.zeros_like(row)
    sources: tl.tuple = (row,)
    remembered: tl.tuple = (0.0,)
    for _ in tl.static_range(PAST):
        earlier = tl.gather(before, source, 0)
        source, depth = tl.where(earlier < 0, source, earlier), depth + (earlier < 0).to(tl.int32)
        slot = tl.where(depth > 0, tl.gather(links[0], source, 0), -1)
        at = ((slot + 1).to(tl.int64) * PAST - depth)[:, None] * CHANNELS + channel
        remembered += (tl.load(histories + at, inside & (slot >= 0)[:, None], other=0.0),)
        sources += (tl.where(depth > 0, -1, source),)
    weights: tl.tuple = ()
    for back in tl.static_range(TAPS):
        weights += (tl.load(filter + (PAST - back) * CHANNELS + channel, channel < CHANNELS),)
    await_briefly()
    window: tl.tuple = ()
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for back in tl.static_range(TAPS):
        of_row = sources[back][:, None]
        window += (
            tl.load(x + of_row * stride + channel, inside & (of_row >= 0), remembered[back]),
        )
        total += window[back] * weights[back]
    total = silu(total)
    if tl.program_id(0) < UNIT_BLOCKS:
        total = unit(total, 1)
    tl.store(out + row[:, None] * CHANNELS + channel, total, inside)
    # A history that was read may be one that is written.
    tl.debug_barrier()
    for n in tl.static_range(2):
        target = (write if n == 0 else snapshot).to(tl.int64)[:, None]
        for back in tl.static_range(PAST):
            at = ((target + 1) * PAST - 1 - back) * CHANNELS + channel
            tl.store(histories + at, window[back], inside & (target >= 0))


@triton.jit
def _inputs(source: tl.tuple, t: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """Rows `t` of a prompt's inputs. Negative rows are its history."""
    tokens, stride, count, history_end, oldest, inside = source
    at = tl.where(t >= 0, tokens + t.to(tl.int64) * stride, history_end + t * CHANNELS)
    return tl.load(at, inside & (t >= oldest) & (t < count), other=0.0)


@triton.jit(do_not_specialize=["first_sequence"])
def _convolve_prompts(
    x: tl.tensor,
    filter: tl.tensor,
    histories: tl.tensor,
    token_starts: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    first_sequence: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    UNIT_BLOCKS: tl.constexpr,
) -> None:
    """TOKENS is at least TAPS, so only a prompt's first block reads its history, and writes it."""
    PAST: tl.constexpr = TAPS - 1
    block, start = (
        tl.program_id(0) % tl.cdiv(CHANNELS, BLOCK),
        tl.program_id(0) // tl.cdiv(CHANNELS, BLOCK) * TOKENS,
    )
    first, count, read, write, snapshot, after = read_prompt(
        token_starts, states, first_sequence + tl.program_id(1)
    )
    if start < count:
        channel, row = block * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, TOKENS)[:, None]
        inside = channel < CHANNELS
        tokens, history_end = x + first * stride + channel, histories + (read + 1) * PAST * CHANNELS
        source = tokens, stride, count, history_end + channel, tl.where(read >= 0, -PAST, 0), inside
        total = tl.zeros((TOKENS, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS):
            weights = tl.load(filter + tap * CHANNELS + channel, inside, other=0.0)
            total += _inputs(source, start + row + tap - PAST, CHANNELS) * weights
        total = silu(total)
        if block < UNIT_BLOCKS:
            total = unit(total, 1)
        targets = out + (first + start + row) * CHANNELS + channel
        tl.store(targets, total, inside & (start + row < count))
        if start == 0:
            early = _inputs(source, after - PAST + row, CHANNELS)
            last = _inputs(source, count - PAST + row, CHANNELS)
            # The history that was read may be the one that is written.
            tl.debug_barrier()
            past, kept = histories + row * CHANNELS + channel, inside & (row < PAST)
            if snapshot >= 0:
                tl.store(past + snapshot * PAST * CHANNELS, early, kept)
            tl.store(past + write * PAST * CHANNELS, last, kept)


def convolve_prompts(
    layer: Convolution,
    batch: Batch,
    x: torch.Tensor,
    out: torch.Tensor,
    block: int = _BLOCK,
    unit_blocks: int = 0,
) -> None:
    """The first `unit_blocks` blocks of channels are each scaled to a length of one."""
    (taps, channels), singles = layer.filter.shape, batch.single_token_sequences
    tokens = max(_PROMPT_TOKENS, triton.next_power_of_2(taps))
    tiles = triton.cdiv(channels, block) * triton.cdiv(batch.longest_run, tokens)
    _convolve_prompts[tiles, batch.sequences - singles](
        *(x, layer.filter, layer.histories, batch.token_starts, batch.states, out),
        stride=x.stride(0),
        first_sequence=singles,
        CHANNELS=channels,
        TAPS=taps,
        TOKENS=tokens,
        BLOCK=block,
        UNIT_BLOCKS=unit_blocks,
    )


def convolve_rows(
    layer: Convolution,
    batch: Batch,
    rows: slice,
    x: torch.Tensor,
    out: torch.Tensor,
    block: int = _ROW_BLOCK,
    unit_blocks: int = 0,
) -> None:
    """The same for one launch of single tokens."""
    (taps, channels), count = layer.filter.shape, rows.stop - rows.start
    padded = next(size for size in (1, 8, CHAIN_ROWS.value) if size >= count)
    # A step's later launches may read what its first wrote.
    kernel = _convolve_rows.kernel if rows.start else _convolve_rows
    kernel[(triton.cdiv(channels, block),)](
        *(
            x[rows],
            layer.filter,
            layer.histories,
            batch.states[rows],
            out[rows],
            x.stride(0),
            count,
        ),
        *(channels, taps, padded, block, unit_blocks),
        num_warps=max(1, min(16, padded * block // 128)),
    )


def convolve(layer: Convolution, batch: Batch, x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(batch.tokens, layer.filter.shape[1])
    for rows in launches_of_rows(batch):
        convolve_rows(layer, batch, rows, x, out)
    if batch.sequences > batch.single_token_sequences:
        convolve_prompts(layer, batch, x, out)
    return out
