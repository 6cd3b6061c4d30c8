"""VibeVoice 1.5B and 7B: speech in up to four cloned voices, streamed a frame at a time."""

from functools import partial
from typing import Any

import msgspec
import torch
from transformers import VibeVoiceForConditionalGeneration

from gateway.broker.messages import ModelInfo
from gateway.engine.linear import compute_dtype, layer_rules
from gateway.engine.loader import Checkpoint, empty_model, transformers_key_map
from gateway.engine.memory import MemoryNeeds, plan_streams, trim_heap, weight_bytes
from gateway.engine.pages import KVShape
from gateway.engine.quantization import Rules
from gateway.errors import SetupError
from gateway.models import piper
from gateway.models.vibevoice import config, voices
from gateway.models.vibevoice.network import TOKENS_PER_STREAM, VibeVoiceNetwork, pool_tokens
from gateway.models.vibevoice.prompt import MAX_SPEAKERS, Prompter, Vocabulary, fixed_bounds, open_bounds
from gateway.models.vibevoice.stream import VibeVoiceStream
from gateway.models.vibevoice.voices import VoiceSetting
from gateway.runners.base import ModelSpec
from gateway.runners.frame_speech.runner import FrameSpeechRunner, SpeechOptions

# About 40 s of English: enough context for natural phrasing, and little to repeat after a worker is lost.
_PIECE_CHARS = 600
# A worker keeps one slot in eight for live calls, so this many serve 256 other streams.
_GPU_STREAMS, _CPU_STREAMS = 292, 8
# A frame's activations and state, as a multiple of the codec's first layer's output.
_FRAME_SIGNALS = 64
# Reading a prompt or encoding a voice takes about as much as this many frames.
_SCRATCH_FRAMES = 96


class Options(SpeechOptions):
    voices: dict[str, str | VoiceSetting] = msgspec.field(default_factory=dict)
    stock_voices: bool = True


def download(spec: ModelSpec) -> None:
    checkpoint = Checkpoint(spec.source, spec.random_weights)
    checkpoint.download()
    checkpoint.read(Vocabulary.read, Vocabulary.for_random_weights)
    if spec.read_options(Options).stock_voices:
        checkpoint.read(lambda folder: piper.download(voices.PIPER), lambda size: None)


def memory_needs(spec: ModelSpec) -> MemoryNeeds:
    options, stock = spec.read_options(Options), empty_stock(spec)
    text, audio = stock.config.text_config, stock.config.audio_config
    dtype = compute_dtype(spec.device, options.precision, quantizes=True)
    token_bytes = KVShape.of(text, dtype).token_bytes
    frame_bytes = _FRAME_SIGNALS * audio.hop_length * audio.num_filters * dtype.itemsize
    return MemoryNeeds(
        weight_bytes=weight_bytes(stock, dtype, _rules(spec)),
        least_state_bytes=pool_tokens(1) * token_bytes + (1 + _SCRATCH_FRAMES) * frame_bytes,
        stream_bytes=TOKENS_PER_STREAM * token_bytes + frame_bytes,
        most_streams=_CPU_STREAMS if spec.device == "cpu" else _GPU_STREAMS,
        fixed_streams=options.max_jobs,
    )


def load(spec: ModelSpec) -> FrameSpeechRunner[VibeVoiceStream]:
    options, device = spec.read_options(Options), torch.device(spec.device)
    checkpoint = Checkpoint(spec.source, spec.random_weights)
    streams = plan_streams(spec.name, memory_needs(spec), device)
    added = [voices.read_recording(name, setting) for name, setting in options.voices.items()]
    stock = checkpoint.read(voices.stock_recordings, voices.stock_tones) if options.stock_voices else []
    if not (recordings := {recording.voice.name: recording for recording in stock + added}):
        raise SetupError(f"Model {spec.name!r} has no voices. Add one to its setting `voices`, or keep `stock_voices`.")
    vocabulary = checkpoint.read(Vocabulary.read, Vocabulary.for_random_weights)
    network = VibeVoiceNetwork(load_stock(spec), vocabulary.control_ids, streams, options.precision)
    # Random weights would stop at random, so they speak for as long as the text takes.
    bounds = checkpoint.read(lambda folder: open_bounds, lambda size: fixed_bounds)
    prompter = Prompter(vocabulary, network, recordings, bounds)
    info = ModelInfo(
        "speech",
        streams,
        voices=[recording.voice for recording in recordings.values()],
        random_weights=bool(spec.random_weights),
        piece_chars=_PIECE_CHARS,
        max_speakers=MAX_SPEAKERS,
        clones=True,
    )
    runner = FrameSpeechRunner(info, network, prompter.start, prompter.clips)
    trim_heap()
    runner.warm_up(capture=device.type == "cuda")
    return runner


def empty_stock(spec: ModelSpec) -> Any:
    """The transformers model, with empty weights."""
    settings = Checkpoint(spec.source, spec.random_weights).read(
        config.read, partial(config.for_random_weights, spec.source)
    )
    return empty_model(VibeVoiceForConditionalGeneration, settings)


def load_stock(spec: ModelSpec) -> Any:
    """The transformers model, with its weights loaded."""
    stock, device = empty_stock(spec), torch.device(spec.device)
    dtype = compute_dtype(device, spec.read_options(Options).precision, quantizes=True)
    key_map = transformers_key_map(stock, config.renames(stock.config))
    checkpoint = Checkpoint(spec.source, spec.random_weights)
    checkpoint.load(stock, device, dtype, key_map=key_map, adjust_random=config.adjust_random, rules=_rules(spec))
    return stock


def _rules(spec: ModelSpec) -> Rules:
    """Which layers the loader quantises."""
    return layer_rules(spec.device, spec.read_options(Options).precision, r"language_model\.layers")
