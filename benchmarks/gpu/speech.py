"""The rows of VibeVoice and MOSS."""

from collections.abc import Callable

from benchmarks.gpu.clients import drive, measure, speak
from benchmarks.gpu.results import Row
from benchmarks.gpu.trial import Trial, places_for, seconds
from benchmarks.harness import FIRST_AUDIO, SENTENCE, median
from gateway.cli.bench.load import most_streams
from gateway.engine.pages import KVShape
from gateway.media.pcm import OUTPUT_RATE
from gateway.models import moss as moss_family
from gateway.models import vibevoice as vibevoice_family
from gateway.models.moss.codec import LONG_CHUNK_FRAMES
from gateway.models.vibevoice.prompt import Vocabulary
from tests.models.vibevoice.runs import generate

BATCH = 8
DIFFUSION_STEPS = 10
# With random weights each byte is a token, and a prompt has about as many again besides the text.
PROMPT_TOKENS = 2 * len(SENTENCE)
# Both are short beside a stream, so a server that is slower than real time cannot pass by making streams take turns.
SPREAD_S, MAX_FIRST_AUDIO_MS = 2, 2000


def vibevoice(trial: Trial) -> None:
    parts, frames = vibevoice_family.empty_stock(trial.spec).model, trial.scaled(150, 12)
    once = parts.language_model.layers, parts.audio_tower.decoder, parts.semantic_tokenizer_encoder
    weights = trial.weight_bytes(*once, *[parts.diffusion_head] * DIFFUSION_STEPS)
    # The two branches hold half of the frames each, on average.
    state = (PROMPT_TOKENS + frames) * KVShape.of(parts.config.text_config, trial.dtype).token_bytes
    frame_s = parts.config.audio_config.hop_length / OUTPUT_RATE
    first_bytes = trial.weight_bytes(parts.language_model.layers) + weights
    targets = "Real-time factor 0.055; 10 times as fast as transformers", "60 ms", "256, within 40 GB"
    row, factor = rows(trial, targets, 256, frames, frame_s, first_bytes, lambda streams: weights + streams * state)

    stock, control_ids = vibevoice_family.load_stock(trial.spec), Vocabulary.for_random_weights("tiny").control_ids

    def speak_stock(frames: int) -> None:
        generate(stock, control_ids, [0] * PROMPT_TOKENS, frames).audio[0].cpu()

    speak_stock(3)
    stock_factor = seconds(lambda: speak_stock(frames)) / (frames * frame_s)
    trial.compare(row, f"factor {stock_factor:.3f}; the gateway is {stock_factor / factor:.1f} times as fast")


def moss(trial: Trial) -> None:
    (language, codec), frames = moss_family.empty_parts(trial.spec), trial.scaled(250, 20)
    row_bytes = trial.weight_bytes(language.language_model.layers, *language.lm_heads[1:])
    codec_bytes = sum(each.nbytes for each in codec.decoder.parameters())
    ring_bytes = sum(each.shape.slot_bytes for each in codec.transformers)
    kv_bytes = (PROMPT_TOKENS + frames // 2) * KVShape.of(language.language_model.config, trial.dtype).token_bytes

    def frame_bytes(streams: int) -> float:
        return row_bytes + streams * kv_bytes + (codec_bytes + streams * ring_bytes) / LONG_CHUNK_FRAMES

    targets = "Real-time factor 0.067", "120 ms", "192, within 70 GB"
    rows(trial, targets, 192, frames, 0.08, language.config.n_vq * row_bytes + codec_bytes, frame_bytes)


def rows(
    trial: Trial,
    targets: tuple[str, str, str],
    gpu_streams: int,
    frames: int,
    frame_s: float,
    first_bytes: int,
    frame_bytes: Callable[[int], float],
) -> tuple[Row, float]:
    """Returns the row of one stream, and its real-time factor: the time taken over the length of the audio."""
    streams = trial.scaled(gpu_streams, BATCH)
    with trial.server(max_jobs=places_for(streams), frames=frames) as server:
        measure(trial, server, speak, requests=1)
        alone = measure(trial, server, speak)
        factor, least = median(alone, "real-time factor"), trial.reading_s(frame_bytes(1)) / frame_s
        audio_s = alone.per_second["seconds of audio"] / alone.per_second["requests"]
        row = trial.add(f"One stream of {audio_s:.1f} s", targets[0], f"factor {factor:.3f}", f"factor {least:.3f}")
        floor = f"{1000 * trial.reading_s(first_bytes):.1f} ms"
        trial.add("First audio", targets[1], f"{median(alone, FIRST_AUDIO):.0f} ms", floor)

        gain = measure(trial, server, speak, BATCH, BATCH).per_second["seconds of audio"] * factor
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
    return row, factor
