"""Runs one of `apps/` and talks to it. The app's standard input is its microphone: 24 kHz mono 16-bit PCM.

It prints one JSON list a line:

    ["ready", null]    it is listening          ["heard", text]        the caller's transcript
    ["audio", base64]  sound for the speaker    ["said", text]         a reply has ended
    ["tool", city]     its tool was run         ["interrupted", null]  it stopped its playback
    ["error", text]    its library complained
"""

import base64
import json
import os
import queue
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.realtime.phone import quiet, voice
from tests.web.browsing import STAY_ON_LOOPBACK

HERE = Path(__file__).parent
PATIENCE_S = 120
_FRAME_S = 0.02
_SILENCE = quiet(_FRAME_S)
_OFFLINE = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "OTEL_SDK_DISABLED": "true", "ORT_DISABLE_TELEMETRY": "1"}


class Caller:
    def __init__(self, process):
        self._process = process
        self._frames = queue.SimpleQueue()
        self._lines = queue.SimpleQueue()
        self._reports = []
        threading.Thread(target=self._listen, daemon=True).start()
        self.until("ready")
        self._reports.clear()  # Some apps greet first.
        threading.Thread(target=self._speak, daemon=True).start()

    def say(self, text):
        pcm = quiet(0.3) + voice(text) + quiet(0.3)
        for start in range(0, len(pcm), len(_SILENCE)):
            self._frames.put(pcm[start : start + len(_SILENCE)].ljust(len(_SILENCE), b"\0"))

    def close_microphone(self):
        """Once all has been said. This ends a call, or the recording for an app that takes one."""
        self._frames.put(None)

    def until(self, kind, wanted=lambda value: True):
        deadline = time.monotonic() + PATIENCE_S
        while True:
            report = self._next(deadline)
            assert report, f"The app ended before it reported {kind!r}"
            if report[0] == kind and wanted(report[1]):
                return report[1]

    def hang_up(self):
        self.close_microphone()
        deadline = time.monotonic() + PATIENCE_S
        while self._next(deadline):
            pass
        assert self._process.wait(PATIENCE_S) == 0

    def reported(self, kind):
        return [value for each, value in self._reports if each == kind]

    def audio(self):
        return b"".join(map(base64.b64decode, self.reported("audio")))

    def _next(self, deadline):
        assert time.monotonic() < deadline
        if line := self._lines.get(timeout=PATIENCE_S):
            self._reports.append(report := json.loads(line))
            if report[0] != "audio":
                print(report, file=sys.stderr)
            assert report[0] != "error", report[1]
            return report
        return None

    def _listen(self):
        for line in self._process.stdout:
            self._lines.put(line)
        self._lines.put(None)

    def _speak(self):
        due = time.monotonic()
        with suppress(BrokenPipeError), self._process.stdin as microphone:
            while frame := _SILENCE if self._frames.empty() else self._frames.get():
                microphone.write(frame)
                microphone.flush()
                due += _FRAME_S
                time.sleep(max(0, due - time.monotonic()))


@contextmanager
def call(server, app, *flags):
    """`app` is a client and one of its modes, such as "pipecat-realtime"."""
    client, mode = app.rsplit("-", 1)
    if client.endswith("-js"):
        command = ["node", HERE / f"apps/{client}.mjs"]
    else:
        # Playwright is in the server's environment, and the Live API in the `openai` SDK's.
        venv = "openai" if client == "live" else client
        command = [
            sys.executable if client == "chromium" else HERE / f".venv/{venv}/bin/python",
            HERE / f"apps/{client}_app.py",
        ]
    # Nothing else is inherited, so that no key or proxy of the developer's is used.
    environment = {"PATH": os.environ["PATH"], "OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "unused"}
    environment["CHROMIUM_FLAGS_FOR_TESTS"] = "\n".join(STAY_ON_LOOPBACK)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([*command, mode, *flags], env=environment | _OFFLINE, **pipes)
    try:
        caller = Caller(process)
        yield caller
        caller.hang_up()
    finally:
        process.kill()
        process.wait()
