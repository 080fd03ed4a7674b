"""The errors and limits of particular providers."""

import pytest
from pydantic import BaseModel, Field

from tests.llm.test_client import answer_in_sequence, get_prompt, send_requests, shorten_delays
from tests.support.llm import (
    GEMINI_INVALID_KEY,
    Answer,
    LlmServer,
    emulate_anthropic,
    emulate_ollama,
    emulate_vllm,
    forward_as_openrouter,
)
from tiwizi.llm import Client, Model, Request, RunAbortedError

__all__ = ["shorten_delays"]


class Rating(BaseModel):
    rating: int = Field(ge=1, le=5)


def send_prompt(server, directory, prompt):
    model = Model(name="m", base_url=server.url)
    with Client(directory, [model]) as client:
        return client.complete([Request(model, user=prompt)])[0]


def test_a_batch_over_the_enqueued_token_limit_is_split_and_billed_once(tmp_path):
    with LlmServer(get_prompt) as server:
        server.max_enqueued_tokens = 10
        replies, usage = send_requests(server, tmp_path, 12, model={"batch": True})
    assert [reply.text for reply in replies] == [f"q{index}" for index in range(12)]
    assert len(server.bodies) == usage["calls"] == 12


def test_a_full_batch_queue_aborts_and_leaves_no_outstanding_job(tmp_path):
    with LlmServer(get_prompt) as server:
        server.max_enqueued_tokens = 0
        with pytest.raises(RunAbortedError, match="omit --batch"):
            send_requests(server, tmp_path, 2, model={"batch": True})
    with Client(tmp_path, []) as client:
        assert client.cache.find_outstanding_jobs() == []


@pytest.mark.parametrize("wrap", [lambda error: error, forward_as_openrouter])
def test_vllm_context_errors_halve_max_tokens(tmp_path, wrap):
    vllm = emulate_vllm(lambda _: "fine", 2048)
    with LlmServer(lambda body: answer if (answer := vllm(body)) == "fine" else wrap(answer)) as server:
        assert send_prompt(server, tmp_path, "word " * 100).text == "fine"
        assert send_prompt(server, tmp_path, "word " * 2000).status == "rejected"
    assert [body["max_tokens"] for body in server.bodies[:3]] == [4096, 2048, 1024]


@pytest.mark.parametrize(("word_count", "status"), [(1100, "rejected"), (1000, "ok")])
def test_ollama_truncation_to_half_the_context_is_detected(tmp_path, word_count, status):
    with LlmServer(emulate_ollama(lambda _: "5")) as server:
        assert send_prompt(server, tmp_path, "دانشگاه " * word_count).status == status


def test_another_server_may_report_the_token_count_of_a_truncated_prompt(tmp_path):
    with LlmServer(lambda _: Answer("5", usage=(2050, 1), extra={"system_fingerprint": "b1"})) as server:
        assert send_prompt(server, tmp_path, "دانشگاه " * 1000).status == "ok"


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (GEMINI_INVALID_KEY, "API key for m was rejected.*API key not valid"),
        (forward_as_openrouter(Answer("No funds", 402), 200), "out of credit.*No funds"),
        (Answer("m is not a valid model ID", 400), "has no model 'm'"),
    ],
)
def test_a_fatal_error_aborts_at_once_with_its_cause(tmp_path, answer, message):
    with LlmServer(lambda _: answer) as server, pytest.raises(RunAbortedError, match=message):
        send_requests(server, tmp_path, 5, concurrency=1)
    assert len(server.bodies) == 1


def test_a_partial_reply_with_the_finish_reason_error_is_retried(tmp_path):
    with LlmServer(answer_in_sequence(Answer("Half a", finish="error"), "Complete")) as server:
        assert send_prompt(server, tmp_path, "q").text == "Complete"


def test_integer_bounds_are_sent_as_an_enum(tmp_path):
    with LlmServer(emulate_anthropic(lambda _: {"rating": 4})) as server:
        [reply], _ = send_requests(server, tmp_path, request={"shape": Rating})
    [body] = server.bodies
    assert body["response_format"]["json_schema"]["schema"]["properties"]["rating"]["enum"] == [1, 2, 3, 4, 5]
    assert reply.parse_response(Rating).rating == 4


def test_a_reasoning_model_is_truncated_at_the_initial_max_tokens_only_once(tmp_path):
    def truncate_short_replies(body):
        return Answer("5", finish="length" if body["max_tokens"] < 1000 else "stop")

    with LlmServer(truncate_short_replies) as server:
        for count in (1, 4):
            send_requests(server, tmp_path, count, request={"initial_max_tokens": 256})
    assert [body["max_tokens"] for body in server.bodies] == [256] + [4096] * 4


def test_history_precedes_the_prompt_and_is_in_the_key(tmp_path):
    with LlmServer(lambda body: " ".join(message["content"] for message in body["messages"])) as server:
        send_requests(server, tmp_path)
        [reply], _ = send_requests(server, tmp_path, request={"history": (("one", "two"),)})
    assert reply.text == "Be brief. one two q0"
