"""Kokoro's voices. Each is a table of styles, with a row for each length of sentence, and they can be averaged."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gateway.broker.messages import Voice
from gateway.errors import SetupError
from gateway.media.pcm import OUTPUT_RATE
from gateway.models.kokoro.phonemes import LANGUAGES, KokoroPhonemizer
from gateway.models.kokoro.planner import MAX_IDS, STYLE_SIZE
from gateway.runners.sentence.runner import Speaker
from gateway.text.blends import read_blend

TABLE_SHAPE = (MAX_IDS - 2, 2 * STYLE_SIZE)

# The best of each language and gender, by their maker's grades, come first, and so are the defaults.
_FIRST = ("af_heart", "am_michael", "bf_emma", "bm_george")
_OPENAI_VOICES = {
    "alloy": "af_alloy",
    "ash": "am_fenrir",
    "ballad": "bm_george",
    "cedar": "am_michael",
    "coral": "af_bella",
    "echo": "am_echo",
    "fable": "bm_fable",
    "marin": "af_heart",
    "nova": "af_nova",
    "onyx": "am_onyx",
    "sage": "af_sarah",
    "shimmer": "af_aoede",
    "verse": "am_puck",
}


@dataclass
class KokoroSpeaker(Speaker):
    """A Kokoro voice: one or more style tables, each with its weight."""

    blend: list[tuple[Tensor, float]]

    def style(self, ids: int) -> Tensor:
        """The voice's style vector for a sentence of that many ids, of which two only pad it."""
        return torch.stack([table[ids - 3] * weight for table, weight in self.blend]).sum(0)


class Voices:
    """The voices whose languages are installed, and blends of them."""

    def __init__(self, tables: dict[str, Tensor], vocabulary: dict[str, int]) -> None:
        installed = {letter: language for letter, language in LANGUAGES.items() if language.is_installed}
        self._phonemizers = {letter: KokoroPhonemizer(language, vocabulary) for letter, language in installed.items()}
        names = dict.fromkeys(name for name in [*_FIRST, *sorted(tables)] if name in tables and name[0] in installed)
        if not names:
            raise SetupError("Kokoro has no voice that it can use. Set `voices_dir` to a folder with af_heart.bin.")
        self._tables = {name: tables[name] for name in names}
        self.aliases = {alias: name for alias, name in _OPENAI_VOICES.items() if name in names}
        self.listed = [
            Voice(name, installed[name[0]].code, "female" if name[1] == "f" else "male", installed[name[0]].region)
            for name in names
        ]

    def speaker(self, name: str) -> KokoroSpeaker:
        """The speaker for a voice or a blend. A blend speaks the language of its first voice."""
        blend = read_blend(name) or [(name, 1.0)]
        tables = [(self._tables[member], weight) for member, weight in blend]
        return KokoroSpeaker(self._phonemizers[blend[0][0][0]], OUTPUT_RATE, 1.0, tables)


def read_tables(folder: Path) -> dict[str, Tensor]:
    """Reads each voice's style table.

    The files named as the published ones are: a letter for the language, one for the gender, and a name.
    """
    tables = {}
    for path in folder.glob("[a-z][fm]_*.bin"):
        values = np.fromfile(path, "<f4")
        if values.size != np.prod(TABLE_SHAPE) or not np.isfinite(values).all():
            raise SetupError(f"{path} is not a Kokoro voice, which has {TABLE_SHAPE[0]} x {TABLE_SHAPE[1]} floats.")
        tables[path.stem] = torch.from_numpy(values).view(TABLE_SHAPE)
    return tables
