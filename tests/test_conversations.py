import json

import polars as pl
import pytest

from tiwizi.chat_format import find_conversation_error
from tiwizi.conversations import CONVERSATION_DTYPE, open_conversations, read_record_file
from tiwizi.errors import TiwiziError

USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in [("user", "q"), ("assistant", "a"), ("assistant", "b")]
)
SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]


@pytest.fixture
def read_rows(tmp_path):
    def read(*records, **options):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return open_conversations(path, **options).splits["train"].collect()

    return read


def get_contents(rows, column="messages"):
    return [chat and [message["content"] for message in chat] for chat in rows[column].to_list()]


def test_every_layout_gives_the_same_conversation_even_in_one_file(read_rows):
    rows = read_rows(
        {"messages": [USER, GOOD]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}]}, GOOD]},
        {"Conversations": SHAREGPT},
        {"conversation": json.dumps(SHAREGPT)},
        SHAREGPT,
        ["q", "a"],
        {"instruction": "q", "input": None, "output": "a"},
        {"prompt": "q", "completion": "a"},
        {"prompt": [USER], "completion": [GOOD]},
        {"instruction": "q", "instances": [{"input": "", "output": "a"}, {"output": "a"}]},
    )
    expected = [message | {"weight": 1, "reasoning_content": None} for message in (USER, GOOD)]
    assert rows["messages"].to_list() == [expected] * 11
    assert rows["rejected"].is_null().all()


def test_every_pair_layout_gives_the_same_pair(read_rows):
    rows = read_rows(
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": "q", "messages": [USER, GOOD], "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "b"}},
        {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
    )
    for column, expected in {"messages": "qa", "prompt": "q", "chosen": "a", "rejected": "b"}.items():
        assert get_contents(rows, column) == [list(expected)] * 6


def test_weight_system_prompt_and_reasoning_are_carried(read_rows):
    turns = [USER, BAD | {"weight": 0}, USER, GOOD | {"weight": 1.0, "reasoning_content": "r"}]
    [messages] = read_rows({"system_prompt": "s", "messages": turns})["messages"].to_list()
    assert [tuple(message.values())[1:] for message in messages[::2]] == [
        ("s", 1, None),
        ("b", 0, None),
        ("a", 1, "r"),
    ]
    assert find_conversation_error(messages[:3]) == "every answer has weight 0"


def test_unreadable_records_are_rows_with_a_problem(read_rows):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    rows = read_rows(
        {"messages": [image, GOOD]},
        {"messages": [USER, GOOD | {"weight": 0.5}]},
        {"chosen": [USER, GOOD], "rejected": [USER | {"content": "other"}, BAD]},
        7,
        {"prompt": "q\ud83d", "output": "a"},
    )
    assert (rows["problem"].count(), rows["messages"].count()) == (4, 1)


def test_a_column_mapping_overrides_recognized_columns(tmp_path):
    (path := tmp_path / "rows.csv").write_text("Soal,question,answer\nq,a,ignored\n")
    rows = open_conversations(path, columns={"instruction": "Soal", "output": "question"}).splits["train"]
    assert get_contents(rows.collect()) == [["q", "a"]]
    with pytest.raises(TiwiziError, match=r"no column 'sual'.*soal"):
        open_conversations(path, columns={"instruction": "sual"})


@pytest.mark.parametrize("extra", [{}, {"weight": 0}])
def test_a_dataset_directory_has_the_same_schema_on_the_lazy_path(hub, tmp_path, extra):
    records = [{"messages": [USER, GOOD | extra], "source": "s"}]
    (tmp_path / "set").mkdir()
    pl.DataFrame(records).write_parquet(tmp_path / "set/train.parquet")
    rows = open_conversations(tmp_path / "set").splits["train"].collect()
    assert rows.columns == ["messages", "prompt", "chosen", "rejected", "problem", "source"]
    assert rows.schema["messages"] == rows.schema["rejected"] == CONVERSATION_DTYPE
    assert rows["messages"][0][1]["weight"] == extra.get("weight", 1)


def test_the_size_limit_of_a_json_value_does_not_apply_to_json_lines(tmp_path, monkeypatch):
    monkeypatch.setattr("tiwizi.textfiles.MAX_UNSTREAMED_BYTES", 100)
    monkeypatch.setattr("tiwizi.textfiles.BLOCK_CHARACTERS", 64)
    lines = [json.dumps({"instruction": f"Say {number}.", "output": "No."}) for number in range(9)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join([*lines, "", "{broken", lines[0]]))
    file = read_record_file(path)
    assert [line for line, _ in file.records] == [*range(1, 10), 12]
    assert [line for line, *_ in file.unreadable] == [11]
