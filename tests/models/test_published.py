"""Against the small files of published checkpoints, and against the makers' constants where no file holds them."""

import json
import shutil

import msgspec
import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Qwen3OmniMoeForConditionalGeneration

from gateway.broker.messages import Chat, Message, Sampling, Tool, ToolCall
from gateway.engine import loader
from gateway.engine.backbones import check_supported
from gateway.engine.loader import Checkpoint, empty_model, transformers_key_map
from gateway.models import moss, personaplex, qwen3_omni, vibevoice
from gateway.models.minicpm_v.config import random_config as minicpm_config
from gateway.models.personaplex import language as personaplex_language
from gateway.models.personaplex import prompt as personaplex_prompt
from gateway.models.qwen3_omni import predictor, speech, towers
from gateway.models.vibevoice.prompt import Vocabulary as VibeVoiceVocabulary
from gateway.models.vibevoice.stream import Control, VibeVoiceStream
from gateway.runners.chat.renderer import PromptRenderer
from gateway.runners.chat.reply import ReplyParsers
from gateway.runners.chat.tagged_calls import TAGGED
from gateway.runners.chat.tokenizer import ChatTokenizer
from gateway.runners.chat.tools import HERMES, LLAMA, declaration
from gateway.runners.chat.vocabulary import Vocabulary
from tests.models.moss.published import DESCRIPTION, PUBLISHED_IDS, TEXT
from tests.servers import ROOT

PUBLISHED = ROOT.parent / "shared/data/published"
OMNI = PUBLISHED / "qwen3-omni"
pytestmark = pytest.mark.skipif(not PUBLISHED.exists(), reason="needs ../shared/data/published")

WEATHER = Tool("get_weather", "The weather.", {"type": "object", "properties": {"city": {"type": "string"}}})
FORMATS = {"llama3_2": LLAMA, "qwen2_5": HERMES, "qwen3": HERMES, "qwen3_instruct_2507": HERMES}
FORMATS |= {"qwen3_5_nothink": TAGGED, "qwen3_5_think": TAGGED}


def as_folder(file, folder):
    shutil.copyfile(PUBLISHED / file, folder / "config.json")
    return folder


def shapes(network):
    return {name: weight.shape for name, weight in network.state_dict().items()}


@pytest.fixture(scope="module")
def qwen_tokenizer():
    """The vocabulary of Qwen2.5, Qwen3, VibeVoice and MOSS too."""
    return AutoTokenizer.from_pretrained(OMNI)


@pytest.fixture(scope="module")
def vocabulary(qwen_tokenizer):
    return Vocabulary(qwen_tokenizer, {qwen_tokenizer.eos_token_id}, len(qwen_tokenizer))


@pytest.fixture
def templated(qwen_tokenizer, request, monkeypatch):
    monkeypatch.setattr(qwen_tokenizer, "chat_template", (PUBLISHED / f"chat/{request.param}.jinja").read_text())
    return qwen_tokenizer, FORMATS[request.param]


def rendered(tokenizer, messages):
    (ids,) = PromptRenderer(tokenizer).render(Chat(messages, tools=[WEATHER]))
    return tokenizer.decode(ids)


@pytest.mark.parametrize("templated", FORMATS, indirect=True)
def test_a_round_of_tool_use_is_rendered_as_transformers_renders_it_and_a_call_is_read_back(templated, vocabulary):
    tokenizer, form = templated
    call = ToolCall("1", "get_weather", '{"city": "Oslo"}')
    messages = [Message("user", ["Weather?"]), Message("assistant", [], [call]), Message("tool", ["Rain"], [], "1")]
    function = {"name": "get_weather", "arguments": {"city": "Oslo"}}
    turns = [{"role": "user", "content": "Weather?"}, {"role": "assistant", "content": ""}]
    turns[1]["tool_calls"] = [{"type": "function", "function": function}]
    settings = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
    expected = tokenizer.apply_chat_template(
        [*turns, {"role": "tool", "content": "Rain"}], [declaration(WEATHER)], **settings
    )
    assert rendered(tokenizer, messages) == expected

    written = form.write("get_weather", {"city": "Oslo"})
    assert written in expected
    parser = ReplyParsers(tokenizer, vocabulary).start(Chat(messages[:1], tools=[WEATHER]))
    tokens = [parser.push(token, last=False) for token in [*tokenizer.encode(written), tokenizer.eos_token_id]]
    deltas = [delta for token in tokens for delta in token.calls]
    assert (parser.finished, deltas[0].name, "".join(token.text for token in tokens)) == (
        "tool_calls",
        "get_weather",
        "",
    )
    assert json.loads("".join(delta.arguments for delta in deltas)) == {"city": "Oslo"}


