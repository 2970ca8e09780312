"""The Triton kernels of kernels/streams.py. The count of streams is a power of two."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.gemm.linear import linear_by_heads
from ktserve.kernels.gpu.launch import StartsEarly, await_inputs
from ktserve.kernels.gpu.rowwise import sigmoid, silu
from ktserve.kernels.layers import Norm
from ktserve.kernels.streams import HyperLayer, Pending

_BLOCK = 512


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, x.shape[0])
    weights = tl.load(weight + column, column < WIDTH, other=0.0)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * weights


@triton.jit
def _logits(
    source: tl.tuple, output: tl.tensor, PIECES: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    products, factor, scales, biases = source
    total = tl.load(products + output)
    for piece in tl.static_range(1, PIECES):
        total += tl.load(products + piece * ROWS + output)
    return total * factor * tl.load(scales + output) + tl.load(biases + output)


@triton.jit
def _sinkhorn(logits: tl.tensor, epsilon: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    matrix = tl.exp(logits - tl.max(logits, axis=1, keep_dims=True))
    matrix = matrix / tl.sum(matrix, axis=1, keep_dims=True) + epsilon
    matrix /= tl.sum(matrix, axis=0, keep_dims=True) + epsilon
    for _ in range(ROUNDS - 1):
        matrix /= tl.sum(matrix, axis=1, keep_dims=True) + epsilon
        matrix /= tl.sum(matrix, axis=0, keep_dims=True) + epsilon
    return matrix


@StartsEarly
@triton.jit
def _read(
    streams: tl.tensor,
    products: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    shares: tl.tensor,
    input_epsilon: tl.tensor,
    epsilon: tl.tensor,
    output_epsilon: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    ROUNDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, stream, column = tl.program_id(0).to(tl.int64), tl.arange(0, COUNT), tl.arange(0, BLOCK)
    at = (token * COUNT + stream[:, None]) * WIDTH + column[None, :]
    await_inputs()
    values = tl.load(streams + at, column[None, :] < WIDTH, other=0.0)
    factor = tl.rsqrt(tl.sum(values * values) / (COUNT * WIDTH) + input_epsilon)
    source = products + token * (PIECES * ROWS), factor, scales, biases
    weights = sigmoid(_logits(source, stream, PIECES, ROWS)) + epsilon
    x = tl.sum(values * weights[:, None], axis=0)
    if weight is not None:
        x = _rms_norm(x, weight, output_epsilon, WIDTH)
    tl.store(out + token * WIDTH + column, x, column < WIDTH)
    if shares is not None:
        shares += token * ((1 + COUNT) * COUNT)
        tl.store(shares + stream, 2 * sigmoid(_logits(source, COUNT + stream, PIECES, ROWS)))
        square = stream[:, None] * COUNT + stream[None, :]
        matrix = _sinkhorn(_logits(source, 2 * COUNT + square, PIECES, ROWS), epsilon, ROUNDS)
        tl.store(shares + COUNT + square, matrix)


@StartsEarly
@triton.jit
def _mix(
    streams: tl.tensor,
    branch: tl.tensor,
    shares: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, COUNT)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = column < WIDTH
    shares += token * ((1 + COUNT) * COUNT) + stream
    streams += token * (COUNT * WIDTH) + column
    await_inputs()
    total = tl.load(shares) * tl.load(branch + token * WIDTH + column, inside, other=0.0)
    for source in tl.static_range(COUNT):
        values = tl.load(streams + source * WIDTH, inside, other=0.0)
        total += tl.load(shares + (1 + source) * COUNT) * values
    # A column's streams may be in different warps, each of which reads them all.
    tl.debug_barrier()
    tl.store(streams + stream * WIDTH, total, inside)


@StartsEarly
@triton.jit
def _add_and_norm(
    streams: tl.tensor,
    branch: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    gate_stride: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, stream, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    at, inside = (token * COUNT + stream) * WIDTH + column, column < WIDTH
    await_inputs()
    x = tl.load(streams + at, inside, other=0.0)
    if branch is not None:
        share = 2 * sigmoid(tl.load(gates + token * gate_stride + stream) / COUNT)
        x += share * tl.load(branch + token * WIDTH + column, inside, other=0.0)
        tl.store(streams + at, x, inside)
    tl.store(out + at, _rms_norm(x, weight + stream * WIDTH, epsilon, WIDTH), inside)


@StartsEarly
@triton.jit
def _add_by_keys(
    streams: tl.tensor,
    inputs: tl.tensor,
    key_weight: tl.tensor,
    query_weight: tl.tensor,
    out_weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, first, column = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1) * WIDTH,
        tl.arange(0, BLOCK),
    )
    at, inside = token * (COUNT * WIDTH) + first + column, column < WIDTH
    inputs += token * ((COUNT + 1) * WIDTH) + column
    await_inputs()
    x = tl.load(streams + at, inside, other=0.0)
    key = _rms_norm(tl.load(inputs + first, inside, other=0.0), key_weight + first, epsilon, WIDTH)
    score = tl.sum(key * _rms_norm(x, query_weight + first, epsilon, WIDTH)) * WIDTH**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
    gate = sigmoid(tl.where(score > 0, root, tl.where(score < 0, -root, 0.0)))
    added = gate * tl.load(inputs + COUNT * WIDTH, inside, other=0.0)
    tl.store(streams + at, x + added, inside)
    tl.store(out + at, _rms_norm(added, out_weight + first, epsilon, WIDTH), inside)


@StartsEarly
@triton.jit
def _scaled_silu(
    x: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs()
    values = tl.load(x + token * STRIDE + column, column < WIDTH, other=0.0)
    tl.store(out + token * WIDTH + column, silu(values * scale), column < WIDTH)


@StartsEarly
@triton.jit
def _mean(
    streams: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    await_inputs()
    for stream in tl.static_range(COUNT):
        at = (token * COUNT + stream) * WIDTH + column
        values = tl.load(streams + at, column < WIDTH, other=0.0)
        if gates is not None:
            values *= sigmoid(tl.load(gates + at, column < WIDTH, other=0.0))
        total += values
    tl.store(out + token * WIDTH + column, total / COUNT, column < WIDTH)


def _whole_rows(width: int, rows: int = 1) -> dict[str, int]:
    """For a program that holds this many rows."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": max(1, min(16, rows * block // 256))}


class TritonStreams:
    """`as_current` makes a function launch on the right GPU."""

    def __init__(self, as_current: Callable[[Any], Any]) -> None:
        self.spread = as_current(spread)
        self.read = as_current(read)
        self.mix = as_current(mix)
        self.add_and_norm = as_current(add_and_norm)
        self.add_by_keys = as_current(add_by_keys)
        self.scaled_silu = as_current(scaled_silu)
        self.mean = as_current(mean)


def spread(x: torch.Tensor, count: int) -> torch.Tensor:
    return x[:, None].repeat(1, count, 1)


def read(
    layer: HyperLayer, streams: torch.Tensor, norm: Norm | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    (tokens, count, width), pieces = streams.shape, layer.piece_count
    products = streams.new_empty(tokens, pieces, layer.pieces.shape.rows // pieces)
    linear_by_heads(layer.pieces, streams.view(tokens, pieces, -1), products)
    out = streams.new_empty(tokens, width)
    shares = streams.new_empty(tokens, 1 + count, count) if len(layer.biases) > count else None
    _read[(tokens,)](
        streams=streams,
        products=products,
        scales=layer.scales,
        biases=layer.biases,
        weight=norm.weight if norm else None,
        out=out,
        shares=shares,
        input_epsilon=float(layer.norm_epsilon),
        epsilon=float(layer.epsilon),
        output_epsilon=float(norm.epsilon if norm else 0),
        COUNT=count,
        PIECES=pieces,
        ROWS=products.shape[2],
        ROUNDS=layer.rounds,
        **_whole_rows(width, count),
    )
    return out, shares


def mix(streams: torch.Tensor, branch: torch.Tensor, shares: torch.Tensor) -> None:
    tokens, count, width = streams.shape
    _mix[tokens, triton.cdiv(width, _BLOCK)](
        streams=streams, branch=branch, shares=shares, COUNT=count, WIDTH=width, BLOCK=_BLOCK
    )


def add_and_norm(streams: torch.Tensor, pending: Pending | None, norm: Norm) -> torch.Tensor:
    (tokens, count, width), out = streams.shape, torch.empty_like(streams)
    branch, gates = pending or (None, None)
    _add_and_norm[tokens, count](
        streams=streams,
        branch=branch,
        gates=gates,
        weight=norm.weight,
        out=out,
        epsilon=float(norm.epsilon),
        gate_stride=0 if gates is None else gates.stride(0),
        COUNT=count,
        **_whole_rows(width),
    )
    return out


def add_by_keys(
    streams: torch.Tensor, keys_and_value: torch.Tensor, norms: Sequence[Norm]
) -> torch.Tensor:
    (tokens, count, width), out = streams.shape, torch.empty_like(streams)
    [epsilon] = {norm.epsilon for norm in norms}
    _add_by_keys[tokens, count](
        streams=streams,
        inputs=keys_and_value,
        key_weight=norms[0].weight,
        query_weight=norms[1].weight,
        out_weight=norms[2].weight,
        out=out,
        epsilon=float(epsilon),
        COUNT=count,
        **_whole_rows(width),
    )
    return out


def scaled_silu(x: torch.Tensor, scale: float) -> torch.Tensor:
    (tokens, width), out = x.shape, x.new_empty(x.shape)
    _scaled_silu[tokens, triton.cdiv(width, _BLOCK)](
        x=x, out=out, scale=float(scale), STRIDE=x.stride(0), WIDTH=width, BLOCK=_BLOCK
    )
    return out


def mean(streams: torch.Tensor, gates: torch.Tensor | None) -> torch.Tensor:
    tokens, count, width = streams.shape
    out = streams.new_empty(tokens, width)
    _mean[tokens, triton.cdiv(width, _BLOCK)](
        streams=streams, gates=gates, out=out, COUNT=count, WIDTH=width, BLOCK=_BLOCK
    )
    return out
