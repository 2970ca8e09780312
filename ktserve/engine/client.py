"""The front end's side of the engine process: starts it, talks to it, and notices its end."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil

from ktserve.engine.channel import Channel
from ktserve.engine.messages import (
    Cancel,
    Command,
    Failed,
    Inspect,
    Loading,
    Outputs,
    Ready,
    Report,
    SavePrefixes,
    Status,
)
from ktserve.engine.spawning import spawn
from ktserve.engine.watchdog import STALLED_STATUS
from ktserve.errors import EngineError
from ktserve.scheduler.requests import Generate, Output
from ktserve.settings import Settings

# The address of a Unix socket holds 107 bytes.
_LONGEST_TEMPORARY_FOLDER = 70
_WATCH_SECONDS = 0.25

OnProgress = Callable[[Loading | Ready], None]


class EngineClient:
    """Serves one process. A restart takes a new client, so nothing of the old one reaches it."""

    def __init__(self) -> None:
        self._streams: dict[int, asyncio.Queue[Output]] = {}
        self._channel: Channel | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._why_down = "the engine is not running"
        self._status = Status()
        # When the engine last gave its status, or became ready.
        self._heard_at: float | None = None
        self._status_due: asyncio.Event | None = None
        self._saved = asyncio.Event()

    async def run(self, settings: Settings, folder: Path, on_progress: OnProgress) -> NoReturn:
        """Serves until cancelled. Raises EngineError if the engine fails or ends."""
        fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
        private = tempfile.mkdtemp(prefix="ktserve-", dir=None if fits else "/tmp")
        address = f"ipc://{private}/engine"
        reason = "the server is shutting down"
        try:
            channel = self._channel = Channel(address, partial(self._take, private, on_progress))
            process = self._process = spawn(address, folder)
            await _send_settings(process, settings)
            await _watch(process, channel, settings.stall_seconds)
        except EngineError as error:
            reason = str(error)
            raise
        finally:
            if self._channel:
                self._channel.close()
            self._channel, self._heard_at, self._why_down = None, None, reason
            self._saved.set()
            if self._status_due:
                self._status_due.set()
            for request_id, stream in self._streams.items():
                stream.put_nowait(Output(request_id, finish="error", error=reason))
            self._streams.clear()
            if self._process:
                self._process.kill()
            shutil.rmtree(private, ignore_errors=True)

    async def save_prefixes(self) -> None:
        """Returns once they are on disk, or the engine has ended."""
        if self._heard_at is not None:
            self._saved.clear()
            self._send(SavePrefixes())
            await self._saved.wait()

    async def exited(self) -> None:
        """After `run`, waits until the process has given back its memory, which takes seconds."""
        while self._process and self._process.poll() is None:
            await asyncio.sleep(0.02)
        if self._process and self._process.stdin:
            self._process.stdin.close()

    @property
    def open_requests(self) -> int:
        return len(self._streams)

    async def status(self) -> Status:
        """The last one known, if the engine is in a long step."""
        if self._heard_at is not None and not self._status_due:
            self._status_due = asyncio.Event()
            self._send(Inspect())
        if self._status_due:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._status_due.wait(), 1)
        if self._heard_at is None:
            return Status()
        return msgspec.structs.replace(self._status, age=time.monotonic() - self._heard_at)

    def submit(self, request: Generate, outputs: asyncio.Queue[Output]) -> None:
        """Its outputs go to the queue until the last, or until it is cancelled."""
        if self._channel is None:
            raise EngineError(self._why_down)
        self._streams[request.id] = outputs
        self._send(request)

    def cancel(self, request_id: int) -> None:
        if self._streams.pop(request_id, None):
            self._send(Cancel(request_id))

    def _send(self, command: Command) -> None:
        if self._channel:
            self._channel.send(command)

    def _take(self, private: str, on_progress: OnProgress, report: Report) -> None:
        if isinstance(report, Outputs):
            for output in report.outputs:
                if stream := self._streams.get(output.id):
                    stream.put_nowait(output)
                    if output.finish:
                        del self._streams[output.id]
        elif isinstance(report, Status):
            due, self._status, self._status_due = self._status_due, report, None
            self._heard_at = time.monotonic()
            if due:
                due.set()
        elif isinstance(report, SavePrefixes):
            self._saved.set()
        elif isinstance(report, Failed):
            raise EngineError(report.reason)
        else:
            # The connection no longer needs its name, and a kill now leaves nothing behind.
            shutil.rmtree(private, ignore_errors=True)
            self._heard_at = time.monotonic() if isinstance(report, Ready) else None
            on_progress(report)


async def _watch(process: subprocess.Popen[bytes], channel: Channel, patience: float) -> NoReturn:
    stopped_for = 0.0
    while True:
        # Looked at first, so that the engine's last words are read before its end is reported.
        status = process.poll()
        await asyncio.wait([channel.failure], timeout=_WATCH_SECONDS)
        if channel.failure.done():
            raise channel.failure.result()
        if status is None:
            # A process that is stopped cannot watch itself.
            is_stopped = psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
            if (stopped_for := is_stopped * (stopped_for + _WATCH_SECONDS)) > patience:
                raise EngineError("the engine was stopped by a signal")
        elif channel.is_drained():
            raise EngineError(_describe_exit(status))


async def _send_settings(process: subprocess.Popen[bytes], settings: Settings) -> None:
    """With a chat template they can be more than a pipe holds, and then wait for the child."""
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):
        await asyncio.to_thread(process.stdin.write, msgspec.json.encode(settings) + b"\n")


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "the engine was killed, probably because the machine ran out of memory"
    if status == STALLED_STATUS:
        return "the engine stalled; the log says where, and --stall_seconds gives it longer"
    if status < 0:
        return f"the engine crashed: {signal.strsignal(-status)}"
    return f"the engine exited with status {status}"
