"""Against outputs recorded from the maker's code, on tiny checkpoints in the published layout."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gateway.engine.sampler import truncate
from gateway.errors import SetupError
from gateway.models import moss
from gateway.models.codec.transformer import StreamingTransformer, TransformerShape
from gateway.models.moss.codec import Chunk
from gateway.models.moss.stream import MossStream
from gateway.runners.base import ModelSpec
from gateway.runners.chat.toy_tokenizer import toy_tokenizer
from gateway.runners.frame_speech.base import FrameBounds
from tests.models.moss.runs import assert_same_audio, run, samples
from tests.servers import ROOT

GOLDEN = ROOT / "tests/models/golden/moss-voicegen"


@pytest.fixture(scope="module")
def cases():
    return dict(np.load(GOLDEN / "cases.npz"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Both repositories with their published file names. The codec has two shards and an encoder."""
    # The warm-up would speak words, and this vocabulary is too small for the tokenizer.
    monkeypatch.setattr(moss.FrameSpeechRunner, "warm_up_jobs", lambda _: ())
    for name, config in json.loads((GOLDEN / "config.json").read_text()).items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    shutil.copyfile(GOLDEN / "lm.safetensors", tmp_path / "lm/model.safetensors")
    toy_tokenizer().backend_tokenizer.save(str(tmp_path / "lm/tokenizer.json"))
    weights = [*load_file(GOLDEN / "codec.safetensors").items(), ("encoder.1.input_proj.weight", torch.ones(24, 6))]
    for shard in (1, 2):
        save_file(dict(weights[shard - 1 :: 2]), tmp_path / f"codec/model-0000{shard}-of-00002.safetensors")
    return tmp_path


def load(folder, **options):
    options = {"codec": str(folder / "codec"), "precision": "float32", "max_jobs": 1, "temperature": 0, **options}
    return moss.load(ModelSpec("moss", str(folder / "lm"), options=options))


def speak(model, cases):
    """The stream, its rows from the first after START, and its events."""
    stream = MossStream(model.network.config, cases["prompt_rows"][:, 0].tolist(), 0, FrameBounds(2, 70))
    (events,) = run(model, [stream])
    return stream, np.array(stream.rows[stream.prompt_tokens + 1 :]), events


@torch.inference_mode()
def decode(model, codes, sizes):
    pieces, start = [], 0
    while start < len(codes):
        size = sizes[len(pieces) % len(sizes)]
        pieces += model.network.codec.decode([Chunk(1, start, codes[start : start + size])])
        start += size
    return torch.cat(pieces).numpy()


@pytest.mark.parametrize(("case", "penalty"), [("greedy", 1.0), ("penalty", 1.1)])
def test_rows_logits_and_frames_equal_the_makers(folder, cases, monkeypatch, case, penalty):
    model = load(folder, repetition_penalty=penalty)
    seen, logits = [], model.network.logits
    monkeypatch.setattr(model.network, "logits", lambda hidden: seen.append(logits(hidden)) or seen[-1])
    stream, rows, events = speak(model, cases)

    frames = cases[f"{case}_frames"]
    spoken = slice(1, len(frames) + 16)
    np.testing.assert_array_equal(rows, cases[f"{case}_rows"][spoken])
    np.testing.assert_array_equal(stream.frame_codes(0, stream.frames), frames)
    text, codes = (torch.cat(each).numpy() for each in zip(*seen, strict=True))
    np.testing.assert_allclose(text, cases[f"{case}_text_logits"][spoken][:, [56, 62]], atol=1e-4)
    if case == "greedy":
        np.testing.assert_allclose(codes, cases["greedy_audio_logits"][spoken, :, :128], atol=1e-4)
    assert (events[-1].reason, events[-1].output_tokens) == ("stop", len(frames))
    assert_same_audio(samples(events), (decode(model, frames, [8]) * 32768).round().clip(-32768, 32767))


