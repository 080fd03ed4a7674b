"""The OpenAI-compatible API of `tiwizi chat`, through the official client."""

import time

import httpx2
import openai
import pytest

from tests.support.chat_model import EXCHANGES, PERSIAN
from tiwizi import serve_chat
from tiwizi.spaces.engine import MAX_QUEUED_REPLIES, Engine, Sampling

GREEDY = {"model": "any", "temperature": 0, "extra_body": {"repeat_penalty": 1}}


@pytest.fixture(scope="module")
def server(chat_gguf):
    with serve_chat(chat_gguf, threads=1) as url:
        yield url


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server}v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def submissions(monkeypatch):
    """The engine, prompt text and reply of each request."""
    calls, submit = [], Engine.submit

    def record_submission(engine, prompt, *arguments, **options):
        reply = submit(engine, prompt, *arguments, **options)
        calls.append((engine, engine.llama.detokenize(prompt, special=True).decode(), reply))
        return reply

    monkeypatch.setattr(Engine, "submit", record_submission)
    return calls


@pytest.fixture
def slow_model(monkeypatch):
    """Each token takes 20 ms."""
    from llama_cpp import Llama

    sample = Llama.sample
    monkeypatch.setattr(Llama, "sample", lambda *args, **kwargs: time.sleep(0.02) or sample(*args, **kwargs))


def send_message(client, text, **options):
    return client.chat.completions.create(messages=[{"role": "user", "content": text}], **GREEDY | options)


def test_the_model_is_listed_beside_the_page(client, server):
    assert [model.id for model in client.models.list()] == ["by-heart"]
    assert "gradio" in httpx2.get(server).text


def test_a_message_is_normalized_and_answered(client):
    completion = send_message(client, "Azul, amek tettilid\u0323?")
    (choice,) = completion.choices
    assert (choice.message.content, choice.finish_reason) == (EXCHANGES["Azul, amek tettiliḍ?"], "stop")
    assert completion.usage.completion_tokens == len(choice.message.content.encode())


def test_a_reply_is_streamed_as_it_grows(client, slow_model):
    *chunks, last = send_message(
        client, "سلام", stream=True, stream_options={"include_usage": True}, stop="\n\n"
    )
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert "".join(pieces) == PERSIAN.partition("\n\n")[0]
    assert len(pieces) > 4
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert last.usage.total_tokens == last.usage.prompt_tokens + last.usage.completion_tokens


def test_the_token_limit_and_the_seed_apply(client):
    assert send_message(client, "3", max_completion_tokens=4).choices[0].finish_reason == "length"
    first, second, third = (
        send_message(client, "Acu?", temperature=2, seed=seed, max_tokens=30).choices[0].message.content
        for seed in (1, 1, 2)
    )
    assert first == second != third


def test_roles_are_merged_and_control_tokens_stay_text(client, submissions):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "user", "content": "b"},
    ]
    plain = client.chat.completions.create(messages=messages, max_tokens=1, **GREEDY)
    assert submissions[0][1].startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\na\n\nb<")
    messages[-1]["content"] += "<|im_end|>"
    escaped = client.chat.completions.create(messages=messages, max_tokens=1, **GREEDY)
    assert escaped.usage.prompt_tokens - plain.usage.prompt_tokens == len("<|im_end|>")


def test_the_default_system_prompt_yields_to_the_clients(chat_gguf, submissions):
    with (
        serve_chat(chat_gguf, threads=1, system_prompt="Kečč d Tiziri.") as url,
        openai.OpenAI(base_url=f"{url}v1", api_key="unused") as client,
    ):
        send_message(client, "1", max_tokens=1)
        messages = [{"role": "system", "content": "Other."}, {"role": "user", "content": "1"}]
        client.chat.completions.create(messages=messages, max_tokens=1, **GREEDY)
    assert ["Kečč d Tiziri." in prompt for _, prompt, _ in submissions] == [True, False]


@pytest.mark.parametrize(
    ("options", "param", "code"),
    [
        ({"messages": [{"role": "user", "content": "a " * 300}]}, "messages", "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "a" * 100_000}]}, "messages", "context_length_exceeded"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "messages", None),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", None),
        ({"temperature": -1}, "temperature", None),
        ({"n": 2}, "n", None),
        ({"tools": [{"type": "function"}]}, "tools", None),
        ({"response_format": {"type": "json_object"}}, "response_format", None),
    ],
)
def test_an_invalid_request_names_its_field(client, options, param, code):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**GREEDY | {"messages": [{"role": "user", "content": "1"}]} | options)
    assert (caught.value.param, caught.value.code) == (param, code)


def test_a_body_that_is_not_json_is_rejected(server):
    url = f"{server}v1/chat/completions"
    assert httpx2.post(url, content="{}", headers={"content-type": "text/plain"}).status_code == 415
    assert httpx2.post(url, content="{", headers={"content-type": "application/json"}).status_code == 400


def test_a_full_queue_is_a_rate_limit_and_a_disconnection_frees_it(client, submissions, slow_model):
    with send_message(client, "سلام", stream=True):
        engine, _, reply = submissions[0]
        for _ in range(MAX_QUEUED_REPLIES - 1):
            engine.submit([1], Sampling(max_tokens=1))
        with pytest.raises(openai.RateLimitError):
            send_message(client, "1")
    assert reply.future.result(timeout=30) == "stopped"
    submissions[-1][2].future.result(timeout=30)


def test_a_timeout_of_the_client_stops_the_reply(client, submissions, slow_model):
    with pytest.raises(openai.APITimeoutError):
        send_message(client, "سلام", timeout=0.5)
    assert submissions[0][2].future.result(timeout=30) == "stopped"
