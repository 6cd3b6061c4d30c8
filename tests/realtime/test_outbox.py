"""Events that are written at once, and those that wait for room."""

import asyncio
import json
import random

import pytest

from gateway.realtime.outbox import Outbox


@pytest.mark.anyio
@pytest.mark.parametrize("seed", range(5))
async def test_events_keep_their_order_however_the_socket_fills_and_empties(seed):
    rng, sent = random.Random(seed), []

    def write_now(message):
        if has_room := rng.random() < 0.7:
            sent.append(("at once", message))
        return has_room

    async def send(message):
        await asyncio.sleep(0)
        sent.append(("later", message))

    outbox = Outbox(beta=False, write_now=write_now)
    delivering = asyncio.create_task(outbox.deliver(send))
    for number in range(100):
        outbox.send("count", number=number)
        for _ in range(rng.randrange(4)):
            await asyncio.sleep(0)
    outbox.close()
    outbox.send("too late")
    await delivering
    assert [json.loads(message)["number"] for _, message in sent] == list(range(100))
    assert {way for way, _ in sent} == {"at once", "later"}
