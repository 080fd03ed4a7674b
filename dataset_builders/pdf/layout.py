"""Page layout analysis: from glyph positions to columns, lines and word spaces, in reading order."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from statistics import median
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from tiwizi.dataset_builders.pdf.datatypes import (
    CIPHER_BASE,
    SUPERSCRIPT_DELIMITER,
    Line,
)
from tiwizi.dataset_builders.pdf.fonts import FontTable

MIN_GUTTER = 0.8
"""The minimum gap between columns. Lengths in this module's constants are in ems."""
MIN_PROSE_WIDTH = 9

MIN_WORD_GAP = 0.15
MIN_SPACE_WIDTH = 0.05
MIN_LETTERSPACING = 0.008
MAX_OVERPRINT_OFFSET = 0.12
LARGE_SIZE_RATIO = 1.7
MIN_CELL_GAP = 1.2
MIN_SUPERSCRIPT_RISE, MAX_SUPERSCRIPT_SIZE, MAX_SUPERSCRIPT_GLYPHS = 0.15, 0.85, 12
COMBINING_BY_SPACING_ACCENT = dict(
    zip(
        ".ˇ˘´`^ˆ¨¸˙~˜",
        "\u0323\u030c\u0306\u0301\u0300\u0302\u0302\u0308\u0327\u0307\u0303\u0303",
        strict=True,
    )
)


@dataclass(slots=True)
class TextRun:
    """Glyphs `start` to `stop` of a page, drawn consecutively on one baseline."""

    start: int
    stop: int
    left: float
    right: float
    baseline: float
    size: float


Row = list[TextRun]


def split_columns(runs: list[TextRun], right_to_left: bool = False) -> list[list[Row]]:
    """Group `runs` into columns in reading order, each a list of rows from the top."""
    if right_to_left:
        # A gutter is found from the aligned edges where lines start.
        mirrored = split_columns(list(map(_mirror_run, runs)))
        return [[list(map(_mirror_run, row)) for row in column] for column in mirrored]
    rows = _group_rows(runs)
    steps = [below[0].baseline - above[0].baseline for above, below in pairwise(rows)]
    # A header or page number is set apart from the body and belongs to no column.
    min_margin_gap = 1.4 * max(median(steps), median(run.size for run in runs)) if len(steps) > 2 else None
    first = 1 if min_margin_gap and steps[0] > min_margin_gap else 0
    last = len(rows) - (1 if min_margin_gap and steps[-1] > min_margin_gap else 0)
    body = list(_split_recursively(rows[first:last]))
    if len(body) == 1:
        return [rows]
    return [column for column in (rows[:first], *body, rows[last:]) if column]


def _mirror_run(run: TextRun) -> TextRun:
    return replace(run, left=-run.right, right=-run.left)


def _group_rows(runs: list[TextRun]) -> list[Row]:
    """Group `runs` by baseline. A row's longest run comes first, so a superscript cannot set its baseline."""
    rows: list[Row] = []
    for run in sorted(runs, key=lambda run: run.baseline):
        longest = rows[-1][0] if rows else None
        # The tolerance admits a half-size superscript, but not the line under a display capital.
        if longest and run.baseline - longest.baseline < min(
            0.5 * max(run.size, longest.size), 0.9 * min(run.size, longest.size)
        ):
            is_longer = run.stop - run.start > longest.stop - longest.start
            rows[-1].insert(0 if is_longer else len(rows[-1]), run)
        else:
            rows.append([run])
    return rows


def _split_recursively(rows: list[Row]) -> Iterator[list[Row]]:
    """Split `rows` at the tallest gutter, and repeat in each block (recursive XY-cut)."""
    best = max(_find_gutters(rows), default=None)
    if best is None:
        if rows:
            yield rows
        return
    _, edge, start, stop = best
    if stop < len(rows):
        stop = _trim_trailing_heading(rows, edge, stop)
    left, right = (_group_rows(column) for column in _split_at_edge(rows[start:stop], edge))
    for block in (rows[:start], left, right, rows[stop:]):
        yield from _split_recursively(block)


def _trim_trailing_heading(rows: list[Row], edge: float, stop: int) -> int:
    """Return `stop` moved above the heading of any full-width text that follows the columns."""
    for index in range(stop - 1, 1, -1):
        if any(run.left >= edge for run in rows[index]):
            break
        if rows[index][0].baseline - rows[index - 1][0].baseline > 1.8 * rows[index - 1][0].size:
            stop = index
    return stop


