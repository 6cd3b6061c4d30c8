"""What both brokers must do alike."""

import asyncio
import random

import pytest

from gateway.broker.base import BrokerError
from gateway.broker.memory import MemoryBroker
from gateway.broker.redis import RedisBroker, _key
from tests.servers import free_port

pytestmark = pytest.mark.anyio
BRIEF_S = 0.02


@pytest.fixture(params=["memory", "redis", "redis-resp3"])
async def broker(request):
    if request.param == "memory":
        yield MemoryBroker()
        return
    url = request.getfixturevalue("redis_server").url
    broker = RedisBroker(url + ("?protocol=3" if request.param.endswith("3") else ""))
    yield broker
    await broker.close()


async def enqueue(broker, queue, job, limit=None):
    owner = job[1:]
    return await broker.enqueue(queue, job, f"body of {job}".encode(), owner=owner, limit=limit, ttl_s=60)


async def test_jobs_are_claimed_once_in_order_from_the_first_queue_that_has_one(broker):
    for queue, job in [("shared", "a"), ("shared", "b"), ("own", "c")]:
        assert await enqueue(broker, queue, job)
    claims = [await broker.claim(["own", "shared"], BRIEF_S) for _ in range(4)]
    assert claims == [b"body of c", b"body of a", b"body of b", None]


async def test_a_full_queue_refuses_only_jobs_that_have_a_limit(broker):
    accepted = [await enqueue(broker, "q", job, limit) for job, limit in [("a", 2), ("b", 2), ("c", 2), ("d", None)]]
    assert accepted == [True, True, False, True]
    assert await broker.waiting("q") == ["a", "b", "d"]


async def test_a_job_can_be_withdrawn_until_it_is_claimed(broker):
    await enqueue(broker, "q", "a")
    await enqueue(broker, "q", "b")
    assert await broker.withdraw("q", "a")
    assert await broker.claim(["q"], BRIEF_S) == b"body of b"
    assert not await broker.withdraw("q", "b")


async def test_each_of_several_waiting_workers_gets_a_different_job(broker):
    claims = asyncio.gather(*(broker.claim(["q"], 3) for _ in range(5)))
    for job in "abcde":
        await enqueue(broker, "q", job)
    assert sorted(await claims) == [f"body of {job}".encode() for job in "abcde"]


async def test_messages_arrive_whole_and_in_order_in_their_own_inbox(broker):
    sent = [bytes([index]) * index for index in range(200)]
    for message in sent[:100]:
        await broker.send("mine", message)
    await broker.send("mine", *sent[100:])
    assert await broker.receive("other", BRIEF_S) == []
    received = []
    while batch := await broker.receive("mine", BRIEF_S):
        received += batch
    assert received == sent


async def test_a_lease_lapses_unless_it_is_renewed(broker):
    assert await broker.renew("brief", b"1", BRIEF_S) == (False, {"brief": b"1"})
    await asyncio.sleep(2 * BRIEF_S)
    assert await broker.renew("steady", b"2", 60) == (False, {"steady": b"2"})
    assert await broker.renew("steady", b"3", 60) == (True, {"steady": b"3"})
    assert await broker.renew("brief", b"4", 60) == (False, {"steady": b"3", "brief": b"4"})


async def test_resigning_drops_the_lease_and_the_inbox(broker):
    await broker.renew("leaver", b"", 60)
    await broker.send("leaver", b"late")
    await broker.resign("leaver")
    assert (await broker.renew("other", b"", 60)).leases == {"other": b""}
    assert await broker.receive("leaver", BRIEF_S) == []


async def test_an_account_may_spend_a_window_at_once_and_then_only_as_time_passes(broker):
    async def spend(account, cost_s):
        return await broker.admit(account, "seat", cost_s=cost_s, permits=None, ttl_s=60)

    admissions = await asyncio.gather(*(spend("mine", 20) for _ in range(5)))
    assert sorted(each.verdict for each in admissions) == ["admitted"] * 3 + ["too_fast"] * 2
    assert 50 < max(each.debt_s for each in admissions) <= 60
    assert await spend("other", 60) == ("admitted", 60)
    await asyncio.sleep(2 * BRIEF_S)
    assert (await spend("other", BRIEF_S)).verdict == "admitted"


