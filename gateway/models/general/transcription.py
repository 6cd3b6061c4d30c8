"""Transcription by any model that transformers lists for it. What a model can be told is read from its processor."""

import inspect
import math
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import soxr
from babel import Locale
from torch import Tensor

from gateway.broker.messages import Done, Event, Logprob, ModelInfo, Partial, Segment, Task, Transcribe, Transcript
from gateway.media.pcm import from_pcm16
from gateway.media.vad import RATE
from gateway.media.windows import SpeechDetector
from gateway.models.general.checkpoint import GeneralCheckpoint
from gateway.models.general.runner import Call, GeneralRunner, unsupported
from gateway.runners.base import TaskError
from gateway.runners.transcription.coverage import speech_spans

# Convolutions need some length to work on.
_LEAST_SAMPLES = RATE // 2
# Far more than speech has in any language. It ends a model that repeats itself.
_TOKENS_PER_S, _SPARE_TOKENS = 15, 32
_LANGUAGE_PARAMETERS = {"language", "source_language"}


class GeneralTranscription(GeneralRunner):
    """Serves transcription from any speech recognition model that transformers has."""

    def __init__(self, checkpoint: GeneralCheckpoint) -> None:
        self._processor = processor = checkpoint.load_processor()
        super().__init__(checkpoint)
        self._is_ctc = checkpoint.table == "CTC"
        self._is_transducer = checkpoint.table in ("TDT", "RNNT")
        self._source = checkpoint.files.source
        self._request = getattr(processor, "apply_transcription_request", processor)
        self._takes = inspect.signature(self._request).parameters
        self._rate = (getattr(processor, "feature_extractor", None) or processor.audio_processor).sampling_rate
        self._is_told_language = bool(_LANGUAGE_PARAMETERS & self._takes.keys())
        names: Any = Locale("en").languages
        known = [code for code in names if len(code) == 2] if self._is_told_language else ["en"]
        languages = {code: names.get(code, code).lower() for code in checkpoint.options.languages or known}
        self.info = ModelInfo(
            "transcription",
            1,
            languages=languages,
            translates=False,
            prompts="prompt" in self._takes,
            logprobs=not self._is_transducer,
        )

    def prepare(self, task: Task, tenant: str) -> Call:
        if not isinstance(task, Transcribe):
            raise TaskError("This model only transcribes audio.", "unsupported_task", "model")
        self._check(task)
        samples = from_pcm16(task.pcm)
        spans = speech_spans(
            np.frombuffer(task.speech, np.uint8) / 255 if task.speech else SpeechDetector().push(samples)
        )
        only = next(iter(self.info.languages)) if len(self.info.languages) == 1 else None
        language = task.language or only
        if not spans:
            return Call(lambda: [Transcript(language or "", []), Done()])
        segment = Segment("", spans[0][0], min(spans[-1][1], len(samples) / RATE), language=language or "")
        samples = np.pad(samples, (0, max(0, _LEAST_SAMPLES - len(samples))))
        inputs = self._inputs(
            samples if self._rate == RATE else soxr.resample(samples, RATE, self._rate), task, language
        )
        return Call(partial(self._transcribe, task, inputs, segment))

    def warm_up_jobs(self) -> list[Call]:
        language = "en" if "en" in self.info.languages else next(iter(self.info.languages))
        return [self.prepare(Transcribe(bytes(RATE), language, speech=b"\xff" * 4), "")]

    def _check(self, task: Transcribe) -> None:
        """Raises `TaskError` if the task asks for something that this model cannot do."""
        if task.translate:
            raise unsupported("model", "does not translate")
        if task.timestamps == "word" or task.voiceprints:
            raise unsupported("timestamp_granularities", "gives no word times, which subtitles and speakers need too")
        if task.prompt and not self.info.prompts:
            raise unsupported("prompt", "takes no prompt or keywords")
        if task.temperature and (self._is_ctc or self._is_transducer):
            raise unsupported("temperature", "does not sample, so its temperature is 0")
        if len(task.languages) > 1:
            raise unsupported("languages", "cannot be held to a list of languages")

    def _inputs(self, samples: np.ndarray, task: Transcribe, language: str | None) -> Any:
        """Runs the processor on the audio, with whichever of the task's settings it accepts."""
        offered = {"prompt": task.prompt, "model_id": self._source, "sampling_rate": self._rate, "format": ["wav"]}
        offered |= dict.fromkeys(_LANGUAGE_PARAMETERS, language)
        given = {name: value for name, value in offered.items() if name in self._takes and value}
        if not language and any(
            self._takes[name].default is not None for name in _LANGUAGE_PARAMETERS & {*self._takes}
        ):
            raise TaskError("This model cannot tell the language by ear. Name it.", "invalid_value", "language")
        if self._request is self._processor:
            given |= {"sampling_rate": self._rate, "return_tensors": "pt"}
        try:
            return self._request(audio=[samples], **given)
        except ValueError as error:
            raise TaskError(f"The model's processor refused this: {error}", "invalid_value", "language") from None

    def _transcribe(self, task: Transcribe, inputs: Any, segment: Segment) -> list[Event]:
        inputs, done = self.on_device(inputs), Done()
        if self._is_ctc:
            logprobs, ids = self.model(**inputs).logits[0].float().log_softmax(1).max(1)
            runs = [next(run) for _, run in groupby(zip(ids.tolist(), logprobs.tolist(), strict=True), lambda x: x[0])]
            tokens = [(token, logprob) for token, logprob in runs if token != self.model.config.pad_token_id]
            # Skipping special tokens first would join the two halves of a doubled letter.
            text = self._processor.batch_decode(ids[None])[0]
        else:
            ids, tokens = self._generate(task, inputs, segment.end_s, done)
            text = self._decode(ids)
        decode = self._processor.tokenizer.decode
        segment.text, segment.tokens = f" {text.strip()}", [token for token, _ in tokens]
        segment.temperature, done.output_tokens = task.temperature, len(tokens)
        segment.avg_logprob = sum(logprob for _, logprob in tokens) / max(1, len(tokens))
        if not text.strip():
            return [Transcript(segment.language, []), done]
        pieces = [Logprob((decode([token]) or " ").encode(), logprob) for token, logprob in tokens]
        return [
            *([Partial(segment.text)] if task.stream else []),
            Transcript(segment.language, [segment], pieces),
            done,
        ]

    def _generate(
        self, task: Transcribe, inputs: dict[str, Any], duration_s: float, done: Done
    ) -> tuple[Tensor, list[tuple[int, float]]]:
        """The new tokens, and each that is not special with its log-probability, where the model gives one."""
        if self._is_transducer:
            return self.model.generate(**inputs).sequences[0], []
        most = math.ceil(_TOKENS_PER_S * duration_s) + _SPARE_TOKENS
        sampling = {"do_sample": True, "temperature": task.temperature} if task.temperature else {"do_sample": False}
        output = self.model.generate(
            **inputs, **sampling, num_beams=1, max_new_tokens=most, return_dict_in_generate=True, output_logits=True
        )
        ids, special = output.sequences[0, -len(output.logits) :], self._processor.tokenizer.all_special_ids
        done.reason = "length" if len(ids) == most else "stop"
        steps = zip(ids.tolist(), output.logits, strict=True)
        return ids, [(token, row[0].log_softmax(0)[token].item()) for token, row in steps if token not in special]

    def _decode(self, ids: Tensor) -> str:
        """The text of the tokens.

        Some models write more than the words, such as the language, and their processors take it out.
        """
        if "return_format" in inspect.signature(self._processor.decode).parameters:
            return str(self._processor.decode(ids[None], return_format="transcription_only")[0])
        return str(self._processor.batch_decode(ids[None], skip_special_tokens=True)[0])
