"""Draws a token from each row of float32 logits [rows, vocabulary], without sorting them.

Tokens are ordered by logit, and the lower id wins a tie. A token weighs exp((logit - peak) /
temperature). top_k, then top_p, then min_p each keep a prefix of that order, and the draw is the
last token of the shortest prefix that has `uniform` times the kept mass.

The best token of each of some groups gives a floor that all those prefixes lie above. The tokens
above it are listed, and there are usually few. Their weights are summed as integers, so that the
order in which programs list them changes no draw.
"""

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.launch import StartsEarly, await_inputs

# A row of parameters: temperature, top_k, top_p, min_p and a uniform number.
PARAMETERS = tl.constexpr(5)
# Runs of tokens are dealt to the groups in turn, as likely tokens tend to have nearby ids.
_GROUPS, _RUN = tl.constexpr(256), tl.constexpr(8)
# A list up to this long is ranked pair by pair. A longer one is bisected, a piece at a time.
_SHORT, _PIECE = tl.constexpr(128), tl.constexpr(4096)
_BLOCK = 2048
_PEAK_WEIGHT = tl.constexpr(2.0**40)
# A key is a logit's bits, made to order as integers do, and then the token's, inverted.
_TOKEN_BITS = tl.constexpr(24)
_LAST_TOKEN = tl.constexpr((1 << 24) - 1)
_NO_KEY, _ENDLESS = tl.constexpr(-(1 << 60)), tl.constexpr(1 << 60)


@triton.jit
def _keys(logits: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True))
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return (ordered.to(tl.int64) << _TOKEN_BITS) | (_LAST_TOKEN - tokens)


@triton.jit
def _logits(keys: tl.tensor) -> tl.tensor:
    ordered = (keys >> _TOKEN_BITS).to(tl.int32)
    logits = tl.where(ordered < 0, ordered ^ 0x7FFFFFFF, ordered).to(tl.float32, bitcast=True)
    return tl.where(keys == _NO_KEY, -float("inf"), logits)


