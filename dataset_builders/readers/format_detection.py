"""Detects a file's format and damage from a wrong encoding, and groups the files that are read together."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path, PurePosixPath

import polars as pl

from tiwizi.dataset_builders.docx import WORD_SUFFIXES
from tiwizi.dataset_builders.ocr.images import is_image_name, list_page_images
from tiwizi.dataset_builders.readers import chats, parallel, tatoeba
from tiwizi.dataset_builders.readers.parts import FormatName, Part, ReadOptions
from tiwizi.errors import TiwiziError
from tiwizi.profiles import Profile
from tiwizi.tables import TABLE_SUFFIXES
from tiwizi.textfiles import open_text, strip_compression_suffix

_TEXT_SUFFIXES = {"", ".txt", ".text", ".md", ".dev", ".devtest", ".test", ".train"}
_FORMAT_BY_SUFFIX: dict[str, FormatName] = {
    ".pdf": "pdf",
    **dict.fromkeys(WORD_SUFFIXES, "word"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "table"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    **dict.fromkeys((".srt", ".vtt", ".ass", ".ssa"), "subtitles"),
    ".epub": "epub",
    ".po": "gettext",
    ".tmx": "tmx",
}
# For a file that was saved or downloaded under another name, such as `film.srt.txt`.
_FORMAT_BY_CONTENT: dict[FormatName, re.Pattern[str]] = {
    "html": re.compile(r"(?i)\s*(?:<\?xml[^<>]*>\s*|<!--(?s:.*?)-->\s*){0,3}+<(?:!doctype html|html)\b"),
    "tmx": re.compile(r"\s*(?:<[?!][^<>]*>\s*)*<tmx\b"),
    "gettext": re.compile(r'(?:#.*\n|\n)*(?:msgctxt ".*\n)?msgid "'),
    "subtitles": re.compile(r"\s*(?:WEBVTT\b|\d+ *\n[\d:]+[,.]\d+ *--> )"),
}
_READABLE_SUFFIXES = {*_TEXT_SUFFIXES, *TABLE_SUFFIXES, *_FORMAT_BY_SUFFIX, ".xml"}
_UNSUPPORTED_SUFFIXES = {".doc", ".rtf", ".pot", ".pages", ".rar", ".7z", ".arrow"}
_METADATA_NAME = re.compile(
    r"(?:readme|licen[cs]e|copying|changelog)(?:\.(?:md|txt|rst))?|dataset_infos?\.json|.*\.(?:ya?ml|cff)"
    r"|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_HEAD_CHARACTERS = 4096
# Tables of rejected, unvalidated or reported sentences, and those without sentences.
_COMMON_VOICE_EXCLUDED = re.compile(r"invalidated|other|reported|unvalidated_sentences|clip_durations")

_SAMPLE_ROWS = 200
_MIN_DAMAGED_ROWS = 3
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_WORD_START = r"(?:^|[\s\"«(])"
# A question mark inside a word. It may also be a real one whose space was omitted.
POSSIBLE_DAMAGE = rf"{_WORD_START}[\p{{L}}?-]*\?[\p{{Ll}}\p{{Arabic}}][\p{{L}}?-]*(?:[\s.,;:!»\")،]|$)"
# For a language without statistics: a question mark at the start of a word, or twice in one.
_CERTAIN_DAMAGE = rf"(?:{_WORD_START}|\p{{L}}-)\?+[\p{{Ll}}\p{{Arabic}}]{{2}}|\?\p{{Ll}}+\?[\p{{Ll}} ]"


def _get_suffix(name: str) -> str:
    # A source may have thousands of files, but they have few distinct endings.
    stem, dot, ending = name.rpartition("/")[2].partition(".")
    return _parse_suffix(f"{'x' * bool(stem)}{dot}{ending}")


@lru_cache
def _parse_suffix(name: str) -> str:
    suffix = strip_compression_suffix(Path(name)).suffix.lower()
    # The end of "Chapter 1. The road" or of "notes.2" is no file type.
    return suffix if re.fullmatch(r"\.\w{0,9}[a-z]\w?", suffix) else ""


def has_readable_name(name: str, profile: Profile) -> bool:
    """Return whether the file `name`, found in a directory, archive or repository, may contain text."""
    suffix = _get_suffix(name)
    return suffix in _READABLE_SUFFIXES or bool(suffix and parallel.parse_language_label(suffix[1:], profile))


def _is_common_voice(header: str) -> bool:
    names = {re.sub(r"\W+", "_", name.strip(' "')) for name in re.split(r"[\t,;]", header.lower())}
    return len(names & {"sentence", "client_id", "up_votes", "clips_count", "sentence_domain"}) > 1


def detect_format(path: Path, name: str, options: ReadOptions) -> FormatName | None:
    """Return the format of the file at `path`, called `name` in its source, or None if it is unsupported."""
    suffix = _get_suffix(name)
    # The `format` option does not apply to the files of a directory whose suffix has only one meaning.
    if suffix in _FORMAT_BY_SUFFIX:
        return _FORMAT_BY_SUFFIX[suffix] if path.stat().st_size else "text"
    if is_image_name(name):
        return "pdf"
    if options.format not in ("auto", "chat"):
        return options.format
    if suffix == ".parquet":
        return "common-voice" if _is_common_voice(",".join(_read_parquet_columns(path))) else "table"
    if suffix in _UNSUPPORTED_SUFFIXES:
        return None
    # Invalid bytes are reported, with their location, when the file is read.
    with open_text(path, options.encoding, errors="replace") as text:
        head = text.read(_HEAD_CHARACTERS)
    if head.count("\0") > 1 + len(head) // 100:
        return None
    if options.encoding:
        reject_wrong_encoding(head, name, options.encoding)
    for format_name, pattern in _FORMAT_BY_CONTENT.items():
        if pattern.match(head):
            return format_name
    if head.lstrip().startswith("<") and (suffix == ".xml" or "<mediawiki" in head):
        return "mediawiki" if "<mediawiki" in head else None
    if chats.is_whatsapp(head):
        return "whatsapp"
    if suffix == ".json" and chats.is_messenger(head):
        return "messenger"
    if not options.column and tatoeba.is_tatoeba(head, name):
        return "tatoeba"
    if suffix in TABLE_SUFFIXES and any(map(_is_common_voice, head.split("\n", 5)[:5])):
        return "common-voice"
    # Excel's "Unicode text" and many parallel corpora are tab-separated under the name .txt.
    lines = head.split("\n", 20)[:20]
    has_cells = "\t" in head and all(re.search(r"\S\t+\S", line) for line in lines[:-1] or lines if line)
    has_named_column = options.column and suffix not in _TEXT_SUFFIXES
    return "table" if suffix in TABLE_SUFFIXES or has_cells or has_named_column else "text"


def _read_parquet_columns(path: Path) -> list[str]:
    try:
        return pl.scan_parquet(path, glob=False).collect_schema().names()
    except pl.exceptions.PolarsError as error:
        raise TiwiziError(f"cannot read {path} as Parquet: {error}") from None


def plan_parts(
    files: Mapping[str, Path], options: ReadOptions, profile: Profile
) -> tuple[list[Part], list[str]]:
    """Return the parts for `files` (name -> path), sorted by name, and the names of the unsupported files."""
    parts, skipped_names = [], []
    for name, path in sorted(files.items()):
        format_name = detect_format(path, name, options)
        # Any markup or code reads as lines, so text needs a known suffix or the `format` option.
        is_assumed = (
            format_name == "text" and options.format == "auto" and not has_readable_name(name, profile)
        )
        if format_name and not is_assumed:
            parts.append(Part(path, name, format_name, options, profile))
        else:
            skipped_names.append(name)
    # The photos of a chat are private, and its redaction does not reach them. A web page may be a chat.
    if options.format == "chat" or any(part.format in ("whatsapp", "messenger", "html") for part in parts):
        skipped_names += [part.name for part in parts if is_image_name(part.name)]
        parts = [part for part in parts if not is_image_name(part.name)]
    parts = _group_page_images(_select_common_voice_tables(tatoeba.attach_links(parts)))
    return parallel.attach_translations(parts) if options.format in (
        "auto",
        "parallel",
    ) else parts, skipped_names


def _group_page_images(parts: list[Part]) -> list[Part]:
    """Replace the images of each directory by one book, if `parts` has all of them."""
    by_directory: dict[Path, list[Part]] = {}
    for part in parts:
        if is_image_name(part.name):
            by_directory.setdefault(part.path.parent, []).append(part)
    books: dict[Path, Part | None] = {}
    for directory, (first, *others) in by_directory.items():
        companions = tuple(part.path for part in others)
        if others and {first.path, *companions} == set(list_page_images(directory)):
            books |= {first.path: replace(first, companions=companions)} | dict.fromkeys(companions)
    return [book for part in parts if (book := books.get(part.path, part))]


def _select_common_voice_tables(parts: list[Part]) -> list[Part]:
    """Keep one table per Common Voice release in `parts`: the others repeat its sentences."""
    directories = {Path(part.name).parent for part in parts if part.format == "common-voice"}
    if not directories or len(parts) == 1:
        return parts
    paths = {part.name: strip_compression_suffix(Path(part.name)) for part in parts}
    present = {(path.parent, path.stem) for path in paths.values()}

    def is_selected(part: Part) -> bool:
        directory, stem = paths[part.name].parent, paths[part.name].stem
        if directory not in directories:
            return True
        if part.format != "common-voice" or _COMMON_VOICE_EXCLUDED.fullmatch(stem):
            return not _COMMON_VOICE_EXCLUDED.fullmatch(stem)
        preferred = [name for name in ("validated_sentences", "validated") if (directory, name) in present]
        return not preferred or stem == preferred[0]

    return list(filter(is_selected, parts))


def is_metadata_file(name: str) -> bool:
    """Return whether `name` is a license, a card, a hidden file or a tool's temporary file."""
    path = PurePosixPath(name)
    is_hidden = any(part.startswith((".", "~$", "__MACOSX", "__pycache__")) for part in path.parts)
    return is_hidden or bool(_METADATA_NAME.fullmatch(path.name))


