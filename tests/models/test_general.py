"""The general family, GGUF files and adapters, on tiny random checkpoints beside transformers' own results."""

import json
import threading

import gguf
import numpy as np
import pytest
import torch
import transformers as hf
from msgspec.structs import replace
from PIL import Image

from gateway.broker.messages import Audio, Done, Media, Speak, Tool, Transcribe
from gateway.config import Config
from gateway.engine.loader import decoder_sizes
from gateway.errors import MediaError, SetupError
from gateway.media.pcm import from_pcm16, to_pcm16
from gateway.models.general import runner
from gateway.runners.base import TaskError
from gateway.runners.chat.toy_tokenizer import toy_tokenizer
from gateway.workers.loader import ModelLoader
from tests.api.calls import CITY
from tests.media.samples import picture, recording
from tests.models.chat_runs import answer, ask, random_model, run
from tests.models.real import needs_real
from tests.servers import serve

EOS = toy_tokenizer().eos_token_id
TEXT = decoder_sizes(64, 128, 2, 4, 2, 320) | {"eos_token_id": EOS, "bos_token_id": None, "pad_token_id": 256}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'FILE' }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NOISE = from_pcm16(to_pcm16(np.random.default_rng(0).normal(0, 0.1, 24000)))
HEARD = Transcribe(to_pcm16(NOISE), speech=b"\xff" * 47, stream=True)


@pytest.fixture(autouse=True)
def pauses_at_every_layer(monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "_STEP_S", 0)
    monkeypatch.setenv("GATEWAY_CACHE_DIR", str(tmp_path / "cache"))


def load(source, **options):
    return ModelLoader.of("it", Config(models={"it": {"source": str(source), **options}})).load("cpu", None)


def save(folder, architecture, config, processor):
    model = random_model(architecture, config)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model


def save_chat(folder, model_type, **settings):
    return save(
        folder, hf.AutoModelForCausalLM, hf.AutoConfig.for_model(model_type, **TEXT | settings), toy_tokenizer()
    )


def tokenizer_with(**tokens):
    backend = toy_tokenizer().backend_tokenizer
    ends = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, **ends, extra_special_tokens=tokens)


def events_of(model, task):
    slot, events = model.prepare(task, ""), []
    assert model.admit(slot)
    while not events or not isinstance(events[-1], Done):
        events += model.step([slot])[slot]
    model.release(slot)
    return events


