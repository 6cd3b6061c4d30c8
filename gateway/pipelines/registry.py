"""Turns the model and voice names in a request into what will answer it."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from gateway.broker.dispatcher import Dispatcher
from gateway.broker.messages import MODEL_STATES, Chat, Media, ModelInfo, ModelState, Speak, Task, Transcribe, Voice
from gateway.config import ASSISTANT, Config
from gateway.config.catalogue import STARTER
from gateway.errors import ApiError, quoted
from gateway.text.blends import read_blend

Part = Literal["transcriber", "chat", "vision", "speech"]

_OPENAI_NAME = re.compile(r"|whisper-1|o\d+|(gpt|chatgpt|tts|codex|computer-use|o\d+)-.*|chat-latest", re.DOTALL)
_SUITS: dict[Part, Callable[[ModelInfo], bool]] = {
    "transcriber": lambda info: info.task == "transcription",
    "chat": lambda info: info.task in ("chat", "duplex"),
    "vision": lambda info: info.task == "chat" and "image" in info.media,
    "speech": lambda info: info.task == "speech",
}
_PURPOSES: dict[Part, str] = {
    "transcriber": "transcription",
    "chat": "chat",
    "vision": "image or video input",
    "speech": "speech",
}


@dataclass(frozen=True)
class ServedModel:
    """A model that a worker has announced, with what it can do."""

    name: str
    info: ModelInfo

    def adapted(self, task: Task) -> Task | None:
        """Another model's task, changed to suit this one as its fallback. None if it cannot take it."""
        if isinstance(task, Speak) and self.info.task == "speech" and not task.cast:
            known = task.voice in (*self.info.voice_aliases, *(voice.name for voice in self.info.voices))
            return replace(task, voice=self.voice(task.voice if known else None).name)
        if isinstance(task, Chat) and self.info.task == "chat" and not task.voice:
            kinds = {part.kind for message in task.messages for part in message.parts if isinstance(part, Media)}
            return task if kinds <= set(self.info.media) else None
        return task if isinstance(task, Transcribe) and self.info.task == "transcription" else None

    def voice(self, requested: str | None) -> Voice:
        """The voice of that name, alias or blend in any letter case, or the first voice if none is requested."""
        voices = {voice.name.casefold(): voice for voice in self.info.voices}
        aliases = {alias.casefold(): voices[name.casefold()] for alias, name in self.info.voice_aliases.items()}
        found = (aliases | voices).get(requested.casefold()) if requested else self.info.voices[0]
        blend = read_blend(requested.casefold()) if requested and not found and self.info.blends else []
        members = [((aliases | voices).get(name), weight) for name, weight in blend]
        if members and (first := members[0][0]) and all(voice for voice, _ in members):
            return replace(first, name="+".join(f"{voice.name}({weight:f})" for voice, weight in members if voice))
        if found is None:
            names = ", ".join([*voices, *aliases])
            message = f"Model {self.name!r} has no voice {quoted(requested or '')}. It has: {names}."
            raise ApiError(message, "voice_not_found", param="voice")
        return found

    def language(self, requested: str) -> str | None:
        """A transcriber's code for a code, a tag such as en-US, or an English name, if it knows that language."""
        wanted = requested.strip().casefold()
        code = wanted.replace("_", "-").partition("-")[0]
        return next(
            (own for own, name in self.info.languages.items() if own == code or name.casefold() == wanted), None
        )


