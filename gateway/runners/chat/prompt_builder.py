"""Makes a conversation into a prompt that fits the context, by scaling its media and dropping its oldest turns."""

import hashlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from gateway.broker.messages import Chat, Media, Message
from gateway.engine.features import Features
from gateway.runners.base import TaskError
from gateway.runners.chat.multimodal import FEATURE, MediaLayout, MediaSize, MultiModalProcessor
from gateway.runners.chat.renderer import PromptRenderer, leading_system, without_oldest_turn
from gateway.runners.chat.tools import callable_tools, declaration, to_json

_USUAL_REPLY_TOKENS = 512
# Dropping a message changes the prompt's start, so all of it is read again. Dropping many at once makes that rare.
_DROPPED_TOGETHER = 16
_SLICE_CHARS = 8192
# More than cutting a text in two can add to its count.
_SLICE_SLACK_TOKENS = 16
# Text with fewer characters than this many contexts have tokens is cheap enough to tokenise whole.
_CHEAP_CONTEXTS = 4


@dataclass
class Placeholder:
    """A file in a prompt. Row n of its features goes at index `indexes[n]`."""

    features: Features[MediaLayout]
    indexes: list[int]


@dataclass
class Prompt:
    """A prompt's token ids, and the files whose features replace some of them."""

    tokens: list[int] = field(default_factory=list)
    """Where a feature goes, a negative number that identifies its file and scale."""
    files: list[Placeholder] = field(default_factory=list)


@dataclass
class _UnsizedPrompt:
    """A rendered prompt whose files each still have several possible sizes."""

    pieces: list[list[int] | Media]
    scales: list[list[MediaSize]]
    """For each file, those still open to it."""

    def tokens(self, scale_index: int) -> int:
        """The prompt's length with every file at that index of its sizes: 0 for the largest, -1 for the smallest."""
        text = sum(len(piece) for piece in self.pieces if isinstance(piece, list))
        return text + sum(scales[scale_index].max_tokens for scales in self.scales)

    def shrink_to(self, room: int) -> None:
        """Scales the largest file down, the oldest among equals, until the draft fits or none can shrink."""
        excess = self.tokens(0) - room
        while excess > 0 and (shrinkable := [scales for scales in self.scales if len(scales) > 1]):
            largest = max(shrinkable, key=lambda scales: scales[0].max_tokens)
            excess -= largest.pop(0).max_tokens - largest[0].max_tokens


