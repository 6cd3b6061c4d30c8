"""Finds SSML, HTML and a chat model's reasoning in a text that may still be arriving, and says what each tag means."""

import html
from collections.abc import Iterator
from dataclasses import dataclass, field

import regex

from gateway.text.breaks import BREAK, break_s

# Noncharacters, which are taken out of the input, tell the reader how to say the words beside them.
AS_CARDINAL, AS_ORDINAL, PHONEMES_START = "\ufdd0", "\ufdd1", "\ufdd2"
_PHONEME_KEYS = [chr(code) for code in range(0xFDD3, 0xFDF0)]
_NONCHARACTER = regex.compile("[\ufdd0-\ufdef]")
GIVEN_PHONEMES = regex.compile(f"(?:{PHONEMES_START}(?P<words>[^\ufdd0-\ufdef]*))?(?P<key>[\ufdd3-\ufdef])")
"""The words of a `<phoneme>`, and the key to their IPA."""

# Every pattern ends on a definite character, so later text cannot change a match, and its bounds limit how long a
# stream is held back. An attribute needs a value, so that "a<b and c>d" is no tag.
_VALUE = r"""\"[^"]{0,1000}"|'[^']{0,1000}'|“[^”]{0,1000}”|[^\s<>"'“]{1,200}?(?=\s|/?>)"""
_ATTRIBUTE = rf"(?P<key>[\w:.-]{{1,40}})\s?=\s?(?P<value>{_VALUE})|checked|controls|disabled|open|selected|async|defer"
_TAG = regex.compile(
    rf"<(?P<closes>/?)(?P<name>[A-Za-z][\w:-]{{0,40}})(?:\s{{1,40}}(?:{_ATTRIBUTE})){{0,12}}\s{{0,40}}(?P<empty>/?)>"
    r"|<(?P<name>!--)|<(?P<name>\?xml|(?i:!doctype))[^<>]{0,200}>"
)
_MAX_CONTENT_CHARS = 300
_ANY_TAG = regex.compile(r"<[^<>]*>")
_TEXT = regex.compile("[^<\ufdd0-\ufdef]+")
_REST_OF_LINE = regex.compile(r"[ \t\r]*\n|[ \t\r]+")

_HIDDEN = frozenset({"think", "thinking", "reasoning", "script", "style", "head", "desc", "metadata", "!--"})
# Blocks become the Markdown that means the same.
_OPENS = dict.fromkeys(["p", "div", "blockquote", "section", "article", "pre", "ul", "ol", "table"], "\n\n")
_CLOSES = _OPENS | dict.fromkeys([f"h{level}" for level in range(1, 7)], "\n\n") | {"td": " | ", "th": " | ", "s": " "}
_OPENS |= {f"h{level}": "\n\n# " for level in range(1, 7)}
_OPENS |= {"li": "\n- ", "dt": "\n- ", "dd": "\n- ", "tr": "\n| ", "hr": "\n\n***\n\n", "br": " "}
_KNOWN = frozenset(
    "speak voice prosody emphasis audio mark lang say-as sub phoneme w token html body main header footer nav a abbr b "  # noqa: SIM905
    "i u em strong span small big code kbd cite q del ins sup font center img wbr dl thead tbody figure figcaption "
    "details summary answer response ?xml !doctype".split()
).union(_OPENS, _CLOSES)
_VOID = frozenset({"br", "hr", "img", "wbr"})
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Markup:
    """A part of the input that is not read as it is written."""

    source: str
    text: str = ""
    """What is read in its place."""
    shown: str = ""
    """The source with spaces for its tags, if it has words too."""
    silence_s: float | None = None
    language: str | None = None
    """The language tag that holds from here, if it changes. Empty for the text's own."""
    phonemes: dict[str, str] = field(default_factory=dict)


class NeedsMoreText(Exception):
    """The answer depends on text that has not arrived."""


