"""The recordings that give the model its voices, since it has none of its own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import soxr
from msgspec import Struct

from gateway.broker.messages import Audio, Done, Event, Speak, Voice
from gateway.errors import MediaError, SetupError
from gateway.media.audio import decode_audio
from gateway.media.pcm import OUTPUT_RATE, from_pcm16
from gateway.models import piper
from gateway.runners.base import ModelSpec, Runner

_MIN_SAMPLE_S, _MAX_SAMPLE_S = 0.5, 60
_TONE_S = 2
_TARGET_RMS = 10 ** (-25 / 20)
_SILENT_RMS = 10 ** (-70 / 20)
# No greeting: the model takes one for the start of a podcast, and may add music.
_PASSAGE = (
    "The ferry left the harbour just before dawn, while most of the town was still asleep. "
    "By noon we could see the islands, and the wind had begun to change."
)


class VoiceSetting(Struct, forbid_unknown_fields=True):
    """A voice in the configuration, which is cloned from a recording."""

    file: str
    gender: Literal["female", "male"] | None = None
    language: str | None = None


@dataclass(frozen=True)
class Recording:
    """A named voice and the samples that it is cloned from."""

    voice: Voice
    samples: np.ndarray


@dataclass(frozen=True)
class _Stock:
    """How a stock voice's recording is made: by which Piper voice, and at what pitch."""

    reader: str
    gender: Literal["female", "male"]
    pitch: float = 1


# Piper voices that were trained on recordings in the public domain.
_READERS = {"ljspeech": "en_US-ljspeech-medium", "john": "en_US-john-medium", "cori": "en_GB-cori-high"}
PIPER = ModelSpec("piper", "rhasspy/piper-voices", options={"voices": _READERS})
_STOCK = {
    "ljspeech": _Stock("ljspeech", "female"),
    "john": _Stock("john", "male"),
    "cori": _Stock("cori", "female"),
    "john-low": _Stock("john", "male", pitch=0.85),  # So that four speakers can differ.
}


def stock_recordings(folder: Path) -> list[Recording]:
    """Has Piper read a passage in each stock voice. The same on every worker, because Piper's noise is seeded."""
    readers = piper.load(PIPER)
    return [Recording(Voice(name, "en", each.gender), _read_passage(readers, each)) for name, each in _STOCK.items()]


def stock_tones(size: str) -> list[Recording]:
    """A tone in place of each stock voice's recording, for random weights, with no download."""
    phases = 700 * np.arange(_TONE_S * OUTPUT_RATE) / OUTPUT_RATE
    voices = [Voice(name, "en", stock.gender) for name, stock in _STOCK.items()]
    return [Recording(voice, np.sin(phases * harmonic)) for harmonic, voice in enumerate(voices, 1)]


def _read_passage(readers: Runner[Any], stock: _Stock) -> np.ndarray:
    """Has Piper speak the passage, shifted to the stock voice's pitch."""
    # Slowing a recording lowers its pitch, so it is read faster to begin with.
    slot = readers.prepare(Speak(_PASSAGE, stock.reader, speed=1 / stock.pitch), "")
    events: list[Event] = []
    while not events or not isinstance(events[-1], Done):
        events += readers.step([slot])[slot]
    samples = from_pcm16(b"".join(event.pcm for event in events if isinstance(event, Audio)))
    return soxr.resample(samples, OUTPUT_RATE * stock.pitch, OUTPUT_RATE)


def read_recording(name: str, setting: str | VoiceSetting) -> Recording:
    setting = VoiceSetting(setting) if isinstance(setting, str) else setting
    try:
        blocks = decode_audio(Path(setting.file).expanduser().read_bytes(), max_seconds=_MAX_SAMPLE_S, rate=OUTPUT_RATE)
        samples = np.concatenate(list(blocks))
        check_sample(samples)
    except (OSError, MediaError) as error:
        raise SetupError(f"Cannot use {setting.file} as the voice {name!r}: {error}") from None
    return Recording(Voice(name, setting.language, setting.gender), samples)


def check_sample(samples: np.ndarray) -> None:
    """Raises `MediaError` if a voice's sample is too short, too long or silent."""
    seconds = len(samples) / OUTPUT_RATE
    if not _MIN_SAMPLE_S <= seconds <= _MAX_SAMPLE_S:
        message = f"A voice sample must last from {_MIN_SAMPLE_S} to {_MAX_SAMPLE_S} s, and this lasts {seconds:.1f} s."
        raise MediaError(message, "invalid_audio")
    if samples.std() < _SILENT_RMS:
        raise MediaError("The voice sample is silent.", "invalid_audio")


def level(samples: np.ndarray) -> np.ndarray:
    """Scales samples to the loudness of the training data, or as near as it gets without clipping."""
    levelled: np.ndarray = samples * (_TARGET_RMS / np.sqrt(np.square(samples).mean()))
    return levelled / max(1, np.abs(levelled).max())
