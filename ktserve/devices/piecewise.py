"""Piecewise CUDA graphs: layers captured for a number of tokens, whatever sequences those are of.

A kernel that is given the batch is an *eager call*. It ends one graph, is launched from Python for
the step's own rows, and the next graph starts. Its other tensors have a row for each token.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ktserve.kernels.batch import Batch
from ktserve.kernels.selection import Selection

Kernel = Callable[..., torch.Tensor | None]
# Takes an eager call's kernel and arguments, and gives the result with all its rows.
Handler = Callable[[Kernel, Sequence[Any]], torch.Tensor | None]


@dataclass(eq=False)
class AnyBatch:
    """Stands in for a Batch. It lacks all that varies, so that no graph can depend on that."""

    tokens: int
    window: int | None = None
    selection: Selection | None = None
    images = logit_rows = None
    keys_only = False
    in_pieces = Batch.in_pieces

    def to(self, _: torch.device) -> "AnyBatch":
        return self

    def for_group(self, window: int) -> "AnyBatch":
        return AnyBatch(self.tokens, window)


def _with_tensors(argument: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(argument, Selection):
        return argument._replace(chosen=change(argument.chosen))
    return change(argument) if isinstance(argument, torch.Tensor) else argument


def _launch(kernel: Kernel, arguments: Sequence[Any], batch: Batch) -> torch.Tensor | None:
    def for_step(argument: Any) -> Any:
        if isinstance(argument, AnyBatch):
            return batch if argument.window is None else batch.for_group(argument.window)
        return _with_tensors(argument, lambda rows: rows[: batch.tokens])

    return kernel(*map(for_step, arguments))


class PaddedRun:
    """A Handler for a run without graphs. It notes each result's shape, which a capture needs."""

    def __init__(self, batch: Batch, size: int) -> None:
        self._batch, self._size = batch, size
        self.results: list[torch.Tensor | None] = []

    def __call__(self, kernel: Kernel, arguments: Sequence[Any]) -> torch.Tensor | None:
        if (result := _launch(kernel, arguments, self._batch)) is not None:
            padding = result.new_zeros(self._size - len(result), *result.shape[1:])
            result = torch.cat([result, padding])
        self.results.append(None if result is None else torch.empty_like(result, device="meta"))
        return result


def _unowned(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, which later layers of the capture may still be given once it is dead."""
    view = SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__)
    return torch.as_tensor(view, device=tensor.device)


def _launch_into(
    out: torch.Tensor | None, kernel: Kernel, arguments: Sequence[Any], batch: Batch
) -> None:
    result = _launch(kernel, arguments, batch)
    if out is not None and result is not None:
        out[: len(result)].copy_(result)


class PiecewiseGraph:
    """A Handler for a capture on the current stream, between `begin` and `end`."""

    def __init__(self, device: torch.device, pool: Any, results: Iterator[Any]) -> None:
        self._device, self._pool, self._results = device, pool, results
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._calls: list[Callable[[Batch], None]] = []

    def begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        self._graphs[-1].capture_begin(self._pool)

    def end(self) -> None:
        self._graphs[-1].capture_end()

    def __call__(self, kernel: Kernel, arguments: Sequence[Any]) -> torch.Tensor | None:
        like = next(self._results)
        out = None if like is None else torch.zeros_like(like, device=self._device)
        self.end()
        target, *kept = (_with_tensors(each, _unowned) for each in (out, *arguments))
        self._calls.append(partial(_launch_into, target, kernel, kept))
        self.begin()
        return out

    def replay(self, batch: Batch) -> None:
        for graph, call in zip(self._graphs, self._calls, strict=False):
            graph.replay()
            call(batch)
        self._graphs[-1].replay()
