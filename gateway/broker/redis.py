"""The broker on Redis 7 or Valkey. Queues and inboxes are lists; a queue holds ids, and each job's body has a key."""

import asyncio
import math
from collections.abc import Awaitable, Collection, Sequence
from typing import Any

from redis.exceptions import AuthenticationError, OutOfMemoryError, ReadOnlyError, RedisError, ResponseError

from gateway.broker.admission import POSITION_FOR_LUA
from gateway.broker.base import UNREACHABLE, WINDOW_S, Admission, Broker, BrokerError, Renewal
from gateway.broker.connection import connect
from gateway.broker.messages import PROTOCOL_VERSION
from gateway.errors import SetupError

_PREFIX = f"gateway:{PROTOCOL_VERSION}:"
_LEASE_KEYS = (_PREFIX + "leases", _PREFIX + "announcements")
_INBOX_TTL_MS = 60_000
_RECEIVE_COUNT = 256
# Longer than any blocking command that is sent, and short enough that a silent Redis becomes a quick error.
_TIMEOUT_S = 5
_PROBLEMS: dict[type, str] = {
    OutOfMemoryError: "is out of memory",
    ReadOnlyError: "is a read-only replica",
    AuthenticationError: "refuses the password",
}

# Beside a queue's list of ids is a hash of their owners. A claim cannot tidy it, so the next job's arrival does.
_ENQUEUE = f"""{POSITION_FOR_LUA}
local jobs, waiting, left = redis.call('LRANGE', KEYS[1], 0, -1), {{}}, {{}}
local flat = redis.call('HGETALL', KEYS[2])
for index = 1, #flat, 2 do left[flat[index]] = flat[index + 1] end
for index, job in ipairs(jobs) do waiting[index], left[job] = left[job] or '', nil end
local position = position_for(ARGV[3], waiting, tonumber(ARGV[4]))
if not position then return 0 end
redis.call('SET', KEYS[3], ARGV[2], 'PX', ARGV[5])
for job in pairs(left) do redis.call('HDEL', KEYS[2], job) end
redis.call('HSET', KEYS[2], ARGV[1], ARGV[3])
if jobs[position] then
    redis.call('LINSERT', KEYS[1], 'BEFORE', jobs[position], ARGV[1])
else
    redis.call('RPUSH', KEYS[1], ARGV[1])
end
redis.call('PEXPIRE', KEYS[1], ARGV[5])
redis.call('PEXPIRE', KEYS[2], ARGV[5])
return 1
"""

_POP_FOR_OTHERS = """
local passed = {}
for _, owner in ipairs(ARGV) do passed[owner] = true end
for _, job in ipairs(redis.call('LRANGE', KEYS[1], 0, -1)) do
    if not passed[redis.call('HGET', KEYS[2], job) or ''] then
        redis.call('LREM', KEYS[1], 1, job)
        return job
    end
end
"""

_WITHDRAW = """
local removed = redis.call('LREM', KEYS[1], 1, ARGV[1])
if removed == 1 then redis.call('DEL', KEYS[2]) end
return removed
"""

# Expiry goes by Redis's clock, so the hosts' clocks need not agree.
_RENEW = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
for _, process in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now)) do
    redis.call('ZREM', KEYS[1], process)
    redis.call('HDEL', KEYS[2], process)
end
local added = redis.call('ZADD', KEYS[1], now + ARGV[3], ARGV[1])
redis.call('HSET', KEYS[2], ARGV[1], ARGV[2])
return {added, redis.call('HGETALL', KEYS[2])}
"""

_RESIGN = """
redis.call('ZREM', KEYS[1], ARGV[1])
redis.call('HDEL', KEYS[2], ARGV[1])
redis.call('DEL', KEYS[3])
"""

# These two count in microseconds. Permits are scored by when they lapse, and a debt is kept as when it will be paid.
_PERMITS = """
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local function hold()
    redis.call('ZADD', KEYS[1], now + ARGV[2], ARGV[1])
    local last = redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2]
    redis.call('PEXPIREAT', KEYS[1], math.ceil(last / 1000))
end
"""

_ADMIT = f"""{_PERMITS}
local cost, permits = tonumber(ARGV[3]), tonumber(ARGV[4])
local debt = math.max(0, (redis.call('GET', KEYS[2]) or now) - now)
if debt + cost > {WINDOW_S * 10**6} then return {{'too_fast', debt}} end
if permits then
    redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
    if redis.call('ZCARD', KEYS[1]) >= permits then return {{'full', debt}} end
    hold()
