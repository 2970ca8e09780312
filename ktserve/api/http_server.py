"""uvicorn, made to drop clients that stop reading and to end open streams when it stops."""

import asyncio
import contextlib
import ipaddress
import resource
import signal
import socket
import struct
import time
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from ktserve.errors import StartupError, one_line
from ktserve.logs import log
from ktserve.settings import Settings

# A client that takes nothing for this long is dropped, with all that waits to be sent.
UNREAD_SECONDS = 120.0
# After a signal, requests get this long to finish, and then clients get a second to read why not.
DRAIN_SECONDS = 3.0
_FAREWELL_SECONDS = 1.0
_TICKS_A_SWEEP = 10


class HttpServer(uvicorn.Server):
    """`end_requests` makes every open request fail, in its own protocol."""

    def __init__(
        self, app: ASGIApp, settings: Settings, end_requests: Callable[[], object]
    ) -> None:
        config = uvicorn.Config(
            app,
            # uvicorn would prefer httptools if it were installed, which takes headers of any size.
            http="h11",
            ws="none",
            log_level="warning",
            lifespan="off",
            timeout_keep_alive=120,
            ssl_keyfile=settings.ssl_keyfile,
            ssl_certfile=settings.ssl_certfile,
        )
        try:
            config.load()
        except OSError as error:
            raise StartupError(
                f"cannot use --ssl_certfile and --ssl_keyfile: {one_line(error)}"
            ) from error
        super().__init__(config)
        self._end_requests = end_requests
        # For each connection that is behind: how many bytes wait, and since when that many have.
        self._backlogs: dict[asyncio.Transport, tuple[int, float]] = {}

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_A_SWEEP == 0:
            self._drop_unread()
        return await super().on_tick(counter)

    def _drop_unread(self) -> None:
        now, before, self._backlogs = time.monotonic(), self._backlogs, {}
        for transport in self._transports():
            size, since = before.get(transport, (0, now))
            if not (waiting := transport.get_write_buffer_size()):
                continue
            if waiting == size and now - since > UNREAD_SECONDS:
                log.warning("Dropping a client that has stopped reading")
                _reset(transport)
            else:
                self._backlogs[transport] = waiting, since if waiting == size else now

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([closing], timeout=DRAIN_SECONDS)
        self._end_requests()
        await asyncio.wait([closing], timeout=_FAREWELL_SECONDS)
        for transport in self._transports():
            _reset(transport)
        await closing
        # After a second Ctrl-C uvicorn waits for nothing, and logs a traceback for what is left.
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_FAREWELL_SECONDS)

    def _transports(self) -> list[asyncio.Transport]:
        return [connection.transport for connection in self.server_state.connections]


def _reset(transport: asyncio.Transport) -> None:
    """Merely closed, a socket stays until its client has read everything, which may be never."""
    if connection := transport.get_extra_info("socket"):
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()


def open_server(
    app: ASGIApp, settings: Settings, listener: socket.socket, end_requests: Callable[[], object]
) -> tuple[HttpServer, str]:
    """A server that signals stop, and its URL."""
    server = HttpServer(app, settings, end_requests)
    # uvicorn raises the signal again once it has stopped, and the engine is stopped after that.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    # The usual 1024 files would run out before the queue does, and then nobody gets an answer.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    host, port = listener.getsockname()[:2]
    scheme = "https" if server.config.is_ssl else "http"
    url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
    if not settings.api_keys and not ipaddress.ip_address(host).is_loopback:
        log.warning("Anyone who can reach %s can use this server; set --api_key", url)
    log.info("Listening on %s", url)
    return server, url
