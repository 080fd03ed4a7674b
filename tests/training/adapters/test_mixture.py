"""The data of `sft`: layouts, turn weights, and mixtures with weights and replay."""

import json
from collections import Counter

import pytest

from tests.support.bases import ENGLISH, build_chat, create_base_tokenizer
from tests.support.tiny_model import generate_sentences
from tests.support.tuning import QUICK, run_sft, write_records
from tiwizi import SftRecipe, sft
from tiwizi.errors import TiwiziError
from tiwizi.training.adapters import tuning
from tiwizi.training.adapters.mixture import open_conversation_datasets
from tiwizi.training.core.decoder import IGNORE_INDEX

QUESTIONS = [f"{index} {sentence}" for index, sentence in enumerate(generate_sentences(40))]
LAYOUTS = {
    "messages": lambda question: {"messages": build_chat(question, "Ih.")},
    "sharegpt": lambda question: {
        "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "Ih."}]
    },
    "alpaca": lambda question: {"instruction": question, "input": "", "output": "Ih."},
    "pairs": lambda question: {"prompt": question, "chosen": "Ih.", "rejected": "Ala."},
}


@pytest.fixture
def prepare(base, monkeypatch, tmp_path):
    """Run `sft` on every row as far as training, and return its `TrainingData`."""
    monkeypatch.setattr(tuning, "train_and_release", lambda *arguments: arguments[-1])
    keys = QUICK | {"model_name_or_path": base, "max_steps": -1}
    return lambda **overrides: sft(SftRecipe(**keys | overrides), tmp_path / "out")


def decode_targets(examples):
    tokenizer = create_base_tokenizer()
    return [tokenizer.decode(targets[targets != IGNORE_INDEX]) for _, targets in examples]


def write_answers(path, answer, questions=QUESTIONS):
    return write_records(path, [{"messages": build_chat(question, answer)} for question in questions])


def test_every_layout_of_a_file_gives_the_same_examples(prepare, tmp_path):
    paths = [write_records(tmp_path / f"{name}.jsonl", map(LAYOUTS[name], QUESTIONS)) for name in LAYOUTS]
    (tmp_path / "table.csv").write_text("q,a\n" + "".join(f'"{question}",Ih.\n' for question in QUESTIONS))
    results = [prepare(dataset_name=path) for path in paths]
    results.append(prepare(dataset_name=tmp_path / "table.csv", columns={"instruction": "q", "output": "a"}))

    assert len({str(result.train) for result in results}) == 1
    assert decode_targets(results[0].train) == ["Ih.<|im_end|>"] * 38


def test_a_hub_dataset_is_read_from_the_splits_that_are_named(hub, prepare):
    files = {
        f"data/{split}-00000-of-00001.jsonl": "\n".join(json.dumps(LAYOUTS["sharegpt"](row)) for row in rows)
        for split, rows in (("train_sft", QUESTIONS[:30]), ("test_sft", QUESTIONS[29:]))
    }
    hub.add("dataset", "maker/chats", files)
    splits = {"dataset_train_split": "train_sft", "dataset_test_split": "test_sft"}

    data = prepare(dataset_name="maker/chats", validation_tokens=10_000, **splits)

    assert (len(data.train), len(data.validation)) == (29, 11)
    with pytest.raises(TiwiziError, match=r"no 'train' split; .*train_sft"):
        prepare(dataset_name="maker/chats")


def test_a_turn_of_weight_zero_is_read_but_not_trained_on(prepare, tmp_path):
    rows = [build_chat(question, "Ala.", "Acu?", "Ih.") for question in QUESTIONS]
    for row in rows:
        row[1]["weight"] = 0
    rows[0][3]["weight"] = 0
    path = write_records(tmp_path / "rows.jsonl", [{"messages": row} for row in rows])
    path.write_text(path.read_text() + "{broken\n")

    data = prepare(dataset_name=path)

    assert set(decode_targets(data.train)) == {"Ih.<|im_end|>"}
    assert "Ala." in create_base_tokenizer().decode(data.train[0].inputs)
    assert data.details["chats"]["dropped: every answer has weight 0"] == 1
    assert sum(data.details["chats"].values()) == 39
    assert "Acu?" in decode_targets(prepare(dataset_name=path, assistant_only_loss=False).train)[0]


