"""The items of a call, in order, and the events that keep a client's copy of them the same."""

import asyncio
from collections import deque

from gateway.errors import ApiError, quoted
from gateway.media.inline import decode_base64
from gateway.media.pcm import to_pcm16
from gateway.media.vad import RATE
from gateway.pipelines.chat.attachments import MediaLoader
from gateway.realtime.context import CallContext
from gateway.realtime.formats import InputDecoder
from gateway.realtime.items import (
    FunctionCall,
    FunctionOutput,
    Item,
    MessageItem,
    Part,
    SpokenText,
    Utterance,
    describe,
    size_bytes,
)
from gateway.realtime.session import Session
from gateway.wire import realtime as wire
from gateway.wire.common import Json, new_id, token_logprob
from gateway.wire.decoding import invalid

MAX_ITEMS = 1000
MAX_BYTES = 64_000_000

# Each holds its audio and a job, so a client that commits faster than they finish is made to wait.
_MAX_TRANSCRIBING = 8
_TRANSCRIPTION = "conversation.item.input_audio_transcription"


class Conversation:
    def __init__(self, context: CallContext) -> None:
        self.id = new_id("conv_")
        self.items: list[Item] = []
        self.next_turn_id = new_id("item_")
        """Clients are told it as soon as the caller starts to speak."""
        self._context = context
        self._sink = context.sink
        self._untranscribed_bytes = 0
        self._transcribing: deque[asyncio.Task[None]] = deque()

    @property
    def last_id(self) -> str | None:
        return self.items[-1].id if self.items else None

    def find(self, item_id: str, code: str, param: str = "item_id") -> Item:
        for item in self.items:
            if item.id == item_id:
                return item
        raise ApiError(f"The conversation has no item with the id {quoted(item_id)}.", code, param=param)

    def place(self, item_id: str | None, previous_id: str | None) -> int:
        """Where a new item would go: first if `previous_id` is "root", and last if it is None."""
        if item_id == self.next_turn_id or any(other.id == item_id for other in self.items):
            message = f"The conversation already has an item with the id {quoted(str(item_id))}."
            raise ApiError(message, "item_create_duplicate_item_id", param="item.id")
        if previous_id is None:
            return len(self.items)
        if previous_id == "root":
            return 0
        return self.items.index(self.find(previous_id, "item_create_invalid_previous_item_id", "previous_item_id")) + 1

    def create(self, item: Item, previous_id: str | None = None) -> None:
        """Adds a finished item."""
        self._insert(item, self.place(item.id, previous_id))
        self.close(item)
        for content_index, part in enumerate(item.parts if isinstance(item, MessageItem) else []):
            if isinstance(part, Utterance):
                self._untranscribed_bytes += round(part.seconds * 2 * RATE)
                earlier = self._transcribing[-1] if self._transcribing else None
                place = {"item_id": item.id, "content_index": content_index}
                report = self._report(part, place, self._context.session, earlier)
                self._transcribing.append(self._context.start(report))

    def commit(self, utterance: Utterance, *, idle: bool = False) -> None:
        """Adds what was in the input buffer."""
        item, self.next_turn_id = MessageItem("user", [utterance], self.next_turn_id, idle=idle), new_id("item_")
        self._sink.send("input_audio_buffer.committed", item_id=item.id, previous_item_id=self.last_id)
        self.create(item)

    def caption(self, text: str) -> None:
        """Sends more of the turn that is still being spoken."""
        self._sink.send(f"{_TRANSCRIPTION}.delta", item_id=self.next_turn_id, content_index=0, delta=text)

    def open(self, item: Item, after: Item | None) -> None:
        """Adds an item that is still being written, behind `after` if that is still here, or else last."""
        self._insert(item, self.items.index(after) + 1 if after in self.items else len(self.items))

    def close(self, item: Item) -> None:
        self._announce("conversation.item.done", item)
        self._drop_oldest(keep=item)

    def retrieve(self, item_id: str) -> None:
        item = self.find(item_id, "item_retrieve_invalid_item_id")
        self._sink.send("conversation.item.retrieved", item=describe(item))

    def delete(self, item_id: str) -> None:
        self.items.remove(self.find(item_id, "item_delete_invalid_item_id"))
        self._sink.send("conversation.item.deleted", item_id=item_id)

    def truncate(self, item_id: str, audio_end_ms: float) -> None:
        """A time beyond the audio is no error, because clients measure playback with their own clocks."""
        item = self.find(item_id, "item_truncate_invalid_item_id")
        spoken_text = item.parts[0] if isinstance(item, MessageItem) and item.parts else None
        if not isinstance(spoken_text, SpokenText):
            raise invalid("item_id", "only a reply that was spoken can be truncated")
        spoken_text.truncate(audio_end_ms / 1000)
        end_ms = round(min(audio_end_ms, spoken_text.audio_s * 1000))
        self._sink.send("conversation.item.truncated", item_id=item_id, content_index=0, audio_end_ms=end_ms)

    def stop_playback(self) -> bool:
        """If the server is playing a reply, stops it and keeps only the words that were heard."""
        heard_ms = self._sink.stop_playback()
        for item in self.items:
            if item.id in heard_ms:
                self.truncate(item.id, heard_ms[item.id])
        return bool(heard_ms)

    async def wait_for_room(self) -> None:
        while len(self._transcribing) >= _MAX_TRANSCRIBING:
            await asyncio.wait([self._transcribing[0]])

    async def make_room(self, size_bytes: int) -> None:
        """Waits until the call can hold that much audio, beside its items and all that is being transcribed."""
        if size_bytes > MAX_BYTES:
            message = f"The input buffer would pass the limit of {MAX_BYTES / 1e6:g} MB for a call. Commit or clear it."
            raise ApiError(message, "limit_exceeded", param="audio")
        while self._transcribing and self._untranscribed_bytes + size_bytes > MAX_BYTES:
            await asyncio.wait([self._transcribing[0]])

    def _insert(self, item: Item, index: int) -> None:
        self.items.insert(index, item)
        self._announce("conversation.item.added", item)

    def _announce(self, kind: str, item: Item) -> None:
        index = self.items.index(item) if item in self.items else 0
        self._sink.send(kind, item=describe(item), previous_item_id=self.items[index - 1].id if index else None)

    def _drop_oldest(self, keep: Item) -> None:
        """System messages go last. No model's context reaches back this far, unless the items are mostly media."""
        excess_bytes = sum(map(size_bytes, self.items)) - MAX_BYTES
        for item in sorted(self.items, key=lambda item: isinstance(item, MessageItem) and item.role == "system"):
            if excess_bytes <= 0 and len(self.items) <= MAX_ITEMS:
                return
            if item is not keep and item.status != "in_progress":
                excess_bytes -= size_bytes(item)
                self.delete(item.id)

    async def _report(
        self, utterance: Utterance, place: Json, session: Session, earlier: asyncio.Task[None] | None
    ) -> None:
        """Transcripts go out in the order of their items, since clients join them as they come."""
        try:
            if earlier:
                await asyncio.wait([earlier])
            async for piece in utterance.pieces():
                if session.transcription:
                    self._sink.send(f"{_TRANSCRIPTION}.delta", **place, delta=piece)
            if session.transcription:
                self._conclude(utterance, place, with_logprobs=bool(session.settings.include))
        finally:
            self._transcribing.popleft()
            self._untranscribed_bytes -= round(utterance.seconds * 2 * RATE)

    def _conclude(self, utterance: Utterance, place: Json, *, with_logprobs: bool) -> None:
        if utterance.error:
            self._sink.send(f"{_TRANSCRIPTION}.failed", **place, **utterance.error.envelope())
            return
        result: Json = {"transcript": utterance.transcript, "usage": {"type": "duration", "seconds": utterance.seconds}}
        if with_logprobs:
            result["logprobs"] = [token_logprob(each.token, each.logprob) for each in utterance.logprobs]
        self._sink.send(f"{_TRANSCRIPTION}.completed", **place, **result)


