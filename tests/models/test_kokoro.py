"""Kokoro on its real weights. The hub's voice files can be replaced by a folder in KOKORO_VOICES_DIR."""

import os
from difflib import SequenceMatcher

import numpy as np
import onnx
import onnxruntime
import pytest
import soxr
import torch

from benchmarks.kokoro import mel_distance_db, whole_decode
from gateway.broker.messages import Done, Speak
from gateway.engine.hub import locate
from gateway.engine.int8.convolution import Int8Conv1d, Int8Upsampling
from gateway.errors import SetupError
from gateway.media.pcm import OUTPUT_RATE
from gateway.models import kokoro
from gateway.models.kokoro.int8 import FourierConv
from gateway.models.kokoro.vocoder import FRAME_SAMPLES, SnakeAdaIN
from gateway.runners.base import ModelSpec
from gateway.runners.sentence.runner import Utterance
from tests.engine.tracing import assert_capturable, trace_replays
from tests.models.real import needs_real
from tests.models.test_piper import hear, pitch_hz, samples_of, speak
from tests.models.whisper_runs import run, run_together, text_of, whisper_of, words_of

SOURCE = "onnx-community/Kokoro-82M-v1.0-ONNX"
VOICES_DIR = os.environ.get("KOKORO_VOICES_DIR")
SENTENCE = "Please open the window, and then sit down."


def load(random_weights=None, voices_dir=VOICES_DIR, **options):
    return kokoro.load(ModelSpec("kokoro", SOURCE, "cpu", random_weights, {"voices_dir": voices_dir, **options}))


@pytest.fixture(scope="module")
def model():
    try:
        return load()
    except SetupError as error:
        if VOICES_DIR or "voices_dir" not in str(error):
            raise
        pytest.skip("needs Kokoro's voices, from the hub or in KOKORO_VOICES_DIR")


@pytest.fixture(scope="module")
def tiny():
    return load("tiny", max_batch=4)


def windows_of(model, text, voice="af_heart"):
    """The stream, and the raw samples of each of its windows."""
    synthesizer = model.synthesizer
    speaker = synthesizer.speaker(Speak(text, voice))
    stream = synthesizer.start(speaker, Utterance(speaker.phonemizer.phonemize(text).sentences, 1, 0))
    windows = []
    while (samples := synthesizer.step([stream])[stream]) is not None:
        windows += [samples] if len(samples) else []
    return stream, windows


def test_the_network_equals_the_published_graph(model):
    """The export has no noise, so its source's phases are rounding errors, and its own are fed to the vocoder."""
    graph = onnx.load(locate(SOURCE, ["onnx/model.onnx"], []) / "onnx/model.onnx")
    inner = ["/decoder/decoder/generator/m_source/l_tanh/Tanh_output_0", "/decoder/decoder/generator/Concat_3_output_0"]
    graph.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    synthesizer = load(precision="float32").synthesizer
    speaker = synthesizer.speaker(Speak("", "af_heart"))
    (ids,) = speaker.phonemizer.phonemize("Sit down.").sentences
    style = speaker.style(len(ids))[None]
    inputs = {"input_ids": np.array([ids]), "style": style.numpy(), "speed": np.ones(1, np.float32)}
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    expected, source, spectra = (torch.from_numpy(each)[0] for each in session.run(None, inputs))
    with torch.inference_mode():
        (plan,) = synthesizer.plan([ids], style, [1])
        own_source = synthesizer.vocoder.source(plan.pitch_hz, torch.zeros(len(expected)))
        samples = whole_decode(synthesizer.vocoder, plan.features, spectra, style)
        (rounded_plan,) = model.synthesizer.plan([ids], style, [1])
        rounded = whole_decode(model.synthesizer.vocoder, plan.features, spectra, style)
    assert mel_distance_db(expected.numpy(), rounded.numpy()) < 0.4
    assert (rounded_plan.durations - plan.durations).abs().sum() <= 2
    assert expected.std() > 0.01
    assert (own_source - source[:, 0]).std() < 0.05 * source.std()
    assert (samples - expected).std() < 0.01 * expected.std()


def test_windows_are_near_the_whole_sentence_and_their_joins_do_not_stand_out(model):
    stream, windows = windows_of(model, SENTENCE)
    joined = np.concatenate(windows)
    whole = whole_decode(model.synthesizer.vocoder, stream.features, stream.spectra, stream.styles).numpy()
    start = stream.stop * FRAME_SAMPLES - len(joined)
    assert len(windows) >= 4
    assert np.abs(whole[:start]).max() < 0.01 > np.abs(whole[start + len(joined) :]).max()
    whole = whole[start : start + len(joined)]
    assert mel_distance_db(whole, joined) < 4
    assert 20 * np.log10(joined.std() / whole.std()) == pytest.approx(0, abs=2.5)
    for join in np.cumsum([len(window) for window in windows[:-1]]):
        bends = np.abs(np.diff(joined[join - 200 : join + 200], 2))
        assert bends[197:201].max() <= np.delete(bends, range(197, 201)).max()


