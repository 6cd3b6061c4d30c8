"""Loads on-demand models ahead of their first job."""

import asyncio
from collections.abc import Callable, Iterable
from typing import NoReturn

from gateway.broker.messages import MODEL_STATES, Wake
from gateway.pipelines.context import RequestContext

_REPEAT_S = 1


def wake(context: RequestContext, models: Iterable[str]) -> None:
    """Tells one worker of each model, the furthest awake, that a job is likely to come."""
    dispatcher = context.services.dispatcher
    for model in filter(context.may_use, models):
        hosts = [(worker, host) for worker, host in dispatcher.hosts(model).items() if not host.problem]
        if hosts and all(host.on_demand for _, host in hosts):
            dispatcher.send(min((MODEL_STATES.index(host.state), worker) for worker, host in hosts)[1], Wake(model))


async def keep_awake(context: RequestContext, models: Callable[[], Iterable[str]]) -> NoReturn:
    """Keeps on-demand models loaded for as long as a call lasts, so that a pause in it unloads nothing."""
    while True:
        if context.services.dispatcher.connected:
            wake(context, models())
        await asyncio.sleep(_REPEAT_S)
