"""The Realtime API as it is generally available."""

import time
from typing import Any

import msgspec

from gateway.errors import ApiError, about, invalid
from gateway.ids import new_id
from gateway.media.inline import decode_base64
from gateway.media.pcm import to_pcm16
from gateway.media.vad import RATE
from gateway.pipelines.chat.attachments import MediaLoader
from gateway.realtime.call import Call
from gateway.realtime.core import commands, events
from gateway.realtime.core.items import FunctionCall, FunctionOutput, Item, MessageItem, Part
from gateway.realtime.core.response import Response
from gateway.realtime.dialects.reading_orders import dictated, orders_reading
from gateway.realtime.dialects.shapes import describe_item, describe_response, describe_session, updated
from gateway.realtime.formats import InputDecoder, OutputEncoder
from gateway.realtime.outbox import error_event
from gateway.realtime.senders import Sender
from gateway.wire import realtime as wire
from gateway.wire.common import Json, token_logprob

_TRANSCRIPTION = "conversation.item.input_audio_transcription"
_RESPONSE_SETTINGS = {*wire.Settings.__struct_fields__} - {"type", "model", "include"}
# The events whose fields are those of their messages.
_PLAIN: dict[type, str] = {
    events.SpeechStarted: "input_audio_buffer.speech_started",
    events.SpeechStopped: "input_audio_buffer.speech_stopped",
    events.IdleTimedOut: "input_audio_buffer.timeout_triggered",
    events.InputCommitted: "input_audio_buffer.committed",
    events.InputCleared: "input_audio_buffer.cleared",
    events.TranscriptDelta: f"{_TRANSCRIPTION}.delta",
    events.ItemDeleted: "conversation.item.deleted",
}
_DECODED_BYTES = 1 << 16


