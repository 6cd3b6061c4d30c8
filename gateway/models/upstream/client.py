"""Sends requests to an upstream server, and turns whatever goes wrong into a failure for the client."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError

from gateway import __version__
from gateway.broker.messages import Done, Event, Failed
from gateway.models.upstream.failures import Failures
from gateway.models.upstream.options import Options

_CONNECT_S = 10
# Less than the 5 s after which uvicorn, and so most of these servers, close an idle connection.
_KEEP_ALIVE_S = 4
_LONGEST_LINE_BYTES = 1 << 22
_ERROR_BYTES = 1 << 16
_REPLIES = {"/chat/completions": "a chat completion", "/audio/speech": "speech"}

Deliver = Callable[[list[Event]], None]
Extend = Callable[[float], None]
"""Gives the server that many seconds from now."""
Read = Callable[[aiohttp.ClientResponse, Extend], Awaitable[Done | Failed]]


class Client:
    """The HTTP client for one upstream server."""

    def __init__(self, name: str, options: Options) -> None:
        key = options.read_key(name)
        self.options, self.failures = options, Failures(name, key)
        self._url = options.url.rstrip("/")
        self._headers = {
            "Accept-Encoding": "identity",
            "User-Agent": f"omni-gateway/{__version__}",
            **({"Authorization": f"Bearer {key}"} if key else {}),
        }

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made on first use, since it belongs to the loop that is running."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=_LONGEST_LINE_BYTES // 2,
            headers=self._headers,
        )

    async def problem(self) -> str:
        """Why the server is not ready, or "" if it answers.

        Its list of models is free, and a server with none says 404.
        """
        try:
            async with asyncio.timeout(_CONNECT_S), aiohttp.ClientSession(headers=self._headers) as session:
                status = (await session.get(f"{self._url}/models", allow_redirects=False)).status
        except (aiohttp.ClientError, OSError, ValueError):
            return "its upstream server cannot be reached"
        return f"its upstream server answers with status {status}" if status in (401, 500, 502, 503, 504) else ""

    async def post(self, path: str, body: Callable[[], Any], read: Read) -> Done | Failed:
        """Sends a request and has `read` take its response. Any failure becomes a `Failed`.

        The exceptions' own words stay out of the messages: they hold the server's address, or its headers.
        """
        fail, limit_s = self.failures.of, self.options.first_token_timeout_s

        def extend(seconds: float) -> None:
            """Moves the deadline to that many seconds from now."""
            nonlocal limit_s
            limit_s = seconds
            patience.reschedule(asyncio.get_running_loop().time() + seconds)

        try:
            async with asyncio.timeout(limit_s) as patience, await self._send(path, body) as response:
                return await (read(response, extend) if response.status == 200 else self._refusal(response))
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            return fail(f"cannot be reached ({type(error).__name__})", "upstream_unavailable", 503, 2)
        except TimeoutError:
            return fail(f"sent no token for {limit_s:g} s", "upstream_timeout", 504)
        except (aiohttp.ClientError, OSError):
            return self.failures.disconnected()
        except (ValueError, HttpProcessingError):
            return fail(f"sent something that is not {_REPLIES.get(path, 'a transcript')}", "upstream_error", 502)

    async def _send(self, path: str, body: Callable[[], Any]) -> aiohttp.ClientResponse:
        """Sends the request, and once more if the connection turns out to be closed."""

        async def send() -> aiohttp.ClientResponse:
            return await self._session.post(self._url + path, data=body(), allow_redirects=False)

        try:
            return await send()
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
            # The server may have closed a kept connection just as the request left.
            return await send()

    async def _refusal(self, response: aiohttp.ClientResponse) -> Failed:
        """The failure for a response whose status is not 200."""
        body = await read_up_to(response, _ERROR_BYTES)
        return self.failures.of_status(response.status, body, response.headers.get("Retry-After", ""))


async def read_up_to(response: aiohttp.ClientResponse, size: int) -> bytes:
    try:
        return await response.content.readexactly(size)
    except asyncio.IncompleteReadError as short:
        return short.partial


def json_body(encoded: bytes) -> Callable[[], aiohttp.BytesPayload]:
    return lambda: aiohttp.BytesPayload(encoded, content_type="application/json")
