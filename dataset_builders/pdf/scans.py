"""Reads the scanned pages of a book with the package `ocr`, as lines like those of a text layer."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import TYPE_CHECKING

import numpy as np

from tiwizi.dataset_builders import ocr
from tiwizi.dataset_builders.ocr.images import list_page_images, render_page
from tiwizi.dataset_builders.ocr.models import TESSERACT_SUFFIX, find_model, get_tesseract_filename
from tiwizi.dataset_builders.pdf.datatypes import (
    MIN_OCR_CONFIDENCE,
    UNSOLVED,
    Book,
    Line,
    Problem,
    RejectedPassage,
)
from tiwizi.dataset_builders.pdf.language_scoring import LanguageScorer
from tiwizi.dataset_builders.pdf.page_cleanup import MAX_REPEAT_DISTANCE
from tiwizi.errors import MODULES_OF_EXTRA
from tiwizi.profiles import Profile
from tiwizi.sentences import ends_sentence
from tiwizi.utils.files import hash_path
from tiwizi.utils.logging import track_progress

if TYPE_CHECKING:
    import pymupdf

    from tiwizi.dataset_builders.ocr.engines import Engine, RecognizedLine, RecognizedPage, Word
    from tiwizi.dataset_builders.pdf.decoder import Decoder
    from tiwizi.dataset_builders.pdf.layout import Row

OCR_REASONS = ("needs-ocr", "garbage-text")
ASCENDER_EMS = 0.72
EDGE_TOLERANCE = 0.35
"""In ems. Lines whose left edges are this close are aligned."""
MIN_MARGIN_GAP = 1.9
"""In ems: the distance between the baselines of a header and of the text."""
MIN_HEADER_LETTERS, MIN_HEADER_SIMILARITY = 6, 0.8
MAX_SPECK_LENGTH = 2
"""A doubtful line with no more letters and digits than this is dirt or part of a picture."""


def is_ocr_installed() -> bool:
    return all(map(find_spec, MODULES_OF_EXTRA["ocr"]))


def describe_ocr_settings(profile: Profile) -> str:
    """Return the part of a book's cache key that depends on the OCR code and on the model for `profile`."""
    model_path = find_model(profile) if is_ocr_installed() else None
    if model_path is None:
        return f"no model, installed: {is_ocr_installed()}"
    files = [model_path, *sorted(Path(ocr.__file__).parent.glob("*.py"))]
    return repr((version("tesserocr"), [hash_path(file) for file in files]))


def load_engine(profile: Profile, scorer: LanguageScorer | None) -> "Engine | None":
    """Return the engine that reads `profile`, or None if the `ocr` extra or a model is missing."""
    model_path = find_model(profile) if is_ocr_installed() else None
    if model_path is None:
        return None
    from tiwizi.dataset_builders.ocr.engines import NetworkEngine, TesseractEngine

    if model_path.suffix == TESSERACT_SUFFIX:
        return TesseractEngine(model_path)
    if scorer is None:
        return NetworkEngine(model_path)
    return NetworkEngine(
        model_path, lambda tokens: np.logaddexp(scorer.score_native(tokens), scorer.score_foreign(tokens))
    )


def list_image_problems(path: Path) -> list[Problem]:
    """Return a problem for each page of the image, or directory of images, at `path`."""
    return [
        Problem("needs-ocr", "only a picture, which needs OCR", number)
        if page
        else Problem("broken", f"{file.name} is damaged, or not an image", number)
        for number, (file, page) in enumerate(_iterate_image_pages(path), 1)
    ]


def _iterate_image_pages(path: Path) -> Iterator[tuple[Path, "pymupdf.Page | None"]]:
    """Yield each page of the images at `path` with its file. A damaged file has one page, None."""
    import pymupdf

    from tiwizi.dataset_builders.pdf.extraction import PDF_ERRORS

    pymupdf.TOOLS.mupdf_display_errors(False)
    for file in list_page_images(path):
        try:
            with pymupdf.open(stream=file.read_bytes(), filetype=file.suffix) as document:
                yield from ((file, page) for page in document)
        except PDF_ERRORS:
            yield file, None


def _iterate_pages(path: Path, numbers: Collection[int]) -> Iterator[tuple[int, "pymupdf.Page"]]:
    """Yield the pages with the 1-based `numbers` of the PDF, image or directory of images at `path`."""
    from tiwizi.dataset_builders.pdf.extraction import open_document

    if list_page_images(path):
        pages = enumerate((page for _, page in _iterate_image_pages(path)), 1)
        yield from ((number, page) for number, page in pages if page and number in numbers)
        return
    with open_document(path) as document:
        yield from ((number, document[number - 1]) for number in sorted(numbers))


