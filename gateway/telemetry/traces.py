"""OpenTelemetry traces, which are off unless the standard variables name a collector. No span holds a client's data."""

import logging
import os
from contextvars import ContextVar
from typing import Any

current_span: ContextVar["Span | None"] = ContextVar("current_span", default=None)

_provider: Any = None
_FLUSH_MS = 2000

logger = logging.getLogger(__name__)


def set_up_tracing() -> None:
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

    _provider = TracerProvider(resource=Resource.create({"service.name": setting("OTEL_SERVICE_NAME", "omni-gateway")}))
    _provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))


def flush_traces() -> None:
    if _provider:
        _provider.force_flush(_FLUSH_MS)


class Span:
    """Costs next to nothing while traces are off. Its parent is the `traceparent` given, or else the current span."""

    def __init__(self, name: str, kind: str = "INTERNAL", traceparent: str | None = None) -> None:
        self.traceparent = ""
        self._span: Any = None
        if not _provider:
            return
        from opentelemetry.trace import SpanKind, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        if traceparent is None:
            traceparent = parent.traceparent if (parent := current_span.get()) else ""
        propagator, carrier = TraceContextTextMapPropagator(), {"traceparent": traceparent}
        self._span = _provider.get_tracer("gateway").start_span(name, propagator.extract(carrier), SpanKind[kind])
        propagator.inject(carrier, set_span_in_context(self._span))
        self.traceparent = carrier["traceparent"]

    def mark(self, event: str) -> None:
        if self._span:
            self._span.add_event(event)

    def end(self, outcome: str, name: str = "", **attributes: str | int | None) -> None:
        """Only the first ending counts. `name` replaces the first one."""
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
        span.end()
