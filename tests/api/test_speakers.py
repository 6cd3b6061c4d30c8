import numpy as np

from gateway.broker.messages import Segment
from gateway.pipelines.transcription.clustering import Speakers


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


def phrases_of(vectors, seconds=3.0, texts=None, sides=None):
    texts, sides = texts or ["Yes."] * len(vectors), sides or [0] * len(vectors)
    units = [(np.array(vector) / np.linalg.norm(vector)).astype("<f4").tobytes() for vector in vectors]
    starts_s = (seconds + 0.5) * np.arange(len(vectors))
    return [
        Segment(text, start_s, start_s + seconds, voiceprint=unit, side=side)
        for text, start_s, unit, side in zip(texts, starts_s, units, sides, strict=True)
    ]


def test_a_stated_number_parts_like_voices_and_joins_unlike_ones():
    phrases = phrases_of([[1, 0, 0], [1, 0.4, 0], [0, 0, 1]] * 8)
    for number, expected in (None, "AAB"), (3, "ABC"), (1, "AAA"):
        assert "".join(Speakers([], number).label(phrases, is_whole=True)) == expected * 8


def test_two_sides_are_two_speakers_even_in_one_voice():
    assert Speakers([]).label(phrases_of([[1, 0]] * 3, seconds=0.4, sides=[0, 1, 0])) == ["A", "B", "A"]


def test_a_doubtful_word_goes_with_the_rest_of_its_sentence():
    phrases = phrases_of([[1, 0], [0.9, 1], [1, 0], [0, 1]], texts=["You can dial,", " answer,", " or go.", " No."])
    phrases[1].end_s = phrases[2].start_s - 0.1
    phrases[1].start_s, phrases[0].end_s = phrases[1].end_s - 0.3, phrases[1].end_s - 0.4
    assert Speakers([]).label(phrases) == ["A", "A", "A", "B"]
