"""Recognizes the entries of a bilingual glossary among a book's lines, and extracts their term pairs.

A line may start an entry if it has fields, divided by a separator, a cell gap or an indented second line, of
which one is in the book's language and another is foreign. A dense run of such lines is a glossary.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from statistics import median

import numpy as np
import polars as pl
import regex

from tiwizi.charmodel.model import has_model, score_with_models
from tiwizi.dataset_builders.docx import CELL_END
from tiwizi.dataset_builders.pdf.datatypes import Line, Passage, TermPair
from tiwizi.dataset_builders.pdf.language_scoring import LanguageScorer
from tiwizi.dataset_builders.pdf.paragraphs import MIN_INDENT, Dehyphenator, build_paragraphs, build_passage
from tiwizi.profiles import Profile

MIN_ENTRIES = 5
MAX_SKIPPED_LINES = 6
"""The number of unindented lines that may separate two recognized entries of one glossary."""
MIN_ENTRY_FRACTION = 0.4
"""Of a glossary's unindented lines."""
MAX_TERM_WORDS, MAX_TRANSLATION_WORDS = 6, 10
MIN_CONTRAST = 2.0
"""The log-odds, in nats, by which a field must be native or foreign to identify an entry."""
MAX_CONTRADICTION = 5.0
"""The log-odds by which a term may seem foreign. A translation may seem native by thrice as much, since the
native lexicon has the foreign words of its corpus, and the foreign lexicons are small."""
MAIN_LANGUAGE_BONUS = 7.0
"""In nats per entry."""

CELL = "\t"
_SEPARATORS = {
    "colon": re.compile(r" ?: ?"),
    "equals": re.compile(r" ?(?:=>|->|[=→⇒|]) ?"),
    "dash": re.compile(r" ?[–—] ?| - "),
    "cell": re.compile(rf"{CELL}| ?(?:[.…_] ?){{4,}}"),
    "slash": re.compile(r" / "),
}
_TEXT_SEPARATOR = r"(?:[:=→⇒|–—\t]|->|\s[-/]\s|[.…_] ?[.…_] ?[.…_] ?[.…_])"
_TEXT_ENTRY = rf'^\W*\w[^ !?«"]*(?: +[^ !?«"]+){{0,7}} *(?:{_TEXT_SEPARATOR}[^!?«"]+$|{CELL_END})'
_BRACKETED = re.compile(r" ?\([^()]*(?:\)|$)")
_COMMENTARY = re.compile(r"[\[<>]|\. | [-–—] ")
_LEADING_LABEL = re.compile(r"^(?:[-–—•*·] ?|\d+[.)-]? ?(?=\D)|[IV]+\. )")
_GRAMMAR_LABEL = re.compile(r"(?:,? (?:n|v|m|f|nm|nf|adj|adv|pl|sg|tr|intr)\.(?:[mf]\.)?)+(?= |$)")
_find_words = regex.compile(r"\p{L}+").findall
_is_plain_phrase = regex.compile(r"[\p{Latin}\p{Tifinagh}][\p{Latin}\p{Tifinagh}\p{M}'’ʼ‟ ,-]*").fullmatch
_is_tifinagh = regex.compile(r"\p{Tifinagh}").match


@dataclass(frozen=True)
class _Format:
    """How a glossary writes its entries."""

    separator: str
    """A key of `_SEPARATORS`, or `indent` if the translations are on an indented line under the headword."""
    term_index: int
    """The index of the field in the book's language."""


type _Glossary = tuple[int, int, _Format, list[list[Line]]]
"""The range of its line indexes, its format, and the lines of each entry."""


