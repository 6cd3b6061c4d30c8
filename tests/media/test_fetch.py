"""Every request here goes to a loopback server that the test itself runs."""

import asyncio
import gzip
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import aiohttp
import pytest

from gateway.errors import MediaError
from gateway.media.fetch import Fetcher, is_public_address

MAX_BYTES = 1000


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        self.server.connections += 1
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.server.cookies.append(self.headers["Cookie"])
        match self.path.split("/", 2)[1:]:
            case ["bytes", count]:
                self.reply(200, {"Content-Length": count, "Set-Cookie": "seen=1"}, bytes(int(count)))
            case ["unsized", count]:
                self.reply(200, {}, bytes(int(count)))
            case ["gzip", count]:
                self.reply(200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(int(count))))
            case ["bad-gzip"]:
                self.reply(200, {"Content-Encoding": "gzip"}, b"not compressed at all")
            case ["promise", count]:
                self.reply(200, {"Content-Length": count}, b"x")
            case ["hops", count]:
                self.reply(302, {"Location": "/bytes/3" if count == "1" else f"/hops/{int(count) - 1}"})
            case ["to", location]:
                self.reply(302, {"Location": unquote(location)})
            case ["drip"]:
                self.reply(200, {})
                while not self.server.stopping.wait(0.05):
                    self.wfile.write(b"x")
            case ["garbage"]:
                self.wfile.write(b"this is not HTTP\r\n\r\n")
            case _:
                self.reply(404, {})

    def reply(self, status, headers, body=b""):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def serve(host):
    with ThreadingHTTPServer((host, 0), Handler) as server:
        server.url = f"http://{host}:{server.server_port}"
        server.connections, server.cookies, server.stopping = 0, [], threading.Event()
        thread = threading.Thread(target=server.serve_forever, args=[0.005])
        thread.start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()
            thread.join()


@pytest.fixture
def server():
    with serve("127.0.0.1") as running:
        yield running


@pytest.fixture
def forbidden():
    with ExitStack() as stack:
        try:
            running = stack.enter_context(serve("127.0.0.2"))
        except OSError:
            pytest.skip("this system has no second loopback address")
        yield running


def fetch(*urls, timeout_s=30, allowed=("127.0.0.1/32",)):
    fetcher = Fetcher(max_bytes=MAX_BYTES, timeout_s=timeout_s, allowed_networks=allowed)

    async def run():
        try:
            return [await fetcher.fetch(url) for url in urls][-1]
        finally:
            await fetcher.close()

    return asyncio.run(run())


def failure(url, **options):
    with pytest.raises(MediaError) as caught:
        fetch(url, **options)
    return caught.value


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "172.32.0.1", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808", "2002:808:808::"]
)
def test_public_addresses(address):
    assert is_public_address(address)


@pytest.mark.parametrize(
    "address",
    [
        *("10.0.0.1", "172.16.0.1", "192.168.1.1", "127.0.0.1", "169.254.1.1", "100.64.0.1", "0.0.0.0"),
        *("224.0.0.1", "240.0.0.1", "255.255.255.255", "192.0.0.9", "198.18.0.1", "203.0.113.1"),
        *("::", "::1", "fe80::1%eth0", "fc00::1", "fec0::1", "ff0e::1", "2001:db8::1", "2001::1", "::127.0.0.1"),
        *("::ffff:10.0.0.1", "::ffff:224.0.0.1", "2002:7f00:1::", "64:ff9b::a00:1", "64:ff9b:1::808:808"),
        *("", "localhost", "0177.0.0.1", "2130706433"),
    ],
)
def test_other_addresses(address):
    assert not is_public_address(address)


@pytest.mark.parametrize("route", ["bytes", "unsized", "gzip"])
def test_the_size_limit_applies_to_the_content(server, route):
    assert fetch(f"{server.url}/{route}/{MAX_BYTES}") == bytes(MAX_BYTES)
    error = failure(f"{server.url}/{route}/{MAX_BYTES + 1}")
    assert error.code == "limit_exceeded"
    assert "1,001 bytes" in error.message
    assert "1,000 bytes" in error.message


def test_a_declared_size_over_the_limit_is_refused_unread(server):
    assert "5,000,000 bytes" in failure(f"{server.url}/promise/5000000").message


def test_five_redirects_are_followed_and_no_more(server):
    assert fetch(f"{server.url}/hops/5") == bytes(3)
    assert "more than 5" in failure(f"{server.url}/hops/6").message


def test_an_address_that_is_not_allowed_is_never_connected_to(server):
    assert failure(f"{server.url}/bytes/3", allowed=()).code == "url_refused"
    assert server.connections == 0


def test_the_address_rule_applies_to_each_redirect(server, forbidden):
    url = f"{server.url}/to/{forbidden.url}/bytes/3"
    assert failure(url).code == "url_refused"
    assert forbidden.connections == 0
    assert fetch(url, allowed=["127.0.0.0/30"]) == bytes(3)


def test_a_name_is_judged_by_the_address_it_resolves_to(server, monkeypatch):
    answer = socket.getaddrinfo("127.0.0.1", server.server_port, type=socket.SOCK_STREAM)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: answer)
    monkeypatch.setattr(aiohttp.connector, "DefaultResolver", aiohttp.ThreadedResolver)
    url = f"http://media.invalid:{server.server_port}/bytes/3"
    assert failure(url, allowed=()).code == "url_refused"
    assert server.connections == 0
    assert fetch(url, url) == bytes(3)
    assert server.cookies == [None, None]


def test_only_http_is_fetched(server, tmp_path):
    (tmp_path / "private").write_bytes(b"secret")
    file_url = (tmp_path / "private").as_uri()
    for url in (file_url, server.url.replace("http", "ws"), server.url.removeprefix("http://"), "http://", "http://["):
        assert failure(url).code == "invalid_url"
    assert failure(f"{server.url}/to/{file_url}").code == "url_refused"


def test_proxies_in_the_environment_are_ignored(server, monkeypatch):
    with serve("127.0.0.1") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert fetch(f"{server.url}/bytes/3") == bytes(3)
        assert proxy.connections == 0


def test_the_time_limit_covers_the_whole_download(server):
    assert "time limit of 0.3 seconds" in failure(f"{server.url}/drip", timeout_s=0.3).message


@pytest.mark.parametrize(
    ("route", "cause"),
    [("missing", "404"), ("promise/50", "incomplete"), ("garbage", "broken"), ("bad-gzip", "broken")],
)
def test_a_bad_reply_is_a_failed_fetch(server, route, cause):
    error = failure(f"{server.url}/{route}")
    assert error.code == "fetch_failed"
    assert cause in error.message
