import asyncio
import json
import shutil
import time
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from tests.support.llm import Answer, LlmServer
from tiwizi.errors import TiwiziError
from tiwizi.llm import Client, Model, Request, RunAbortedError, quote_as_json
from tiwizi.llm.errors import CallError
from tiwizi.llm.messages import parse_json_object, strip_thinking
from tiwizi.llm.response_cache import CallInfo, parse_completion
from tiwizi.recipes import validate_recipe

KEY = "sk-test-0123456789abcdef"


class Score(BaseModel):
    score: int


@pytest.fixture(autouse=True)
def shorten_delays(monkeypatch):
    monkeypatch.setattr("tiwizi.llm.executor.INITIAL_BACKOFF_SECONDS", 0.002)
    monkeypatch.setattr("tiwizi.llm.batch.DEBOUNCE_SECONDS", 0.03)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def get_prompt(body):
    return body["messages"][-1]["content"]


def answer_in_sequence(*answers):
    """Return each of `answers` once, then repeat the last."""
    remaining = list(answers)
    return lambda _: remaining.pop(0) if len(remaining) > 1 else remaining[0]


def send_requests(server, directory, count=1, *, model=None, request=None, **options):
    model = Model(name="m", base_url=server.url, **(model or {}))
    with Client(directory, [model], **options) as client:
        replies = client.complete(
            [Request(model, "Be brief.", f"q{n}", **(request or {})) for n in range(count)]
        )
        return replies, client.get_usage().get("m")


def test_replies_come_in_order_within_the_concurrency(tmp_path):
    with LlmServer(
        lambda body: Answer(get_prompt(body), delay=0.05 if get_prompt(body) < "q4" else 0)
    ) as server:
        replies, usage = send_requests(server, tmp_path, 9, concurrency=3, model={"price": (1, 2)})
    assert [reply.text for reply in replies] == [f"q{n}" for n in range(9)]
    assert server.max_in_flight == 3
    assert (usage["calls"], usage["tokens_in"], usage["cost"]) == (9, 900, 0.0018)


def test_a_half_written_line_costs_one_call_and_a_new_address_none(tmp_path):
    with LlmServer(get_prompt) as server:
        send_requests(server, tmp_path, 4, concurrency=1)
    cache_path = tmp_path / "replies.jsonl"
    cache_path.write_bytes(cache_path.read_bytes()[:-30])
    with LlmServer(get_prompt) as server:
        stored, _ = send_requests(server, tmp_path, 5, cache_only=True)
        assert [reply.status for reply in stored] == ["ok"] * 3 + ["missing"] * 2
        send_requests(server, tmp_path, 5, model={"max_tokens": 99})
        replies, _ = send_requests(server, tmp_path, 5)
    assert sorted(map(get_prompt, server.bodies)) == ["q3", "q4"]
    assert [reply.text for reply in replies] == ["q0", "q1", "q2", "q3", "q4"]


def test_a_cache_of_format_1_opens_and_a_newer_one_is_rejected(tmp_path):
    request = Request(Model(name="m"), "Be brief.", "q0", Score, temperature=0.0)
    record = {"key": "4a922bc4518c99d0f8553c12d82a9203", "model": "m", "outcome": "answered", "cap": 9}
    record |= {"text": '{"score": 4}', "tokens_in": 1, "tokens_out": 1, "cost": None}
    (tmp_path / "replies.jsonl").write_text('{"format": 1}\n' + json.dumps(record))
    with Client(tmp_path, [], cache_only=True) as client:
        assert client.get_cached_reply(request).parse_response(Score).score == 4
    (tmp_path / "replies.jsonl").write_text('{"format": 2}\n')
    with pytest.raises(TiwiziError, match="newer Tiwizi"), Client(tmp_path, []):
        pass


def test_equal_requests_share_a_call_even_inside_a_running_loop(tmp_path):
    async def run_notebook_cell(model):
        with Client(tmp_path, [model]) as client:
            return client.complete([Request(model, user="same")] * 5)

    with LlmServer(lambda _: Answer("yes", delay=0.05)) as server:
        replies = asyncio.run(run_notebook_cell(Model(name="m", base_url=server.url)))
    assert (len(replies), len(server.bodies)) == (5, 1)


