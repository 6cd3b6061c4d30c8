"""Languages, the lexicon, breaks, word times, files, telephone formats and the text socket, on fake voices."""

import base64
import io
import json
import wave
from contextlib import contextmanager

import av
import numpy as np
import pytest
from websockets.sync.client import connect

from tests.api.calls import SPEECH, WORD_BYTES, events, pcm_of, pitches, refusal
from tests.fakes import WORD_S, pitch_hz
from tests.realtime.phone import socket_url
from tests.servers import serve

CONFIG = """
serve = ["home", "abroad", "letters", "fake-chat"]
models.fake-chat = { family = "tests.fakes", task = "chat" }
models.letters = { family = "tests.voices.fakes", task = "speech", info = { max_speakers = 2, piece_chars = 500 } }
speech.lexicon = { nginx = "engine x", Siobhan = "/ʃɪˈvɔːn/" }
limits.speech_input_chars = 2000

[models.home]
family = "tests.voices.fakes"
task = "speech"
info.phonemic = true
info.blends = true
info.voices = [
    { name = "ann", language = "en", gender = "female", region = "US" },
    { name = "bob", language = "en", gender = "male", region = "US" },
    { name = "kate", language = "en", gender = "female", region = "GB" },
    { name = "luc", language = "fr", gender = "male" },
    { name = "zoe", language = "fr", gender = "female" },
]

[models.abroad]
family = "tests.voices.fakes"
task = "speech"
info = { phonemic = true, voices = [{ name = "olga", language = "ru" }] }
"""
FRENCH = "Je voudrais réserver une table pour deux personnes."


@pytest.fixture(scope="module")
def server():
    with serve(config=CONFIG) as server:
        yield server
        assert "Traceback" not in server.log()


@contextmanager
def tasks_of(server):
    path, seen = server.folder / "tasks.jsonl", []
    path.write_text("")
    yield seen
    seen += map(json.loads, path.read_text().splitlines())


def said(server, text, **fields):
    """What each voice was given, with the pieces of one voice joined."""
    with tasks_of(server) as tasks:
        pcm_of(server, text, **fields)
    runs = []
    for task in tasks:
        before = runs.pop()[1] + " " if runs and runs[-1][0] == task["voice"] else ""
        runs.append((task["voice"], before + task["text"]))
    return runs


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        (FRENCH, {"voice": "alloy"}, [("zoe", FRENCH)]),
        (FRENCH, {"voice": "onyx"}, [("luc", FRENCH)]),
        (FRENCH, {"voice": "ann"}, [("ann", FRENCH.replace("2", "two"))]),
        ("Paris 2", {"language": "fr-CA"}, [("zoe", "Paris deux")]),
        ("3/4/2025", {"language": "en-GB"}, [("kate", "the third of April, twenty twenty-five")]),
        ("3/4/2025", {"voice": "kate"}, [("kate", "the third of April, twenty twenty-five")]),
        ("Ok", {"language": "ru"}, [("olga", "Ok")]),
        ("Say привет now", {"voice": "bob"}, [("bob", "Say"), ("olga", "привет"), ("bob", "now")]),
        ("We saw 北京 today", {}, [("ann", "We saw Bei Jing today")]),
        ("Hi", {"voice": "Ann(3)+onyx"}, [("ann(0.750000)+bob(0.250000)", "Hi")]),
    ],
)
def test_the_language_picks_the_voice(server, text, fields, expected):
    assert said(server, text, **fields) == expected


def test_a_spoken_reply_follows_its_own_language(server):
    with tasks_of(server) as tasks:
        body = {"messages": [{"role": "user", "content": FRENCH}], "modalities": ["text", "audio"]}
        assert server.http.post("/v1/chat/completions", json=body | {"audio": {"voice": "alloy"}}).is_success
    assert {task["voice"] for task in tasks} == {"zoe"}


