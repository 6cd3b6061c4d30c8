"""The Twilio example, against a mock that sends the messages of Twilio's Media Streams documentation."""

import base64
import json
import os
import subprocess
import sys
from contextlib import suppress

from websockets.sync.client import connect

from tests.phone.test_sip import mu_law
from tests.realtime.phone import quiet, voice
from tests.servers import ROOT, free_port, wait_until


def test_the_bridge_answers_and_clears_twilios_buffer_on_barge_in(fake):
    port, sent_ms = free_port(), 0
    env = os.environ | {"OPENAI_BASE_URL": f"{fake.url}/v1", "STREAM_TOKEN": "t", "no_proxy": "127.0.0.1"}

    def dial():
        with suppress(OSError):
            return connect(f"ws://127.0.0.1:{port}/t", proxy=None)

    def say(pcm):
        nonlocal sent_ms
        audio = mu_law(pcm)
        for start in range(0, len(audio), 160):
            payload, sent_ms = base64.b64encode(audio[start : start + 160]).decode(), sent_ms + 20
            media = {"track": "inbound", "chunk": str(sent_ms // 20), "timestamp": str(sent_ms), "payload": payload}
            twilio.send(json.dumps({"event": "media", "media": media, "streamSid": "MZ1"}))

    def until(kind):
        events = [json.loads(twilio.recv(30))]
        while events[-1]["event"] != kind:
            events.append(json.loads(twilio.recv(30)))
        assert {event["streamSid"] for event in events} == {"MZ1"}
        return events

    with subprocess.Popen([sys.executable, ROOT / "examples/twilio_bridge.py", str(port)], env=env) as bridge:
        try:
            with wait_until(dial) as twilio:
                twilio.send(json.dumps({"event": "connected", "protocol": "Call", "version": "1.0.0"}))
                start = {"streamSid": "MZ1", "mediaFormat": {"encoding": "audio/x-mulaw", "sampleRate": 8000}}
                twilio.send(json.dumps({"event": "start", "start": start, "streamSid": "MZ1"}))
                say(voice() + quiet(0.8))
                reply = b"".join(base64.b64decode(event["media"]["payload"]) for event in until("mark")[:-1])
                assert len(reply) % 1600 == 0 and len(reply) >= 3200
                say(voice())
                until("clear")
                twilio.send(json.dumps({"event": "stop", "streamSid": "MZ1"}))
        finally:
            bridge.terminate()
