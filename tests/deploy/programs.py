"""The programs that a deployment is made of, and the files that configure them."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
import yaml

from tests.servers import ROOT

DEPLOY = ROOT / "deploy"
SECRETS = {
    "GATEWAY_API_KEYS": "a-key",
    "REDIS_PASSWORD": "0a1b2c",
    "GRAFANA_PASSWORD": "3d4e5f",
    "GATEWAY_METRICS_KEY": "6a7b8c",
}
PROMETHEUS = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
ALERTS = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/omni-gateway.json").read_text())


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def running(*command):
    with subprocess.Popen(command) as process:
        try:
            yield
        finally:
            process.terminate()


def compose_services(*options, variables=SECRETS):
    """As Compose resolves them, whatever is in the checkout's .env file."""
    docker = shutil.which("docker")
    has_plugin = docker and subprocess.run([docker, "compose", "version"], capture_output=True).returncode == 0
    command = [docker, "compose"] if has_plugin else [program("docker-compose")]
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ} | variables
    text = output(*command, "--env-file", os.devnull, *options, "config", "--format=json", cwd=ROOT, env=environment)
    return json.loads(text)["services"]