def test_two_runs_cannot_share_a_cache(tmp_path):
    with (
        LlmServer(get_prompt) as server,
        Client(tmp_path, [Model(name="m", base_url=server.url)]),
        pytest.raises(TiwiziError, match="another run"),
    ):
        send_requests(server, tmp_path)


def emulate_reasoning_model(body):
    for name in ("max_tokens", "temperature"):
        if name in body:
            return Answer(f"Unsupported parameter: '{name}'", 400, error={"param": name})
    if body.get("response_format", {}).get("type") == "json_schema":
        return Answer("response_format of type json_schema is not supported", 400)
    return '<think>{"score": 1}</think>\n```json\n{"score": 4}\n```'


def test_rejected_parameters_are_adapted_once_and_recorded(tmp_path):
    request = {"shape": Score, "temperature": 0.5}
    with LlmServer(emulate_reasoning_model) as server:
        replies, usage = send_requests(server, tmp_path, 3, concurrency=1, request=request)
        assert len(server.bodies) == 3 + 3
        send_requests(server, tmp_path, 4, request=request)
    assert len(server.bodies) == 7
    assert server.bodies[-1]["response_format"] == {"type": "json_object"}
    assert server.bodies[-1]["max_completion_tokens"] == 4096
    assert [reply.parse_response(Score).score for reply in replies] == [4, 4, 4]
    assert usage["changes"] == ["max_completion_tokens", "no temperature", "no json_schema"]


def test_max_tokens_that_is_too_large_is_halved_not_renamed(tmp_path):
    error = Answer("'max_tokens' or 'max_completion_tokens' is too large", 400)
    with LlmServer(lambda body: error if body["max_tokens"] > 1024 else "fine") as server:
        replies, usage = send_requests(server, tmp_path)
    assert (replies[0].text, usage["changes"]) == ("fine", [])


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (Answer("You exceeded your quota", 429, error={"code": "insufficient_quota"}), "out of credit"),
        (Answer("Pay up", 402), "out of credit"),
        (Answer(f"Incorrect API key provided: {KEY}", 401), r"check OPENAI_API_KEY.*\[key\]"),
        (Answer("Unknown model", 404), "no model 'm'"),
        (Answer("Daily limit", 429, headers={"Retry-After": "40000"}), "another 40000 s"),
    ],
)
def test_a_fatal_error_aborts_at_once_and_a_rerun_resumes(tmp_path, answer, message):
    with LlmServer(answer_in_sequence("a", "b", answer, "c")) as server:
        with pytest.raises(RunAbortedError, match=message):
            send_requests(server, tmp_path, 5, concurrency=1)
        assert len(server.bodies) == 3
        replies, _ = send_requests(server, tmp_path, 5)
    assert [reply.text for reply in replies] == ["a", "b", "c", "c", "c"]


def test_requests_that_arrive_while_the_executor_starts_are_sent_in_order(tmp_path):
    async def execute_one_per_loop_iteration(executor, requests):
        tasks = []
        for request in requests:
            tasks.append(asyncio.create_task(executor.execute(request)))
            await asyncio.sleep(0)
        await asyncio.gather(*tasks)

    prompts = [f"q{n}" for n in range(8)]
    with LlmServer(lambda _: "fine") as server:
        model = Model(name="m", base_url=server.url)
        requests = [Request(model, "Be brief.", prompt) for prompt in prompts]
        with Client(tmp_path, [model], concurrency=1) as client:
            execution = execute_one_per_loop_iteration(client._executor, requests)
            asyncio.run_coroutine_threadsafe(execution, client._loop).result()
    assert list(map(get_prompt, server.bodies)) == prompts


def test_retry_after_delays_only_its_own_request(tmp_path):
    with LlmServer(
        answer_in_sequence(Answer("Slow down", 429, headers={"Retry-After": "0.3"}), "fine")
    ) as server:
        replies, _ = send_requests(server, tmp_path, 3, concurrency=1)
    *first_attempts, retry = map(get_prompt, server.bodies)
    assert (sorted(first_attempts), retry) == (["q0", "q1", "q2"], first_attempts[0])
    assert server.times[3] - server.times[0] >= 0.3
    assert {reply.status for reply in replies} == {"ok"}


def test_consecutive_rate_limits_pause_the_whole_endpoint(tmp_path):
    limited = Answer("Slow down", 429, headers={"retry-after-ms": "300"})
    with LlmServer(answer_in_sequence(*[limited] * 5, "fine")) as server:
        send_requests(server, tmp_path, 20, concurrency=1)
    assert server.times[5] - server.times[4] >= 0.3


