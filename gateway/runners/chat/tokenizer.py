"""A checkpoint's tokenizer, made ready to write prompts and read replies."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from gateway.engine.loader import Checkpoint, Size
from gateway.errors import SetupError
from gateway.runners.chat.renderer import PromptRenderer
from gateway.runners.chat.reply import ReplyParsers
from gateway.runners.chat.toy_tokenizer import ToyVocabulary, toy_tokenizer
from gateway.runners.chat.vocabulary import Vocabulary


class _Generation(msgspec.Struct):
    """The sampling defaults in generation_config.json."""

    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    top_k: int | None = None


class ChatTokenizer:
    """A model's prompt renderer, reply parsers and sampling defaults."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        vocabulary: Vocabulary,
        sampling_defaults: dict[str, Any] | None = None,
    ) -> None:
        self.sampling_defaults = sampling_defaults or {}
        self.is_toy = isinstance(vocabulary, ToyVocabulary)
        self.renderer = PromptRenderer(tokenizer)
        self.parsers = ReplyParsers(tokenizer, vocabulary)

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        config: Any,
        template_prefix: str = "",
        end_tokens: Sequence[str] = (),
        toy: Callable[[], PreTrainedTokenizerFast] = toy_tokenizer,
    ) -> "ChatTokenizer":
        """Reads the checkpoint's tokenizer.

        `template_prefix` is Jinja, for a family to set the template's variables.

        `end_tokens` end a reply even if the checkpoint does not say so. `toy` makes the tokenizer for random weights.
        """
        size = config.get_text_config().vocab_size

        def read(folder: Path) -> ChatTokenizer:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            # Without its files, transformers makes one that knows only its special tokens.
            if not tokenizer.encode("a", add_special_tokens=False):
                raise SetupError(f"The checkpoint in {folder} has no vocabulary. It needs its tokenizer.json.")
            tokenizer.chat_template = template_prefix + _template(folder, tokenizer)
            return cls(
                tokenizer,
                Vocabulary(tokenizer, _eos_ids(folder, config, tokenizer, end_tokens), size),
                _sampling_defaults(folder),
            )

        def make_random(_: Size) -> ChatTokenizer:
            tokenizer = toy()
            return cls(tokenizer, ToyVocabulary(tokenizer, {tokenizer.eos_token_id}, size))

        return checkpoint.read(read, make_random, "tokenizer*")


def _template(folder: Path, tokenizer: PreTrainedTokenizerFast) -> str:
    """The checkpoint's chat template. Raises if it has none."""
    template = tokenizer.chat_template
    # A multimodal checkpoint may keep its template with its processor.
    if not template and (file := folder / "chat_template.json").exists():
        template = json.loads(file.read_bytes()).get("chat_template")
    if not template:
        raise SetupError(f"The checkpoint in {folder} has no chat template. Use its instruction-tuned version.")
    return tokenizer.get_chat_template() if isinstance(template, dict) else template


def _eos_ids(folder: Path, config: Any, tokenizer: PreTrainedTokenizerFast, end_tokens: Sequence[str]) -> set[int]:
    """The tokens that end a reply.

    Checkpoints name the end of a turn in their tokenizer or in their settings, which may list several.
    """
    if (folder / "generation_config.json").exists():
        named = GenerationConfig.from_pretrained(folder).eos_token_id
    else:
        named = GenerationConfig.from_model_config(config).eos_token_id
    eos_ids = {*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id}
    eos_ids = {*eos_ids, *map(tokenizer.backend_tokenizer.token_to_id, end_tokens)} - {None}
    if not eos_ids:
        raise SetupError(f"The checkpoint in {folder} does not say which token ends a reply (eos_token_id).")
    return eos_ids


def _sampling_defaults(folder: Path) -> dict[str, Any]:
    """The checkpoint's sampling defaults, from its file: transformers would add its own, such as a top_k of 50."""
    file = folder / "generation_config.json"
    settings = msgspec.json.decode(file.read_bytes(), type=_Generation) if file.exists() else _Generation()
    return {name: value for name, value in msgspec.structs.asdict(settings).items() if value is not None}
