"""Bounds the RAM that large bodies take between them."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ktserve.api.service import BusyError
from ktserve.errors import RequestError

# A body is held until its reply ends. Only its bytes past the first of these count against the
# second, so that large requests never keep out ordinary ones.
OWN_BYTES = 8 << 20
SHARED_BYTES = 1 << 30
# An upload that sends nothing for this long is refused, so that its share is free again.
STALLED_SECONDS = 120.0


class StalledError(RequestError):
    """The rest of the body did not come."""


class BodyBudget:
    """Counts bytes as they arrive, since a body need not say its length."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._taken = app, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = share = 0
        patience: float | None = STALLED_SECONDS

        async def counted() -> Message:
            nonlocal received, share, patience
            try:
                async with asyncio.timeout(patience):
                    message = await receive()
            except TimeoutError:
                raise StalledError(f"no more of the body came for {patience:g} s") from None
            # Once the body is whole, this waits only for the client to leave.
            patience = patience if message.get("more_body") else None
            received += len(message.get("body", b""))
            more = max(0, received - OWN_BYTES) - share
            if self._taken + more > SHARED_BYTES:
                limit = f"{SHARED_BYTES >> 20} MiB between them"
                raise BusyError(f"other large requests are open, and their bodies may take {limit}")
            self._taken, share = self._taken + more, share + more
            return message

        try:
            await self._app(scope, counted, send)
        finally:
            self._taken -= share
