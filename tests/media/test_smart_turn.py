import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from gateway.media.pcm import to_pcm16
from gateway.media.smart_turn import HEARD_SAMPLES, SmartTurn, locate_model
from gateway.media.vad import RATE
from tests.media.human import monologue
from tests.media.samples import jfk


@pytest.fixture(scope="module")
def model():
    return SmartTurn(locate_model())


@pytest.mark.parametrize("seconds", [2, 11])
def test_features_equal_those_that_the_model_was_trained_on(model, seconds):
    samples = monologue("en", seconds)[0][: seconds * RATE]
    heard = np.pad(samples, (HEARD_SAMPLES, 0))[-HEARD_SAMPLES:]
    expected = WhisperFeatureExtractor(chunk_length=8)(heard, sampling_rate=RATE, do_normalize=True).input_features[0]
    np.testing.assert_allclose(model.features(samples), expected, atol=1e-3)


def test_a_speech_is_unfinished_in_its_pauses_and_finished_at_its_end(model):
    after_ask_not, at_the_end = (model.finished(to_pcm16(jfk()[: round(end_s * RATE)])) for end_s in (4.6, 10.8))
    assert after_ask_not < 0.5 < at_the_end
