"""The one endpoint of a fleet. Ray Serve picks the replica, from a name for the conversation."""

import asyncio
import hashlib
import json
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from ktserve.api.access import Guard
from ktserve.api.bodies import TooLargeError, load_within_limits, read_bytes
from ktserve.api.body_budget import BodyBudget, StalledError
from ktserve.api.error_responses import STATUSES, error_response, stream_error
from ktserve.api.exchange import while_connected
from ktserve.api.service import BusyError
from ktserve.errors import EngineError, RequestError, one_line
from ktserve.logs import log
from ktserve.settings import Settings

_FORWARDED = ("type", "http_version", "method", "scheme", "path", "query_string", "headers")
_ATTEMPTS = 8
# A replica answers this at once, so waiting longer means that there is none.
_PROBE_SECONDS = 5
_OPENING_LENGTH = 256


def conversation_name(body: bytearray) -> str:
    """From what every turn repeats: the messages up to the user's first, or a prompt's opening."""
    try:
        fields = load_within_limits(body, takes_batches=True)
        turns = fields.get("messages") or fields.get("input") or fields["prompt"]
        if isinstance(turns[0], dict):
            roles = [turn.get("role") for turn in turns]
            turns = [_text(turn.get("content")) for turn in turns[: roles.index("user") + 1]]
        return hashlib.sha256(json.dumps(turns[:_OPENING_LENGTH]).encode()).hexdigest()
    # The replica will say what is wrong with it.
    except (RequestError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return "none"


def _text(content: Any) -> Any:
    """Clients move cache markers from part to part as a conversation grows."""
    return (
        "".join(part.get("text", "") for part in content) if isinstance(content, list) else content
    )


class Gateway:
    def __init__(self, replicas: DeploymentHandle, settings: Settings) -> None:
        self._replicas = replicas
        self._bounded = BodyBudget(self._forward)
        self._guarded = Guard(self._bounded, settings)
        self._ending = asyncio.Event()

    def end_requests(self) -> None:
        self._ending.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A preflight carries no key, and the replica's own CORS rules answer it.
        await (self._bounded if scope["method"] == "OPTIONS" else self._guarded)(
            scope, receive, send
        )

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, has_begun, has_ended = scope["path"], False, False

        async def send_on(message: Message) -> None:
            nonlocal has_begun, has_ended
            await send(message)
            has_begun = True
            has_ended = message["type"] == "http.response.body" and not message.get("more_body")

        async def fail_on_ending() -> None:
            await self._ending.wait()
            raise EngineError("the server is shutting down")

        try:
            body = await read_bytes(Request(scope, receive))
            await while_connected(receive, self._relay(scope, body, send_on), fail_on_ending())
        except (TooLargeError, StalledError, BusyError, EngineError) as error:
            if not has_begun:
                status = 503 if isinstance(error, EngineError) else STATUSES[type(error)]
                await error_response(path, error, status)(scope, receive, send)
            elif not has_ended:
                await send(
                    {"type": "http.response.body", "body": stream_error(path, error).encode()}
                )
        except ClientDisconnect:
            return

    async def _relay(self, scope: Scope, body: bytearray, send: Send) -> None:
        """Until its first byte is sent, a request moves on from a replica that is down."""
        name = await asyncio.to_thread(conversation_name, body)
        forwarded, has_begun = {key: scope[key] for key in _FORWARDED}, False
        for attempt in range(_ATTEMPTS):
            handle = self._replicas.options(stream=True, session_id=f"{name} {attempt}")
            response: Any = handle.answer.remote(forwarded, bytes(body))
            try:
                async with asyncio.timeout(_PROBE_SECONDS if scope["method"] == "GET" else None):
                    async for messages in response:
                        if not has_begun and messages and messages[0]["status"] == 503:
                            break
                        for message in messages:
                            has_begun = True
                            await send(message)
            except (RayError, RayServeException) as error:
                log.warning("A replica failed: %s", one_line(error))
                if has_begun:
                    raise EngineError("the replica that was answering has failed") from error
            except TimeoutError:
                break
            finally:
                response.cancel()
            if has_begun:
                return
        if not has_begun:
            raise EngineError("no replica is ready")
