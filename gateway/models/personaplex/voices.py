"""The published voices, and custom ones from a recording."""

import io
import re
import tarfile
from collections.abc import Generator
from pathlib import Path, PurePosixPath

import av
import numpy as np
import torch
from torch import Tensor

from gateway.broker.messages import Sample, Voice
from gateway.engine.devices import upload
from gateway.engine.features import Encode
from gateway.errors import SetupError
from gateway.media.pcm import OUTPUT_RATE, from_pcm16
from gateway.models.personaplex.mimi import Encoder, Mimi
from gateway.models.personaplex.prompt import VoicePrompt
from gateway.models.personaplex.sizes import CODEBOOKS, FRAME_SAMPLES, STREAMS, Sizes
from gateway.runners.base import TaskError

_GROUPS = {"NATF": 4, "NATM": 4, "VARF": 5, "VARM": 5}
_MADE_UP_FRAMES = 50
# A voice stays in the attention window for the whole call, so it is kept short.
_MAX_SAMPLE_S = 10
_FRAMES_AT_ONCE = 25
_TARGET_LUFS = -24.0
_SILENT_LUFS = -70.0


def describe(name: str) -> Voice:
    match = re.fullmatch(r"(?:NAT|VAR)([FM])\d+", name)
    return Voice(name, "en", match and ("female" if match[1] == "F" else "male"))


def read_voices(archive: Path, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> dict[str, VoicePrompt]:
    """Unpacks nothing to disk, and unpickles nothing but tensors."""
    files = {}
    try:
        with tarfile.open(archive) as members:
            for member in members:
                path = PurePosixPath(member.name)
                # Archives made on a Mac have a hidden companion for each file.
                wanted = member.isfile() and path.suffix == ".pt" and not path.name.startswith(".")
                if wanted and (file := members.extractfile(member)):
                    files[path.stem] = file.read()
    except (OSError, EOFError, tarfile.TarError) as error:
        raise SetupError(f"Could not read the voices in {archive}: {error}") from None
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


def made_up_voices(sizes: Sizes) -> dict[str, VoicePrompt]:
    """For random weights: random codes under the published names."""
    names = [f"{group}{number}" for group, count in _GROUPS.items() for number in range(count)]
    codes = np.random.default_rng(0).integers(sizes.codebook_size, size=(len(names), _MADE_UP_FRAMES, CODEBOOKS))
    return {name: VoicePrompt.from_codes(each, sizes) for name, each in zip(names, codes, strict=True)}


def plan_encoding(sample: Sample, mimi: Mimi) -> tuple[int, Encode]:
    """How many frames a custom voice has, and the work of turning them into codes."""
    samples = from_pcm16(sample.pcm[: 2 * _MAX_SAMPLE_S * OUTPUT_RATE])
    if (loudness := loudness_lufs(samples)) <= _SILENT_LUFS:
        raise TaskError("The voice's sample is silent, or shorter than half a second.", "invalid_audio", "voice")
    frames = as_frames(samples * 10 ** ((_TARGET_LUFS - loudness) / 20))

    def encode() -> Generator[None, None, Tensor]:
        encoder, codes = Encoder(mimi, 1, _FRAMES_AT_ONCE), []
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            stretch = upload(frames[start : start + _FRAMES_AT_ONCE].reshape(1, -1), mimi.device, np.float32)
            codes.append(encoder(stretch, *upload([[1], [start]], mimi.device))[0].cpu())
            yield
        return torch.cat(codes)

    return len(frames), encode


def as_frames(samples: np.ndarray) -> np.ndarray:
    return np.pad(samples, (0, -len(samples) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)


def loudness_lufs(samples: np.ndarray) -> float:
    """Integrated loudness, by ITU-R BS.1770."""
    if len(samples) < OUTPUT_RATE / 2:
        return _SILENT_LUFS
    graph = av.filter.Graph()
    source = graph.add_abuffer(format="flt", sample_rate=OUTPUT_RATE, layout="mono")
    graph.link_nodes(source, graph.add("ebur128", "metadata=1"), graph.add("abuffersink")).configure()
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = OUTPUT_RATE
    graph.push(frame)
    # The meter labels each tenth of a second with its reading so far.
    readings = [graph.pull().metadata["lavfi.r128.I"] for _ in range(len(samples) // (OUTPUT_RATE // 10))]
    return float(readings[-1])
