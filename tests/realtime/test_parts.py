"""The parts of a call that need no model."""

import random

import numpy as np
import pytest

from gateway.media.pcm import to_pcm16
from gateway.realtime.core.events import AudioHeard
from gateway.realtime.core.items import SpokenText
from gateway.realtime.core.session import PCM, AudioFormat, TurnDetection
from gateway.realtime.dialects.reading_orders import orders_reading
from gateway.realtime.formats import InputDecoder, OutputEncoder
from gateway.realtime.recorder import Recorder
from gateway.realtime.turns.endings import is_backchannel, wait_ms
from tests.media.samples import read_audio


@pytest.mark.parametrize(
    ("law", "levels"),
    [
        (AudioFormat("audio/pcmu"), {0xFF: 0, 0x80: 32124, 0x00: -32124}),
        (AudioFormat("audio/pcma"), {0xD5: 8, 0xAA: 32256, 0x2A: -32256}),
    ],
)
def test_g711_has_the_standard_levels_and_carries_a_tone(law, levels):
    assert (InputDecoder(law, 8000).push(bytes(levels)) * 32768).tolist() == list(levels.values())
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(24_000) / 24_000)
    encoder = OutputEncoder(law)
    heard = InputDecoder(law, 8000).push(encoder.push(to_pcm16(tone)) + encoder.flush())
    assert np.abs(heard - tone[::3])[50:-50].max() < 0.02


@pytest.mark.parametrize("wire_format", [PCM, AudioFormat("audio/pcmu"), AudioFormat("audio/pcma")])
def test_input_in_pieces_equals_input_whole(wire_format):
    rng = random.Random(0)
    data, cuts = rng.randbytes(20_000), sorted(rng.sample(range(20_000), 50))

    def decoded(pieces):
        decoder = InputDecoder(wire_format, 16_000)
        return np.concatenate([*map(decoder.push, pieces), decoder.flush()])

    pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    np.testing.assert_allclose(decoded(pieces), decoded([data]), atol=1e-5)


@pytest.mark.parametrize(
    ("transcript", "expected_ms"),
    [
        ("Book a table for two.", 500),
        ("What is it for?", 500),
        ("He said “stop.”", 500),
        ("你好。", 500),
        ("", 500),
        ("Book a table", 1000),
        ("Book a table for.", 2000),
        ("Book a table and.", 4000),
        ("Well, um.", 4000),
        ("I was thinking...", 4000),
        ("我想，", 4000),
    ],
)
def test_the_less_finished_a_transcript_reads_the_longer_the_wait(transcript, expected_ms):
    assert wait_ms(TurnDetection("semantic_vad"), transcript) == expected_ms


@pytest.mark.parametrize(
    ("language", "unfinished", "finished"),
    [
        (
            "en",
            ["To leave a message.", "There are currently."],
            ["To Paris.", "To leave, press one.", "I like the car."],
        ),
        ("es", ["Quiero una mesa para.", "Dos cafés y."], ["Sí.", "Quiero una mesa para dos."]),
        ("fr", ["Je voudrais une.", "Pour laisser un message."], ["J'en voudrais un.", "C'est pour qui ?"]),
        ("it", ["Vorrei un.", "Il tempo di attesa è di."], ["Vorrei un caffè.", "Sì."]),
        ("ru", ["Я хочу заказать столик на.", "Чтобы оставить сообщение."], ["Столик на двоих.", "Да."]),
    ],
)
def test_each_language_has_its_own_unfinished_endings(language, unfinished, finished):
    waits = {text: wait_ms(TurnDetection("semantic_vad"), text, True, language) for text in unfinished + finished}
    assert [text for text, wait in waits.items() if wait > 800] == unfinished


def test_a_turn_ends_early_only_if_it_both_reads_and_sounds_finished():
    cases = [("Book a table.", True), ("Book a table.", False), ("Book a table", True), ("Book a table", False)]
    assert [wait_ms(TurnDetection("semantic_vad"), *case) for case in cases] == [288, 1000, 1000, 2000]


def test_backchannels_are_told_from_interruptions():
    murmurs = [
        "Mm-hmm.",
        "Mhm",
        "Uh-huh.",
        "Yeah, okay.",
        "I see.",
        "Ahem.",
        "[COUGH]",
        "*coughs*",
        "Ha ha!",
        "Oh.",
        *("Sí, claro.", "D'accord.", "Va bene.", "Угу.", "Да, понятно."),
        "",
    ]
    meant = [
        "Stop.",
        "No.",
        "Wait!",
        "Huh?",
        "Okay, but",
        "Hey.",
        "Sorry?",
        "Yes, two.",
        "等等",
        "Espera.",
        "Non.",
        "Aspetta.",
        "Нет.",
    ]
    assert [text for text in murmurs + meant if is_backchannel(text)] == murmurs


@pytest.mark.parametrize(
    ("instructions", "reads"),
    [
        ("Read the user text aloud verbatim. Add nothing.", True),
        ("You are a text-to-speech renderer.", True),
        ("Be calm. Read the supplied text aloud faithfully in its language.", True),
        ("Please repeat the user's message word for word", True),
        ("Say the given text exactly.", True),
        ("Read the text and tell me exactly what is wrong.", False),
        ("Do not read the text verbatim.", False),
        ("Say exactly which category the message belongs to.", False),
        ("Your answer goes to a text-to-speech engine.", False),
    ],
)
def test_only_an_order_to_read_counts_as_one(instructions, reads):
    assert orders_reading(instructions) == reads


@pytest.mark.parametrize(("text", "heard"), [("one two six ten", "one two"), ("一二三四五六七八九十", "一二三四五")])
def test_without_word_times_a_reply_is_cut_in_proportion(text, heard):
    spoken = SpokenText()
    spoken.written, spoken.sent, spoken.audio_s = text, len(text), 4
    spoken.complete()
    spoken.truncate(2.2)
    assert spoken.transcript == heard
    spoken.truncate(4)
    assert spoken.transcript == heard


def test_a_recording_stops_at_the_limit_of_a_call_however_fast_its_audio_comes():
    recorder = Recorder(2, plays=False)
    for _ in range(10):
        recorder.observe(AudioHeard(b"\1" * 48_000, PCM))
    while (file := recorder.compress_more()) is None:
        pass
    recorder.close()
    assert len(read_audio(file)) / 16_000 == pytest.approx(2, abs=0.05)
