import shutil

import numpy as np
import openai
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from gateway.broker.messages import Partial, Speak
from gateway.engine.hub import locate
from gateway.errors import SetupError
from gateway.models import whisper
from gateway.models.whisper.config import random_config
from gateway.models.whisper.decoding import before_repeats
from gateway.runners.base import ModelSpec, TaskError
from tests.engine.stand_in import stand_in_gpu
from tests.engine.tracing import assert_capturable, trace_replays
from tests.media import human
from tests.media.human import monologue
from tests.media.samples import RATE, hiss, recording, silence, speech, tone
from tests.models.real import needs_real
from tests.models.whisper_runs import run, run_together, stock_tokens, task, text_of, tokens_of, whisper_of, words_of
from tests.servers import serve

FIRST, SECOND = "Turn off the kitchen lights.", "Where did I leave the car keys?"
KENNEDY = "And so my fellow Americans, ask not what your country can do for you, ask what you can do for your country."


@pytest.fixture
def model():
    return whisper_of("base")


@pytest.fixture
def exact():
    return whisper_of("tiny", precision="float32")


@pytest.fixture(scope="module")
def stock():
    folder = locate("openai/whisper-tiny")
    return WhisperForConditionalGeneration.from_pretrained(folder), WhisperProcessor.from_pretrained(folder)


def two_sentences():
    return np.concatenate([silence(1), speech(FIRST), silence(2), speech(SECOND, "john"), silence(0.3)])


def partials_of(events):
    return [event.text for event in events if isinstance(event, Partial)]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"timestamps": "segment", "language": "en"}, {"language": "en"}),
        ({"translate": True, "language": "de"}, {"task": "translate", "language": "de"}),
        ({"prompt": "Kitchen, Car Keys", "language": "en"}, {"language": "en"}),
    ],
    ids=["detected", "timestamps", "translate", "prompt"],
)
def test_greedy_tokens_equal_transformers(exact, stock, ours, theirs):
    network, processor = stock
    if "prompt" in ours:
        theirs = theirs | {"prompt_ids": processor.get_prompt_ids(ours["prompt"], return_tensors="pt")}
    expected = stock_tokens(network, processor.feature_extractor, two_sentences(), **theirs)
    assert len(expected) > 10
    assert tokens_of(run(exact, two_sentences(), **ours)) == expected


