"""Items, responses and tools."""

import base64
import io

import pytest
from PIL import Image

from gateway.realtime.core.conversation import MAX_ITEMS
from gateway.realtime.core.machine import MAX_OUT_OF_BAND
from tests.realtime.phone import ENDLESS, WEATHER, WORD_BYTES, append, dial, message, voice
from tests.realtime.referee import audio_of, kinds, of, words_of


def history(phone):
    """Between the instructions and the message that asks for it."""
    return [(each["role"], *each["parts"]) for each in phone.task()["messages"][1:-1]]


def picture():
    file = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(file, "PNG")
    return {"type": "input_image", "image_url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}


def test_items_keep_their_ids_and_go_where_they_are_put(phone):
    assert phone.add(message("B", id="b"))["previous_item_id"] is None
    assert phone.add(message("D", "system", id="d"))["previous_item_id"] == "b"
    phone.add(message("A", id="a"), previous_item_id="root")
    phone.add(message("C", "assistant", id="c"), previous_item_id="b")
    phone.sdk.conversation.item.delete(item_id="b")
    assert phone.until("deleted")[-1]["item_id"] == "b"
    assert phone.referee.order == ["a", "c", "d"]
    assert phone.retrieve("c")["content"] == [{"type": "output_text", "text": "C"}]
    assert history(phone) == [("user", "A"), ("assistant", "C"), ("system", "D")]


def test_mistakes_get_the_codes_that_clients_test_for(phone):
    phone.add(message(ENDLESS, id="a"))
    assert (
        phone.refused("conversation.item.create", item=message("x", id="a"))["code"] == "item_create_duplicate_item_id"
    )
    assert phone.refused("conversation.item.retrieve", item_id="b")["code"] == "item_retrieve_invalid_item_id"
    assert (
        phone.refused("conversation.item.create", item=message("x"), previous_item_id="b")["param"]
        == "previous_item_id"
    )
    assert phone.refused("conversation.item.truncate", item_id="a", audio_end_ms=0)["param"] == "item_id"
    error = phone.refused("response.cancel")
    assert error["code"] == "response_cancel_not_active" and error["message"].startswith("Cancellation failed")
    phone.send("response.create")
    assert phone.refused("response.create")["code"] == "conversation_already_has_active_response"


def test_a_text_reply_has_no_audio(phone):
    events = phone.ask("In writing.", output_modalities=["text"], metadata={"mine": "1"})
    assert words_of(events) == "In writing." and not audio_of(events)
    assert events[0]["response"]["metadata"] == events[-1]["response"]["metadata"] == {"mine": "1"}
    assert events[-1]["response"]["output"][0]["content"] == [{"type": "output_text", "text": "In writing."}]


def test_the_settings_of_one_response_do_not_last(phone):
    phone.update(instructions="Usual.", max_output_tokens=500)
    once = phone.task(instructions="Once.", max_output_tokens=400)
    assert (once["messages"][0]["parts"], once["sampling"]["max_tokens"]) == (["Once."], 400)
    usual = phone.task(instructions=None)
    assert (usual["messages"][0]["parts"], usual["sampling"]["max_tokens"]) == (["Usual."], 500)
    assert usual["drop_oldest"]


def test_a_reply_that_reaches_its_token_limit_is_incomplete(phone):
    events = phone.ask("One two three four.", max_output_tokens=2)
    assert words_of(events) == "One two"
    assert events[-1]["response"]["status_details"] == {"type": "incomplete", "reason": "max_output_tokens"}


def test_a_failed_response_says_why_and_the_call_goes_on(phone):
    response = phone.ask("[refuse]")[-1]["response"]
    assert (response["status"], response["status_details"]["error"]["code"]) == ("failed", "refused")
    assert words_of(phone.ask("Again.")) == "Again."


@pytest.mark.parametrize(
    ("played_ms", "heard"), [(0, ""), (450, "One two."), (990, "One two. Three four"), (10**6, None)]
)
def test_after_truncate_the_history_holds_the_words_that_were_heard(phone, played_ms, heard):
    text = "One two. Three four five six."
    item = phone.ask(text)[-1]["response"]["output"][0]
    phone.sdk.conversation.item.truncate(item_id=item["id"], content_index=0, audio_end_ms=played_ms)
    assert phone.until("truncated")[-1]["audio_end_ms"] == min(played_ms, 1200)
    heard = text if heard is None else heard
    assert phone.retrieve(item["id"])["content"][0]["transcript"] == heard
    assert history(phone) == [("user", text), *([("assistant", heard)] if heard else [])]


@pytest.mark.parametrize(("played_ms", "count"), [(300, 1), (900, 2), (1300, 3), (1500, 4), (1900, 6)])
def test_truncate_allows_for_a_sentence_that_a_retry_repeated(fake, played_ms, count):
    """Two words take 400 ms. After a fade and a pause, the sentence starts again at 610 ms."""
    text = "One two [stumble] four five.\nSix seven."
    with dial(fake, "fake-speech") as phone:
        item = phone.ask(text)[-1]["response"]["output"][0]
        assert item["content"][0]["transcript"] == text
        phone.send("conversation.item.truncate", item_id=item["id"], content_index=0, audio_end_ms=played_ms)
        assert phone.retrieve(item["id"])["content"][0]["transcript"].split() == text.split()[:count]


def test_truncate_can_come_before_the_response_ends(phone):
    phone.add(message("One two three four. [endless]", id="asked"))
    phone.send("response.create")
    item_id = [phone.until("audio.delta") for _ in range(3)][-1][-1]["item_id"]
    phone.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=500)
    phone.send("output_audio_buffer.clear")
    assert of(phone.until("output_audio_buffer.cleared"), "response.done")
    phone.send("conversation.item.delete", item_id="asked")
    assert history(phone) == [("assistant", "One two")]


