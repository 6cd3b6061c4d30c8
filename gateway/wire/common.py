"""Shapes that several endpoints share."""

from typing import Any

from msgspec import Struct

from gateway.broker.messages import Done, Logprob

Json = dict[str, Any]

# OpenAI's figure for a token that cannot occur. JSON has no infinity.
_IMPOSSIBLE = -9999.0


class VoiceId(Struct):
    """A custom voice."""

    id: str
    """The id that the voice was given when it was made."""


class InputAudio(Struct):
    """A recording. Its `format` is not read, because it is recognised from its bytes."""

    data: str
    """A whole recording, in base64."""


def voice_name(voice: str | VoiceId | None) -> str | None:
    return voice.id if isinstance(voice, VoiceId) else voice


def token_usage(usage: Done) -> Json:
    total = usage.input_tokens + usage.output_tokens
    return {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens, "total_tokens": total}


def token_logprob(token: bytes, logprob: float) -> Json:
    return {"token": token.decode(errors="replace"), "logprob": max(_IMPOSSIBLE, logprob), "bytes": list(token)}


def ranked_logprob(chosen: Logprob) -> Json:
    """A token's log probability with its top alternatives, in OpenAI's shape."""
    top = [token_logprob(token, logprob) for token, logprob in chosen.top]
    return {**token_logprob(chosen.token, chosen.logprob), "top_logprobs": top}
