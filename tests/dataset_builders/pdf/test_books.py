"""Batches, bad files and the cache."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

import pymupdf
import pytest

from tests.support.legacy_pdf import COMMON_KEY, STORY, Face, Pdf, load_builtin_font, wrap_text, write_page
from tiwizi.dataset_builders.pdf import books, scans
from tiwizi.dataset_builders.pdf.books import decode_books
from tiwizi.dataset_builders.pdf.files import decode_pdf
from tiwizi.dataset_builders.readers.plain import convert_book
from tiwizi.profiles import load_profile


def list_reasons(book):
    return [(problem.reason, problem.page) for problem in book.problems]


def write_valid_pdf(path, paragraph=0, **options):
    return write_page([STORY[paragraph]], Face(COMMON_KEY)).save(path, **options)


def add_scanned_page(path, page_number):
    with pymupdf.open(path) as document:
        page = document[page_number] if page_number < len(document) else document.new_page()
        page.insert_image(page.rect, pixmap=pymupdf.Pixmap(pymupdf.csGRAY, 8, 11, bytes(88), False))
        document.saveIncr()
    return path


@pytest.mark.parametrize("workers", [1, 2])
def test_bad_files_are_reported_and_the_batch_continues(kabyle, tmp_path, workers):
    locks = {"encryption": pymupdf.PDF_ENCRYPT_AES_256, "owner_pw": "owner"}
    (tmp_path / "empty.pdf").touch()
    (tmp_path / "page.pdf").write_text("<html>Not found</html>")
    paths = [
        write_valid_pdf(tmp_path / "first.pdf", workers),
        write_valid_pdf(tmp_path / "locked.pdf", user_pw="secret", **locks),
        *(tmp_path / name for name in ("empty.pdf", "page.pdf", "missing.pdf")),
        write_valid_pdf(tmp_path / "restricted.pdf", 3, **locks),
    ]
    actual = list(decode_books(paths, kabyle, workers=workers))
    assert [book.name for book in actual] == [path.name for path in paths]
    assert [book.paragraphs for book in actual] == [[STORY[workers]], [], [], [], [], [STORY[3]]]
    assert [list_reasons(book) for book in actual[1:5]] == [[("encrypted", None)], *[[("broken", None)]] * 3]


@dataclass
class CrashingJob:
    fatal: bool

    def run(self):
        if self.fatal:
            os._exit(1)


def test_a_worker_crash_fails_only_its_own_book(monkeypatch):
    monkeypatch.setattr(books, "get_context", lambda _: multiprocessing.get_context("fork"))
    assert list(books._run_jobs([CrashingJob(False), CrashingJob(True), CrashingJob(False)], 2)) == [
        True,
        False,
        True,
    ]


WAITING_BATCH = """
import multiprocessing, time
from tiwizi.dataset_builders.pdf import books, scans

class Waiting:
    def run(self):
        print("started", flush=True)
        time.sleep(60)

