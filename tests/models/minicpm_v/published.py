"""A tiny checkpoint in the published layout, and the inputs that transformers makes for it."""

from functools import cache
from types import SimpleNamespace

import torch
from tokenizers import AddedToken, Tokenizer
from transformers import (
    MiniCPMV4_6ForConditionalGeneration,
    MiniCPMV4_6ImageProcessorPil,
    MiniCPMV4_6Processor,
    PreTrainedTokenizerFast,
)

from gateway.models.minicpm_v.config import random_config
from gateway.runners.chat.toy_tokenizer import toy_tokenizer
from tests.models.chat_runs import random_model

CROP_SIDE = 224
"""Half of the published size, for speed."""

TEMPLATE = r"""
{%- macro text(content) %}
    {%- if content is string %}{{ content }}{% else %}
        {%- for part in content %}
            {{- (part.text if part.type == 'text' else '<|' + part.type + '_pad|>') + ('' if loop.last else '\n') }}
        {%- endfor %}
    {%- endif %}
{%- endmacro %}
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for turn in messages %}
    {%- if turn.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + text(turn.content) + '\n</tool_response>' }}
    {%- else %}
        {{- '<|im_start|>' + turn.role + '\n' + text(turn.content) }}
    {%- endif %}
    {%- for call in turn.tool_calls or [] %}
        {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
        {%- for key, value in call.function.arguments | items %}
            {{- '<parameter=' + key + '>\n' + (value if value is string else value | tojson) + '\n</parameter>\n' }}
        {%- endfor %}
        {{- '</function>\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n<think>\n' + ('' if enable_thinking else '\n</think>\n\n') }}"""


@cache
def tokenizer():
    backend = Tokenizer.from_str(toy_tokenizer().backend_tokenizer.to_str())
    tags = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    named = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    for name in ("image", "slice", "image_id"):
        named |= {f"{name}_start_token": f"<{name}>", f"{name}_end_token": f"</{name}>"}
    ends = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, extra_special_tokens=named, **ends)


def write_checkpoint(folder, crop_side=CROP_SIDE, **text_settings):
    """Returns transformers' model."""
    words, config = tokenizer(), random_config("tiny")
    config.image_token_id, config.video_token_id = words.image_token_id, words.video_token_id
    config.text_config.layer_types = ["linear_attention", "full_attention"] * 2
    config.text_config.update(text_settings)
    model = random_model(MiniCPMV4_6ForConditionalGeneration, config)
    for name, weight in model.model.language_model.named_parameters():
        if name.endswith("A_log"):  # One head remembers for hundreds of tokens, so that stale state would show.
            weight.copy_(torch.linspace(-6, 0, len(weight)))
    model.generation_config.eos_token_id = words.eos_token_id
    for part in (model, words, MiniCPMV4_6ImageProcessorPil(scale_resolution=crop_side)):
        part.save_pretrained(folder)
    return model


class _Processor(MiniCPMV4_6Processor):
    def check_argument_for_proper_class(self, name, argument):
        """The real video processor needs torchvision."""


def stock_inputs(content, images, **settings):
    no_video = SimpleNamespace(slice_mode=False, downsample_mode="16x")
    words = tokenizer()
    text = words.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    return _Processor(MiniCPMV4_6ImageProcessorPil(scale_resolution=CROP_SIDE), no_video, words)(
        images or None, text, **settings
    )
