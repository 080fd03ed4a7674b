"""Real pages. Only single words of them appear here."""

from difflib import SequenceMatcher

import pytest

from tiwizi.dataset_builders.pdf.files import decode_file
from tiwizi.dataset_builders.pdf.legacy_text import looks_legacy
from tiwizi.textfiles import read_text


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("aberrani", ["yesɛi", "Ass-agi"], "&"),
        ("agu", ["Ḥakim", "Lḥaǧ"], "$îêâ"),
        ("amawal-tfizikt", ["Anagraw", "Système"], "\x01"),
        ("animal-farm", ["Jones", "Napoléon", "Iɣersiwen"], "$îù"),
        ("entretien", ["Muḥend", "de génération d", "de la revivifier", "nous-mêmes"], "$"),
        ("feraoun", ["ṛṛeḥba", "yeṭṭes", "Faḍma"], "$§µùôûê\ufffd"),
        ("issin", ["cuɣef", "MG+GWT"], "γε\ufffd"),
        ("journal", ["poète", "Muḥend", "laɛquba"], "$"),
        ("si-pertuf", ["Ṭunṭu", "Pertuf", "neţţat"], "\ufffd"),
        ("sinistri", ["kraḍ", "Ɛemtti"], "êîé\ufffd"),
        ("ttrad", ["TILEMẒIT", "aqeṛṛu"], "¥²½Þ$"),
    ],
)
def test_real_pages(data, kabyle, name, present, absent):
    text = " ".join(passage.text for passage in decode_file(data / f"kab/pdf/{name}.pdf", kabyle).passages)
    assert [word for word in present if word not in text] == []
    assert set(absent).isdisjoint(text)


@pytest.mark.parametrize(("name", "reason"), [("scan", "needs-ocr"), ("bad-ocr", "garbage-text")])
def test_scans_give_no_text_without_the_ocr_extra(data, kabyle, monkeypatch, name, reason):
    monkeypatch.setattr("tiwizi.dataset_builders.pdf.scans.is_ocr_installed", lambda: False)
    book = decode_file(data / f"kab/pdf/{name}.pdf", kabyle)
    assert (book.passages, {problem.reason for problem in book.problems}) == ([], {reason})


@pytest.mark.parametrize("name", ["one-column", "two-columns", "unicode"])
def test_typeset_chapters_are_within_half_a_percent(data, kabyle, name):
    expected = read_text(data / f"kab/pdf-typeset/{name}.txt").splitlines()
    actual = decode_file(data / f"kab/pdf-typeset/{name}.pdf", kabyle).paragraphs
    assert len(actual) == len(expected)
    assert (
        SequenceMatcher(None, " ".join(expected).split(), " ".join(actual).split(), autojunk=False).ratio()
        > 0.995
    )


def test_only_legacy_files_are_detected(data, kabyle):
    paths = [
        *data.glob("kab/legacy-text/*"),
        *data.glob("kab/books/*"),
        *data.glob("kab/chat/*"),
        *data.glob("langid/*"),
    ]
    noticed = {path for path in paths if looks_legacy(read_text(path), kabyle)}
    assert noticed == {path for path in data.glob("kab/legacy-text/*") if "converted" not in path.name}
