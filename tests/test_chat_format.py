import json

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tiwizi.chat_format import find_conversation_error, iterate_records, normalize_messages, parse_message
from tiwizi.dataset_builders.synthetic.loading import parse_record

ANSWER = {"role": "assistant", "content": "three"}
TEXT_PARTS = [{"type": "text", "text": text} for text in ("one", "", "two")]


def read_as_sft(frame):
    return normalize_messages(frame.lazy()).collect()["messages"].to_list()[0]


def make_json_frame(messages):
    """Store `messages` as `datasets` stores objects whose types vary."""
    dtype = pl.Extension("arrow.json", pl.String)
    return pl.DataFrame({"messages": pl.Series(list(map(json.dumps, messages))).ext.to(dtype).implode()})


@pytest.mark.parametrize(
    "frame",
    [
        make_json_frame([{"role": "user", "content": TEXT_PARTS}, ANSWER]),
        pl.DataFrame({"messages": [[{"role": " Human", "content": "one\ntwo"}, ANSWER]]}),
        pl.DataFrame(
            {"messages": [[{"from": "human", "value": "one\ntwo"}, {"from": "gpt", "value": "three"}]]}
        ),
    ],
    ids=["text parts", "role alias", "ShareGPT"],
)
def test_sft_and_curate_read_the_same_messages(frame):
    expected = [{"role": "user", "content": "one\ntwo"}, ANSWER]
    assert read_as_sft(frame) == expected
    assert parse_record(next(iterate_records(frame))).messages == expected


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": [*TEXT_PARTS, {"type": "image_url", "image_url": {"url": "a.png"}}]},
        {"role": "user", "content": "one", "function_call": {"name": "search"}},
        {"content": "one"},
        "one",
    ],
)
def test_sft_and_curate_reject_the_same_messages(message):
    frame = make_json_frame([message, ANSWER])
    assert find_conversation_error(read_as_sft(frame))
    assert parse_record(next(iterate_records(frame))).rejection == "unreadable"


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from(["user", " GPT ", "Developer", "tool", "", None]), st.sampled_from(["", " a", "0", None])
)
def test_the_lazy_path_matches_parse_message(role, content):
    message = {"role": role, "content": content}
    assert read_as_sft(pl.DataFrame({"messages": [[ANSWER, message]]})) == [ANSWER, parse_message(message)]
