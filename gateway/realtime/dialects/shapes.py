"""The core's settings, items and responses, to and from their shapes in the Realtime API."""

from typing import Any

import msgspec

from gateway.broker.messages import Media
from gateway.realtime.core.items import FunctionCall, Item, MessageItem, Part, Utterance
from gateway.realtime.core.response import Response
from gateway.realtime.core.session import AudioFormat, Session, Settings
from gateway.wire import realtime as wire
from gateway.wire.common import Json, token_usage, voice_name

# These only hold other settings, so there is nothing for a null to clear.
_GROUPS = ("audio", "input", "output")
_LOGPROBS = "item.input_audio_transcription.logprobs"
_RENAMED = ("only_tool", "logprobs", "input_format", "output_format")


def updated(settings: Settings, update: Json, param: str = "session") -> Settings:
    """Applies an update, in which absent settings are kept and null ones are cleared."""
    given = wire.convert_field(param, merged(_nested(settings), update), wire.Settings)
    heard, said, choice = given.audio.input, given.audio.output, given.tool_choice
    flat = msgspec.to_builtins(given) | {
        "tool_choice": choice if isinstance(choice, str) else "required",
        "only_tool": None if isinstance(choice, str) else choice.name,
        "max_output_tokens": None if given.max_output_tokens == "inf" else given.max_output_tokens,
        "logprobs": bool(given.include),
        **msgspec.to_builtins(heard),
        "noise_reduction": heard.noise_reduction and heard.noise_reduction.type,
        "input_format": msgspec.to_builtins(heard.format),
        "output_format": msgspec.to_builtins(said.format),
        "voice": voice_name(said.voice),
        "speed": said.speed,
    }
    new = msgspec.convert(flat, Settings)
    names_detection = "turn_detection" in ((update.get("audio") or {}).get("input") or {})
    if _takes_no_detection(new) and not _takes_no_detection(settings) and not names_detection:
        return msgspec.structs.replace(new, turn_detection=None)
    return new


def merged(old: Any, new: Any) -> Any:
    """JSON with an update laid over it, object by object."""
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    given = {key: value for key, value in new.items() if value is not None or key not in (*_GROUPS, "type")}
    return old | {key: merged(old.get(key), value) for key, value in given.items()}


def describe_session(session: Session) -> Json:
    settings, described = session.settings, _nested(session.settings)
    described["audio"]["input"]["transcription"] = msgspec.to_builtins(session.transcription)
    if not settings.report_timings:
        del described["report_timings"]
    if session.kind == "transcription":
        del described["audio"]["output"]
        described = {key: described[key] for key in ("type", "audio", "include")}
    else:
        reply = _reply_settings(session)
        described["audio"]["output"] = reply.pop("audio")["output"] | {"speed": settings.speed}
        described |= reply | {"model": settings.model or session.model, "instructions": session.instructions}
        # Pipecat, and the SDK's beta types, take only a string as the choice.
        described |= {"temperature": session.temperature, "tool_choice": settings.tool_choice}
    return {"id": session.id, "object": "realtime.session", "expires_at": session.expires_at, **described}


def describe_response(response: Response) -> Json:
    described: Json = {"id": response.id, "object": "realtime.response", "metadata": response.metadata}
    described |= _reply_settings(response.session)
    described |= {"status": response.status, "output": [describe_item(item) for item in response.output]}
    if response.conversation:
        described["conversation_id"] = response.conversation.id
    if response.timings_ms and response.session.settings.report_timings:
        described["timings"] = response.timings_ms
    if response.status == "in_progress":
        return described
    details: Json = {"type": response.status, **({"reason": response.reason} if response.reason else {})}
    if error := response.error:
        details["error"] = {"type": error.type, "code": error.code, "message": error.message}
    done = response.usage
    usage = token_usage(done) | {
        "input_token_details": {
            "text_tokens": done.input_tokens,
            "audio_tokens": 0,
            "cached_tokens": done.cached_tokens,
        },
        "output_token_details": {"text_tokens": done.output_tokens, "audio_tokens": 0},
    }
    return described | {"status_details": None if response.status == "completed" else details, "usage": usage}


def describe_item(item: Item) -> Json:
    """An item without its audio or pictures, which would exceed the size of message that clients accept."""
    common = {"id": item.id, "object": "realtime.item", "status": item.status}
    if isinstance(item, MessageItem):
        return common | {"type": "message", "role": item.role, "content": [_content(p, item.role) for p in item.parts]}
    if isinstance(item, FunctionCall):
        call = {"call_id": item.call_id, "name": item.name, "arguments": item.arguments}
        return common | {"type": "function_call", **call}
    return common | {"type": "function_call_output", "call_id": item.call_id, "output": item.output}


def _content(part: Part, role: str) -> Json:
    """One part of an item, as the Realtime API shows it."""
    if isinstance(part, str):
        return {"type": "output_text" if role == "assistant" else "input_text", "text": part}
    if isinstance(part, Media):
        return {"type": "input_image", "detail": part.detail}
    return {"type": "input_audio" if isinstance(part, Utterance) else "output_audio", "transcript": part.transcript}


def _takes_no_detection(settings: Settings) -> bool:
    """Whether it is a transcription session that names OpenAI's model which has no voice detection."""
    model = (settings.transcription or settings).model
    return settings.type == "transcription" and model.startswith("gpt-live-transcribe")


def _nested(settings: Settings) -> Json:
    """The core's settings in the Realtime API's nested shape."""
    flat = {key: value for key, value in msgspec.to_builtins(settings).items() if key not in _RENAMED}
    detection = msgspec.to_builtins(msgspec.convert(flat.pop("turn_detection"), wire.Detection | None))
    noise = flat.pop("noise_reduction")
    heard = {"transcription": flat.pop("transcription"), "noise_reduction": noise and {"type": noise}}
    return flat | {
        "audio": {
            "input": {"format": _format(settings.input_format), **heard, "turn_detection": detection},
            "output": {
                "format": _format(settings.output_format),
                "voice": flat.pop("voice"),
                "speed": flat.pop("speed"),
            },
        },
        "tools": [
            {"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters}
            for tool in settings.tools
        ],
        "tool_choice": settings.tool_choice
        if settings.only_tool is None
        else {"type": "function", "name": settings.only_tool},
        "max_output_tokens": settings.max_output_tokens or "inf",
        "include": [_LOGPROBS] if settings.logprobs else [],
    }


def _format(audio_format: AudioFormat) -> Json:
    return msgspec.to_builtins(audio_format) if audio_format.type == "audio/pcm" else {"type": audio_format.type}


def _reply_settings(session: Session) -> Json:
    """The settings that a response repeats."""
    settings = session.settings
    audio: Json = {"format": _format(settings.output_format)}
    if voice := settings.voice or (session.voices and session.voices.model.voice(None).name):
        audio |= {"voice": voice}
    return {
        "output_modalities": ["audio" if session.voices else "text"],
        "audio": {"output": audio},
        "max_output_tokens": settings.max_output_tokens or "inf",
    }
