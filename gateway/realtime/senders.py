"""Who sent a message to a call, and so what it may ask for."""

from dataclasses import dataclass, replace

from gateway.pipelines.context import RequestContext
from gateway.realtime.client_secrets import Grant
from gateway.realtime.core.session import Session
from gateway.wire.realtime import Lock


@dataclass(frozen=True)
class Sender:
    """Who sent a message to a call: its client, a browser or a sideband, with the limits on it."""

    grant: Grant | None = None
    """That of the client secret that it gave in place of a key."""
    models: list[str] | None = None
    """Those of a sideband's key, if that is limited."""
    is_browser: bool = False
    """Whether the message came over a data channel."""

    def check_models(self, owner: RequestContext, *models: str) -> None:
        """Raises if the sender may not use one of the models.

        A call's jobs run as its `owner`, whose own limits are checked then.
        """
        if self.models is not None:
            own = replace(owner, key=replace(owner.key, models=self.models))
            for model in filter(owner.may_use, models):
                own.check_model(model)

    def check_change(self, owner: RequestContext, before: Session, after: Session) -> None:
        """Raises if the sender may not make this change, to the session or for one response."""
        self.check_models(owner, *after.models)
        if self.grant:
            self.grant.check_change(before, after)

    def check_unlocked(self, lock: Lock) -> None:
        if self.grant:
            self.grant.check_unlocked(lock)
