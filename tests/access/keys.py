"""The keys that the tests use. Each is `sk-` and its name."""

import hashlib

from tests.api.calls import CHAT, SPEECH, user
from tests.fakes import FAKES

ENVIRONMENT = {"GATEWAY_API_KEYS": "sk-env, ek_not-a-secret"}
MODELS = (
    FAKES.replace('"fake-chat"]', '"fake-chat", "spare-chat", "erring"]').replace(
        'task = "speech"', 'task = "speech", info = { clones = true }'
    )
    + """
models.spare-chat = { family = "tests.fakes", task = "chat" }
models.erring = { family = "tests.access.erring", task = "chat" }
aliases = { narrator = "fake-speech", spare = "spare-chat" }
cascades.second = { chat = "spare-chat" }
limits.stalled_client_s = 1
"""
)


def sha256(name):
    return hashlib.sha256(f"sk-{name}".encode()).hexdigest()


def table(name, settings="", tenant=None):
    return f'[keys.{name}]\nsha256 = "{sha256(name)}"\ntenant = "{tenant or name}"\n{settings}\n'


CONFIG = MODELS + "".join(
    [
        table("ann"),
        table("bob"),
        table("metered"),
        table("ann-next", tenant="ann"),
        table("ann-less", 'models = ["assistant"]', tenant="ann"),
        table("writer", 'models = ["fake-chat"]'),
        table("reader", 'models = ["Narrator"]'),
        table("caller", 'models = ["assistant"]'),
        table("thrice", "requests_per_minute = 3"),
        table("twice", "requests_per_minute = 2"),
        table("single", "concurrency = 1"),
        table("pair", "concurrency = 2"),
    ]
)


def bearer(name):
    return {"authorization": f"Bearer sk-{name}"}


def say(server, name, text="Hello.", headers=None, **fields):
    body = {"input": text, "response_format": "pcm", **fields}
    return server.http.post(SPEECH, json=body, headers=bearer(name) | (headers or {}))


def ask(server, name, *parts, **fields):
    return server.http.post(CHAT, json={"messages": user(*parts or ["Hello."]), **fields}, headers=bearer(name))


def secret_of(server, name):
    return server.client_with(f"sk-{name}").realtime.client_secrets.create().value
