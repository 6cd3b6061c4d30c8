"""/openapi.json, made from the wire types, and /docs, a page that shows it and needs no network."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import msgspec
from litestar import Response, get

from gateway import __version__
from gateway.media.encode import CONTENT_TYPES
from gateway.wire import chat, live, realtime, responses, speech, transcription, voices
from gateway.wire.common import Json
from gateway.wire.input_items import PageRequest
from gateway.wire.schemas import REF, described_schemas

_JSON, _EVENTS, _SDP = "application/json", "text/event-stream", "application/sdp"


class _Operation(NamedTuple):
    """What the OpenAPI document says of one route."""

    summary: str
    body: Any = None
    """The wire type of its request."""
    file: str = ""
    """The name of its file, if it also takes a form."""
    replies: tuple[str, ...] = (_JSON,)
    query: tuple[str, ...] | type = ()
    """The names of its query's parameters, or their wire type."""
    socket: Any = None
    """For a WebSocket, the wire type of the client's events."""


_TRANSCRIPTS = (_JSON, _EVENTS, "text/plain", "application/x-subrip", "text/vtt")
_ANY = dict[str, Any]
OPERATIONS = {
    "POST /v1/audio/speech": _Operation("Speak a text", speech.SpeechRequest, "", (*CONTENT_TYPES.values(), _EVENTS)),
    "GET /v1/audio/speech/stream": _Operation(
        "Speak a text that comes in pieces", query=speech.SocketSettings, socket=speech.SocketEvent
    ),
    "POST /v1/audio/transcriptions": _Operation("Transcribe", transcription.TranscriptionRequest, "file", _TRANSCRIPTS),
    "POST /v1/audio/translations": _Operation("Translate", transcription.TranscriptionRequest, "file", _TRANSCRIPTS),
    "POST /v1/audio/voices": _Operation("Make a custom voice", voices.VoiceRequest, "audio_sample"),
    "GET /v1/audio/voices": _Operation("List voices", query=("model",)),
    "GET /v1/audio/voices/{wanted}": _Operation("Get a custom voice by its id or name"),
    "DELETE /v1/audio/voices/{wanted}": _Operation("Delete a custom voice by its id"),
    "GET /v1/audio/models": _Operation("List speech models"),
    "POST /v1/chat/completions": _Operation("Chat", chat.ChatRequest, replies=(_JSON, _EVENTS)),
    "POST /v1/responses": _Operation("Create a response", responses.ResponsesRequest, replies=(_JSON, _EVENTS)),
    "GET /v1/responses": _Operation("Create responses with `response.create`", socket=responses.ResponsesRequest),
    "GET /v1/responses/{id}": _Operation("Get a stored response"),
    "GET /v1/responses/{id}/input_items": _Operation("List a response's input", query=PageRequest),
    "POST /v1/responses/input_tokens": _Operation("Count a request's input tokens", responses.ResponsesRequest),
    "DELETE /v1/responses/{id}": _Operation("Delete a stored response"),
    "GET /v1/realtime": _Operation("Hold a call", query=("model", "intent", "call_id"), socket=realtime.ClientEvent),
    "POST /v1/realtime/client_secrets": _Operation("Issue a client secret", realtime.SecretRequest),
    "POST /v1/realtime/sessions": _Operation("Issue a client secret (beta)", _ANY),
    "POST /v1/realtime/transcription_sessions": _Operation("Issue a client secret for transcription (beta)", _ANY),
    "POST /v1/realtime/calls": _Operation("Answer a WebRTC offer", str, "sdp", (_SDP,), ("model", "intent")),
    "POST /v1/realtime/calls/{call_id}/hangup": _Operation("End a WebRTC or SIP call"),
    "POST /v1/realtime/calls/{call_id}/accept": _Operation("Answer a SIP call", realtime.Settings),
    "POST /v1/realtime/calls/{call_id}/reject": _Operation("Refuse a SIP call", realtime.RejectRequest),
    "POST /v1/realtime/calls/{call_id}/refer": _Operation("Transfer a SIP call", realtime.ReferRequest),
    "GET /v1/realtime/calls/{call_id}/recording": _Operation("Get a call's recording", replies=("audio/ogg",)),
    "DELETE /v1/realtime/calls/{call_id}/recording": _Operation("Delete a call's recording"),
    "GET /v1/live/sessions": _Operation("Hold a Live session", socket=live.ClientEvent),
    "POST /v1/live/sessions": _Operation("Start a Live session over WebRTC", live.CreateRequest),
    "GET /v1/live/sessions/{session_id}/attach": _Operation("Join a Live session", socket=live.ClientEvent),
    "POST /v1/live/sessions/{session_id}/hangup": _Operation("End a Live session"),
    "POST /v1/live/sessions/{session_id}/accept": _Operation("Answer a SIP call as a Live session", live.AcceptRequest),
    "POST /v1/live/sessions/{session_id}/reject": _Operation("Refuse a SIP call", realtime.RejectRequest),
    "POST /v1/live/sessions/{session_id}/refer": _Operation("Transfer a SIP call", realtime.ReferRequest),
    "GET /v1/models": _Operation("List models"),
    "GET /v1/models/{name}": _Operation("Get a model"),
    "GET /health": _Operation("Whether this process reaches its broker"),
    "GET /ready": _Operation("Whether every configured model is ready too"),
    "GET /metrics": _Operation("Prometheus metrics", replies=("text/plain",)),
}

