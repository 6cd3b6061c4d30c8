"""What browsers send, and which of their pages may use the server."""

import json
import socket
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from gateway.config import Access
from gateway.errors import ApiError
from gateway.http.origins import OriginPolicy
from tests.access.keys import bearer, say
from tests.api.calls import SPEECH, TRANSCRIPTIONS, refusal

PAGE = "https://app.example"
PREFLIGHT = {"origin": PAGE, "access-control-request-method": "POST"}


def first_event(server, origin, host=None, **options):
    """The socket goes to loopback whatever `host` says, as after DNS rebinding."""
    address = urlsplit(server.url)
    connection = socket.create_connection((address.hostname, address.port))
    with connect(f"ws://{host or address.netloc}/v1/realtime", sock=connection, origin=origin, **options) as call:
        return json.loads(call.recv(10))["type"]


@pytest.mark.parametrize("origin", [PAGE, "null", "http://127.0.0.1:1", "http://localhost"])
def test_without_keys_another_origin_can_neither_post_nor_call(fake, origin):
    headers = {"origin": origin}
    for reply in (
        fake.http.post(SPEECH, content='{"input": "Hi."}', headers=headers | {"content-type": "text/plain"}),
        fake.http.post(TRANSCRIPTIONS, files={"file": b"RIFF"}, headers=headers),
        fake.http.options(SPEECH, headers=PREFLIGHT | headers),
    ):
        assert refusal(reply, 403)["code"] == "origin_not_allowed"
        assert "access-control-allow-origin" not in reply.headers
        assert "Add its origin to `access.origins`" in reply.headers["x-gateway-error"]
    with pytest.raises(InvalidStatus, match="403"):
        first_event(fake, origin)


def test_without_keys_another_site_can_link_to_the_server_but_not_embed_it(fake):
    def status(use):
        return fake.http.get("/health", headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": use}).status_code

    assert [status(use) for use in ("document", "iframe", "script", "empty")] == [200, 403, 403, 403]


@pytest.mark.parametrize("host", ["rebound.example:8000", "localhost.rebound.example", "127.0.0.1.rebound.example"])
def test_dns_rebinding_does_not_make_a_page_the_servers_own(fake, host):
    headers = {"host": host, "sec-fetch-site": "same-origin"}
    assert refusal(fake.http.get("/v1/models", headers=headers), 403)["code"] == "host_not_allowed"
    with pytest.raises(InvalidStatus, match="403"):
        first_event(fake, f"http://{host}", host)


@pytest.mark.parametrize("host", ["localhost:8000", "127.0.0.1:9", "[::1]:8000", "host.docker.internal:8000"])
def test_the_servers_own_page_and_other_clients_need_nothing(fake, host):
    for headers in ({}, {"origin": f"http://{host}"}):
        assert say(fake, "", headers={"host": host, **headers}).status_code == 200
    assert first_event(fake, f"http://{host}", host) == "session.created"


def test_with_keys_a_page_anywhere_reads_replies_and_errors(site):
    http, asked = site.api.http, {"access-control-request-headers": "authorization,content-type,x-stainless-lang"}
    preflight = http.options(SPEECH, headers=PREFLIGHT | asked)
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (204, "*")
    assert preflight.headers["access-control-allow-headers"] == asked["access-control-request-headers"]
    page = {"origin": PAGE, "host": "gateway.example"}
    replies = [say(site.api, "ann", headers=page), say(site.api, "nobody", headers=page)]
    replies += [http.get(path, headers=page | bearer("ann")) for path in ("/v1/nothing", SPEECH)]
    assert [reply.status_code for reply in replies] == [200, 401, 404, 405]
    for reply in replies:
        assert reply.headers["access-control-allow-origin"] == "*"
        assert {"x-request-id", "retry-after"} < set(reply.headers["access-control-expose-headers"].split(", "))
    assert "access-control-allow-origin" not in http.get("/metrics", headers=page).headers
    protocols = ["realtime", "openai-insecure-api-key.sk-ann"]
    assert first_event(site.api, PAGE, subprotocols=protocols) == "session.created"


@pytest.mark.parametrize("has_keys", [False, True])
def test_configured_origins_replace_the_default(has_keys):
    origins = OriginPolicy(Access(["HTTPS://App.example:443/"]), has_keys=has_keys, on_loopback=True)
    request = {"host": "localhost", "origin": PAGE}
    origins.check(request)
    assert origins.reply_headers(request, SPEECH)["access-control-allow-origin"] == PAGE
    for other in ("http://app.example", "https://app.example.net", "https://app.example:8443"):
        with pytest.raises(ApiError, match=r"access\.origins"):
            origins.check(request | {"origin": other})


def test_on_a_network_any_host_is_taken_until_some_are_named():
    OriginPolicy(Access(), has_keys=False, on_loopback=False).check({"host": "gpu-box:8000"})
    origins = OriginPolicy(Access(hosts=["GPU-box"]), has_keys=False, on_loopback=False)
    origins.check({"host": "gpu-box:8000"})
    with pytest.raises(ApiError, match=r"access\.hosts"):
        origins.check({"host": "rebound.example:8000"})
