"""Makers of the recordings, pictures and videos that tests send. Audio is mono float32 at 16 kHz unless stated."""

import base64
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
import soxr
from PIL import ExifTags, Image

pillow_heif.register_heif_opener()

RATE = 16000
JFK = Path(__file__).parents[3] / "shared" / "data" / "jfk.flac"
RED, GREEN, BLUE, YELLOW = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)


def silence(seconds: float, rate: int = RATE) -> np.ndarray:
    return np.zeros(round(seconds * rate), np.float32)


def tone(seconds: float, hz: float = 440, rate: int = RATE) -> np.ndarray:
    return (0.5 * np.sin(2 * np.pi * hz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def hiss(seconds: float, db: float = -40, *, slope: float = 0, seed: int = 0) -> np.ndarray:
    """Noise with an RMS of `db` below full scale: white at slope 0, pink at 1, brown at 2."""
    count = round(seconds * RATE)
    spectrum = np.fft.rfft(np.random.default_rng(seed).standard_normal(count))
    noise = np.fft.irfft(spectrum / np.maximum(np.fft.rfftfreq(count, 1 / RATE), 20) ** (slope / 2), count)
    return (noise / noise.std() * 10 ** (db / 20)).astype(np.float32)


@cache
def _voice(name: str):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from piper import PiperConfig, PiperVoice

    def download(filename: str) -> str:
        try:
            return hf_hub_download("rhasspy/piper-voices", filename, local_files_only=True)
        except FileNotFoundError:
            return hf_hub_download("rhasspy/piper-voices", filename)

    model = f"en/en_US/{name}/medium/en_US-{name}-medium.onnx"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return PiperVoice(
        session=onnxruntime.InferenceSession(download(model), options, providers=["CPUExecutionProvider"]),
        config=PiperConfig.from_dict(json.loads(Path(download(model + ".json")).read_text(encoding="utf-8"))),
    )


@cache
def speech(text: str, voice: str = "ljspeech", rate: int = RATE) -> np.ndarray:
    """`text` read by a Piper voice ("ljspeech" or "john"), the same on every run, with no silence at either end."""
    from piper import SynthesisConfig

    chunks = list(_voice(voice).synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0)))
    samples = soxr.resample(np.concatenate([chunk.audio_float_array for chunk in chunks]), chunks[0].sample_rate, rate)
    audible = np.flatnonzero(np.abs(samples) > 0.02)
    samples = 0.7 * samples[audible[0] : audible[-1]]
    samples.flags.writeable = False  # Every caller shares the cached array.
    return samples


def jfk() -> np.ndarray:
    """Eleven seconds of a real voice in a noisy place. Skips the test where the recording is absent."""
    if not JFK.exists():
        pytest.skip("../shared/data/jfk.flac is not beside this checkout")
    return read_audio(JFK.read_bytes())


def read_audio(data: bytes, rate: int = RATE) -> np.ndarray:
    """Decodes a file without the code under test."""
    resampler = av.AudioResampler("flt", "mono", rate)
    with av.open(io.BytesIO(data)) as container:
        frames = [out for frame in [*container.decode(audio=0), None] for out in resampler.resample(frame)]
    return np.concatenate([silence(0), *(frame.to_ndarray()[0] for frame in frames)])


class _LiveFile(io.BytesIO):
    """Like a live recorder's output: the muxer cannot go back to write a duration or an index."""

    def seekable(self) -> bool:
        return False


def _write_sound(container, stream, samples: np.ndarray) -> None:
    channels = np.repeat(soxr.resample(samples, RATE, stream.rate), stream.layout.nb_channels)
    frame = av.AudioFrame.from_ndarray(channels[None], format="flt", layout=stream.layout.name)
    frame.sample_rate, frame.pts = stream.rate, 0
    container.mux(stream.encode(frame))
    container.mux(stream.encode(None))


def recording(
    samples: np.ndarray,
    muxer: str = "wav",
    codec: str = "pcm_s16le",
    *,
    rate: int = RATE,
    layout: str = "mono",
    live: bool = False,
    options: dict[str, str] | None = None,
) -> bytes:
    """16 kHz `samples` as a file at `rate`, the same in every channel. A `live` file states no duration."""
    file = _LiveFile() if live else io.BytesIO()
    with av.open(file, "w", format=muxer, container_options=options) as container:
        _write_sound(container, container.add_stream(codec, rate, layout=layout), samples)
    return file.getvalue()


def browser_webm(samples: np.ndarray) -> bytes:
    return recording(samples, "webm", "libopus", rate=48000, live=True)


def fragmented_mp4(samples: np.ndarray) -> bytes:
    options = {"movflags": "empty_moov+default_base_moof", "frag_duration": "500000"}
    return recording(samples, "mp4", "aac", rate=48000, live=True, options=options)


def phone_m4a(samples: np.ndarray) -> bytes:
    return recording(samples, "ipod", "aac", rate=44100, layout="stereo")


def telephone_wav(samples: np.ndarray) -> bytes:
    return recording(samples, "wav", "pcm_mulaw", rate=8000)


