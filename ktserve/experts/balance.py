"""How a prompt's experts are divided between the CPU and PCIe, corrected as each layer is timed.

PCIe should never idle, so it copies some of the next layer's experts during the *pause*: from the
end of this layer's copies until the next one's routing is known. The rest are shared out knowingly.
No estimate may confirm itself, or one disturbed layer would leave the CPU idle for good.
"""

import numpy as np

from ktserve.experts.rates import Rates

# A CPU that would save less is so much slower than PCIe that a small misjudgement costs more.
_LEAST_CPU_SAVING = 0.12
# The weight of each new timing, and the most it may exceed the estimate by, as after a stall.
_GAIN, _MOST_SURPRISE = 0.2, 3.0
# A CPU that is not used is not timed, so its slowness is forgotten at this rate.
_FORGETTING = 0.02


def _corrected(estimate: float, timed: float) -> float:
    return estimate + _GAIN * (min(timed, _MOST_SURPRISE * estimate) - estimate)


class Balance:
    def __init__(self, rates: Rates) -> None:
        self._rates = rates
        # The CPU's time over what the rates predict.
        self.cpu_slowness = 1.0
        self.seconds_per_byte = 1 / rates.pcie
        self.pause = 1e-3

    def choose_for_cpu(
        self,
        size: int,
        counts: np.ndarray,
        missing: np.ndarray,
        backlog: float,
        input_bytes: int,
        inputs: int = 1,
    ) -> tuple[np.ndarray, float]:
        """The lightest experts, up to where both sides finish together, and their predicted time.

        PCIe has `backlog` seconds of copies to finish first. Each assignment that the CPU gets may
        bring it another of the `inputs`.
        """
        candidates = np.flatnonzero(missing)
        candidates = candidates[counts[candidates].argsort(kind="stable")]
        if not len(candidates):
            return candidates, 0.0
        # Using the CPU at all sends the inputs down before it starts, and its sums back up after.
        brought = np.minimum(counts[candidates].cumsum(), inputs)
        trip, copy = brought * (input_bytes * self.seconds_per_byte), size * self.seconds_per_byte
        predicted = trip + self._rates.cpu_seconds(size, counts[candidates]).cumsum()
        copying = backlog + copy * np.arange(len(candidates) - 1, -1, -1)
        seconds = np.maximum(predicted * self.cpu_slowness, copying) + trip
        best = int(seconds.argmin())
        if seconds[best] < (1 - _LEAST_CPU_SAVING) * (backlog + copy * len(candidates)):
            return candidates[: best + 1], float(predicted[best])
        return candidates[:0], 0.0

    def count_ahead(self, size: int, used: float, copied: int) -> int:
        """For a layer that follows one which `used` this share of its experts and `copied` some.

        Copies that outlast the pause cover a late CPU, but are wasted if their expert is not used.
        """
        return min(copied, int((1 + used) * self.pause / (size * self.seconds_per_byte)) + 1)

    def note_cpu(self, seconds: float, predicted: float) -> None:
        self.cpu_slowness = _corrected(self.cpu_slowness, seconds / predicted)

    def note_idle_cpu(self) -> None:
        self.cpu_slowness += _FORGETTING * (1 - self.cpu_slowness)

    def note_copy(self, size: int, seconds: float) -> None:
        self.seconds_per_byte = _corrected(self.seconds_per_byte, seconds / size)

    def note_pause(self, seconds: float) -> None:
        self.pause = max(_corrected(self.pause, seconds), 1e-4)
