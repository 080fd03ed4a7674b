"""Accuracy, speed and memory of legacy-font decoding.

Run `TIWIZI_DATA=... python -m benchmarks.decoding [memory real keys layout correct time] [--fonts DIR]`. All
scored text is held out of the statistics, and the solver's reference typefaces are excluded from --fonts.
"""

import argparse
import os
import random
import re
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from pathlib import Path

import pymupdf

from benchmarks.real_books import print_real_book_errors
from tests.support.legacy_pdf import COMMON_KEY, SPECIAL, Face, encipher_text, generate_key, typeset_book
from tiwizi.dataset_builders.pdf.books import decode_books
from tiwizi.dataset_builders.pdf.datatypes import Book
from tiwizi.dataset_builders.pdf.files import decode_pdf
from tiwizi.dataset_builders.pdf.legacy_text import decode_text
from tiwizi.normalize import Normalizer
from tiwizi.profiles import load_profile
from tiwizi.textfiles import read_text

KABYLE = load_profile("kab")
HELD_OUT = ["amakrad", "nadia-benmouhoub", "tahar-boukhenoufa-la-nuit-du-henne", "ussanditmurt", "aberrani"]
TRIALS = {200: 60, 500: 40, 2_000: 20, 20_000: 6}
LETTERS = SPECIAL + SPECIAL.upper()


