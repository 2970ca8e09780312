"""Routed experts, found by address, so that they may lie anywhere in VRAM.

An *assignment* is one token's choice of one expert:

    out[t] = sum over assignments of weight * down(activation(gate(x[t]), up(x[t])))

BIASES is where an expert's biases start, or 0 if it has none.
"""

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.activation import gated
from ktserve.kernels.gpu.gemm.strips import strip_products, strip_warps
from ktserve.kernels.gpu.launch import StartsEarly, await_briefly, await_inputs
from ktserve.kernels.gpu.quant.codebooks import codebooks_on
from ktserve.kernels.gpu.quant.formats import strip_at
from ktserve.kernels.gpu.rowwise import sigmoid
from ktserve.kernels.matrices import STRIP_ROWS, ExpertShape

# A layer's assignments have strips enough to fill the GPU with so few.
_MOST_WARPS = 4


@triton.jit
def _address_of_assignment(
    ids: tl.tensor, addresses: tl.tensor, assignment: tl.tensor
) -> tl.tensor:
    expert = tl.load(ids + assignment)
    return tl.load(addresses + expert, expert >= 0, other=0)


@triton.jit
def load_biases(
    address: tl.tensor, rows: tl.tensor, FIRST: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(tl.float32)) + FIRST + rows, rows < ROWS, other=0.0)


@triton.jit
def activate(
    gate: tl.tensor,
    up: tl.tensor,
    address: tl.tensor,
    rows: tl.tensor,
    INNER: tl.constexpr,
    BIASES: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    if BIASES:
        gate += load_biases(address + BIASES, rows, 0, INNER)
        up += load_biases(address + BIASES, rows, INNER, INNER)
    return gated(gate, up, ACTIVATION)


def bias_offset(shape: ExpertShape) -> int:
    return shape.bias_offset if shape.has_biases else 0


@StartsEarly
@triton.jit
def _activate_assignments(
    codebooks: tl.tensor,
    ids: tl.tensor,
    addresses: tl.tensor,
    x: tl.tensor,
    inner: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    BIASES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATE_FORMAT: tl.constexpr,
    UP_FORMAT: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    await_inputs()
    strip, assignment = tl.program_id(0), tl.program_id(1)
    address = _address_of_assignment(ids, addresses, assignment)
    if address != 0:
        x += assignment // TOP_K * HIDDEN
        gate_strips = strip_at(address, codebooks, strip, HIDDEN, GATE_FORMAT)
        up_strips = strip_at(address + UP_OFFSET, codebooks, strip, HIDDEN, UP_FORMAT)
        if GATE_FORMAT == UP_FORMAT:
            gate, up = strip_products((gate_strips, up_strips), (x,), HIDDEN, UP_FORMAT, WARPS)
        else:
            gate = strip_products((gate_strips,), (x,), HIDDEN, GATE_FORMAT, WARPS)[0]
            up = strip_products((up_strips,), (x,), HIDDEN, UP_FORMAT, WARPS)[0]
        rows = strip * 16 + tl.arange(0, 16)
        activations = activate(gate, up, address, rows, INNER, BIASES, ACTIVATION)
        tl.store(inner + assignment * INNER + rows, activations, rows < INNER)


@StartsEarly
@triton.jit
def _project_assignments(
    codebooks: tl.tensor,
    ids: tl.tensor,
    addresses: tl.tensor,
    inner: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    DOWN_OFFSET: tl.constexpr,
    BIASES: tl.constexpr,
    FORMAT: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    await_inputs()
    strip, assignment = tl.program_id(0), tl.program_id(1)
    address = _address_of_assignment(ids, addresses, assignment)
    sums, rows = tl.zeros((16,), tl.float32), strip * 16 + tl.arange(0, 16)
    if address != 0:
        strips = strip_at(address + DOWN_OFFSET, codebooks, strip, INNER, FORMAT)
        sums = strip_products((strips,), (inner + assignment * INNER,), INNER, FORMAT, WARPS)[0]
        if BIASES:
            sums += load_biases(address + BIASES, rows, 2 * INNER, HIDDEN)
        sums *= tl.load(weights + assignment)
    tl.store(out + assignment * HIDDEN + rows, sums, rows < HIDDEN)


@StartsEarly
@triton.jit
def _add_up(
    parts: tl.tensor,
    from_cpu: tl.tensor,
    shared: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_briefly()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if from_cpu is not None:
        total = tl.load(from_cpu + token * HIDDEN + column, column < HIDDEN, volatile=True)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (token * PARTS + part) * HIDDEN + column, column < HIDDEN)
    if shared is not None:
        row = tl.load(shared + token * HIDDEN + column, column < HIDDEN)
        total += row if gates is None else row * sigmoid(tl.load(gates + token))
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)


def add_up(
    parts: torch.Tensor,
    from_cpu: torch.Tensor | None = None,
    shared: torch.Tensor | None = None,
    gates: torch.Tensor | None = None,
) -> torch.Tensor:
    """Sums [tokens, parts, hidden] over its parts, and adds rows that lie in pinned RAM.

    The last two are added as by rowwise.add_gated.
    """
    tokens, count, hidden = parts.shape
    out = parts.new_empty(tokens, hidden)
    _add_up[tokens, -(-hidden // 512)](parts, from_cpu, shared, gates, out, hidden, count, 512)
    return out


def run_assignments(
    shape: ExpertShape,
    addresses: torch.Tensor,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """The terms, [tokens, top_k, hidden]; zero where the id is negative or the address 0."""
    (tokens, top_k), hidden, width = ids.shape, shape.down.rows, shape.gate.rows
    inner, out = x.new_empty(tokens * top_k, width), x.new_empty(tokens, top_k, hidden)
    warps = min(_MOST_WARPS, strip_warps(shape.gate))
    _activate_assignments[triton.cdiv(width, STRIP_ROWS), tokens * top_k](
        codebooks_on(x.device),
        *(ids, addresses, x, inner, hidden, width, top_k, shape.offsets[1], bias_offset(shape)),
        *(tuple(shape.activation), shape.gate.format.name, shape.up.format.name, warps),
        num_warps=warps,
    )
    warps = min(_MOST_WARPS, strip_warps(shape.down))
    _project_assignments[triton.cdiv(hidden, STRIP_ROWS), tokens * top_k](
        codebooks_on(x.device),
        *(ids, addresses, inner, weights, out, hidden, width, shape.offsets[2]),
        *(bias_offset(shape), shape.down.format.name, warps),
        num_warps=warps,
    )
    return out
