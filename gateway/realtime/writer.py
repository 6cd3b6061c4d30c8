"""Writes one response as events, so that whatever it opens is closed once, however it ends."""

from typing import Literal

from gateway.broker.messages import CallDelta, Done
from gateway.errors import ApiError
from gateway.media.pcm import seconds_of
from gateway.pipelines.speech.timing import WordEnd
from gateway.realtime.conversation import Conversation
from gateway.realtime.items import FunctionCall, Item, MessageItem, SpokenText, describe
from gateway.realtime.session import Session
from gateway.realtime.sink import AudioOutput, Sink
from gateway.wire.common import Json, new_id, token_usage
from gateway.wire.realtime import Status

CancelReason = Literal["turn_detected", "client_cancelled"]


class ResponseWriter:
    """With no `conversation`, the response is out of band."""

    def __init__(
        self, sink: Sink, session: Session, conversation: Conversation | None, metadata: Json | None = None
    ) -> None:
        self.id = new_id("resp_")
        self._sink = sink
        self._conversation = conversation
        self.fields = {
            "id": self.id,
            "object": "realtime.response",
            "metadata": metadata,
        } | session.describe_reply()
        if conversation:
            self.fields["conversation_id"] = conversation.id
        # The reply belongs behind what it answers, even if the client adds items before its first word.
        self._after = conversation.items[-1] if conversation and conversation.items else None
        self.is_spoken = session.speaker is not None
        self._format = session.settings.audio.output.format
        self._audio: AudioOutput
        self._text = SpokenText(session.settings.audio.output.speed)
        self._output: list[Item] = []
        self._message: MessageItem | None = None
        self._content_ids: Json = {}
        """Names the open message's content in its events."""
        self._tool_call: FunctionCall | None = None
        self._delayed_calls: list[CallDelta] = []

    @property
    def audio_s(self) -> float:
        return self._text.audio_s

    def begin(self) -> None:
        self._send_response("response.created", "in_progress")

    def open_message(self) -> MessageItem:
        if self._message is None:
            self._message = message = MessageItem("assistant", [], status="in_progress")
            self._content_ids = {
                "response_id": self.id,
                "output_index": len(self._output),
                "item_id": message.id,
                "content_index": 0,
            }
            self._audio = self._sink.open_audio(self._content_ids, self._format)
            self._open(message)
            message.parts = [self._text if self.is_spoken else ""]
            self._send_content("response.content_part.added", part=self._part())
        return self._message

    def add_text(self, text: str) -> None:
        """The text of a spoken reply waits for its audio, so that a client never shows words that were not sent."""
        self._text.written += text
        if not self.is_spoken and self._text.written.strip():
            self._send_text(len(self._text.written))

    def add_timing(self, words: list[WordEnd]) -> None:
        self._text.word_ends += words
        self._send_text(self._text.said_by(self.audio_s))

    def add_audio(self, pcm: bytes) -> None:
        for start in range(0, len(pcm), self._sink.max_write_bytes):
            piece = pcm[start : start + self._sink.max_write_bytes]
            self.open_message()
            self._text.audio_s += seconds_of(piece)
            self._audio.write(piece)
            if self._text.sent < len(self._text.written):
                self._send_text(self._text.said_by(self.audio_s))

    def add_tool_call(self, delta: CallDelta) -> None:
        """Clients expect one item at a time, so calls that follow words wait until those have been spoken."""
        if self._delayed_calls or (delta.name and self._text.written.strip()):
            self._delayed_calls.append(delta)
        else:
            self._write_tool_call(delta)

    def complete(self, done: Done) -> None:
        self._text.complete()
        if self._text.written.strip():
            self._send_text(len(self._text.written))
        cut_short = done.reason == "length"
        last_status: Status = "incomplete" if cut_short else "completed"
        self._close_message("completed" if self._delayed_calls else last_status)
        for delta in self._delayed_calls:
            self._write_tool_call(delta)
        self._close_tool_call(last_status)
        self._end(last_status, {"reason": "max_output_tokens"} if cut_short else None, done)

    def cancel(self, reason: CancelReason | None) -> None:
        self._end("cancelled", {"reason": reason} if reason else {}, Done())

    def fail(self, error: ApiError) -> None:
        self._end("failed", {"error": {"type": error.type, "code": error.code, "message": error.message}}, Done())

    def _end(self, status: str, details: Json | None, done: Done) -> None:
        self._close_message("incomplete")
        self._close_tool_call("incomplete")
        usage = token_usage(done) | {
            "input_token_details": {
                "text_tokens": done.input_tokens,
                "audio_tokens": 0,
                "cached_tokens": done.cached_tokens,
            },
            "output_token_details": {"text_tokens": done.output_tokens, "audio_tokens": 0},
        }
        details = None if details is None else {"type": status, **details}
        self._send_response("response.done", status, status_details=details, usage=usage)

    def _send_text(self, offset: int) -> None:
        text = self._text
        if offset <= text.sent:
            return
        message = self.open_message()
        delta, text.sent = text.written[text.sent : offset], offset
        if not self.is_spoken:
            message.parts = [text.transcript]
        self._send_content(f"response.output_{'audio_transcript' if self.is_spoken else 'text'}.delta", delta=delta)

    def _part(self) -> Json:
        sent = self._text.written[: self._text.sent]
        return {"type": "audio", "transcript": sent} if self.is_spoken else {"type": "text", "text": sent}

    def _close_message(self, status: Status) -> None:
        if self._message is None:
            return
        part = self._part()
        if self.is_spoken:
            self._audio.close()
            self._send_content("response.output_audio.done")
            self._send_content("response.output_audio_transcript.done", transcript=part["transcript"])
        else:
            self._send_content("response.output_text.done", text=part["text"])
        self._send_content("response.content_part.done", part=part)
        self._close(self._message, status)
        self._message = None

    def _write_tool_call(self, delta: CallDelta) -> None:
        if delta.name:
            self._close_tool_call("completed")
            self._tool_call = FunctionCall(delta.name, status="in_progress")
            self._open(self._tool_call)
        if (call := self._tool_call) and delta.arguments:
            call.arguments += delta.arguments
            fields = {"item_id": call.id, "call_id": call.call_id, "delta": delta.arguments}
            self._send("response.function_call_arguments.delta", call, **fields)

    def _close_tool_call(self, status: Status) -> None:
        if call := self._tool_call:
            fields = {"item_id": call.id, "call_id": call.call_id, "name": call.name, "arguments": call.arguments}
            self._send("response.function_call_arguments.done", call, **fields)
            self._close(call, status)
            self._tool_call = None

    def _open(self, item: Item) -> None:
        self._output.append(item)
        self._send("response.output_item.added", item, item=describe(item))
        if self._conversation:
            self._conversation.open(item, self._after)
            self._after = item

    def _close(self, item: Item, status: Status) -> None:
        item.status = status
        if self._conversation:
            self._conversation.close(item)
        self._send("response.output_item.done", item, item=describe(item))

    def _send_content(self, kind: str, **fields: object) -> None:
        self._sink.send(kind, **self._content_ids, **fields)

    def _send(self, kind: str, about: Item, /, **fields: object) -> None:
        self._sink.send(kind, response_id=self.id, output_index=self._output.index(about), **fields)

    def _send_response(self, kind: str, status: str, **fields: object) -> None:
        output = [describe(item) for item in self._output]
        self._sink.send(kind, response={**self.fields, "status": status, "output": output, **fields})
