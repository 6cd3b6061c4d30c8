import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

from gateway.engine.fallbacks import FALLBACKS
from gateway.imports import without_garbage_collection
from tests.fakes import FAKES
from tests.models.real import is_real
from tests.servers import ROOT, TURN_MODEL, RedisServer, serve

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
if TURN_MODEL.exists():
    os.environ.setdefault("GATEWAY_TURN_MODEL", str(TURN_MODEL))

# A property must not fail because the machine paused while its examples were drawn.
settings.register_profile("untimed", suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")


# Started first, so that no process is left with one of them at the end.
LONGEST_GROUPS = [
    "models",
    "starter",
    "web",
    "fleet",
    "realtime",
    "processes",
    "engine",
    "api",
    "phone",
    "access",
    "workers",
]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with without_garbage_collection():
        return (yield)


def pytest_collection_modifyitems(items):
    """Gives a folder's tests to one process, and all that use `starter` to one, so that each server starts once."""

    def group(item):
        return "starter" if "starter" in item.fixturenames else item.path.parent.name

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
    items.sort(key=lambda item: [*LONGEST_GROUPS, group(item)].index(group(item)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def no_fast_path_gives_way():
    """A fallback gives the right result, so a test of a fast path would pass without having used it."""
    yield
    given_up = set(FALLBACKS)
    FALLBACKS.clear()
    assert not given_up


@pytest.fixture
def caplog(caplog):
    """An earlier test's connection complains whenever it happens to be collected, which must not fail this one."""
    caplog.handler.filters = [lambda record: not (record.name == "asyncio" and "Unclosed" in str(record.msg))]
    return caplog


@pytest.fixture(scope="session")
def starter():
    """A default server, on real weights. Granite's are a large download, so SmolLM2's stand in unless asked for."""
    with serve(config="" if is_real("granite") else 'models.granite.source = "smollm2"') as server:
        yield server


@pytest.fixture(scope="session")
def fake():
    """The models of `tests.fakes`, and the `assistant` made of them."""
    with serve(config=FAKES) as server:
        yield server


@pytest.fixture
def redis_server():
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server on PATH")
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def jfk():
    path = ROOT.parent / "shared/data/jfk.flac"
    if not path.exists():
        pytest.skip("needs ../shared/data/jfk.flac")
    return path


@pytest.fixture
def anyio_backend():
    return "asyncio"
