"""Which voices a Piper model has, and where their files are."""

import glob
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from gateway.engine.hub import locate
from gateway.errors import SetupError
from gateway.runners.base import ModelSpec

_PUBLISHED = "rhasspy/piper-voices"


class VoiceSetting(Struct, forbid_unknown_fields=True):
    """A voice in the configuration: its Piper model, and which of that model's speakers."""

    model: str
    """A published name such as "en_GB-cori-high", or the path of an .onnx file."""
    speaker: str | int | None = None
    gender: Literal["female", "male"] | None = None


class Options(Struct, forbid_unknown_fields=True):
    voices: dict[str, str | VoiceSetting] = {}
    stock_voices: bool = True
    max_jobs: Annotated[int, Meta(ge=1)] = 32


DEFAULT_VOICES = {
    "ljspeech": VoiceSetting("en_US-ljspeech-medium", gender="female"),
    "john": VoiceSetting("en_US-john-medium", gender="male"),
}


def find_voices(spec: ModelSpec) -> dict[str, VoiceSetting]:
    """The voices by name, downloaded, each with a path for its `model`."""
    if spec.random_weights:
        raise SetupError(
            f"Model {spec.name!r} cannot have random weights: a Piper voice is a finished ONNX graph, with no "
            "architecture to build. Leave out --random-weights, or this model."
        )
    options = spec.read_options(Options)
    added, voices = options.voices, {}
    for name, default in DEFAULT_VOICES.items() if options.stock_voices or not added else ():
        # Someone's own collection need not hold the default voices.
        with suppress(*([SetupError] if added and spec.source != _PUBLISHED else [])):
            voices[name] = _located(spec.source, default)
    for name, setting in added.items():
        voices[name] = _located(spec.source, VoiceSetting(setting) if isinstance(setting, str) else setting)
    return voices


def _located(source: str, setting: VoiceSetting) -> VoiceSetting:
    """The setting with the path of its .onnx file, which is downloaded if it is not local."""
    if setting.model.endswith(".onnx"):
        path = Path(setting.model).expanduser()
    else:
        files = [f"{glob.escape(setting.model)}.onnx{suffix}" for suffix in ("", ".json")]
        nested = [f"**/{file}" for file in files]
        folder = locate(source, required=nested, optional=files)
        path = min(folder.glob(nested[0]), default=folder / f"{setting.model}.onnx")
    for file in (path, Path(f"{path}.json")):
        if not file.is_file():
            raise SetupError(f"The Piper voice {setting.model!r} needs the file {file}. See the setting `voices`.")
    return structs.replace(setting, model=str(path))
