"""Joins printed or hard-wrapped lines into paragraphs, resolving line-end hyphens."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, groupby, pairwise
from statistics import median

import regex

from tiwizi.charmodel.model import CharModel
from tiwizi.charmodel.words import fold_case
from tiwizi.dataset_builders.pdf.datatypes import MIN_OCR_CONFIDENCE, Line, Passage
from tiwizi.dataset_builders.pdf.page_cleanup import PAGE_NUMBER, estimate_line_pitch
from tiwizi.sentences import has_terminal_punctuation, split_sentences

Halves = tuple[str, str]

SOFT_HYPHEN = "\xad"
SINGLE_LETTER_BONUS, CLITIC_BONUS = 4.0, 3.0
DECISIVE_LOG_ODDS = 4.0
"""Line breaks below minus this value count toward the book's hyphenation rate."""
_TRAILING_HYPHEN = re.compile(rf"([^\W\d_]+)[-{SOFT_HYPHEN}]$")
_match_first_word = re.compile(r"[^\W\d_]+").match
_HYPHENATED_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")

MIN_INDENT = 0.7
"""In ems, as are all lengths here."""
_starts_list_item = regex.compile(r"[-–—•*_] ?\S|\(?\d{1,3}[.)-] |\p{Lu}[\p{Lu} -]{2,30}(?:\d\w*)? ?: ").match
"""Matches a dash, a bullet, a number, or a speaker's name in capitals."""
_search_first_letter = re.compile(r"[^\W_]").search
MAX_PARAGRAPH_LENGTH = 4000
"""In characters. Some novels have paragraphs of twenty pages, which make unwieldy rows."""

WIDTH_CONTEXT_LINES = 15
"""The number of lines before and after a line from which the page width is estimated."""
MIN_PAGE_WIDTH, MAX_PAGE_WIDTH = 30, 160


class Dehyphenator:
    """Decides whether a line-end hyphen is spelling (`yenna-yas`) or only breaks a word (`tamur-t`).

    It combines the counts of `model`, the spellings elsewhere in `lines`, and their hyphenation rate.
    """

    def __init__(
        self,
        model: CharModel | None,
        lines: Sequence[str],
        foreign_models: Sequence[CharModel] = (),
        clitics: Collection[str] = (),
    ) -> None:
        """`clitics` are those written before their host."""
        self._clitics = clitics
        self._models = [model, *foreign_models] if model else []
        self._lines = lines
        self._odds = self._compute_log_odds(filter(None, map(_split_line_break, lines, lines[1:])))
        broken_count = sum(odds < -DECISIVE_LOG_ODDS for odds in self._odds.values())
        # Word processors do not hyphenate by default, so in their text an ambiguous hyphen is spelling.
        hyphenation_rate = (broken_count + 0.2) / (len(self._odds) + 1)
        self._prior = (
            math.log(1 / hyphenation_rate) + 0.5 if hyphenation_rate < 0.15 else -1.0 * (model is not None)
        )

    def join_lines(self, lines: Sequence[str]) -> str:
        """Join `lines` into one paragraph."""
        return "".join(self.list_line_texts(lines))

    def list_line_texts(self, lines: Sequence[str]) -> list[str]:
        """Return each of `lines` with the space or hyphen that joins it to the next."""
        return [*(self.join(left, right)[: -len(right)] for left, right in pairwise(lines)), lines[-1]]

    def join(self, left: str, right: str) -> str:
        """Join the lines `left` and `right` with a space, a hyphen or nothing."""
        halves = _split_line_break(left, right)
        if halves is None:
            is_attached = left.endswith("-") and left[-2:-1].isalnum() and right[:1].isalnum()
            return left + right if is_attached else f"{left} {right}"
        odds = (self._odds if halves in self._odds else self._compute_log_odds([halves]))[halves]
        return left[:-1] + ("-" if odds + self._prior >= 0 else "") + right

    def _compute_log_odds(self, breaks: Iterable[Halves]) -> dict[Halves, float]:
        """Return, for each of `breaks`, the log-odds that its hyphen is part of the spelling."""
        odds: dict[Halves, float] = {}
        undecided: dict[CharModel, dict[Halves, Halves]] = defaultdict(dict)
        for halves in breaks:
            if halves[1][0].isupper() and not halves[0].isupper():
                odds[halves] = 2 * DECISIVE_LOG_ODDS
                continue
            left, right = map(fold_case, halves)
            solid_count, hyphenated_count = (
                self._book_counts[left + right],
                self._book_counts[f"{left}-{right}"],
            )
            odds[halves] = 2.2 * math.log((hyphenated_count + 0.15) / (solid_count + 0.15))
            # Typesetters avoid leaving one letter behind.
            odds[halves] += SINGLE_LETTER_BONUS * (len(left) == 1) + CLITIC_BONUS * (left in self._clitics)
            if not self._models:
                continue
            # Use a foreign model only if it knows the word, or both halves, and the native one does not.
            model = max(
                self._models,
                key=lambda candidate: (
                    left + right in candidate.counts,
                    left in candidate.counts and right in candidate.counts,
                ),
            )
            word_count, pair_count = model.counts.get(left + right, 0), model.pairs.get(f"{left}-{right}", 0)
            if min(word_count, pair_count) == 0 and max(word_count, pair_count) > 1:
                odds[halves] += 2 * DECISIVE_LOG_ODDS if pair_count else -2 * DECISIVE_LOG_ODDS
            else:
                undecided[model][halves] = left, right
        for model, folded in undecided.items():
            for halves, model_odds in zip(folded, model.hyphen_log_odds(list(folded.values())), strict=True):
                odds[halves] += model_odds
        return odds

    @cached_property
    def _book_counts(self) -> Counter[str]:
        """The counts of the book's words and hyphenated pairs."""
        counts: Counter[str] = Counter()
        for compound, count in Counter(_HYPHENATED_WORD.findall(" ".join(self._lines).lower())).items():
            words = compound.split("-")
            for entry in (*words, *map("-".join, pairwise(words))) if len(words) > 1 else words:
                counts[entry] += count
        return counts


