"""Makes a recording fit to be cloned: trimmed, levelled and faded."""

import warnings
from typing import BinaryIO

import numpy as np

from gateway.errors import MediaError
from gateway.media.audio import check_recording, decode_audio
from gateway.media.pcm import OUTPUT_RATE, to_pcm16

# On import, pydub warns of a missing ffmpeg program, which raw PCM does not need, and of its own dated code.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from pydub import AudioSegment
    from pydub.silence import detect_leading_silence

MIN_SAMPLE_S, MAX_SAMPLE_S = 1, 30

_SILENT_DB = -65
# Against the level of the whole recording, so that a quiet speaker keeps their words and a noisy room goes.
_PAUSE_DB = -20
_TARGET_DB, _CEILING_DB = -23, -1
# Kept around the speech, for its soft first and last sounds.
_MARGIN_MS = 100
_FADE_MS = 20


def read_sample(source: bytes | BinaryIO) -> bytes:
    """Decodes and tidies a recording in any format, into a voice sample of 24 kHz mono 16-bit PCM."""
    check_recording(source, max_seconds=MAX_SAMPLE_S)
    return tidy_sample(np.concatenate([[], *decode_audio(source, max_seconds=MAX_SAMPLE_S, rate=OUTPUT_RATE)]))


def tidy_sample(samples: np.ndarray, min_s: float = MIN_SAMPLE_S) -> bytes:
    """Trims silence, levels and fades the samples, into PCM. Raises if they are silent or too short."""
    _check_length(len(samples) / OUTPUT_RATE, min_s)
    # A constant offset would pass for sound.
    clip = AudioSegment(to_pcm16(samples - samples.mean()), sample_width=2, frame_rate=OUTPUT_RATE, channels=1)
    if clip.dBFS < _SILENT_DB:
        raise MediaError("The voice sample is silent.", "invalid_audio")
    start_ms, tail_ms = (detect_leading_silence(each, clip.dBFS + _PAUSE_DB) for each in (clip, clip.reverse()))
    end_ms = len(clip) - tail_ms
    _check_length((end_ms - start_ms) / 1000, min_s)
    clip = clip[max(0, start_ms - _MARGIN_MS) : end_ms + _MARGIN_MS]
    clip = clip.apply_gain(min(_TARGET_DB - clip.dBFS, _CEILING_DB - clip.max_dBFS))
    return clip.fade_in(_FADE_MS).fade_out(_FADE_MS).raw_data


def _check_length(sound_s: float, min_s: float) -> None:
    if sound_s < min_s:
        message = f"The voice sample is too short: it has {sound_s:.2f} s of sound, and needs at least {min_s:g} s."
        raise MediaError(message, "invalid_audio")
