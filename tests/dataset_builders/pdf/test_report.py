"""The font report."""

import shlex

import pytest
from playwright.sync_api import expect

from tests.support.browser import browser, phone  # noqa: F401
from tests.support.legacy_pdf import COMMON_KEY, STORY, Face, write_page
from tiwizi.dataset_builders.pdf.files import decode_file
from tiwizi.dataset_builders.pdf.keys import write_key
from tiwizi.dataset_builders.pdf.report import write_report


def test_real_doubt_comes_first_with_its_words_at_a_phones_width(data, kabyle, tmp_path, phone):  # noqa: F811
    book, report = decode_file(data / "kab/pdf/feraoun.pdf", kabyle), tmp_path / "my report.html"
    write_report(book, kabyle, report, arguments=["it's a book.pdf"])
    phone.goto(report.as_uri())
    levels = phone.locator("article").evaluate_all("cards => cards.map((card) => card.className)")
    assert levels == sorted(levels, key=["unsolved", "doubtful", "conflict", "sure"].index)
    split = phone.locator(".doubtful", has_text="key û of AmazighBangle")
    for expected in ("40 uses, 43% confidence", "23 of its 40 uses were read as ḥ", "lḥara"):
        expect(split).to_contain_text(expected)
    conflict = phone.locator(".conflict", has_text="key â of AmazighBangle")
    for expected in ("resembles ɛ, but it is read as ẓ", "17 uses as ɛ would break", "yeɣẓer"):
        expect(conflict).to_contain_text(expected)
    assert shlex.split(phone.locator("pre").inner_text()) == [
        *("tiwizi", "decode", "it's a book.pdf"),
        *("--keys", str(report.with_suffix(".yaml")), "--report", str(report)),
    ]


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("$: ɣ", "$: gh", "has corrections that were ignored ($: gh)"),
        ("fonts:", "fonts: [", "is not a valid key file"),
        ("sha256: ", "sha256: a", "the key of another book"),
        ("", "", None),
    ],
)
def test_an_edited_key_beside_the_report_is_not_ignored_silently(kabyle, tmp_path, capfd, old, new, warning):
    book = decode_file(write_page(STORY, Face(COMMON_KEY)).save(tmp_path / "book.pdf"), kabyle)
    report, key = tmp_path / "report.html", tmp_path / "report.yaml"
    write_key(book, key)
    key.write_text(key.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    write_report(book, kabyle, report, used_keys=key)
    assert "ignored" not in capfd.readouterr().err + report.read_text(encoding="utf-8")
    write_report(book, kabyle, report)
    for output in (capfd.readouterr().err, report.read_text(encoding="utf-8")):
        assert warning in output if warning else "ignored" not in output