def _find_gutters(rows: list[Row]) -> Iterator[tuple[int, float, int, int]]:
    """Yield `(row_count, right_edge, start_row, stop_row)` for each blank strip between two columns."""
    runs = [run for row in rows for run in row]
    if len(runs) < 3:
        return
    em = median(run.size for run in runs)
    margin = min(run.left for run in runs)
    edges = Counter(round(run.left) - 1 for run in runs if run.left > margin + 2 * em)
    for edge, _ in edges.most_common(8):
        gutter_left = edge + 1.5 - MIN_GUTTER * em
        crossed = [any(run.left < edge and run.right > gutter_left for run in row) for row in rows]
        start = 0
        for is_blocked, group in groupby(crossed):
            stop = start + len(list(group))
            if (
                not is_blocked
                and stop - start > 1
                and _are_columns(*_split_at_edge(rows[start:stop], edge), em)
            ):
                yield stop - start, edge, start, stop
            start = stop


def _split_at_edge(rows: list[Row], edge: float) -> tuple[list[TextRun], list[TextRun]]:
    runs = [run for row in rows for run in row]
    return [run for run in runs if run.left < edge], [run for run in runs if run.left >= edge]


def _are_columns(left: list[TextRun], right: list[TextRun], em: float) -> bool:
    """Return whether `left` and `right` are separate columns, as opposed to cells of the same rows."""
    if not left or not right:
        return False
    column_rows = _group_rows(left), _group_rows(right)
    top = max(column[0][0].baseline for column in column_rows) - em
    bottom = min(column[-1][0].baseline for column in column_rows) + em
    parallel_row_count = min(sum(top < row[0].baseline < bottom for row in column) for column in column_rows)
    width = min(
        median(max(run.right for run in row) - min(run.left for run in row) for row in column)
        for column in column_rows
    )
    # Text drawn straight across the gap is a table or a speaker's name, unless both sides are prose.
    baseline_by_index = {index: run.baseline for run in left for index in (run.start, run.stop)}
    crossing_count = sum(
        any(abs(baseline_by_index.get(index, -em) - run.baseline) < em / 2 for index in (run.start, run.stop))
        for run in right
    )
    if 2 * crossing_count < len(column_rows[1]):
        return parallel_row_count >= 2 or (
            parallel_row_count == 1 and not crossing_count and width > MIN_PROSE_WIDTH * em
        )
    gap = min(run.left for run in right) - max(run.right for run in left)
    return width > MIN_PROSE_WIDTH * em and parallel_row_count >= (2 if gap > 2 * em else 4)


@dataclass
class GlyphPositions:
    """Parallel arrays for the visible glyphs of a page, in drawing order. `glyph` indexes the font table."""

    glyph: NDArray[np.int64]
    left: NDArray[np.float64]
    right: NDArray[np.float64]
    baseline: NDArray[np.float64]
    size: NDArray[np.float64]
    after_space: NDArray[np.bool_]
    min_space_width: float
    """A space glyph that leaves a narrower gap stands for a zero-width character."""

    def select(self, indexes: NDArray[np.int64]) -> Self:
        """Return the positions at `indexes`, in that order."""
        arrays = {name: value[indexes] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **cast(dict[str, Any], arrays))


def build_lines(positions: GlyphPositions, fonts: FontTable, page: int, right_to_left: bool) -> list[Line]:
    """Return the ciphertext lines formed by the glyphs at `positions`, in reading order."""
    runs = _remove_watermarks(_split_runs(positions), positions, fonts)
    _align_drop_capitals(runs, positions)
    columns = split_columns(runs, right_to_left)
    rows = [(column_index, row) for column_index, column in enumerate(columns) for row in column]
    orders = [_order_glyphs(row, positions, fonts) for _, row in rows]
    is_raised = _find_superscripts([row for _, row in rows], positions, fonts)
    delimiter = fonts.register_synthetic_glyph(SUPERSCRIPT_DELIMITER) if is_raised.any() else 0
    return [
        Line(
            text,
            page,
            min(run.left for run in row),
            max(run.right for run in row),
            row[0].baseline,
            row[0].size,
            column_index,
            is_letterspaced,
            cell_starts=cell_starts,
        )
        for (column_index, row), text, is_letterspaced, cell_starts in zip(
            rows, *_insert_spaces(orders, positions, is_raised, delimiter), strict=True
        )
    ]


