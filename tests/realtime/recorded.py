"""A voice that says one recording at once, whatever the text, so that a busy machine leaves no gap in a reply."""

import os
from pathlib import Path

from gateway.broker import messages as m
from tests import fakes


def load(spec):
    runner, pcm = fakes.load(spec), Path(os.environ["RECORDED_REPLY"]).read_bytes()
    runner.prepare = lambda task, tenant: fakes.Slot("", iter([[m.Audio(pcm), m.Done()]]))
    return runner
