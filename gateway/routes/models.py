"""What is served: models in OpenAI's form, and speech models in Open WebUI's."""

import time
from typing import Any

from litestar import Request, get
from litestar.params import FromPath

from gateway.http.auth import authenticate
from gateway.pipelines.registry import ModelRegistry

_STARTED = int(time.time())


@get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    context = authenticate(request)
    registry = context.services.registry
    names = [
        name
        for name in (*registry.cascades(), *registry.models())
        if context.may_use(_model_to_authorize(registry, name))
    ]
    return {"object": "list", "data": [_model_json(registry, name) for name in names]}


@get("/v1/models/{name:path}")
async def get_model(request: Request, name: FromPath[str]) -> dict[str, Any]:
    context, name = authenticate(request), name.removeprefix("/").lower()
    registry = context.services.registry
    # What one of OpenAI's names means depends on the endpoint that it is a name for.
    if not registry.means_default(name):
        served = registry.name(name, "chat")
    elif "tts" in name:
        served = registry.name(name, "speech")
        served = registry.parts(served).get("speech", served)
    elif "whisper" in name or "transcribe" in name:
        served = registry.name(name, "transcription")
        served = registry.parts(served).get("transcriber", served)
    else:
        served = registry.name(name, "chat")
    context.check_model(_model_to_authorize(registry, served))
    return _model_json(registry, served)


@get("/v1/audio/models")
async def list_speech_models(request: Request) -> dict[str, Any]:
    """Lists the speech models for Open WebUI, which sends no key."""
    models = request.app.state.services.registry.models()
    return {"models": [{"id": name, "name": name} for name, info in models.items() if info and info.task == "speech"]}


def _model_to_authorize(registry: ModelRegistry, name: str) -> str:
    """The model that a key must be allowed, to see `name`: a cascade's chat model, or the model itself."""
    return registry.parts(name).get("chat", name)


def _model_json(registry: ModelRegistry, name: str) -> dict[str, Any]:
    """A model or cascade as /v1/models shows it."""
    models, parts = registry.models(), registry.parts(name)
    infos = [models[part] for part in parts.values()] if parts else [models.get(name)]
    described = {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "omni-gateway",
        "task": "chat" if parts else infos[0] and infos[0].task,
        "ready": all(registry.is_ready(model) for model in parts.values() or [name]),
        "state": registry.state(name),
        "random_weights": any(info and info.random_weights for info in infos),
    }
    return described | ({"parts": parts} if parts else {"path": infos[0] and infos[0].path})


HANDLERS = [list_models, get_model, list_speech_models]
