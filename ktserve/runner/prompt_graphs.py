"""Steps of up to a thousand tokens, which Python launches more slowly than a fast GPU runs them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ktserve.kernels.batch import Batch
from ktserve.loading.loader import LoadedModel
from ktserve.operators import MoEBlock, NgramMixer
from ktserve.runner.stages import Stages

if TYPE_CHECKING:
    from ktserve.devices.cuda import CudaDevice

_SIZES = (128, 256, 384, 512, 768, 1024)


def _first_captured_unit(model: LoadedModel) -> int:
    """The one after the last that reads tokens' ids."""

    def reads_ids(module: torch.nn.Module) -> bool:
        is_hashed = isinstance(module, MoEBlock) and getattr(module, "is_hash", False)
        return is_hashed or isinstance(module, NgramMixer)

    layers = enumerate(model.trunk.layers, 1)
    return 1 + max((n for n, layer in layers if any(map(reads_ids, layer.modules()))), default=0)


def possible_sizes(model: LoadedModel) -> list[int]:
    """For a model that is all on one GPU. Graphs keep their memory, so the plan must leave that."""
    plan, layers = model.plan, len(model.trunk.layers)
    if len(model.stages) != 1 or _first_captured_unit(model) >= layers:
        return []
    longest = min(plan.chunk_tokens, plan.context_tokens)
    return [
        size
        for name in model.runtime.gpus
        if model.runtime.gpus[name] is model.kernels
        for size in _SIZES
        if size <= longest and plan.has_room_for_step(name, size)
    ]


class PromptGraphs:
    """Piecewise graphs of the middle layers. A step is padded with zeros to the next of `sizes`.

    The last layer is left out, as most of it runs only on the tokens whose logits are wanted.
    """

    def __init__(
        self, model: LoadedModel, gpu: "CudaDevice", sizes: Sequence[int], trial: Batch
    ) -> None:
        self._stages = Stages(model, [_first_captured_unit(model), len(model.trunk.layers)])
        self._before, middle, self._after = self._stages.cut
        self.most_tokens = max(sizes)
        self._input = gpu.zeros((self.most_tokens, self._stages.input_width(middle)), torch.float32)
        self._output = gpu.zeros(
            (self.most_tokens, self._stages.input_width(self._after)), torch.float32
        )

        def run(size: int, batch: Any) -> None:
            self._output[:size].copy_(self._stages.run(middle, batch, self._input[:size]))

        # Largest first, so that the others reuse its memory.
        self._replays: dict[int, Callable[[Batch], None]] = {
            size: gpu.capture_piecewise(partial(run, size), size, trial)
            for size in sorted(sizes, reverse=True)
        }

    def run(self, batch: Batch) -> torch.Tensor:
        """As the trunk does."""
        count = batch.tokens
        size = min(size for size in self._replays if size >= count)
        self._input[:count].copy_(self._stages.run(self._before, batch, batch.token_ids))
        self._input[count:size].zero_()
        self._replays[size](batch)
        return self._stages.run(self._after, batch, self._output[:count])
