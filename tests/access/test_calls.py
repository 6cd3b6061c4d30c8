"""What a client secret and a sideband may do in a call, and what ends one."""

import json
import signal
from contextlib import ExitStack

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.access.keys import MODELS, ask, bearer, table
from tests.processes.test_reload import reload
from tests.realtime.phone import WEATHER, dial, message, socket_url
from tests.realtime.rtc import dial_webrtc
from tests.realtime.test_live import LivePhone
from tests.realtime.test_webrtc import sideband
from tests.servers import wait_until


def secret(site, session, **own):
    secrets = site.api.client_with("sk-ann").realtime.client_secrets
    return secrets.create(session={"type": "realtime", **session}, extra_body=own).value


def open_socket(api, path, key):
    return connect(socket_url(api) + path, additional_headers={"authorization": f"Bearer {key}"}, proxy=None)


def last_error(socket):
    """The code of the last error before the server closes the socket."""
    codes = []
    with pytest.raises(ConnectionClosed):
        while True:
            event = json.loads(socket.recv(timeout=30))
            codes += [event["error"]["code"]] if event["type"] == "error" else []
    return codes[-1]


def test_a_secret_opens_only_its_own_kind_of_session(site):
    value = secret(site, {"type": "transcription"})
    with open_socket(site.api, "/v1/audio/speech/stream", value) as socket:
        assert last_error(socket) == "invalid_api_key"
    with dial(site.api, key=value) as phone:
        assert phone.refused("session.update", session={"type": "realtime"})["code"] == "secret_not_allowed"
        assert phone.update()["type"] == "transcription"
    with dial(site.api, key=secret(site, {}), intent="transcription") as phone:
        assert phone.first["error"]["code"] == "secret_not_allowed"


def test_a_secret_can_lock_its_settings(site):
    settings = {"instructions": "Sell tea.", "tools": [WEATHER]}
    value = secret(site, settings, lock=["model", "instructions", "tools", "voice"])
    changes = [{"instructions": "Other."}, {"tools": []}, {"audio": {"output": {"voice": "bob"}}}]
    with dial(site.api, key=value) as phone:
        for change in changes:
            assert phone.refused("session.update", session=change)["code"] == "secret_not_allowed"
            assert phone.refused("response.create", response=change)["code"] == "secret_not_allowed"
        assert phone.refused("session.update", session={"model": "second"})["param"] == "session.model"
        assert phone.refused("conversation.item.create", item=message("x", "system"))["code"] == "secret_not_allowed"
        assert phone.update(**settings, max_output_tokens=9)["max_output_tokens"] == 9
    with dial(site.api, "second", key=value) as phone:
        assert phone.first["error"]["code"] == "secret_not_allowed"
    with dial_webrtc(site.api, key=value) as phone, sideband(site.api, phone.call_id, "sk-ann") as backend:
        assert backend.update(**changes[0])["instructions"] == "Other."
        assert phone.refused("session.update", session=settings)["code"] == "secret_not_allowed"


def test_a_secret_can_be_limited_to_a_number_of_calls_over_all_processes(site):
    value, firsts = secret(site, {}, max_calls=2), []
    for api in (site.api, site.other_api, site.api):
        with dial(api, key=value) as phone:
            firsts.append(phone.first["type"])
    assert firsts == ["session.created", "session.created", "error"]


def test_a_sideband_keeps_to_its_own_keys_models(site):
    with dial_webrtc(site.api, key="sk-ann") as phone, sideband(site.other_api, phone.call_id, "sk-ann-less") as joined:
        assert joined.refused("session.update", session={"model": "second"})["code"] == "model_not_allowed"
        phone.until("error")
        joined.add(message("Allowed."))
        phone.update(model="second")
        assert joined.refused("response.create")["code"] == "model_not_allowed"


@pytest.mark.parametrize(
    ("after", "code"),
    [
        ("", "invalid_api_key"),
        (table("app", 'models = ["fake-ears"]'), "model_not_allowed"),
        (signal.SIGTERM, "server_shutting_down"),
        (signal.SIGINT, "server_shutting_down"),
    ],
    ids=["revoked", "narrowed", "shut down", "Ctrl-C"],
)
def test_every_socket_and_call_is_told_why_it_ends(site, after, code):
    others = f"{MODELS}queue.drain_s = 0.2\n{table('other')}"
    with site.launch("api", "--port", 0, config=others + table("app"), env={}) as api, ExitStack() as stack:
        wait_until(lambda: api.http.get("/ready").status_code == 200)
        paths = ("/v1/realtime", "/v1/audio/speech/stream", "/v1/responses", "/v1/live/sessions")
        sockets = [stack.enter_context(open_socket(api, path, "sk-app")) for path in paths]
        LivePhone(sockets[-1]).send("session.start", session={"model": "assistant"})
        LivePhone(sockets[-1]).until("session.started")
        browser = stack.enter_context(dial_webrtc(api, key="sk-app"))
        backend = stack.enter_context(sideband(api, browser.call_id, "sk-app"))
        backend.receive()
        bystander = stack.enter_context(dial(api, key="sk-other"))

        reload(api, others + after) if isinstance(after, str) else api.process.send_signal(after)
        assert [last_error(socket) for socket in (*sockets, backend.socket)] == [code] * 5
        assert browser.until("error")[-1]["error"]["code"] == code
        if code == "server_shutting_down":
            assert api.process.wait(20) == 0
            ended = [line for line in api.log().splitlines() if "/calls" in line or "/stream" in line]
            assert len(ended) == 2 and not any('"outcome":"ok"' in line for line in ended)
        else:
            assert bystander.update(instructions="Still here.")


def test_a_reload_never_opens_a_server_that_has_had_keys(site):
    with site.launch("api", "--port", 0, config=MODELS + table("app"), env={}) as api:
        wait_until(lambda: api.http.get("/ready").status_code == 200)
        assert not reload(api, MODELS) and not reload(api, "")
        assert ask(api, "anyone").status_code == api.http.get("/v1/models").status_code == 401
        assert api.http.get("/v1/models", headers=bearer("app")).status_code == 200
