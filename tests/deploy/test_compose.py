"""compose.yaml agrees with the commands, the configuration and Prometheus. None of this needs a Docker engine."""

import re
from pathlib import Path

import pytest
import yaml

from gateway.cli import _parser
from gateway.config import complete, read_config
from tests.deploy.programs import DEPLOY, PROMETHEUS, SECRETS, compose_services
from tests.servers import ROOT

GPU_MODELS = ["vibevoice", "moss-voicegen", "qwen3-omni", "minicpm-v", "personaplex"]
CONFIG = complete(read_config(DEPLOY / "gateway.toml"))


@pytest.fixture(scope="module")
def services():
    return compose_services("--profile=*")


@pytest.fixture(scope="module")
def ours(services):
    """Those that run the project's image, each with its command as the project reads it."""
    return {
        name: service | {"arguments": _parser().parse_args([*service["command"], "--redis=unused"])}
        for name, service in services.items()
        if "build" in service
    }


def test_the_default_services_need_no_gpu_and_load_what_the_api_waits_for(ours):
    assert set(compose_services()) == {"proxy", "api", "redis", "voices", "worker", "prometheus", "grafana"}
    assert (ours["worker"]["arguments"].model, ours["worker"]["arguments"].device) == (CONFIG.serve, "cpu")


@pytest.mark.parametrize("model", GPU_MODELS)
def test_each_family_has_a_profile_with_a_cuda_worker(ours, model):
    service = ours[model]
    assert service["profiles"] == service["arguments"].model == [model]
    assert (service["arguments"].device, service["build"]["args"]) == ("cuda:0", {"TORCH": "cu130"})
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(secret):
    with pytest.raises(AssertionError, match=f"{secret} is missing a value: set it in .env"):
        compose_services(variables=SECRETS | {secret: ""})


def test_the_queue_keeps_nothing_on_disk_and_the_voices_keep_their_volume(services, ours):
    password = SECRETS["REDIS_PASSWORD"]
    for name, appends, volume in (("redis", "no", ("tmpfs", None)), ("voices", "yes", ("volume", "redis"))):
        redis = services[name]
        options = dict(zip(redis["command"][1::2], redis["command"][2::2], strict=True))
        assert options == {"--requirepass": password, "--appendonly": appends, "--save": ""} and "ports" not in redis
        assert [(each["type"], each.get("source"), each["target"]) for each in redis["volumes"]] == [(*volume, "/data")]
    assert ours["api"]["environment"]["GATEWAY_VOICES_REDIS_URL"] == f"redis://:{password}@voices:6379"
    assert {each["environment"]["GATEWAY_REDIS_URL"] for each in ours.values()} == {f"redis://:{password}@redis:6379"}


def test_every_replica_can_start_and_prometheus_can_find_it(ours):
    lookups = [job["dns_sd_configs"][0] for job in PROMETHEUS["scrape_configs"]]
    scraped = {lookup["names"][0]: lookup["port"] for lookup in lookups}
    for name, service in ours.items():
        assert not {"ports", "container_name"} & set(service)
        (known_as,) = set(scraped) & {name, *(service["networks"]["default"] or {}).get("aliases", [])}
        port = service["arguments"].port if name == "api" else service["arguments"].metrics_port
        assert scraped[known_as] == port and f":{port}/" in service["healthcheck"]["test"][1]


def test_processes_have_time_to_drain_and_workers_stop_after_the_api(ours):
    for service in ours.values():
        assert int(service["stop_grace_period"].removesuffix("s")) > CONFIG.queue.drain_s + CONFIG.queue.lease_s
    assert set(ours["api"]["depends_on"]) == {"redis", "voices", *ours} - {"api"}


def test_mounted_files_exist_and_only_loopback_is_published(services):
    for service in services.values():
        assert all(Path(volume["source"]).exists() for volume in service["volumes"] if volume["type"] == "bind")
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))


def test_the_webrtc_file_publishes_the_udp_ports_that_the_api_uses():
    ports = compose_services(f"--file={DEPLOY.parent}/compose.yaml", f"--file={DEPLOY}/compose.webrtc.yaml")["api"][
        "ports"
    ]
    first, last = CONFIG.webrtc.ports
    assert [(port["target"], int(port["published"])) for port in ports] == [(n, n) for n in range(first, last + 1)]
    assert {(port["protocol"], port["host_ip"]) for port in ports} == {("udp", "127.0.0.1")}


def test_prometheus_has_the_key_that_the_api_wants(services):
    (secret,) = services["prometheus"]["secrets"]
    declared = yaml.safe_load((ROOT / "compose.yaml").read_text())["secrets"][secret["source"]]
    assert services["api"]["environment"]["GATEWAY_METRICS_KEY"] == SECRETS[declared["environment"]]
    assert PROMETHEUS["scrape_configs"][0]["authorization"] == {"credentials_file": f"/run/secrets/{secret['source']}"}


def test_the_image_keeps_voices_and_compiled_kernels_in_its_volume():
    dockerfile = (ROOT / "Dockerfile").read_text()
    (volume,) = re.findall(r"^VOLUME (\S+)", dockerfile, re.MULTILINE)
    kept = set(re.findall(rf"(\w+)={volume}/", dockerfile))
    assert kept >= {"GATEWAY_DATA_DIR", "NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"}