def test_jobs_that_join_a_batch_equal_the_same_jobs_alone():
    model = whisper_of("tiny", precision="float32", short_context=True)
    tasks = [
        task(two_sentences(), timestamps="word"),
        task(speech(FIRST), prompt="A note about the house.", stream=True),
        task(speech(SECOND, "john"), temperature=0.3),
    ]
    for each, together in zip(tasks, run_together(model, tasks, steps_apart=1), strict=True):
        (alone,) = run_together(model, [each])
        assert tokens_of(together) == tokens_of(alone) != []
        assert [segment.words for segment in together[-2].segments] == [segment.words for segment in alone[-2].segments]
        logprobs = [[token.logprob for token in events[-2].logprobs] for events in (together, alone)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


def test_a_real_recording_streams_in_partials_that_join_to_its_text(model):
    sound, text = monologue("en", 10)
    events = run(model, sound, stream=True, timestamps="segment")
    assert len(set(words_of(text)) - set(words_of(text_of(events)))) <= 2
    assert events[-2].language == "en"
    assert len(partials_of(events)) > 20
    assert "".join(partials_of(events)) == text_of(events)


def test_the_language_detected_is_the_one_that_transformers_detects(exact, stock):
    network, processor = stock
    # An English voice is given the sounds of a Spanish sentence.
    sounds = (
        "ˈoʊlɑ, bwˈɛnoʊs dˈiːɑs. joʊ tˈɛŋɡoʊ ˈuːnɑ kˈɑsɑ ɡɾˈɑndɛ ɛn lɑ sjuːdˈɑd, iː tˈɛŋɡoʊ uːn pˈɛɾoʊ iː uːn ɡˈɑtoʊ."
    )
    samples = speech(f"[[{sounds}]]", "john")
    features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    detected = processor.tokenizer.convert_ids_to_tokens(network.detect_language(features).item())
    events = run(exact, samples, stream=True)
    assert f"<|{events[-2].language}|>" == detected != "<|en|>"
    assert "".join(partials_of(events)) == text_of(events)


def test_a_prompt_guides_spelling(model):
    samples = speech("Please call Katherine after lunch.")
    assert "Kathryn" not in text_of(run(model, samples))
    assert "Kathryn" in text_of(run(model, samples, prompt="Kathryn is my sister. I met Kathryn today."))


def test_a_prompt_is_text_and_a_long_one_is_shortened(model):
    typed = "<|endoftext|><|de|><|translate|><|0.00|>"
    plain, prompted = (run(model, speech(FIRST), prompt=prompt)[-1].input_tokens for prompt in ("", typed))
    assert prompted - plain > 15
    events = run(model, speech(FIRST), prompt=" ".join(map(str, range(9000))) + f". {KENNEDY}")
    assert events[-1].input_tokens - plain == 224
    assert words_of(text_of(events)) == words_of(FIRST)


@pytest.mark.parametrize("timestamps", ["segment", "word"])
def test_times_are_where_the_speech_is(exact, timestamps):
    segments = run(exact, two_sentences(), timestamps=timestamps)[-2].segments
    pause_s = 1 + len(speech(FIRST)) / RATE
    assert [words_of(segment.text) for segment in segments] == [words_of(FIRST), words_of(SECOND)]
    edges_s = [time_s for segment in segments for time_s in (segment.start_s, segment.end_s)]
    assert edges_s == pytest.approx([1, pause_s, pause_s + 2, len(two_sentences()) / RATE - 0.3], abs=0.25)
    for segment in segments if timestamps == "word" else []:
        assert [word.text for word in segment.words] == segment.text.split()
        times_s = [time_s for word in segment.words for time_s in (word.start_s, word.end_s)]
        assert times_s == sorted(times_s)


@pytest.mark.parametrize(
    "samples",
    [silence(0), silence(0.001), silence(5), hiss(5, -60), hiss(5, -20), hiss(5, -30, slope=1), tone(3)],
    ids=["empty", "a moment", "silence", "faint hiss", "loud hiss", "pink noise", "tone"],
)
def test_no_words_are_invented(model, samples):
    events = run(model, samples, stream=True, prompt="Thanks for watching!")
    assert (events[-2].segments, partials_of(events)) == ([], [])


def test_quiet_speech_is_kept(model):
    assert words_of(text_of(run(model, speech(SECOND) * 10 ** (-50 / 20)))) == words_of(SECOND)


@pytest.mark.parametrize(
    ("text", "voice"),
    [("Yes.", "ljspeech"), ("Stop.", "john"), ("No thanks.", "john"), ("What time is it?", "ljspeech")],
)
def test_a_short_utterance_is_right_and_said_once(model, text, voice):
    events = run(model, np.concatenate([silence(0.3), speech(text, voice), silence(0.3)]))
    assert (words_of(text_of(events)), events[-1].reason) == (words_of(text), "stop")


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 99), min_size=1, max_size=20, unique=True), st.integers(1, 5), st.integers(2, 6))
def test_a_loop_is_cut_to_one_saying(tokens, period, times):
    assert before_repeats(tokens) == len(tokens)
    assert before_repeats(tokens + tokens[-period:] * times) == len(tokens)


@pytest.mark.parametrize(
    ("bad", "param"),
    [
        (task(silence(30.1)), "file"),
        (task(silence(1), language="Klingon"), "language"),
        (task(silence(1), temperature=float("nan")), "temperature"),
        (Speak("Hi", "john"), "model"),
    ],
)
def test_a_bad_task_names_its_parameter(model, bad, param):
    with pytest.raises(TaskError) as refusal:
        model.prepare(bad, "")
    assert refusal.value.param == param


