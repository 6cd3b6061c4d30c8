"""What all routes share: keys, names, the envelope, the limits on bodies, and the server's account of itself."""

import json

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.broker.memory import MemoryBroker
from gateway.config import Config, complete
from gateway.errors import ApiError
from gateway.http.app import App
from gateway.pipelines.context import Services
from gateway.routes import ROUTES
from gateway.wire import decoding
from tests.api.calls import CHAT, RESPONSES, SPEECH, TRANSCRIPTIONS, answer, pcm_of, refusal, send_raw, user
from tests.fakes import FAKES
from tests.realtime.phone import dial
from tests.servers import launch, serve, wait_until

POSTS = [SPEECH, TRANSCRIPTIONS, "/v1/audio/translations", CHAT, RESPONSES]
JSON = {"content-type": "application/json"}


@pytest.mark.parametrize("path", [*POSTS, "/v1/models", "/v1/models/assistant"])
@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer third", "first"])
def test_a_missing_or_wrong_key_is_a_401(strict, path, authorization):
    reply = strict.http.request("POST" if path in POSTS else "GET", path, headers={"authorization": authorization})
    assert refusal(reply, 401)["code"] == "invalid_api_key"


@pytest.mark.parametrize("path", ["/health", "/ready", "/metrics", "/v1/audio/voices", "/v1/audio/models"])
def test_probes_and_pickers_need_no_key(strict, path):
    reply = strict.http.get(path, headers={"authorization": ""})
    assert reply.status_code == 200
    assert reply.headers["x-request-id"]


def test_the_router_answers_in_the_envelope(fake):
    assert refusal(fake.http.get("/v1/nothing"), 404)["code"] == "unknown_url"
    reply = fake.http.get(SPEECH)
    assert refusal(reply, 405)["code"] == "method_not_allowed"
    assert "POST" in reply.headers["allow"]


@pytest.mark.anyio
@pytest.mark.parametrize(("method", "path"), [("POST", SPEECH), ("GET", "/v1/models")])
async def test_a_bug_is_a_500_whose_details_stay_in_the_log(method, path, monkeypatch, caplog):
    monkeypatch.delenv("GATEWAY_API_KEYS", raising=False)
    services = Services(complete(Config()), MemoryBroker())
    monkeypatch.setattr(services.registry, "models", lambda: 1 / 0)
    transport = httpx.ASGITransport(App(services, ROUTES))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        reply = await client.request(method, path, json={"input": "Hi."})
    assert reply.headers["x-request-id"] in refusal(reply, 500)["message"]
    assert ("division" in reply.text, "division" in caplog.text) == (False, True)


def test_models_are_listed_with_their_task_and_whether_their_weights_are_random(strict):
    models = {model.id: model for model in strict.client.models.list()}
    assert [name for name, model in models.items() if model.random_weights] == ["text-only"]
    assert (models["fake-ears"].task, models["assistant"].parts["speech"]) == ("transcription", "fake-speech")
    assert all(model.ready for model in models.values())
    assert strict.client.models.retrieve("org/fake-eyes") == models["org/fake-eyes"]
    assert strict.client.models.retrieve("Narrator") == models["fake-speech"]
    assert strict.client.models.retrieve("tts-1") == models["fake-speech"]
    assert strict.client.models.retrieve("whisper-1") == models["fake-ears"]
    assert strict.client.models.retrieve("gpt-4.1") == models["assistant"]


def test_an_unknown_model_is_a_404_that_lists_what_is_served(fake):
    with pytest.raises(openai.NotFoundError, match="fake-speech, fake-ears") as caught:
        answer(fake, user("Hi."), "llama\r\nx-injected: 1")
    assert caught.value.code == "model_not_found"
    assert "x-gateway-model" not in caught.value.response.headers
    assert "llama" not in fake.http.get("/metrics").text


def test_open_webui_finds_speech_models_and_voices(fake):
    assert [model["id"] for model in fake.http.get("/v1/audio/models").json()["models"]] == ["fake-speech"]
    voices = fake.http.get("/v1/audio/voices").json()["voices"]
    assert [voice["id"] for voice in voices[:2]] == ["ann", "bob"]
    assert len(voices) == 2 + 13
    assert all(pcm_of(fake, "Hi.", voice=voice["id"]) for voice in voices)


