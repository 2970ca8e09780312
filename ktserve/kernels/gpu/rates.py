"""How fast the CPU and PCIe deliver experts on this machine, and the split that follows."""

import itertools
import time
from dataclasses import dataclass

import numpy as np
import torch

from ktserve.kernels.cpu.kernels import CpuKernels
from ktserve.kernels.matrices import ExpertSet

_MEASURE_SECONDS = 0.1
# Waking the pool and adding its result, or starting a fetch.
_CPU_START_SECONDS = 10e-6
_FETCH_START_SECONDS = 8e-6


@dataclass(frozen=True)
class Rates:
    """Bytes of experts a second. Both read the same RAM, so each is slower beside the other."""

    cpu_alone: float
    cpu: float
    pcie: float
    # The same for the CPU's arithmetic: bytes times the tokens that use them.
    cpu_arithmetic: float

    def decode_seconds(self, size: int, fetched: int, computed: int) -> float:
        fetching = fetched * size / self.pcie
        left = max(0.0, computed * size - fetching * self.cpu)
        computing = (computed * size - left) / self.cpu + left / self.cpu_alone
        return max(
            fetching + _FETCH_START_SECONDS * bool(fetched),
            computing + _CPU_START_SECONDS * bool(computed),
        )

    def fetch_count(self, size: int, misses: int, most: int) -> int:
        """How many of a decode step's misses the GPU should take."""
        counts = range(min(misses, most) + 1)
        return min(counts, key=lambda count: self.decode_seconds(size, count, misses - count))

    def cpu_seconds(self, size: int, picks: np.ndarray) -> np.ndarray:
        return size / self.cpu + picks * (size / self.cpu_arithmetic)


def measure_rates(cpu: CpuKernels, layers: list[ExpertSet], scratch: torch.Tensor) -> Rates:
    """`scratch` is VRAM that may be overwritten."""
    device = torch.get_device_module(scratch.device)
    count, hidden = layers[0].count, layers[0].shape.down.rows
    width = min(8, count)
    # Each call reads other experts, or the CPU's cache is what would be measured.
    turns = itertools.cycle(itertools.product(range(0, count - width + 1, width), layers))

    def compute(tokens: int) -> int:
        first, layer = next(turns)
        ids = torch.arange(first, first + width).repeat(tokens, 1)
        cpu.experts(layer, torch.ones(tokens, hidden), ids, torch.ones(tokens, width))
        return width * layer.shape.bytes

    def cpu_rate(tokens: int) -> float:
        compute(tokens)
        start, size = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < _MEASURE_SECONDS:
            size += compute(tokens)
        return size / elapsed

    def copy(total: float) -> int:
        size = 0
        for layer in itertools.islice(itertools.cycle(reversed(layers)), 512):
            assert layer.data is not None
            source = layer.data.view(-1)[: len(scratch)]
            scratch[: len(source)].copy_(source, non_blocking=True)
            if (size := size + len(source)) >= total:
                break
        return size

    alone, crowded = cpu_rate(1), cpu_rate(32)
    device.synchronize()
    start = time.perf_counter()
    copied, done, computed = copy(alone * _MEASURE_SECONDS), device.Event(), 0
    done.record()
    while not computed or not done.query():
        computed += compute(1)
    elapsed = time.perf_counter() - start
    arithmetic = 32 / max(1 / crowded - 1 / alone, 0.1 / crowded)
    return Rates(alone, min(alone, computed / elapsed), copied / elapsed, arithmetic)
