"""The Wyoming listener, through the package's own client, with events in the order that Home Assistant sends them."""

import asyncio
import json
import random
import signal
import socket

import pytest
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.event import Event
from wyoming.info import Describe, Info
from wyoming.ping import Ping
from wyoming.tts import Synthesize, SynthesizeChunk, SynthesizeStart, SynthesizeStop, SynthesizeVoice

from gateway.config.keys import digest
from gateway.media.audio import decode_audio
from gateway.media.pcm import to_pcm16
from tests.api.calls import pitches
from tests.fakes import FAKES, pitch_hz
from tests.servers import serve, wait_until

pytestmark = pytest.mark.anyio

CONFIG = f"""{FAKES.replace('"fake-chat"]', '"fake-chat", "dutch", "hidden"]')}
models.dutch = {{ family = "tests.fakes", task = "transcription", info.languages = {{ nl = "dutch" }} }}
models.hidden = {{ family = "tests.fakes", task = "speech" }}
keys.home = {{ sha256 = "{digest("k")}", tenant = "home", models = ["assistant", "dutch"] }}
limits = {{ speech_input_chars = 100, recording_s = 20 }}
wyoming = {{ listen = "127.0.0.1:0", key = "home" }}
"""


@pytest.fixture(scope="module")
def server():
    with serve(config=CONFIG) as server:
        server.port = int(server.wait_for_log(r"Wyoming is on \S+, port (\d+)")[1])
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
async def client(server):
    async with AsyncTcpClient("127.0.0.1", server.port) as client:
        yield client


async def send(client, *messages):
    for message in messages:
        await client.write_event(message if isinstance(message, Event) else message.event())


async def until(client, last):
    events = []
    async with asyncio.timeout(60):
        while not events or events[-1].type != last:
            event = await client.read_event()
            assert event, events[-1:]
            events.append(event)
    return events


def recording(pcm, rate=16000):
    chunks = [AudioChunk(rate, 2, 1, pcm[start : start + 2048]) for start in range(0, len(pcm), 2048)]
    return AudioStart(rate, 2, 1), *chunks, AudioStop()


def audio_of(events):
    return b"".join(event.payload for event in events if event.type == "audio-chunk")


async def test_describe_lists_what_the_key_may_use(client):
    await send(client, Event("unheard-of"), Ping("hello"), Describe())
    pong, info = await until(client, "info")
    (asr,), (tts,) = Info.from_event(info).asr, Info.from_event(info).tts
    assert pong.data == {"text": "hello"}
    assert {each.name: each.languages for each in asr.models} == {"fake-ears": ["en", "fr", "de"], "dutch": ["nl"]}
    assert {each.name: each.languages for each in tts.voices} == {"fake-speech/ann": ["en"], "fake-speech/bob": ["en"]}
    assert asr.supports_transcript_streaming and tts.supports_synthesize_streaming


async def test_it_speaks_a_whole_text_and_then_one_that_is_still_being_written(server, client):
    await send(client, Synthesize("one two", SynthesizeVoice("fake-speech/bob")))
    events = await until(client, "audio-stop")
    assert AudioStart.from_event(events[0]) == AudioStart(24000, 2, 1)
    assert pitches(audio_of(events)) == [pitch_hz("one"), pitch_hz("two")]

    await send(client, SynthesizeStart(), SynthesizeChunk("Red light. Gr"), SynthesizeChunk("een light"))
    events = await until(client, "audio-chunk")
    await send(client, Synthesize("Red light. Green light"), SynthesizeStop())
    events += await until(client, "synthesize-stopped")
    assert [pitch for pitch in pitches(audio_of(events)) if pitch] == [
        *map(pitch_hz, ["red", "light", "green", "light"])
    ]
    assert [each.type for each in events if not each.payload] == ["audio-start", "audio-stop", "synthesize-stopped"]
    wait_until(lambda: server.metric("gateway_requests_total", endpoint="wyoming_speech", outcome="ok") == 2)
    assert server.metric("gateway_key_characters_total", key="home") > 0


