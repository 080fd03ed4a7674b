"""The review page's queries and decisions, without a browser."""

import shutil

import polars as pl
import pytest

from tests.review.conftest import FRENCH, MARKUP
from tests.support.corpora import KABYLE, build_corpus, generate_texts, write_source
from tests.support.legacy_pdf import STORY
from tiwizi.decisions import Decisions, get_decisions_path, read_decisions
from tiwizi.errors import TiwiziError
from tiwizi.review.page import PAGE_SIZE, Review
from tiwizi.review.rows import Query


def search_rows(review, view="browse", **fields):
    matches = review.table.search(Query(view=view, **fields), read_decisions(review.directory))
    return review.table.rows[matches["index"]]


def find_index(review, text):
    return search_rows(review, search=text)["index"][0]


def test_rows_are_found_by_text_status_source_document_reason_and_score(build_release):
    review = Review(build_release().directory)
    for fields, expected in (
        ({"search": "γER TADDART", "status": "kept"}, [KABYLE[0], STORY[2]]),
        ({"search": "(1)"}, [MARKUP]),
        ({"reason": "duplicate"}, [KABYLE[0]]),
        ({"source": "sentences", "max_score": 0.1, "search": "sais"}, [FRENCH]),
        ({"document": "STORY", "min_score": 0.9, "status": "kept"}, STORY),
        ({"status": "reviewed"}, []),
    ):
        assert sorted(search_rows(review, **fields)["text"]) == sorted(expected)
    with pytest.raises(TiwiziError, match="duplicate cannot be changed"):
        review.decide_row(search_rows(review, reason="duplicate")["index"][0], "keep")


def test_an_edited_row_can_be_edited_dropped_and_restored_after_rebuilds(tmp_path):
    source, text = write_source(tmp_path / "source", KABYLE), KABYLE[0]
    corpus = build_corpus(tmp_path / "corpus", source)
    for action, edited, expected in (
        ("edit", ("Ddu  γer ssuq.",), "Ddu ɣer ssuq."),
        ("edit", ("Ddu ɣer lakul.",), "Ddu ɣer lakul."),
        ("keep", None, "Ddu ɣer lakul."),
        ("drop", None, None),
        ("reset", None, KABYLE[0]),
    ):
        review = Review(corpus.directory)
        review.decide_row(find_index(review, text), action, edited)
        corpus, text = build_corpus(corpus.directory, source), expected or KABYLE[0]
        assert corpus.get_texts() == sorted([*KABYLE[1:], *filter(None, [expected])])
        assert not corpus.manifest.details.review or corpus.manifest.details.review.unmatched == 0


def test_the_sample_is_seeded_has_only_published_rows_and_resumes(tmp_path):
    texts = generate_texts(60)
    sources = [write_source(tmp_path / "open", texts), write_source(tmp_path / "mine", KABYLE, private=True)]
    directory = build_corpus(tmp_path / "corpus", *sources).directory
    review = Review(directory)
    sample = search_rows(review, "sample", search="ignored")
    assert sorted(sample["text"]) == sorted(texts)
    assert sample["id"].equals(search_rows(Review(directory), "sample")["id"])
    assert not sample["id"].equals(search_rows(Review(directory, seed=1), "sample")["id"])
    for index in sample["index"][: PAGE_SIZE + 1]:
        review.decide_row(index, "keep", sampled=True)
    assert "Rows 21 to 40 of 60" in Review(directory).list_rows(Query(view="sample"))["html"]

    review.decide_row(find_index(review, KABYLE[0]), "edit", ("Awal-a d uffir.",))
    assert "uffir" not in get_decisions_path(directory).read_text(encoding="utf-8")
    corpus = build_corpus(directory, *sources)
    assert "Awal-a d uffir." in corpus.get_texts()
    assert sorted(pl.read_parquet(directory / "data/default")["text"]) == sorted(texts)


def test_a_pdf_that_was_moved_is_found_with_files(build_release, tmp_path):
    directory = build_release().directory
    (tmp_path / "far/away").mkdir(parents=True)
    shutil.move(tmp_path / "books/story.pdf", tmp_path / "far/away")
    assert "Not found: 1 of 1 PDF" in Review(directory).render_page()
    review = Review(directory, files=[tmp_path / "far"])
    assert review.get_page_image(find_index(review, "Amɣar"), 2)["url"].startswith("data:image/jpeg")


@pytest.mark.parametrize("name", ["demo/corpus", "instructions"])
def test_a_release_of_format_1_opens(data, tmp_path, name):
    review = Review(shutil.copytree(data.parent / "format-1" / name, tmp_path / "release"))
    rows = review.table.rows[review.table.search(Query(view="browse"), Decisions())["index"]]
    assert rows["reason"].is_not_null().sum() == review.manifest.counts["rejected"]
    assert "Kept" in review.decide_row(0, "keep")["html"]


def test_a_wrong_directory_is_a_one_line_error(cli, data, tmp_path):
    for arguments, cause in {
        (tmp_path,): "not a Tiwizi release",
        (data.parent / "format-1/demo/tokenizer",): "build, curate or synth",
        (data.parent / "format-1/demo/corpus", "--files", tmp_path / "gone"): "does not exist",
    }.items():
        outcome = cli("review", *arguments)
        assert (outcome.code, outcome.err.count("\n"), cause in outcome.err) == (1, 1, True), outcome.err