@pytest.mark.parametrize("templated", FORMATS, indirect=True)
def test_a_voice_agent_may_offer_tools_before_any_user_has_spoken_and_its_greeting_stays_its_own(templated):
    tokenizer, form = templated
    system, greeting = Message("system", ["Greet the caller."]), Message("assistant", ["Welcome!"])
    alone = rendered(tokenizer, [system])
    assert "get_weather" in alone and "Greet the caller." in alone
    before = rendered(tokenizer, [system, greeting, Message("user", ["Hello."])]).partition("Welcome!")[0]
    assert before.rpartition("<|start_header_id|>" if form is LLAMA else "<|im_start|>")[2].startswith("assistant")


def test_qwen2_5s_configuration_builds_its_published_size_despite_its_unused_sliding_window(tmp_path):
    config = AutoConfig.from_pretrained(as_folder("chat/Qwen2.5-7B-Instruct.config.json", tmp_path))
    check_supported(config)
    assert empty_model(AutoModelForCausalLM, config).num_parameters() == 7_615_616_512


@pytest.fixture(scope="module")
def omni():
    return empty_model(Qwen3OmniMoeForConditionalGeneration, AutoConfig.from_pretrained(OMNI))


def test_qwen3_omnis_index_has_exactly_the_keys_that_the_loader_wants(omni):
    index, key_map = json.loads((OMNI / "model.safetensors.index.json").read_text()), transformers_key_map(omni)
    wanted = {key for name, shape in shapes(omni).items() for key in loader._stored_parts(name, shape, False)}
    assert set(map(key_map, index["weight_map"])) == wanted
    assert 2 * omni.num_parameters() == index["metadata"]["total_size"]


def test_qwen3_omnis_random_weights_and_constants_are_the_published_ones(omni):
    for_random_weights = qwen3_omni.config.random_config("full")
    assert shapes(empty_model(Qwen3OmniMoeForConditionalGeneration, for_random_weights)) == shapes(omni)
    for key in [*qwen3_omni.config._CODEC_IDS, "accept_hidden_layer", "position_id_per_seconds"]:
        assert getattr(for_random_weights.talker_config, key) == getattr(omni.config.talker_config, key)
    assert omni.config.thinker_config.position_id_per_seconds == towers.TOKENS_PER_S
    assert json.loads((OMNI / "generation_config.json").read_text()) == {
        "talker_max_new_tokens": speech.MAX_FRAMES,
        "talker_repetition_penalty": predictor._REPETITION_PENALTY,
        "talker_temperature": qwen3_omni.Options().talker_temperature,
        "talker_top_k": predictor._TOP_K,
        "talker_top_p": predictor._FIRST_TOP_P,
    }
    assert predictor._LATER_TOP_P == 0.8


def test_the_talker_finds_the_users_turn_in_a_prompt_from_the_published_template(omni, qwen_tokenizer):
    tokenizer = ChatTokenizer.load(Checkpoint(str(OMNI)), omni.config, qwen3_omni._NO_EMPTY_THOUGHT)
    (prompt,) = tokenizer.renderer.render(Chat([Message("system", ["Be brief."]), Message("user", ["Hi"])], Sampling()))
    heard = speech.talker_prompt(prompt, [], omni.config)
    assert qwen_tokenizer.decode(heard.words) == "<|im_start|>user\nHi<|im_end|>\n"
    assert qwen_tokenizer.decode(heard.reply_opening) == "<|im_start|>assistant\n" == qwen_tokenizer.decode(prompt[-3:])


