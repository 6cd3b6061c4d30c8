"""A request as the token ids that the model was trained on."""

from transformers import PreTrainedTokenizerFast

from gateway.errors import quoted
from gateway.runners.base import TaskError
from gateway.runners.chat.text_encoder import TextEncoder

_LANGUAGES = {"en": "English", "english": "English", "zh": "Chinese", "chinese": "Chinese"}
_FIELDS = ("Reference(s)", "Instruction", "Tokens", "Quality", "Sound Event", "Ambient Sound", "Language", "Text")


class Prompter:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self._encoder = TextEncoder(tokenizer)

    def encode(self, text: str, description: str, language: str | None) -> list[int]:
        """Tokenised in one piece, since a value's last mark merges with the line break after it."""
        given = {"Instruction": description, "Language": _language_name(language), "Text": text}
        # On one line, a value cannot pose as another field.
        values = {name: self._encoder.escape(" ".join(value.split())) for name, value in given.items() if value}
        form = "".join(f"- {name}:\n{values.get(name)}\n" for name in _FIELDS)
        turn = f"<|im_start|>user\n<user_inst>\n{form}</user_inst><|im_end|>\n<|im_start|>assistant\n"
        return self._encoder.with_controls(turn)


def _language_name(language: str | None) -> str | None:
    """From a name or a tag such as "en-GB"."""
    wanted = (language or "").strip().casefold().replace("_", "-").partition("-")[0]
    if wanted in ("", "auto"):
        return None
    if wanted not in _LANGUAGES:
        message = f"This model speaks English (en) and Chinese (zh), not {quoted(language or '')}."
        raise TaskError(message, "unsupported_language", "language")
    return _LANGUAGES[wanted]
