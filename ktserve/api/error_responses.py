"""Errors, each in the shape of the protocol that was spoken."""

from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ktserve.api.bodies import TooLargeError
from ktserve.api.body_budget import StalledError
from ktserve.api.catalog import UnknownModelError
from ktserve.api.exchange import event, json_response, named_event, to_json
from ktserve.api.service import BusyError, NotReadyError
from ktserve.errors import EngineError, RequestError, StartupError

STATUSES = {
    TooLargeError: 413,
    StalledError: 408,
    UnknownModelError: 404,
    RequestError: 400,
    BusyError: 429,
    ClientDisconnect: 499,
    EngineError: 500,
    StartupError: 500,
    NotReadyError: 503,
}
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = _KINDS | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    501: "api_error",
    503: "api_error",
}


def openai_error(error: Exception, status: int) -> dict[str, Any]:
    detail = error if isinstance(error, RequestError) else RequestError("")
    kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
    fields = {"message": str(error), "type": kind, "param": detail.parameter, "code": detail.code}
    return {"error": fields}


def anthropic_error(error: Exception, status: int) -> dict[str, Any]:
    kind = _ANTHROPIC_KINDS.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def error_response(path: str, error: Exception, status: int) -> Response:
    if path.startswith("/api/"):
        body: dict[str, Any] = {"error": str(error)}
    else:
        body = (anthropic_error if path.startswith("/v1/messages") else openai_error)(error, status)
    response = json_response(body, status)
    if status in (429, 503):
        response.headers["retry-after"] = "5"
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


def stream_error(path: str, error: Exception) -> str:
    """Ends a stream whose own writer is gone."""
    if path.startswith("/api/"):
        return to_json({"error": str(error)}) + "\n"
    if path.startswith("/v1/messages"):
        return named_event("error", error=anthropic_error(error, 500)["error"])
    if path.endswith("/responses"):
        failure = {"code": "server_error", "message": str(error)}
        return named_event("response.failed", response={"status": "failed", "error": failure})
    is_llama_servers = path in ("/completion", "/completions")
    return event(openai_error(error, 500)) + "data: [DONE]\n\n" * (not is_llama_servers)


async def refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = error_response(
            request.scope["path"], RequestError(error.detail), error.status_code
        )
        response.headers.update(error.headers or {})
        return response
    status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
    return error_response(request.scope["path"], error, status)
