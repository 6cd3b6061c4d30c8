"""Sets up how a request's text is read: its lexicon, its language, and the voices for other languages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from gateway.config import Config
from gateway.errors import ApiError, invalid, quoted
from gateway.pipelines.context import RequestContext
from gateway.pipelines.speech.voices import ResolvedVoices, voices_by_language
from gateway.text.languages import language_of_tag
from gateway.text.lexicon import Lexicon
from gateway.text.reader import Reader
from gateway.text.readings.table import TABLES
from gateway.text.script import ScriptLine
from gateway.text.split import Opening, Splitter
from gateway.wire.decoding import unsupported

Alternatives = dict[str, ResolvedVoices]
"""The voices that stand in for one speaker's, by language."""


@dataclass(frozen=True)
class SpeechOptions:
    """Who says a text, and how."""

    voices: ResolvedVoices
    speed: float = 1.0
    instructions: str | None = None
    language: str | None = None
    seed: int | None = None
    clean: bool | None = None
    """Whether to clean the text. None leaves it to the configuration."""
    guidance_scale: float | None = None
    steps: int | None = None
    lexicon: dict[str, str] | None = None
    """Entries besides those of the configuration."""

    def cleans(self, config: Config) -> bool:
        """Whether markup is removed and numbers are written out before the text is spoken."""
        return config.speech.clean_text if self.clean is None else self.clean

    def with_speakers(self, count: int) -> "SpeechOptions":
        """The options with a voice for each of `count` speakers."""
        return replace(self, voices=self.voices.extended(count))


async def make_readers(
    context: RequestContext, options: SpeechOptions, script: Sequence[ScriptLine] | None
) -> tuple[list[Reader], list[Alternatives]]:
    """For each speaker, a reader of its text and its voices for other languages.

    With no `script`, the text is still being written.
    """
    services, info = context.services, options.voices.model.info
    opening = Opening.WORDS if not info.whole_sentences else Opening.CLAUSE if script is None else Opening.SENTENCE
    if info.is_slow and script is None:
        opening = Opening.FEW_WORDS
    clean, lexicon = options.cleans(services.config), await _lexicon(context, options)
    readers, alternatives = [], []
    for speaker in range(len(options.voices.speakers)):
        ahead = "".join(line.text for line in script or () if line.speaker == speaker)
        readers.append(Reader(Splitter(clean=clean, opening=opening), lexicon=lexicon, ahead=ahead))
        alternatives.append(_set_language(readers[-1], context, options, speaker))
    for reader in readers:
        if not reader.is_loaded:
            await services.streaming.run(reader.load)
    return readers, alternatives


def _set_language(reader: Reader, context: RequestContext, options: SpeechOptions, speaker: int) -> Alternatives:
    """Tells the reader which languages to expect, and returns voices for those that the speaker's own lacks."""
    voices, (asked, region) = options.voices, language_of_tag(options.language or "")
    model, name = voices.model, voices.speakers[speaker]
    voice = model.voice(name) if isinstance(name, str) else None
    own = voice.language if voice else None
    if not (voice and own and model.info.phonemic):
        # A cloned voice is not bound to the language of its recording.
        reader.language = (asked or own) if model.info.clones else (own or asked)
        reader.regions = {asked: region}
        reader.detected = [reader.language, *TABLES] if reader.language and not asked else ()
        return {}
    served = voices_by_language(context, model, voice, region, any_model=True)
    choices = served if voices.any_model else voices_by_language(context, model, voice, region, any_model=False)
    if asked and asked not in choices:
        advice = f" Model {served[asked].model.name!r} speaks it." if asked in served else ""
        spoken = ", ".join(sorted(choices))
        message = f"No voice here speaks {quoted(asked)}. The languages spoken are: {spoken}.{advice}"
        raise ApiError(message, "unsupported_language", param="language")
    reader.language, reader.served = own, list(served)
    if speaker in voices.any_language:
        reader.language, reader.detected = asked or own, () if asked else list(choices)
    else:
        del served[own]
    regions = {language: each.model.voice(str(each.speakers[0])).region for language, each in served.items()}
    reader.regions = {own: voice.region} | regions | ({asked: region} if region else {})
    return served


async def _lexicon(context: RequestContext, options: SpeechOptions) -> Lexicon:
    """The configured pronunciations, with the request's own on top."""
    configured, model = _cached_lexicon(tuple(context.services.config.speech.lexicon.items())), options.voices.model
    if not options.lexicon:
        return configured
    try:
        given = await context.services.decoding.run(Lexicon, options.lexicon, configured)
    except ValueError as error:
        raise invalid("lexicon", str(error)) from None
    if given.has_phonemes and not model.info.phonemic:
        raise unsupported("lexicon", f"model {model.name!r} reads letters and not phonemes, so give it respellings")
    return given


@lru_cache(1)
def _cached_lexicon(entries: tuple[tuple[str, str], ...]) -> Lexicon:
    return Lexicon(dict(entries))