def test_weights_repeat_and_subsample_even_in_a_short_run(prepare, tmp_path):
    datasets = [
        write_answers(tmp_path / "a.jsonl", "A."),
        {"dataset_name": write_answers(tmp_path / "b.jsonl", "B.", QUESTIONS[:10]), "weight": 3.8},
        {"dataset_name": write_answers(tmp_path / "c.jsonl", "C."), "weight": 0.5},
    ]
    epoch, short_run = prepare(datasets=datasets), prepare(datasets=datasets, max_steps=5)

    assert Counter(text[0] for text in decode_targets(epoch.train)) == {"A": 38, "B": 38, "C": 19}
    assert len({inputs.tobytes() for inputs, _ in epoch.train}) == 38 + 10 + 19
    assert Counter(text[0] for text in decode_targets(short_run.train[:10])) == {"A": 4, "B": 4, "C": 2}


def test_no_dataset_trains_on_the_validation_rows_of_another(base, tmp_path):
    paths = [
        write_answers(tmp_path / "a.jsonl", "A."),
        write_answers(tmp_path / "b.jsonl", "A.", QUESTIONS[::-1]),
    ]
    datasets = open_conversation_datasets(SftRecipe(model_name_or_path=base, datasets=paths))

    train, validation = (
        {str(row) for dataset in datasets for row in dataset.splits[split]["messages"].to_list()}
        for split in ("train", "validation")
    )
    assert (len(train), len(validation), train & validation) == (36, 4, set())


def test_a_mixture_with_replay_is_counted_on_the_card_and_takes_the_strictest_license(
    hub, base, chats, tmp_path
):
    lines = "\n".join(json.dumps(LAYOUTS["alpaca"](question)) for question in ENGLISH)
    hub.add(
        "dataset", "maker/english", {"train.jsonl": lines, "README.md": "---\nlicense: cc-by-nc-4.0\n---\n"}
    )
    (tmp_path / "prose.txt").write_text("\n".join(ENGLISH))
    replay = [
        {"dataset_name": "maker/english", "share": 0.3, "licence": "mit"},
        {"dataset_name": tmp_path / "prose.txt", "share": 0.2, "licence": "cc0"},
    ]
    extra = {"dataset_name": write_answers(tmp_path / "own.jsonl", "Ala."), "licence": "mit"}

    manifest = run_sft(
        base, chats, tmp_path / "out", datasets=[extra], replay=replay, max_steps=1, max_length=2048
    )

    fractions = {part["name"]: part["share"] for part in manifest.details["mixture"]}
    assert list(fractions) == ["chats", "own.jsonl", "maker/english", "prose.txt"]
    assert list(fractions.values())[2:] == pytest.approx([0.3, 0.2], abs=0.02)
    assert manifest.licence == "cc-by-nc-4.0"
    assert f"{fractions['prose.txt']:.1%} | 20.0%" in (tmp_path / "out" / "README.md").read_text()
    assert str(tmp_path) not in (tmp_path / "out" / "manifest.json").read_text()


def test_replayed_conversations_train_only_their_answers_and_text_keeps_its_end_token(
    prepare, chats, tmp_path
):
    (tmp_path / "prose.txt").write_text("Le pain.")
    paths = write_answers(tmp_path / "old.jsonl", "Yes."), tmp_path / "prose.txt"

    data = prepare(dataset_name=chats, replay=[{"dataset_name": path, "share": 0.1} for path in paths])

    assert set(decode_targets(data.train)) == {"Ih.<|im_end|>", "Yes.<|im_end|>", "Le pain.<|endoftext|>"}


def test_a_file_is_publishable_only_with_a_license(prepare, tmp_path):
    path = write_answers(tmp_path / "rows.jsonl", "Ih.")

    assert prepare(dataset_name=path, publishable_only=True, licence="mit").train
    with pytest.raises(TiwiziError, match="no row that may be published"):
        prepare(dataset_name=path, publishable_only=True)