def test_a_cancelled_reply_keeps_only_the_words_whose_audio_was_sent(fake):
    with dial(fake, "fake-speech") as phone:
        # Each word then takes a quarter of a second, which floats add up exactly.
        phone.update(audio={"output": {"speed": 0.8}})
        phone.add(message("Now [slow] three four five six. " * 20))
        phone.send("response.create")
        events = phone.until("audio.delta")
        phone.send("response.cancel")
        events += phone.until("response.done")
    assert len(words_of(events).split()) == len(audio_of(events)) / (WORD_BYTES / 0.8) < 120


def test_items_can_hold_pictures_and_audio(phone):
    phone.listen(hears="Look.")
    spoken = {"type": "input_audio", "audio": append(voice())["audio"]}
    phone.add({"type": "message", "role": "user", "content": [picture(), spoken]})
    assert phone.until("transcription.completed")[-1]["content_index"] == 1
    assert words_of(phone.respond()) == "<image> Look."
    broken = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    error = phone.refused("conversation.item.create", item={"type": "message", "role": "user", "content": [broken]})
    assert error["param"] == "item.content[0].image_url"


def test_a_picture_is_refused_where_no_model_could_see_it(guarded):
    with dial(guarded, "fake-omni") as phone:
        error = phone.refused("conversation.item.create", item={"role": "user", "content": [picture()]})
        assert error["code"] == "unsupported_modality"


def test_a_tool_call_is_streamed_and_never_spoken(phone):
    phone.update(tools=[WEATHER])
    events = phone.ask("[call]")
    assert kinds(events) == [
        "response.created",
        "response.output_item.added",
        "conversation.item.added",
        "response.function_call_arguments.done",
        "conversation.item.done",
        "response.output_item.done",
        "response.done",
    ]
    assert not audio_of(events) and len(of(events, "arguments.delta")) == 2
    (call,) = events[-1]["response"]["output"]
    assert (call["name"], call["arguments"], call["status"]) == ("weather", '{"city":"Oslo"}', "completed")

    phone.add({"type": "function_call_output", "call_id": call["call_id"], "output": "Sunny."})
    assert phone.sync() == []
    assert words_of(phone.respond()) == "Sunny."
    asked, answered = phone.task()["messages"][2:4]
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"] == call["call_id"]


