"""MOSS-VoiceGenerator: speech in a voice that it invents from a written description."""

from functools import partial

import torch

from gateway.broker.messages import ModelInfo
from gateway.engine.linear import compute_dtype, layer_rules
from gateway.engine.loader import Checkpoint, empty_weights
from gateway.engine.memory import MemoryNeeds, plan_streams, trim_heap, weight_bytes
from gateway.engine.pages import KVShape
from gateway.errors import SetupError
from gateway.models.moss.codec import Codec, CodecWeights, adjust_random, codec_key
from gateway.models.moss.config import (
    CodecConfig,
    LanguageConfig,
    Options,
    random_codec_config,
    random_language_config,
    read_config,
)
from gateway.models.moss.network import TOKENS_PER_STREAM, LanguageWeights, MossNetwork
from gateway.models.moss.prompt import Prompter, read_tokenizer
from gateway.models.moss.stream import MossStream
from gateway.models.moss.voices import VOICES
from gateway.runners.base import ModelSpec
from gateway.runners.chat.toy_tokenizer import toy_tokenizer
from gateway.runners.frame_speech.runner import FrameSpeechRunner

# About two minutes of English. The context must hold two pieces, since each goes on from the first.
_PIECE_CHARS = 1500
# A worker keeps one slot in eight for live calls, so this many serve 192 other streams.
_GPU_STREAMS, _CPU_STREAMS = 220, 8
# For graphs and a step's activations.
_GPU_SCRATCH_BYTES = 10**9
_LAYERS = r"language_model\.layers"


def download(spec: ModelSpec) -> None:
    for checkpoint in _checkpoints(spec):
        checkpoint.download()
    _checkpoints(spec)[0].read(read_tokenizer, lambda size: None, "tokenizer.json")


def memory_needs(spec: ModelSpec) -> MemoryNeeds:
    options, on_cpu = spec.read_options(Options), spec.device == "cpu"
    language, codec = empty_parts(spec)
    dtype = _compute_dtype(spec)
    token_bytes = KVShape.of(language.language_model.config, dtype).token_bytes
    ring_bytes = sum(transformer.shape.slot_bytes for transformer in codec.transformers)
    stored = torch.float16 if on_cpu and options.precision != "float32" else dtype
    # Padding rows have rings of their own.
    least_bytes = 2 * ring_bytes + MossNetwork.context_tokens * token_bytes
    return MemoryNeeds(
        weight_bytes=weight_bytes(language, stored, layer_rules(spec.device, options.precision, _LAYERS))
        + weight_bytes(codec, torch.float32),
        least_state_bytes=least_bytes + (0 if on_cpu else _GPU_SCRATCH_BYTES),
        stream_bytes=ring_bytes + TOKENS_PER_STREAM * token_bytes,
        most_streams=_CPU_STREAMS if on_cpu else _GPU_STREAMS,
        fixed_streams=options.max_jobs,
    )


def load(spec: ModelSpec) -> FrameSpeechRunner[MossStream]:
    options, device, dtype = spec.read_options(Options), torch.device(spec.device), _compute_dtype(spec)
    streams = plan_streams(spec.name, memory_needs(spec), device)
    checkpoint, codec_checkpoint = _checkpoints(spec)
    language, codec = empty_parts(spec)
    tokenizer = checkpoint.read(read_tokenizer, lambda size: toy_tokenizer(), "tokenizer.json")
    prompter = Prompter(tokenizer, language.config)
    # A CPU converts a layer at a time, so that it never holds them all in float32.
    rules = layer_rules(device, options.precision, _LAYERS)
    checkpoint.load(language, device, None if device.type == "cpu" else dtype, rules=rules)
    codec_checkpoint.load(codec, device, torch.float32, key_map=codec_key, adjust_random=adjust_random)
    network = MossNetwork(language, Codec(codec, language.config.n_vq, streams, options.precision), options, dtype)
    del language  # Frees the whole text head, of which the network keeps two rows.
    trim_heap()
    is_random = bool(spec.random_weights)
    info = ModelInfo("speech", streams, voices=VOICES, random_weights=is_random, piece_chars=_PIECE_CHARS, designs=True)
    runner = FrameSpeechRunner(info, network, prompter.start)
    runner.warm_up(capture=device.type == "cuda")
    return runner


def empty_parts(spec: ModelSpec) -> tuple[LanguageWeights, CodecWeights]:
    """The language model and the codec, built with empty weights."""
    checkpoint, codec_checkpoint = _checkpoints(spec)
    config = checkpoint.read(partial(read_config, LanguageConfig), random_language_config)
    codec_config = codec_checkpoint.read(partial(read_config, CodecConfig), random_codec_config)
    with empty_weights():
        return LanguageWeights(config), CodecWeights(codec_config)


def _checkpoints(spec: ModelSpec) -> tuple[Checkpoint, Checkpoint]:
    """The language model's checkpoint, and the codec's."""
    codec = spec.read_options(Options).codec
    return Checkpoint(spec.source, spec.random_weights), Checkpoint(codec, spec.random_weights)


def _compute_dtype(spec: ModelSpec) -> torch.dtype:
    precision = spec.read_options(Options).precision
    dtype = compute_dtype(spec.device, precision, quantizes=True)
    if dtype == torch.float16 and precision == "float16":
        raise SetupError('MOSS overflows in precision "float16" on a GPU. Use "auto", "bfloat16" or "float32".')
    return torch.float32 if dtype == torch.float16 else dtype
