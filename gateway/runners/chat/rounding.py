"""Measures what smaller weights cost a checkpoint, on a short passage, so that its default can be chosen at load."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div, linear

from gateway.engine.pages import BlockTable
from gateway.runners.chat.language_model import LanguageModel

PASSAGE = (
    "The ferry leaves the north pier at 7:45 every morning, except in storms. Tickets cost 12 euros, and children "
    "travel free. When Maria asked why the crossing took longer in winter, the captain explained that the current "
    "runs against the boat.\n\ndef fare(adults, children):\n    return 12 * adults\n\nLe port est fermé le dimanche."
)


@torch.no_grad()
def exact_logits(stock: Any, tokens: list[int]) -> Tensor:
    """In float32, whatever type the weights have. Only one layer at a time is widened."""
    layers, stored_dtype = stock.model.layers, stock.dtype

    def widen(layer: Any, *_: Any) -> None:
        layer.float()

    def narrow(layer: Any, *_: Any) -> None:
        layer.to(stored_dtype)

    hooks = [each.register_forward_pre_hook(widen) for each in layers]
    hooks += [each.register_forward_hook(narrow) for each in layers]
    embeddings = stock.model.embed_tokens(torch.tensor([tokens])).float()
    hidden = stock.model(inputs_embeds=embeddings, use_cache=False).last_hidden_state[0]
    for hook in hooks:
        hook.remove()
    return linear(hidden, stock.lm_head.weight.float())


@torch.inference_mode()
def perplexity_cost(network: LanguageModel, tokens: list[int], exact: Tensor) -> float:
    """The share by which perplexity rises, averaged over all that the exact model might write next at each place.

    That is far less noisy than the perplexity of the passage's own few words.
    """
    row = BlockTable()
    network.pool.reserve(row, len(tokens))
    embeddings = network.embedding[tokens].to(network.dtype)
    logits = network.head(network.decoder.run(embeddings, torch.arange(len(tokens)), {row: len(tokens)}))
    network.pool.free(row)
    return kl_div(logits.log_softmax(1), exact.log_softmax(1), reduction="batchmean", log_target=True).expm1().item()
