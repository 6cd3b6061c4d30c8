"""OpenTelemetry traces, which are off unless the standard variables name a collector. No span holds a client's data."""

import logging
import os
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

current_span: ContextVar["Span | None"] = ContextVar("current_span", default=None)

_provider: Any = None
_FLUSH_MS = 2000

logger = logging.getLogger(__name__)


def set_up_tracing() -> None:
    """Starts to export spans, if OpenTelemetry's environment variables ask for it."""
    global _provider
    setting = os.environ.get
    wanted = setting("OTEL_TRACES_EXPORTER", "")
    is_named = setting("OTEL_EXPORTER_OTLP_ENDPOINT") or setting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if wanted == "none" or not (is_named or wanted) or setting("OTEL_SDK_DISABLED", "").lower() == "true":
        return
    protocol = setting("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or setting("OTEL_EXPORTER_OTLP_PROTOCOL")
    if wanted not in ("", "otlp") or protocol not in (None, "", "http/protobuf"):
        # These variables are often set for a whole cluster, so they must not stop the server.
        logger.warning("Traces are off: they are sent only by the exporter otlp, with the protocol http/protobuf.")
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "omni-gateway"}))
    _provider = TracerProvider(resource=resource)
    _provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))


def flush_traces() -> None:
    if _provider:
        _provider.force_flush(_FLUSH_MS)


class Span:
    """One timed step of a trace. It costs next to nothing while traces are off."""

    def __init__(self, name: str, kind: str = "INTERNAL", parent: Mapping[str, str] | None = None) -> None:
        """`parent` holds the W3C trace headers of the span that this is part of, by default the current one."""
        self.headers: dict[str, str] = {}
        """Its own `traceparent` and `tracestate`."""
        self._span: Any = None
        if not _provider:
            return
        from opentelemetry.trace import SpanKind, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        if parent is None:
            parent = current.headers if (current := current_span.get()) else {}
        propagator = TraceContextTextMapPropagator()
        self._span = _provider.get_tracer("gateway").start_span(name, propagator.extract(parent), SpanKind[kind])
        propagator.inject(self.headers, set_span_in_context(self._span))

    def describe(self, attributes: Mapping[str, str | int | list[str] | None]) -> None:
        """Sets attributes that OpenTelemetry's conventions name. Empty ones are left out."""
        if self._span:
            self._span.set_attributes({key: value for key, value in attributes.items() if value})

    def mark(self, event: str) -> None:
        """Adds a timed event to the span."""
        if self._span:
            self._span.add_event(event)

    def end(self, outcome: str, name: str = "", **attributes: str | int | None) -> None:
        """Ends the span, and renames it if given a `name`. Only the first ending counts."""
        span, self._span = self._span, None
        if not span:
            return
        from opentelemetry.trace import StatusCode

        given = {"outcome": outcome, **attributes}
        span.set_attributes({f"gateway.{key}": value for key, value in given.items() if value})
        if name:
            span.update_name(name)
        if outcome in ("error", "failed"):
            span.set_status(StatusCode.ERROR)
            span.set_attribute("error.type", attributes.get("code") or "_OTHER")
        span.end()
