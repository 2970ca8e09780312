"""Ends an engine that has stopped making progress, after showing where it stands."""

import faulthandler
import os
import resource
import threading
import time

from ktserve.logs import log

STALLED_STATUS = 75


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


class Watchdog:
    """A disk that still delivers counts as progress, however slowly."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        # What the engine is doing, or None while it waits for work; and since when.
        self._state: tuple[str | None, float] = (None, 0.0)
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def activity(self) -> str:
        return self._state[0] or "idle"

    def note(self, activity: str | None) -> None:
        self._state = (activity, time.monotonic())

    def _watch(self) -> None:
        blocks = _blocks_read()
        while True:
            # This thread cannot run while native code holds the GIL, but faulthandler's can.
            faulthandler.dump_traceback_later(2 * self._seconds, exit=True)
            time.sleep(min(1.0, self._seconds / 4))
            activity, since = self._state
            if activity is None or time.monotonic() - since < self._seconds / 2:
                blocks = _blocks_read()
            elif time.monotonic() - since >= self._seconds:
                if blocks == (blocks := _blocks_read()):
                    faulthandler.dump_traceback()
                    log.error("No progress for %g s while %s", self._seconds, activity)
                    os._exit(STALLED_STATUS)
                log.warning("Still %s: the disk is slow", activity)
                self.note(activity)
