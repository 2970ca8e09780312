"""The `ktserve` command."""

import asyncio
import socket
import sys

from ktserve.cli.flags import parse_settings
from ktserve.errors import KtserveError, StartupError, one_line
from ktserve.logs import log_to_stderr
from ktserve.settings import Settings


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise StartupError(
            f"cannot listen on {settings.host}:{settings.port} ({one_line(error)}); "
            "choose another --port or --host"
        ) from error
    # Connections inherit this. Without it, small events wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _serve(settings: Settings) -> None:
    log_to_stderr(settings.log_level)
    # The port is taken before the slow imports, so that one in use fails at once.
    with _listen(settings) as listener:
        from ktserve.api.server import serve

        asyncio.run(serve(settings, listener))


def main() -> None:
    try:
        _serve(parse_settings(sys.argv[1:]))
    except KtserveError as error:
        sys.exit(f"ktserve: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
