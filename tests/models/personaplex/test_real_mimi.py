"""The streaming codec on the published weights of `kyutai/mimi`, beside transformers' `MimiModel`."""

import re

import soxr
import torch
from transformers import MimiModel

from gateway.engine.loader import empty_weights
from gateway.media.pcm import OUTPUT_RATE
from gateway.models.personaplex.config import CODEBOOKS, FULL
from gateway.models.personaplex.mimi import Decoder, Encoder, Mimi
from gateway.models.personaplex.weights import mimi_weights
from gateway.runners.duplex import FRAME_SAMPLES
from tests.media import human
from tests.media.samples import RATE

# Two positions for each frame, so this is past the window of 250, and past the end of the rings.
FRAMES = 140
RENAMES = {
    r"^(en|de)coder\.(?=[a-z]+_transformer|(up|down)sample)": "",
    r"^(en|de)coder\.(\w+_seanet\.)?layers": r"\1coder",
    r"\.conv\.": ".",
    r"quantizer\.semantic\w+": "rvq_first",
    r"quantizer\.acoustic\w+": "rvq_rest",
    r"codebook\.embed_sum": "embedding_sum",
    r"codebook\.": "",
    "input_layernorm": "norm1",
    "post_attention_layernorm": "norm2",
    r"mlp\.fc": "linear",
    "self_attn_layer_scale": "layer_scale_1",
    "mlp_layer_scale": "layer_scale_2",
    r"self_attn\.o_proj": "out_proj",
}


def in_the_makers_layout(stock):
    """transformers rotates the halves of a head together, where the maker rotates adjacent pairs."""
    weights = {}
    for name, weight in stock.state_dict().items():
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = weight
    for name in [name for name in weights if name.endswith("q_proj.weight")]:
        query, key, value = (weights.pop(name.replace("q_proj", f"{kind}_proj")) for kind in "qkv")
        paired = (each.unflatten(0, (FULL.codec.heads, 2, -1)).transpose(1, 2).flatten(0, 2) for each in (query, key))
        weights[name.replace("self_attn.q_proj", "in_proj")] = torch.cat([*paired, value])
    return {name: weight for name, weight in weights.items() if not name.endswith("initialized")}


@torch.inference_mode()
def test_streamed_codes_and_samples_of_human_speech_equal_transformers():
    speech = soxr.resample(human.monologue("en", 12)[0], RATE, OUTPUT_RATE)
    samples = torch.from_numpy(speech[None, : FRAMES * FRAME_SAMPLES])
    stock = MimiModel.from_pretrained("kyutai/mimi")
    expected_codes = stock.encode(samples[None], num_quantizers=CODEBOOKS).audio_codes
    expected = stock.decode(expected_codes).audio_values[0]
    with empty_weights():
        weights = mimi_weights(FULL)
    weights.load_state_dict(in_the_makers_layout(stock), assign=True)
    mimi, slot, chunk = Mimi(weights), torch.tensor([1]), 5
    encoder, decoder, codes, said = Encoder(mimi, 1, chunk), Decoder(mimi, 1, chunk), [], []
    for start in torch.arange(0, FRAMES, chunk).split(1):
        codes.append(encoder(samples[:, start * FRAME_SAMPLES : (start + chunk) * FRAME_SAMPLES], slot, start))
        said.append(decoder(codes[-1], slot, start))
    assert torch.equal(torch.cat(codes, 1), expected_codes.mT)
    assert expected.std() > 0.03 and (torch.cat(said, 1) - expected).abs().max() < 1e-4