class ModelRegistry:
    """Finds the model that answers to a name.

    Names come from the configuration; what each model can do comes from the workers that announce it.
    """

    def __init__(self, config: Config, dispatcher: Dispatcher, retired: frozenset[str] = frozenset()) -> None:
        """`retired` models are no longer served, though a worker may have them for requests under way."""
        self._retired = retired
        self._announced_at: dict[str, float] = {}
        self._config = config
        self._dispatcher = dispatcher
        self._infos: dict[str, ModelInfo | None] = dict.fromkeys(config.serve)

    def models(self) -> dict[str, ModelInfo | None]:
        """Every configured or announced model with its latest announcement, which outlives its worker.

        One that is not configured is forgotten once no request could still be waiting for it.
        """
        now = time.monotonic()
        for lease in self._dispatcher.leases.values():
            for name, hosted in lease.models.items():
                if name not in self._retired:
                    self._infos[name], self._announced_at[name] = hosted.info, now
        gone = [name for name, at in self._announced_at.items() if now - at > self._config.queue.failover_s]
        if gone := [name for name in gone if name in self._infos and name not in self._config.serve]:
            self._infos = {name: info for name, info in self._infos.items() if name not in gone}
        return self._infos

    def cascades(self) -> list[str]:
        """The names of the cascades that can answer, which are those with a chat model."""
        return [name for name, cascade in self._config.cascades.items() if cascade.chat or self._first("chat")]

    def parts(self, name: str) -> dict[Part, str]:
        """The models that a cascade is made of. Empty for any other name."""
        cascade = self._config.cascades.get(name)
        chosen = {part: getattr(cascade, part) or self._first(part) for part in _SUITS if cascade}
        return {part: model for part, model in chosen.items() if model}

    def expand(self, names: list[str]) -> set[str]:
        """The models that these models, aliases and cascades stand for. OpenAI's names stand for none."""
        known = filter(None, map(self._resolve_alias, names))
        return {model for name in known for model in self.parts(name).values() or [name]}

    def is_ready(self, model: str) -> bool:
        """Whether some worker announces the model without a problem."""
        return any(not host.problem for host in self._dispatcher.hosts(model).values())

    def state(self, name: str) -> ModelState | Literal["down"]:
        """The state of a model on its best worker, or of a cascade's worst part. All but "down" take requests."""
        order: tuple[ModelState | Literal["down"], ...] = ("awake", "asleep", "loading", "down")
        if parts := self.parts(name):
            return max(map(self.state, parts.values()), key=order.index)
        states = [host.state for host in self._dispatcher.hosts(name).values() if not host.problem]
        return min(states, key=MODEL_STATES.index) if states else "down"

    def fallback(self, model: str) -> ServedModel | None:
        """The model that takes over when `model` is down or busy, if one is configured and known."""
        name = self._config.fallbacks.get(model)
        return ServedModel(name, info) if name and (info := self.models().get(name)) else None

    def unavailable(self, *models: str) -> ApiError:
        """The error for models that no worker announces. Without Redis, none can."""
        if self._dispatcher.failure:
            return ApiError.from_broker(self._dispatcher.failure.problem)
        message = f"No worker is ready for model {' or '.join(map(repr, models))}. It may still be loading."
        return ApiError(message, "model_unavailable", status=503, retry_after_s=2)

    def check_ready(self) -> None:
        """Raises a 503 that names the first thing that keeps the configuration from being served."""
        if missing := self.missing():
            raise self.unavailable(*missing)
        problems = [
            f"Model {name!r} is not ready: {host.problem}."
            for name in self._config.serve
            for host in self._dispatcher.hosts(name).values()
            if not self.is_ready(name)
        ]
        if problem := self.misconfiguration() or next(iter(problems), None):
            raise ApiError(problem, "model_unavailable", status=503, retry_after_s=2)

    def misconfiguration(self) -> str | None:
        """A message if the configuration gives a model a role that it cannot fill."""
        models = self.models()
        for name, cascade in self._config.cascades.items():
            for part, suits in _SUITS.items():
                if (info := models.get(model := getattr(cascade, part))) and not suits(info):
                    return f"`cascades.{name}.{part}` names {model!r}, which does not support {_PURPOSES[part]}."
        for name, other in self._config.fallbacks.items():
            if (info := models.get(name)) and (stand_in := models.get(other)) and info.task != stand_in.task:
                return f"`fallbacks.{name}` names {other!r}, which does not serve {info.task}."
        return None

    def missing(self) -> list[str]:
        """The configured models that no worker announces."""
        return [name for name in self._config.serve if not self._dispatcher.hosts(name)]

    def name(self, requested: str, endpoint: Literal["speech", "transcription", "chat", "realtime"]) -> str:
        """The model or cascade that `requested` means at an endpoint."""
        if named := self._resolve_alias(requested):
            return named
        if self.means_default(requested):
            return getattr(self._config.defaults, endpoint) or ASSISTANT
        served = ", ".join([*self.models(), *self.cascades()])
        message = f"The model {quoted(requested)} is not served here. Served: {served}."
        raise ApiError(message, "model_not_found", status=404, param="model")

    def means_default(self, requested: str) -> bool:
        """Whether `requested` means the default model: it is one of OpenAI's names, or none, and is not configured."""
        return bool(_OPENAI_NAME.fullmatch(requested.strip().casefold())) and not self._resolve_alias(requested)

    def cloner(self) -> ServedModel | None:
        """A speech model that can clone voices, if one is served."""
        return self._speech_model(lambda info: info.clones)

    def designer(self, requested: str) -> ServedModel:
        """The model that makes a voice from a description. Raises if `requested` cannot, or none can."""
        first = self._speech_model(lambda info: info.designs)
        model = first if self.means_default(requested) else self.speech(requested)
        if model and model.info.designs:
            return model
        if not first and (unseen := [name for name, info in self.models().items() if info is None]):
            raise self.unavailable(unseen[0])
        subject = f"Model {model.name!r} cannot" if model else "No model served here can"
        advice = f" Use {first.name}." if first else ""
        raise ApiError(f"{subject} make a voice from a description.{advice}", "unsupported_model", param="model")

    def speech(self, requested: str) -> ServedModel:
        return self.require(self.name(requested, "speech"), "speech")

    def transcriber(self, requested: str) -> ServedModel:
        return self.require(self.name(requested, "transcription"), "transcriber")

    def language_code(self, model: ServedModel, requested: str | None) -> str | None:
        """The transcriber's code for the language, or None if it is to detect it.

        Raises for one that it does not know.
        """
        if requested is None or requested.strip().casefold() in ("", "auto"):
            return None
        if code := model.language(requested):
            return code
        advice = self._transcriber_advice(lambda other: bool(other.language(requested)), "knows 99 languages")
        message = f"Model {model.name!r} does not know the language {quoted(requested)}. {advice}"
        raise ApiError(
            f"{message} Languages have ISO 639-1 codes, such as 'en'.", "unsupported_language", param="language"
        )

    def check_translates(self, model: ServedModel) -> None:
        if not model.info.translates:
            advice = self._transcriber_advice(lambda other: other.info.translates, "translates")
            message = f"Model {model.name!r} was not trained to translate. {advice}"
            raise ApiError(message, "unsupported_model", param="model")

    def find(self, name: str, part: Part) -> ServedModel | None:
        """The model that plays `part` for `name`: one of a cascade's, or the model itself if it suits."""
        if cascade := self._config.cascades.get(name):
            chosen = getattr(cascade, part) or self._first(part)
            if chosen is None:
                return None
            name = chosen
        info = self.models().get(name)
        if info is None and (fallback := self.fallback(name)):
            name, info = fallback.name, fallback.info
        if info is None:
            raise self.unavailable(name)
        return ServedModel(name, info) if _SUITS[part](info) else None

    def require(self, name: str, part: Part) -> ServedModel:
        """As `find`, but raises an error that names the models that would do."""
        if found := self.find(name, part):
            return found
        others = [other for other, info in self.models().items() if info and _SUITS[part](info)]
        if not others and (unseen := [other for other, info in self.models().items() if info is None]):
            raise self.unavailable(unseen[0])
        advice = f"Use {' or '.join(others)}." if others else "No model served here does."
        raise ApiError(
            f"Model {name!r} does not support {_PURPOSES[part]}. {advice}", "unsupported_model", param="model"
        )

    def _resolve_alias(self, requested: str) -> str | None:
        """The model or cascade that a name or alias means, in any letter case."""
        wanted, names = requested.strip().casefold(), [*self.models(), *self._config.cascades]
        meanings = [*self._config.aliases.items(), *zip(names, names, strict=True)]
        return next((target for name, target in meanings if name.casefold() == wanted), None)

    def _transcriber_advice(self, can: Callable[[ServedModel], bool], starter_can: str) -> str:
        """Advice that names the served models that `can`, or else the starter model."""
        served = [ServedModel(name, info) for name, info in self.models().items() if info]
        if able := [model.name for model in served if model.info.task == "transcription" and can(model)]:
            return f"Use {' or '.join(able)}."
        return f"No model served here can help. Of those that can be served, {STARTER['transcriber']} {starter_can}."

    def _speech_model(self, can: Callable[[ModelInfo], bool]) -> ServedModel | None:
        """The first speech model that passes `can`, and is ready if any is."""
        able = [
            ServedModel(name, info)
            for name, info in self.models().items()
            if info and info.task == "speech" and can(info)
        ]
        return max(able, key=lambda model: self.is_ready(model.name), default=None)

    def _first(self, part: Part) -> str | None:
        """The first served model that suits a cascade's `part`."""
        suited = {name: info for name, info in self.models().items() if info and _SUITS[part](info)}
        # A duplex model reads no text, so it chats only where no other does.
        return min(suited, key=lambda name: suited[name].task == "duplex", default=None)
