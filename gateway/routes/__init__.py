"""One file per endpoint: parse, call a pipeline, write the reply."""

from gateway.routes import (
    call_controls,
    chat,
    live,
    models,
    openapi,
    playground,
    realtime,
    responses,
    responses_stream,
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
    responses_stream,
    realtime,
    live,
    call_controls,
    models,
    openapi,
    status,
    playground,
)
ROUTES = [handler for endpoint in _ENDPOINTS for handler in endpoint.HANDLERS]
