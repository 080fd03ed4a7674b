"""Decodes one PDF, Word or text file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tiwizi.dataset_builders.docx import WORD_SUFFIXES, read_document_text
from tiwizi.dataset_builders.ocr.images import hash_book, list_page_images
from tiwizi.dataset_builders.pdf.bidi import mirror_lines
from tiwizi.dataset_builders.pdf.datatypes import CIPHER_BASE, Book, Line, UnreadableBookError
from tiwizi.dataset_builders.pdf.decoder import Decoder
from tiwizi.dataset_builders.pdf.glossary import build_passages
from tiwizi.dataset_builders.pdf.keys import KeyFile, read_keys, select_key
from tiwizi.dataset_builders.pdf.legacy_text import decode_text
from tiwizi.dataset_builders.pdf.page_cleanup import (
    mark_notes,
    remove_headers_and_footers,
    remove_noise_pages,
    restore_spaces,
)
from tiwizi.dataset_builders.pdf.scans import hold_back_doubtful_passages, list_image_problems, read_scans
from tiwizi.errors import require_extra
from tiwizi.profiles import Profile
from tiwizi.textfiles import read_text


def decode_file(
    path: str | Path, profile: Profile, *, keys: str | Path | None = None, words: Sequence[str | Path] = ()
) -> Book:
    """Decode the PDF, Word, text or image file, or directory of images, at `path` into `profile`'s language.

    `keys` is a corrected key file or a directory of them, and `words` are word lists to add to the
    statistics. The defects of a PDF are in the returned book's `problems`.
    """
    path = Path(path)
    if not list_page_images(path) and not _is_pdf(path):
        text = read_document_text(path) if path.suffix.lower() in WORD_SUFFIXES else read_text(path)
        return decode_text(text, profile, name=path.name, keys=keys, words=words)
    require_extra("pdf", "pymupdf")
    return decode_pdf(path, profile, read_keys(keys), list(map(Path, words)), show_progress=True)


def _is_pdf(path: Path) -> bool:
    if path.suffix.lower() == ".pdf":
        return True
    if not path.is_file():  # Reading from a pipe would consume its first bytes.
        return False
    with path.open("rb") as file:
        # PDF viewers allow 1024 bytes before the signature, and some servers put text there.
        return b"%PDF-" in file.read(1024)


def decode_pdf(
    path: Path,
    profile: Profile,
    keys: Sequence[KeyFile] = (),
    words: Sequence[Path] = (),
    show_progress: bool = False,
) -> Book:
    """Decode the PDF or the page images at `path`, with whichever of `keys` matches. See `decode_file`."""
    book = Book(path.name, sha256=hash_book(path))
    decoder = Decoder(profile, select_key(book.sha256, keys), words)
    try:
        lines, hidden_pages = decode_text_layer(path, decoder, book, show_progress)
    except UnreadableBookError as error:
        return replace(book, problems=[error.problem])
    lines = read_scans(path, lines, hidden_pages, decoder, book, show_progress)
    lines = mark_notes(remove_headers_and_footers(lines))
    lines = mirror_lines(lines) if profile.direction == "rtl" else lines
    dehyphenator = decoder.build_dehyphenator([line.text for line in lines])
    book.passages = build_passages(lines, dehyphenator, decoder.scorer)
    hold_back_doubtful_passages(book)
    return book


def decode_text_layer(
    path: Path, decoder: Decoder, book: Book, show_progress: bool = False
) -> tuple[list[Line], set[int]]:
    """Return the usable lines of the text layer at `path`, and the pages where it is invisible.

    The metadata, font keys and problems are recorded in `book`.
    """
    # These modules need PyMuPDF, which plain text does not.
    from tiwizi.dataset_builders.pdf.extraction import read_metadata, read_pages
    from tiwizi.dataset_builders.pdf.glyph_classifier import load_glyph_classifier

    if list_page_images(path):
        book.problems = list_image_problems(path)
        book.page_count = len(book.problems)
        return [], set()
    profile = decoder.profile
    right_to_left = profile.direction == "rtl"
    book.title, book.page_count = read_metadata(path)
    glyphs, lines, book.problems = read_pages(path, right_to_left, show_progress)
    if not lines:
        return [], set()
    if not right_to_left and any(glyph.bitmap for glyph in glyphs):
        letters = profile.letters + decoder.known_fonts.older_letters
        load_glyph_classifier(letters, tuple(profile.lookalikes.items())).score_glyphs(glyphs)
    scanned_pages = {line.page for line in lines if glyphs[ord(line.text[0]) - CIPHER_BASE].is_hidden}
    texts = decoder.decode([line.text for line in lines], glyphs, book, is_printed=True)
    for line, text in zip(lines, texts, strict=True):
        line.text = text
    lines = [line for line in lines if line.text]
    if decoder.scorer:
        book.respaced_line_count = restore_spaces(lines, decoder.scorer)
        lines = remove_noise_pages(lines, scanned_pages, decoder.scorer, profile.special_letters, book)
    return lines, scanned_pages
