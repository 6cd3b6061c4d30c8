"""Makes an ordinary checkpoint of a GGUF file or a LoRA adapter, once, so that any family can load it."""

import gc
import hashlib
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub

from gateway.engine.cache import file_versions
from gateway.engine.hub import ACCESSORIES, UPSTREAM_ADVICE, cache_folder, locate
from gateway.errors import SetupError

_ADAPTER = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_STAMP = "converted-from"

logger = logging.getLogger(__name__)


def as_checkpoint(source: str, base: str | None = None) -> str:
    """`source` itself, or the folder that it is converted to. `base` replaces the model that an adapter names."""
    if file := _gguf_file(source):
        return _converted(source, [file], lambda folder: _save_gguf(file, folder))
    folder = locate(source, [], ["config.json", _ADAPTER])
    # A whole model may bring an adapter for a part of itself, which transformers loads.
    is_whole = (folder / "config.json").exists() and not (base or _lacks_weights(source))
    if (folder / _ADAPTER).exists() and not is_whole:
        adapter = locate(source, [_ADAPTER, _ADAPTER_WEIGHTS])
        original = _base_of(source, adapter, base)
        files = [*sorted(adapter.glob("*.*")), *sorted(original.glob("*.*"))]
        return _converted(source, files, lambda folder: _save_merged(adapter, original, folder))
    if base:
        raise SetupError(f"{source} has no {_ADAPTER}, so it is not an adapter and takes no `base`.")
    if is_whole or ((folder / "config.json").exists() and not any(folder.glob("*.gguf"))):
        return source
    names = sorted(file.name for file in folder.glob("*.gguf"))
    if not Path(source).expanduser().is_dir():
        with suppress(Exception):  # With no network, the cache has to do.
            names = [name for name in huggingface_hub.list_repo_files(source) if name.endswith(".gguf")]
    if len(names) == 1:
        return as_checkpoint(f"{source}/{names[0]}")
    if names:
        raise SetupError(f"{source} holds several GGUF files. Name one, as in {source}/{names[0]}: {', '.join(names)}.")
    raise SetupError(f"{source} has no config.json, GGUF file or {_ADAPTER}, so it is not a model. {UPSTREAM_ADVICE}")


def _lacks_weights(source: str) -> bool:
    """Whether `source` is a folder without a model's weights.

    False for a repository on the hub, whose weights may be yet to download.
    """
    folder = Path(source).expanduser()
    return folder.is_dir() and not any(folder.glob("model*.safetensors"))


def _gguf_file(source: str) -> Path | None:
    """The GGUF file that `source` names, if it names one: a path, or `owner/repository/file.gguf` on the hub."""
    path = Path(source).expanduser()
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise SetupError(
                    f"{source} is not a GGUF file. For any other checkpoint, name the folder that holds it."
                )
    elif path.suffix.lower() != ".gguf" or path.is_dir():
        return None
    if re.search(r"-\d{5}-of-\d{5}\.gguf$", source):
        raise SetupError(f"{source} is one part of a split file. Join them with `llama-gguf-split --merge`.")
    if path.is_file():
        return path
    if not (found := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+)", source)) or path.parent.is_dir():
        raise SetupError(f"There is no file {source}. One on the hub is named as OWNER/REPOSITORY/FILE.gguf.")
    return locate(found[1], [found[2]], []) / found[2]


def _base_of(source: str, adapter: Path, base: str | None) -> Path:
    """The folder of the model that a LoRA adapter was trained on."""
    try:
        base = base or json.loads((adapter / _ADAPTER).read_bytes())["base_model_name_or_path"]
        return locate(as_checkpoint(base))
    except (SetupError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise SetupError(
            f"{source} is an adapter, and its base model cannot be read: {error} Set `base` in its table to the hub id "
            "or folder of the model that it was trained on."
        ) from None


def _converted(source: str, files: list[Path], save: Callable[[Path], None]) -> str:
    """The cache's folder for the checkpoint that `save` makes of `files`. It is made again if they have changed."""
    if (cache := cache_folder()) is None:
        raise SetupError(f"{source} must be converted, which needs GATEWAY_CACHE_DIR to name a folder.")
    name = hashlib.sha256(repr([file.absolute() for file in files]).encode()).hexdigest()[:32]
    folder, stamp = cache / "checkpoints" / name, repr(file_versions(files))

    def is_current() -> bool:
        return (folder / _STAMP).exists() and (folder / _STAMP).read_text() == stamp

    if is_current():
        return str(folder)
    logger.info("Converting %s into %s. This is done once.", source, folder)
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="partial-", dir=folder.parent) as temporary:
            save(made := Path(temporary, "checkpoint"))
            (made / _STAMP).write_text(stamp)
            if not is_current():  # Another worker may have been quicker.
                shutil.rmtree(folder, ignore_errors=True)
                made.rename(folder)
    except Exception as error:  # transformers, gguf and peft have no base class in common.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
        raise SetupError(f"Could not convert {source}. {cause}\n{UPSTREAM_ADVICE}") from None
    gc.collect()
    return str(folder)


def _save_gguf(file: Path, folder: Path) -> None:
    """Saves a GGUF file's model and tokenizer as a float16 checkpoint."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, GgufConfig

    given: dict[str, Any] = {"gguf_file": file.name, "trust_remote_code": False}
    AutoTokenizer.from_pretrained(file.parent, **given).save_pretrained(folder)
    given |= {"dtype": torch.float16, "quantization_config": GgufConfig(dequantize=True), "output_loading_info": True}
    stored, report = AutoModelForCausalLM.from_pretrained(file.parent, **given)
    if missing := report["missing_keys"]:
        raise LookupError(f"transformers finds no {min(missing)} in it")
    # transformers will not save a model that it knows to have come from a GGUF file.
    vars(stored.config).pop("quantization_config", None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(stored.config, dtype=torch.float16)
    model.load_state_dict(stored.state_dict(), assign=True)
    model.tie_weights()
    model.save_pretrained(folder)


def _save_merged(adapter: Path, original: Path, folder: Path) -> None:
    """Saves the base model with the LoRA adapter merged into its weights."""
    import transformers
    from peft import PeftConfig, get_peft_model

    config = transformers.AutoConfig.from_pretrained(original, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise ValueError("its base model is quantised. Set `base` in its table to the original.")
    base = getattr(transformers, config.architectures[0]).from_pretrained(original, dtype="auto", use_safetensors=True)
    model: Any = get_peft_model(base, PeftConfig.from_pretrained(str(adapter)))
    # peft only warns of weights that fit nothing, and the base model would answer in the adapter's name.
    report = model.load_adapter(str(adapter), "default")
    if strays := [*report.unexpected_keys, *report.missing_keys]:
        raise LookupError(f"it does not fit its base model at {min(strays)}.")
    model.merge_and_unload().save_pretrained(folder)
    for source in (original, adapter):
        for file in (file for pattern in ACCESSORIES for file in source.glob(pattern)):
            if file.name not in ("config.json", _ADAPTER) and not file.name.endswith(".index.json"):
                shutil.copyfile(file, folder / file.name)
