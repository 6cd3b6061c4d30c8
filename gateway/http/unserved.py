"""The errors for a request that matches no route, which tell a part of OpenAI's API that is not served from a typo."""

import re

from gateway.errors import ApiError, quoted

_REASONS = {
    r"\w+ /v1/audio/voice_consents(/.+)?": "give any text as a voice's `consent`",
    r"GET /v1/chat/completions|\w+ /v1/chat/completions/.+": "chat completions are not stored, but responses are",
    r"DELETE /v1/models/.+": "the server's configuration says which models there are",
    r"\w+ /v1/realtime/translations(/.+)?": "use /v1/audio/translations, or a call with instructions to translate",
    r"POST /v1/responses/compact": 'set `truncation` to "auto" instead',
    r"POST /v1/responses/.+/cancel": "there are no background responses, and hanging up cancels any other",
}


def no_route(method: str, path: str, status: int = 404) -> ApiError:
    """The error for a request that matches no route. `status` is 405 if the path takes other methods."""
    for route, reason in _REASONS.items():
        if re.fullmatch(route, f"{method} {path.rstrip('/')}"):
            return ApiError(f"{method} {quoted(path)} is not served: {reason}.", "not_served", status=status)
    if status == 405:
        return ApiError(f"{quoted(path)} does not take {method} requests.", "method_not_allowed", status=405)
    return ApiError(f"There is nothing at {quoted(path)}. The API is under /v1.", "unknown_url", status=404)
