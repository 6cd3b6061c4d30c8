r"""The model sometimes writes a backslash and an n for a line break. Its model card says to turn those into real ones.

As there, `\r` and `\r\n` count too, and code, formulas and a doubled backslash are left alone.
"""

import re

_SPANS = (r"```.*?```", r"`[^`]+`", r"\$\$.*?\$\$", r"\$[^$]+\$", r"\\\(.*?\\\)", r"\\\[.*?\\\]")
_TOKEN = re.compile(rf"{'|'.join(_SPANS)}|(?P<opening>[`$]|\\[(\[])|(?<!\\)(?P<escape>\\r\\n|\\[nr])", re.DOTALL)
_UNFINISHED_ESCAPE = re.compile(r"(\\+r?)?\\*\Z")


class LineBreaks:
    """Turns escaped line breaks in streamed text into real ones.

    After a `$` or a backtick, text from a backslash on waits to see whether the span closes.
    """

    def __init__(self) -> None:
        self._text = ""
        self._sent = 0
        """How much of the text has been returned. That part has no backslash, and is kept as it opens a span."""

    def feed(self, more: str, last: bool) -> str:
        """Adds text, and returns as much converted text as is now certain."""
        text, sent = self._text + more, self._sent
        settled = len(text)
        if not last:
            unfinished = _UNFINISHED_ESCAPE.search(text)
            assert unfinished is not None
            unclosed = next((token.start() for token in _TOKEN.finditer(text) if token["opening"]), settled)
            settled = min(unclosed, unfinished.start())
        self._text = text[settled:]
        plain = self._text.partition("\\")[0]
        self._sent = len(plain)
        converted = _TOKEN.sub(lambda token: "\n" if token["escape"] else token[0], text[:settled])
        return (converted + plain)[sent:]
