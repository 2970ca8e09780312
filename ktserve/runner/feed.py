"""Brings each step's inputs to the devices."""

import torch

from ktserve.devices.interface import Device
from ktserve.kernels.batch import Batch
from ktserve.loading.loader import LoadedModel
from ktserve.runner.images import ImageInputs
from ktserve.runner.inputs import InputBuffer, Packed, pack, single_token_rows
from ktserve.runner.speculation import make_head_runner
from ktserve.scheduler.sequence import Chunk


class Feed:
    """Towers and an MTP head are its too, as both change what a step is given."""

    def __init__(self, model: LoadedModel, most_rows: int) -> None:
        self._model, plan, runtime = model, model.plan, model.runtime
        self._windows = sorted(plan.pool_pages)
        sizes = (self._windows, plan.chunk_tokens, most_rows, plan.context_tokens)
        devices = {model.kernels, *(stage.kernels for stage in model.stages)}
        self.inputs = {kernels: InputBuffer(kernels.device, *sizes) for kernels in devices}
        self.hybrids = {runtime.kernels(name): each for name, each in runtime.hybrids.items()}
        # The last step's tokens, and then an MTP head's guesses.
        self.sampled = model.kernels.zeros((plan.rows + plan.draft_rows**2,), torch.int32)
        self.uploaded: Packed | None = None
        self.images: ImageInputs | None = None  # Until a tower has started.
        self.mtp = make_head_runner(model, self.pack, self.inputs[model.kernels], self.sampled)

    def pack(self, chunks: list[Chunk], padding: int = 0, as_rows: bool = False) -> Packed:
        if self.mtp:  # It needs every token's final state.
            chunks = [chunk._replace(logits=chunk.end - chunk.start) for chunk in chunks]
        packed = pack(single_token_rows(chunks) if as_rows else chunks, self._windows, padding)
        return self.images.add_to(packed, chunks) if self.images else packed

    def begin(self, chunks: list[Chunk], padding: int, replayed: bool) -> Packed:
        self.upload(packed := self.pack(chunks, padding, as_rows=replayed), replayed)
        return packed

    def upload(self, packed: Packed, replayed: bool, resumed: bool = False) -> None:
        """A step is `resumed` if it has paused between layers."""
        self.uploaded = packed
        if self.mtp and not replayed:
            self.mtp.wait()
        for inputs in self.inputs.values():
            inputs.upload(packed)
        for hybrid in self.hybrids.values():
            hybrid.begin_step(replayed, sum(map(len, packed.spans)), resumed)

    def batch(self, packed: Packed, kernels: Device | None = None) -> Batch:
        """On the device where a step begins, unless another is given."""
        return self.inputs[kernels or self._model.kernels].batch(packed)

    def fill_awaited_tokens(self, batch: Batch) -> None:
        for gpu in self._model.runtime.gpus.values():
            if gpu is self._model.kernels:
                gpu.fill_awaited_tokens(batch.token_ids, self.sampled)
