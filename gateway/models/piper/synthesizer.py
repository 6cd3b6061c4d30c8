"""Piper's voices, loaded."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from piper import PiperConfig, PiperVoice
from piper.config import PhonemeType

from gateway.broker.messages import Speak, Voice
from gateway.errors import SetupError
from gateway.models.piper.config import VoiceSetting
from gateway.models.piper.vits import load_vits
from gateway.runners.sentence.phonemes import Phonemizer
from gateway.runners.sentence.postprocess import gain_for
from gateway.runners.sentence.runner import Speaker, Synthesizer, Utterance, sentence_model_info

# Names and digits can be read in nearly every language.
_LEVEL_SAMPLE = "Anna, Maria 2 3 7 16"

Samples = Iterator[np.ndarray]


class PiperPhonemizer(Phonemizer):
    """Turns text into a Piper voice's phonemes.

    Safe to use from several threads, since piper-tts has a lock around espeak.
    """

    def __init__(self, config: PiperConfig) -> None:
        self._piper = PiperVoice(session=None, config=config)
        ids = config.phoneme_id_map
        self.widths = {phoneme: len(each) + len(ids["_"]) for phoneme, each in ids.items()}
        # Without a pause to start from, voices swallow the first sound: "Hello" becomes "allow".
        self.lead_in = [mark for mark in ". " if mark in ids and config.phoneme_type == PhonemeType.ESPEAK]
        self.opening_ids = self.widths["^"]

    def transcribe(self, text: str) -> list[list[str]]:
        return self._piper.phonemize(text)

    def encode(self, sentence: list[str]) -> list[int]:
        return self._piper.phonemes_to_ids(sentence)


class VoiceFile:
    """An .onnx file and its configuration, which the speakers in it share."""

    def __init__(self, path: Path) -> None:
        try:
            settings = json.loads(Path(f"{path}.json").read_bytes())
            self.config = PiperConfig.from_dict(settings)
            self.language: str = settings.get("language", {}).get("family") or self.config.espeak_voice.split("-")[0]
            self.region: str | None = settings.get("language", {}).get("region")
            self.phonemizer = PiperPhonemizer(self.config)
            self.vits = load_vits(path, self.config)
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise SetupError(f"{path} and its .json file are not a Piper voice: {error!r}") from None


@dataclass
class PiperSpeaker(Speaker):
    """A Piper voice: its file, and the speaker's number if the file has several."""

    file: VoiceFile
    number: int | None


class Piper(Synthesizer[Samples]):
    """Piper's synthesizer. It speaks one utterance in a step, since on a CPU batching would gain nothing."""

    def __init__(self, settings: dict[str, VoiceSetting], max_jobs: int) -> None:
        files = {path: VoiceFile(Path(path)) for path in {setting.model for setting in settings.values()}}
        self._speakers = {name: _speaker(name, setting, files[setting.model]) for name, setting in settings.items()}
        voices = [
            Voice(name, files[setting.model].language, setting.gender, files[setting.model].region)
            for name, setting in settings.items()
        ]
        self.info = sentence_model_info(voices, max_jobs)

    def speaker(self, task: Speak) -> PiperSpeaker:
        return self._speakers[task.voice]

    def start(self, speaker: PiperSpeaker, utterance: Utterance) -> Samples:
        return speaker.file.vits.speak(utterance, speaker.number)

    def step(self, streams: Sequence[Samples]) -> dict[Samples, np.ndarray | None]:
        return {streams[0]: next(streams[0], None)}


def _speaker(name: str, setting: VoiceSetting, file: VoiceFile) -> PiperSpeaker:
    """Sets up one voice. Speaks a sample, to find the voice's level. That also warms its sessions."""
    config, wanted = file.config, setting.speaker
    if isinstance(wanted, str):
        wanted = config.speaker_id_map.get(wanted, -1)
    if wanted is not None and not 0 <= wanted < config.num_speakers:
        raise SetupError(
            f"The Piper voice {name!r} has no speaker {setting.speaker!r}. Give a number below "
            f"{config.num_speakers}, or a name from speaker_id_map in {setting.model}.json."
        )
    number = None if config.num_speakers == 1 else config.default_speaker_id if wanted is None else wanted
    try:
        sample = file.phonemizer.phonemize(_LEVEL_SAMPLE).sentences
    except ImportError as error:
        raise SetupError(f"The Piper voice {name!r} needs a package for its language: {error}") from None
    sample = sample or [[ids[0] for ids in config.phoneme_id_map.values()]]
    gain = gain_for(np.concatenate(list(file.vits.speak(Utterance(sample, speed=1, seed=0), number))))
    return PiperSpeaker(file.phonemizer, config.sample_rate, gain, file, number)
