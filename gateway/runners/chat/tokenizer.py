"""A checkpoint's tokenizer, made ready to write prompts and read replies."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from gateway.errors import SetupError
from gateway.runners.chat.renderer import PromptRenderer
from gateway.runners.chat.reply import ReplyParsers
from gateway.runners.chat.toy_tokenizer import TOY_NAME, toy_tokenizer


class ChatTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, eos_ids: set[int], vocab_size: int) -> None:
        self.is_toy = tokenizer.name_or_path == TOY_NAME
        self.renderer = PromptRenderer(tokenizer)
        self.parsers = ReplyParsers(tokenizer, eos_ids, vocab_size)

    @classmethod
    def toy(cls, vocab_size: int) -> "ChatTokenizer":
        tokenizer = toy_tokenizer()
        return cls(tokenizer, {tokenizer.eos_token_id}, vocab_size)

    @classmethod
    def read(
        cls, folder: Path, model: Any, template_prefix: str = "", end_tokens: Sequence[str] = ()
    ) -> "ChatTokenizer":
        """`template_prefix` is Jinja, for a family to set the template's variables.

        `end_tokens` end a reply even if the checkpoint does not say so.
        """
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            # A multimodal checkpoint may keep its template with its processor.
            if not tokenizer.chat_template and (file := folder / "chat_template.json").exists():
                tokenizer.chat_template = json.loads(file.read_bytes()).get("chat_template")
        except (OSError, ValueError) as error:
            raise SetupError(f"Could not read the tokenizer in {folder}: {error}") from None
        if not tokenizer.chat_template:
            raise SetupError(f"The checkpoint in {folder} has no chat template. Use its instruction-tuned version.")
        if template_prefix:
            tokenizer.chat_template = template_prefix + tokenizer.chat_template
        # Checkpoints name the end of a turn in either place, or several in the first.
        named = model.generation_config.eos_token_id
        eos_ids = {*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id}
        eos_ids = {*eos_ids, *map(tokenizer.backend_tokenizer.token_to_id, end_tokens)} - {None}
        if not eos_ids:
            raise SetupError(f"The checkpoint in {folder} does not say which token ends a reply (eos_token_id).")
        return cls(tokenizer, eos_ids, model.config.get_text_config().vocab_size)
