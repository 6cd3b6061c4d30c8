"""NVIDIA's Parakeet TDT: a conformer encoder, and a small decoder that says how long each of its tokens lasts."""

from typing import Any

import torch
from transformers import ParakeetFeatureExtractor, ParakeetForTDT, ParakeetTDTConfig

from gateway.engine.linear import compute_dtype
from gateway.engine.loader import Checkpoint, empty_model, transformers_key_map
from gateway.engine.memory import MemoryNeeds, plan_streams, trim_heap, weight_bytes
from gateway.models.parakeet.config import random_config, random_pieces, read_pieces
from gateway.models.parakeet.decoding import Parakeet
from gateway.models.parakeet.network import Decoder, Encoder, stream_bytes
from gateway.runners.base import ModelSpec
from gateway.runners.transcription.runner import TranscriptionRunner, download_with_speaker_encoder
from gateway.runners.transcription.transcriber import MOST_CLIPS, TranscriptionOptions

# The activations of the encoder's captured batches.
_GRAPH_BYTES = 120 * 10**6


def download(spec: ModelSpec) -> None:
    download_with_speaker_encoder(spec, "tokenizer.json", "*processor_config.json")


def memory_needs(spec: ModelSpec) -> MemoryNeeds:
    return _needs(spec, _empty_model(spec))


def load(spec: ModelSpec) -> TranscriptionRunner:
    checkpoint, device = Checkpoint(spec.source, spec.random_weights), torch.device(spec.device)
    options, stock = TranscriptionOptions.of(spec), _empty_model(spec)
    max_jobs, bands = plan_streams(spec.name, _needs(spec, stock), device), stock.config.encoder_config.num_mel_bins
    pieces = checkpoint.read(read_pieces, lambda size: random_pieces(stock.config), "tokenizer.json")
    extractor = checkpoint.read(ParakeetFeatureExtractor.from_pretrained, lambda size: ParakeetFeatureExtractor(bands))

    def convert() -> tuple[Decoder, Encoder]:
        checkpoint.load(stock, device, compute_dtype(device, options.precision), key_map=transformers_key_map(stock))
        return Decoder(stock, options.precision), Encoder(stock, options.precision)

    decoder, encoder = checkpoint.converted("int8", (), convert) if options.precision == "int8" else convert()
    decoder.allocate(max_jobs)
    trim_heap()
    parakeet = Parakeet(encoder, decoder, extractor, pieces, fallback=bool(options.fallback))
    runner = TranscriptionRunner(parakeet, checkpoint, max_jobs, fallback=bool(options.fallback))
    runner.warm_up(capture=device.type == "cuda")
    return runner


def _empty_model(spec: ModelSpec) -> Any:
    config = Checkpoint(spec.source, spec.random_weights).read(ParakeetTDTConfig.from_pretrained, random_config)
    return empty_model(ParakeetForTDT, config)


def _needs(spec: ModelSpec, stock: Any) -> MemoryNeeds:
    options = TranscriptionOptions.of(spec)
    dtype = compute_dtype(spec.device, options.precision)
    clip_bytes = stream_bytes(stock.config, dtype)
    least_bytes = 2 * clip_bytes + (0 if spec.device == "cpu" else _GRAPH_BYTES)
    return MemoryNeeds(weight_bytes(stock, dtype), least_bytes, clip_bytes, MOST_CLIPS, options.max_jobs)
