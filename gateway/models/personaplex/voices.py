"""The published voices."""

import io
import re
import tarfile
from pathlib import Path, PurePosixPath

import numpy as np
import torch

from gateway.broker.messages import Voice
from gateway.errors import SetupError
from gateway.models.personaplex.config import CODEBOOKS, STREAMS, Sizes
from gateway.models.personaplex.prompt import VoicePrompt

_GROUPS = {"NATF": 4, "NATM": 4, "VARF": 5, "VARM": 5}
_MADE_UP_FRAMES = 50


def describe(name: str) -> Voice:
    """A published voice's listing, with the gender that its name gives."""
    match = re.fullmatch(r"(?:NAT|VAR)([FM])\d+", name)
    return Voice(name, "en", match and ("female" if match[1] == "F" else "male"))


def read_voices(archive: Path, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> dict[str, VoicePrompt]:
    """Reads the published voices from their archive. Unpacks nothing to disk, and unpickles nothing but tensors."""
    files = {}
    with tarfile.open(archive) as members:
        for member in members:
            path = PurePosixPath(member.name)
            # Archives made on a Mac have a hidden companion for each file.
            wanted = member.isfile() and path.suffix == ".pt" and not path.name.startswith(".")
            if wanted and (file := members.extractfile(member)):
                files[path.stem] = file.read()
    if not files:
        raise SetupError(f"There are no voices in {archive}.")
    voices = {}
    for name in sorted(files):
        try:
            voices[name] = _read_voice(files[name], sizes, device, dtype)
        except Exception as error:  # Unpickling a damaged file can raise anything.
            raise SetupError(f"{name}.pt in {archive} is not a voice of this model ({type(error).__name__}).") from None
    return voices


def _read_voice(file: bytes, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> VoicePrompt:
    """Reads one published voice: its prompt's embeddings, and the ids that were still in its delay cache."""
    saved = torch.load(io.BytesIO(file), map_location="cpu", weights_only=True)
    count = len(saved["embeddings"])
    embeddings = saved["embeddings"].reshape(count, sizes.temporal.width).to(device, dtype)
    # A ring of the latest columns, of which the newest has only its delayed streams written.
    ring = saved["cache"].reshape(STREAMS, -1).T.long().numpy()
    column, following = ring[count % len(ring)], ring[(count + 1) % len(ring)]
    voice = VoicePrompt(embeddings, column[None], following)
    columns = voice.with_role([], sizes)
    if columns.min() < 0 or columns[:, 0].max() > sizes.text_vocabulary or columns[:, 1:].max() > sizes.codebook_size:
        raise ValueError
    return voice


def random_voices(sizes: Sizes) -> dict[str, VoicePrompt]:
    """For random weights: random codes under the published names."""
    names = [f"{group}{number}" for group, count in _GROUPS.items() for number in range(count)]
    codes = np.random.default_rng(0).integers(sizes.codebook_size, size=(len(names), _MADE_UP_FRAMES, CODEBOOKS))
    return {name: VoicePrompt.from_codes(each, sizes) for name, each in zip(names, codes, strict=True)}
