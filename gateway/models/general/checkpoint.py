"""Finds what a checkpoint does and what it needs from transformers' own tables, and loads it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

import msgspec
import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoProcessor
from transformers.models.auto import modeling_auto

from gateway.engine.hub import UPSTREAM_ADVICE, locate
from gateway.engine.linear import Precision, compact, compute_dtype
from gateway.engine.loader import Checkpoint, empty_model
from gateway.engine.memory import MB, MemoryNeeds, trim_heap, weight_bytes
from gateway.engine.quantization import QuantizedLinear, choose_schemes, decoder_rules, quantize
from gateway.errors import SetupError
from gateway.runners.base import ModelSpec

Kind = Literal["chat", "transcription", "speech"]

# transformers' tables of architectures. A model that is in several is of the first kind.
_TABLES: dict[str, Kind] = {
    "CTC": "transcription",
    "TDT": "transcription",
    "RNNT": "transcription",
    "SPEECH_SEQ_2_SEQ": "transcription",
    "TEXT_TO_WAVEFORM": "speech",
    "TEXT_TO_SPECTROGRAM": "speech",
    "MULTIMODAL_LM": "chat",
    "CAUSAL_LM": "chat",
}
_OWN_OPTIONS = {
    "chat": {"context_tokens", "audio_s"},
    "transcription": {"languages"},
    "speech": {"languages", "voices"},
}
_LAYERS = r"\.\d+"
_WORKING_BYTES = 500 * MB
# On a CPU, float32 is the faster until its size begins to matter.
_MOST_FLOAT32_WEIGHTS = 10**9

logger = logging.getLogger(__name__)


class Options(msgspec.Struct, forbid_unknown_fields=True):
    task: Kind | None = None
    precision: Precision = "auto"
    max_jobs: Literal[1] = 1
    """Some models keep a job's state in their layers, so jobs cannot share one."""
    context_tokens: Annotated[int, msgspec.Meta(ge=16)] | None = None
    audio_s: Annotated[float, msgspec.Meta(gt=0)] = 30
    """The longest recording in a chat. Many processors would cut a longer one short without a word."""
    languages: list[str] = []
    voices: dict[str, dict[str, Any]] = {}
    """For each name, the model's own arguments that choose that voice."""


