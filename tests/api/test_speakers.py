import numpy as np

from gateway.broker.messages import Segment
from gateway.pipelines.transcription.speakers import Speakers


def test_a_speaker_keeps_one_label_for_an_hour_and_labels_go_in_order_of_speaking():
    """Voiceprints are made up, to be as alike and as noisy as those of the three women in the human recordings."""
    random = np.random.default_rng(0)
    voices = 2 * random.standard_normal(256) + random.standard_normal((4, 256))
    speakers, labels = Speakers([]), {}
    for window in range(120):
        # One speaker is away for most of the hour, and another arrives late.
        who = random.choice([0, 1, 2] if window < 5 else [0, 1] if window < 110 else [0, 1, 2, 3], 8)
        lengths_s = random.uniform(1.5, 6, len(who))
        vectors = voices[who] + np.sqrt(5 * 0.5 / lengths_s)[:, None] * random.standard_normal((len(who), 256))
        vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype("<f4")
        phrases = [
            Segment("", 0, each, voiceprint=vector.tobytes()) for each, vector in zip(lengths_s, vectors, strict=True)
        ]
        for speaker, label in zip(who, speakers.label(phrases), strict=True):
            assert labels.setdefault(speaker, label) == label
    assert list(labels.values()) == ["A", "B", "C", "D"]
