import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st
from piper import PiperVoice

from gateway.broker.messages import Audio, Speak, Transcribe
from gateway.config import Config
from gateway.errors import SetupError
from gateway.media.pcm import OUTPUT_RATE, from_pcm16
from gateway.models import piper
from gateway.models.piper.config import find_voices
from gateway.models.piper.synthesizer import VoiceFile
from gateway.runners.base import ModelSpec, TaskError
from gateway.runners.sentence.postprocess import Postprocessor
from gateway.runners.sentence.runner import Utterance
from gateway.workers.loader import model_loaders
from tests.models.whisper_runs import run, run_together, text_of, whisper_of, words_of

SENTENCE = "Please open the window, and then sit down."


def spec(source="rhasspy/piper-voices", **voices):
    return ModelSpec("piper", str(source), options={"voices": voices})


@pytest.fixture(scope="module")
def model():
    return piper.load(spec(cori={"model": "en_GB-cori-high", "gender": "female"}))


@pytest.fixture(scope="module")
def john():
    return Path(find_voices(spec())["john"].model)


@pytest.fixture(scope="module")
def file(john):
    return VoiceFile(john)


def speak(model, text, voice="ljspeech", **options):
    return run_together(model, [Speak(text, voice, **options)])[0]


def samples_of(events):
    return from_pcm16(b"".join(event.pcm for event in events if isinstance(event, Audio)))


def hear(events, **options):
    return run(whisper_of("base"), soxr.resample(samples_of(events), OUTPUT_RATE, 16000), language="en", **options)


def pitch_hz(samples):
    frames = samples[: len(samples) // 1024 * 1024].reshape(-1, 1024)
    loud = frames[frames.std(1) > np.median(frames.std(1))]
    return OUTPUT_RATE / np.median([60 + np.correlate(frame, frame, "full")[1083:1400].argmax() for frame in loud])


@pytest.mark.parametrize("seed", range(8))
def test_the_opening_pause_never_fills_the_first_window(model, seed):
    request = model.prepare(Speak("Sure, I can help with that.", "john", seed=seed), "")
    assert len(samples_of(model.step([request])[request])) > 0.1 * OUTPUT_RATE


@pytest.mark.parametrize(("voice", "gender"), [("ljspeech", "female"), ("john", "male"), ("cori", "female")])
def test_each_voice_is_understood_and_its_word_times_are_where_whisper_hears_the_words(model, voice, gender):
    events = speak(model, SENTENCE, voice)
    heard = hear(events, timestamps="word")
    assert words_of(text_of(heard)) == words_of(SENTENCE)
    heard_ends_s = [word.end_s for segment in heard[-2].segments for word in segment.words]
    assert events[0].word_ends_s == pytest.approx(heard_ends_s, abs=0.35)
    assert not any(event.word_ends_s for event in events[1:-1])
    assert {each.name: each.gender for each in model.info.voices}[voice] == gender
    assert (pitch_hz(samples_of(events)) > 160) == (gender == "female")
    assert 0.05 < samples_of(events).std() < 0.15


def test_streamed_samples_equal_those_of_the_uncut_graph(john, file, monkeypatch):
    monkeypatch.setattr(file.config, "noise_scale", 0)
    monkeypatch.setattr(file.config, "noise_w_scale", 0)
    stock = PiperVoice.load(john)
    stock.config = file.config
    (ids,) = file.phonemizer.phonemize(SENTENCE).sentences
    assert ids == stock.phonemes_to_ids([*". ", *stock.phonemize(SENTENCE)[0]])
    whole = stock.phoneme_ids_to_audio(ids)
    pieces = list(file.vits.speak(Utterance([ids], 1, 0), None))
    assert len(pieces) > 2 and whole.std() > 0.01
    np.testing.assert_allclose(np.concatenate(pieces), whole, atol=1e-3)


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.tuples(st.sampled_from([0, 0.001, 0.3, 2]), st.integers(1, 900)), min_size=1), st.integers(50, 2000))
def test_finishing_does_not_depend_on_the_pieces_and_never_clips(spans, size):
    signal = np.concatenate([level * np.cos(np.arange(length, dtype=np.float32) / 9) for level, length in spans])

    def finish(size):
        finisher = Postprocessor(22050, 1.5)
        pushed = [finisher.push(signal[start : start + size]) for start in range(0, len(signal), size)]
        return np.concatenate([*pushed, finisher.flush()])

    whole = finish(len(signal))
    np.testing.assert_allclose(finish(size), whole, atol=1e-5)
    assert np.abs(whole).max(initial=0) < 1


