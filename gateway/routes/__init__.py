"""One file per endpoint: parse, call a pipeline, write the reply."""

from gateway.routes import (
    chat,
    live,
    models,
    playground,
    realtime,
    responses,
    speech,
    speech_stream,
    status,
    transcriptions,
    voices,
)

_ENDPOINTS = (
    speech,
    speech_stream,
    voices,
    transcriptions,
    chat,
    responses,
    realtime,
    live,
    models,
    status,
    playground,
)
ROUTES = [handler for endpoint in _ENDPOINTS for handler in endpoint.HANDLERS]
