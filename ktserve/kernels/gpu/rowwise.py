"""Kernels that treat each token's row alone. kernels/interface.py gives their formulas."""

import torch
import triton
import triton.language as tl

from ktserve.kernels.interface import Norm


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(tl.minimum(-x, 87.0)))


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
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(residual + at, inside, other=0.0)
    weights = tl.load(weight + column, inside)
    if branch is not None:
        x += branch_scale * tl.load(branch + at, inside, other=0.0)
        tl.store(residual + at, x, inside)
    tl.store(out + at, x * (gain * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)) * weights, inside)


@triton.jit
def _swiglu(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * WIDTH
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row + column, column < WIDTH)
    up = tl.load(gate_up + 2 * row + WIDTH + column, column < WIDTH)
    tl.store(out + row + column, silu(gate) * up, column < WIDTH)


@triton.jit
def _route(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, other=-float("inf"))
    scores = tl.exp(values - tl.max(values))
    # Non-negative floats order as their bits do, and integers still give valid ids among NaNs.
    keys = tl.where(expert < EXPERTS, scores.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    rank = tl.full((BLOCK,), -1, tl.int32)
    for place in tl.static_range(TOP_K):
        best = expert == tl.min(tl.where(keys == tl.max(keys), expert, BLOCK))
        rank = tl.where(best, place, rank)
        keys = tl.where(best, -1, keys)
    total = tl.sum(tl.where(rank >= 0, scores, 0.0) if RENORMALISE else scores)
    tl.store(ids + token * TOP_K + rank, expert, rank >= 0)
    tl.store(weights + token * TOP_K + rank, scores / total, rank >= 0)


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


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _swiglu[tokens, triton.cdiv(width, 1024)](gate_up, out, width, 1024)
    return out


def route(logits: torch.Tensor, top_k: int, renormalise: bool) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, experts = logits.shape
    ids, weights = (
        logits.new_empty(tokens, top_k, dtype=torch.int64),
        logits.new_empty(tokens, top_k),
    )
    block = triton.next_power_of_2(experts)
    _route[(tokens,)](logits, ids, weights, experts, top_k, bool(renormalise), block, num_warps=1)
    return ids, weights


def fill_awaited_tokens(ids: torch.Tensor, sampled: torch.Tensor) -> None:
    """Replaces each negative id by sampled[-1 - id]."""
    _fill_awaited[(triton.cdiv(len(ids), 128),)](ids, sampled, len(ids), 128)
