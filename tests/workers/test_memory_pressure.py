import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from gateway.broker.messages import ModelInfo
from gateway.telemetry.metrics import WorkerMetrics
from gateway.workers import executor
from gateway.workers.device import Device
from tests.servers import serve, wait_until

CONFIG = 'serve = ["chat"]\nmodels.chat = { family = "tests.workers.cramped", task = "chat", step_s = 0.02 }'


@pytest.fixture(scope="module")
def server():
    with serve(config=CONFIG) as server:
        yield server


def test_a_step_that_runs_out_of_memory_sheds_load_and_every_reply_still_comes_whole(server):
    def repeat(text):
        reply = server.client.chat.completions.create(model="chat", messages=[{"role": "user", "content": text}])
        return reply.choices[0].message.content

    texts, workers = [f"Caller {number} says" + " more" * 40 for number in range(5)], server.children()
    with ThreadPoolExecutor(len(texts)) as threads:
        assert list(threads.map(repeat, texts)) == texts
    wait_until(lambda: server.metric("gateway_worker_out_of_memory_total") >= 1)
    assert server.metric("gateway_worker_max_jobs") <= 2 and server.children() == workers


def test_a_fallback_shows_in_one_line_and_in_a_metric(server):
    assert server.log().count("Using the plain, slower path for the attention kernel") == 1
    wait_until(lambda: server.metric("gateway_worker_fallbacks", path="the attention kernel") == 1)


@pytest.mark.anyio
async def test_the_limit_doubles_back_to_the_models_own(monkeypatch):
    monkeypatch.setattr(executor, "_RECOVERY_S", 0)
    runners = {"chat": SimpleNamespace(info=ModelInfo("chat", 12))}
    shedding = executor.Executor(runners, Device("cpu"), WorkerMetrics(), lambda *_: None)
    shedding._back_off_after_oom([SimpleNamespace(model="chat", job=SimpleNamespace(id=""))] * 5)
    limits = [shedding.scheduler.max_jobs["chat"]]
    while limits[-1] < 12:
        await asyncio.wait_for(shedding.changed.wait(), 30)
        shedding.changed.clear()
        limits.append(shedding.scheduler.max_jobs["chat"])
    assert limits[0] == 2 and limits[-1] == 12 and set(limits) <= {2, 4, 8, 12}
