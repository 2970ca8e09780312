"""A step on its way."""

from collections.abc import Callable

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

    @torch.inference_mode()
    def resume(self) -> Result:
        self._result = self._result or self._rest()
        return self._result

    def __call__(self) -> list[Sample]:
        """Waits for its samples."""
        return (self._result or self.resume())()
