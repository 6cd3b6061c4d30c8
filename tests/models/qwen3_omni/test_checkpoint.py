import json
import shutil
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3OmniMoeForConditionalGeneration

from gateway.broker.messages import Tool
from gateway.engine import memory
from gateway.engine.sampler import SampledToken
from gateway.errors import SetupError
from gateway.models import qwen3_omni
from gateway.models.qwen3_omni import speech
from gateway.models.qwen3_omni.config import random_config, random_tokenizer
from gateway.runners.base import ModelSpec, TaskError
from gateway.runners.chat.tools import HERMES
from tests.models.chat_runs import answer, ask
from tests.models.qwen3_omni.reference import assert_equals, generate
from tests.models.qwen3_omni.runs import END, TOKENIZER, load_tiny, random_stock, sound, spoken
from tests.models.test_smolvlm import image

# As the published one does, it takes parts, and adds an empty thought if thinking is turned off.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
)
LETTERS = dict.fromkeys(TOKENIZER.encode("abcdefghijklmnop"), 50)


def publish(stock, folder):
    stock.save_pretrained(folder)
    tokenizer = random_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


@pytest.fixture(scope="module")
def published(stock, tmp_path_factory):
    return publish(stock, tmp_path_factory.mktemp("omni"))


def test_a_checkpoint_speaks_as_generate_does_until_its_text_and_its_speech_end(stock, tmp_path):
    stock, task = deepcopy(stock), spoken(sound(1.5), max_tokens=9, logit_bias=LETTERS | {END: 50}, top_logprobs=0)
    # Random weights seldom stop, so the ends of text and speech take over the rows of a token and a code that are used.
    endless = generate(stock, spoken(sound(1.5), max_tokens=9, logit_bias=LETTERS), frames=1)
    head = stock.thinker.lm_head.weight
    head[END] = 1.01 * head[next(token for token in endless.ids[2:] if token not in endless.ids[:2])]
    head = stock.talker.codec_head.weight
    head[2150] = 1.01 * head[generate(stock, task, frames=10).codes[-1][0]]
    outcome = answer(load_tiny(folder=publish(stock, tmp_path), talker_temperature=0), task)
    assert outcome.ids[-1] == END and outcome.end.reason == "stop" and outcome.job.speech.has_stopped
    assert outcome.job.speech.frames > len(outcome.ids)
    assert_equals(outcome, generate(stock, task, frames=30))


def test_words_before_a_call_are_spoken_and_a_talker_that_never_stops_is_cut_off(published, monkeypatch):
    model, task = load_tiny(folder=published), spoken("Hi", max_tokens=99)
    monkeypatch.setattr(speech, "MAX_FRAMES", 9)

    def reply(text):
        tokens = iter([*TOKENIZER.encode(text), END])
        monkeypatch.setattr(model._sampler, "sample", lambda *_: [SampledToken(next(tokens))])
        outcome = answer(model, task)
        return TOKENIZER.decode(outcome.job.speech.script.tokens), outcome.job.speech.frames, outcome.end.reason

    assert reply("Café") == ("Café", 9, "length")
    task.tools = [Tool("wave", parameters={"type": "object"})]
    assert reply(f"Wait.{HERMES.write('wave', {})}") == ("Wait.", 9, "tool_calls")


@pytest.mark.parametrize(
    ("key", "fault"),
    [
        ("thinker.model.layers.0.mlp.experts.3.gate_proj.weight", "lacks"),
        ("talker.code_predictor.lm_head.14.weight", "lacks"),
        ("talker.model.stray.weight", "has unused"),
    ],
)
def test_a_missing_or_unused_key_of_the_published_layout_fails(published, tmp_path, key, fault):
    shutil.copytree(published, tmp_path, dirs_exist_ok=True)
    weights = load_file(published / "model.safetensors")
    assert (key in weights) == (fault != "has unused")
    if weights.pop(key, None) is None:
        weights[key] = torch.ones(1)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(SetupError, match=fault):
        load_tiny(folder=tmp_path)


def test_a_checkpoint_without_a_talker_chats_in_text(stock, tmp_path):
    stock = deepcopy(stock)
    stock.disable_talker()
    stock.config.enable_audio_output = False
    model = load_tiny(folder=publish(stock, tmp_path))
    assert answer(model, ask(image(0), "What?", logit_bias=LETTERS)).text.isalpha() and not model.info.voices
    with pytest.raises(TaskError, match="no voice 'ethan'"):
        answer(model, spoken("Hi"))


def test_full_size_has_the_published_number_of_parameters():
    with torch.device("meta"):
        stock = Qwen3OmniMoeForConditionalGeneration(random_config("full"))
    assert round(stock.num_parameters() / 1e6) == 35_260


def test_a_device_that_is_too_small_is_refused_with_the_numbers_before_any_weight_is_made(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 24 * 10**9)
    monkeypatch.setattr("gateway.engine.loader.Checkpoint.load", None)
    with pytest.raises(SetupError, match=r"needs 71\.07 GB, and cpu has 24\.00 GB free"):
        qwen3_omni.load(ModelSpec("omni", "unused", "cpu", "full", {"precision": "bfloat16"}))


def test_random_weights_spread_tokens_over_the_experts_at_the_published_depth():
    config = random_config("tiny")
    text = config.thinker_config.text_config
    text.num_hidden_layers, text.num_experts, text.num_experts_per_tok, text.moe_intermediate_size = 48, 128, 8, 4
    model, chosen = random_stock(config, torch.device("cpu"), torch.float32).thinker.model.language_model, []
    model.layers[-1].mlp.gate.register_forward_hook(lambda module, inputs, outputs: chosen.append(outputs[2]))
    model(torch.arange(64)[None])
    # 32 tokens that chose independently would reach 112 experts.
    assert len(chosen[0][32:].unique()) > 85
