"""/v1/audio/voices: custom voices in OpenAI's form, and the list of all voices in Open WebUI's."""

import re
import secrets
from typing import BinaryIO

from litestar import Request, delete, get
from litestar.params import FromPath, FromQuery

from gateway.errors import ApiError, about, invalid, quoted
from gateway.http.auth import authenticate, bearer_key
from gateway.http.exchange import Exchange, endpoint
from gateway.http.forms import read_form
from gateway.media.voice_sample import read_sample
from gateway.pipelines.chat.cascade import voice_model
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ModelRegistry
from gateway.pipelines.speech.design import design_voice
from gateway.storage.voices import VoiceListing, VoiceRecord, as_sample
from gateway.wire.common import Json
from gateway.wire.voices import VoiceRequest

# OpenAI's names for its models that design voices.
_ANY_DESIGNER = re.compile(r"auto|\d{4}-\d\d-\d\d", re.IGNORECASE)


@endpoint("/v1/audio/voices", "voices")
async def create_voice(exchange: Exchange, context: RequestContext) -> None:
    if exchange.request.content_type[0] == "application/json":
        await _create(exchange, context, await exchange.json(VoiceRequest), None)
        return
    async with read_form(exchange, "audio_sample", context.services.decoding) as form:
        await _create(exchange, context, form.read(VoiceRequest), form.file)


async def _create(exchange: Exchange, context: RequestContext, request: VoiceRequest, file: BinaryIO | None) -> None:
    """Makes and stores a custom voice, from an uploaded sample or from a description."""
    services, name, prompt = context.services, request.name.strip(), None
    request.check(has_sample=file is not None)
    _check_name_is_free(services.registry, name)
    await services.voices.check_room(context.tenant)
    if file is not None:
        with about("audio_sample"):
            sample = await services.decoding.run(lambda: as_sample(read_sample(file)))
    else:
        model = services.registry.designer("" if _ANY_DESIGNER.fullmatch(request.model) else request.model)
        exchange.model, prompt = model.name, request.prompt
        seed = secrets.randbits(48) if request.seed is None else request.seed
        sample = await design_voice(context, model, prompt, request.script_hint.strip(), seed)
    added = await services.voices.add(context.tenant, name, sample, consent=request.consent or None, prompt=prompt)
    await exchange.reply(_voice_json(*added))


@get("/v1/audio/voices")
async def list_voices(request: Request, model: FromQuery[str] = "") -> Json:
    services, listing = request.app.state.services, VoiceListing({}, {})
    # Open WebUI sends no key.
    if bearer_key(request) or not request.app.state.api_keys:
        listing = await services.voices.list(authenticate(request).tenant)
    custom = [_voice_json(id, record) for id, record in listing.records.items()]
    unreadable = [{"id": id, "message": error.message} for id, error in listing.unreadable.items()]
    everything = [*_stock_voices(services.registry, model), *custom]
    return {"object": "list", "data": custom, "unreadable": unreadable, "voices": everything}


@get("/v1/audio/voices/{wanted:path}")
async def get_voice(request: Request, wanted: FromPath[str]) -> Json:
    context, wanted = authenticate(request), wanted.removeprefix("/")
    listing = await context.services.voices.list(context.tenant)
    if not (id := listing.find(wanted)):
        raise _not_found("id or name", wanted)
    return _voice_json(id, listing.records[id])


@delete("/v1/audio/voices/{wanted:path}", status_code=200)
async def delete_voice(request: Request, wanted: FromPath[str]) -> Json:
    context, id = authenticate(request), wanted.removeprefix("/")
    if not await context.services.voices.remove(context.tenant, id):
        raise _not_found("id", id)
    return {"id": id, "object": "audio.voice.deleted", "deleted": True}


def _check_name_is_free(registry: ModelRegistry, name: str) -> None:
    """Raises if a model has a voice of that name. That one is found first, so the custom one could not be asked for."""
    for model, info in registry.models().items():
        own = [*(voice.name for voice in info.voices), *info.voice_aliases] if info else []
        if name.casefold() in map(str.casefold, own):
            raise invalid("name", f"model {model!r} has a voice named {quoted(name)}, so choose another name")


def _stock_voices(registry: ModelRegistry, model: str) -> list[Json]:
    """A speech model's own voices and their aliases, for the list."""
    name = registry.name(model, "speech")
    try:
        info = (registry.find(name, "speech") or voice_model(registry, name)).info
    except ApiError:
        # Custom voices are listed even while no model can speak.
        if model:
            raise
        return []
    voices = {voice.name: voice for voice in info.voices}
    voices |= {alias: voices[name] for alias, name in info.voice_aliases.items() if alias not in voices}
    return [
        {"id": name, "name": name, "voice": voice.name, "language": voice.language, "gender": voice.gender}
        for name, voice in voices.items()
    ]


def _voice_json(id: str, record: VoiceRecord) -> Json:
    described = {
        "id": id,
        "object": "audio.voice",
        "name": record.name,
        "type": record.type,
        "created_at": int(record.created_at),
        "consent": record.consent,
        "prompt": record.prompt,
    }
    return {key: value for key, value in described.items() if value is not None}


def _not_found(key: str, wanted: str) -> ApiError:
    return ApiError(f"No custom voice has the {key} {quoted(wanted)}.", "voice_not_found", status=404)


HANDLERS = [create_voice, list_voices, get_voice, delete_voice]
