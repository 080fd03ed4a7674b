"""OCR accuracy and speed on simulated 200 dpi scans: TIWIZI_DATA=DIR python -m benchmarks.scans

Pages of real books are rasterized and degraded, and their decoded text layer is the reference. Every line
counts, held back or not, and so does the reading order. `--development` scores the books that the thresholds
were chosen on. Tesseract's Latin model (Debian: tesseract-ocr-script-latn) is compared if it is installed.
"""

import argparse
import io
import os
import time
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pymupdf
import regex
from PIL import Image, ImageFilter
from rapidfuzz.distance import Levenshtein

from benchmarks.scans_tesseract import CorrectedTesseractEngine
from tiwizi.dataset_builders.ocr.engines import Engine, NetworkEngine, TesseractEngine
from tiwizi.dataset_builders.ocr.models import find_recognizer, find_tesseract_model
from tiwizi.dataset_builders.pdf.datatypes import MIN_OCR_CONFIDENCE, Book, Line
from tiwizi.dataset_builders.pdf.decoder import Decoder
from tiwizi.dataset_builders.pdf.files import decode_text_layer
from tiwizi.dataset_builders.pdf.scans import build_lines, load_engine
from tiwizi.profiles import Profile, load_profile

DPI = 200
TEST_PAGES = {
    # Footlight, Bangle and Gentium, which have no relative among the training fonts.
    "unseen typefaces": {"kab/pdf/agu": (3, 6, 9), "kab/pdf/feraoun": (4, 6, 8), "kab/pdf/issin": (2,)},
    "Times": {
        "kab/pdf/aberrani": (5, 10),
        "kab/pdf/sinistri": (5, 10),
        "kab/pdf/ttrad": (6, 12),
        "kab/shelf/galilei": (30, 70),
        "kab/shelf/ilemzi": (20,),
        "kab/shelf/sin-nni": (30,),
    },
}
DEVELOPMENT_PAGES = {
    "development": {
        "kab/pdf/animal-farm": (3, 6, 9),
        "kab/pdf/journal": (3, 6, 9, 12),
        "kab/pdf/si-pertuf": (3, 6, 9),
    }
}
PERSIAN_PAGES = {
    "development": {
        "fa/pdf/word-report": (1, 2),
        "fa/pdf/xepersian-nazanin": (1,),
        "fa/pdf/libreoffice": (1, 2),
    },
    "test": {
        "fa/pdf/word-circular-1": (1,),
        "fa/pdf/xepersian-roya": (1,),
        "fa/pdf/xepersian-niloofar": (1,),
    },
}
_CHARACTER_CLASSES = str.maketrans("’‘“”„—", '\'\'"""–') | str.maketrans("يك۰۱۲۳۴۵۶۷۸۹", "یک0123456789")
_find_words = regex.compile(r"[\p{L}\p{M}\d\ufffd]+").findall


@dataclass
class Sample:
    group: str
    book: str
    image: Image.Image
    reference: str


def simulate_scan(page: pymupdf.Page, seed: int) -> Image.Image:
    """Return `page` skewed, blurred, unevenly lit and noisy: in 1 bit for an odd `seed`, else as a JPEG."""
    random = np.random.default_rng(seed)
    pixmap = page.get_pixmap(dpi=DPI, colorspace=pymupdf.csGRAY)
    image = Image.frombytes("L", (pixmap.width, pixmap.height), pixmap.samples)
    image = image.rotate(random.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor=255)
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(0.7)), np.float32)
    pixels = (30 + 0.82 * pixels) * np.linspace(1, 0.88, image.width) + random.normal(0, 8, pixels.shape)
    if seed % 2:
        return Image.fromarray(np.where(pixels < 150, 0, 255).astype(np.uint8))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(stream := io.BytesIO(), "JPEG", quality=50)
    return Image.open(stream)