def find_lost_letters(rows: pl.DataFrame, profile: Profile) -> pl.Series:
    """Return whether each of `rows`, which have `text` and `file`, has `?` in place of letters.

    Excel's plain CSV and Notepad's ANSI write `?` for each letter that the Windows code page lacks. A
    passage is a run of rows that have none of those letters. In a damaged one, every `?` is suspect.
    """
    unencodable = _get_unencodable_letters(profile)
    mask = pl.zeros(rows.height, pl.Boolean, eager=True)
    if not unencodable:
        return mask
    text, file, is_intact = pl.col("text"), pl.col("file"), pl.col("is_intact")
    candidates = (
        rows.select("file", "text", is_intact=text.str.contains_any(unencodable))
        .with_row_index()
        .with_columns(passage=is_intact.cum_sum())
        .filter(text.str.contains("?", literal=True) & ~is_intact)
        .with_columns(is_suspect=text.str.contains(POSSIBLE_DAMAGE))
    )
    if not candidates["is_suspect"].any():
        return mask
    candidates = candidates.with_columns(is_certain=pl.col("is_suspect") & _has_damaged_word(text, profile))
    is_suspect, is_certain = pl.col("is_suspect"), pl.col("is_certain")
    in_damaged_passage = (is_suspect.sum() >= _MIN_DAMAGED_ROWS) & (is_certain.mean() >= 0.2)
    in_damaged_file = is_certain.sum().over(file) >= _MIN_DAMAGED_ROWS
    is_damaged = is_certain | in_damaged_passage.over(file, "passage")
    is_damaged |= in_damaged_file & (is_suspect | text.str.contains(r"\p{L}\?(?:[.,-]| \p{Ll})"))
    return mask.scatter(candidates.filter(is_damaged)["index"], True)


