"""The CPU's part of a prompt's experts, run from another thread so that this one feeds the GPU.

It is the GPU that waits for the sums, so the next layer is launched while they are computed.
"""

import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np
import torch

from ktserve.devices.cpu import CpuDevice
from ktserve.devices.pinning import pinned_zeros
from ktserve.errors import EngineError
from ktserve.experts import handoff
from ktserve.kernels.gpu.moe.decode import add_up
from ktserve.kernels.gpu.moe.flags import await_flag
from ktserve.kernels.gpu.moe.rows import add_rows, take_rows
from ktserve.kernels.matrices import ExpertLayer

# Past this the host waits instead, as a GPU that drives a display ends kernels that run long.
_MOST_POLLED_SECONDS = 0.03


class CpuShare:
    """Each layer calls `make_room`, `fetch`, `start`, `add_to` and `join`, in that order."""

    def __init__(self, cpu: CpuDevice, device: torch.device, hidden: int) -> None:
        self._cpu, self._device = cpu, torch.get_device_module(device)
        self._thread = ThreadPoolExecutor(1, initializer=self._pin)
        self._buffers: list[torch.Tensor] = []
        self._rows: torch.Tensor | None = None
        self._fetched = self._device.Event()
        # The number of the latest share to have ended, and whether a wait has expired.
        self._flag, self._expired = (pinned_zeros([1, 1], torch.int32, device) for _ in range(2))
        self._number, self._has_begun = 0, threading.Event()
        self._running: Future[float] | None = None
        self._failure: Exception | None = None
        # Compiled now, as the CPU may get no share until a request is waiting.
        row = torch.zeros(1, hidden, device=device)
        self._await()
        add_up(row[:, None], row)
        for move in (take_rows, add_rows):
            move(row, torch.zeros(1, dtype=torch.int64, device=device), row)

    def _pin(self) -> None:
        with suppress(OSError, ValueError):
            os.sched_setaffinity(0, {self._cpu.leader_cpu})

    def make_room(self, x: torch.Tensor, weights: torch.Tensor) -> None:
        """Whether or not the CPU gets a share, so that the largest step at start-up pays for it."""
        if not self._buffers or len(self._buffers[0]) < len(x):
            # The GPU may still be reading the old ones.
            self._device.synchronize()
            self._buffers = [pinned_zeros(t.shape, t.dtype, x.device) for t in (x, weights, x)]
            self._listed = pinned_zeros([len(x)], torch.int64, x.device)

    def fetch(
        self,
        experts: ExpertLayer,
        x: torch.Tensor,
        weights: torch.Tensor,
        rows: np.ndarray | None = None,
    ) -> None:
        """Without `rows` it takes all, and can precede the routing. A `start` need not follow."""
        count = len(x if rows is None else rows)
        host_x, host_weights, out = (buffer[:count] for buffer in self._buffers)
        self._rows = None if rows is None else self._listed[:count].copy_(torch.from_numpy(rows))
        for source, target in ((x, host_x), (weights, host_weights)):
            if self._rows is None:
                target.copy_(source, non_blocking=True)
            else:
                take_rows(source, self._rows, target)
        self._fetched.record()
        self._ids, self._out = torch.empty(host_weights.shape, dtype=torch.int64), out
        self._number = self._number % (1 << 30) + 1

        def compute() -> torch.Tensor:
            self._cpu.experts(experts, host_x, self._ids, host_weights, out)
            return self._cpu.copy_rows(torch.full_like(self._flag, self._number), self._flag)

        # Captured here, so that the GPU's wait ends without the other thread taking the GIL again.
        self._compute = self._cpu.capture(compute)

    def start(self, ids: np.ndarray) -> None:
        """Computes the sum over the ids that are not -1, in the rows that were fetched."""
        self._ids.numpy()[:] = ids
        compute, number = self._compute, self._number

        def run() -> float:
            try:
                try:
                    self._fetched.synchronize()
                finally:
                    self._has_begun.set()
                compute()
            except Exception as error:
                self._failure = error
                self._flag.numpy().fill(number)
            return time.perf_counter()

        self._has_begun.clear()
        self._running = self._thread.submit(run)

    def add_to(self, sums: torch.Tensor, expected_seconds: float) -> torch.Tensor:
        if self._running and expected_seconds > _MOST_POLLED_SECONDS:
            wait([self._running])
        # Loading a kernel waits for the GPU and holds the GIL, which the share must no longer need.
        self._has_begun.wait()
        self._await()
        if self._rows is None:
            return add_up(sums[:, None], self._out)
        add_rows(sums, self._rows, self._out)
        return sums

    def _await(self) -> None:
        await_flag(self._flag, self._number, handoff.PATIENCE_POLLS, self._expired)

    def join(self) -> float | None:
        """When the share was ready, if one was started since the last call."""
        running, self._running = self._running, None
        self.check()
        ready_at = running.result() if running else None
        self.check()
        return ready_at

    def check(self) -> None:
        if self._failure:
            raise self._failure
        if self._expired.item():
            raise EngineError("the CPU experts stopped answering the GPU")
