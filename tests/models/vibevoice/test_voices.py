import wave
from dataclasses import replace

import numpy as np
import pytest

from gateway.broker.messages import Speak, Voice
from gateway.errors import SetupError
from gateway.media.pcm import OUTPUT_RATE
from gateway.models import piper, vibevoice
from gateway.models.vibevoice import voices
from gateway.runners.base import ModelSpec
from tests.models.vibevoice.runs import load_tiny, sample, say


def write_wav(path, pcm):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, OUTPUT_RATE, 0, "NONE", ""))
        file.writeframes(pcm)
    return str(path)


def pitch_hz(samples):
    windows = samples[: len(samples) // 1024 * 1024].reshape(-1, 1024)
    loud = windows[windows.std(1) > samples.std()]
    similarity = np.fft.irfft(abs(np.fft.rfft(loud, 2048)) ** 2)
    return OUTPUT_RATE / np.median(60 + similarity[:, 60:400].argmax(1))


def test_the_stock_voices_differ_and_are_the_same_each_time(monkeypatch):
    monkeypatch.setattr(voices, "_PASSAGE", "We were all alone in the room.")
    # Cori is made as the others are, and takes longer than all of them together.
    monkeypatch.setattr(voices, "_STOCK", {name: each for name, each in voices._STOCK.items() if name != "cori"})
    readers = piper.load(replace(voices.PIPER, options={}))
    monkeypatch.setattr(piper, "load", lambda _: readers)
    first, second = ({each.voice.name: each.samples for each in voices.stock_recordings(None)} for _ in range(2))
    assert all(np.array_equal(first[name], second[name]) for name in first)
    assert pitch_hz(first["john-low"]) < 0.93 * pitch_hz(first["john"]) < 150 < pitch_hz(first["ljspeech"])


def test_random_weights_have_the_stock_voices_without_a_download(monkeypatch):
    monkeypatch.setattr(piper, "find_voices", None)
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    vibevoice.download(ModelSpec("vibevoice", "microsoft/VibeVoice-1.5B", random_weights="tiny"))
    assert [(each.gender, each.language) for each in load_tiny().info.voices] == [("female", "en"), ("male", "en")] * 2


def test_an_operators_file_sounds_as_the_same_recording_sent_with_a_task(transformers_folder, tmp_path):
    file = write_wav(tmp_path / "anna.wav", sample(1).pcm)
    options = {"stock_voices": False, "voices": {"anna": {"file": file, "gender": "female", "language": "zh"}}}
    model = vibevoice.load(ModelSpec("mine", str(transformers_folder), options=options))
    assert (model.info.voices, model.info.random_weights) == ([Voice("anna", "zh", "female")], False)
    assert say(model, Speak("Hi.", "anna")).sounds_like(say(model, Speak("Hi.", "", cast=[sample(1)]), tenant="other"))


@pytest.mark.parametrize(
    ("pcm", "cause"),
    [(None, "No such file"), (bytes(96_000), "silent"), (b"\1\2" * 99, "0.0 s")],
    ids=["missing", "silent", "short"],
)
def test_an_unusable_file_stops_the_start(tmp_path, pcm, cause):
    if pcm:
        write_wav(tmp_path / "anna.wav", pcm)
    with pytest.raises(SetupError, match=f"anna.wav as the voice 'anna'.*{cause}"):
        load_tiny(voices={"anna": str(tmp_path / "anna.wav")})


def test_a_model_without_any_voice_does_not_start():
    with pytest.raises(SetupError, match="has no voices"):
        load_tiny(stock_voices=False)