end
if cost > 0 then redis.call('SET', KEYS[2], now + debt + cost, 'PX', math.ceil((debt + cost) / 1000)) end
return {{'admitted', debt + cost}}
"""

# A group is a list of "size key", oldest first, and their total.
_PUT_WITHIN = """
redis.call('SET', KEYS[3], ARGV[1], 'PX', ARGV[2])
redis.call('RPUSH', KEYS[1], #ARGV[1] .. ' ' .. KEYS[3])
local total = redis.call('INCRBY', KEYS[2], #ARGV[1])
while total > tonumber(ARGV[3]) and redis.call('LLEN', KEYS[1]) > 1 do
    local size, key = string.match(redis.call('LPOP', KEYS[1]), '(%d+) (.+)')
    redis.call('DEL', key)
    total = redis.call('DECRBY', KEYS[2], size)
end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
redis.call('PEXPIRE', KEYS[2], ARGV[2])
"""


class RedisBroker(Broker):
    def __init__(self, url: str) -> None:
        self._redis = connect(url)

    async def enqueue(self, queue: str, job: str, body: bytes, *, owner: str, limit: int | None, ttl_s: float) -> bool:
        keys = (_key("queue", queue), _key("owners", queue), _key("job", job))
        return bool(await self.script(_ENQUEUE, keys, job, body, owner, "" if limit is None else limit, _ms(ttl_s)))

    async def claim(self, queues: Sequence[str], timeout_s: float) -> bytes | None:
        popped = await self.command("BLPOP", *(_key("queue", queue) for queue in queues), timeout_s)
        return await self.command("GETDEL", _key("job", popped[1].decode())) if popped else None

    async def claim_for_others(self, queue: str, owners: Collection[str]) -> bytes | None:
        job = await self.script(_POP_FOR_OTHERS, (_key("queue", queue), _key("owners", queue)), *owners)
        return await self.command("GETDEL", _key("job", job.decode())) if job else None

    async def withdraw(self, queue: str, job: str) -> bool:
        return bool(await self.script(_WITHDRAW, (_key("queue", queue), _key("job", job)), job))

    async def waiting(self, queue: str) -> list[str]:
        return [job.decode() for job in await self.command("LRANGE", _key("queue", queue), 0, -1)]

    async def send(self, inbox: str, *messages: bytes) -> None:
        # Not a script, since Lua would copy and hash every byte of the messages.
        key = _key("inbox", inbox)
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.rpush(key, *messages)
        pipeline.pexpire(key, _INBOX_TTL_MS)
        await _await_reply(pipeline.execute())

    async def receive(self, inbox: str, timeout_s: float) -> list[bytes]:
        popped = await self.command("BLMPOP", timeout_s, 1, _key("inbox", inbox), "LEFT", "COUNT", _RECEIVE_COUNT)
        return popped[1] if popped else []

    async def renew(self, process: str, announcement: bytes, ttl_s: float) -> Renewal:
        added, flat = await self.script(_RENEW, _LEASE_KEYS, process, announcement, _ms(ttl_s))
        return Renewal(not added, {name.decode(): value for name, value in zip(flat[::2], flat[1::2], strict=True)})

    async def resign(self, process: str) -> None:
        await self.script(_RESIGN, (*_LEASE_KEYS, _key("inbox", process)), process)

    async def admit(self, account: str, permit: str, *, cost_s: float, permits: int | None, ttl_s: float) -> Admission:
        keys, limit = (_key("seats", account), _key("debt", account)), "" if permits is None else permits
        verdict, debt_us = await self.script(_ADMIT, keys, permit, int(ttl_s * 1e6), int(cost_s * 1e6), limit)
        return Admission(verdict.decode(), debt_us / 1e6)

    async def hold(self, account: str, permit: str, ttl_s: float) -> None:
        await self.script(_PERMITS + "hold()", (_key("seats", account),), permit, int(ttl_s * 1e6))

    async def put(self, key: str, value: bytes, ttl_s: float) -> None:
        await self.command("SET", _key("value", key), value, "PX", _ms(ttl_s))

    async def put_within(self, group: str, key: str, value: bytes, ttl_s: float, max_bytes: int) -> None:
        keys = _key("group", group), _key("total", group), _key("value", key)
        await self.script(_PUT_WITHIN, keys, value, _ms(ttl_s), max_bytes)

    async def delete(self, key: str) -> bool:
        return bool(await self.command("DEL", _key("value", key)))

    async def get(self, key: str) -> bytes | None:
        return await self.command("GET", _key("value", key))

    async def close(self) -> None:
        await self._redis.aclose()

    async def script(self, script: str, keys: Sequence[str], *arguments: Any) -> Any:
        """Runs a Lua script in Redis."""
        # The scripts are short and Redis caches their compiled form, so sending the text costs next to nothing.
        return await self.command("EVAL", script, len(keys), *keys, *arguments)

    async def command(self, *words: Any) -> Any:
        """Runs one Redis command."""
        return await _await_reply(self._redis.execute_command(*words))


async def _await_reply(request: Awaitable[Any]) -> Any:
    """Awaits a Redis command with a timeout, and turns its failure into a `BrokerError`."""
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            return await request
    except (RedisError, OSError) as error:
        if isinstance(error, ResponseError) and "unknown command" in str(error):
            raise SetupError("The Redis server is too old. Use Redis 7 or later, or Valkey.") from None
        otherwise = "refuses a command" if isinstance(error, ResponseError) else UNREACHABLE
        raise BrokerError(str(error) or type(error).__name__, _PROBLEMS.get(type(error), otherwise)) from error


def _key(kind: str, name: str) -> str:
    return f"{_PREFIX}{kind}:{name}"


def _ms(seconds: float) -> int:
    return math.ceil(seconds * 1000)