async def test_a_seat_is_taken_until_it_is_freed_or_lapses_and_a_refusal_costs_nothing(broker):
    async def sit(seat):
        return (await broker.admit("mine", seat, cost_s=15, permits=2, ttl_s=60)).verdict

    assert [await sit(seat) for seat in "abcc"] == ["admitted", "admitted", "full", "full"]
    await broker.hold("mine", "a", 0)
    assert [await sit(seat) for seat in "cd"] == ["admitted", "full"]
    await broker.hold("mine", "b", BRIEF_S)
    await asyncio.sleep(2 * BRIEF_S)
    await broker.hold("mine", "forgotten", 60)
    assert await sit("d") == "full"
    await broker.hold("mine", "forgotten", 0)
    assert [await sit(seat) for seat in "de"] == ["admitted", "too_fast"]


async def test_values_expire(broker):
    await broker.put("brief", b"1", BRIEF_S)
    await broker.put("lasting", b"2", 60)
    await asyncio.sleep(2 * BRIEF_S)
    assert [await broker.get(key) for key in ("brief", "lasting", "unknown")] == [None, b"2", None]


async def test_a_redis_that_is_away_is_a_broker_error():
    broker = RedisBroker(f"redis://127.0.0.1:{free_port()}")
    with pytest.raises(BrokerError):
        await broker.get("key")


async def test_no_reply_is_taken_for_another_after_a_cancellation_an_error_or_a_restart(redis_server):
    broker = RedisBroker(redis_server.url)
    await broker.put("key", b"value", 60)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(broker.receive("inbox", 4), BRIEF_S)
    assert await broker.get("key") == b"value"
    # The first of the two commands that `send` is made of then fails.
    await broker.command("SET", _key("inbox", "taken"), "not a list")
    with pytest.raises(BrokerError, match="WRONGTYPE"):
        await broker.send("taken", b"message")
    assert await broker.get("key") == b"value"
    await asyncio.to_thread(redis_server.stop)
    await asyncio.to_thread(redis_server.start)
    assert await broker.get("key") is None
    await broker.close()


async def test_more_commands_than_connections_wait_their_turn_and_values_of_any_size_come_back_whole(redis_server):
    broker = RedisBroker(f"{redis_server.url}?max_connections=3")
    values = {f"é {size}": (b"$1\r\n" * size)[:size] for size in (0, 1, 1023, 1024, 1025, 70_000, 3_000_000)}
    await asyncio.gather(*(broker.put(key, value, 60) for key, value in values.items()))
    assert await asyncio.gather(*map(broker.get, values)) == list(values.values())
    assert (await broker.command("CLIENT", "LIST")).count(b"\n") <= 3
    await broker.close()


async def test_owners_take_turns_and_a_full_queue_refuses_only_those_that_filled_it(broker):
    jobs = ["1a", "2a", "3a", "4a", "5a", "1b", "2b", "3b", "1c"]
    assert [job for job in jobs if not await enqueue(broker, "q", job, limit=4)] == ["5a", "3b"]
    assert await broker.waiting("q") == ["1a", "1b", "1c", "2a", "2b", "3a", "4a"]
    claims = [await broker.claim_for_others("q", {"a", "b"}) for _ in range(2)]
    assert claims == [b"body of 1c", None]
    assert "1c" not in await broker.waiting("q")


async def test_redis_and_memory_order_any_arrivals_and_claims_alike(redis_server):
    rng, brokers = random.Random(0), (MemoryBroker(), RedisBroker(redis_server.url))
    for number in range(400):
        owner, claims = rng.choice("aaabbc"), rng.random() < 0.3
        for broker in brokers:
            await broker.enqueue("q", str(number), b"body", owner=owner, limit=12, ttl_s=60)
            if claims:
                await broker.claim(["q"], BRIEF_S)
        assert await brokers[0].waiting("q") == await brokers[1].waiting("q")
    assert await brokers[1].command("HLEN", _key("owners", "q")) < 30
    await brokers[1].close()
