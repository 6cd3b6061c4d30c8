"""Lays out voices and a script as the model saw them in training."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer

from gateway.broker.messages import Sample, Speak
from gateway.engine.features import Encode, FeatureCache
from gateway.engine.hub import locate
from gateway.errors import SetupError, quoted
from gateway.media.pcm import from_pcm16
from gateway.models.vibevoice.network import VibeVoiceNetwork
from gateway.models.vibevoice.solver import MAX_STEPS
from gateway.models.vibevoice.stream import Clip, Control, Part, VibeVoiceStream
from gateway.models.vibevoice.voices import Recording, check_sample, level
from gateway.runners.base import TaskError
from gateway.runners.chat.toy_tokenizer import toy_tokenizer
from gateway.runners.frame_speech.base import FrameBounds

MAX_SPEAKERS = 4
CONTROL_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|endoftext|>")

Line = tuple[int, str]
"""A speaker, counted from 0, and what they say."""

_TASK = (
    " Transform the text provided by various speakers into speech output, utilizing the distinct voice of each"
    " respective speaker.\n"
)
_LABEL = re.compile(r"Speaker\s+([0-9]{1,9})\s*:", re.IGNORECASE)
_SPARE_FRAMES = 30
_FRAMES_PER_SLOW_CHARACTER = 4
_MAX_GUIDANCE = 10
_VOICE_CACHE_BYTES = 128 * 2**20
# The original repositories have no tokenizer. Both sizes were trained with this one.
_TOKENIZER_SOURCE = "Qwen/Qwen2.5-1.5B"


class Vocabulary:
    """VibeVoice's tokenizer and control tokens, and the layout of its prompt."""

    def __init__(self, tokenizer_json: str | bytes) -> None:
        settings = json.loads(tokenizer_json)
        added = {token["content"]: token["id"] for token in settings["added_tokens"]}
        if missing := [token for token in CONTROL_TOKENS if token not in added]:
            raise SetupError(f"The model's tokenizer is not Qwen2.5's: it lacks {missing[0]}.")
        self.control_ids: list[int] = [added[token] for token in CONTROL_TOKENS]
        # Without its added tokens, the tokenizer spells their names like any other text.
        self._tokenizer = Tokenizer.from_str(json.dumps(settings | {"added_tokens": []}))

    @classmethod
    def read(cls, folder: Path) -> "Vocabulary":
        """Reads the checkpoint's tokenizer, or fetches the one that it was trained with."""
        try:
            found = (
                folder if (folder / "tokenizer.json").exists() else locate(_TOKENIZER_SOURCE, ["tokenizer.json"], [])
            )
        except SetupError as error:
            raise SetupError(f"Put the tokenizer.json of {_TOKENIZER_SOURCE} in {folder}. {error}") from None
        return cls((found / "tokenizer.json").read_bytes())

    @classmethod
    def for_random_weights(cls, size: str) -> "Vocabulary":
        tokenizer = toy_tokenizer().backend_tokenizer
        tokenizer.add_special_tokens(list(CONTROL_TOKENS))
        return cls(tokenizer.to_str())

    def prompt(self, clips: Sequence[Clip], lines: Sequence[Line]) -> list[Part]:
        """The prompt for a script, as runs of token ids and voice clips. Speaker i has `clips[i]`."""
        start, end = self.control_ids[Control.START], self.control_ids[Control.END]
        parts: list[Part] = []
        ids = self._tokenize(_TASK, " Voice input:\n")
        for speaker, clip in enumerate(clips):
            parts += [[*ids, *self._tokenize(f" Speaker {speaker}:"), start], clip]
            ids = [end, *self._tokenize("\n")]
        script = [f" Speaker {speaker}: {text}\n" for speaker, text in lines]
        return [*parts, [*ids, *self._tokenize(" Text input:\n", *script, " Speech output:\n"), start]]

    def _tokenize(self, *texts: str) -> list[int]:
        return [token for text in texts for token in self._tokenizer.encode(text, add_special_tokens=False).ids]