def test_the_requests_lexicon_goes_before_the_configured_one(server):
    assert said(server, "Nginx up") == [("ann", "engine x up")]
    with tasks_of(server) as tasks:
        pcm_of(server, "nginx, Siobhan", lexicon={"nginx": "N jinx"})
    assert [(task["text"], task["phonemes"]) for task in tasks] == [("N jinx, Siobhan", {"Siobhan": "ʃɪˈvɔːn"})]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"language": "de"}, "language", "en, fr, ru"),
        ({"language": "ru", "model": "home"}, "language", "'abroad' speaks it"),
        ({"lexicon": {"a b": "c"}}, "lexicon", "not one word"),
        ({"lexicon": {"a": "/b/"}, "model": "letters"}, "lexicon", "respellings"),
        ({"input": '<break time="11s"/>'}, "input", "10 s"),
        ({"word_times": True}, "word_times", "sse"),
        ({"sample_rate": 22050, "response_format": "opus"}, "sample_rate", "16000"),
        ({"voice": "ann+nobody"}, "voice", "nobody"),
    ],
)
def test_a_refusal_names_its_cause(server, fields, param, words):
    error = refusal(server.http.post(SPEECH, json={"input": "Hi", **fields}))
    assert error["param"] == param and words in error["message"]


def test_a_break_is_that_much_silence(server):
    pcm = pcm_of(server, 'one <break time="400ms"/> two')
    assert pitches(pcm) == [pitch_hz("one"), 0, 0, pitch_hz("two")]


@pytest.mark.parametrize("model", ["home", "letters"])
def test_word_times_point_into_the_text_that_was_sent(server, model):
    text = 'Speaker 1: **Pay** $2 🙂\nSpeaker 2: now <break time="1s"/>please'
    body = {"input": text, "model": model, "voices": ["ann", "bob"], "stream_format": "sse", "word_times": True}
    stream = events(server.http.post(SPEECH, json=body))
    words = [word for event in stream if event["type"] == "speech.words.delta" for word in event["words"]]
    assert [word["word"] for word in words] == ["**Pay**", "$2", "now", "please"]
    assert all(text[word["text_start"] : word["text_end"]] == word["word"] for word in words)
    assert words[3]["start"] - words[2]["end"] == pytest.approx(1)
    if model == "home":
        assert [word["end"] for word in words] == pytest.approx([0.2, 0.6, 0.8, 2])


def test_a_lone_sign_has_a_word_time_and_markup_has_none(server):
    text = '# Pay <prosody rate="slow">5 € or 3 %</prosody> [by post](https://a.b)\n* press #'
    stream = events(server.http.post(SPEECH, json={"input": text, "stream_format": "sse", "word_times": True}))
    words = [word for event in stream if event["type"] == "speech.words.delta" for word in event["words"]]
    assert " ".join(word["word"] for word in words) == "Pay 5 € or 3 % by post press #"
    assert all(word["end"] > word["start"] for word in words)


def test_subtitles_show_the_written_words_when_they_are_heard_and_a_heading_is_set_off(server):
    body = {"input": "# One\n\n**Pay** <b>$2</b>, now.", "stream_format": "sse", "subtitles": "srt"}
    subtitles, done = events(server.http.post(SPEECH, json=body))[-2:]
    assert (subtitles["type"], done["type"]) == ("speech.subtitles.done", "speech.audio.done")
    assert subtitles["text"] == (
        "1\n00:00:00,000 --> 00:00:01,000\nOne\n\n2\n00:00:01,000 --> 00:00:02,000\nPay $2, now.\n\n"
    )
    assert refusal(server.http.post(SPEECH, json={"input": "Hi", "subtitles": "vtt"}))["param"] == "subtitles"


def test_ssml_hands_a_passage_to_the_voice_of_its_language(server):
    plain = pcm_of(server, "un", language="fr")
    assert pcm_of(server, '<speak><lang xml:lang="fr">1</lang></speak>', voice="ann") == plain


@pytest.mark.parametrize("rate", [8000, 24000, 44100])
def test_a_whole_wav_has_its_length_in_both_headers(server, rate):
    options = {"response_format": "wav", "extra_body": {"stream": False, "sample_rate": rate}}
    reply = server.client.audio.speech.create(model="tts-1", voice="alloy", input="one two three", **options)
    assert int(reply.response.headers["content-length"]) == len(reply.content)
    with wave.open(io.BytesIO(reply.content)) as file:
        assert (file.getframerate(), file.getnframes()) == (rate, round(3 * WORD_S * rate))


