"""Replays the HTTP requests that were recorded from real clients."""

import json

import pytest

from tests.api.calls import events, refusal
from tests.media import samples
from tests.servers import ROOT

FOLDER = ROOT.parent / "shared/data/client-openers"


def recorded():
    """Creating voices and the realtime routes have tests of their own."""
    found = [
        pytest.param(request, id=f"{file.stem}:{request['path']}")
        for file in sorted(FOLDER.glob("*.json"))
        for scenario in json.loads(file.read_text())["scenarios"].values()
        for request in scenario
        if request["kind"] == "http"
        and not request["path"].startswith("/v1/realtime")
        and (request["method"], request["path"]) != ("POST", "/v1/audio/voices")
    ]
    return found or [pytest.param(None, marks=pytest.mark.skip(reason="needs ../shared/data/client-openers"))]


@pytest.mark.parametrize("sent", recorded())
def test_a_recorded_request_is_answered(fake, sent):
    sound = samples.recording(samples.speech("Hello there, my friend."))
    parts = [
        (name, (None, value) if isinstance(value, str) else (value["filename"], sound, value.get("content_type")))
        for name, value in sent.get("form", [])
    ]
    headers = {name: value for name, value in sent["headers"].items() if name != "transfer-encoding"}
    body = sent.get("json")
    reply = fake.http.request(sent["method"], sent["path"], headers=headers, json=body, files=parts or None)

    options = body or dict(sent.get("form", []))
    if sent["path"] == "/v1/":
        # LiveKit only warms its connection with this. The path takes its Responses WebSocket.
        assert refusal(reply, 405)
    elif options.get("voice") == {"id": "voice_1"}:
        assert refusal(reply)["code"] == "voice_not_found"
    elif options.get("stream") or options.get("stream_format") == "sse":
        assert {"error" in event for event in events(reply)} == {False}
    else:
        assert reply.status_code == 200, reply.text
        assert reply.content
