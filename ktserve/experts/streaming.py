"""Experts for many tokens: the GPU streams most through a ring in VRAM, the CPU takes the rest."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ktserve.devices.cpu import CpuDevice
from ktserve.devices.pinning import queue_copies
from ktserve.experts.balance import Balance
from ktserve.experts.cache import ExpertCache
from ktserve.experts.cpu_share import CpuShare
from ktserve.experts.rates import Rates
from ktserve.experts.store import ExpertStore
from ktserve.kernels.gpu.moe.prefill import SortedAssignments
from ktserve.kernels.sizes import MOST_SHORT_TOKENS, RING_SEGMENTS, largest_expert, segment_bytes

# The weight of a step's routing in the estimate of how popular each expert is.
_POPULARITY_GAIN = 0.3


@dataclass(eq=False)
class _Segment:
    """The events mark its latest copy, of `size` bytes, and the kernels that read it."""

    memory: torch.Tensor
    started: Any
    filled: Any
    consumed: Any
    size: int = 0


class _Group(NamedTuple):
    segment: _Segment
    layer: int
    experts: np.ndarray
    on_disk: bool


def _addresses(groups: list[_Group], count: int, size: int) -> np.ndarray:
    addresses = np.zeros(count, np.int64)
    for segment, _, experts, _ in groups:
        addresses[experts] = segment.memory.data_ptr() + size * np.arange(len(experts))
    return addresses


class Streamer:
    """The ring is borrowed from the start of the cache's memory."""

    def __init__(
        self, cpu: CpuDevice, store: ExpertStore, cache: ExpertCache, rates: Rates
    ) -> None:
        self._cpu, self._store, self._cache = cpu, store, cache
        layers = self._layers = store.sets
        self._in_ram = [store.layer(index, in_ram=True) for index in range(len(layers))]
        self._cpu_share = CpuShare(cpu, cache.memory.device, layers[0].shape.down.rows)
        self.check = self._cpu_share.check
        self.balance = Balance(rates)
        self.reads_disk = True  # Without it, results lack those experts' terms.
        self._device = device = torch.get_device_module(cache.memory.device)
        timed = partial(device.Event, enable_timing=True)
        self._copies, self._routed = device.Stream(), timed()
        self._segment_bytes = segment_bytes(store.homes.layers)
        self._segments = [
            _Segment(memory, timed(), timed(), device.Event())
            for memory in cache.memory.split(self._segment_bytes)[:RING_SEGMENTS]
        ]
        self._ring, self._borrowed = itertools.cycle(self._segments), RING_SEGMENTS
        # The cache's table while the ring is borrowed, during which it cannot change.
        self._table: np.ndarray | None = None
        # What was copied for a layer before its routing was known.
        self._ahead_layer = -1
        self._ahead: list[_Group] = []
        # Each expert's share of the tokens of recent prompts.
        self._popularity = np.zeros((len(layers), layers[0].count))
        # When the CPU's latest share was chosen, and the seconds that the rates predicted for it.
        self._shared_at = self._predicted = 0.0

    def give_back(self) -> None:
        if self._table is not None:
            self._join_cpu()
            self._device.current_stream().wait_stream(self._copies)
            self._table, self._ahead = None, []

    def start(self, tokens: int) -> None:
        """Gives PCIe work before the first layer's routing is known. Nearly all will be used."""
        self._plan_ahead(0, self._borrow(tokens), used=1, copied=self._layers[0].count)
        for group in self._ahead:
            self._copy(group)

    def run(
        self,
        layer: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        meanwhile: Callable[[], object] | None = None,
    ) -> torch.Tensor:
        """The host waits only for the routing. All that can be is launched before that wait."""
        experts, table = self._layers[layer], self._borrow(len(x))
        self._cpu_share.make_room(x, weights)
        host_ids = ids.to("cpu", non_blocking=True)
        self._routed.record()
        fetch = partial(self._cpu_share.fetch, self._in_ram[layer], x, weights)
        # Most rows of a long step use none of the CPU's experts, which are the least popular.
        is_long = len(x) > MOST_SHORT_TOKENS
        if is_fetched := self._predicted > 0 and not is_long:
            fetch()
        work = SortedAssignments(experts.shape, experts.count, x, ids, weights)
        if cached := np.count_nonzero(table[layer]):
            work.run_all(self._cache.table[layer], int(cached))
        if meanwhile:
            meanwhile()
        self._routed.synchronize()
        self._join_cpu()
        self._shared_at, routing = time.perf_counter(), host_ids.numpy()
        # Shifted, so that skipped assignments are counted apart.
        counts = np.bincount(routing.ravel() + 1, minlength=experts.count + 1)[1:]

        groups = self._ahead if self._ahead_layer == layer else []
        missing, on_disk = self._find_missing(layer, table, counts, groups)
        size, copied = experts.shape.bytes, len(groups)
        sizes = (x[0].nbytes, len(x)) if is_long else (x.nbytes, 1)
        on_cpu, self._predicted = self.balance.choose_for_cpu(
            size, counts, missing & (not self._cpu.long_job.locked()), self._backlog(groups), *sizes
        )
        if len(on_cpu):
            kept = np.full(experts.count + 1, -1)
            kept[on_cpu], missing[on_cpu] = on_cpu, False
            routing = kept[routing]
            if is_long:
                fetch(rows := np.flatnonzero(routing.max(axis=1) >= 0))
                routing = routing[rows]
            elif not is_fetched:
                fetch()
            self._cpu_share.start(routing)
        groups = groups + self._divide(layer, np.flatnonzero(missing))
        groups += self._divide(layer, on_disk, on_disk=True)
        used = np.count_nonzero(counts) / len(counts)
        self._plan_ahead(layer + 1, table, used, sum(len(group.experts) for group in groups))
        self._stream(work, groups, copied, counts)
        self._popularity[layer] += _POPULARITY_GAIN * (counts / len(x) - self._popularity[layer])
        if not len(on_cpu):
            self.balance.note_idle_cpu()
            return work.out
        return self._cpu_share.add_to(work.out, self._predicted * self.balance.cpu_slowness)

    def _join_cpu(self) -> None:
        if ready_at := self._cpu_share.join():
            self.balance.note_cpu(ready_at - self._shared_at, self._predicted)

    def _borrow(self, tokens: int) -> np.ndarray:
        if self._table is None:
            self._borrowed = RING_SEGMENTS // 2 if tokens <= MOST_SHORT_TOKENS else RING_SEGMENTS
            self._ring = itertools.cycle(self._segments[: self._borrowed])
            self._cache.vacate(self._borrowed * self._segment_bytes)
            # Copies may not start while earlier kernels use the slots. This waits for those too.
            self._table = self._cache.table[:, : self._layers[0].count].cpu().numpy()
        return self._table

    def _find_missing(
        self, layer: int, table: np.ndarray, counts: np.ndarray, ahead: list[_Group]
    ) -> tuple[np.ndarray, np.ndarray]:
        """A mask of the experts that are wanted from RAM, and a list of those from disk."""
        missing = (counts > 0) & (table[layer] == 0)
        for group in ahead:
            missing[group.experts] = False
        on_disk = np.flatnonzero(missing & (self._store.slots(layer) < 0))
        missing[on_disk] = False
        if not self.reads_disk:
            return missing, on_disk[:0]
        if self._store.homes.uses_disk:
            self._request(layer, table, counts, on_disk)
        return missing, on_disk

    def _stream(
        self, work: SortedAssignments, groups: list[_Group], copied: int, counts: np.ndarray
    ) -> None:
        """Runs the groups, of which the first `copied` are on their way, and copies those ahead."""
        copies, stream = groups + self._ahead, self._device.current_stream()

        def copy_until(end: int, may_block: bool = False) -> None:
            nonlocal copied
            while copied < min(end, len(copies)) and (may_block or not copies[copied].on_disk):
                self._copy(copies[copied])
                copied += 1

        # A group is copied as soon as the one that had its segment has been launched. The disk is
        # waited for only when the GPU has been given everything else.
        copy_until(self._borrowed)
        if groups:
            addresses = _addresses(groups, len(counts), self._layers[groups[0].layer].shape.bytes)
            work.lay_out([group.experts for group in groups], addresses, counts)
        for index, group in enumerate(groups):
            copy_until(index + 1, may_block=True)
            group.segment.filled.wait(stream)
            work.run_group(index)
            group.segment.consumed.record(stream)
            copy_until(index + 1 + self._borrowed)

    def _backlog(self, ahead: list[_Group]) -> float:
        """The seconds that these copies still need. It also times the pause that they began."""
        if not ahead:
            return 0.0
        started = ahead[0].segment.started
        pause = max(0.0, started.elapsed_time(self._routed) / 1e3) if started.query() else 0.0
        self.balance.note_pause(pause)
        size = sum(group.segment.size for group in ahead)
        return max(0.0, size * self.balance.seconds_per_byte - pause)

    def _request(
        self, layer: int, table: np.ndarray, counts: np.ndarray, on_disk: np.ndarray
    ) -> None:
        used = np.flatnonzero(counts)
        # The last layer mostly runs on a few tokens only.
        reads_ahead = 4 * len(used) > 3 * len(counts) and layer + 2 < len(self._layers)
        ahead = np.flatnonzero(table[layer + 1] == 0).tolist() if reads_ahead else []
        self._store.native.request(layer, used.tolist(), on_disk.tolist(), ahead)

    def _divide(self, layer: int, experts: np.ndarray, on_disk: bool = False) -> list[_Group]:
        size = self._layers[layer].shape.bytes
        # A staging slot has the largest size, whatever it holds.
        step = self._segment_bytes // (
            largest_expert(self._store.homes.layers) if on_disk else size
        )
        parts = (experts[first : first + step] for first in range(0, len(experts), step))
        return [_Group(next(self._ring), layer, part, on_disk) for part in parts]

    def _plan_ahead(self, layer: int, table: np.ndarray, used: float, copied: int) -> None:
        """Goes by the layer before: the share of its experts that it used, and those it copied."""
        self._ahead_layer, self._ahead = layer, []
        # The last layer mostly runs on a few tokens only.
        if layer + 1 < len(self._layers):
            size = self._layers[layer].shape.bytes
            count = self.balance.count_ahead(size, used, copied)
            count = min(count, self._borrowed * (self._segment_bytes // size))
            in_ram = np.flatnonzero((table[layer] == 0) & (self._store.slots(layer) >= 0))
            # The popular ones are the least likely to be wasted, and the dearest for the CPU.
            ranks = np.argsort(-self._popularity[layer, in_ram], kind="stable")
            self._ahead = self._divide(layer, np.sort(in_ram[ranks[:count]]))

    def _copy(self, group: _Group) -> None:
        (segment, layer, members, on_disk), store = group, self._store
        size, slots = self._layers[layer].shape.bytes, store.slots(layer)[members]
        if on_disk:
            slots = np.array([store.native.await_slot(layer, e) for e in members.tolist()])
        # A small copy's time says more about its start than about PCIe's rate.
        if 2 * segment.size >= self._segment_bytes and segment.filled.query():
            self.balance.note_copy(segment.size, segment.started.elapsed_time(segment.filled) / 1e3)
        segment.size = len(members) * size
        segment.consumed.wait(self._copies)
        segment.started.record(self._copies)
        queue_copies(segment.memory, store.runs(slots, size), self._copies)
        segment.filled.record(self._copies)
        if on_disk:
            segment.filled.synchronize()
            for expert in members.tolist():
                store.native.release(layer, expert)
