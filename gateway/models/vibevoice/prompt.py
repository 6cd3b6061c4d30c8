"""Lays out voices and a script as the model saw them in training."""

import json
import re
from collections.abc import Sequence
from enum import IntEnum

from tokenizers import Tokenizer

from gateway.engine.features import Features
from gateway.errors import SetupError, quoted
from gateway.runners.base import TaskError


class Control(IntEnum):
    """The only tokens that the model chooses among."""

    START = 0
    END = 1
    FRAME = 2
    EOS = 3


CONTROL_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|endoftext|>")

Clip = Features[list[int]]
"""A voice's embeddings. Its layout has a stand-in token for each, under which the prefix cache knows the voice."""
Part = list[int] | Clip
Line = tuple[int, str]
"""A speaker, counted from 0, and what they say."""

_TASK = (
    " Transform the text provided by various speakers into speech output, utilizing the distinct voice of each"
    " respective speaker.\n"
)
_LABEL = re.compile(r"Speaker\s+([0-9]{1,9})\s*:", re.IGNORECASE)
_SPARE_FRAMES = 30
_FRAMES_PER_SLOW_CHARACTER = 4


class Vocabulary:
    def __init__(self, tokenizer_json: str | bytes) -> None:
        settings = json.loads(tokenizer_json)
        added = {token["content"]: token["id"] for token in settings["added_tokens"]}
        if missing := [token for token in CONTROL_TOKENS if token not in added]:
            raise SetupError(f"The model's tokenizer is not Qwen2.5's: it lacks {missing[0]}.")
        self.control_ids: list[int] = [added[token] for token in CONTROL_TOKENS]
        # Without its added tokens, the tokenizer spells their names like any other text.
        self._tokenizer = Tokenizer.from_str(json.dumps(settings | {"added_tokens": []}))

    def prompt(self, clips: Sequence[Clip], lines: Sequence[Line]) -> list[Part]:
        """Speaker i has `clips[i]`."""
        start, end = self.control_ids[Control.START], self.control_ids[Control.END]
        parts: list[Part] = []
        ids = self._spell(_TASK, " Voice input:\n")
        for speaker, clip in enumerate(clips):
            parts += [[*ids, *self._spell(f" Speaker {speaker}:"), start], clip]
            ids = [end, *self._spell("\n")]
        script = [f" Speaker {speaker}: {text}\n" for speaker, text in lines]
        return [*parts, [*ids, *self._spell(" Text input:\n", *script, " Speech output:\n"), start]]

    def _spell(self, *texts: str) -> list[int]:
        return [token for text in texts for token in self._tokenizer.encode(text, add_special_tokens=False).ids]


def read_script(text: str, speakers: int) -> list[Line]:
    """A line without a label goes on with the speaker before it. With one speaker, labels are just text."""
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


def most_frames(lines: Sequence[Line]) -> int:
    """About twice what the lines take to say. A digit, symbol, capital or Chinese character may be a whole word."""
    text = "".join(text for _, text in lines)
    slow = len(re.findall(r"[^a-z ]", text))
    return _SPARE_FRAMES + len(text) - slow + slow * _FRAMES_PER_SLOW_CHARACTER
