"""What each precision of a chat model costs in perplexity, beside stock transformers in float32.

    python -m benchmarks.perplexity [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--precision auto] [--device cpu]

The text is the start of Python's own help topics. `gpu-int8` and `gpu-int4` round the weights as a GPU does,
on any device. `--gguf FILE` adds llama.cpp's weights, in float32 arithmetic, and needs `pip install gguf accelerate`.
Exits with 1 if `int4` costs more than 10%, or another precision more than 3%.
"""

import argparse
import math
import os
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # As in a worker. It is read when torch is imported.

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from gateway.config.catalogue import CATALOGUE
from gateway.engine.batcher import Batcher
from gateway.engine.hub import locate
from gateway.engine.quantization import decoder_rules
from gateway.models import causal_lm
from gateway.runners.base import ModelSpec
from gateway.runners.chat.runner import ChatRunner
from tests.models.chat_runs import ask

PASSAGE_TOKENS = 256
MAX_COST, MAX_INT4_COST = 0.03, 0.1


def load(source: str, device: str, precision: str) -> ChatRunner:
    options = {"precision": precision, "context_tokens": PASSAGE_TOKENS, "prefill_tokens": PASSAGE_TOKENS}
    if not precision.startswith("gpu-"):
        return causal_lm.load(ModelSpec("chat", source, device, options=options))
    with patch("gateway.runners.chat.loading.layer_rules", lambda _, __, layers: decoder_rules(precision[4:], layers)):
        return load(source, device, "float32")


def our_loss(model: ChatRunner, passage: list[int]) -> float:
    """Reads the passage in the chunks that a prompt is read in."""
    network, job = model.network, model.prepare(ask(""), "")
    batcher = Batcher(network.pool, network.limits.prefill_tokens)
    job.tokens = passage[:-1]
    batcher.admit(job)
    logits = []
    while job.pending:
        counts = batcher.schedule([job])
        logits.append(network.head(network.hidden(counts)))
        job.length += counts[job]
    batcher.release(job)
    return cross_entropy(torch.cat(logits).float().cpu(), torch.tensor(passage[1:])).item()


def stock_perplexity(folder: Path, passages: list[list[int]], **settings: str) -> float:
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **settings)
    return math.exp(sum(stock(ids, labels=ids).loss.item() for ids in torch.tensor(passages).split(1)) / len(passages))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=CATALOGUE["smollm2"].source)
    parser.add_argument("--precision", nargs="+", default=["auto"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--gguf", type=Path)
    arguments = parser.parse_args()
    logging.disable_progress_bar()

    folder = locate(arguments.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [tokenizer.encode(topics[name][: 16 * PASSAGE_TOKENS]) for name in sorted(topics)]
    passages = [ids[:PASSAGE_TOKENS] for ids in texts if len(ids) >= PASSAGE_TOKENS][: arguments.passages]
    baseline = stock_perplexity(folder, passages)
    print(f"{len(passages)} passages of {PASSAGE_TOKENS} tokens\n{'transformers, float32':24}{baseline:8.3f}")
    if gguf := arguments.gguf:
        perplexity = stock_perplexity(gguf.parent, passages, gguf_file=gguf.name)
        print(f"{gguf.name:24}{perplexity:8.3f}{perplexity / baseline - 1:+9.2%}", flush=True)

    costs = {}
    for precision in arguments.precision:
        model = load(arguments.model, arguments.device, precision)
        perplexity = math.exp(sum(our_loss(model, passage) for passage in passages) / len(passages))
        costs[precision] = perplexity / baseline - 1
        print(f"{precision:24}{perplexity:8.3f}{costs[precision]:+9.2%}", flush=True)
        del model
    raise SystemExit(any(cost > (MAX_INT4_COST if name.endswith("int4") else MAX_COST) for name, cost in costs.items()))


if __name__ == "__main__":
    main()