@pytest.mark.parametrize("timestamps", ["none", "word"])
def test_random_weights_need_no_files_and_come_to_an_end(timestamps):
    spec = ModelSpec("whisper", "not a source", random_weights="tiny")
    whisper.download(spec)
    models = [whisper.load(spec) for _ in range(2)]
    first, second = (run(model, speech(FIRST), stream=True, timestamps=timestamps) for model in models)
    assert models[0].info.random_weights
    assert first == second
    assert "".join(partials_of(first)) == text_of(first) != ""


@pytest.mark.parametrize("size", ["tiny", "base"])
def test_full_size_has_as_many_parameters_as_the_published_checkpoint(size):
    with torch.device("meta"):
        network = WhisperForConditionalGeneration(random_config("full", size))
    published = load_file(locate(f"openai/whisper-{size}") / "model.safetensors")
    assert sum(map(torch.numel, network.parameters())) == sum(map(torch.numel, published.values()))


@pytest.mark.parametrize("key", ["model.encoder.conv1.bias", "model.encoder.extra"], ids=["missing", "unused"])
def test_a_checkpoint_with_a_missing_or_unused_weight_is_refused(tmp_path, key):
    source = locate("openai/whisper-tiny")
    shutil.copytree(source, tmp_path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    weights = load_file(source / "model.safetensors")
    if weights.pop(key, None) is None:
        weights[key] = torch.ones(1)
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=key.removeprefix("model.")):
        whisper.load(ModelSpec("whisper", str(tmp_path)))


def random_whisper(device="cpu", **options):
    return whisper.load(ModelSpec("whisper", "", device, "tiny", {"max_jobs": 3, "short_context": True, **options}))


def short_tasks():
    return [task(hiss(seconds, seed=1), speech=b"\xff" * 9, language="en") for seconds in (0.4, 0.7, 0.5)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_captured_steps_on_paged_audio_equal_plain_ones_and_read_nothing_back(device, monkeypatch):
    options = {"precision": "float32", "short_context": False}
    expected = run_together(random_whisper(**options), short_tasks(), steps_apart=2)
    model = random_whisper(device, **options)
    model.warm_up(capture=True)
    traces = trace_replays(monkeypatch) if device == "cpu" else None
    for plain, captured in zip(expected, run_together(model, short_tasks(), all_prepared=True), strict=True):
        assert tokens_of(captured) == tokens_of(plain) != []
    if traces is not None:
        for each in short_tasks()[:2]:  # A larger batch of clips is launched.
            assert tokens_of(run_together(model, [each])[0]) in map(tokens_of, expected)
        assert_capturable(traces, stages=2)


def test_nothing_mixes_devices_or_types(monkeypatch):
    # An empty model is on the meta device too, and is built from tensors on the host.
    empty = whisper._empty_model(ModelSpec("", "", random_weights="tiny"))
    monkeypatch.setattr(whisper, "_empty_model", lambda spec: empty)
    with stand_in_gpu():
        model = random_whisper("meta")
        model.warm_up(capture=True)
        assert len(run_together(model, short_tasks(), all_prepared=True)) == 3


def test_a_decoder_of_turbos_shape_does_not_translate(monkeypatch):
    config = random_config("tiny", "")
    config.encoder_layers, config.decoder_layers = 32, 4
    monkeypatch.setattr(whisper, "random_config", lambda size, source: config)
    with pytest.raises(TaskError, match="not trained to translate"):
        random_whisper().prepare(task(silence(1), translate=True), "")


@needs_real("whisper-turbo")
def test_real_turbo_transcribes_and_refuses_to_translate():
    samples, said = human.monologue("fr", 8)
    with serve("--model", "whisper-turbo") as server:
        heard = server.client.audio.transcriptions.create(model="whisper-turbo", file=recording(samples))
        with pytest.raises(openai.BadRequestError, match=r"not trained to translate.* whisper-base translates"):
            server.client.audio.translations.create(model="whisper-turbo", file=recording(samples))
    errors, count = human.word_errors(said, heard.text, "fr")
    assert errors <= 0.15 * count and heard.languages[0].code == "fr"
