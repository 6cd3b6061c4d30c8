"""An instant duplex model that says back each frame it hears. Its words name its voice and role, once."""

from collections import deque

from gateway.broker import messages as m
from gateway.runners.base import Runner, TaskError

SLOTS = 3


class Slot:
    def __init__(self, task):
        self.words = f" {task.voice} as {task.role}"
        self.unheard = deque()


class Echo(Runner):
    def __init__(self):
        self.info = m.ModelInfo("duplex", SLOTS, voices=[m.Voice("ann", "en", "female"), m.Voice("bob", "en", "male")])

    def prepare(self, task, tenant):
        if "[refuse]" in task.role:
            raise TaskError("The fake model refuses.", "refused", "instructions")
        return Slot(task)

    def feed(self, slot, pcm):
        slot.unheard.append(pcm)

    def can_step(self, slot):
        return bool(slot.unheard)

    def step(self, slots):
        return {slot: self._answer(slot, slot.unheard.popleft()) for slot in slots}

    def _answer(self, slot, frame):
        if "[raise]" in slot.words and any(frame):
            raise RuntimeError("The fake model raises.")
        if not any(frame) or not slot.words:
            return [m.Audio(frame)]
        words, slot.words = slot.words, ""
        return [m.Token(0, words), m.Audio(frame)]


def load(spec):
    return Echo()
