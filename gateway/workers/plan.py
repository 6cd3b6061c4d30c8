"""One memory plan for all the models of a device, made before any of their weights load."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from gateway.engine.memory import MB, Allocation, MemoryNeeds, least_bytes, share_memory
from gateway.errors import SetupError
from gateway.text.table import format_table
from gateway.workers.loader import ModelLoader, RandomWeights

# For the kernels that a GPU loads, and the gaps that loading weights leaves in its memory.
_GPU_RESERVE_BYTES = 300 * MB
# An on-demand model has a process of its own, with its own torch or, on a GPU, its own CUDA context.
_PROCESS_BYTES = 500 * MB

# What a refusal may suggest, the least harmful first. None leaves a setting to the plan.
_SAVINGS: list[tuple[str, Any]] = [
    ("max_jobs", None),
    ("max_batch", 1),
    ("kv_cache_mb", None),
    ("context_tokens", None),
    ("feature_cache_mb", 64),
    ("precision", "auto"),
    ("precision", "int8"),
    ("context_s", 60),
    ("precision", "int4"),
]


@dataclass(frozen=True)
class MemoryPlan:
    """How a device's free memory is divided among its models."""

    device: str
    free_bytes: int
    allocations: dict[str, Allocation]
    """Leaves out the models that state no needs, such as those on other servers."""
    on_demand: Collection[str] = ()

    @property
    def on_demand_bytes(self) -> int:
        """What the models that stay loaded leave for the others."""
        staying = [each for name, each in self.allocations.items() if name not in self.on_demand]
        return self.free_bytes - sum(each.total_bytes for each in staying)

    def apply(self, loader: ModelLoader) -> ModelLoader:
        """The loader, with the settings that hold its model to its allocation."""
        if (allocation := self.allocations.get(loader.name)) is None:
            return loader
        cache = {"kv_cache_mb": allocation.kv_cache_bytes / MB} if allocation.kv_cache_bytes else {}
        return replace(loader, options=loader.options | {"max_jobs": allocation.streams} | cache)

    def __str__(self) -> str:
        used = sum(each.total_bytes for each in self.allocations.values())
        heading = f"Memory plan for {self.device}: {_gb(used)} of {_gb(self.free_bytes)} free"
        if used > self.free_bytes:
            heading += f", so these take turns: {', '.join(self.on_demand)}"
        return f"{heading}\n{_table(self.allocations)}"


def make_plan(
    loaders: Sequence[ModelLoader],
    device: str,
    free: int,
    random_weights: RandomWeights,
    known: Mapping[str, MemoryNeeds | None] | None = None,
) -> MemoryPlan:
    """Divides a device's memory among the models.

    Raises `SetupError` unless the models that stay loaded fit in `free` bytes with each on-demand one in turn.

    `known` has needs that the families need not be asked for.
    """
    needs: dict[str, MemoryNeeds] = {}
    for loader in loaders:
        stated = known[loader.name] if known and loader.name in known else loader.memory_needs(device, random_weights)
        if stated:
            extra_bytes = _PROCESS_BYTES if loader.on_demand else 0
            needs[loader.name] = replace(stated, least_state_bytes=stated.least_state_bytes + extra_bytes)
    on_demand = [each.name for each in loaders if each.on_demand and each.name in needs]
    on_demand.sort(key=lambda name: needs[name].allocation(0).total_bytes)
    staying = {name: each for name, each in needs.items() if name not in on_demand}
    allocations: dict[str, Allocation] = {}
    for group in [staying | {name: needs[name]} for name in reversed(on_demand)] or [staying]:
        if least_bytes(group) > free:
            least = _table({name: each.allocation(0) for name, each in group.items()})
            advice = _advice([each for each in loaders if each.name in group], group, device, free, random_weights)
            total = _gb(least_bytes(group))
            raise SetupError(f"The models need at least {total}, and {device} has {_gb(free)} free.\n{least}\n{advice}")
        # A model leaves room for as many others as fit beside it, so that they push each other out less often.
        for other in on_demand:
            if least_bytes(larger := group | {other: needs[other]}) <= free:
                group = larger
        for name, share in share_memory(group, free, device).items():
            allocations[name] = min(share, allocations.get(name, share), key=lambda each: each.total_bytes)
    return MemoryPlan(device, free, {name: allocations[name] for name in needs}, on_demand)


def _advice(
    loaders: list[ModelLoader], needs: dict[str, MemoryNeeds], device: str, free: int, random_weights: RandomWeights
) -> str:
    """Says which settings would make the models fit.

    Tries each saving on the largest models first, and keeps those that help until the set fits.
    """
    needs, changes = dict(needs), {}
    current = sorted(loaders, key=lambda each: -needs[each.name].weight_bytes)
    for key, value in _SAVINGS:
        for index, loader in enumerate(current):
            options = {name: each for name, each in (loader.options | {key: value}).items() if each is not None}
            changed, before = replace(loader, options=options), least_bytes(needs)
            with suppress(SetupError):  # Its family has no such setting.
                stated = options != loader.options and changed.memory_needs(device, random_weights)
                if stated and least_bytes(needs | {loader.name: stated}) < before:
                    needs[loader.name], current[index], changes[loader.name, key] = stated, changed, value
            if least_bytes(needs) <= free:
                lines = "\n".join(_setting(*setting, each) for setting, each in changes.items())
                return f"With these changes to the configuration file they need {_gb(least_bytes(needs))}:\n{lines}"
    remedy = "Serve fewer or smaller models, move some to another device, or set `idle_s` so that they take turns."
    return f"No setting brings them below {_gb(least_bytes(needs))}. {remedy}"


def _setting(model: str, key: str, value: Any) -> str:
    """One line of advice: a setting to write in the configuration file, or to remove."""
    path = f"models.{msgspec.json.encode(model).decode()}.{key}"
    return f"  # remove {path}" if value is None else f"  {path} = {msgspec.json.encode(value).decode()}"


def _table(allocations: dict[str, Allocation]) -> str:
    rows = [
        (name, _gb(each.weight_bytes), _gb(each.state_bytes), str(each.streams)) for name, each in allocations.items()
    ]
    return format_table([("MODEL", "WEIGHTS", "STATE", "JOBS"), *rows], indent="  ")


def _gb(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:,.2f} GB"
