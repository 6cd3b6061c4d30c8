"""Qwen3-Omni: reads text, pictures, video and sound, and answers in text and, as it writes, in speech."""

from dataclasses import replace
from functools import partial

import torch
from transformers import Qwen3OmniMoeForConditionalGeneration

from gateway.engine.memory import MemoryNeeds, plan_streams, trim_heap
from gateway.models.qwen3_omni.config import Options, adjust_random, random_config, random_tokenizer
from gateway.models.qwen3_omni.processor import OmniProcessor
from gateway.models.qwen3_omni.runner import Qwen3OmniRunner
from gateway.models.qwen3_omni.speech import FIXED_PACE, SLOWEST_PACE
from gateway.models.qwen3_omni.talker import Talker
from gateway.models.qwen3_omni.thinker import Thinker
from gateway.models.qwen3_omni.towers import AudioTower, VisionTower
from gateway.runners.base import ModelSpec
from gateway.runners.chat.loading import ChatLoader, download
from gateway.runners.chat.options import MB
from gateway.runners.chat.tokenizer import ChatTokenizer

__all__ = ["download", "load", "memory_needs"]

# Activations, graphs, and the talker's and the vocoder's state.
_GPU_WORKING_BYTES = 4000 * MB
# The template would put an empty thought before each reply, which the talker was not trained to follow.
_NO_EMPTY_THOUGHT = "{%- set enable_thinking = true -%}"


def memory_needs(spec: ModelSpec) -> MemoryNeeds:
    options = Options.read(spec)
    needs = ChatLoader(spec, options, Qwen3OmniMoeForConditionalGeneration, random_config).memory_needs()
    more_bytes = int(options.feature_cache_mb * MB) + (0 if spec.device == "cpu" else _GPU_WORKING_BYTES)
    return replace(needs, least_state_bytes=needs.least_state_bytes + more_bytes)


def load(spec: ModelSpec) -> Qwen3OmniRunner:
    options, on_gpu = Options.read(spec), spec.device.startswith("cuda")
    plan_streams(spec.name, memory_needs(spec), torch.device(spec.device))
    loader = ChatLoader(spec, options, Qwen3OmniMoeForConditionalGeneration, random_config)
    prefix = _NO_EMPTY_THOUGHT if loader.config.enable_audio_output else ""
    tokenizer = ChatTokenizer.load(loader.checkpoint, loader.config, prefix, toy=random_tokenizer)
    stock = loader.load(adjust_random=partial(adjust_random, loader.config))
    thinker = Thinker(stock, options)
    vision_tower, audio_tower = VisionTower(stock.thinker.model.visual), AudioTower(stock.thinker.model.audio_tower)
    processor = OmniProcessor(vision_tower, audio_tower, tokenizer.renderer, options, thinker.limits, on_gpu)
    pace = loader.checkpoint.read(lambda folder: SLOWEST_PACE, lambda size: FIXED_PACE)
    talker = Talker(stock, thinker, options.talker_temperature, pace) if stock.has_talker else None
    del stock, loader
    trim_heap()
    runner = Qwen3OmniRunner(thinker, tokenizer, processor, talker)
    runner.warm_up(capture=on_gpu)
    return runner
