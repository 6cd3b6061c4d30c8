"""The configuration file: its shape, its defaults, and which models it comes to."""

import math
import re
import tomllib
from collections.abc import Mapping, Sequence
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import asdict, astuple, replace

from gateway.config.catalogue import FLEET_STARTER, SPARE_CHAT, STARTER
from gateway.config.listeners import Listener, Wyoming
from gateway.config.phone import Calls, Sip
from gateway.errors import SetupError

ASSISTANT = "assistant"
_SPARE_IDLE_S = 300

Count = Annotated[int, Meta(gt=0, le=2**53)]
Amount = Annotated[float, Meta(gt=0, le=1e9)]
IdleTime = Annotated[float, Meta(gt=0)]
"""How long an on-demand model stays loaded without a job. With `inf`, it loads at the start and stays."""
Port = Annotated[int, Meta(ge=1, le=65535)]
Name = Annotated[str, Meta(min_length=1)]


class _Table(Struct, forbid_unknown_fields=True):
    """A table of the configuration file, in which an unknown key is an error."""


class Limits(_Table):
    """The `[limits]` table: the most that a client may send or ask for."""

    speech_input_chars: Count = 100_000
    request_body_mb: Amount = 200
    recording_s: Amount = 4 * 3600
    picture_megapixels: Amount = 100
    picture_aspect: Amount = 200
    video_s: Amount = 30 * 60
    media_parts: Count = 32
    voices: Count = 100
    json_depth: Count = 64
    realtime_message_mib: Amount = 15
    call_s: Amount = 60 * 60
    stalled_client_s: Amount = 30


class Queue(_Table):
    """The `[queue]` table: how many jobs may wait, and the timeouts between API and workers."""

    max_waiting: Count = 256
    wait_s: Amount = 300
    failover_s: Amount = 60
    lease_s: Amount = 5
    step_timeout_s: Amount = 120
    drain_s: Amount = 30


class Fetch(_Table):
    """The `[fetch]` table: limits on downloading the URLs in a request."""

    timeout_s: Amount = 20
    max_mb: Amount = 200
    allowed_networks: list[str] = []

    def __post_init__(self) -> None:
        for network in self.allowed_networks:
            ip_network(network, strict=False)


class Access(_Table):
    """The `[access]` table: which web pages and host names may reach the server."""

    origins: list[str] | None = None
    """The web pages that may use the server, besides its own. None means all if it has keys, and otherwise none."""
    hosts: list[str] = []
    """The names that a server without keys answers to, besides addresses and `localhost`."""

    def __post_init__(self) -> None:
        for origin in self.origins or []:
            if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[\w.:\[\]-]+/?", origin, re.ASCII | re.IGNORECASE):
                raise ValueError(f"{origin!r} is neither '*' nor an origin such as 'https://app.example.com'")
        for host in self.hosts:
            if not re.fullmatch(r"[\w.-]+(:\d+)?", host, re.ASCII):
                raise ValueError(f"{host!r} is not a host name such as 'gateway.example.com'")


class IceServer(_Table):
    url: Annotated[str, Meta(pattern=r"^(stun:[\w.-]+(:\d+)?|turns?:[\w.-]+(:\d+)?(\?transport=(udp|tcp))?)$")]
    username: str | None = None
    credential: str | None = None


class WebRtc(_Table):
    """The `[webrtc]` table: the addresses and ports of calls over WebRTC."""

    public_address: str | None = None
    """Where callers send their audio. None is the address at which the server took their offer."""
    ports: tuple[Port, Port] | None = None
    """The first and last UDP port. A call takes one. None is any."""
    allowed_networks: list[str] = []
    """The private addresses that an offer may make the server send to."""
    ice_servers: list[IceServer] = []
    timeout_s: Amount = 10

    def __post_init__(self) -> None:
        if self.public_address is not None:
            ip_address(self.public_address)
        if self.ports and self.ports[0] > self.ports[1]:
            raise ValueError("the first of `ports` must not be above the last")
        for network in self.allowed_networks:
            ip_network(network, strict=False)


class KeyTable(_Table):
    """A `[keys.NAME]` table: one API key's hash, tenant and limits."""

    sha256: str
    tenant: str
    """Has no default, so that neither renaming a key nor replacing it can part it from its voices."""
    models: list[Name] | None = None
    requests_per_minute: Annotated[int, Meta(gt=0, le=1_000_000)] | None = None
    concurrency: Count | None = None


class Speech(_Table):
    """The `[speech]` table: how text is read aloud."""

    clean_text: bool = True
    lexicon: dict[str, str] = {}


class Responses(_Table):
    """The `[responses]` table: whether responses are stored, for how long, and how much."""

    store: bool = True
    lifetime_s: Amount = 24 * 3600
    max_mb: Amount = 10
    """Of one response, with the conversation that led to it."""
    tenant_mb: Amount = 200