books.get_context = lambda _: multiprocessing.get_context("fork")
list(books._run_jobs([Waiting(), Waiting()], 2))
"""


def test_workers_exit_when_the_parent_is_killed():
    command = [sys.executable, "-c", WAITING_BATCH]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as batch:
        try:
            batch.stdout.readline()
            batch.kill()
            batch.communicate(timeout=30)  # The pipe closes when its last holder ends.
        finally:
            with suppress(ProcessLookupError):
                os.killpg(batch.pid, signal.SIGKILL)
    assert batch.returncode == -signal.SIGKILL


def test_a_truncated_file_is_reported(kabyle, tmp_path):
    path = write_valid_pdf(tmp_path / "book.pdf")
    path.write_bytes(path.read_bytes()[:-400])
    assert {reason for reason, _ in list_reasons(decode_pdf(path, kabyle))} & {"repaired", "broken"}


def test_random_corruption_raises_no_exception(kabyle, tmp_path, monkeypatch):
    monkeypatch.setattr(scans, "is_ocr_installed", lambda: False)
    path, rng = write_valid_pdf(tmp_path / "book.pdf"), random.Random(0)
    original = path.read_bytes()
    font = original.index(load_builtin_font()[:64])
    outside_font = [*range(font + 400), *range(font + len(load_builtin_font()), len(original))]
    for _ in range(25):
        damaged = bytearray(original)
        for offset in rng.sample(outside_font, 12):
            damaged[offset] = rng.choice(b"0123456789 -/<>[]()\x00\xff")
        path.write_bytes(damaged)
        book = decode_pdf(path, kabyle)
        assert book.passages or book.problems


def test_a_scanned_page_is_reported_without_the_ocr_extra(kabyle, tmp_path, monkeypatch):
    monkeypatch.setattr(scans, "is_ocr_installed", lambda: False)
    book = decode_pdf(add_scanned_page(write_valid_pdf(tmp_path / "book.pdf"), 1), kabyle)
    assert (book.paragraphs, list_reasons(book)) == ([STORY[0]], [("needs-ocr", 2)])


@pytest.mark.parametrize(
    ("text", "is_garbage"),
    [
        (STORY[0], False),
        ("znpzaA s uazT ualM tinJl rincT crcluon uaqT zztbs urly qezzeb rnJJTur eqTT ruball", True),
        (" ".join(STORY * 2).translate(str.maketrans("ɣɛḍḥṛṣṭẓčǧ", "yedhrstzcg")), True),
    ],
    ids=["valid", "noise", "special-letters-lost"],
)
def test_an_ocr_layer_is_kept_only_if_its_words_are_valid(kabyle, tmp_path, text, is_garbage):
    pdf = Pdf().new_page()
    for row, line in enumerate(wrap_text(text)):
        pdf.write(50, 60 + 14 * row, line, operators="3 Tr")
    book = decode_pdf(add_scanned_page(pdf.save(tmp_path / "book.pdf"), 0), kabyle)
    assert book.paragraphs == ([] if is_garbage else [text])
    assert list_reasons(book) == ([("garbage-text", 1)] if is_garbage else [])


def test_a_book_is_decoded_once_until_it_or_its_key_changes(kabyle, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(books, "decode_pdf", lambda *arguments: calls.append(1) or decode_pdf(*arguments))
    path, copy, key = write_valid_pdf(tmp_path / "book.pdf"), tmp_path / "copy.pdf", tmp_path / "key.yaml"
    copy.write_bytes(path.read_bytes())
    first, second = decode_books([path, copy], kabyle)
    assert (first, second.name, len(calls)) == (decode_pdf(path, kabyle), "copy.pdf", 1)
    key.write_text("fonts: {Anonymous: {$: q}}")
    assert "yeffeq" in next(decode_books([path], kabyle, keys=key)).paragraphs[0]
    assert next(decode_books([write_valid_pdf(path, 1)], kabyle)).paragraphs == [STORY[1]]


@pytest.mark.parametrize(
    ("key", "title", "expected"),
    [
        ({}, "Timucuha", ("Timucuha", "text layer")),
        (COMMON_KEY, "Microsoft Word - adlis.doc", (None, "legacy font")),
    ],
)
def test_rows_have_the_page_title_and_decoding(decode_generated, key, title, expected):
    pdf = write_page(STORY[2:], face := Face(key), write_page(STORY[:2], face))
    pdf.document.set_metadata({"title": title})
    rows = convert_book(decode_generated(pdf)).select("page", "page_count", "title", "decoding").rows()
    assert rows == [(page, 2, *expected) for page in (1, 1, 2, 2)]


def test_a_language_with_only_a_profile_gets_layout(tmp_path):
    (tmp_path / "profile.yaml").write_text("code: zzz_Latn\nname: Test\nletters: abc\n")
    (book,) = decode_books([write_page(STORY).save(tmp_path / "book.pdf")], load_profile(tmp_path))
    assert book.paragraphs == STORY


@pytest.mark.parametrize("mapped_text", ["\r", "\n", "a\n"])
def test_a_glyph_that_is_mapped_to_a_line_end_breaks_no_line(tmp_path, mapped_text):
    path = write_page(["azulxfell"], Face({"x": mapped_text})).save(tmp_path / "book.pdf")
    (tmp_path / "profile.yaml").write_text("code: zzz_Latn\nname: Test\nletters: abc\n")
    assert decode_pdf(path, load_profile(tmp_path)).paragraphs == [f"azul{mapped_text[:-1]} fell"]