@pytest.mark.parametrize("size", ["1.5b", "7b"])
def test_vibevoices_configurations_give_the_sizes_of_its_random_weights(size, tmp_path):
    read, for_random_weights = (
        vibevoice.config.read(as_folder(f"vibevoice/{size}.config.json", tmp_path)),
        vibevoice.config.for_random_weights(size, "full"),
    )
    architecture = vibevoice.VibeVoiceForConditionalGeneration
    published, own = empty_model(architecture, read), empty_model(architecture, for_random_weights)
    assert shapes(published) == shapes(own) and published.num_parameters() == own.num_parameters()
    for key in ("num_attention_heads", "rope_parameters"):
        assert getattr(read.text_config, key) == getattr(for_random_weights.text_config, key)
    assert (read.audio_config.hop_length, read.audio_config.vae_std) == (3200, 0.625)


def test_vibevoices_control_tokens_and_defaults(qwen_tokenizer):
    words = VibeVoiceVocabulary(qwen_tokenizer.backend_tokenizer.to_str())
    published = {Control.START: 151652, Control.END: 151653, Control.FRAME: 151654, Control.EOS: 151643}
    assert dict(enumerate(words.control_ids)) == published
    opening, _, closing = words.prompt([None], [(0, "Hi")])
    assert opening[:3] + opening[-8:] == [15226, 279, 1467, 27930, 1946, 510, 29073, 220, 15, 25, 151652]
    assert closing[:5] + closing[-4:] == [151653, 198, 2918, 1946, 510, 38741, 2550, 510, 151652]
    assert (VibeVoiceStream.guidance_scale, VibeVoiceStream.solver_steps) == (1.3, 10)


def test_mosss_codec_prompt_token_ids_and_defaults(qwen_tokenizer, tmp_path):
    codec = moss.read_config(moss.CodecConfig, as_folder("moss-voicegen/codec.config.json", tmp_path))
    assert codec == moss.random_codec_config("full")
    language = moss.random_language_config("full")
    assert moss.Prompter(qwen_tokenizer, language).encode(TEXT, DESCRIPTION, "en") == PUBLISHED_IDS
    assert msgspec.structs.astuple(language)[1:] == (16, 1024, 151652, 151656, 151662)
    options = moss.Options()
    assert (options.temperature, options.top_k, options.top_p, options.repetition_penalty) == (1.5, 50, 0.6, 1.1)


def test_minicpm_vs_configuration_gives_the_sizes_of_its_random_weights():
    from gateway.models import minicpm_v

    published, for_random_weights = AutoConfig.from_pretrained(PUBLISHED / "minicpm-v"), minicpm_config("full")
    minicpm_v._check_supported(published)
    architecture = minicpm_v.MiniCPMV4_6ForConditionalGeneration
    assert shapes(empty_model(architecture, published)) == shapes(empty_model(architecture, for_random_weights))
    assert published.insert_layer_id == for_random_weights.insert_layer_id
    assert published.vision_config.num_attention_heads == for_random_weights.vision_config.num_attention_heads


def test_personaplexs_sizes_codes_and_defaults():
    """Heads, windows and bases leave no trace in a weight's shape."""
    config, full = personaplex.config, personaplex.FULL
    assert (full.temporal, full.depth) == (config.Stack(4096, 32, 32), config.Stack(1024, 6, 16))
    assert (full.codec.heads, full.codec.window, full.codec.rope_base) == (8, 250, 10_000)
    assert (config.WINDOW_FRAMES, config.PAD, personaplex_language._ROPE_BASE) == (3000, 3, 10_000)
    assert full.silence == [948, 243, 1178, 546, 1736, 1030, 1978, 2008]
    assert full.sine == [430, 1268, 381, 1611, 1095, 1495, 56, 472]
    assert (personaplex_language._TEXT_TOP_K, personaplex_language._AUDIO_TOP_K) == (25, 250)
    assert (personaplex_prompt._TEXT_TEMPERATURE, personaplex_prompt._AUDIO_TEMPERATURE) == (0.7, 0.8)
