"""The rows of MiniCPM-V and SmolVLM. Times include sending and decoding the files."""

import io
import statistics
from typing import Any

import torch
from PIL import Image
from transformers import MiniCPMV4_6ForConditionalGeneration, MiniCPMV4_6ImageProcessorPil

from benchmarks.gpu.clients import ask, measure, numbers
from benchmarks.gpu.trial import REPEATS, Trial, places_for, seconds
from gateway.engine.loader import Checkpoint, empty_model
from gateway.models.minicpm_v.config import random_config
from tests.media.samples import data_url, picture, video
from tests.models.test_smolvlm import speckles
from tests.servers import Server

QUESTIONS = "What is shown here?", "Which colours are there?"
SIZE = 640, 480


def new_picture() -> bytes:
    return picture(speckles(next(numbers), *SIZE), "JPEG")


def question(kind: str, data: bytes, text: str = QUESTIONS[0]) -> list[dict[str, Any]]:
    return [{"type": f"{kind}_url", f"{kind}_url": {"url": data_url(data)}}, {"type": "text", "text": text}]


def second_questions(trial: Trial, server: Server, token_bytes: float | None) -> None:
    """`token_bytes` is the least that the model reads to make one token."""
    length_s = trial.scaled(8, 2)

    def new_video() -> bytes:
        return video([speckles(next(numbers), *SIZE) for _ in range(length_s)], fps=1)

    for subject, kind, new in [("picture", "image", new_picture), (f"{length_s} s video", "video", new_video)]:
        files = [new() for _ in range(1 + REPEATS)]
        probe = ask(trial, (question(kind, data, text) for data in files for text in QUESTIONS), tokens=1)
        # The first file warms up.
        times_ms = measure(trial, server, probe, requests=2 * len(files)).measures["first token, ms"][2:]
        first_ms, second_ms = statistics.median(times_ms[::2]), statistics.median(times_ms[1::2])
        result = f"{first_ms / second_ms:.1f} times: {second_ms:.0f} ms against {first_ms:.0f}"
        floor = f"{1000 * trial.reading_s(token_bytes):.1f} ms" if token_bytes else ""
        trial.add(f"Second question on a {subject}", "First token 5 times sooner", result, floor)


def smolvlm(trial: Trial) -> None:
    with trial.server() as server:
        second_questions(trial, server, None)


def minicpm_v(trial: Trial) -> None:
    config, clients, tokens = random_config(trial.spec.random_weights), trial.scaled(32, 4), trial.scaled(128, 8)
    with torch.device("meta"):
        parts = MiniCPMV4_6ForConditionalGeneration(config)
    text = config.text_config
    weights = trial.weight_bytes(parts.model.language_model.layers, parts.lm_head)
    matrices = text.layer_types.count("linear_attention") * text.linear_num_value_heads
    state = matrices * text.linear_key_head_dim * text.linear_value_head_dim * torch.float32.itemsize

    with trial.server(max_jobs=places_for(clients)) as server:
        for requests in (clients, REPEATS * clients):  # The first round warms up.
            probe = ask(trial, (question("image", new_picture()) for _ in range(requests)), tokens)
            # Counted by tokens, in case a reply ends early.
            rate = measure(trial, server, probe, clients, requests).per_second["tokens"] / tokens
        floor = f"{clients / trial.reading_s(tokens * (weights + clients * state)):.0f} a second"
        subject = f"{clients} at once: a picture, {tokens} tokens out"
        row = trial.add(subject, "15 times transformers", f"{rate:.2f} requests a second", floor)
        second_questions(trial, server, weights)

    stock = empty_model(MiniCPMV4_6ForConditionalGeneration, config)
    Checkpoint("", trial.spec.random_weights).load(stock, trial.device, trial.dtype)
    processor = MiniCPMV4_6ImageProcessorPil()

    def generate(data: bytes) -> None:
        inputs = processor(Image.open(io.BytesIO(data)), return_tensors="pt")
        pixels = {name: inputs[name].to(trial.device) for name in processor.model_input_names}
        # Sixteen patches make a token.
        features = int(inputs["target_sizes"].prod(1).sum()) // 16
        ids = torch.tensor([[config.image_token_id] * features + list(QUESTIONS[0].encode())], device=trial.device)
        stock.generate(ids, **pixels, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False).cpu()

    data = new_picture()
    generate(data)
    stock_s = statistics.median(seconds(lambda: generate(data)) for _ in range(REPEATS))
    trial.compare(row, f"{1 / stock_s:.2f} in turn; the gateway is {rate * stock_s:.1f} times as fast")