class Ga:
    """Translates between the Realtime API's messages and the call's commands and events."""

    name = "realtime"
    frame_ms: int | None = None

    def __init__(self, call: Call) -> None:
        self._call, self._services = call, call.context.services
        self._encoders: dict[str, OutputEncoder] = {}

    def greeting(self) -> Json:
        return {"type": "session.created", "session": describe_session(self._call.session)}

    async def receive(self, message: bytes, sender: Sender) -> None:
        call, limits = self._call, self._services.config.limits
        try:
            sender.check_models(call.context.request, *call.session.models)
            if is_small := len(message) <= wire.SMALL_MESSAGE_BYTES:
                event = wire.parse_event(message, limits)
            else:
                event = await self._services.decoding.run(wire.parse_event, message, limits)
            if isinstance(event, wire.Append):
                with about("audio"):
                    pool = self._services.decoding
                    data = decode_base64(event.audio) if is_small else await pool.run(decode_base64, event.audio)
                await call.hear(data, call.session.settings.input_format)
            elif isinstance(event, wire.UpdateSession):
                await call.configure(updated(call.session.settings, event.session), sender)
            else:
                call.submit(await self._command(event, sender), wire.event_id(message))
        except Exception as error:
            call.refuse(error, wire.event_id(message))

    def report(self, event: events.Event) -> None:
        match event:
            case events.OutputStarted() | events.OutputDelta() | events.OutputDone():
                self._report_output(event)
            case _ if type(event) in _PLAIN:
                self._send(_PLAIN[type(event)], **msgspec.structs.asdict(event))
            case events.Started(session):
                self._send("session.created", session=describe_session(session))
            case events.Configured(session):
                self._send("session.updated", session=describe_session(session))
            case events.Transcribed(item_id, index, said) if said.error:
                self._send(f"{_TRANSCRIPTION}.failed", item_id=item_id, content_index=index, **said.error.envelope())
            case events.Transcribed(item_id, index, said, with_logprobs):
                result: Json = {"transcript": said.transcript, "usage": {"type": "duration", "seconds": said.seconds}}
                if with_logprobs:
                    result["logprobs"] = [token_logprob(each.token, each.logprob) for each in said.logprobs]
                self._send(f"{_TRANSCRIPTION}.completed", item_id=item_id, content_index=index, **result)
            case events.ItemAdded(item, previous_id):
                for step in ("added", "done"):
                    self._send(f"conversation.item.{step}", item=describe_item(item), previous_item_id=previous_id)
            case events.KeyPressed(key):
                self._send("input_audio_buffer.dtmf_event_received", event=key, received_at=int(time.time()))
            case events.ItemRetrieved(item):
                self._send("conversation.item.retrieved", item=describe_item(item))
            case events.ItemTruncated(item_id, end_ms):
                self._send("conversation.item.truncated", item_id=item_id, content_index=0, audio_end_ms=end_ms)
            case events.ResponseStarted(response):
                self._send("response.created", response=describe_response(response))
            case events.ResponseDone(response):
                self._send("response.done", response=describe_response(response))
            case events.PlaybackChanged(response_id, change):
                self._send(f"output_audio_buffer.{change}", response_id=response_id)
            case events.Refused(error, client_event_id):
                self._call.send(error_event(error, client_event_id))
            case events.Ended(_, ApiError() as error):
                self._call.send(error_event(error))

    def _send(self, kind: str, /, **fields: Any) -> None:
        self._call.send({"type": kind, **fields})

    def _report_output(self, event: events.OutputStarted | events.OutputDelta | events.OutputDone) -> None:
        """Sends the events for the start, growth or end of a response's message or tool call."""
        response, item = event.response, event.item
        position = {"response_id": response.id, "output_index": response.output.index(item)}
        if isinstance(event, events.OutputStarted):
            self._send("response.output_item.added", **position, item=describe_item(item))
            self._report_item("added", event)
        if isinstance(item, MessageItem):
            self._report_content(event, response, position | {"item_id": item.id, "content_index": 0})
        elif isinstance(item, FunctionCall) and not isinstance(event, events.OutputStarted):
            ids = position | {"item_id": item.id, "call_id": item.call_id}
            if isinstance(event, events.OutputDelta):
                self._send("response.function_call_arguments.delta", **ids, delta=event.delta)
            else:
                self._send("response.function_call_arguments.done", **ids, name=item.name, arguments=item.arguments)
        if isinstance(event, events.OutputDone):
            self._report_item("done", event)
            self._send("response.output_item.done", **position, item=describe_item(item))

    def _report_item(self, step: str, event: events.OutputStarted | events.OutputDone) -> None:
        """Tells the client of a response's item, if it is in the conversation."""
        if event.response.conversation:
            item = describe_item(event.item)
            self._send(f"conversation.item.{step}", item=item, previous_item_id=event.previous_item_id)

    def _report_content(self, event: events.Event, response: Response, ids: Json) -> None:
        """Sends the events for a message's text or audio."""
        kind, key, stream = ("audio", "transcript", "audio_transcript") if response.is_spoken else ("text",) * 3
        match event:
            case events.OutputStarted():
                self._encoders[response.id] = OutputEncoder(response.session.settings.output_format)
                self._send("response.content_part.added", **ids, part={"type": kind, key: ""})
            case events.OutputDelta(delta=bytes(pcm)):
                if not self._call.transport.frame_ms:
                    self._send_audio(self._encoders[response.id].push(pcm), ids)
            case events.OutputDelta(delta=text):
                self._send(f"response.output_{stream}.delta", **ids, delta=text)
            case events.OutputDone():
                self._send_audio(self._encoders.pop(response.id).flush(), ids)
                whole = {key: response.text.written[: response.text.sent]}
                if response.is_spoken:
                    self._send("response.output_audio.done", **ids)
                self._send(f"response.output_{stream}.done", **ids, **whole)
                self._send("response.content_part.done", **ids, part={"type": kind, **whole})

    def _send_audio(self, audio: bytes, ids: Json) -> None:
        if audio:
            self._send("response.output_audio.delta", **ids, delta=audio)

    async def _command(self, event: wire.ClientEvent, sender: Sender) -> commands.Command:
        """The command that a client's event asks for."""
        call = self._call
        match event:
            case wire.Commit() | wire.Clear():
                await call.wait_for_room()
                call.submit(call.microphone.flush())
                return commands.Commit() if isinstance(event, wire.Commit) else commands.ClearInput()
            case wire.CreateItem(item, previous_id):
                await call.wait_for_room()
                # Checked first, so that nothing is fetched or transcribed for an item that will be refused.
                call.machine.conversation.insertion_index(item.id, previous_id, call.machine.listener.item_id)
                return commands.AddItem(await _ItemReader(call, sender).read(item, "item"), previous_id)
            case wire.RetrieveItem(item_id):
                return commands.RetrieveItem(item_id)
            case wire.DeleteItem(item_id):
                return commands.DeleteItem(item_id)
            case wire.TruncateItem(item_id, audio_end_ms):
                return commands.Truncate(item_id, audio_end_ms)
            case wire.CreateResponse(response):
                return await self._respond(response, sender)
            case wire.CancelResponse(response_id):
                return commands.Cancel(response_id)
        return commands.ClearOutput()

    async def _respond(self, given: Json, sender: Sender) -> commands.Respond:
        """The command for a `response.create`.

        It is a `Say` if the instructions only ask for a text to be read aloud.
        """
        call, options = self._call, wire.convert_field("response", given, wire.ResponseOptions)
        changes = {key: value for key, value in given.items() if key in _RESPONSE_SETTINGS and value is not None}
        session = await call.resolve(updated(call.session.settings, changes, "response"), sender)
        request = commands.Respond(session=session, in_band=options.conversation == "auto", metadata=options.metadata)
        session.check_can_respond()
        call.machine.check_room(request)
        if options.input is not None:
            reader = _ItemReader(call, sender)
            request.items = [await reader.read(each, f"response.input[{n}]") for n, each in enumerate(options.input)]
        text = None
        if session.can_read and not request.items and changes.get("instructions"):
            text = dictated(session.instructions)
        elif session.can_read and request.items and orders_reading(session.instructions):
            parts = [
                p for i in request.items for p in (i.parts if isinstance(i, MessageItem) and i.role == "user" else [0])
            ]
            text = "\n".join(map(str, parts)) if all(isinstance(part, str) for part in parts) else None
        return request if text is None else commands.Say(text, **msgspec.structs.asdict(request))


