"""Which addresses a WebRTC call listens on, and which it may send to.

aiortc would listen on every interface but loopback, on any port, and probe whatever addresses an offer lists.
"""

import socket
from collections.abc import Sequence
from ipaddress import ip_address, ip_network

import psutil

from gateway.media.fetch import is_public_address


def may_probe(host: str, local_address: str, allowed_networks: Sequence[str]) -> bool:
    """Whether an offer may make the server send to `host`. A name never may, since it could resolve to anything.

    A peer whose candidates are all refused still connects: the server answers the checks that the peer sends it.
    """
    try:
        address = ip_address(host)
    except ValueError:
        return False
    if any(address in ip_network(network, strict=False) for network in allowed_networks):
        return True
    return is_public_address(host) and not ip_address(local_address).is_loopback


def bind_address(reached_at: str, public_address: str | None) -> str:
    """Where a call's media listens: on the address that the offer came to, or on all behind a proxy or a NAT."""
    public = ip_address(public_address or reached_at)
    if public_address is None or (public.is_loopback and ip_address(reached_at).is_loopback):
        return reached_at
    return "0.0.0.0" if public.version == 4 else "::"


def own_address(offered: Sequence[str]) -> str | None:
    """An address of this machine, for a browser on it that ignores loopback. It prefers one `offered`."""
    own = [each.address for cards in psutil.net_if_addrs().values() for each in cards if each.family == socket.AF_INET]
    return max((each for each in own if not ip_address(each).is_loopback), key=offered.__contains__, default=None)
