"""Models with `idle_s`: loaded by a request, unloaded when idle, and taking turns."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from gateway.config import Config
from gateway.errors import SetupError
from gateway.workers.loader import ModelLoader
from gateway.workers.plan import make_plan
from tests.api.calls import CHAT, answer, pcm_of, pitches, refusal, user
from tests.fakes import FAKES, pitch_hz
from tests.realtime.phone import dial
from tests.servers import ROOT, RedisServer, launch, serve, wait_until

FREE_BYTES = 4 * 10**9
SHORT_LEASE = "queue.lease_s = 3\n"


def chat_models(idle_s, **sizes):
    """With sizes as shares of `FREE_BYTES`."""
    return SHORT_LEASE + "".join(
        f'models.{name} = {{ family = "tests.fakes", task = "chat", step_s = 0.002, idle_s = {idle_s}, '
        f"weight_bytes = {int(share * FREE_BYTES)} }}\n"
        for name, share in sizes.items()
    )


def states(server):
    return {model["id"]: model["state"] for model in server.http.get("/v1/models").json()["data"]}


def holders(server):
    found = []
    for child in server.children():
        with suppress(psutil.Error):
            found += [child] if "hold-model" in child.cmdline() else []
    return found


@pytest.fixture
def cache(tmp_path):
    """The environment for a server with a cache of its own, and free memory that other tests do not change."""
    (tmp_path / "sitecustomize.py").write_text(
        "import psutil\n"
        f"psutil.virtual_memory = lambda real=psutil.virtual_memory: real()._replace(available={FREE_BYTES})\n"
    )
    return {"GATEWAY_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}


def test_a_model_sleeps_until_it_is_needed_and_a_failed_load_is_told_to_all(tmp_path, cache):
    (weights := tmp_path / "weights").touch()
    config = "idle_s = 1\n" + SHORT_LEASE + FAKES.replace('"chat" }', f'"chat", needs_file = "{weights}" }}')
    config = config.replace('"transcription" }', '"transcription", idle_s = inf }')
    asleep = {"assistant": "asleep", "fake-speech": "asleep", "fake-ears": "awake", "fake-chat": "asleep"}
    with serve(config=config, env=cache):
        pass
    with serve(config=config, env=cache | {"PATH": ""}) as server:
        assert "Loading fake-chat" not in server.log()
        assert states(server) == asleep and not holders(server)
        assert server.http.get("/ready").json() == {"status": "ready", "asleep": ["fake-speech", "fake-chat"]}
        assert server.metric("gateway_ready_workers") == 3 and server.metric("gateway_awake_workers") == 1
        assert pitches(pcm_of(server, "one", voice="bob")) == [pitch_hz("one")]
        assert refusal(server.http.post(CHAT, json={"messages": user("[refuse]")}))["code"] == "refused"
        wait_until(lambda: not holders(server))

        with dial(server):
            wait_until(lambda: states(server)["assistant"] == "awake")
            time.sleep(2.5)
            before = holders(server)
            assert len(before) == 2 and "Unloaded" not in server.log().rpartition("Loaded")[2]
            for process in before:
                process.kill()
            assert answer(server, user("Still here")) == "Still here"
        wait_until(lambda: states(server) == asleep)

        weights.unlink()
        with ThreadPoolExecutor() as pool:
            replies = list(pool.map(lambda _: server.http.post(CHAT, json={"messages": user("Hi")}), range(4)))
        assert all("Its weights are gone." in refusal(reply, 503)["message"] for reply in replies)
        wait_until(lambda: states(server)["fake-chat"] == "down")
        assert server.http.get("/ready").status_code == 503
        weights.touch()
        assert answer(server, user("Back")) == "Back"
        wait_until(lambda: server.http.get("/ready").status_code == 200)


def test_the_least_recently_used_model_leaves(cache):
    with serve("--model", "a", "b", "c", config=chat_models(600, a=0.3, b=0.3, c=0.3), env=cache) as server:
        for name in "abac":
            assert answer(server, user(name), name) == name
        wait_until(lambda: [states(server)[name] for name in "abc"] == ["awake", "asleep", "awake"])
        processes = holders(server)
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in processes))


def test_a_fleet_loses_no_request_while_models_come_and_go(cache):
    def client(seed):
        rng = random.Random(seed)
        for _ in range(6):
            time.sleep(rng.choice([0, 0, 0.1, 0.5, 1]))
            text = " ".join(str(rng.random()) for _ in range(rng.randint(1, 100)))
            if rng.random() < 0.2:
                body = {"model": rng.choice("ab"), "messages": user("[endless]"), "stream": True}
                with api.http.stream("POST", CHAT, json=body) as abandoned:
                    assert abandoned.status_code == 200
            assert answer(api, user(text), rng.choice("ab")) == text

    config = 'serve = ["a", "b"]\n' + chat_models(0.2, a=0.6, b=0.6)
    with RedisServer() as redis, launch("api", "--port", 0, "--redis", redis.url, config=config) as api:
        worker = "worker", "--redis", redis.url, "--model", "a", "b"
        with launch(*worker, config=config, env=cache) as first:
            first.wait_for_log("Serving")
            with launch(*worker, config=config, env=cache) as second, ThreadPoolExecutor() as pool:
                second.wait_for_log("Serving")
                list(pool.map(client, range(4)))
                wait_until(lambda: not holders(first) and not holders(second))
                logs = first.log() + second.log()
        assert "needs its memory" in logs and "has been idle" in logs and "Traceback" not in logs
        assert api.metric("gateway_retries_total") == 0


def test_the_plan_leaves_room_for_each_sleeping_model_in_turn():
    def plan(free_gb):
        table = {"family": "tests.fakes", "task": "chat", "weight_bytes": 4 * 10**9}
        config = Config(models={"kept": table, "a": table | {"idle_s": 5}, "b": table | {"idle_s": 5}})
        return make_plan([ModelLoader.of(name, config) for name in config.models], "cpu", free_gb * 10**9, None)

    assert "take turns: a, b" in str(plan(9)) and plan(9).on_demand_bytes == 5 * 10**9
    assert "take turns" not in str(plan(14))
    with pytest.raises(SetupError, match=r"at least 8\.50 GB"):
        plan(8)
