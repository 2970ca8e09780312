"""Ownership of the slots that hold recurrent state, and of snapshots to start from."""

from collections import OrderedDict

from ktserve.kvcache.sizes import SCRATCH


class StatePool:
    """A slot is blank, taken by a sequence or by a snapshot being made, or a finished snapshot."""

    def __init__(self, count: int) -> None:
        self._blank = list(range(SCRATCH + 1, count))
        self.capacity = len(self._blank)
        self.snapshots: OrderedDict[bytes, int] = OrderedDict()  # Longest unused first.
        self._recent: set[bytes] = set()
        self._worth_storing = [True] * count  # By slot.
        self.evicted: list[tuple[bytes, int]] = []
        # Snapshots that the step being scheduled reads, and so must not overwrite.
        self.being_read: set[int] = set()

    @property
    def available(self) -> int:
        return len(self._blank) + len(self.snapshots) - len(self.being_read)

    def find(self, key: bytes) -> int | None:
        return self.snapshots.get(key)

    def recent(self) -> list[tuple[bytes, int]]:
        """The snapshots that were made or read since `forget_recent`, the last first."""
        return [pair for pair in reversed(self.snapshots.items()) if pair[0] in self._recent]

    def forget_recent(self) -> None:
        self._recent.clear()

    def read(self, key: bytes) -> int:
        self.snapshots.move_to_end(key)
        self._recent.add(key)
        self.being_read.add(self.snapshots[key])
        return self.snapshots[key]

    def take(self) -> int:
        if (key := self.next_evicted) is None:
            return self._blank.pop()
        slot = self.snapshots.pop(key)
        if self._worth_storing[slot]:
            self.evicted.append((key, slot))
        self._recent.discard(key)
        return slot

    @property
    def next_evicted(self) -> bytes | None:
        """The snapshot, if any, whose slot `take` would give."""
        unread = (key for key, slot in self.snapshots.items() if slot not in self.being_read)
        return None if self._blank else next(unread, None)

    def publish(self, slot: int, key: bytes, is_worth_storing: bool) -> None:
        self._worth_storing[slot] = is_worth_storing
        self._recent.add(key)
        if self.snapshots.setdefault(key, slot) != slot:
            self.release(slot)

    def forget(self, key: bytes) -> None:
        if key in self.snapshots:
            self._recent.discard(key)
            self.release(self.snapshots.pop(key))

    def release(self, slot: int) -> None:
        self._blank.append(slot)
