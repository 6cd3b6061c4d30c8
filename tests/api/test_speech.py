import base64
import json

import httpx
import numpy as np
import openai
import pytest

from tests.api.calls import FORMATS, SPEECH, WORD_BYTES, events, pcm_of, pitches, refusal
from tests.fakes import RATE, pitch_hz
from tests.media.samples import read_audio
from tests.servers import wait_until

TEXT = "One two three. Four five six. Seven eight nine."
TYPES = {"mp3": "mpeg", "opus": "ogg"}


def samples_of(data, format):
    if format == "pcm":
        return np.frombuffer(data[: len(data) // 2 * 2], "<i2") / 32768
    return read_audio(data, RATE)


def tones(text):
    return [pitch_hz(word) for word in text.split()]


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_one_whole_file_as_bytes_and_as_events(fake, format):
    reply = fake.client.audio.speech.with_raw_response.create(
        model="tts-1", voice="alloy", input=TEXT, response_format=format
    )
    assert reply.status_code == 200
    assert reply.headers["content-type"] == f"audio/{TYPES.get(format, format)}"
    assert reply.headers["x-gateway-model"] == "fake-speech"
    heard, expected = samples_of(reply.content, format), samples_of(pcm_of(fake, TEXT), "pcm")
    assert 0 <= len(heard) - len(expected) <= 0.1 * RATE
    delay = np.correlate(heard, expected).argmax()
    assert np.corrcoef(heard[delay : delay + len(expected)], expected)[0, 1] > 0.9

    *deltas, done = events(
        fake.http.post(SPEECH, json={"input": TEXT, "response_format": format, "stream_format": "sse"})
    )
    assert {delta["type"] for delta in deltas} == {"speech.audio.delta"}
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == reply.content
    assert done == {"type": "speech.audio.done", "usage": {"input_tokens": 9, "output_tokens": 9, "total_tokens": 18}}


@pytest.mark.parametrize("stream_format", ["audio", "sse"])
@pytest.mark.parametrize("format", FORMATS)
def test_the_first_chunk_holds_sound_and_comes_before_the_second_is_made(fake, format, stream_format):
    body = {"input": "[slow] [endless]", "response_format": format, "stream_format": stream_format}
    with fake.http.stream("POST", SPEECH, json=body) as reply:
        if stream_format == "sse":
            first = base64.b64decode(json.loads(next(reply.iter_lines())[6:])["audio"])
        else:
            first = next(reply.iter_raw())
    sound = samples_of(first, format)
    assert np.abs(sound).max() > 0.1
    assert len(sound) <= WORD_BYTES // 2


def test_streamed_wav_is_an_open_ended_header_and_then_only_samples(fake):
    wav = fake.http.post(SPEECH, json={"input": TEXT, "response_format": "wav"}).content
    assert wav[:12] == b"RIFF\xff\xff\xff\xffWAVE"
    assert wav[36:] == b"data\xff\xff\xff\xff" + pcm_of(fake, TEXT)


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("## Plan\n- **Pack** the [map](https://example.com/m) 🎒", "Plan Pack the map"),
        ("one (two) “three”\r\nfour\rfive\n\nsix", "one two three four five six"),
        ("word " * 150, "word " * 150),
        ("你好。 世界！ 再见？", "你好 世界 再见"),
        ("Sold in 1984 at $2.50.", "Sold in nineteen eighty-four at two dollars and fifty cents"),
    ],
    ids=["markdown", "lines", "no punctuation", "CJK", "numbers"],
)
def test_every_word_is_spoken_in_order(fake, text, spoken):
    assert list(filter(None, pitches(pcm_of(fake, text)))) == tones(spoken)


def test_cleaning_can_be_turned_off(fake):
    text = "See [map](https://example.com/m)"
    assert pitches(pcm_of(fake, text, clean_text=False)) == tones(text)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("text", ["🙂", "...", " "])
def test_nothing_speakable_gives_a_short_silence(fake, text, format):
    sound = samples_of(fake.http.post(SPEECH, json={"input": text, "response_format": format}).content, format)
    assert 0 < len(sound) < RATE
    assert np.abs(sound).max() < 0.001


def test_speech_that_was_cut_at_its_bound_is_delivered_and_counted(strict):
    assert len(pcm_of(strict, "Hi.", model="rambler")) == 4800
    assert strict.metric("gateway_speech_cutoffs_total", model="rambler") == 1


def test_speed_shortens_the_audio(fake):
    assert len(pcm_of(fake, "one two", speed=2)) == WORD_BYTES


@pytest.mark.parametrize(
    "fields",
    [
        {"voice": {"id": "bob"}},
        {"voice": "MARIN", "model": "Fake-Speech", "response_format": "PCM"},
        dict.fromkeys(["model", "voice", "speed", "instructions", "stream_format", "seed", "language", "clean_text"]),
        {"model": "", "instructions": "Whisper.", "seed": -1, "language": "en", "novel": {"x": [1]}},
    ],
)
def test_ordinary_variations_are_accepted(fake, fields):
    assert pitches(pcm_of(fake, "one two", **fields)) == tones("one two")


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"input": ""}, "input", "empty"),
        ({"input": None}, "input", "required"),
        ({"input": ["a"]}, "input", "str"),
        ({"input": "a" * 100_001}, "input", "100,000"),
        ({"speed": 4.5}, "speed", "4.0"),
        ({"seed": 2**64}, "seed", "64 bits"),
        ({"response_format": "ogg"}, "response_format", "opus"),
        ({"voice": "nobody"}, "voice", "ann, bob"),
        ({"voice": {}}, "voice.id", "required"),
        ({"model": "fake-chat"}, "model", "fake-speech"),
        ({"input": "[refuse]"}, "input", "refuses"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(fake, fields, param, cause):
    error = refusal(fake.http.post(SPEECH, json={"input": "Hi.", "stream_format": "sse", **fields}))
    assert error["param"] == param
    assert cause in error["message"]


def test_a_failure_in_mid_stream_cannot_pass_for_the_end(fake):
    body = {"input": "Hello there. [refuse] the rest.", "response_format": "pcm"}
    first, *_, last = events(fake.http.post(SPEECH, json={**body, "stream_format": "sse"}))
    assert first["type"] == "speech.audio.delta"
    assert last["error"]["code"] == "refused"
    with pytest.raises(httpx.RemoteProtocolError):
        fake.http.post(SPEECH, json=body)
    wait_until(lambda: "ended early: refused" in fake.log())


def test_a_model_that_fails_before_any_audio_gives_a_500(fake):
    with pytest.raises(openai.InternalServerError) as caught:
        fake.client.audio.speech.create(model="tts-1", voice="alloy", input="[raise]")
    assert (caught.value.status_code, caught.value.type, caught.value.code) == (500, "server_error", "model_error")
