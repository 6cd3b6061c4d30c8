import base64
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.errors import MediaError
from gateway.media.inline import decode_base64, decode_data_url


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.binary(max_size=200), st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]))
def test_every_flavour_of_base64_is_accepted(data, encode):
    text = encode(data).decode()
    assert decode_base64(text) == decode_base64(text.replace("=", "").replace("\n", "\r\n")) == data


def test_a_long_text_with_line_breaks_decodes_whole():
    data = random.Random(0).randbytes(3_000_001)
    assert decode_base64(base64.encodebytes(data).decode()) == data


@pytest.mark.parametrize("text", ["not base64!", "QUJDR", "QQ==QUJD", "QQ==QUJDQUJD", "QUJé", "QU\0JD", "\ud800"])
def test_junk_is_an_error(text):
    with pytest.raises(MediaError) as caught:
        decode_base64(text)
    assert caught.value.code == "invalid_base64"


@pytest.mark.parametrize(
    "header",
    [
        "data:image/png;base64",
        "DATA:;BASE64",
        "data:audio/webm; codecs=opus; base64",
        "data:video/webm;codecs=vp8,opus;base64",
    ],
)
def test_the_declared_type_of_a_data_url_is_ignored(header):
    assert decode_data_url(f"{header},QUJD") == b"ABC"


@pytest.mark.parametrize("url", ["", "QUJD", "data:image/png;base64", "data:text/plain,ABC", "blob:;base64,QUJD"])
def test_a_malformed_data_url_is_an_error(url):
    with pytest.raises(MediaError) as caught:
        decode_data_url(url)
    assert caught.value.code == "invalid_url"
