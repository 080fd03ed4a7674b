"""A chain applies the decisions that were saved after its last run."""

import polars as pl

from tests.support.tiny_model import generate_sentences
from tiwizi import run
from tiwizi.decisions import RowDecision, save_decision

CHAIN = (
    "{lang: kab, stages: [{name: corpus, run: build, with: {sources: [{location: a.txt, licence: mit}]}}]}"
)


def test_a_new_decision_repeats_the_stage_once(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(generate_sentences(30)), encoding="utf-8")
    (tmp_path / "chain.yaml").write_text(CHAIN, encoding="utf-8")

    def run_build():
        stage = run(tmp_path / "chain.yaml", tmp_path / "out")["corpus"]
        return stage.skipped, dict(
            pl.read_parquet(stage.folder / "data/default/*").select("id", "text").rows()
        )

    _, rows = run_build()
    row_id, text = rows.popitem()
    save_decision(tmp_path / "out/corpus", RowDecision(action="drop", row=row_id, texts=[text]))

    assert run_build() == (False, rows)
    assert run_build() == (True, rows)