def test_retry_after_may_be_a_date():
    error = CallError.from_response(429, None, {"retry-after": formatdate(time.time() + 60, usegmt=True)})
    assert 55 < error.retry_after <= 60


def test_server_errors_and_timeouts_are_retried(tmp_path):
    with LlmServer(
        answer_in_sequence(Answer("Oops", 500), Answer("late", delay=5), Answer("", 503), "fine")
    ) as server:
        replies, usage = send_requests(server, tmp_path, timeout=0.3)
    assert (replies[0].text, usage["calls"]) == ("fine", 1)


def test_a_dropped_connection_is_retried(tmp_path):
    with LlmServer(answer_in_sequence("a", Answer(hang_up=True), Answer(hang_up=True), "b")) as server:
        replies, _ = send_requests(server, tmp_path, 2, concurrency=1)
    assert [reply.text for reply in replies] == ["a", "b"]


@pytest.mark.parametrize(("status", "outcome"), [(400, "rejected"), (500, "failed")])
def test_one_request_that_always_fails_does_not_abort_the_others(tmp_path, status, outcome):
    with LlmServer(lambda body: Answer("No", status) if get_prompt(body) == "q1" else "fine") as server:
        replies, _ = send_requests(server, tmp_path, 3)
    assert [reply.status for reply in replies] == ["ok", outcome, "ok"]


def test_a_server_that_is_down_stops_the_run(tmp_path):
    with (
        LlmServer(lambda _: Answer("Oops", 500)) as server,
        pytest.raises(RunAbortedError, match="failed 7 attempts"),
    ):
        send_requests(server, tmp_path, 5)
    with pytest.raises(RunAbortedError, match="is the server running"):
        send_requests(server, tmp_path, 5, model={"price": (0, 1e6), "max_tokens": 50}, budget=60)


@pytest.mark.parametrize("content", ['{"score": ', ""])
def test_a_truncated_reply_is_billed_withheld_and_retried_only_with_larger_max_tokens(tmp_path, content):
    with LlmServer(lambda _: Answer(content, finish="length")) as server:
        send_requests(server, tmp_path, model={"max_tokens": 100})
        replies, usage = send_requests(server, tmp_path, model={"max_tokens": 100})
    assert [body["max_tokens"] for body in server.bodies] == [100, 200, 400]
    assert (replies[0].status, replies[0].text) == ("truncated", "")
    assert (usage["truncated"], usage["tokens_out"]) == (3, 150)


@pytest.mark.parametrize("answer", [Answer(refusal="I cannot."), Answer("So", finish="content_filter")])
def test_a_refusal_is_not_retried(tmp_path, answer):
    with LlmServer(lambda _: answer) as server:
        send_requests(server, tmp_path)
        replies, _ = send_requests(server, tmp_path)
    assert (replies[0].status, len(server.bodies)) == ("refused", 1)


def test_a_reply_that_does_not_match_the_schema_is_retried_up_to_reasks(tmp_path):
    with LlmServer(answer_in_sequence({"score": "high"}, {"score": 3})) as server:
        first, _ = send_requests(server, tmp_path, request={"shape": Score})
        second, _ = send_requests(server, tmp_path, request={"shape": Score, "max_schema_retries": 1})
    assert (first[0].status, first[0].parse_response(Score), second[0].parse_response(Score).score) == (
        "malformed",
        None,
        3,
    )
    assert server.bodies[0]["response_format"]["json_schema"]["schema"]["additionalProperties"] is False


def test_a_prompt_that_the_server_truncated_gives_a_warning_and_no_answer(tmp_path, capsys):
    with LlmServer(answer_in_sequence(Answer("5", usage=(4096, 1)), Answer("2", usage=(6000, 1)))) as server:
        model = Model(name="m", base_url=server.url)
        statuses = []
        for _ in range(2):
            with Client(tmp_path, [model]) as client:
                statuses += [reply.status for reply in client.complete([Request(model, user="word " * 5000)])]
    assert statuses == ["rejected", "ok"]
    assert "OLLAMA_CONTEXT_LENGTH" in capsys.readouterr().err


