import base64
import re

import numpy as np
import psutil
import pytest
from openai.types.audio import Transcription, TranscriptionStreamEvent, TranscriptionVerbose, TranslationVerbose
from pydantic import TypeAdapter

from tests.api.calls import TRANSCRIPTIONS, events, refusal
from tests.media import samples


@pytest.fixture(scope="module")
def voice():
    return samples.speech("The quick brown fox jumps over the lazy dog.")


@pytest.fixture(scope="module")
def wav(voice):
    return samples.recording(voice)


def post(server, file, path=TRANSCRIPTIONS, **fields):
    return server.http.post(path, files={"file": ("blob", file, "text/plain")}, data={"prompt": "say:a b c", **fields})


def test_json_is_the_default_and_can_carry_logprobs(fake, wav):
    reply = post(fake, wav, **{"include[]": "logprobs"})
    assert (reply.status_code, reply.headers["content-type"]) == (200, "application/json")
    assert reply.headers["x-gateway-model"] == "fake-ears"
    result = Transcription.model_validate(reply.json())
    assert (result.text, result.usage.seconds) == ("a b c", 3)
    assert [each.token for each in result.logprobs] == [" a", " b", " c"]


@pytest.mark.parametrize(
    ("format", "content_type", "pattern"),
    [
        ("text", "text/plain", r"a --> <b>\n"),
        ("srt", "application/x-subrip", r"1\n00:00:00,\d{3} --> 00:00:0\d,\d{3}\na -> ＜b>\n\n"),
        ("VTT", "text/vtt", r"WEBVTT\n\n00:00:00\.\d{3} --> 00:00:0\d\.\d{3}\na --&gt; &lt;b&gt;\n\n"),
    ],
)
def test_each_text_format_has_its_own_body_and_type(fake, wav, format, content_type, pattern):
    reply = post(fake, wav, response_format=format, prompt="say:a --> <b>")
    assert reply.headers["content-type"] == f"{content_type}; charset=utf-8"
    assert re.fullmatch(pattern, reply.text)


def test_times_count_from_the_start_of_a_recording_with_long_pauses(fake, voice):
    sound = np.concatenate([samples.silence(20), voice, samples.silence(40), voice])
    result = fake.client.audio.transcriptions.create(
        model="whisper-1",
        file=samples.recording(sound),
        language="fr-CA",
        prompt="say:a b",
        response_format="verbose_json",
        timestamp_granularities=["word", "segment"],
    )
    TranscriptionVerbose.model_validate(result.to_dict())
    assert (result.text, result.language) == ("a b a b", "french")
    assert result.duration == pytest.approx(len(sound) / samples.RATE, abs=0.01)
    starts = [20, 60 + len(voice) / samples.RATE]
    assert [segment.start for segment in result.segments] == pytest.approx(starts, abs=0.6)
    assert [word.word for word in result.words] == ["a", "b", "a", "b"]
    assert [word.start for word in result.words[::2]] == pytest.approx(starts, abs=0.6)


def test_unbroken_speech_is_covered_from_end_to_end(fake, voice):
    sound = np.tile(np.concatenate([voice, samples.silence(0.3)]), 100)
    result = post(fake, samples.recording(sound), response_format="verbose_json").json()
    starts, ends = ([segment[key] for segment in result["segments"]] for key in ("start", "end"))
    assert [*starts, len(sound) / samples.RATE] == pytest.approx([0, *ends], abs=0.5)


def test_streamed_deltas_add_up_to_the_text(fake, wav):
    *deltas, done = map(TypeAdapter(TranscriptionStreamEvent).validate_python, events(post(fake, wav, stream="true")))
    assert [delta.delta for delta in deltas] == ["a", " b", " c"]
    assert (done.text, done.usage.output_tokens) == ("a b c", 3)


def test_a_translation_is_reported_as_english(fake, wav):
    reply = post(fake, wav, "/v1/audio/translations", response_format="verbose_json", language="de").json()
    assert (reply["task"], TranslationVerbose.model_validate(reply).language) == ("translate", "english")


def test_keywords_follow_the_prompt_and_one_candidate_language_is_used(fake, wav):
    result = post(fake, wav, **{"keywords[]": ["Oslo", "Bergen"], "languages[]": ["de"]}).json()
    assert (result["text"], result["languages"]) == ("a b c Oslo, Bergen", [{"code": "de"}])


