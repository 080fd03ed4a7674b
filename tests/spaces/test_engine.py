from concurrent.futures import wait

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chat_model import EXCHANGES, LONG_WORD, PERSIAN
from tiwizi.spaces.engine import (
    MAX_QUEUED_REPLIES,
    PREFILL_CHUNK_TOKENS,
    BusyError,
    Sampling,
    load_llama,
    make_token_decoder,
)
from tiwizi.spaces.metadata import METADATA_KEY, ModelMetadata
from tiwizi.spaces.prompts import Prompter, TooLongError

GREEDY = Sampling(temperature=0, repeat_penalty=1)


def submit_chat(engine, *texts, sampling=GREEDY, **options):
    return engine.submit(Prompter(engine.llama).encode_chat("", texts), sampling, **options)


def wait_for_reply(reply):
    return reply.future.result(60), reply.text


@pytest.mark.parametrize("question", ["Azul, amek tettiliḍ?", "سلام"])
def test_a_character_split_across_tokens_is_buffered(engine, gate, question):
    reply, seen = submit_chat(engine, question), []
    gate.wait_until_blocked()
    while reply.text != EXCHANGES[question]:
        gate.step()
        seen.append(reply.text)
        assert EXCHANGES[question].startswith(reply.text)
    assert len(set(seen)) < len(seen), "some token must have held only part of a letter"
    gate.open()
    assert wait_for_reply(reply) == ("finished", EXCHANGES[question])


def test_a_truncated_reply_omits_an_incomplete_character(engine):
    reply = submit_chat(
        engine, "Azul, amek tettiliḍ?", sampling=Sampling(0, 1, 1, max_tokens=len("Aql-i bxir, i") + 2)
    )
    assert wait_for_reply(reply) == ("length", "Aql-i bxir, i")


def test_a_token_of_over_32_bytes_is_decoded(engine):
    reply = submit_chat(engine, "long")
    assert (wait_for_reply(reply), reply.token_count, len(LONG_WORD.encode())) == (
        ("finished", LONG_WORD),
        1,
        34,
    )


def test_the_first_token_is_never_a_stop_token(engine):
    already_answered = Prompter(engine.llama).encode_chat("", ["1"]) + engine.llama.tokenize(
        EXCHANGES["1"].encode()
    )
    reply = engine.submit(already_answered, GREEDY)
    wait_for_reply(reply)
    assert reply.token_count > 0


def test_a_one_line_model_stops_at_the_line_break(engine):
    assert wait_for_reply(submit_chat(engine, "سلام", one_line=True)) == ("finished", PERSIAN.split("\n")[0])


def test_concurrent_replies_are_serialized_and_cancellable(engine, gate):
    first, second, third = (submit_chat(engine, question) for question in ("سلام", "1", "2"))
    gate.wait_until_blocked()
    gate.step(5)
    assert (first.token_count, second.started, third.started) == (5, False, False)
    first.stop()
    second.stop()
    gate.open()
    assert wait_for_reply(third) == ("finished", EXCHANGES["2"])
    assert (first.future.result(), first.token_count, second.started) == ("stopped", 6, False)


def test_prefill_can_be_stopped(engine, gate):
    reply = submit_chat(engine, "x" * 200)
    gate.wait_until_blocked()
    reply.stop()
    gate.open()
    assert (wait_for_reply(reply), gate.tokens_read) == (("stopped", ""), [PREFILL_CHUNK_TOKENS])


def test_the_queue_is_bounded_and_cancelling_frees_a_slot(engine, gate):
    replies = [submit_chat(engine, "1") for _ in range(MAX_QUEUED_REPLIES)]
    with pytest.raises(BusyError):
        submit_chat(engine, "1")
    replies.pop().stop()
    replies.append(submit_chat(engine, "1"))
    gate.open()
    assert not wait([reply.future for reply in replies], 60).not_done
    assert {reply.text for reply in replies} == {EXCHANGES["1"]}


def test_a_second_turn_reuses_the_kv_cache(engine, gate):
    gate.open()
    _, answer = wait_for_reply(submit_chat(engine, "1"))
    gate.tokens_read.clear()
    wait_for_reply(submit_chat(engine, "1", answer, "2", sampling=Sampling(max_tokens=1)))
    new = "<|im_end|>\n<|im_start|>user\n2<|im_end|>\n<|im_start|>assistant\n"
    assert gate.tokens_read == [len(engine.llama.tokenize(new.encode(), special=True))]


def test_a_reply_ends_where_the_context_does(engine):
    reply = engine.submit([5] * (engine.context - 1), GREEDY)
    wait_for_reply(reply)
    assert reply.token_count <= 1
    assert wait_for_reply(submit_chat(engine, "4")) == ("finished", EXCHANGES["4"])


@pytest.fixture(scope="module")
def llama(chat_gguf):
    return load_llama(chat_gguf / "by-heart-F16.gguf", 256, 1)


PIECES = st.sampled_from(
    ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<|im_", "end|>", "{{ 1 }}", "ḍ", "\n", ":"]
)


@settings(max_examples=50)
@given(st.lists(PIECES | st.text(max_size=3), max_size=6).map("".join))
def test_message_text_never_encodes_to_a_control_token(llama, text):
    prompter = Prompter(llama)
    tokens = prompter.encode_chat(f"s{text}", [text])
    assert [token for token in tokens if token in prompter.control_token_ids.values()] == [1, 2, 1, 2, 1]
    assert (
        b"".join(map(make_token_decoder(llama), tokens)).decode()
        == f"system\ns{text}\nuser\n{text}\nassistant\n"
    )


def test_a_long_history_loses_its_oldest_exchanges_and_keeps_the_system_prompt(llama):
    prompter, texts = Prompter(llama), [f"message {number}" for number in range(21)]
    tokens, dropped = prompter.truncate_history("Be brief.", texts, 150)
    assert 0 < dropped < 10
    assert tokens == prompter.encode_chat("Be brief.", texts[2 * dropped :])
    assert prompter.truncate_history("Be brief.", [*texts[2 * dropped :], "yes", "more"], 150)[1] == 0
    with pytest.raises(TooLongError):
        prompter.truncate_history("", ["x" * 150], 150)


def test_format_1_metadata_is_parsed_and_a_newer_format_is_rejected():
    assert ModelMetadata.from_metadata(
        {METADATA_KEY: '{"format": 1, "title": "T", "letters": "ɣ"}'}
    ) == ModelMetadata("T", letters="ɣ")
    assert ModelMetadata.from_metadata(
        {"general.name": "N", "tokenizer.chat_template": "x"}
    ) == ModelMetadata("N")
    with pytest.raises(ValueError, match="newer"):
        ModelMetadata.from_metadata({METADATA_KEY: '{"format": 2}'})
