from unittest.mock import patch

import torch

from gateway.models import minicpm_v
from gateway.runners.base import ModelSpec
from tests.models.chat_runs import ask
from tests.models.minicpm_v.published import tokenizer
from tests.models.test_smolvlm import image

NO_END = dict.fromkeys(tokenizer().convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"]), -100.0)


def load(folder, device="cpu", **options):
    with patch("gc.collect"):  # It takes longer than the rest of loading.
        return minicpm_v.load(ModelSpec("minicpm-v", str(folder), device, None, {"precision": "float32"} | options))


def with_logits(model):
    """From now on, each job gains `logits`: a row for each token that it chooses."""
    compute = model.network.logits

    def logits(counts):
        rows = compute(counts)
        for index, job in enumerate(job for job, count in counts.items() if count == job.pending):
            vars(job).setdefault("logits", []).append(rows[index].float().cpu())
        return rows

    model.network.logits = logits
    return model


def assert_same_logits(outcomes, expected, tolerance=1e-3):
    for one, other in zip(outcomes, expected, strict=True):
        assert one.ids == other.ids
        torch.testing.assert_close(torch.stack(one.job.logits), torch.stack(other.job.logits), atol=tolerance, rtol=0)


def crowd(max_tokens=10):
    """Prompts on both sides of the delta rule's chunk of 64 tokens, two of them the same."""
    prompts = [["Hi"], ["word " * 30], [image(0), "What?"], ["ab" * 20], ["Hi"], ["Why not?"]]
    return [ask(*parts, max_tokens=max_tokens, logit_bias=NO_END) for parts in prompts]