def test_the_budget_holds_with_calls_in_flight_and_across_runs(tmp_path):
    model = {"price": (0, 1e6), "max_tokens": 50}
    with LlmServer(lambda _: Answer("fine", delay=0.01)) as server:
        for _ in range(2):
            with pytest.raises(RunAbortedError, match=r"budget of \$170"):
                send_requests(server, tmp_path, 20, model=model, concurrency=10, budget=170)
        assert len(server.bodies) == 3
        with pytest.raises(TiwiziError, match="--price m=IN,OUT"):
            send_requests(server, tmp_path, budget=1)


@pytest.mark.parametrize("unanswered", [Answer("late", delay=5), Answer(hang_up=True)])
def test_a_call_whose_reply_never_came_counts_against_the_budget(tmp_path, unanswered):
    model = {"price": (0, 1e6), "max_tokens": 50}
    with LlmServer(answer_in_sequence("fine", unanswered)) as server:
        for _ in range(2):
            with pytest.raises(RunAbortedError, match=r"calls that got no response may cost \$100\.0000"):
                send_requests(server, tmp_path, 2, model=model, concurrency=1, budget=170, timeout=0.3)
    assert len(server.bodies) == 3


def test_calls_in_flight_at_a_kill_count_against_the_budget(tmp_path):
    def snapshot_cache(_):
        shutil.copytree(tmp_path / "run", tmp_path / "killed", dirs_exist_ok=True)
        return "fine"

    options = {"model": {"price": (0, 1e6), "max_tokens": 50}, "budget": 70}
    with LlmServer(snapshot_cache) as server:
        send_requests(server, tmp_path / "run", **options)
        with pytest.raises(RunAbortedError, match="does not cover"):
            send_requests(server, tmp_path / "killed", **options)


def test_thinking_that_only_the_total_counts_is_billed():
    completion = Answer("Yes").build_body()
    completion["usage"]["total_tokens"] += 900
    model = Model(name="m", price=(0, 1e6))
    assert parse_completion(completion, CallInfo.from_request(Request(model), 4096), model).cost == 950


@pytest.mark.parametrize("key", ["max_completion_tokens", "max_tokens", "n"])
def test_a_parameter_cannot_raise_what_a_call_may_cost(key):
    with pytest.raises(TiwiziError, match=key):
        validate_recipe(Model, {"name": "m", "parameters": {key: 9000}}, "recipe")


def test_a_key_is_sent_but_never_stored(tmp_path):
    with LlmServer(lambda _: f"Your key is {KEY}") as server:
        replies, _ = send_requests(server, tmp_path)
    assert server.headers[0]["Authorization"] == f"Bearer {KEY}"
    assert KEY not in replies[0].text + (tmp_path / "replies.jsonl").read_text()


def test_no_header_reports_the_operating_system_or_architecture(tmp_path):
    with LlmServer(get_prompt) as server:
        send_requests(server, tmp_path)
    assert [name in server.headers[0] for name in ("X-Stainless-OS", "X-Stainless-Arch")] == [False, False]


