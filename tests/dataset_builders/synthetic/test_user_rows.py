"""`curate` keeps the rows that an assistant needs, with their meaning and their metadata."""

import json
import random

import polars as pl
import pytest

from tests.support.instructions import (
    WORDS,
    build_scores,
    create_model_handler,
    generate_persian,
    read_rejected_rows,
    read_released_rows,
)
from tests.support.llm import LlmServer
from tiwizi import CurateRecipe, SynthRecipe, TiwiziError, curate, synth
from tiwizi.dataset_builders.synthetic.decontamination import ContainmentIndex
from tiwizi.dataset_builders.synthetic.heuristic_filters import HeuristicFilters
from tiwizi.dataset_builders.synthetic.prompts import load_prompts
from tiwizi.dataset_builders.synthetic.rows import Row
from tiwizi.profiles import load_profile

pytestmark = pytest.mark.usefixtures("toy_encoder")
PROFILE = load_profile("fa")
ENGLISH = ("How do bees find their way home?", "They use the position of the sun and remember the landmarks.")


def apply_checks(rows, **keys):
    HeuristicFilters(CurateRecipe(lang="fa", sources=["rows"], **keys), PROFILE, load_prompts(PROFILE)).apply(
        rows
    )
    return [row.rejection for row in rows]


@pytest.fixture
def run_curate(tmp_path):
    def run(records, **keys):
        (tmp_path / "rows.json").write_text(json.dumps(records))
        recipe = CurateRecipe(lang="fa", sources=[tmp_path / "rows.json"], licence="mit", **keys)
        return curate(recipe, tmp_path / "set")

    return run


def test_intended_rows_pass_unchanged():
    turns = [
        ("قفل خانهٔ دیگری را چطور باز کنم؟", "متأسفم، نمی‌توانم به این درخواست پاسخ بدهم."),
        ("اسمت چیست؟", "به عنوان یک هوش مصنوعی نامی ندارم."),
        ("دو و دو چند می‌شود؟", "<think>I should add the two numbers and answer in Persian.</think>چهار"),
        ("یک پیام تبریک انگلیسی بنویس", "Happy birthday, and I hope that you have a wonderful year."),
        ("نام شهر را در یک شیء بده", '{"city": "the old town of Yazd", "note": "it is in the desert"}'),
        (
            "تابع جمع را بنویس",
            "def add(first, second):\n    total = first + second\n    return total if total else None",
        ),
        ("سه نقاش نام ببر", "کلود مونه، ونسان ونگوگ، پل گوگن"),
        ("با یک شکلک جواب بده", "👍"),
        ("همین را تکرار کن", "همین را تکرار کن"),
        ("ye ketab moarefi kon lotfan", "کتاب کلیدر را بخوانید که داستانی بلند و خواندنی است."),
        ("کدام درست است؟", "«کتاب‌ها» درست است و «کتاب ها» نه."),
        ("کدام درست است؟", "بنویسید می‌رویم و ننویسید می رویم"),
        ("غلط این جمله را بگو که ما می رویم", "باید نیم‌فاصله بیاید."),
        ("این را بشمار: ما می رويم", "سه واژه"),
        ("یک بیت دربارهٔ باده بگو", "می خوردن و مستی کار ماست"),
    ]
    rows = [Row(user, output=answer) for user, answer in turns]
    assert apply_checks(rows) == [None] * len(rows)
    assert [row.turns[0] for row in rows] == turns


def test_other_text_is_normalized_and_counted(run_curate, tmp_path):
    record = {"instruction": "اين را خلاصه كن", "input": "ما می رويم", "output": "آن ها می روند"}
    assert (
        run_curate(
            [record, {"instruction": generate_persian(1), "output": generate_persian(2)}]
        ).details.normalized_rows
        == 1
    )
    [messages] = read_released_rows(tmp_path / "set").filter(origin="line 1")["messages"].to_list()
    assert [message["content"] for message in messages] == ["این را خلاصه کن\n\nما می رويم", "آن‌ها می‌روند"]
    assert run_curate([record], normalize=False).details.normalized_rows == 0


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ["wrong language"] * 2),
        ({"other_languages": ["en"]}, [None] * 2),
        ({"skip_checks": ["wrong_language"]}, [None] * 2),
    ],
)
def test_another_language_must_be_allowed(keys, expected):
    assert (
        apply_checks(
            [Row(ENGLISH[0], output=ENGLISH[1]), Row(generate_persian(1), output=ENGLISH[1])], **keys
        )
        == expected
    )


def test_a_language_that_cannot_be_identified_is_an_error():
    with pytest.raises(TiwiziError, match="skip-checks wrong_language"):
        apply_checks([], other_languages=["ja"])


