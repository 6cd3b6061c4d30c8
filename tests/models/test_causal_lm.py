import itertools
import json
import math

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from gateway.broker.messages import Chat, Failed, Media, Message, Sampling, Speak
from gateway.config.catalogue import CATALOGUE
from gateway.engine.hub import locate
from gateway.engine.pages import KVShape
from gateway.errors import SetupError
from gateway.models import causal_lm
from gateway.runners.base import ModelSpec, TaskError
from gateway.runners.chat.reply import ReplyParser
from gateway.runners.chat.runner import ChatRunner
from gateway.runners.chat.toy_tokenizer import toy_tokenizer
from gateway.wire.conversation import SamplingFields
from tests.models.chat_runs import answer, ask, assert_equals_generate, random_model, run

SMOLLM2 = CATALOGUE["smollm2"].source
EOS = toy_tokenizer().eos_token_id
ENDLESS = {EOS: -100}
STORY = "Once upon a time there was a very small model. "


def load(source=SMOLLM2, random_weights=None, device="cpu", **options):
    return causal_lm.load(ModelSpec("chat", str(source), device, random_weights, options))


def save(folder, model_type="llama", **settings):
    sizes = causal_lm.SMOLLM2_SIZES["tiny"] | {"eos_token_id": EOS, "bos_token_id": None}
    config = AutoConfig.for_model(model_type, **sizes | settings)
    model = random_model(AutoModelForCausalLM, config)
    model.save_pretrained(folder)
    toy_tokenizer().save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def tiny():
    return load(random_weights="tiny", precision="float32", context_tokens=512)


def test_smollm2_in_float32_equals_generate_for_jobs_that_join_at_different_times():
    questions = ["Name three fruits.", "Why is the sky blue? " * 9, "Count from one to ten."]
    outcomes = run(
        load(precision="float32"), [ask(each, max_tokens=8, top_logprobs=0) for each in questions], steps_apart=2
    )
    reference = AutoModelForCausalLM.from_pretrained(locate(SMOLLM2), dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(locate(SMOLLM2))
    for question, outcome in zip(questions, outcomes, strict=True):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        assert_equals_generate(outcome, reference, 8, **inputs)
    assert outcomes[-1].end.cached_tokens > 0


def test_smollm2_at_its_default_precision_answers_a_known_question():
    model, task = load(), ask("What is the capital of France?", max_tokens=None, top_logprobs=0)
    outcome, (_, again) = answer(model, task), run(model, [ask(STORY), task])
    assert again.end.cached_tokens and again.logprobs == pytest.approx(outcome.logprobs, abs=1e-4)
    assert "Paris" in outcome.text and outcome.end.reason == "stop"
    assert b"".join(token.logprob.token for token in outcome.tokens if token.logprob).decode() == outcome.text


GRANITE = {"embedding_multiplier": 12, "residual_multiplier": 0.7, "attention_multiplier": 0.1, "logits_scaling": 3}
GRANITE_4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
each_architecture = pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 32}),
        ("mistral", {"sliding_window": 21}),
        ("granite", GRANITE),
        ("granitemoehybrid", GRANITE | GRANITE_4),
        (
            "qwen3_moe",
            {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True},
        ),
        ("gemma3_text", {"head_dim": 32, "sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"]}),
    ],
)


@each_architecture
def test_int8_stays_near_float32_and_neither_batch_nor_cache_changes_a_bit(tmp_path, model_type, settings):
    reference = save(tmp_path, model_type, **settings)
    model = load(tmp_path, precision="int8", context_tokens=256, prefill_tokens=37)
    texts = [STORY * 2, "Hi", STORY + "The end.", "?" * 30, STORY * 3]
    tasks = [ask(text, max_tokens=20, temperature=1, seed=3, logit_bias=ENDLESS, top_logprobs=0) for text in texts]
    alone = [answer(model, task, tenant=str(number)) for number, task in enumerate(tasks)]
    together = run(model, tasks, steps_apart=2)
    assert any(each.end.cached_tokens for each in together)
    if type(model.network.decoder._backbone).__name__ == "Int8Backbone":
        assert [each.logprobs for each in together] == [each.logprobs for each in alone]
    else:
        assert model_type in ("mistral", "qwen3_moe", "gemma3_text")
    for outcome in alone:
        logits = reference(torch.tensor([outcome.job.tokens[:-1]])).logits[0, -20:].detach()
        expected = logits.log_softmax(1)[range(20), outcome.ids][[bool(each.logprob) for each in outcome.tokens]]
        assert (torch.tensor(outcome.logprobs) - expected).abs().max() < 0.1 * logits.std()