@pytest.mark.parametrize("voice", ["ljspeech", "john"])
def test_pieces_start_at_once_and_join_without_a_click(model, voice):
    for text in ("Take", "that,", "Ash."):
        samples = samples_of(speak(model, text, voice))
        assert np.abs(samples[[0, 1, -2, -1]]).max() < 0.002
        assert np.abs(samples[: OUTPUT_RATE // 50]).max() > 0.005


def test_speed_scales_the_length_and_the_word_times_but_not_the_pitch(model):
    spoken = {speed: speak(model, "Roll the barrel over.", speed=speed) for speed in (0.25, 1, 2, 4)}
    usual = samples_of(spoken[1])
    for speed, events in spoken.items():
        assert len(samples_of(events)) * speed == pytest.approx(len(usual), rel=0.15)
        assert np.multiply(events[0].word_ends_s, speed) == pytest.approx(spoken[1][0].word_ends_s, abs=0.15)
        assert pitch_hz(samples_of(events)) == pytest.approx(pitch_hz(usual), rel=0.2)


def test_a_seed_gives_the_same_audio_alone_and_among_other_jobs(model):
    tasks = [Speak("Good morning to you.", "john", seed=seed) for seed in (7, -(2**63), 7)]
    first, other, again = run_together(model, tasks)
    assert first == again == speak(model, tasks[0].text, "john", seed=7) != other


def test_double_brackets_are_text_and_not_phonemes(model):
    assert words_of(text_of(hear(speak(model, "Open the [[garden]] door [[[now]]].")))) == words_of(
        "Open the garden door now"
    )


@pytest.mark.parametrize("text", ["", " ", "...", "?! ,", "\x00\ud800", "\u200b"])
def test_unspeakable_text_is_a_short_silence(model, text):
    events = speak(model, text)
    assert 0 < len(samples_of(events)) <= OUTPUT_RATE // 2
    assert not samples_of(events).any()
    assert (len(events[0].word_ends_s), events[-1].reason) == (len(text.split()), "stop")


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.sampled_from([*" .,!\n\x01[]-你🙂", "of the ", "1984", "[[a]]", "x" * 90]) | st.text(max_size=3)))
def test_every_word_of_any_text_ends_in_order(file, fragments):
    text = "".join(fragments[:12])
    script = file.phonemizer.phonemize(text)
    assert len(script.word_ends) == len(text.split()) or script.count > 2000
    assert script.word_ends == sorted(script.word_ends)
    assert max(script.word_ends, default=0) <= sum(map(len, script.sentences))


def test_text_without_punctuation_is_encoded_in_short_sentences_and_loses_nothing(file):
    one, many = (file.phonemizer.phonemize("apple river " * count) for count in (1, 200))
    assert max(map(len, many.sentences)) < 510
    assert many.count >= 200 * one.count


@pytest.mark.parametrize(
    ("task", "param"),
    [
        (Speak("Hi", "nobody"), "voice"),
        (Speak("Hi", "john", speed=0.2), "speed"),
        (Speak("Hi", "john", speed=float("nan")), "speed"),
        (Transcribe(b""), "model"),
    ],
)
def test_a_bad_task_names_its_parameter(model, task, param):
    with pytest.raises(TaskError) as refusal:
        model.prepare(task, "")
    assert refusal.value.param == param


@pytest.fixture
def drone(john, tmp_path):
    """A voice whose graph is not laid out as Piper's are, and which hums for a minute whatever it is given."""
    graph = """<ir_version: 8, opset_import: ["" : 15]>
        drone (int64[1, N] input, int64[1] input_lengths, float[3] scales) => (float[M] output)
        <float start = {0}, float stop = {132300}, float step = {0.1}> {
            phases = Range(start, stop, step)
            output = Sin(phases)
        }"""
    path = tmp_path / "drone.onnx"
    onnx.save(onnx.parser.parse_model(graph), path)
    shutil.copy(f"{john}.json", f"{path}.json")
    return path


def test_a_voice_loads_from_a_file_and_is_cut_if_it_never_stops(drone):
    model = piper.load(spec(drone.parent, mine=str(drone)))
    events = speak(model, "Hi", "mine")
    assert [voice.name for voice in model.info.voices] == ["mine"]
    assert events[-1].reason == "length"
    assert 1 < len(samples_of(events)) / OUTPUT_RATE < 5


def test_a_voice_that_cannot_load_is_a_setup_error_that_names_the_cause(drone):
    def refused(cause, voice):
        with pytest.raises(SetupError, match=re.escape(cause)):
            piper.load(spec(drone.parent, mine=voice))

    refused("absent.onnx", "absent")
    refused("no speaker 'anna'", {"model": "drone", "speaker": "anna"})
    refused("`pitch`", {"model": "drone", "pitch": 2})
    for content in (b"not a graph", b""):
        drone.write_bytes(content)
        refused("not a Piper voice", "drone")


@pytest.mark.parametrize("action", [piper.download, piper.load])
def test_random_weights_are_refused_before_anything_is_looked_for(action):
    with pytest.raises(SetupError, match="cannot have random weights"):
        action(ModelSpec("piper", "not a source", random_weights="tiny"))


def test_a_published_voices_name_is_a_model_with_that_voice():
    (loader,) = model_loaders(["en_GB-cori-high"], Config())
    loader.download()
    assert list(find_voices(ModelSpec("cori", loader.common.source, options=loader.options))) == ["cori"]
