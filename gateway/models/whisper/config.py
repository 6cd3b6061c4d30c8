"""The family's settings, its vocabulary's files, and its architecture for random weights."""

from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any, Self

import msgspec
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import WhisperConfig
from transformers.models.whisper.tokenization_whisper import LANGUAGES, WhisperTokenizer

from gateway.engine.loader import Size
from gateway.errors import SetupError
from gateway.models.whisper.vocabulary import MULTILINGUAL_SIZE, Generation, Vocabulary
from gateway.runners.base import ModelSpec
from gateway.runners.transcription.transcriber import TranscriptionOptions

_TIMESTAMPS = 1501
# Width, encoder layers, decoder layers and mel bands, by a word in the model's name. The first that matches wins.
_PUBLISHED_SIZES = {
    "turbo": (1280, 32, 4, 128),
    "large-v3": (1280, 32, 32, 128),
    "large": (1280, 32, 32, 80),
    "medium": (1024, 24, 24, 80),
    "small": (768, 12, 12, 80),
    "tiny": (384, 4, 4, 80),
    "base": (512, 6, 6, 80),
}


class Options(TranscriptionOptions):
    short_context: bool | None = None
    """Whether a short clip is first tried without its padding to 30 s."""

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        options = super().of(spec)
        if options.short_context is None:
            options.short_context = spec.device == "cpu" and options.precision != "float32"
        if options.precision == "auto" and spec.device != "cpu":
            options.precision = "float16"  # What Whisper was trained in.
        return options


def read_vocabulary(config: Any, folder: Path) -> Vocabulary:
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json")):
        raise SetupError(f"The checkpoint in {folder} has no tokenizer. It needs tokenizer.json, or vocab.json.")
    # Older checkpoints keep these settings in config.json.
    file = next(filter(Path.exists, [folder / "generation_config.json", folder / "config.json"]))
    generation = msgspec.json.decode(file.read_bytes(), type=Generation)
    if generation.is_multilingual is None:
        generation.is_multilingual = config.vocab_size >= MULTILINGUAL_SIZE
    return Vocabulary(WhisperTokenizer.from_pretrained(folder).backend_tokenizer, generation)


def random_config(size: Size, source: str) -> Any:
    """A configuration for random weights.

    At full size, the published shape that `source` names, or else that of whisper-base.
    """
    name = next((word for word in _PUBLISHED_SIZES if word in source.lower()), "base")
    width, encoder_layers, decoder_layers, bands = _PUBLISHED_SIZES[name] if size == "full" else (64, 2, 2, 80)
    sizes = {"encoder_layers": encoder_layers, "decoder_layers": decoder_layers, "d_model": width}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_attention_heads": width // 64, f"{part}_ffn_dim": 4 * width}
    tokens = MULTILINGUAL_SIZE + (bands == 128) if size == "full" else 2048
    no_tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "begin_suppress_tokens"])
    return WhisperConfig(vocab_size=tokens, num_mel_bins=bands, decoder_start_token_id=0, **sizes, **no_tokens)


def random_vocabulary(config: Any) -> Vocabulary:
    """A vocabulary for random weights.

    Single bytes and four-letter words, then the real control tokens, then room for the timestamps.
    """
    names = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "startoflm", "startofprev"]
    control = [f"<|{name}|>" for name in [*names, "nospeech", "notimestamps"]]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    pieces += islice(words, config.vocab_size - len(pieces) - len(control) - _TIMESTAMPS)
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens(control)
    return Vocabulary(tokenizer, Generation(is_multilingual=True))
