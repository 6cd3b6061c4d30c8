"""What follows a call, if the configuration asks for it: its recording is stored, and a webhook reports it."""

import asyncio
import logging
import time
from contextlib import suppress

from gateway.broker.base import BrokerError
from gateway.pipelines.context import RequestContext
from gateway.realtime import webhooks
from gateway.realtime.core import events
from gateway.realtime.core.commands import End
from gateway.realtime.core.items import FunctionCall, FunctionOutput, Item, MessageItem, SpokenText, Utterance
from gateway.realtime.recorder import Recorder
from gateway.wire.common import Json

# How long the caller's last words have to be transcribed.
_LAST_WORDS_S = 3
_RETRY_AFTER_S = 0, 1, 10, 60

logger = logging.getLogger(__name__)


class Aftermath:
    """Records a call as it goes and, once it has ended, stores the recording and sends the webhook."""

    def __init__(self, request: RequestContext, *, plays: bool) -> None:
        self._request, self._settings = request, request.services.config.calls
        max_s = request.services.config.limits.call_s
        self._recorder = Recorder(max_s, plays=plays) if self._settings.record else None
        self._started_at = time.time()

    def observe(self, event: events.Event) -> None:
        """Gives an event to the recorder, and stops recording if the disk fails."""
        try:
            if self._recorder:
                self._recorder.observe(event)
        except OSError as error:
            logger.error("The call goes on, but is no longer recorded: %s", error)
            self._recorder = None

    async def finish(self, call_id: str, model: str, items: list[Item], ended: End) -> None:
        """Gathers the call's report.

        Waits for the caller's last words, and leaves the rest to a task that outlives the call.
        """
        error = ended.error.envelope()["error"] if ended.error else None
        data: Json = {
            "call_id": call_id,
            "model": model,
            "reason": "error" if error and ended.reason != "expired" else ended.reason,
            "error": error,
        }
        data |= {"started_at": int(self._started_at), "duration_s": round(time.time() - self._started_at, 1)}
        parts = [part for item in items if isinstance(item, MessageItem) for part in item.parts]
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WORDS_S if self._settings.webhook_url else 0):
                for said in (part for part in parts if isinstance(part, Utterance)):
                    await said.done.wait()
        data |= {"key": self._request.key.name, "usage": self._request.usage, **_transcript_and_calls(items)}
        self._request.services.finish_later(self._report(data))

    async def _report(self, data: Json) -> None:
        """Stores the recording, and sends the webhook, trying again if it fails."""
        has_recording = self._recorder is not None and await self._store(self._recorder, data["call_id"])
        data["recording"] = f"/v1/realtime/calls/{data['call_id']}/recording" if has_recording else None
        if url := self._settings.webhook_url:
            event = webhooks.event("gateway.call.ended", data)
            for wait_s in _RETRY_AFTER_S:
                await asyncio.sleep(wait_s)
                if await webhooks.send(url, event):
                    return

    async def _store(self, recorder: Recorder, call_id: str) -> bool:
        """Compresses and stores the recording. Returns whether there now is one."""
        services, lifetime_s = self._request.services, self._settings.recording_days * 24 * 3600
        try:
            while (audio := await services.scanning.run(recorder.compress_more)) is None:
                pass
            tenant, max_mb = self._request.tenant, self._settings.recordings_mb
            if await services.recordings.size_bytes(tenant) + len(audio) > max_mb * 1e6:
                logger.error("The recording of %s is dropped: `calls.recordings_mb` is only %g.", call_id, max_mb)
                return False
            if audio:
                await services.recordings.put(tenant, call_id, audio, lifetime_s)
            return bool(audio)
        except (OSError, BrokerError) as error:
            logger.error("The recording of %s could not be stored: %s", call_id, error)
            return False
        finally:
            recorder.close()


def _transcript_and_calls(items: list[Item]) -> Json:
    """The conversation's words and tool calls, for the webhook."""
    transcript, outputs = [], {item.call_id: item.output for item in items if isinstance(item, FunctionOutput)}
    for item in items:
        if isinstance(item, MessageItem) and item.role != "system" and not item.idle:
            texts = [part.transcript if isinstance(part, Utterance | SpokenText) else part for part in item.parts]
            if text := " ".join(each.strip() for each in texts if isinstance(each, str)).strip():
                transcript.append({"role": item.role, "text": text})
    calls = [item for item in items if isinstance(item, FunctionCall)]
    tool_calls = [
        {"name": each.name, "arguments": each.arguments, "output": outputs.get(each.call_id)} for each in calls
    ]
    return {"transcript": transcript, "tool_calls": tool_calls}
