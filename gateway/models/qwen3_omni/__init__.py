"""Qwen3-Omni: reads text, pictures, video and sound, and answers in text and, as it writes, in speech."""

import torch

from gateway.engine.memory import trim_heap
from gateway.models.qwen3_omni.checkpoint import load_stock
from gateway.models.qwen3_omni.model import Qwen3Omni
from gateway.models.qwen3_omni.options import Options
from gateway.models.qwen3_omni.processor import OmniProcessor
from gateway.models.qwen3_omni.speaker import Speaker
from gateway.models.qwen3_omni.thinker import Thinker
from gateway.models.qwen3_omni.towers import AudioTower, VisionTower
from gateway.runners.base import ModelSpec
from gateway.runners.chat.loading import download

__all__ = ["download", "load"]


def load(spec: ModelSpec) -> Qwen3Omni:
    device = torch.device(spec.device)
    options, on_gpu = spec.read_options(Options).for_device(device), device.type == "cuda"
    stock, tokenizer = load_stock(spec, options)
    thinker = Thinker(stock, options)
    vision_tower, audio_tower = VisionTower(stock.thinker.model.visual), AudioTower(stock.thinker.model.audio_tower)
    processor = OmniProcessor(vision_tower, audio_tower, tokenizer.renderer, options, thinker.limits, on_gpu)
    speaker = None
    if stock.has_talker:
        # Random weights would stop at random, and so are given a fixed number of frames for each token.
        may_stop, prompt_tokens = not tokenizer.is_toy, len(thinker.pool.layers[0])
        speaker = Speaker(stock, thinker.limits, prompt_tokens, options.talker_temperature, may_stop)
    del stock
    trim_heap()
    model = Qwen3Omni(thinker, tokenizer, processor, speaker)
    model.warm_up(capture=on_gpu)
    return model
