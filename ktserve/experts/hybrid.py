"""Experts in VRAM, in RAM and on disk, computed by whichever of the CPU and GPU is sooner."""

import logging
from collections.abc import Callable

import numpy as np
import torch

from ktserve.devices.cpu import CpuDevice
from ktserve.devices.cuda import CudaDevice
from ktserve.devices.pinning import pin
from ktserve.experts.cache import ExpertCache
from ktserve.experts.disk import ExpertFiles
from ktserve.experts.handoff import Handoff
from ktserve.experts.homes import Homes
from ktserve.experts.rates import measure_rates
from ktserve.experts.spare import SpareVram
from ktserve.experts.store import ExpertStore
from ktserve.experts.streaming import Streamer
from ktserve.kernels.gpu.moe.decode import add_up
from ktserve.kernels.gpu.moe.grouped import decode_terms
from ktserve.kernels.gpu.moe.prefill import run_resident
from ktserve.kernels.sizes import MOST_SHORT_TOKENS, NO_WORKSPACE, Workspace, ring_bytes
from ktserve.logs import Progress, gibibytes, log

# Refilling stalls the streams once, which a reply of a token or two would not repay.
_STEPS_BEFORE_REFILLING = 4
# Gives a shared expert's rows, and their gates if it has any.
Shared = Callable[[], tuple[torch.Tensor, torch.Tensor | None]]