class Prompter:
    """Checks a speech task, and makes it into a stream with its prompt and voices."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        network: VibeVoiceNetwork,
        recordings: Mapping[str, Recording],
        bounds: Callable[[Sequence[Line]], FrameBounds],
    ) -> None:
        self.clips: FeatureCache[list[int]] = FeatureCache(_VOICE_CACHE_BYTES)
        self._vocabulary = vocabulary
        self._network = network
        self._bounds = bounds
        self._named = {name: self._encode_now(recording) for name, recording in recordings.items()}

    def start(self, task: Speak, tenant: str) -> VibeVoiceStream:
        cast = task.cast or [task.voice]
        if not 0 <= (task.guidance_scale or 0) <= _MAX_GUIDANCE:
            raise TaskError(f"The guidance scale must be from 0 to {_MAX_GUIDANCE}.", "invalid_value", "guidance_scale")
        if task.steps is not None and not 1 <= task.steps <= MAX_STEPS:
            raise TaskError(f"The number of steps must be from 1 to {MAX_STEPS}.", "invalid_value", "steps")
        if len(cast) > MAX_SPEAKERS:
            raise TaskError(f"This model takes up to {MAX_SPEAKERS} voices, not {len(cast)}.", "invalid_value", "voice")
        clips = [self._clip(member, tenant) for member in cast]
        lines = read_script(task.text, len(cast))
        # A piece of a long script may lack some speakers. The model is told only of those it has, as they come.
        speakers = list(dict.fromkeys(speaker for speaker, _ in lines))
        lines = [(speakers.index(speaker), text) for speaker, text in lines]
        parts = self._vocabulary.prompt([clips[speaker] for speaker in speakers], lines)
        stream = VibeVoiceStream(parts, self._vocabulary.control_ids, tenant, task.seed, self._bounds(lines))
        stream.solver_steps = task.steps or stream.solver_steps
        if task.guidance_scale is not None:
            stream.guidance_scale = task.guidance_scale
        return stream

    def _clip(self, member: str | Sample, tenant: str) -> Clip:
        """The cached encoding of a custom voice's sample, or of a named voice."""
        if isinstance(member, Sample):
            return self.clips.get(tenant, member.digest, None, lambda: self._lay_out(from_pcm16(member.pcm)))
        if member not in self._named:
            message = f"There is no voice {quoted(member)}. Use one of: {', '.join(self._named)}."
            raise TaskError(message, "voice_not_found", "voice")
        return self._named[member]

    @torch.inference_mode()
    def _encode_now(self, recording: Recording) -> Clip:
        """Encodes a named voice's recording to its end, at load time."""
        # In a cache of its own, since it is no tenant's and is never evicted.
        cache: FeatureCache[list[int]] = FeatureCache(0)
        clip = cache.get("", "", None, lambda: self._lay_out(recording.samples))
        while clip.value is None:
            cache.advance(clip)
        return clip

    def _lay_out(self, samples: np.ndarray) -> tuple[list[int], Encode]:
        """A voice sample's placeholder tokens, which are derived from its content, and the work of encoding it."""
        check_sample(samples)
        network = self._network
        padded = np.pad(level(samples), (0, -len(samples) % network.frame_samples))
        # Negative, unlike any token of text.
        stand_in = ~int.from_bytes(hashlib.sha256(padded.tobytes()).digest()[:8]) >> 1
        return [stand_in] * (len(padded) // network.frame_samples), lambda: network.encode_voice(padded)


def read_script(text: str, speakers: int) -> list[Line]:
    """Splits text into (speaker, line) by its "Speaker N:" labels.

    A line without a label goes on with the speaker before it. With one speaker, labels are just text.
    """
    lines, speaker = [], 0
    for line in map(str.strip, text.replace("’", "'").splitlines()):
        if speakers > 1 and (label := _LABEL.match(line)):
            speaker, line = int(label[1]) - 1, line[label.end() :].strip()
            if not 0 <= speaker < speakers:
                message = f"The script has {quoted(label[0])}, but there are voices for speakers 1 to {speakers}."
                raise TaskError(message, "invalid_value", "input")
        if line:
            lines.append((speaker, line))
    if not lines:
        raise TaskError("There is no text to speak.", "invalid_value", "input")
    return lines


def open_bounds(lines: Sequence[Line]) -> FrameBounds:
    """How many frames a script may take.

    Up to twice an ordinary reading. A digit, symbol, capital or Chinese character may be a whole word.
    """
    text = "".join(text for _, text in lines)
    slow = len(re.findall(r"[^a-z ]", text))
    return FrameBounds(0, _SPARE_FRAMES + len(text) - slow + slow * _FRAMES_PER_SLOW_CHARACTER)


def fixed_bounds(lines: Sequence[Line]) -> FrameBounds:
    """An exact number of frames for a script, for random weights, which do not know when to stop."""
    frames = open_bounds(lines).most // 2
    return FrameBounds(frames, frames)
