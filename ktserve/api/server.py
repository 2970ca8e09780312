"""Runs the application and the engine together, and stops them together."""

import asyncio
import ipaddress
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from ktserve.api.app import create_app
from ktserve.api.service import Service
from ktserve.errors import StartupError, one_line
from ktserve.logs import log
from ktserve.settings import Settings

_DRAIN_SECONDS = 3


def http_server(
    app: ASGIApp, settings: Settings, listener: socket.socket
) -> tuple[uvicorn.Server, str]:
    """A server that signals stop, and its URL."""
    config = uvicorn.Config(
        app,
        ws="none",
        log_level="warning",
        lifespan="off",
        timeout_graceful_shutdown=_DRAIN_SECONDS,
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
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has stopped, and the engine is stopped after that.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    host, port = listener.getsockname()[:2]
    url = f"{'https' if config.is_ssl else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    if not settings.api_key and not ipaddress.ip_address(host).is_loopback:
        log.warning("Anyone who can reach %s can use this server; set --api_key", url)
    log.info("Listening on %s", url)
    return server, url


async def serve(settings: Settings, listener: socket.socket) -> None:
    service = Service(settings)
    server, url = http_server(create_app(service), settings, listener)
    http = asyncio.create_task(server.serve([listener]))
    model = asyncio.create_task(
        service.run(lambda: log.info("Ready: %s at %s/v1", service.model_name, url))
    )
    await asyncio.wait([http, model], return_when=asyncio.FIRST_COMPLETED)
    server.should_exit = True
    await http
    if model.done():
        model.result()
    model.cancel()
    await asyncio.wait([model])
