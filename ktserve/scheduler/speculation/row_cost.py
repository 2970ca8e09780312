"""What one more row adds to a decode step, measured on the steps that run."""

import math
from typing import Any

import numpy as np

# From rows that are nearly free to rows that cost more than a step of their own.
_SHARES = 0.02 * 1.2 ** np.arange(26)
# A GPU has kernels of their own for one row, so the second costs more than later ones do.
_JUMPS_ON_A_GPU = np.arange(0, 1, 0.06)
_ASSUMED, _ASSUMED_ON_A_GPU, _ASSUMED_WEIGHT = 0.4, 0.12, 0.3
# What is left of a comparison's weight after each later one.
_DECAY = 0.95


class RowCost:
    """A step of n > 1 rows is taken to last 1 + jump + share * (n - 1) times as long as one of one.

    Only consecutive steps are compared, as a step's time drifts with the context's length and the
    machine's load. The fit is the one with the least absolute error, which a stall cannot drag.
    """

    def __init__(self, on_gpu: bool = False) -> None:
        self.share, self.jump = _ASSUMED_ON_A_GPU if on_gpu else _ASSUMED, 0.0
        self.age = 0  # Steps since the last comparison.
        self.last_rows, self._last_seconds = 0, 0.0
        grid = np.meshgrid(_SHARES, _JUMPS_ON_A_GPU if on_gpu else np.zeros(1))
        self._shares, self._jumps = (each.ravel() for each in grid)
        self._errors = _ASSUMED_WEIGHT * (abs(np.log(self._shares / self.share)) + self._jumps)

    def of(self, rows: int) -> float:
        return _cost(self.share, self.jump, rows)

    def note(self, rows: int, seconds: float) -> None:
        """A step that took no time is not compared."""
        self.age += 1
        if rows != self.last_rows and min(seconds, self._last_seconds) > 0:
            now, before = (_cost(self._shares, self._jumps, n) for n in (rows, self.last_rows))
            misses = abs(math.log(seconds / self._last_seconds) - np.log(now / before))
            self._errors = _DECAY * self._errors + misses
            best = self._errors.argmin()
            self.share, self.jump, self.age = float(self._shares[best]), float(self._jumps[best]), 0
        self.last_rows, self._last_seconds = rows, seconds


def _cost(share: Any, jump: Any, rows: int) -> Any:
    return 1 + share * (rows - 1) + jump * (rows > 1)
