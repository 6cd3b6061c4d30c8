"""Child processes that are restarted when they die, and never outlive their parent."""

import asyncio
import ctypes
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from gateway.errors import SetupError

_POLL_S = 0.05
_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.5, 30.0
_PR_SET_PDEATHSIG = 1

logger = logging.getLogger(__name__)


@asynccontextmanager
async def child(
    name: str,
    command: Callable[[], Sequence[str]],
    has_worked: Callable[[], bool],
    environment: dict[str, str],
    shared_fds: Sequence[int] = (),
) -> AsyncIterator[None]:
    """Keeps `command` running while the block lasts.

    One that dies before it `has_worked` would only die again, so that is an error.
    """
    process = _spawn(command(), environment, shared_fds)

    async def restart() -> None:
        """Starts the process again whenever it dies, after a delay that grows."""
        nonlocal process
        delay_s = _FIRST_DELAY_S
        while True:
            started = time.monotonic()
            while (status := process.poll()) is None:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
            ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            if not has_worked():
                hint = " It may have run out of memory." if status == -signal.SIGKILL else ""
                raise SetupError(f"{name} {ending} while starting.{hint}")
            if time.monotonic() - started > 2 * _LONGEST_DELAY_S:
                delay_s = _FIRST_DELAY_S
            logger.error("%s %s, and restarts in %g s.", name, ending, delay_s)
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, _LONGEST_DELAY_S)
            process = _spawn(command(), environment, shared_fds)

    try:
        async with asyncio.TaskGroup() as group:
            task = group.create_task(restart())
            yield
            task.cancel()
    finally:
        # By now no request is left for it, and it holds nothing that lasts.
        process.send_signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGINT)
        try:
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(process.wait, 3)
        finally:
            process.kill()
            process.wait()


def _spawn(command: Sequence[str], environment: dict[str, str], shared_fds: Sequence[int]) -> subprocess.Popen[bytes]:
    """Starts a process that, on Linux, dies with this one."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    return subprocess.Popen(
        command,
        pass_fds=shared_fds,
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        # Out of reach of the terminal's Ctrl-C, so that the parent decides the order in which things stop.
        start_new_session=True,
        preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)) if prctl else None,
    )