def look_ahead(pattern: regex.Pattern[str], text: str, index: int, *, ended: bool) -> regex.Match[str] | None:
    """Matches at `index`, or raises `NeedsMoreText` if text that has yet to come could change the answer."""
    match = pattern.match(text, index, partial=not ended)
    if match and match.partial:
        raise NeedsMoreText
    return match


class MarkupScanner:
    """Divides one text, as it arrives, into plain text and `Markup`.

    However it is divided between calls to `push`, the same parts of it are found to be markup.
    """

    def __init__(self) -> None:
        self._text = ""
        self._ended = False
        self._line = ""  # The end of what has been read on this line.
        self._follows_lone_tag = False
        self._hidden_until: regex.Pattern[str] | None = None
        self._elements: list[tuple[str, str]] = []  # The open ones that bear on the language, each with its language.
        self._phoneme_count = 0

    def push(self, text: str, *, ended: bool = False) -> Iterator[str | Markup]:
        """Takes more text, and yields the parts that are now certain."""
        self._text, self._ended = self._text + text, ended
        while self._text:
            try:
                part = self._next()
            except NeedsMoreText:
                return
            source, said = (part, part) if isinstance(part, str) else (part.source, part.text)
            self._text = self._text[len(source) :]
            self._line = regex.sub(r"[ \t]+", " ", (self._line + said).rpartition("\n")[2])[-2:]
            yield part

    def _next(self) -> str | Markup:
        """The part at the start of the buffer."""
        if self._hidden_until:
            return self._hidden(self._hidden_until)
        # A line that holds only a tag is no empty line, which would end a paragraph.
        if self._follows_lone_tag and (rest := _REST_OF_LINE.match(self._text)):
            self._follows_lone_tag = not rest[0].endswith("\n")
            return Markup(rest[0])
        if text := _TEXT.match(self._text):
            self._follows_lone_tag = False
            return text[0]
        if _NONCHARACTER.match(self._text):
            return Markup(self._text[0])
        markup = self._markup()
        self._follows_lone_tag = bool(markup and not markup.text.strip() and not self._line.strip())
        return markup or "<"

    def _hidden(self, closer: regex.Pattern[str]) -> Markup:
        """The next stretch of an element that is not read aloud, such as `<think>`, up to its closing tag."""
        end = closer.search(self._text, partial=not self._ended)
        if end and not end.partial:
            self._hidden_until = None
            return Markup(self._text[: end.end()])
        if end and not end.start():
            raise NeedsMoreText
        return Markup(self._text[: end.start()] if end else self._text)

    def _markup(self) -> Markup | None:
        """The tag at the start of the buffer, or None if that `<` is only text."""
        if tag := look_ahead(BREAK, self._text, 0, ended=self._ended):
            return Markup(tag[0], silence_s=break_s(tag) or 0)
        if self._line.endswith("`") or not (tag := look_ahead(_TAG, self._text, 0, ended=self._ended)):
            return None
        name = tag["name"].lower()
        values = (html.unescape(value.strip("\"'“”")) for value in tag.captures("value"))
        attributes = dict(zip(map(str.lower, tag.captures("key")), values, strict=True))
        if tag["closes"]:
            return Markup(tag[0], _CLOSES.get(name, ""), language=self._close(name))
        if tag["empty"] or name in _VOID:
            return Markup(tag[0], _OPENS.get(name, ""))
        # "Press <Enter>" and "the <think> tag" are words, unless a closing tag soon shows otherwise.
        is_plain = not attributes and ":" not in name and name not in _KNOWN
        is_mention = name not in _HIDDEN or bool(regex.fullmatch(r"\p{L} ", self._line))
        if is_plain and is_mention and not self._content(tag):
            return None
        if name in _HIDDEN:
            self._hidden_until = _closing_tag(name)
        elif attributes and name in ("say-as", "sub", "phoneme") and (content := self._content(tag)):
            return self._element(name, attributes, tag[0] + content[0])
        return Markup(tag[0], _OPENS.get(name, ""), language=self._open(name, attributes))

    def _content(self, tag: regex.Match[str]) -> regex.Match[str] | None:
        """An element's content with its closing tag, if that is near."""
        pattern = regex.compile(rf"(?is).{{0,{_MAX_CONTENT_CHARS}}}?{_closing_tag(tag['name']).pattern}")
        return look_ahead(pattern, self._text, tag.end(), ended=self._ended)

    def _element(self, name: str, attributes: dict[str, str], source: str) -> Markup:
        """What is read for a whole `<sub>`, `<say-as>` or `<phoneme>` element."""
        shown = _ANY_TAG.sub(lambda tag: " " * len(tag[0]), source)
        words = " ".join(_NONCHARACTER.sub("", html.unescape(_ANY_TAG.sub("", source))).split())
        if name == "sub":
            return Markup(source, _NONCHARACTER.sub("", attributes.get("alias", words)), shown)
        if name == "say-as":
            return Markup(source, _said_as(words, attributes), shown)
        ipa = regex.sub(r"[\[\]/\p{C}]", "", attributes.get("ph", ""))
        if not (ipa and words) or attributes.get("alphabet", "ipa").lower() != "ipa":
            return Markup(source, words, shown)
        key = _PHONEME_KEYS[self._phoneme_count % len(_PHONEME_KEYS)]
        self._phoneme_count += 1
        return Markup(source, f"{PHONEMES_START}{words.replace(' ', '-')}{key}", shown, phonemes={key: ipa})

    def _open(self, name: str, attributes: dict[str, str]) -> str | None:
        """Notes an opening tag, and returns the language that it switches to, if any.

        A whole document's language is ignored, since templates state one whatever the text is.
        """
        language = None if name in ("speak", "html") else attributes.get("xml:lang") or attributes.get("lang")
        if (language or self._elements) and len(self._elements) < _MAX_DEPTH:
            self._elements.append((name, language or self._elements[-1][1]))
            return language
        return None

    def _close(self, name: str) -> str | None:
        """Notes a closing tag, and returns the language that holds again, if that is a change."""
        depth = max((depth for depth, (opened, _) in enumerate(self._elements) if opened == name), default=None)
        if depth is None:
            return None
        inside, self._elements = self._elements[-1][1], self._elements[:depth]
        outside = self._elements[-1][1] if self._elements else ""
        return None if inside == outside else outside