class Defaults(_Table):
    """What OpenAI's model names mean at each endpoint. None is the first served model that suits."""

    speech: Name | None = None
    transcription: Name | None = None
    chat: Name | None = None
    realtime: Name | None = None


class Cascade(_Table):
    """The models that together act as one that hears, sees and speaks.

    A part that is None is the first served model that suits, if there is one.
    """

    transcriber: Name | None = None
    chat: Name | None = None
    vision: Name | None = None
    speech: Name | None = None


class Config(_Table):
    """The whole configuration file."""

    serve: list[Name] = []
    models: dict[Name, dict[str, Any]] = {}
    """Read by the worker that loads each model, since the keys depend on its family."""
    idle_s: IdleTime = math.inf
    """For each model that does not set its own."""
    cascades: dict[Name, Cascade] = {}
    aliases: dict[Name, Name] = {}
    fallbacks: dict[Name, Name] = {}
    """For a model, the one that takes over when it is down or busy."""
    defaults: Defaults = field(default_factory=Defaults)
    limits: Limits = field(default_factory=Limits)
    queue: Queue = field(default_factory=Queue)
    fetch: Fetch = field(default_factory=Fetch)
    speech: Speech = field(default_factory=Speech)
    webrtc: WebRtc = field(default_factory=WebRtc)
    responses: Responses = field(default_factory=Responses)
    access: Access = field(default_factory=Access)
    keys: dict[str, KeyTable] = {}
    sip: Sip = field(default_factory=Sip)
    calls: Calls = field(default_factory=Calls)
    wyoming: Wyoming = field(default_factory=Wyoming)

    def listeners(self) -> dict[str, Listener]:
        """The SIP and Wyoming listeners that are on, by the names of their tables."""
        return {name: table for name, table in asdict(self).items() if isinstance(table, Listener) and table.listen}


def read_config(path: Path | None) -> Config:
    """Parses the file as it is written, with no models filled in."""
    if path is None:
        return Config()
    try:
        raw = path.read_bytes()
        # Windows editors and shells add a byte order mark, and some write UTF-16.
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return msgspec.convert(tomllib.loads(text), Config)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise SetupError(f"Cannot use the configuration file {path}: {error}") from None


def with_on_demand(config: Config, name: str) -> Config:
    """Has that model load on demand, unless the configuration already gives it an `idle_s`."""
    if config.idle_s < math.inf:
        return config
    return replace(config, models=config.models | {name: {"idle_s": _SPARE_IDLE_S} | config.models.get(name, {})})


def with_fallbacks_served(config: Config) -> Config:
    """Also serves the fallback of each served model."""
    fallbacks = [config.fallbacks[name] for name in config.serve if name in config.fallbacks]
    return replace(config, serve=list(dict.fromkeys([*config.serve, *fallbacks])))


def complete(
    config: Config,
    models: Sequence[str] = (),
    preset: Mapping[str, str] | None = None,
    default: Mapping[str, str] = FLEET_STARTER,
) -> Config:
    """Fills in the served models and the `assistant` cascade. `models`, from the command line, replaces `serve`.

    `preset` has a model for each part of the assistant that the configuration leaves out. With no model named, it is
    `default`.
    """
    cascades = {ASSISTANT: Cascade(), **config.cascades}
    parts = [part for cascade in cascades.values() for part in astuple(cascade) if part]
    named = {f"aliases.{alias}": target for alias, target in config.aliases.items()}
    named |= {f"defaults.{key}": name for key, name in asdict(config.defaults).items() if name}
    served = list(models or config.serve)
    names_none = not set(served) - set(cascades)
    if preset := preset or (default if names_none else None):
        chosen = {part: getattr(cascades[ASSISTANT], part) or name for part, name in preset.items()}
        cascades[ASSISTANT] = replace(cascades[ASSISTANT], **chosen)
        still_named = [name for name in preset.values() if name in named.values()]
        served = [*chosen.values(), *still_named, *(config.models if names_none else served)]
        if preset == STARTER and SPARE_CHAT not in (*served, *parts):
            if SPARE_CHAT in named.values():
                served.append(SPARE_CHAT)
            elif chosen["chat"] == STARTER["chat"]:
                served, config = [*served, SPARE_CHAT], with_on_demand(config, SPARE_CHAT)
    if nested := [part for part in parts if part in cascades]:
        raise SetupError(f"A cascade's parts must be models, but {nested[0]!r} is a cascade.")
    for name, fallback in config.fallbacks.items():
        if indirect := {name, fallback} & {*cascades, *config.aliases}:
            raise SetupError(f"`fallbacks.{name}` must name models, but {min(indirect)!r} is a cascade or an alias.")
    served = [name for name in dict.fromkeys([*served, *parts]) if name not in cascades]
    for key, name in named.items():
        if name not in served and name not in cascades:
            raise SetupError(f"`{key}` names {name!r}, which is not served. Served: {', '.join([*served, *cascades])}.")
    return replace(config, serve=served, cascades=cascades)
