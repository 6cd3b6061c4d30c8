"""What one tenant has made or sent is never another's, and outlasts a key."""

import base64

from tests.access.keys import CONFIG, MODELS, ask, bearer, say, secret_of, sha256, table
from tests.api.calls import CHAT, image, refusal, user
from tests.media import samples
from tests.realtime.phone import dial
from tests.servers import wait_until

VOICES = "/v1/audio/voices"


def add_voice(server, name):
    sample = samples.recording(samples.speech("The market opens early on Saturdays, long before the buses run."))
    form = {"data": {"name": "Mine", "consent": "given"}, "files": {"audio_sample": sample}}
    return server.http.post(VOICES, headers=bearer(name), **form).raise_for_status().json()["id"]


def voices_of(server, name):
    return [voice["id"] for voice in server.http.get(VOICES, headers=bearer(name)).json()["data"]]


def test_a_voice_belongs_to_the_keys_of_its_tenant(site):
    voice = add_voice(site.api, "ann")
    assert [voices_of(site.other_api, name) for name in ("ann", "ann-next", "bob")] == [[voice], [voice], []]
    assert voice not in site.api.http.get(VOICES).text
    for wanted in (voice, "Mine"):
        assert refusal(say(site.api, "bob", voice=wanted))["code"] == "voice_not_found"
        for method in ("GET", "DELETE"):
            assert refusal(site.api.http.request(method, f"{VOICES}/{wanted}", headers=bearer("bob")), 404)
    with dial(site.api, key=secret_of(site.api, "bob")) as phone:
        assert phone.refused("session.update", session={"audio": {"output": {"voice": voice}}})
    assert say(site.other_api, "ann-next", voice=voice).status_code == 200


def test_voices_outlast_a_key_that_is_moved_or_replaced_and_its_secrets_do_not(site):
    voice, tenant = add_voice(site.api, "env"), sha256("env")[:32]
    secrets = [secret_of(site.api, name) for name in ("env", "ann")]
    config = MODELS + table("env", tenant=tenant) + table("fresh", tenant=tenant) + table("ann-next", tenant="ann")
    with site.launch("api", "--port", 0, config=config, env={}) as later:
        assert voices_of(later, "env") == voices_of(later, "fresh") == [voice]
        with dial(later, key=secrets[0]) as kept, dial(later, key=secrets[1]) as dead:
            assert kept.first["type"] == "session.created"
            assert "no longer valid" in dead.first["error"]["message"]


def test_an_audio_id_is_unknown_to_another_tenant(site):
    spoken = ask(site.api, "ann", modalities=["text", "audio"]).json()["choices"][0]["message"]["audio"]
    body = {"messages": [{"role": "assistant", "audio": {"id": spoken["id"]}}, *user("Again.")]}
    assert site.other_api.http.post(CHAT, json=body, headers=bearer("ann")).status_code == 200
    assert refusal(site.other_api.http.post(CHAT, json=body, headers=bearer("bob")))["code"] == "audio_not_found"


def test_a_recording_is_transcribed_once_for_each_tenant(site):
    data = base64.b64encode(samples.recording(samples.speech("Hello there, my friend."))).decode()
    jobs = []
    for name in ("ann", "ann", "bob"):
        before = site.api.metric("gateway_queue_wait_seconds_count", model="fake-ears")
        ask(site.api, name, {"type": "input_audio", "input_audio": {"data": data}}).raise_for_status()
        jobs.append(site.api.metric("gateway_queue_wait_seconds_count", model="fake-ears") - before)
    assert jobs == [1, 0, 1]


def test_prefixes_and_features_are_found_only_by_the_tenant_that_sent_them(site):
    picture = image(samples.data_url(samples.picture(samples.quadrants())))

    def cached_tokens(name):
        reply = ask(site.api, name, picture, "What is in this picture? " * 10, model="smolvlm", max_tokens=1)
        return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    def features(result):
        """Only one of the API processes reports the workers' metrics."""
        name = f"gateway_worker_cache_{result}_total"
        return sum(api.metric(name, cache="feature") for api in (site.api, site.other_api))

    with site.launch("worker", "--model", "smolvlm", "--random-weights", "tiny", config=CONFIG) as worker:
        worker.wait_for_log("Loaded smolvlm")
        wait_until(lambda: site.api.metric("gateway_ready_workers", model="smolvlm"))
        assert [cached_tokens(name) > 0 for name in ("ann", "bob", "ann-next")] == [False, False, True]
        wait_until(lambda: features("hits") + features("misses") == 3)
        assert features("misses") == 2
