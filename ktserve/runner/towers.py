"""Gives an image's features, from the latest ones or from the tower on a device that has room."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ktserve.loading.loader import LoadedModel
from ktserve.logs import log
from ktserve.scheduler.requests import Image
from ktserve.vision.encoder import Encoder
from ktserve.vision.plan import VisionPlan


class TowerRunner:
    def __init__(self, model: LoadedModel, plan: VisionPlan) -> None:
        self._model, self._plan = model, plan
        self.encoder = Encoder(plan.vision.tower)
        self._gpu = model.runtime.gpus[plan.gpu].device if plan.gpu and plan.gpu_tokens else None
        if plan.keeps_weights:
            self.encoder.keep(self._gpu)
        self._latest: OrderedDict[tuple[bytes, int, int], torch.Tensor] = OrderedDict()

    def features(self, image: Image, make_room: Callable[[], object]) -> torch.Tensor:
        """As Encoder.encode gives them. `make_room` waits until no step needs its workspace."""
        key = image.digest, image.rows, image.columns
        if key not in self._latest:
            make_room()
            kept = self._plan.kept_tokens - image.length
            while sum(rows * columns for _, rows, columns in self._latest) > kept:
                self._latest.popitem(last=False)
            self._latest[key] = self._encode(image)
        self._latest.move_to_end(key)
        return self._latest[key]

    def _encode(self, image: Image) -> torch.Tensor:
        is_on_gpu = image.length <= self._plan.gpu_tokens
        if self._gpu and not is_on_gpu:
            log.warning("An image of %d tokens is encoded on the CPU, which is slow", image.length)
        with self._on_gpu() if is_on_gpu else self._on_cpu() as room:
            features = self.encoder.encode(image, room)
        if not features.sum(dtype=torch.float32).isfinite():
            raise ValueError("its features are not finite")
        return features

    @contextmanager
    def _on_gpu(self) -> Iterator[torch.Tensor]:
        assert self._gpu and self._plan.gpu
        dtype = self._plan.vision.tower.gpu_dtype
        size = self.encoder.staged_values * dtype.itemsize
        hybrid = self._model.runtime.hybrids.get(self._plan.gpu)
        room = hybrid.lend(size) if hybrid else None
        if room is None:
            room = torch.empty(size, dtype=torch.uint8, device=self._gpu)
        try:
            yield room.view(dtype)
        finally:
            # Experts are copied there on another stream, which would not wait.
            torch.get_device_module(self._gpu).synchronize(self._gpu)

    @contextmanager
    def _on_cpu(self) -> Iterator[torch.Tensor]:
        """torch takes the cores of the pool, whose threads sleep meanwhile."""
        cpus, own = self._model.plan.threads.cpus, os.sched_getaffinity(0)
        for hybrid in self._model.runtime.hybrids.values():
            hybrid.rest()
        # New threads may run where their parent may.
        os.sched_setaffinity(0, own | {cpu for cpu in cpus if cpu >= 0})
        torch.set_num_threads(len(cpus))
        try:
            yield torch.empty(self.encoder.staged_values, dtype=torch.float32)
        finally:
            torch.set_num_threads(1)
            os.sched_setaffinity(0, own)
