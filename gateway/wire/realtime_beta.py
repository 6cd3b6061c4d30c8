"""The beta dialect, as a translation to and from GA events.

No beta name means something else in GA, so every client's events are upgraded, whichever dialect it asked for.
"""

from typing import Any

from gateway.wire.common import Json

# Where each of beta's flat settings stands in GA.
_GA_PATHS = {
    "modalities": ("output_modalities",),
    "max_response_output_tokens": ("max_output_tokens",),
    "input_audio_format": ("audio", "input", "format"),
    "input_audio_transcription": ("audio", "input", "transcription"),
    "input_audio_noise_reduction": ("audio", "input", "noise_reduction"),
    "turn_detection": ("audio", "input", "turn_detection"),
    "output_audio_format": ("audio", "output", "format"),
    "voice": ("audio", "output", "voice"),
    "speed": ("audio", "output", "speed"),
}
_GA_FORMATS = {"pcm16": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}
_GA_CONTENT = {"text": "output_text", "audio": "output_audio"}
_BETA_FORMATS = {ga: beta for beta, ga in _GA_FORMATS.items()}
_BETA_CONTENT = {ga: beta for beta, ga in _GA_CONTENT.items()}
_NOT_IN_BETA = (
    "conversation.item.done",
    "input_audio_buffer.timeout_triggered",
    "input_audio_buffer.dtmf_event_received",
)


def upgrade(event: Json) -> Json:
    """Translates a client's event from beta to GA.

    It takes anything, and leaves what is malformed for the GA types to report.
    """
    event = dict(event)
    if isinstance(session := event.get("session"), dict):
        event["session"] = upgrade_settings(session)
        if event.get("type") == "transcription_session.update":
            event["type"], event["session"]["type"] = "session.update", "transcription"
    if isinstance(response := event.get("response"), dict):
        event["response"] = upgrade_settings(response)
        if isinstance(response.get("input"), list):
            event["response"]["input"] = [_upgrade_item(item) for item in response["input"]]
    if "item" in event:
        event["item"] = _upgrade_item(event["item"])
    return event


def upgrade_settings(flat: Json) -> Json:
    """Moves beta's flat session settings to where GA nests them."""
    nested = {key: value for key, value in flat.items() if key not in _GA_PATHS}
    for key in _GA_PATHS.keys() & flat.keys():
        value = flat[key]
        if key.endswith("_format") and isinstance(value, str):
            value = {"type": _GA_FORMATS.get(value.lower(), value)}
        nested = _with_nested(nested, _GA_PATHS[key], value)
    if isinstance(choice := flat.get("tool_choice"), dict) and "function" in choice:
        nested["tool_choice"] = choice["function"]
    return nested


def downgrade(event: Json) -> Json | None:
    """Translates a server event from GA to beta. None for an event that beta lacks."""
    kind = event["type"]
    if kind in _NOT_IN_BETA:
        return None
    event = dict(event)
    if kind == "conversation.item.added":
        event["type"] = "conversation.item.created"
    elif kind.startswith(("response.output_audio", "response.output_text")):
        event["type"] = kind.replace("output_", "")
    if session := event.get("session"):
        event["session"] = downgrade_session(session)
        if session["type"] == "transcription":
            event["type"] = f"transcription_{kind}"
    if response := event.get("response"):
        event["response"] = _flatten(response) | {"output": [_downgrade_item(item) for item in response["output"]]}
    if item := event.get("item"):
        event["item"] = _downgrade_item(item)
    return event


def downgrade_session(session: Json) -> Json:
    """Translates a session object from GA to beta."""
    flat = _flatten(session)
    if flat.pop("type") == "transcription":
        # The SDK's type requires this even on a socket, where there is no secret to give.
        flat["client_secret"] = {"value": "", "expires_at": session["expires_at"]}
        flat["object"] = "realtime.transcription_session"
    return flat


def _with_nested(settings: Any, path: tuple[str, ...], value: Any) -> Json:
    """A copy of the settings, with `value` at that path of keys."""
    settings = settings if isinstance(settings, dict) else {}
    key, *rest = path
    return settings | {key: _with_nested(settings.get(key), tuple(rest), value) if rest else value}


def _flatten(nested: Json) -> Json:
    """Moves GA's nested settings to beta's flat names."""
    flat = {key: value for key, value in nested.items() if key not in ("audio", "output_modalities")}
    for key, (*parents, last) in _GA_PATHS.items():
        table = nested
        for parent in parents:
            table = table.get(parent, {})
        if last in table:
            flat[key] = _BETA_FORMATS[table[last]["type"]] if last == "format" else table[last]
    if flat.get("modalities") == ["audio"]:
        flat["modalities"] = ["text", "audio"]
    return flat


def _upgrade_item(item: Any) -> Any:
    if not isinstance(item, dict) or not isinstance(item.get("content"), list):
        return item
    return item | {"content": [_renamed(part, _GA_CONTENT) for part in item["content"]]}


def _downgrade_item(item: Json) -> Json:
    if "content" not in item:
        return item
    parts = [part for part in item["content"] if part["type"] != "input_image"]
    return item | {"content": [_renamed(part, _BETA_CONTENT) for part in parts]}


def _renamed(part: Any, names: dict[str, str]) -> Any:
    """A content part, with its type translated by `names`."""
    name = names.get(str(part.get("type"))) if isinstance(part, dict) else None
    return part | {"type": name} if name else part