def _find_superscripts(rows: list[Row], positions: GlyphPositions, fonts: FontTable) -> NDArray[np.bool_]:
    """Return a mask of the small, raised glyphs, except letters such as the `w` of `gʷ`."""
    is_raised = np.zeros(len(positions.glyph), np.bool_)
    for row in rows:
        body = max(row, key=lambda run: (round(run.size), run.stop - run.start))
        for run in row:
            is_raised[run.start : run.stop] = (
                run.size < MAX_SUPERSCRIPT_SIZE * body.size
                and body.baseline - run.baseline > MIN_SUPERSCRIPT_RISE * body.size
                and run.stop - run.start <= MAX_SUPERSCRIPT_GLYPHS
                and not any(
                    fonts.glyphs[index].keystroke.isalpha() for index in positions.glyph[run.start : run.stop]
                )
            )
    return is_raised


def _split_runs(positions: GlyphPositions) -> list[TextRun]:
    """Split `positions` at each backward move, gutter-sized gap, or change of baseline or font size."""
    left, right, size = positions.left, positions.right, positions.size
    em = np.minimum(size[1:], size[:-1])
    moves_backward = left[1:] < left[:-1] + 0.4 * (right - left)[:-1] - 0.02 * em
    breaks = (
        moves_backward
        | (left[1:] - right[:-1] > MIN_GUTTER * em)
        | (np.abs(np.diff(positions.baseline)) > 0.2 * em)
        | (np.abs(np.diff(size)) > 0.7 * em)
    )
    starts = np.concatenate([[0], np.flatnonzero(breaks) + 1])
    stops = np.append(starts[1:], len(left))
    middles = (starts + stops) // 2
    fields = starts, stops, left[starts], right[stops - 1], positions.baseline[middles], size[middles]
    return list(map(TextRun, *(values.tolist() for values in fields)))


def _remove_watermarks(runs: list[TextRun], positions: GlyphPositions, fonts: FontTable) -> list[TextRun]:
    """Remove large text that is printed across small text. OCR layers have unreliable sizes, and are kept."""
    min_size = LARGE_SIZE_RATIO * np.median(positions.size)

    def is_watermark(run: TextRun) -> bool:
        if (
            run.size < min_size
            or run.stop - run.start < 3
            or fonts.glyphs[positions.glyph[run.start]].is_hidden
        ):
            return False
        rise = (run.baseline - positions.baseline) / run.size
        is_covered = (rise > 0) & (rise < 0.6) & (positions.left > run.left) & (positions.right < run.right)
        return bool((is_covered & (positions.size < min_size)).sum() > run.stop - run.start)

    return [run for run in runs if not is_watermark(run)]


def _align_drop_capitals(runs: list[TextRun], positions: GlyphPositions) -> None:
    """Move each drop capital to the first of the lines beside it."""
    em = positions.size.mean()
    for capital in runs:
        if capital.stop - capital.start > 2 or capital.size < LARGE_SIZE_RATIO * em:
            continue
        adjacent = [
            run
            for run in runs
            if -0.2 < (capital.baseline - run.baseline) / capital.size < 0.8
            and -0.3 < (run.left - capital.right) / capital.size < 0.5
            and LARGE_SIZE_RATIO * run.size < capital.size
        ]
        if len(adjacent) > 1:
            first = min(adjacent, key=lambda run: run.baseline)
            capital.baseline, capital.size = first.baseline, first.size
            capital.right = positions.right[capital.stop - 1] = first.left
            for run in adjacent:
                run.left = run.left if run is first else capital.left


def _order_glyphs(row: Row, positions: GlyphPositions, fonts: FontTable) -> NDArray[np.int64]:
    """Return the indexes in `positions` of the glyphs of `row`, from left to right."""
    runs = sorted(row, key=lambda run: run.left)
    order = np.concatenate([np.arange(run.start, run.stop) for run in runs])
    if all(one.right - other.left < 0.05 * one.size for one, other in pairwise(runs)):
        return order
    left, right, em = positions.left, positions.right, row[0].size
    # A glyph with no width shares its origin with the letter after it.
    sort_keys = left[order] - 0.05 * em * (right[order] - left[order] < 0.02 * em)
    order = _remove_overprints(order[np.argsort(sort_keys, kind="stable")], positions, em)
    return _attach_accents(order, positions, fonts, em)