async def test_it_transcribes_with_a_model_that_knows_the_language(server, client, jfk):
    pcm = b"".join(map(to_pcm16, decode_audio(jfk.read_bytes(), max_seconds=20, rate=22050)))
    await send(client, Transcribe(language="nl-NL"), *recording(pcm, 22050))
    start, *chunks, whole, _ = await until(client, "transcript-stop")
    assert start.type == "transcript-start" and chunks[0].data["text"] == "w0"
    assert Transcript.from_event(whole) == Transcript(chunks[-1].data["text"], language="nl")
    assert 10 <= len(whole.data["text"].split()) <= 11
    wait_until(lambda: server.metric("gateway_requests_total", model="dutch", outcome="ok"))
    for silence in (b"", bytes(32000)):
        await send(client, *recording(silence))
        assert (await until(client, "transcript-stop"))[-2].data["text"] == ""


@pytest.mark.parametrize(
    ("messages", "code"),
    [
        ([Synthesize("x" * 101)], "limit_exceeded"),
        ([SynthesizeStart(), *[SynthesizeChunk("x" * 60)] * 2], "limit_exceeded"),
        ([Synthesize("Hello", SynthesizeVoice("hidden/ann"))], "voice_not_found"),
        ([Synthesize("[refuse]")], "refused"),
        ([Event("synthesize", {"text": 7})], "invalid_value"),
        ([Transcribe(language="xx")], "unsupported_language"),
        ([Transcribe("nobody")], "model_not_found"),
        (recording(bytes(21 * 32000)), "limit_exceeded"),
        ([AudioChunk(0, 2, 1, b"00")], "invalid_value"),
        ([AudioChunk(16000, 2, 1, b"00"), AudioChunk(8000, 2, 1, b"00")], "invalid_audio"),
    ],
)
async def test_a_refusal_names_its_cause_and_ends_the_connection(client, messages, code):
    await send(client, *messages)
    assert (await until(client, "error"))[-1].data["code"] == code
    assert await client.read_event() is None


def test_what_is_not_an_event_is_refused(server):
    def reply_to(line):
        with socket.create_connection(("127.0.0.1", server.port), 10) as connection:
            connection.sendall(line + b"\n")
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read()

    assert b"limit of 15 MiB" in reply_to(b'{"type": "audio-chunk", "payload_length": 99999999999}')
    assert b"not a Wyoming event" in reply_to(b"GET / HTTP/1.1\r\nHost: localhost\r\n")
    rng, values = random.Random(0), [None, -1, 2, 1.5, "\ud800", [], {}, {"text": [1], "voice": 3}, {"text": "\ud800"}]
    for _ in range(100):
        event = {key: rng.choice(values) for key in rng.sample(["data", "data_length", "payload_length"], 2)}
        event["type"] = rng.choice(["ping", "synthesize", "synthesize-start", "transcribe", "audio-chunk", []])
        assert b"internal_error" not in reply_to(json.dumps(event).encode() + b"\n{}")


async def test_hanging_up_cancels_the_job(server, client):
    await send(client, Synthesize("[endless] [slow]"))
    await until(client, "audio-chunk")
    await client.disconnect()
    wait_until(lambda: server.metric("gateway_worker_jobs_ended_total", model="fake-speech", outcome="cancelled"))


async def test_a_reload_that_narrows_the_networks_shuts_out_the_rest(server):
    (server.folder / "config.toml").write_text(CONFIG.replace('key = "', 'allowed_networks = ["10.0.0.0/8"], key = "'))
    server.process.send_signal(signal.SIGHUP)
    server.wait_for_log("is reloaded")
    async with AsyncTcpClient("127.0.0.1", server.port) as client:
        assert await client.read_event() is None
    server.wait_for_log("add it to `wyoming.allowed_networks`")
