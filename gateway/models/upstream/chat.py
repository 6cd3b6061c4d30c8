"""A chat task as a streamed chat completion."""

import asyncio
from contextlib import suppress
from functools import partial

import aiohttp
import msgspec

from gateway.broker.messages import Chat, Done, Failed
from gateway.models.upstream.client import Client, Deliver, Extend, json_body
from gateway.models.upstream.failures import CONTEXT_EXCEEDED
from gateway.models.upstream.reply import Reply, StreamError
from gateway.models.upstream.request import Json, without_oldest

# Once the reply is whole, only its usage is still to come.
_USAGE_WAIT_S = 2


async def chat(client: Client, task: Chat, body: Json, deliver: Deliver) -> Done | Failed:
    """Streams a reply from the server. Asks again only while nothing has been delivered, so no text is repeated."""
    if task.resume:
        # The server would start from the beginning, and the client would get the same text twice.
        return client.failures.of("cannot resume a reply that a lost worker began", "worker_lost", 503, 1)
    while True:
        reply = Reply()
        read = partial(_read, client, reply, deliver)
        ending = await client.post("/chat/completions", json_body(msgspec.json.encode(body)), read)
        if isinstance(ending, Done):
            return ending
        may_shorten = task.drop_oldest and ending.code == CONTEXT_EXCEEDED and not reply.tokens
        if not (may_shorten and (fewer := without_oldest(body["messages"]))):
            return ending
        body = {**body, "messages": fewer}


async def _read(
    client: Client, reply: Reply, deliver: Deliver, response: aiohttp.ClientResponse, extend: Extend
) -> Done | Failed:
    """Reads a chat completion's event stream, and delivers its tokens."""
    if response.content_type != "text/event-stream":
        return client.failures.of("did not answer with an event stream", "upstream_error", 502)
    try:
        while not reply.finish_reason and (line := await response.content.readline()):
            # Only tokens count as progress, since a stuck server may go on sending comments.
            if tokens := reply.read(line):
                deliver([*tokens])
                extend(client.options.stall_timeout_s)
    except StreamError as error:
        return client.failures.of_stream(error.args[0])
    if not reply.finish_reason:
        return client.failures.disconnected()
    deliver([*reply.held()])
    extend(2 * _USAGE_WAIT_S)
    with suppress(TimeoutError, aiohttp.ClientError, OSError, StreamError):
        async with asyncio.timeout(_USAGE_WAIT_S):
            async for line in response.content:
                deliver([*reply.read(line)])
    return reply.done()
