"""What a model can do and how much memory it needs, kept on disk so that it can be offered before it is loaded."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

import msgspec

import gateway
from gateway.broker.messages import ModelInfo
from gateway.engine.hub import cache_folder
from gateway.engine.memory import MemoryNeeds
from gateway.errors import SetupError
from gateway.workers.loader import ModelLoader, RandomWeights
from gateway.workers.model_process import ModelProcess, ProcessEnded

logger = logging.getLogger(__name__)


class Description(msgspec.Struct):
    """What is known of an on-demand model while it is not loaded."""

    info: ModelInfo
    needs: MemoryNeeds | None
    fingerprint: str
    """Of the settings, code and files that it is true of."""


def describe(loader: ModelLoader, device: str, random_weights: RandomWeights) -> Description:
    """The model's description, from the cache if that is still true.

    Loads the model once if it is new or has changed, which also downloads, checks and converts it.
    """
    folder, fingerprint = cache_folder(), _fingerprint(loader)
    path = folder / f"{_digest((loader.name, loader.source, device, random_weights))}.json" if folder else None
    with suppress(OSError, msgspec.DecodeError):
        if path and (kept := msgspec.json.decode(path.read_bytes(), type=Description)).fingerprint == fingerprint:
            return kept
    logger.info("%s is new or has changed, so it is loaded once to learn what it can do.", loader.name)
    process = ModelProcess(device)
    try:
        info, needs = process.call("describe", loader, random_weights).result()
    except (ProcessEnded, RuntimeError, MemoryError) as error:
        raise SetupError(f"Model {loader.name!r} did not load. {error}") from None
    finally:
        process.kill().result()
    description = Description(info, needs, fingerprint)
    if path:
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.write_bytes(msgspec.json.encode(description))
    return description


def _fingerprint(loader: ModelLoader) -> str:
    """A hash of the model's settings, and of when its code and files last changed.

    Takes any setting that names a file or folder as one that the model reads.
    """
    package = Path(gateway.__file__).parent
    files = [file for part in ("engine", "models", "runners") for file in (package / part).rglob("*.py")]
    for setting in filter(None, (loader.source, *loader.options.values())):
        with suppress(OSError, TypeError, ValueError, RuntimeError):
            named = Path(setting).expanduser()
            files += [named, *named.glob("*"), *named.glob("*/*")]
    times = []
    for file in sorted(files):
        with suppress(OSError):
            times.append((file.name, file.stat().st_mtime_ns))
    return _digest((msgspec.structs.replace(loader.common, idle_s=None), loader.options, times))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
