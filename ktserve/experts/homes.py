"""Where each expert starts out, given the memory there is. The plan and the loader share it.

Experts are taken in *turns*: the first of every layer, then the second... So any run of turns costs
each layer its share. VRAM has a slot for each of the first turns. Its first slots hold copies, and
prefill borrows them. Where RAM is short, its last slots are *homes*, whose experts are not in RAM.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ktserve.kernels import sizes
from ktserve.kernels.sizes import Layers


@dataclass(frozen=True)
class Homes:
    """For the layers that one device works on. `vram` and `ram` are the bytes that they may use."""

    layers: Layers
    vram: int = 0
    ram: int = 0
    cached_per_layer: int | None = None

    @cached_property
    def _starts(self) -> np.ndarray:
        """The bytes before each turn, and then all of them."""
        turns = np.tile([shape.bytes for shape, _ in self.layers], self.layers[0][1])
        return np.concatenate([[0], turns.cumsum()])

    @property
    def _turns(self) -> int:
        return len(self._starts) - 1

    @property
    def total(self) -> int:
        return int(self._starts[-1])

    @property
    def _most_slots(self) -> int:
        wanted = self._turns if self.cached_per_layer is None else self.cached_per_layer
        return min(self._turns, wanted * len(self.layers))

    @property
    def all_in_vram(self) -> bool:
        return self.vram >= self.total and self._most_slots == self._turns

    @property
    def most_vram(self) -> int:
        if self._most_slots == self._turns:
            return self.total
        return sizes.least_expert_memory(self.layers, self.cached_per_layer or 0)

    @property
    def least_vram(self) -> int:
        return min(self.most_vram, sizes.least_expert_memory(self.layers))

    @property
    def _first_offset(self) -> int:
        return 0 if self.all_in_vram else sizes.staging_bytes(self.layers)

    @cached_property
    def slots(self) -> int:
        fitting = self._starts.searchsorted(self.vram - self._first_offset, "right") - 1
        return min(max(0, int(fitting)), self._most_slots)

    @property
    def slot_offsets(self) -> np.ndarray:
        return self._first_offset + self._starts[: self.slots]

    def sizes_after_slots(self, room: int) -> np.ndarray:
        """Of the turns that would also get slots, with this much more VRAM."""
        starts = self._starts[self.slots : self._most_slots + 1]
        return np.diff(starts[starts - starts[0] <= room])

    @property
    def lendable_bytes(self) -> int:
        """The start of the VRAM holds only copies, which a prompt or a vision tower may replace."""
        return 0 if self.all_in_vram else min(sizes.ring_bytes(self.layers), self.vram)

    @property
    def _borrowed_slots(self) -> int:
        ring = 0 if self.all_in_vram else sizes.ring_bytes(self.layers)
        return int(self.slot_offsets.searchsorted(ring))

    def _bytes_in_vram(self, first: int) -> int:
        return int(self._starts[self.slots] - self._starts[first])

    @property
    def most_ram(self) -> int:
        return 0 if self.all_in_vram else self.total

    @property
    def enough_ram(self) -> int:
        """The least with which no expert is on disk."""
        return self.total - self._bytes_in_vram(self._borrowed_slots)

    @property
    def least_ram(self) -> int:
        slots = sizes.disk_staging_slots(self.layers) + 1
        return min(self.enough_ram, slots * sizes.largest_expert(self.layers))

    @property
    def uses_disk(self) -> bool:
        return self.ram < self.enough_ram

    @property
    def disk_staging_slots(self) -> int:
        return sizes.disk_staging_slots(self.layers) * self.uses_disk

    @cached_property
    def first_home(self) -> int:
        """Copies are given up only as far as RAM is short."""
        if self.all_in_vram:
            return 0
        short = max(0, self.total - self.ram)
        first = self._starts.searchsorted(self._starts[self.slots] - short, "right") - 1
        return max(int(first), self._borrowed_slots)

    @cached_property
    def _in_ram(self) -> np.ndarray:
        turns = np.concatenate([np.arange(self.slots, self._turns), np.arange(self.first_home)])
        room = self.ram - self._staging_ram
        return turns[np.diff(self._starts)[turns].cumsum() <= room]

    @property
    def _staging_ram(self) -> int:
        return self.disk_staging_slots * sizes.largest_expert(self.layers)

    def in_ram(self, layer: int) -> list[int]:
        return np.sort(self._experts_of(layer, self._in_ram)).tolist()

    def homes_in_vram(self, layer: int) -> dict[int, int]:
        """Each one's offset, by expert."""
        experts = self._experts_of(layer, np.arange(self.first_home, self.slots))
        offsets = self.slot_offsets[experts * len(self.layers) + layer]
        return dict(zip(experts.tolist(), offsets.tolist(), strict=True))

    def _experts_of(self, layer: int, turns: np.ndarray) -> np.ndarray:
        return turns[turns % len(self.layers) == layer] // len(self.layers)

    @property
    def bytes_in_vram(self) -> int:
        return self._bytes_in_vram(0)

    @property
    def bytes_only_in_vram(self) -> int:
        return self._bytes_in_vram(self.first_home)

    @property
    def bytes_in_ram(self) -> int:
        return int(np.diff(self._starts)[self._in_ram].sum())

    @property
    def ram_used(self) -> int:
        return self.bytes_in_ram + self._staging_ram

    @property
    def bytes_on_disk(self) -> int:
        return self.total - self.bytes_only_in_vram - self.bytes_in_ram