def test_a_voice_is_understood_and_its_word_times_are_where_whisper_hears_the_words(model):
    events = speak(model, SENTENCE, "am_michael")
    heard = hear(events, timestamps="word")
    assert words_of(text_of(heard)) == words_of(SENTENCE)
    heard_ends_s = [word.end_s for segment in heard[-2].segments for word in segment.words]
    assert events[0].word_ends_s == pytest.approx(heard_ends_s, abs=0.3)
    assert np.abs(samples_of(events)[: OUTPUT_RATE // 50]).max() > 0.005


def test_a_blend_is_pitched_between_its_voices_and_speed_changes_the_length(model):
    voices = ["am_michael", "am_michael(1)+af_heart(1)", "af_heart"]
    low, blended, high = (samples_of(speak(model, "Morning", voice)) for voice in voices)
    assert pitch_hz(low) < pitch_hz(blended) < pitch_hz(high)
    assert len(samples_of(speak(model, "Morning", "af_heart", speed=0.5))) > 1.5 * len(high)


def test_given_phonemes_replace_a_words_own(model):
    events = speak(model, "Monkeys like Xq.", "af_heart", phonemes={"Xq": "bənˈænəz"})
    assert words_of(text_of(hear(events))) == ["monkeys", "like", "bananas"]


def test_a_job_in_a_batch_equals_the_job_alone(tiny):
    texts = ["Go.", SENTENCE * 2, "Wait for me by the door."]
    tasks = [Speak(text, voice, seed=3) for text, voice in zip(texts, ["af_heart", "am_michael"] * 2, strict=False)]
    requests = [tiny.prepare(task, "") for task in tasks]
    together = {request: [] for request in requests}
    assert len(tiny.step(requests)) == 3
    while requests:
        for request, events in tiny.step(requests).items():
            together[request] += events
            if any(isinstance(event, Done) for event in events):
                requests.remove(request)
    for task, events in zip(tasks, together.values(), strict=True):
        batched, alone = samples_of(events), samples_of(run_together(tiny, [task])[0])
        assert alone.std() > 0.003
        assert (batched - alone).std() < 0.02 * alone.std()


def test_a_captured_vocoder_in_float16_says_the_same_and_reads_nothing_back(tiny, monkeypatch):
    model, task = load("tiny", max_batch=2), Speak(SENTENCE, "af_heart", seed=3)
    model.synthesizer.vocoder.use_float16()
    model.warm_up(capture=True)
    traces, expected = trace_replays(monkeypatch), samples_of(run_together(tiny, [task])[0])
    for _ in range(2):
        assert (samples_of(run_together(model, [task])[0]) - expected).std() < 0.02 * expected.std()
    assert_capturable(traces, stages=2)


def test_a_text_longer_than_the_network_reads_loses_no_word(tiny):
    events = speak(tiny, "internationalisation " * 30, "af_heart")
    assert events[-1].input_tokens > 510
    assert len(events[0].word_ends_s) == 30 and all(np.diff(events[0].word_ends_s) > 0)


def test_missing_or_damaged_voices_name_the_cause(tmp_path):
    with pytest.raises(SetupError, match="voices_dir"):
        load(voices_dir=str(tmp_path))
    (tmp_path / "af_heart.bin").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    with pytest.raises(SetupError, match=r"af_heart\.bin is not a Kokoro voice"):
        load(voices_dir=str(tmp_path))


@needs_real("kokoro")
@pytest.mark.parametrize(
    ("voice", "text"),
    [
        ("bf_emma", "The train to the north leaves at a quarter past nine."),
        ("ef_dora", "Buenos días, la mesa está lista para ustedes."),
        ("ff_siwis", "Bonjour, votre table est prête pour ce soir."),
        ("im_nicola", "Buongiorno, il vostro tavolo è pronto per questa sera."),
        ("pf_dora", "Bom dia, a sua mesa está pronta para esta noite."),
        ("jf_alpha", "今日はとても良い天気ですね。"),
        ("zf_xiaoxiao", "我很喜欢吃中国菜。"),
    ],
)
def test_each_language_is_understood(model, voice, text):
    listed = {each.name: each.language for each in model.info.voices}
    if voice not in listed:
        pytest.skip("needs the extra `cjk`")
    samples = soxr.resample(samples_of(speak(model, text, voice)), OUTPUT_RATE, 16000)
    heard = text_of(run(whisper_of("small"), samples, language=listed[voice]))
    assert SequenceMatcher(None, "".join(words_of(text)), "".join(words_of(heard))).ratio() > 0.85, heard


def assert_within_rounding(actual, expected):
    assert actual.shape == expected.shape and (actual - expected).std() < 0.015 * expected.std()


@pytest.mark.parametrize(("kernel", "dilation", "length"), [(7, 1, 1), (3, 3, 300), (11, 5, 141), (11, 1, 14)])
@torch.inference_mode()
def test_a_convolution_by_fourier_transform_equals_the_plain_one(kernel, dilation, length):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(32, 32, (1, kernel), padding=(0, kernel // 2 * dilation), dilation=(1, dilation))
    signal, affine, snake = torch.randn(2, 32, 1, length), torch.randn(2, 64, 1, 1), SnakeAdaIN(32)
    snake.alpha.uniform_(0.5, 9)
    assert_within_rounding(FourierConv(conv)(signal, snake, affine), conv(snake(signal, affine)))


@torch.inference_mode()
def test_the_other_int8_convolutions_equal_the_plain_ones():
    torch.manual_seed(0)
    conv, upsampling = torch.nn.Conv1d(7, 5, 3, padding=1), torch.nn.ConvTranspose2d(7, 5, (1, 12), (1, 6), (0, 3))
    signal = torch.randn(2, 7, 9)
    assert_within_rounding(Int8Conv1d(conv)(signal), conv(signal))
    assert_within_rounding(Int8Upsampling(upsampling)(signal[:, :, None]), upsampling(signal[:, :, None]))
