from itertools import islice

import numpy as np
import openai
import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import ParakeetFeatureExtractor, ParakeetForTDT

from gateway.engine.loader import Checkpoint, empty_model
from gateway.media.pcm import from_pcm16
from gateway.media.windows import speech_windows
from gateway.models import parakeet
from gateway.models.parakeet import network
from gateway.models.parakeet.config import random_config, random_pieces
from gateway.models.parakeet.keywords import Keywords
from gateway.runners.base import ModelSpec, TaskError
from gateway.runners.transcription.transcriber import TimedToken
from tests.engine.stand_in import stand_in_gpu
from tests.engine.tracing import assert_capturable, trace_replays
from tests.media import human
from tests.media.samples import RATE, hiss, read_audio, recording, short_commands, speech
from tests.models.real import needs_real
from tests.models.whisper_runs import run, run_together, task, text_of, tokens_of, words_of
from tests.realtime.phone import dial, quiet, voice
from tests.realtime.referee import of
from tests.servers import serve


def clip(seconds, **settings):
    """Noise that passes for speech, and differs from moment to moment."""
    samples = hiss(seconds, -20, seed=round(100 * seconds))
    swell = np.abs(np.sin(np.arange(len(samples)) / 900))
    return task(samples * swell, speech=b"\xff" * round(seconds / 0.032), **settings)