_PARAMETERS = {
    "model": "A served model or cascade. One of OpenAI's names, or none, means the default.",
    "intent": "`transcription` starts a session that only transcribes.",
    "call_id": "The id of a call that is under way, from the `Location` header of its answer.",
    "session_id": "The id of a Live session that is under way.",
    "wanted": "Which voice.",
    "id": "The response's id.",
    "name": "The model's name.",
}
_UPLOAD = {"type": "string", "format": "binary"}
# By the name of a form's file, the fields that only the form has.
_FORMS = {
    "file": {"file": _UPLOAD | {"description": "A recording or a video, in any common format."}},
    "audio_sample": {"audio_sample": _UPLOAD | {"description": "1 to 30 s of one speaker. About 10 s is best."}},
    "sdp": {
        "sdp": {"type": "string", "description": "The browser's offer."},
        "session": {"type": "string", "description": "The call's settings as JSON, as in `session.update`."},
    },
}
_KEY = (
    "If the server has API keys, send one in the header `Authorization: Bearer KEY`. A browser's WebSocket offers "
    "the subprotocols `realtime` and `openai-insecure-api-key.KEY` instead."
)
_PAGE = jinja2.Template((files("gateway") / "web/docs.jinja").read_text("utf-8"), autoescape=True)


class ErrorDetail(msgspec.Struct):
    message: str
    """What is wrong, and what to change."""
    type: str
    """OpenAI's class of error."""
    param: str | None
    """The field at fault, if one is."""
    code: str | None
    """The cause, for a program to read."""


class ErrorReply(msgspec.Struct):
    error: ErrorDetail
    """Why the request failed."""


@get("/openapi.json")
async def openapi() -> Json:
    return _document()


@get("/docs")
async def docs() -> Response[str]:
    policy = {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'"}
    return Response(_PAGE.render(_document()), media_type="text/html", headers=policy)


@cache
def _document() -> Json:
    """Builds the OpenAPI document."""
    named = [shape for each in OPERATIONS.values() for shape in (each.body, each.socket, each.query)]
    shapes = [*(shape for shape in named if shape and not isinstance(shape, tuple)), ErrorReply]
    schemas, components = described_schemas(shapes)
    schema_of = dict(zip(shapes, schemas, strict=True))
    paths: Json = {}
    for route, operation in OPERATIONS.items():
        method, path = route.split()
        parameters = _parameters(path, operation, schema_of, components)
        paths.setdefault(path, {})[method.lower()] = _operation_json(operation, schema_of) | {"parameters": parameters}
    key = {"type": "http", "scheme": "bearer", "description": _KEY}
    about = "OpenAI's routes, with this server's extra fields. Replies have OpenAI's shapes."
    return {
        "openapi": "3.1.0",
        "info": {"title": "omni-gateway", "version": __version__, "description": about},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": key}},
        "security": [{"key": []}, {}],
    }


def _parameters(path: str, operation: _Operation, schema_of: dict[Any, Json], components: Json) -> list[Json]:
    """The OpenAPI entries for a route's path and query parameters."""

    def texts(names: Iterable[str]) -> Json:
        return {name: {"type": "string", "description": _PARAMETERS[name]} for name in names}

    if isinstance(operation.query, tuple):
        query = texts(operation.query)
    else:
        query = components[schema_of[operation.query]["$ref"].removeprefix(REF)]["properties"]
    return [
        {
            "name": name,
            "in": location,
            "required": location == "path",
            "description": each["description"],
            "schema": each,
        }
        for location, fields in (("path", texts(re.findall(r"\{(\w+)\}", path))), ("query", query))
        for name, each in fields.items()
        if each.get("type") != "object"
    ]


def _operation_json(operation: _Operation, schema_of: dict[Any, Json]) -> Json:
    """The OpenAPI entry for one route, but for its parameters."""
    success = {"2XX": {"description": "Done", "content": {kind: {} for kind in operation.replies}}}
    described: Json = {
        "summary": operation.summary,
        "responses": {
            **({"101": {"description": "A WebSocket"}} if operation.socket else success),
            "default": {"description": "An error", "content": {_JSON: {"schema": schema_of[ErrorReply]}}},
        },
    }
    if operation.socket:
        described["x-websocket-events"] = schema_of[operation.socket]
    elif operation.body:
        schema, is_offer = schema_of[operation.body], operation.body is str
        content = {_SDP if is_offer else _JSON: {"schema": schema}}
        if operation.file:
            form = {"type": "object", "properties": _FORMS[operation.file], "required": [operation.file]}
            content["multipart/form-data"] = {"schema": form if is_offer else {"allOf": [schema, form]}}
        described["requestBody"] = {"required": True, "content": content}
    return described


HANDLERS = [openapi, docs]
