import hashlib
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoProcessor, Idefics3ForConditionalGeneration

from gateway.broker.messages import Media, Token
from gateway.config.catalogue import CATALOGUE
from gateway.engine.hub import locate
from gateway.errors import MediaError, SetupError
from gateway.models import smolvlm
from gateway.runners.base import ModelSpec, TaskError
from gateway.runners.chat.toy_tokenizer import toy_tokenizer
from tests.media.samples import picture, video
from tests.models.chat_runs import answer, ask, assert_equals_generate, random_model, run

SMOLVLM = CATALOGUE["smolvlm"].source
TINY_TILE_TOKENS = 4


def load(source=SMOLVLM, random_weights=None, **options):
    return smolvlm.load(ModelSpec("vision", str(source), "cpu", random_weights, options))


def file(kind, data, detail="auto"):
    return Media(kind, hashlib.sha256(data).hexdigest(), data, detail)


def speckles(seed, width=96, height=64):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)).resize((width, height))


def image(seed, detail="auto", width=96, height=64):
    return file("image", picture(speckles(seed, width, height)), detail)


def clip(seconds):
    return file("video", video(map(speckles, range(seconds)), fps=1))


def tiles(model, *parts, **sampling):
    job = model.prepare(ask(*parts, **sampling), "")
    return [len(shown.indexes) // TINY_TILE_TOKENS for shown in job.files]


def stock_inputs(processor, images, question, **settings):
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=text, images=images, return_tensors="pt", **settings)


@pytest.fixture
def tiny():
    return load(random_weights="tiny")


def test_real_weights_answer_a_known_question_as_transformers_does():
    drawing, question = Image.new("RGB", (640, 400), "white"), "What colour is the circle?"
    ImageDraw.Draw(drawing).ellipse((200, 80, 440, 320), "red")
    outcome = answer(load(precision="float32"), ask(file("image", picture(drawing)), question, top_logprobs=0))
    assert "red" in outcome.text.lower() and outcome.end.reason == "stop"
    reference = Idefics3ForConditionalGeneration.from_pretrained(locate(SMOLVLM), dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(locate(SMOLVLM))
    inputs = stock_inputs(processor, [drawing], question, do_resize=False, do_image_splitting=False)
    assert_equals_generate(outcome, reference, 12, **inputs)


def test_several_pictures_and_tiled_ones_equal_transformers(tmp_path):
    """The published tokenizer and processor, with small random weights."""
    shutil.copytree(locate(SMOLVLM), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    config = smolvlm.random_config("tiny")
    config.text_config.vocab_size, config.image_token_id, config.vision_config.image_size = 49280, 49190, 512
    reference = random_model(Idefics3ForConditionalGeneration, config)
    reference.save_pretrained(tmp_path)
    model, processor = load(tmp_path, precision="float32", prefill_tokens=50), AutoProcessor.from_pretrained(tmp_path)

    one_tile = {"do_resize": False, "do_image_splitting": False}
    cases = [
        ([speckles(0), speckles(1)], "auto", one_tile),
        ([speckles(0), speckles(2)], "low", one_tile),
        ([speckles(3, 1400, 700)], "high", {"size": {"longest_edge": 1536}}),
    ]
    tasks = [
        ask(*(file("image", picture(each), detail) for each in images), "Compare.", max_tokens=5, top_logprobs=0)
        for images, detail, _ in cases
    ]
    for outcome, (images, _, settings) in zip(run(model, tasks, steps_apart=4), cases, strict=True):
        assert_equals_generate(outcome, reference, 5, **stock_inputs(processor, images, "Compare.", **settings))


def test_a_folder_without_the_processors_settings_fails_at_start(tmp_path):
    config = smolvlm.random_config("tiny")
    random_model(Idefics3ForConditionalGeneration, config).save_pretrained(tmp_path)
    toy_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=r"Could not read the checkpoint.* image processor"):
        load(tmp_path)


def test_detail_high_adds_tiles_as_far_as_the_picture_has_detail(tiny):
    assert tiles(tiny, image(0, width=900, height=900)) == [1]
    assert [tiles(tiny, image(0, "high", side, side)) for side in (50, 300, 900)] == [[5], [10], [17]]


def test_a_video_is_sampled_by_time(tiny):
    outcome = answer(tiny, ask(clip(3), "What happens?"))
    prompt = toy_tokenizer().decode([token for token in outcome.prompt if token >= 0])
    assert [part[:5] for part in prompt.split("Frame from ")[1:]] == ["00:00", "00:01", "00:02"]
    assert outcome.text.strip() and tiles(tiny, clip(30)) == [8]


@pytest.mark.parametrize("media", [image(0), clip(2)], ids=["image", "video"])
def test_a_second_question_skips_decoding_and_encoding_but_not_for_another_tenant(tiny, media):
    first = answer(tiny, ask(media, "One?"))
    emptied = Media(media.kind, media.digest, b"")
    assert tiny.prepare(ask("Look:", emptied), "").unencoded() is None
    again = answer(tiny, ask(emptied, "One?"))
    assert again.ids == first.ids and again.end.cached_tokens > first.job.files[0].indexes[0]
    with pytest.raises(MediaError):
        tiny.prepare(ask(emptied), "stranger")
    assert (tiny.stats().cache_hits["feature"], tiny.stats().cache_misses["feature"]) == (2, 1)


def test_another_reply_gets_a_token_in_every_step_while_a_video_is_encoded(tiny):
    eos = toy_tokenizer().eos_token_id
    watcher, talker = tiny.prepare(ask(clip(8)), ""), tiny.prepare(ask("Hi", max_tokens=99, logit_bias={eos: -100}), "")
    assert tiny.admit(watcher) and tiny.admit(talker)
    for _ in range(8 * 4):
        events = tiny.step([watcher, talker])
        assert events[watcher] == [] and isinstance(events[talker][0], Token)
    assert watcher.unencoded()


def test_a_cancelled_job_leaves_its_encoding_to_another_that_shares_it(tiny):
    task = ask(clip(2))
    expected, cancelled = answer(tiny, task, "other").ids, tiny.prepare(task, "")
    tiny.admit(cancelled)
    tiny.step([cancelled])
    tiny.release(cancelled)
    assert answer(tiny, task).ids == expected


def test_media_is_scaled_to_fit_the_context_and_refused_with_the_numbers_beyond_that():
    model = load(random_weights="tiny", context_tokens=512)
    assert tiles(model, clip(30)) == [4]
    assert tiles(model, clip(30), "x" * 300) == [2]
    assert tiles(model, image(0, "high", 900, 900), image(1)) == [5, 1]
    with pytest.raises(TaskError, match=r"is 512 tokens.* 6\d\d tokens, with their media at the smallest"):
        tiles(model, *map(image, range(9)))


def test_full_size_has_the_published_number_of_parameters():
    with torch.device("meta"):
        model = Idefics3ForConditionalGeneration(smolvlm.random_config("full"))
    assert model.num_parameters() == 256_484_928