@pytest.mark.parametrize("has_outliers", [False, True])
def test_int8_is_the_default_unless_it_harms_the_checkpoint(tmp_path, caplog, has_outliers):
    reference = save(tmp_path, "qwen3", head_dim=16)
    if has_outliers:
        # A channel that is scaled down before the head and up within it changes nothing, but for the rounding.
        reference.model.norm.weight.data[0] /= 1000
        reference.lm_head.weight.data[:, 0] *= 1000
    reference.bfloat16().save_pretrained(tmp_path)
    model = load(tmp_path)
    assert (type(model.network.head).__name__ == "Int8Linear") != has_outliers
    assert ("int8 would raise the perplexity of chat" in caplog.text) == has_outliers
    assert answer(model, ask("Hi")).tokens and model.stats().kv_used_bytes == 0


@each_architecture
def test_a_folder_equals_generate_under_preemption_and_prefix_reuse(tmp_path, model_type, settings):
    reference = save(tmp_path, model_type, **settings)
    token_mb = KVShape.of(reference.config, torch.float32).token_bytes / 1e6
    model = load(tmp_path, precision="float32", context_tokens=192, kv_cache_mb=210 * token_mb, prefill_tokens=24)
    texts = [STORY, "Hi", STORY + "The end.", "?" * 30, STORY * 2]
    outcomes = run(model, [ask(text, max_tokens=50, top_logprobs=0) for text in texts], steps_apart=3)
    for outcome in outcomes:
        assert_equals_generate(outcome, reference, 50, input_ids=torch.tensor([outcome.prompt]))
    assert any(each.job.was_preempted for each in outcomes) and any(each.end.cached_tokens for each in outcomes)
    assert model.stats().kv_used_bytes == 0


def test_running_a_step_ahead_changes_no_reply_under_preemption_or_a_pause():
    settings = {"precision": "float32", "context_tokens": 192, "kv_cache_mb": 0.11, "prefill_tokens": 24}
    plain, ahead = (load(random_weights="tiny", max_jobs=5, **settings) for _ in range(2))
    ahead.warm_up(capture=True)
    texts = [STORY, "Hi", STORY + "The end.", "?" * 30, STORY * 2]
    tasks = [ask(text, max_tokens=40, temperature=1, seed=5, logit_bias=ENDLESS) for text in texts]
    expected, outcomes = (run(model, tasks, steps_apart=3) for model in (plain, ahead))
    assert [each.ids for each in outcomes] == [each.ids for each in expected]
    assert any(each.job.was_preempted for each in outcomes)
    paused = ahead.prepare(tasks[1], "")
    ahead.admit(paused)
    while len(paused.tokens) == paused.input_tokens:
        ahead.step([paused])
    assert not paused.pending
    run(ahead, tasks[2:])
    assert ahead.step([paused])[paused][0].id == expected[1].ids[1]
    ahead.release(paused)
    assert not ahead._logits and ahead.stats().kv_used_bytes == 0


