"""Copies pages and states between the model's cache and the prefix store."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from ktserve.devices.cpu import CpuDevice
from ktserve.kvcache.disk import Entry
from ktserve.kvcache.keys import STATES
from ktserve.kvcache.moves import Moves
from ktserve.kvcache.store import PrefixStore
from ktserve.operators.base import Mixer

_BYTES_AT_ONCE = 64 << 20
# A GPU may have this many such copies on their way to the store.
_STAGING_BUFFERS = 4
# A state is not worth this many bytes across PCIe and back for each token that it would spare.
_STATE_BYTES_A_TOKEN = 256 << 10


class _Rows:
    """An entry is one row of every tensor, one after another.

    The `optional` tensors come last. An entry that was stored with other ones, or none, is still
    served, and they get zeros.
    """

    def __init__(self, tensors: list[torch.Tensor], optional: list[torch.Tensor]) -> None:
        self._needed_bytes, tensors = sum(t[0].nbytes for t in tensors), tensors + optional
        self._tensors = [tensor.flatten(1).view(torch.uint8) for tensor in tensors]
        self._widths = [tensor.shape[1] for tensor in self._tensors]
        self.entry_bytes, self.device = sum(self._widths), tensors[0].device
        self.together = max(1, min(_BYTES_AT_ONCE // self.entry_bytes, len(tensors[0])))
        self.is_on_gpu = any(tensor.is_cuda for tensor in tensors)

    def within(self, buffer: torch.Tensor, count: int) -> torch.Tensor:
        return buffer[: count * self.entry_bytes].view(count, -1)

    def gather(self, rows: Sequence[int], staged: torch.Tensor) -> Callable[[], object]:
        """Queues the copy, ahead of whatever overwrites the rows. Returns a way to wait for it."""
        if len(rows) == 1:
            parts = [tensor.narrow(0, rows[0], 1) for tensor in self._tensors]
        else:
            indices = self._indices(rows)
            parts = [tensor.index_select(0, indices[tensor.device]) for tensor in self._tensors]
        staged.copy_(torch.cat([part.to(self.device) for part in parts], dim=1), non_blocking=True)
        if self.device.type != "cuda":
            return lambda: None
        return torch.cuda.current_stream(self.device).record_event().synchronize

    def scatter(self, rows: Sequence[int], staged: torch.Tensor) -> None:
        indices, parts = self._indices(rows), staged.to(self.device).split(self._widths, dim=1)
        for tensor, part in zip(self._tensors, parts, strict=True):
            tensor.index_copy_(0, indices[tensor.device], part.to(tensor.device))

    def fitted(self, entry: Entry) -> np.ndarray:
        values, needed = np.frombuffer(entry, np.uint8), self._needed_bytes
        if len(values) == self.entry_bytes:
            return values
        return np.concatenate([values[:needed], np.zeros(self.entry_bytes - needed, np.uint8)])

    def _indices(self, rows: Sequence[int]) -> dict[torch.device, torch.Tensor]:
        on_host = torch.tensor(rows, pin_memory=self.is_on_gpu)
        return {d: on_host.to(d, non_blocking=True) for d in {t.device for t in self._tensors}}


def _by_group(mixers: Sequence[Mixer]) -> dict[int, list[torch.Tensor]]:
    tensors: dict[int, list[torch.Tensor]] = defaultdict(list)
    for mixer in mixers:
        for window, tensor in mixer.paged_groups():
            tensors[window].append(tensor)
        tensors[STATES] += mixer.state_tensors()
    return tensors


class Mover:
    """Copies cross PCIe to pinned memory, and the CPU's pool does the rest.

    The caches of `optional` mixers only make drafts, so no answer depends on them.
    """

    def __init__(
        self,
        mixers: list[Mixer],
        store: PrefixStore,
        cpu: CpuDevice,
        optional: Sequence[Mixer] = (),
    ) -> None:
        needed, more = _by_group(mixers), _by_group(optional)
        self._store, self._cpu = store, cpu
        self._groups = {name: _Rows(some, more[name]) for name, some in needed.items() if some}
        self.entry_bytes = {name: rows.entry_bytes for name, rows in self._groups.items()}
        size = max(rows.together * rows.entry_bytes for rows in self._groups.values())
        pinned = any(rows.is_on_gpu for rows in self._groups.values())
        self._buffers = [
            torch.empty(size, dtype=torch.uint8, pin_memory=pinned)
            for _ in range(_STAGING_BUFFERS if pinned else 1)
        ]
        self._unsettled: deque[Callable[[], None]] = deque()

    @property
    def least_stored_state(self) -> int:
        """A recurrent state after fewer tokens than this is quicker to compute again."""
        states = self._groups.get(STATES)
        return states.entry_bytes // _STATE_BYTES_A_TOKEN if states and states.is_on_gpu else 0

    @torch.inference_mode()
    def move(self, moves: Mapping[int, Moves]) -> None:
        """The step may then be launched. Its saves reach the store only with `settle`."""
        for name, of_group in moves.items():
            rows = self._groups[name]
            self._save(rows, of_group.saves, is_spare=False)
            self._unsettled.append(partial(self._store.renew, of_group.renewals))
            if of_group.spares:
                self.settle()
                most = self._store.room // rows.entry_bytes
                self._save(rows, of_group.spares[:most], is_spare=True)
            self._restore(rows, of_group.restores)

    def settle(self) -> None:
        while self._unsettled:
            self._unsettled.popleft()()

    def _take_buffer(self) -> torch.Tensor:
        while not self._buffers:
            self._unsettled.popleft()()
        return self._buffers.pop()

    def _save(self, rows: _Rows, saves: list[tuple[bytes, int]], is_spare: bool) -> None:
        def put(keys: Sequence[bytes], buffer: torch.Tensor, wait: Callable[[], object]) -> None:
            entries = [np.empty(rows.entry_bytes, np.uint8) for _ in keys]
            wait()
            self._cpu.copy_each(entries, list(rows.within(buffer, len(keys)).numpy()))
            self._buffers.append(buffer)
            for key, entry in zip(keys, entries, strict=True):
                self._store.put(key, entry.data, is_spare)

        for first in range(0, len(saves), rows.together):
            keys, indices = zip(*saves[first : first + rows.together], strict=True)
            buffer = self._take_buffer()
            wait = rows.gather(indices, rows.within(buffer, len(keys)))
            self._unsettled.append(partial(put, keys, buffer, wait))

    def _restore(self, rows: _Rows, restores: list[tuple[int, Entry]]) -> None:
        for first in range(0, len(restores), rows.together):
            indices, entries = zip(*restores[first : first + rows.together], strict=True)
            staged = rows.within(buffer := self._take_buffer(), len(entries))
            self._cpu.copy_each(list(staged.numpy()), list(map(rows.fitted, entries)))
            rows.scatter(indices, staged)
            self._buffers.append(buffer)
