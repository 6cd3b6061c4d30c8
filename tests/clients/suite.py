"""Real clients hold calls. `scripts/test-clients` installs them and runs this file; plain `pytest` skips it."""

import time
from difflib import SequenceMatcher

import pytest

from tests.clients.caller import call
from tests.clients.parrot import STORY
from tests.realtime.phone import QUESTION, RATE
from tests.realtime.test_starter import transcribed, words
from tests.servers import serve

INTERRUPTIBLE = [
    "openai-realtime",
    "openai-js-realtime",
    "agents-realtime",
    "agents-js-realtime",
    "chromium-webrtc",
    "pipecat-realtime",
    "pipecat-cascade",
    "pipecat-streamed",
    "livekit-realtime",
    "livekit-cascade",
    "livekit-streamed",
]
APPS = [*INTERRUPTIBLE, "agents-streamed", "agents-recording", "openai-js-recording", "live-websocket", "pipecat-live"]


@pytest.fixture(scope="module")
def parrot():
    config = 'models.parrot = { family = "tests.clients.parrot", task = "chat" }'
    with serve("--model=piper", "--model=whisper-base", "--model=parrot", config=config) as server:
        yield server


@pytest.fixture(scope="module")
def duplex():
    with serve("--model=personaplex", "--random-weights=tiny") as server:
        yield server


def ask(caller, app, question):
    caller.say(question)
    if app.endswith("recording"):
        caller.close_microphone()
    return caller.until("said", bool)


def assert_spoken(server, text, audio):
    said, heard = " ".join(words(text)), " ".join(transcribed(server, audio))
    assert SequenceMatcher(None, said, heard, autojunk=False).ratio() > 0.7, (said, heard)


@pytest.mark.parametrize("app", APPS)
def test_a_spoken_question_gets_a_spoken_answer(starter, app):
    with call(starter, app) as caller:
        answer = ask(caller, app, QUESTION)
    assert words(" ".join(caller.reported("heard"))) == words(QUESTION)
    assert_spoken(starter, answer, caller.audio())


@pytest.mark.parametrize("app", APPS)
def test_a_tool_is_run_and_its_result_is_spoken(parrot, app):
    with call(parrot, app, "--tool") as caller:
        answer = ask(caller, app, "How is the weather today?")
    assert caller.reported("tool") == ["Oslo"]
    assert "It is raining in Oslo." in answer
    assert_spoken(parrot, answer, caller.audio())


@pytest.mark.parametrize("app", INTERRUPTIBLE)
def test_after_a_barge_in_the_model_remembers_only_the_start_of_its_reply(parrot, app):
    with call(parrot, app) as caller:
        caller.say("Please tell me a story.")
        caller.until("audio")
        time.sleep(3)
        caller.say("Please repeat that for me.")
        caller.until("interrupted")
        remembered = words(caller.until("said", lambda text: text.startswith("I said")))[2:]
    assert 0 < len(remembered) < len(words(STORY)) * 0.75
    assert remembered == words(STORY)[: len(remembered)]


def test_pipecat_holds_a_full_duplex_call_and_plays_on_while_the_caller_speaks(duplex):
    with call(duplex, "pipecat-realtime", "--duplex") as caller:
        caller.until("audio")
        caller.say(QUESTION)
        caller.until("audio", lambda _: len(caller.audio()) > 6 * 2 * RATE)
        assert not caller.reported("interrupted")
        assert duplex.metric("gateway_worker_free_slots") == 7
    assert any(caller.audio())


@pytest.mark.parametrize("app", ["vercel-js-text", "livekit-responses", "pipecat-responses"])
def test_the_responses_api_carries_a_tool_call_and_a_second_turn(parrot, app):
    with call(parrot, app, "--tool") as caller:
        for question, opening in (("How is the weather today?", ""), ("Please repeat that for me.", "I said")):
            if app != "vercel-js-text":
                caller.say(question)
            assert caller.until("said", lambda text: "It is raining in Oslo." in text).startswith(opening)
    assert caller.reported("tool") == ["Oslo"]
    assert parrot.metric("gateway_requests_total", endpoint="responses", outcome="ok") >= 3
