"""A step on its way."""

from collections.abc import Callable, Generator

import torch

from ktserve.runner.draws import Result
from ktserve.scheduler.sequence import Sample


class Launched:
    """A step whose forward pass is queued, unless that needs the last step's tokens on the host.

    Its draw does need them, for penalties and grammars. So `resume` queues the rest once the
    scheduler has finished that step, and before the next one is launched.
    """

    def __init__(self, rest: Callable[[], Result]) -> None:
        self._rest = rest
        self._result: Result | None = None

    def advance(self) -> bool:
        """Whether it ran a layer, after which another step may run before the rest."""
        return False

    @torch.inference_mode()
    def resume(self) -> Result:
        self._result = self._result or self._rest()
        return self._result

    def __call__(self) -> list[Sample]:
        """Waits for its samples."""
        return (self._result or self.resume())()


class LaunchedByLayers(Launched):
    """`layers` yields between them, and nothing of it runs until it is asked for."""

    def __init__(self, layers: Generator[None, None, Result]) -> None:
        super().__init__(self._run_rest)
        self._layers = layers

    @torch.inference_mode()
    def advance(self) -> bool:
        if self._result is None:
            try:
                next(self._layers)
            except StopIteration as end:
                self._result = end.value
        return self._result is None

    def _run_rest(self) -> Result:
        while self._result is None:
            self.advance()
        return self._result
