"""Word error rate and speed of a transcriber through the server, beside its peer with the same weights.

    python -m benchmarks.transcription whisper-base [--languages en es] [--seconds 300] [--clip FILE]

The speech is human: Debian's asterisk-core-sounds-LANGUAGE and asterisk-core-sounds-LANGUAGE-g722. A quarter of each
recording is clean, a quarter has noise, a quarter has echoes, and a quarter is coded as on a telephone line. Both sides
get the same file and its language. Whisper's peer needs faster-whisper.
"""

import argparse
import io
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import cached_assets_path

from benchmarks.harness import clock
from benchmarks.parakeet_onnx import onnx_int8
from gateway.config.catalogue import CATALOGUE
from tests.media import human
from tests.media.samples import RATE, read_audio, recording
from tests.servers import serve

Transcribe = Callable[[bytes, str], str]
"""From a file and its language to its text."""


def faster_whisper(name: str) -> Transcribe:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    folder = cached_assets_path("omni-gateway", "ctranslate2", name)
    if not (folder / "tokenizer.json").exists():
        kept = ["tokenizer.json", "preprocessor_config.json"]
        converter = TransformersConverter(CATALOGUE[name].source, copy_files=kept)
        converter.convert(str(folder), quantization="int8", force=True)
    threads = len(os.sched_getaffinity(0))
    pipeline = BatchedInferencePipeline(WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=threads))

    def transcribe(file: bytes, language: str) -> str:
        segments, _ = pipeline.transcribe(io.BytesIO(file), language, beam_size=1, batch_size=8)
        return "".join(segment.text for segment in segments)

    return transcribe


def mixed_recording(language: str, seconds: float) -> tuple[bytes, str]:
    """If the prompts run out, they come again in another order."""
    samples, text = np.zeros(0, np.float32), ""
    while len(samples) < seconds * RATE:
        more, said = human.monologue(language, seconds - len(samples) / RATE, seed=len(samples))
        samples, text = np.concatenate([samples, more]), f"{text} {said}"
    clean, noisy, echoing, coded = np.array_split(samples, 4)
    parts = [clean, human.noisy(noisy), human.reverberant(echoing), human.by_telephone(coded)]
    return recording(np.concatenate(parts)), text


def compare(sides: list[Transcribe], file: bytes, language: str, rounds: int) -> list[tuple[float, str]]:
    """Each side's least time, and its text. The sides take turns."""
    results: list[list[tuple[float, str]]] = [[] for _ in sides]
    for _ in range(rounds):
        for side, result in zip(sides, results, strict=True):
            started = clock()
            text = side(file, language)
            result.append((clock() - started, text))
    return [min(result) for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=[name for name, each in CATALOGUE.items() if each.serves == "transcription"])
    parser.add_argument("--languages", nargs="*", default=["en"], choices=["en", "es", "fr", "it", "ru"])
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--clip", type=Path, help="a short English recording, which is only timed")
    options = parser.parse_args()
    make_peer = faster_whisper if CATALOGUE[options.model].family == "whisper" else onnx_int8
    peer = make_peer(options.model)
    with serve("--model", options.model, config=f'models.{options.model}.device = "cpu"') as server:
        client = server.client.with_options(timeout=3600)

        def ours(file: bytes, language: str) -> str:
            return client.audio.transcriptions.create(model=options.model, file=file, language=language).text

        compare([ours, peer], recording(next(human.sentences("en"))[0]), "en", 1)
        print(f"| Recording | Word errors | {make_peer.__name__}'s | Time | {make_peer.__name__}'s | Times as fast |")
        print("|---|---|---|---|---|---|")
        cases = [(language, language, *mixed_recording(language, options.seconds)) for language in options.languages]
        if options.clip:
            cases.append((options.clip.name, "en", options.clip.read_bytes(), ""))
        for name, language, file, said in cases:
            (own_s, own), (peer_s, theirs) = compare([ours, peer], file, language, options.rounds if said else 5)
            (errors, words), (peer_errors, _) = (human.word_errors(said, text, language) for text in (own, theirs))
            rates = f"{errors / words:.1%} of {words} | {peer_errors / words:.1%}" if said else " | "
            length = f"{len(read_audio(file)) / RATE:.0f} s"
            print(f"| {name}, {length} | {rates} | {own_s:.2f} s | {peer_s:.2f} s | {peer_s / own_s:.2f} |", flush=True)


if __name__ == "__main__":
    main()