def read_scans(
    path: Path,
    lines: list[Line],
    hidden_pages: Collection[int],
    decoder: "Decoder",
    book: Book,
    show_progress: bool = False,
) -> list[Line]:
    """Return the text layer's `lines` with those of the pages that need OCR, and update `book.problems`.

    `hidden_pages` have an invisible text layer from earlier OCR. It is replaced too if it lacks the
    language's special letters throughout.
    """
    from tiwizi.dataset_builders.pdf.extraction import PDF_ERRORS

    profile = decoder.profile
    reasons = {
        problem.page: problem.reason
        for problem in book.problems
        if problem.page and problem.reason in OCR_REASONS
    }
    hidden_text = "".join(line.text for line in lines if line.page in hidden_pages)
    if profile.special_letters and set(profile.special_letters).isdisjoint(hidden_text):
        reasons = dict.fromkeys(hidden_pages, "garbage-text") | reasons
    if not reasons:
        return lines
    engine = load_engine(profile, decoder.scorer)
    if engine is None:
        advice = _describe_missing_engine(profile)
        book.problems = [
            replace(problem, message=f"{problem.message} ({advice})")
            if problem.reason in OCR_REASONS
            else problem
            for problem in book.problems
        ]
        return lines

    scanned: dict[int, list[Line]] = {}
    pages = _iterate_pages(path, reasons)
    if show_progress:
        pages = iter(track_progress(pages, description="OCR", total=len(reasons), unit="page"))
    for number, page in pages:
        try:
            if reasons[number] == "needs-ocr":
                _remove_text_layer(page)
            image, pixels_per_point = render_page(page)
        except PDF_ERRORS:
            continue
        sheet = engine.read_sheet(image)
        scanned[number] = build_lines(sheet, number, pixels_per_point, profile.direction == "rtl")
    return _merge_scanned_lines(lines, scanned, reasons, decoder, book)


def _describe_missing_engine(profile: Profile) -> str:
    if not is_ocr_installed():
        return "install the 'ocr' extra"
    advice = f"install Tesseract's {get_tesseract_filename(profile)}"
    return advice if profile.direction == "rtl" else f"run `tiwizi recognizer`, or {advice}"


def _remove_text_layer(page: "pymupdf.Page") -> None:
    """Remove, in memory, a stamp or a caption from `page`: its text is already known, and exact."""
    if page.parent.is_pdf and page.get_text().strip():
        page.add_redact_annot(page.rect * page.derotation_matrix, fill=())
        page.apply_redactions(images=0, graphics=0)


def _merge_scanned_lines(
    lines: list[Line], scanned: dict[int, list[Line]], reasons: dict[int, str], decoder: "Decoder", book: Book
) -> list[Line]:
    """Add the `scanned` lines of each page to `lines`, in place of a garbage text layer."""
    read_pages = {page for page, page_lines in scanned.items() if page_lines}
    book.noise_pages = [passage for passage in book.noise_pages if passage.page not in read_pages]
    book.problems = [
        Problem("empty", "a picture in which OCR found no text", problem.page)
        if problem.page in scanned and problem.reason == "needs-ocr"
        else problem
        for problem in book.problems
        if problem.page not in read_pages or problem.reason not in OCR_REASONS
    ]
    lines = [line for line in lines if line.page not in read_pages or reasons[line.page] == "needs-ocr"]
    first_columns = {line.page: line.column + 1 for line in lines}
    new_lines = _remove_running_heads(scanned)
    texts = decoder.normalize_lines("\n".join(line.text for line in new_lines))
    for line, text in zip(new_lines, texts, strict=False):
        line.text = text or line.text
        line.column += first_columns.get(line.page, 0)
    return sorted(lines + new_lines, key=lambda line: line.page)


def _remove_running_heads(scanned: dict[int, list[Line]]) -> list[Line]:
    """Return the `scanned` lines, without the headers and footers that nearly repeat on a nearby page.

    `remove_headers_and_footers` needs equal text at an equal height, which a scan does not give.
    """
    margins = {page: _list_margin_lines(lines) for page, lines in scanned.items()}

    def is_repeated(page: int, letters: str) -> bool:
        return len(letters) >= MIN_HEADER_LETTERS and any(
            SequenceMatcher(None, letters, other_letters).ratio() > MIN_HEADER_SIMILARITY
            for other_page in range(page - MAX_REPEAT_DISTANCE, page + MAX_REPEAT_DISTANCE + 1)
            for _, other_letters in margins.get(other_page, ())
            if other_page != page
        )

    removed_ids = {
        id(line) for page in margins for line, letters in margins[page] if is_repeated(page, letters)
    }
    return [line for lines in scanned.values() for line in lines if id(line) not in removed_ids]


