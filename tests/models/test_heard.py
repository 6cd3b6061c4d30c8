"""What listeners hear of the starter voice. wav2vec2 writes words and never digits, so it shows a misreading."""

from difflib import SequenceMatcher

import pytest
import soxr

from gateway.media.pcm import OUTPUT_RATE, from_pcm16
from tests.api.calls import pcm_of
from tests.models.real import needs_real
from tests.models.whisper_runs import words_of

pytestmark = needs_real("piper")


@pytest.fixture(scope="module")
def recognise():
    import torch
    from transformers import AutoProcessor, Wav2Vec2ForCTC

    name = "facebook/wav2vec2-base-960h"
    processor, model = AutoProcessor.from_pretrained(name), Wav2Vec2ForCTC.from_pretrained(name)

    @torch.inference_mode()
    def recognise(pcm):
        samples = soxr.resample(from_pcm16(bytes(9600) + pcm), OUTPUT_RATE, 16000)
        logits = model(**processor(samples, sampling_rate=16000, return_tensors="pt")).logits
        return processor.decode(logits[0].argmax(-1)).lower()

    return recognise


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Henry VIII is in Chapter IV.", "henry the eighth is in chapter four"),
        ("After World War II, I MIX paint.", "after world war two i mix paint"),
        ("Call (202) 555-0143.", "call two zero two five five five zero one four three"),
        ("Your code is 482913.", "your code is four eight two nine one three"),
        ("It costs $5-10 million or ¥1,200.", "it costs five to ten million dollars or twelve hundred yen"),
        ("Pay $9.99/month.", "pay nine dollars and ninety nine cents per month"),
        ("Go 12 ft at 15 km/h.", "go twelve feet at fifteen kilometers per hour"),
        ("Add 1/2 cup in ~10 minutes.", "add half a cup in about ten minutes"),
        ("Open Mon-Fri from 3/14/2025.", "open monday to friday from march fourteenth twenty twenty five"),
        ("The first_name is wrong when y < 5.", "the first name is wrong when why less than five"),
        ("We went to 北京 today.", "we went to bay jing today"),
    ],
)
def test_a_reading_is_heard(starter, recognise, text, expected):
    heard = recognise(pcm_of(starter, text, voice="john", seed=1))
    assert SequenceMatcher(None, expected, heard).ratio() > 0.88, heard


def test_the_readmes_first_example_is_heard_rightly_19_times_in_20(starter):
    text, audio = "Hello from my own server.", starter.client.audio
    files = [
        audio.speech.create(model="tts-1", voice="alloy", input=text, extra_body={"seed": seed}).content
        for seed in range(40)
    ]
    heard = [audio.transcriptions.create(model="whisper-1", file=("hello.mp3", file)).text for file in files]
    assert sum(words_of(each) == words_of(text) for each in heard) >= 38, heard
