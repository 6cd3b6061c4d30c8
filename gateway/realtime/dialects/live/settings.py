"""Finds the realtime session that serves a Live session's settings."""

import msgspec

from gateway.broker.messages import Tool
from gateway.errors import ApiError
from gateway.pipelines.context import RequestContext
from gateway.realtime.core.session import Session, Settings, Transcription, TurnDetection
from gateway.realtime.dialects.live.backend import backend_model
from gateway.realtime.sessions import resolve
from gateway.wire import live
from gateway.wire.common import Json, voice_name
from gateway.wire.realtime import Pcm

DELEGATE = Tool(
    "delegate",
    "Hand the user's request to a colleague who can look things up and take actions. "
    "Use it for anything that needs current or private information, or an action.",
    {"type": "object", "properties": {}},
)
# Only the Live API has these. They mean the model's first voice, unless the configuration maps them.
_NEWER_VOICES = frozenset(
    {"beacon", "bossa", "cinder", "delta", "gleam", "meridian", "quartz"}
    | {"ripple", "shida", "stone", "tempo", "vesper", "willow"}
)


async def open_session(request: RequestContext, settings: live.LiveSettings) -> Session:
    """The core's session for a Live session's settings. Raises if they cannot be served."""
    settings.refuse_unserved()
    delegation = settings.delegation
    has_backend = isinstance(delegation, live.ResponsesDelegation)
    # An app that has not thought of delegation would leave its caller waiting for an answer.
    delegates = not has_backend and (delegation is not None or "delegat" in settings.instructions.casefold())
    wanted = Settings(
        model=_model(request, settings.model),
        instructions=settings.instructions.strip() or None,
        tools=[DELEGATE] if delegates else [],
        turn_detection=TurnDetection(
            "semantic_vad", eagerness=settings.speech_eagerness, create_response=not has_backend
        ),
        transcription=Transcription(),
    )
    session = await resolve(request, wanted)
    if session.kind not in ("chat", "duplex") or session.voices is None:
        message = f"Model {session.model!r} cannot hold a spoken conversation. Use a cascade or a full-duplex model."
        raise ApiError(message, "unsupported_model", param="session.model")
    if not session.takes_turns and (has_backend or settings.input):
        raise reads_no_text(session, "session.delegation" if has_backend else "session.input")
    if isinstance(delegation, live.ResponsesDelegation):
        backend_model(request, delegation.responses)
    voice = voice_name(settings.audio.output.voice) if settings.audio.output else None
    try:
        return await resolve(request, msgspec.structs.replace(wanted, voice=voice), session)
    except ApiError as error:
        if error.code != "voice_not_found" or voice not in _NEWER_VOICES:
            raise
        return session


def describe(settings: live.LiveSettings, session: Session, *, with_format: bool) -> Json:
    """The session as the Live API shows it."""
    described = msgspec.to_builtins(settings)
    audio = {"output": msgspec.to_builtins(settings.audio.output or live.Output())}
    if with_format:
        audio["format"] = {"rate": 8000} | msgspec.to_builtins(settings.audio.format or Pcm())
    described.pop("input", None)
    return described | {
        "id": session.id,
        "status": "active",
        "expires_at": session.expires_at,
        "audio": audio,
        "delegation": msgspec.to_builtins(settings.delegation or live.ClientDelegation()),
        "speech_eagerness": settings.speech_eagerness,
    }


def reads_no_text(session: Session, param: str) -> ApiError:
    """The error for giving text to a duplex model."""
    message = f"Model {session.model!r} takes no text but its first instructions, so it cannot serve `{param}`."
    return ApiError(message, "unsupported_model", param=param)


def _model(request: RequestContext, requested: str) -> str:
    """The model to ask for.

    OpenAI's names mean a full-duplex model, if the key may use one and the configuration names no default.
    """
    registry = request.services.registry
    if registry.means_default(requested) and not request.services.config.defaults.realtime:
        for name, info in registry.models().items():
            if info and info.task == "duplex" and request.may_use(name):
                return name
    return requested