def video_with_sound(samples: np.ndarray) -> bytes:
    return video([quadrants()] * max(1, round(2 * len(samples) / RATE)), fps=2, sound=samples)


def video(
    images: Iterable[Image.Image],
    muxer: str = "mp4",
    codec: str = "libx264",
    *,
    fps: int = 10,
    times_s: Sequence[float] | None = None,
    rotation: int = 0,
    mirrored: bool = False,
    sound: np.ndarray | None = None,
    live: bool = False,
    options: dict[str, str] | None = None,
    codec_options: dict[str, str] | None = None,
) -> bytes:
    """`images` shown at `fps`, or at `times_s`. Players turn them `rotation` degrees anticlockwise, then mirror."""
    images = list(images)
    file = _LiveFile() if live else io.BytesIO()
    with av.open(file, "w", format=muxer, container_options=options) as container:
        stream = container.add_stream(codec, fps, codec_options)
        stream.width, stream.height = images[0].size
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        if times_s is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if sound is not None:
            track = container.add_stream("libopus" if muxer == "webm" else "aac", 48000, layout="mono")
            _write_sound(container, track, sound)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_image(image)
            frame.pts = index if times_s is None else round(1000 * times_s[index])
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def quadrants(width: int = 96, height: int = 64) -> Image.Image:
    """Red and green above blue and yellow, so that every turn and mirroring looks different."""
    return Image.fromarray(np.array([[RED, GREEN], [BLUE, YELLOW]], np.uint8)).resize(
        (width, height), Image.Resampling.NEAREST
    )


def corner_colours(image: Image.Image) -> list[tuple[int, ...]]:
    """The nearest pure colour in each quadrant: `[RED, GREEN, BLUE, YELLOW]` for upright `quadrants`."""
    points = [(image.width * x // 4, image.height * y // 4) for y in (1, 3) for x in (1, 3)]
    return [tuple(255 * (value > 127) for value in image.getpixel(point)) for point in points]


def picture(image: Image.Image, format: str = "PNG", *, orientation: int | None = None, **options) -> bytes:
    """`image` as a file. With an EXIF `orientation`, the pixels are stored so that a viewer shows `image`."""
    if orientation is not None:
        pixels = np.asarray(image)
        pixels = pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
        pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
        image = Image.fromarray(pixels.swapaxes(0, 1) if orientation > 4 else pixels)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        options["exif"] = exif.tobytes()
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data: bytes, content_type: str = "application/octet-stream") -> str:
    return f"data:{content_type};base64,{base64.b64encode(data).decode()}"


def damaged(data: bytes, count: int = 12) -> Iterator[bytes]:
    """Seeded copies with a few bytes changed, mostly near the ends where headers are. Some are cut short too."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        copy = np.frombuffer(data, np.uint8).copy()
        copy[(rng.beta(0.2, 0.5, 4) * (len(data) - 1)).astype(int)] = rng.integers(0, 256, 4)
        yield copy[: rng.integers(1, 4 * len(data))].tobytes()


def short_commands() -> Iterator[tuple[np.ndarray, str]]:
    """A hundred commands as a voice's MP3 has them: no pause before the first word, and pure silence after the last."""
    things = "lights", "doors", "speakers", "alarms", "cameras"
    forms = "The {} are off.", "Turn on the {}.", "Check the {}.", "Are the {} on?", "{} off.", "Stop the {}, please."
    texts = [form.format(thing).capitalize() for form in forms for thing in things]
    texts += ["Yes", "No", "Stop", "Cancel", "Go back", "Next song", "Volume up", "Call my sister", "Good night"]
    texts += ["Thank you", "Play some music", "Open the garage", "Set a timer", "What time is it", "Lock up"]
    texts += ["It is cold", "Never mind", "Turn it down", "Pause", "Wake me up"]
    for text, voice in itertools.product(texts, ("ljspeech", "john")):
        sound = np.concatenate([silence(0.01), speech(text if text[-1] in ".?" else f"{text}.", voice), silence(0.3)])
        yield read_audio(recording(sound, "mp3", "libmp3lame", rate=24000)), text


def with_channels(channels: list[np.ndarray], muxer="wav", codec="pcm_s16le", rate: int = RATE) -> bytes:
    """A stereo file of two 16 kHz sounds."""
    length, file = max(map(len, channels)), io.BytesIO()
    both = soxr.resample(np.stack([np.pad(each, (0, length - len(each))) for each in channels], 1), RATE, rate)
    frame = av.AudioFrame.from_ndarray(both.astype(np.float32).reshape(1, -1), format="flt", layout="stereo")
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file, "w", format=muxer) as container:
        stream = container.add_stream(codec, rate, layout="stereo")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def with_tracks(tracks: list[np.ndarray], languages=(), codecs=("libopus", "aac", "flac")) -> bytes:
    """A Matroska file with a track for each 16 kHz sound."""
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as container:
        streams = [container.add_stream(codec, 48000, layout="mono") for codec in codecs[: len(tracks)]]
        for stream, language in zip(streams, languages, strict=False):
            stream.metadata["language"] = language
        for stream, samples in zip(streams, tracks, strict=True):
            _write_sound(container, stream, samples)
    return file.getvalue()