def _list_margin_lines(lines: list[Line]) -> list[tuple[Line, str]]:
    """Return the lines of a page's first and last rows, if set apart from the rest, each with its letters."""
    margin_lines = []
    for edge in (min, max) if lines else ():
        em, outermost = median(line.size for line in lines), edge(line.baseline for line in lines)
        distances = [abs(line.baseline - outermost) / em for line in lines]
        if min((distance for distance in distances if distance > 1), default=0) > MIN_MARGIN_GAP:
            margin_lines += [line for line, distance in zip(lines, distances, strict=True) if distance <= 1]
    return [
        (line, "".join(filter(str.isalpha, line.text.lower())))
        for line in margin_lines
        if not ends_sentence(line.text)  # A footnote such as `Ibid., p. 12.` repeats too.
    ]


def build_lines(
    sheet: Sequence["RecognizedPage"], page_number: int, pixels_per_point: float, right_to_left: bool
) -> list[Line]:
    """Return the lines of the one or two pages of `sheet` in reading order, in points."""
    lines: list[Line] = []
    for page in reversed(sheet) if right_to_left else sheet:
        for column in _arrange_columns([line for line in page.lines if not _is_speck(line)], right_to_left):
            column_index = lines[-1].column + 1 if lines else 0
            for row, words in column:
                gaps = (max(b.left - a.right, a.left - b.right) for a, b in pairwise(words))
                word_counts = np.cumsum([word.text.count(" ") + 1 for word in words]).tolist()
                line = Line(
                    " ".join(word.text for word in words),
                    page_number,
                    (page.left + min(run.left for run in row)) / pixels_per_point,
                    (page.left + max(run.right for run in row)) / pixels_per_point,
                    row[0].baseline / pixels_per_point,
                    row[0].size / pixels_per_point,
                    column_index,
                    confidence=round(compute_confidence(words), 3),
                    cell_starts=tuple(
                        count
                        for count, gap in zip(word_counts, gaps, strict=False)
                        if gap > 1.2 * row[0].size
                    ),
                )
                lines.append(line)
    return lines


def _arrange_columns(
    lines: list["RecognizedLine"], right_to_left: bool
) -> list[list[tuple["Row", list["Word"]]]]:
    """Group `lines` into columns of rows, as for a text layer, and list the words of each row."""
    from tiwizi.dataset_builders.pdf.layout import TextRun, split_columns

    if not lines:
        return []
    em = median(line.box.height for line in lines) / ASCENDER_EMS
    runs, edge = [], -em
    for line in sorted(lines, key=lambda line: min(word.left for word in line.words)):
        # A gutter is found from equal left edges, which a scan does not have.
        left = min(word.left for word in line.words)
        edge = left if left > edge + EDGE_TOLERANCE * em else edge
        right = max(word.right for word in line.words)
        runs.append(
            (TextRun(0, 0, edge, right, line.box.baseline, line.box.height / ASCENDER_EMS), line.words)
        )
    # Number the runs as if drawn row by row, so that only two blocks of prose are columns.
    runs.sort(key=lambda pair: pair[0].baseline)
    row_indexes = np.cumsum(np.diff([run.baseline for run, _ in runs], prepend=0) > em / 2).tolist()
    words_by_start, position = {}, 0
    for _, (run, words) in sorted(
        zip(row_indexes, runs, strict=True), key=lambda item: (item[0], item[1][0].left)
    ):
        run.start, run.stop = position, position + sum(len(word.text) for word in words)
        words_by_start[run.start], position = words, run.stop

    def list_words(row: "Row") -> list["Word"]:
        ordered = sorted(row, key=lambda run: run.left, reverse=right_to_left)
        return [word for run in ordered for word in words_by_start[run.start]]

    columns = split_columns([run for run, _ in runs], right_to_left)
    return [[(row, list_words(row)) for row in column] for column in columns]


def compute_confidence(words: Sequence["Word"]) -> float:
    """Return the expected fraction of `words` that are right, or 0 if one has an unknown glyph."""
    return 0.0 if any(UNSOLVED in word.text for word in words) else fmean(word.confidence for word in words)


def _is_speck(line: "RecognizedLine") -> bool:
    length = sum(character.isalnum() for word in line.words for character in word.text)
    return length <= MAX_SPECK_LENGTH and compute_confidence(line.words) < MIN_OCR_CONFIDENCE


def hold_back_doubtful_passages(book: Book) -> None:
    """Move the passages of `book` with a low OCR confidence to those that are held back."""
    passages, book.passages = book.passages, []
    for passage in passages:
        if passage.confidence is None or passage.confidence >= MIN_OCR_CONFIDENCE:
            book.passages.append(passage)
        else:
            book.noise_pages.append(
                RejectedPassage(
                    passage.text,
                    passage.page,
                    "low-ocr-confidence",
                    kind=passage.kind,
                    confidence=passage.confidence,
                )
            )
    doubtful_pages = sorted({passage.page for passage in book.noise_pages if passage.confidence is not None})
    message = "OCR is unsure of some lines, whose sentences are held back"
    book.problems += [Problem("low-ocr-confidence", message, page) for page in doubtful_pages]
