"""The Realtime API's beta, which the SDK still speaks. It has GA's events, under other names and in flatter shapes."""

from typing import Any

from gateway.realtime.dialects.ga import Ga
from gateway.wire.realtime_beta import downgrade


class Beta(Ga):
    """The beta dialect: GA, with each event translated as it is sent."""

    def _send(self, kind: str, /, **fields: Any) -> None:
        if event := downgrade({"type": kind, **fields}):
            self._call.send(event)
