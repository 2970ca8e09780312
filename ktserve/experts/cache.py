"""Spare VRAM as a cache of experts, shared by all layers. The GPU decides what it holds.

Nothing is uploaded just in case. A decode step gives the GPU a share of its misses, which it
fetches from pinned RAM while the CPU computes the others; a fetched expert stays if it has been
used more, lately, than the least used one in the cache. All of it happens in stream order, so
a slot never changes under a kernel that reads it. Only slots that a prompt emptied are refilled
by the host, as decode would take hundreds of steps to do that.

An expert that leaves a home (homes.py) has no copy, so it trades places with the one that enters.
"""

from dataclasses import dataclass

import numpy as np
import torch

from ktserve.devices.pinning import queue_copies
from ktserve.experts.store import ExpertStore
from ktserve.kernels.gpu.moe import admission
from ktserve.kernels.sizes import staging_slots

# A use counts half as much after this many decode steps.
_HALF_LIFE_STEPS = 48
# An expert with fewer recent uses may not repay a copy that serves no miss.
_LEAST_REFILLED_USES = 2


@dataclass(frozen=True, eq=False)
class SlotPool:
    """The slots for experts of one size. The first `spare` are in memory of their own (spare.py).

    The others are in order of address. The first `copies` of all are no homes.
    """

    addresses: torch.Tensor
    owners: torch.Tensor  # layer * experts + expert, or -1
    offsets: np.ndarray
    copies: int
    spare: int


class ExpertCache:
    """`memory` starts with room for experts that are fetched and not kept. Slots follow."""

    def __init__(self, store: ExpertStore, memory: torch.Tensor, spare_bytes: int = 0) -> None:
        self._store, self.memory = store, memory
        homes, device = store.homes, memory.device
        self.staging_slots = staging_slots(homes.layers)
        # Where each expert is in VRAM, or 0.
        self.table = torch.zeros(store.table.shape, dtype=torch.int64, device=device)
        # A slot without memory belongs to one more expert, whose score nothing beats.
        self._nobody = self.table.numel()
        scores = torch.zeros(self._nobody + 1, device=device)
        scores[-1], self.scores = torch.inf, scores[:-1].view(self.table.shape)
        self.fetches = admission.new_fetch_list(self.staging_slots, device)
        # Experts that decode steps needed: found in VRAM, fetched, left to the CPU. Then trades.
        self.tally = torch.zeros(4, dtype=torch.int64, device=device)
        self.has_homes = homes.first_home < homes.slots

        experts, layers = np.divmod(np.arange(homes.slots), len(homes.layers))
        self._first_owners = layers * self.table.shape[1] + experts
        self._slot_bytes = np.array([shape.bytes for shape, _ in homes.layers])[layers]
        self._spare_slot_bytes = homes.sizes_after_slots(spare_bytes)
        self.pools = {size: self._pool(size) for size in {shape.bytes for shape, _ in homes.layers}}

    def _pool(self, size: int) -> SlotPool:
        homes, own = self._store.homes, self._slot_bytes == size
        sizes = self._spare_slot_bytes
        spare = (sizes.cumsum() - sizes)[sizes == size]
        offsets = np.concatenate([spare, homes.slot_offsets[own]])
        # One more entry, as a kernel cannot be given an empty tensor.
        addresses = np.append(offsets + self.memory.data_ptr(), 0)
        owners = np.concatenate([np.full(len(spare), self._nobody), self._first_owners[own], [-1]])
        on_gpu = [torch.from_numpy(values).to(self.memory.device) for values in (addresses, owners)]
        copies = len(spare) + int(own[: homes.first_home].sum())
        return SlotPool(on_gpu[0], on_gpu[1], offsets, copies, len(spare))

    def fill(self) -> None:
        """Homes were filled while loading. The other slots get their copies, where RAM has one."""
        store, table = self._store, np.zeros(self.table.numel(), np.int64)
        offsets, in_ram = store.homes.slot_offsets, store.table.numpy().ravel()
        stream = torch.get_device_module(self.memory.device).current_stream()
        table[self._first_owners] = offsets + self.memory.data_ptr()
        for slot, owner in enumerate(self._first_owners[: store.homes.first_home]):
            if in_ram[owner] < 0:
                table[owner] = 0
                continue
            runs = store.runs(in_ram[owner : owner + 1], int(self._slot_bytes[slot]))
            queue_copies(self.memory[int(offsets[slot]) :], runs, stream)
        self.table.view(-1).copy_(torch.from_numpy(table))
        for pool in self.pools.values():
            owners = pool.owners[pool.spare :]
            owners.masked_fill_(self.table.view(-1)[owners] == 0, -1)

    def refill(self, spare_memory: torch.Tensor | None) -> None:
        """Gives empty slots to the most used experts that VRAM lacks. It waits for the GPU."""
        store, stream = self._store, torch.get_device_module(self.memory.device).current_stream()
        table, scores = (each.cpu().numpy().ravel() for each in (self.table, self.scores))
        in_ram = store.table.numpy().ravel()
        wanted = np.flatnonzero((table == 0) & (in_ram >= 0) & (scores >= _LEAST_REFILLED_USES))
        wanted = wanted[np.argsort(-scores[wanted], kind="stable")]
        sizes = np.array([shape.bytes for shape, _ in store.homes.layers])
        for size, pool in self.pools.items():
            owners = pool.owners.cpu().numpy()
            experts = wanted[sizes[wanted // self.table.shape[1]] == size]
            empty = np.flatnonzero(owners[: pool.copies] < 0)
            for slot, expert in zip(empty.tolist(), experts.tolist(), strict=False):
                memory = spare_memory if slot < pool.spare else self.memory
                assert memory is not None
                target = memory[int(pool.offsets[slot]) :]
                queue_copies(target, store.runs(in_ram[expert : expert + 1], size), stream)
                owners[slot], table[expert] = expert, target.data_ptr()
            pool.owners.copy_(torch.from_numpy(owners))
        self.table.view(-1).copy_(torch.from_numpy(table))

    def age(self) -> None:
        self.scores.mul_(0.5 ** (1 / _HALF_LIFE_STEPS))

    def vacate(self, size: int) -> None:
        """Empties the slots in the first `size` bytes."""
        offsets = self.table - self.memory.data_ptr()
        self.table.masked_fill_((offsets >= 0) & (offsets < size), 0)
        for pool in self.pools.values():
            pool.owners[pool.spare :][: int(pool.offsets[pool.spare :].searchsorted(size))] = -1

    def open_spare_slots(self, memory: torch.Tensor) -> None:
        """Those that `memory` has room for. They start empty."""
        for size, pool in self.pools.items():
            offsets = pool.offsets[: pool.spare]
            addresses = offsets[offsets + size <= len(memory)] + memory.data_ptr()
            pool.addresses[: len(addresses)] = torch.from_numpy(addresses)
            pool.owners[: len(addresses)] = -1

    def close_spare_slots(self) -> None:
        offsets = self.table - self.memory.data_ptr()
        self.table.masked_fill_((offsets < 0) | (offsets >= len(self.memory)), 0)
        for pool in self.pools.values():
            pool.owners[: pool.spare] = self._nobody

    def fetch(self, size: int) -> None:
        admission.fetch(self.fetches, size, self.has_homes)
