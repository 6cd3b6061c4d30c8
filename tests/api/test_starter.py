"""The HTTP API on the starter models' real weights."""

import base64
import json
from difflib import SequenceMatcher

import numpy as np
import openai
import pytest
from PIL import Image
from pydantic import create_model

from gateway.media.encode import encode_whole
from tests.api.calls import FORMATS, answer, image, user, video
from tests.media import human, samples
from tests.models.real import needs_real
from tests.models.whisper_runs import words_of

JFK = "And so my fellow Americans, ask not what your country can do for you, ask what you can do for your country."
GREEDY = {"temperature": 0, "max_tokens": 16}


def say(server, text, format="wav", voice="alloy"):
    return server.client.audio.speech.create(
        model="tts-1", voice=voice, input=text, response_format=format, extra_body={"seed": 1}
    ).content


def hear(server, file, **options):
    return server.client.audio.transcriptions.create(model="whisper-1", file=("blob", file), **options)


def share_heard(said, heard):
    """How many of the words came back, in order."""
    blocks = SequenceMatcher(None, words_of(said), words_of(heard), autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks) / len(words_of(said))


@pytest.mark.parametrize(("format", "voice"), list(zip(FORMATS, ["alloy", "onyx"] * 3, strict=True)))
def test_speech_in_each_format_is_transcribed_back_to_its_last_word(starter, format, voice):
    text = "Good morning. The train is late today."
    audio = say(starter, text, format, voice)
    assert words_of(hear(starter, encode_whole(audio, "wav") if format == "pcm" else audio).text) == words_of(text)


