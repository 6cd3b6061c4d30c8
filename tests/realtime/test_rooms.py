"""Calls with echo, noise and a microphone that stops."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import soxr

from gateway.broker.messages import CallDelta, Done
from gateway.media.pcm import from_pcm16, to_pcm16
from gateway.realtime.core import commands
from gateway.realtime.core.items import FunctionOutput
from gateway.realtime.core.session import PCM, TurnDetection
from gateway.realtime.receptionist import Receptionist, Script
from gateway.realtime.turns.endings import has_words
from gateway.realtime.turns.microphone import Microphone
from tests.fakes import FAKES
from tests.media import human
from tests.media.samples import hiss
from tests.realtime.phone import RATE, dial, message, quiet, voice
from tests.realtime.referee import audio_of, of, words_of
from tests.realtime.room import Room, at_speech_level, noises
from tests.realtime.test_core import Bench, session, sound
from tests.realtime.test_live import start
from tests.servers import serve

REPLY = "We open at seven on weekdays, and at eight on Saturday."


def said(language="fr"):
    return at_speech_level(next(human.sentences(language, seed=5))[0])


def starts_a_turn(speech):
    return "111" in "".join(str(int(probability >= 0.5)) for probability in speech)


def test_a_reply_is_not_interrupted_by_its_own_echo_but_is_by_the_caller(tmp_path):
    def call(seed, echo_db, delay_s):
        with dial(server, "fake-speech") as phone:
            room = Room(seed, echo_db, delay_s)
            return room.play_reply(phone, "One."), room.play_reply(phone, "Two.", speech, speech_at_s=1.5)

    (reply := tmp_path / "reply.pcm").write_bytes(voice(REPLY))
    speech, config = said(), FAKES.replace("tests.fakes", "tests.realtime.recorded", 1)
    with serve(config=config, env={"RECORDED_REPLY": str(reply)}) as server, ThreadPoolExecutor() as threads:
        results = list(threads.map(call, range(3), (25, 6, 15), (0.2, 0.5, 0.8)))
    assert all(alone is None and spoken_over >= 1.5 for alone, spoken_over in results), results


@pytest.mark.parametrize("kind", ["chat", "duplex"])
def test_echo_is_taken_out_and_audio_without_echo_is_left_exactly_as_it_is(kind):
    def through(room, speech):
        microphone, reply, given, kept = Microphone(session(kind)), said("en")[: 3 * RATE], b"", b""
        microphone.echo.play(to_pcm16(reply))
        for at in range(0, len(reply) - 960, 960):
            given += (pcm := to_pcm16(room.hear(reply[at : at + 960]) + speech[at : at + 960]))
            audio = microphone.push(pcm, PCM, session(kind))
            kept += audio.wideband or audio.pcm
        return given, kept

    given, kept = through(Room(1, 10, 0.3), np.zeros(3 * RATE))
    assert from_pcm16(kept)[-RATE:].std() < from_pcm16(given)[-RATE:].std() / 20
    given, kept = through(Room(1, None, 0), np.resize(said(), 3 * RATE))
    assert kept == (given if kind == "duplex" else Microphone(session()).push(given, PCM, session()).pcm)


@pytest.mark.parametrize("seed", range(4))
def test_the_new_delay_is_found_at_once_when_a_reply_goes_on_after_running_dry(monkeypatch, seed):
    monkeypatch.setattr("gateway.realtime.turns.echo.time", SimpleNamespace(monotonic=lambda: 0.0))
    room, microphone = Room(seed, 10, 0.3), Microphone(session())
    reply = at_speech_level(human.monologue("en", 3, seed)[0])
    for piece, pauses in ((reply[: 2 * RATE], (0, 9600)), (reply[: RATE - 4800], (960, 0))):
        microphone.echo.play(to_pcm16(piece))
        for frame in np.pad(piece, pauses).reshape(-1, 960):
            microphone.push(to_pcm16(room.hear(frame)), PCM, session())
    # The resampler holds back up to 30 ms of the input.
    assert 0.34 <= microphone.echo._delay / 16_000 <= 0.37


@pytest.mark.parametrize("gap", ["stall", "mute", "hold"])
def test_echo_is_still_cancelled_after_a_gap_in_the_input(monkeypatch, gap):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("gateway.realtime.turns.echo.time", clock)
    now, room, microphone, speech = 0.0, Room(2, 10, 0.3), Microphone(session()), []
    reply = at_speech_level(human.monologue("en", 6)[0])[: 6 * RATE]
    microphone.echo.play(to_pcm16(reply))
    for at in range(0, len(reply) - 960, 960):
        heard, now = room.hear(reply[at : at + 960]), (at + 960) / RATE
        if gap == "hold" and at >= 2 * RATE:
            now += 5
            if at == 2 * RATE:
                microphone.echo.resume(to_pcm16(reply[at:]))
        elif 2 < now < 3.5 and gap == "mute":
            continue
        elif 2 < now < 3.5:
            now = 3.5
        speech += microphone.push(to_pcm16(heard), PCM, session()).speech
    assert not starts_a_turn(speech)


@pytest.mark.parametrize("detection", ["server_vad", "semantic_vad"])
@pytest.mark.parametrize("marks", ["", "[slow] "], ids=["all written", "still being written"])
def test_after_an_interruption_without_words_the_reply_goes_on_from_the_sentence_that_was_cut(phone, detection, marks):
    phone.listen(hears="(coughs)", turn_detection={"type": detection})
    phone.add(message(f"One two. Three four five six seven eight nine ten eleven twelve. {marks}" + "And more. " * 6))
    phone.send("response.create")
    while "four" not in words_of(phone.referee.events):
        item_id = phone.until("transcript.delta")[-1]["item_id"]
    phone.play(voice(), piece_bytes=10**6)
    phone.until("speech_started")
    phone.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=700)
    phone.play(quiet(5))
    phone.until("committed")
    phone.until("response.created")
    events = phone.until("transcript.delta")
    assert words_of(events).startswith("Three")


def test_a_live_session_goes_on_after_a_noise(starter):
    cough = to_pcm16(soxr.resample(noises(0)["keypad"], 16_000, RATE))
    with start(starter) as phone:
        phone.sdk.session.commentary.append(content=f"Hello. {REPLY}", delegation_id=None)
        phone.until_said("We open")
        phone.play(cough + quiet(1))
        phone.until_said("Saturday.")
    assert not phone.said("input")


def test_a_queued_response_is_resumed_after_a_noise_and_gives_way_to_words():
    for heard, expected in (("", 2), ("Stop.", 1)):
        bench = Bench(session(turn_detection=TurnDetection(create_response=False)))
        bench.do(commands.Say("One.", when_idle=True), commands.Say("Two.", when_idle=True, gives_way=True))
        bench.do(sound(10, True), sound(20, False))
        bench.recognize(heard)
        assert len(of(bench.referee.events, "response.created")) == expected
        assert isinstance(bench.request, commands.Resume) == (not heard)


@pytest.mark.parametrize(("heard", "hangs_up"), [("", True), ("Wait.", False)])
def test_a_noise_does_not_call_off_what_the_model_has_promised(heard, hangs_up):
    bench, queued, acts = Bench(plays=True), [], []
    context = SimpleNamespace(start=lambda work: acts.append(work.close()))
    call = SimpleNamespace(machine=bench.machine, submit=queued.append, context=context)
    receptionist, seen = Receptionist(call, Script(transfers={}), None), 0

    def settle():
        nonlocal seen
        while seen < len(bench.events):
            receptionist.observe(bench.events[seen])
            seen += 1
            while queued:
                bench.do(queued.pop(0))

    bench.do(commands.Respond())
    bench.do(commands.Write(bench.running[0].id, "Bye.", pcm=quiet(1), calls=[CallDelta(0, "hang_up", "{}")]))
    bench.finish(bench.running[0], Done())
    bench.do(sound(10, True))
    settle()
    bench.do(sound(20, False))
    bench.recognize(heard)
    bench.finish(bench.running[0], Done())
    bench.do(commands.Play(960))
    settle()
    assert len(acts) == hangs_up
    assert any(isinstance(item, FunctionOutput) for item in bench.machine.conversation.items) != hangs_up


def test_what_a_transcriber_makes_of_a_noise_is_not_words():
    sounds = ["", "(coughs)", "[MUSIC]", "♪ la la ♪", "♪♪", "Ahem.", "*beep*", "Beep beep", "..."]
    assert [text for text in [*sounds, "No.", "Oui", "Да", "(laughs) Yes"] if not has_words(text)] == sounds


@pytest.mark.parametrize("detection", ["server_vad", "semantic_vad"])
@pytest.mark.parametrize("pause_s", [0, 0.2])
def test_a_turn_ends_when_its_audio_stops_coming(phone, detection, pause_s):
    phone.listen(hears="I am the only person.", turn_detection={"type": detection})
    phone.play(to_pcm16(said("en")[: 2 * RATE]) + quiet(pause_s))
    assert words_of(phone.until("response.done")) == "I am the only person."


def test_a_network_that_stalls_for_a_moment_does_not_end_a_turn():
    bench = Bench()
    for speech in (True, False, True):
        bench.do(sound(5, speech))
        bench.wait(1.4 if speech else 0.8)
    assert not of(bench.referee.events, "speech_stopped")
    bench.wait(0.2)
    assert of(bench.referee.events, "committed")


def test_the_idle_timer_counts_from_when_detection_comes_back_on(phone):
    phone.listen(turn_detection=None)
    phone.ask("One.")
    time.sleep(0.8)
    asked = time.monotonic()
    phone.listen(turn_detection={"type": "server_vad", "idle_timeout_ms": 500})
    phone.until("timeout_triggered")
    assert time.monotonic() - asked >= 0.5


@pytest.mark.parametrize("kind", ["near_field", "far_field"])
def test_noise_reduction_takes_a_fan_out_of_what_a_model_hears(echoing, kind):
    fan = to_pcm16(soxr.resample(hiss(3, -26, slope=1), 16_000, RATE))
    with dial(echoing, "echo") as phone:
        phone.listen(noise_reduction={"type": kind})
        phone.play(fan, paced=True)
        heard = from_pcm16(audio_of(phone.until("response.done")))
    assert np.sum(heard**2) < np.sum(from_pcm16(fan) ** 2) / 2
