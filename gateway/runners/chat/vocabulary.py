"""The bytes that each token stands for."""

import re

from transformers import PreTrainedTokenizerFast

from gateway.runners.chat.template import END_THINK, THINK
from gateway.runners.chat.tools import HERMES

# A reply is parsed as text, so these are kept even where a checkpoint flags them as special.
_TAGS = {THINK, END_THINK, HERMES.opening.strip(), HERMES.closing.strip()}

# Byte-level BPE writes a visible Latin-1 byte as itself, and the others, in order, as the characters from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_TO_LATIN_1 = dict(enumerate((byte for byte in range(0x100) if byte not in _VISIBLE), start=0x100))
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """Reads byte-level BPE and SentencePiece tokens. Special and unassigned ids stand for nothing."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, eos_ids: set[int], size: int) -> None:
        self.eos_ids = eos_ids
        self.size = size
        self._backend = tokenizer.backend_tokenizer
        self._byte_level = self._backend.decoder is not None and self._backend.decoder.decode(["aĠb"]) == "a b"
        self._added = {
            token_id: b"" if token.special and token.content not in _TAGS else token.content.encode()
            for token_id, token in self._backend.get_added_tokens_decoder().items()
        }
        self.think_id: int | None = self._backend.token_to_id(THINK)
        self.call_id: int | None = self._backend.token_to_id(HERMES.opening.strip())

    def piece(self, token_id: int) -> bytes:
        """The bytes that a token stands for."""
        if token_id in self.eos_ids:
            return b""
        if token_id in self._added:
            return self._added[token_id]
        token: str = self._backend.id_to_token(token_id) or ""
        if self._byte_level:
            return token.translate(_TO_LATIN_1).encode("latin-1", "replace")
        if fallback := _FALLBACK_BYTE.fullmatch(token):
            return bytes.fromhex(fallback[1])
        return token.replace("▁", " ").encode()

    def prose(self, token_id: int) -> bytes:
        """The bytes that a token stands for in free text, where no grammar applies."""
        return self.piece(token_id)

    def tokenize(self, text: str) -> list[int]:
        """The tokenizer's own tokens for the text, which may add a space or normalise it."""
        ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        return ids