CLIPS = [clip(seconds, timestamps="word") for seconds in (3.0, 2.73, 0.4, 2.51, 7.0)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A folder in the published layout, and transformers' model of it."""
    folder, config = tmp_path_factory.mktemp("parakeet"), random_config("tiny")
    stock = empty_model(ParakeetForTDT, config)
    Checkpoint("", "tiny").load(stock, torch.device("cpu"), torch.float32)
    for layer in stock.encoder.layers:
        layer.conv.norm.running_mean.copy_(torch.linspace(-0.5, 0.5, config.encoder_config.hidden_size))
        layer.conv.norm.running_var.copy_(torch.linspace(0.5, 2, config.encoder_config.hidden_size))
    # Without these, every step would give the same token, and never a blank.
    stock.decoder.embedding.weight.mul_(20)
    stock.encoder_projector.bias.zero_()
    stock.encoder.subsampling.linear.weight.mul_(20)
    stock.joint.head.weight.sub_(stock.joint.head.weight.mean(1, keepdim=True))
    stock.joint.head.bias[config.blank_token_id] += 1
    stock.joint.head.bias[config.vocab_size] -= 0.5
    stock.generation_config.decoder_start_token_id = config.blank_token_id
    stock.generation_config.suppress_tokens = list(range(config.vocab_size, config.vocab_size + len(config.durations)))
    stock.save_pretrained(folder)
    ParakeetFeatureExtractor(128).save_pretrained(folder)
    pieces = {piece.decode().replace(" ", "▁"): number for number, piece in random_pieces(config).items()}
    Tokenizer(models.BPE(pieces, [])).save(str(folder / "tokenizer.json"))
    return folder, stock


def load(checkpoint, precision="float32"):
    options = {"precision": precision, "fallback": False, "max_jobs": 5}
    return parakeet.load(ModelSpec("parakeet", str(checkpoint[0]), options=options))


def generated(stock, each):
    """transformers' tokens, and the time of each."""
    inputs = ParakeetFeatureExtractor(128)(from_pcm16(each.pcm), sampling_rate=RATE, return_tensors="pt")
    output = stock.generate(**inputs, max_new_tokens=1000)
    frames = output.durations[0].cumsum(0)[:-1]
    is_token = output.sequences[0, 1:] != stock.config.blank_token_id
    assert len(is_token) < 20 or (not is_token.all() and len(output.sequences.unique()) > 4)
    return output.sequences[0, 1:][is_token].tolist(), (0.08 * frames[is_token]).tolist()


def test_clips_in_one_batch_have_the_tokens_and_times_of_transformers(checkpoint, monkeypatch):
    model, sizes, encode = load(checkpoint), [], network.Encoder.__call__
    monkeypatch.setattr(network.Encoder, "__call__", lambda self, mels: sizes.append(len(mels)) or encode(self, mels))
    for each, events in zip(CLIPS, run_together(model, CLIPS, all_prepared=True), strict=True):
        tokens, starts_s = generated(checkpoint[1], each)
        assert tokens_of(events) == tokens
        words = [word for segment in events[-2].segments for word in segment.words]
        assert [word.start_s for word in words] == pytest.approx(starts_s, abs=0.03)
    assert sorted(sizes) == [1, 1, 3]


def test_the_comparison_fails_without_the_relative_positions(checkpoint):
    model = load(checkpoint)
    for layer in model.transcriber._encoder._layers:
        layer._position_keys = layer._position_keys.flip(2)
    assert tokens_of(run_together(model, CLIPS[-1:])[0]) != generated(checkpoint[1], CLIPS[-1])[0]


def test_int8_stays_near_float32(checkpoint):
    mel, encoded = torch.randn(128, 300, generator=torch.Generator().manual_seed(0)), []
    for precision in ("float32", "int8"):
        with pytest.raises(StopIteration) as end, torch.inference_mode():
            work = load(checkpoint, precision).transcriber.encode([mel])
            while True:
                next(work)
        encoded += end.value.value
    assert (encoded[0] - encoded[1]).abs().max() < 0.1 * encoded[0].std()


def test_a_captured_step_is_the_same_and_reads_nothing_back(checkpoint, monkeypatch):
    model = load(checkpoint)
    expected = list(map(tokens_of, run_together(model, CLIPS, steps_apart=3)))
    model.warm_up(capture=True)
    traces = trace_replays(monkeypatch)
    assert list(map(tokens_of, run_together(model, CLIPS, steps_apart=3))) == expected
    assert_capturable(traces, stages=2)


def test_nothing_mixes_devices_or_types():
    with stand_in_gpu():
        model = parakeet.load(ModelSpec("", "", "meta", "tiny", {"precision": "bfloat16", "max_jobs": 2}))
        model.warm_up(capture=True)
        assert len(run_together(model, CLIPS[1:3], all_prepared=True)) == 2


@pytest.mark.gpu
def test_a_gpu_gives_the_tokens_of_a_cpu(checkpoint):
    spec = ModelSpec("parakeet", str(checkpoint[0]), "cuda", options={"precision": "float32", "fallback": False})
    for each, events in zip(CLIPS, run_together(parakeet.load(spec), CLIPS, all_prepared=True), strict=True):
        assert tokens_of(events) == generated(checkpoint[1], each)[0]


def test_full_size_has_the_published_number_of_parameters():
    with torch.device("meta"):
        assert ParakeetForTDT(random_config("full")).num_parameters() == 627_008_134


def test_it_knows_25_languages_and_does_not_translate(checkpoint):
    model = load(checkpoint)
    assert (len(model.info.languages), model.info.translates) == (25, False)
    for settings, param in [({"language": "ja"}, "language"), ({"translate": True}, "model")]:
        with pytest.raises(TaskError) as refusal:
            model.prepare(clip(1, **settings), "")
        assert refusal.value.param == param


def tokens(*pieces):
    """Each is a text and its log-probability."""
    return [TimedToken(0, text.encode(), logprob) for text, logprob in pieces]


@pytest.mark.parametrize(
    ("biased", "expected"),
    [
        (tokens((" Ask", 0), (" val", -3), ("key", -2), (".", 0)), " Ask ValKey."),
        (tokens((" Ask", 0), (" val", -9), ("key", -9), (".", 0)), " Ask Falky."),
        (tokens((" Ask", 0), (" val", -2), ("e", 0), (".", 0)), " Ask Falky."),
    ],
    ids=["it fits", "it does not fit the sound", "it was only begun"],
)
def test_only_a_whole_keyword_that_fits_the_sound_replaces_a_word(biased, expected):
    plain = tokens((" Ask", 0), (" Fal", -1), ("ky", 0), (".", 0))
    assert b"".join(each.piece for each in Keywords(["ValKey", " "]).carried_over(plain, biased)).decode() == expected


def test_keywords_steer_the_decoder_and_those_that_it_cannot_write_change_nothing(checkpoint):
    model = load(checkpoint)
    every_other = [piece.decode() for piece in random_pieces(checkpoint[1].config).values()][::2]
    tasks = [clip(3.0, keywords=keywords) for keywords in ([], ["Kubernetes"], every_other)]
    plain, unrelated, steered = (text_of(events).split() for events in run_together(model, tasks))
    assert unrelated == plain != steered
    assert set(steered) - set(plain) <= {word.strip() for word in every_other}


@pytest.fixture(scope="module")
def real():
    return parakeet.load(ModelSpec("parakeet", "nvidia/parakeet-tdt-0.6b-v3"))


@needs_real("parakeet")
def test_real_weights_add_no_word_to_a_short_command(real, jfk):
    example = read_audio((jfk.parent / "recordings/short-command.mp3").read_bytes())
    assert text_of(run(real, example)) == " The lights are off."
    windows = [(next(speech_windows([samples])), text) for samples, text in short_commands()]
    heard = [(words_of(text), words_of(text_of(run(real, window.samples)))) for window, text in windows]
    assert all(found for _, found in heard)
    # The voice itself mumbles on after two of them.
    assert sum(len(found) > len(said) for said, found in heard) <= 2


@needs_real("parakeet")
def test_real_weights_find_keywords_and_only_where_they_are_said(real):
    names = "Siobhan Nguyen Kubernetes Xiaomi Okonkwo Tchaikovsky Saoirse Przemysl Anthropic Grafana Litestar Valkey"
    names = [*names.split(), "Kokoro", "Oaxaca", "Zyrtec", "Keflavik", "Niamh", "Deepgram"]
    forms = {"john": "Please tell me more about {} today.", "ljspeech": "I think that {} is the answer."}
    clips = [(name, np.pad(speech(forms[voice].format(name), voice), 4000)) for name in names for voice in forms]
    plain, biased = (
        sum(name.lower() in words_of(text_of(run(real, samples, keywords=keywords))) for name, samples in clips)
        for keywords in ([], names)
    )
    assert biased >= plain + 10
    like_the_prompts = ["Conrad", "Presley", "Pounder", "Massage", "Mailbag", "Plesk", "Entra", "Extensia", "Volumio"]
    for samples, _ in islice((each for each in human.sentences("en") if len(each[0]) < 5 * RATE), 40):
        assert text_of(run(real, samples, keywords=names + like_the_prompts)) == text_of(run(real, samples))


@needs_real("parakeet")
def test_real_weights_write_down_recordings_and_calls(jfk):
    with serve("--model", "parakeet", "fake-chat", "fake-speech", config=_FAKE_PARTS) as server:
        create = server.client.audio.transcriptions.create
        result = create(model="parakeet", file=jfk, response_format="verbose_json", timestamp_granularities=["word"])
        assert result.text.startswith("And so, my fellow Americans, ask not what your country can do for you")
        assert (result.words[4].word, result.words[4].start) == ("Americans,", pytest.approx(1.7, abs=0.3))
        with pytest.raises(openai.BadRequestError, match="whisper-base knows 99 languages"):
            create(model="parakeet", file=jfk, language="ja")
        # transformers writes the same Italian, with 8 of 70 words unlike the published script.
        for language, most in (("en", 0.1), ("it", 0.12), ("ru", 0.1)):
            samples, said = human.monologue(language, 20)
            errors, count = human.word_errors(said, create(model="parakeet", file=recording(samples)).text, language)
            assert errors < most * count
        samples, turns = human.conversation(["en", "fr", "it"], 8)
        segments = create(model="parakeet", file=recording(samples), response_format="diarized_json").segments
        assert human.share_right([(each.speaker, each.start, each.end) for each in segments], turns) >= 0.9
        with dial(server) as phone:
            phone.play(voice() + quiet(0.8))
            reply = phone.until("response.done")
    assert "france" in words_of(of(reply, "audio_transcript.done")[0]["transcript"])


_FAKE_PARTS = """
models.fake-speech = { family = "tests.fakes", task = "speech" }
models.fake-chat = { family = "tests.fakes", task = "chat" }
"""
