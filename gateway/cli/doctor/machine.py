"""The checks that load no weights."""

import asyncio
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from huggingface_hub import auth_check, constants, scan_cache_dir
from huggingface_hub.errors import CacheNotFound, GatedRepoError, HFValidationError, RepositoryNotFoundError

from gateway.broker.base import BrokerError
from gateway.broker.redis import RedisBroker
from gateway.cli.selection import Selection
from gateway.cli.supervisor import LEAST_REDIS, find_redis
from gateway.config.catalogue import CATALOGUE
from gateway.engine.fallbacks import SETTING, disabled_paths
from gateway.engine.hub import gated_message, unknown_message
from gateway.engine.memory import free_bytes
from gateway.errors import SetupError
from gateway.workers.gpus import GpuSurvey, driver_cuda_version
from gateway.workers.loader import ModelLoader
from gateway.workers.plan import make_plan


class Finding(NamedTuple):
    """One line of the doctor's report."""

    status: Literal["ok", "note", "FAIL"]
    """A note is something that could be better, and does not stop the server."""
    subject: str
    text: str

    def __str__(self) -> str:
        label = f"{self.status:6}{self.subject:9} "
        return label + textwrap.indent(self.text, " " * len(label)).lstrip()


def check_device(survey: GpuSurvey) -> Iterator[Finding]:
    if survey.problem:
        yield Finding(
            "FAIL", "Device", f"The GPU cannot be used. {survey.problem} To do without it, pass --device cpu."
        )
    for index, gpu in enumerate(survey.gpus):
        yield Finding("ok", "Device", f"cuda:{index} is {gpu.name}, with {gpu.total_bytes / 1e9:.1f} GB.")
    yield Finding("ok", "Device", f"The CPU has {free_bytes('cpu') / 1e9:.1f} GB of memory free.")
    driver = driver_cuda_version()
    yield Finding(
        "ok", "Driver", f"NVIDIA's, for CUDA up to {driver}." if driver else "None of NVIDIA's. A CPU needs none."
    )


def check_kernels(device: str) -> Finding:
    """Checks that Triton works by launching a kernel, which is the only sure test that it can build its launcher."""
    import torch

    from gateway.engine.quantization import INT4, multiply, quantize

    try:
        if disabled := disabled_paths():
            return Finding("note", "Kernels", f"{SETTING} turns off: {', '.join(sorted(disabled))}.")
        from gateway.engine import quantized_kernel
        from gateway.engine.kernels import compare

        weight, inputs = quantize(torch.eye(64, device=device), INT4), torch.ones(1, 64, device=device)
        compare(quantized_kernel.multiply(inputs, weight), multiply(inputs, weight))
    except SetupError as error:
        return Finding("FAIL", "Kernels", str(error))
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
        remedy = "It needs a C compiler and Python.h: on Debian, `apt install gcc python3-dev`."
        return Finding("note", "Kernels", f"Triton cannot launch one, so a GPU will be slower ({cause}). {remedy}")
    return Finding("ok", "Kernels", "Triton compiled and launched one.")


def check_redis(url: str | None, *, for_voices: bool = False) -> Finding:
    """Whether the queue, or else the voices, can be kept there. The URL may hold a password, so it is never shown."""
    subject, setting = ("Voices", "--voices-redis") if for_voices else ("Redis", "--redis")
    if url is None:
        if program := find_redis():
            return Finding("ok", "Redis", f"`serve` will start {program}.")
        remedy = f"Install redis-server {LEAST_REDIS} or valkey-server to give the workers processes of their own."
        return Finding("note", "Redis", f"None is on PATH, so everything will run in one process. {remedy}")
    try:
        info = asyncio.run(_redis_info(url))
    except (BrokerError, SetupError) as error:
        return Finding("FAIL", subject, f"It cannot be used. {error} Start it, or correct {setting}.")
    if problem := _redis_problem(info):
        return Finding("FAIL", subject, problem)
    if for_voices and not info.get("aof_enabled"):
        return Finding("FAIL", subject, "A restart would lose custom voices. Set `appendonly yes`.")
    if info.get("maxmemory_policy", "").startswith("volatile"):
        return Finding("note", subject, "When full, it drops jobs and responses. Set `maxmemory-policy noeviction`.")
    return Finding("ok", subject, f"Version {info['redis_version']} answers.")


