"""Experts for many tokens: the GPU streams most through a ring in VRAM, the CPU takes the rest."""

import itertools
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ktserve.kernels.cpu.kernels import CpuKernels
from ktserve.kernels.gpu.cache import ExpertCache
from ktserve.kernels.gpu.expert_tiles import SortedPicks
from ktserve.kernels.gpu.experts import add_up
from ktserve.kernels.gpu.pinning import pinned_zeros
from ktserve.kernels.gpu.rates import Rates
from ktserve.kernels.matrices import ExpertSet
from ktserve.kernels.staging import RING_SEGMENTS, segment_bytes

# The next layer's experts are copied ahead of its routing if this layer used this share of its own.
_NEARLY_ALL = 0.9
# A CPU that would save less is so much slower than PCIe that a small misjudgement costs more.
_LEAST_CPU_SAVING = 0.12


@dataclass(eq=False)
class _Segment:
    memory: torch.Tensor
    filled: Any
    consumed: Any


class CpuShare:
    """Runs picks on the CPU from another thread, so that this one keeps the GPU fed."""

    def __init__(self, cpu: CpuKernels) -> None:
        self._cpu = cpu
        self._thread = ThreadPoolExecutor(1, initializer=self._pin)
        self._buffers: list[torch.Tensor] = []

    def _pin(self) -> None:
        with suppress(OSError, ValueError):
            os.sched_setaffinity(0, {self._cpu.leader_cpu})

    def start(
        self,
        experts: ExpertSet,
        chosen: np.ndarray,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
    ) -> Future[tuple[torch.Tensor, float]]:
        """Gives the sum over the `chosen` experts, in pinned memory, and the seconds it took."""
        if not self._buffers or len(self._buffers[0]) < len(x):
            device = torch.get_device_module(x.device)
            # The GPU may still be reading the old ones.
            device.synchronize()
            self._buffers = [pinned_zeros(t.shape, t.dtype, x.device) for t in (x, ids, weights, x)]
        *inputs, out = (buffer[: len(x)] for buffer in self._buffers)
        for host, tensor in zip(inputs, (x, ids, weights), strict=True):
            host.copy_(tensor, non_blocking=True)
        arrived = torch.get_device_module(x.device).Event()
        arrived.record()
        # An id of -1 finds the extra entry at the end.
        kept = np.full(experts.count + 1, -1)
        kept[chosen] = chosen

        def compute() -> tuple[torch.Tensor, float]:
            arrived.synchronize()
            start, own_ids = time.perf_counter(), torch.from_numpy(kept[inputs[1].numpy()])
            self._cpu.experts(experts, inputs[0], own_ids, inputs[2], out)
            return out, time.perf_counter() - start

        return self._thread.submit(compute)


