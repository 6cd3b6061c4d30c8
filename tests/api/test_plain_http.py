"""What ordinary HTTP clients and tools expect."""

import json
import re
import socket
from urllib.parse import urlsplit

import jsonschema
import pytest

from gateway.routes import ROUTES
from tests.api.calls import CHAT, answer, user


def connection_to(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), 30)


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


@pytest.mark.parametrize("cut", [0, -5, 30])
def test_an_offer_of_http_2_is_declined_and_the_connection_goes_on(fake, cut):
    body = json.dumps({"messages": user("Hello Java")})
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB"
    request = (
        f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n{offer}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    with connection_to(fake) as connection:
        connection.sendall(request[:cut])
        fake.http.get("/health")
        connection.sendall(request[cut:] + b"HEAD /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        replies = read_all(connection)
    assert replies.count(b"HTTP/1.1 200 OK") == 2 and b"Hello Java" in replies
    assert replies.endswith(b"\r\n\r\n")


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\nHo"])
def test_a_connection_that_sends_no_whole_headers_is_closed(strict, sent):
    with connection_to(strict) as connection:
        connection.sendall(sent)
        assert read_all(connection) == b""


@pytest.mark.parametrize("name", ["o1", "o3", "o4-mini", "O3-pro", "codex-mini-latest", "chatgpt-4o-latest"])
def test_openais_chat_names_mean_the_default(fake, name):
    assert answer(fake, user("Hi"), name) == "Hi"


def test_the_description_has_every_route_and_fits_real_requests(fake):
    document = fake.http.get("/openapi.json").json()
    unlisted = ("/playground", "/docs", "/openapi.json", "/fork", "/content")
    served = {path.replace(":str", "").replace(":path", "") for route in ROUTES for path in route.paths}
    assert set(document["paths"]) == {
        path for path in served - {"/", "/v1"} if not any(each in path for each in unlisted)
    }
    schema = document["paths"]["/v1/audio/speech"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    assert validator.is_valid({"input": "Hi", "word_times": True})
    assert not validator.is_valid({"input": "Hi", "word_times": 3})
    page = fake.http.get("/docs").text
    assert "word_times" in page and "WebSocket /v1/realtime" in page and "://" not in page


def test_every_field_and_parameter_is_explained_and_no_name_is_a_python_path(fake):
    reply = fake.http.get("/openapi.json")
    schemas, paths = reply.json()["components"]["schemas"], reply.json()["paths"]
    fields = {f"{name}.{key}": each for name, schema in schemas.items() for key, each in schema["properties"].items()}
    for path, methods in paths.items():
        fields |= {f"{path}?{each['name']}": each for method in methods.values() for each in method["parameters"]}
    assert [name for name, each in fields.items() if not each.get("description")] == []
    assert {"Settings.instructions", "/v1/audio/speech/stream?voice", "/v1/realtime?model"} <= set(fields)
    assert len(fields["SpeechRequest.sample_rate"]["anyOf"][0]["enum"]) == 7
    assert "gateway.wire" not in reply.text and schemas["RealtimeAppend"]["title"] == "input_audio_buffer.append"
    assert set(re.findall(r'#/components/schemas/([^"]+)', reply.text)) <= set(schemas)
