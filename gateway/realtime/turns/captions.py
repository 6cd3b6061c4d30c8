"""Captions a turn while it is being spoken.

About once a second the turn so far is transcribed again. A word is sent when two passes in a row agree on it, and is
never taken back: the turn's transcript is the words that were sent, and then whatever its last pass adds to them.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from gateway.broker.messages import Logprob, Word
from gateway.media.vad import RATE
from gateway.pipelines.transcription.transcribe import Transcription
from gateway.text.words import edit_distances, ends_sentence, spoken_form, with_spaces

_BYTES_PER_S = 2 * RATE
# Most turns that are shorter than this end before a caption could be sent.
_FIRST_PASS_S = 1.5
_INTERVAL_S = 0.8
# A word this close to the end of the audio may be only the start of a longer one.
_MARGIN_S = 0.2
# A model puts a full stop after the last word that it hears, which is right only if a real pause follows.
_LAST_WORD_MARGIN_S = 1.0
# Passes start after the last sentence that was sent. Once they are this long, they start after any word.
_LONG_PASS_S = 10
_MIN_CUT_PAUSE_S = 0.4
# More than this waiting for its first pass is a recording, which is not captioned.
_MAX_PASS_S = 29


@dataclass(frozen=True)
class Captioned:
    """What has been sent of a turn."""

    text: str = ""
    start_s: float = 0.0
    """Where in the turn the next pass starts. No word before that is transcribed again."""
    recent: tuple[Word, ...] = ()
    """The words that were sent and lie after `start_s`, with times from there."""
    logprobs: tuple[Logprob, ...] = ()

    def audio(self, pcm: bytes | bytearray) -> memoryview:
        """The part of the turn that the next pass transcribes."""
        return memoryview(pcm)[2 * round(self.start_s * RATE) :]

    def unsent(self, result: Transcription) -> list[Word]:
        """The words of a pass that follow those sent. The pass may have heard those differently."""
        words = [word for segment in result.transcript.segments for word in with_spaces(segment)]
        if not self.recent:
            return words
        distances = edit_distances(_spoken(list(self.recent)), _spoken(words))
        ends_s, sent_s = [0.0, *(word.end_s for word in words)], self.recent[-1].end_s
        count = min(range(len(words) + 1), key=lambda count: distances[count] + abs(ends_s[count] - sent_s))
        return words[count:]


def logprobs_of(words: list[Word], result: Transcription, following: list[Word]) -> list[Logprob]:
    """The log-probabilities of the tokens of `words`, after which the result has only the words `following`."""
    after_bytes, own_bytes = (len("".join(word.text for word in each).encode()) for each in (following, words))
    chosen, from_end = [], 0
    for logprob in reversed(result.transcript.logprobs):
        if after_bytes <= from_end < after_bytes + own_bytes:
            chosen.append(logprob)
        from_end += len(logprob.token)
    return chosen[::-1]


class Captions:
    """The live captions of one turn.

    What has been sent changes only in `update`, so it can be held still during a pause.
    """

    def __init__(self) -> None:
        self.sent = Captioned()
        self._pass: asyncio.Future[Transcription | None] | None = None
        self._unconfirmed: list[Word] = []
        self._due_s = _FIRST_PASS_S
        self._started_at = self._rests_until = 0.0

    def update(
        self, pcm: bytearray, now: float, start_pass: Callable[[bytes], asyncio.Future[Transcription | None]]
    ) -> str:
        """Takes the turn so far. Returns the text to send, which is often none."""
        before, length_s = self.sent.text, len(pcm) / _BYTES_PER_S
        if self._pass and self._pass.done():
            if result := self._pass.result():
                self._confirm(result)
            # The busier the worker, the longer a pass takes, and the longer the worker is left alone after it.
            self._pass, self._rests_until = None, now + (now - self._started_at) / 2
        if not self._pass and now >= self._rests_until and self._due_s <= length_s <= self.sent.start_s + _MAX_PASS_S:
            self._due_s, self._started_at = length_s + _INTERVAL_S, now
            self._pass = start_pass(bytes(self.sent.audio(pcm)))
        return self.sent.text[len(before) :]

    def cancel(self) -> None:
        if self._pass:
            self._pass.cancel()

    def _confirm(self, result: Transcription) -> None:
        """Marks as sent the words on which this pass agrees with the one before."""
        words, count = self.sent.unsent(result), 0
        for earlier, word in zip(_spoken(self._unconfirmed), words, strict=False):
            margin_s = _LAST_WORD_MARGIN_S if word is words[-1] else _MARGIN_S
            if earlier != spoken_form(word.text) or word.end_s > result.duration_s - margin_s:
                break
            count += 1
        agreed, self._unconfirmed = words[:count], words[count:]
        recent = [*self.sent.recent, *agreed]
        cut_s = _cut_s(recent, self._unconfirmed, result.duration_s)
        self.sent = Captioned(
            (self.sent.text + "".join(word.text for word in agreed)).lstrip(),
            self.sent.start_s + cut_s,
            tuple(Word(each.text, each.start_s - cut_s, each.end_s - cut_s) for each in recent if each.end_s > cut_s),
            (*self.sent.logprobs, *logprobs_of(agreed, result, self._unconfirmed)),
        )


def _cut_s(sent: list[Word], unconfirmed: list[Word], duration_s: float) -> float:
    """How much of the start of a pass the next can leave out."""
    if not sent and not unconfirmed:
        return max(0.0, duration_s - _FIRST_PASS_S) if duration_s > _LONG_PASS_S else 0.0
    is_long = duration_s > _LONG_PASS_S
    for index in reversed(range(len(sent))):
        word, following = sent[index], [*sent[index + 1 :], *unconfirmed]
        pause_s = (following[0].start_s if following else duration_s) - word.end_s
        if (ends_sentence(word.text) and pause_s >= _MIN_CUT_PAUSE_S / 2) or (is_long and pause_s >= _MIN_CUT_PAUSE_S):
            return word.end_s + pause_s / 2
    # A cut in running speech may split a word, so it comes before words that were sent and will be skipped.
    return sent[-3].start_s if is_long and len(sent) > 3 else 0.0


def _spoken(words: list[Word]) -> list[str]:
    return [spoken_form(word.text) for word in words]