class ItemReader:
    """Reads the items of one client event, whose media share the limits of one request."""

    def __init__(self, context: CallContext) -> None:
        self._context = context
        self._media = MediaLoader(context.services)
        self._media_count = 0

    async def read(self, given: wire.NewItem, param: str) -> Item:
        item_id = given.id or new_id("item_")
        if isinstance(given, wire.CallItem):
            return FunctionCall(given.name, given.arguments, given.call_id or new_id("call_"), item_id)
        if isinstance(given, wire.OutputItem):
            return FunctionOutput(given.call_id, given.output, item_id)
        if given.role in ("system", "developer"):
            self._context.sender.check_unlocked("instructions")
        media = sum(isinstance(content, wire.ImageContent | wire.AudioContent) for content in given.content)
        if media and given.role != "user":
            raise invalid(f"{param}.content", "only a user's message can hold audio or pictures")
        self._media_count += media
        self._media.check_count(self._media_count, param)
        parts = [await self._part(content, f"{param}.content[{index}]") for index, content in enumerate(given.content)]
        return MessageItem("system" if given.role == "developer" else given.role, parts, item_id)

    async def read_input(self, given: list[wire.NewItem | wire.Reference], conversation: Conversation) -> list[Item]:
        return [
            conversation.find(each.id, "item_not_found", f"response.input[{index}].id")
            if isinstance(each, wire.Reference)
            else await self.read(each, f"response.input[{index}]")
            for index, each in enumerate(given)
        ]

    async def _part(self, content: wire.Content, param: str) -> Part:
        if isinstance(content, wire.TextContent):
            return content.text
        if isinstance(content, wire.ImageContent):
            if not self._context.session.sees:
                message = f"Model {self._context.session.model!r} does not support image input."
                raise ApiError(message, "unsupported_modality", param=param)
            session = self._context.session
            if vision := session.registry.find(session.model, "vision"):
                self._context.sender.check_models(self._context.request, vision.name)
            return await self._media.from_url("image", content.image_url, f"{param}.image_url", content.detail)
        if isinstance(content, wire.OutputAudioContent) or not content.audio:
            return content.transcript
        wire_format = self._context.session.settings.audio.input.format
        pcm = await self._context.services.decoding.run(_decode_whole, content.audio, wire_format)
        return Utterance.start(self._context, pcm)


def _decode_whole(audio: str, wire_format: wire.Format) -> bytes:
    decoder = InputDecoder(wire_format, RATE)
    return to_pcm16(decoder.push(decode_base64(audio))) + to_pcm16(decoder.flush())
