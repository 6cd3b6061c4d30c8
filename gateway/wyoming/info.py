"""The answer to `describe`. Home Assistant reads only the first program of each kind, so one holds all the models."""

from typing import Any

from wyoming.info import AsrModel, AsrProgram, Attribution, Info, TtsProgram, TtsVoice

from gateway import __version__
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ServedModel
from gateway.text.readings.table import TABLES

PROGRAM = "omni-gateway"


def served(context: RequestContext, task: str) -> list[ServedModel]:
    """The models of that task that the listener's key may use, with the default first."""
    registry = context.services.registry
    default = registry.name("", "speech" if task == "speech" else "transcription")
    default = registry.parts(default).get("speech" if task == "speech" else "transcriber", default)
    models = [ServedModel(name, info) for name, info in registry.models().items() if info and info.task == task]
    return sorted((each for each in models if context.may_use(each.name)), key=lambda each: each.name != default)


def voice_id(model: str, voice: str) -> str:
    return f"{model}/{voice}"


async def describe(context: RequestContext) -> Info:
    """The models and voices that this server offers, as a Wyoming `info` event."""
    registry = context.services.registry
    transcribers, speakers = served(context, "transcription"), served(context, "speech")
    # Home Assistant keeps the first answer that it gets, and asks again after a refusal.
    if not (transcribers and speakers) and (unseen := [name for name, info in registry.models().items() if not info]):
        raise registry.unavailable(*unseen)
    models = [AsrModel(**_artifact(each.name), languages=list(each.info.languages)) for each in transcribers]
    any_language = list(TABLES)
    voices = [
        TtsVoice(
            **_artifact(voice_id(model.name, voice.name), f"{voice.name} ({model.name})"),
            languages=[voice.language] if voice.language else any_language,
        )
        for model in speakers
        for voice in model.info.voices
    ]
    if any(model.info.clones for model in speakers):
        custom = (await context.services.voices.list(context.tenant)).records
        voices += [TtsVoice(**_artifact(id, record.name), languages=any_language) for id, record in custom.items()]
    return Info(
        asr=[AsrProgram(**_artifact(PROGRAM), models=models, supports_transcript_streaming=True)] if models else [],
        tts=[TtsProgram(**_artifact(PROGRAM), voices=voices, supports_synthesize_streaming=True)] if voices else [],
    )


def _artifact(name: str, description: str | None = None) -> dict[str, Any]:
    """The fields that Wyoming wants of every program, model and voice."""
    return {
        "name": name,
        "description": description or name,
        "attribution": Attribution(PROGRAM, ""),
        "installed": True,
        "version": __version__,
    }
