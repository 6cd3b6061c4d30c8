"""Turns a request's turns into messages for a model: fetches their media and recalls the audio that they cite."""

from contextlib import suppress

from gateway.broker.base import BrokerError
from gateway.broker.messages import Media, Message
from gateway.errors import ApiError, quoted
from gateway.pipelines.chat.attachments import MediaLoader
from gateway.pipelines.context import RequestContext
from gateway.wire.conversation import InputMessage, MediaReference

AUDIO_LIFETIME_S = 3600


async def load_messages(context: RequestContext, turns: list[InputMessage], param: str) -> list[Message]:
    """The turns as a model's messages, with their media fetched and checked."""
    attachments = MediaLoader(context.services)
    references = [part for turn in turns for part in turn.parts if isinstance(part, MediaReference)]
    attachments.check_count(sum(reference.kind != "earlier_audio" for reference in references), param)

    async def load(part: str | MediaReference) -> str | Media:
        if isinstance(part, str):
            return part
        if part.kind == "earlier_audio":
            # A short id stands for a long transcript, so the body's size does not bound these.
            transcript = await _recall_audio(context, part)
            attachments.add_size(len(transcript))
            return transcript
        if part.kind == "audio":
            return await attachments.from_base64("audio", part.source, part.param)
        detail = "high" if part.detail == "original" else part.detail
        return await attachments.from_url(part.kind, part.source, part.param, detail)

    messages = []
    for turn in turns:
        parts = [await load(part) for part in turn.parts]
        role = "system" if turn.role == "developer" else turn.role
        messages.append(Message(role, parts, turn.tool_calls, turn.tool_call_id))
    return messages


async def remember_audio(context: RequestContext, audio_id: str, transcript: str) -> None:
    """Keeps a spoken reply's transcript, so that a later request can cite its id.

    If the broker is away the reply still goes out, and its id has expired early.
    """
    with suppress(BrokerError):
        await context.services.broker.put(_audio_key(context, audio_id), transcript.encode(), AUDIO_LIFETIME_S)


async def _recall_audio(context: RequestContext, cited: MediaReference) -> str:
    """The transcript of an earlier spoken reply that a request cites by id."""
    transcript = await context.services.broker.get(_audio_key(context, cited.source[:100]))
    if transcript is None:
        message = f"The audio {quoted(cited.source)} is unknown or has expired. Send its transcript as `content`."
        raise ApiError(message, "audio_not_found", param=cited.param)
    return transcript.decode()


def _audio_key(context: RequestContext, audio_id: str) -> str:
    return f"audio:{context.tenant}:{audio_id}"
