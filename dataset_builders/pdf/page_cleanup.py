"""Cleans deciphered pages: restores word spaces, marks notes, and removes noise, headers and footers."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from itertools import groupby, pairwise
from statistics import median

import numpy as np
import regex

from tiwizi.charmodel.model import CharModel, score_with_models
from tiwizi.dataset_builders.pdf.datatypes import SUPERSCRIPT_DELIMITER, Book, Line, Problem, RejectedPassage
from tiwizi.dataset_builders.pdf.language_scoring import MAX_WORD_LENGTH, LanguageScorer, find_words
from tiwizi.sentences import has_terminal_punctuation

FOREIGN_LEXICON_WEIGHT = 1.3
"""Compensates for the small lexicons of the foreign languages."""
WORD_JOINERS = "'’-"
JOIN_PRIOR, JOIN_PRIOR_WEIGHT = 0.1, 0.05
"""The prior probability that a word is joined to the next, and its weight as a pseudocount."""
_LETTER_RUN = re.compile(r"[^\W\d_]+")
_find_joined_words = re.compile(rf"([^\W\d_]+)[{WORD_JOINERS}](?! )").findall
_MISSING_SPACE = regex.compile(
    r"""(?x: (?<= [,;:!?»”)] | \.\. ) (?=\p{L}) | (?<= \p{Ll}\.? | [")]\. ) (?=\p{Lu})
    | (?<=\p{Lu}) (?=\p{Lu}\p{Ll}) | (?<=\p{L}\p{L}) (?= \d | "\p{Lu} ) | (?<=[\w,;]) (?=[(«“]\w\w)
    | (?<=[\p{L},]") (?=\p{Ll}) | (?<=[\p{L})][,;:]) (?=["\d-]) )"""
)

MIN_PAGE_LETTERS = 25
MIN_KNOWN_FRACTION = 0.35
"""A page with more than this fraction of its letters in known words is accepted without scoring."""
MAX_NATS_PER_LETTER = 4.0
"""Real text costs about 2, or 3 in a language without statistics; noise costs over 4."""
MIN_OCR_KNOWN_FRACTION = 0.6
_is_latin_script = regex.compile(r"[\p{Latin}\p{Common}]+").fullmatch

MAX_MARGIN_LINES = 3
"""Headers and footers are within this many lines of the top or bottom of a page."""
MAX_REPEAT_DISTANCE = 4
"""In pages. A header repeats within it even if it names a short chapter or is only on left pages."""
PAGE_NUMBER = re.compile(
    r"(?i)[-–—~*|•(\[ ]*(?:(?:page|p\.) ?)?(\d{1,4})(?: ?(?:/|sur|of) ?\d+)?[-–—~*|•)\] ]*"
)
_is_roman_page_number = re.compile(r"[-–— ]*(?=[ivxl])(xl|l?x{0,3})(ix|iv|v?i{0,3})[-–— ]*").fullmatch
_DIGITS = re.compile(r"\d+")


def restore_spaces(lines: list[Line], scorer: LanguageScorer) -> int:
    """Insert the word spaces lost from letterspaced `lines`, and return the number of lines changed."""
    letterspaced_indexes = [index for index, line in enumerate(lines) if line.is_letterspaced]
    normal_lines = [line for line in lines if not line.is_letterspaced]
    # Letterspacing is harmless unless it has merged words.
    if _compute_mean_word_length([lines[index] for index in letterspaced_indexes]) < 1.3 * max(
        _compute_mean_word_length(normal_lines), 5.5
    ):
        return 0
    by_language: dict[CharModel, list[Line]] = defaultdict(list)
    for index in letterspaced_indexes:
        by_language[_select_language_model(lines[max(index - 4, 0) : index + 5], scorer)].append(lines[index])
    normal_text, changed_count = " ".join(line.text for line in normal_lines).lower(), 0
    for model, group in by_language.items():
        texts = _segment_words([_MISSING_SPACE.sub(" ", line.text) for line in group], model, normal_text)
        for line, text in zip(group, texts, strict=True):
            changed_count += text != line.text
            line.text = text
    return changed_count


def _compute_mean_word_length(lines: list[Line]) -> float:
    return sum(len(line.text) for line in lines) / max(sum(line.text.count(" ") + 1 for line in lines), 1)


def _select_language_model(lines: list[Line], scorer: LanguageScorer) -> CharModel:
    words = _LETTER_RUN.findall(" ".join(line.text for line in lines).lower())
    return max(
        (*scorer.foreign_models, scorer.model),
        key=lambda model: (
            sum(len(word) for word in words if word in model.counts)
            * (1.0 if model is scorer.model else FOREIGN_LEXICON_WEIGHT)
        ),
    )


def _segment_words(texts: list[str], language: CharModel, normal_text: str) -> list[str]:
    """Segment the run-together words of `texts` with `language`.

    `normal_text`, the book's other lines, adds its vocabulary and the words that join the next, like `l'`.
    """
    book_counts, join_counts = (
        Counter(_LETTER_RUN.findall(normal_text)),
        Counter(_find_joined_words(normal_text)),
    )
    runs = {
        run
        for run in _LETTER_RUN.findall(" ".join(texts).lower())
        if run not in language.counts and run not in book_counts
    }
    substrings = list(
        {
            run[start:stop]
            for run in runs
            for stop in range(1, len(run) + 1)
            for start in _list_word_starts(stop)
        }
    )
    models = [language, CharModel(book_counts)] if book_counts else [language]
    log_probabilities = np.asarray(np.logaddexp.reduce(score_with_models(substrings, models))) - math.log(
        len(models)
    )
    word_scores = dict(zip(substrings, (log_probabilities + math.log(1 - JOIN_PRIOR)).tolist(), strict=True))
    join_probabilities = {
        word: (join_counts[word] + JOIN_PRIOR * JOIN_PRIOR_WEIGHT) / (count + JOIN_PRIOR_WEIGHT)
        for word, count in book_counts.items()
    }
    for word in join_probabilities.keys() & word_scores.keys():
        word_scores[word] += math.log((1 - join_probabilities[word]) / (1 - JOIN_PRIOR))

    def segment_run(run: re.Match[str]) -> str:
        lower = run[0].lower()
        if lower not in runs or len(lower) != len(run[0]):
            return run[0]
        last_word_scores = word_scores
        if run.string.startswith(tuple(WORD_JOINERS), run.end()):
            probabilities = {
                lower[start:]: join_probabilities.get(lower[start:], JOIN_PRIOR)
                for start in _list_word_starts(len(lower))
            }
            last_word_scores = {
                word: word_scores[word] + math.log(probability / (1 - probability))
                for word, probability in probabilities.items()
            }
        boundaries = _find_best_boundaries(lower, word_scores, last_word_scores)
        return " ".join(run[0][start:stop] for start, stop in pairwise(boundaries))

    return [_LETTER_RUN.sub(segment_run, text) for text in texts]


def _list_word_starts(stop: int) -> range:
    return range(max(stop - MAX_WORD_LENGTH, 0), stop)


def _find_best_boundaries(
    run: str, word_scores: dict[str, float], last_word_scores: dict[str, float]
) -> list[int]:
    """Return the word boundaries in `run` with the highest total score, by dynamic programming."""
    best: list[tuple[float, list[int]]] = [(0.0, [0])]
    for stop in range(1, len(run) + 1):
        scores = last_word_scores if stop == len(run) else word_scores
        score, start = max(
            (best[start][0] + scores[run[start:stop]], start) for start in _list_word_starts(stop)
        )
        best.append((score, [*best[start][1], stop]))
    return best[-1][1]


def remove_noise_pages(
    lines: list[Line], scanned_pages: set[int], scorer: LanguageScorer, special_letters: str, book: Book
) -> list[Line]:
    """Return `lines` without the pages of bad OCR or unsolved fonts, and record those pages in `book`."""
    retained: list[Line] = []
    for page, group in groupby(lines, lambda line: line.page):
        page_lines = list(group)
        text = " ".join(line.text for line in page_lines)
        if message := _diagnose_noise(text, page in scanned_pages, scorer, special_letters):
            book.noise_pages.append(RejectedPassage(text, page, "garbage-text"))
            book.problems.append(Problem("garbage-text", message, page))
        else:
            retained += page_lines
    return retained


def _diagnose_noise(text: str, is_scanned: bool, scorer: LanguageScorer, special_letters: str) -> str | None:
    """Return why the page `text` is unusable, or None if it is usable."""
    # Almost any two letters are a word in some lexicon.
    words = [word for word in find_words(text.lower()) if len(word) > 2]
    letter_count = sum(map(len, words))
    if letter_count < MIN_PAGE_LETTERS:
        return None
    if is_scanned:
        if sum(len(word) for word in words if scorer.is_known(word)) < MIN_OCR_KNOWN_FRACTION * letter_count:
            return "the text layer is garbage, and needs OCR again"
        is_native = 2 * sum(len(word) for word in words if scorer.is_native(word)) > letter_count
        if is_native and letter_count > 500 and special_letters and set(special_letters).isdisjoint(text):
            return f"the text layer is from OCR that lacks the letters {special_letters}"
        return None
    sample = words[:: len(words) // 60 + 1]
    if sum(len(word) for word in sample if scorer.is_known(word)) > MIN_KNOWN_FRACTION * sum(
        map(len, sample)
    ):
        return None
    latin_words = [word for word in words if _is_latin_script(word)]
    cost = -sum(map(max, scorer.score_native(latin_words), scorer.score_foreign(latin_words)))
    if cost > MAX_NATS_PER_LETTER * (letter_count + len(words)):
        return "the text layer is garbage, as its fonts have no usable Unicode map and could not be solved"
    return None


def estimate_line_pitch(lines: list[Line]) -> float:
    """Return the typical distance between the baselines of `lines`, in ems."""
    steps = [
        (below.baseline - above.baseline) / below.size
        for above, below in pairwise(lines)
        if (above.page, above.column) == (below.page, below.column) and below.baseline > above.baseline
    ]
    # Use a low quantile, since short paragraphs and stanzas may be spaced apart.
    return sorted(steps)[len(steps) // 3] if steps else 1.2


def remove_headers_and_footers(lines: list[Line]) -> list[Line]:
    """Return `lines` without page numbers, and without headers and footers that repeat on nearby pages."""
    if not lines:
        return lines
    pitch, em = estimate_line_pitch(lines), median(line.size for line in lines)
    pages = [
        sorted(page, key=lambda line: line.baseline) for _, page in groupby(lines, lambda line: line.page)
    ]
    template_counts = Counter(_get_line_template(line) for line in lines)
    margin_lines: dict[str, list[Line]] = defaultdict(list)
    isolated_ids: set[int] = set()
    for page in pages:
        for edge in (page[: MAX_MARGIN_LINES + 1], page[::-1][: MAX_MARGIN_LINES + 1]):
            gaps = [abs(one.baseline - other.baseline) > 1.25 * pitch * em for one, other in pairwise(edge)]
            # A two-page spread has two page numbers in one row.
            same_row_count = sum(abs(line.baseline - edge[0].baseline) < 0.6 * em for line in edge)
            depth = gaps.index(True) + 1 if True in gaps else same_row_count
            if True in gaps or len(page) == 1:
                isolated_ids.update(map(id, edge[:depth]))
            # A page number may be on its own line outside the header.
            if depth == 1 and PAGE_NUMBER.fullmatch(edge[0].text) and any(gaps[1:2]):
                depth = 2
                isolated_ids.add(id(edge[1]))
            for line in edge[:depth]:
                if not any(
                    line is other for other in margin_lines[_get_line_template(line)][-MAX_MARGIN_LINES:]
                ):
                    margin_lines[_get_line_template(line)].append(line)

    removed_ids = set(
        map(id, _find_running_heads([page[0] for page in pages if id(page[0]) in isolated_ids], em))
    )
    for template, repeats in margin_lines.items():
        page_numbers = [line.page for line in repeats]
        for line in repeats:
            nearby = repeats[
                bisect_left(page_numbers, line.page - MAX_REPEAT_DISTANCE) : bisect_right(
                    page_numbers, line.page + MAX_REPEAT_DISTANCE
                )
            ]
            duplicates = [
                other
                for other in nearby
                if other.page != line.page and abs(other.baseline - line.baseline) < 0.6 * em
            ]
            if number := PAGE_NUMBER.fullmatch(line.text):
                is_removed = _is_page_number(
                    line,
                    int(number[1]),
                    duplicates,
                    id(line) in isolated_ids and line.size < 1.3 * em,
                    len(pages),
                )
            elif _is_roman_page_number(line.text):
                is_removed = id(line) in isolated_ids
            else:
                # A refrain also occurs inside pages, and is not set apart from its song.
                is_distinct = id(line) in isolated_ids or line.size < 0.93 * em
                is_removed = (
                    is_distinct
                    and 3 * len(repeats) > 2 * template_counts[template]
                    and any(_has_consistent_numbers(line, duplicate) for duplicate in duplicates)
                )
                is_removed &= line.size < 1.3 * em or len(duplicates) > 1
            if is_removed:
                removed_ids.add(id(line))
    return [line for line in lines if id(line) not in removed_ids]


def _find_running_heads(first_lines: list[Line], em: float) -> list[Line]:
    """Return the `first_lines` of pages that have a title at one end and the page's number at the other.

    The title may name a section that is too short for it to repeat.
    """
    by_numbering: dict[tuple[int, int], list[Line]] = defaultdict(list)
    for line in first_lines:
        words = line.text.split()
        for word in {words[0], words[-1]} if len(line.cell_starts) == 1 else ():
            if word.isdecimal() and len(word) < 5:
                by_numbering[int(word) - line.page, round(line.baseline / em)].append(line)
    return [line for heads in by_numbering.values() if len(heads) > 1 for line in heads]


def _get_line_template(line: Line) -> str:
    return "0" if PAGE_NUMBER.fullmatch(line.text) else _DIGITS.sub("0", line.text).replace(" ", "").lower()


def _is_page_number(
    line: Line, number: int, duplicates: list[Line], is_isolated: bool, page_count: int
) -> bool:
    """Return whether `number` advances with the pages, or is isolated in the margin and is not a year."""
    return any(_has_consistent_numbers(line, duplicate) for duplicate in duplicates) or (
        is_isolated and (number < 1000 or page_count > 1000)
    )


def _has_consistent_numbers(line: Line, duplicate: Line) -> bool:
    """Return whether each number in `line` is constant or advances with the page, unlike a footnote's."""
    pairs = list(
        zip(map(int, _DIGITS.findall(line.text)), map(int, _DIGITS.findall(duplicate.text)), strict=False)
    )
    page_offset = duplicate.page - line.page
    return all(
        duplicate_number - number in (0, page_offset, 2 * page_offset) for number, duplicate_number in pairs
    )


MAX_NOTE_SIZE = 0.93
"""Relative to the body text."""
SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁽⁾⁽⁾˒⁻⁻⁻⁺"
_TO_SUPERSCRIPT = str.maketrans("0123456789()[],-–−+", SUPERSCRIPTS)
_FROM_SUPERSCRIPT = str.maketrans(SUPERSCRIPTS[:10], "0123456789")

_RAISED_SPAN = re.compile(f"{SUPERSCRIPT_DELIMITER}([^{SUPERSCRIPT_DELIMITER}\n]*){SUPERSCRIPT_DELIMITER}")
_RAISED_NUMBER = re.compile(r"[(\[]?[-–−+]?\d+(?:[,–-]\d+)*[)\],]?")
_SUPERSCRIPT = re.compile(f" ?([{SUPERSCRIPTS}]+)")
_RAISED_LABEL = re.compile(rf"[(\[]?([{SUPERSCRIPTS}]+)[)\].]? ?(?:[-–:] )?")
_PLAIN_LABEL = regex.compile(r"[(\[]?(\d{1,3}|[*†‡]{1,3})(?:[)\].]| ?[-–:])?(?: |(?=\p{Lu}))")
_PLAIN_CALL = regex.compile(
    r"(?<=\p{L}{2}[.,;:!?»”]?)(\d{1,3}|[*†‡]{1,3})(?![\w*†‡])|(?<=\S) ?[(\[](\d{1,3}|\*{1,3})[)\]]"
)
_search_exponent_base = regex.compile(r"(?:(?<![\p{L}\d-])(?:\d{1,3}|[kcdm]?m|\p{L})|\d[kcdm]?m)$").search


def convert_superscripts(text: str) -> str:
    """Remove each pair of `SUPERSCRIPT_DELIMITER`, and write a number between them in superscript digits."""

    def convert_span(span: re.Match[str]) -> str:
        if not _RAISED_NUMBER.fullmatch(span[1]):
            return span[1]
        return re.sub(r"\d", lambda digit: str(int(digit[0])), span[1]).translate(_TO_SUPERSCRIPT)

    return _RAISED_SPAN.sub(convert_span, text).replace(SUPERSCRIPT_DELIMITER, "")


def mark_notes(lines: list[Line]) -> list[Line]:
    """Return `lines` with `is_note` and `starts_note` set, and without note labels and calls."""
    if not lines:
        return lines
    em = median(line.size for line in lines)
    min_gap = 1.3 * estimate_line_pitch(lines) * em
    book_calls: set[str] = set()
    is_note_unfinished = False
    for _, group in groupby(lines, lambda line: line.page):
        page = list(group)
        calls = {
            _normalize_label(call[1])
            for line in page
            for call in _SUPERSCRIPT.finditer(line.text)
            if _is_attached(call)
        }
        book_calls |= calls
        labels: set[str] = set()
        notes: list[Line] = []
        for _, column in groupby(page, lambda line: line.column):
            block = _find_note_block(list(column), book_calls, em, min_gap)
            labels |= _mark_note_block(block, is_note_unfinished)
            notes += [line for line in block if line.is_note]
        is_note_unfinished = bool(notes) and not has_terminal_punctuation(notes[-1].text)
        for line in page:
            line.text = _remove_calls(line.text, labels, line.is_note)
    return [line for line in lines if line.text]


def _is_attached(call: re.Match[str]) -> bool:
    """Return whether `call` follows text, unlike a verse number, which precedes its word."""
    return call.start() > 1 and not call.string[call.end() : call.end() + 1].isalpha()


def _normalize_label(label: str) -> str:
    label = label.strip(SUPERSCRIPTS[10:]).translate(_FROM_SUPERSCRIPT)
    return str(int(label)) if label.isdecimal() else label


def _find_note_block(column: list[Line], calls: set[str], em: float, min_gap: float) -> list[Line]:
    """Return the last lines of `column` if they may be notes: small, or labeled with one of `calls`."""
    start = len(column)
    while start and column[start - 1].size < MAX_NOTE_SIZE * em:
        start -= 1
    for index, line in enumerate(column):
        is_spaced = index > 0 and line.baseline - column[index - 1].baseline > min_gap
        if raised := _RAISED_LABEL.match(line.text):
            if index >= start or ((is_spaced or not index) and _normalize_label(raised[1]) in calls):
                return column[index:]
        elif index >= start and (is_spaced or (index == start and _PLAIN_LABEL.match(line.text))):
            return column[index:]
    return []


def _mark_note_block(block: list[Line], is_continuation: bool) -> set[str]:
    """Mark the notes of `block`, strip their labels, and return these.

    Lines before the first label are a note only if `is_continuation`; they may also be a caption.
    """
    has_raised_labels = any(_RAISED_LABEL.match(line.text) for line in block)
    is_continuation &= bool(block) and not block[0].text[0].isupper()
    labels: list[str] = []
    for line in block:
        match = (_RAISED_LABEL if has_raised_labels else _PLAIN_LABEL).match(line.text)
        label = _normalize_label(match[1]) if match else ""
        # A line of a note may start with a page number or a date, which is out of sequence.
        is_out_of_sequence = (
            not has_raised_labels
            and labels
            and (label + labels[-1]).isdecimal()
            and label
            and not 0 < int(label) - int(labels[-1]) <= 2
        )
        if match and not is_out_of_sequence:
            labels.append(label)
            line.text, line.starts_note = line.text[match.end() :] or line.text, True
        line.is_note = bool(labels) or is_continuation
    return set(labels)


def _remove_calls(text: str, labels: set[str], is_note: bool) -> str:
    """Remove from `text` superscripts other than exponents, and plain calls to the page's `labels`."""

    def replace_superscript(call: re.Match[str]) -> str:
        label = _normalize_label(call[1])
        base = _search_exponent_base(text[: call.start(1)])
        is_exponent = base and (base[0].isdecimal() or label in ("2", "3") or call[1][0] in "⁻⁺")
        if is_exponent and (label not in labels or is_note):
            return call[0]
        following = text[call.end() : call.end() + 1]
        return " " if following.isupper() or (following.isalnum() and call[0][0] == " ") else ""

    text = _SUPERSCRIPT.sub(replace_superscript, text)
    if labels and not is_note:
        text = _PLAIN_CALL.sub(
            lambda call: "" if _normalize_label(call[1] or call[2]) in labels else call[0], text
        )
    return re.sub(r" ?\(\)", "", text).strip()