@pytest.mark.parametrize("format", ["mp3", "opus", "flac"])
def test_a_whole_compressed_file_states_its_length(server, format):
    body = {"input": "one two three", "response_format": format, "stream": False, "sample_rate": 16000}
    with av.open(io.BytesIO(server.http.post(SPEECH, json=body).content)) as file:
        assert file.duration / av.time_base == pytest.approx(3 * WORD_S, abs=0.11)


@pytest.mark.parametrize(("format", "demuxer"), [("ulaw", "mulaw"), ("alaw", "alaw")])
def test_a_telephone_gets_one_byte_for_each_of_8000_samples_a_second(server, format, demuxer):
    data = pcm_of(server, "one", response_format=format)
    with av.open(io.BytesIO(data), format=demuxer) as file:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    assert len(data) == len(samples) == 8000 * WORD_S
    assert np.abs(np.fft.rfft(samples)).argmax() / WORD_S == pitch_hz("one")


class TextSocket:
    def __init__(self, socket):
        self.socket = socket

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def until(self, kind):
        seen = []
        while not seen or seen[-1]["type"] != kind:
            seen.append(json.loads(self.socket.recv(30)))
        return seen


def audio_of(seen):
    return b"".join(base64.b64decode(event["audio"]) for event in seen if "audio" in event)


@contextmanager
def text_socket(server, query=""):
    with connect(f"{socket_url(server)}{SPEECH}/stream{query}", proxy=None) as socket:
        yield TextSocket(socket)


def test_text_in_pieces_is_spoken_before_it_ends_and_flushes_keep_their_order(server):
    with text_socket(server, "?voice=bob&word_times=true") as socket:
        assert socket.until("session.updated")[0]["sample_rate"] == 24000
        for text in ("On", "e two. Thr"):
            socket.send("text.append", text=text)
        seen = socket.until("speech.audio.delta")
        for kind, fields in [("text.append", {"text": "ee"}), ("text.flush", {}), ("text.append", {"text": "4"})]:
            socket.send(kind, **fields)
        socket.send("text.flush")
        seen += socket.until("speech.audio.done")
        assert pitches(audio_of(seen)) == list(map(pitch_hz, ["one", "two", "three"]))
        assert [word["text_start"] for event in seen for word in event.get("words", ())] == [0, 4, 9]
        assert pitches(audio_of(socket.until("speech.audio.done"))) == [pitch_hz("four")]


def test_nothing_of_a_cancelled_text_follows_the_cancellation(server):
    with text_socket(server) as socket:
        for text in ("[endless]", "queued"):
            socket.send("text.append", text=text)
            socket.send("text.flush")
        socket.until("speech.audio.delta")
        socket.send("speech.cancel")
        socket.until("speech.cancelled")
        socket.send("text.append", text="next")
        socket.send("text.flush")
        assert pitches(audio_of(socket.until("speech.audio.done"))) == [pitch_hz("next")]


def test_a_bad_message_gets_an_error_and_the_socket_goes_on(server):
    with text_socket(server) as socket:
        for message, param in [
            ({"type": "text.add"}, "type"),
            ({"text": "hi"}, "type"),
            ({"type": "text.append", "text": "x" * 2001}, "text"),
            ({"type": "session.update", "session": {"language": "de"}}, "language"),
        ]:
            socket.socket.send(json.dumps(message))
            assert socket.until("error")[-1]["error"]["param"] == param
        socket.send("session.update", session={"response_format": "ulaw"})
        socket.send("text.append", text="one")
        socket.send("text.flush")
        assert len(audio_of(socket.until("speech.audio.done"))) == WORD_BYTES // 6
    with text_socket(server, "?voice=nobody") as socket:
        assert socket.until("error")[-1]["error"]["code"] == "voice_not_found"
