"""The settings for telephone calls, and for what is kept and reported after any call."""

import os
from ipaddress import ip_address
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from gateway.config.listeners import Listener

WEBHOOK_SECRET = "GATEWAY_WEBHOOK_SECRET"

Url = Annotated[str, Meta(pattern=r"^https?://\S+$")]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Port = Annotated[int, Meta(ge=1, le=65535)]
SipUri = Annotated[str, Meta(pattern=r"^(sips?|tel):[\w.!~*'()%&=+$,;?/:@\[\]#-]+\Z", max_length=1000)]
"""An address to transfer to. It goes into a header, so it can hold nothing that would end one."""


class Sip(Listener):
    """The `[sip]` table: the port for telephone calls, and how they are answered."""

    session: dict[str, Any] = field(default_factory=dict)
    """As in `session.update`, with a `greeting` and `transfers` too. It answers calls if there is no webhook."""
    webhook_url: Url | None = None
    webhook_events: (
        Annotated[list[Literal["realtime.call.incoming", "live.transport.incoming"]], Meta(min_length=1)] | None
    ) = None
    """None is the first alone."""
    ring_s: Seconds = 20
    public_address: str | None = None
    ports: tuple[Port, Port] | None = None
    timeout_s: Seconds = 15

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.public_address is not None:
            ip_address(self.public_address)
        if self.ports and self.ports[0] > self.ports[1]:
            raise ValueError("the first of `ports` must not be above the last")
        if self.session and self.webhook_url:
            raise ValueError("with `webhook_url`, your app gives each call its session, so `session` would not be read")


class Calls(Struct, forbid_unknown_fields=True):
    """The `[calls]` table: what is recorded and reported after a call."""

    webhook_url: Url | None = None
    record: bool = False
    recording_days: Seconds = 7
    recordings_mb: Annotated[float, Meta(gt=0)] = 2000
    """The most that each tenant's recordings may take."""


def webhook_secret() -> str:
    return os.environ.get(WEBHOOK_SECRET, "").strip()
