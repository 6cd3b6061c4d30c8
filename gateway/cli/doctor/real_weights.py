"""Loads each model's real weights and asks it something whose answer is known. Piper and Whisper play the user."""

import hashlib
import io
import logging
import re
import time
import wave
from collections.abc import Iterator
from functools import cache
from typing import Any

import soxr
from PIL import Image

from gateway.broker import messages
from gateway.broker.messages import Audio, Chat, Done, Event, Failed, Media, Message, Sampling, Speak, Task
from gateway.cli.doctor.machine import Finding
from gateway.cli.doctor.steps import RunningJobs, usual_task
from gateway.cli.selection import Selection
from gateway.config import Config
from gateway.config.catalogue import STARTER
from gateway.engine.fallbacks import FALLBACKS
from gateway.engine.memory import free_bytes
from gateway.errors import SetupError
from gateway.media.pcm import OUTPUT_RATE, from_pcm16, to_pcm16
from gateway.runners.base import Runner
from gateway.workers.device import Device
from gateway.workers.loader import ModelLoader
from gateway.workers.plan import make_plan

_SENTENCE, _KEY_WORDS = "The weather is lovely this morning.", ("weather", "lovely", "morning")
_QUESTION, _ANSWER = "What is the capital of France?", ("paris",)
_TRANSCRIBED_RATE = 16_000
_MAX_REPLY_TOKENS, _MAX_REPLY_FRAMES = 40, 125

Result = tuple[str, str, tuple[str, ...]]
"""What was tried, the text that came of it, and the words that the text must have."""


def check_models(selection: Selection) -> Iterator[Finding]:
    """Loads and tries each selected model, and reports the fast paths that gave way."""
    for device, loaders in selection.workers:
        plan = make_plan(loaders, Device(device).name, free_bytes(device), None)
        for loader in loaders:
            if loader.is_remote:
                yield Finding("note", "Weights", f"{loader.name} runs on another server, so it was not tried.")
            else:
                yield from _check_model(plan.apply(loader), device)
    for path in sorted(FALLBACKS):
        yield Finding("note", "Speed", f"The plain path replaced {path}. The log above says why.")


def _check_model(loader: ModelLoader, device: str) -> Iterator[Finding]:
    """Loads one model, checks its answers, and times its step."""
    started = time.monotonic()
    try:
        runner = loader.load(device, None)
        yield Finding("ok", "Weights", f"{loader.name} loaded on {device} in {time.monotonic() - started:.1f} s.")
        for trial, text, wanted in _trials(runner):
            if lacking := [word for word in wanted if word not in re.findall(r"\w+", text.lower())]:
                remedy = 'Try precision = "float32", and paste this report into an issue.'
                yield Finding("FAIL", "Weights", f"{trial}: {text.strip()!r}, which lacks {lacking[0]!r}. {remedy}")
            else:
                yield Finding("ok", "Weights", f"{trial}: {text.strip()!r}")
        yield Finding("ok", "Speed", f"A step of one job of {loader.name} takes {_step_time(runner, device)}.")
    except SetupError as error:
        yield Finding("FAIL", "Weights", f"{loader.name}: {error}")
    except Exception as error:
        logging.getLogger(__name__).exception("%s failed.", loader.name)
        yield Finding("FAIL", "Weights", f"{loader.name} failed with {error!r}. Paste this report into an issue.")


def _step_time(runner: Runner[Any], device: str) -> str:
    """Words for how long a step takes and, on a GPU, for the least that reading its weights would take."""
    with RunningJobs(runner, [runner.prepare(usual_task(runner.info), "")]) as jobs:
        taken = f"{1000 * jobs.step_s():.1f} ms"
    if device == "cpu":
        return taken
    from gateway.engine.floor import bytes_per_s

    with RunningJobs(runner, [runner.prepare(usual_task(runner.info), "")]) as jobs:
        return f"{taken}, against {1000 * jobs.step_bytes() / bytes_per_s(device):.1f} ms to read its weights and state"


def _trials(runner: Runner[Any]) -> Iterator[Result]:
    """Gives the model the tasks with known answers that suit its kind."""
    info = runner.info
    voice = info.voices[0].name if info.voices else ""
    if info.task == "speech":
        yield "Its speech, transcribed", _transcribe(_say(_SENTENCE, runner)), _KEY_WORDS
    elif info.task == "transcription":
        yield "A spoken sentence", _transcribe(_say(_SENTENCE), runner), _KEY_WORDS
    elif info.task == "duplex":
        role = "You are a helpful teacher. Answer questions briefly."
        task = messages.Converse(role, voice, recording=_spoken_question(), max_reply_frames=_MAX_REPLY_FRAMES)
        yield from _reply("A spoken question", _run(runner, task), _ANSWER)
    else:
        yield from _reply("A question", _ask(runner, _QUESTION), _ANSWER)
        if "image" in info.media:
            Image.new("RGB", (256, 256), "red").save(picture := io.BytesIO(), "PNG")
            events = _ask(runner, _media("image", picture.getvalue()), "What colour is this picture?")
            yield from _reply("A red picture", events, ("red",))
        if "audio" in info.media:
            yield from _reply("A spoken question", _ask(runner, _spoken_question(), voice=voice or None), _ANSWER)


def _reply(trial: str, events: list[Event], wanted: tuple[str, ...]) -> Iterator[Result]:
    """The results of one reply: its text and, if it was spoken, that speech transcribed."""
    yield trial, "".join(event.text for event in events if isinstance(event, messages.Token)), wanted
    if pcm := _sound(events):
        yield "Its speech, transcribed", _transcribe(pcm), wanted


def _run(runner: Runner[Any], task: Task) -> list[Event]:
    """Runs one task on a runner to its end, and returns its events."""
    job = runner.prepare(task, "")
    runner.admit(job)
    events: list[Event] = []
    while not events or not isinstance(events[-1], Done | Failed):
        events += runner.step([job]).get(job, []) if runner.can_step(job) else []
    runner.release(job)
    if isinstance(events[-1], Failed):
        raise RuntimeError(events[-1].message)
    return events


def _ask(runner: Runner[Any], *parts: str | Media, voice: str | None = None) -> list[Event]:
    return _run(runner, Chat([Message("user", list(parts))], Sampling(_MAX_REPLY_TOKENS, temperature=0), voice=voice))


def _say(text: str, speaker: Runner[Any] | None = None) -> bytes:
    speaker = speaker or _starter_model("speech")
    return _sound(_run(speaker, Speak(text, speaker.info.voices[0].name)))


def _transcribe(pcm: bytes, transcriber: Runner[Any] | None = None) -> str:
    samples = soxr.resample(from_pcm16(pcm), OUTPUT_RATE, _TRANSCRIBED_RATE)[: 30 * _TRANSCRIBED_RATE]
    events = _run(transcriber or _starter_model("transcriber"), messages.Transcribe(to_pcm16(samples)))
    return "".join(part.text for event in events if isinstance(event, messages.Transcript) for part in event.segments)


def _sound(events: list[Event]) -> bytes:
    return b"".join(event.pcm for event in events if isinstance(event, Audio))


def _spoken_question() -> Media:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, OUTPUT_RATE, 0, "NONE", ""))
        writer.writeframes(_say(_QUESTION))
    return _media("audio", file.getvalue())


def _media(kind: Any, data: bytes) -> Media:
    return Media(kind, hashlib.sha256(data).hexdigest(), data)


@cache
def _starter_model(part: str) -> Runner[Any]:
    """The starter set's speech model or transcriber, which plays the user."""
    return ModelLoader.of(STARTER[part], Config()).load("cpu", None)