@triton.jit
def _weights(logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """All are 0 under a peak that is not finite."""
    is_finite = tl.abs(peak) < float("inf")
    gaps = tl.where(is_finite, logits - tl.where(is_finite, peak, 0.0), -float("inf"))
    return tl.exp(gaps * (1 / temperature))


@triton.jit
def _whole(weights: tl.tensor) -> tl.tensor:
    return (weights * _PEAK_WEIGHT).to(tl.int64)


@StartsEarly
@triton.jit
def _survey_groups(
    logits: tl.tensor,
    parameters: tl.tensor,
    best_keys: tl.tensor,
    masses: tl.tensor,
    VOCABULARY: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    """Each group's best key, and its mass if that token weighed 1."""
    await_inputs()
    row, group = tl.program_id(1).to(tl.int64), tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    member = tl.arange(0, MEMBERS)[None, :]
    token = (member // _RUN * _GROUPS + group[:, None]) * _RUN + member % _RUN
    values = tl.load(logits + row * VOCABULARY + token, token < VOCABULARY, other=-float("inf"))
    values = tl.where(values == values, values, float("inf"))  # A NaN fails the draw too.
    best = tl.max(_keys(values, token), 1)
    weights = _weights(values, _logits(best)[:, None], tl.load(parameters + row * PARAMETERS))
    tl.store(best_keys + row * _GROUPS + group, best)
    tl.store(masses + row * _GROUPS + group, tl.sum(weights, 1))


@StartsEarly
@triton.jit
def _find_floor(
    parameters: tl.tensor,
    best_keys: tl.tensor,
    masses: tl.tensor,
    floors: tl.tensor,
    summaries: tl.tensor,
    counts: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    """The least key that matters. A summary is the peak, the whole mass and the least weight."""
    await_inputs()
    row, group = tl.program_id(0), tl.arange(0, _GROUPS)
    own = parameters + row * PARAMETERS
    temperature, top_k, top_p, min_p = (
        tl.load(own),
        tl.load(own + 1),
        tl.load(own + 2),
        tl.load(own + 3),
    )
    keys = tl.load(best_keys + row * _GROUPS + group)
    peak = _logits(tl.max(keys))
    weights = _weights(_logits(keys), peak, temperature)
    total = tl.sum(weights * tl.load(masses + row * _GROUPS + group))
    if top_k < VOCABULARY:
        amounts, wanted, least = tl.full((_GROUPS,), 1.0, tl.float32), top_k, tl.zeros_like(total)
    else:
        reach = tl.where((top_p < 1) | (min_p > 0), top_p, tl.load(own + 4))
        # With a margin for rounding. Tokens under `least` have, together, less than is left out.
        amounts, wanted = weights, reach * total * 1.00001
        least = tl.maximum((total - wanted) / VOCABULARY, min_p)
    reached = tl.sum(tl.where(keys[:, None] >= keys[None, :], amounts[:, None], 0.0), 0)
    tl.store(floors + row, tl.max(tl.where(reached >= wanted, keys, _NO_KEY)))
    tl.store(summaries + 3 * row, peak)
    tl.store(summaries + 3 * row + 1, total)
    tl.store(summaries + 3 * row + 2, tl.maximum(tl.minimum(least, 1.0), 1 / _PEAK_WEIGHT))
    tl.store(counts + row, 0)


@StartsEarly
@triton.jit
def _list_candidates(
    logits: tl.tensor,
    parameters: tl.tensor,
    floors: tl.tensor,
    summaries: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, token = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * VOCABULARY + token, token < VOCABULARY, other=-float("inf"))
    peak, least = tl.load(summaries + 3 * row), tl.load(summaries + 3 * row + 2)
    weights = _weights(values, peak, tl.load(parameters + row * PARAMETERS))
    keys = _keys(values, token)
    is_listed = (keys >= tl.load(floors + row)) & (weights >= least)
    count = tl.sum(is_listed.to(tl.int32))
    if count > 0:
        first = tl.atomic_add(counts + row, count, sem="relaxed")
        place = first + tl.cumsum(is_listed.to(tl.int32), 0) - 1
        tl.store(lists + row * VOCABULARY + place, keys, is_listed)


@triton.jit
def _from_key_up(candidates: tl.tuple, floor: tl.tensor, least: tl.tensor) -> tl.tuple:
    """The count, mass and last key of those with at least that key and that weight."""
    listed, length, peak, temperature = candidates
    counts, masses = tl.zeros((_PIECE,), tl.int32), tl.zeros((_PIECE,), tl.int64)
    last = tl.full((_PIECE,), _ENDLESS, tl.int64)
    for start in range(0, length, _PIECE):
        place = start + tl.arange(0, _PIECE)
        keys = tl.load(listed + place, place < length, other=_NO_KEY)
        weights = _weights(_logits(keys), peak, temperature)
        is_in = (keys >= floor) & (weights >= least)
        counts += is_in.to(tl.int32)
        masses += _whole(tl.where(is_in, weights, 0.0))
        last = tl.where(is_in, tl.minimum(last, keys), last)
    return tl.sum(counts), tl.sum(masses), tl.min(last)


@triton.jit
def _bisect(candidates: tl.tuple, wanted_count: tl.tensor, wanted_mass: tl.tensor) -> tl.tuple:
    """The last key and the mass of the shortest prefix that has either, or else of them all."""
    peak = candidates[2]
    # The prefix down to `low` has enough. That down to `high` has not, and is `too_few` long.
    high, too_few = _keys(peak, 0) + 1, 0
    count, mass, low = _from_key_up(candidates, _NO_KEY + 1, 0.0)
    while count - too_few > 1:
        middle = low + (high - low) // 2
        its_count, its_mass, last = _from_key_up(candidates, middle, 0.0)
        if (its_count > 0) & ((its_count >= wanted_count) | (its_mass >= wanted_mass)):
            count, mass, low = its_count, its_mass, last
        else:
            high, too_few = middle, its_count
    return low, mass


@triton.jit
def _prefix(
    candidates: tl.tuple, ranked: tl.tuple, wanted_count: tl.tensor, wanted_mass: tl.tensor
) -> tl.tuple:
    """As `_bisect`. `ranked` has a short list's keys, and the length and mass of each's prefix."""
    keys, counts, masses = ranked
    if candidates[1] <= _SHORT:
        has_enough = (counts >= tl.minimum(wanted_count, candidates[1])) | (masses >= wanted_mass)
        last = tl.max(tl.where(has_enough, keys, _NO_KEY))
        mass = tl.min(tl.where(has_enough, masses, _ENDLESS))
    else:
        last, mass = _bisect(candidates, wanted_count, wanted_mass)
    return last, mass


@triton.jit
def _share(mass: tl.tensor, share: tl.tensor) -> tl.tensor:
    return (mass.to(tl.float64) * share.to(tl.float64)).to(tl.int64)


@StartsEarly
@triton.jit
def _draw(
    parameters: tl.tensor,
    summaries: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    await_inputs()
    row, place = tl.program_id(0).to(tl.int64), tl.arange(0, _SHORT)
    own = parameters + row * PARAMETERS
    temperature, top_k, top_p, min_p = (
        tl.load(own),
        tl.load(own + 1),
        tl.load(own + 2),
        tl.load(own + 3),
    )
    listed, length = lists + row * VOCABULARY, tl.load(counts + row)
    peak, kept = tl.load(summaries + 3 * row), _whole(tl.load(summaries + 3 * row + 1))
    keys = tl.load(listed + place, place < length, other=_NO_KEY)
    weights = _weights(_logits(keys), peak, temperature)
    is_before = keys[:, None] >= keys[None, :]
    masses = tl.sum(tl.where(is_before, _whole(weights)[:, None], 0), 0)
    ranked = keys, tl.sum(is_before.to(tl.int32), 0), masses
    candidates = listed, length, peak, temperature
    if top_k < VOCABULARY:
        kept = _prefix(candidates, ranked, top_k.to(tl.int32), _ENDLESS)[1]
    if top_p < 1:
        kept = _prefix(candidates, ranked, length, _share(kept, top_p))[1]
    if min_p > 0:
        kept = tl.minimum(kept, _from_key_up(candidates, _NO_KEY + 1, tl.minimum(min_p, 1.0))[1])
    drawn = _prefix(candidates, ranked, length, _share(kept, tl.load(own + 4)))[0]
    tl.store(tokens + row, tl.where(length > 0, _LAST_TOKEN - (drawn & _LAST_TOKEN), -1))


def draw_tokens(logits: torch.Tensor, parameters: torch.Tensor) -> torch.Tensor:
    """One int32 token for each row, or -1 where the logits are not finite. Both are contiguous."""
    (rows, vocabulary), groups, run = logits.shape, _GROUPS.value, _RUN.value
    best_keys = logits.new_empty(rows, groups, dtype=torch.int64)
    floors = logits.new_empty(rows, dtype=torch.int64)
    lists = logits.new_empty(rows, vocabulary, dtype=torch.int64)
    masses, summaries = logits.new_empty(rows, groups), logits.new_empty(rows, 3)
    counts, tokens = (logits.new_empty(rows, dtype=torch.int32) for _ in range(2))
    members = run * triton.next_power_of_2(triton.cdiv(vocabulary, groups * run))
    together = max(1, _BLOCK // members)
    _survey_groups[groups // together, rows](
        logits, parameters, best_keys, masses, vocabulary, together, members, num_warps=8
    )
    _find_floor[(rows,)](
        parameters, best_keys, masses, floors, summaries, counts, vocabulary, num_warps=8
    )
    _list_candidates[triton.cdiv(vocabulary, _BLOCK), rows](
        logits, parameters, floors, summaries, counts, lists, vocabulary, _BLOCK, num_warps=8
    )
    _draw[(rows,)](parameters, summaries, counts, lists, tokens, vocabulary, num_warps=16)
    return tokens
