"""The `quality` preset on real weights: a chat model that chooses to call tools, in text and in a spoken call."""

import json
import os

import pytest

from tests.models.real import needs_real
from tests.realtime.phone import dial, quiet, voice
from tests.realtime.referee import audio_of, of, words_of
from tests.realtime.test_starter import transcribed
from tests.servers import serve

pytestmark = needs_real("quality")


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": description, "parameters": parameters}


WEATHER = tool("get_weather", "Get the current weather in a city.", city={"type": "string"})
BOOKING = tool("book_table", "Book a table at the restaurant.", people={"type": "integer"}, time={"type": "string"})


@pytest.fixture(scope="module")
def server():
    voices = os.environ.get("KOKORO_VOICES_DIR")
    with serve(
        "--preset", "quality", config=f"models.kokoro.voices_dir = {json.dumps(voices)}" if voices else ""
    ) as server:
        yield server


@pytest.mark.parametrize("city", ["Paris", "Tokyo", "Nairobi"])
def test_asked_for_the_weather_it_calls_the_tool(server, city):
    reply = server.client.chat.completions.create(
        model="assistant",
        messages=[{"role": "user", "content": f"What is the weather in {city}?"}],
        tools=[{"type": "function", "function": WEATHER}],
        tool_choice="auto",
        temperature=0,
    )
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.name == "get_weather" and city in json.loads(call.function.arguments)["city"]


def test_a_spoken_booking_is_made_and_confirmed_aloud(server, monkeypatch):
    monkeypatch.setattr("tests.realtime.phone._PATIENCE_S", 300)  # A reply can take minutes on one busy core.
    with dial(server) as phone:
        instructions = "You take bookings for a restaurant. Be brief."
        phone.update(instructions=instructions, tools=[{"type": "function", **BOOKING}], temperature=0)
        phone.play(voice("Please book a table for four people at seven o'clock.") + quiet(1.2))
        (call,) = of(phone.until("response.done"), "function_call_arguments.done")
        arguments = json.loads(call["arguments"])
        assert (call["name"], arguments["people"]) == ("book_table", 4)
        assert any(hour in arguments["time"] for hour in ("7", "19", "seven"))
        result = json.dumps({"status": "confirmed", **arguments})
        phone.add({"type": "function_call_output", "call_id": call["call_id"], "output": result})
        events = phone.respond(max_output_tokens=40)
    heard = transcribed(server, audio_of(events))
    print(arguments, words_of(events), heard)
    assert {"booked", "confirmed", "reserved"} & set(heard)
