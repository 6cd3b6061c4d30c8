"""The one way in which weights reach a network: a tensor at a time, from safetensors files or from a seed.

A family builds its network inside `empty_weights()`, where its sizes can be read for a memory plan, and then hands it
to `Checkpoint.load`.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.initialization import no_init_weights

from gateway.engine import awq
from gateway.engine.cache import cached, file_versions
from gateway.engine.hub import ACCESSORIES, CHECKPOINT, locate, no_file_message
from gateway.engine.quantization import QuantizedLinear, QuantizedWeight, Rules, choose_schemes, quantize
from gateway.errors import SetupError

Part = TypeVar("Part")
Size = Literal["tiny", "full"]
KeyMap = Callable[[str], str | None]
"""The network's name for a stored tensor, or None for one that is left unread on purpose."""

# A smaller checkpoint is converted in no time.
_LEAST_CACHED_BYTES = 50 * 10**6

# cuDNN's attention plans anew for each length of keys, which makes a step up to three times slower.
torch.backends.cuda.enable_cudnn_sdp(False)


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, in a folder or on the hub. With `random`, weights of that size are generated instead."""

    source: str
    """A hub id or a folder."""
    random: Size | None = None
    """If set, nothing is downloaded or read, and every part is made up at this size."""
    files: Sequence[str] = CHECKPOINT
    """Patterns of the files that it must have."""

    def download(self) -> None:
        """Fetches what is missing, and raises unless every file is there and every file of weights is whole."""
        if self.random:
            return
        folder = locate(self.source, self.files)
        with _reading(folder):
            index = folder / "model.safetensors.index.json"
            shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else set()
            _require(folder, [*self.files, *([] if (folder / "model.safetensors").exists() else sorted(shards))])
            for path in folder.glob("*.safetensors"):
                with safe_open(path, "pt", backend="pread"):
                    pass

    def read(self, reader: Callable[[Path], Part], make_random: Callable[[Size], Part], *files: str) -> Part:
        """Reads a part other than the weights, such as a configuration.

        With random weights, `make_random` stands in for it. Fetches only `files` and the small text files.
        """
        if self.random:
            return make_random(self.random)
        folder = locate(self.source, files or ["config.json"], ACCESSORIES)
        _require(folder, files)
        with _reading(folder):
            return reader(folder)

    def converted(self, part: str, settings: object, convert: Callable[[], Part]) -> Part:
        """What `convert` makes of the weights, which must be picklable. Later loads map it from disk instead.

        `settings` is all else that the result depends on, and counts by its `repr`.
        """
        if self.random:
            return convert()
        folder = locate(self.source, self.files).resolve()
        files = [file for pattern in self.files for file in sorted(folder.glob(pattern))]
        if sum(file.stat().st_size for file in files) < _LEAST_CACHED_BYTES:
            return convert()
        return cached((folder, part, settings), file_versions(files), convert)

    def load(
        self,
        network: nn.Module,
        device: torch.device,
        dtype: torch.dtype | None,
        *,
        key_map: KeyMap = str,
        file: str | None = None,
        adjust_random: Callable[[str, Tensor], object] = lambda name, weight: None,
        rules: Rules | None = None,
    ) -> None:
        """Fills an empty network. Fails, before it reads a weight, unless the keys and shapes are exactly its own.

        With no `dtype`, weights keep their stored type. `file` replaces model.safetensors and its shards.
        `adjust_random` may change a random weight in place, as to keep a codec's noise from clipping.
        `rules` quantise weights as they arrive. Those that were published quantised stay so, except on a CPU.
        """
        names_of, schemes = _tied_names(network), choose_schemes(network, rules or {})
        quantized: dict[str, QuantizedWeight] = {}

        def usable(weight: Tensor | QuantizedWeight) -> Tensor | QuantizedWeight:
            """The weight, dequantised if the device is a CPU."""
            if isinstance(weight, QuantizedWeight) and device.type == "cpu":
                return weight.expand(torch.float16)
            return weight

        def rounded(name: str, weight: Tensor | QuantizedWeight) -> QuantizedWeight:
            """The weight quantised by its scheme, unless the checkpoint stores it so already."""
            if isinstance(weight, QuantizedWeight):
                return weight.for_inputs(dtype)
            return quantize(weight, schemes[name], dtype)

        weights: Iterator[tuple[str, Tensor | QuantizedWeight]]
        if self.random:
            weights = _random_weights(network, device, dtype, adjust_random)
        else:
            readers = _stored_weights(network, locate(self.source, self.files), file, key_map, device)
            if names := [name for name in readers if name in schemes]:
                quantized = self.converted(
                    "quantised weights",
                    (file, device, dtype, schemes),
                    lambda: {name: rounded(name, usable(readers[name]())) for name in names},
                )
            weights = ((name, usable(read())) for name, read in readers.items() if name not in schemes)
        for name, weight in weights:
            if isinstance(weight, QuantizedWeight) or name in schemes:
                quantized[name] = rounded(name, weight)
            else:
                _assign(
                    network, name, names_of.get(name, []), weight.to(dtype) if weight.is_floating_point() else weight
                )
        for name, weight in quantized.items():
            _assign_quantized(network, name, weight)
        network.to(device).eval().requires_grad_(False)


@contextmanager
def empty_weights() -> Iterator[None]:
    """Modules built meanwhile get parameters on the meta device. Their buffers, which no file holds, are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(cast(Any, to_meta)), _EmptyOnMeta():
        yield