class _FieldScorer:
    """Scores a field in the book's language and in each foreign one."""

    def __init__(self, scorer: LanguageScorer) -> None:
        self.scorer = scorer
        self.language_codes = [code.partition("_")[0] for code in scorer.foreign_codes]
        self._scores: dict[str, np.ndarray] = {}

    def prefetch(self, fields: list[str]) -> None:
        """Score the words of all `fields` in one batch."""
        distinct_words = {word for field in fields for word in _find_words(field.lower())}
        if words := [word for word in distinct_words if word not in self._scores]:
            scores = [self.scorer.score_native(words), *score_with_models(words, self.scorer.foreign_models)]
            self._scores |= zip(words, np.array(scores).T, strict=True)

    def score_languages(self, field: str) -> np.ndarray:
        """Return the log-odds of each foreign language to the book's language for `field`."""
        self.prefetch([field])
        scores = sum(
            (self._scores[word] for word in _find_words(field.lower())),
            np.zeros(1 + len(self.scorer.foreign_models)),
        )
        return np.asarray(scores[1:] - scores[0])

    def score_foreignness(self, field: str) -> float:
        return -2 * MIN_CONTRAST if _is_tifinagh(field) else float(self.score_languages(field).max())


def build_passages(
    lines: list[Line], dehyphenator: Dehyphenator, scorer: LanguageScorer | None
) -> list[Passage]:
    """Return a passage for each glossary entry in `lines`, and for each paragraph of the other lines."""
    if scorer is None or not scorer.foreign_models:
        return build_paragraphs(lines, dehyphenator)
    fields = _FieldScorer(scorer)
    notes = [line for line in lines if line.is_note]
    body = _merge_parallel_columns([line for line in lines if not line.is_note], fields)
    prose: list[Line] = []
    position = 0
    glossaries = list(_find_glossaries(body, fields))
    for start, stop, _, _ in glossaries:
        prose += body[position:start]
        position = stop
    if not (entries := _read_glossaries(glossaries, fields, dehyphenator)):
        return build_paragraphs(lines, dehyphenator)
    prose = sorted(prose + body[position:] + notes, key=lambda line: line.page)
    return sorted(build_paragraphs(prose, dehyphenator) + entries, key=lambda passage: passage.page)


def find_entry_candidates(lines: pl.Series) -> pl.Series:
    """Return which of the non-blank plain-text `lines` may be in a glossary, judged by punctuation alone."""
    if (is_entry := lines.str.contains(_TEXT_ENTRY)).sum() < MIN_ENTRIES:
        return pl.zeros(len(lines), pl.Boolean, eager=True)
    window = 2 * MAX_SKIPPED_LINES + 1
    counts = is_entry.cast(pl.Int32).rolling_sum(window, min_samples=1, center=True)
    return counts.rolling_max(window, min_samples=1, center=True) >= MIN_ENTRIES


def extract_text_entries(
    texts: list[str], profile: Profile, raw_texts: Sequence[str] | None = None
) -> list[Passage]:
    """Return the glossary entries among the plain-text lines `texts`, and blank their lines in place.

    An entry is one line or one table row, and its `page` is its 1-based index. If `texts` were decoded,
    `raw_texts` are the lines that still have their tabs.
    """
    if not (has_model(profile) and profile.code.endswith("_Latn")):
        return []
    raw_texts = raw_texts or texts
    indexes = pl.Series(texts, dtype=pl.String).str.contains(rf"[^\s{CELL_END}]").arg_true()
    indexes = indexes.filter(find_entry_candidates(pl.Series(raw_texts, dtype=pl.String).gather(indexes)))
    if indexes.is_empty() or not (scorer := LanguageScorer(profile)).foreign_models:
        return []
    rows: dict[int, list[int]] = {}
    first = previous = -1
    for index in indexes:
        if not (rows and index == previous + 1 and raw_texts[previous].endswith(CELL_END)):
            first = index
        rows.setdefault(first + 1, []).append(previous := index)
    lines = {}
    for number, row in rows.items():
        cells = [cell.split() for index in row for cell in re.split(r"\t| {3,}", raw_texts[index])]
        cell_starts = tuple(accumulate(map(len, filter(None, cells))))[:-1]
        text = " ".join(word for index in row for word in texts[index].split())
        lines[number] = Line(text, number, left=0, right=0, baseline=0, size=1, cell_starts=cell_starts)
    fields = _FieldScorer(scorer)
    glossaries = list(_find_glossaries(list(lines.values()), fields))
    # A line between two entries may be a whole paragraph of prose.
    entries = [
        entry
        for entry in _read_glossaries(glossaries, fields, Dehyphenator(None, []))
        if entry.pairs or any(_list_candidates([lines[entry.page]]))
    ]
    for entry in entries:
        for index in rows[entry.page]:
            texts[index] = ""
    return sorted(entries, key=lambda entry: entry.page)


