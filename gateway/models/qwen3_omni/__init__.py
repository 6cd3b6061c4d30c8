"""Qwen3-Omni: reads text, pictures, video and sound, and answers in text and, as it writes, in speech."""

from dataclasses import replace
from functools import partial

from transformers import Qwen3OmniMoeForConditionalGeneration

from gateway.engine.memory import MB, MemoryNeeds, trim_heap
from gateway.engine.quantization import INT8, Scheme
from gateway.models.qwen3_omni.config import Options, adjust_random, random_config, random_tokenizer
from gateway.models.qwen3_omni.processor import OmniProcessor
from gateway.models.qwen3_omni.runner import Qwen3OmniRunner
from gateway.models.qwen3_omni.speech import FIXED_PACE, SLOWEST_PACE
from gateway.models.qwen3_omni.talker import Talker
from gateway.models.qwen3_omni.thinker import Thinker
from gateway.models.qwen3_omni.towers import AudioTower, VisionTower
from gateway.runners.base import ModelSpec
from gateway.runners.chat.loading import ChatLoader, download
from gateway.runners.chat.tokenizer import ChatTokenizer

__all__ = ["download", "load", "memory_needs"]

# A reply's part of the talker's cache, and the vocoder's state and activations.
_SPEECH_BYTES = 40 * MB
# The talker caches each token that the thinker does, in a fifth of the space, and a tapped state is kept too.
_TALKER_KV_OVERHEAD = 0.25
# The talker's longest speech, and the graphs of its three stages and of the audio tower.
_GPU_TALKER_BYTES = 300 * MB
# Nine tenths of the weights are experts. At 4 bits, only large groups leave room for a call in 24 GB.
_EXPERTS = {"int8": INT8, "int4": Scheme(4, 128)}
_OTHER_LAYERS = r"^thinker\.(lm_head|model\.(language_model\.layers|visual\.blocks|audio_tower\.layers))\."
# The template would put an empty thought before each reply, which the talker was not trained to follow.
_NO_EMPTY_THOUGHT = "{%- set enable_thinking = true -%}"


def memory_needs(spec: ModelSpec) -> MemoryNeeds:
    return _needs(_loader(spec, Options.read(spec)), spec.device)


def load(spec: ModelSpec) -> Qwen3OmniRunner:
    options, on_gpu = Options.read(spec), spec.device.startswith("cuda")
    loader = _loader(spec, options)
    prefix = _NO_EMPTY_THOUGHT if loader.config.enable_audio_output else ""
    tokenizer = ChatTokenizer.load(loader.checkpoint, loader.config, prefix, toy=random_tokenizer)
    stock = loader.load(_needs(loader, spec.device), adjust_random=partial(adjust_random, loader.config))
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


def _loader(spec: ModelSpec, options: Options) -> ChatLoader:
    loader = ChatLoader(spec, options, Qwen3OmniMoeForConditionalGeneration, random_config)
    scheme = _EXPERTS.get(options.precision)
    loader.rules = {r"\.experts\.": scheme, _OTHER_LAYERS: INT8} if scheme else {}
    return loader


def _needs(loader: ChatLoader, device: str) -> MemoryNeeds:
    needs = loader.memory_needs(_SPEECH_BYTES)
    least_bytes = needs.least_state_bytes + (0 if device == "cpu" else _GPU_TALKER_BYTES)
    kv_cache = needs.kv_cache and needs.kv_cache._replace(overhead=_TALKER_KV_OVERHEAD)
    return replace(needs, least_state_bytes=least_bytes, kv_cache=kv_cache)
