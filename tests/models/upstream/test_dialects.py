"""What particular servers need to be sent."""

import re
import tomllib

import msgspec
import pytest
from aiohttp import test_utils, web

from gateway.broker.messages import Chat, Message, Transcribe
from gateway.models.upstream.audio import transcribe
from gateway.models.upstream.client import Client
from gateway.models.upstream.options import Options
from gateway.models.upstream.request import request_body
from tests.servers import ROOT


def test_the_shipped_ollama_example_thinks_only_when_it_is_asked_to():
    example = (ROOT / "deploy/gateway.toml").read_text().partition('family = "upstream"')[2]
    options = msgspec.convert(tomllib.loads(re.sub(r"(?m)^# ", "", example)), Options)
    bodies = [request_body(Chat([Message("user", ["Hi"])], think=think), "qwen3", options) for think in (False, True)]
    assert [body["reasoning_effort"] for body in bodies] == ["none", "medium"]


@pytest.mark.anyio
async def test_gpt_transcribe_is_sent_languages_and_never_asked_for_times():
    forms, events = [], []

    async def answer(request):
        forms.append({name: value for name, value in (await request.post()).items() if name != "file"})
        return web.json_response({"text": "Bonjour.", "languages": [{"code": "fr"}]})

    app = web.Application()
    app.router.add_post("/audio/transcriptions", answer)
    async with test_utils.TestServer(app, host="127.0.0.1") as server:
        client = Client("ears", Options(str(server.make_url("/"))))
        for task in (Transcribe(bytes(32_000), "fr"), Transcribe(bytes(32_000), timestamps="word")):
            await transcribe(client, task, "gpt-transcribe", {"fr": "french"}, events.extend)
        await client._session.close()
    plain = {"model": "gpt-transcribe", "response_format": "json"}
    assert forms == [plain | {"languages[]": "fr"}, plain]
    assert [(each.language, each.segments[0].text, each.segments[0].end_s) for each in events] == [
        ("fr", " Bonjour.", 1)
    ] * 2
