"""Copies pages and states between the model's cache and the prefix store."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch

from ktserve.engine.sequence import Moves, Step
from ktserve.engine.store import DiskEntries, Entry, PrefixStore
from ktserve.kernels.cpu.kernels import CpuKernels
from ktserve.operators.base import KernelOperator, Mixer
from ktserve.planning.plan import Plan

_BYTES_AT_ONCE = 64 << 20


def open_store(plan: Plan) -> PrefixStore | None:
    settings, disk = plan.settings, None
    if settings.prefix_cache_dir:
        folder = Path(settings.prefix_cache_dir).expanduser()
        disk = DiskEntries(folder, int(settings.prefix_cache_disk_gb * 1e9), _identity(plan))
    wanted = settings.prefix_caching and (disk or plan.prefix_ram)
    return PrefixStore(plan.prefix_ram, disk) if wanted else None


def _identity(plan: Plan) -> bytes:
    """Whatever decides an entry's bytes: the weights, the config, the operators and the format."""
    blueprint = plan.blueprint
    files = [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in blueprint.checkpoint.paths]
    modules = [
        (
            type(p.module).__qualname__,
            isinstance(p.module, Mixer) and p.device == "cpu",
            sorted({t.format_name for t in p.module.matrices()})
            if isinstance(p.module, KernelOperator)
            else p.rule and p.rule.kwargs,
        )
        for p in blueprint.placements
    ]
    parts = [files, blueprint.config.to_diff_dict(), modules, plan.settings.kv_cache_dtype]
    return hashlib.blake2b(json.dumps(parts, default=str).encode()).digest()


class _Rows:
    """An entry is one row of every tensor, one after another.

    A step waits for these copies, so they cross PCIe to pinned memory and the pool does the rest.
    """

    def __init__(self, tensors: list[torch.Tensor], store: PrefixStore, cpu: CpuKernels) -> None:
        self._tensors = [tensor.flatten(1).view(torch.uint8) for tensor in tensors]
        self._widths = [tensor.shape[1] for tensor in self._tensors]
        self._store, self._cpu, size = store, cpu, sum(self._widths)
        self._together = max(1, min(_BYTES_AT_ONCE // size, len(tensors[0]))) if tensors else 1
        pinned = any(tensor.is_cuda for tensor in tensors)
        self._staging = torch.empty(self._together, size, dtype=torch.uint8, pin_memory=pinned)

    def move(self, moves: Moves) -> None:
        for first in range(0, len(moves.saves), self._together):
            self._save(*zip(*moves.saves[first : first + self._together], strict=True))
        for first in range(0, len(moves.restores), self._together):
            self._restore(*zip(*moves.restores[first : first + self._together], strict=True))

    def _save(self, keys: tuple[bytes, ...], rows: tuple[int, ...]) -> None:
        indices, staged = self._indices(rows), self._staging[: len(rows)]
        parts = [tensor.index_select(0, indices[tensor.device]) for tensor in self._tensors]
        staged.copy_(torch.cat([part.to(parts[0].device) for part in parts], dim=1))
        entries = [np.empty(staged.shape[1], np.uint8) for _ in keys]
        self._cpu.copy_each(entries, list(staged.numpy()))
        for key, entry in zip(keys, entries, strict=True):
            self._store.put(key, entry.data)

    def _restore(self, rows: tuple[int, ...], entries: tuple[Entry, ...]) -> None:
        indices, staged = self._indices(rows), self._staging[: len(rows)]
        self._cpu.copy_each(list(staged.numpy()), [np.frombuffer(e, np.uint8) for e in entries])
        parts = list(staged.to(self._tensors[0].device).split(self._widths, dim=1))
        for tensor, part in zip(self._tensors, parts, strict=True):
            tensor.index_copy_(0, indices[tensor.device], part.to(tensor.device))

    def _indices(self, rows: tuple[int, ...]) -> dict[torch.device, torch.Tensor]:
        return {d: torch.tensor(rows, device=d) for d in {t.device for t in self._tensors}}


class Mover:
    def __init__(self, plan: Plan, store: PrefixStore, cpu: CpuKernels) -> None:
        mixers = plan.blueprint.operators(Mixer)
        self._pages = _Rows([t for mixer in mixers for t in mixer.paged_tensors()], store, cpu)
        self._states = _Rows([t for mixer in mixers for t in mixer.state_tensors()], store, cpu)

    @torch.inference_mode()
    def move(self, step: Step) -> None:
        self._pages.move(step.page_moves)
        self._states.move(step.state_moves)
