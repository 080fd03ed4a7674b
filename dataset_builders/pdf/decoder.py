"""Deciphers lines of glyphs into Unicode, for PDFs and plain text, and records the keys that it used."""

import base64
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from tiwizi.charmodel.model import has_model, load_model
from tiwizi.dataset_builders.pdf.bidi import decipher_visually, reorder_lines
from tiwizi.dataset_builders.pdf.datatypes import (
    CIPHER_BASE,
    JOINER,
    PIXELS_PER_EM,
    UNSOLVED,
    Bitmap,
    Book,
    FontKey,
    Glyph,
    KeyEntry,
    Problem,
    WordUsage,
    build_key_table,
    get_cipher_symbol,
)
from tiwizi.dataset_builders.pdf.font_screening import decode_other_scripts, find_remapped_glyphs
from tiwizi.dataset_builders.pdf.keys import KeyFile, load_known_fonts
from tiwizi.dataset_builders.pdf.language_scoring import LanguageScorer, compose_marks, find_words
from tiwizi.dataset_builders.pdf.page_cleanup import convert_superscripts
from tiwizi.dataset_builders.pdf.paragraphs import Dehyphenator
from tiwizi.dataset_builders.pdf.priors import Priors
from tiwizi.dataset_builders.pdf.solver import MIN_CONFIDENCE, solve_keys
from tiwizi.dataset_builders.pdf.word_decoding import (
    assign_keys,
    decipher_text,
    lower_medial_capitals,
    remove_separator_boxes,
)
from tiwizi.dataset_builders.pdf.word_likelihood import strip_position_markers
from tiwizi.normalize import Normalizer
from tiwizi.profiles import Clitics, Profile

MAX_EXAMPLES = 5
MIN_SHAPE_MARGIN = 3.0
"""In nats: how much better another letter must fit a bitmap to count as a conflict."""


def build_font_keys(
    text: str,
    glyphs: Sequence[Glyph],
    keys: list[dict[int, str]],
    confidences: Sequence[float],
    scorer: LanguageScorer | None,
    tokens: list[tuple[str, int, int]] | None = None,
) -> list[FontKey]:
    """Return each font's key, with the counts in the ciphertext `text` and example words for the report.

    The first of `keys` is the main one. If there are others, `tokens` has each `(token, key index, count)`.
    """
    code_points = np.frombuffer(text.encode("utf-32-le"), "<u4")
    counts = np.bincount(
        code_points[code_points >= CIPHER_BASE] - CIPHER_BASE, minlength=len(glyphs)
    ).tolist()
    changed = {
        get_cipher_symbol(index)
        for index, glyph in enumerate(glyphs)
        if any(key[CIPHER_BASE + index] != glyph.mapped_text for key in keys)
        or confidences[index] < MIN_CONFIDENCE
    }
    usages: dict[str, dict[str, Counter[tuple[str, ...]]]] = defaultdict(lambda: defaultdict(Counter))
    plaintext_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for token, key_index, count in tokens or [
        (token, 0, count) for token, count in Counter(text.split()).items()
    ]:
        key = keys[key_index]
        for character in changed.intersection(token):
            plaintext_counts[character][key[ord(character)]] += count * token.count(character)
            parts = tuple(part.translate(key) for part in strip_position_markers(token).split(character))
            usages[character][key[ord(character)]][parts] += count

    name_counts = Counter((glyph.font, name) for glyph in glyphs for name in glyph.names)
    entries: dict[str, list[KeyEntry]] = defaultdict(list)
    totals: Counter[str] = Counter()
    for index, (glyph, plaintext, confidence) in enumerate(
        zip(glyphs, keys[0].values(), confidences, strict=True)
    ):
        totals[glyph.font] += counts[index]
        exceptions = {
            other: count
            for other, count in plaintext_counts[get_cipher_symbol(index)].most_common()
            if other != plaintext
        }
        is_reported = (
            plaintext not in (glyph.mapped_text, _strip_joining_form(glyph.mapped_text))
            or exceptions
            or (confidence < MIN_CONFIDENCE and plaintext in plaintext_counts[get_cipher_symbol(index)])
        )
        if counts[index] and is_reported:
            words = usages[get_cipher_symbol(index)]
            main_words = [parts for parts, _ in words[plaintext].most_common()]
            shape = _find_conflicting_shape(glyph, plaintext)
            entry = KeyEntry(
                name=glyph.names[-1 if name_counts[glyph.font, glyph.names[-1]] == 1 else 0],
                keystroke=glyph.keystroke,
                plaintext=plaintext if confidence >= MIN_CONFIDENCE and plaintext != UNSOLVED else None,
                count=counts[index],
                confidence=round(confidence, 3),
                examples=[compose_marks(plaintext.join(parts)) for parts in main_words[:MAX_EXAMPLES]],
                bitmap=_encode_png(glyph.bitmap) if glyph.bitmap else "",
                exceptions=exceptions,
                usages=[
                    WordUsage(list(parts), reading, count)
                    for reading, word_counts in words.items()
                    for parts, count in word_counts.most_common(MAX_EXAMPLES)
                ],
                shape_plaintext=shape,
                shape_conflicts=_list_broken_words(main_words, plaintext, shape, scorer)
                if shape and scorer
                else [],
            )
            entries[glyph.font].append(entry)
    return [
        FontKey(font, total, sorted(entries[font], key=lambda entry: -entry.count))
        for font, total in totals.most_common()
        if total
    ]


