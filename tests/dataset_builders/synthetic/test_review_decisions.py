import json

import polars as pl
import pytest

from tests.support.decisions import save_row_decision
from tests.support.instructions import (
    build_scores,
    create_model_handler,
    generate_persian,
    read_rejected_rows,
    read_released_rows,
)
from tests.support.llm import LlmServer
from tiwizi.dataset_builders.synthetic.curate import curate
from tiwizi.dataset_builders.synthetic.recipes import CurateRecipe
from tiwizi.release import read_manifest

pytestmark = pytest.mark.usefixtures("toy_encoder")


def get_texts(row):
    return [message["content"] for message in row["messages"]]


def test_curate_applies_decisions_and_withheld_rows_stay_local(tmp_path):
    out, sources = tmp_path / "set", []
    terms = {"open": {"licence": "cc0-1.0"}, "secret": {"licence": "cc0-1.0", "private": True}, "unknown": {}}
    for name, keys in terms.items():
        answers = [
            generate_persian(name),
            generate_persian(name * 2),
            f"This answer of {name} is written in plain English.",
        ]
        records = [{"instruction": generate_persian(answer + "?"), "output": answer} for answer in answers]
        (tmp_path / f"{name}.json").write_text(json.dumps(records))
        sources.append({"location": str(tmp_path / f"{name}.json"), **keys})
    recipe = CurateRecipe.model_validate({"lang": "fa", "sources": sources})
    curate(recipe, out)
    for row in read_rejected_rows(out):
        save_row_decision(out, "keep", row)
    for first, second in (group.to_dicts() for group in read_released_rows(out).partition_by("source")):
        save_row_decision(out, "drop", first)
        save_row_decision(
            out, "edit", second, [get_texts(second)[0], f"{generate_persian(second['id'])} ali@mail.ir"]
        )
    for _ in range(2):
        review = curate(recipe, out).details.review
        assert (review.kept, review.dropped, review.edited, review.unmatched) == (3, 3, 3, 0)
        assert [row["reason"] for row in read_rejected_rows(out)] == ["dropped in review"] * 3
        assert sum(get_texts(row)[1].endswith("[email]") for row in read_released_rows(out).to_dicts()) == 3
        assert pl.read_parquet(out / "data/default")["source"].to_list() == ["open.json"] * 2


def test_synth_applies_decisions_without_new_requests(cli, tmp_path):
    out, scores = tmp_path / "set", iter([1, *[5] * 20])
    with LlmServer(create_model_handler(judge=lambda _: build_scores(next(scores)))) as server:
        command = ["synth", "--lang", "fa", "--base-url", server.url, "--rows", 4, "--out", out]
        command += ["--model", "a", "--judge", "judge"]
        assert cli(*command).code == 0
        dropped, edited, *others = read_released_rows(out).to_dicts()
        (low_scored,) = read_rejected_rows(out)
        edited_texts = [*get_texts(edited)[:-1], generate_persian("corrected")]
        save_row_decision(out, "drop", dropped)
        save_row_decision(out, "edit", edited, edited_texts, sampled=True)
        save_row_decision(out, "keep", low_scored)
        request_count = len(server.bodies)
        assert cli(*command).code == 0
        assert len(server.bodies) == request_count
    expected = [edited_texts, *map(get_texts, [low_scored, *others])]
    assert sorted(map(get_texts, read_released_rows(out).to_dicts())) == sorted(expected)
    assert read_manifest(out).details.review.unmatched == 0
    assert "random sample of 1 kept rows" in (out / "README.md").read_text(encoding="utf-8")