class PromptBuilder:
    """Builds prompts that fit a model's context. Safe to use from several threads at once."""

    def __init__(self, renderer: PromptRenderer, processor: MultiModalProcessor | None, context_tokens: int) -> None:
        self._renderer = renderer
        self._processor = processor
        self._context_tokens = context_tokens

    def build(self, task: Chat, tenant: str) -> Prompt:
        """The task's prompt.

        Takes no account of `task.resume`, so that every attempt at a task gets the same prompt.
        """
        context = self._context_tokens
        room = context - min(task.sampling.max_tokens or _USUAL_REPLY_TOKENS, context // 4)
        unsized = self._unsized(task)
        if task.drop_oldest and (unsized is None or unsized.tokens(-1) > room):
            unsized = self._unsized(self._latest_turns(task, room))
        if unsized is None:
            raise self.too_long(f"more than {context} tokens")
        self._check_length(unsized.tokens(-1), unsized)
        unsized.shrink_to(room)
        prompt, scales = Prompt(), iter(unsized.scales)
        for piece in unsized.pieces:
            if isinstance(piece, Media):
                self._append_media(prompt, piece, next(scales)[0].setting, tenant)
            else:
                prompt.tokens += piece
        self._check_length(len(prompt.tokens), unsized)  # A recording may be longer than its header said.
        return prompt

    def _check_length(self, needed: int, unsized: _UnsizedPrompt) -> None:
        """Raises if `needed` tokens leave no room for a reply."""
        if needed >= self._context_tokens:
            scaled = ", with their media at the smallest size" if unsized.scales else ""
            raise self.too_long(f"{needed} tokens{scaled}")

    def too_long(self, amount: str) -> TaskError:
        message = (
            f"This model's maximum context length is {self._context_tokens} tokens. However, your messages resulted in "
            f"{amount}, which leaves no room for a reply."
        )
        return TaskError(message, "context_length_exceeded", "messages")

    def _cannot_fit(self, task: Chat) -> bool:
        """Whether the text alone is sure to exceed the context. It reads little more than a context's worth to tell."""
        context, tokens = self._context_tokens, len(task.messages)
        if tokens > context:
            return True
        texts = list(_texts(task))
        if sum(map(len, texts)) < _CHEAP_CONTEXTS * context:
            return False
        for text in texts:
            for start in range(0, len(text), _SLICE_CHARS):
                piece = text[start : start + _SLICE_CHARS]
                tokens += len(self._renderer.encode(piece, special=False)) - (_SLICE_SLACK_TOKENS if start else 1)
                if tokens > context:
                    return True
        return False

    def _unsized(self, task: Chat) -> _UnsizedPrompt | None:
        """Renders the conversation, with its files' sizes left open. None if it is far too long."""
        if self._cannot_fit(task):
            return None
        files = [part for message in task.messages for part in message.parts if isinstance(part, Media)]
        scales = [list(self._processor_for(media).scales(media)) for media in files]
        pieces: list[list[int] | Media] = []
        shown: Counter[str] = Counter()
        for piece in self._renderer.render(task):
            if isinstance(piece, Media):
                pieces.append(self._processor_for(piece).label(piece, shown[piece.kind]))
                shown[piece.kind] += 1
            pieces.append(piece)
        return _UnsizedPrompt(pieces, scales)

    def _latest_turns(self, task: Chat, room: int) -> Chat:
        """The task without as many of its oldest turns as it takes to fit in `room` tokens."""

        def is_enough(index: int) -> bool:
            """Whether dropping the turns before message `index` makes the prompt fit."""
            shorter = _turns_from(task, index)
            if shorter is None:
                return True
            unsized = self._unsized(shorter)
            return unsized is not None and unsized.tokens(-1) <= room

        count = len(task.messages)
        start = bisect_left(range(count), True, max(0, count - room), key=is_enough)
        rounded = start + -start % _DROPPED_TOGETHER if count - start > 2 * _DROPPED_TOGETHER else start
        return _turns_from(task, rounded) or _turns_from(task, start) or _turns_from(task, start - 1) or task

    def _append_media(self, prompt: Prompt, media: Media, setting: int, tenant: str) -> None:
        """Adds a file's placeholder tokens to the prompt. They are derived from its content, for the prefix cache."""
        processor = self._processor_for(media)
        features = processor.cache.get(
            tenant, media.digest, (media.kind, setting), lambda: processor.decode(media, setting)
        )
        identity = -1 - (int.from_bytes(hashlib.sha256(repr(features.key).encode()).digest()[:8]) >> 1)
        tokens = features.layout.tokens
        indexes = [index for index, token in enumerate(tokens, len(prompt.tokens)) if token == FEATURE]
        prompt.tokens += [identity if token == FEATURE else token for token in tokens]
        prompt.files.append(Placeholder(features, indexes))

    def _processor_for(self, media: Media) -> MultiModalProcessor:
        if self._processor is None or media.kind not in self._processor.kinds:
            raise TaskError(f"This model does not support {media.kind} input.", "unsupported_modality", "messages")
        return self._processor


def _texts(task: Chat) -> Iterator[str]:
    """All of the client's text that goes into the prompt."""
    for message in task.messages:
        yield from (part for part in message.parts if isinstance(part, str))
        for call in message.tool_calls:
            yield from (call.name, call.arguments)
    yield from (to_json(declaration(tool)) for tool in callable_tools(task))
    if task.json_schema is not None and task.tool_choice != "required":
        yield to_json(task.json_schema)


def _turns_from(task: Chat, index: int) -> Chat | None:
    """The leading system messages, and the turns that begin at message `index` or later. None if no turn does."""
    system = leading_system(task.messages)
    index = max(index, len(system))
    # What is dropped becomes one message, whose calls take their results with them.
    earlier = Message("assistant", [], [call for message in task.messages[:index] for call in message.tool_calls])
    return without_oldest_turn(replace(task, messages=[*system, earlier, *task.messages[index:]]))
