"""The request that creates a custom voice."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gateway.errors import invalid
from gateway.wire.decoding import missing


class VoiceRequest(Struct):
    name: Annotated[str, Meta(max_length=256)]
    """What to call it. A stock voice's name is refused."""
    type: Literal["audio_sample", "prompt"] = "audio_sample"
    """Whether it is cloned from `audio_sample`, or designed from `prompt`."""
    consent: Annotated[str, Meta(max_length=1000)] = ""
    """A record of the speaker's agreement, which a sample needs. It is stored, and not checked."""
    prompt: Annotated[str, Meta(max_length=2000)] = ""
    """A description of the voice to design."""
    script_hint: Annotated[str, Meta(max_length=500)] = ""
    """What a designed voice says in its sample."""
    model: str = ""
    """The model that designs it."""
    seed: int | None = None
    """Repeats an earlier design."""

    def check(self, *, has_sample: bool) -> None:
        """Raises unless the request has what its type of voice needs."""
        if self.type == "audio_sample" and not has_sample:
            raise missing("audio_sample")
        if self.type == "prompt" and has_sample:
            raise invalid("audio_sample", "a voice of type `prompt` is made without one")
        needed = {"name": self.name} | ({"consent": self.consent} if has_sample else {"prompt": self.prompt})
        for param, text in needed.items():
            if not text.strip():
                raise missing(param)
