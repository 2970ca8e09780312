"""A causal convolution of each channel, then silu. A slot's history is the last TAPS - 1 inputs."""

import torch
import triton
import triton.language as tl

from ktserve.kernels.batch import Batch
from ktserve.kernels.gpu.attention.state_slots import (
    CHAIN_ROWS,
    follow,
    is_slot,
    launches_of_rows,
    read_links,
    read_prompt,
    starts_chain,
)
from ktserve.kernels.gpu.launch import StartsEarly, await_inputs
from ktserve.kernels.gpu.rowwise import silu
from ktserve.kernels.layers import Convolution

_PROMPT_TOKENS = 32
_BLOCK = 128


@triton.jit
def load_taps(
    rows: tl.tensor, exist: tl.tensor, COUNT: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tuple:
    taps: tl.tuple = ()
    for tap in tl.static_range(COUNT):
        taps += (tl.load(rows + tap * CHANNELS, exist, other=None if exist is None else 0.0),)
    return taps


@triton.jit
def store_taps(rows: tl.tensor, taps: tl.tuple, wanted: tl.tensor, CHANNELS: tl.constexpr) -> None:
    for tap in tl.static_range(len(taps)):
        tl.store(rows + tap * CHANNELS, taps[tap], wanted)


@triton.jit
def slide(weights: tl.tuple, history: tl.tuple, x: tl.tensor) -> tl.tuple:
    """One token's output, and the history after it."""
    window, total = history + (x,), history[0] * weights[0]  # noqa: RUF005
    for tap in tl.static_range(1, len(weights)):
        total += window[tap] * weights[tap]
    return silu(total), window[1:]


@triton.jit
def unit(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, axis=AXIS, keep_dims=True) + 1e-6)


@StartsEarly
@triton.jit(do_not_specialize=["rows"])
def _convolve_chains(
    x: tl.tensor,
    filter: tl.tensor,
    histories: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    SLOT: tl.constexpr = (TAPS - 1) * CHANNELS
    channel, row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    inside = channel < CHANNELS
    weights = load_taps(filter + channel, inside, TAPS, CHANNELS)
    await_inputs()
    links, read = read_links(states, rows), tl.load(states + 4 * row).to(tl.int64)
    if starts_chain(links, row, read):
        own = histories + channel
        exists = inside & is_slot(read, channel)
        history = load_taps(own + read * SLOT, exists, TAPS - 1, CHANNELS)
        while row < CHAIN_ROWS:
            following, write, snapshot = follow(links, states, row)
            mixed, history = slide(weights, history, tl.load(x + row * stride + channel, inside))
            tl.store(out + row * CHANNELS + channel, mixed, inside)
            if write >= 0:
                store_taps(own + write * SLOT, history, inside, CHANNELS)
            if snapshot >= 0:
                store_taps(own + snapshot * SLOT, history, inside, CHANNELS)
            row = following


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


def convolve(layer: Convolution, batch: Batch, x: torch.Tensor) -> torch.Tensor:
    taps, channels = layer.filter.shape
    out = x.new_empty(batch.tokens, channels)
    for rows in launches_of_rows(batch):
        count = rows.stop - rows.start
        _convolve_chains[triton.cdiv(channels, _BLOCK), count](
            *(x[rows], layer.filter, layer.histories, batch.states[rows], out[rows]),
            stride=x.stride(0),
            rows=count,
            CHANNELS=channels,
            TAPS=taps,
            BLOCK=_BLOCK,
        )
    if batch.sequences > batch.single_token_sequences:
        convolve_prompts(layer, batch, x, out)
    return out