def test_a_seeded_reply_is_the_same_alone_or_in_a_batch(tiny):
    settings = [{"seed": 1}, {"seed": 2}, {"seed": 1, "top_p": 0.5, "frequency_penalty": 1}, {"top_k": 4}]
    tasks = [ask("Hello", max_tokens=30, temperature=1, logit_bias=ENDLESS, **each) for each in settings]
    alone = [answer(tiny, task).ids for task in tasks]
    assert [outcome.ids for outcome in run(tiny, tasks, steps_apart=2)] == alone
    assert len(set(map(tuple, alone))) == len(tasks)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_captured_steps_equal_uncaptured_ones(device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ChatRunner, "warm_up", lambda *_, **__: None)
        model = load(random_weights="tiny", device=device, precision="float32", context_tokens=256, max_jobs=6)
    tasks = [ask(STORY[:n], max_tokens=n, temperature=n % 2, top_p=0.9, top_logprobs=0) for n in (9, 20, 31, 40, 15)]
    uncaptured = run(model, tasks, steps_apart=2, tenant="first")
    model.warm_up(capture=True)
    for expected, outcome in zip(uncaptured, run(model, tasks, steps_apart=2), strict=True):
        assert outcome.ids == expected.ids and outcome.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


@pytest.mark.parametrize("delivered", [1, 11, 20])
def test_a_resumed_reply_goes_on_as_if_never_interrupted(tiny, delivered):
    task = ask("Resume", max_tokens=20, temperature=1, presence_penalty=2, logit_bias=ENDLESS)
    whole = answer(tiny, task)
    rest = answer(tiny, replace(task, resume=whole.ids[:delivered]))
    assert rest.tokens == whole.tokens[delivered:]
    assert replace(rest.end, cached_tokens=0) == replace(whole.end, cached_tokens=0)
    assert rest.end.cached_tokens <= rest.end.input_tokens


def test_usage_and_stats_count_a_tenants_cached_tokens():
    model, task = load(random_weights="tiny"), ask(STORY, logit_bias=ENDLESS)
    first, stranger, again = (answer(model, task, tenant).end for tenant in ("a", "b", "a"))
    assert (first.input_tokens, first.output_tokens, first.reason) == (66, 12, "length")
    assert (first.cached_tokens, stranger.cached_tokens, again.cached_tokens) == (0, 0, 64)
    stats = model.stats()
    assert (stats.cache_hits, stats.cache_misses) == ({"prefix": 64}, {"prefix": 3 * 66 - 64})
    assert model.info.random_weights


@pytest.mark.parametrize("max_tokens", [None, 100_000])
def test_a_reply_may_run_to_the_end_of_the_context(tiny, max_tokens):
    end = answer(tiny, ask("x" * 470, max_tokens=max_tokens, logit_bias=ENDLESS)).end
    assert (end.reason, end.input_tokens + end.output_tokens) == ("length", 512)


def test_a_prompt_too_long_is_refused_with_the_numbers(tiny):
    assert answer(tiny, ask("x" * 492)).end.output_tokens == 1
    with pytest.raises(TaskError, match=r"is 512 tokens.* 512 tokens") as refusal:
        tiny.prepare(ask("x" * 493), "")
    assert refusal.value.code == "context_length_exceeded"


def test_the_oldest_turns_are_dropped_on_request_and_seldom_change_the_prefix():
    model, starts = load(random_weights="tiny", context_tokens=1024), set()
    for turns in range(80, 96):
        messages = [Message("system", ["Be brief."]), *(Message("user", [f"turn {n}"]) for n in range(turns))]
        task = Chat(messages, Sampling(max_tokens=100))
        prompt = toy_tokenizer().decode(tokens := model.prepare(replace(task, drop_oldest=True), "").tokens)
        assert "Be brief." in prompt and f"turn {turns - 1}" in prompt and "turn 0" not in prompt
        assert 1024 - 100 - 16 * 15 < len(tokens) <= 1024 - 100
        starts.add(prompt[:100])
    assert len(starts) <= 2


def test_dropping_turns_keeps_the_last_even_if_it_leaves_little_room_or_none(tiny):
    def fitted(last):
        messages = [Message("user", ["x" * 400]), Message("assistant", ["Yes?"]), Message("user", [last])]
        return len(tiny.prepare(Chat(messages, drop_oldest=True), "").tokens)

    assert (fitted("y"), fitted("y" * 480)) == (20, 499)
    with pytest.raises(TaskError, match="619 tokens"):
        fitted("y" * 600)