class _EmptyOnMeta(TorchFunctionMode):
    """Sends `torch.empty` to the meta device.

    Layers make their parameters with `torch.empty`, which fails for one that is larger than the host's memory.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **(kwargs or {}) | ({"device": "meta"} if function is torch.empty else {}))


def empty_model(architecture: Any, config: Any) -> Any:
    """A transformers model or auto class, built with empty weights."""
    awq.group_size(config)  # Refuses other forms of quantisation.
    build = getattr(architecture, "from_config", None) or architecture._from_config
    with empty_weights(), no_init_weights():
        model = build(config, dtype=torch.float32)
    model.tie_weights()
    return model


def decoder_sizes(width: int, mlp_width: int, layers: int, heads: int, kv_heads: int, tokens: int) -> dict[str, Any]:
    """A decoder's sizes under transformers' names, to configure a model with random weights."""
    return {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": tokens,
    }


def transformers_key_map(model: Any, renames: dict[str, str] | None = None) -> KeyMap:
    """Maps a checkpoint's weight names to the model's.

    The older names that transformers accepts for `model`, after `renames`, which are regular expressions.
    """
    known = [each for each in get_model_conversion_mapping(model, renames) if isinstance(each, WeightRenaming)]
    own = model.state_dict()

    def key_map(stored: str) -> str | None:
        # Old checkpoints hold these buffers, and Qwen3.5's a head for speculative decoding.
        if re.search(r"rotary_emb\.inv_freq$|position_ids$|(^|\.)mtp\.", stored):
            return None
        return rename_source_key(stored, known, [], model.base_model_prefix, own)[0]

    return key_map


class _StoredTensor(NamedTuple):
    """Where one tensor is in a checkpoint's files."""

    file: Path
    key: str
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        # Not mapped, so that the host holds one tensor at a time and not a whole file.
        with _reading(self.file.parent), safe_open(self.file, "pt", backend="pread") as tensors:
            return tensors.get_tensor(self.key)


def _require(folder: Path, patterns: Sequence[str]) -> None:
    """Raises unless the folder has a file for each glob pattern."""
    if missing := [pattern for pattern in patterns if not any(folder.glob(pattern))]:
        raise SetupError(f"The checkpoint in {folder} has {no_file_message(missing[0])}")


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """Turns any error raised meanwhile into a `SetupError` that names the checkpoint."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise SetupError(f"Could not read the checkpoint in {folder}: {type(error).__name__}: {error}") from None


def _stored_weights(
    network: nn.Module, folder: Path, file: str | None, key_map: KeyMap, device: torch.device
) -> dict[str, Callable[[], Tensor | QuantizedWeight]]:
    """A function that reads each of the network's weights."""
    stored = _list_tensors(folder, file, key_map)
    own = network.state_dict()
    # Of weights that are tied, a checkpoint need hold only one.
    for names in _tied_names(network).values():
        for absent in [name for name in names if name not in stored and stored.keys() & set(names)]:
            own.pop(absent, None)
    layout = {name: _stored_parts(name, weight.shape, name in stored) for name, weight in own.items()}
    if group := awq.group_size(getattr(network, "config", None)):
        for name, weight in own.items():
            if f"{(layer := name.removesuffix('.weight'))}.qweight" in stored:
                layout[name] = awq.stored_parts(layer, weight.shape, group)
    shapes = {key: shape for parts in layout.values() for key, shape in parts.items()}
    faults = {
        "lacks": shapes.keys() - stored,
        "has unused": [each.key for key, each in stored.items() if key not in shapes],
        "has wrongly shaped": [each.key for key, each in stored.items() if each.shape != shapes.get(key)],
    }
    for fault, keys in faults.items():
        if keys:
            raise SetupError(f"The checkpoint in {folder} {fault} weights: {min(keys)} ({len(keys)} in all).")
    whole_shapes = {name: weight.shape for name, weight in own.items()}

    def read(name: str) -> Tensor | QuantizedWeight:
        tensors = (stored[key].read().to(device) for key in layout[name])
        if name in layout[name]:
            return next(tensors)
        return awq.unpack(*tensors) if name.endswith(".weight") else torch.cat(list(tensors)).view(whole_shapes[name])

    return {name: partial(read, name) for name in layout}