def _strip_joining_form(text: str) -> str:
    return unicodedata.normalize("NFKC", text) if text >= "\ufb50" else text


def _find_conflicting_shape(glyph: Glyph, plaintext: str) -> str | None:
    """Return the letter that the bitmap of `glyph` fits best, if it fits `plaintext` clearly less."""
    scores = {
        form.rstrip(JOINER): score
        for form, score in sorted(glyph.shape_scores.items(), key=lambda item: item[1])
    }
    if scores.get(plaintext, 0) > -MIN_SHAPE_MARGIN:
        return None
    return max(scores, key=scores.__getitem__)


def _list_broken_words(
    words: Sequence[tuple[str, ...]], plaintext: str, replacement: str, scorer: LanguageScorer
) -> list[str]:
    """Return the `words` that are known with `plaintext` between their parts, and not with `replacement`."""

    def is_known(parts: tuple[str, ...], letter: str) -> bool:
        return all(map(scorer.is_known, find_words(compose_marks(letter.join(parts)).lower())))

    broken = (parts for parts in words if is_known(parts, plaintext) and not is_known(parts, replacement))
    return list(dict.fromkeys(compose_marks(plaintext.join(parts)) for parts in broken))


def _encode_png(bitmap: Bitmap) -> str:
    """Return `bitmap` as a base64 PNG, black on white, with the baseline at a fixed height."""
    import pymupdf  # Plain text has no bitmaps, and must not need PyMuPDF.

    above = max(PIXELS_PER_EM + bitmap.top, 0)
    below = max(PIXELS_PER_EM * 4 // 3 - above - len(bitmap.pixels), 0)
    image = 255 - np.pad(bitmap.pixels, ((above, below), (4, 4)))
    pixmap = pymupdf.Pixmap(pymupdf.csGRAY, image.shape[1], image.shape[0], image.tobytes(), False)
    return base64.b64encode(pixmap.tobytes("png")).decode()


class Decoder:
    """Deciphers one book. Without statistics for `profile`, it only applies `key` to the text layer."""

    def __init__(self, profile: Profile, key: KeyFile | None = None, word_lists: Sequence[Path] = ()) -> None:
        self.profile, self.key, self._word_lists = profile, key, word_lists
        self.known_fonts = load_known_fonts(profile)
        can_solve = has_model(profile) and profile.code.endswith("_Latn")
        self.scorer = LanguageScorer(profile, word_lists) if can_solve else None

    def decode(
        self, lines: list[str], glyphs: Sequence[Glyph], book: Book, is_printed: bool = False
    ) -> list[str]:
        """Return the plaintext of each ciphertext line, and record font keys and OOV rates in `book`.

        If `is_printed`, the glyphs of each line are in visual order, from left to right.
        """
        text = "\n".join(lines)
        book.used_key = self.key is not None and (
            bool(self.key.sha256) or any(glyph.font in self.key.fonts for glyph in glyphs)
        )
        supplied = self.key.resolve_plaintexts(glyphs) if self.key else {}
        if is_printed and self.profile.code.endswith("_Arab"):
            return self.normalize_lines(self._solve_arabic(text, glyphs, supplied, book))
        supplied = decode_other_scripts(text, glyphs) | supplied
        decipher = self._solve_latin if self.scorer else self._apply_text_layer
        text = decipher(text, glyphs, supplied, book)
        text = reorder_lines(text, self.profile.direction == "rtl") if is_printed else text
        decoded = self.normalize_lines(text)
        if self.scorer:
            book.oov_rate_after = self._compute_oov_rate("\n".join(decoded))
        return decoded

    def _solve_arabic(self, text: str, glyphs: Sequence[Glyph], supplied: dict[int, str], book: Book) -> str:
        """Return the plaintext, in logical order, of the printed Arabic-script ciphertext `text`."""
        # These modules need PyMuPDF, which plain text does not.
        from tiwizi.dataset_builders.pdf.arabic_shapes import clean_joining
        from tiwizi.dataset_builders.pdf.arabic_solver import solve_arabic_keys

        model = load_model(self.profile, self._word_lists) if has_model(self.profile) else None
        solution = solve_arabic_keys(text, glyphs, self.profile, model, supplied)
        # Reversing the text puts the example words in logical order.
        book.fonts = build_font_keys(
            text[::-1], glyphs, [build_key_table(solution.plaintexts)], solution.confidences, None
        )
        key = build_key_table(
            plaintext + suffix if confidence >= MIN_CONFIDENCE else UNSOLVED
            for plaintext, suffix, confidence in zip(
                solution.plaintexts, solution.suffixes, solution.confidences, strict=True
            )
        )
        return clean_joining(reorder_lines(decipher_visually(text, glyphs, key), True))

    def _solve_latin(self, text: str, glyphs: Sequence[Glyph], supplied: dict[int, str], book: Book) -> str:
        assert self.scorer
        priors = Priors(self.profile, self.scorer.model.letters)
        solution = solve_keys(text, glyphs, priors, self.scorer, {})
        # A supplied mapping that agrees with the solver is not fixed, so per-word exceptions still apply.
        corrections = {
            index: plaintext
            for index, plaintext in supplied.items()
            if plaintext != solution.plaintexts[index] or solution.confidences[index] < MIN_CONFIDENCE
        }
        plaintexts = [corrections.get(*item) for item in enumerate(solution.plaintexts)]
        cleaned_text = remove_separator_boxes(text, glyphs, plaintexts, self.scorer)
        if corrections or cleaned_text != text:
            solution = solve_keys(text := cleaned_text, glyphs, priors, self.scorer, corrections)
        assignment = assign_keys(solution, glyphs, self.scorer)
        ciphertext = solution.ciphertext
        usages = Counter(zip(ciphertext.sequence.tolist(), assignment.key_indexes.tolist(), strict=True))
        book.fonts = build_font_keys(
            text,
            glyphs,
            assignment.keys,
            solution.confidences,
            self.scorer,
            [(ciphertext.types[type_id], key, count) for (type_id, key), count in usages.most_common()],
        )
        book.oov_rate_before = self._compute_oov_rate(
            text.translate(build_key_table(glyph.mapped_text or UNSOLVED for glyph in glyphs))
        )
        return lower_medial_capitals(
            decipher_text(solution, assignment), self.profile.lookalikes, self.scorer
        )

    def _apply_text_layer(
        self, text: str, glyphs: Sequence[Glyph], supplied: dict[int, str], book: Book
    ) -> str:
        """Decipher `text` without statistics. A glyph that seems remapped is unsolved unless `supplied`."""
        remapped = find_remapped_glyphs(text, glyphs, self.profile) - supplied.keys()
        key = build_key_table(
            UNSOLVED if index in remapped else supplied.get(index, glyph.keystroke or UNSOLVED)
            for index, glyph in enumerate(glyphs)
        )
        if remapped:
            message = (
                f"it has a legacy font, which cannot be solved without statistics for {self.profile.code}: "
                "run `tiwizi statistics`, or complete the font's key"
            )
            book.problems.append(Problem("undecoded-font", message))
        confidences = [float(plaintext != UNSOLVED) for plaintext in key.values()]
        book.fonts = build_font_keys(text, glyphs, [key], confidences, None)
        return (
            decipher_visually(text, glyphs, key) if self.profile.direction == "rtl" else text.translate(key)
        )

    def build_dehyphenator(self, lines: list[str]) -> Dehyphenator:
        if self.scorer is None:
            return Dehyphenator(None, lines)
        return Dehyphenator(self.scorer.model, lines, self.scorer.foreign_models, self.profile.clitics.before)

    def normalize_lines(self, text: str) -> list[str]:
        """Return the lines of `text` in NFC, with the language's look-alike letters folded."""
        return self._normalizer(compose_marks(convert_superscripts(text))).split("\n")

    @cached_property
    def _normalizer(self) -> Normalizer:
        """The profile's normalizer, without the rules that would change the author's spelling."""
        rules = [
            rule
            for rule in self.profile.rules
            if not any(letter in rule.find.lower() for letter in self.known_fonts.older_letters)
            and "\u200c" not in (rule.replace or "")
        ]
        return Normalizer(self.profile.model_copy(update={"rules": rules, "clitics": Clitics()}))

    def _compute_oov_rate(self, text: str) -> float:
        assert self.scorer
        words = Counter(find_words(text.lower()))
        oov_count = sum(count for word, count in words.items() if not self.scorer.is_known(word))
        return oov_count / max(words.total(), 1)
