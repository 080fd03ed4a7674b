"""The part of `benchmarks.decoding` that scores real books. Nobody has transcribed these PDFs.

Their reference is a model-labelled table for each font, applied blindly, so a French name in a legacy font
counts against the solver. The two text files are scored against a person's edited conversion.
"""

import os
import re
import shutil
from difflib import SequenceMatcher
from pathlib import Path

from tiwizi.dataset_builders.pdf.datatypes import Book, Glyph, build_key_table
from tiwizi.dataset_builders.pdf.decoder import Decoder
from tiwizi.dataset_builders.pdf.extraction import read_pages
from tiwizi.dataset_builders.pdf.glyph_classifier import load_glyph_classifier
from tiwizi.dataset_builders.pdf.keys import FONTS_FILENAME, load_known_fonts
from tiwizi.dataset_builders.pdf.language_scoring import compose_marks
from tiwizi.dataset_builders.pdf.legacy_text import decode_text
from tiwizi.normalize import Normalizer
from tiwizi.profiles import Profile, load_profile
from tiwizi.textfiles import read_text

BOOKS = ["aberrani", "agu", "animal-farm", "entretien", "feraoun", "journal", "sinistri", "ttrad"]
CONVERTED = ["032-abdellah-arkoub", "uzzuntayri"]
ENCODING_OF_FONT = {
    "Tayma": "tayma",
    "AMAZ": "amaz",
    "Humanist": "humanist",
    "Amazigh": "common",
    "Footlight": "common",
}
FERAOUN_TAYMA_PAGE = 11
"""From here on, Tayma keystrokes are set in the Bangle font."""


def print_real_book_errors(data: Path, profile: Profile, temporary_directory: Path) -> None:
    profiles = profile, _remove_known_encodings(profile, temporary_directory)
    print("| Book | Enciphered words | Wrong | Wrong with no known encodings |\n|---|---|---|---|")
    for label, names, score in (
        ("PDFs", BOOKS, _count_pdf_errors),
        ("text files", CONVERTED, _count_text_errors),
    ):
        totals = [0, 0, 0]
        for name in names:
            (words, wrong), (_, wrong_without_encodings) = (
                score(data / "kab", name, profile, solver_profile) for solver_profile in profiles
            )
            totals = [
                total + count
                for total, count in zip(totals, (words, wrong, wrong_without_encodings), strict=True)
            ]
            print(f"| {name} | {words:,} | {wrong} | {wrong_without_encodings} |")
        print(f"| all {label} | {totals[0]:,} | {totals[1] / totals[0]:.2%} | {totals[2] / totals[0]:.2%} |")


def _remove_known_encodings(profile: Profile, temporary_directory: Path) -> Profile:
    directory = Path(shutil.copytree(profile.directory, temporary_directory / "blind", dirs_exist_ok=True))
    (directory / FONTS_FILENAME).write_text(
        load_known_fonts(profile).model_dump_json(exclude={"encodings"}), encoding="utf-8"
    )
    return load_profile(directory)


def _count_pdf_errors(data: Path, name: str, profile: Profile, solver_profile: Profile) -> tuple[int, int]:
    glyphs, lines, _ = read_pages(data / f"pdf/{name}.pdf")
    known, normalizer = load_known_fonts(profile), Normalizer(profile)
    load_glyph_classifier(
        profile.letters + known.older_letters, tuple(profile.lookalikes.items())
    ).score_glyphs(glyphs)
    decoded = Decoder(solver_profile).decode([line.text for line in lines], glyphs, Book(name))

    def get_reference(glyph: Glyph, *, tayma: bool) -> str:
        if glyph.is_blank and glyph.keystroke not in "–—":
            return ""
        encoding = next(
            (encoding for start, encoding in ENCODING_OF_FONT.items() if glyph.font.startswith(start)), None
        )
        if name == "entretien" and encoding == "tayma":
            encoding = "common"
        table = {"&": "ɛ"} if encoding is None else {"à": "Č"} | known.encodings[encoding]
        return (table | known.encodings["tayma"] if tayma and "Bangle" in glyph.font else table).get(
            glyph.keystroke, glyph.keystroke
        )

    early, late = (
        build_key_table(get_reference(glyph, tayma=tayma) for glyph in glyphs) for tayma in (False, True)
    )
    keystroke_key = build_key_table(glyph.keystroke for glyph in glyphs)
    words = wrong = 0
    for line, actual in zip(lines, decoded, strict=True):
        found_words = [normalizer(word) for word in actual.split()]
        for word in line.text.split():
            expected = compose_marks(word.translate(late if line.page >= FERAOUN_TAYMA_PAGE else early))
            if expected and expected != word.translate(keystroke_key):
                words += 1
                wrong += _is_wrong(normalizer(expected), found_words, actual)
    return words, wrong


def _count_text_errors(data: Path, name: str, profile: Profile, solver_profile: Profile) -> tuple[int, int]:
    """Return the counts of enciphered and of wrong words, among those that the human conversion kept."""
    legacy, converted = (
        read_text(data / f"legacy-text/{name}.{kind}.txt") for kind in ("legacy", "converted")
    )
    normalizer = Normalizer(profile)
    encoded_keys = "".join(load_known_fonts(profile).encodings["common"])
    find_words = re.compile(rf"[\w\ufffd{encoded_keys}]+").findall
    keystroke = find_words(re.sub(r"-\s*\n\s*", "-", legacy))
    actual = find_words(" ".join(passage.text for passage in decode_text(legacy, solver_profile).passages))
    keystroke, actual = ([word for word in words if not word.isdigit()] for words in (keystroke, actual))
    vocabulary = set(find_words(normalizer(converted).lower()))
    listed, words, wrong = "\n".join(vocabulary), 0, 0
    for keystrokes, word in _align_words(keystroke, actual, encoded_keys):
        pattern = re.sub(f"[{encoded_keys}]", f"[{profile.special_letters}]", keystrokes).lower()
        if pattern != keystrokes.lower() and (accepted := re.findall(f"(?m)^{pattern}$", listed)):
            words += 1
            wrong += _is_wrong(normalizer(word).lower(), accepted, keystrokes)
    return words, wrong


def _align_words(keystroke: list[str], actual: list[str], encoded_keys: str) -> list[tuple[str, str]]:
    def strip_to_plain_letters(words: list[str]) -> list[str]:
        return [re.sub(f"[^A-Za-z]|[{encoded_keys}]", "", word) for word in words]

    blocks = SequenceMatcher(
        None, strip_to_plain_letters(keystroke), strip_to_plain_letters(actual), autojunk=False
    ).get_matching_blocks()
    return [
        (keystroke[block.a + step], actual[block.b + step]) for block in blocks for step in range(block.size)
    ]


def _is_wrong(word: str, accepted: list[str], context: str) -> bool:
    if word not in accepted and os.environ.get("SHOW_ERRORS"):
        print("   ", word, "|", context)
    return word not in accepted
