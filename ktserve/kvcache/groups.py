"""Layers that cache alike form a group, with its own pool, tables and longest hit.

A hit is a count of pages: a sequence resumes at the end of them.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping

from ktserve.kvcache.disk import Entry
from ktserve.kvcache.keys import STATES, key_suffix
from ktserve.kvcache.moves import Moves
from ktserve.kvcache.pages import PagePool
from ktserve.kvcache.sizes import SCRATCH, first_page, pages_for, window_pages
from ktserve.kvcache.states import StatePool
from ktserve.kvcache.store import PrefixStore
from ktserve.kvcache.tables import CachedSequence, PageTable, StateSlots
from ktserve.settings import PAGE_TOKENS

# Copying out waits for the device, so this many pages go ahead of their eviction.
_SAVED_TOGETHER = 32
# A window is kept at every so many times its own length, so that any prefix has one nearby.
_CHECKPOINT_WINDOWS, _LEAST_CHECKPOINT_PAGES = 16, 64


class Group(ABC):
    pool: PagePool | StatePool

    def __init__(self, name: int, store: PrefixStore | None) -> None:
        self.name, self._store, self._suffix = name, store, key_suffix(name)

    def key(self, sequence: CachedSequence, page: int) -> bytes:
        return sequence.key(page) + self._suffix

    def has(self, sequence: CachedSequence, page: int) -> bool:
        key = self.key(sequence, page)
        return self.pool.find(key) is not None or (self._store is not None and key in self._store)

    def hit_keys(self, sequence: CachedSequence, hit: int) -> list[bytes]:
        """The entries that resuming takes."""
        return [self.key(sequence, page) for page in range(self._first_needed(hit), hit)]

    def longest_hit(self, sequence: CachedSequence, most: int) -> int:
        hit, page = most, most - 1
        while page >= self._first_needed(hit):
            hit = hit if self.has(sequence, page) else page
            page -= 1
        return hit

    def close_step(self, moves: Moves) -> None:
        """Adds the copies that keep what the step is about to overwrite."""
        if self._store:
            moves.saves = self._unstored(self.pool.evicted)
            moves.renewals = [key for key, _ in self.pool.evicted]
        self.pool.evicted.clear()

    def _unstored(self, rows: list[tuple[bytes, int]]) -> list[tuple[bytes, int]]:
        return [row for row in rows if row[0] not in self._store] if self._store else []

    @abstractmethod
    def _first_needed(self, hit: int) -> int:
        """The first page whose entry is needed to resume after `hit` pages."""

    @abstractmethod
    def needs(self, sequence: CachedSequence, hit: int) -> int:
        """How much of what its pool has available `admit` would take."""

    @abstractmethod
    def admit(
        self, sequence: CachedSequence, hit: int, stored: Mapping[bytes, Entry], moves: Moves
    ) -> None:
        """`stored` has the entries of the hit that are not in the pool."""

    @abstractmethod
    def finish(self, sequence: CachedSequence, start: int, end: int, slots: StateSlots) -> None:
        """Makes what a chunk computed available to other requests."""

    @abstractmethod
    def release(self, sequence: CachedSequence) -> None: ...


class PagedGroup(Group):
    pool: PagePool

    def __init__(self, window: int, pages: int, store: PrefixStore | None) -> None:
        super().__init__(window, store)
        self.pool = PagePool(pages)

    def _first_needed(self, hit: int) -> int:
        return first_page(self.name, hit * PAGE_TOKENS)

    def _admitted_pages(self, sequence: CachedSequence, hit: int) -> int:
        """The length of a table when its sequence is admitted."""
        return pages_for(len(sequence.tokens))

    def needs(self, sequence: CachedSequence, hit: int) -> int:
        found = map(self.pool.find, self.hit_keys(sequence, hit))
        held = sum(page is not None and self.pool.is_held(page) for page in found)
        return self._admitted_pages(sequence, hit) - self._first_needed(hit) - held

    def admit(
        self, sequence: CachedSequence, hit: int, stored: Mapping[bytes, Entry], moves: Moves
    ) -> None:
        first, keys = self._first_needed(hit), self.hit_keys(sequence, hit)
        table = sequence.tables[self.name] = PageTable(array("i", [SCRATCH]) * first, first, hit)
        found = list(map(self.pool.find, keys))
        # Held first, so that taking the others evicts none of them.
        for page in found:
            if page is not None:
                self.pool.hold(page)
        for key, page in zip(keys, found, strict=True):
            if page is None:
                page = self.pool.take()
                moves.restores.append((page, stored[key]))
                self.pool.publish(page, key)
            table.pages.append(page)
        self.extend(sequence, self._admitted_pages(sequence, hit) * PAGE_TOKENS)

    @property
    def awaits_saves(self) -> bool:
        """Whether a page that was taken for this step is still to be copied out."""
        return bool(self._unstored(self.pool.evicted + self.pool.evicted_passed))

    def reach(self, sequence: CachedSequence) -> int:
        """The furthest that `extend` could take the sequence."""
        return (len(sequence.tables[self.name].pages) + self.pool.available) * PAGE_TOKENS

    def extend(self, sequence: CachedSequence, end: int) -> None:
        pages = sequence.tables[self.name].pages
        pages.extend([self.pool.take() for _ in range(pages_for(end) - len(pages))])

    def finish(self, sequence: CachedSequence, start: int, end: int, slots: StateSlots) -> None:
        table = sequence.tables[self.name]
        for page in range(table.published, end // PAGE_TOKENS):
            self.pool.publish(table.pages[page], self.key(sequence, page))
        table.published = end // PAGE_TOKENS

    def release(self, sequence: CachedSequence) -> None:
        table = sequence.tables.pop(self.name)
        self.pool.release(table.pages[table.first :])

    def close_step(self, moves: Moves) -> None:
        pool = self.pool
        if self._unstored(pool.evicted):
            pool.evicted += pool.longest_idle(_SAVED_TOGETHER)
        if spares := self._unstored(pool.evicted_passed):
            moves.spares = spares + self._unstored(pool.longest_passed(_SAVED_TOGETHER))
        pool.evicted_passed.clear()
        super().close_step(moves)


class FullGroup(PagedGroup):
    """Layers that see every token. A sequence takes its whole prompt's pages when admitted."""

    def __init__(self, pages: int, store: PrefixStore | None) -> None:
        super().__init__(0, pages, store)

    def longest_hit(self, sequence: CachedSequence, most: int) -> int:
        # From the start, so that no page past the first miss is hashed.
        return next((page for page in range(most) if not self.has(sequence, page)), most)