def test_open_webui_sends_empty_fields_without_a_length_or_else_json(fake, wav):
    fields = {"model": "", "language": "", "temperature": "", "prompt": "say:hi"}
    form = fake.http.build_request("POST", TRANSCRIPTIONS, files={"file": ("a.mp3", wav)}, data=fields)
    body = form.read()
    pieces = (body[start : start + 999] for start in range(0, len(body), 999))
    chunked = fake.http.post(TRANSCRIPTIONS, content=pieces, headers={"content-type": form.headers["content-type"]})
    assert chunked.json()["text"] == "hi"
    audio = {"data": base64.b64encode(wav).decode(), "format": "mp3"}
    assert fake.http.post(TRANSCRIPTIONS, json={"prompt": "say:hi", "input_audio": audio}).json()["text"] == "hi"


@pytest.mark.parametrize("sound", [samples.silence(5), samples.hiss(5)], ids=["silence", "hiss"])
def test_no_speech_gives_no_words(fake, sound):
    assert post(fake, samples.recording(sound)).json()["text"] == ""
    assert [event["text"] for event in events(post(fake, samples.recording(sound), stream="true"))] == [""]


def test_a_recording_cut_short_gives_what_can_be_decoded(fake, wav):
    assert post(fake, wav[: len(wav) // 2]).json()["text"] == "a b c"


def test_a_large_upload_is_not_held_in_memory(fake, wav, tmp_path):
    post(fake, wav)
    api, path, sizes = psutil.Process(fake.process.pid), tmp_path / "large", []
    with path.open("wb") as file:
        file.write(wav + b"JUNK" + (100_000_000).to_bytes(4, "little"))
        file.truncate(file.tell() + 100_000_000)
    with path.open("rb") as file:
        form = fake.http.build_request("POST", TRANSCRIPTIONS, files={"file": file}, data={"prompt": "say:hi"})

        def measured():
            for piece in form.stream:
                sizes.append(api.memory_info().rss)
                yield piece

        reply = fake.http.post(TRANSCRIPTIONS, content=measured(), headers=form.headers)
    assert reply.json()["text"] == "hi"
    assert max(sizes) - sizes[0] < 30_000_000


@pytest.mark.parametrize(
    ("file", "cause"),
    [(b"", "empty"), (b"plain words", "not audio"), (b"#EXTM3U\n#EXTINF:1,\nconfig.toml\n", "not audio")],
)
def test_a_file_that_is_not_a_recording_is_refused(fake, file, cause):
    error = refusal(post(fake, file))
    assert error["param"] == "file"
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": "diarized_json"}, "response_format"),
        ({"known_speaker_names[]": "Ann"}, "known_speaker_names"),
        ({"num_speakers": "2"}, "num_speakers"),
        ({"num_speakers": "0", "response_format": "srt"}, "num_speakers"),
        ({"language": "xx"}, "language"),
        ({"language": "en", "languages[]": "de"}, "languages"),
        ({"temperature": "nan"}, "temperature"),
        ({"temperature": "warm"}, "temperature"),
        ({"stream": "true", "response_format": "srt"}, "stream"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        ({"include[]": "logprobs", "response_format": "text"}, "include"),
        ({"model": "fake-speech"}, "model"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(fake, wav, fields, param):
    assert refusal(post(fake, wav, **fields))["param"] == param


def test_a_broken_form_is_refused(fake, wav):
    assert refusal(fake.http.post(TRANSCRIPTIONS, files={"audio": wav}))["param"] == "file"
    assert refusal(fake.http.post(TRANSCRIPTIONS, files=[("file", wav), ("file", wav)]))["param"] == "file"
    assert refusal(fake.http.post(TRANSCRIPTIONS, json={}))["param"] == "input_audio"
    assert refusal(fake.http.post(TRANSCRIPTIONS, json={"input_audio": {"data": "!?"}}))["param"] == "input_audio"
    assert refusal(post(fake, wav, prompt="a" * 2**21))["code"] == "limit_exceeded"
    for content_type in ("audio/wav", "multipart/form-data", "multipart/form-data; boundary=x"):
        reply = fake.http.post(TRANSCRIPTIONS, content=wav, headers={"content-type": content_type})
        assert refusal(reply)["code"] == "invalid_form"


def test_a_recording_over_the_limit_is_refused(strict):
    assert "limit is 20 seconds" in refusal(post(strict, samples.recording(samples.silence(21))))["message"]


@pytest.mark.parametrize(
    ("path", "language", "advice"),
    [
        (TRANSCRIPTIONS, "de", "Use fake-ears."),
        (TRANSCRIPTIONS, "ja", "whisper-base knows 99 languages"),
        ("/v1/audio/translations", "", "not trained to translate. Use fake-ears."),
    ],
)
def test_what_a_model_cannot_do_is_refused_with_one_that_can(strict, wav, path, language, advice):
    assert advice in refusal(post(strict, wav, path, model="narrow", language=language))["message"]


def test_log_probabilities_are_refused_by_a_model_that_has_none(strict, wav):
    assert refusal(post(strict, wav, model="narrow", **{"include[]": "logprobs"}))["param"] == "include"
