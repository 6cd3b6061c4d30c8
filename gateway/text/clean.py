"""Removes what is there for the eye only. No word is lost but a link's target and a code fence's language."""

from collections.abc import Iterator

import regex
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

LINE_ENDS = "\n\r\v\f\x85\u2028\u2029"

_INVISIBLE = regex.compile(r"(?![\s\x1c-\x1f])[\p{Cc}\p{Cf}\p{Cs}\p{Co}\p{Variation_Selector}\u20e3\ufffd]")
_NEW_LINE = regex.compile(rf"\s*[{LINE_ENDS}][\s>]*")
# CommonMark would find marks in arithmetic, telephone codes, a key in quotes and an index.
_NOT_A_MARK = regex.compile(
    r"(?<=[A-Za-z0-9])(?:\*(?=[A-Za-z0-9])|\[)|(?<=[0-9])\*\*(?=[0-9])|\*(?=[0-9]+[0-9*]*#)|(?<=[\"'(])\*(?=[\"')]\W)"
)
_KEY = r"(?<![^\s(\[\"'“‘])[*_](?![^\s#)\]\"'”’.,;:!?0-9]|[\"']\p{L})"
_ADDRESS = r"(?<!\S)(?=\S*?(?:://|www\.|\w@\w))\S+"
_RULES = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^\s*\[[ xX]\]\s", ""),
        (r"[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}•]", " "),
        (r"<\||\|>", " "),
        (r"</?(\p{L}[^\s<>]*)>", r" \1 "),
        # Some front ends read what is inside double brackets as phonemes.
        (r"\[{2,}|\]{2,}", " "),
        (r"(?<=[0-9])\*\*(?=[0-9])", "^"),
        # A piece may hold only one of a pair of marks, which the parser then leaves in the text.
        (r"`+|~~+|\*\*+|\#\#+", ""),
        (rf"(?:{_KEY}|(?<=[A-Za-z0-9])\*(?=[A-Za-z0-9#]))(*SKIP)(*FAIL)|\*", ""),
        (rf"(?:{_ADDRESS})(*SKIP)(*FAIL)|(?<=[\p{{L}}\p{{N}}])_+(?=[\p{{L}}\p{{N}}])", " "),
        (rf"(?:{_KEY}(?![0-9])|(?<=://\S*)_|(?<=[^\W_])_+(?=[^\W_]|@))(*SKIP)(*FAIL)|_+", ""),
        (r"^[\s|]+|[\s|]+$", ""),
        (r"(?<=[,.;:!?])\s*\|[\s|]*", " "),
        (r"\s*\|[\s|]*", ", "),
        (r"\s+(?=[,.;:!?]+(?:\s|$))", ""),
    )
]
FINAL_PUNCTUATION = regex.compile(r"[\p{Terminal_Punctuation}…][\p{Pe}\p{Pf}\"']*$")


class _Markdown(MarkdownIt):
    """A CommonMark parser that is set up for text to be spoken."""

    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False})
        # An indented line is more often prose than code, and "[Note]: words" is seldom a link's definition.
        self.enable("strikethrough").disable(["code", "reference"])
        self.inline.ruler.before("strikethrough", "not_a_mark", _pass_literal)

    def validateLink(self, url: str) -> bool:
        """Accepts every link, since no target is spoken or followed."""
        return True


def _pass_literal(state: StateInline, silent: bool) -> bool:
    """A parser rule that keeps as text what only looks like a mark, such as the star in 2*3."""
    if literal := _NOT_A_MARK.match(state.src, state.pos):
        state.pending += "" if silent else literal[0]
        state.pos = literal.end()
    return bool(literal)


_MARKDOWN = _Markdown()


def strip_markup(text: str, *, starts_line: bool) -> str:
    """The text on one line, without Markdown, emoji or invisible characters.

    `starts_line` tells a bullet from a dash that follows a cut in mid-line.
    """
    text = _NEW_LINE.sub(" ", _INVISIBLE.sub("", text).strip())
    tokens = _MARKDOWN.parse(text) if starts_line else _MARKDOWN.parseInline(text)
    text = _INVISIBLE.sub("", "".join(_words(tokens)))
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return " ".join(text.split())


def _words(tokens: list[Token]) -> Iterator[str]:
    """The text in a tree of Markdown tokens, with the numbers of list items."""
    for token in tokens:
        if token.type == "list_item_open" and token.info:
            yield f"{token.info}{token.markup} "
        elif token.type == "fence":
            yield token.info if " " in token.info.strip() else ""
        else:
            yield from _words(token.children) if token.children is not None else [token.content]


def with_full_stop(text: str) -> str:
    """Adds a full stop unless the text ends in punctuation.

    Headings and list items rarely end in punctuation, and without it the voice does not fall.
    """
    return text if FINAL_PUNCTUATION.search(text) else f"{text}."
