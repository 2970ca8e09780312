"""Loads experts to their homes, and keeps those in RAM. csrc/experts/store.h has the policy."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ktserve.devices.cpu import CpuDevice, experts_at_once
from ktserve.devices.memory import huge_pages
from ktserve.devices.pinning import pinned_zeros
from ktserve.experts.disk import ExpertFiles, is_read_in_place
from ktserve.experts.homes import Homes
from ktserve.kernels.cpu.extension import native
from ktserve.kernels.matrices import ExpertSet, ExpertShape
from ktserve.kernels.sizes import largest_expert
from ktserve.weights.tensors import StoredExpert


@dataclass(frozen=True, eq=False)
class StoredLayer:
    """What the CPU's expert kernel takes, for experts that may be in any slot."""

    shape: ExpertShape
    native: Any


class ExpertStore:
    """Each layer brings a *piece* of RAM, which is pinned by itself. Its slots then serve any layer
    whose experts have that size.
    """

    def __init__(
        self, cpu: CpuDevice, homes: Homes, files: ExpertFiles | None, vram: torch.Tensor | None
    ) -> None:
        self._cpu, self.homes, self._vram = cpu, homes, vram
        self._files = files if homes.uses_disk else None
        self._device = cpu.device if vram is None else vram.device
        count = homes.layers[0][1]
        # Each expert's slot, or -1. Rows are padded so that each is aligned.
        shape = [len(homes.layers), count + count % 2]
        self.table = pinned_zeros(shape, torch.int32, self._device).fill_(-1)
        self.native = native.ExpertStore(self.table.data_ptr(), shape[1], vram is not None)
        self.sets: list[ExpertSet] = []
        self.pieces: list[torch.Tensor] = []
        self._slots: list[tuple[int, int]] = []  # Each one's piece and address.
        if homes.uses_disk:
            self._add_piece(homes.disk_staging_slots, largest_expert(homes.layers), is_staging=True)

    def __del__(self) -> None:
        # Reads end before their slots are freed.
        if "native" in vars(self):
            self.native.stop_reading()

    def _add_piece(self, count: int, size: int, is_staging: bool = False) -> torch.Tensor:
        piece = huge_pages(count * size, self._cpu.wants_huge_pages).view(count, size)
        self.native.add_slots(piece.data_ptr(), count, size, is_staging)
        self._slots += [(len(self.pieces), piece.data_ptr() + n * size) for n in range(count)]
        self.pieces.append(piece)
        return piece

    def add_layer(self, experts: list[StoredExpert]) -> int:
        """Layers come in the order of the plan."""
        layer, shape, files = len(self.sets), ExpertShape.of(experts[0]), self._files
        in_ram, first = self.homes.in_ram(layer), len(self._slots)
        rows = dict(zip(in_ram, self._add_piece(len(in_ram), shape.bytes), strict=True))
        self.table[layer, in_ram] = torch.arange(first, first + len(in_ram), dtype=torch.int32)
        is_converted = files is not None and not is_read_in_place(experts)
        loaded = self._load(layer, experts, rows, is_converted)
        if files and is_converted:
            sources = files.convert(shape, loaded)
        else:
            sources = files.in_place(experts) if files else []
            for _ in loaded:
                pass
        self.sets.append(ExpertSet(shape, experts, None))
        self.native.add_layer(self.sets[-1].native, shape.bytes, sources, is_converted)
        return layer

    def _load(
        self, layer: int, experts: list[StoredExpert], rows: dict[int, torch.Tensor], every: bool
    ) -> Iterator[torch.Tensor]:
        offsets = self.homes.homes_in_vram(layer)
        wanted = range(len(experts)) if every else sorted([*rows, *offsets])
        shape = ExpertShape.of(experts[0])
        count = min(experts_at_once(shape), len(wanted) - len(rows))
        passing = itertools.cycle(pinned_zeros([count, shape.bytes], torch.uint8, self._device))
        targets = (rows[expert] if expert in rows else next(passing) for expert in wanted)
        filled = self._cpu.interleave_experts([experts[expert] for expert in wanted], targets)
        for expert, data in zip(wanted, filled, strict=True):
            if expert in offsets and self._vram is not None:
                self._vram[offsets[expert] :][: len(data)].copy_(data)
            yield data

    def layer(self, layer: int, in_ram: bool = False) -> StoredLayer:
        """With `in_ram` it computes only experts that have a slot, and leaves the cache alone."""
        return StoredLayer(self.sets[layer].shape, native.StoredLayer(self.native, layer, in_ram))

    def slots(self, layer: int) -> np.ndarray:
        return self.table.numpy()[layer, : self.sets[layer].count]

    def runs(self, slots: np.ndarray, size: int) -> list[list[int]]:
        """The first `size` bytes of these slots, as addresses and sizes. None spans two pieces."""
        runs: list[list[int]] = []
        last_piece = end = None
        for slot in slots.tolist():
            piece, address = self._slots[slot]
            if (piece, address) == (last_piece, end):
                runs[-1][1] += size
            else:
                runs.append([address, size])
            last_piece, end = piece, address + size
        return runs
