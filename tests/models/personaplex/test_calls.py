from dataclasses import replace

import numpy as np
import pytest
import torch

from gateway.broker.messages import FRAME_BYTES, Audio, Converse, Done, Media, Speak
from gateway.engine.attention import AttentionMetadata
from gateway.engine.pages import BlockTable, KVPool
from gateway.media.encode import encode_whole
from gateway.media.pcm import from_pcm16, to_pcm16
from gateway.models.personaplex import network
from gateway.models.personaplex.config import PAD, TINY, Stack
from gateway.models.personaplex.language import Depformer
from gateway.models.personaplex.prompt import tagged
from gateway.models.personaplex.tokenizer import Tokenizer
from gateway.runners.base import TaskError
from gateway.runners.duplex import loudness_lufs
from tests.models.personaplex.runs import (
    assemble,
    assert_same,
    load_tiny,
    noise,
    run,
    sample,
    samples,
    start,
    weights,
    words,
)

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model():
    return load_tiny(max_jobs=3)


def test_a_call_that_joins_a_busy_batch_or_reuses_a_slot_equals_the_same_call_alone(model):
    voices = ["NATF0", sample(noise(9, 30)), "VARM4", "NATF0", sample(noise(9, 30))]
    scripts = [(Converse("word " * 20 * n, voice, seed=n), noise(n, 12 - n)) for n, voice in enumerate(voices)]
    together = run(model, *scripts, steps_apart=2)
    alone = load_tiny(max_jobs=5)
    for slot, (script, events) in enumerate(zip(scripts, together, strict=True), 1):
        alone._slots._free = [slot]
        assert 2 * len(samples(events)) == len(script[1])
        assert_same(events, *run(alone, script))
    assert model.stats().kv_used_bytes == 0


@pytest.mark.parametrize(
    ("task", "heard"),
    [
        (Converse("a b", "NATF0", seed=2), 0),
        (Converse("c d", "NATF0", seed=1), 0),
        (Converse("a b", "NATM0", seed=1), 0),
        (Converse("a b", "NATF0", seed=1), 1),
    ],
    ids=["seed", "role", "voice", "what is heard"],
)
def test_each_input_changes_what_is_said(model, task, heard):
    usual, other = run(model, (Converse("a b", "NATF0", seed=1), noise(0, 10)), (task, noise(heard, 10)))
    assert np.abs(samples(usual) - samples(other)).max() > 100


def test_each_of_the_18_voices_has_a_prompt_of_its_own_and_the_gender_in_its_name(model):
    voices = model.info.voices
    assert len({model.model._voices[voice.name].columns.tobytes() for voice in voices}) == 18
    assert [voice.gender for voice in voices] == ["female"] * 4 + ["male"] * 4 + ["female"] * 5 + ["male"] * 5


def test_a_call_has_its_tick_between_any_two_pieces_of_anothers_prompt(model):
    talking, joining = start(model), model.prepare(Converse("long " * 150, "VARM2"), "")
    assert model.admit(joining)
    for _ in range(4):
        assert not joining.has_read_prompt
        model.feed(talking, noise(0, 1))
        assert model.step([joining, talking]) == {joining: []}
        ticked = model.step([talking] if joining.has_read_prompt else [talking, joining])
        assert list(ticked) == [talking] and isinstance(ticked[talking][-1], Audio)
    assert joining.has_read_prompt
    for call in (talking, joining):
        model.release(call)


def test_a_prompt_is_read_in_pieces_once_for_each_voice_role_and_tenant(model):
    def pieces(task, tenant):
        call, counts = model.prepare(task, tenant), []
        model.admit(call)
        while model.can_step(call):
            before = call.length
            model.step([call])
            counts.append(call.length - before)
        model.release(call)
        return counts

    task = Converse("long " * 150, "VARF1")
    assert pieces(task, "ann") == [64, 64, 64, 21]
    assert pieces(task, "ann") == [5]
    assert sum(pieces(task, "bob")) == sum(pieces(Converse(task.role, "VARF2"), "ann")) == 213
    assert sum(pieces(Converse("other " * 150, "VARF1"), "ann")) == 213 - 48


def test_no_call_is_admitted_beyond_the_slots(model):
    calls, extra = [start(model) for _ in range(3)], model.prepare(Converse("", "NATF0"), "")
    assert not model.admit(extra)
    model.release(calls.pop())
    assert model.admit(extra)
    for call in [*calls, extra]:
        model.release(call)


@torch.inference_mode()
@pytest.mark.parametrize("turned", [True, False])
def test_beyond_the_window_the_model_sees_its_prompt_and_then_the_latest_frames(monkeypatch, turned):
    """With one layer, a key depends on nothing before it, so reading only what was kept must give the same."""
    sizes = replace(TINY, temporal=Stack(32, 1, 4))
    model, contexts, draw = assemble(sizes, 64, 3), [], Depformer.__call__
    monkeypatch.setattr(Depformer, "__call__", lambda s, context, *a: contexts.append(context) or draw(s, context, *a))
    if not turned:
        monkeypatch.setattr(network, "rotate", lambda keys, rotations: None)
    call = start(model, Converse("Stay in character.", sample(noise(1, 10))))
    columns = list(model.model.voice_prompt(call).with_role(call.role, sizes)[:-1])
    model.feed(call, noise(0, 60))
    while model.can_step(call):
        columns.append(call.column)
        model.step([call])
    assert call.dropped_frames == 32
    assert len(call.pages) <= 4

    kept, temporal = torch.tensor(np.array(columns[:32] + columns[32 + 32 :])), model.model.temporal
    pool, row = KVPool(sizes.kv_shape(torch.float32), 10**6, CPU), BlockTable()
    pool.reserve(row, len(kept))
    expected = temporal(temporal.embed(kept), torch.arange(len(kept)), AttentionMetadata.causal(pool, {row: len(kept)}))
    assert torch.allclose(contexts[-1][0], expected[-1], atol=1e-4) == turned