class DecodingBenchmark:
    def __init__(self, data: Path, fonts: list[Path], temporary_directory: Path, seed: int) -> None:
        self.data, self.temporary_directory, self.rng = data, temporary_directory, random.Random(seed)
        normalizer = Normalizer(KABYLE)
        texts = [" ".join(normalizer(read_text(data / f"kab/books/{name}.txt")).split()) for name in HELD_OUT]
        # A legacy font has no room for French accents, so the sentences that need them are left out.
        is_usable = re.compile(rf"[A-Z{LETTERS}][A-Za-z{LETTERS} ,:;'-]+[.!?]").fullmatch
        self.books = [list(filter(is_usable, re.split(r"(?<=[.!?]) ", text))) for text in texts]
        font_files = sorted(file for directory in fonts for file in directory.rglob("*.ttf"))
        # The solver's reference glyphs are of these families, which would inflate its accuracy.
        files = [file for file in font_files if not file.name.startswith(("Noto", "Charis"))]
        self.faces = [
            file for file in files if all(map(pymupdf.Font(fontfile=str(file)).has_glyph, map(ord, LETTERS)))
        ]
        print(f"{len(self.faces)} typefaces\n")

    def sample_paragraphs(self, length: int) -> list[str]:
        """Paragraphs of consecutive sentences."""
        book = self.rng.choice([book for book in self.books if sum(map(len, book)) > length])
        start = self.rng.randrange(len(book))
        sentences: list[str] = []
        for sentence in book[start:] + book[:start]:
            if sum(map(len, sentences)) + len(sentences) >= length:
                break
            sentences.append(sentence)
        return [" ".join(sentences[first : first + 5]) for first in range(0, len(sentences), 5)]

    def sample_face(self, key: dict[str, str] | None) -> Face:
        return Face(key, self.rng.choice(self.faces).read_bytes())

    def sample_key(self, paragraphs: list[str]) -> dict[str, str]:
        return generate_key(self.rng.random(), "".join(paragraphs))

    def run_real(self) -> None:
        print_real_book_errors(self.data, KABYLE, self.temporary_directory)

    def run_keys(self) -> None:
        print_table_header(
            "Characters", "PDF", "PDF with no Unicode map, all letters", "Text alone", "Of which unsolved"
        )
        for length, trials in TRIALS.items():
            pdf, unmapped, text = Counter[str](), Counter[str](), Counter[str]()
            for _ in range(trials):
                expected = self.sample_paragraphs(length)
                key, path = self.sample_key(expected), self.temporary_directory / "key.pdf"
                pdf += count_letter_errors(
                    expected,
                    decode_pdf(
                        typeset_book(path, expected, self.sample_face(key), break_words=False), KABYLE
                    ),
                    LETTERS,
                )
                unmapped += count_letter_errors(
                    expected,
                    decode_pdf(
                        typeset_book(path, expected, self.sample_face(None), break_words=False), KABYLE
                    ),
                    None,
                )
                text += count_letter_errors(
                    expected, decode_text(encipher_text("\n".join(expected), key), KABYLE), LETTERS
                )
            cells = [
                f"{errors['wrong'] / errors['all']:.2%} of {errors['all']:,}"
                for errors in (pdf, unmapped, text)
            ]
            print(f"| {length:,} | {' | '.join(cells)} | {text['unsolved'] / text['all']:.2%} |")

    def run_layout(self) -> None:
        print_table_header("Input", "Word errors", "Paragraphs found / true")
        for path in sorted((self.data / "kab/pdf-typeset").glob("*.pdf")):
            print_word_errors(
                path.name, [(read_text(path.with_suffix(".txt")).splitlines(), decode_pdf(path, KABYLE))]
            )
        for name, length, columns in (
            ("chapters, one column", 16_000, 1),
            ("chapters, two columns", 16_000, 2),
            ("single pages", 1_300, 1),
        ):
            print_word_errors(f"8 {name}", [self._decode_chapter(length, columns) for _ in range(8)])

    def _decode_chapter(self, length: int, columns: int) -> tuple[list[str], Book]:
        expected = self.sample_paragraphs(length)
        roman, italic = (
            self.sample_face(self.sample_key(expected)),
            self.sample_face(self.sample_key(expected)),
        )
        path = typeset_book(
            self.temporary_directory / "chapter.pdf",
            expected,
            roman,
            italic,
            columns=columns,
            head="Tullisin n taddart",
            size=9,
        )
        return expected, decode_pdf(path, KABYLE)

    def run_correct(self) -> None:
        print_table_header("Correct text", "Letters", "Changed in a PDF", "Changed in a text file")
        normalizer = Normalizer(KABYLE)
        kabyle, french, english = (
            normalizer(read_text(self.data / f"kab/parallel/flores200/{code}_Latn.devtest")).splitlines()
            for code in ("kab", "fra", "eng")
        )
        mixed = [line for pair in zip(kabyle, french, strict=True) for line in pair]
        for name, lines in (
            ("Kabyle", kabyle),
            ("French", french),
            ("English", english),
            ("Kabyle and French", mixed),
        ):
            pdf, text = Counter[str](), Counter[str]()
            for count in (2, 2, 2, 2, 5, 5, 5, 5, 20, 20, 20, 100, 100):
                start = self.rng.randrange(len(lines) - count)
                face = self.sample_face({})
                expected = [
                    line for line in lines[start : start + count] if all(map(face.get_glyph_id, line))
                ]
                pdf += count_letter_errors(
                    expected,
                    decode_pdf(
                        typeset_book(
                            self.temporary_directory / "correct.pdf", expected, face, break_words=False
                        ),
                        KABYLE,
                    ),
                    None,
                )
                text += count_letter_errors(expected, decode_text("\n".join(expected), KABYLE), None)
            print(f"| {name} | {pdf['all']:,} | {pdf['wrong']} | {text['wrong']} |")
        inside = Counter[str]()
        for _ in range(10):
            around = self.sample_paragraphs(8_000)
            quoted = self.rng.sample(french, len(around))
            pairs = zip(quoted, around, strict=True)
            book = decode_text(
                "\n".join(f"{line}\n{encipher_text(after, COMMON_KEY)}" for line, after in pairs), KABYLE
            )
            book.passages = [passage for passage in book.passages if passage.page % 2]
            inside += count_letter_errors(quoted, book, None)
        print(f"| French lines inside legacy text | {inside['all']:,} | | {inside['wrong']} |")

    def run_time(self) -> None:
        print_table_header("Book", "Pages", "rawdict, CPU ms", "Tiwizi, CPU ms", "Ratio")
        expected = [paragraph for _ in range(5) for paragraph in self.sample_paragraphs(70_000)]
        full_book = typeset_book(
            self.temporary_directory / "whole-book.pdf",
            expected,
            self.sample_face(self.sample_key(expected)),
            self.sample_face(self.sample_key(expected)),
            head="Ungal",
        )
        rows = [measure_decoding_time(path) for path in sorted((self.data / "kab").glob("pdf*/*.pdf"))]
        # Bare extraction spends its time on a scan's images, which would bias the ratio.
        with_text = [row for row in rows if row[0] not in ("scan", "bad-ocr")]
        _, pages, baseline_seconds, decode_seconds = zip(*with_text, strict=True)
        for name, count, baseline, decoding in (
            *with_text,
            ("together", sum(pages), sum(baseline_seconds), sum(decode_seconds)),
            measure_decoding_time(full_book),
        ):
            ratio = decoding / baseline
            print(f"| {name} | {count} | {baseline * 1e3:.0f} | {decoding * 1e3:.0f} | {ratio:.1f} |")

    def run_memory(self) -> None:
        print_table_header("Books", "Peak memory, MB")
        os.environ["TIWIZI_CACHE"] = str(self.temporary_directory / "cache")
        originals = sorted((self.data / "kab/pdf").glob("*.pdf"))
        copies = [self.temporary_directory / f"{number}.pdf" for number in range(8 * len(originals))]
        for number, copy in enumerate(copies):
            copy.write_bytes(originals[number % len(originals)].read_bytes() + b"%%%d\n" % number)
        for count, _ in enumerate(decode_books(copies, KABYLE, workers=1), 1):
            if count % (2 * len(originals)) == 0:
                print(f"| {count} | {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} |")


