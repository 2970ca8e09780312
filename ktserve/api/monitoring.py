"""Routes that show the server's state, and the web page that is built on them."""

from pathlib import Path

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from ktserve.api.exchange import json_response
from ktserve.api.service import Service

router = APIRouter()

_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_PAGE = {f.name: f for f in (Path(__file__).parent / "web").iterdir() if f.suffix in _TYPES}
# Whatever a model writes, the page can neither run it nor send it elsewhere.
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
OPEN_PATHS = {"/health", "/", "/web", "/web/"} | {f"/web/{name}" for name in _PAGE}


def _state(service: Service) -> dict[str, object]:
    if loading := service.loading:
        return {"status": "loading", "phase": loading.phase, "progress": round(loading.share, 3)}
    return {"status": "ok"}


@router.get("/health")
async def health(request: Request) -> Response:
    service = request.app.state.service
    return json_response(_state(service), 503 if service.loading else 200)


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    service: Service = request.app.state.service
    text = service.metrics.render(await service.status(), service.restarts, not service.loading)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@router.get("/status")
async def status(request: Request) -> Response:
    service: Service = request.app.state.service
    own = {"model": service.model_name, "generated_tokens": service.metrics.generated}
    fields = msgspec.structs.asdict(await service.status()) | own | _state(service)
    return Response(msgspec.json.encode(fields), media_type="application/json")


@router.get("/", include_in_schema=False)
@router.get("/web/", include_in_schema=False)
async def home() -> Response:
    return RedirectResponse("/web/index.html")


@router.get("/web/{name}", include_in_schema=False)
async def page(name: str) -> Response:
    if name not in _PAGE:
        raise HTTPException(404)
    headers = {"content-security-policy": _POLICY, "x-content-type-options": "nosniff"}
    return Response(_PAGE[name].read_bytes(), 200, headers, _TYPES[_PAGE[name].suffix])
