"""The family's languages, its vocabulary, and its architecture for random weights."""

from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from tokenizers import Tokenizer
from transformers import ParakeetTDTConfig
from transformers.models.whisper.tokenization_whisper import LANGUAGES as LANGUAGE_NAMES

from gateway.engine.loader import Size

# Those of parakeet-tdt-0.6b-v3. A checkpoint's files do not name its languages.
_CODES = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk"
LANGUAGES = {code: LANGUAGE_NAMES[code] for code in _CODES.split()}

# The encoder's width, layers, heads and subsampling channels, the decoder's width, and the number of tokens.
_SIZES = {"tiny": (32, 2, 2, 8, 32, 65), "full": (1024, 24, 8, 256, 640, 8193)}


def read_pieces(folder: Path) -> dict[int, bytes]:
    """The text of each token but the special ones."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = {token_id for token_id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    pieces = {token_id: token for token, token_id in tokenizer.get_vocab().items() if token_id not in special}
    return {token_id: token.replace("▁", " ").encode() for token_id, token in pieces.items()}


def random_pieces(config: Any) -> dict[int, bytes]:
    """An invented word for each token, for random weights."""
    words = (" " + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    return dict(enumerate(word.encode() for word in islice(words, config.blank_token_id)))


def random_config(size: Size) -> Any:
    width, layers, heads, channels, decoder_width, tokens = _SIZES[size]
    encoder = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "subsampling_conv_channels": channels,
        "num_mel_bins": 128,
        "attention_bias": False,
        "convolution_bias": False,
        "scale_input": False,
    }
    return ParakeetTDTConfig(
        encoder_config=encoder, decoder_hidden_size=decoder_width, vocab_size=tokens, blank_token_id=tokens - 1
    )
