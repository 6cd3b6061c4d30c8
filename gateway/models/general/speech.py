"""Speech through transformers' text-to-audio pipeline. Each piece of a text is sent once it is whole."""

from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, TextToAudioPipeline

from gateway.broker.messages import Audio, Done, Event, ModelInfo, Speak, Task, Voice
from gateway.media.pcm import OUTPUT_RATE, to_pcm16
from gateway.models.general.checkpoint import GeneralCheckpoint
from gateway.models.general.runner import Call, GeneralRunner, unsupported
from gateway.runners.base import TaskError
from gateway.runners.sentence.postprocess import Postprocessor, gain_for, pause_after_s

_LEVEL_SAMPLE = "Anna, Maria."


class GeneralSpeech(GeneralRunner):
    """Serves speech from any model that transformers' text-to-audio pipeline runs."""

    def __init__(self, checkpoint: GeneralCheckpoint) -> None:
        processor = checkpoint.load_processor()
        super().__init__(checkpoint)
        is_tokenizer = isinstance(processor, PreTrainedTokenizerBase)
        self._tokenizer = processor if is_tokenizer else processor.tokenizer
        self._pipeline = TextToAudioPipeline(
            self.model,
            tokenizer=self._tokenizer,
            processor=None if is_tokenizer else processor,
            device=checkpoint.device,
        )
        self._voices = checkpoint.options.voices or {"default": {}}
        self._languages = checkpoint.options.languages
        language = self._languages[0] if len(self._languages) == 1 else None
        self.info = ModelInfo(
            "speech", 1, voices=[Voice(name, language) for name in self._voices], whole_sentences=True
        )
        self._gains = {name: self._gain(name) for name in self._voices}

    def prepare(self, task: Task, tenant: str) -> Call:
        if not isinstance(task, Speak):
            raise TaskError("This model only speaks.", "unsupported_task", "model")
        for param in ("instructions", "guidance_scale", "steps"):
            if getattr(task, param) not in (None, ""):
                raise unsupported(param, f"takes no `{param}`")
        language = (task.language or "").lower().replace("_", "-").partition("-")[0]
        if language not in ("", "auto") and self._languages and language not in self._languages:
            raise unsupported("language", f"speaks only {', '.join(self._languages)}")
        return Call(partial(self._speak, task))

    def _speak(self, task: Speak) -> list[Event]:
        samples = self._samples(task.text, task.voice, task.seed)
        finisher = Postprocessor(self._pipeline.sampling_rate, self._gains[task.voice])
        pause = np.zeros(round(pause_after_s(task.text) * OUTPUT_RATE), np.float32)
        pcm = to_pcm16(np.concatenate([finisher.push(samples), finisher.flush(), pause]))
        return [Audio(pcm), Done(input_tokens=len(self._tokenizer.encode(task.text)))]

    def _samples(self, text: str, voice: str, seed: int) -> np.ndarray:
        """Runs the pipeline on the text, and returns its mono samples."""
        if not self._tokenizer.encode(text, add_special_tokens=False):  # It drops the letters that the model lacks.
            return np.zeros(0, np.float32)
        torch.manual_seed(seed % 2**63)
        # A list is a speaker's embedding.
        settings: dict[str, Any] = {
            name: torch.tensor([value]) if isinstance(value, list) else value
            for name, value in self._voices[voice].items()
        }
        audio = np.atleast_2d(self._pipeline(text, forward_params=settings)["audio"])
        return np.asarray(audio.mean(0), np.float32)

    def _gain(self, voice: str) -> float:
        """The gain that brings a voice to the common level.

        Speaks a sample, which also checks the voice's settings and warms the model.
        """
        samples = self._samples(_LEVEL_SAMPLE, voice, 0)
        return gain_for(samples) if len(samples) >= 512 else 1.0
