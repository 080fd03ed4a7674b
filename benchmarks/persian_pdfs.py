"""Word errors in real Persian PDFs, against their authors' sources, beside PyMuPDF's plain extraction.

TIWIZI_DATA=... python -m benchmarks.persian_pdfs
"""

import os
import unicodedata
from collections import Counter
from pathlib import Path

import pymupdf
import regex

from tiwizi.dataset_builders.pdf.files import decode_pdf
from tiwizi.profiles import load_profile

_LETTER_VARIANTS = str.maketrans("يىك", "ییک")
_find_words = regex.compile(
    r"\p{Arabic}(?:[\p{Arabic}\p{M}\u200c\ufffd]*[\p{Arabic}\p{M}\ufffd])?|\ufffd\w*"
).findall


def list_references(data: Path) -> list[tuple[Path, str]]:
    """Return each PDF under `data` that has a source, with the text of that source."""
    return [
        (path.with_name(path.name.replace(".reference.txt", ".pdf")), path.read_text(encoding="utf-8"))
        for path in sorted(data.glob("fa/pdf/*.reference.txt"))
    ]


def count_word_errors(reference: str, actual: str) -> tuple[int, int]:
    """Return the number of Persian words in `actual`, and of those that `reference` lacks.

    A half-space is part of its word. Presentation forms and Arabic yeh and kaf are not errors. Order is not
    scored, since a source has more pages than its excerpt, and its notes elsewhere.
    """
    expected_words, words = (
        Counter(
            _find_words(
                regex.sub(r"[\d،؛؟]", " ", unicodedata.normalize("NFKC", text)).translate(_LETTER_VARIANTS)
            )
        )
        for text in (reference, actual)
    )
    return words.total(), (words - expected_words).total()


def main() -> None:
    profile = load_profile("fa")
    print("| PDF | Words | Wrong | Wrong in PyMuPDF's `get_text` |\n|---|--:|--:|--:|")
    for path, reference in list_references(Path(os.environ["TIWIZI_DATA"])):
        decoded = " ".join(passage.text for passage in decode_pdf(path, profile).passages)
        with pymupdf.open(path) as document:
            extracted = " ".join(page.get_text() for page in document)
        (word_count, error_count), (peer_word_count, peer_error_count) = (
            count_word_errors(reference, text) for text in (decoded, extracted)
        )
        print(
            f"| {path.stem} | {word_count:,} | {error_count / word_count:.2%} "
            f"| {peer_error_count / peer_word_count:.2%} |"
        )


if __name__ == "__main__":
    main()
