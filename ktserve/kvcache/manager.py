"""Gives a sequence its cache, starting from the longest prefix that every group still has."""

import bisect
from collections import defaultdict
from collections.abc import Mapping

from ktserve.kvcache.groups import FullGroup, Group, PagedGroup, RecurrentGroup, WindowGroup
from ktserve.kvcache.moves import Moves
from ktserve.kvcache.store import PrefixStore
from ktserve.kvcache.tables import CachedSequence, Lookup, StateSlots
from ktserve.settings import PAGE_TOKENS

# A template may rewrite the opening of a reply once that is history, as those that think do.
_REPLY_OPENING_TOKENS = 8
# A snapshot where two prompts part costs a step, so it has to save this much.
_LEAST_SNAPSHOT_SAVING = 64


class KvCacheManager:
    """`pool_pages` has each paged group's size, by its window. Sizes include the scratch row."""

    def __init__(
        self,
        pool_pages: Mapping[int, int],
        state_slots: int = 0,
        store: PrefixStore | None = None,
        reuse: bool = True,
        least_stored_state: int = 0,
    ) -> None:
        # The full group is first, as its hit bounds the others'.
        self.paged: list[PagedGroup] = [
            WindowGroup(window, pages, store) if window else FullGroup(pages, store)
            for window, pages in sorted(pool_pages.items())
        ]
        self._recurrent = (
            [RecurrentGroup(state_slots, store, least_stored_state)] if state_slots else []
        )
        self.groups: list[Group] = [*self.paged, *self._recurrent]
        self._store, self._reuse = store, reuse
        self._least_saving = _LEAST_SNAPSHOT_SAVING if state_slots else PAGE_TOKENS
        self._moves: defaultdict[int, Moves] = defaultdict(Moves)

    @property
    def free_pages(self) -> int:
        """How many more pages every paged group can give."""
        return min(group.pool.available for group in self.paged)

    def look_up(self, sequence: CachedSequence) -> Lookup:
        """For a waiting sequence. The last answer stands until the next page of it turns up."""
        known, first = sequence.lookup, self.paged[0]
        if known and not (known.seen < self._most(sequence) and first.has(sequence, known.seen)):
            return known
        seen = hit = first.longest_hit(sequence, self._most(sequence))
        while hit > (shorter := min(group.longest_hit(sequence, hit) for group in self.groups)):
            hit = shorter
        sequence.lookup = Lookup(hit, seen, [group.needs(sequence, hit) for group in self.groups])
        return sequence.lookup

    def admit(self, sequence: CachedSequence) -> bool:
        """Takes what the sequence needs to start in every group, or nothing."""
        if sequence.lookup and not self._has_room(self.look_up(sequence)):
            return False
        while True:
            sequence.lookup = None
            if not self._has_room(lookup := self.look_up(sequence)):
                return False
            keys = [
                key
                for group in self.groups
                for key in group.hit_keys(sequence, lookup.hit)
                if group.pool.find(key) is None
            ]
            stored = self._store.fetch(keys) if self._store and keys else {}
            # An entry may prove damaged. It is then gone, and the next try stops short of it.
            if len(stored) == len(keys):
                break
        for group in self.groups:
            group.admit(sequence, lookup.hit, stored, self._moves[group.name])
        sequence.lookup = None
        sequence.computed = sequence.finished = lookup.hit * PAGE_TOKENS
        self._choose_resume_points(sequence, lookup.seen)
        return True

    def share(self, leader: CachedSequence, follower: CachedSequence, least: int) -> int:
        """How far `follower` should wait for a running `leader`, to save `least` tokens; or 0."""
        hit = self.look_up(follower).hit
        saving = max(least, self._least_saving)
        most = min(self._most(follower), len(leader.tokens) // PAGE_TOKENS)
        pages = range(hit + (saving - 1) // PAGE_TOKENS, most)
        if not pages or leader.key(pages[0]) != follower.key(pages[0]):
            return 0
        shared = bisect.bisect_left(pages, True, key=lambda n: leader.key(n) != follower.key(n))
        end = (pages[0] + shared) * PAGE_TOKENS
        if end <= leader.finished:
            return 0
        self._add_resume_point(leader, end)
        return end

    def reach(self, sequence: CachedSequence) -> int:
        """How many tokens the sequence could have pages for."""
        return min(group.reach(sequence) for group in self.paged)

    def chunk_end(self, sequence: CachedSequence, end: int) -> int:
        """`end`, or an earlier position where the sequence's next chunk has to stop."""
        for group in self._recurrent:
            end = group.chunk_end(sequence, end)
        return end

    def extend(self, sequence: CachedSequence, end: int) -> None:
        for group in self.paged:
            group.extend(sequence, end)

    def advance(self, sequence: CachedSequence, end: int) -> StateSlots:
        """Counts the tokens up to `end`, which have their pages, as computed."""
        slots = StateSlots()
        for group in self._recurrent:
            slots = group.slots_for(sequence, end, snapshots=self._reuse)
        sequence.computed = end
        return slots

    def reserve(self, sequence: CachedSequence, end: int) -> bool:
        """Whether the sequence now has pages up to `end` that may be written before the step."""
        if end > self.reach(sequence):
            return False
        self.extend(sequence, end)
        return not any(group.awaits_saves for group in self.paged)

    def add_draft(self, sequence: CachedSequence, end: int, read: int) -> StateSlots | None:
        """Room for a draft that follows the state in slot `read`; None if there is none."""
        if end > self.reach(sequence):
            return None
        self.extend(sequence, end)
        for group in self._recurrent:
            return group.slots_for_draft(read, end, snapshots=self._reuse)
        return StateSlots()

    def accept_draft(self, sequence: CachedSequence, end: int, slots: StateSlots) -> None:
        for group in self._recurrent:
            group.pool.release(sequence.state_slot)
            sequence.state_slot = sequence.start_slot = slots.write
        sequence.computed = end

    def reject_draft(self, slots: StateSlots) -> None:
        """Its keys lie past the sequence's end, and are overwritten before a page is published."""
        for group in self._recurrent:
            group.pool.release(slots.write)
            group.discard(slots)

    def finish(self, sequence: CachedSequence, start: int, end: int, slots: StateSlots) -> None:
        sequence.finished = end
        for group in self.groups:
            group.finish(sequence, start, end, slots)

    def discard(self, slots: StateSlots) -> None:
        """In place of `finish`, for a chunk whose results are not to be reused."""
        for group in self._recurrent:
            group.discard(slots)

    def release(self, sequence: CachedSequence) -> None:
        for group in self.groups:
            group.release(sequence)

    def take_moves(self) -> dict[int, Moves]:
        """Closes a step: by group, the copies that fill its hits and keep what it overwrites."""
        for group in self.groups:
            group.close_step(self._moves[group.name])
        taken = {n: m for n, m in self._moves.items() if m.renewals or m.spares or m.restores}
        for name in taken:
            del self._moves[name]
        return taken

    def _most(self, sequence: CachedSequence) -> int:
        return sequence.first_needed_logits // PAGE_TOKENS if self._reuse else 0

    def _has_room(self, lookup: Lookup) -> bool:
        pairs = zip(self.groups, lookup.needs, strict=True)
        return all(needed <= group.pool.available for group, needed in pairs)

    def _choose_resume_points(self, sequence: CachedSequence, seen: int) -> None:
        """Where it resumed, where its last message ends, and where it parts from an earlier one."""
        end = max(0, len(sequence.tokens) - _REPLY_OPENING_TOKENS) // PAGE_TOKENS * PAGE_TOKENS
        sequence.resume_points = sorted({sequence.computed, end}) if self._reuse else []
        if seen * PAGE_TOKENS < end:
            self._add_resume_point(sequence, seen * PAGE_TOKENS)

    def _add_resume_point(self, sequence: CachedSequence, point: int) -> None:
        points = sequence.resume_points
        is_served = any(0 <= point - other < self._least_saving for other in points)
        if point > sequence.computed and not is_served:
            bisect.insort(points, point)
