"""Finds the models and the voice that serve a call's settings."""

import time
from contextlib import suppress

from msgspec import structs

from gateway.broker.messages import Transcribe
from gateway.errors import ApiError
from gateway.ids import new_id
from gateway.pipelines.chat.cascade import voice_model
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ModelRegistry, Part, ServedModel
from gateway.pipelines.speech.voices import find_sample, resolve_samples
from gateway.pipelines.transcription.transcribe import with_keywords
from gateway.realtime.core.session import Session, Settings, Transcription


async def resolve(request: RequestContext, settings: Settings, before: Session | None = None) -> Session:
    """The session that `settings` come to, in place of `before`. Raises if they cannot be served to this key."""
    registry = request.services.registry
    # Agents SDKs send their default model's name in every update, whichever model the URL asked for.
    if before and registry.means_default(settings.model) and not registry.means_default(before.settings.model):
        settings = structs.replace(settings, model=before.settings.model)
    name = registry.name(settings.model, "realtime")
    info = registry.models().get(name)
    id = before.id if before else new_id("sess_")
    expires_at = before.expires_at if before else int(time.time() + request.services.config.limits.call_s)
    if settings.type == "transcription" or (info and info.task == "transcription"):
        settings = structs.replace(settings, type="transcription")
        request.check_model(name := transcriber(registry, settings)[0].name)
        return Session(settings, id, expires_at, "transcription", name, (name,))

    reads = bool(info and info.task == "speech")
    if reads and settings.output_modalities == ["text"]:
        message = f"Model {name!r} only reads text aloud, so it does not support text output."
        raise ApiError(message, "unsupported_modality", param="output_modalities")
    main = registry.require(name, "speech" if reads else "chat")
    is_duplex, listening = main.info.task == "duplex", _optional_transcriber(registry, settings)
    request.check_model(main.name)
    speaker = main if reads else _speaker(registry, name, settings)
    sample = before.custom_voice if before and before.settings.voice == settings.voice else None
    if speaker or is_duplex:
        sample = sample or await find_sample(request, speaker or main, settings.voice)
    voices = resolve_samples(registry, speaker, [(settings.voice, sample)], settings.model) if speaker else None
    used = [model for model in (main, voices and voices.model, listening) if model]
    return Session(
        *(settings, id, expires_at, "reading" if reads else "duplex" if is_duplex else "chat", name),
        models=tuple(model.name for model in used),
        transcriber=listening.name if listening else None,
        voices=voices,
        custom_voice=sample,
        hears="audio" in main.info.media and not is_duplex,
        sees="image" in main.info.media or _has(registry, name, "vision"),
        can_read=speaker is not None and _has(registry, name, "speech"),
        speculates=not any(model and model.info.metered for model in (main, speaker)),
        finds_turns=not is_duplex or bool(settings.transcription and listening),
    )


def transcriber(registry: ModelRegistry, settings: Settings) -> tuple[ServedModel, Transcribe]:
    """The transcriber that the settings name, or the cascade's own, or the server's default, and its task."""
    wanted = settings.transcription or Transcription()
    name = registry.name(settings.model, "transcription" if settings.type == "transcription" else "realtime")
    own = registry.find(name, "transcriber") if registry.means_default(wanted.model) else None
    model = own or registry.transcriber(wanted.model)
    named = [wanted.language] if wanted.language else wanted.languages
    codes = sorted({code for language in named if (code := registry.language_code(model, language))})
    language, prompt = codes[0] if len(codes) == 1 else None, with_keywords(wanted.prompt, wanted.keywords)
    return model, Transcribe(b"", language, prompt, stream=True, keywords=wanted.keywords, languages=codes)


def _optional_transcriber(registry: ModelRegistry, settings: Settings) -> ServedModel | None:
    """The transcriber, if one is served. Most clients ask for transcripts by default, and can do without them."""
    try:
        return transcriber(registry, settings)[0]
    except ApiError as error:
        if settings.transcription and error.code not in ("unsupported_model", "model_unavailable"):
            raise
        return None


def _speaker(registry: ModelRegistry, name: str, settings: Settings) -> ServedModel | None:
    """The model that speaks the replies, or None if they are text."""
    if settings.output_modalities and "audio" not in settings.output_modalities:
        return None
    try:
        return voice_model(registry, name)
    except ApiError as error:
        if settings.output_modalities or error.code != "unsupported_modality":
            raise
        return None


def _has(registry: ModelRegistry, name: str, part: Part) -> bool:
    """Whether a model plays that part. One that is still loading counts, so that a call can begin without it."""
    with suppress(ApiError):
        return registry.find(name, part) is not None
    return True
