"""Reads a short passage with a checkpoint's own weights, to fit smaller ones to it and to measure what they cost."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div, linear

from gateway.engine.backbones import Multipliers
from gateway.engine.decoder import Backbone, PagedDecoder
from gateway.engine.pages import PAGE_TOKENS, BlockTable, KVPool, KVShape

PASSAGE = (
    "The ferry leaves the north pier at 7:45 every morning, except in storms. Tickets cost 12 euros, and children "
    "travel free. When Maria asked why the crossing took longer in winter, the captain explained that the current "
    "runs against the boat.\n\ndef fare(adults, children):\n    return 12 * adults\n\nLe port est fermé le dimanche."
)


@torch.no_grad()
def exact_logits(model: Any, head: nn.Linear, tokens: list[int]) -> Tensor:
    """The passage's logits from the unquantised weights, in float32."""
    return linear(_exact_hidden(model, tokens), head.weight.float()) * Multipliers.of(model.config).logits


def input_power(model: Any, tokens: list[int]) -> dict[nn.Module, Tensor]:
    """For each linear layer, the mean square of each of its inputs."""
    power = {}

    def measure(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        """A forward hook that notes the mean square of each of the layer's inputs."""
        power[layer] = inputs[0][0].square().mean(0)

    hooks = [each.register_forward_pre_hook(measure) for each in model.modules() if isinstance(each, nn.Linear)]
    _exact_hidden(model, tokens)
    for hook in hooks:
        hook.remove()
    return power


@torch.no_grad()
def _exact_hidden(model: Any, tokens: list[int]) -> Tensor:
    """The passage's hidden states in float32, whatever type the weights have. Only one layer at a time is widened."""
    layers, stored_dtype = model.layers, model.embed_tokens.weight.dtype

    def widen(layer: Any, *_: Any) -> None:
        """A hook that puts a layer in float32 before it runs."""
        layer.float()

    def narrow(layer: Any, *_: Any) -> None:
        """A hook that puts a layer back in its stored type after it has run."""
        layer.to(stored_dtype)

    hooks = [each.register_forward_pre_hook(widen) for each in layers]
    hooks += [each.register_forward_hook(narrow) for each in layers]
    embeddings = model.embed_tokens(torch.tensor([tokens])).float()
    hidden: Tensor = model(inputs_embeds=embeddings, use_cache=False).last_hidden_state[0]
    for hook in hooks:
        hook.remove()
    return hidden


@torch.inference_mode()
def perplexity_cost(
    parts: tuple[Tensor, Backbone, nn.Module], shape: KVShape, tokens: list[int], exact: Tensor
) -> float:
    """The share by which perplexity rises, averaged over all that the exact model might write next at each position.

    That is far less noisy than the perplexity of the passage's own few words.
    """
    (embedding, backbone, head), row = parts, BlockTable()
    pool = KVPool(shape, (len(tokens) + PAGE_TOKENS) * shape.token_bytes, embedding.device)
    pool.reserve(row, len(tokens))
    decoder = PagedDecoder(backbone, pool)
    logits = head(decoder.run(embedding[tokens].float(), torch.arange(len(tokens)), {row: len(tokens)}))
    return kl_div(logits.log_softmax(1), exact.log_softmax(1), reduction="batchmean", log_target=True).expm1().item()
