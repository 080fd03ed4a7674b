"""Converts printed lines with right-to-left text from visual to logical order.

The Unicode bidirectional algorithm goes the other way, but is nearly its own inverse. It cannot tell that a
number or a bracket belonged to a Latin phrase, so those phrases are set aside while it runs.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import regex

from tiwizi.dataset_builders.pdf.datatypes import CIPHER_BASE, Bitmap, Glyph, Line, get_cipher_symbol

ARABIC_LETTER_MARK = "\u061c"
"""An invisible right-to-left letter. After it, a hyphen does not join two numbers into one."""
BRACKET_PAIRS = ["()", "[]", "{}", "«»", "‹›", "<>"]
_PAIR_BY_BRACKET = {bracket: pair for pair in BRACKET_PAIRS for bracket in pair}

_RTL = r"[\p{Bidi_Class=R}\p{Bidi_Class=AL}]"
_LTR = r"\p{Bidi_Class=L}"
_find_rtl = regex.compile(_RTL).findall
_search_rtl = regex.compile(_RTL).search
_find_ltr = regex.compile(_LTR).findall
# A comma that follows a space belongs to the right-to-left sentence around two phrases.
_LTR_PHRASE = regex.compile(
    rf"(?:[0-9]+(?:[.,-][0-9]+)*-?|[\\/$#@]+)?{_LTR}"
    rf"(?:(?:(?!{_RTL}| [،,.:؛]\w|[۰-۹]).)*(?:{_LTR}|[0-9]))?[\p{{M}}+#/%]*"
    # A vowel mark is set aside too, since the algorithm would move it across its letter.
    r"|\p{M}"
)


def flip_ligature(plaintext: str) -> str:
    """Return the `plaintext` of one glyph in visual order."""
    return plaintext[::-1] if _search_rtl(plaintext) else plaintext


def reorder_lines(text: str, right_to_left: bool) -> str:
    """Convert each line of `text` to logical order. Its brackets are those that the page shows."""
    if not right_to_left and not _search_rtl(text):
        return text
    from bidi import get_display  # Plain text is never reordered, and must not need the `pdf` extra.

    lines = []
    is_rtl = right_to_left
    for line in text.split("\n"):
        rtl_count, ltr_count = len(_find_rtl(line)), len(_find_ltr(line))
        # A line of numbers has the direction of the line before it.
        if rtl_count or ltr_count:
            is_rtl = rtl_count > (0 if right_to_left else ltr_count)
        if is_rtl:
            line = _reorder_rtl_line(line, get_display)
        elif rtl_count:
            line = str(get_display(line, base_dir="L"))
        lines.append(line)
    return "\n".join(lines)


def _reorder_rtl_line(line: str, get_display: Callable[..., str | bytes]) -> str:
    phrases: list[str] = []
    skeleton, position = "", 0
    line = line.replace(ARABIC_LETTER_MARK, "")
    while match := _LTR_PHRASE.search(line, position):
        start, stop = _balance_brackets(line, *match.span(), position)
        phrases.append(line[start:stop])
        skeleton += line[position:start] + ARABIC_LETTER_MARK
        position = stop
    # The last mark, which has no phrase, starts the line.
    skeleton += line[position:] + ARABIC_LETTER_MARK
    _, first, *others = str(get_display(skeleton[::-1], base_dir="R"))[::-1].split(ARABIC_LETTER_MARK)
    return first + "".join(phrase + other for phrase, other in zip(reversed(phrases), others, strict=True))


def _balance_brackets(line: str, start: int, stop: int, min_start: int) -> tuple[int, int]:
    """Return the span `start` to `stop` of `line` with the adjacent brackets that pair with its own."""
    for opening, closing in map(tuple, BRACKET_PAIRS):
        excess = line.count(opening, start, stop) - line.count(closing, start, stop)
        stop += excess > 0 and line[stop : stop + 1] == closing
        start -= excess < 0 and start > min_start and line[start - 1] == opening
    return start, stop


def decipher_visually(text: str, glyphs: Sequence[Glyph], key: dict[int, str]) -> str:
    """Return the ciphertext `text` deciphered with `key`, as `reorder_lines` expects it."""
    visual_key = {code_point: flip_ligature(plaintext) for code_point, plaintext in key.items()}
    return text.translate(visual_key | _find_drawn_brackets(text, glyphs, key))


def _find_drawn_brackets(text: str, glyphs: Sequence[Glyph], key: dict[int, str]) -> dict[int, str]:
    """Return, by code point in `key`, the bracket that each bracket glyph of the ciphertext `text` draws.

    Some producers map a mirrored bracket to the character that was typed, and others to its shape.
    """
    brackets = {}
    for index, glyph in enumerate(glyphs):
        if glyph.glyph_id is not None and (pair := _PAIR_BY_BRACKET.get(key[CIPHER_BASE + index])):
            symbol = get_cipher_symbol(index)
            leftness = (
                _measure_leftward_bulge(glyph.bitmap)
                if glyph.bitmap
                else len(re.findall(f"{symbol}\\S", text)) - len(re.findall(f"\\S{symbol}", text))
            )
            if leftness:
                brackets[CIPHER_BASE + index] = pair[leftness < 0]
    return brackets


def _measure_leftward_bulge(bitmap: Bitmap) -> float:
    """Return how far, in pixels, the middle rows of `bitmap` lie to the left of its top and bottom rows."""
    pixels = bitmap.pixels
    centers = (pixels @ np.arange(pixels.shape[1])) / pixels.sum(axis=1).clip(min=1)
    margin = len(centers) // 6 + 1
    return float(np.mean([*centers[:margin], *centers[-margin:]]) - centers[len(centers) // 2])


def mirror_lines(lines: list[Line]) -> list[Line]:
    """Return the `lines` of a right-to-left book with coordinates in which each line starts at `left`."""
    columns: dict[tuple[int, int], list[Line]] = defaultdict(list)
    for line in lines:
        columns[line.column_id].append(line)
    # Twice the center of each column, about which a left-to-right line keeps its orientation.
    axes = {
        column_id: min(line.left for line in column) + max(line.right for line in column)
        for column_id, column in columns.items()
    }
    return [
        replace(line, left=line.left - axes[line.column_id], right=line.right - axes[line.column_id])
        if _find_ltr(line.text)
        and not _search_rtl(line.text)
        and _is_flush_left(line, columns[line.column_id])
        else replace(line, left=-line.right, right=-line.left)
        for line in lines
    ]


def _is_flush_left(line: Line, column: list[Line]) -> bool:
    return line.left - min(other.left for other in column) < 3 * line.size
