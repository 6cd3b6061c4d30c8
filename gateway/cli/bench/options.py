"""The options of `omni-gateway bench`, apart from the code so that other commands do not import it."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("work", choices=["speech", "chat", "transcription", "realtime"])
    add("--url", default="http://127.0.0.1:8000/v1", help="default: %(default)s; the key is read from OPENAI_API_KEY")
    add("--model", help="default: OpenAI's name for the endpoint's usual model")
    add("--voice", default="alloy", help="default: %(default)s")
    add("--format", default="pcm", choices=["pcm", "wav", "mp3", "opus", "aac", "flac"], help="of speech")
    add("--text", help="to speak or to answer")
    add("--audio", type=Path, metavar="FILE", help="to transcribe or to say; by default the server speaks --text")
    add("--max-tokens", type=_positive(int), default=64, metavar="N", help="default: %(default)s")
    add("--requests", type=_positive(int), metavar="N", help="default: 20, or 4 for each client if that is more")
    add("--timeout", type=_positive(float), default=120, metavar="S", help="for one request; default: %(default)s")
    add("--out", type=Path, metavar="FOLDER", help="where to write WORK.json and WORK.svg; default: here", default=".")
    load = parser.add_mutually_exclusive_group().add_argument
    load("--clients", type=_positive(int), nargs="+", default=[1], metavar="N", help="a run for each; default: 1")
    load("--rate", type=_positive(float), metavar="R", help="requests a second, arriving at random")
    load("--search", type=_positive(int), metavar="MAX", help="find the most streams, up to MAX, that have no gap")
    add("--max-first-audio", type=_positive(float), default=2000, metavar="MS", help="for --search; default: 2000")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    """An argparse type for a finite number above zero."""

    def positive_number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError(text)
        return value

    return positive_number
