"""Decisions from the page survive a rebuild of generated data, and publish no withheld row."""

import json

import polars as pl
import pytest

from tests.support.instructions import create_model_handler, generate_persian
from tests.support.llm import LlmServer
from tiwizi import CorpusRecipe, SynthRecipe, build, synth
from tiwizi.decisions import get_decisions_path
from tiwizi.review.page import Review

pytestmark = pytest.mark.usefixtures("toy_encoder")


def edit_and_rebuild(out, **keys):
    """Drop the first row of a `synth` release and edit the others. Return the rows before and after."""
    with LlmServer(create_model_handler()) as server:
        recipe = SynthRecipe(lang="fa", judge="judge", base_url=server.url, **keys)
        synth(recipe, out)
        review = Review(out)
        before = review.table.rows.filter(pl.col("reason").is_null())
        review.decide_row(before["index"][0], "drop")
        for row in before[1:].to_dicts():
            texts = [message["content"] for message in row["messages"]]
            review.decide_row(row["index"], "edit", (*texts[:-1], f"{generate_persian(row['id'])} درست"))
        assert synth(recipe, out).details.review.unmatched == 0
    after = Review(out).table.rows.filter(pl.col("reason").is_null())
    assert sorted(after["original"]) == sorted(before["id"][1:])
    return before[1:].sort("id"), after.sort("original")


def test_preference_pairs_are_edited_by_their_chosen_answer(tmp_path):
    _, after = edit_and_rebuild(tmp_path / "set", models=["a", "b"], answers=2, rows=4, tasks=["question"])
    assert after["text"].str.ends_with("درست").all()


def test_a_row_from_a_private_passage_stays_withheld_and_out_of_the_shared_file(tmp_path):
    sources = []
    for name in ("open", "diary"):
        records = [{"text": f"{generate_persian(f'{name} {index}', 70)}."} for index in range(6)]
        (path := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        sources.append({"location": path, "licence": "mit", "private": name == "diary"})
    build(CorpusRecipe(lang="fa", sources=sources), tmp_path / "corpus")
    keys = {"corpus": tmp_path / "corpus", "withheld_passages": True}
    before, after = edit_and_rebuild(tmp_path / "set", models=["a"], rows=8, **keys)
    assert set(before["is_withheld"]) == {True, False}
    assert after["is_withheld"].equals(before["is_withheld"])
    shared = get_decisions_path(tmp_path / "set").read_text(encoding="utf-8")
    assert [row_id in shared for row_id in before["id"]] == (~before["is_withheld"]).to_list()