class HybridExperts:
    def __init__(
        self,
        gpu: CudaDevice,
        cpu: CpuDevice,
        homes: Homes,
        files: ExpertFiles | None = None,
        workspace: Workspace = NO_WORKSPACE,
    ) -> None:
        self._gpu, self._device, self._cpu, self._homes = gpu, gpu.device, cpu, homes
        self.finish_loading = gpu.as_current(self._finish_loading)
        self.begin_step = gpu.as_current(self._begin_step)
        memory = torch.empty(homes.vram, dtype=torch.uint8, device=gpu.device)
        self.store = ExpertStore(cpu, homes, files, memory)
        self.cache = ExpertCache(self.store, memory, workspace.spare)
        self.spare = SpareVram(self.cache, workspace, gpu.sizes.limit)
        self._logged, self._steps_since_lent = np.zeros(6), 0
        self.handoff: Handoff | None = None
        self.streamer: Streamer | None = None

    def _finish_loading(self, progress: Progress) -> None:
        homes = self._homes
        total = sum(count for _, count in homes.layers)
        log.info("%s holds %d of %d experts", self._device, homes.slots, total)
        if not homes.all_in_vram:
            self._share_work(self._pin_pieces(progress), progress)
        self.cache.fill()

    def _pin_pieces(self, progress: Progress) -> np.ndarray:
        """Where the GPU finds each slot of RAM, or 0."""
        pieces, addresses, refused, reason = self.store.pieces, [], 0, ""
        progress.begin("pinning experts", len(pieces))
        for piece in pieces:
            try:
                start = pin(piece, self.store, self._device) if len(piece) else 0
                addresses.append(start + piece.shape[1] * np.arange(len(piece)))
            except MemoryError as error:
                refused, reason = refused + piece.nbytes, str(error)
                addresses.append(np.zeros(len(piece), np.int64))
            progress.advance()
        if refused:
            log.warning(
                "CUDA refused to pin %s of experts (%s). Decode leaves those to the CPU, and "
                "prefill copies them slowly. Under WSL2, about half of the RAM can be pinned",
                *(gibibytes(refused), reason),
            )
        return np.concatenate(addresses)

    def _share_work(self, ram_addresses: np.ndarray, progress: Progress) -> None:
        cpu, store, cache, layers = self._cpu, self.store, self.cache, self._homes.layers
        progress.begin("measuring bandwidth")
        rates = measure_rates(cpu, store, cache.memory[: ring_bytes(layers)])
        log.info(
            "Experts are read at %.0f GB/s by the CPU alone, or %.0f beside %.0f over PCIe",
            *(rate / 1e9 for rate in (rates.cpu_alone, rates.cpu, rates.pcie)),
        )
        size = sum(shape.bytes for shape, _ in layers) // len(layers)
        misses = range(layers[0][1] + 1)
        fetch_counts = [rates.fetch_count(size, n, cache.staging_slots) for n in misses]
        self.streamer = Streamer(cpu, store, cache, rates)
        self.handoff = Handoff(cpu, store, cache, self._gpu.sizes, ram_addresses, fetch_counts)

    def _begin_step(self, replayed: bool, tokens: int = 1, resumed: bool = False) -> None:
        if not (self.handoff and self.streamer):
            return
        self.streamer.give_back()
        self._steps_since_lent += 1
        has_grown = self.spare.before_step(tokens)
        is_due = has_grown or self._steps_since_lent == _STEPS_BEFORE_REFILLING
        # The disk's readers could reuse a slot of RAM while it was being copied.
        if is_due and tokens <= self._gpu.sizes.most_decode_tokens and not self._homes.uses_disk:
            self.cache.refill(self.spare.memory)
        self.handoff.set_open(replayed)
        self.cache.age()
        if tokens > MOST_SHORT_TOKENS and not (resumed or self._homes.uses_disk):
            self.streamer.start(tokens)

    def lend(self, size: int) -> torch.Tensor | None:
        """VRAM that holds nothing until the next step, if the prefill ring is that large.

        The whole workspace is free until then, too.
        """
        self._gpu.as_current(self.spare.give_back)()
        if not self.streamer or size > self._homes.lendable_bytes:
            return None
        self._gpu.as_current(self.streamer.give_back)()
        self.cache.vacate(size)
        self._steps_since_lent = 0
        return self.cache.memory[:size]

    def rest(self) -> None:
        if not self.handoff:
            return
        self.handoff.set_open(False)
        if log.isEnabledFor(logging.DEBUG):
            disk = (self.store.native.bytes_read(), self.store.native.seconds_waited())
            before, self._logged = self._logged, np.array([*self.cache.tally.tolist(), *disk])
            log.debug(
                "Experts that decode needed: %d in VRAM, %d fetched, %d on the CPU. %d traded "
                "places, and %d bytes from disk were awaited for %.3f s",
                *(self._logged - before),
            )

    def check(self) -> None:
        """Raises EngineError if a step's results cannot be trusted."""
        if self.handoff and self.streamer:
            self.handoff.check()
            self.streamer.check()

    def tally(self) -> list[int]:
        return self.cache.tally[:3].tolist()

    def run(
        self,
        layer: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        meanwhile: Callable[[], object] | None = None,
        shared: Shared | None = None,
    ) -> torch.Tensor:
        """`meanwhile` is called if the GPU would otherwise only wait for the CPU.

        What `shared` gives is added to the result.
        """
        (shape, count), most = self._homes.layers[layer], self._gpu.sizes.most_decode_tokens
        with torch.cuda.device(self._device if x.is_cuda else -1):
            if len(x) > most:
                if self.streamer:
                    self._steps_since_lent = 0
                    out = self.streamer.run(layer, x, ids, weights, meanwhile)
                else:
                    out = run_resident(shape, self.cache.table[layer, :count], x, ids, weights, 0)
                return self._gpu.add_gated(out, *shared()) if shared else out
            if self.handoff and self.streamer:
                self.streamer.give_back()
                terms = self._hand_off(self.handoff, layer, x, ids, weights, meanwhile)
            else:
                terms = decode_terms(shape, self.cache.table[layer, :count], x, ids, weights)
            from_cpu = self.handoff.out if self.handoff else None
            return add_up(terms, from_cpu, *(shared() if shared else ()))

    def _hand_off(
        self,
        handoff: Handoff,
        layer: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        meanwhile: Callable[[], object] | None,
    ) -> torch.Tensor:
        """The GPU's terms. The CPU's sums are in the mailbox by the time of the next kernel."""
        shape, polled = self._homes.layers[layer][0], self._gpu.is_capturing
        handoff.submit(layer, x, ids, weights, polled)
        submitted = torch.get_device_module(self._device).Event()
        if not polled:
            submitted.record()
        self.cache.fetch(shape.bytes)
        terms = decode_terms(shape, handoff.addresses, x, ids, weights)
        if meanwhile:
            meanwhile()
        if not polled:
            submitted.synchronize()
            handoff.serve_here(layer, len(x))
        handoff.finish(polled)
        return terms
