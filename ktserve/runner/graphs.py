"""Steps of single-token rows, captured for some sizes. A step is padded to the next of them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from ktserve.kernels.batch import Batch
from ktserve.loading.loader import LoadedModel, Stage
from ktserve.runner.stages import Stages

Replay = Callable[[], torch.Tensor]


def bucket_sizes(most: int) -> list[int]:
    """Each size up to 8, then four for each doubling. So padding is under a fifth of any step."""
    sizes = [1]
    while (size := sizes[-1]) < most:
        sizes.append(min(most, size + max(1, 1 << size.bit_length() >> 3)))
    return sizes


def _replay_in_turn(
    graphs: Sequence[tuple[torch.Tensor, Replay]], out: torch.Tensor
) -> torch.Tensor:
    for x, graph in graphs:
        if x.data_ptr() != out.data_ptr():
            x.copy_(out)
        out = graph()
    return out


class DecodeGraphs:
    """Each stage captures its own layers, for each of `sizes`.

    A graph keeps the memory of its inputs and outputs for good, and logits are large. So all sizes
    share one buffer for each, and what a replay returns lasts only until the next.
    """

    def __init__(
        self,
        model: LoadedModel,
        stages: Stages,
        sizes: Sequence[int],
        run: Callable[[Stage, Batch, torch.Tensor], torch.Tensor],
        out_width: int,
    ) -> None:
        self._stages, self._run, self.sizes = stages.cut, run, list(sizes)
        self._early = stages.early
        # For each size, every stage's input and its graph.
        self._replays: dict[int, list[tuple[torch.Tensor, Replay]]] = {}
        most, gpus = max(sizes, default=0), model.runtime.gpus.values()

        def buffer(stage: Stage, width: int) -> torch.Tensor:
            return torch.zeros(most, width, dtype=torch.float32, device=stage.kernels.device)

        self._inputs = [buffer(stage, stages.input_width(stage)) for stage in stages.cut[1:]]
        self._outputs: list[torch.Tensor | None] = []
        for stage, following in zip(stages.cut, [*self._inputs, None], strict=True):
            if stage.kernels not in gpus:  # The CPU captures only its own kernels, and no copy.
                self._outputs.append(None)
            elif following is None or following.device != stage.kernels.device:
                width = out_width if following is None else following.shape[1]
                self._outputs.append(buffer(stage, width))
            else:
                self._outputs.append(following)

    def bucket_for(self, rows: int) -> int | None:
        return min((size for size in self._replays if size >= rows), default=None)

    def start(self, size: int) -> Replay:
        """Replays the early stages of the step that was uploaded last. The result does the rest."""
        (_, first), *others = self._replays[size]
        early, late = others[: self._early - 1], others[self._early - 1 :]
        return partial(_replay_in_turn, late, _replay_in_turn(early, first()))

    def capture(self, batches: Sequence[Batch]) -> None:
        """Takes one batch for each stage."""
        size = batches[0].tokens
        inputs = [batches[0].token_ids, *(buffer[:size] for buffer in self._inputs)]
        self._replays[size] = [
            (x, stage.kernels.capture(partial(self._run_into, out, stage, batch, x)))
            for stage, batch, x, out in zip(
                self._stages, batches, inputs, self._outputs, strict=True
            )
        ]

    def _run_into(
        self, out: torch.Tensor | None, stage: Stage, batch: Batch, x: torch.Tensor
    ) -> torch.Tensor:
        result = self._run(stage, batch, x)
        return result if out is None else out[: len(result)].copy_(result)
