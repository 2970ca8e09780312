"""The front end's end of the socket to the engine.

A report comes for every token, and finds the caches cold. pyzmq's asyncio sockets spend a future, a
timer and a turn of the loop on each, which is a third of all that the front end does for a token.
"""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec
import zmq

from ktserve.engine.messages import Command, Report

# Reports that are handled in a row, before the event loop's other work gets a turn.
_REPORTS_A_TURN = 16
_DECODER = msgspec.msgpack.Decoder(Report)


class Channel:
    """Calls `take` with each report until that raises. `failure` then holds the error."""

    def __init__(self, address: str, take: Callable[[Report], None]) -> None:
        self._take, self._loop = take, asyncio.get_running_loop()
        self.failure: asyncio.Future[Exception] = self._loop.create_future()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PAIR)
        self._socket.hwm = 0
        self._socket.bind(address)
        self._loop.add_reader(self._socket.fileno(), self._read)

    def is_drained(self) -> bool:
        self._loop.call_soon(self._read)
        return not self._has_reports()

    def send(self, command: Command) -> None:
        # The queue has no limit, so this is refused only if the engine is gone.
        with contextlib.suppress(zmq.Again):
            self._socket.send(msgspec.msgpack.encode(command), zmq.NOBLOCK)
        self._loop.call_soon(self._read)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._context.destroy(linger=0)

    def _has_reports(self) -> bool:
        return bool(int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN.value)

    def _read(self) -> None:
        """The file signals only a change, and any use of the socket may clear that signal.

        So a read is due after each use, until the socket has said that it is empty.
        """
        if self._socket.closed or self.failure.done():
            return
        try:
            for _ in range(_REPORTS_A_TURN):
                if not self._has_reports():
                    return
                self._take(_DECODER.decode(self._socket.recv()))
            self._loop.call_soon(self._read)
        except Exception as error:
            self.failure.set_result(error)