def _remove_overprints(order: NDArray[np.int64], positions: GlyphPositions, em: float) -> NDArray[np.int64]:
    """Remove glyphs that are drawn a second time at a small offset to simulate bold."""
    by_glyph = order[np.argsort(positions.glyph[order], kind="stable")]
    is_repeat = (np.diff(positions.glyph[by_glyph]) == 0) & (
        np.abs(np.diff(positions.left[by_glyph])) < MAX_OVERPRINT_OFFSET * em
    )
    is_repeat &= np.abs(np.diff(positions.baseline[by_glyph])) < MAX_OVERPRINT_OFFSET * em
    positions.after_space[by_glyph[:-1][is_repeat]] |= positions.after_space[by_glyph[1:][is_repeat]]
    return order[~np.isin(order, by_glyph[1:][is_repeat])]


def _attach_accents(
    order: NDArray[np.int64], positions: GlyphPositions, fonts: FontTable, em: float
) -> NDArray[np.int64]:
    """Turn a spacing accent or a lowered period that overlaps a letter into a combining mark after it."""
    left, right = positions.left, positions.right
    result: list[int] = order.tolist()
    for index in order.tolist():
        keystroke = fonts.glyphs[positions.glyph[index]].keystroke
        if keystroke not in COMBINING_BY_SPACING_ACCENT or right[index] - left[index] < 0.02 * em:
            continue
        middle = (left[index] + right[index]) / 2
        overlapping = order[(left[order] < middle) & (middle < right[order]) & (order != index)]
        if (
            not len(overlapping)
            or not fonts.glyphs[positions.glyph[base := int(overlapping[0])]].keystroke.isalpha()
        ):
            continue
        if keystroke == "." and positions.baseline[index] - positions.baseline[base] < 0.08 * em:
            continue
        result.remove(index)
        result.insert(result.index(base) + 1, index)
        positions.glyph[index] = fonts.register_synthetic_glyph(COMBINING_BY_SPACING_ACCENT[keystroke])
        positions.after_space[base] |= positions.after_space[index] and index < base
        left[index] = right[index] = right[base]
    return np.array(result)


def _insert_spaces(
    orders: list[NDArray[np.int64]], positions: GlyphPositions, is_raised: NDArray[np.bool_], delimiter: int
) -> tuple[list[str], list[bool], list[tuple[int, ...]]]:
    """Return the `text`, `is_letterspaced` and `cell_starts` of each line in `orders`.

    The glyph `delimiter` is written before and after each run of glyphs in `is_raised`.
    """
    order = np.concatenate(orders)
    lengths = np.array([len(line) for line in orders])
    starts = np.cumsum(lengths) - lengths
    line = np.repeat(np.arange(len(orders)), lengths)
    size, has_explicit_space = positions.size[order], positions.after_space[order]
    # A combining mark ends before its letter does, so a gap starts at the line's rightmost edge so far.
    line_offsets = line * (np.ptp(positions.right) + 1)
    right = np.maximum.accumulate(positions.right[order] + line_offsets) - line_offsets
    gaps = np.append(0, (positions.left[order][1:] - right[:-1]) / np.maximum(size[1:], size[:-1]))
    gaps[starts] = np.inf

    # A word space must exceed the line's tracking, which is estimated from its narrow gaps.
    narrow_gaps = gaps[np.lexsort((gaps, line))][starts + lengths // 3]
    tracking = np.where((lengths > 4) & (narrow_gaps < MIN_GUTTER), narrow_gaps, 0).clip(min=0)
    spaces = (gaps > MIN_WORD_GAP + tracking[line]) | (
        has_explicit_space & (gaps > positions.min_space_width)
    )
    spread_counts = np.add.reduceat(~spaces & (gaps > MIN_LETTERSPACING), starts, dtype=np.int64)
    is_letterspaced = (spread_counts > 4) & ~np.logical_or.reduceat(has_explicit_space, starts)

    separators = np.where(spaces, ord(" "), 0)
    separators[starts] = ord("\n")
    raised = is_raised[order]
    is_attached = (separators == 0) & raised & np.roll(raised, 1)
    opening, closing = (
        np.where(raised & ~mask, delimiter + CIPHER_BASE, 0)
        for mask in (is_attached, np.roll(is_attached, -1))
    )
    code_points = np.column_stack(
        [separators, opening, positions.glyph[order] + CIPHER_BASE, closing]
    ).ravel()
    texts = code_points[code_points > 0].astype("<u4").tobytes().decode("utf-32-le").split("\n")[1:]

    cell_starts: list[tuple[int, ...]] = [()] * len(orders)
    word_counts = np.cumsum(spaces)
    for index in np.flatnonzero(spaces & (gaps > MIN_CELL_GAP) & np.isfinite(gaps)):
        cell_starts[line[index]] += (int(word_counts[index] - word_counts[starts[line[index]]]),)
    return texts, is_letterspaced.tolist(), cell_starts
