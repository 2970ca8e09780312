"""Kernels that treat each token's row alone. devices/interface.py gives their formulas."""

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.launch import StartsEarly, await_briefly
from ktserve.kernels.layers import Norm, Routing, TokenExperts

_EXCLUDED = tl.constexpr(-(2**31))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 87.0)))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@StartsEarly
@triton.jit
def _add_and_norm(
    residual: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    branch_scale: tl.tensor,
    epsilon: tl.tensor,
    gain: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_briefly()
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(residual + at, inside, other=0.0)
    weights = tl.load(weight + column, inside)
    if branch is not None:
        x += branch_scale * tl.load(branch + at, inside, other=0.0)
        tl.store(residual + at, x, inside)
    tl.store(out + at, x * (gain * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)) * weights, inside)


@StartsEarly
@triton.jit
def _normalise(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_briefly()
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(x + token * STRIDE + column, column < WIDTH, other=0.0)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * tl.load(weight + column, column < WIDTH)
    tl.store(out + token * OUT_STRIDE + column, row, column < WIDTH)


@StartsEarly
@triton.jit
def _add_gated(
    total: tl.tensor, x: tl.tensor, gates: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    await_briefly()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = token * WIDTH + column, column < WIDTH
    row = tl.load(x + at, inside)
    if gates is not None:
        row *= sigmoid(tl.load(gates + token))
    tl.store(total + at, tl.load(total + at, inside) + row, inside)


@triton.jit
def _ordered_bits(x: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, all above _EXCLUDED. They give valid ids among NaNs."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _ranks(keys: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The place of each of the COUNT greatest, and -1 for the others."""
    index, rank = tl.arange(0, keys.shape[0]), tl.full(keys.shape, -1, tl.int32)
    for place in tl.static_range(COUNT):
        best = index == tl.min(tl.where(keys == tl.max(keys), index, keys.shape[0]))
        rank = tl.where(best, place, rank)
        keys = tl.where(best, _EXCLUDED, keys)
    return rank


@triton.jit
def _in_best_groups(
    choices: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    BY_TWO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    expert, group = tl.arange(0, choices.shape[0])[None, :], tl.arange(0, BLOCK)
    members = expert // SIZE == group[:, None]
    table = tl.where(members, choices[None, :], -float("inf"))
    best, where = tl.max(table, axis=1, return_indices=True)
    if BY_TWO:
        best += tl.max(tl.where(expert == where[:, None], -float("inf"), table), axis=1)
    kept = _ranks(tl.where(group < GROUPS, _ordered_bits(best), _EXCLUDED), KEPT) >= 0
    return tl.max((members & kept[:, None]).to(tl.int32), axis=0) > 0


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The series keeps the bits that 1 + small would lose, which renormalising brings out."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.05, series, tl.log(1 + small))


@StartsEarly
@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    token_ids: tl.tensor,
    gains: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    SIGMOID: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    BY_TWO: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
) -> None:
    await_briefly()
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    allowed = expert < EXPERTS
    values = tl.load(logits + token * EXPERTS + expert, allowed, other=-float("inf"))
    if SOFTPLUS:
        scores = tl.sqrt(_softplus(values))
    else:
        scores = sigmoid(values) if SIGMOID else tl.exp(values - tl.max(values))
    choices = scores
    if bias is not None:
        choices += tl.load(bias + expert, allowed, other=0.0)
    if KEPT < GROUPS:
        allowed &= _in_best_groups(choices, EXPERTS // GROUPS, GROUPS, KEPT, BY_TWO, GROUP_BLOCK)
    if table is None:
        rank = _ranks(tl.where(allowed, _ordered_bits(choices), _EXCLUDED), TOP_K)
    else:
        row, rank = table + tl.load(token_ids + token) * TOP_K, tl.full((BLOCK,), -1, tl.int32)
        for place in tl.static_range(TOP_K):
            rank = tl.where(expert == tl.load(row + place), place, rank)
    if RENORMALISE:
        scores /= tl.sum(tl.where(rank >= 0, scores, 0.0)) + 1e-20
    elif not SIGMOID:
        scores /= tl.sum(scores)
    if gains is not None:
        scores *= tl.load(gains + expert, expert < EXPERTS, other=0.0)
    tl.store(ids + token * TOP_K + rank, expert, rank >= 0)
    tl.store(weights + token * TOP_K + rank, scores * SCALE, rank >= 0)


@triton.jit(do_not_specialize=["tokens"])
def _fill_awaited(
    ids: tl.tensor, sampled: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    known = tl.load(ids + token, token < tokens, other=0)
    # A failed draw is negative too. Its request is about to end, so any token will do.
    tl.store(ids + token, tl.maximum(tl.load(sampled - 1 - known, known < 0), 0), known < 0)


def add_and_norm(
    residual: torch.Tensor,
    branch: torch.Tensor | None,
    branch_scale: float,
    norm: Norm,
    gain: float,
) -> torch.Tensor:
    tokens, width = residual.shape
    out, block = torch.empty_like(residual), triton.next_power_of_2(width)
    _add_and_norm[(tokens,)](
        *(residual, branch, norm.weight, out),
        *(float(branch_scale), float(norm.epsilon), float(gain), width, block),
        num_warps=max(1, min(16, block // 256)),
    )
    return out


def normalise(x: torch.Tensor, norm: Norm, out: torch.Tensor) -> torch.Tensor:
    tokens, width = x.shape
    _normalise[(tokens,)](
        *(x, norm.weight, out, float(norm.epsilon)),
        *(x.stride(0), out.stride(0), width, triton.next_power_of_2(width)),
    )
    return out


def add_gated(total: torch.Tensor, x: torch.Tensor, gates: torch.Tensor | None) -> torch.Tensor:
    tokens, width = total.shape
    _add_gated[tokens, triton.cdiv(width, 1024)](total, x, gates, width, 1024)
    return total


def route(
    logits: torch.Tensor,
    routing: Routing,
    bias: torch.Tensor | None,
    fixed: TokenExperts | None = None,
    gains: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, routing.top_k)
    ids = torch.empty_like(weights, dtype=torch.int64)
    blocks = map(triton.next_power_of_2, (experts, routing.groups))
    inputs = (logits, bias, *(fixed or (None, None)), gains)
    _route[(tokens,)](*inputs, ids, weights, experts, *routing, *blocks, num_warps=1)
    return ids, weights


def fill_awaited_tokens(ids: torch.Tensor, sampled: torch.Tensor) -> None:
    """Replaces each negative id by sampled[-1 - id]."""
    _fill_awaited[(triton.cdiv(len(ids), 128),)](ids, sampled, len(ids), 128)
