"""Who said what. A worker gives each phrase a voiceprint, and each gets the label of a speaker."""

import dataclasses
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from itertools import count
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gateway.broker.messages import Segment, Transcribe, Transcript
from gateway.errors import ApiError, quoted
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ServedModel
from gateway.pipelines.transcription.clustering import Speakers, Voiceprint
from gateway.pipelines.transcription.transcribe import Transcription, transcribe, transcribe_whole
from gateway.text.words import ends_sentence

# A speaker's segment goes on over a pause shorter than this, unless a sentence has ended.
_SEGMENT_PAUSE_S = 1.5


class SpokenSegment(NamedTuple):
    """A numbered segment of a transcript, with its speaker's label."""

    number: int
    speaker: str
    segment: Segment


async def known_speaker(
    context: RequestContext, model: ServedModel, name: str, blocks: Iterable[np.ndarray]
) -> Voiceprint:
    """The voiceprint of a named speaker, from a reference recording."""
    result = await transcribe_whole(context, model, blocks, Transcribe(b"", voiceprints=True))
    if not result.transcript.segments:
        raise ApiError(f"The reference for {quoted(name)} has no speech.", "invalid_audio")
    first, *rest = map(Voiceprint.of, result.transcript.segments)
    return dataclasses.replace(sum(rest, first), side=None, speaker=name)


async def diarize(
    context: RequestContext, model: ServedModel, blocks: Iterable[np.ndarray], task: Transcribe, speakers: Speakers
) -> AsyncGenerator[SpokenSegment | Transcription, None]:
    """Yields each segment with its speaker, and then the result. Only a stream is labelled before all is heard."""
    numbers = count()
    async with aclosing(transcribe(context, model, blocks, replace(task, stream=False, voiceprints=True))) as events:
        async for event in events:
            heard = event.transcript if isinstance(event, Transcription) else event
            if isinstance(heard, Transcript) and task.stream == (heard is event):
                labels = await context.services.decoding.run(speakers.label, heard.segments, is_whole=not task.stream)
                for speaker, segment in _joined(labels, heard.segments):
                    yield SpokenSegment(next(numbers), speaker, segment)
            if isinstance(event, Transcription):
                yield event


def _joined(labels: list[str], phrases: list[Segment]) -> list[tuple[str, Segment]]:
    """Joins each speaker's consecutive phrases into segments."""
    joined: list[tuple[str, Segment]] = []
    for label, phrase in zip(labels, phrases, strict=True):
        if joined and joined[-1][0] == label and _runs_on(last := joined[-1][1], phrase):
            joined[-1] = (
                label,
                replace(last, text=last.text + phrase.text, end_s=phrase.end_s, words=last.words + phrase.words),
            )
        else:
            joined.append((label, phrase))
    return joined


def _runs_on(segment: Segment, phrase: Segment) -> bool:
    """Whether the phrase continues the segment's sentence."""
    return not ends_sentence(segment.text) and phrase.start_s - segment.end_s < _SEGMENT_PAUSE_S
