"""/v1/audio/speech/stream: a WebSocket that takes text in pieces, and returns its speech as it goes."""

import asyncio
import time
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace

from litestar import WebSocket, websocket

from gateway.broker.messages import Done
from gateway.errors import ApiError
from gateway.http.auth import authenticate_key
from gateway.http.errors import explain
from gateway.http.quotas import within_quota
from gateway.http.websockets import Socket
from gateway.pipelines.context import RequestContext
from gateway.pipelines.speech.output import Subtitles, check_length, encoded, speech_options, timed_words
from gateway.pipelines.speech.passages import TextStream
from gateway.pipelines.speech.reading import SpeechOptions, make_readers
from gateway.pipelines.speech.speak import speak
from gateway.realtime.outbox import ClientStalled, Outbox, error_event
from gateway.wire import speech as wire
from gateway.wire.common import Json
from gateway.wire.decoding import convert

_MAX_UTTERANCES = 1000
# Far more than audio leaves waiting, so that a cancel is read even while the client is behind.
_MAX_UNSENT_BYTES = 1 << 20


@websocket("/v1/audio/speech/stream")
async def stream_speech(socket: WebSocket) -> None:
    client = Socket(socket)
    outbox = Outbox(client.transmit, client.stalled_s)
    async with AsyncExitStack() as stack:
        try:
            context = authenticate_key(socket, client.key)
            await stack.enter_async_context(within_quota(context, client.record.reply_headers))
            session = _SpeechSession(context, client, outbox)
            await session.configure(convert(dict(socket.query_params.items()), wire.SocketSettings, from_text=True))
        except Exception as error:
            await client.refuse(error, "speech_stream")
            return
        await client.accept()
        client.record.outcome = await session.run()
        context.services.metrics.requests.labels(client.record.model, "speech_stream", client.record.outcome).inc()
    await client.close(session.failure)


@dataclass
class _Utterance:
    """The text between two flushes."""

    settings: wire.SocketSettings
    options: SpeechOptions
    text: str = ""
    stream: TextStream = field(default_factory=asyncio.Queue)


class _SpeechSession:
    """One WebSocket that speaks text as it comes, an utterance at a time."""

    def __init__(self, context: RequestContext, client: Socket, outbox: Outbox) -> None:
        self._context, self._client, self._outbox = context, client, outbox
        self.failure: ApiError | None = None
        """Why the server ended the connection, if it did."""
        self._limits = context.services.config.limits
        self._open: _Utterance | None = None
        self._unspoken: dict[asyncio.Task[None], _Utterance] = {}
        self._turn = asyncio.Lock()

    async def configure(self, settings: wire.SocketSettings) -> None:
        """Checks and applies settings, which hold from the next utterance."""
        rate, options = settings.rate(), await speech_options(self._context, settings)
        model = options.voices.model.name
        self._context.check_model(model)
        await make_readers(self._context, options, None)
        self._settings, self._options, self._client.record.model = settings, options, model
        self._outbox.send(
            {
                "type": "session.updated",
                "model": model,
                "response_format": settings.response_format,
                "sample_rate": rate,
            }
        )

    async def run(self) -> str:
        """Serves the connection to its end. Returns the outcome, for the metrics."""
        outcome = "ok"
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._outbox.deliver())
                try:
                    async with self._client.connections.guard(self._context):
                        await asyncio.wait_for(self._listen(tasks), self._limits.call_s)
                except ApiError as error:
                    self.failure, outcome = error, error.outcome
                    self._outbox.send(error_event(error))
                except TimeoutError:
                    limit = f"The connection has reached its limit of {self._limits.call_s:g} s."
                    self._outbox.send(error_event(ApiError(limit, "session_expired")))
                self._cancel()
                self._outbox.close()
        except* ClientStalled:
            outcome = "stalled"
        return outcome

    async def _listen(self, tasks: asyncio.TaskGroup) -> None:
        async for message in self._client.messages():
            try:
                event = await self._context.services.decoding.run(wire.parse_event, message, self._limits.json_depth)
                await self._handle(event, tasks)
            except Exception as error:
                self._outbox.send(error_event(explain(self._client.connection, error)))
            await self._outbox.drain(_MAX_UNSENT_BYTES)

    async def _handle(self, event: wire.SocketEvent, tasks: asyncio.TaskGroup) -> None:
        match event:
            case wire.UpdateSettings():
                await self.configure(event.session)
            case wire.AppendText():
                self._append(event.text, tasks)
            case wire.FlushText():
                self._open_utterance(tasks).stream.put_nowait(None)
                self._open = None
            case wire.CancelSpeech():
                self._cancel()
                self._outbox.send({"type": "speech.cancelled"})

    def _append(self, text: str, tasks: asyncio.TaskGroup) -> None:
        """Adds text to the open utterance, within the limit on unspoken text."""
        waiting = sum(len(each.text) for each in self._unspoken.values() if each is not self._open)
        check_length(
            waiting + len(self._open.text if self._open else "") + len(text), self._limits.speech_input_chars, "text"
        )
        if text:
            utterance = self._open_utterance(tasks)
            utterance.text += text
            utterance.stream.put_nowait(text)

    def _open_utterance(self, tasks: asyncio.TaskGroup) -> _Utterance:
        """The utterance that takes new text. If there is none, it starts one."""
        if self._open is None:
            if len(self._unspoken) >= _MAX_UTTERANCES:
                raise ApiError(f"The limit of {_MAX_UTTERANCES:,} flushed texts are waiting.", "limit_exceeded")
            self._open = _Utterance(self._settings, self._options)
            task = tasks.create_task(self._say(self._open))
            self._unspoken[task] = self._open
            task.add_done_callback(self._unspoken.pop)
        return self._open

    def _cancel(self) -> None:
        self._open = None
        for task in self._unspoken:
            task.cancel()

    async def _say(self, utterance: _Utterance) -> None:
        """Speaks one utterance, after those before it. After a failure, the rest of its text is dropped."""
        async with self._turn:
            context = replace(self._context, started=time.monotonic())
            speech = speak(context, utterance.stream, utterance.options)
            try:
                async with aclosing(encoded(context, speech, utterance.settings)) as events:
                    async for event in events:
                        if isinstance(event, bytes):
                            await self._send(wire.audio_delta(event))
                        elif isinstance(event, Done):
                            await self._send(wire.audio_done(event))
                        elif isinstance(event, Subtitles):
                            await self._send(wire.subtitles_done(*event))
                        elif utterance.settings.word_times:
                            await self._send(wire.words_delta(timed_words(utterance.text, event)))
            except Exception as error:
                self._outbox.send(error_event(explain(self._client.connection, error)))

    async def _send(self, event: Json) -> None:
        self._outbox.send(event)
        await self._outbox.drain()


HANDLERS = [stream_speech]
