"""A book's summary line, and a self-contained HTML report for reviewing its keys."""

import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tiwizi.dataset_builders.pdf.datatypes import PREPOSED_MARK, UNSOLVED, Book, KeyEntry
from tiwizi.dataset_builders.pdf.keys import read_keys
from tiwizi.dataset_builders.pdf.language_scoring import compose_marks
from tiwizi.errors import TiwiziError
from tiwizi.profiles import Profile
from tiwizi.utils.logging import logger

MIN_UNFLAGGED_CONFIDENCE = 0.95


@dataclass(frozen=True)
class GlyphFinding:
    """The `entry` of one glyph of `font`, as a reviewer is shown it."""

    font: str
    entry: KeyEntry

    @property
    def confidence(self) -> float:
        """The solver's confidence in the letter, times the fraction of uses that were read as it."""
        return self.entry.confidence * max(0, 1 - sum(self.entry.exceptions.values()) / self.entry.count)

    @property
    def level(self) -> str:
        if self.entry.plaintext is None:
            return "unsolved"
        is_doubtful = self.confidence < MIN_UNFLAGGED_CONFIDENCE
        return "doubtful" if is_doubtful else "conflict" if self.entry.shape_plaintext else "sure"

    def list_words(self, reading: str | None, replacement: str | None = None) -> list[str]:
        """Return the words in which the glyph was read as `reading`, optionally with `replacement` for it.

        A `reading` of None selects the words that follow the key, and are not among its exceptions.
        """
        default = UNSOLVED if self.entry.plaintext is None else self.entry.plaintext
        letter = next(text for text in (replacement, reading, default) if text is not None)
        return [
            compose_marks(letter.join(usage.parts))
            for usage in self.entry.usages
            if usage.plaintext == reading
            or (reading is None and usage.plaintext not in self.entry.exceptions)
        ]


def list_findings(book: Book) -> list[GlyphFinding]:
    """Return the glyphs of `book`, those with the most uses in doubt first."""
    findings = [GlyphFinding(font.font, entry) for font in book.fonts for entry in font.entries]
    levels = ["unsolved", "doubtful", "conflict", "sure"]
    return sorted(
        findings, key=lambda each: (levels.index(each.level), each.entry.count * (each.confidence - 1))
    )


def create_environment(*directories: Path) -> Environment:
    """Return an escaping Jinja environment for `directories`, with the report's templates and filters."""
    environment = Environment(
        loader=FileSystemLoader([*directories, Path(__file__).parent]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(format_plaintext=_format_plaintext, format_count=_format_count)
    return environment


def write_report(
    book: Book,
    profile: Profile,
    path: Path,
    saved_key: str | Path | None = None,
    *,
    used_keys: Path | None = None,
    arguments: Sequence[str | Path] = (),
) -> None:
    """Write the report on `book` to `path`, and log a warning if an edited key beside it was not applied.

    Args:
        book: The decoded book.
        profile: Its language.
        path: The HTML file to write.
        saved_key: The key file that was written for `book`, if any.
        used_keys: The key file or directory that `book` was decoded with, if any.
        arguments: The other arguments of `tiwizi decode`, for the command that applies corrections.
    """
    sibling_key = path.with_suffix(".yaml")
    is_current = any(
        sibling_key.resolve().is_relative_to(Path(key).resolve()) for key in (saved_key, used_keys) if key
    )
    warning = None if is_current or sibling_key == path else _describe_ignored_key(book, sibling_key)
    if warning:
        logger.warning(warning)
    key_path = saved_key or used_keys or sibling_key
    command = ["tiwizi", "decode", *(arguments or [book.name]), "--keys", key_path, "--report", path]
    page = (
        create_environment()
        .get_template("report.html.jinja")
        .render(
            book=book,
            profile=profile,
            summary=format_summary(book),
            problems=[*filter(None, [warning]), *describe_problems(book)],
            findings=list_findings(book),
            key_path=key_path,
            command=shlex.join(map(str, command)),
        )
    )
    path.write_text(page, encoding="utf-8")


def _describe_ignored_key(book: Book, path: Path) -> str | None:
    """Return a warning if the key file at `path`, which was not applied, differs from the keys of `book`."""
    if not path.is_file():
        return None
    try:
        (key,) = read_keys(path)
    except TiwiziError as error:
        return f"{path} was ignored, and is not a valid key file: {error}"
    if key.sha256 not in (None, book.sha256):
        return f"{path} was ignored, as it is the key of another book: move it, or use --save-keys"
    solved = {(font.font, entry.name): entry.plaintext for font in book.fonts for entry in font.entries}
    edits = [
        f"{name}: {plaintext}"
        for font, mapping in key.fonts.items()
        for name, plaintext in (mapping or {}).items()
        if plaintext not in (None, solved.get((font, name)))
    ]
    if not edits:
        return None
    return f"{path} has corrections that were ignored ({', '.join(edits[:5])}): apply them with --keys {path}"


def format_summary(book: Book) -> str:
    """Return one line with the paragraph and glyph counts and the OOV rates of `book`."""
    entries = [entry for font in book.fonts for entry in font.entries]
    unsolved = sum(entry.plaintext is None for entry in entries)
    parts = [
        _format_count(len(book.passages), "paragraph"),
        f"{_format_count(len(entries) - unsolved, 'glyph')} decoded",
    ]
    if unsolved:
        parts.append(f"{unsolved} unsolved (written as \ufffd)")
    if held_back := book.held_back:
        parts.append(f"{_format_count(len(held_back), 'passage')} unfit for a corpus")
    if book.respaced_line_count:
        parts.append(f"spaces guessed in {_format_count(book.respaced_line_count, 'line')}")
    if book.oov_rate_before is not None:
        parts.append(f"unknown words {book.oov_rate_before:.1%} before and {book.oov_rate_after:.1%} after")
    return ", ".join(parts)


def describe_problems(book: Book) -> list[str]:
    """Return a line for each distinct problem of `book`, with its page ranges."""
    pages: dict[str, list[int]] = defaultdict(list)
    for problem in book.problems:
        pages[problem.message] += [problem.page] if problem.page else []
    return [
        f"{_format_page_ranges(numbers)}: {message}" if numbers else message
        for message, numbers in pages.items()
    ]


def _format_page_ranges(pages: list[int]) -> str:
    runs = [[page for _, page in run] for _, run in groupby(enumerate(pages), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"page {listed}" if len(pages) == 1 else f"pages {listed}"


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_plaintext(plaintext: str) -> str:
    """Show a combining mark on a dotted circle, and a null as the empty set."""
    mark = plaintext.removeprefix(PREPOSED_MARK)
    if mark and unicodedata.combining(mark[0]):
        return plaintext.removesuffix(mark) + "◌" + mark
    return plaintext or "∅"
