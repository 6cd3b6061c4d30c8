"""The protocols that the API serves beside HTTP, by their tables in the configuration."""

from gateway.http.listeners import StartListener
from gateway.wyoming.server import serve_wyoming

LISTENERS: dict[str, StartListener] = {
    "wyoming": serve_wyoming,
}
