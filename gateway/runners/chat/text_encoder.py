"""Turns text into token ids, such that a user's text never becomes a control token.

transformers' `sanitize_control_tokens` is not enough: it skips the keys of a schema or of a call's arguments, and
misses a token that is split over two parts of a message.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

_MARKUP = re.compile(r"<.+>|\[.+\]")
_SURROGATE = re.compile("[\ud800-\udfff]")

GAP_ID = -1
"""What `TextEncoder.gap` is encoded as."""


def well_formed(text: str) -> str:
    """Replaces lone surrogates, which JSON can carry and UTF-8 cannot."""
    return _SURROGATE.sub("\ufffd", text)


def _is_control(token: AddedToken) -> bool:
    # Checkpoints often leave <think> and <tool_call> unflagged. Their other added tokens are ordinary text.
    return bool(token.special or _MARKUP.fullmatch(token.content))


class TextEncoder:
    """Tokenises text with a copy of the tokenizer that knows each control token only by a secret name.

    So no user's text can become one. It never changes once built.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        # Digits pass unchanged through a template's filters, such as `tojson`, `trim` and `upper`.
        self._secret = f"{secrets.randbelow(10**18):018}"
        self.gap = f"<{self._secret}>"
        """Text that stands for something which is not text."""

        backend = tokenizer.backend_tokenizer
        self._twin = Tokenizer(backend.model)
        self._twin.normalizer = backend.normalizer
        self._twin.pre_tokenizer = backend.pre_tokenizer
        added = backend.get_added_tokens_decoder() | {GAP_ID: AddedToken(self.gap, special=True)}
        twins = {token_id: self._disguised(token) for token_id, token in added.items()}
        self._twin.add_tokens(list(twins.values()))
        self._true_ids = {self._twin.token_to_id(token.content): token_id for token_id, token in twins.items()}

        controls = sorted((token.content for token in added.values() if _is_control(token)), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, controls)))
        self._escapes = {ord(control[0]): f"{self._secret}{ord(control[0]):07}" for control in controls}

    def plain(self, text: str) -> list[int]:
        """Tokenises text, taking anything that looks like a control token as ordinary text."""
        # Unlike `encode`, the batch call lets go of the GIL, so a long prompt does not hold up the steps.
        ids: Iterable[int] = self._twin.encode_batch_fast([well_formed(text)], add_special_tokens=False)[0].ids
        return [self._true_ids.get(token_id, token_id) for token_id in ids]

    def with_controls(self, text: str) -> list[int]:
        """Tokenises a rendered prompt. Control tokens count as such, except in what went through `escape`."""
        text = self._control.sub(lambda found: self._secret_name(found[0]), text)
        for code, escape in self._escapes.items():
            text = text.replace(escape, chr(code))
        return self.plain(text)

    def escape(self, value: Any) -> Any:
        """Hides every character that could begin a control token, in all the strings and keys of a JSON value."""
        if isinstance(value, str):
            return value.translate(self._escapes)
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def _secret_name(self, control: str) -> str:
        return f"#{self._secret}{control}"

    def _disguised(self, token: AddedToken) -> AddedToken:
        """A copy of an added token. A control token gets a name that nobody can guess, so that no user can type it."""
        return AddedToken(
            self._secret_name(token.content) if _is_control(token) else token.content,
            single_word=token.single_word,
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            normalized=token.normalized,
        )