def _merge_parallel_columns(lines: list[Line], fields: _FieldScorer) -> list[Line]:
    """Join, row by row, adjacent columns of short aligned lines in different languages."""
    columns: list[list[Line]] = []
    previous: list[Line] = []
    for _, group in groupby(lines, lambda line: line.column_id):
        column = list(group)
        if previous and _are_translations(previous, column, fields):
            rows = {round(line.baseline / 2): line for line in columns[-1]}
            for line in column:
                row = min(rows.values(), key=lambda row: abs(row.baseline - line.baseline))
                if abs(row.baseline - line.baseline) < line.size / 2:
                    cell_starts = (*row.cell_starts, len(row.text.split()))
                    line = replace(
                        row, text=f"{row.text} {line.text}", right=line.right, cell_starts=cell_starts
                    )
                rows[round(line.baseline / 2)] = replace(line, column=columns[-1][0].column)
            columns[-1] = sorted(rows.values(), key=lambda line: line.baseline)
        else:
            columns.append(column)
        previous = column
    return [line for column in columns for line in column]


def _are_translations(left: list[Line], right: list[Line], fields: _FieldScorer) -> bool:
    if left[0].page != right[0].page or min(len(left), len(right)) < MIN_ENTRIES:
        return False
    aligned_count = sum(any(abs(one.baseline - other.baseline) < 1 for other in right) for one in left)
    if aligned_count < 0.7 * max(len(left), len(right)) or any(
        median(len(line.text.split()) for line in column) > 3 for column in (left, right)
    ):
        return False
    first, second = (
        median(fields.score_foreignness(line.text) for line in column) for column in (left, right)
    )
    # Two foreign columns are the second and third languages of a trilingual table.
    return (
        max(first, second) > MIN_CONTRAST
        and min(abs(first), abs(second)) > MIN_CONTRAST
        and not any(2 * sum(":" in line.text for line in column) > len(column) for column in (left, right))
    )


def _mark_cells(line: Line) -> str:
    """Return the text of `line` with `CELL` in place of the space before each cell."""
    words = line.text.split(" ")
    return "".join((CELL if index in line.cell_starts else " ") + word for index, word in enumerate(words))[
        1:
    ]


def _split_fields(text: str, separator: str) -> list[str]:
    """Return up to three fields of the entry `text`, without labels, brackets and commentary."""
    text = _BRACKETED.sub("", _BRACKETED.sub("", _LEADING_LABEL.sub("", text).lstrip()))
    if separator == "indent":
        headword, _, translations = text.partition("\n")
        fields = [headword, *_SEPARATORS["slash"].split(translations)]
    else:
        text = text if separator == "cell" else text.replace(CELL, " ")
        # What follows a second colon or dash is commentary.
        fields = _SEPARATORS[separator].split(text)[: 2 if separator in ("colon", "dash") else 3]
    return [_COMMENTARY.split(_GRAMMAR_LABEL.sub("", field))[0].strip(" .;:*\t") for field in fields[:3]]


def _list_candidates(lines: list[Line]) -> Iterator[tuple[int, str, list[str]]]:
    """Yield `(line index, separator, fields)` for each way to read a line as the start of an entry."""
    for index, line in enumerate(lines):
        text = _mark_cells(line) if line.cell_starts else line.text
        texts = {name: text for name, pattern in _SEPARATORS.items() if pattern.search(text)}
        below = lines[index + 1] if index + 1 < len(lines) else line
        if (
            not texts
            and below.column_id == line.column_id
            and below.left - line.left > MIN_INDENT * line.size
        ):
            texts = {"indent": f"{line.text}\n{below.text}"} if line.text[-1] not in ".!?,»" else {}
        for separator, text in texts.items():
            fields = _split_fields(text, separator)
            if len(fields) > 1 and all(_is_term_list(field) for field in fields[:2]):
                yield index, separator, fields


