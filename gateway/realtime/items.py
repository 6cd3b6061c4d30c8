"""The things that a conversation is made of."""

from dataclasses import dataclass, field
from typing import Literal

from gateway.broker.messages import Media
from gateway.errors import ApiError
from gateway.media.inline import decode_base64
from gateway.media.pcm import to_pcm16
from gateway.media.vad import RATE
from gateway.pipelines.attachments import MediaLoader
from gateway.realtime.audio import AudioDecoder
from gateway.realtime.narration import Narration
from gateway.realtime.scope import Scope
from gateway.realtime.session import Session
from gateway.realtime.utterance import Utterance
from gateway.wire import realtime as wire
from gateway.wire.common import Json, new_id
from gateway.wire.decoding import invalid
from gateway.wire.realtime import Status

Part = str | Media | Utterance | Narration


@dataclass(eq=False)
class Said:
    role: Literal["user", "assistant", "system"]
    parts: list[Part]
    id: str = field(default_factory=lambda: new_id("item_"))
    status: Status = "completed"
    idle: bool = False
    """Whether it holds only the silence that set off the idle timeout."""


@dataclass(eq=False)
class FunctionCall:
    name: str
    arguments: str = ""
    call_id: str = field(default_factory=lambda: new_id("call_"))
    id: str = field(default_factory=lambda: new_id("item_"))
    status: Status = "completed"


@dataclass(eq=False)
class FunctionOutput:
    call_id: str
    output: str
    id: str
    status: Status = "completed"


Item = Said | FunctionCall | FunctionOutput


def describe(item: Item) -> Json:
    """Without audio or pictures, which would exceed the size of message that clients accept."""
    common = {"id": item.id, "object": "realtime.item", "status": item.status}
    if isinstance(item, Said):
        return common | {"type": "message", "role": item.role, "content": [_content(p, item.role) for p in item.parts]}
    if isinstance(item, FunctionCall):
        return common | {
            "type": "function_call",
            "call_id": item.call_id,
            "name": item.name,
            "arguments": item.arguments,
        }
    return common | {"type": "function_call_output", "call_id": item.call_id, "output": item.output}


def size_bytes(item: Item) -> int:
    """Roughly the memory that it holds."""
    if isinstance(item, Said):
        return sum(map(_part_bytes, item.parts))
    return len(item.arguments if isinstance(item, FunctionCall) else item.output)


class ItemReader:
    """Reads the items of one client event, whose media share the limits of one request."""

    def __init__(self, scope: Scope, session: Session) -> None:
        self._scope = scope
        self._session = session
        self._attachments = MediaLoader(scope.context.services)
        self._media_count = 0

    async def read(self, given: wire.NewItem, param: str) -> Item:
        item_id = given.id or new_id("item_")
        if isinstance(given, wire.CallItem):
            return FunctionCall(given.name, given.arguments, given.call_id or new_id("call_"), item_id)
        if isinstance(given, wire.OutputItem):
            return FunctionOutput(given.call_id, given.output, item_id)
        media = sum(isinstance(content, wire.ImageContent | wire.AudioContent) for content in given.content)
        if media and given.role != "user":
            raise invalid(f"{param}.content", "only a user's message can hold audio or pictures")
        self._media_count += media
        self._attachments.check_count(self._media_count, param)
        parts = [await self._part(content, f"{param}.content[{index}]") for index, content in enumerate(given.content)]
        return Said("system" if given.role == "developer" else given.role, parts, item_id)

    async def _part(self, content: wire.Content, param: str) -> Part:
        if isinstance(content, wire.TextContent):
            return content.text
        if isinstance(content, wire.ImageContent):
            if not self._session.sees:
                message = f"Model {self._session.model!r} does not support image input."
                raise ApiError(message, "unsupported_modality", param=param)
            return await self._attachments.from_url("image", content.image_url, f"{param}.image_url", content.detail)
        if isinstance(content, wire.OutputAudioContent) or not content.audio:
            return content.transcript
        wire_format = self._session.settings.audio.input.format
        pcm = await self._scope.context.services.decoding.run(_decode_whole, content.audio, wire_format)
        return Utterance(self._scope, self._session, pcm)


def _decode_whole(audio: str, wire_format: wire.Format) -> bytes:
    decoder = AudioDecoder(wire_format, RATE)
    return to_pcm16(decoder.push(decode_base64(audio))) + to_pcm16(decoder.flush())


def _content(part: Part, role: str) -> Json:
    if isinstance(part, str):
        return {"type": "output_text" if role == "assistant" else "input_text", "text": part}
    if isinstance(part, Media):
        return {"type": "input_image", "detail": part.detail}
    return {"type": "input_audio" if isinstance(part, Utterance) else "output_audio", "transcript": part.transcript}


def _part_bytes(part: Part) -> int:
    if isinstance(part, Utterance):
        return part.size_bytes
    return len(part if isinstance(part, str) else part.data if isinstance(part, Media) else part.written)
