"""Carries a selection from the stage whose indexer made it to layers of later stages that share it.

It travels as more columns of the residual stream, so graphs and pipelines move it unawares.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.selection import Selection, Sparsity
from ktserve.loading.loader import Stage
from ktserve.operators import LatentAttention


def _shared_at(layers: Sequence[torch.nn.Module], first: int) -> Sparsity | None:
    """That of the selection which the layers from `first` on need from those before."""

    def sparse(some: Sequence[torch.nn.Module]) -> list[LatentAttention]:
        mixers = (getattr(layer, "self_attn", None) for layer in some)
        return [each for each in mixers if isinstance(each, LatentAttention) and each.is_sparse]

    later = sparse(layers[first:])
    if not (later and later[0].shares_selection):
        return None
    choosers = [each for each in sparse(layers[:first]) if not each.shares_selection]
    return choosers[-1].indexer.sparsity


class SharedSelections:
    def __init__(self, trunk: Any, stages: Sequence[Stage]) -> None:
        layers, starts = list(trunk.layers), (stage.units.start for stage in stages[1:])
        self._before_unit = {unit: _shared_at(layers, unit - 1) for unit in starts}

    def columns(self, stage: Stage) -> int:
        """How many more the stage's input has."""
        sparsity = self._before_unit.get(stage.units.start)
        return sparsity.top_k if sparsity else 0

    def unpack(self, stage: Stage, batch: Batch, x: torch.Tensor) -> torch.Tensor:
        """Gives the selection in the stage's input to `batch`, and returns the rest."""
        if not (sparsity := self._before_unit.get(stage.units.start)):
            return x
        parts = x.view(torch.int32).tensor_split([-sparsity.top_k], dim=1)
        residual, chosen = (stage.kernels.copy_rows(p, p.new_empty(p.shape)) for p in parts)
        batch.selection = Selection(chosen[:, None], sparsity)
        return residual.view(x.dtype)

    def pack(self, stage: Stage, batch: Batch, x: torch.Tensor) -> torch.Tensor:
        """The stage's output, with any selection that the next stage needs."""
        if not (sparsity := self._before_unit.get(stage.units.stop)):
            return x
        assert batch.selection
        both = x.new_empty(len(x), x.shape[1] + sparsity.top_k, dtype=torch.int32)
        stage.kernels.copy_rows(x.view(torch.int32), both[:, : -sparsity.top_k])
        stage.kernels.copy_rows(batch.selection.chosen[:, 0], both[:, -sparsity.top_k :])
        return both.view(x.dtype)