def _is_term_list(field: str) -> bool:
    return bool(_is_plain_phrase(field)) and len(field.partition(",")[0].split()) <= MAX_TERM_WORDS


def _find_glossaries(lines: list[Line], fields: _FieldScorer) -> Iterator[_Glossary]:
    """Yield each glossary in `lines`, in order."""
    candidates = list(_list_candidates(lines))
    if len(candidates) < MIN_ENTRIES:
        return
    fields.prefetch([field for *_, texts in candidates for field in texts])
    seeds: dict[_Format, dict[int, list[str]]] = defaultdict(dict)
    for index, separator, texts in candidates:
        scores = [fields.score_foreignness(text) for text in texts]
        if min(scores) < -MIN_CONTRAST and max(scores) > MIN_CONTRAST:
            seeds[_Format(separator, scores.index(min(scores)))][index] = texts
    glossaries = []
    is_taken = np.zeros(len(lines), np.bool_)
    for entry_format, entries in sorted(seeds.items(), key=lambda item: -len(item[1])):
        indexes = [index for index in entries if not is_taken[index]]
        if len(indexes) < MIN_ENTRIES:
            continue
        is_start = _find_entry_starts(lines, indexes)
        for run in _split_runs([index for index in indexes if is_start[index]], is_start):
            if not _are_terms([entries[index] for index in run]):
                continue
            start, stop = _extend_run(lines, run, is_start, entry_format)
            if len(run) >= MIN_ENTRY_FRACTION * is_start[start:stop].sum() and not is_taken[start:stop].any():
                is_taken[start:stop] = True
                bounds = [*(start + np.flatnonzero(is_start[start:stop])), stop]
                glossaries.append(
                    (start, stop, entry_format, [lines[one:other] for one, other in pairwise(bounds)])
                )
    yield from sorted(glossaries, key=lambda glossary: glossary[0])


def _are_terms(entries: list[list[str]]) -> bool:
    """Return whether the fields `entries` are a glossary's, unlike a dialogue's or a translated poem's."""
    lengths = [min(len(field.partition(",")[0].split()) for field in entry) for entry in entries]
    return (
        len({entry[0] for entry in entries}) >= max(MIN_ENTRIES, 0.7 * len(entries)) and median(lengths) <= 2
    )


def _find_entry_starts(lines: list[Line], seeds: list[int]) -> np.ndarray:
    """Return a mask of the `lines` that are not indented from the `seeds` in their column."""
    edges: dict[tuple[int, int], Counter[int]] = defaultdict(Counter)
    for index in seeds:
        edges[lines[index].column_id][round(lines[index].left)] += 1
    margins = {
        column_id: min(left for left, count in counts.items() if 3 * count >= max(counts.values()))
        for column_id, counts in edges.items()
    }
    return np.array(
        [line.left - margins.get(line.column_id, line.left) < MIN_INDENT * line.size for line in lines]
    )


def _split_runs(seeds: list[int], is_start: np.ndarray) -> list[list[int]]:
    runs: list[list[int]] = []
    for index in seeds:
        if runs and is_start[runs[-1][-1] + 1 : index].sum() <= MAX_SKIPPED_LINES:
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs


def _extend_run(
    lines: list[Line], run: list[int], is_start: np.ndarray, entry_format: _Format
) -> tuple[int, int]:
    """Return the range of `lines` that has the entries `run`, and adjacent entries of doubtful language."""

    def has_format(index: int) -> bool:
        if entry_format.separator == "indent":
            return False
        fields = _split_fields(_mark_cells(lines[index]), entry_format.separator)
        return len(fields) > 1 and all(map(_is_term_list, fields[:2]))

    start, stop = run[0], run[-1] + 1
    for index in range(start - 1, -1, -1):
        if is_start[index] and not has_format(index):
            break
        start = index if is_start[index] else start
    while stop < len(lines) and (
        has_format(stop) if is_start[stop] else _is_adjacent(*lines[stop - 1 : stop + 1])
    ):
        stop += 1
    return start, stop


