"""Human speech with its text: the telephone prompts of Debian's asterisk-core-sounds packages (CC BY-SA 3.0).

English and Spanish are read by one speaker, and French, Italian and Russian each by another.
"""

import gzip
import random
import re
import unicodedata
from functools import cache
from pathlib import Path

import av
import numpy as np
import pytest
from num2words import num2words

from gateway.text.words import edit_distances
from tests.media.samples import RATE, hiss, read_audio, silence, telephone_wav

_MIN_WORDS = 6


@cache
def _prompts(language):
    """Whole sentences whose text is just what is said: no tones, symbols, digits or abbreviations."""
    listing = Path(f"/usr/share/doc/asterisk-core-sounds-{language}/core-sounds-{language}.txt.gz")
    folder = Path("/usr/share/asterisk/sounds", language)
    if not listing.exists() or not any(folder.glob("*.g722")):
        pytest.skip(f"needs Debian's asterisk-core-sounds-{language} and asterisk-core-sounds-{language}-g722")
    lines = re.findall(r"^([\w/-]+): *(.+)$", gzip.decompress(listing.read_bytes()).decode(), re.MULTILINE)
    files = {text.strip(): folder / f"{name}.g722" for name, text in lines}
    plain = {text: file for text, file in files.items() if not re.search(r"[\d\[(<*#/]|[A-Z]{2}|\.\.\.", text)}
    return [(file, text) for text, file in plain.items() if len(text.split()) >= _MIN_WORDS and file.exists()]


def sentences(language, seed=0):
    """Yields 16 kHz samples and their text, in an order that depends on `seed`."""
    prompts = _prompts(language)
    for file, text in random.Random(seed).sample(prompts, len(prompts)):
        with av.open(str(file), format="g722") as container:
            samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode()])
        yield (samples / 32768).astype(np.float32), text


def monologue(language, seconds, seed=0):
    """Sentences with pauses of 0.2 to 1 s between them, until they last `seconds`, and their text."""
    parts, texts, pauses = [], [], random.Random(seed)
    for samples, text in sentences(language, seed):
        parts += [samples, silence(pauses.uniform(0.2, 1))]
        texts.append(text)
        if sum(map(len, parts)) >= seconds * RATE:
            break
    return np.concatenate(parts), " ".join(texts)


def conversation(languages, turns, seed=0):
    """The speakers of those languages take turns. Returns the samples, and each turn's language, start and end."""
    voices, choices = {language: sentences(language, seed) for language in languages}, random.Random(seed)
    parts, spans, language = [], [], None
    for _ in range(turns):
        language = choices.choice([other for other in languages if other != language])
        samples, start_s = next(voices[language])[0], sum(map(len, parts)) / RATE
        spans.append((language, start_s, start_s + len(samples) / RATE))
        parts += [samples, silence(choices.uniform(0.1, 0.8))]
    return np.concatenate(parts), spans


def noisy(samples, snr_db=10):
    """With pink noise that far below the recording's level."""
    level_db = 20 * np.log10(samples.std())
    return np.clip(samples + hiss(len(samples) / RATE, level_db - snr_db, slope=1), -1, 1)


def reverberant(samples, decay_s=0.5):
    """In a room whose echoes are as loud as the direct sound, and take `decay_s` to fall by 60 dB."""
    times = np.arange(round(decay_s * RATE)) / RATE
    response = np.random.default_rng(0).standard_normal(len(times)) * 10 ** (-3 * times / decay_s)
    response /= np.linalg.norm(response)
    response[0] += 1
    size = 1 << (len(samples) + len(response)).bit_length()
    echoed = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(response, size))[: len(samples)]
    return (echoed * np.abs(samples).max() / np.abs(echoed).max()).astype(np.float32)


def by_telephone(samples):
    return read_audio(telephone_wav(samples))


def plain_words(text, language="en"):
    """Without case, accents or punctuation, and with each digit spelt out, since the prompts' texts vary in these."""
    spelt = re.sub(r"\d", lambda digit: f" {num2words(digit[0], lang=language)} ", text)
    letters = unicodedata.normalize("NFD", spelt.casefold())
    return re.findall(r"[^\W_]+", "".join(letter for letter in letters if not unicodedata.combining(letter)))


def word_errors(said, written, language="en"):
    """How many words were changed, added or left out, and how many were said."""
    expected, found = plain_words(said, language), plain_words(written, language)
    return edit_distances(expected, found)[-1], len(expected)


def share_right(segments, spans):
    """Of the time in the turns, the share in segments whose speaker is the one who says most of that language.

    Each label stands for at most one language. The silence at a turn's ends is in no segment, and does not count.
    """
    seconds = {}
    for speaker, start_s, end_s in segments:
        for language, first_s, last_s in spans:
            overlap_s = max(0, min(end_s, last_s) - max(start_s, first_s))
            seconds[speaker, language] = seconds.get((speaker, language), 0) + overlap_s
    matched = {}
    for speaker, language in sorted(seconds, key=seconds.get, reverse=True):
        if speaker not in matched and language not in matched.values():
            matched[speaker] = language
    return sum(seconds[pair] for pair in matched.items()) / sum(seconds.values())