async def _redis_info(url: str) -> dict[str, Any]:
    broker = RedisBroker(url)
    try:
        return await broker.command("INFO")
    finally:
        await broker.close()


def _redis_problem(info: dict[str, Any]) -> str | None:
    """Why a Redis with this `INFO` cannot be used, if it cannot."""
    if int(str(info["redis_version"]).partition(".")[0]) < LEAST_REDIS:
        return f"It is version {info['redis_version']}. Upgrade it to {LEAST_REDIS} or later."
    if "sentinel_masters" in info:
        return "It is a Sentinel. Name it as redis+sentinel://HOST:PORT/NAME."
    if info.get("cluster_enabled"):
        return "It is a Redis Cluster, which is not supported. Use one primary, with Sentinel for failover."
    if info.get("role") == "slave":
        return "It is a read-only replica. Name the primary, or its Sentinels."
    if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
        return f"With the policy {policy}, it drops any data when full. Set `maxmemory-policy noeviction`."
    if 0 < info.get("maxmemory", 0) <= info.get("used_memory", 0):
        return "It is out of memory. Raise `maxmemory`."
    return None


def check_hub(loaders: Sequence[ModelLoader]) -> Iterator[Finding]:
    """Checks that the hub will give the served models, and the catalogue's gated ones."""
    served = [each.source for each in loaders if each.is_built_in and not Path(each.source).expanduser().is_dir()]
    gated = [entry.source for entry in CATALOGUE.values() if "gated" in entry.licence]
    missing = [source for source in served if source not in _downloaded()]
    for source in dict.fromkeys([*served, *gated]):
        status: Literal["note", "FAIL"] = "FAIL" if source in missing else "note"
        try:
            auth_check(source)
            if source in gated:
                yield Finding("ok", "Gated", f"You have access to {source}.")
        except GatedRepoError:
            yield Finding(status, "Gated", gated_message(source))
        except (RepositoryNotFoundError, HFValidationError):
            yield Finding(status, "Hub", unknown_message(source))
        except Exception as error:  # The hub's client passes on those of its HTTP library.
            remedy = "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or name a folder that holds the model."
            need = f"{', '.join(missing)} must be downloaded. {remedy}" if missing else "Nothing needs downloading."
            if source in served:
                yield Finding(
                    "FAIL" if missing else "note", "Hub", f"It does not answer ({type(error).__name__}). {need}"
                )
                return
            yield Finding("note", "Gated", f"Access to {source} could not be checked ({type(error).__name__}).")
    if served:
        need = f"Still to download: {', '.join(missing)}." if missing else "Every model has files in the cache."
        yield Finding("ok", "Hub", f"It answers. {need}")


def _downloaded() -> set[str]:
    """The repositories with weights in the cache. Planning memory fetches only the small files."""
    try:
        repos = scan_cache_dir(constants.HF_HUB_CACHE).repos
    except CacheNotFound:
        return set()
    files = ((repo, file) for repo in repos for revision in repo.revisions for file in revision.files)
    return {repo.repo_id for repo, file in files if file.file_name.endswith((".safetensors", ".onnx"))}


def check_plans(selection: Selection) -> Iterator[Finding]:
    """Checks that each device's models fit in its free memory."""
    for device, loaders in selection.workers:
        try:
            if (plan := make_plan(loaders, device, free_bytes(device), None)).allocations:
                yield Finding("ok", "Memory", str(plan))
        except SetupError as error:
            yield Finding("FAIL", "Memory", str(error))