def generated(reference, inputs, count=12):
    ids = reference.generate(**inputs, max_new_tokens=count, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert len(set(ids.tolist())) > 1
    return ids.tolist()


def prompt_of(text):
    messages = [{"role": "user", "content": text}]
    return toy_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("phi3", {}),
        ("gemma2", {"head_dim": 16, "sliding_window": 20, "tie_word_embeddings": False}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": False}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_a_chat_model_equals_generate(tmp_path, model_type, settings):
    reference, texts = save_chat(tmp_path, model_type, **settings), ["Hello", "A longer question. " * 10]
    model = load(tmp_path)
    assert model.info.path == "general"
    assert [each.ids for each in run(model, list(map(ask, texts)))] == [
        generated(reference, prompt_of(t)) for t in texts
    ]


def test_a_chat_can_be_cancelled_resumed_constrained_and_quantised(tmp_path):
    save_chat(tmp_path, "phi3")
    model, task = load(tmp_path, context_tokens=700), ask("Hi", temperature=1, seed=4, top_logprobs=0)
    whole, threads = answer(model, task), threading.active_count()
    for steps in range(8):
        slot = model.prepare(task, "")
        assert model.admit(slot) and not model.admit(model.prepare(task, ""))
        assert sum(len(model.step([slot])[slot]) for _ in range(steps)) <= steps // 3
        model.release(slot)
    assert answer(model, replace(task, resume=whole.ids[:5])).ids == whole.ids[5:]
    assert threading.active_count() == threads
    schema = CITY | {"properties": {"city": {"enum": ["Oslo"]}}, "additionalProperties": False}
    call = answer(model, replace(ask("Hi", max_tokens=99), tools=[Tool("f", "", schema)], tool_choice="required"))
    assert json.loads("".join(delta.arguments for each in call.tokens for delta in each.calls)) == {"city": "Oslo"}
    with pytest.raises(TaskError, match="700 tokens"):
        model.prepare(ask("x" * 800), "")
    for precision in ("int8", "int4"):
        rounded = answer(load(tmp_path, precision=precision), replace(task, resume=whole.ids[:1]))
        assert 0 < abs(rounded.logprobs[0] - whole.logprobs[1]) < 1


def test_a_model_that_sees_equals_generate_and_text_cannot_pose_as_a_picture(tmp_path):
    tokenizer = tokenizer_with(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    pictures = hf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = hf.Gemma3Processor(pictures, tokenizer, TEMPLATE.replace("FILE", "<boi>"), image_seq_length=4)
    ids = {f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")}
    text = TEXT | {"head_dim": 16, "tie_word_embeddings": False}
    vision = TOWER | {"image_size": 32, "patch_size": 8}
    config = hf.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, tie_word_embeddings=False, **ids
    )
    reference, model = save(tmp_path, hf.Gemma3ForConditionalGeneration, config, processor), load(tmp_path)
    images = [Image.fromarray(np.random.default_rng(n).integers(0, 255, (40, 50, 3), np.uint8)) for n in range(2)]
    files = [Media("image", "", picture(each)) for each in images]
    content = [
        {"type": "image", "image": images[0]},
        {"type": "text", "text": "or"},
        {"type": "image", "image": images[1]},
    ]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    assert model.info.media == ["image"]
    assert answer(model, ask(files[0], "or", files[1])).ids == generated(reference, inputs)
    plain, posing = (answer(model, ask(files[0], text)).end.input_tokens for text in ("x" * 15, "<boi><|im_end|>"))
    assert plain == posing


def test_a_model_that_hears_equals_generate(tmp_path):
    tokenizer = tokenizer_with(audio_token="<a>", audio_bos_token="<b>", audio_eos_token="<e>")
    processor = hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(), tokenizer, TEMPLATE.replace("FILE", "<b><a><e>"))
    ears = {"num_mel_bins": 80, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "d_model": 32}
    config = hf.Qwen2AudioConfig(audio_config=ears, text_config=TEXT, audio_token_index=tokenizer.audio_token_id)
    reference = save(tmp_path, hf.Qwen2AudioForConditionalGeneration, config, processor)
    model, text = load(tmp_path, audio_s=2), "<|im_start|>user\n<b><a><e>What?<|im_end|>\n<|im_start|>assistant\n"
    inputs = processor(text=text, audio=[NOISE], sampling_rate=16000, return_tensors="pt")
    assert answer(model, ask(Media("audio", "", recording(NOISE)), "What?")).ids == generated(reference, inputs)
    with pytest.raises(MediaError, match="2 s"):
        model.prepare(ask(Media("audio", "", recording(np.tile(NOISE, 2)))), "")


def test_moonshine_equals_generate_and_refuses_what_it_lacks(tmp_path):
    layers = {
        f"{half}_num_{what}": 2 for half in ("encoder", "decoder") for what in ("hidden_layers", "attention_heads")
    }
    config = hf.MoonshineConfig(
        vocab_size=256, hidden_size=32, intermediate_size=64, tie_word_embeddings=False, **layers
    )
    processor = hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), toy_tokenizer())
    reference, model = save(tmp_path, hf.MoonshineForConditionalGeneration, config, processor), load(tmp_path)
    partial, transcript, done = events_of(model, HEARD)
    inputs = processor(audio=NOISE, sampling_rate=16000, return_tensors="pt")
    expected = reference.generate(**inputs, max_new_tokens=done.output_tokens)[0, 1:].tolist()
    assert transcript.segments[0].tokens == expected and partial.text.strip() == processor.decode(expected).strip()
    assert events_of(model, replace(HEARD, speech=bytes(47)))[0].segments == []
    for lack in ({"prompt": "Hi"}, {"timestamps": "word"}, {"translate": True}, {"languages": ["en", "fr"]}):
        with pytest.raises(TaskError):
            model.prepare(replace(HEARD, **lack), "")


def test_qwen3_asr_is_told_the_language_and_the_prompt(tmp_path):
    tokenizer = tokenizer_with(audio_token="<a>", audio_bos_token="<b>", audio_eos_token="<e>")
    processor = hf.Qwen3ASRProcessor(hf.Qwen3ASRFeatureExtractor(), tokenizer, TEMPLATE.replace("FILE", "<b><a><e>"))
    ears = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "d_model": 32, "output_dim": 64}
    config = hf.Qwen3ASRConfig(
        audio_config=ears | {"downsample_hidden_size": 8},
        text_config=TEXT | {"head_dim": 16},
        audio_token_id=tokenizer.audio_token_id,
        eos_token_id=EOS,
        pad_token_id=256,
        tie_word_embeddings=False,
    )
    reference, model = save(tmp_path, hf.Qwen3ASRForConditionalGeneration, config, processor), load(tmp_path)
    transcript = events_of(model, replace(HEARD, language="fr", prompt="Names"))[1]
    expected = generated(reference, processor.apply_transcription_request(NOISE, language="fr", prompt="Names"))
    expected = [token for token in expected if token not in tokenizer.all_special_ids]
    assert transcript.segments[0].tokens[: len(expected)] == expected and transcript.language == "fr"