def test_requests_are_counted_by_outcome(fake):
    def counts():
        labels = {"model": "fake-speech", "endpoint": "speech"}
        return [fake.metric("gateway_requests_total", **labels, outcome=name) for name in ("ok", "invalid", "error")]

    before = counts()
    for text in ("Hi.", "Hi.", "", "[raise]"):
        fake.http.post(SPEECH, json={"input": text})
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [2, 1, 1]
    assert fake.metric("gateway_time_to_first_audio_seconds_count", model="fake-speech") >= 2
    assert wait_until(lambda: fake.metric("gateway_worker_max_jobs", model="fake-speech")) == 16


def test_a_model_without_a_worker_or_a_lost_broker_is_a_503_to_retry(redis_server):
    with launch("api", "--port", "0", "--redis", redis_server.url, config=FAKES) as api:
        assert api.http.get("/health").status_code == 200
        assert [model.ready for model in api.client.models.list()] == [False] * 3
        for reply in (api.http.get("/ready"), api.http.post(SPEECH, json={"input": "Hi."})):
            assert refusal(reply, 503)["code"] == "model_unavailable"
            assert reply.headers["retry-after"] == "2"
        redis_server.stop()
        api.wait_for_log("unreachable")
        assert refusal(api.http.get("/health"), 503)["code"] == "broker_unavailable"
        with dial(api, key="ek_any") as phone:
            assert phone.first["error"]["code"] == "broker_unavailable"
        assert api.http.get("/metrics").status_code == 200


@pytest.mark.parametrize("path", POSTS)
@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b'{"input": "\xff"}', b"1" * 5000])
def test_a_body_that_is_not_a_json_object_is_a_400(fake, path, body):
    assert refusal(fake.http.post(path, content=body, headers=JSON))["code"] in ("invalid_json", "invalid_value")


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1e999"])
def test_a_number_that_is_not_finite_is_named(fake, number):
    assert refusal(fake.http.post(SPEECH, content=f'{{"input": "Hi.", "speed": {number}}}'))["param"] == "speed"


def test_a_lone_surrogate_becomes_a_replacement_character_and_a_byte_order_mark_is_skipped(fake):
    reply = fake.http.post(CHAT, content=json.dumps({"messages": user("a\ud83d b\U0001f392")}).encode("utf-8-sig"))
    assert reply.json()["choices"][0]["message"]["content"] == "a\ufffd b\U0001f392"
    assert refusal(fake.http.post(SPEECH, content=json.dumps({"input": "a", "model": "\ud83d"})), 404)


@pytest.mark.parametrize("content_type", ["application/json", "multipart/form-data; boundary=x"])
def test_a_declared_size_over_the_limit_is_refused_before_the_body_is_sent(fake, content_type):
    with send_raw(fake, TRANSCRIPTIONS, b"", length=200_000_001, content_type=content_type) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_an_undeclared_size_is_counted_as_it_comes(strict):
    reply = strict.http.post(CHAT, content=(b" " * 100_000 for _ in range(30)))
    assert "limit of 2 MB" in refusal(reply, 413)["message"]


def test_deep_or_swollen_json_is_refused_even_in_an_unknown_field(fake):
    def post(value):
        return fake.http.post(SPEECH, content=b'{"input": "Hi.", "x": %b}' % value)

    assert post(b"[" * 63 + b"]" * 63).status_code == 200
    assert "limit of 64" in refusal(post(b"[" * 64 + b"]" * 64))["message"]
    assert "limit of 64" in refusal(post(b"[" * 1_000_000))["message"]
    assert "more values" in refusal(post(b"[" + b"[]," * 600_000 + b"0]"))["message"]


def depth_of(value):
    children = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(depth_of, children), default=0) if isinstance(children, list) else 0


TEXTS = st.text('[]{}"\\,é', max_size=6)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.recursive(TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=12), st.data())
def test_depth_is_measured_exactly_whatever_strings_hold_and_wherever_a_scan_stops(value, data):
    raw, depth = json.dumps([value]).encode(), 1 + depth_of(value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_SCAN_BYTES", data.draw(st.integers(1, 9)))
        assert decoding.decode(raw, list, depth) == [value]
        with pytest.raises(ApiError, match="nested"):
            decoding.decode(raw, list, depth - 1)


def test_a_cascade_is_found_by_its_own_name_whatever_words_that_holds():
    with serve(config=FAKES + "cascades.whisper-chat-tts = {}") as server:
        assert server.client.models.retrieve("whisper-chat-tts").id == "whisper-chat-tts"
