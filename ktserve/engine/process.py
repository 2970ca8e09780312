"""The engine's process: it reads its address and folder, then its settings, from stdin."""

import contextlib
import ctypes
import gc
import json
import os
import re
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec
import zmq

from ktserve.engine.messages import (
    Cancel,
    Command,
    Failed,
    Inspect,
    Loading,
    Outputs,
    Report,
    SavePrefixes,
)
from ktserve.engine.watchdog import Watchdog
from ktserve.errors import KtserveError, one_line
from ktserve.imports import import_for_good
from ktserve.logs import Progress, log, log_to_stderr
from ktserve.planning.driver import driver_version
from ktserve.settings import Settings

if TYPE_CHECKING:
    from ktserve.engine.engine import Engine

_OUT_OF_MEMORY = re.compile("out of memory|(?i:cannot|can't) allocate")


def _exit_with_parent() -> None:
    """Only the parent holds the other end of stdin, so it closes however the parent ends."""
    select.select([sys.stdin], [], [])
    os._exit(0)


def _save_prefixes(engine: "Engine", socket: zmq.Socket, watchdog: Watchdog, whole: bool) -> None:
    """Unless they are wanted `whole`, any command interrupts this."""

    def is_wanted() -> bool:
        watchdog.note("saving prefixes")
        return whole or not socket.poll(0)

    watchdog.note("saving prefixes")
    engine.save_prefixes(is_wanted)
    if whole and engine.store and engine.store.disk:
        engine.store.disk.flush()


def _serve(
    engine: "Engine", socket: zmq.Socket, send: Callable[[Report], None], watchdog: Watchdog
) -> NoReturn:
    decoder, must_save = msgspec.msgpack.Decoder(Command), False

    while True:
        while engine.idle or socket.poll(0):
            if engine.idle:
                _save_prefixes(engine, socket, watchdog, must_save)
                if must_save:
                    send(SavePrefixes())
                must_save = False
            watchdog.note(None)
            command = decoder.decode(socket.recv())
            if isinstance(command, Cancel):
                engine.cancel(command.id)
            elif isinstance(command, Inspect):
                send(engine.status())
            elif isinstance(command, SavePrefixes):
                must_save = True
            else:
                engine.add(command)
            if engine.idle:
                engine.step()
        watchdog.note("running a step")
        if outputs := engine.step():
            send(Outputs(outputs))


def _explain(error: Exception, activity: str) -> str:
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        fix = "lower --gpu_memory_gb, --cache_lens or --chunk_size"
        return f"out of memory while {activity} ({one_line(error)[:120]}); {fix}"
    log.error("The engine failed", exc_info=error)
    return f"the engine failed: {one_line(error)}"


def _open_gpus() -> None:
    """CUDA takes seconds to start, which pass while another thread imports transformers."""
    # torch would hold the GIL for this. It is also torch that reports a driver at fault.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuInit(0)
    from ktserve.planning.machine import find_gpus

    find_gpus()


def main(address: str, folder: str, began: float | None = None) -> None:
    settings = msgspec.json.decode(sys.stdin.readline(), type=Settings)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    log_to_stderr(settings.log_level)
    # Rule files may name classes in the working directory. It goes last, so it shadows nothing.
    sys.path.append(os.getcwd())
    context = zmq.Context()
    socket = context.socket(zmq.PAIR)
    socket.hwm = 0
    socket.connect(address)

    def send(report: Report) -> None:
        socket.send(msgspec.msgpack.encode(report))

    def report_progress(phase: str, share: float) -> None:
        watchdog.note(phase)
        send(Loading(phase, share))

    watchdog = Watchdog(settings.stall_seconds)
    try:
        progress = Progress(report_progress, began)
        progress.begin("starting the engine")
        if settings.device != "cpu" and driver_version():
            _open_gpus()
        # This waits for the thread that imports it, or else raises what that met.
        from ktserve.engine.engine import Engine

        engine = Engine(settings, Path(folder), progress, owns_thread=True)
        engine.watch_towers(lambda: watchdog.note("encoding an image"))
        # Otherwise a full collection would stop a step, to walk through every expert's tensors.
        gc.collect()
        gc.freeze()
        progress.finish()
        send(engine.limits)
        _serve(engine, socket, send, watchdog)
    except KtserveError as error:
        send(Failed(str(error)))
    except Exception as error:
        send(Failed(_explain(error, watchdog.activity)))
    context.destroy(linger=2000)
    # A normal exit would wait for the GPU, which may be what failed.
    os._exit(1)


if __name__ == "__main__":
    # Ctrl-C reaches the whole process group, and the parent decides what follows.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    began = time.monotonic()
    ThreadPoolExecutor(1).map(
        import_for_good, ["ktserve.planning.machine", "ktserve.engine.engine"]
    )
    if line := sys.stdin.readline():
        address, folder = json.loads(line)
        main(address, folder, began)
    os._exit(0)
