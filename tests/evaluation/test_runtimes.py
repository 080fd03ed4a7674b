"""Each family in transformers, where sequences share their prefixes, and a model behind an endpoint."""

import json
import random
from dataclasses import replace

import pytest
import torch

from tests.evaluation.test_eval import load_runtime
from tests.support.bases import write_family_model
from tests.support.chat_model import build_byte_level_tokenizer, build_random_model, save_model
from tests.support.llm import Answer, LlmServer
from tiwizi.evaluation.likelihood import PREFIX_SHARING_MODEL_TYPES
from tiwizi.evaluation.torch_runtime import count_kv_elements_per_token

REAL_TEMPLATE_TYPES = ["gemma3", "gemma4", "mistral", "smollm3", "cohere2", "qwen3_5"]
MODEL_TYPES = [*REAL_TEMPLATE_TYPES, "qwen2", "qwen3", "llama", "cohere"]


@pytest.fixture(scope="module", params=MODEL_TYPES)
def runtime(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    if request.param in REAL_TEMPLATE_TYPES:
        window = {"sliding_window": 40} if request.param.startswith(("gemma", "cohere")) else {}
        return load_runtime(write_family_model(directory, request.param, **window))
    tokenizer = build_byte_level_tokenizer(eos_token="<|im_end|>")
    return load_runtime(save_model(directory, build_random_model(tokenizer, request.param), tokenizer))


def test_every_type_that_shares_prefixes_is_tested():
    assert {name.removesuffix("_text") for name in PREFIX_SHARING_MODEL_TYPES} <= set(MODEL_TYPES)


def test_an_instruction_tuned_model_is_evaluated_with_its_template(runtime):
    assert runtime.follows_instructions
    assert count_kv_elements_per_token(runtime.model.config) > 0


def test_choices_score_the_same_in_a_prefix_tree_as_alone(runtime):
    generator = random.Random(0)

    def make_text(max_length):
        return "".join(generator.choices("xq ", k=generator.randint(1, max_length)))

    pairs = [(prompt, " " + make_text(5)) for prompt in [make_text(60) for _ in range(12)] for _ in range(3)]
    expected = replace(runtime.scorer, max_tree_depth=0).compute_continuation_bits(pairs)
    assert runtime.scorer.compute_continuation_bits(pairs) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("prefix_length", [8, 50], ids=["within the window", "beyond it"])
def test_a_batch_with_a_common_prefix_generates_what_transformers_does_alone(runtime, prefix_length):
    prompts = [
        [*range(100, 100 + prefix_length), *range(200 + length, 200 + 2 * length)] for length in (0, 2, 9)
    ]
    runtime.stop_ids = set(range(0, 300, 20))
    outputs = runtime.generate_tokens(prompts, 20, stop_at_newline=False)
    decoder = runtime.model.get_decoder()
    implementation = decoder.config._attn_implementation
    decoder.set_attn_implementation("sdpa")
    for prompt, tokens in zip(prompts, outputs, strict=True):
        expected = runtime.model.generate(
            torch.tensor([prompt]), max_new_tokens=20, eos_token_id=[*runtime.stop_ids]
        )
        assert (prompt + tokens)[: expected.shape[1]] == expected[0].tolist()
    decoder.set_attn_implementation(implementation)


@pytest.fixture
def endpoint_flags(tmp_path):
    (tmp_path / "x.kab").write_text("Yeɣra adlis.\n" * 4, encoding="utf-8")
    (tmp_path / "x.eng").write_text("He read a book.\n" * 4)
    (tmp_path / "prompts.txt").write_text("Azul\nAles\n")
    parallel = ["--parallel", tmp_path / "x.kab", tmp_path / "x.eng"]
    return ["--lang", "kab", *parallel, "--prompts", tmp_path / "prompts.txt", "--out", tmp_path / "out"]


def answer_request(body):
    text = body["messages"][-1]["content"]
    if text == "Ales":
        return Answer("ales " * 50, finish="length")
    return "He read a book." if "into English" in text else "Yeγra adlis."


def test_an_endpoint_is_scored_on_the_generation_tasks(cli, endpoint_flags, tmp_path):
    with LlmServer(answer_request) as server:
        outcomes = [cli("eval", f"/home/me/m.gguf@{server.url}", *endpoint_flags) for _ in range(2)]
    assert outcomes[0].code == 0, outcomes[0].err
    scores = json.loads((tmp_path / "out/scores.json").read_text())["scores"]
    assert [score["value"] for score in scores if score["metric"] in ("chrf++", "stops")] == [100, 100, 0.5]
    assert next(score["value"] for score in scores if score["metric"] == "repetition") > 0.9
    assert not {"accuracy", "bits_per_character"} & {score["metric"] for score in scores}
    # The name may serve another model by the second run, and a truncated answer is not requested again.
    assert [body["temperature"] for body in server.bodies] == [0] * 8
    published = "".join((tmp_path / "out" / name).read_text() for name in ("manifest.json", "README.md"))
    assert "127.0.0.1" not in published + outcomes[0].out
    assert "/home/me" not in published + outcomes[0].out


def test_a_failed_request_is_an_error_and_a_rerun_sends_only_that_one(cli, endpoint_flags):
    errors = [Answer("overloaded", status=400)]

    def fail_once(body):
        return errors.pop() if errors and body["messages"][-1]["content"] == "Azul" else answer_request(body)

    with LlmServer(fail_once) as server:
        first, second = (cli("eval", f"m@{server.url}", *endpoint_flags) for _ in range(2))
    assert (first.code, second.code, len(server.bodies)) == (1, 0, 5)
    assert "did not answer 1 of 2 prompts" in first.err


def test_an_endpoint_gets_the_key_that_is_named(endpoint_flags, cli, monkeypatch):
    monkeypatch.delenv("MY_KEY", raising=False)
    with LlmServer(answer_request) as server:
        assert (
            "set MY_KEY"
            in cli("eval", f"m@{server.url}", "--endpoint-key-env", "MY_KEY", *endpoint_flags).err
        )
        assert "no logits" in cli("eval", f"m@{server.url}", "--lang", "kab", "--tasks", "choices").err
    assert not server.bodies