def test_vits_equals_transformers(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "ffn_dim": 16, "flow_size": 16, "num_hidden_layers": 1, "upsample_initial_channel": 32}
    speakers = {"num_speakers": 2, "speaker_embedding_size": 8, "sampling_rate": 24000, "initializer_range": 0.2}
    reference = hf.VitsModel(hf.VitsConfig(vocab_size=320, **sizes, **speakers)).eval()
    reference.save_pretrained(tmp_path)
    toy_tokenizer().save_pretrained(tmp_path)
    model = load(tmp_path, voices={"ann": {"speaker_id": 0}, "bob": {"speaker_id": 1}}, languages=["en"])
    audio, _ = events_of(model, Speak("Hello there", "bob", seed=5))
    torch.manual_seed(5)
    expected = (
        reference(**toy_tokenizer()("Hello there", return_tensors="pt"), speaker_id=1).waveform[0].detach().numpy()
    )
    made = from_pcm16(audio.pcm)
    # It is levelled, and its ends are trimmed and faded.
    middle = made[300:-900]
    start = np.correlate(expected, middle - middle.mean(), "valid").argmax()
    assert len(middle) > 1000 and np.corrcoef(expected[start : start + len(middle)], middle)[0, 1] > 0.999
    assert isinstance(audio, Audio) and audio != events_of(model, Speak("Hello there", "ann", seed=5))[0]
    with pytest.raises(TaskError, match="instructions"):
        model.prepare(Speak("Hello", "ann", instructions="Whisper"), "")


def save_gguf(path, model):
    """As llama.cpp's converter lays a Qwen2 out, in 8 bits."""
    writer, tokenizer = gguf.GGUFWriter(path, "qwen2"), toy_tokenizer()
    sizes = {"block_count": 2, "context_length": 512, "embedding_length": 64, "feed_forward_length": 128}
    for name, size in (sizes | {"head_count": 4, "head_count_kv": 2, "eos_token_id": EOS, "vocab_size": 320}).items():
        getattr(writer, f"add_{name}")(size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e4)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    spare = [f"ÿ{number}" for number in range(60)]
    writer.add_token_list([*tokenizer.convert_ids_to_tokens(range(259)), "ÿÿ", *spare])
    writer.add_token_types([1] * 256 + [3] * 3 + [1] * 61)
    writer.add_token_merges(["ÿ ÿ"])
    writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    for name, weight in model.state_dict().items():
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        stored = gguf.quantize(weight.numpy(), kind)
        weight.copy_(torch.from_numpy(gguf.dequantize(stored, kind)).half())
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_gguf_file_is_converted_once_and_runs_on_the_tuned_path(tmp_path, caplog):
    reference = random_model(hf.AutoModelForCausalLM, hf.Qwen2Config(**TEXT))
    save_gguf(file := tmp_path / "tiny.Q8_0.gguf", reference)
    caplog.set_level("INFO")
    for source in (file, tmp_path):
        model = load(source, precision="float32")
        assert model.info.path == "tuned" and answer(model, ask("Hi")).ids == generated(reference, prompt_of("Hi"))
    assert caplog.text.count("Converting") == 1
    (tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:20_000])
    with pytest.raises(SetupError, match=r"(?s)Could not convert.*upstream"):
        load(tmp_path / "cut.gguf")
    with pytest.raises(SetupError, match="several GGUF files"):
        load(tmp_path)


def test_an_adapter_is_merged_into_its_base(tmp_path):
    from peft import LoraConfig, get_peft_model

    base = save_chat(tmp_path / "base", "llama")
    before = generated(base, prompt_of("Hi"))
    torch.manual_seed(0)
    tuned = get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    tuned.peft_config["default"].base_model_name_or_path = "/the/trainers/folder"
    tuned.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    with pytest.raises(SetupError, match="Set `base`"):
        load(tmp_path / "lora")
    model = load(tmp_path / "lora", base=str(tmp_path / "base"), precision="float32")
    assert answer(model, ask("Hi")).ids == generated(tuned, prompt_of("Hi")) != before
    save_chat(tmp_path / "other", "llama", num_hidden_layers=1)
    with pytest.raises(SetupError, match="does not fit its base"):
        load(tmp_path / "lora", base=str(tmp_path / "other"))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "no config.json"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, "its own code"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "does not list as a chat model"),
        ({"model_type": "phi3", "quantization_config": {"quant_method": "gptq"}}, "already quantised"),
        ({"model_type": "phi3", **TEXT}, r"no file \*.safetensors"),
    ],
)
def test_what_cannot_load_names_the_cause_and_the_way_round(tmp_path, config, cause):
    toy_tokenizer().save_pretrained(tmp_path)
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=f"(?s){cause}.*upstream"):
        load(tmp_path)


@needs_real("wav2vec2")
def test_wav2vec2_transcribes_through_the_sdk(jfk):
    with serve("--model", "facebook/wav2vec2-base-960h") as server:
        text = server.client.audio.transcriptions.create(model="whisper-1", file=jfk).text
        assert "WHAT YOUR COUNTRY CAN DO FOR YOU" in text and "FELLOW" in text
        assert server.http.get("/v1/models/whisper-1").json()["path"] == "general"
        assert (
            server.http.post(
                "/v1/audio/transcriptions", files={"file": jfk.read_bytes()}, data={"prompt": "x"}
            ).status_code
            == 400
        )
