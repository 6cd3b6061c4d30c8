"""Text chat with any Llama, Qwen2, Qwen3, Mistral, Granite or Gemma 3 checkpoint that has a chat template."""

import logging
from functools import partial
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from gateway.config.catalogue import CATALOGUE
from gateway.engine.backbones import check_supported
from gateway.engine.hub import locate
from gateway.engine.loader import Checkpoint, Size
from gateway.engine.memory import MemoryNeeds
from gateway.errors import SetupError
from gateway.runners.base import ModelSpec
from gateway.runners.chat.language_model import DenseParts, LanguageModel
from gateway.runners.chat.loading import ChatLoader, download, has_experts
from gateway.runners.chat.options import ChatOptions, kv_shape
from gateway.runners.chat.rounding import PASSAGE, exact_logits, perplexity_cost
from gateway.runners.chat.runner import ChatRunner
from gateway.runners.chat.tokenizer import ChatTokenizer

__all__ = ["download", "load", "memory_needs", "serves"]

SMOLLM2_SIZES = {
    "tiny": {
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
    },
    "full": {
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
}
MAX_PERPLEXITY_COST = 0.03
# benchmarks/perplexity.py has measured these, which saves doing so at every start.
_MEASURED = {CATALOGUE[name].source for name in ("smollm2", "smollm2-360m", "smollm2-1.7b")}

logger = logging.getLogger(__name__)


def serves(source: str) -> bool:
    """Whether this family can run the checkpoint at `source`."""
    return _is_supported(Checkpoint(source).read(AutoConfig.from_pretrained, lambda _: None))


def _is_supported(config: Any) -> bool:
    """Whether this family's own layers can run the architecture."""
    try:
        check_supported(config)
    except (SetupError, AttributeError, TypeError):
        return False
    if config.model_type == "granitemoehybrid":  # Some have Mamba layers, experts or no rotation.
        is_attention = all("attention" in kind and kind != "linear_attention" for kind in config.layer_types)
        return is_attention and not config.num_local_experts and config.position_embedding_type == "rope"
    unusual = "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"
    return getattr(config, "norm_topk_prob", True) and not any(getattr(config, name, None) for name in unusual)


def memory_needs(spec: ModelSpec) -> MemoryNeeds:
    return _loader(spec, _preferred_options(spec)).memory_needs()


def load(spec: ModelSpec) -> ChatRunner:
    asked, preferred = spec.read_options(ChatOptions), _preferred_options(spec)
    is_trial = preferred != asked and spec.source not in _MEASURED and not spec.random_weights
    runner = _load(spec, preferred, is_trial) or _load(spec, asked, is_trial=False)
    assert runner
    runner.warm_up(capture=spec.device.startswith("cuda"))
    return runner


def _load(spec: ModelSpec, options: ChatOptions, is_trial: bool) -> ChatRunner | None:
    """Loads the model at the options' precision. A trial gives None if the precision costs too much."""
    loader = _loader(spec, options)
    tokenizer = ChatTokenizer.load(loader.checkpoint, loader.config)
    tokens = tokenizer.renderer.encode(PASSAGE, special=False)[: loader.config.max_position_embeddings]
    loader.allocate()

    def convert() -> tuple[DenseParts | None, float]:
        """Reads and quantises the weights. In a trial, also measures the cost, and gives no parts if it is too high."""
        stock = loader.read_weights()
        exact = exact_logits(stock.model, stock.lm_head, tokens) if is_trial else None
        parts = DenseParts.take(stock.model, stock.lm_head, options.precision, tokens)
        if exact is None:
            return parts, 0
        cost = perplexity_cost(parts, kv_shape(loader.config, options.precision, exact.device), tokens, exact)
        return parts if cost <= MAX_PERPLEXITY_COST else None, cost

    parts, cost = loader.converted(convert, is_trial)
    if parts is None:
        logger.warning("int8 would raise the perplexity of %s by %.1f%%, so it is not used.", spec.name, 100 * cost)
        return None
    return ChatRunner(LanguageModel.dense(parts, loader.config, options), tokenizer)


def _preferred_options(spec: ModelSpec) -> ChatOptions:
    """The model's settings, with "auto" on a CPU taken as int8 where that applies."""
    options = spec.read_options(ChatOptions)
    if options.precision == "auto" and spec.device == "cpu" and spec.random_weights != "tiny":
        config = Checkpoint(spec.source, spec.random_weights).read(
            AutoConfig.from_pretrained, partial(random_config, source=spec.source)
        )
        options.precision = "auto" if has_experts(config) else "int8"
    return options


def _loader(spec: ModelSpec, options: ChatOptions) -> ChatLoader:
    loader = ChatLoader(spec, options, AutoModelForCausalLM, partial(random_config, source=spec.source))
    if not _is_supported(loader.config):
        raise SetupError(f'{spec.name} has layers or a rope type that this family lacks. Set family = "general".')
    return loader


def random_config(size: Size, source: str) -> Any:
    if size == "tiny" or source == CATALOGUE["smollm2"].source:
        return LlamaConfig(**SMOLLM2_SIZES[size])
    return AutoConfig.from_pretrained(locate(source, ["config.json"], []), trust_remote_code=False)
