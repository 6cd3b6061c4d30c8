import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.api.calls import SPEECH
from tests.fakes import FAKES
from tests.realtime.phone import dial, quiet, voice
from tests.servers import serve, wait_until

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
        self.server.spans += [
            span for each in export.resource_spans for scope in each.scope_spans for span in scope.spans
        ]
        self.server.resources += [each.resource for each in export.resource_spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def traced():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans, collector.resources = [], []
        threading.Thread(target=collector.serve_forever, args=(0.05,), daemon=True).start()
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "NO_PROXY": "127.0.0.1"}
        env["OTEL_RESOURCE_ATTRIBUTES"] = "service.name=front-desk"
        with serve(config=FAKES, env=env | {"OTEL_BSP_SCHEDULE_DELAY": "50", "OTEL_SDK_DISABLED": "false"}) as server:
            server.spans, server.resources = collector.spans, collector.resources
            yield server
        collector.shutdown()


def attributes(owner):
    return {each.key: each.value.string_value or each.value.int_value for each in owner.attributes}


def lineages(spans):
    """For each span, its name and those of its ancestors."""
    by_id = {span.span_id: span for span in spans}

    def lineage(span):
        parent = by_id.get(span.parent_span_id)
        return [*(lineage(parent) if parent else [span.parent_span_id.hex()]), span.name]

    return list(map(lineage, list(spans)))


def test_a_trace_goes_on_from_the_clients_through_the_queue_to_the_worker_and_holds_none_of_its_words(traced):
    reply = traced.http.post(
        SPEECH,
        json={"input": "Zebra crossing"},
        headers={"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "acme=7"},
    )
    wait_until(lambda: [PARENT, f"POST {SPEECH}", "task fake-speech", "job fake-speech"] in lineages(traced.spans))
    assert {span.trace_id.hex() for span in traced.spans} == {TRACE}
    assert {span.trace_state for span in traced.spans} == {"acme=7"}
    assert {attributes(resource)["service.name"] for resource in traced.resources} == {"front-desk"}
    spans = {span.name: attributes(span).items() for span in traced.spans}
    http = {"http.request.method": "POST", "http.route": SPEECH, "http.response.status_code": 200}
    assert spans[f"POST {SPEECH}"] >= http.items()
    assert (
        spans["task fake-speech"] >= {"gen_ai.operation.name": "speech", "gen_ai.request.model": "fake-speech"}.items()
    )
    assert "zebra" not in str(traced.spans).lower()
    (line,) = [json.loads(line) for line in traced.log().splitlines() if '"usage"' in line]
    assert line["request_id"] == reply.headers["x-request-id"]
    assert line["usage"]["fake-speech"].items() >= {"input_characters": 14, "output_audio_seconds": 0.4}.items()
    assert traced.metric("gateway_key_characters_total") == 14


def test_a_turn_has_its_own_span_in_its_calls_trace(traced):
    with dial(traced) as phone:
        phone.play(voice() + quiet(1))
        phone.until("response.done")
    root = ["", "WebSocket /v1/realtime"]
    expected = [[*root, "reply", f"task {name}", f"job {name}"] for name in ("fake-chat", "fake-speech")]
    expected.append([*root, "task fake-ears", "job fake-ears"])
    wait_until(lambda: all(each in lineages(traced.spans) for each in expected))