def test_a_schema_holds_even_random_weights_to_valid_json(tiny):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    outcome = answer(tiny, replace(ask("Go", max_tokens=60, temperature=1), json_schema=schema))
    assert json.loads(outcome.text)["a"] in (1, 2) and outcome.end.reason == "stop"


def test_a_grammar_that_gives_out_fails_only_its_own_job(tiny, monkeypatch):
    calls = itertools.count()

    def allowed(reply):
        if next(calls) == 2:
            raise TaskError("Too complex.", "invalid_schema")

    monkeypatch.setattr(ReplyParser, "allowed", allowed)
    ends = [outcome.end for outcome in run(tiny, [ask(text, logit_bias=ENDLESS) for text in "ab"])]
    assert ends[0] == Failed("Too complex.", "invalid_schema", "request") and ends[1].output_tokens == 12


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (ask("Hi", logit_bias={320: 1}), "token 320.* 0 to 319"),
        (ask("Hi", logit_bias={-1: 1}), "token -1"),
        (ask(Media("image", "digest", b"")), "does not support image"),
        (Speak("Hi", "alloy"), "only chats"),
    ],
)
def test_a_bad_task_is_refused_with_its_cause(tiny, task, cause):
    with pytest.raises(TaskError, match=cause):
        tiny.prepare(task, "")


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_other_precisions_stay_near_float32(tiny, precision):
    task = ask(STORY, max_tokens=1, top_logprobs=0, logit_bias={5: 100})
    expected = answer(tiny, task).logprobs[0]
    assert math.isclose(
        answer(load(random_weights="tiny", precision=precision), task).logprobs[0], expected, abs_tol=0.2
    )


def test_full_size_has_the_published_number_of_parameters():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(causal_lm.random_config("full", SMOLLM2))
    assert model.num_parameters() == 134_515_008


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"context_tokens": 9000}, "9,000.* 8,192"),
        ({"kv_cache_mb": 1, "context_tokens": 8192}, r"8,192 tokens needs 4\.2 MB"),
        ({"kv_cache_mb": 1}, r"2,048 tokens needs 1\.0 MB"),
        ({"kv_cache_mb": 1e9}, r"needs 1,000,000\.00 GB, and cpu has [\d.,]+ GB free"),
        ({"contxt": 1}, "contxt"),
    ],
)
def test_settings_that_cannot_work_fail_at_start(options, cause):
    with pytest.raises(SetupError, match=cause):
        load(random_weights="tiny", **options)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({key: value.clone() for key, value in load_file(path).items()}), path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_config(folder, intermediate_size=2**36), r"needs [\d,.]+ GB, and cpu has"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), "lacks weights: model.layers.2"),
        (lambda folder: save(folder, "granitemoehybrid", **GRANITE_4 | {"num_local_experts": 2}), 'family = "general"'),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "gptq"}), "quantised"),
        (lambda folder: edit_weights(folder, lambda old: old | {"extra": torch.ones(1)}), "unused weights: extra"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "Could not read the checkpoint"),
        (lambda folder: (folder / "chat_template.jinja").unlink(), "no chat template"),
    ],
)
def test_a_checkpoint_that_cannot_be_served_fails_at_start(tmp_path, damage, cause):
    save(tmp_path)
    damage(tmp_path)
    with pytest.raises(SetupError, match=cause):
        load(tmp_path)


def test_a_checkpoints_generation_config_supplies_what_a_request_leaves_out(tmp_path):
    save(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_k": 20, "eos_token_id": EOS}))
    model = load(tmp_path, precision="float32")

    def settings(**fields):
        task = SamplingFields(**fields).base_task(None, False, None)
        used = model.prepare(replace(task, messages=ask("Hi").messages), "").sampling.settings
        return used.temperature, used.top_p, used.top_k

    assert settings() == (0.6, 1, 20)
    assert settings(temperature=1, top_p=0.5, top_k=-1) == (1, 0.5, None)
