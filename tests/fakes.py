"""Models that cost nothing, behind the real model interface. A real worker loads them: see `FAKES`.

Words in square brackets, anywhere in the text to speak, the last chat message or the transcription prompt, script them:

    [slow]     each step takes 200 ms          [endless]  never finishes
    [raise]    the step raises                 [refuse]   the task is refused with a 400
    [crash]    the worker process exits        [hang]     the step never returns
    [stumble]  a reply's speech fails on reaching this word, but only once

- `fake-speech` makes one `Audio` of `WORD_S` per word and step: a tone at `pitch_hz(word)`. Voices: `ann` and `bob`.
- `fake-ears` hears one word in each second: " w0 w1 ...". A prompt that starts with "say:" gives the text instead.
- `fake-chat` repeats the last message, a word per token. Media read as "<image>". After "[history]" it repeats every
  message as "role: text", and after "[task]" it answers with its task as JSON. It calls a tool when it must, or after
  "[call]"; "[calls]" calls each tool.
"""

import itertools
import os
import re
import time
import zlib

import msgspec
import numpy as np

from gateway.broker import messages as m
from gateway.engine.memory import MemoryNeeds
from gateway.errors import SetupError
from gateway.runners.base import Runner, TaskError

FAKES = """
serve = ["fake-speech", "fake-ears", "fake-chat"]
models.fake-speech = { family = "tests.fakes", task = "speech" }
models.fake-ears = { family = "tests.fakes", task = "transcription" }
models.fake-chat = { family = "tests.fakes", task = "chat" }
"""
WORD_S = 0.2
SLOW_STEP_S = 0.2
RATE = 24_000

_stumbled_seeds = set()


def pitch_hz(word):
    """A multiple of 5 Hz, so that each word is a whole number of cycles."""
    return 200 + 5 * (zlib.crc32(re.sub(r"\W", "", word).lower().encode()) % 400)


class Options(msgspec.Struct, forbid_unknown_fields=True):
    task: str
    max_jobs: int = 16
    step_s: float = 0.0
    batches: bool = True
    weight_bytes: int = 0
    needs_file: str = ""
    """It does not load without this."""
    info: dict = {}
    """Replaces fields of the `ModelInfo`."""


class Slot:
    def __init__(self, script, steps):
        self.script = script
        self.steps = steps


class Fake(Runner):
    def __init__(self, options):
        self._step_s = options.step_s
        self.batches = options.batches
        voices = [m.Voice("ann", "en", "female"), m.Voice("bob", "en", "male")]
        fields = {
            "speech": {"voices": voices, "native_speed": True},
            "transcription": {"languages": {"en": "english", "fr": "french", "de": "german"}},
            "chat": {"media": ["image", "video"]},
        }[options.task]
        fields = {"task": options.task, "max_jobs": options.max_jobs, **msgspec.to_builtins(fields), **options.info}
        self.info = msgspec.convert(fields, m.ModelInfo)

    def prepare(self, task, tenant):
        if isinstance(task, m.Speak):
            slot = Slot(task.text, _speak(task))
        elif isinstance(task, m.Transcribe):
            slot = Slot(task.prompt, _transcribe(task))
        else:
            slot = Slot(_text(task.messages[-1]) if task.messages else "", _chat(task))
        if "[refuse]" in slot.script:
            raise TaskError("The fake model refuses.", "refused", "input")
        return slot

    def step(self, slots):
        scripts = "".join(slot.script for slot in slots)
        if "[crash]" in scripts:
            os._exit(9)
        if "[raise]" in scripts:
            raise RuntimeError("The fake model raises.")
        time.sleep(3600 if "[hang]" in scripts else SLOW_STEP_S if "[slow]" in scripts else self._step_s)
        return {slot: next(slot.steps) for slot in slots}


def _words(text):
    words = text.split()
    return itertools.cycle(words) if "[endless]" in text else words


def _speak(task):
    word_s, count = WORD_S / task.speed, len(task.text.split())
    ends = [word_s * (index + 1) for index in range(count)]
    seconds = np.arange(round(word_s * RATE)) / RATE
    for word in _words(task.text):
        if word == "[stumble]" and task.seed not in _stumbled_seeds:
            _stumbled_seeds.add(task.seed)
            raise RuntimeError("The fake model stumbles.")
        yield [m.Audio((8000 * np.sin(2 * np.pi * pitch_hz(word) * seconds)).astype("<i2").tobytes(), ends)]
        ends = []
    yield [m.Done(input_tokens=count, output_tokens=count)]


def _transcribe(task):
    length_s = len(task.pcm) / 32_000
    heard = " ".join(f"w{index}" for index in range(max(1, round(length_s))))
    texts = [f" {word}" for word in (task.prompt[4:] if task.prompt.startswith("say:") else heard).split()]
    for text in itertools.cycle(texts) if "[endless]" in task.prompt else texts:
        yield [m.Partial(text)] if task.stream else []
    each_s = length_s / max(1, len(texts))
    words = [m.Word(text, index * each_s, (index + 1) * each_s) for index, text in enumerate(texts)]
    segment = m.Segment("".join(texts), 0, length_s, words=words if task.timestamps == "word" else [])
    logprobs = [m.Logprob(text.encode(), -0.1) for text in texts]
    done = m.Done(input_tokens=round(50 * length_s), output_tokens=len(texts))
    yield [m.Transcript(task.language or "en", [segment] if texts else [], logprobs), done]


def _text(message):
    return " ".join(part if isinstance(part, str) else f"<{part.kind}>" for part in message.parts)


def _chat(task):
    text = last = _text(task.messages[-1]) if task.messages else "Hello."
    if "[history]" in last:
        text = " ".join(f"{message.role}: {_text(message)}" for message in task.messages)
    elif "[task]" in last:
        text = msgspec.json.encode(task).decode()
    tokens = ({"text": f" {word}" if index else word} for index, word in enumerate(_words(text)))
    reason = "stop"
    if task.tools and task.tool_choice != "none" and (task.tool_choice == "required" or "[call" in last):
        names = [task.only_tool] if task.only_tool else [tool.name for tool in task.tools]
        tokens, reason = [], "tool_calls"
        for index, name in enumerate(names if "[calls]" in last else names[:1]):
            field = "to" if name == "transfer_call" else "city"
            deltas = [
                m.CallDelta(index, name),
                m.CallDelta(index, None, f'{{"{field}":'),
                m.CallDelta(index, None, '"Oslo"}'),
            ]
            tokens += [{"calls": [delta]} for delta in deltas]
    count, top = 0, task.sampling.top_logprobs
    for count, fields in enumerate(tokens, 1):
        if count > len(task.resume):
            piece = fields.get("text", "").encode()
            logprob = None if top is None else m.Logprob(piece, -0.5, [(piece, -0.5)] * top)
            audio = next(_speak(m.Speak(fields["text"], task.voice))) if task.voice and piece else []
            yield [m.Token(count, logprob=logprob, **fields), *(m.Audio(each.pcm) for each in audio)]
        if count == task.sampling.max_tokens:
            reason = "length"
            break
    yield [m.Done(reason, sum(len(_text(message).split()) for message in task.messages), 0, count)]


def download(spec):
    spec.read_options(Options)


def memory_needs(spec):
    options = spec.read_options(Options)
    return MemoryNeeds(options.weight_bytes, 0, 0, options.max_jobs, options.max_jobs) if options.weight_bytes else None


def load(spec):
    options = spec.read_options(Options)
    if options.needs_file and not os.path.exists(options.needs_file):
        raise SetupError("Its weights are gone.")
    return Fake(options)
