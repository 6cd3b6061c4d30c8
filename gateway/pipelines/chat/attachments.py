"""Turns the pictures, videos and recordings in one request into checked `Media`."""

import hashlib
from typing import Literal

from gateway.broker.messages import Media
from gateway.config import Limits
from gateway.errors import ApiError, about
from gateway.media.audio import check_recording
from gateway.media.images import check_image
from gateway.media.inline import decode_base64, decode_data_url
from gateway.media.video import check_video
from gateway.pipelines.context import Services

Kind = Literal["image", "video", "audio"]
Detail = Literal["auto", "low", "high"]


class MediaLoader:
    """Fetches, decodes and checks one request's media. `param` says where in the request a part stands, for errors."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._limits = services.config.limits
        self._bytes = 0

    def check_count(self, count: int, param: str) -> None:
        """Raises if there are too many media parts.

        Call it first, so that nothing is fetched for a request that will be refused.
        """
        if count > self._limits.media_parts:
            message = f"The request has {count} media parts; the limit is {self._limits.media_parts}."
            raise ApiError(message, "limit_exceeded", param=param)

    async def from_url(self, kind: Kind, url: str, param: str, detail: Detail = "auto") -> Media:
        """Loads a file from a data URL, or one on http or https."""
        with about(param):
            if url[:5].lower() == "data:":
                data = await self._services.decoding.run(decode_data_url, url)
            else:
                data = await self._services.fetcher.fetch(url)
            return await self._checked(kind, data, detail)

    async def from_base64(self, kind: Kind, text: str, param: str) -> Media:
        if text[:5].lower() == "data:":
            return await self.from_url(kind, text, param)
        with about(param):
            return await self._checked(kind, await self._services.decoding.run(decode_base64, text), "auto")

    def add_size(self, size_bytes: int) -> None:
        """Counts bytes towards the limit on the request's media, and raises once they exceed it."""
        self._bytes += size_bytes
        if self._bytes > self._limits.request_body_mb * 1e6:
            message = f"The request's media together exceed the limit of {self._limits.request_body_mb:g} MB."
            raise ApiError(message, "limit_exceeded")

    async def _checked(self, kind: Kind, data: bytes, detail: Detail) -> Media:
        self.add_size(len(data))
        return Media(kind, await self._services.decoding.run(_check_and_hash, kind, data, self._limits), data, detail)


def _check_and_hash(kind: Kind, data: bytes, limits: Limits) -> str:
    """Checks a file against the limits, and returns its SHA-256."""
    max_pixels = int(limits.picture_megapixels * 1e6)
    if kind == "image":
        check_image(data, max_pixels=max_pixels, max_aspect=limits.picture_aspect)
    elif kind == "video":
        check_video(data, max_seconds=limits.video_s, max_pixels=max_pixels, max_aspect=limits.picture_aspect)
    else:
        check_recording(data, max_seconds=limits.recording_s)
    return hashlib.sha256(data).hexdigest()
