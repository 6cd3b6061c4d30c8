"""What every long-running command has in common: its environment, its log, and how signals end it."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn, cast

from gateway.config.cpus import usable_cpus, visible_cpus
from gateway.errors import SetupError, first_error
from gateway.telemetry.logs import set_up_logging
from gateway.telemetry.traces import flush_traces, set_up_tracing

# Read by libraries as they load. Threads that spin while idle make steps many times slower on a busy machine.
_ENVIRONMENT = {
    "OMP_WAIT_POLICY": "PASSIVE",
    # Some 20 µs, which bridges the gap between two layers' products. Ten times as long is ruinous on a busy core.
    "GOMP_SPINCOUNT": "1000",
    "KMP_BLOCKTIME": "0",
    "OPENBLAS_NUM_THREADS": "1",
    # Lets a GPU reuse what loading has freed, whatever its sizes.
    **({"PYTORCH_ALLOC_CONF": "expandable_segments:True"} if sys.platform == "linux" else {}),
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PROMETHEUS_DISABLE_CREATED_SERIES": "True",
}

logger = logging.getLogger(__name__)


def set_up_process() -> None:
    """Sets the environment that libraries read as they load, and starts the log."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if (cpus := usable_cpus()) < visible_cpus():
        for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS"):
            os.environ.setdefault(name, str(cpus))
    # transformers imports torchao if it can, which takes seconds and prints warnings. Quantising undoes this.
    sys.modules.setdefault("torchao", cast(Any, None))
    try:
        set_up_logging()
    except SetupError as error:
        sys.exit(f"omni-gateway: {error}")


def new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def run_to_exit(main: Callable[[asyncio.Event], Awaitable[None]], reload: asyncio.Event | None = None) -> NoReturn:
    """Runs `main` on an event loop, and then ends the process.

    SIGTERM sets the event, which asks `main` to finish its work. Ctrl-C, or a second SIGTERM, cancels it.

    SIGHUP sets `reload`.
    """
    set_up_tracing()
    _allow_many_connections()

    async def supervised() -> None:
        """Runs `main` with the signal handlers in place."""
        loop, drain = asyncio.get_running_loop(), asyncio.Event()
        task = asyncio.ensure_future(main(drain))

        def stop() -> None:
            # A second cancellation would cut the clean-up short.
            if not task.cancelling():
                task.cancel()

        if sys.platform == "win32":  # Its loop takes no signal handlers, and only Ctrl-C can be caught.
            signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(stop))
        else:
            loop.add_signal_handler(signal.SIGTERM, lambda: stop() if drain.is_set() else drain.set())
            loop.add_signal_handler(signal.SIGINT, stop)
            loop.add_signal_handler(signal.SIGHUP, reload.set if reload else _explain_no_reload)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    status = 0
    try:
        new_event_loop().run_until_complete(supervised())
    except* SetupError as errors:
        print(f"omni-gateway: {first_error(errors)}", file=sys.stderr)
        status = 1
    except* Exception:
        logger.exception("The process failed.")
        status = 1
    flush_traces()
    sys.stdout.flush()
    sys.stderr.flush()
    # An ordinary exit would wait for threads that may be in the middle of a download or a step.
    os._exit(status)


def _explain_no_reload() -> None:
    logger.warning("A worker does not reload its configuration. Start another, and send this one SIGTERM.")


def _allow_many_connections() -> None:
    """Raises the limit on open files.

    The usual soft limit of 1,024 open files is only there for programs that use `select`.
    """
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS states no hard limit, and yet refuses more than this.
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10240) if hard == resource.RLIM_INFINITY else hard, hard))
