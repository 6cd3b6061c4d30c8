"""How many of a long turn's words are captioned before it ends, and whether that delays its transcript.

    python -m benchmarks.captions [--model whisper-base] [--turns 3]

Each turn is about 15 s of human speech, sent in real time. A reply waits for the turn's transcript, so the time to
that is compared with the same turn sent all at once, which is not captioned.
"""

import argparse
import time

import soxr

from gateway.media.pcm import to_pcm16
from tests.media import human
from tests.realtime.phone import RATE, dial, quiet
from tests.realtime.referee import of
from tests.servers import Server, serve

_DETECTION = {"type": "server_vad", "silence_duration_ms": 1500}


def turn(server: Server, pcm: bytes, *, paced: bool) -> tuple[int, str, float]:
    """The words that came before `speech_stopped`, the transcript, and how long that took from the end of speech."""
    with dial(server, intent="transcription") as phone:
        phone.listen(transcription={"language": "en"}, turn_detection=_DETECTION)
        phone.play(pcm, paced=paced)
        spoke_at = time.perf_counter()
        phone.play(quiet(1.7))
        early = "".join(each["delta"] for each in of(phone.until("speech_stopped"), "transcription.delta"))
        transcript = phone.until("transcription.completed")[-1]["transcript"]
        return len(early.split()), transcript, time.perf_counter() - spoke_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="whisper-base")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    with serve("--model", options.model) as server:
        print("| Turn | Words before speech_stopped | Word errors | Uncaptioned | Wait for transcript | Uncaptioned |")
        print("|---|---|---|---|---|---|")
        for seed in range(options.turns):
            samples, said = human.monologue("en", 13, seed)
            pcm = to_pcm16(soxr.resample(samples, human.RATE, RATE))
            (early, text, wait_s), (_, plain, plain_s) = (turn(server, pcm, paced=each) for each in (True, False))
            errors = " | ".join(str(human.word_errors(said, each)[0]) for each in (text, plain))
            length, share = f"{len(samples) / human.RATE:.0f} s", f"{early} of {len(text.split())}"
            print(f"| {length} | {share} | {errors} | {wait_s:.2f} s | {plain_s:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
