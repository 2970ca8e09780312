"""Chooses the misses that the GPU fetches, and their slots. experts/cache.py has the policy.

A step's fetch list is a count, and then these words for each fetch: its source and its target, the
expert that it trades places with (or -1), its own expert, and its slot in RAM.
"""

import torch
import triton
import triton.language as tl

from ktserve.kernels.gpu.launch import StartsEarly, await_inputs

# An eviction looks at this many slots, a different run of them each time.
EVICTION_WINDOW = 1024
_FETCH_PROGRAMS = 64
_FETCH_WORDS = tl.constexpr(5)


def new_fetch_list(most: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(1 + _FETCH_WORDS.value * most, dtype=torch.int64, device=device)


def fetch(fetches: torch.Tensor, size: int, may_trade: bool) -> None:
    _fetch[(_FETCH_PROGRAMS,)](fetches, WORDS=size // 4, TRADES=may_trade, BLOCK=4096, num_warps=8)


@StartsEarly
@triton.jit
def _fetch(
    fetches: tl.tensor, WORDS: tl.constexpr, TRADES: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    await_inputs()
    PIECES: tl.constexpr = (WORDS + BLOCK - 1) // BLOCK
    for piece in range(
        tl.program_id(0), tl.load(fetches).to(tl.int32) * PIECES, tl.num_programs(0)
    ):
        entry = fetches + 1 + _FETCH_WORDS * (piece // PIECES)
        source = tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.int32)), 16)
        target = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(tl.int32)), 16)
        at = piece % PIECES * BLOCK + tl.arange(0, BLOCK)
        entering = tl.load(source + at, at < WORDS)
        if TRADES:
            trades = at < tl.where(tl.load(entry + 2) >= 0, WORDS, 0)
            leaving = tl.load(target + at, trades)
            tl.debug_barrier()
            tl.store(source + at, leaving, trades)
        tl.store(target + at, entering, at < WORDS)


@triton.jit
def record_trades(
    fetches: tl.tensor, ram_slots: tl.tensor, tally: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Tells the CPU's table of them. That is the GPU's to write only once the CPU has answered."""
    index = tl.arange(0, BLOCK)
    entry = fetches + 1 + _FETCH_WORDS * index
    left = tl.load(entry + 2, index < tl.load(fetches), other=-1)
    traded = left >= 0
    tl.store(ram_slots + left, tl.load(entry + 4, traded).to(tl.int32), traded)
    tl.store(ram_slots + tl.load(entry + 3, traded), -1, traded)
    tl.atomic_add(tally + 3, tl.sum(traded.to(tl.int64)), sem="relaxed")


@triton.jit
def choose_fetches(missing: tl.tensor, scores: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The rank of each of the `count` most used misses; -1 for all other experts."""
    expert = tl.arange(0, scores.shape[0])
    rank = tl.full(scores.shape, -1, tl.int32)
    for place in range(count):
        best = tl.argmax(tl.where(missing & (rank < 0), scores, -1.0), axis=0)
        rank = tl.where(expert == best, place, rank)
    return rank


@triton.jit
def place_fetches(
    cache: tl.tuple,
    pool: tl.tuple,
    layer: tl.tuple,
    rank: tl.tensor,
    count: tl.tensor,
    turn: tl.tensor,
    BYTES: tl.constexpr,
    WINDOW: tl.constexpr,
    HOME_MARGIN: tl.constexpr,
) -> tl.tensor:
    """Lists the fetches and updates the cache. Returns where each expert of the layer will be."""
    table, all_scores, fetches, staging = cache
    slot_addresses, owners, slots, copies = pool
    first, ram_slots, sources, addresses, scores, used = layer
    expert, place = tl.arange(0, rank.shape[0]), tl.arange(0, WINDOW)
    slot = (turn.to(tl.int64) * WINDOW + place) % tl.maximum(slots, 1)
    owner = tl.load(owners + slot)
    slot_address = tl.load(slot_addresses + slot)
    worth = tl.load(all_scores + owner, owner >= 0, other=-1.0)
    worth = tl.where(slot >= copies, worth + HOME_MARGIN, worth)
    own = (owner >= first) & (owner < first + rank.shape[0])
    in_use = own & (
        tl.gather(used.to(tl.int32), tl.where(own, owner - first, 0).to(tl.int32), 0) > 0
    )
    worth = tl.where(in_use | (place >= slots), float("inf"), worth)
    # Every thread has read the owners before any of them changes.
    tl.debug_barrier()
    for index in range(count):
        chosen = rank == index
        entering = first + tl.sum(tl.where(chosen, expert, 0))
        least, victim = tl.min(worth, axis=0, return_indices=True)
        target = staging + index * tl.cast(BYTES, tl.int64)
        leaving = tl.cast(-1, tl.int64)
        if tl.sum(tl.where(chosen, scores, 0.0)) > least:
            here = place == victim
            target = tl.sum(tl.where(here, slot_address, 0))
            leaving = tl.max(tl.where(here & (slot >= copies), owner, -1))
            tl.store(table + owner, 0, here & (owner >= 0))
            tl.store(owners + slot, entering, here)
            tl.store(table + entering, target)
            worth = tl.where(here, float("inf"), worth)
        entry = fetches + 1 + _FETCH_WORDS * index
        tl.store(entry, tl.sum(tl.where(chosen, sources, 0)))
        tl.store(entry + 1, target)
        tl.store(entry + 2, leaving)
        if leaving >= 0:
            tl.store(entry + 3, entering)
            tl.store(entry + 4, tl.sum(tl.where(chosen, ram_slots, 0)))
        addresses = tl.where(chosen, target, addresses)
    return addresses
