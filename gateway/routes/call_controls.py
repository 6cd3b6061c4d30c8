"""The requests with which an app controls a call by its id, in the Realtime API and the Live API, and its recording."""

import re
from typing import Any

import msgspec
from litestar import Request, Response, delete, get, post
from litestar.handlers import HTTPRouteHandler

from gateway.errors import ApiError, quoted
from gateway.http.auth import authenticate
from gateway.pipelines.context import RequestContext
from gateway.realtime.core.session import Settings
from gateway.realtime.dialects.live.settings import open_session
from gateway.realtime.dialects.shapes import updated
from gateway.realtime.sessions import resolve
from gateway.wire import live
from gateway.wire import realtime as wire
from gateway.wire.common import Json
from gateway.wire.decoding import convert, decode
from gateway.wire.realtime_beta import upgrade_settings

_CALLS = {"realtime": "/v1/realtime/calls/{call_id:str}", "live": "/v1/live/sessions/{session_id:str}"}
_RECORDING = f"{_CALLS['realtime']}/recording"
_MAX_BODY_BYTES = 1_000_000


def _control_route(dialect: str, action: str) -> HTTPRouteHandler:
    """Makes the route for one action on a call, such as `hangup`, in one dialect."""

    async def control(request: Request) -> None:
        """Passes the action to the process that holds the call.

        It is outside the key's quota: the call counts there already, and hanging up is how a key makes room.
        """
        context, router = authenticate(request), request.app.state.sidebands
        record = await router.find(context, *request.path_params.values(), dialect)
        if action == "hangup":
            return await router.hang_up(record)
        body = decode(await request.body() or b"{}", Json, context.services.config.limits.json_depth)
        return await router.control(
            record, action, msgspec.json.encode(await _checked_body(context, dialect, action, body))
        )

    path = f"{_CALLS[dialect]}/{action}"
    return post(path, status_code=200, name=f"{dialect}_{action}", request_max_body_size=_MAX_BODY_BYTES)(control)


async def _checked_body(context: RequestContext, dialect: str, action: str, body: Json) -> Any:
    """Validates an action's body and that this key may ask for it. Returns what the call's own process is sent."""
    if action != "accept":
        return convert(body, wire.ReferRequest if action == "refer" else wire.RejectRequest)
    if dialect == "live":
        settings: Any = convert(body, live.AcceptRequest).session
        session = await open_session(context, settings)
    else:
        session = await resolve(context, settings := updated(Settings(), upgrade_settings(body)))
    for model in session.models:
        context.check_model(model)
    return settings


@get(_RECORDING)
async def get_recording(request: Request, call_id: str) -> Response[bytes]:
    context = authenticate(request)
    if audio := _is_id(call_id) and await context.services.recordings.get(context.tenant, call_id):
        return Response(audio, media_type="audio/ogg", headers={"cache-control": "no-store"})
    raise _no_recording(call_id)


@delete(_RECORDING)
async def delete_recording(request: Request, call_id: str) -> None:
    context = authenticate(request)
    if not (_is_id(call_id) and await context.services.recordings.delete(context.tenant, call_id)):
        raise _no_recording(call_id)


def _is_id(text: str) -> bool:
    """Whether the text has the form of a call's id, and so is safe in a path or a key."""
    return re.fullmatch(r"[a-z]+_[0-9a-f]+", text) is not None and len(text) < 100


def _no_recording(call_id: str) -> ApiError:
    message = f"There is no recording of {quoted(call_id)}. With `calls.record` on, one is kept from a call's end."
    return ApiError(message, "recording_not_found", status=404, param="call_id")


HANDLERS = [
    *(_control_route(dialect, action) for dialect in _CALLS for action in ("accept", "reject", "refer", "hangup")),
    get_recording,
    delete_recording,
]
