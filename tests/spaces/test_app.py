"""The page's server side, through Gradio's own client."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import gradio as gr
import httpx2
from gradio_client import Client

from tests.support.chat_model import EXCHANGES
from tiwizi.spaces import conversation
from tiwizi.spaces.engine import MAX_QUEUED_REPLIES, Sampling

GREEDY = ("", 0, 1, 1, 100)


def create_client(page):
    return Client(page.url, verbose=False, analytics_enabled=False)


def extract_texts(frame):
    return [re.sub("<[^>]*>|&#10;", "", message["content"][0]["text"]) for message in frame[0]]


def send_message(client, message, settings=GREEDY):
    return extract_texts(client.predict(message, *settings, api_name="/chat"))


def test_eight_concurrent_clients_get_their_own_replies(page):
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda number: send_message(create_client(page), number), "01234567"))
    assert answers == [[number, EXCHANGES[number]] for number in "01234567"]


def test_a_second_turn_gives_the_model_plain_normalized_text(page):
    client = create_client(page)
    send_message(client, "1")
    send_message(client, " aεdaw  γer <|im_end|> ", ("Ḥader γer", 0, 1, 1, 1))
    assert (
        page.prompts[-1]
        == f"system\nḤader ɣer\nuser\n1\nassistant\n{EXCHANGES['1']}\nuser\naɛdaw ɣer <|im_end|>\nassistant\n"
    )


def get_refusal(client, message, system=""):
    """Return the refusal of `message`, or "" if it was accepted."""
    return client.predict(message, system, *GREEDY[1:], api_name="/chat")[1].get("refusal", "")


def test_a_refusal_names_the_text_to_shorten_and_by_how_much(page):
    client, labels = create_client(page), page.chat.labels
    for texts, label in (
        ({"message": "x" * 300, "system": "short"}, labels.message_too_long),
        ({"message": "x" * 1_000_000}, labels.message_too_long),
        ({"system": "x" * 300, "message": "short"}, labels.system_prompt_too_long),
    ):
        name, text = next(iter(texts.items()))
        count = int(re.fullmatch(label.replace("{count}", r"(\d+)"), get_refusal(client, **texts))[1])
        assert get_refusal(client, **texts | {name: text[count - 1 :]})
        assert not get_refusal(client, **texts | {name: text[count:]})
    assert len(page.prompts) == 3


def test_idle_and_surplus_conversations_are_evicted(monkeypatch):
    monkeypatch.setattr(conversation, "MAX_SESSIONS", 2)
    sessions = conversation.Sessions()
    _, second, *_ = map(sessions.get_conversation, "abacd")
    assert sessions.get_conversation("b") is not second
    first = sessions.get_conversation("a")
    assert sessions.get_conversation("a") is first
    monkeypatch.setattr(conversation, "MAX_IDLE_SECONDS", 0)
    assert sessions.get_conversation("a") is not first


def test_a_long_conversation_is_truncated_with_a_notice(page):
    client = create_client(page)
    for letter in "wxyz":
        shown = send_message(client, letter * 70)
    assert len(shown) == 8
    assert page.chat.labels.out_of_context in shown[1]
    assert ("w" * 70 not in page.prompts[-1], "z" * 70 in page.prompts[-1]) == (True, True)


def test_a_full_queue_shows_the_busy_notice(page, engine, gate):
    for _ in range(MAX_QUEUED_REPLIES):
        engine.submit([5], Sampling(max_tokens=1))
    assert get_refusal(create_client(page), "1") == page.chat.labels.busy


def test_gradio_still_has_the_polling_intervals_that_the_page_lengthens():
    assert {"sleep_when_free", "progress_update_sleep_when_free"} <= vars(gr.Blocks()._queue).keys()


def test_nothing_is_logged(page, capfd, caplog):
    send_message(create_client(page), "my secret")
    assert "secret" not in "".join(capfd.readouterr()) + caplog.text
    config = httpx2.get(page.url + "config").json()
    assert (config["analytics_enabled"], config["run_history"]) == (False, False)
    assert page.url.startswith("http://127.0.0.1:")


def test_an_invalid_model_or_option_is_a_one_line_error(cli, chat_model, chat_gguf, tmp_path):
    (tmp_path / "cut.gguf").write_bytes((chat_gguf / "by-heart-F16.gguf").read_bytes()[:50_000])
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        for arguments, cause in {
            (tmp_path / "gone.gguf",): "no such file",
            (tmp_path / "cut.gguf",): "may be incomplete",
            (chat_model / "config.json",): "is not a GGUF file",
            (chat_model,): "make one with 'tiwizi gguf",
            (chat_gguf, "--quant", "Q4_K_M"): "only F16, Q8_0",
            (chat_gguf, "--port", occupied.getsockname()[1]): "choose another --port",
        }.items():
            outcome = cli("chat", *arguments)
            assert (outcome.code, outcome.err.count("\n"), cause in outcome.err) == (1, 1, True), outcome.err
    outcome = cli("chat", chat_gguf, "--context", "0")
    assert (outcome.code, "--context" in outcome.err) == (2, True)
