import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import polars as pl
import pytest

from tests.support.corpora import KABYLE, BuiltCorpus, write_source
from tests.support.legacy_pdf import COMMON_KEY, STORY, Face, write_page
from tiwizi.dataset_builders.pdf import books
from tiwizi.release import read_manifest
from tiwizi.textfiles import read_lines


@pytest.fixture(autouse=True)
def _create_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("\n".join([*KABYLE[:3], KABYLE[0].lower(), "1998"]), encoding="utf-8")
    write_source(tmp_path / "b", KABYLE[3:])
    Path("recipe.yaml").write_text(
        "lang: kab\nidentifier: none\nsources:\n"
        "  - {name: tales, location: a.txt, licence: cc0-1.0}\n"
        "  - {name: voice, location: absent.tsv, optional: true}\n"
        "  - {name: lost, location: lost.txt, licence: mit}\n"
    )


def load_corpus():
    return BuiltCorpus(Path("out"), read_manifest(Path("out")))


def test_paths_are_built_and_the_summary_explains_an_unknown_license(cli):
    outcome = cli("build", "a.txt", "b.jsonl", "--lang", "kab", "--out", "out")
    assert outcome.code == 0
    assert "5 rows kept of 7" in outcome.out
    assert "never published" in outcome.out and "--license" in outcome.out
    assert load_corpus().manifest.withheld_rows == 5


def test_files_with_equal_names_are_distinct_sources(cli, tmp_path):
    write_source(tmp_path / "more" / "b", KABYLE[:1])
    assert (
        cli(
            "build", "b.jsonl", "more/b.jsonl", "--lang", "kab", "--license", "CC BY 4.0", "--out", "out"
        ).code
        == 0
    )
    assert set(load_corpus().read_rows().select("source", "licence").rows()) == {
        ("b.jsonl", "cc-by-4.0"),
        ("b.jsonl-2", "cc-by-4.0"),
    }


def test_a_failing_source_stops_the_build_by_name_unless_it_is_skipped(cli):
    failed = cli("build", "recipe.yaml", "--out", "out")
    assert failed.code == 1
    assert "lost.txt: no such file" in failed.err and "--skip lost" in failed.err
    assert not Path("out").exists()
    assert (
        cli("build", "recipe.yaml", "--skip", "lost", "--source", "voice=b.jsonl", "--out", "out").code == 0
    )
    assert [(item.name, item.rows) for item in load_corpus().manifest.inputs] == [("tales", 3), ("voice", 2)]
    assert "left out: lost" in load_corpus().card


@pytest.mark.parametrize(
    ("arguments", "cause", "exit_code"),
    [
        ("missing.txt --lang kab --out out", "missing.txt: no such file", 1),
        ("a.txt --out out", "--lang", 2),
        ("a.txt --lang kab", "--out", 2),
        ("kabyl --out out", "did you mean 'kabyle'", 2),
        ("b.jsonl --lang kab --column body --out out", "body", 1),
        ("a.txt --lang kab --license cc-by-40 --out out", "did you mean 'cc-by-4.0'", 2),
        ("a.txt --lang kab --validation 5 --out out", "splits.validation", 2),
        ("a.txt --lang kab --previous b.jsonl --out out", "b.jsonl", 1),
        ("a.txt --lang kab --executor slurm --out out", "partition", 2),
        ("a.txt --lang kab --out .", "not a Tiwizi release", 1),
        ("recipe.yaml --skip tale --out out", "did you mean 'tales'", 2),
        ("recipe.yaml --skip tales --skip lost --out out", "nothing to build", 1),
        ("recipe.yaml --source voise=b.jsonl --out out", "did you mean 'voice'", 2),
        ("recipe.yaml --license mit --out out", "put it on each source", 2),
    ],
)
def test_invalid_input_gives_a_one_line_error(cli, arguments, cause, exit_code):
    outcome = cli("build", *arguments.split())
    assert outcome.code == exit_code
    assert cause in outcome.err.splitlines()[-1]
    assert outcome.out == ""


def test_audit_shows_rejected_and_borderline_rows_and_writes_nothing(cli, tmp_path):
    Path("c.jsonl").write_text('{"text": "Azul <b>\\u0263er</b>"}\n{"text": "Ih."}\n\x1b[31m{\n')
    before = set(tmp_path.iterdir())
    report = cli("build", "a.txt", "c.jsonl", "--lang", "kab", "--identifier", "none", "--audit").out
    assert f"  drop  {KABYLE[0].lower()}  [a.txt:4]\n    100% similar to  {KABYLE[0]}  [a.txt:1]" in report
    assert "markup: 1 rejected\n  drop  Azul <b>ɣer</b>  [c.jsonl:1]" in report
    assert "too_short: 0 rejected\n  keep  Ih.  [c.jsonl:2]" in report
    assert "\\x1b[31m" in report and "\x1b" not in report
    assert set(tmp_path.iterdir()) == before


def test_a_build_imports_no_heavy_library():
    heavy = {"torch", "datasets", "pandas", "pyarrow", "matplotlib", "huggingface_hub", "datatrove", "scipy"}
    program = f"import sys, tiwizi.cli; tiwizi.cli.main(); sys.exit({heavy} & set(sys.modules) or 0)"
    command = [sys.executable, "-c", program, "build", "a.txt", "--lang", "kab", "--out", "out"]
    assert subprocess.run(command, capture_output=True, text=True).stderr == ""


def test_corpus_kab_and_the_books_make_a_clean_corpus(cli, data):
    books, tests = data / "kab/books", data / "kab/parallel/tatoeba_challenge/eng-kab.kab"
    options = ["--lang", "kab", "--license", "cc-by-sa-4.0", "--evaluation-set", tests, "--out", "out"]
    assert cli("build", data / "kab/corpus-kab.tar.xz", books, *options).code == 0
    rows, counts = load_corpus().read_rows(), load_corpus().manifest.counts
    assert rows["text"].n_unique() == rows["id"].n_unique() == rows.height > 300_000
    assert counts["rows_in"] == counts["kept"] + load_corpus().rejected.height > 767_000
    assert not rows["text"].str.contains(r"[a-z][εγԑɤΣΓ]|[εγԑɤΣΓ][a-z]").any()
    assert not rows["text"].is_in(read_lines(tests)).any()
    assert (
        rows.filter(source="books").group_by("document").agg(pl.col("split").n_unique())["split"].max() == 1
    )
    sentences = rows.filter(pl.col("source") != "books")["split"]
    assert [(sentences == split).mean() for split in ("validation", "test")] == pytest.approx(
        [0.02] * 2, rel=0.1
    )


def test_font_keys_and_workers_reach_the_decoder(cli, monkeypatch):
    write_page(STORY, Face(COMMON_KEY, name="Amazigh")).save(Path("book.pdf"))
    Path("key.yaml").write_text("fonts: {Amazigh: {$: x}}", encoding="utf-8")
    Path("shelf.yaml").write_text("{lang: kab, identifier: none, sources: [book.pdf]}", encoding="utf-8")
    monkeypatch.setattr(books, "decode_books", decode_books := Mock(wraps=books.decode_books))
    assert cli("build", "shelf.yaml", "--font-keys", "key.yaml", "--workers", "3", "--out", "out").code == 0
    assert load_corpus().get_texts() == sorted(text.replace("ɣ", "x") for text in STORY)
    assert set(load_corpus().read_rows()["page"]) == {1}
    assert decode_books.call_args.kwargs["workers"] == 3
