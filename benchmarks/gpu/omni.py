"""The rows of Qwen3-Omni."""

import base64
from statistics import mean
from typing import Any

import torch
from transformers import Qwen3OmniMoeForConditionalGeneration

from benchmarks.gpu.clients import ask, measure, numbers
from benchmarks.gpu.trial import REPEATS, Trial, places_for, seconds
from benchmarks.gpu.vision import second_questions
from benchmarks.harness import FIRST_AUDIO, median
from gateway.cli.bench.load import Result
from gateway.models.qwen3_omni.config import random_config
from gateway.models.qwen3_omni.speech import FIXED_PACE
from tests.models.qwen3_omni.reference import Inputs
from tests.models.qwen3_omni.runs import random_stock, sound, spoken

QUESTION_S = 5
FRAME_S = 0.08


def new_question() -> list[dict[str, Any]]:
    data = base64.b64encode(sound(QUESTION_S, next(numbers)).data).decode()
    return [{"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}]


def sparse_bytes(trial: Trial, body: Any, rows: int) -> float:
    """Of the experts, only those that some row chooses, if the choices are even."""
    experts = trial.weight_bytes(*(layer.mlp.experts for layer in body.layers))
    unchosen = (1 - body.config.num_experts_per_tok / body.config.num_experts) ** rows
    return trial.weight_bytes(body.layers) - unchosen * experts


def qwen3_omni(trial: Trial) -> None:
    config, clients, tokens = random_config(trial.spec.random_weights), trial.scaled(32, 4), trial.scaled(40, 4)
    with torch.device("meta"):
        parts = Qwen3OmniMoeForConditionalGeneration(config)
    predictor, pace = parts.talker.code_predictor, FIXED_PACE.frames_per_token

    def token_bytes(rows: int) -> float:
        return sparse_bytes(trial, parts.thinker.model.language_model, rows) + trial.weight_bytes(parts.thinker.lm_head)

    def frame_bytes(rows: int) -> float:
        passes = [predictor.model.layers] * len(predictor.lm_head)
        return sparse_bytes(trial, parts.talker.model, rows) + trial.weight_bytes(*passes, parts.code2wav)

    def least_factor(rows: int) -> str:
        return f"factor {trial.reading_s(token_bytes(rows) / pace + frame_bytes(rows)) / FRAME_S:.3f}"

    with trial.server(max_jobs=places_for(clients)) as server:

        def talk(clients: int, requests: int) -> Result:
            probe = ask(trial, (new_question() for _ in range(requests)), tokens, aloud=True)
            return measure(trial, server, probe, clients, requests)

        talk(1, 1)
        alone = talk(1, REPEATS)
        factor = median(alone, "real-time factor")
        result = f"{median(alone, FIRST_AUDIO):.0f} ms; factor {factor:.3f}"
        row = trial.add("One spoken question", "First audio 80 ms", result, least_factor(1))

        talk(clients, clients)
        crowd = talk(clients, clients)
        first_ms = mean(crowd.measures[FIRST_AUDIO])
        result = f"{crowd.underruns} underruns; {first_ms:.0f} ms; {trial.memory_gb(server):.1f} GB"
        trial.add(f"{clients} at once", "No underrun; first audio 120 ms; 80 GB", result, least_factor(clients))
        second_questions(trial, server, token_bytes(1))

    stock = random_stock(config, trial.device, trial.dtype)
    inputs = Inputs(spoken(sound(QUESTION_S))).tensors()
    inputs = {name: each.to(trial.device) if torch.is_tensor(each) else each for name, each in inputs.items()}
    inputs["input_features"] = inputs["input_features"].to(trial.dtype)

    def generate(tokens: int) -> None:
        steps = tokens * pace + 1
        limits = {"thinker_max_new_tokens": tokens, "talker_max_new_tokens": steps, "talker_min_new_tokens": steps}
        stock.generate(**inputs, **limits, thinker_eos_token_id=None)[1].cpu()

    generate(2)
    stock_factor = seconds(lambda: generate(tokens)) / (tokens * pace * FRAME_S)
    trial.compare(row, f"factor {stock_factor:.2f}; the gateway is {stock_factor / factor:.1f} times as fast")
