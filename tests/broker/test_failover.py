"""A Redis that changes its role, or fills up."""

import asyncio
from contextlib import suppress

import pytest
import redis

from gateway.broker.base import BrokerError
from gateway.broker.redis import RedisBroker
from gateway.cli.doctor.machine import check_redis
from tests.api.calls import SPEECH, refusal
from tests.fakes import FAKES
from tests.servers import RedisServer, free_port, launch, wait_until


def command(server, *words):
    with redis.Redis.from_url(server.url) as client:
        return client.execute_command(*words)


@pytest.mark.anyio
async def test_an_address_that_moves_to_a_new_primary_is_followed(redis_server):
    """As a managed Redis's name does. Connections that are open stay with the old primary."""
    primary = redis_server

    async def pipe(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(4096):
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", primary.port)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    with RedisServer() as successor:
        async with await asyncio.start_server(forward, "127.0.0.1", 0) as proxy:
            broker = RedisBroker(f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
            writes = [
                lambda: broker.put("key", b"value", 60),
                lambda: broker.renew("process", b"", 60),
                lambda: broker.send("inbox", b"message"),
                lambda: broker.claim(["queue"], 0.01),
            ]
            for write in writes:
                await broker.get("key")
                primary, successor = successor, primary
                command(primary, "REPLICAOF", "NO", "ONE")
                command(successor, "REPLICAOF", "127.0.0.1", primary.port)
                await write()
            await broker.close()


@pytest.mark.anyio
async def test_sentinel_leads_to_the_new_primary_when_the_old_one_dies(tmp_path):
    async def put_at_last(key, value):
        async with asyncio.timeout(60):
            while True:
                with suppress(BrokerError):
                    return await broker.put(key, value, 60)
                await asyncio.sleep(0.1)

    login = "--requirepass", "secret", "--masterauth", "secret", "--repl-diskless-sync-delay", "0", "--dir", tmp_path
    with RedisServer(*login) as first, RedisServer(*login, "--replicaof", "127.0.0.1", str(first.port)) as second:
        second.url = second.url.replace("//", "//:secret@")
        wait_until(lambda: command(second, "INFO")["master_link_status"] == "up")
        (config := tmp_path / "sentinel.conf").write_text(
            f"requirepass watcher\nsentinel monitor main 127.0.0.1 {first.port} 1\nsentinel auth-pass main secret\n"
            "sentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 1000\n"
        )
        with RedisServer("--sentinel", config=config) as sentinel:
            sentinel.url = sentinel.url.replace("//", "//:watcher@")
            assert "redis+sentinel://" in (await asyncio.to_thread(check_redis, sentinel.url)).text
            hosts = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"
            broker = RedisBroker(f"redis+sentinel://:secret@{hosts}/main/2?sentinel_password=watcher")
            # On a busy machine the primary may seem down for a moment, but a burst must not drain a pool.
            puts = (broker.put("key", b"kept", 60) for _ in range(200))
            assert "Too many" not in str(await asyncio.gather(*puts, return_exceptions=True))
            await put_at_last("key", b"kept")
            wait_until(lambda: "db2" in command(second, "INFO"))
            wait_until(lambda: "'ok'" in str(command(sentinel, "SENTINEL", "REPLICAS", "main")))
            first.stop()
            await put_at_last("other", b"new")
            assert await broker.get("key") == b"kept"
            await broker.close()


def test_clients_are_told_when_redis_is_full_and_the_server_recovers(redis_server):
    with launch("api", "--port", 0, "--redis", redis_server.url, config=FAKES) as api:
        wait_until(lambda: api.http.get("/health").is_success)
        command(redis_server, "CONFIG", "SET", "maxmemory", 1)
        api.wait_for_log("Redis is (out of memory|unreachable)")
        for reply in (api.http.get("/health"), api.http.post(SPEECH, json={"input": "Hello."})):
            assert refusal(reply, 503)["message"] == "The server's Redis is out of memory."
        command(redis_server, "CONFIG", "SET", "maxmemory", 0)
        wait_until(lambda: api.http.get("/health").is_success)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--replicaof", "127.0.0.1", "{unused}"), "replica"),
        (("--maxmemory-policy", "allkeys-lru"), "noeviction"),
        (("--cluster-enabled", "yes", "--cluster-port", "{unused}"), "Cluster"),
        (("--maxmemory", "1"), "out of memory"),
        ((), "appendonly"),
    ],
)
def test_doctor_fails_a_redis_that_would_not_work_or_would_lose_data(tmp_path, options, words):
    with RedisServer("--dir", tmp_path, *(each.format(unused=free_port()) for each in options)) as server:
        finding = check_redis(server.url, for_voices=not options)
    assert finding.status == "FAIL" and words in finding.text