def load_samples(
    data: Path, groups: dict[str, dict[str, tuple[int, ...]]], profile: Profile
) -> Iterator[Sample]:
    seed = 0
    for group, books in groups.items():
        for name, page_numbers in books.items():
            path = data / f"{name}.pdf"
            lines, _ = decode_text_layer(path, Decoder(profile), Book(name))
            with pymupdf.open(path) as document:
                for number in page_numbers:
                    reference = " ".join(line.text for line in lines if line.page == number)
                    yield Sample(
                        group, name, simulate_scan(document[number - 1], seed := seed + 1), reference
                    )


def normalize_typography(text: str) -> str:
    """Unify quotation marks, dashes and digits, and remove the optional spaces around punctuation."""
    text = unicodedata.normalize("NFKC", text).translate(_CHARACTER_CLASSES)
    return regex.sub(r" (?=[:;!?»])|(?<=«) ", "", " ".join(text.split()))


def count_errors(lines: list[Line], reference: str) -> Counter[str]:
    """Return the character and word edit distances from `reference`, and the errors in confident lines."""
    reference, text = map(normalize_typography, (reference, " ".join(line.text for line in lines)))
    expected_words = _find_words(reference)
    words, is_kept = [], []
    for line in lines:
        line_words = _find_words(normalize_typography(line.text))
        words += line_words
        is_kept += [(line.confidence or 0) >= MIN_OCR_CONFIDENCE] * len(line_words)
    edits = Levenshtein.editops(words, expected_words)
    return Counter(
        characters=len(reference),
        character_errors=Levenshtein.distance(text, reference),
        words=len(expected_words),
        word_errors=len(edits),
        kept=sum(is_kept),
        kept_errors=sum(is_kept[edit.src_pos] for edit in edits if edit.tag != "insert"),
        pages=1,
    )


def list_engines(profile: Profile) -> dict[str, Engine]:
    engine, recognizer = load_engine(profile, Decoder(profile).scorer), find_recognizer(profile)
    if isinstance(engine, TesseractEngine):
        return {"Tesseract": engine}
    assert isinstance(engine, NetworkEngine) and engine.score_words and recognizer
    engines: dict[str, Engine] = {"Tiwizi": engine, "without the language model": NetworkEngine(recognizer)}
    if latin := find_tesseract_model(profile.model_copy(update={"code": "Latin"})):
        engines["Tesseract"] = TesseractEngine(latin)
        engines["Tesseract, corrected"] = CorrectedTesseractEngine(latin, engine.score_words)
    return engines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--persian", action="store_true", help="needs fas.traineddata")
    parser.add_argument("--only", nargs="+", help="the names of the engines to run")
    parser.add_argument("--by-book", action="store_true")
    arguments = parser.parse_args()
    profile = load_profile("fa" if arguments.persian else "kab")
    kabyle_groups = DEVELOPMENT_PAGES if arguments.development else TEST_PAGES
    groups = PERSIAN_PAGES if arguments.persian else kabyle_groups
    samples = list(load_samples(Path(os.environ["TIWIZI_DATA"]), groups, profile))
    print("| Engine | Pages | Words | CER | WER | Words kept | WER of those | CPU s per page |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name, engine in list_engines(profile).items():
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        for sample in samples if name in (arguments.only or [name]) else []:
            start_time = time.process_time()
            lines = build_lines(engine.read_sheet(sample.image), 1, DPI / 72, right_to_left=arguments.persian)
            milliseconds = round(1000 * (time.process_time() - start_time))
            counts = count_errors(lines, sample.reference) + Counter(milliseconds=milliseconds)
            for key in ("all", sample.book if arguments.by_book else sample.group):
                totals[key] += counts
        for key, total in totals.items():
            print(
                f"| {name} | {key} | {total['words']:,} "
                f"| {total['character_errors'] / total['characters']:.2%} "
                f"| {total['word_errors'] / total['words']:.1%} | {total['kept'] / total['words']:.0%} "
                f"| {total['kept_errors'] / max(total['kept'], 1):.1%} "
                f"| {total['milliseconds'] / total['pages'] / 1000:.2f} |"
            )


if __name__ == "__main__":
    main()
