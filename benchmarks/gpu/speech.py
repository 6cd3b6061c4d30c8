"""The rows of VibeVoice and MOSS."""

from collections.abc import Callable

import torch
from transformers import VibeVoiceForConditionalGeneration

from benchmarks.gpu.clients import drive, measure, speak
from benchmarks.gpu.results import Row
from benchmarks.gpu.trial import Trial, places_for, seconds
from benchmarks.harness import FIRST_AUDIO, SENTENCE, median
from gateway.cli.bench.load import most_streams
from gateway.engine.pages import KVShape
from gateway.media.pcm import OUTPUT_RATE
from gateway.models.moss.checkpoint import Checkpoint
from gateway.models.moss.codec import LONG_CHUNK_FRAMES
from gateway.models.vibevoice.checkpoint import random_checkpoint
from tests.models.vibevoice.runs import generate

BATCH = 8
DIFFUSION_STEPS = 10
# With random weights each byte is a token, and a prompt has about as many again besides the text.
PROMPT_TOKENS = 2 * len(SENTENCE)
# Both are short beside a stream, so a server that is slower than real time cannot pass by making streams take turns.
SPREAD_S, MAX_FIRST_AUDIO_MS = 2, 2000


def vibevoice(trial: Trial) -> None:
    checkpoint, frames = random_checkpoint(trial.spec.source, trial.spec.random_weights), trial.scaled(150, 12)
    with torch.device("meta"):
        parts = VibeVoiceForConditionalGeneration(checkpoint.config).model
    once = parts.language_model.layers, parts.audio_tower.decoder, parts.semantic_tokenizer_encoder
    weights = trial.weight_bytes(*once, *[parts.diffusion_head] * DIFFUSION_STEPS)
    # The two branches hold half of the frames each, on average.
    state = (PROMPT_TOKENS + frames) * KVShape.of(checkpoint.config.text_config, trial.dtype).token_bytes
    frame_s = checkpoint.config.audio_config.hop_length / OUTPUT_RATE
    first_bytes = trial.weight_bytes(parts.language_model.layers) + weights
    targets = "18 times real time; 10 times transformers", "60 ms", "256, within 40 GB"
    row, speed = rows(trial, targets, 256, frames, frame_s, first_bytes, lambda streams: weights + streams * state)

    stock = checkpoint.load(trial.device, trial.dtype)

    def speak_stock(frames: int) -> None:
        generate(stock, checkpoint.vocabulary.control_ids, [0] * PROMPT_TOKENS, frames).audio[0].cpu()

    speak_stock(3)
    stock_speed = frames * frame_s / seconds(lambda: speak_stock(frames))
    trial.compare(row, f"{stock_speed:.2f} times; the gateway is {speed / stock_speed:.1f} times as fast")


def moss(trial: Trial) -> None:
    checkpoint, frames = Checkpoint.random(trial.spec.random_weights), trial.scaled(250, 20)
    language, config = checkpoint.language, checkpoint.config
    row_bytes = trial.weight_bytes(language.language_model.layers, *language.lm_heads[1:])
    codec_bytes = sum(each.nbytes for each in checkpoint.codec.decoder.parameters())
    ring_bytes = sum(each.shape.slot_bytes for each in checkpoint.codec.transformers)
    kv_bytes = (PROMPT_TOKENS + frames // 2) * KVShape.of(config.qwen3(), trial.dtype).token_bytes

    def frame_bytes(streams: int) -> float:
        return row_bytes + streams * kv_bytes + (codec_bytes + streams * ring_bytes) / LONG_CHUNK_FRAMES

    targets = "15 times real time", "120 ms", "192, within 70 GB"
    rows(trial, targets, 192, frames, 0.08, config.n_vq * row_bytes + codec_bytes, frame_bytes)


def rows(
    trial: Trial,
    targets: tuple[str, str, str],
    gpu_streams: int,
    frames: int,
    frame_s: float,
    first_bytes: int,
    frame_bytes: Callable[[int], float],
) -> tuple[Row, float]:
    """Returns the row of one stream, and its speed in times real time."""
    streams = trial.scaled(gpu_streams, BATCH)
    with trial.server(max_jobs=places_for(streams), frames=frames) as server:
        measure(trial, server, speak, requests=1)
        alone = measure(trial, server, speak)
        speed, most_speed = 1 / median(alone, "real-time factor"), frame_s / trial.reading_s(frame_bytes(1))
        audio_s = alone.per_second["seconds of audio"] / alone.per_second["requests"]
        row = trial.add(f"One stream of {audio_s:.1f} s", targets[0], f"{speed:.2f} times", f"{most_speed:.0f} times")
        floor = f"{1000 * trial.reading_s(first_bytes):.1f} ms"
        trial.add("First audio", targets[1], f"{median(alone, FIRST_AUDIO):.0f} ms", floor)

        gain = measure(trial, server, speak, BATCH, BATCH).per_second["seconds of audio"] / speed
        floor = f"{BATCH * frame_bytes(1) / frame_bytes(BATCH):.1f} times"
        trial.add(f"{BATCH} at once, against in turn", "", f"{gain:.2f} times as fast", floor)

        most, tries = drive(
            trial, server, speak, lambda load: most_streams(load, SPREAD_S, MAX_FIRST_AUDIO_MS, streams)
        )
        floor = f"{1000 * trial.reading_s(frame_bytes(streams)):.1f} ms of each {1000 * frame_s:.0f}, for {streams}"
        trial.add(
            "Streams in real time", targets[2], f"{most} of {streams}, in {trial.memory_gb(server):.1f} GB", floor
        )
        if errors := [each.errors for each in tries if each.errors]:
            raise SystemExit(f"Requests failed: {errors[0]}")
    return row, speed
