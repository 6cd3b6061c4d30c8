"""Text to ids for the role, and ids to bytes for the transcript."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from gateway.errors import SetupError
from gateway.models.personaplex.config import PAD


@dataclass(frozen=True)
class Tokenizer:
    pieces: list[bytes]
    """A piece may be part of a character. Those of the ids up to `PAD` are never read."""
    split: Callable[[str], list[int]]

    def encode(self, text: str) -> list[int]:
        """The text's ids.

        Leaves out the id of an unknown character, which the model would take for the end of a pause.
        """
        return [token for token in self.split(text) if token > PAD]

    @classmethod
    def read(cls, file: Path, size: int) -> "Tokenizer":
        model = SentencePieceProcessor(model_proto=file.read_bytes())
        if model.vocab_size() != size:
            raise SetupError(f"The tokenizer {file} has {model.vocab_size()} pieces, and the model has {size}.")

        def piece(token: int) -> bytes:
            text: str = model.id_to_piece(token)
            return bytes.fromhex(text[3:5]) if model.is_byte(token) else text.replace("▁", " ").encode()

        return cls([piece(token) for token in range(size)], model.encode)

    @classmethod
    def for_random_weights(cls, size: int) -> "Tokenizer":
        """A tokenizer for random weights, with one id for each word."""

        def split(text: str) -> list[int]:
            return [PAD + 1 + zlib.crc32(word.encode()) % (size - PAD - 1) for word in text.split()]

        return cls([f" w{token}".encode() for token in range(size)], split)
