"""OpenAI's model routes. There is one model, under any name."""

from typing import Any

from fastapi import APIRouter, Request, Response

from ktserve.api.exchange import json_response
from ktserve.api.service import Service

router = APIRouter()


def _card(service: Service) -> dict[str, Any]:
    service.check_ready()
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "ktserve",
        "max_model_len": service.prompts.limits.context_tokens,
    }


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    return json_response({"object": "list", "data": [_card(request.app.state.service)]})


@router.get("/v1/models/{name:path}")
async def show_model(request: Request, name: str) -> Response:
    return json_response(_card(request.app.state.service))
