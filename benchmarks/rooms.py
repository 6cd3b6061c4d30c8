"""How calls hold up in a room: echo, sounds that are not turns, noise reduction, and the ends of turns.

    apt-get install asterisk-core-sounds-{en,es,fr,it,ru}{,-g722} asterisk-moh-opsound-wav
    python -m benchmarks.rooms [echo] [sounds] [noise] [endings]

Callers are Asterisk's recorded prompts (CC BY-SA 3.0). Rooms are simulated. All runs through a real server.
"""

import argparse
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import numpy as np
import soxr

from benchmarks import turn_detection
from gateway.media.pcm import to_pcm16
from gateway.realtime.turns.endings import has_words
from tests.media import human
from tests.media.samples import hiss
from tests.realtime.phone import RATE, Phone, dial, quiet
from tests.realtime.referee import of
from tests.realtime.room import Room, at_speech_level, music, noises
from tests.servers import Server, serve

ECHO_CALLS = 50
AT_ONCE = 6
# No threshold was chosen on the recordings and rooms of this seed.
SEED = 1000


def clips(language: str, count: int) -> list[tuple[np.ndarray, str]]:
    short = (clip for clip in human.sentences(language, SEED) if len(clip[0]) < 6 * 16_000)
    return list(itertools.islice(short, count))


def each(work: Callable[[Any], Any], given: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(AT_ONCE) as threads:
        return list(threads.map(work, given))


def echo(server: Server) -> None:
    """Each call has two replies by Piper, the second spoken over. Its first reply is the hardest: the room is new."""
    texts = [text for _, text in clips("en", 2 * ECHO_CALLS)] * 2
    callers = [
        at_speech_level(samples)[: 2 * RATE] for language in ("fr", "it", "ru") for samples, _ in clips(language, 20)
    ]

    def call(number: int, has_echo: bool = True) -> tuple[bool, float | None]:
        rng = np.random.default_rng(SEED + number)
        room, at_s = (
            Room(SEED + number, rng.uniform(6, 30) if has_echo else None, rng.uniform(0.03, 1)),
            rng.uniform(0.5, 2),
        )
        with dial(server, "piper") as phone:
            if has_echo and room.play_reply(phone, f"{texts[2 * number]} {texts[2 * number + 1]}") is not None:
                return True, None
            heard_s = room.play_reply(phone, texts[2 * number], callers[number], at_s) or np.inf
            return (True, None) if heard_s < at_s else (False, heard_s - at_s)

    for name, count, has_echo in (("echo of -30 to -6 dB", ECHO_CALLS, True), ("no echo", 12, False)):
        results = each(lambda number, has_echo=has_echo: call(number, has_echo), range(count))
        waits = [wait for _, wait in results if wait is not None]
        print(f"{name}: {sum(itself for itself, _ in results)} of {count} calls interrupt themselves")
        in_time = sum(wait <= 0.5 for wait in waits)
        print(f"  {in_time} of {len(waits)} callers are heard in 0.5 s, the median in {median(waits):.2f} s")


def turns_in(phone: Phone, samples_16k: np.ndarray) -> list[str]:
    """The transcripts of the turns that the server finds in a recording."""
    pcm, seen = to_pcm16(soxr.resample(samples_16k, 16_000, RATE)), len(phone.referee.events)
    phone.play(pcm + quiet(1), piece_bytes=10**7)
    count = len(of(phone.sync(), "committed"))
    while len(done := of(phone.referee.events[seen:], "transcription.completed")) < count:
        phone.receive()
    return [event["transcript"] for event in done]


def sounds(server: Server) -> None:
    """A sound that starts a turn pauses a reply. Only one that is given words ends it."""
    with dial(server, intent="transcription") as phone:
        phone.listen(transcription={"language": "en"})
        for name in noises(SEED):
            heard = [turns_in(phone, noises(SEED % 50 + number)[name]) for number in range(20)]
            worded = [text for texts in heard for text in texts if has_words(text)]
            print(f"{name}: {sum(map(bool, heard))} of 20 start a turn, and {len(worded)} get words {worded}")


def noise(server: Server) -> None:
    """Twelve sentences with each noise 10 dB below them, and a minute of the noise alone."""
    said, talkers = (
        clips("en", 12),
        [human.monologue(language, 60, SEED)[0][: 60 * 16_000] for language in ("fr", "it", "ru")],
    )
    backgrounds = {
        "babble": sum(np.roll(talker / talker.std(), shift * 16_000) for talker in talkers for shift in (0, 23)),
        "fan": hiss(60, slope=1, seed=SEED),
        "music": music(60, 2),
    }
    for (name, background), kind in itertools.product(backgrounds.items(), (None, "near_field", "far_field")):
        background = (background * 0.08 / background.std() / 10 ** (10 / 20)).astype(np.float32)
        with dial(server, intent="transcription") as phone:
            phone.listen(transcription={"language": "en"}, noise_reduction=kind and {"type": kind})
            false_turns, counts = turns_in(phone, background), []
            for number, (samples, text) in enumerate(said):
                padded = np.pad(samples * 0.08 / samples.std(), (16_000, 8000))
                counts.append(
                    human.word_errors(
                        text, " ".join(turns_in(phone, padded + background[number * 64_000 :][: len(padded)]))
                    )
                )
        errors, words = np.sum(counts, 0)
        worded = sum(map(has_words, false_turns))
        print(
            f"{name}, {kind}: {len(false_turns)} false turns, {worded} with words; {errors} of {words} words wrong",
            flush=True,
        )


def main() -> None:
    parts = {"echo": echo, "sounds": sounds, "noise": noise}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[*parts, "endings"])
    parser.add_argument("--languages", nargs="+", default=["en", "es", "fr", "it", "ru"], help="for the endings")
    arguments = parser.parse_args()
    parts["endings"] = lambda server: turn_detection.report(server, arguments.languages)
    with serve("--model=whisper-base", "--model=piper") as server:
        for name in arguments.parts:
            parts[name](server)


if __name__ == "__main__":
    main()
