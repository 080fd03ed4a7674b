"""The data that the decoding steps exchange: glyphs, lines of ciphertext, and the decoded book."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tiwizi.errors import TiwiziError
from tiwizi.sentences import split_sentences

# Glyph n of a book is written as the cipher symbol chr(CIPHER_BASE + n). The ciphertext is then an ordinary
# string, which `re` can search and `str.translate` can decipher.
CIPHER_BASE = 0x10000
PIXELS_PER_EM = 56
MAX_MARK_WIDTH = 0.05
"""In ems."""
NOTDEF_GLYPH_ID = 0
"""The id of `.notdef`, the box that a font draws for a missing character."""
MIN_OCR_CONFIDENCE = 0.9
"""A sentence with a less confident line is held back."""
UNSOLVED = "\ufffd"
JOINER = "\u200d"
"""In `Glyph.shape_scores`, it follows an Arabic letter in a form that joins the next letter."""
PREPOSED_MARK = "→"
"""Prefix of a plaintext whose combining mark belongs to the next letter, not the previous one."""
SUPERSCRIPT_DELIMITER = "‸"
"""Encloses raised glyphs until they are deciphered."""
SYMBOL_AREA = range(0xF020, 0xF100)
"""Where symbol-encoded fonts put the keystrokes 0x20 to 0xFF."""


@dataclass(frozen=True)
class Bitmap:
    """A rendered glyph: 8-bit coverage, and the pixel offset of its top left corner from the origin."""

    pixels: NDArray[np.uint8]
    left: int
    top: int


@dataclass
class Glyph:
    """One distinct glyph of one font, which is one symbol of the substitution cipher."""

    font: str
    mapped_text: str
    """The text that the font's ToUnicode map gives, or "" if it has no entry."""
    glyph_id: int | None = None
    bitmap: Bitmap | None = None
    """None if the font is not embedded, or the glyph is blank."""
    width: float | None = None
    """Its advance, in ems."""
    is_blank: bool = False
    """Whether its font is embedded and draws nothing for it."""
    is_hidden: bool = False
    """Whether it is in an invisible text layer, such as OCR adds to a scan."""
    shape_scores: dict[str, float] = field(default_factory=dict)
    """The log-likelihood of `bitmap` for each plaintext, shifted so that the maximum is 0."""
    table_texts: tuple[str, ...] = ()
    """The characters that the embedded font's own tables give for it, read only for right-to-left books."""
    shape_distance: float = 0.0
    """The squared distance from `bitmap` to the nearest reference glyph."""

    @property
    def is_symbol_encoded(self) -> bool:
        return len(self.mapped_text) == 1 and ord(self.mapped_text) in SYMBOL_AREA

    @cached_property
    def is_rtl_mark(self) -> bool:
        """Whether it may be a vowel mark in a right-to-left book: mapped as one, or drawn with no advance."""
        if self.bitmap and self.width is not None and self.width < MAX_MARK_WIDTH:
            return not "\u0300" <= self.keystroke < "\u0370"
        return (
            len(self.keystroke) == 1
            and self.keystroke > "\u0590"
            and unicodedata.combining(self.keystroke) > 0
        )

    @property
    def names(self) -> list[str]:
        """The names that a key file may use for this glyph, the most specific first."""
        return [
            name
            for name in (
                f"#{self.glyph_id}" * (self.glyph_id is not None),
                self.keystroke or self.mapped_text,
            )
            if name and name != " "
        ]

    @cached_property
    def keystroke(self) -> str:
        """The character that the author typed. Private-use code points outside `SYMBOL_AREA` are dropped."""
        if self.is_symbol_encoded:
            return bytes([ord(self.mapped_text) & 0xFF]).decode("cp1252", "ignore")
        return "".join(character for character in self.mapped_text if unicodedata.category(character) != "Co")


@dataclass
class Line:
    """A printed line. Coordinates are in points from the top left corner of the page."""

    text: str
    page: int
    left: float
    right: float
    baseline: float
    size: float
    column: int = 0
    """The index of its column on the page, in reading order."""
    is_letterspaced: bool = False
    """Whether its letters are spread so evenly that word spaces may be undetectable."""
    confidence: float | None = None
    """From 0 to 1, if the line was read by OCR."""
    cell_starts: tuple[int, ...] = ()
    """The index of each word that follows a gap as wide as that between the cells of a table."""
    is_note: bool = False
    starts_note: bool = False

    @property
    def column_id(self) -> tuple[int, int]:
        return self.page, self.column


def get_cipher_symbol(index: int) -> str:
    """Return the character that represents glyph `index` in the ciphertext."""
    return chr(CIPHER_BASE + index)


def build_key_table(plaintexts: Iterable[str]) -> dict[int, str]:
    """Return a `str.translate` table from cipher symbols to `plaintexts`, which are in glyph order."""
    return dict(enumerate(plaintexts, CIPHER_BASE))


