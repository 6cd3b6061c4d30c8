"""/openapi.json, made from the wire types, and /docs, a page that shows it and needs no network."""

import re
from functools import cache
from typing import Any, NamedTuple

import jinja2
import msgspec
from litestar import Response, get

from gateway import __version__
from gateway.media.encode import CONTENT_TYPES
from gateway.wire import chat, live, realtime, responses, speech, transcription, voices
from gateway.wire.common import Json

_JSON, _EVENTS = "application/json", "text/event-stream"


class _Operation(NamedTuple):
    summary: str
    body: Any = None
    """The wire type of its request."""
    file: str = ""
    """The name of its file, if it also takes a form."""
    replies: tuple[str, ...] = (_JSON,)
    query: tuple[str, ...] = ()
    socket: Any = None
    """For a WebSocket, the wire type of the client's events."""


_TRANSCRIPTS = (_JSON, _EVENTS, "text/plain", "application/x-subrip", "text/vtt")
_ANY = dict[str, Any]
OPERATIONS = {
    "POST /v1/audio/speech": _Operation("Speak a text", speech.SpeechRequest, "", (*CONTENT_TYPES.values(), _EVENTS)),
    "GET /v1/audio/speech/stream": _Operation("Speak a text that comes in pieces", socket=speech.SocketEvent),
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
    "GET /v1/responses/{id}/input_items": _Operation("List a response's input", query=("after", "limit", "order")),
    "POST /v1/responses/input_tokens": _Operation("Count a request's input tokens", responses.ResponsesRequest),
    "DELETE /v1/responses/{id}": _Operation("Delete a stored response"),
    "GET /v1/realtime": _Operation("Hold a call", query=("model", "intent", "call_id"), socket=realtime.ClientEvent),
    "POST /v1/realtime/client_secrets": _Operation("Issue a client secret", realtime.SecretRequest),
    "POST /v1/realtime/sessions": _Operation("Issue a client secret (beta)", _ANY),
    "POST /v1/realtime/transcription_sessions": _Operation("Issue a client secret for transcription (beta)", _ANY),
    "POST /v1/realtime/calls": _Operation("Answer a WebRTC offer", str, replies=("application/sdp",), query=("model",)),
    "POST /v1/realtime/calls/{call_id}/hangup": _Operation("End a WebRTC call"),
    "GET /v1/live/sessions": _Operation("Hold a Live session", socket=live.ClientEvent),
    "POST /v1/live/sessions": _Operation("Start a Live session over WebRTC", live.CreateRequest),
    "GET /v1/live/sessions/{session_id}/attach": _Operation("Join a Live session", socket=live.ClientEvent),
    "POST /v1/live/sessions/{session_id}/hangup": _Operation("End a Live session"),
    "GET /v1/models": _Operation("List models"),
    "GET /v1/models/{name}": _Operation("Get a model"),
    "GET /health": _Operation("Whether this process reaches its broker"),
    "GET /ready": _Operation("Whether every configured model is ready too"),
    "GET /metrics": _Operation("Prometheus metrics", replies=("text/plain",)),
}

_PAGE = jinja2.Template(
    """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>omni-gateway API</title>
<style>:root{color-scheme:light dark}body{font:16px/1.5 system-ui;max-width:60rem;margin:2rem auto;padding:0 1rem}
td,th{padding:.3rem .6rem;text-align:left;vertical-align:top;border-top:1px solid #8884;overflow-wrap:anywhere}
table{border-collapse:collapse;width:100%}td:first-child{white-space:nowrap}td+td{min-width:14rem}</style>
{% macro kind(s) -%}
{% if s["$ref"] %}{% set name = s["$ref"].split("/")[-1] %}<a href="#{{ name }}">{{ name }}</a>
{%- elif s.anyOf %}{% for option in s.anyOf %}{{ kind(option) }}{{ "" if loop.last else " or " }}{% endfor %}
{%- elif s.enum %}{{ s.enum | join(", ") }}{% elif s.type == "array" %}list of {{ kind(s.get("items", {})) }}
{%- else %}{{ s.type or "anything" }}{% endif %}
{%- if "minimum" in s %} from {{ s.minimum }}{% endif %}{% if "maximum" in s %} to {{ s.maximum }}{% endif %}
{%- endmacro %}
<h1>omni-gateway API</h1><p>{{ info.description }} As JSON: <a href="/openapi.json">/openapi.json</a>.</p>
<table><tr><th>Route<th>Does<th>Takes</tr>
{% for path, methods in paths.items() %}{% for method, operation in methods.items() %}
{% set events = operation["x-websocket-events"] %}{% set body = operation.get("requestBody", {}).get("content", {}) %}
<tr><td><code>{{ "WebSocket" if events else method.upper() }} {{ path }}</code><td>{{ operation.summary }}
<td>{% if events %}{{ kind(events) }}{% elif body %}{{ kind((body.values() | first).schema) }}{% endif %}</tr>
{% endfor %}{% endfor %}</table>
{% for name, schema in components.schemas.items() %}<h2 id="{{ name }}">{{ name }}</h2><p>{{ schema.description }}</p>
<table>{% for field, s in schema.get("properties", {}).items() %}<tr><td><code>{{ field }}</code><td>{{ kind(s) }}
<td>{% if field in schema.required %}Required{% elif s.get("default") is not none %}Default: {{ s.default | tojson }}
{% endif %}</tr>{% endfor %}</table>{% endfor %}</html>""",
    autoescape=True,
)


class _ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(msgspec.Struct):
    error: _ErrorDetail


@get("/openapi.json")
async def openapi() -> Json:
    return _document()


@get("/docs")
async def docs() -> Response[str]:
    policy = {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'"}
    return Response(_PAGE.render(_document()), media_type="text/html", headers=policy)


@cache
def _document() -> Json:
    shapes = [operation.body or operation.socket or _ANY for operation in OPERATIONS.values()]
    (error, *schemas), components = msgspec.json.schema_components(
        [ErrorReply, *shapes], ref_template="#/components/schemas/{name}"
    )
    paths: Json = {}
    for (route, operation), schema in zip(OPERATIONS.items(), schemas, strict=True):
        method, path = route.split()
        paths.setdefault(path, {})[method.lower()] = _described(path, operation, schema, error)
    about = "OpenAI's routes, with this server's extra fields. Replies have OpenAI's shapes."
    return {
        "openapi": "3.1.0",
        "info": {"title": "omni-gateway", "version": __version__, "description": about},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }


def _described(path: str, operation: _Operation, schema: Json, error: Json) -> Json:
    places = dict.fromkeys(re.findall(r"\{(\w+)\}", path), "path") | dict.fromkeys(operation.query, "query")
    success = {"2XX": {"description": "Done", "content": {kind: {} for kind in operation.replies}}}
    described: Json = {
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}
            for name, place in places.items()
        ],
        "responses": {
            **({"101": {"description": "A WebSocket"}} if operation.socket else success),
            "default": {"description": "An error", "content": {_JSON: {"schema": error}}},
        },
    }
    if operation.socket:
        described["x-websocket-events"] = schema
    elif operation.body:
        content = {"application/sdp" if operation.body is str else _JSON: {"schema": schema}}
        if operation.file:
            file = {"type": "object", "properties": {operation.file: {"type": "string", "format": "binary"}}}
            content["multipart/form-data"] = {"schema": {"allOf": [schema, file]}}
        described["requestBody"] = {"required": True, "content": content}
    return described


HANDLERS = [openapi, docs]