class _ItemReader:
    """Reads the items of one client event, whose media share the limits of one request."""

    def __init__(self, call: Call, sender: Sender) -> None:
        self._call, self._sender = call, sender
        self._media, self._media_count = MediaLoader(call.context.services), 0

    async def read(self, given: wire.NewItem | wire.Reference, param: str) -> Item:
        """A client's item as the core's, with its media loaded."""
        item_id = given.id or new_id("item_")
        if isinstance(given, wire.Reference):
            return self._call.machine.conversation.find(given.id, "item_not_found", f"{param}.id")
        if isinstance(given, wire.CallItem):
            return FunctionCall(given.name, given.arguments, given.call_id or new_id("call_"), item_id)
        if isinstance(given, wire.OutputItem):
            return FunctionOutput(given.call_id, given.output, item_id)
        if given.role in ("system", "developer"):
            self._sender.check_unlocked("instructions")
        media = sum(isinstance(content, wire.ImageContent | wire.AudioContent) for content in given.content)
        if media and given.role != "user":
            raise invalid(f"{param}.content", "only a user's message can hold audio or pictures")
        self._media_count += media
        self._media.check_count(self._media_count, param)
        parts = [await self._part(content, f"{param}.content[{index}]") for index, content in enumerate(given.content)]
        return MessageItem("system" if given.role == "developer" else given.role, parts, item_id)

    async def _part(self, content: wire.Content, param: str) -> Part:
        """One part of a client's message. A picture is fetched, and audio begins to be transcribed."""
        call, session, services = self._call, self._call.session, self._call.context.services
        if isinstance(content, wire.TextContent):
            return content.text
        if isinstance(content, wire.ImageContent):
            if not session.sees:
                message = f"Model {session.model!r} does not support image input."
                raise ApiError(message, "unsupported_modality", param=param)
            if vision := services.registry.find(session.model, "vision"):
                self._sender.check_models(call.context.request, vision.name)
            return await self._media.from_url("image", content.image_url, f"{param}.image_url", content.detail)
        if isinstance(content, wire.OutputAudioContent) or not content.audio:
            return content.transcript
        data, audio_format = await services.decoding.run(decode_base64, content.audio), session.settings.input_format
        await call.wait_for_room(round(2 * RATE * audio_format.seconds(data)))
        decoder, pcm = InputDecoder(audio_format, RATE), bytearray()
        for start in range(0, len(data), _DECODED_BYTES):
            pcm += to_pcm16(await services.decoding.run(decoder.push, data[start : start + _DECODED_BYTES]))
        pcm += to_pcm16(decoder.flush())
        return call.recognizer.start(session, pcm)