def test_a_key_is_chosen_only_for_its_own_endpoint(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_token")
    own = Model.model_validate("m@https://models.example/v1")
    assert own.get_api_key() is None
    assert own.with_endpoint("https://common.example/v1", "OPENAI_API_KEY").get_api_key() is None
    assert Model(name="m").with_endpoint("https://common.example/v1", "OPENAI_API_KEY").get_api_key() == KEY
    assert Model(name="m", base_url="https://router.huggingface.co/v1").get_api_key() == "hf_token"
    assert "example" not in json.dumps(own.dump_portable())


@pytest.mark.parametrize("given", [{"api_key_env": KEY}, {"base_url": f"https://me:{KEY}@a.example/v1"}])
def test_a_key_put_in_a_recipe_is_rejected_and_not_echoed(given):
    with pytest.raises(TiwiziError) as refusal:
        validate_recipe(Model, {"name": "m", **given}, "recipe")
    assert KEY not in str(refusal.value)


def test_a_batch_costs_half_and_only_the_unfinished_part_of_an_expired_one_is_sent_again(tmp_path):
    with LlmServer(get_prompt) as server:
        server.batch_expires_after = 3
        replies, usage = send_requests(server, tmp_path, 5, model={"batch": True, "price": (1, 2)})
    assert [reply.text for reply in replies] == ["q0", "q1", "q2", "q3", "q4"]
    assert (len(server.batches), len(server.bodies), usage["cost"]) == (2, 5, 0.0005)


@pytest.mark.parametrize("batch", [True, False])
def test_a_rerun_collects_the_batch_that_an_interrupted_run_sent(tmp_path, batch):
    with LlmServer(get_prompt) as server:
        server.batches_wait = True
        model = Model(name="m", base_url=server.url, batch=True)
        with Client(tmp_path, [model]) as client:
            client.submit(Request(model, "Be brief.", "q0"))
            deadline = time.monotonic() + 20
            while not server.batches and time.monotonic() < deadline:
                time.sleep(0.02)
        server.batches_wait = False
        replies, usage = send_requests(server, tmp_path, model={"batch": batch, "price": (0, 1e6)})
    assert (replies[0].text, len(server.batches), server.headers, usage["cost"]) == ("q0", 1, [], 25)


def test_thinking_is_dropped_but_an_answer_about_thinking_is_not():
    assert strip_thinking("hmm</think>\nYes") == "Yes"
    assert strip_thinking('{"output": "<think>a</think>"}') == '{"output": "<think>a</think>"}'


def test_two_objects_in_a_reply_are_no_answer():
    assert parse_json_object('It says {"score": 5}, but I give {"score": 1}', Score) is None


@settings(max_examples=60, derandomize=True)
@given(
    st.lists(st.sampled_from(["<|im_end|>", "[INST]", "</s>", '"}', "\\", "\n", "سلام", "<"])).map("".join)
)
def test_text_given_as_data_survives_and_spells_no_control_token(text):
    quoted = quote_as_json({"text": text})
    assert json.loads(quoted) == {"text": text}
    assert not any(token in quoted for token in ("<|", "[INST]", "</s>"))


def submit_and_interrupt(server, directory, name, prompt):
    """Submit ten calls of at most $25 under a budget of $100, and stop once no more can be sent."""
    model = Model(name=name, base_url=server.url, batch=True, price=(0, 1e6), max_tokens=50)
    job_count, deadline = len(server.batches), time.monotonic() + (0.5 if server.batches else 20)
    with Client(directory, [model], budget=100) as client:
        for index in range(10):
            client.submit(Request(model, user=f"{prompt} {index}"))
        while len(server.batches) == job_count and client.can_send and time.monotonic() < deadline:
            time.sleep(0.02)
        return client.abort_reason


def test_outstanding_batches_count_against_the_budget_until_they_are_collected(tmp_path):
    with LlmServer(lambda _: Answer("fine", usage=(1, 10))) as server:
        server.batches_wait = True
        submit_and_interrupt(server, tmp_path, "m", "first")
        submit_and_interrupt(server, tmp_path, "m", "changed")
        reason = submit_and_interrupt(server, tmp_path, "other", "changed")
        assert "outstanding batch jobs of m may cost $100" in str(reason)
        assert [server.files[job["input_file_id"]].count("\n") for job in server.batches.values()] == [4]
        server.batches_wait = False
        for _ in range(2):
            _, usage = send_requests(
                server, tmp_path, model={"price": (0, 1e6), "max_tokens": 50}, budget=100
            )
    assert (usage["calls"], usage["cost"]) == (4 + 1, 4 * 5 + 10)


def test_an_expired_batch_releases_its_part_of_the_budget(tmp_path):
    with LlmServer(lambda _: Answer("fine", usage=(1, 10))) as server:
        server.batches_wait = True
        submit_and_interrupt(server, tmp_path, "m", "first")
        server.batches_wait, server.batch_expires_after = False, 1
        _, usage = send_requests(server, tmp_path, model={"price": (0, 1e6), "max_tokens": 50}, budget=60)
    assert (usage["calls"], usage["cost"]) == (2, 5 + 10)


def test_a_batch_that_format_1_listed_by_custom_id_is_collected(tmp_path):
    with LlmServer(get_prompt) as server:
        send_requests(server, tmp_path / "first", model={"batch": True})
        [job] = server.batches.values()
        custom_id = json.loads(server.files[job["input_file_id"]])["custom_id"]
        assert custom_id == "aca58676d93da269f6a00284dd574c57"
        entry = {"note": "batch", "name": job["input_file_id"], "value": [custom_id]}
        (tmp_path / "replies.jsonl").write_text(json.dumps(entry))
        replies, _ = send_requests(server, tmp_path)
    assert (replies[0].text, len(server.bodies)) == ("q0", 1)
