"""SIGHUP: takes up a changed configuration, whole or not at all. Requests under way finish on the old one."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from msgspec.structs import replace

from gateway.config import Config
from gateway.errors import SetupError

# Sockets, threads and workers are built from these.
_READ_ONCE = ("limits", "queue", "fetch", "webrtc")

logger = logging.getLogger(__name__)


async def reload_when_asked(asked: asyncio.Event, reload: Callable[[], Awaitable[None]]) -> NoReturn:
    """Calls `reload` each time that `asked` is set, and logs how it went."""
    while True:
        await asked.wait()
        asked.clear()
        try:
            await reload()
        except SetupError as error:
            logger.error("The new configuration is refused, and the old one stays. %s", error)
        except Exception:
            logger.exception("The new configuration is refused, and the old one stays.")
        else:
            logger.info("The configuration is reloaded.")


def reloadable(new: Config, old: Config) -> Config:
    """`new`, with the tables that take a restart as they were."""
    kept = {name: getattr(old, name) for name in _READ_ONCE}
    for name in new.listeners() | old.listeners():
        if getattr(new, name).listen != getattr(old, name).listen:
            kept[name] = getattr(old, name)
    if changed := [f"[{name}]" for name, table in kept.items() if getattr(new, name) != table]:
        logger.warning("The changes to %s take effect at the next start.", " and ".join(changed))
    return replace(new, **kept)