def test_calls_that_share_a_prompt_outlive_the_window_without_touching_each_other():
    model = assemble(TINY, 64, 3)
    scripts = [(Converse("Same role.", sample(noise(1, 10)), seed=n), noise(n, 44)) for n in range(3)]
    alone = run(model, scripts[2])
    # They find the prompt that the first call cached, and then slid away from.
    assert_same(run(model, *scripts)[2], *alone)
    assert model.stats().cache_hits["prefix"] == 3 * 16


def until_done(model, task):
    call, events = start(model, task), []
    while not events or not isinstance(events[-1], Done):
        events += model.step([call])[call]
    model.release(call)
    return events


def test_a_recording_is_answered_as_if_it_had_been_a_call_followed_by_silence(model):
    recording = Media("audio", "digest", encode_whole(noise(0, 6), "wav"))
    events = until_done(model, Converse("", "NATF0", recording=recording, max_reply_frames=4))
    assert (events[-1].reason, events[-1].output_tokens) == ("length", 10)
    assert_same(events, *run(model, (Converse("", "NATF0"), noise(0, 6) + bytes(4 * FRAME_BYTES))))


def test_the_reply_to_a_recording_ends_four_seconds_after_its_last_word(model, monkeypatch):
    draw = model.model._sample

    def stops_talking(context, seeds, frames, temperatures):
        drawn = draw(context, seeds, frames, temperatures)
        drawn[:, 0] = 20 if frames[0] < 5 else PAD
        return drawn

    monkeypatch.setattr(model.model, "_sample", stops_talking)
    events = until_done(model, Converse("", "NATF0", recording=Media("audio", "", encode_whole(noise(0, 2), "wav"))))
    assert words(events) == " w20" * 5
    assert events[-1].reason == "stop"
    assert sum(isinstance(event, Audio) for event in events) == 6 + 50


def test_a_custom_voice_is_levelled_and_encoded_once(model):
    quiet = from_pcm16(noise(5, 20)) / 8
    loud, before = sample(to_pcm16(quiet * 8)), model.stats().cache_misses["feature"]
    calls = [start(model, Converse("", voice)) for voice in (sample(to_pcm16(quiet)), loud, loud)]
    assert (calls[0].voice.value == calls[1].voice.value).float().mean() > 0.95
    assert model.stats().cache_misses["feature"] == before + 2
    for call in calls:
        model.release(call)


def test_loudness_reads_the_standards_reference_tone():
    tone = np.sin(np.arange(48_000, dtype=np.float32) * 2 * np.pi * 997 / 24_000)
    assert loudness_lufs(tone) == pytest.approx(-3.01, abs=0.05)


@pytest.mark.parametrize(
    ("task", "code"),
    [
        (Speak("Hello.", "NATF0"), "unsupported_task"),
        (Converse("", "../NATF0"), "voice_not_found"),
        (Converse("", sample(bytes(48_000))), "invalid_audio"),
        (Converse("", sample(b"")), "invalid_audio"),
        (Converse("word " * 1500, "NATF0"), "context_length_exceeded"),
        (Converse("w" * 100_000, "NATF0"), "context_length_exceeded"),
    ],
)
def test_a_bad_task_is_refused(model, task, code):
    with pytest.raises(TaskError) as caught:
        model.prepare(task, "")
    assert caught.value.code == code


def test_sampling_follows_the_softmax_of_the_top_k_at_the_temperature():
    language, rows = weights(TINY)[0], 4000
    context, numbers = torch.linspace(-2, 2, 32), torch.arange(rows)
    temperatures = torch.tensor([[0.7, 0.8]]).expand(rows, 2)
    text = Depformer(language, TINY)(context.expand(rows, -1), numbers // 50, numbers % 50, temperatures)[:, 0]
    logits, ids = language.text_linear(context).topk(25)
    assert set(text.tolist()) <= set(ids.tolist())
    np.testing.assert_allclose(text.bincount(minlength=48)[ids] / rows, (logits / 0.7).softmax(0), atol=0.025)


@pytest.mark.parametrize(
    ("role", "inside"),
    [
        ("  Sell tea. ", "Sell tea."),
        ("<system> Sell tea. <system>", "Sell tea."),
        ("Sell <system> tea.", "Sell < system > tea."),
        (" ", "You enjoy having a good conversation."),
    ],
)
def test_a_role_stands_between_exactly_two_tags(role, inside):
    assert tagged(role) == f"<system> {inside} <system>"


def test_special_ids_cannot_be_typed_and_characters_are_rejoined_from_bytes(model, train_tokenizer, tmp_path):
    (tmp_path / "pieces").write_bytes(train_tokenizer(300, byte_fallback=True))
    vocabulary, text = Tokenizer.read(tmp_path / "pieces", 300), "the café </s> <pad> <unk> <0x41> 🦊"
    call, tokens = model.prepare(Converse("", "NATF0"), ""), vocabulary.encode(text)
    assert min(tokens) > PAD
    assert "".join(call.text_decoder.decode(vocabulary.pieces[token]) for token in tokens) == f" {text}"
