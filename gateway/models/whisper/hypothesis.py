"""One attempt at the tokens of a clip, and the signs that it went wrong."""

import zlib
from dataclasses import dataclass, field

from torch import Tensor

from gateway.models.whisper.vocabulary import Vocabulary

# The thresholds published with Whisper.
_MAX_COMPRESSION_RATIO = 2.4
_MIN_AVG_LOGPROB = -1.0
_MAX_NO_SPEECH_PROB = 0.6


@dataclass
class Hypothesis:
    vocabulary: Vocabulary
    language: str
    no_speech_prob: float
    temperature: float = 0.0
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """One for each token, and one more for the end if the model came to one."""
    queries: list[Tensor] = field(default_factory=list)
    cut: bool = False

    @property
    def text_tokens(self) -> list[int]:
        return [token for token in self.tokens if token < self.vocabulary.end]

    @property
    def avg_logprob(self) -> float:
        return sum(self.logprobs) / len(self.logprobs)

    @property
    def compression_ratio(self) -> float:
        text = self.vocabulary.spell(*self.tokens)
        return len(text) / len(zlib.compress(text))

    @property
    def silent(self) -> bool:
        return self.no_speech_prob > _MAX_NO_SPEECH_PROB and self.avg_logprob < _MIN_AVG_LOGPROB

    @property
    def failed(self) -> bool:
        return self.cut or self.compression_ratio > _MAX_COMPRESSION_RATIO or self.avg_logprob < _MIN_AVG_LOGPROB

    def keep_text(self, count: int) -> None:
        """Drops the text after its first `count` tokens."""
        places = [place for place, token in enumerate(self.tokens) if token < self.vocabulary.end]
        if count < len(places):
            del self.tokens[places[count] :]


def before_repeats(tokens: list[int]) -> int:
    """How many tokens are left when a phrase that repeats up to the end is said only once."""
    keep = len(tokens)
    for period in range(1, len(tokens) // 2 + 1):
        start = len(tokens)
        while start > period and tokens[start - 1] == tokens[start - 1 - period]:
            start -= 1
        if len(tokens) - start >= period:
            keep = min(keep, start)
    return keep
