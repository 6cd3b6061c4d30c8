"""The settings of an upstream model."""

import os
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec

from gateway.errors import SetupError

Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e6)]


class Options(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    task: Literal["chat", "speech", "transcription"] = "chat"
    model: str | None = None
    api_key_env: str | None = None
    media: list[Literal["image", "video"]] = []
    voices: list[str] = []
    speculate: bool = False
    """Whether calls may send requests that may not be needed, to answer sooner."""
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    max_jobs: Annotated[int, msgspec.Meta(ge=1)] = 256
    first_token_timeout_s: Seconds = 120
    stall_timeout_s: Seconds = 60
    extra_body: dict[str, Any] = {}
    reasoning_body: dict[str, Any] = {}
    """Laid over `extra_body` when a client asks for reasoning, which each server switches on in its own way."""

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("`url` cannot hold a password, a query or a fragment. A key goes in `api_key_env`")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("`url` must be a base URL such as http://127.0.0.1:8001/v1")

    def length_field(self) -> str:
        """The name under which the server takes the token limit.

        OpenAI's reasoning models refuse the older name, and Ollama ignores the newer.
        """
        is_openai = (urlsplit(self.url).hostname or "").endswith((".openai.com", ".openai.azure.com"))
        return self.max_tokens_field or ("max_completion_tokens" if is_openai else "max_tokens")

    def read_key(self, name: str) -> str | None:
        """The server's API key, from the environment variable that the settings name."""
        if self.api_key_env is None:
            return None
        key = os.environ.get(self.api_key_env, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            # The variable goes unnamed, since a common mistake is to write the key itself in its place.
            raise SetupError(
                f"In the settings of model {name!r}: the environment variable that `api_key_env` names is unset, "
                "or is not one line of ASCII."
            )
        return key
