"""Routed experts for a few tokens, of which several may choose one expert. See decode.py.

An expert's assignments form *groups* of up to eight, and each group reads the weights once. A
group is listed under its first assignment: the expert's address, and then its members or -1.
"""

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.gemm import fragments
from ktserve.kernels.gpu.gemm.fragments import (
    fragment_product,
    padded,
    shuffle_row,
    shuffled,
    token_of_thread,
)
from ktserve.kernels.gpu.launch import StartsEarly, await_briefly, await_inputs
from ktserve.kernels.gpu.moe.decode import activate, bias_offset, load_biases, run_assignments
from ktserve.kernels.gpu.quant.codebooks import codebooks_on
from ktserve.kernels.gpu.quant.formats import strip_at
from ktserve.kernels.matrices import ExpertShape
from ktserve.kernels.sizes import MOST_CAPTURED_TOKENS

_GROUP_WORDS = tl.constexpr(9)
# So few tokens, or assignments for each expert, share too little to make up for a third kernel.
_MOST_UNGROUPED_TOKENS, _MOST_UNGROUPED_LOAD = 5, 0.375
_WARPS = 4


@StartsEarly
@triton.jit
def _list_groups(
    ids: tl.tensor,
    addresses: tl.tensor,
    x: tl.tensor,
    groups: tl.tensor,
    inputs: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """It also shuffles the inputs, and clears the terms that no group will write."""
    await_briefly()
    own, assignment = tl.program_id(0), tl.arange(0, BLOCK)
    expert, group = tl.load(ids + own), groups + own * _GROUP_WORDS
    address = tl.load(addresses + expert, expert >= 0, other=0)
    token = own // TOP_K
    for first in range(own % TOP_K * 512, HIDDEN, TOP_K * 512):
        shuffle_row(x + token * HIDDEN, inputs + token * padded(HIDDEN), first, HIDDEN, 512)
    same = tl.load(ids + assignment, assignment < tl.num_programs(0), other=-1) == expert
    earlier = tl.sum((same & (assignment < own)).to(tl.int32))
    places = tl.where(same, tl.cumsum(same.to(tl.int32), 0) - 1 - earlier, -1)
    place = tl.arange(0, 8)
    members = tl.max(tl.where(places[None, :] == place[:, None], assignment[None, :], -1), axis=1)
    tl.store(group, tl.where(earlier % 8 == 0, address, 0))
    tl.store(group + 1 + place, members)
    if address == 0:
        for first in range(0, HIDDEN, 512):
            column = first + tl.arange(0, 512)
            tl.store(out + own * HIDDEN + column, 0.0, column < HIDDEN)


@triton.jit
def _members(group: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.load(group + 1 + place).to(tl.int32)


@StartsEarly
@triton.jit
def _activate_groups(
    codebooks: tl.tensor,
    groups: tl.tensor,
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
    own = tl.program_id(1)
    group = groups + own * _GROUP_WORDS
    address, loaded = tl.load(group), tl.maximum(_members(group, token_of_thread(WARPS)), own)
    if address != 0:
        # Programs that only write the padding repeat the last strip.
        row = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
        first = tl.minimum(tl.program_id(0) * 32, (INNER - 1) // 16 * 16)
        inputs = (x + loaded // TOP_K * padded(HIDDEN),)
        members = _members(group, tl.arange(0, 8)[None, :])
        strips = strip_at(address, codebooks, first // 16, HIDDEN, GATE_FORMAT)
        gate = fragment_product(strips, INNER - first, inputs, HIDDEN, GATE_FORMAT)
        strips = strip_at(address + UP_OFFSET, codebooks, first // 16, HIDDEN, UP_FORMAT)
        up = fragment_product(strips, INNER - first, inputs, HIDDEN, UP_FORMAT)
        activations = activate(gate, up, address, row, INNER, BIASES, ACTIVATION)
        targets = inner + members * padded(INNER) + shuffled(row)
        tl.store(targets, tl.where(row < INNER, activations, 0.0), members >= 0)


@StartsEarly
@triton.jit
def _project_groups(
    codebooks: tl.tensor,
    groups: tl.tensor,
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
    own, first = tl.program_id(1), tl.program_id(0) * 32
    group = groups + own * _GROUP_WORDS
    address, loaded = tl.load(group), tl.maximum(_members(group, token_of_thread(WARPS)), own)
    if address != 0:
        members = _members(group, tl.arange(0, 8)[None, :])
        row = first + tl.arange(0, 32)[:, None]
        shares = tl.load(weights + members, members >= 0)
        strips = strip_at(address + DOWN_OFFSET, codebooks, first // 16, INNER, FORMAT)
        inputs = (inner + loaded * padded(INNER),)
        sums = fragment_product(strips, HIDDEN - first, inputs, INNER, FORMAT)
        if BIASES:
            sums += load_biases(address + BIASES, row, 2 * INNER, HIDDEN)
        tl.store(out + members * HIDDEN + row, sums * shares, (members >= 0) & (row < HIDDEN))


def run_groups(
    shape: ExpertShape,
    addresses: torch.Tensor,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """As decode.run_assignments."""
    (tokens, top_k), hidden, width = ids.shape, shape.down.rows, shape.gate.rows
    count, codebooks = tokens * top_k, codebooks_on(x.device)
    inputs = fragments.new_shuffled(x, tokens, hidden)
    inner = fragments.new_shuffled(x, count, width)
    groups, out = ids.new_empty(count, _GROUP_WORDS.value), x.new_empty(tokens, top_k, hidden)
    block = triton.next_power_of_2(MOST_CAPTURED_TOKENS * top_k)
    _list_groups[(count,)](ids, addresses, x, groups, inputs, out, hidden, top_k, block)
    _activate_groups[inner.shape[1] // 32, count](
        *(codebooks, groups, inputs, inner, hidden, width, top_k, shape.offsets[1]),
        *(bias_offset(shape), tuple(shape.activation), shape.gate.format.name),
        *(shape.up.format.name, _WARPS),
        num_warps=_WARPS,
    )
    _project_groups[-(-hidden // 32), count](
        *(codebooks, groups, inner, weights, out, hidden, width, shape.offsets[2]),
        *(bias_offset(shape), shape.down.format.name, _WARPS),
        num_warps=_WARPS,
    )
    return out


def decode_terms(
    shape: ExpertShape,
    addresses: torch.Tensor,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """By whichever of the two is faster."""
    is_covered = all(map(fragments.covers, (shape.gate, shape.up, shape.down)))
    is_crowded = ids.numel() > _MOST_UNGROUPED_LOAD * len(addresses)
    run = (
        run_groups
        if is_covered and is_crowded and len(x) > _MOST_UNGROUPED_TOKENS
        else run_assignments
    )
    return run(shape, addresses, x, ids, weights)
