"""One response, which closes once whatever it has opened, however it ends."""

from typing import Literal

from gateway.broker.messages import CallDelta, Done
from gateway.errors import ApiError
from gateway.ids import new_id
from gateway.media.pcm import seconds_of
from gateway.realtime.core import events
from gateway.realtime.core.commands import Write
from gateway.realtime.core.conversation import Conversation
from gateway.realtime.core.items import FunctionCall, Item, MessageItem, SpokenText, Status
from gateway.realtime.core.session import Session

CancelReason = Literal["turn_detected", "client_cancelled"]


class Response:
    """One response of a call: its status, and the items that it writes, each reported as it opens, grows and closes."""

    def __init__(
        self,
        emit: events.Emit,
        session: Session,
        conversation: Conversation | None,
        metadata: dict[str, str] | None,
        piece_bytes: int,
    ) -> None:
        """With no `conversation` it is out of band. Audio goes out in pieces of `piece_bytes`."""
        self.id = new_id("resp_")
        self.session, self.conversation, self.metadata = session, conversation, metadata
        self.status: Literal[Status, "cancelled", "failed"] = "in_progress"
        self.reason: Literal[CancelReason, "max_output_tokens"] | None = None
        self.error: ApiError | None = None
        self.usage = Done()
        self.timings_ms: dict[str, int] | None = None
        self.output: list[Item] = []
        self.text = SpokenText(session.settings.speed)
        self.is_spoken = session.voices is not None
        self._emit, self._piece_bytes = emit, piece_bytes
        # The reply belongs behind what it answers, even if the client adds items before its first word.
        self._after = conversation.items[-1] if conversation and conversation.items else None
        self._open: MessageItem | FunctionCall | None = None
        self._delayed_calls: list[CallDelta] = []

    def write(self, more: Write) -> None:
        """Adds more. The text of a spoken reply waits for its audio, so a client shows no word that was not sent."""
        text, self.timings_ms = self.text, more.timings_ms or self.timings_ms
        text.written += more.text
        text.word_ends += more.word_ends
        if more.opens_message:
            self._message()
        if not self.is_spoken and text.written.strip():
            self._send_text(len(text.written))
        if more.word_ends:
            self._send_text(text.said_by(text.audio_s))
        for start in range(0, len(more.pcm) if self.is_spoken else 0, self._piece_bytes):
            message, piece = self._message(), more.pcm[start : start + self._piece_bytes]
            text.audio_s += seconds_of(piece)
            self._emit(events.OutputDelta(self, message, piece))
            if text.sent < len(text.written):
                self._send_text(text.said_by(text.audio_s))
        for delta in more.calls:
            # Clients expect one item at a time, so calls that follow words wait until those have been spoken.
            if self._delayed_calls or (delta.name and text.written.strip()):
                self._delayed_calls.append(delta)
            else:
                self._write_call(delta)

    def finish(self, result: Done | ApiError) -> None:
        """Ends the response, after sending the text and the tool calls that were held back, unless it failed."""
        if isinstance(result, ApiError):
            self.error = result
            return self._end("failed")
        self.usage = result
        self.text.complete()
        if self.text.written.strip():
            self._send_text(len(self.text.written))
        for delta in self._delayed_calls:
            self._write_call(delta)
        self.reason = "max_output_tokens" if result.reason == "length" else None
        return self._end("incomplete" if self.reason else "completed")

    def cancel(self, reason: CancelReason | None) -> None:
        self.reason = reason
        self._end("cancelled")

    def _end(self, status: Literal[Status, "cancelled", "failed"]) -> None:
        self._close_item("completed" if status == "completed" else "incomplete")
        self.status = status
        self._emit(events.ResponseDone(self))

    def _send_text(self, offset: int) -> None:
        """Sends the text up to `offset` that has not been sent yet."""
        text = self.text
        if offset > text.sent:
            message = self._message()
            delta, text.sent = text.written[text.sent : offset], offset
            if not self.is_spoken:
                message.parts = [text.transcript]
            self._emit(events.OutputDelta(self, message, delta))

    def _message(self) -> MessageItem:
        """The open message, which is begun if there is none."""
        if not isinstance(message := self._open, MessageItem):
            self._open_item(message := MessageItem("assistant", [], status="in_progress"))
            message.parts = [self.text if self.is_spoken else ""]
        return message

    def _write_call(self, delta: CallDelta) -> None:
        if delta.name:
            self._open_item(FunctionCall(delta.name, status="in_progress"))
        if isinstance(call := self._open, FunctionCall) and delta.arguments:
            call.arguments += delta.arguments
            self._emit(events.OutputDelta(self, call, delta.arguments))

    def _open_item(self, item: MessageItem | FunctionCall) -> None:
        """Closes the open item, and adds this one to the response and the conversation."""
        self._close_item("completed")
        self._open = item
        self.output.append(item)
        if self.conversation:
            self.conversation.add_after(item, self._after)
            self._after = item
        self._emit(events.OutputStarted(self, item, self.conversation.id_before(item) if self.conversation else None))

    def _close_item(self, status: Status) -> None:
        if item := self._open:
            item.status, self._open = status, None
            self._emit(events.OutputDone(self, item, self.conversation.id_before(item) if self.conversation else None))
            if self.conversation:
                self.conversation.trim(keep=item)
