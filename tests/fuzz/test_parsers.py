"""No input gets a 500, hangs the server or takes much of its memory.

For a longer run with a fresh seed: GATEWAY_FUZZ_ROUNDS=30 pytest tests/fuzz
"""

import json
import resource
from contextlib import suppress

import psutil
import pytest
from hypothesis import note
from websockets.sync.client import connect

from gateway.config import Config, complete, read_config
from gateway.config.keys import read_keys
from gateway.errors import SetupError
from gateway.wire import realtime
from gateway.wire.chat import ChatRequest
from gateway.wire.realtime_beta import _GA_PATHS as BETA_SETTINGS
from gateway.wire.responses import ResponsesRequest
from gateway.wire.speech import SpeechRequest
from gateway.wire.transcription import TranscriptionRequest
from gateway.wire.voices import VoiceRequest
from gateway.workers.loader import model_loaders
from tests.api.calls import CHAT, RESPONSES, SPEECH, TRANSCRIPTIONS, refusal
from tests.fakes import FAKES
from tests.fuzz.inputs import damaged, encoded, fuzzed, junk, nearly, some_file
from tests.realtime.phone import socket_url
from tests.servers import serve

PATIENCE_S = 60
SPARE_MEMORY_BYTES = 1 << 30
VOICES = "/v1/audio/voices"
SHAPES = {
    SPEECH: SpeechRequest,
    CHAT: ChatRequest,
    RESPONSES: ResponsesRequest,
    TRANSCRIPTIONS: TranscriptionRequest,
    VOICES: VoiceRequest,
}
EVENTS = [realtime.ClientEvent] * 2 + [realtime.CreateItem, realtime.UpdateSession, realtime.CreateResponse]
SECRETS = ["/v1/realtime/client_secrets", "/v1/realtime/sessions", "/v1/realtime/transcription_sessions"]


@pytest.fixture(scope="module")
def capped():
    """A server for which taking too much memory is an error."""
    with serve(config=FAKES) as server:
        if hasattr(resource, "prlimit"):
            for process in (psutil.Process(server.process.pid), *server.children()):
                cap = process.memory_info().data + SPARE_MEMORY_BYTES
                resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap, cap))
        server.http.timeout = PATIENCE_S
        yield server
        assert "Traceback" not in server.log()


def post(server, path, body, content_type="application/json"):
    note(f"{path} {content_type!r} {body[:3000]!r}")
    with server.http.stream("POST", path, content=body, headers={"content-type": content_type}) as reply:
        assert reply.status_code < 500, last_traceback(server)
        if reply.status_code != 200:
            reply.read()
            refusal(reply, reply.status_code)
        # Only its start, since a long number takes many minutes to read aloud.
        assert b"internal_error" not in next(reply.iter_bytes(50_000), b""), last_traceback(server)


def last_traceback(server):
    return json.loads([line for line in server.log().splitlines() if '"traceback"' in line][-1])["traceback"]


def session(rng):
    settings = nearly(rng, realtime.Settings)
    if isinstance(settings, dict) and rng.random() < 0.3:
        settings[rng.choice(list(BETA_SETTINGS))] = rng.choice([junk(rng), "g711_ulaw", ["text"]])
    return settings


@fuzzed(250)
def test_json_requests(capped, rng):
    path = rng.choice([*SHAPES, CHAT, RESPONSES, rng.choice(SECRETS)])
    if path in SHAPES:
        body = nearly(rng, SHAPES[path])
    else:
        body = {"session": session(rng)} if path == SECRETS[0] else session(rng)
    post(capped, path, encoded(rng, body))


@fuzzed(80)
def test_multipart_forms(capped, rng):
    path, file_field = rng.choice([(TRANSCRIPTIONS, "file"), (TRANSCRIPTIONS, "file"), (VOICES, "audio_sample")])
    fields = nearly(rng, SHAPES[path])
    if isinstance(fields, dict) and rng.random() < 0.9:
        fields.pop("input_audio", None)
    parts = [(file_field, some_file(rng, "audio"))] * rng.choice([0, 1, 1, 1, 1, 1, 2])
    for name, value in fields.items() if isinstance(fields, dict) else []:
        named = [(f"{name}[]", each) for each in value] if isinstance(value, list) else [(name, value)]
        parts += [(name, str(each).encode(errors="surrogatepass")) for name, each in named]
    rng.shuffle(parts)

    def framing(text):
        return damaged(rng, text.encode()) if rng.random() < 0.07 else text.encode()

    head = '--edge\r\nContent-Disposition: form-data; name="{}"\r\nContent-Type: a/b; charset=utf-8\r\n\r\n'
    body = b"".join(framing(head.format(name)) + content + b"\r\n" for name, content in parts) + framing("--edge--")
    content_type = bytes(byte for byte in framing("multipart/form-data; boundary=edge") if byte >= 32 and byte != 127)
    post(capped, path, body, content_type.strip())


@fuzzed(40)
def test_realtime_events(capped, rng):
    url = f"{socket_url(capped)}/v1/realtime?" + rng.choice(["", "", "intent=transcription", "model=fake-speech"])
    beta = {"openai-beta": "realtime=v1"} if rng.random() < 0.3 else {}
    note(f"{url} {beta}")
    with connect(url, additional_headers=beta, proxy=None, max_size=None, max_queue=None) as call:
        for _ in range(12):
            event = nearly(rng, rng.choice(EVENTS))
            if isinstance(event, dict) and "session" in event:
                event["session"] = session(rng)
            elif isinstance(event, dict) and "response" in event:
                event["response"] = rng.choice([session(rng), nearly(rng, realtime.ResponseOptions)])
            message = encoded(rng, event)
            note(repr(message[:1500]))
            call.send(message)
        call.send('{"type": "the end", "event_id": "the end"}')
        while '"event_id":"the end"' not in (answer := call.recv(PATIENCE_S)):
            assert "internal_error" not in answer, last_traceback(capped)


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(each)}" for key, each in value.items() if each is not None) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return json.dumps(value, ensure_ascii=False).replace("NaN", "nan")


@fuzzed(300)
def test_configuration_files(tmp_path, rng):
    tables = nearly(rng, Config)
    lines = [f"{name} = {toml(value)}" for name, value in tables.items()] if isinstance(tables, dict) else []
    raw = "\n".join(lines).encode(rng.choice(["utf-8", "utf-8", "utf-16"]), "surrogatepass")
    raw = damaged(rng, raw) if rng.random() < 0.2 else raw
    note(repr(raw[:3000]))
    (tmp_path / "gateway.toml").write_bytes(raw)
    with suppress(SetupError):
        config = complete(read_config(tmp_path / "gateway.toml"))
        read_keys(config)
        assert {loader.name for loader in model_loaders(config.serve, config)} == set(config.serve)
