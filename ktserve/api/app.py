"""The FastAPI application."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ktserve.api.exchange import json_response
from ktserve.api.openai import routes as openai
from ktserve.api.service import NotReadyError, Service
from ktserve.errors import EngineError, RequestError

_STATUSES = {RequestError: 400, ClientDisconnect: 499, EngineError: 500, NotReadyError: 503}


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, error = error.status_code, RequestError(error.detail)
    else:
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return json_response(openai.error_body(error, status), status)


async def _health(request: Request) -> Response:
    if loading := request.app.state.service.loading:
        progress = round(loading.share, 3)
        return json_response(
            {"status": "loading", "phase": loading.phase, "progress": progress}, 503
        )
    return json_response({"status": "ok"})


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="ktserve", openapi_url=None)
    app.state.service = service
    app.include_router(openai.router)
    app.add_api_route("/health", _health)
    for kind in (*_STATUSES, HTTPException):
        app.add_exception_handler(kind, _refuse)
    return app
