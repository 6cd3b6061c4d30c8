"""Whisper's tokens: text, control tokens, and languages."""

import re

import msgspec
import torch
from tokenizers import Tokenizer, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from gateway.errors import quoted
from gateway.runners.base import TaskError

# Whisper's vocabularies are one token short of this when they are for English only.
MULTILINGUAL_SIZE = 51865

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
# Standard codes for which Whisper has another.
_CODES = {"jv": "jw", "nb": "no", "fil": "tl", "iw": "he", "cmn": "zh"}
_MAX_PROMPT_CHARACTERS = 8000


class Generation(msgspec.Struct):
    """The part of generation_config.json that decoding follows."""

    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    alignment_heads: list[tuple[int, int]] | None = None
    is_multilingual: bool | None = None


class Vocabulary:
    """Whisper's tokenizer, control tokens and languages. Ids below `end` are text."""

    def __init__(self, tokenizer: Tokenizer, generation: Generation) -> None:
        # A tokenizer that knows no added tokens cannot be talked into making one.
        self._text = Tokenizer(tokenizer.model)
        self._text.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        control = {token.content.strip("<|>"): id for id, token in tokenizer.get_added_tokens_decoder().items()}
        self.generation = generation
        self.multilingual = multilingual = bool(generation.is_multilingual)
        self.end = control["endoftext"]
        self.start = control["startoftranscript"]
        self.previous = control["startofprev"]
        self.no_timestamps = control["notimestamps"]
        self.no_speech = self.no_timestamps - 1  # Its name differs between checkpoints.
        self._translate, self._transcribe = control["translate"], control["transcribe"]
        self.language_tokens = {code: control[code] for code in LANGUAGES if code in control} if multilingual else {}
        self.languages = {code: LANGUAGES[code] for code in self.language_tokens or ["en"]}

    def language_code(self, language: str | None) -> str | None:
        """Reads a code, with or without a region, or an English name. None means that it has to be detected."""
        name = (language or "").strip().lower()
        if not name:
            return None if self.multilingual else "en"
        base = re.split("[-_]", name)[0]
        code = TO_LANGUAGE_CODE.get(name) or _CODES.get(base, base)
        if code not in self.languages:
            raise TaskError(
                f"The model does not know the language {quoted(language or '')}. Leave it out, or use one of: "
                f"{', '.join(sorted(self.languages))}.",
                "unsupported_language",
                "language",
            )
        return code

    def prompt(self, text: str, limit: int) -> list[int]:
        """At most `limit` tokens that present the end of `text` as what was said before."""
        if not (text := text.strip()[-_MAX_PROMPT_CHARACTERS:]):
            return []
        return [self.previous, *self._text.encode(" " + text).ids[1 - limit :]]

    def opening(self, language: str, translate: bool) -> list[int]:
        """The control tokens that start a transcript: its language, its task, and no timestamps."""
        tokens = [self.start]
        if self.multilingual:
            tokens += [self.language_tokens[language], self._translate if translate else self._transcribe]
        return [*tokens, self.no_timestamps]

    def suppressed(self, size: int) -> torch.Tensor:
        """What to add to the logits: row 0 for most tokens, and row 1 for the first."""
        bias = torch.zeros(2, size)
        bias[:, [*(self.generation.suppress_tokens or []), *range(self.end + 1, size)]] = -torch.inf
        bias[1, self.generation.begin_suppress_tokens or []] = -torch.inf
        return bias

    def token_bytes(self, token: int) -> bytes:
        return bytes(_BYTES[character] for character in self._text.id_to_token(token) or "")