class Streamer:
    """The ring is borrowed from the start of the cache's memory."""

    def __init__(
        self, cpu_share: CpuShare, layers: list[ExpertSet], cache: ExpertCache, rates: Rates
    ) -> None:
        self._cpu_share, self._layers, self._cache, self._rates = cpu_share, layers, cache, rates
        self._device = torch.get_device_module(cache.memory.device)
        self._copies = self._device.Stream()
        self._segment_bytes = segment_bytes([(layer.shape, layer.count) for layer in layers])
        ring = cache.memory[: RING_SEGMENTS * self._segment_bytes].view(RING_SEGMENTS, -1)
        self._ring = itertools.cycle(
            [_Segment(memory, self._device.Event(), self._device.Event()) for memory in ring]
        )
        # The cache's table while the ring is borrowed, during which it cannot change.
        self._table: np.ndarray | None = None
        self._ahead_layer = -1
        self._ahead: list[tuple[_Segment, np.ndarray]] = []
        # The CPU's measured time over its predicted time, smoothed.
        self.cpu_slowness = 1.0
        # When the copies queued so far should be done; when the last layer ended; and how long it
        # takes from then until the next layer's routing is known.
        self._copied_at = self._returned_at = self._pause = 0.0

    def give_back(self) -> None:
        if self._table is not None:
            self._device.current_stream().wait_stream(self._copies)
            self._table, self._ahead = None, []

    def run(
        self, layer: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        experts, table = self._layers[layer], self._borrow()
        size, addresses = experts.shape.bytes, table[layer].copy()
        picks = SortedPicks(experts.shape, experts.count, x, ids, weights)
        groups, self._ahead = self._ahead if self._ahead_layer == layer else [], []
        resident, early = np.flatnonzero(addresses), len(groups)
        missing = (picks.counts > 0) & (addresses == 0)
        for _, group in groups:
            missing[group] = False
        now = time.perf_counter()
        if early:
            self._pause += 0.3 * (now - self._returned_at - self._pause)
        unfinished = sum(len(group) for segment, group in groups if not segment.filled.query())
        backlog = min(unfinished, max(0.0, self._copied_at - now) * self._rates.pcie / size)
        on_cpu, predicted = self._choose_for_cpu(size, picks.counts, missing, backlog, x.nbytes)
        share = self._cpu_share.start(experts, on_cpu, x, ids, weights) if len(on_cpu) else None
        missing[on_cpu] = False
        groups += self._divide(size, np.flatnonzero(missing))

        for segment, group in groups:
            addresses[group] = segment.memory.data_ptr() + size * np.arange(len(group))
        picks.lay_out([resident, *(group for _, group in groups)], addresses)
        picks.run_group(0)
        for index, (segment, group) in enumerate(groups):
            if index >= early:
                self._copy(experts, segment, group)
            segment.filled.wait()
            picks.run_group(1 + index)
            segment.consumed.record()
        # The last layer mostly runs on a few tokens only.
        if layer + 2 < len(self._layers) and np.mean(picks.counts > 0) >= _NEARLY_ALL:
            # Beside the CPU, only enough to keep PCIe busy: the rest can be shared out knowingly.
            enough = max(self._segment_bytes, int(1.2 * self._pause * self._rates.pcie))
            self._copy_ahead(layer + 1, table, enough if share else len(self._cache.memory))
        out = picks.out
        if share:
            from_cpu, seconds = share.result()
            self.cpu_slowness += 0.2 * (min(seconds / predicted, 4.0) - self.cpu_slowness)
            out = add_up(out[:, None], from_cpu)
        self._returned_at = time.perf_counter()
        return out

    def _borrow(self) -> np.ndarray:
        if self._table is None:
            self._cache.vacate(RING_SEGMENTS * self._segment_bytes)
            self._table = self._cache.table[:, : self._layers[0].count].cpu().numpy()
        return self._table

    def _choose_for_cpu(
        self, size: int, counts: np.ndarray, missing: np.ndarray, backlog: float, input_bytes: int
    ) -> tuple[np.ndarray, float]:
        """The lightest experts, up to where both sides finish together, and their likely time."""
        candidates = np.flatnonzero(missing)
        candidates = candidates[np.argsort(counts[candidates], kind="stable")]
        predicted = np.cumsum([0.0, *self._rates.cpu_seconds(size, counts[candidates])])
        taken = np.arange(len(predicted))
        # Using the CPU at all sends the inputs down before it starts, and its sums back up after.
        trip = (taken > 0) * input_bytes / self._rates.pcie
        copying = (backlog + len(candidates) - taken) * size / self._rates.pcie
        seconds = np.maximum(predicted * self.cpu_slowness + trip, copying) + trip
        best = int(np.argmin(seconds)) if min(seconds) < (1 - _LEAST_CPU_SAVING) * seconds[0] else 0
        return candidates[:best], float(predicted[best])

    def _divide(self, size: int, experts: np.ndarray) -> list[tuple[_Segment, np.ndarray]]:
        step = self._segment_bytes // size
        return [(next(self._ring), experts[at : at + step]) for at in range(0, len(experts), step)]

    def _copy_ahead(self, layer: int, table: np.ndarray, size: int) -> None:
        experts = self._layers[layer]
        in_ring = RING_SEGMENTS * (self._segment_bytes // experts.shape.bytes)
        most = min(in_ring, size // experts.shape.bytes)
        self._ahead_layer = layer
        self._ahead = self._divide(experts.shape.bytes, np.flatnonzero(table[layer] == 0)[:most])
        for segment, group in self._ahead:
            self._copy(experts, segment, group)

    def _copy(self, experts: ExpertSet, segment: _Segment, group: np.ndarray) -> None:
        assert experts.data is not None
        slots = segment.memory[: len(group) * experts.shape.bytes].view(len(group), -1)
        breaks = [0, *(np.flatnonzero(np.diff(group) != 1) + 1).tolist(), len(group)]
        self._copied_at = (
            max(self._copied_at, time.perf_counter()) + slots.numel() / self._rates.pcie
        )
        with self._device.stream(self._copies):
            segment.consumed.wait()
            for start, end in itertools.pairwise(breaks):
                first = int(group[start])
                slots[start:end].copy_(experts.data[first : first + end - start], non_blocking=True)
            segment.filled.record()
