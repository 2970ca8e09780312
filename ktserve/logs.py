"""The log, and progress through the phases of start-up."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable

log = logging.getLogger("ktserve")

_REPORT_SECONDS = 2.0


def log_to_stderr(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.getLevelNamesMapping().get(level.upper(), logging.INFO))


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


class Progress:
    """Logs each phase as it starts and every few seconds after, and tells `listener` the same."""

    def __init__(
        self, listener: Callable[[str, float], None] | None = None, since: float | None = None
    ) -> None:
        """The first phase counts from `since`, on the monotonic clock, or else from now."""
        self._listener = listener
        self._phase = ""
        self._total = self._done = 0
        self._reported_at = 0.0
        self._begun_at = time.monotonic() if since is None else since
        self._seconds: dict[str, float] = defaultdict(float)

    def begin(self, phase: str, total: int = 0) -> None:
        if self._phase:
            self._end_phase()
        self._phase, self._total, self._done = phase, total, 0
        self._report()

    def finish(self) -> None:
        self._end_phase()
        phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in self._seconds.items())
        log.info("The engine started in %.1f s: %s", sum(self._seconds.values()), phases)

    def _end_phase(self) -> None:
        begun_at, self._begun_at = self._begun_at, time.monotonic()
        self._seconds[self._phase] += self._begun_at - begun_at

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
            self._report()

    def _report(self) -> None:
        self._reported_at = time.monotonic()
        share = min(1.0, self._done / self._total) if self._total else 0.0
        log.info("%s%s", self._phase.capitalize(), f": {share:.0%}" if self._done else "")
        if self._listener:
            self._listener(self._phase, share)