class WindowGroup(PagedGroup):
    """Layers that see the last few tokens. A sequence frees its pages as its window moves on.

    Those around a resume point or a checkpoint are kept like any prefix. The rest last only where
    there is room to spare.
    """

    def _admitted_pages(self, sequence: CachedSequence, hit: int) -> int:
        whole = super()._admitted_pages(sequence, hit)
        return min(whole, self._first_needed(hit) + window_pages(self.name))

    def finish(self, sequence: CachedSequence, start: int, end: int, slots: StateSlots) -> None:
        super().finish(sequence, start, end, slots)
        table = sequence.tables[self.name]
        period = max(_LEAST_CHECKPOINT_PAGES, _CHECKPOINT_WINDOWS * pages_for(self.name))
        # It holds the window of its last full page, where a next turn would resume.
        for page in range(table.first, self._first_needed(table.published)):
            hits = [point // PAGE_TOKENS for point in sequence.resume_points]
            hits.append((page // period + 1) * period)
            keep = any(self._first_needed(hit) <= page <= hit for hit in hits)
            self.pool.release([table.pages[page]], keep)
            table.first = page + 1


class RecurrentGroup(Group):
    """Layers whose state cannot be rewound, so that a prefix counts only up to a snapshot.

    One that is evicted goes to the store if it follows at least `least_stored` tokens.
    """

    pool: StatePool

    def __init__(self, slots: int, store: PrefixStore | None, least_stored: int) -> None:
        super().__init__(STATES, store)
        self.pool, self._least_stored = StatePool(slots), least_stored
        self._of_open_replies: set[bytes] = set()

    def _first_needed(self, hit: int) -> int:
        return max(0, hit - 1)

    def needs(self, sequence: CachedSequence, hit: int) -> int:
        found = map(self.pool.find, self.hit_keys(sequence, hit))
        return 1 + sum(slot is not None and slot not in self.pool.being_read for slot in found)

    def admit(
        self, sequence: CachedSequence, hit: int, stored: Mapping[bytes, Entry], moves: Moves
    ) -> None:
        [key] = self.hit_keys(sequence, hit) or [b""]
        sequence.start_slot = self.pool.read(key) if key in self.pool.snapshots else -1
        sequence.state_slot = self.pool.take()
        if key in stored:
            sequence.start_slot = sequence.state_slot
            moves.restores.append((sequence.state_slot, stored[key]))

    def chunk_end(self, sequence: CachedSequence, end: int) -> int:
        """A chunk makes one snapshot at most, so it stops at the first if it would pass two."""
        due = self._due(sequence, end)
        return due[0] if len(due) > 1 else end

    def slots_for(self, sequence: CachedSequence, end: int, snapshots: bool) -> StateSlots:
        """For the sequence's next chunk."""
        read, sequence.start_slot = sequence.start_slot, sequence.state_slot
        due = self._due(sequence, end)
        if end > sequence.prompt_length and end % PAGE_TOKENS == 0:
            due.append(end)
            self._spare_other_replies(sequence)
        if not (due and snapshots and self.pool.available):
            return StateSlots(read, sequence.state_slot)
        return StateSlots(read, sequence.state_slot, self.pool.take(), due[0] - sequence.computed)

    def slots_for_draft(self, read: int, end: int, snapshots: bool) -> StateSlots | None:
        """It ends in a slot of its own, so that the state before it outlives a wrong draft."""
        if not self.pool.available:
            return None
        write = self.pool.take()
        if snapshots and end % PAGE_TOKENS == 0 and self.pool.available:
            return StateSlots(read, write, self.pool.take(), 1)
        return StateSlots(read, write)

    def _spare_other_replies(self, sequence: CachedSequence) -> None:
        """Streams would evict one another's snapshots at every page. Each reuses its own slot."""
        pool, own = self.pool, sequence.reply_snapshot
        if pool.next_evicted in self._of_open_replies and pool.find(own) not in pool.being_read:
            pool.forget(own)

    def _due(self, sequence: CachedSequence, end: int) -> list[int]:
        return [point for point in sequence.resume_points if sequence.computed < point <= end]

    def finish(self, sequence: CachedSequence, start: int, end: int, slots: StateSlots) -> None:
        if slots.snapshot < 0:
            return
        at = start + slots.snapshot_after
        key = self.key(sequence, at // PAGE_TOKENS - 1)
        # A reply keeps only its latest.
        if at > sequence.prompt_length:
            self.pool.forget(sequence.reply_snapshot)
            self._of_open_replies.discard(sequence.reply_snapshot)
            sequence.reply_snapshot = b"" if key in self.pool.snapshots else key
            self._of_open_replies.add(sequence.reply_snapshot)
        self.pool.publish(slots.snapshot, key, is_worth_storing=at >= self._least_stored)

    def discard(self, slots: StateSlots) -> None:
        if slots.snapshot >= 0:
            self.pool.release(slots.snapshot)

    def release(self, sequence: CachedSequence) -> None:
        self.pool.release(sequence.state_slot)
        self._of_open_replies.discard(sequence.reply_snapshot)
        sequence.state_slot = -1

    def close_step(self, moves: Moves) -> None:
        self.pool.being_read.clear()
        super().close_step(moves)