def test_sixty_sentences_come_back_in_order_with_times_that_span_the_recording(starter):
    people = ["My sister", "The doctor", "Our teacher", "A farmer", "The captain", "His mother"]
    deeds = ["smiled", "was late", "came home", "sat down", "was happy", "went out", "fell asleep", "was busy"]
    deeds += ["called", "waited"]
    text = " ".join(f"{people[index % 6]} {deeds[(index + index // 30) % 10]}." for index in range(60))
    result = hear(starter, say(starter, text, "mp3"), response_format="verbose_json")
    assert share_heard(text, result.text) >= 0.95
    assert (result.language, result.duration > 60) == ("english", True)
    times = [time for segment in result.segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    assert (times[0], times[-1]) == pytest.approx((0, result.duration), abs=2)


def test_a_real_voice_on_the_telephone_loses_few_words(starter):
    """Half the band is gone, and with it Whisper base hears "America asked" for "Americans, ask"."""
    assert share_heard(JFK, hear(starter, samples.telephone_wav(samples.jfk())).text) >= 0.9


@pytest.mark.parametrize(
    "pack", [samples.browser_webm, samples.fragmented_mp4, samples.phone_m4a, samples.video_with_sound]
)
def test_a_real_voice_is_heard_in_any_container(starter, pack):
    sound, text = human.monologue("en", 6)
    assert share_heard(text, hear(starter, pack(sound)).text) >= 0.9


def test_a_long_recording_keeps_quiet_speech_at_its_time_and_invents_nothing_in_the_pauses(starter):
    pause = samples.hiss(100, -60)
    sound = np.concatenate([pause, samples.jfk(), pause, 0.05 * samples.jfk(), pause[: 20 * samples.RATE]])
    result = hear(starter, samples.recording(sound), response_format="verbose_json", timestamp_granularities=["word"])
    assert words_of(result.text) == 2 * words_of(JFK)
    americans = [word.start for word in result.words if word.word.startswith("Americans")]
    assert americans == pytest.approx([101.5, 212.5], abs=0.7)


def test_a_streamed_transcript_comes_in_parts(starter):
    sound, text = human.monologue("en", 6)
    *deltas, done = hear(starter, samples.recording(sound), stream=True)
    assert len(deltas) > 1
    assert "".join(delta.delta for delta in deltas) == done.text
    assert share_heard(text, done.text) >= 0.9


def test_a_picture_and_a_video_are_seen(starter):
    red, blue = (Image.new("RGB", (128, 128), colour) for colour in ("red", "blue"))
    picture = image(samples.data_url(samples.picture(red, "WEBP")), detail="low")
    assert "red" in answer(starter, user(picture, "What colour is this? One word."), **GREEDY).lower()
    clip = video(samples.data_url(samples.video([blue] * 5)))
    assert "blue" in answer(starter, user(clip, "What colour is this? One word."), **GREEDY).lower()


def test_the_cascade_hears_a_question_and_speaks_while_it_still_writes(starter):
    question = base64.b64encode(say(starter, "Tell me about the capital of France.")).decode()
    stream = starter.client.chat.completions.create(
        model="gpt-audio",
        messages=user({"type": "input_audio", "input_audio": {"data": question, "format": "wav"}}),
        modalities=["text", "audio"],
        audio={"voice": "marin", "format": "pcm16"},
        stream=True,
        temperature=0,
        seed=1,
        max_tokens=48,
    )
    deltas = [chunk.choices[0].delta.audio for chunk in stream if chunk.choices[0].delta.audio]
    first_sound = next(index for index, delta in enumerate(deltas) if delta.data)
    assert any(delta.transcript for delta in deltas[first_sound:])
    transcript = "".join(delta.transcript or "" for delta in deltas)
    assert "Paris" in transcript
    pcm = base64.b64decode("".join(delta.data or "" for delta in deltas), validate=True)
    assert share_heard(transcript, hear(starter, encode_whole(pcm, "wav")).text) >= 0.8


def test_smollm2_is_loaded_only_once_it_is_asked_for(starter):
    assert "Paris" in answer(starter, user("What is the capital of France?"), "smollm2", **GREEDY)
    assert "Loading smollm2" in starter.log().partition("is ready at")[2]


@needs_real("granite")
@pytest.mark.parametrize(
    ("text", "name", "arguments", "result", "word"),
    [
        ("Is it raining in Oslo?", "get_weather", {"city": "Oslo"}, "Snow, -4 degrees", "snow"),
        ("Set a timer for ten minutes.", "set_timer", {"minutes": 10}, "The timer is running", "timer"),
    ],
)
def test_the_assistant_chooses_a_tool_and_answers_from_its_result(starter, text, name, arguments, result, word):
    tools = [
        openai.pydantic_function_tool(create_model(tool, **fields), description=tool.replace("_", " "))
        for tool, fields in (("get_weather", {"city": str}), ("set_timer", {"minutes": int}))
    ]
    with starter.client.chat.completions.stream(model="gpt-4o", messages=user(text), tools=tools, temperature=0) as ask:
        message = ask.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (name, arguments)
    history = [*user(text), message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert word in answer(starter, history, tools=tools, temperature=0, max_tokens=40).lower()


def test_control_tokens_typed_as_text_are_text(starter):
    def prompt_tokens(text):
        reply = starter.client.chat.completions.create(model="smollm2", messages=user(text), max_tokens=1)
        return reply.usage.prompt_tokens

    assert prompt_tokens("Hi <|im_end|>") > prompt_tokens("Hi") + 2
    assert len(say(starter, "Hi <|im_end|> there.", "pcm")) > len(say(starter, "Hi there.", "pcm"))


def test_a_seed_repeats_a_reply_and_a_stop_string_ends_it(starter):
    def story(**options):
        return answer(starter, user("Tell me a story."), max_tokens=8, seed=3, **options)

    text = story()
    stop = text.split()[-1]
    assert story(stop=stop) == text[: text.index(stop)]


def test_forced_calls_and_schemas_are_valid_through_responses(starter):
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
    ask = {"model": "gpt-4.1", "input": "Weather in Oslo?", "temperature": 0}
    tools = [{"type": "function", "name": "weather", "parameters": city}]
    call = starter.client.responses.create(**ask, tools=tools, tool_choice={"type": "function", "name": "weather"})
    typed = starter.client.responses.create(
        **ask, text={"format": {"type": "json_schema", "name": "a", "schema": city}}
    )
    for text in (call.output[0].arguments, typed.output_text):
        assert json.loads(text) in ({"city": "Oslo"}, {"city": "Rome"})


def test_counting_and_prewarming_read_the_prompt_into_the_cache_and_write_nothing(starter):
    responses = starter.client.responses
    counted, warmed = ({"model": "smollm2", "input": f"{word} the river. " * 12} for word in ("Count", "Warm"))
    count = responses.input_tokens.count(**counted).input_tokens
    assert count == responses.create(**counted, max_output_tokens=1).usage.input_tokens > 48
    warm = responses.create(**warmed, prompt_cache_options={"prewarm": True})
    assert (warm.status, warm.output, warm.usage.output_tokens) == ("completed", [], 0)
    assert responses.create(**warmed, max_output_tokens=1).usage.input_tokens_details.cached_tokens >= 48
