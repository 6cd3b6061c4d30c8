"""The large families have no real weights to show a wrong constant, so each is checked where it takes effect."""

from dataclasses import astuple, is_dataclass
from unittest.mock import patch

import msgspec
import numpy as np
import pytest
import torch

from gateway.broker.messages import Converse
from gateway.media.pcm import OUTPUT_RATE, to_pcm16
from gateway.models.minicpm_v import config as minicpm_config
from gateway.models.moss import network as moss_network
from gateway.models.personaplex import config as personaplex_config
from gateway.models.personaplex import language
from gateway.models.qwen3_omni import config as omni_config
from gateway.models.qwen3_omni import predictor
from gateway.models.vibevoice import config as vibevoice_config
from gateway.runners.duplex import loudness_lufs
from tests.models.chat_runs import answer
from tests.models.moss import runs as moss
from tests.models.personaplex import runs as personaplex
from tests.models.qwen3_omni import runs as omni


def spy(owner, name):
    return patch.object(owner, name, wraps=getattr(owner, name))


def test_personaplex_draws_text_and_audio_at_their_own_temperatures_and_top_k():
    def gumbel_of_one(seeds, stage, positions, count):
        return torch.full((len(seeds), count), np.exp(-np.exp(-1)))

    model = personaplex.load_tiny(max_jobs=1)
    with spy(language, "pick") as pick, patch.object(language, "uniform", gumbel_of_one):
        personaplex.run(model, (Converse("", "NATF0", temperature=0.5), personaplex.noise(0, 1)))
    drawn = [(round(noise.mean().item() / 0.5, 4), top_k) for (_, noise, top_k), _ in pick.call_args_list]
    assert drawn == [(0.7, 25)] + [(0.8, 250)] * 8


def test_personaplex_normalises_even_a_faint_state():
    """An epsilon of 1e-8 halves the square of a state whose mean square is as small."""
    assert language._norm(torch.full((1, 4), 1e-4), torch.ones(4)).square().mean() == pytest.approx(0.5)


def test_personaplex_hears_a_cloned_voice_at_the_loudness_of_its_training():
    model, tone = personaplex.load_tiny(max_jobs=1), np.sin(np.arange(2 * OUTPUT_RATE) * 2 * np.pi * 997 / OUTPUT_RATE)
    with spy(model.model, "encode_voice") as encode:
        personaplex.start(model, Converse("", personaplex.sample(to_pcm16(0.5 * tone))))
    heard = encode.call_args.args[0].ravel()
    # By ITU-R BS.1770, this tone's loudness is its level.
    assert loudness_lufs(heard) == pytest.approx(-24, abs=0.1) == 20 * np.log10(heard.std())


def test_qwen3_omni_draws_a_frames_first_code_and_its_later_ones_by_their_own_settings():
    model = omni.load_tiny(max_jobs=1)
    with spy(predictor, "_race") as race:
        answer(model, omni.spoken("Hi", max_tokens=3, logit_bias={omni.TOKENIZER.convert_tokens_to_ids("a"): 100}))
    drawn = [(best.shape[1], temperature, top_p) for (best, _, _, temperature, top_p), _ in race.call_args_list]
    assert drawn[:16] == [(50, 0.9, 1)] + [(50, 1, 0.8)] * 15


def test_qwen3_omnis_real_weights_may_stop_by_themselves_and_have_time_for_slow_speech(tmp_path):
    (stock := omni.stock_tiny()).save_pretrained(tmp_path)
    omni.TOKENIZER.save_pretrained(tmp_path)
    talker = omni.load_tiny(folder=tmp_path, max_jobs=1).talker
    assert astuple(talker.pace) == (12, 50, False)
    assert not talker.predictor._forbidden[stock.config.talker_config.codec_eos_token_id]


def test_moss_draws_its_text_column_with_no_nucleus_and_its_codes_by_the_makers_settings():
    model = moss.load_tiny()
    with spy(moss_network, "choose") as choose:
        moss.run(model, [moss.prepare(model, "Hi."), moss.prepare(model, "Go.")])
    given, columns = choose.call_args_list[1].kwargs, 1 + model.network.config.n_vq
    assert given["top_p"].tolist() == pytest.approx(([1] + [0.6] * (columns - 1)) * 2)
    assert set(given["temperatures"].tolist()) == {1.5} and set(given["top_k"].tolist()) == {
        min(50, model.network._codes)
    }


def numbers(value, path=""):
    """Every number in a configuration, by its path."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    elif is_dataclass(value) or hasattr(value, "to_dict"):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: each for name, member in members for key, each in numbers(member, f"{path}.{name}").items()}
    return {path: value} if type(value) in (int, float) else {}


@pytest.mark.parametrize(
    "make",
    [
        minicpm_config.random_config,
        omni_config.random_config,
        lambda size: vibevoice_config.for_random_weights("", size),
        {"tiny": personaplex_config.TINY, "full": personaplex_config.FULL}.get,
    ],
)
def test_no_tiny_configuration_hides_a_value_by_being_0_or_1(make):
    """MOSS is left out, since it is compared with its reference on recorded checkpoints of other sizes."""
    tiny, full = numbers(make("tiny")), numbers(make("full"))
    assert len(tiny) > 5
    assert [path for path, value in tiny.items() if value in (0, 1) and full.get(path, value) not in (0, 1)] == []
