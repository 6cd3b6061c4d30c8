"""Finds a model's files: in a folder, in the hub's local cache, or on the hub."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from gateway.errors import SetupError

CHECKPOINT = ("config.json", "*.safetensors")
ACCESSORIES = ("*.json", "*.txt", "*.jinja", "*.model")
UPSTREAM_ADVICE = 'A chat model that another server can run may be added with family = "upstream".'

_checked: set[str] = set()


def cache_folder() -> Path | None:
    """The folder for what is made from a model's files. None if `GATEWAY_CACHE_DIR` is set to nothing."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "omni-gateway"
    folder = os.environ.get("GATEWAY_CACHE_DIR", str(default))
    return Path(os.path.expanduser(folder)) if folder else None


def locate(source: str, required: Sequence[str] = CHECKPOINT, optional: Sequence[str] = ACCESSORIES) -> Path:
    """The folder that holds `source`'s files. What is missing is downloaded, with progress bars.

    Files are named by glob patterns. Subfolders, where repositories keep other formats of the same weights,
    are skipped unless a pattern names one.
    """
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if source.startswith(("/", "./", "../", "~")):
        raise SetupError(f"There is no folder {source}.")
    patterns = [*required, *optional]
    skipped = None if any("/" in pattern for pattern in patterns) else ["*/*"]

    def snapshot(*, cached: bool, revision: str | None = None) -> Path:
        """The repository's folder, from the local cache alone if `cached`. Raises if a required file is missing."""
        found = huggingface_hub.snapshot_download(
            source, revision=revision, allow_patterns=patterns, ignore_patterns=skipped, local_files_only=cached
        )
        folder = Path(str(found))
        if missing := [pattern for pattern in required if not any(folder.glob(pattern))]:
            raise LocalEntryNotFoundError(f"it has {no_file_message(missing[0])}")
        return folder

    try:
        # The cache comes first, so that a server with its models on disk starts without a network.
        with suppress(LocalEntryNotFoundError):
            folder = snapshot(cached=True)
            if source not in _checked and not _is_known_whole(source, folder):
                # This fetches the hub's list of files and what the cache lacks. With no network, the cache has to do.
                with suppress(Exception):
                    snapshot(cached=False, revision=folder.name)
            _checked.add(source)
            return snapshot(cached=True)
        return snapshot(cached=False)
    except GatedRepoError:
        raise SetupError(gated_message(source)) from None
    except (HFValidationError, RepositoryNotFoundError):
        raise SetupError(unknown_message(source)) from None
    except Exception as error:  # The HTTP client's errors have no base in common with the hub's.
        if "proxy" in f"{error!r}{error.__cause__!r}".lower():
            # Its own message may quote the proxy's password.
            cause = "asks for a password (407)" if "407" in f"{error}{error.__cause__}" else "cannot be used"
            advice = "Set HTTPS_PROXY to http://USER:PASSWORD@HOST:PORT, or for socks5:// run `pip install socksio`."
            raise SetupError(f"Could not download {source}: the proxy {cause}. {advice}") from None
        raise SetupError(f"Could not download {source}: {' '.join(str(error).split())}") from None


def _is_known_whole(source: str, folder: Path) -> bool:
    """Whether the cache has the hub's list of files to check a snapshot by. Deletes weights that were cut short."""
    try:
        listed = huggingface_hub.get_cached_repo_tree(source, revision=folder.name)
    except CachedRepoTreeNotFoundError:
        return False
    weights = ((folder / file.path, file.size) for file in listed if file.path.endswith((".safetensors", ".onnx")))
    cut_short = [path for path, size in weights if path.exists() and path.stat().st_size < size]
    for path in cut_short:
        path.resolve().unlink()
        path.unlink(missing_ok=True)
    return not cut_short


def no_file_message(pattern: str) -> str:
    """The end of an error that begins "it has", for a checkpoint with no file that matches `pattern`."""
    if pattern != "*.safetensors":
        return f"no file {pattern}."
    formats = "Weights must be in that format, or in a GGUF file that is named as OWNER/REPOSITORY/FILE.gguf."
    return f"no file {pattern}. {formats} {UPSTREAM_ADVICE}"


def gated_message(source: str) -> str:
    return (
        f"{source} is gated. Accept its licence at https://huggingface.co/{source}, then set HF_TOKEN to a token of "
        "that account."
    )


def unknown_message(source: str) -> str:
    return (
        f"{source!r} is not a name from `omni-gateway models`, a folder, or a repository that the hub shows to you. "
        "For a private one, set HF_TOKEN."
    )
