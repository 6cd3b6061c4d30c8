"""Turns a model's name and configuration into a loaded model."""

import importlib
import itertools
import json
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import msgspec

from gateway.broker.messages import ModelInfo
from gateway.config import ASSISTANT, Config, IdleTime, complete
from gateway.config.catalogue import (
    CATALOGUE,
    FAMILY_OF_MODEL_TYPE,
    GENERAL_FAMILY,
    OPENAI_VOICES,
    PIPER_VOICE,
    REMOTE_FAMILY,
)
from gateway.engine.conversion import as_checkpoint
from gateway.engine.hub import UPSTREAM_ADVICE, locate
from gateway.engine.memory import MemoryNeeds
from gateway.errors import SetupError
from gateway.imports import without_garbage_collection
from gateway.runners.base import ModelSpec, Runner
from gateway.telemetry.logs import nothing_private
from gateway.workers.device import resolve_device
from gateway.workers.gpus import GpuSurvey

RandomWeights = Literal["tiny", "full"] | None

_READ_TRANSFORMERS_CHECKPOINTS = (GENERAL_FAMILY, "causal_lm", "smolvlm", "whisper", "parakeet", "minicpm_v")

logger = logging.getLogger(__name__)


class _Common(msgspec.Struct):
    """The keys that any model's table may have. The rest are its family's."""

    source: str | None = None
    base: str | None = None
    family: str | None = None
    device: str | None = None
    voice_aliases: dict[str, str] = {}
    idle_s: IdleTime | None = None


