"""Sends signed webhooks, in the form that the OpenAI SDK's `webhooks.unwrap` checks."""

import logging
from datetime import UTC, datetime

import aiohttp
import msgspec
from standardwebhooks import Webhook

from gateway.config import Config
from gateway.config.phone import WEBHOOK_SECRET, webhook_secret
from gateway.errors import SetupError
from gateway.ids import new_id
from gateway.wire.common import Json

_TIMEOUT_S = 20

logger = logging.getLogger(__name__)


def check_secret(config: Config) -> None:
    """Raises a `SetupError` if the configuration has a webhook that could not be signed."""
    try:
        if config.sip.webhook_url or config.calls.webhook_url:
            Webhook(webhook_secret())
            if not webhook_secret().startswith("whsec_") or len(webhook_secret()) < len("whsec_") + 32:
                raise ValueError
    except Exception:
        advice = f"export {WEBHOOK_SECRET}=whsec_$(openssl rand -base64 32)"
        raise SetupError(f"A `webhook_url` needs a secret to sign with. Make one with: {advice}") from None


def event(kind: str, data: Json) -> Json:
    created_at = int(datetime.now(UTC).timestamp())
    return {"object": "event", "id": new_id("evt_"), "type": kind, "created_at": created_at, "data": data}


async def send(url: str, event: Json) -> bool:
    """Posts an event once, and returns whether the receiver took it."""
    body, now = msgspec.json.encode(event), datetime.now(UTC)
    headers = {
        "content-type": "application/json",
        "webhook-id": event["id"],
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(webhook_secret()).sign(event["id"], now, body.decode()),
    }
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_S)) as http,
            http.post(url, data=body, headers=headers, allow_redirects=False) as reply,
        ):
            if 200 <= reply.status < 300:
                return True
            problem = f"status {reply.status}"
    except (aiohttp.ClientError, TimeoutError) as error:
        problem = type(error).__name__
    # The URL may hold a token.
    logger.warning("The webhook for %s failed with %s.", event["type"], problem)
    return False
