"""Starts the product's own processes on loopback, and stops them again."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import product
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parent.parent
# scripts/test unpacks Pipecat's wheel here, for its copy of a model that a mirror of the hub may lack.
TURN_MODEL = Path(sys.prefix, "pipecat-wheel/pipecat/audio/turn/smart_turn/data/smart-turn-v3.2-cpu.onnx")
# The first start of the starter models downloads them.
START_TIMEOUT_S = 600
METRICS_KEY = "for-prometheus"
METRICS_CREDENTIAL = {"authorization": f"Bearer {METRICS_KEY}"}
_PORTS = iter(range(20_000, 32_000, 3))
_CLAIMS = []


def wait_until(condition, timeout_s=30):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still not true after {timeout_s} s"
        time.sleep(0.05)
    return value


def free_port():
    """A port for a process to bind at any later time, by TCP and UDP. So is the next, which baresip takes for TLS.

    The kernel gives no connection a port this low. A socket kept on the third warns other test processes off.
    """
    for port in _PORTS:
        with suppress(OSError), ExitStack() as probes:
            claim = probes.enter_context(socket.socket())
            claim.bind(("127.0.0.1", port + 2))
            for each, kind in product((port, port + 1), (socket.SOCK_STREAM, socket.SOCK_DGRAM)):
                probes.enter_context(socket.socket(type=kind)).bind(("127.0.0.1", each))
            _CLAIMS.append(claim.dup())
            return port
    raise AssertionError("Every port for tests is taken")


class Server:
    """One `omni-gateway` process. Only `serve` and `api` have a URL."""

    def __init__(self, process, folder):
        self.process = process
        self.folder = folder

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def wait_for_log(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log())
            assert match or not ended, f"The process ended:\n{self.log()}"
            return match

        return wait_until(found, START_TIMEOUT_S)

    @cached_property
    def url(self):
        return self.wait_for_log(r"Listening on (http://\S+:\d+)")[1]

    @cached_property
    def http(self):
        return httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    @cached_property
    def client(self):
        return self.client_with("unused")

    def client_with(self, key):
        transport = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120, http_client=transport)

    def samples(self, name, **labels):
        """The samples with those labels, from one scrape. A worker's figures are up to two seconds old."""
        families = text_string_to_metric_families(self.http.get("/metrics", headers=METRICS_CREDENTIAL).text)
        named = [sample for family in families for sample in family.samples if sample.name == name]
        return [sample for sample in named if labels.items() <= sample.labels.items()]

    def metric(self, name, **labels):
        return sum(sample.value for sample in self.samples(name, **labels))

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextmanager
def launch(*arguments, config="", env=None):
    """Runs `omni-gateway *arguments`, without waiting for it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.toml").write_text(config)
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("GATEWAY_")}
        environment = {**inherited, "PYTHONPATH": str(ROOT), "XDG_DATA_HOME": name, "GATEWAY_METRICS_KEY": METRICS_KEY}
        environment |= {"GATEWAY_TURN_MODEL": str(TURN_MODEL)} if TURN_MODEL.exists() else {}
        environment |= env or {}
        command = [sys.executable, "-m", "gateway", *map(str, arguments), "--config", folder / "config.toml"]
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)
        server = Server(process, folder)
        try:
            yield server
        except BaseException:
            print(server.log()[-8000:])
            raise
        finally:
            process.send_signal(signal.SIGCONT)
            process.send_signal(signal.SIGINT)
            try:
                process.wait(15)
            finally:
                process.kill()


@contextmanager
def serve(*arguments, config="", env=None):
    """Runs `omni-gateway serve` until every model is ready."""
    with launch("serve", "--port", "0", *arguments, config=config, env=env) as server:
        server.wait_for_log("is ready at")
        yield server


class RedisServer:
    """A Redis that keeps nothing, on a port that it gets back after `stop` and `start`."""

    def __init__(self, *options, config=None):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._options = options
        self._program = ["redis-server", *([config] if config else [])]

    def start(self):
        command = [*self._program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *self._options]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=tempfile.gettempdir())
        wait_until(self._listening)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
