"""Downloads media from URLs that clients supply, without letting them reach the server's own network."""

import asyncio
import io
import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

import aiohttp

from gateway.errors import MediaError

_MAX_REDIRECTS = 5
_READ_BYTES = 1 << 16
_HEADERS = {"User-Agent": "omni-gateway", "Accept-Encoding": "identity"}

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# Special-purpose blocks that some supported Python versions count as global.
_SPECIAL = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "3fff::/20")))


def is_public_address(address: str) -> bool:
    """Whether this is an IP address on the public internet. An IPv4 address wrapped in IPv6 is judged as itself."""
    try:
        ip = ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, IPv6Address):
        wrapped = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        if wrapped is None and ip not in _GLOBAL_UNICAST:
            return False
        ip = wrapped or ip
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _SPECIAL)


class _AddressRefusedError(OSError):
    """The address is neither public nor allowed.

    It is an OSError, so that the connector goes on to the host's others.
    """


class Fetcher:
    """Fetches http(s) URLs from public addresses and `allowed_networks` (CIDR), within a size and a total time."""

    def __init__(self, *, max_bytes: int, timeout_s: float, allowed_networks: Sequence[str] = ()) -> None:
        self._max_bytes = max_bytes
        self._timeout_s = timeout_s
        self._allowed = [ip_network(network, strict=False) for network in allowed_networks]
        self._session: aiohttp.ClientSession | None = None

    async def fetch(self, url: str) -> bytes:
        """Downloads a URL, or raises a `MediaError` that says why not."""
        # Messages never repeat the URL, which may hold a secret, nor what its host resolved to.
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise MediaError("The URL must start with http:// or https:// and name a host.", "invalid_url")
            async with asyncio.timeout(self._timeout_s):
                return await self._download(url)
        except TimeoutError as error:
            message = f"The download did not finish within the time limit of {self._timeout_s:g} seconds."
            raise MediaError(message, "fetch_failed") from error
        except aiohttp.TooManyRedirects as error:
            raise MediaError(f"The URL redirects more than {_MAX_REDIRECTS} times.", "fetch_failed") from error
        except aiohttp.RedirectClientError as error:
            raise MediaError("The URL redirects to something other than an http(s) URL.", "url_refused") from error
        except aiohttp.ClientSSLError as error:
            raise MediaError("No trusted TLS connection could be made to the URL's host.", "fetch_failed") from error
        except aiohttp.ClientConnectorError as error:
            if isinstance(error.os_error, _AddressRefusedError):
                raise MediaError("The URL leads to an address that is not public.", "url_refused") from error
            raise MediaError("The URL's host could not be reached.", "fetch_failed") from error
        except ValueError as error:
            raise MediaError("The URL is not valid.", "invalid_url") from error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise MediaError("The URL's server sent a broken or incomplete reply.", "fetch_failed") from error

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def _download(self, url: str) -> bytes:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(socket_factory=self._open_socket),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers=_HEADERS,
                timeout=aiohttp.ClientTimeout(),
                trust_env=False,
            )
        # aiohttp gives up on reaching its maximum, not on passing it.
        async with self._session.get(url, max_redirects=_MAX_REDIRECTS + 1) as response:
            if response.status != 200:
                raise MediaError(f"The URL's server answered with HTTP status {response.status}.", "fetch_failed")
            self._check_size(response.content_length or 0)
            body = io.BytesIO()
            async for piece in response.content.iter_chunked(_READ_BYTES):
                self._check_size(body.tell() + len(piece))
                body.write(piece)
            return body.getvalue()

    def _open_socket(self, address_info: aiohttp.AddrInfoType) -> socket.socket:
        """Makes a connection's socket, unless its address is not allowed.

        Every connection starts here with the very address it will use, so no redirect or DNS answer gets round.
        """
        family, kind, protocol, _, destination = address_info
        if not self._permits(str(destination[0])):
            raise _AddressRefusedError("address refused")
        return socket.socket(family, kind, protocol)

    def _permits(self, address: str) -> bool:
        try:
            return is_public_address(address) or any(ip_address(address) in network for network in self._allowed)
        except ValueError:
            return False

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise MediaError(
                f"The download is at least {size:,} bytes; the size limit is {self._max_bytes:,} bytes.",
                "limit_exceeded",
            )
