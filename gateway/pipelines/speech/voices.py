"""Turns the voices that a client names, stock or custom, into what a model is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from gateway.broker.messages import Sample, Voice
from gateway.config.catalogue import OPENAI_VOICES
from gateway.errors import ApiError, quoted
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ModelRegistry, ServedModel


@dataclass(frozen=True)
class ResolvedVoices:
    """The model that will speak, and each speaker's voice in it."""

    model: ServedModel
    speakers: list[str | Sample]
    """For each speaker, the name of one of the model's own voices, or a recording for it to clone."""
    any_language: frozenset[int] = frozenset()
    """The speakers who were given one of OpenAI's voices, or none, and so may change voice with the language."""
    any_model: bool = False
    """Whether another model may have that voice."""

    def extended(self, count: int) -> "ResolvedVoices":
        """A copy for `count` speakers. Those who have no voice get the model's own, all different while they last."""
        own = [voice.name for voice in self.model.info.voices]
        spare = cycle([*(name for name in own if name not in self.speakers), *own])
        return replace(self, speakers=[*self.speakers, *islice(spare, max(0, count - len(self.speakers)))])


async def resolve_voices(
    context: RequestContext, model: ServedModel, names: Sequence[str | None], requested_model: str
) -> ResolvedVoices:
    """Looks up each named voice, stock or custom.

    `model` is what `requested_model` came to. If that left the choice open, a custom voice may change it.
    """
    samples = {name: await find_sample(context, model, name) for name in dict.fromkeys(names)}
    return resolve_samples(context.services.registry, model, [(name, samples[name]) for name in names], requested_model)


async def find_sample(context: RequestContext, model: ServedModel, name: str | None) -> Sample | None:
    """The recording of the custom voice `name`.

    None for one of the model's own voices, which costs no visit to the store.
    """
    try:
        model.voice(name)
    except ApiError as unknown:
        store = context.services.voices
        listing = await store.list(context.tenant)
        if id := listing.find(name or ""):
            return await store.sample(context.tenant, id, listing.records[id])
        unknown.message += " No custom voice has that id or name."
        if listing.unreadable:
            unknown.message += " Some cannot be read: see GET /v1/audio/voices."
        raise
    return None


def resolve_samples(
    registry: ModelRegistry, model: ServedModel, found: Sequence[tuple[str | None, Sample | None]], requested_model: str
) -> ResolvedVoices:
    """Picks the model and voices, given what `find_sample` gave for each name.

    A call keeps those, and so skips `resolve_voices`.
    """
    custom = next((name for name, sample in found if sample), None)
    if custom and not model.info.clones:
        cloner = registry.cloner()
        # A duplex model's words and sound are one stream, so no other model can speak for it.
        if cloner is None or model.info.task == "duplex" or not registry.means_default(requested_model):
            advice = f"Model {cloner.name!r} can." if cloner else "No speech model served here can."
            message = f"{quoted(custom)} is a custom voice, and model {model.name!r} cannot clone voices. {advice}"
            raise ApiError(message, "unsupported_voice", param="voice")
        model = cloner
    speakers = [sample or model.voice(name).name for name, sample in found]
    stock = {"", *OPENAI_VOICES["female"], *OPENAI_VOICES["male"]}
    any_language = frozenset(index for index, (name, _) in enumerate(found) if (name or "").casefold() in stock)
    return ResolvedVoices(model, speakers, any_language, registry.means_default(requested_model))


def voices_by_language(
    context: RequestContext, model: ServedModel, like: Voice, region: str | None, *, any_model: bool
) -> dict[str, ResolvedVoices]:
    """For each language, the voice that is nearest to `like`, of the `region` if one is. `model`'s come first."""
    registry = context.services.registry
    others = [
        ServedModel(name, info)
        for name, info in registry.models().items()
        if any_model and info and info.phonemic and registry.is_ready(name) and context.may_use(name)
    ]

    def fit(candidate: tuple[ServedModel, Voice]) -> tuple[bool, ...]:
        """A sort key: how well a model's voice can stand in for `like`."""
        owner, voice = candidate
        return owner is model, bool(region) and voice.region == region, voice == like, voice.gender == like.gender

    candidates = [(owner, voice) for owner in [model, *others] for voice in owner.info.voices]
    nearest: dict[str, ResolvedVoices] = {}
    for owner, voice in sorted(candidates, key=fit, reverse=True):
        if voice.language and voice.language not in nearest:
            nearest[voice.language] = ResolvedVoices(owner, [voice.name])
    return nearest