def _list_tensors(folder: Path, file: str | None, key_map: KeyMap) -> dict[str, _StoredTensor]:
    """Every tensor in the checkpoint's files, by the network's name for it."""
    shards = [] if file else sorted(folder.glob("model-*-of-*.safetensors"))
    stored = {}
    for path in shards or [folder / (file or "model.safetensors")]:
        with _reading(folder), safe_open(path, "pt", backend="pread") as tensors:
            for key in tensors.keys():  # noqa: SIM118
                if name := key_map(key):
                    stored[name] = _StoredTensor(path, key, tuple(tensors.get_slice(key).get_shape()))
    return stored


def _stored_parts(name: str, shape: torch.Size, is_stored_whole: bool) -> dict[str, tuple[int, ...]]:
    """The names and shapes of a weight's pieces. A layer's experts are one tensor here, and many in a checkpoint."""
    experts = re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj", name)
    if is_stored_whole or not experts:
        return {name: tuple(shape)}
    kinds = experts[2].split("_")
    part_shape = shape[1] // len(kinds), shape[2]
    return {f"{experts[1]}.{number}.{kind}_proj.weight": part_shape for number in range(shape[0]) for kind in kinds}


def _random_weights(
    network: nn.Module, device: torch.device, dtype: torch.dtype | None, adjust: Callable[[str, Tensor], object]
) -> Iterator[tuple[str, Tensor]]:
    """A seeded random value for each parameter, at scales that keep activations near 1."""
    generator = torch.Generator(device).manual_seed(0)
    for name, empty in list(network.named_parameters()):
        weight = torch.empty_like(empty, device=device, dtype=dtype)
        if weight.ndim > 1:
            weight.normal_(0, weight[0].numel() ** -0.5, generator=generator)
        else:
            weight.normal_(0 if name.endswith("bias") else 1, 0.1, generator=generator)
        adjust(name, weight)
        yield name, weight


def _tied_names(network: nn.Module) -> dict[str, list[str]]:
    """For each name of a parameter, all the names that it has."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in network.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return {name: group for group in names.values() for name in group}


def _assign(network: nn.Module, name: str, tied_names: list[str], weight: Tensor) -> None:
    """Sets a network's parameter or buffer.

    Tied names share the first weight that is read for them, unless the checkpoint has another of their own.
    """
    if not tied_names:
        path, _, leaf = name.rpartition(".")
        network.get_submodule(path).register_buffer(leaf, weight)
        return
    if not (earlier := network.get_parameter(name)).is_meta and torch.equal(earlier, weight):
        return
    parameter = nn.Parameter(weight, requires_grad=False)
    for each in tied_names if earlier.is_meta else [name]:
        path, _, leaf = each.rpartition(".")
        network.get_submodule(path).register_parameter(leaf, parameter)


def _assign_quantized(network: nn.Module, name: str, weight: QuantizedWeight) -> None:
    """Puts a quantised weight into the network, replacing its layer if that is an `nn.Linear`."""
    path, _, leaf = name.rpartition(".")
    module = network.get_submodule(path)
    if isinstance(module, nn.Linear):
        network.set_submodule(path, QuantizedLinear(weight, module.bias))
    else:
        delattr(module, leaf)
        setattr(module, leaf, weight)
