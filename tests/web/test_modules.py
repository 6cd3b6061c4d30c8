"""The page's arithmetic, run in the browser on made-up input."""

import numpy as np
import pytest

TIMING = """async () => {
    const { Stopwatch } = await import("/playground/files/call/stopwatch.js");
    const [turns, duplex] = [new Stopwatch(false, 500), new Stopwatch(true, 500)];
    // Speech from 10,000 to 11,000 on the page's clock, and then silence.
    for (let now = 10_020; now <= 11_540; now += 20) {
        for (const watch of [turns, duplex]) watch.sentAudio(20, now <= 11_000 ? 0.1 : 0, now);
    }
    turns.speechStopped({ item_id: "now", audio_end_ms: 1500 }, 11_550);
    turns.transcribed({ item_id: "now" }, 11_600);
    turns.transcribed({ item_id: "earlier" }, 11_650);
    const timings = [turns.replied(11_800, 70), duplex.replied(11_550, 70), duplex.replied(11_900, 70)];
    duplex.sentAudio(20, 0.1, 12_000);
    const track = new Stopwatch(false, 500);
    for (const now of [20_000, 21_000, 24_400]) track.sentAudio(20, 0.1, now);
    track.speechStopped({ item_id: "late", audio_end_ms: 0 }, 24_500, true);
    return [...timings, duplex.replied(12_010, 70), track.replied(24_600)];
}"""
RESAMPLING = """async ([rate, cuts]) => {
    const { Resampler } = await import("/playground/files/audio/resampler.js");
    const tone = Float32Array.from({ length: rate / 4 }, (_, index) => Math.sin(2 * Math.PI * 440 * index / rate) / 2);
    const output = [];
    const resampler = new Resampler(rate, (piece) => output.push(...piece));
    [0, ...cuts].forEach((start, index) => resampler.push(tone.subarray(start, cuts[index])));
    return output.join();
}"""


def stages(timing):
    return {stage["name"]: stage["ms"] for stage in timing["stages"]}


def test_a_turn_is_timed_from_the_end_of_speech(tab, fake):
    tab.open(fake.url)
    turn, duplex, unprompted, overlapping, late = tab.page.evaluate(TIMING)
    assert stages(turn) == {"pause": 550, "transcript": 50, "reply": 200, "playback": 70} and turn["totalMs"] == 870
    assert stages(duplex) == {"reply": 550, "playback": 70}
    assert stages(late) == {"pause": 3500, "reply": 100}
    assert unprompted is None and overlapping == {"overlaps": True}


def test_a_microphone_at_any_rate_gives_the_same_tone_however_it_is_cut(tab, fake):
    tab.open(fake.url)
    rng = np.random.default_rng(0)
    for rate in (16_000, 24_000, 44_100, 48_000, 96_000):
        cuts = sorted(rng.integers(rate // 4, size=20).tolist())
        output = np.array(tab.page.evaluate(RESAMPLING, [rate, cuts]).split(","), float) / 32767
        assert len(output) == 12 * 480
        assert output == pytest.approx(np.sin(2 * np.pi * 440 * np.arange(len(output)) / 24_000) / 2, abs=0.003)
