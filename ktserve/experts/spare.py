"""Most of a GPU's workspace serves only long prompts. Between those, it caches more experts."""

import torch

from ktserve.experts.cache import ExpertCache
from ktserve.kernels.sizes import MOST_SHORT_TOKENS, Workspace
from ktserve.logs import gibibytes, log

# Taking the memory waits for the GPU, so it is not done for the few steps between two chunks.
_STEPS_BEFORE_TAKING = 16


class SpareVram:
    """The memory changes hands through the driver, so that no free block is left in pieces."""

    def __init__(self, cache: ExpertCache, workspace: Workspace, limit: int) -> None:
        self._cache, self._workspace, self._limit = cache, workspace, limit
        self._device = cache.memory.device
        self.memory: torch.Tensor | None = None
        # Not while starting, when graphs have yet to take their memory.
        self.is_usable = False
        self._short_steps = 0

    def before_step(self, tokens: int) -> bool:
        """Whether the cache has just gained its slots."""
        if tokens > MOST_SHORT_TOKENS:
            self.give_back()
        elif self.is_usable and self._workspace.spare:
            self._short_steps += 1
            if self._short_steps == _STEPS_BEFORE_TAKING:
                self._take()
        return self._short_steps == _STEPS_BEFORE_TAKING

    def give_back(self) -> None:
        self._short_steps = 0
        if self.memory is not None:
            self._cache.close_spare_slots()
            torch.get_device_module(self._device).synchronize(self._device)
            self.memory = None
            torch.cuda.empty_cache()

    def _take(self) -> None:
        size = self._workspace.spare
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            torch.cuda.empty_cache()
            unused = self._limit - torch.cuda.memory_reserved(self._device)
            free = min(unused, torch.cuda.mem_get_info(self._device)[0])
            size = min(size, free - self._workspace.short)
        if size > 0:
            self.memory = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._cache.open_spare_slots(self.memory)
        log.debug("Until the next long prompt, %s more cache experts", gibibytes(max(0, size)))