def _closing_tag(name: str) -> regex.Pattern[str]:
    return regex.compile("-->" if name == "!--" else f"</{name}>", regex.IGNORECASE)


def _said_as(words: str, attributes: dict[str, str]) -> str:
    """Rewrites the words of a `<say-as>`, so that they can be read in only the way that it asks for."""
    numbers, order = regex.findall("[0-9]+", words), attributes.get("format", "").lower()
    match attributes.get("interpret-as", "").lower():
        case "characters" | "spell-out" | "verbatim" | "letters" | "digits":
            return regex.sub(r"(?<=\p{L}) (?=\p{L})", "-", " ".join("".join(words.upper().split())))
        case "telephone":
            return "+ " * words.startswith("+") + ", ".join(map(" ".join, numbers))
        case "cardinal" | "number":
            return regex.sub("(?=[0-9])", AS_CARDINAL, words, count=1)
        case "ordinal":
            return regex.sub(r"([0-9]+)(?:st|nd|rd|th)?", rf"{AS_ORDINAL}\1", words.replace(",", ""), count=1)
        case "date" if len(numbers) == len(order) and {"d", "m"} <= set(order):
            date = dict(zip(order, numbers, strict=True))
            year = f"20{date['y']}" if len(date.get("y", "")) == 2 else date.get("y", "-")
            return f"{year}-{date['m']:0>2}-{date['d']:0>2}"
    return words