@pytest.mark.parametrize("given", [5, 30])
def test_going_on_from_the_makers_first_frames_gives_the_rest_of_them(folder, cases, given):
    model, frames, prompt = load(folder), cases["penalty_frames"], cases["prompt_rows"][:, 0].tolist()
    stream = MossStream(
        model.network.config, prompt, 0, FrameBounds(2, 70), "Hi", frames[:given].astype("<i2").tobytes()
    )
    (events,) = run(model, [stream])
    np.testing.assert_array_equal(stream.frame_codes(0, stream.frames), frames[given:])
    assert events[-1].speech.codes == frames.astype("<i2").tobytes()
    assert_same_audio(samples(events), (decode(model, frames[given:], [8]) * 32768).round().clip(-32768, 32767))


def test_parity_notices_a_penalty_without_its_shared_history(folder, cases, monkeypatch):
    write = MossStream.record

    def write_and_forget(stream, *arguments):
        events = write(stream, *arguments)
        stream.used_codes[1] = False
        return events

    monkeypatch.setattr(MossStream, "record", write_and_forget)
    _, rows, _ = speak(load(folder), cases)
    assert not np.array_equal(rows[:40], cases["penalty_rows"][1:41])


def test_the_default_sampling_keeps_the_makers_codes(cases):
    options = moss.Options()
    probabilities = (torch.from_numpy(cases["filter_logits"]) / options.temperature).softmax(1)
    kept = truncate(probabilities, torch.full([8], options.top_k), torch.full([8], options.top_p))
    np.testing.assert_allclose(kept / kept.sum(1, keepdim=True), cases["filter_probs"], atol=1e-5)


def test_streamed_audio_equals_the_makers_whole_clip_far_past_the_window(folder, cases):
    model = load(folder)
    assert cases["codec_pcm"].std() > 0.01
    for sizes in ([8], [1, 2, 7, 8, 3]):
        np.testing.assert_allclose(decode(model, cases["codec_codes"], sizes), cases["codec_pcm"], atol=1e-4)


@pytest.mark.parametrize("fault", ["a ring of just one window", "no positions"])
def test_parity_notices_a_broken_codec(folder, cases, monkeypatch, fault):
    if fault == "no positions":
        forward = StreamingTransformer.forward
        monkeypatch.setattr(
            StreamingTransformer, "forward", lambda *arguments: forward(*arguments[:3], arguments[3] * 0)
        )
    else:
        monkeypatch.setattr(TransformerShape, "ring_length", property(lambda shape: shape.window))
    assert np.abs(decode(load(folder), cases["codec_codes"], [8]) - cases["codec_pcm"]).max() > 1e-3


@pytest.mark.parametrize(
    ("file", "key", "weight", "complaint"),
    [
        ("lm/model", "lm_heads.0.weight", None, "lacks"),
        ("lm/model", "emb_ext.16.weight", torch.ones(129, 32), "has unused"),
        ("lm/model", "emb_ext.3.weight", torch.ones(128, 32), "has wrongly shaped"),
        ("codec/model-00001-of-00002", "decoder.0.input_proj.weight", None, "lacks"),
        ("codec/model-00002-of-00002", "decoder.0.output_proj.weight", torch.ones(40, 40), "has unused"),
    ],
)
def test_a_checkpoint_that_is_not_exactly_the_models_is_refused(folder, file, key, weight, complaint):
    path = folder / f"{file}.safetensors"
    weights = {name: each.clone() for name, each in (load_file(path) | {key: weight}).items() if each is not None}
    save_file(weights, path)
    with pytest.raises(SetupError, match=f"{complaint} weights: {key}"):
        load(folder)


@pytest.mark.parametrize("file", ["lm/config.json", "lm/tokenizer.json", "lm/model.safetensors", "codec/config.json"])
def test_a_damaged_file_is_reported_with_its_folder(folder, file):
    (folder / file).write_text("{}")
    with pytest.raises(SetupError, match=str((folder / file).parent)):
        load(folder)
