"""Runs a model one stage at a time, for graphs and pipelines."""

import torch

from ktserve.kernels.batch import Batch
from ktserve.loading.loader import LoadedModel, Stage
from ktserve.operators import NgramMixer
from ktserve.runner.shared_selections import SharedSelections


class Stages:
    """In `cut`, the first n-gram layer starts a stage, so that the host can read its rows while the
    `early` stages before it run. Without such a layer all are early.
    """

    def __init__(self, model: LoadedModel) -> None:
        self._trunk = model.trunk
        self._end = model.plan.meta_model.config.num_hidden_layers + 3
        layers = model.plan.meta_model.operators(NgramMixer)
        first_late = min((layer.layer_idx + 1 for layer in layers), default=self._end)
        self.cut = [
            Stage(kernels, part)
            for kernels, units in model.stages
            for at in [max(0, first_late - units.start)]
            for part in (units[:at], units[at:])
            if part
        ]
        self.early = sum(stage.units.start < first_late for stage in self.cut)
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
