"""Reads Batch.states on the device: the chains among single tokens, and the slots of prompts."""

from collections.abc import Iterator

import triton
import triton.language as tl

from ktserve.kernels.batch import Batch

# One launch takes this many single tokens. A chain goes on in the next from the slot that it wrote.
CHAIN_ROWS = tl.constexpr(64)


def launches_of_rows(batch: Batch) -> Iterator[slice]:
    singles, size = batch.single_token_sequences, CHAIN_ROWS.value
    return (slice(first, min(singles, first + size)) for first in range(0, singles, size))


@triton.jit
def is_slot(slot: tl.tensor, like: tl.tensor) -> tl.tensor:
    """A mask, as the interpreter cannot broadcast the result of comparing scalars."""
    return tl.full(like.shape, slot, tl.int64) >= 0


@triton.jit
def read_links(states: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr = CHAIN_ROWS) -> tl.tuple:
    """The slots that every row reads and writes."""
    row = tl.arange(0, ROWS)
    reads = tl.load(states + 4 * row, row < rows, other=-1)
    return reads, tl.load(states + 4 * row + 1, row < rows, other=-1)


@triton.jit
def link_rows(links: tl.tuple) -> tl.tuple:
    """For every row, the one that it continues, and its slot to write unless a later row does.

    Each is -1 if there is none.
    """
    reads, writes = links
    row, other = tl.arange(0, reads.shape[0])[:, None], tl.arange(0, reads.shape[0])[None, :]
    before = tl.max(tl.where((other < row) & (writes[None, :] == reads[:, None]), other, -1), 1)
    is_overwritten = (other > row) & (writes[None, :] == writes[:, None])
    return before, tl.where(tl.max(is_overwritten.to(tl.int32), 1) > 0, -1, writes)


@triton.jit
def starts_chain(links: tl.tuple, row: tl.tensor, read: tl.tensor) -> tl.tensor:
    continued = (tl.arange(0, CHAIN_ROWS) < row) & (links[1] == read)
    return tl.max(continued.to(tl.int32)) == 0


@triton.jit
def follow(links: tl.tuple, states: tl.tensor, row: tl.tensor) -> tl.tuple:
    """The row that continues this one (CHAIN_ROWS if none), and this one's slots to write and to
    snapshot to. Each is -1 if it is not needed, as when the next row writes the same slot."""
    reads, writes = links
    other = tl.arange(0, CHAIN_ROWS)
    slots = states + 4 * tl.minimum(row, CHAIN_ROWS - 1)
    write, snapshot = tl.load(slots + 1), tl.load(slots + 2)
    continues = (other > row) & (reads == write)
    found = tl.min(tl.where(continues, 2 * other + (writes == write).to(tl.int32), 2 * CHAIN_ROWS))
    return found // 2, tl.where(found % 2 == 1, -1, write).to(tl.int64), snapshot.to(tl.int64)


@triton.jit
def read_prompt(token_starts: tl.tensor, states: tl.tensor, sequence: tl.tensor) -> tl.tuple:
    """Its first token and length, its three slots, and its tokens before a snapshot, or 0."""
    first, row = tl.load(token_starts + sequence), states + 4 * sequence
    count = tl.load(token_starts + sequence + 1) - first
    read, write = tl.load(row).to(tl.int64), tl.load(row + 1).to(tl.int64)
    snapshot = tl.load(row + 2).to(tl.int64)
    after = tl.where(snapshot >= 0, tl.load(row + 3), 0)
    return first.to(tl.int64), count, read, write, snapshot, after