def _has_damaged_word(text: pl.Expr, profile: Profile) -> pl.Expr:
    """Test for a word of the language with `?` for its unencodable letters, and not only at its end."""
    from tiwizi.charmodel.model import has_model, load_model

    if not has_model(profile):
        return text.str.contains(_CERTAIN_DAMAGE)
    words = pl.Series(list(load_model(profile).counts), dtype=pl.String)
    damaged = words.str.replace_many(_get_unencodable_letters(profile), ["?"])
    damaged = damaged.filter(damaged.str.contains(r"\?\p{L}"))
    return (
        text.str.to_lowercase()
        .str.extract_all(r"[\p{L}?]+")
        .list.eval(pl.element().is_in(damaged.implode()))
        .list.any()
    )


def _get_unencodable_letters(profile: Profile) -> list[str]:
    letters = dict.fromkeys(profile.letters + profile.letters.upper())
    return [
        letter
        for letter in letters
        if not (letter.encode("cp1252", "ignore") or letter.encode("cp1256", "ignore"))
    ]


def reject_lossy_encoding(texts: pl.Series, part: Part) -> None:
    """Raise if all of `texts` was saved in a code page: the original file is then the only remedy."""
    sample = texts.head(_SAMPLE_ROWS).cast(pl.String)
    damaged = sample.filter(sample.str.contains(POSSIBLE_DAMAGE))
    if len(damaged) >= max(_MIN_DAMAGED_ROWS, len(sample) / 10) and part.format != "pdf":
        unencodable = _get_unencodable_letters(part.profile)
        if unencodable and not texts.str.contains_any(unencodable).any():
            raise TiwiziError(
                f"{part.name} has ? in place of letters, as in {damaged[0][:60]!r}: "
                "save the original again as UTF-8 or as a workbook"
            )


def reject_wrong_encoding(head: str, name: str, encoding: str) -> None:
    """Raise if `head`, the start of the file `name` as decoded with `encoding`, is really UTF-8.

    A code page accepts any bytes, so a directory's UTF-8 files would otherwise become mojibake unnoticed.
    """
    as_utf8 = head.encode(encoding, "ignore").decode(errors="replace")
    if len(_NOT_ASCII.findall(as_utf8)) > 3 * as_utf8.count("\ufffd"):
        raise TiwiziError(
            f"{name} is UTF-8, not {encoding}: put the files of each encoding in a source of their own"
        )