def test_without_deduplication_copies_stay_in_one_split_and_nothing_is_encoded(
    run_curate, tmp_path, toy_encoder
):
    run_curate(
        [
            {"instruction": generate_persian(index // 2), "output": generate_persian(index)}
            for index in range(60)
        ],
        skip_checks=["duplicate"],
    )
    rows = read_released_rows(tmp_path / "set").with_columns(
        prompt=pl.col("messages").list.first().struct.field("content")
    )
    assert (rows.height, rows.n_unique(["prompt", "split"]), toy_encoder) == (60, 30, [])


def test_weights_and_reasoning_are_released(run_curate, tmp_path):
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": generate_persian(index)} for index in range(4)
    ]
    messages[1]["weight"], messages[3]["reasoning_content"] = 0, "Write to dihya@gmail.com"
    run_curate(
        [
            {"system_prompt": generate_persian(9), "messages": messages},
            {"instruction": generate_persian(5), "output": generate_persian(6)},
        ]
    )
    first, second = read_released_rows(tmp_path / "set").sort("origin")["messages"].to_list()
    assert [message["weight"] for message in first + second] == [1, 1, 0, 1, 1, 1, 1]
    assert (first[0]["role"], first[-1]["reasoning_content"]) == ("system", "Write to [email]")
    assert len(json.loads((tmp_path / "set/alpaca/train.json").read_bytes())) == 1


def test_a_column_mapping_reads_any_table(cli, tmp_path):
    (tmp_path / "rows.csv").write_text(
        f"soal,javab\n{generate_persian(1)},{generate_persian(2)}\n", encoding="utf-8"
    )
    flags = ["--column", "instruction=soal", "--column", "output=javab", "--lang", "fa"]
    assert cli("curate", tmp_path / "rows.csv", *flags, "--out", tmp_path / "set").code == 0
    assert read_released_rows(tmp_path / "set")["messages"][0][1]["content"] == generate_persian(2)


def test_pairs_keep_their_layout_through_a_second_curation(run_curate, tmp_path):
    records = [
        {"prompt": generate_persian(0), "chosen": generate_persian(1), "rejected": text}
        for text in (generate_persian(2), generate_persian(3), generate_persian(3), generate_persian(1))
    ]
    assert run_curate(records).metadata["tags"] == ["instructions", "dpo"]
    assert [row["reason"] for row in read_rejected_rows(tmp_path / "set")] == [
        "duplicate",
        "no distinct rejected answer",
    ]
    curate(CurateRecipe(lang="fa", sources=[tmp_path / "set"]), tmp_path / "again")
    first, second = (
        read_released_rows(tmp_path / name).select("id", "prompt", "chosen", "rejected")
        for name in ("set", "again")
    )
    assert (first.height, first.equals(second)) == (2, True)


@pytest.mark.parametrize("judge", [None, "judge"])
def test_curating_a_release_keeps_its_scores_metadata_and_tag(tmp_path, judge):
    with LlmServer(create_model_handler(judge=lambda _: build_scores(4))) as server:
        synth(
            SynthRecipe(lang="fa", models=["a"], judge="judge", rows=30, base_url=server.url),
            tmp_path / "set",
        )
        server.bodies.clear()
        recipe = CurateRecipe(lang="fa", sources=[tmp_path / "set"], judge=judge, base_url=server.url)
        manifest = curate(recipe, tmp_path / "again")
    first, second = (
        read_released_rows(tmp_path / name).drop("source", "origin", "split").sort("id")
        for name in ("set", "again")
    )
    assert (first.equals(second), server.bodies) == (True, [])
    assert ("synthetic" in manifest.metadata["tags"], manifest.details.judge) == (True, "judge")


def test_test_questions_are_found_with_options_and_in_any_turn():
    sampler = random.Random(0)
    questions = [" ".join(sampler.sample(WORDS, sampler.randint(3, 15))) + "؟" for _ in range(120)]
    index = ContainmentIndex([Row(question) for question in questions[:60]])
    templates = ["{}\nالف) یک\nب) دو", "به این پاسخ بده: {} ۱) یک ۲) دو", "{} گزینه‌ها یک و دو است"]
    texts = [templates[number % 3].format(text.replace("ی", "ي")) for number, text in enumerate(questions)]
    rows = [Row(text, output="یک") for text in texts] + [
        Row("سلام", "", "سلام", [(text, "یک")]) for text in texts
    ]
    index.apply(rows)
    assert [bool(row.rejection) for row in rows] == ([True] * 60 + [False] * 60) * 2


@pytest.mark.parametrize("reference_count", [5, 80])
def test_the_template_of_a_test_set_is_no_match(reference_count):
    template = generate_persian("template", 60)
    references = [Row(template, generate_persian(index, 5)) for index in range(reference_count)]
    rows = [Row(template, generate_persian("new", 5), "یک"), Row(template, generate_persian(3, 5), "یک")]
    ContainmentIndex(references).apply(rows)
    assert [row.rejection for row in rows] == [None, "in another set"]
