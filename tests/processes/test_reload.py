"""SIGHUP, Ctrl-C, and what stops a start."""

import signal
import socket
import threading

import pytest

from gateway.config.keys import digest
from tests.api.calls import CHAT, answer, pcm_of, pitches, refusal, user
from tests.fakes import FAKES, pitch_hz
from tests.realtime.phone import dial, quiet, voice
from tests.servers import RedisServer, free_port, launch, serve, wait_until

OTHER = FAKES.replace("fake-chat", "new-chat")


def reload(server, config):
    """Returns whether it was accepted."""
    before = len(server.log())
    (server.folder / "config.toml").write_text(config)
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: any(word in server.log()[before:] for word in ("is reloaded", "is refused")), 120)
    return "is reloaded" in server.log()[before:]


def served(server):
    return {model["id"] for model in server.http.get("/v1/models").json()["data"]}


def take_turn(phone):
    phone.play(voice() + quiet(1))
    assert phone.until("response.done")[-1]["response"]["status"] == "completed"


@pytest.mark.parametrize("env", [{}, {"PATH": ""}], ids=["redis", "in one process"])
def test_models_are_loaded_and_drained_to_match_and_no_call_is_dropped(env):
    def hosted():
        return {sample.labels["model"] for sample in server.samples("gateway_worker_max_jobs")}

    with serve(config=FAKES, env=env) as server:
        with dial(server, "fake-chat") as old, dial(server) as phone:
            assert reload(server, OTHER + 'aliases.o3 = "new-chat"\nspeech.lexicon.one = "two"')
            assert served(server) == {"assistant", "fake-speech", "fake-ears", "new-chat"}
            assert answer(server, user("Hi"), "o3") == "Hi"
            assert pitches(pcm_of(server, "one")) == [pitch_hz("two")]
            refusal(server.http.post(CHAT, json={"model": "fake-chat", "messages": user("Hi")}), 404)
            take_turn(phone)
            old.send("response.create", response={"output_modalities": ["text"]})
            assert old.until("response.done")[-1]["response"]["status"] == "completed"
        wait_until(lambda: hosted() == {"fake-speech", "fake-ears", "new-chat"})

        unloadable = OTHER.replace('task = "chat"', 'task = "chat", nonsense = 1')
        for bad in ("serve = [", unloadable, OTHER + 'cascades.assistant.speech = "fake-ears"'):
            assert not reload(server, f'keys.a = {{ sha256 = "{digest("k")}", tenant = "a" }}\n{bad}')
            assert answer(server, user("Hi"), "o3") == "Hi"
        assert reload(server, FAKES)
        wait_until(lambda: hosted() == {"fake-speech", "fake-ears", "fake-chat"})
        assert "Traceback" not in server.log()


def test_keys_and_quotas_change_but_a_server_on_a_network_is_never_left_open(redis_server):
    def config(key, extra=""):
        return f'keys.app = {{ sha256 = "{digest(key)}", tenant = "app"{extra} }}'

    def status(key):
        return api.http.post(CHAT, json={}, headers={"authorization": f"Bearer {key}"}).status_code

    with launch("api", "--port", 0, "--host", "0.0.0.0", "--redis", redis_server.url, config=config("old")) as api:
        assert (status("old"), status("new")) == (400, 401)
        assert reload(api, config("new", ", requests_per_minute = 1"))
        assert (status("old"), status("new"), status("new")) == (401, 400, 429)
        assert not reload(api, "")
        assert status("old") == 401


def test_ctrl_c_during_a_call_and_a_request_is_a_clean_exit():
    with serve(config=FAKES) as server, dial(server) as phone:
        phone.send("response.create", response={"instructions": "Say exactly the following: [endless]"})
        phone.until("response.output_audio.delta")
        with server.http.stream("POST", CHAT, json={"messages": user("[slow] [endless]"), "stream": True}):
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(30) == 0
        assert '"level":"error"' not in server.log() and "Traceback" not in server.log()


def last_words(server):
    assert server.process.wait(120) == 1
    assert "Traceback" not in server.log()
    return server.log().splitlines()[-1]


def test_a_cascade_whose_part_cannot_do_its_job_stops_the_start():
    with launch("serve", "--port", 0, config=FAKES + 'cascades.assistant.speech = "fake-ears"') as server:
        assert "`cascades.assistant.speech` names 'fake-ears'" in last_words(server)


def test_a_redis_that_is_too_old_or_away_is_named():
    with RedisServer("--rename-command", "BLMPOP", "") as old, launch("api", "--port", 0, "--redis", old.url) as api:
        assert "Redis 7" in last_words(api)
    with launch("api", "--port", 0, "--redis", f"redis://:hunter@127.0.0.1:{(port := free_port())}") as api:
        assert "hunter" not in api.wait_for_log(rf".*Redis is unreachable.*{port}.*")[0]


@pytest.mark.parametrize("scheme", ["http", "socks5", "socks"])
def test_a_proxy_that_cannot_be_used_is_named(scheme, tmp_path):
    def refuse(listener):
        while True:
            try:
                with listener.accept()[0] as connection:
                    connection.recv(65536)
                    connection.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
            except OSError:
                return

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse, args=(listener,), daemon=True).start()
        proxy = f"{scheme}://ann:hunter@127.0.0.1:{listener.getsockname()[1]}"
        env = dict.fromkeys(["HTTPS_PROXY", "https_proxy"], proxy) | {"NO_PROXY": "", "no_proxy": ""}
        env |= {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": f"https://127.0.0.1:{free_port()}"}
        with launch("pull", "piper", env=env) as pull:
            assert "proxy" in last_words(pull) and "hunter" not in pull.log()
