"""Whisper: transcription, and translation into English, from any checkpoint in transformers' layout."""

from functools import partial
from typing import Any

import torch
from transformers import WhisperConfig, WhisperForConditionalGeneration

from gateway.engine.linear import compact_linears, compute_dtype
from gateway.engine.loader import Checkpoint, empty_model
from gateway.engine.memory import MemoryNeeds, plan_streams, trim_heap, weight_bytes
from gateway.models.whisper.config import Options, random_config, random_vocabulary, read_vocabulary
from gateway.models.whisper.decoding import Whisper
from gateway.models.whisper.network import Network, stream_bytes
from gateway.models.whisper.vocabulary import Vocabulary
from gateway.runners.base import ModelSpec
from gateway.runners.transcription.runner import TranscriptionRunner, download_with_speaker_encoder
from gateway.runners.transcription.transcriber import MOST_CLIPS

# The activations of the encoder's captured batches.
_GRAPH_BYTES = 120 * 10**6


def download(spec: ModelSpec) -> None:
    download_with_speaker_encoder(spec)
    _vocabulary(spec, _empty_model(spec).config)


def memory_needs(spec: ModelSpec) -> MemoryNeeds:
    return _needs(spec, _empty_model(spec))


def load(spec: ModelSpec) -> TranscriptionRunner:
    checkpoint, device = Checkpoint(spec.source, spec.random_weights), torch.device(spec.device)
    options, stock = Options.of(spec), _empty_model(spec)
    max_jobs = plan_streams(spec.name, _needs(spec, stock), device)
    vocabulary = _vocabulary(spec, stock.config)

    def convert() -> Any:
        checkpoint.load(stock, device, compute_dtype(device, options.precision), key_map=_key_map)
        compact_linears(stock, options.precision)
        return stock

    converted = checkpoint.converted("int8", (), convert) if options.precision == "int8" else convert()
    network = Network(converted, options.precision, vocabulary.generation.alignment_heads, max_jobs)
    trim_heap()
    whisper = Whisper(network, vocabulary, options)
    runner = TranscriptionRunner(whisper, checkpoint, max_jobs, fallback=bool(options.fallback))
    runner.warm_up(capture=device.type == "cuda")
    return runner


def _empty_model(spec: ModelSpec) -> Any:
    checkpoint = Checkpoint(spec.source, spec.random_weights)
    config = checkpoint.read(WhisperConfig.from_pretrained, partial(random_config, source=spec.source))
    return empty_model(WhisperForConditionalGeneration, config)


def _vocabulary(spec: ModelSpec, config: Any) -> Vocabulary:
    checkpoint = Checkpoint(spec.source, spec.random_weights)
    return checkpoint.read(partial(read_vocabulary, config), lambda size: random_vocabulary(config))


def _needs(spec: ModelSpec, stock: Any) -> MemoryNeeds:
    options = Options.of(spec)
    dtype = compute_dtype(spec.device, options.precision)
    clip_bytes = stream_bytes(stock.config, dtype)
    least_bytes = 2 * clip_bytes + (0 if spec.device == "cpu" else _GRAPH_BYTES)
    return MemoryNeeds(weight_bytes(stock, dtype), least_bytes, clip_bytes, MOST_CLIPS, options.max_jobs)


def _key_map(stored: str) -> str:
    """The model's name for a stored weight. A checkpoint may have been saved without its head."""
    return stored if stored.startswith(("model.", "proj_out.")) else f"model.{stored}"
