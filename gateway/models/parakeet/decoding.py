"""Greedy decoding of a token-and-duration transducer: each step gives a token or a blank, and how far to move on."""

from collections.abc import Generator
from typing import Any

from torch import Tensor

from gateway.broker.messages import Transcribe
from gateway.engine.devices import download, upload
from gateway.errors import quoted
from gateway.media.vad import RATE
from gateway.models.parakeet.config import LANGUAGES
from gateway.models.parakeet.network import Decoder, Encoder
from gateway.runners.base import TaskError
from gateway.runners.transcription.transcriber import Clip, Decode, Encode, Hypothesis, TimedToken, Transcriber, Work


class Parakeet(Transcriber):
    """It takes neither a prompt nor a language, and does not say which language it heard."""

    languages = LANGUAGES

    def __init__(self, encoder: Encoder, decoder: Decoder, extractor: Any, pieces: dict[int, bytes]) -> None:
        self._encoder, self._decoder, self._extractor, self._pieces = encoder, decoder, extractor, pieces
        self.device = encoder.device
        # Padding costs a CPU as much as sound does.
        self.least_fill = 0.8 if self.device.type == "cpu" else 0.0

    def check(self, task: Transcribe) -> None:
        if task.language and task.language not in LANGUAGES:
            message = f"The model does not know the language {quoted(task.language)}."
            raise TaskError(message, "unsupported_language", "language")

    def transcribe(self, clip: Clip) -> Work[Hypothesis]:
        features = self._extractor(clip.samples, sampling_rate=RATE, return_tensors="pt")
        encoded = yield Encode(features.input_features[features.attention_mask].T)
        self._decoder.start(clip.slot, encoded)
        config, frame_s = self._decoder.config, self._encoder.frame_s
        hypothesis = Hypothesis(clip.task.language or "")
        frame, last_token, stalled = 0, config.blank_token_id, 0
        while frame < len(encoded):
            token, duration, logprob = yield Decode((clip.slot, frame, last_token))
            if token != config.blank_token_id:
                last_token, stalled = token, stalled + 1
                if piece := self._pieces.get(token):
                    if hypothesis.tokens:
                        hypothesis.tokens[-1].end_s = min(hypothesis.tokens[-1].end_s, frame * frame_s)
                    end_s = (frame + max(1, duration)) * frame_s
                    hypothesis.tokens.append(TimedToken(token, piece, logprob, frame * frame_s, end_s))
            if duration or token == config.blank_token_id or stalled == config.max_symbols_per_step:
                frame, stalled = frame + max(1, duration), 0
        return hypothesis

    def encode(self, features: list[Tensor]) -> Generator[None, None, list[Tensor]]:
        return self._encoder(features)

    def decode(self, states: list[tuple[int, int, int]]) -> list[tuple[int, int, float]]:
        rows = download([self._decoder.step(upload(states, self.device))])[0].tolist()
        return [(int(token), self._decoder.config.durations[int(number)], logprob) for token, number, logprob in rows]

    def capture(self) -> None:
        self._decoder.capture()
