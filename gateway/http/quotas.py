"""Holds each key to its request rate and concurrency, over all the API processes that share a broker."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from gateway.broker.base import WINDOW_S, BrokerError
from gateway.errors import ApiError
from gateway.pipelines.context import RequestContext
from gateway.pipelines.retries import broker_unavailable

_RENEWALS_PER_LEASE = 3
# A client can see its reply end, and ask again, a moment before that reply's permit is free.
_HANDOVER_S = 0.1

_keepers: set[asyncio.Task[None]] = set()


class OverQuota(ApiError):
    """The 429 for an API key that is at its own limit."""

    def __init__(self, limit: str, retry_after_s: float) -> None:
        message = f"This API key is at its limit of {limit}. Try again in {_duration(retry_after_s)}."
        super().__init__(message, "rate_limit_exceeded", status=429, retry_after_s=retry_after_s)

    @property
    def outcome(self) -> str:
        """Its label in the metrics, which differs from a full queue's since more workers would not help."""
        return "limited"


@asynccontextmanager
async def within_quota(context: RequestContext, headers: dict[str, str]) -> AsyncIterator[None]:
    """Counts one request or call while the block lasts. Adds OpenAI's rate-limit headers, even if it refuses."""
    if context.key.requests_per_minute or context.key.concurrency:
        await _admit(context, headers)
    if not context.key.concurrency:
        yield
        return
    ended = asyncio.Event()
    keeper = asyncio.create_task(_keep_permit(context, ended))
    _keepers.add(keeper)
    keeper.add_done_callback(_keepers.discard)
    try:
        yield
    finally:
        ended.set()


async def _admit(context: RequestContext, headers: dict[str, str]) -> None:
    """Counts the request against its key's limits, and sets the rate-limit headers. Raises `OverQuota`."""
    services, key, rate = context.services, context.key, context.key.requests_per_minute
    if not services.dispatcher.connected:
        raise broker_unavailable(services.dispatcher.failure)
    cost_s, lease_s = WINDOW_S / rate if rate else 0.0, services.config.queue.lease_s
    ask = partial(
        services.broker.admit, key.name, context.request_id, cost_s=cost_s, permits=key.concurrency, ttl_s=lease_s
    )
    verdict, debt_s = await ask()
    if verdict == "full":
        await asyncio.sleep(_HANDOVER_S)
        verdict, debt_s = await ask()
    if rate:
        headers["x-ratelimit-limit-requests"] = str(rate)
        headers["x-ratelimit-remaining-requests"] = str(max(0, rate - math.ceil(round(debt_s / cost_s, 6))))
        headers["x-ratelimit-reset-requests"] = _duration(debt_s)
    if verdict == "too_fast":
        raise OverQuota(f"{rate} requests per minute", max(debt_s + cost_s - WINDOW_S, 0.001))
    if verdict == "full":
        raise OverQuota(f"{key.concurrency} requests and calls at once", 1)


async def _keep_permit(context: RequestContext, ended: asyncio.Event) -> None:
    """Renews a request's concurrency permit until it has ended, and then frees it.

    A permit lapses unless it is renewed, so none outlasts a dead process or is lost when Redis restarts.
    """
    lease_s = ttl_s = context.services.config.queue.lease_s
    while ttl_s:
        with suppress(TimeoutError):
            async with asyncio.timeout(lease_s / _RENEWALS_PER_LEASE):
                await ended.wait()
        ttl_s = 0 if ended.is_set() else lease_s
        with suppress(BrokerError):
            await context.services.broker.hold(context.key.name, context.request_id, ttl_s)


def _duration(seconds: float) -> str:
    """A time as OpenAI's headers write one: 20ms, 1.5s, 1m0s."""
    minutes, ms = divmod(math.ceil(seconds * 1000), 60_000)
    if minutes:
        return f"{minutes}m{ms / 1000:g}s"
    return f"{ms}ms" if 0 < ms < 1000 else f"{ms / 1000:g}s"
