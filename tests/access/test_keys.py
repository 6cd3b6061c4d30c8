"""Where keys come from, which models they open, and how their use is counted."""

import pytest

from gateway.config import read_config
from gateway.config.keys import read_keys
from gateway.errors import SetupError
from gateway.http.server import listen
from tests.access.keys import ask, bearer, say, secret_of, sha256, table
from tests.api.calls import CHAT, RESPONSES, TRANSCRIPTIONS, refusal, user
from tests.fakes import WORD_S
from tests.media import samples
from tests.realtime.phone import dial
from tests.servers import wait_until


@pytest.fixture
def configured(tmp_path, monkeypatch):
    def read(text, environment=""):
        monkeypatch.setenv("GATEWAY_API_KEYS", environment)
        (tmp_path / "gateway.toml").write_text(text)
        return read_config(tmp_path / "gateway.toml")

    return read


def transcribe(server, name):
    files = {"file": samples.recording(samples.speech("Hello there, my friend."))}
    return server.http.post(TRANSCRIPTIONS, files=files, headers=bearer(name))


def test_keys_of_both_kinds_are_accepted_and_their_digests_and_names_are_not(site):
    assert [say(site.api, name).status_code for name in ("env", "ann")] == [200, 200]
    for wrong in (sha256("ann"), "ann", "sk-ANN"):
        assert refusal(say(site.api, "", headers={"authorization": f"Bearer {wrong}"}), 401)
    with dial(site.api, key="ek_not-a-secret") as phone:
        assert phone.first["type"] == "session.created"


def test_the_tenant_of_a_key_in_the_environment_never_changes(configured):
    (key,) = read_keys(configured("", "abc")).values()
    assert (key.name, key.tenant) == ("env-1", "ba7816bf8f01cfea414140de5dae2223")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('keys.a = { sha256 = "sk-plain", tenant = "a" }', "keys.a.sha256` must be"),
        (f'keys.a.sha256 = "{sha256("a")}"', "tenant"),
        (table("a", tenant="../a"), "keys.a.tenant"),
        (table("a", tenant="A"), "keys.a.tenant"),
        (table("a") + table("a").replace("keys.a", "keys.b"), "the same `sha256`"),
        (table("env"), "To keep its voices"),
        (table("env-1"), "cannot be named"),
        (table("a", "concurrency = 0"), "concurrency"),
        (
            'keys.a = { sha256 = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855", tenant = "a" }',
            "an empty key",
        ),
        ('access.origins = ["app.example"]', "an origin such as"),
        ('access.hosts = ["https://app.example"]', "not a host name"),
    ],
)
def test_a_bad_table_stops_the_start_without_repeating_the_key(configured, text, cause):
    with pytest.raises(SetupError, match=cause) as caught:
        read_keys(configured(text, "sk-env"))
    assert "sk-" not in str(caught.value)


def test_a_key_in_the_configuration_is_enough_to_listen_beyond_loopback(configured):
    with pytest.raises(SetupError, match="--allow-anonymous"):
        listen(configured(""), "0.0.0.0", 0, allow_anonymous=False)
    listen(configured(table("a")), "0.0.0.0", 0, allow_anonymous=False).close()


def test_no_name_leads_a_key_to_a_model_that_it_may_not_use(site):
    api = site.api
    spoken = {"modalities": ["text", "audio"], "audio": {"format": "pcm16"}, "stream": True}
    replies = [
        *(say(api, "writer", model=model) for model in ("fake-speech", "narrator", "tts-1", "assistant")),
        *(ask(api, "writer", model=model) for model in ("spare-chat", "SPARE", "second")),
        ask(api, "writer", model="assistant", **spoken),
        api.http.post(RESPONSES, json={"model": "second", "input": "Hi."}, headers=bearer("writer")),
        api.http.get("/v1/models/narrator", headers=bearer("writer")),
        transcribe(api, "writer"),
        ask(api, "reader"),
        ask(api, "caller", model="second"),
    ]
    assert {refusal(reply, 403)["code"] for reply in replies} == {"model_not_allowed"}


def test_an_alias_or_cascade_in_the_list_stands_for_its_models(site):
    api = site.api
    replies = [ask(api, "writer", model="gpt-4o"), say(api, "reader", model="tts-1"), transcribe(api, "caller")]
    assert [reply.status_code for reply in replies] == [200] * 3
    assert [model.id for model in api.client_with("sk-writer").models.list()] == ["assistant", "fake-chat"]


def test_a_call_keeps_to_the_models_of_the_key_behind_its_secret(site):
    secret = secret_of(site.api, "writer")
    with dial(site.other_api, "second", key=secret) as phone:
        assert phone.first["error"]["code"] == "model_not_allowed"
    with dial(site.other_api, key=secret) as phone:
        assert phone.refused("session.update", session={"model": "spare"})["code"] == "model_not_allowed"
        assert phone.ask("Hi.", output_modalities=["text"])[-1]["response"]["status"] == "completed"
        phone.send("response.create")
        assert "model_not_allowed" in str(phone.until(("error", "response.done"))[-1])


def test_usage_is_counted_by_the_keys_name_even_when_the_client_hangs_up(site):
    def used(unit, model, direction):
        return site.api.metric(f"gateway_key_{unit}_total", key="metered", model=model, direction=direction)

    say(site.api, "metered", "One two three.")
    ask(site.api, "metered", "One two three four.", max_tokens=2)
    transcribe(site.api, "metered")
    assert used("audio_seconds", "fake-speech", "output") == pytest.approx(3 * WORD_S)
    assert 0.5 < used("audio_seconds", "fake-ears", "input") < 4
    assert [used("tokens", "fake-chat", direction) for direction in ("input", "output")] == [4, 2]

    body = {"messages": user("[endless]"), "stream": True}
    with site.api.http.stream("POST", CHAT, json=body, headers=bearer("metered")):
        pass
    with dial(site.api, key="sk-metered"):
        pass
    wait_until(lambda: site.api.metric("gateway_key_requests_total", key="metered") == 5)
    assert used("tokens", "fake-chat", "output") > 2
    text = site.api.http.get("/metrics").text
    assert not [private for private in ("sk-", sha256("env")[:8], sha256("metered")[:8]) if private in text]