def test_every_tool_choice_is_honoured(phone):
    def called(text, **response):
        return [item.get("name") for item in phone.ask(text, **response)[-1]["response"]["output"]]

    phone.update(tools=[WEATHER, WEATHER | {"name": "clock"}])
    assert called("[calls]") == ["weather", "clock"]
    assert called("[calls]", tool_choice="none") == [None]
    assert called("Hi.", tool_choice="required") == ["weather"]
    assert phone.update(tool_choice={"type": "function", "name": "clock"})["tool_choice"] == "required"
    assert called("Hi.") == ["clock"]
    assert phone.refused("response.create", response={"tools": []})["param"] == "tool_choice"


def test_an_out_of_band_response_runs_beside_the_conversation_and_leaves_it_alone(phone):
    phone.add(message("Kept.", id="kept"))
    phone.add(message(ENDLESS))
    phone.send("response.create", response={"output_modalities": ["text"]})
    phone.until("content_part.added")
    order = list(phone.referee.order)
    given = [{"type": "item_reference", "id": "kept"}, message("[history]")]
    response = phone.respond(conversation="none", input=given, instructions="Aside.", output_modalities=["text"])[-1][
        "response"
    ]
    assert response["output"][0]["content"][0]["text"] == "system: Aside. user: Kept. user: [history]"
    response = phone.respond(conversation="none", input=[], instructions="Alone.")[-1]["response"]
    assert response["output"][0]["content"][0]["transcript"] == "Alone."
    assert phone.referee.order == order


def test_out_of_band_responses_are_limited_and_cancelled_by_id(phone):
    request = {"conversation": "none", "input": [message(ENDLESS)]}
    for _ in range(MAX_OUT_OF_BAND):
        phone.send("response.create", response=request)
    assert phone.refused("response.create", response=request)["code"] == "rate_limit_exceeded"
    assert phone.refused("response.cancel")["code"] == "response_cancel_not_active"
    chosen = of(phone.referee.events, "response.created")[2]["response"]["id"]
    phone.send("response.cancel", response_id=chosen)
    assert phone.until("response.done")[-1]["response"]["id"] == chosen


def test_a_session_on_a_speech_model_reads_each_text_once(fake):
    with dial(fake, "fake-speech") as phone:
        phone.add(message("What is [history]?"))
        phone.send("response.create")
        phone.send("conversation.item.create", item=message("Sent meanwhile."))
        events = phone.until("response.done")
        assert words_of(events) == "What is [history]?" and len(audio_of(events)) == 3 * WORD_BYTES
        assert words_of(phone.respond()) == "Sent meanwhile."
        assert phone.respond()[-1]["response"]["status_details"]["error"]["code"] == "empty_input"
        assert words_of(phone.respond(input=[message("Given.")])) == "Given."


def test_an_order_to_read_verbatim_bypasses_the_chat_model(phone):
    given = [message("[history] Why?")]
    assert words_of(phone.respond(instructions="Read the text aloud verbatim.", input=given)) == "[history] Why?"
    assert words_of(phone.respond(instructions="Say exactly this: Hold on.", input=[])) == "Hold on."
    assert words_of(phone.respond(instructions="Answer it.", input=given)).startswith("system: Answer it.")


def test_a_long_call_drops_its_oldest_items_but_not_its_system_messages(phone):
    phone.add(message("Rules.", "system", id="rules"))
    for index in range(MAX_ITEMS + 1):
        phone.send("conversation.item.create", item=message("x", id=str(index)))
    assert [event["item_id"] for event in of(phone.sync(), "deleted")] == ["0", "1"]
    assert len(phone.referee.order) == MAX_ITEMS and phone.referee.order[0] == "rules"
