"""Against outputs recorded from NVIDIA's code, and against transformers' Mimi."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import MimiConfig, MimiModel

from gateway.broker.messages import FRAME_BYTES, Converse, Token
from gateway.models.codec.transformer import TransformerShape
from gateway.models.personaplex import FILES, language, mimi, prompt
from gateway.models.personaplex.config import PAD, TINY
from gateway.models.personaplex.tokenizer import Tokenizer
from gateway.models.personaplex.voices import read_voices
from gateway.runners.duplex import FRAME_SAMPLES
from tests.models.personaplex.runs import assemble, start, weights

CPU = torch.device("cpu")
SLOT = torch.tensor([1])


def assert_close(actual, expected):
    assert np.abs(np.asarray(expected)).max() > 0.01
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def check_language_model(published, cases, monkeypatch, voice):
    voices = read_voices(published / FILES[3], TINY, CPU, torch.float32)
    voices["from codes"] = prompt.VoicePrompt.from_codes(cases["voice_codes"], TINY)
    tokenizer = Tokenizer(Tokenizer.read(published / FILES[2], 48).pieces, lambda role: cases["text_prompt"].tolist())
    model = assemble(TINY, 240, 1, folder=published, tokenizer=tokenizer, voices=voices)
    heard, said, logits, pick = iter(cases["user_codes"]), [], [], language.pick
    decode = model.model._decode
    monkeypatch.setattr(model.model, "_encode", lambda *_: torch.from_numpy(next(heard))[None, None])
    monkeypatch.setattr(model.model, "_decode", lambda codes, *rest: said.append(codes[0, 0]) or decode(codes, *rest))
    monkeypatch.setattr(language, "pick", lambda scores, *rest: logits.append(scores[0]) or pick(scores, *rest))

    call, columns, text = start(model, Converse("", voice, temperature=0)), [], []
    for _ in cases["user_codes"]:
        columns.append(call.column)
        model.feed(call, bytes(FRAME_BYTES))
        text += [event.id for event in model.step([call])[call] if isinstance(event, Token)]

    np.testing.assert_array_equal(columns, cases["model_inputs"][23:])
    np.testing.assert_array_equal(said, cases["frames_out"][:, 1:])
    assert text == [token for token in cases["frames_out"][:, 0] if token > PAD]
    assert_close(logits[::9], cases["text_logits"][23:])
    audio = np.array([each for index, each in enumerate(logits) if index % 9]).reshape(24, 8, -1)
    # In the first frame, all codes but one are replaced by silence, so their logits do not matter.
    assert_close(audio[0, :2], cases["audio_logits"][0, :2])
    assert_close(audio[1:], cases["audio_logits"][1:])


@pytest.mark.parametrize("voice", ["NATF2", "from codes"])
def test_language_model_matches_the_reference(published, cases, monkeypatch, voice):
    check_language_model(published, cases, monkeypatch, voice)


@pytest.mark.parametrize(
    ("module", "name", "wrong"),
    [(language, "_ROPE_BASE", 9000.0), (language, "_NORM_EPSILON", 1e-2), (prompt, "_DELAYED", np.zeros(17, bool))],
)
def test_a_broken_language_model_does_not_match(published, cases, monkeypatch, module, name, wrong):
    monkeypatch.setattr(module, name, wrong)
    with pytest.raises(AssertionError, match=r"Arrays are not equal|Not equal to tolerance"):
        check_language_model(published, cases, monkeypatch, "from codes")


def stream(half, codec, inputs, frames_at_once):
    """`inputs` has a line for each frame."""
    run, outputs = half(codec, 1, frames_at_once), []
    for first in range(0, len(inputs), frames_at_once):
        piece = torch.as_tensor(inputs[first : first + frames_at_once])[None]
        outputs.append(run(piece.flatten(1) if half is mimi.Encoder else piece, SLOT, torch.tensor([first]))[0])
    return torch.cat(outputs)


def check_mimi(published, cases, frames_at_once):
    codec, latents = mimi.Mimi(weights(TINY, published)[1]), []
    quantise = codec.quantise
    codec.quantise = lambda latent: latents.append(latent[0]) or quantise(latent)
    codes = stream(mimi.Encoder, codec, cases["mimi_pcm_in"].reshape(-1, FRAME_SAMPLES), frames_at_once)
    assert_close(torch.cat(latents), cases["mimi_latent"])
    np.testing.assert_array_equal(codes, cases["mimi_codes"])
    assert_close(stream(mimi.Decoder, codec, cases["mimi_decode_codes"], frames_at_once), cases["mimi_pcm_out"])


@pytest.mark.parametrize("frames_at_once", [1, 3, 10])
def test_mimi_matches_the_reference_however_it_is_divided(published, cases, frames_at_once):
    check_mimi(published, cases, frames_at_once)


def test_mimi_that_forgets_between_frames_does_not_match(published, cases, monkeypatch):
    proper = mimi._Stateful.__call__
    monkeypatch.setattr(mimi._Stateful, "__call__", lambda s, x, slots, starts, *a: proper(s, x, slots, 0 * starts, *a))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_mimi(published, cases, 1)


RENAMES = {
    r"\.model\.": ".layers.",
    r"(\.conv(tr)?)+\.(weight|bias)": r".conv.\3",
    r"\.transformer\.": ".",
    r"rvq_first": "semantic_residual_vector_quantizer",
    r"rvq_rest": "acoustic_residual_vector_quantizer",
    r"\.vq\.": ".",
    r"\._(codebook|initialized)": r".\1",
    r"embedding_sum": "embed_sum",
    r"out_proj": "o_proj",
    r"\.linear(\d)": r".mlp.fc\1",
    r"\.norm1": ".input_layernorm",
    r"\.norm2": ".post_attention_layernorm",
    r"layer_scale_1": "self_attn_layer_scale",
    r"layer_scale_2": "mlp_layer_scale",
    r"^(encoder|decoder)\.": r"\1_seanet.",
    r"^(encoder_|downsample)": r"encoder.\1",
    r"^(decoder_|upsample)": r"decoder.\1",
}


def stock_mimi(file, shape: TransformerShape):
    config = MimiConfig(
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.heads,
        intermediate_size=shape.mlp_width,
        sliding_window=shape.window,
        upsample_groups=shape.width,
        num_filters=TINY.codec_filters,
        codebook_size=TINY.codebook_size,
        codebook_dim=TINY.code_width,
        vector_quantization_hidden_dimension=TINY.code_width,
        num_quantizers=TINY.stored_codebooks,
    )
    stored = {}
    for key, weight in load_file(file).items():
        for pattern, replacement in RENAMES.items():
            key = re.sub(pattern, replacement, key)
        if key.endswith("in_proj_weight"):
            for name, part in zip("qkv", weight.chunk(3), strict=True):
                # transformers rotates a head's two halves, not its adjacent pairs.
                halves = part.view(shape.heads, -1, 2, shape.width).transpose(1, 2).reshape(part.shape)
                stored[key.replace("in_proj_weight", f"{name}_proj.weight")] = part if name == "v" else halves
        else:
            stored[key] = weight
    stock = MimiModel(config).eval()
    stock.load_state_dict(stored)
    return stock


@torch.inference_mode()
def test_streamed_mimi_matches_transformers_whole_clip_well_beyond_its_window(published):
    sizes = replace(TINY, codec=replace(TINY.codec, window=15))
    codec, stock = mimi.Mimi(weights(sizes, published)[1]), stock_mimi(published / FILES[1], sizes.codec)
    clip = torch.randn(30, FRAME_SAMPLES, generator=torch.Generator().manual_seed(0)) / 3
    codes = stock.encode(clip.view(1, 1, -1), num_quantizers=8).audio_codes
    assert len(codes.unique()) > 20
    np.testing.assert_array_equal(stream(mimi.Encoder, codec, clip, 1), codes[0].T)
    assert_close(stream(mimi.Decoder, codec, codes[0].T, 1), stock.decode(codes).audio_values.flatten())
