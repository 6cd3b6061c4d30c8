"""Remove what is there for the eye only. No word is lost but a link's target and a code fence's language.

Marks are removed one by one rather than parsed in pairs, because a piece often holds only one of a pair.
"""

import html

import regex

LINE_ENDS = "\n\r\v\f\x85\u2028\u2029"
# The bounds limit how long a stream is held back by a bracket that turns out not to be a link.
LINK = regex.compile(
    r"(?<![A-Za-z0-9])\[(?P<label>[^\[\]]{0,200})\]"
    r"\([^\s()]{0,500}+(?:\([^\s()]{0,100}+\)[^\s()]{0,100}+)?(?: \"[^\"]{0,200}\")?\)"
)

_LINE_MARKS = regex.compile(
    r"^[\s>]*(?:(?:`{3,}|~{3,})[\w+#-]*\s*$|(?:[-*+•]\s+(?:\[[ xX]\]\s)?|\#{1,6}\s+)*)",
)
_ENTITY = regex.compile(r"&#?\w{1,8};")
_INVISIBLE = regex.compile(r"(?![\s\x1c-\x1f])[\p{Cc}\p{Cf}\p{Cs}\p{Co}\p{Variation_Selector}\u20e3\ufffd]")
_IMAGE_OR_LINK = regex.compile(rf"!?{LINK.pattern}")
_RULES = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in (
        (rf"(?<=[{LINE_ENDS}])[ \t>]+", ""),
        (r"[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}•]", " "),
        (r"\\(?=[\\`*_\[\]()#+.!|<>~$-])", ""),
        (r"<\||\|>|<br ?/?>", " "),
        (r"</?(\p{L}[^\s<>]*)>", r" \1 "),
        # Some front ends read what is inside double brackets as phonemes.
        (r"\[{2,}|\]{2,}", " "),
        (r"`+|~~+|\s\#+\s*$", ""),
        (r"(?<=[\p{L}\p{N}])_+(?=[\p{L}\p{N}])", " "),
        (r"_+", ""),
        # An asterisk between two operands is arithmetic; any other is emphasis.
        (r"(?<=[A-Za-z0-9])\*(?=[A-Za-z0-9])", " * "),
        (r"(?<=\d)\*\*(?=\d)", " "),
        (r"\*\*+|(?<!\S\s+)\*|\*(?!\s+\S)", ""),
        (r"^[\s|]+|[\s|]+$", ""),
        (r"(?<=[,.;:!?])\s*\|[\s|]*", " "),
        (r"\s*\|[\s|]*", ", "),
        (r"\s+(?=[,.;:!?]+(?:\s|$))", ""),
    )
]
_FINAL_PUNCTUATION = regex.compile(r"[\p{Terminal_Punctuation}…][\p{Pe}\p{Pf}\"']*$")


def strip_markup(text: str, *, starts_line: bool) -> str:
    """Plain text on one line. `starts_line` tells a bullet from a dash that follows a cut in mid-line."""
    text = _INVISIBLE.sub("", _ENTITY.sub(lambda match: html.unescape(match[0]), text))
    if starts_line:
        text = _LINE_MARKS.sub("", text, count=1)
    for _ in range(2):  # A link's label may be an image.
        text = _IMAGE_OR_LINK.sub(r"\g<label>", text)
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return " ".join(text.split())


def with_full_stop(text: str) -> str:
    """Headings and list items rarely end in punctuation, and without it the voice does not fall."""
    return text if _FINAL_PUNCTUATION.search(text) else f"{text}."
