"""The state machine alone: no socket, clock or model. The test plays the recognizer, the responder and the time."""

import json
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gateway.broker.messages import FRAME_BYTES, CallDelta, Done
from gateway.errors import ApiError
from gateway.media.vad import FRAME_SAMPLES
from gateway.realtime.core import commands, events
from gateway.realtime.core.items import MessageItem, Utterance
from gateway.realtime.core.machine import Machine
from gateway.realtime.core.playback import BYTES_PER_MS, Playback
from gateway.realtime.core.ports import Responder
from gateway.realtime.core.session import Session, Settings, Transcription, TurnDetection
from gateway.realtime.dialects.ga import Ga
from gateway.realtime.outbox import Outbox
from gateway.realtime.responders.chat import ChatResponder
from gateway.realtime.responders.duplex import DuplexResponder
from gateway.realtime.turns.listener import TurnListener
from tests.realtime.referee import Referee, audio_of, kinds, of, words_of

VOICES = SimpleNamespace(model=SimpleNamespace(voice=lambda _: SimpleNamespace(name="ann")))


def session(kind="chat", voices=VOICES, **settings):
    return Session(Settings(**settings), "sess", 0, kind, "model", voices=voices)


def sound(frames, speech):
    return commands.AppendAudio(b"\1\1" * FRAME_SAMPLES * frames, [float(speech)] * frames)


class Bench(Responder):
    """Holds a machine, and has the GA dialect show its events to a referee."""

    def __init__(self, first=None, *, plays=False):
        self.now, self.referee, self.running, self.unheard, self.unjudged = 0.0, Referee(), [], [], []
        self.events, outbox, first = [], Outbox(None, 1), first or session()
        call = SimpleNamespace(context=SimpleNamespace(services=None), transport=SimpleNamespace(frame_ms=plays))
        call.send = lambda event: self.referee.see(json.loads(outbox.encode(event)))
        self._dialect = Ga(call)
        recognizer = SimpleNamespace(start=self._start, judge=lambda said, *_: self.unjudged.append(said))
        recognizer.cancel = lambda said: said in self.unheard and self.unheard.remove(said)
        recognizer.caption = lambda *_: None
        self.machine = Machine(first, TurnListener(first, recognizer), lambda _: self, self._emit, plays=plays)

    def do(self, *given):
        for command in given:
            self.machine.handle(command, self.now)

    def wait(self, seconds):
        until = self.now + seconds
        while (wake_at := self.machine.wake_at) is not None and wake_at <= until:
            self.now = max(self.now, wake_at)
            self.do(commands.Tick())
        self.now = until

    def recognize(self, text):
        for said in self.unjudged:
            said.wait_ms = 300
        if self.unheard:
            said = self.unheard.pop(0)
            said.pieces, said.transcript, said.has_words = [text], text, bool(text)
            said.done.set()
        self.do(commands.Recognized())

    def respond(self, response, request, items, turn):
        self.running.append(response)
        self.request = request

    def cancel(self, response):
        self.running.remove(response)

    def close(self):
        assert not self.running

    def finish(self, response, result):
        self.running.remove(response)
        self.do(commands.Finish(response.id, result))

    def _start(self, _, pcm, sent=None):
        self.unheard.append(Utterance(len(pcm) / 32_000, len(pcm)))
        return self.unheard[-1]

    def _emit(self, event):
        self.events.append(event)
        self._dialect.report(event)


def random_command(rng, bench):
    item_id = rng.choice([*bench.referee.order[-3:], "unknown"])
    response_id = rng.choice([*(each.id for each in bench.running), "gone"])
    detection = TurnDetection(
        rng.choice(["server_vad", "semantic_vad"]),
        idle_timeout_ms=rng.choice([None, 400]),
        create_response=rng.random() < 0.8,
        interrupt_response=rng.random() < 0.7,
    )
    settings = {"turn_detection": rng.choice([None, detection, detection]), "transcription": Transcription()}
    kind = rng.choice(["chat"] * 4 + ["reading", "transcription"])
    return rng.choice(
        [
            *[sound(rng.randint(1, 30), speech) for speech in (True, False, False)] * 2,
            commands.Configure(session(kind, rng.choice([VOICES, None]), **settings)),
            commands.Commit(),
            commands.ClearInput(),
            commands.PressKey(rng.choice("1#")),
            commands.AddItem(MessageItem("user", ["Hi."]), rng.choice([None, "root", item_id])),
            commands.DeleteItem(item_id),
            commands.Truncate(item_id, rng.randrange(900)),
            commands.Respond(in_band=rng.random() < 0.7, when_idle=rng.random() < 0.3),
            commands.Say("Hold on.", when_idle=True),
            commands.Cancel(rng.choice([None, response_id])),
            commands.ClearOutput(),
            commands.Play(200 * BYTES_PER_MS),
            *[commands.Write(response_id, "One two. ", pcm=bytes(300 * BYTES_PER_MS))] * 3,
            commands.Write(response_id, calls=[CallDelta(0, "weather", "{}")]),
        ]
    )