def _split_line_break(left: str, right: str) -> Halves | None:
    """Return the word parts around a hyphen that ends the line `left`, or None if there is none."""
    if not left.endswith(("-", SOFT_HYPHEN)):
        return None
    end, start = _TRAILING_HYPHEN.search(left[-60:]), _match_first_word(right)
    return (end[1], start[0]) if end and start else None


@dataclass
class Column:
    left: float
    right: float
    is_verse: bool


def starts_lowercase(text: str) -> bool:
    """Return whether `text` starts like a continuation: in lowercase, and not as a list item."""
    letter = _search_first_letter(text)
    return not letter or (letter[0].islower() and not _starts_list_item(text))


def _detect_verse(texts: list[str]) -> bool:
    """Return whether all the lines `texts` end a sentence, or most that continue one have a capital."""
    continuations = [below for above, below in pairwise(texts) if not has_terminal_punctuation(above)]
    if not continuations:
        return len(texts) > 1 and has_terminal_punctuation(texts[-1])
    return len(continuations) > 2 and sum(below[:1].isupper() for below in continuations) > 0.7 * len(
        continuations
    )


def build_paragraphs(lines: list[Line], dehyphenator: Dehyphenator) -> list[Passage]:
    """Join `lines` into paragraphs across columns and pages. A line of verse is its own paragraph."""
    if not lines:
        return []
    layout = _Layout(lines)
    paragraphs: list[list[Line]] = []
    body: list[Line] = []
    note: list[Line] = []
    for line in lines:
        # A paragraph stays open across the notes that interrupt it, which therefore follow it.
        if line.is_note and note and not line.starts_note:
            note.append(line)
        elif line.is_note:
            paragraphs.append(note := [line])
        elif body and layout.continues_paragraph(body, line):
            body.append(line)
        else:
            paragraphs.append(body := [line])
    return [passage for paragraph in paragraphs for passage in _split_paragraph(paragraph, dehyphenator)]


def build_passage(lines: list[Line], dehyphenator: Dehyphenator) -> Passage:
    """Join `lines` into one passage."""
    return Passage(
        dehyphenator.join_lines([line.text for line in lines]),
        lines[0].page,
        kind="note" if lines[0].is_note else None,
        confidence=_get_min_confidence(lines),
    )


def _get_min_confidence(lines: Iterable[Line]) -> float | None:
    return min((line.confidence for line in lines if line.confidence is not None), default=None)


def _has_doubtful_line(lines: Iterable[Line]) -> bool:
    return any(line.confidence is not None and line.confidence < MIN_OCR_CONFIDENCE for line in lines)


