"""Which of a reply's tokens are spoken."""

from collections.abc import Callable

from gateway.broker.messages import Token


class Script:
    """The tokens of a reply that the talker is to speak.

    Exactly the text that the client is sent: no thought, tool call or stop string.

    The talker reads token ids, and gets the thinker's own wherever they spell that text.
    """

    def __init__(self, token_bytes: Callable[[int], bytes], encode: Callable[[str], list[int]]) -> None:
        self.tokens: list[int] = []
        self.has_words = False
        self.is_complete = False
        self._token_bytes, self._encode = token_bytes, encode
        self._unreleased: list[int] = []

    def add(self, token: Token, *, cuts_off: bool) -> None:
        """Adds a token's released text to the script.

        The token at which a reply is cut off is not spoken, as in transformers.
        """
        if self.is_complete:
            return
        self._unreleased.append(token.id)
        if token.text:
            ids = self._own_ids(token.text.encode()) or self._encode(token.text)
            self.tokens += ids[:-1] if cuts_off else ids
            self.has_words |= bool(self.tokens) and not token.text.isspace()
            self._unreleased.clear()
        # No text follows a call, so the speech need not wait for its end.
        self.is_complete = bool(token.calls)

    def _own_ids(self, text: bytes) -> list[int] | None:
        """The thinker's latest tokens, if they decode to exactly this text. A reply's first space is not sent."""
        spelled = b""
        for count, token_id in enumerate(reversed(self._unreleased), 1):
            spelled = self._token_bytes(token_id) + spelled
            if spelled == text or (not self.tokens and spelled == b" " + text):
                return [each for each in self._unreleased[-count:] if self._token_bytes(each)]
            if len(spelled) > len(text):
                break
        return None
