"""Kokoro through the server, beside kokoro-onnx on the same weights; and what decoding in windows costs in quality.

    python -m benchmarks.kokoro VOICES_DIR [speed] [windows] [words]

`speed` needs `pip install kokoro-onnx`. VOICES_DIR holds af_heart.bin and the other voices.
"""

import argparse
import tempfile
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import onnxruntime
import openai
import torch
from torch import Tensor
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from benchmarks.harness import SENTENCE, clock
from gateway.cli.bench.listener import AUDIBLE
from gateway.config.catalogue import CATALOGUE
from gateway.config.cpus import usable_cpus
from gateway.engine.hub import locate
from gateway.media.pcm import OUTPUT_RATE, from_pcm16
from gateway.models.kokoro.statistics import Normalizer
from gateway.models.kokoro.vocoder import FRAME_SAMPLES, Vocoder
from tests.models.whisper_runs import words_of
from tests.servers import serve

_TEXTS = {
    "af_heart": SENTENCE,
    "af_alloy": "Yes, of course. Shall I book a table by the window for Friday evening?",
    "am_michael": "She sells fresh fish at the market, but only when the weather is calm enough to sail.",
    "bf_emma": "Your parcel has left our warehouse and should reach you before the weekend.",
    "am_onyx": "Turn left at the bridge, then follow the river until you see an old stone church.",
}
_ROUNDS = 3


@torch.inference_mode()
def whole_decode(vocoder: Vocoder, features: Tensor, spectra: Tensor, styles: Tensor) -> Tensor:
    """One sentence in one pass, with its true statistics, as the published model runs."""
    frames = features.shape[-1] // 2
    normalizer = Normalizer(styles, torch.full((1, 1, frames), 1 / frames), torch.ones(1, 1))
    inputs = (each[None, :, None].contiguous(memory_format=torch.channels_last) for each in (features, spectra))
    return vocoder(*inputs, normalizer)[0]


def mel_distance_db(reference: np.ndarray, other: np.ndarray) -> float:
    """The mean difference of their mel spectra, over the cells within 60 dB of the reference's loudest."""
    filters = mel_filter_bank(513, 80, 0, OUTPUT_RATE / 2, OUTPUT_RATE, "slaney", "slaney")
    first, second = (
        spectrogram(each, window_function(1024), 1024, 256, power=2, mel_filters=filters, log_mel="dB")
        for each in (reference, other)
    )
    return float(np.abs(first - second)[first > first.max() - 60].mean())


def speed(voices_dir: Path) -> None:
    """The sides take turns, since the machine's speed drifts."""
    from kokoro_onnx import Kokoro

    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, af_heart=np.fromfile(voices_dir / "af_heart.bin", np.float32).reshape(-1, 1, 256))
        graph, options = locate(CATALOGUE["kokoro"].source, ["onnx/model.onnx"], []), onnxruntime.SessionOptions()
        options.intra_op_num_threads = usable_cpus()
        peer = Kokoro.from_session(onnxruntime.InferenceSession(str(graph / "onnx/model.onnx"), options), file.name)
        peer.create("Warm.", "af_heart")
        figures = []
        with serve("--model", "kokoro", config=_config(voices_dir)) as server:
            for _ in range(_ROUNDS):
                ours, started = _spoken(server.client), clock()
                samples, rate = peer.create(SENTENCE, "af_heart")
                taken_s = clock() - started
                first_s = taken_s + np.argmax(np.abs(samples) > AUDIBLE) / rate
                figures.append([*ours, 1000 * first_s, len(samples) / rate / taken_s])
    first_ms, times, peer_ms, peer_times = np.median(figures, axis=0)
    print(f"First audio: {first_ms:.0f} ms against {peer_ms:.0f}, {peer_ms / first_ms:.1f} times sooner")
    print(f"Throughput: {times:.2f} times real time against {peer_times:.2f}, a ratio of {times / peer_times:.2f}")


def _spoken(client: openai.OpenAI) -> tuple[float, float]:
    """The milliseconds to the first audible sample, and the seconds of audio for each second taken."""
    request = {"model": "kokoro", "voice": "af_heart", "input": SENTENCE, "response_format": "pcm"}
    started, first_s, pcm = clock(), 0.0, b""
    with client.audio.speech.with_streaming_response.create(**request) as reply:
        for chunk in reply.iter_bytes():
            first_s, pcm = first_s or clock() - started, pcm + chunk
    taken_s, samples = clock() - started, from_pcm16(pcm)
    return 1000 * (first_s + np.argmax(np.abs(samples) > AUDIBLE) / OUTPUT_RATE), len(samples) / OUTPUT_RATE / taken_s


def windows(voices_dir: Path) -> None:
    from gateway.models import kokoro
    from gateway.runners.base import ModelSpec
    from tests.models.test_kokoro import windows_of

    model = kokoro.load(ModelSpec("kokoro", CATALOGUE["kokoro"].source, options={"voices_dir": str(voices_dir)}))
    for voice, text in _TEXTS.items():
        stream, pieces = windows_of(model, text, voice)
        joined = np.concatenate(pieces)
        whole = whole_decode(model.synthesizer.vocoder, stream.features, stream.spectra, stream.styles).numpy()
        whole = whole[: stream.stop * FRAME_SAMPLES][-len(joined) :]
        level_db = 20 * np.log10(joined.std() / whole.std())
        print(f"{voice}: spectra differ by {mel_distance_db(whole, joined):.1f} dB, and levels by {level_db:+.1f} dB")


def words(voices_dir: Path) -> None:
    found = total = 0
    with serve("--model", "kokoro", "whisper-base", config=_config(voices_dir)) as server:
        for voice, text in _TEXTS.items():
            audio = server.client.audio.speech.create(model="kokoro", voice=voice, input=text).content
            heard = server.client.audio.transcriptions.create(model="whisper-base", file=("speech.mp3", audio)).text
            blocks = SequenceMatcher(None, words_of(text), words_of(heard), autojunk=False).get_matching_blocks()
            found, total = found + sum(block.size for block in blocks), total + len(words_of(text))
            print(f"{voice}: {heard}")
    print(f"{found} of {total} words came back.")


def _config(voices_dir: Path) -> str:
    return f"models.kokoro.voices_dir = '{voices_dir.resolve()}'"


def main() -> None:
    cases = {case.__name__: case for case in (speed, windows, words)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("voices_dir", type=Path)
    parser.add_argument("cases", nargs="*", choices=[*cases, "all"], default="all")
    options = parser.parse_args()
    for name in cases if "all" in options.cases else options.cases:
        cases[name](options.voices_dir)


if __name__ == "__main__":
    main()
