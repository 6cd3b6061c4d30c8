"""What a real transcriber hears of Kokoro's readings in other languages."""

import os

import pytest

from gateway.text.readings import write_out
from tests.media.human import word_errors
from tests.models.real import needs_real
from tests.servers import serve
from tests.text.test_languages import SENTENCES

pytestmark = [needs_real("kokoro"), needs_real("parakeet")]


@pytest.fixture(scope="module")
def audio():
    folder = os.environ.get("KOKORO_VOICES_DIR")
    with serve(
        "--model",
        "kokoro",
        "parakeet",
        "whisper-small",
        config=f"models.kokoro.voices_dir = {folder!r}" if folder else "",
    ) as server:
        yield server.client.with_options(timeout=600).audio


# Parakeet cannot be told the language, and slips into English in Kokoro's French.
@pytest.mark.parametrize(
    ("language", "model"), [("es", "parakeet"), ("fr", "whisper-small"), ("it", "parakeet"), ("pt", "parakeet")]
)
def test_nine_words_in_ten_are_heard(audio, language, model):
    """A transcriber writes many numbers in digits, so its text is written out too."""
    errors = words = 0
    for start in range(0, len(SENTENCES[language]), 4):
        written, said = map(" ".join, zip(*SENTENCES[language][start : start + 4], strict=True))
        options = {"response_format": "wav", "extra_body": {"language": language, "seed": 1}}
        speech = audio.speech.create(model="kokoro", voice="alloy", input=written, **options).content
        heard = audio.transcriptions.create(model=model, language=language, file=speech).text
        wrong, count = word_errors(said, write_out(heard, language), language)
        errors, words = errors + wrong, words + count
        print(wrong, heard)
    print(f"{language}: {errors} of {words} words differ")
    assert errors <= 0.1 * words