@dataclass(frozen=True)
class ModelLoader:
    """One model's settings, and the means to download, size and load it through its family."""

    name: str
    common: _Common
    options: dict[str, Any]

    @classmethod
    def of(cls, name: str, config: Config) -> "ModelLoader":
        """The loader of a named model, from its table in the configuration and its catalogue entry."""
        table = config.models.get(name, {})
        try:
            common = msgspec.convert(table, _Common)
        except msgspec.ValidationError as error:
            raise SetupError(f"In the settings of model {name!r}: {error}") from None
        if voice := PIPER_VOICE.fullmatch(name):
            common.source = common.source or "piper"
            common.family, table = "piper", {"voices": {voice[1]: name}, "stock_voices": False, **table}
        if entry := CATALOGUE.get(common.source or name):
            common.source, common.family = entry.source, common.family or entry.family
            common.device = common.device or entry.device
        if common.family != REMOTE_FAMILY:
            common.idle_s = common.idle_s or config.idle_s
        elif common.idle_s:
            raise SetupError(f"Model {name!r} runs on another server, so `idle_s` has nothing to unload.")
        return cls(name, common, {key: value for key, value in table.items() if key not in _Common.__struct_fields__})

    @property
    def is_remote(self) -> bool:
        return self.common.family == REMOTE_FAMILY

    @property
    def idle_s(self) -> float:
        """How long the model stays loaded without a job."""
        return self.common.idle_s or math.inf

    @property
    def on_demand(self) -> bool:
        """Whether the model is loaded only while it is in use."""
        return self.idle_s < math.inf

    @property
    def source(self) -> str:
        return self.common.source or self.name

    @property
    def is_built_in(self) -> bool:
        """Whether its family is one of ours, and not a module that the configuration names."""
        return "." not in (self.common.family or "")

    def download(self) -> None:
        self._family().download(self._spec("cpu", None))

    def memory_needs(self, device: str, random_weights: RandomWeights) -> MemoryNeeds | None:
        """How much memory the model needs, or None if its family does not say. Downloads only small files."""
        with nothing_private():
            state = getattr(self._family(), "memory_needs", None)
            return state(self._spec(device, random_weights)) if state else None

    def load(self, device: str, random_weights: RandomWeights) -> Runner[Any]:
        started = time.monotonic()
        logger.info("Loading %s on %s.", self.name, device)
        with nothing_private():
            family = self._family()
            model: Runner[Any] = family.load(self._spec(device, random_weights))
        model.info.voice_aliases = self._voice_aliases(model.info)
        is_general = family.__name__ == f"gateway.models.{GENERAL_FAMILY}"
        model.info.path = "upstream" if self.is_remote else "general" if is_general else "tuned"
        note = " Its weights are RANDOM, so its output is meaningless." if model.info.random_weights else ""
        logger.info(
            "Loaded %s in %.1f s, on the %s path.%s", self.name, time.monotonic() - started, model.info.path, note
        )
        return model

    def _spec(self, device: str, random_weights: RandomWeights) -> ModelSpec:
        return ModelSpec(
            self.name, self.source if random_weights else self._checkpoint(), device, random_weights, self.options
        )

    def _checkpoint(self) -> str:
        """The folder or hub id to load.

        A GGUF file or an adapter is converted first, unless its family is one that reads other files.
        """
        is_listed = any(entry.source == self.source for entry in CATALOGUE.values())
        if is_listed or self.common.family not in (None, *_READ_TRANSFORMERS_CHECKPOINTS):
            if self.common.base:
                raise SetupError(f"Model {self.name!r} is not an adapter, so it takes no `base`.")
            return self.source
        base = self.common.base
        return as_checkpoint(self.source, CATALOGUE[base].source if base in CATALOGUE else base)

    def _family(self) -> ModuleType:
        """The module that runs the model.

        A tuned family may have `serves(source)`, to leave to the general one a variant that it would get wrong.
        """
        family = self._import_family(self.common.family or self._detect_family())
        if self.common.family or not hasattr(family, "serves") or family.serves(self._checkpoint()):
            return family
        return self._import_family(GENERAL_FAMILY)

    def _import_family(self, family: str) -> ModuleType:
        """Imports a family by its short name or its module path."""
        module = family if "." in family.strip(".") else f"gateway.models.{family}"
        try:
            with without_garbage_collection():
                found = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            found = None
        if found is None or not hasattr(found, "load"):
            families = ", ".join(
                sorted({REMOTE_FAMILY, GENERAL_FAMILY, *(entry.family for entry in CATALOGUE.values())})
            )
            raise SetupError(f"Model {self.name!r} names the family {family!r}. The families are: {families}.")
        return found

    def _detect_family(self) -> str:
        """The family for the `model_type` in the checkpoint's config.json."""
        config = locate(self._checkpoint(), ["config.json"], []) / "config.json"
        try:
            return FAMILY_OF_MODEL_TYPE.get(json.loads(config.read_bytes())["model_type"], GENERAL_FAMILY)
        except (OSError, ValueError, KeyError, TypeError):
            message = f"The config.json of {self.source} names no `model_type`, so it is not one of transformers'."
            raise SetupError(f"{message} {UPSTREAM_ADVICE}") from None

    def _voice_aliases(self, info: ModelInfo) -> dict[str, str]:
        """Maps each alias to one of the model's voices.

        OpenAI's names are dealt out over the English voices of their gender, unless the configuration says.
        """
        names = {voice.name.casefold(): voice.name for voice in info.voices}
        english = [voice for voice in info.voices if voice.language in (None, "en")] or info.voices
        aliases: dict[str, str] = {}
        for gender, stock in OPENAI_VOICES.items():
            matching = [voice for voice in english if voice.gender == gender] or english
            aliases.update(zip(stock, itertools.cycle(voice.name for voice in matching)))
        aliases |= info.voice_aliases
        for alias, target in self.common.voice_aliases.items():
            if target.casefold() not in names:
                has = ", ".join(names.values()) or "none"
                raise SetupError(f"Model {self.name!r} has no voice {target!r} for the alias {alias!r}. It has: {has}.")
            aliases[alias.casefold()] = names[target.casefold()]
        return {alias: name for alias, name in aliases.items() if alias not in names}


def model_loaders(names: Sequence[str], config: Config) -> list[ModelLoader]:
    """A loader for each named model. A cascade's name stands for its parts."""
    models: list[str] = []
    for name in names:
        is_cascade = name == ASSISTANT or name in config.cascades
        models += filter(None, msgspec.structs.astuple(complete(config).cascades[name])) if is_cascade else [name]
    return [ModelLoader.of(name, config) for name in dict.fromkeys(models)]


def by_device(loaders: Sequence[ModelLoader], default: str, survey: GpuSurvey) -> list[tuple[str, list[ModelLoader]]]:
    """Groups the models into workers, one for each device.

    Upstream models are kept apart, where no step holds them up.
    """
    groups: dict[tuple[str, bool], list[ModelLoader]] = {}
    for loader in loaders:
        device = "cpu" if loader.is_remote else resolve_device(loader.common.device or default, survey)
        groups.setdefault((device, loader.is_remote), []).append(loader)
    return [(device, group) for (device, _), group in groups.items()]
