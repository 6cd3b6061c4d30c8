"""Reads the configuration file, with the checks that need more than the `config` package knows."""

from pathlib import Path

from gateway.config import Config, read_config
from gateway.errors import SetupError
from gateway.text.lexicon import Lexicon


def load_config(path: Path | None) -> Config:
    config = read_config(path)
    try:
        Lexicon(config.speech.lexicon)
    except ValueError as error:
        raise SetupError(f"Cannot use the configuration file {path}: {error}") from None
    return config
