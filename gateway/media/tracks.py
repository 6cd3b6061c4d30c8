"""Chooses which of a file's sound tracks to hear."""

import av
from av.container import InputContainer
from babel.core import get_global

from gateway.errors import MediaError

MAX_TRACKS = 16


def sound_tracks(container: InputContainer, language: str | None = None) -> list[av.AudioStream]:
    """The sound tracks to decode, the default first.

    Of tracks in different languages, only those in `language` or the default's.
    """
    if not container.streams.audio:
        raise MediaError("The file has no sound track.", "invalid_audio")
    # Phones add tracks in codecs that FFmpeg lacks, such as spatial audio, beside an ordinary one.
    tracks = [stream for stream in container.streams.audio if stream.codec_context is not None]
    if not tracks:
        raise MediaError("The sound track's codec is not supported.", "invalid_audio")
    tracks.sort(key=lambda track: av.stream.Disposition.default not in track.disposition)
    languages = [_language(track) for track in tracks] if len(tracks) > 1 else [None]
    if len(set(filter(None, languages))) > 1:
        wanted = language if language and language in languages else languages[0]
        tracks = [track for track, tagged in zip(tracks, languages, strict=True) if tagged == wanted]
    if len(tracks) > MAX_TRACKS:
        raise MediaError(f"The file has {len(tracks)} sound tracks; the limit is {MAX_TRACKS}.", "limit_exceeded")
    return tracks


def _language(track: av.AudioStream) -> str | None:
    """A track's language as models name it, in two letters where files have three."""
    tag = track.metadata.get("language", "und").lower().partition("-")[0]
    return None if tag in ("und", "") else str(get_global("language_aliases").get(tag, tag)).partition("_")[0]
