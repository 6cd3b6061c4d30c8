"""The limits that recordings, pictures and video have in common."""

from gateway.errors import MediaError


def check_duration(noun: str, seconds: float, max_seconds: float, *, is_whole: bool = False) -> None:
    """Raises if `seconds` is over the limit.

    Whoever counts stops at the limit, so the message states only a length that `is_whole`.
    """
    if seconds > max_seconds:
        length = f"{seconds:,.2f} seconds long" if is_whole else "too long"
        raise MediaError(f"The {noun} is {length}; the duration limit is {max_seconds:,g} seconds.", "limit_exceeded")


def check_dimensions(noun: str, width: int, height: int, *, max_pixels: int, max_aspect: float) -> None:
    """Raises if a picture has too many pixels, or is too long and thin."""
    if width * height > max_pixels:
        raise MediaError(
            f"The {noun} has {width * height:,} pixels ({width}x{height}); the pixel limit is {max_pixels:,}.",
            "limit_exceeded",
        )
    aspect = max(width, height) / max(1, min(width, height))
    if aspect > max_aspect:
        raise MediaError(
            f"The {noun} has an aspect ratio of {aspect:g}:1 ({width}x{height}); "
            f"the aspect ratio limit is {max_aspect:g}:1.",
            "limit_exceeded",
        )
