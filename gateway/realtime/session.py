"""A call's settings, and the models that they come to."""

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from gateway.broker.messages import Sample, Transcribe
from gateway.errors import ApiError, quoted
from gateway.pipelines.chat.cascade import voice_model
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ModelRegistry, ServedModel
from gateway.pipelines.speech.voices import ResolvedVoices, find_sample, resolve_samples
from gateway.pipelines.transcription.transcribe import with_keywords
from gateway.wire.common import Json, new_id, voice_name
from gateway.wire.decoding import invalid
from gateway.wire.realtime import (
    AudioSettings,
    Detection,
    Input,
    NamedFunction,
    ServerVad,
    Settings,
    Transcription,
    convert_field,
)

DEFAULT_INSTRUCTIONS = "You are a helpful voice assistant. Answer in one or two short sentences of plain speech."

_OPENING = Settings(audio=AudioSettings(Input(turn_detection=ServerVad())))
# These only hold other settings, so there is nothing for a null to clear.
_GROUPS = ("audio", "input", "output")
_RESPONSE_KEYS = {*Settings.__struct_fields__} - {"type", "model", "include"}
_TRANSCRIPTION_KEYS = ("type", "audio", "include")


@dataclass(frozen=True)
class Session:
    """A value: an update makes a new one, so an update that is refused changes nothing."""

    registry: ModelRegistry
    expires_at: int
    settings: Settings = _OPENING
    id: str = field(default_factory=lambda: new_id("sess_"))
    custom_voice: tuple[str | None, Sample] | None = None
    """A name and its recording, which the call keeps even if the voice is deleted."""

    @classmethod
    def open(cls, registry: ModelRegistry, lasts_s: float, *updates: Json) -> "Session":
        session = cls(registry, int(time.time() + lasts_s))
        for update in updates:
            session = session._changed(update, "session")
        return session._checked()

    def updated(self, update: Json) -> "Session":
        """Absent settings are kept, and null ones are cleared."""
        return self._changed(update, "session")._checked()

    def for_response(self, changes: Json) -> "Session":
        if self.transcribes_only:
            raise ApiError("A transcription session makes no responses.", "unsupported_event", param="type")
        given = {key: value for key, value in changes.items() if key in _RESPONSE_KEYS and value is not None}
        return self._changed(given, "response")._checked()._with_callable_tools()

    async def with_voice(self, context: RequestContext) -> "Session":
        """Checks that the caller may use the model, and finds the voice. It is needed after a client's every change."""
        context.check_model(self.main_model)
        model = None if self.transcribes_only else self.speaker or self.duplex
        if model is None:
            return self
        sample = self._sample or await find_sample(context, model, self._voice)
        session = replace(self, custom_voice=(self._voice, sample) if sample else None)
        session.voices(model)
        return session

    def voices(self, model: ServedModel) -> ResolvedVoices:
        """The voice for `model`, or for the model that clones in its place."""
        return resolve_samples(self.registry, model, [(self._voice, self._sample)], self.settings.model)

    @property
    def model(self) -> str:
        """The served model or cascade."""
        return self.registry.name(self.settings.model, "transcription" if self.transcribes_only else "realtime")

    @property
    def label(self) -> str:
        """The name that headers and metrics give."""
        return self.transcriber()[0].name if self.transcribes_only else self.model

    @property
    def main_model(self) -> str:
        """The model that a key must be allowed, to hold this call."""
        chat_model = self._chat_model
        return chat_model.name if chat_model else self.label

    @property
    def models(self) -> list[str]:
        """Those that hear, answer and speak."""
        names = [self.main_model]
        if not self.transcribes_only and (speaker := self.speaker):
            names.append(self.voices(speaker).model.name)
        with suppress(ApiError):
            names.append(self.transcriber()[0].name)
        return names

    @property
    def transcribes_only(self) -> bool:
        return self.settings.type == "transcription"

    @property
    def reads_only(self) -> bool:
        """Whether the model is a speech model, which can only say the text that it is given."""
        return self._task(self.model) == "speech"

    @property
    def detection(self) -> Detection | None:
        return self.settings.audio.input.turn_detection

    @property
    def answers_turns(self) -> bool:
        """Whether the end of a turn starts a response."""
        return bool(self.detection and self.detection.create_response) and not (self.transcribes_only or self.duplex)

    @property
    def duplex(self) -> ServedModel | None:
        """The model, if it listens while it speaks."""
        chat_model = self._chat_model
        return chat_model if chat_model and chat_model.info.task == "duplex" else None

    @property
    def hears(self) -> bool:
        """Whether the chat model takes the caller's audio itself."""
        chat_model = self._chat_model
        return chat_model is not None and "audio" in chat_model.info.media and not self.duplex

    @property
    def speculates(self) -> bool:
        """Whether a reply may be begun before it is known to be wanted."""
        return not any(model and model.info.metered for model in (self._chat_model, self.speaker))

    @property
    def sees(self) -> bool:
        return any(
            model and "image" in model.info.media
            for model in (self.registry.find(self.model, part) for part in ("chat", "vision"))
        )

    @property
    def speaker(self) -> ServedModel | None:
        """The model that speaks the replies, or None if they are text."""
        modalities = self.settings.output_modalities
        if self.reads_only:
            return self.registry.require(self.model, "speech")
        if modalities and "audio" not in modalities:
            return None
        try:
            return voice_model(self.registry, self.model)
        except ApiError as error:
            if modalities or error.code != "unsupported_modality":
                raise
            return None

    @property
    def instructions(self) -> str:
        if self.settings.instructions is None:
            return "" if self.reads_only or self.duplex else DEFAULT_INSTRUCTIONS
        return self.settings.instructions

    @property
    def temperature(self) -> float:
        return 0.7 if self.settings.temperature is None else self.settings.temperature

    @property
    def transcription(self) -> Transcription | None:
        """None if the client wants no transcripts."""
        return self.settings.audio.input.transcription or (Transcription() if self.transcribes_only else None)

    def transcriber(self) -> tuple[ServedModel, Transcribe]:
        """The one that the settings name, or the cascade's own, or the server's default."""
        wanted = self.transcription or Transcription()
        own = self.registry.find(self.model, "transcriber") if self.registry.leaves_choice(wanted.model) else None
        model = own or self.registry.transcriber(wanted.model)
        # With several languages to choose from, the model detects which it hears.
        language = wanted.language or (wanted.languages[0] if len(wanted.languages) == 1 else None)
        prompt = with_keywords(wanted.prompt, wanted.keywords)
        return model, Transcribe(b"", self.registry.language_code(model, language), prompt, stream=True)

    def describe(self) -> Json:
        described = msgspec.to_builtins(self.settings)
        described["audio"]["input"]["transcription"] = msgspec.to_builtins(self.transcription)
        if not self.settings.report_timings:
            described.pop("report_timings")
        if self.transcribes_only:
            del described["audio"]["output"]
            described = {key: described[key] for key in _TRANSCRIPTION_KEYS}
        else:
            reply = self.describe_reply()
            described["audio"]["output"] = reply["audio"]["output"] | {"speed": self.settings.audio.output.speed}
            described["output_modalities"] = reply["output_modalities"]
            described["model"] = self.settings.model or self.model
            described["instructions"] = self.instructions
            described["temperature"] = self.temperature
            # Pipecat, and the SDK's beta types, take only a string here.
            if isinstance(self.settings.tool_choice, NamedFunction):
                described["tool_choice"] = "required"
        return {"id": self.id, "object": "realtime.session", "expires_at": self.expires_at, **described}

    def describe_reply(self) -> Json:
        """The settings that a response repeats."""
        speaker, output = self.speaker, self.settings.audio.output
        audio = {"format": msgspec.to_builtins(output.format)}
        if voice := self._voice or (speaker and speaker.voice(None).name):
            audio["voice"] = voice
        return {
            "output_modalities": ["audio" if speaker else "text"],
            "audio": {"output": audio},
            "max_output_tokens": self.settings.max_output_tokens,
        }

    @property
    def _chat_model(self) -> ServedModel | None:
        return None if self.transcribes_only else self.registry.find(self.model, "chat")

    @property
    def _voice(self) -> str | None:
        return voice_name(self.settings.audio.output.voice)

    @property
    def _sample(self) -> Sample | None:
        return self.custom_voice[1] if self.custom_voice and self.custom_voice[0] == self._voice else None

    def _changed(self, update: Json, param: str) -> "Session":
        settings = convert_field(param, merged(msgspec.to_builtins(self.settings), update), Settings)
        # Agents SDKs send their default model's name in every update, whichever model the URL asked for.
        if self.registry.leaves_choice(settings.model) and not self.registry.leaves_choice(self.settings.model):
            settings = msgspec.structs.replace(settings, model=self.settings.model)
        if self._task(self.registry.name(settings.model, "realtime")) == "transcription":
            settings = msgspec.structs.replace(settings, type="transcription")
        if _goes_live(self.settings, settings) and "turn_detection" not in (
            (update.get("audio") or {}).get("input") or {}
        ):
            return replace(self, settings=settings)._changed({"audio": {"input": {"turn_detection": None}}}, param)
        return replace(self, settings=settings)

    def _checked(self) -> "Session":
        if self.transcribes_only:
            self.transcriber()
            return self
        if self.reads_only and self.settings.output_modalities == ["text"]:
            message = f"Model {self.model!r} only reads text aloud, so it does not support text output."
            raise ApiError(message, "unsupported_modality", param="output_modalities")
        if not self.reads_only:
            self.registry.require(self.model, "chat")
        if self.transcription:
            try:
                self.transcriber()
            except ApiError as error:
                # Most clients ask for transcripts by default, and can hold a call without them.
                if error.code not in ("unsupported_model", "model_unavailable"):
                    raise
        return self

    def _with_callable_tools(self) -> "Session":
        """Checked for each response, since a client may send the choice and the tools in separate updates."""
        choice, names = self.settings.tool_choice, [tool.name for tool in self.settings.tools]
        if isinstance(choice, NamedFunction) and choice.name not in names:
            raise invalid("tool_choice", f"no tool is named {quoted(choice.name)}")
        if choice == "required" and not names:
            raise invalid("tool_choice", "a call is required, but there are no tools")
        return self

    def _task(self, name: str) -> str | None:
        info = self.registry.models().get(name)
        return info.task if info else None


def _goes_live(old: Settings, new: Settings) -> bool:
    """Whether a transcription session is changing to OpenAI's name for a model that takes no voice detection."""
    was, now = (
        each.type == "transcription"
        and (each.audio.input.transcription or each).model.startswith("gpt-live-transcribe")
        for each in (old, new)
    )
    return now and not was


def merged(old: Any, new: Any) -> Any:
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    given = {key: value for key, value in new.items() if value is not None or key not in (*_GROUPS, "type")}
    return old | {key: merged(old.get(key), value) for key, value in given.items()}
