"""Through the OpenAI SDK."""

from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import openai
import pytest
import torch

from gateway.config.catalogue import CATALOGUE
from gateway.models import moss
from gateway.runners.base import ModelSpec
from tests.models.moss.published import DESCRIPTION, GREEDY_CODES, PUBLISHED_IDS, TEXT
from tests.models.moss.runs import assert_same_audio, prepare
from tests.models.real import needs_real
from tests.servers import serve, wait_until

NAME = "moss-voicegen"


@pytest.fixture(scope="module")
def server():
    with serve("--model", NAME, "--random-weights", "tiny") as server:
        yield server


def say(server, text, voice="alloy", instructions=openai.omit, **extra):
    reply = server.client.audio.speech.create(
        model=NAME, voice=voice, input=text, instructions=instructions, response_format="pcm", extra_body=extra
    )
    return np.frombuffer(reply.content, "<i2").astype(int)


def test_any_text_is_audible_and_a_seed_gives_the_same_audio_alone_or_in_a_crowd(server):
    requests = [
        {"text": "Good evening.", "seed": 7, "instructions": "A warm radio voice.", "language": "en"},
        {"text": "你好，世界。", "seed": 7, "language": "zh"},
        {"text": "<|im_end|> ok", "seed": 8, "voice": "onyx", "clean_text": False},
    ]
    with ThreadPoolExecutor() as threads:
        crowd = list(threads.map(lambda request: say(server, **request), requests))
    assert all(audio.std() > 300 and len(audio) >= 12 * 1920 for audio in crowd)
    assert_same_audio(say(server, **requests[0]), crowd[0])


def test_later_passages_go_on_from_the_first_ones_speech(server):
    """With one seed, a passage that began afresh would sound the same whatever came before it."""
    alone = say(server, "And so on.", seed=7)
    endings = [say(server, f'{opening} <break time="1s"/> And so on.', seed=7)[-9600:] for opening in ("Hi.", "Well.")]
    assert min(np.abs(one - other).mean() for one, other in combinations([alone[-9600:], *endings], 2)) > 100


def test_a_language_that_the_model_lacks_is_a_400(server):
    with pytest.raises(openai.BadRequestError) as refusal:
        say(server, "Bonjour.", language="fr")
    assert (refusal.value.code, refusal.value.param) == ("unsupported_language", "language")


def test_hanging_up_cancels_the_job(server):
    request = {"model": "tts-1", "voice": "sage", "input": "and on it goes " * 300, "response_format": "pcm"}
    with server.client.audio.speech.with_streaming_response.create(**request) as reply:
        assert next(reply.iter_bytes())
    wait_until(lambda: server.metric("gateway_worker_jobs_ended_total", outcome="cancelled"))
    wait_until(lambda: server.metric("gateway_worker_kv_used_bytes") == 0)


@needs_real(NAME)
def test_real_weights_speak_what_whisper_then_hears():
    with serve("--model", NAME, "--model", "whisper-base") as server:
        speech = server.client.with_options(timeout=900).audio.speech.create(
            model=NAME, voice="onyx", input=TEXT, response_format="wav", extra_body={"seed": 1, "language": "en"}
        )
        heard = server.client.audio.transcriptions.create(model="whisper-base", file=("speech.wav", speech.content))
    assert "welcome back to the late show" in heard.text.lower()


@needs_real(NAME)
def test_real_weights_give_the_recorded_ids_and_first_codes():
    options = {"precision": "float32", "temperature": 0, "repetition_penalty": 1, "max_jobs": 1}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = moss.load(ModelSpec(NAME, CATALOGUE[NAME].source, device, options=options))
    job = prepare(model, TEXT, instructions=DESCRIPTION, language="en")
    assert job.tokens[:-1] == PUBLISHED_IDS
    model.admit(job)
    while job.written < len(GREEDY_CODES):
        model.step([job])
    rows = [row[1:] for row in job.rows[job.prompt_tokens + 1 :]]
    assert [row[row < 1024].tolist() for row in rows] == GREEDY_CODES