def _split_paragraph(paragraph: list[Line], dehyphenator: Dehyphenator) -> list[Passage]:
    """Return `paragraph` as passages of whole sentences.

    Sentences with a doubtful OCR line are set apart. Beyond `MAX_PARAGRAPH_LENGTH`, so is each page.
    """
    passage = build_passage(paragraph, dehyphenator)
    is_long = len(passage.text) > MAX_PARAGRAPH_LENGTH
    if not is_long and not _has_doubtful_line(paragraph):
        return [passage]
    line_ends = list(accumulate(map(len, dehyphenator.list_line_texts([line.text for line in paragraph]))))
    sentences: list[tuple[str, list[Line]]] = []
    stop = 0
    for sentence in split_sentences(passage.text):
        start = max(passage.text.find(sentence, stop), stop)
        stop = start + len(sentence)
        sentences.append(
            (sentence, paragraph[bisect_right(line_ends, start) : bisect_left(line_ends, stop) + 1])
        )
    passages = []
    for _, run in groupby(sentences, lambda item: (is_long and item[1][0].page, _has_doubtful_line(item[1]))):
        texts, lines = zip(*run, strict=True)
        confidence = _get_min_confidence(chain.from_iterable(lines))
        passages.append(replace(passage, text=" ".join(texts), page=lines[0][0].page, confidence=confidence))
    return passages


