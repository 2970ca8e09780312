"""The GPU's side of the polled hand-off. csrc/runtime/handoff.h gives the protocol."""

import triton
import triton.language as tl

from ktserve.kernels.cpu.extension import native
from ktserve.kernels.gpu.launch import StartsEarly, await_inputs
from ktserve.kernels.gpu.moe.admission import choose_fetches, place_fetches, record_trades
from ktserve.kernels.gpu.quant.fields import INTERPRETED

_SERVED = tl.constexpr(native.SERVED)
_HEARTBEAT = tl.constexpr(native.HEARTBEAT)
_ERROR = tl.constexpr(native.ERROR)
_LAYER = tl.constexpr(native.LAYER)
_TOKENS = tl.constexpr(native.TOKENS)
_POSTED = tl.constexpr(native.POSTED)
_TIMED_OUT = tl.constexpr(native.TIMED_OUT)

# Where fetching never pays by itself, the cache still gets a fetch this often. It is prime, so
# that every layer has its turn.
_FORCED_FETCH_PERIOD = tl.constexpr(13)


@triton.jit
def _post(control: tl.tensor, request: tl.tensor) -> None:
    """A store and no atomic exchange, as PCIe need not carry atomic operations to RAM."""
    tl.debug_barrier()
    if request is not None:
        flag = control + _POSTED + tl.program_id(0)
        if INTERPRETED:
            tl.store(flag, request)
        else:
            tl.inline_asm_elementwise(
                "{.reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;"
                " @first st.release.sys.global.b32 [$1], $2;}",
                "=&r,l,r",
                [flag.to(tl.int64), request],
                tl.int32,
                is_pure=False,
                pack=1,
            )


@triton.jit
def _find_in_ram(entries: tl.tensor, ram_addresses: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    slot = tl.load(entries, wanted, other=-1, volatile=True)
    return slot, tl.load(ram_addresses + slot, slot >= 0, other=0)


@StartsEarly
@triton.jit(do_not_specialize=["layer", "staging", "slots", "copies"])
def submit(
    x: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    control: tl.tensor,
    posted_x: tl.tensor,
    posted_ids: tl.tensor,
    posted_weights: tl.tensor,
    state: tl.tensor,
    fetch_counts: tl.tensor,
    step_addresses: tl.tensor,
    table: tl.tensor,
    all_scores: tl.tensor,
    fetches: tl.tensor,
    tally: tl.tensor,
    slot_addresses: tl.tensor,
    owners: tl.tensor,
    slots: tl.tensor,
    staging: tl.tensor,
    layer: tl.tensor,
    copies: tl.tensor,
    ram_slots: tl.tensor,
    ram_addresses: tl.tensor,
    POLLED: tl.constexpr,
    ALL_PINNED: tl.constexpr,
    HOME_MARGIN: tl.constexpr,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BYTES: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    ASSIGNMENT_BLOCK: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """Each program posts a token. The first also divides the experts between the CPU and GPU."""
    await_inputs()
    token, column = tl.program_id(0), tl.arange(0, HIDDEN_BLOCK)
    request = tl.load(state) + 1 if POLLED else None
    at = token * HIDDEN + column
    tl.store(posted_x + at, tl.load(x + at, column < HIDDEN), column < HIDDEN)
    if token > 0:
        _post(control, request)
    else:
        assignment, expert = tl.arange(0, ASSIGNMENT_BLOCK), tl.arange(0, EXPERT_BLOCK)
        real, first = assignment < tl.num_programs(0) * TOP_K, layer * EXPERTS
        chosen = tl.load(ids + assignment, real, other=-1).to(tl.int32)
        tl.store(posted_weights + assignment, tl.load(weights + assignment, real), real)
        addresses = tl.load(table + first + expert, expert < EXPERTS, other=0)
        scores = tl.load(all_scores + first + expert, expert < EXPERTS, other=0.0)
        turn = tl.load(state + 2)
        uses = tl.histogram(tl.maximum(chosen, 0), EXPERT_BLOCK, chosen >= 0)
        scores += uses
        missing = (uses > 0) & (addresses == 0)
        misses = tl.sum(missing.to(tl.int32))
        if ALL_PINNED:
            fetchable, candidates = missing, misses
        else:
            ram_slot, sources = _find_in_ram(ram_slots + first + expert, ram_addresses, missing)
            fetchable = sources != 0
            candidates = tl.sum(fetchable.to(tl.int32))
        forced = (turn % _FORCED_FETCH_PERIOD == 0) & (slots > 0) & (candidates > 0)
        count = tl.maximum(tl.load(fetch_counts + candidates), forced.to(tl.int32))
        rank = choose_fetches(fetchable, scores, count)
        on_cpu = tl.gather((missing & (rank < 0)).to(tl.int32), tl.maximum(chosen, 0), 0)
        tl.store(posted_ids + assignment, tl.where(on_cpu > 0, chosen, -2 - chosen), real)
        tl.store(control + _LAYER, layer)
        tl.store(control + _TOKENS, tl.num_programs(0))
        _post(control, request)

        if ALL_PINNED:
            # This crosses PCIe, so it waits until the CPU has its work.
            ram_slot, sources = _find_in_ram(ram_slots + first + expert, ram_addresses, rank >= 0)
        tl.store(all_scores + first + expert, scores, expert < EXPERTS)
        tl.store(state + 2, (turn + 1) & 0x3FFFFFFF)
        tl.store(fetches, count)
        if count > 0:
            addresses = place_fetches(
                (table, all_scores, fetches, staging.to(tl.int64)),
                (slot_addresses, owners, slots, copies),
                (first, ram_slot, sources, addresses, scores, uses > 0),
                rank,
                count,
                turn,
                BYTES,
                WINDOW,
                HOME_MARGIN,
            )
        tl.store(step_addresses + expert, addresses, expert < EXPERTS)
        kind, hits = tl.arange(0, 4), tl.sum((uses > 0).to(tl.int32)) - misses
        counts = tl.where(kind == 0, hits, tl.where(kind == 1, count, misses - count))
        tl.atomic_add(tally + kind, counts.to(tl.int64), kind < 3, sem="relaxed")


@StartsEarly
@triton.jit(do_not_specialize=["patience"])
def finish(
    control: tl.tensor,
    state: tl.tensor,
    patience: tl.tensor,
    fetches: tl.tensor,
    ram_slots: tl.tensor,
    tally: tl.tensor,
    POLLED: tl.constexpr,
    TRADES: tl.constexpr,
    FETCH_BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    if POLLED:
        _wait(control, state, patience)
    if TRADES:
        record_trades(fetches, ram_slots, tally, FETCH_BLOCK)


@triton.jit
def _wait(control: tl.tensor, state: tl.tensor, patience: tl.tensor) -> None:
    """After one expiry no later wait spins, so the graph drains."""
    request = tl.load(state) + 1
    left = tl.where(tl.load(state + 1) == 0, patience, 0)
    beat = request * 0
    while (tl.load(control + _SERVED, volatile=True) != request) & (left > 0):
        left -= 1
        if left % 1024 == 1:
            latest = tl.load(control + _HEARTBEAT, volatile=True)
            left = tl.where(latest != beat, patience, left)
            beat = latest
    tl.debug_barrier()
    if left == 0:
        tl.store(state + 1, 1)
        tl.store(control + _ERROR, _TIMED_OUT)
    tl.store(state, request)
