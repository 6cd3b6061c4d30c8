"""The protocols that the API serves beside HTTP, by their tables in the configuration."""

from gateway.http.listeners import StartListener

LISTENERS: dict[str, StartListener] = {}
