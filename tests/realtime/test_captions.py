import pytest
import soxr

from gateway.broker.messages import Segment, Transcript, Word
from gateway.media.pcm import to_pcm16
from gateway.pipelines.transcription.transcribe import Transcription
from gateway.realtime.turns.captions import Captioned
from tests.media import human
from tests.models.real import needs_real
from tests.realtime.phone import RATE, dial, quiet, voice
from tests.realtime.referee import of
from tests.servers import wait_until


@pytest.mark.parametrize(
    "detection",
    [{"type": "server_vad", "silence_duration_ms": 2000}, pytest.param(None, marks=needs_real("whisper-base"))],
    ids=["vad", "manual"],
)
def test_words_come_while_the_caller_speaks_and_are_never_taken_back(starter, detection):
    """The caller goes on until a sentence has been captioned, however slow the machine is."""
    events, said = [], []
    with dial(starter) as phone:
        phone.update(include=["item.input_audio_transcription.logprobs"])
        phone.listen(
            transcription={"language": "en"}, turn_detection=detection and {**detection, "create_response": False}
        )
        for samples, text in human.sentences("en", seed=3):
            phone.play(to_pcm16(soxr.resample(samples, 16000, RATE)), paced=True)
            said.append(text)
            events += phone.sync()
            if len(captions := "".join(each["delta"] for each in of(events, "transcription.delta")).split()) > 12:
                break
        if detection:
            phone.play(quiet(2.2))
        else:
            phone.send("input_audio_buffer.commit")
        completed = phone.until("transcription.completed")[-1]
    assert not of(events, "speech_stopped")
    assert {each["item_id"] for each in of(events, "transcription.delta")} == {completed["item_id"]}
    assert completed["transcript"].split()[: len(captions)] == captions
    assert "".join(each["token"] for each in completed["logprobs"]).strip() == completed["transcript"]
    errors, count = human.word_errors(" ".join(said), completed["transcript"])
    assert errors <= 0.15 * count


def test_captions_of_audio_that_is_cleared_are_no_part_of_the_next_turn(phone):
    phone.listen(hears="one two three four", turn_detection=None)

    def first_caption():
        phone.play(voice())
        return of(phone.sync(), "transcription.delta")

    (caption, *_) = wait_until(first_caption)
    phone.send("input_audio_buffer.clear")
    phone.listen(hears="five six")
    phone.play(voice())
    phone.send("input_audio_buffer.commit")
    completed = phone.until("transcription.completed")[-1]
    assert completed["transcript"] == "five six" and completed["item_id"] != caption["item_id"]


def test_a_pass_that_hears_the_sent_words_differently_adds_only_what_follows():
    def timed(text):
        return [Word(word, 0.4 * index, 0.4 * index + 0.4) for index, word in enumerate(text.split())]

    def rest(sent, heard):
        result = Transcription(Transcript("en", [Segment(heard, 0, 9, words=timed(heard))]), 9, None)
        return "".join(word.text for word in Captioned(sent, 0, tuple(timed(sent))).unsent(result))

    assert rest("ask not what", "Ask not, what your country") == " your country"
    assert rest("ask knot watt", "ask not what your country") == " your country"
    assert rest("no no no", "no no no no more") == " no more"
    assert rest("and so my fellow", "and so") == ""
