"""Tokenizers in the styles of the chat families, and ways to write a reply without a model."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from gateway.broker.messages import Chat, Message, Token, Tool
from gateway.config.catalogue import CATALOGUE
from gateway.engine.hub import locate
from gateway.runners.chat.renderer import PromptRenderer
from gateway.runners.chat.reply import ReplyParsers
from gateway.runners.chat.toy_tokenizer import ToyVocabulary, toy_tokenizer
from gateway.runners.chat.vocabulary import Vocabulary

QWEN = r"""
{%- if tools %}
    {{- '<|im_start|>system\nTools go in <tool_call></tool_call> tags.' }}
    {%- for tool in tools %}{{ '\n' ~ tool | tojson }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for turn in messages %}
    {%- if turn.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + turn.content + '\n</tool_response>' }}
    {%- else %}
        {{- '<|im_start|>' + turn.role + '\n' + turn.content.split('</think>')[-1] }}
    {%- endif %}
    {%- for call in turn.tool_calls or [] %}
        {{- '\n<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}"""

LLAMA_3 = r"""
{{- '<|begin_of_text|>' }}
{%- for tool in tools or [] %}{{ tool | tojson(indent=4) + '\n\n' }}{% endfor %}
{%- for turn in messages %}
    {{- '<|start_header_id|>' + turn.role.replace('tool', 'ipython') + '<|end_header_id|>\n\n' }}
    {%- if 'tool_calls' not in turn %}
        {{- turn.content | trim }}
    {%- elif turn.tool_calls | length > 1 %}
        {{- raise_exception('One call at a time') }}
    {%- else %}
        {%- set call = turn.tool_calls[0].function %}
        {{- '{"name": "' + call.name + '", "parameters": ' + call.arguments | tojson + '}' }}
    {%- endif %}
    {{- '<|eot_id|>' }}
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"""

STRICT = r"""<s>
{%- for turn in messages %}
    {%- if turn.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif %}
    {{- '[INST]' + turn.content + '[/INST]' if turn.role == 'user' else turn.content + '</s>' }}
{%- endfor %}"""

STYLES = ["smollm2", "smolvlm", "qwen", "reasoner", "llama3", "sentencepiece"]

WEATHER = Tool(
    "get_weather",
    "The weather in a city.",
    {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]},
)
CLOCK = Tool("get_time")


@cache
def tokenizer_of(style: str) -> PreTrainedTokenizerFast:
    if style in CATALOGUE:
        return AutoTokenizer.from_pretrained(locate(CATALOGUE[style].source, required=["tokenizer.json"]))
    if style == "toy":
        return toy_tokenizer()
    if style == "sentencepiece":
        return PreTrainedTokenizerFast(tokenizer_object=_sentencepiece(), eos_token="</s>", chat_template=STRICT)
    backend = Tokenizer.from_str(tokenizer_of("smollm2").backend_tokenizer.to_str())
    if style == "llama3":
        names = ["begin_of_text", "start_header_id", "end_header_id", "eot_id", "python_tag"]
        backend.add_special_tokens([f"<|{name}|>" for name in names])
        return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|eot_id|>", chat_template=LLAMA_3)
    # As in Qwen's checkpoints, these are tokens of their own but are not flagged as special.
    tags = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    backend.normalizer = normalizers.NFC()
    ending = "<think>\n\n</think>\n\n" if style == "qwen" else "<think>\n"
    template = QWEN + f"{{% if {'not enable_thinking' if style == 'qwen' else 'true'} %}}{ending}{{% endif %}}"
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)


def _sentencepiece() -> Tokenizer:
    """Like Llama 2's: it marks the start of a word, and spells in bytes what it does not know."""
    merges = [("▁", "a"), ("▁", '"'), ('"', ":"), ("h", "e"), ("t", "he"), ("▁", "the")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127)), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["<s>", "</s>", "[INST]", "[/INST]"])
    return backend


@cache
def prompter_of(style: str) -> PromptRenderer:
    return PromptRenderer(tokenizer_of(style))


@cache
def replies_of(style: str) -> ReplyParsers:
    tokenizer = tokenizer_of(style)
    # A checkpoint's output layer is often wider than its vocabulary.
    kind = ToyVocabulary if style == "toy" else Vocabulary
    return ReplyParsers(tokenizer, kind(tokenizer, {tokenizer.eos_token_id}, len(tokenizer) + 7))


def chat(*messages: Message, **settings) -> Chat:
    return Chat(list(messages) or [Message("user", ["Hello"])], **settings)


@dataclass
class Written:
    tokens: list[Token]
    finished: str | None

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def reasoning(self) -> str:
        return "".join(token.reasoning for token in self.tokens)

    @property
    def calls(self) -> list[tuple[str, str]]:
        """Names and arguments, put together as a client would."""
        calls = []
        for delta in (delta for token in self.tokens for delta in token.calls):
            if delta.name is not None:
                calls.append((delta.name, ""))
            assert delta.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + delta.arguments)
        return calls


def write(style: str, task: Chat, wish: str | list[int] = "", *, seed: int = 0, limit: int = 2000) -> Written:
    """Follows `wish` until the mask forbids it, draws at random from then on, and ends when nothing is asked of it."""
    tokenizer, random = tokenizer_of(style), np.random.default_rng(seed)
    wished = tokenizer.encode(wish, add_special_tokens=False) if isinstance(wish, str) else wish
    wished = [*wished, tokenizer.eos_token_id] if wish else []
    reply, tokens = replies_of(style).start(task), []
    while not reply.finished and len(tokens) < limit:
        mask = reply.allowed()
        if wished and (mask is None or mask[wished[0]]):
            token_id = wished.pop(0)
        elif mask is None:
            token_id = tokenizer.eos_token_id
        else:
            wished = []
            # Often one of the first ids, which are single characters, or a string would hardly ever be closed.
            short = np.flatnonzero(mask[:100])
            token_id = int(random.choice(short if len(short) and random.random() < 0.7 else np.flatnonzero(mask)))
        tokens.append(reply.push(token_id, last=len(tokens) + 1 == limit))
    return Written(tokens, reply.finished)
