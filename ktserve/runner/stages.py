"""Runs a model one stage at a time, for graphs and pipelines."""

import itertools

import torch

from ktserve.kernels.batch import Batch
from ktserve.loading.loader import LoadedModel, Stage
from ktserve.operators import NgramMixer
from ktserve.runner.shared_selections import SharedSelections

# Launching a graph takes the host about a sixth of the time that the graph then runs for.
_LEADING_SHARE = 6


def decode_starts(model: LoadedModel) -> list[int]:
    """The first n-gram layer starts a part, so that the host can read its rows meanwhile.

    A GPU may wait for the host there, and else after drafts. So the part that it waits for is
    short, and the next is launched while it runs.
    """
    meta_model = model.plan.meta_model
    layers, ngrams = meta_model.config.num_hidden_layers, meta_model.operators(NgramMixer)
    starts = [min((layer.layer_idx + 1 for layer in ngrams), default=layers + 3)]
    if model.runtime.gpus and (ngrams or meta_model.speculation.is_on):
        following = (starts[0] if ngrams else 1) + layers // _LEADING_SHARE
        starts += [following] if 1 < following <= layers else []
    return starts


class Stages:
    """`cut` has the model's stages, in the parts that graphs hold. Each of `starts` begins one.

    The parts before the first of those are `early`.
    """

    def __init__(self, model: LoadedModel, starts: list[int]) -> None:
        self._trunk = model.trunk
        self._end = max((stage.units.stop for stage in model.stages), default=0)
        self.cut = [
            Stage(kernels, range(*bounds))
            for kernels, units in model.stages
            for bounds in itertools.pairwise(
                sorted({units.start, units.stop, *filter(units.__contains__, starts)})
            )
        ]
        self.early = sum(stage.units.start < starts[0] for stage in self.cut)
        self._selections = SharedSelections(model.trunk, self.cut)

    def is_last(self, stage: Stage) -> bool:
        return stage.units.stop == self._end

    def input_width(self, stage: Stage) -> int:
        """Of any but the first."""
        return self._trunk.width_before(stage.units.start) + self._selections.columns(stage)

    def run(self, stage: Stage, batch: Batch, x: torch.Tensor) -> torch.Tensor:
        """All of it but the head."""
        units = stage.units[:-1] if self.is_last(stage) else stage.units
        # Nothing is left after the last layer if no logits are wanted.
        if not len(x):
            return x
        x = self._trunk.run(units, batch, self._selections.unpack(stage, batch, x))
        return self._selections.pack(stage, batch, x)