class UnreadableBookError(TiwiziError):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(reason, message)


@dataclass(frozen=True)
class Problem:
    """A defect of a file or of one page, which makes its text missing or unusable."""

    reason: str
    """`encrypted`, `broken`, `repaired`, `empty`, `needs-ocr`, `garbage-text` or `undecoded-font`."""
    message: str
    page: int | None = None
    """None if it concerns the whole file."""


@dataclass(frozen=True)
class TermPair:
    """A term in the book's language, and its translation."""

    term: str
    translation: str
    language: str
    """The ISO 639-3 code of `translation`."""


@dataclass(frozen=True)
class Passage:
    text: str
    page: int
    """The 1-based page where it starts, or the line number in a text file."""
    _: KW_ONLY
    kind: Literal["note", "glossary"] | None = None
    """None for running text."""
    pairs: tuple[TermPair, ...] = ()
    """The translations that a glossary entry gives."""
    confidence: float | None = None
    """The lowest confidence of its lines, if it was read by OCR."""


@dataclass(frozen=True)
class RejectedPassage(Passage):
    """A passage that is kept out of a corpus."""

    reason: str
    """Such as `unsolved-glyph`, `undecoded-font` or `garbage-text`."""


@dataclass(frozen=True)
class WordUsage:
    """A word in which a glyph was read as `plaintext`, `count` times."""

    parts: list[str]
    """The deciphered text around the glyph: joined by a letter, it is the word with that letter."""
    plaintext: str
    count: int


@dataclass(frozen=True)
class KeyEntry:
    """The solver's result for one glyph, with the evidence that the report shows."""

    name: str
    """The glyph's name in a key file: its keystroke, or `#` and its glyph id."""
    keystroke: str
    plaintext: str | None
    """None if it is unsolved."""
    count: int
    confidence: float
    examples: list[str]
    bitmap: str = ""
    """A PNG file in base64, if the font is embedded."""
    exceptions: dict[str, int] = field(default_factory=dict)
    """The count of each other plaintext that the glyph was given in individual words."""
    usages: list[WordUsage] = field(default_factory=list)
    """The most frequent words for each plaintext that the glyph was given."""
    shape_plaintext: str | None = None
    """The letter that `bitmap` resembles, if that is clearly not `plaintext`."""
    shape_conflicts: list[str] = field(default_factory=list)
    """The known words that `shape_plaintext` would turn into unknown ones, the most frequent first."""


@dataclass(frozen=True)
class FontKey:
    font: str
    count: int
    """The number of occurrences of all its glyphs."""
    entries: list[KeyEntry]
    """The glyphs that differ from the text layer, the most frequent first."""


@dataclass
class Book:
    """The result of decoding one file."""

    name: str
    passages: list[Passage] = field(default_factory=list)
    """Every paragraph, with U+FFFD for each unsolved glyph."""
    noise_pages: list[RejectedPassage] = field(default_factory=list)
    """Pages or lines that are held back whole, such as a text layer in no known language."""
    problems: list[Problem] = field(default_factory=list)
    fonts: list[FontKey] = field(default_factory=list)
    oov_rate_before: float | None = None
    """The fraction of out-of-vocabulary words in the raw text layer. None without statistics."""
    oov_rate_after: float | None = None
    respaced_line_count: int = 0
    """The number of lines whose missing word spaces were inferred."""
    sha256: str = ""
    used_key: bool = False
    """Whether one of the supplied key files applies to this book."""
    title: str | None = None
    """The title in a PDF's metadata."""
    page_count: int | None = None
    """None for a text file."""

    def list_solved_passages(self) -> list[Passage]:
        """Return the passages without the sentences that contain an unsolved glyph."""
        return [passage for passage, is_solved in self._split_by_solved() if is_solved]

    @property
    def paragraphs(self) -> list[str]:
        """The text of the fully solved passages."""
        return [passage.text for passage in self.list_solved_passages()]

    @property
    def held_back(self) -> list[RejectedPassage]:
        """The noise pages and the sentences with an unsolved glyph, in page order."""
        is_undecoded = any(problem.reason == "undecoded-font" for problem in self.problems)
        reason = "undecoded-font" if is_undecoded else "unsolved-glyph"
        unsolved = [
            RejectedPassage(run.text, run.page, reason, kind=run.kind, confidence=run.confidence)
            for run, is_solved in self._split_by_solved()
            if not is_solved
        ]
        return sorted(unsolved + self.noise_pages, key=lambda passage: passage.page)

    def _split_by_solved(self) -> Iterator[tuple[Passage, bool]]:
        """Yield each run of consecutive solved or unsolved sentences, and whether it is solved."""
        for passage in self.passages:
            if UNSOLVED not in passage.text or passage.pairs:
                yield passage, True
                continue
            sentences = split_sentences(passage.text)
            for is_solved, run in groupby(sentences, lambda sentence: UNSOLVED not in sentence):
                yield replace(passage, text=" ".join(run)), is_solved
