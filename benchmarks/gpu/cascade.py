"""The rows of a cascade's parts, and of a call. All but Kokoro's need real weights, which decide a text's length."""

import numpy as np

from benchmarks import harness
from benchmarks.gpu import clients
from benchmarks.gpu.trial import REPEATS, Trial
from benchmarks.harness import FIRST_AUDIO, SENTENCE, median
from benchmarks.turn_latency import QUESTIONS, SILENCE_MS, audible
from gateway.media.pcm import OUTPUT_RATE, to_pcm16
from tests.media.samples import RATE, recording, speech
from tests.servers import serve

NO_TARGET = "None"


def transcriber(trial: Trial) -> None:
    sentence = speech(SENTENCE, "john", RATE)
    with trial.server() as server:
        for at_once, sentences in [(1, 1), (1, trial.scaled(60, 2)), (trial.scaled(32, 2), 1)]:
            samples = np.tile(sentence, sentences)
            requests, length_s = at_once * trial.scaled(REPEATS, 1), len(samples) / RATE
            file = recording(samples)
            result = harness.measure(server.url, "transcription", trial.spec.name, at_once, requests, recording=file)
            speed = f"{requests * length_s / result.seconds:.1f} times real time"
            trial.add(f"{at_once} at once, {length_s:.0f} s each", NO_TARGET, speed)


def kokoro(trial: Trial) -> None:
    with trial.server() as server:
        clients.measure(trial, server, clients.speak, requests=1)
        for at_once in (1, trial.scaled(32, 2)):
            result = clients.measure(trial, server, clients.speak, at_once, at_once * trial.scaled(REPEATS, 1))
            speed = f"{result.per_second['seconds of audio']:.1f} times real time"
            first = f"first audio {median(result, FIRST_AUDIO):.0f} ms"
            trial.add(f"{at_once} at once, 30 words each", NO_TARGET, f"{first}; {speed}; {result.underruns} gaps")


def voice_to_voice(trial: Trial) -> None:
    """Without a GPU, the starter preset stands in."""
    preset, calls = "gpu" if trial.on_gpu else "starter", trial.scaled(32, 1)
    question = speech(QUESTIONS[1], "john", OUTPUT_RATE)
    utterance = to_pcm16(question[: audible(question)[-1]])
    with serve("--preset", preset, "--device", trial.spec.device) as server:
        result = harness.measure(server.url, "realtime", "assistant", calls, REPEATS * calls, utterance=utterance)
    middle, p95, _ = (each - SILENCE_MS for each in result.percentiles(FIRST_AUDIO))
    subject = f"The {preset} preset, {calls} calls at once: voice to voice, past turn detection"
    trial.add(subject, "200 ms", f"median {middle:.0f} ms; p95 {p95:.0f}")