@contextmanager
def explained(spec: ModelSpec) -> Iterator[None]:
    """Turns any error raised meanwhile into a `SetupError` that says transformers cannot run the model."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # A model's own code may raise anything.
        logger.debug("%s did not load.", spec.name, exc_info=error)
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
        raise SetupError(f"transformers cannot run {spec.name} here. {cause}\n{UPSTREAM_ADVICE}") from None


class GeneralCheckpoint:
    """A checkpoint that transformers runs by its own code: its task, its memory needs, and how to load it."""

    def __init__(self, spec: ModelSpec) -> None:
        if spec.random_weights:
            raise SetupError(f"{spec.name} has no tuned family, so it cannot be built with --random-weights.")
        self.options = spec.read_options(Options)
        self.files = Checkpoint(spec.source)
        self.device = torch.device(spec.device)
        self.name = spec.name
        with explained(spec):
            self.config = _read_config(spec)
            self.table, self._architecture = _find_architecture(self.config, spec)
            self._empty = empty_model(self._architecture, self.config)
        self.task = self.options.task or _TABLES[self.table]
        if unread := spec.options.keys() & set().union(*_OWN_OPTIONS.values()) - _OWN_OPTIONS[self.task]:
            raise SetupError(f"In the settings of model {spec.name!r}: a {self.task} model has no `{min(unread)}`.")
        precision, on_cpu = self.options.precision, self.device.type == "cpu"
        if precision == "auto" and on_cpu and self._empty.num_parameters() > _MOST_FLOAT32_WEIGHTS:
            precision = "bfloat16"
        self.dtype = compute_dtype(self.device, precision, quantizes=True)
        self._rules = decoder_rules(precision, _LAYERS)

    @property
    def context_tokens(self) -> int:
        trained = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if trained and (self.options.context_tokens or 0) > trained:
            raise SetupError(f"context_tokens is too large: {self.name} has only {trained:,} positions.")
        return self.options.context_tokens or min(trained or 8192, 8192)

    def memory_needs(self) -> MemoryNeeds:
        """An estimate, which takes every layer of a chat model to attend to the whole context."""
        text, cache_bytes = self.config.get_text_config(), 0
        if self.task == "chat" and isinstance(heads := getattr(text, "num_attention_heads", None), int):
            head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
            token_values = (
                2 * text.num_hidden_layers * (getattr(text, "num_key_value_heads", None) or heads) * head_size
            )
            cache_bytes = self.context_tokens * token_values * self.dtype.itemsize
        rules = {f"^(?!.*experts).*{pattern}": scheme for pattern, scheme in self._rules.items()}
        return MemoryNeeds(weight_bytes(self._empty, self.dtype, rules), _WORKING_BYTES + cache_bytes, 0, 1, 1)

    def load_processor(self) -> Any:
        """The checkpoint's processor, which for a text model is its tokenizer."""
        return AutoProcessor.from_pretrained(locate(self.files.source), trust_remote_code=False)

    def load_model(self) -> Any:
        self.files.download()
        is_compacted = bool(self._rules) or (self.device.type == "cpu" and self.options.precision == "float16")
        # Weights that are to be made smaller stay mapped, in their stored type, until each one's turn.
        where = {"dtype": "auto"} if is_compacted else {"dtype": self.dtype, "device_map": self.device}
        model, report = self._architecture.from_pretrained(
            locate(self.files.source), use_safetensors=True, output_loading_info=True, **where
        )
        # Vectors that only training reads are often left out.
        weights = model.state_dict()
        if missing := [name for name in report["missing_keys"] if name not in weights or weights[name].ndim > 1]:
            raise SetupError(f"The checkpoint of {self.name} lacks weights: {min(missing)} ({len(missing)} in all).")
        if report["missing_keys"]:
            logger.warning("%s lacks %s, which is made up.", self.name, ", ".join(sorted(report["missing_keys"])[:5]))
        del weights
        if is_compacted:
            self._compact(model)
        trim_heap()
        return model.eval().requires_grad_(False)

    def _compact(self, model: Any) -> None:
        """Replaces the model's linear layers with ones that have smaller weights, and moves it to its device."""
        precision = self.options.precision
        schemes = choose_schemes(model, self._rules or decoder_rules("int8", _LAYERS))
        layers = {name: each for name, each in model.named_modules() if f"{name}.weight" in schemes}

        def convert(name: str, layer: nn.Linear) -> nn.Module:
            """One linear layer with smaller weights. Frees the original's."""
            layer.to(self.device, self.dtype)
            if self.device.type == "cpu" and precision != "int4":
                made = compact(layer, precision)
            else:
                made = QuantizedLinear(
                    quantize(layer.weight.detach(), schemes[f"{name}.weight"], self.dtype), layer.bias
                )
            del layer.weight
            return made

        def convert_all() -> dict[str, nn.Module]:
            return {name: convert(name, layer) for name, layer in layers.items()}

        settings = precision, self.device, self.dtype
        made = self.files.converted("general", settings, convert_all) if self._rules else convert_all()
        for name, layer in made.items():
            model.set_submodule(name, _CompactLinear(layer))
        # Buffers, such as rotary frequencies, keep their precision.
        for weight in model.parameters():
            weight.data = weight.data.to(self.device, self.dtype if weight.is_floating_point() else None)
        model.to(self.device)


class _CompactLinear(nn.Module):
    """Wraps a layer with smaller weights for a transformers model.

    Has an empty `weight`, since models look at it to learn a layer's type and device.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0), requires_grad=False)
        self._layer = layer

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self._layer(inputs.reshape(-1, inputs.shape[-1]))
        return outputs.unflatten(0, inputs.shape[:-1]) if inputs.ndim > 1 else outputs[0]


def _read_config(spec: ModelSpec) -> Any:
    folder = locate(spec.source, ["config.json"])
    written = msgspec.json.decode((folder / "config.json").read_bytes())
    if written["model_type"] not in transformers.CONFIG_MAPPING:
        cause = "It brings its own code, which is never run here." if "auto_map" in written else "A newer release may."
        lacks = f"transformers {transformers.__version__} does not have the type {written['model_type']!r}"
        raise SetupError(f"{spec.name} cannot load, since {lacks}. {cause} {UPSTREAM_ADVICE}")
    if written.get("quantization_config"):
        raise SetupError(
            f"{spec.name} is already quantised, in a form that cannot be read here. Use the original, with precision = "
            f'"int8" or "int4". {UPSTREAM_ADVICE}'
        )
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _find_architecture(config: Any, spec: ModelSpec) -> tuple[str, Any]:
    """The model's kind, as the name of one of transformers' tables, and its class.

    The class that the checkpoint names, or its type's own if transformers has none of that name.
    """
    named = next((name for name in config.architectures or () if hasattr(transformers, name)), None)
    for table in _TABLES:
        listed = getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").get(config.model_type)
        if listed and named in (None, listed):
            return table, getattr(transformers, listed)
    if named and spec.options.get("task"):
        return "CAUSAL_LM", getattr(transformers, named)
    raise SetupError(
        f"{spec.name} is a {named or config.model_type}, which transformers does not list as a chat model, a "
        f"transcriber or a voice. If it is one, set its `task`. {UPSTREAM_ADVICE}"
    )
