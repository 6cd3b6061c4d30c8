"""A request as the token ids that the model was trained on."""

from pathlib import Path

from transformers import PreTrainedTokenizerFast

from gateway.broker.messages import Speak
from gateway.errors import quoted
from gateway.models.moss.config import LanguageConfig
from gateway.models.moss.stream import MossStream
from gateway.models.moss.voices import describe
from gateway.runners.base import TaskError
from gateway.runners.chat.text_encoder import TextEncoder, well_formed
from gateway.runners.frame_speech.base import FrameBounds

# English is spoken at about this pace. So, roughly, is Chinese, at three bytes a character.
_FRAMES_PER_BYTE = 0.95
_LANGUAGES = {"en": "English", "english": "English", "zh": "Chinese", "chinese": "Chinese"}
_FIELDS = ("Reference(s)", "Instruction", "Tokens", "Quality", "Sound Event", "Ambient Sound", "Language", "Text")


def read_tokenizer(folder: Path) -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))


class Prompter:
    """Checks a speech task, and makes it into a stream with its prompt."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, config: LanguageConfig) -> None:
        self._encoder = TextEncoder(tokenizer)
        self._config = config

    def start(self, task: Speak, tenant: str) -> MossStream:
        voice, *others = task.cast or [task.voice]
        if others or not isinstance(voice, str):
            raise TaskError("This model speaks in one described voice, and clones none.", "unsupported_voice", "voice")
        if (description := describe(voice, task.instructions)) is None:
            raise TaskError(f"This model has no voice {quoted(voice)}.", "voice_not_found", "voice")
        if not (text := well_formed(task.text).strip()):
            raise TaskError("There is no text to speak.", "invalid_value", "input")
        expected = _FRAMES_PER_BYTE * len(text.encode())
        least = max(12, int(0.45 * expected))
        bounds = FrameBounds(least, max(int(1.6 * expected) + 25, least + 16))
        text, earlier_codes = (f"{task.after.text} {text}", task.after.codes) if task.after else (text, b"")
        prompt = self.encode(text, description, task.language)
        return MossStream(self._config, prompt, task.seed, bounds, text, earlier_codes)

    def encode(self, text: str, description: str, language: str | None) -> list[int]:
        """The prompt's token ids.

        Tokenised in one piece, since a value's last mark merges with the line break after it.
        """
        given = {"Instruction": description, "Language": _language_name(language), "Text": text}
        # On one line, a value cannot pose as another field.
        values = {name: self._encoder.escape(" ".join(value.split())) for name, value in given.items() if value}
        form = "".join(f"- {name}:\n{values.get(name)}\n" for name in _FIELDS)
        turn = f"<|im_start|>user\n<user_inst>\n{form}</user_inst><|im_end|>\n<|im_start|>assistant\n"
        return self._encoder.with_controls(turn)


def _language_name(language: str | None) -> str | None:
    """The model's name for a language, from a name or a tag such as "en-GB". None if it is left to the model."""
    wanted = (language or "").strip().casefold().replace("_", "-").partition("-")[0]
    if wanted in ("", "auto"):
        return None
    if wanted not in _LANGUAGES:
        message = f"This model speaks English (en) and Chinese (zh), not {quoted(language or '')}."
        raise TaskError(message, "unsupported_language", "language")
    return _LANGUAGES[wanted]
