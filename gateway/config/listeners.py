"""The settings of a port for a protocol that carries no API key, such as Wyoming."""

from collections.abc import Collection
from ipaddress import IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from msgspec import Struct

from gateway.errors import SetupError


class Listener(Struct, forbid_unknown_fields=True):
    """The settings of a port whose protocol carries no API key.

    Each field of `Config` that is one of these is checked and started with the API.
    """

    listen: str | None = None
    """An IP address and a port. None turns it off."""
    allowed_networks: list[str] = []
    """Who may connect. Only a listener on loopback may leave it empty."""
    key: str | None = None
    """The name of the API key that it acts as."""

    def __post_init__(self) -> None:
        for network in self.allowed_networks:
            ip_network(network, strict=False)
        if self.listen is not None and not ip_address(self.address[0]).is_loopback and not self.allowed_networks:
            raise ValueError(
                f"anyone who can reach {self.listen} could use this server, since the protocol carries no API key. "
                'Say who may connect, as in `allowed_networks = ["192.168.1.0/24"]`'
            )

    @property
    def address(self) -> tuple[str, int]:
        try:
            parts = urlsplit(f"//{self.listen}")
            host = "127.0.0.1" if parts.hostname == "localhost" else str(ip_address(parts.hostname or ""))
            if parts.port is not None and parts.netloc == self.listen and parts.username is None:
                return host, parts.port
        except ValueError:
            pass
        raise ValueError(f"`listen` must be an IP address and a port, such as '127.0.0.1:10300', not {self.listen!r}")

    def admits(self, peer: str) -> bool:
        """Whether a peer at that IP address may connect."""
        address = ip_address(peer)
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        if not self.allowed_networks:
            return address.is_loopback
        return any(address in ip_network(network, strict=False) for network in self.allowed_networks)

    def check_key(self, table: str, key_names: Collection[str]) -> None:
        """Raises unless `key` names one of the server's keys, or is unset on a server that has none."""
        if self.key is None and key_names:
            raise SetupError(f"This server has API keys, so set `{table}.key` to one of: {', '.join(key_names)}.")
        if self.key is not None and self.key not in key_names:
            # It is not repeated, in case it is the key itself.
            has = ", ".join(key_names) or "none"
            raise SetupError(f"`{table}.key` must be the name of one of this server's API keys. It has: {has}.")


class Wyoming(Listener):
    """The `[wyoming]` table: the port for Home Assistant."""

    zeroconf: bool = False
    """Whether to announce the port on the local network, for Home Assistant to find."""
