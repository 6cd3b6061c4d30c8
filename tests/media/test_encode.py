import io
import wave

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.media.encode import AudioEncoder, encode_whole
from gateway.media.pcm import OUTPUT_RATE, from_pcm16, to_pcm16
from tests.api.calls import FORMATS
from tests.media.samples import read_audio, speech, tone

every_format = pytest.mark.parametrize("format", FORMATS)
PCM = to_pcm16(tone(0.5, rate=OUTPUT_RATE))


def stream(format, pieces):
    encoder = AudioEncoder(format)
    return b"".join([*map(encoder.push, pieces), encoder.finish()])


def decode(data, format):
    return from_pcm16(data) if format == "pcm" else read_audio(data, OUTPUT_RATE)


@every_format
@settings(derandomize=True, deadline=None, max_examples=10)
@given(cuts=st.lists(st.integers(0, len(PCM)), max_size=8).map(sorted))
def test_pieces_equal_the_whole_even_when_cut_inside_a_sample(format, cuts):
    pieces = [PCM[start:end] for start, end in zip([0, *cuts], [*cuts, len(PCM)], strict=True)]
    assert stream(format, pieces) == stream(format, [PCM])


@every_format
def test_the_first_200_ms_can_be_heard_before_more_is_pushed(format):
    encoder = AudioEncoder(format)
    heard = decode(encoder.push(PCM[: 2 * OUTPUT_RATE // 5]), format)
    encoder.close()
    assert np.abs(heard).max() > 0.4


@every_format
def test_speech_comes_back_whole_and_faithful(format):
    samples = speech("Pack the map and the compass.", rate=OUTPUT_RATE)
    decoded = decode(stream(format, map(to_pcm16, np.array_split(samples, 9))), format)
    assert 0 <= len(decoded) - len(samples) < 0.1 * OUTPUT_RATE
    delay = np.correlate(decoded, samples).argmax()
    error = decoded[delay : delay + len(samples)] - samples
    assert 20 * np.log10(samples.std() / error.std()) > 15


@every_format
def test_no_audio_still_makes_a_valid_file(format):
    for data in (stream(format, []), stream(format, [b""]), encode_whole(b"", format)):
        decoded = decode(data, format)
        assert len(decoded) < 0.2 * OUTPUT_RATE
        assert np.abs(decoded).max(initial=0) < 1e-3


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "flac", "wav"])
def test_less_than_one_codec_frame_makes_a_valid_file(format):
    assert len(decode(stream(format, [PCM[:240]]), format)) >= 120


def test_streamed_wav_is_an_open_ended_header_and_then_only_samples():
    data = stream("wav", [PCM, PCM])
    assert data[4:8] == data[40:44] == b"\xff" * 4
    assert data[44:] == PCM + PCM


def test_whole_wav_has_exact_sizes():
    data = encode_whole(PCM, "wav")
    assert int.from_bytes(data[4:8], "little") == len(data) - 8
    with wave.open(io.BytesIO(data)) as file:
        assert file.getparams()[:4] == (1, 2, OUTPUT_RATE, len(PCM) // 2)


@pytest.mark.parametrize("format", ["mp3", "opus", "flac"])
def test_whole_files_state_and_have_their_exact_length(format):
    data = encode_whole(PCM, format)
    with av.open(io.BytesIO(data)) as container:
        assert container.duration / av.time_base == pytest.approx(0.5, abs=0.01)
    assert len(decode(data, format)) == len(PCM) // 2


@every_format
def test_closing_can_be_repeated_and_ends_the_stream(format):
    AudioEncoder(format).close()
    encoder = AudioEncoder(format)
    encoder.push(PCM)
    encoder.close()
    encoder.close()
    with pytest.raises(RuntimeError, match="closed"):
        encoder.push(PCM)