class _Layout:
    """A book's margins, line pitch and indentation style, estimated from its `lines`."""

    def __init__(self, lines: list[Line]) -> None:
        self.pitch = estimate_line_pitch(lines)
        self.em = median(line.size for line in lines)
        grouped: dict[tuple[int, int], list[Line]] = defaultdict(list)
        for line in lines:
            grouped[line.column_id].append(line)
        self.columns = {
            column_id: Column(
                min(line.left for line in column),
                sorted(line.right for line in column)[-1 - len(column) // 12],
                _detect_verse([line.text for line in column]),
            )
            for column_id, column in grouped.items()
        }
        # A page of short lines does not show the right margin, so take it from the other pages.
        margins: dict[int, list[float]] = defaultdict(list)
        for (page, index), column in self.columns.items():
            if index == 0 and (page, 1) not in self.columns:
                margins[round(column.left / self.em)].append(column.right)
        for (page, index), column in self.columns.items():
            if index == 0 and (page, 1) not in self.columns:
                column.right = max(column.right, median(margins[round(column.left / self.em)]))

        paragraph_ends = [
            (above, below)
            for above, below in pairwise(lines)
            if has_terminal_punctuation(above.text) and self._measure_slack(above, below) > 3
        ]
        self.has_first_line_indents = 2 * sum(
            self._measure_indent(below) > MIN_INDENT for _, below in paragraph_ends
        ) > len(paragraph_ends)
        continuations = [
            (above, below)
            for above, below in pairwise(lines)
            if (starts_lowercase(below.text) or _has_no_case(below.text))
            and not has_terminal_punctuation(above.text)
        ]
        indented_count = sum(
            self._measure_indent(below) - self._measure_indent(above) > MIN_INDENT
            for above, below in continuations
        )
        self.has_hanging_indents = (
            not self.has_first_line_indents and indented_count > len(continuations) / 10
        )
        full_line_count = sum(
            self.columns[above.column_id].right - above.right < 0.4 * above.size for above, _ in continuations
        )
        slacks = sorted(self._measure_slack(above, below) for above, below in continuations) or [0.0]
        is_justified = len(continuations) > 5 and full_line_count > 0.7 * len(continuations)
        self.max_slack = 0.0 if is_justified else min(max(slacks[len(slacks) * 9 // 10], 0), 4) + 2.5
        """The width that a line may leave unused although its paragraph continues."""

    def continues_paragraph(self, paragraph: list[Line], line: Line) -> bool:
        """Return whether `line` belongs to `paragraph`, by indentation, spacing and punctuation."""
        above = paragraph[-1]
        same_column = above.column_id == line.column_id
        has_ended, slack = has_terminal_punctuation(above.text), self._measure_slack(above, line)
        # Small capitals can make a full line's font size seem smaller.
        if abs(above.size - line.size) > (0.15 if slack > 0 else 0.3) * self.em and not starts_lowercase(
            line.text
        ):
            return False
        is_spaced = same_column and line.baseline - above.baseline > 1.35 * self.pitch * max(
            line.size, above.size
        )
        if not has_ended and above.text.endswith("-") and above.text[-2:-1].isalpha():
            return True
        if starts_lowercase(line.text):
            width = (self.columns[above.column_id].right - self.columns[above.column_id].left) / above.size
            is_short = slack > max(self.max_slack + 2, 0.35 * width)
            return not is_short and not (is_spaced and (has_ended or slack > self.max_slack))
        if is_spaced or self.columns[line.column_id].is_verse or (has_ended and _starts_list_item(line.text)):
            return False
        step = self._measure_indent(line) - self._measure_indent(above)
        if step > MIN_INDENT:
            # The second line of a hanging paragraph is indented too, but follows a full line.
            return (
                len(paragraph) == 1
                and (self.has_hanging_indents or not has_ended)
                and slack < self.max_slack + 1
            )
        if step < -MIN_INDENT and len(paragraph) > 1 and has_ended:
            return False
        if self.has_first_line_indents and self._measure_indent(line) < MIN_INDENT:
            return slack < self.max_slack + 6
        return slack < self.max_slack + (0.5 if has_ended else 2)

    def _measure_indent(self, line: Line) -> float:
        return (line.left - self.columns[line.column_id].left) / line.size

    def _measure_slack(self, above: Line, below: Line) -> float:
        """Return the width left on the line `above` if the first word of `below` were moved up to it."""
        word_width = (below.right - below.left) * (len(below.text.partition(" ")[0]) + 1) / len(below.text)
        return (self.columns[above.column_id].right - above.right - word_width) / above.size


def unwrap_lines(lines: list[str], dehyphenator: Dehyphenator) -> list[Passage]:
    """Join hard-wrapped plain-text `lines` into paragraphs.

    Blank lines are weak evidence, since extractors scatter them inside paragraphs.
    """
    numbered = _remove_page_numbers(
        [(line_number, text) for line_number, text in enumerate(lines, 1) if text]
    )
    texts = [text for _, text in numbered]
    continued_indexes = [
        index
        for index, (above, below) in enumerate(pairwise(texts))
        if not has_terminal_punctuation(above) and (starts_lowercase(below) or _has_no_case(below))
    ]
    paragraphs: list[tuple[int, list[str]]] = []
    for index, (line_number, text) in enumerate(numbered):
        nearby = continued_indexes[
            bisect_left(continued_indexes, index - WIDTH_CONTEXT_LINES) : bisect_left(
                continued_indexes, index + WIDTH_CONTEXT_LINES
            )
        ]
        if index and _continues_wrapped_line(
            texts[index - 1],
            text,
            sorted(len(texts[other]) for other in nearby),
            line_number - numbered[index - 1][0] > 1,
        ):
            paragraphs[-1][1].append(text)
        else:
            paragraphs.append((line_number, [text]))
    return [Passage(dehyphenator.join_lines(paragraph), line_number) for line_number, paragraph in paragraphs]


def _has_no_case(line: str) -> bool:
    return line[0].isalpha() and line[0].lower() == line[0].upper()


def _continues_wrapped_line(above: str, below: str, full_lengths: list[int], after_blank: bool) -> bool:
    """Return whether `below` continues `above`, given the sorted `full_lengths` of nearby wrapped lines."""
    if above.endswith("-") and above[-2:-1].isalpha():
        return True
    width = full_lengths[len(full_lengths) * 3 // 4] if full_lengths else 0
    if not MIN_PAGE_WIDTH < width < MAX_PAGE_WIDTH:
        return False
    fill_ratio = (len(above) + len(below.partition(" ")[0])) / width
    if starts_lowercase(below):
        return fill_ratio > (0.8 if has_terminal_punctuation(above) else 0.5)
    is_prose = len(full_lengths) > WIDTH_CONTEXT_LINES // 2
    return (
        is_prose
        and below[0].isalpha()
        and fill_ratio > (1 if has_terminal_punctuation(above) else 0.85)
        and not (after_blank and has_terminal_punctuation(above))
    )


def _remove_page_numbers(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Remove lines that are only a number, in sequence with the previous or the next such line."""
    numbers = [
        (line_number, int(match[1])) for line_number, text in lines if (match := PAGE_NUMBER.fullmatch(text))
    ]
    page_number_lines = {
        line_number
        for (first_line, low), (second_line, high) in pairwise(numbers)
        if 0 < high - low <= 2 and second_line - first_line > 5
        for line_number in (first_line, second_line)
    }
    return [(line_number, text) for line_number, text in lines if line_number not in page_number_lines]
