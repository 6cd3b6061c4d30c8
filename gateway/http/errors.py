"""Turns every kind of failure into OpenAI's error envelope."""

import errno
import logging
import math
import tempfile

from litestar import Request, Response
from litestar.connection import ASGIConnection
from litestar.exceptions import HTTPException

from gateway.broker.base import BrokerError
from gateway.errors import ApiError, MediaError
from gateway.http.middleware import record_of
from gateway.http.unserved import no_route
from gateway.pipelines.retries import broker_unavailable

logger = logging.getLogger(__name__)


def explain(request: ASGIConnection, error: Exception) -> ApiError:
    """The error to give the client for an exception. An unexpected one is logged, and its details stay in the log."""
    record = record_of(request.scope)
    if not isinstance(error, HTTPException) or error.status_code >= 500:
        explained = as_api_error(error, record.id)
    elif error.status_code in (404, 405):
        explained = no_route(str(request.scope.get("method", "GET")), request.scope["path"], error.status_code)
    else:
        explained = ApiError(error.detail, status=error.status_code)
    record.code = explained.code
    return explained


def as_api_error(error: Exception, request_id: str) -> ApiError:
    """Turns any exception into an `ApiError`. An unexpected one is logged, and becomes a 500."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, MediaError):
        return ApiError.from_media(error)
    if isinstance(error, BrokerError):
        return broker_unavailable(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        logger.error("The temporary folder %s is full. Free some space, or set TMPDIR.", tempfile.tempdir)
        message = "The server's temporary folder has no room for this request's audio."
        return ApiError(message, "insufficient_storage", status=507)
    logger.error("Request %s failed.", request_id, exc_info=error)
    return ApiError(f"The server failed. Its log has the details, under {request_id}.", "internal_error", status=500)


def error_headers(error: ApiError) -> dict[str, str]:
    if error.status == 401:
        return {"www-authenticate": "Bearer"}
    return {} if error.retry_after_s is None else {"retry-after": str(math.ceil(error.retry_after_s))}


def error_response(request: Request, error: Exception) -> Response:
    """Litestar's exception handler, for the router and for plain handlers."""
    explained = explain(request, error)
    allowed = error.headers if isinstance(error, HTTPException) else None
    headers = {**(allowed or {}), **error_headers(explained)}
    return Response(explained.envelope(), status_code=explained.status, headers=headers, media_type="application/json")