def print_table_header(*columns: str) -> None:
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def measure_decoding_time(path: Path) -> tuple[str, int, float, float]:
    """Return the name, page count, and CPU seconds of raw extraction and of decoding, run interleaved."""
    timings = [
        (
            measure_cpu_seconds(lambda: [len(page.get_text("rawdict")) for page in pymupdf.open(path)]),
            measure_cpu_seconds(lambda: decode_pdf(path, KABYLE)),
        )
        for _ in range(3)
    ]
    baseline_seconds, decode_seconds = map(min, zip(*timings, strict=True))
    return path.stem, len(pymupdf.open(path)), baseline_seconds, decode_seconds


def find_differences(paragraphs: list[str], book: Book) -> Iterator[tuple[list[str], list[str]]]:
    expected, actual = (
        " ".join(paragraphs).split(),
        " ".join(passage.text for passage in book.passages).split(),
    )
    for change, first, last, start, stop in SequenceMatcher(
        None, expected, actual, autojunk=False
    ).get_opcodes():
        if change != "equal":
            if os.environ.get("SHOW_ERRORS"):
                print("   ", expected[first:last][:6], actual[start:stop][:6])
            yield expected[first:last], actual[start:stop]


def count_letter_errors(paragraphs: list[str], book: Book, letters: str | None) -> Counter[str]:
    """Count errors in `letters`, or in all letters if None. An unsolved or missing letter is an error."""

    def count_letters(text: str) -> int:
        return sum(character in letters if letters else character.isalpha() for character in text)

    errors = Counter(all=count_letters("".join(paragraphs)))
    for expected_words, actual_words in find_differences(paragraphs, book):
        expected, actual = " ".join(expected_words), " ".join(actual_words)
        kept = "".join(
            expected[block.a : block.a + block.size]
            for block in SequenceMatcher(None, expected, actual, autojunk=False).get_matching_blocks()
        )
        errors.update(wrong=count_letters(expected) - count_letters(kept), unsolved=actual.count("\ufffd"))
    return errors


def print_word_errors(name: str, books: list[tuple[list[str], Book]]) -> None:
    wrong = sum(
        max(map(len, difference))
        for expected, book in books
        for difference in find_differences(expected, book)
    )
    words = sum(len(" ".join(expected).split()) for expected, _ in books)
    actual, true = sum(len(book.passages) for _, book in books), sum(len(expected) for expected, _ in books)
    print(f"| {name} | {wrong / words:.2%} of {words:,} | {actual} / {true} |")


def measure_cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["memory", "real", "keys", "layout", "correct", "time"])
    parser.add_argument("--fonts", type=Path, nargs="+", default=[Path("/usr/share/fonts")])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark = DecodingBenchmark(
            Path(os.environ["TIWIZI_DATA"]), arguments.fonts, Path(temporary_directory), arguments.seed
        )
        for part in arguments.parts:
            getattr(benchmark, f"run_{part}")()
            print()


if __name__ == "__main__":
    main()