def test_in_any_order_of_commands_all_that_opens_closes_once_and_a_refusal_changes_nothing():
    seen = Counter()
    for seed in range(60):
        rng = random.Random(seed)
        bench = Bench(plays=seed % 2 == 0)
        for _ in range(150):
            chance, count = rng.random(), len(bench.events)
            if chance < 0.1:
                bench.recognize(rng.choice(["Hello.", "Mm-hm.", ""]))
            elif chance < 0.2 and bench.running:
                bench.finish(rng.choice(bench.running), rng.choice([Done(), Done("length"), ApiError("No.", "no")]))
            elif chance < 0.3:
                bench.wait(rng.random())
            else:
                try:
                    bench.do(random_command(rng, bench))
                except ApiError:
                    assert len(bench.events) == count
            assert bench.referee.order == [item.id for item in bench.machine.conversation.items]
            assert sum(response.conversation is not None for response in bench.running) <= 1
        bench.do(commands.WrapUp(), commands.ClearInput(), commands.End("remote_hangup"))
        assert bench.referee.open == set() and isinstance(bench.events[-1], events.Ended)
        seen.update(type(event) for event in bench.events)
    assert {events.IdleTimedOut, events.ItemTruncated, events.Transcribed, events.WordsPlayed} <= set(seen)


def test_a_tool_call_that_follows_words_is_written_after_them():
    bench = Bench()
    bench.do(commands.Respond())
    (response,) = bench.running
    bench.do(commands.Write(response.id, "One moment.", calls=[CallDelta(0, "weather", "{}")]))
    bench.do(commands.Write(response.id, pcm=bytes(3000 * BYTES_PER_MS)))
    bench.finish(response, Done("tool_calls"))
    items = [event["item"]["type"] for event in of(bench.referee.events, ("output_item.added", "output_item.done"))]
    assert items == ["message", "message", "function_call", "function_call"]


def test_a_queued_response_waits_for_the_caller_and_for_the_answer_to_them():
    bench = Bench()
    bench.do(sound(10, True), commands.Say("Later.", when_idle=True))
    assert not bench.running
    bench.do(sound(20, False))
    bench.recognize("Hello.")
    bench.finish(bench.running[0], Done())
    assert kinds(bench.referee.events)[-3:] == ["response.created", "response.done", "response.created"]


@pytest.mark.parametrize("seed", range(20))
def test_a_duplex_model_loses_no_speech_and_each_of_its_responses_closes_once(seed, monkeypatch):
    monkeypatch.setattr(DuplexResponder, "configure", lambda self, _: None)
    monkeypatch.setattr(DuplexResponder, "_feed", lambda self, _: None)
    bench, loud, silent = Bench(session("duplex")), b"\x10\x20" * (FRAME_BYTES // 2), bytes(FRAME_BYTES)
    duplex = bench.machine.responder = DuplexResponder(SimpleNamespace(submit=bench.do), None)
    frames = {"speech": [("", loud)], "word": [(" w", loud)], "pause": [("", silent)], "long": [("", silent)] * 70}
    moves = random.Random(seed).choices([*frames, "ask", "cancel"], k=12)
    for move in [*moves, "long"]:
        bench.do(*{"ask": [commands.Respond()], "cancel": [commands.ClearOutput()]}.get(move, []))
        for text, pcm in frames.get(move, []):
            duplex.add_frame(text, pcm)
    assert not bench.referee.open
    assert audio_of(bench.referee.events).count(loud) == moves.count("speech") + moves.count("word")
    assert words_of(bench.referee.events).count("w") == moves.count("word")


@pytest.mark.parametrize("seed", range(20))
def test_playback_plays_each_clip_in_order_up_to_what_it_reports_as_heard(seed):
    rng, seen, expected = random.Random(seed), [], Counter()
    playback = Playback(seen.append)
    for number in range(1, 30):
        for _ in range(rng.randint(1, 4)):
            playback.add(str(number), str(number), pcm := bytes([number]) * rng.randint(1, 80) * BYTES_PER_MS)
            expected[str(number)] += len(pcm)
            playback.play(rng.choice([0, 20, 40]) * BYTES_PER_MS)
        playback.complete(str(number))
        for item, heard_ms in playback.clear().items() if rng.random() < 0.3 else ():
            expected[item] = round(heard_ms * BYTES_PER_MS)
    playback.play(10_000 * BYTES_PER_MS)
    played = b"".join(event.pcm for event in seen if isinstance(event, events.AudioPlayed))
    assert played.replace(b"\0", b"") == b"".join(bytes([int(item)]) * size for item, size in expected.items())
    ended = [each.response_id for each in seen if isinstance(each, events.PlaybackChanged) and each.change != "started"]
    assert ended == list(expected)


def test_a_chat_models_instructions_are_not_the_style_of_a_text_that_is_read():
    for kind, style in (("chat", None), ("reading", "Be kind.")):
        given = replace(session(kind, instructions="Be kind."), can_read=True)
        assert ChatResponder(None, given)._prompt(given, [], commands.Say("Hi.")).session.settings.instructions == style