def _is_adjacent(above: Line, below: Line) -> bool:
    return 0 < below.baseline - above.baseline < 2.2 * above.size and above.text[-1] not in ".!?"


def _read_glossaries(
    glossaries: list[_Glossary], fields: _FieldScorer, dehyphenator: Dehyphenator
) -> list[Passage]:
    entries: list[Passage] = []
    main_language = None
    # The largest glossary shows the book's foreign language, which a short list may not.
    for _, _, entry_format, groups in sorted(glossaries, key=lambda glossary: -len(glossary[3])):
        entries += _read_entries(groups, entry_format, fields, dehyphenator, main_language)
        main_language = next((pair.language for entry in entries for pair in entry.pairs), None)
    return entries


def _read_entries(
    groups: list[list[Line]],
    entry_format: _Format,
    fields: _FieldScorer,
    dehyphenator: Dehyphenator,
    main_language: str | None,
) -> Iterator[Passage]:
    """Yield a passage for the lines of each entry in `groups`, with the pairs that pass every check."""
    entries = [
        _split_fields(_join_entry(lines, entry_format, dehyphenator), entry_format.separator)
        for lines in groups
    ]
    fields.prefetch([field for entry in entries for field in entry])
    # A field has one language throughout a glossary, although many words are both French and English.
    totals: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(fields.scorer.foreign_models)))
    for entry in entries:
        for index, field in enumerate(entry if len(entry) > 1 else []):
            if index != entry_format.term_index and _is_plain_phrase(field):
                totals[index] += fields.score_languages(field)
    is_main = np.array([code == main_language for code in fields.language_codes])
    bonus = MAIN_LANGUAGE_BONUS * len(entries) * is_main * (len(totals) == 1)
    languages = {
        index: int((total + bonus).argmax()) for index, total in totals.items() if total.max() > len(entries)
    }
    for lines, entry in zip(groups, entries, strict=True):
        pairs = _list_pairs(entry, entry_format.term_index, languages, fields)
        yield replace(build_passage(lines, dehyphenator), kind="glossary", pairs=tuple(dict.fromkeys(pairs)))


def _join_entry(lines: list[Line], entry_format: _Format, dehyphenator: Dehyphenator) -> str:
    """Return the text of an entry. It ends before a line with a separator of its own, such as `Pl. : ...`."""
    if entry_format.separator == "indent":
        return f"{lines[0].text}\n{dehyphenator.join_lines([line.text for line in lines[1:]] or ['-'])}"
    text = _mark_cells(lines[0])
    for line in lines[1:]:
        # A wrapped cell cannot be told from the next cell, so such an entry gives no pair.
        if entry_format.separator == "cell":
            return ""
        pattern = _SEPARATORS[entry_format.separator]
        if pattern.search(line.text) and pattern.search(text):
            break
        is_new_term = text[-1].isalpha() and line.text[0].isupper() and pattern.search(text)
        text = f"{text}, {line.text}" if is_new_term else dehyphenator.join(text, line.text)
    return text


def _list_pairs(
    entry: list[str], term_index: int, languages: dict[int, int], fields: _FieldScorer
) -> Iterator[TermPair]:
    """Yield a pair for each synonym in field `term_index` of `entry`, and each field in `languages`."""
    if len(entry) <= max(term_index, 1):
        return
    terms = [term.strip(" .*") for term in re.split("[,;]", entry[term_index])]
    for index, language in languages.items():
        translation = entry[index].partition(";")[0].strip(" ,") if index < len(entry) else ""
        if (
            not _is_plain_phrase(translation)
            or not fields.scorer.has_foreign_letters_only(translation)
            or len(translation.split()) > MAX_TRANSLATION_WORDS
            or fields.score_languages(translation)[language] < -3 * MAX_CONTRADICTION
        ):
            continue
        for term in terms:
            if (
                fields.scorer.is_in_alphabet(term)
                and len(term.split()) <= MAX_TERM_WORDS
                and term.lower() != translation.lower()
                and fields.score_foreignness(term) < MAX_CONTRADICTION
            ):
                yield TermPair(term, translation, fields.language_codes[language])
