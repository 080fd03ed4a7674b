"""The provenance columns, the table of documents and the sentences, from rows like those of PDFs."""

import polars as pl
import pytest

from tests.support.corpora import KABYLE, build_corpus, generate_texts, write_source
from tiwizi.dataset_builders.corpus.reporting import format_summary
from tiwizi.dataset_builders.readers.parts import apply_row_schema
from tiwizi.dataset_builders.sources import FetchedSource

LOST = generate_texts(1, seed=1, words=40)[0]
BOOKS = {
    "novel.pdf": [
        {"text": f"- {KABYLE[0]} « {KABYLE[1]} {KABYLE[2]} »", "page": 3},
        {"text": KABYLE[3], "page": 4, "kind": "note"},
        {"text": KABYLE[0].upper() + " Ih.", "page": 5},
    ],
    "scan.pdf": [
        {"text": KABYLE[3], "page": 1, "ocr_confidence": 0.9},
        {"text": KABYLE[4], "page": 1, "ocr_confidence": 0.75},
        *({"text": "only a picture", "page": page, "problem": "needs ocr"} for page in range(2, 6)),
    ],
    "legacy.pdf": [
        {"text": "Azul fell-awen.", "page": 1},
        {"text": LOST, "page": 2, "problem": "unsolved glyph"},
    ],
    "locked-letter.pdf": [{"text": "it needs a password", "problem": "encrypted"}],
    "glossary.pdf": [
        {
            "text": "Tamsaggwayt",
            "page": 1,
            "kind": "glossary",
            "translation": "Lentille",
            "translation_language": "fra",
        }
    ],
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shelf")
    metadata = {"continuous": True, "line": 1, "page_count": 5, "decoding": "text layer"}
    rows = [
        row | metadata | {"file": name, "title": "Ungal | ali@example.com" if name == "novel.pdf" else None}
        for name, book in BOOKS.items()
        for row in book
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FetchedSource, "batches", lambda *_: [apply_row_schema(pl.DataFrame(rows))])
        source = write_source(directory / "shelf", KABYLE)
        return build_corpus(directory / "out", source, identifier="builtin", filters={"min_words": 2})


def test_rows_have_their_page_kind_and_confidence_and_ocr_loses_to_other_copies(corpus):
    assert corpus.read_rows().select("document", "page", "kind", "ocr_confidence").rows() == [
        ("novel.pdf", 3, None, None),
        ("novel.pdf", 4, "note", None),
        ("novel.pdf", 5, None, None),
        ("scan.pdf", 1, None, 0.75),
        ("legacy.pdf", 1, None, None),
    ]
    assert corpus.rejected.filter(reason="unsolved_glyph")["page"].to_list() == [2]


def test_a_glossary_gives_pairs_and_no_prose(corpus):
    configs = [config for config in corpus.configs if "Tamsaggwayt" in corpus.get_texts(config)]
    assert sorted(configs) == ["parallel_fra", "words"]


def test_the_entries_of_one_glossary_are_spread_over_all_splits(tmp_path, monkeypatch):
    entries = pl.DataFrame({"text": generate_texts(500, words=2)}).with_columns(
        translation=pl.lit(pl.Series(generate_texts(500, seed=1, words=2))),
        translation_language=pl.lit("fra"),
        kind=pl.lit("glossary"),
        file=pl.lit("glossary.pdf"),
        continuous=True,
        line=1,
    )
    monkeypatch.setattr(FetchedSource, "batches", lambda *_: [apply_row_schema(entries)])
    corpus = build_corpus(tmp_path / "out", write_source(tmp_path / "shelf", KABYLE))
    assert set(corpus.read_rows("parallel_fra")["split"]) == {"train", "validation", "test"}


def test_sentences_are_distinct_without_notes_and_unpaired_marks(corpus):
    sentences = corpus.read_rows("sentences")
    assert sentences.select("text", "page").rows() == [
        *((text, 3) for text in KABYLE[:3]),
        ("Ih.", 5),
        (KABYLE[4], 1),
        ("Azul fell-awen.", 1),
    ]
    assert sentences.join(corpus.read_rows(), on="id")["text"].to_list() == [KABYLE[4], "Azul fell-awen."]


def test_the_card_lists_only_documents_with_a_published_row(corpus):
    documents = {item.document: item for item in corpus.manifest.details.documents.documents}
    assert documents.keys() == BOOKS.keys() - {"locked-letter.pdf"}
    assert sum(item.splits["train"] for item in documents.values()) == corpus.manifest.counts["words"]
    assert "| `legacy.pdf` | shelf | 5 | text layer | 2 | train | `unsolved_glyph` (40) |" in corpus.card
    assert "| `scan.pdf` | shelf | 5 (4 unread) | text layer | 7 | train | `duplicate` (7) |" in corpus.card
    assert "| Ungal \\| \\[email\\], `novel.pdf` |" in corpus.card
    assert "locked-letter" not in corpus.card + corpus.manifest.to_json()


def test_the_summary_names_each_large_loss_with_its_remedy(corpus):
    summary = "\n".join(format_summary(corpus.manifest, corpus.directory))
    assert "legacy.pdf lost 95% of its words, most as unsolved_glyph: run `tiwizi decode" in summary
    assert "scan.pdf has 4 of 5 pages with no readable text: " in summary
    assert "locked-letter.pdf gave no text (encrypted): save a copy without the password." in summary
    assert summary.count("novel.pdf") == 1


@pytest.mark.parametrize(("scan_rows", "expected"), [(400, {"novel"}), (900, {"novel", "scan"})])
def test_a_scan_is_held_out_only_if_it_is_most_of_the_text(tmp_path, monkeypatch, scan_rows, expected):
    rows = pl.DataFrame(
        {"text": generate_texts(600 + scan_rows), "file": ["novel"] * 600 + ["scan"] * scan_rows}
    )
    rows = rows.with_columns(line=1, continuous=True, ocr_confidence=pl.when(file="scan").then(0.9))
    monkeypatch.setattr(FetchedSource, "batches", lambda *_: [apply_row_schema(rows)])
    corpus = build_corpus(tmp_path / "out", write_source(tmp_path / "shelf", KABYLE))
    assert set(corpus.read_rows().filter(split="test")["document"]) == expected


def test_a_private_document_is_not_named_in_the_manifest(tmp_path):
    private = write_source(tmp_path / "a", [{"text": KABYLE[0], "document": "diary"}], private=True)
    public = write_source(tmp_path / "b", [{"text": KABYLE[1], "document": "tale"}])
    corpus = build_corpus(tmp_path / "out", private, public)
    assert "tale" in corpus.card
    assert "diary" not in corpus.card + corpus.manifest.to_json()
    assert pl.read_parquet(tmp_path / "out/data/sentences")["text"].to_list() == [KABYLE[1]]


def test_a_sentence_has_the_split_of_its_row_and_one_that_recurs_trains(tmp_path):
    texts = generate_texts(100)
    rows = write_source(
        tmp_path / "a",
        [f"{first} Ih. {second}" for first, second in zip(texts[::2], texts[1::2], strict=True)],
    )
    corpus = build_corpus(tmp_path / "out", rows, splits={"validation": 0.3, "test": 0.3})
    expected = {text: split for row, split in corpus.get_splits().items() for text in row.split(" Ih. ")}
    assert set(expected.values()) == {"train", "validation", "test"}
    assert corpus.get_splits("sentences") == expected | {"Ih.": "train"}
    assert corpus.read_rows("sentences")["id"].is_unique().all()
