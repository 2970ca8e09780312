"""Draws a token from each row of float32 logits [rows, vocabulary], without sorting them.

top_k, then top_p, then min_p each keep a prefix of the order that candidates.py describes. The draw
is the last token of the shortest prefix that has `uniform` times the kept mass.

The best token of each of some groups gives a floor that all those prefixes lie above. The tokens
above it are listed, and there are usually few.
"""

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.candidates import (
    BINS,
    ENDLESS,
    LAST_TOKEN,
    NO_KEY,
    PEAK_WEIGHT,
    bins_of,
    from_key_up,
    keys_of,
    logits_of,
    prefix,
    rank,
    weights_of,
    whole,
)
from ktserve.kernels.gpu.launch import StartsEarly, await_inputs

# A row of parameters: temperature, top_k, top_p, min_p and a uniform number.
PARAMETERS = tl.constexpr(5)
# Runs of tokens are dealt to the groups in turn, as likely tokens tend to have nearby ids.
_GROUPS, _RUN = tl.constexpr(256), tl.constexpr(8)
_BLOCK = tl.constexpr(2048)


@triton.jit
def _parameters(table: tl.tensor, row: tl.tensor) -> tl.tuple:
    own = table + row * PARAMETERS
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3), tl.load(own + 4)


@StartsEarly
@triton.jit
def _survey_groups(
    logits: tl.tensor,
    table: tl.tensor,
    groups: tl.tuple,
    vocabulary: tl.tensor,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    """Each group's best key, and its mass if that token weighed 1."""
    await_inputs()
    best_keys, masses = groups
    row, group = tl.program_id(1).to(tl.int64), tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    member = tl.arange(0, MEMBERS)[None, :]
    token = (member // _RUN * _GROUPS + group[:, None]) * _RUN + member % _RUN
    values = tl.load(logits + row * vocabulary + token, token < vocabulary, other=-float("inf"))
    values = tl.where(values == values, values, float("inf"))  # A NaN fails the draw too.
    best = tl.max(keys_of(values, token), 1)
    weights = weights_of(values, logits_of(best)[:, None], _parameters(table, row)[0])
    tl.store(best_keys + row * _GROUPS + group, best)
    tl.store(masses + row * _GROUPS + group, tl.sum(weights, 1))


@StartsEarly
@triton.jit
def _find_floor(
    table: tl.tensor, groups: tl.tuple, summary: tl.tuple, listing: tl.tuple, vocabulary: tl.tensor
) -> None:
    """A summary is the least key that matters; and the peak, the mass and the least weight."""
    await_inputs()
    best_keys, masses = groups
    floors, scales = summary
    lengths, histograms, _ = listing
    row, group = tl.program_id(0), tl.arange(0, _GROUPS)
    temperature, top_k, top_p, min_p, uniform = _parameters(table, row)
    keys = tl.load(best_keys + row * _GROUPS + group)
    peak = logits_of(tl.max(keys))
    weights = weights_of(logits_of(keys), peak, temperature)
    total = tl.sum(weights * tl.load(masses + row * _GROUPS + group))
    if top_k < vocabulary:
        amounts, wanted, least = tl.full((_GROUPS,), 1.0, tl.float32), top_k, tl.zeros_like(total)
    else:
        reach = tl.where((top_p < 1) | (min_p > 0), top_p, uniform)
        # With a margin for rounding. Tokens under `least` have, together, less than is left out.
        amounts, wanted = weights, reach * total * 1.00001
        least = tl.maximum((total - wanted) / vocabulary, min_p)
    reached = tl.sum(tl.where(keys[:, None] >= keys[None, :], amounts[:, None], 0.0), 0)
    tl.store(floors + row, tl.max(tl.where(reached >= wanted, keys, NO_KEY)))
    tl.store(scales + 3 * row, peak)
    tl.store(scales + 3 * row + 1, total)
    tl.store(scales + 3 * row + 2, tl.maximum(tl.minimum(least, 1.0), 1 / PEAK_WEIGHT))
    tl.store(lengths + row, 0)
    tl.store(histograms + row * 2 * BINS + tl.arange(0, 2 * BINS), 0)


@StartsEarly
@triton.jit
def _list_candidates(
    logits: tl.tensor, table: tl.tensor, summary: tl.tuple, listing: tl.tuple, vocabulary: tl.tensor
) -> None:
    await_inputs()
    floors, scales = summary
    lengths, histograms, lists = listing
    row, token = tl.program_id(1).to(tl.int64), tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    values = tl.load(logits + row * vocabulary + token, token < vocabulary, other=-float("inf"))
    peak, least = tl.load(scales + 3 * row), tl.load(scales + 3 * row + 2)
    temperature = _parameters(table, row)[0]
    weights, keys = weights_of(values, peak, temperature), keys_of(values, token)
    is_listed = (keys >= tl.load(floors + row)) & (weights >= least)
    count = tl.sum(is_listed.to(tl.int32))
    if count > 0:
        first = tl.atomic_add(lengths + row, count, sem="relaxed")
        place = first + tl.cumsum(is_listed.to(tl.int32), 0) - 1
        tl.store(lists + row * 2 * vocabulary + place, keys, is_listed)
        bins = histograms + row * 2 * BINS + bins_of(values, peak, temperature)
        tl.atomic_add(bins, 1, is_listed, sem="relaxed")
        tl.atomic_add(bins + BINS, whole(weights), is_listed, sem="relaxed")


@StartsEarly
@triton.jit
def _draw(
    table: tl.tensor, scales: tl.tensor, listing: tl.tuple, tokens: tl.tensor, vocabulary: tl.tensor
) -> None:
    await_inputs()
    lengths, histograms, lists = listing
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p, min_p, uniform = _parameters(table, row)
    length, kept = tl.load(lengths + row), whole(tl.load(scales + 3 * row + 1))
    candidates = lists + row * 2 * vocabulary, length, tl.load(scales + 3 * row), temperature
    ranked, last = rank(candidates), tl.zeros_like(kept)
    # For top_k, top_p and the draw. As a loop, the search is compiled once.
    for stage in range(3):
        if (stage == 2) & (min_p > 0):
            kept = tl.minimum(kept, from_key_up(candidates, NO_KEY + 1, tl.minimum(min_p, 1.0))[1])
        if ((stage == 0) & (top_k < vocabulary)) | ((stage == 1) & (top_p < 1)) | (stage == 2):
            share = tl.where(stage == 1, top_p, uniform).to(tl.float64)
            mass = tl.where(stage == 0, ENDLESS, (kept.to(tl.float64) * share).to(tl.int64))
            count = tl.where(stage == 0, tl.minimum(top_k, length).to(tl.int32), length)
            last, kept = prefix(candidates, ranked, histograms + row * 2 * BINS, count, mass)
    tl.store(tokens + row, tl.where(length > 0, LAST_TOKEN - (last & LAST_TOKEN), -1))


def draw_tokens(logits: torch.Tensor, parameters: torch.Tensor) -> torch.Tensor:
    """One int32 token for each row, or -1 where the logits are not finite. Both are contiguous."""
    (rows, vocabulary), count, run = logits.shape, _GROUPS.value, _RUN.value

    def each_row(width: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return logits.new_empty(rows * width, dtype=dtype)

    groups = each_row(count), each_row(count, torch.float32)
    summary = each_row(1), each_row(3, torch.float32)
    listing = each_row(1, torch.int32), each_row(2 * BINS.value), each_row(2 * vocabulary)
    members = run * triton.next_power_of_2(triton.cdiv(vocabulary, count * run))
    together, tokens = max(1, _BLOCK.value // members), each_row(1, torch.int32)
    _survey_groups[count // together, rows](
        logits, parameters, groups, vocabulary, together, members, num_warps=8
    )
    _find_floor[(rows,)](parameters, groups, summary, listing, vocabulary, num_warps=8)
    _list_candidates[triton.cdiv(vocabulary, _BLOCK.value), rows](
        logits, parameters, summary, listing, vocabulary, num_warps=8
    )
    _draw[(rows,)](parameters, summary[1], listing, tokens, vocabulary, num_warps=16)
    return tokens
