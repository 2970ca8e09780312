"""Searches an unordered list of a row's tokens for a prefix of their order, in one program.

Tokens are ordered by logit, and the lower id wins a tie; a token's int64 *key* orders alike. It
weighs exp((logit - peak) / temperature). Masses are sums of weights made whole, so that they do not
depend on the order of the list.

`candidates` are the list of keys, its length, the peak and the temperature.
"""

import triton
import triton.language as tl

# A list up to this long is ranked pair by pair. A longer one is bisected, a piece at a time.
_SHORT, _PIECE = tl.constexpr(128), tl.constexpr(4096)
# But first it is narrowed to one bin of a histogram of log-weights: the counts, then the masses.
BINS = tl.constexpr(2048)
PEAK_WEIGHT = tl.constexpr(2.0**40)  # So a listed token's log-weight is above -28.
# A key is a logit's bits, made to order as integers do, and then the token's, inverted.
_TOKEN_BITS = tl.constexpr(24)
LAST_TOKEN = tl.constexpr((1 << 24) - 1)
NO_KEY, ENDLESS = tl.constexpr(-(1 << 60)), tl.constexpr(1 << 60)


@triton.jit
def keys_of(logits: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True))
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return (ordered.to(tl.int64) << _TOKEN_BITS) | (LAST_TOKEN - tokens)


@triton.jit
def logits_of(keys: tl.tensor) -> tl.tensor:
    ordered = (keys >> _TOKEN_BITS).to(tl.int32)
    logits = tl.where(ordered < 0, ordered ^ 0x7FFFFFFF, ordered).to(tl.float32, bitcast=True)
    return tl.where(keys == NO_KEY, -float("inf"), logits)


@triton.jit
def weights_of(logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """All are 0 under a peak that is not finite."""
    is_finite = tl.abs(peak) < float("inf")
    gaps = tl.where(is_finite, logits - tl.where(is_finite, peak, 0.0), -float("inf"))
    return tl.exp(gaps * (1 / temperature))


@triton.jit
def bins_of(logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.minimum((peak - logits) * (BINS / 28 / temperature), BINS - 1).to(tl.int32)


@triton.jit
def whole(weights: tl.tensor) -> tl.tensor:
    return (weights * PEAK_WEIGHT).to(tl.int64)


@triton.jit
def from_key_up(candidates: tl.tuple, floor: tl.tensor, least: tl.tensor) -> tl.tuple:
    """The count, mass and last key of those with at least that key and that weight."""
    listed, length, peak, temperature = candidates
    counts, masses = tl.zeros((_PIECE,), tl.int32), tl.zeros((_PIECE,), tl.int64)
    last = tl.full((_PIECE,), ENDLESS, tl.int64)
    for start in range(0, length, _PIECE):
        place = start + tl.arange(0, _PIECE)
        keys = tl.load(listed + place, place < length, other=NO_KEY)
        weights = weights_of(logits_of(keys), peak, temperature)
        is_in = (keys >= floor) & (weights >= least)
        counts += is_in.to(tl.int32)
        masses += whole(tl.where(is_in, weights, 0.0))
        last = tl.where(is_in, tl.minimum(last, keys), last)
    return tl.sum(counts), tl.sum(masses), tl.min(last)


@triton.jit
def _bisect(candidates: tl.tuple, wanted_count: tl.tensor, wanted_mass: tl.tensor) -> tl.tuple:
    peak = candidates[2]
    # The prefix down to `low` has enough. That down to `high` has not, and is `too_few` long.
    high, too_few = keys_of(peak, 0) + 1, 0
    count, mass, low = from_key_up(candidates, NO_KEY + 1, 0.0)
    while count - too_few > 1:
        middle = low + (high - low) // 2
        its_count, its_mass, last = from_key_up(candidates, middle, 0.0)
        if (its_count > 0) & ((its_count >= wanted_count) | (its_mass >= wanted_mass)):
            count, mass, low = its_count, its_mass, last
        else:
            high, too_few = middle, its_count
    return low, mass


@triton.jit
def rank(candidates: tl.tuple) -> tl.tuple:
    """A short list's keys, and the length and mass of the prefix that ends in each."""
    listed, length, peak, temperature = candidates
    place = tl.arange(0, _SHORT)
    keys = tl.load(listed + place, place < length, other=NO_KEY)
    weights, is_before = (
        weights_of(logits_of(keys), peak, temperature),
        keys[:, None] >= keys[None, :],
    )
    masses = tl.sum(tl.where(is_before, whole(weights)[:, None], 0), 0)
    return keys, tl.sum(is_before.to(tl.int32), 0), masses


@triton.jit
def _among_ranked(ranked: tl.tuple, wanted_count: tl.tensor, wanted_mass: tl.tensor) -> tl.tuple:
    keys, counts, masses = ranked
    has_enough = (counts >= wanted_count) | (masses >= wanted_mass)
    return tl.max(tl.where(has_enough, keys, NO_KEY)), tl.min(tl.where(has_enough, masses, ENDLESS))


@triton.jit
def _of_bin(candidates: tl.tuple, wanted_bin: tl.tensor) -> tl.tuple:
    """Copies its members to the room that follows the list."""
    listed, length, peak, temperature = candidates
    count = 0
    for start in range(0, length, _PIECE):
        place = start + tl.arange(0, _PIECE)
        keys = tl.load(listed + place, place < length, other=NO_KEY)
        is_in = ((bins_of(logits_of(keys), peak, temperature) == wanted_bin) & (place < length)).to(
            tl.int32
        )
        tl.store(listed + length + count + tl.cumsum(is_in, 0) - 1, keys, is_in > 0)
        count += tl.sum(is_in)
    tl.debug_barrier()
    return listed + length, count, peak, temperature


@triton.jit
def prefix(
    candidates: tl.tuple, ranked: tl.tuple, histogram: tl.tensor, count: tl.tensor, mass: tl.tensor
) -> tl.tuple:
    """The last key and the mass of the shortest prefix with that count or mass."""
    if candidates[1] <= _SHORT:
        last, its_mass = _among_ranked(ranked, count, mass)
    else:
        counts = tl.load(histogram + tl.arange(0, BINS))
        masses = tl.load(histogram + BINS + tl.arange(0, BINS))
        is_short = (tl.cumsum(counts, 0) < count) & (tl.cumsum(masses, 0) < mass)
        skipped = tl.sum(tl.where(is_short, masses, 0))
        count_left = count - tl.sum(tl.where(is_short, counts, 0)).to(tl.int32)
        members = _of_bin(candidates, tl.sum(is_short.to(tl.int32)))
        if members[1] <= _SHORT:
            last, its_mass = _among_ranked(
                rank(members), tl.minimum(count_left, members[1]), mass - skipped
            )
        else:
            last, its_mass = _bisect(members, count_left, mass - skipped)
        its_mass += skipped
    return last, its_mass
