"""Reads line-aligned parallel files, whose names differ only in a language code."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import polars as pl

from tiwizi.dataset_builders.readers.parts import Part
from tiwizi.errors import TiwiziError
from tiwizi.profiles import Profile
from tiwizi.tables.table import split_lines
from tiwizi.textfiles import read_text_blocks, strip_compression_suffix

_CODE = re.compile(r"([a-z]{2,3})(?:[_-]([a-z]{4}))?")
# Codes of Indonesian, Norwegian and others that nearly always mean something else in a name.
_NOT_CODES = {
    "id",
    "no",
    "ts",
    "sh",
    "pl",
    "so",
    "ps",
    "ml",
    "rm",
    "ss",
    "ba",
    "li",
    "lin",
    "run",
    "cat",
    "bak",
}


def get_language_aliases(profile: Profile) -> set[str]:
    """Return the lowercase names that a file or a column in the language of `profile` may have."""
    names = {profile.code, profile.code.partition("_")[0], profile.name, *profile.aliases}
    return {name.lower() for name in names}


def parse_language_label(label: str, profile: Profile) -> str | None:
    """Return the ISO 639-3 code for a `label` such as `en`, `eng_Latn` or `English`, or None."""
    label = label.lower()
    return (
        profile.code.partition("_")[0]
        if label in get_language_aliases(profile)
        else _parse_iso_language(label)
    )


@cache
def _parse_iso_language(label: str) -> str | None:
    code = _CODE.fullmatch(label)
    if code and code[2] in ("latn", "arab", "tfng", "cyrl"):
        return code[1]
    if label in _NOT_CODES or not label.isalpha():
        return None
    from iso639 import Lang, is_language

    # Most three letters are some language's code (txt, csv, ids): only those with a two-letter one count.
    name = code[1] if code else label.title()
    return Lang(name).pt3 if is_language(name) and Lang(name).pt1 else None


def _get_counterpart_language(own: str, other: str, profile: Profile) -> str | None:
    """Return the language of the path `other`, if it differs from `own` only in a language field."""
    own_fields, other_fields = (
        re.split(r"([./])", strip_compression_suffix(Path(name)).as_posix()) for name in (own, other)
    )
    differences = [pair for pair in zip(own_fields, other_fields, strict=False) if pair[0] != pair[1]]
    if (
        len(own_fields) != len(other_fields)
        or len(differences) != 1
        or differences[0][0].lower() not in get_language_aliases(profile)
    ):
        return None
    return parse_language_label(differences[0][1], profile)


def _list_name_patterns(part: Part, masked_fields: set[str] | None = None) -> list[tuple[object, ...]]:
    """Return the path of `part` without each field of its name in turn, or each of `masked_fields`."""
    fields = strip_compression_suffix(Path(part.name)).name.split(".")
    # Directories called `kab` and `fr` usually contain comparable texts, not aligned ones.
    return [
        (part.path.parent, *fields[:index], None, *fields[index + 1 :])
        for index, field in enumerate(fields)
        if masked_fields is None or field.lower() in masked_fields
    ]


def attach_translations(parts: list[Part]) -> list[Part]:
    """Attach to each of `parts` in the target language its translations, and remove those as parts."""
    texts = [part for part in parts if part.format in ("text", "parallel")]
    names = get_language_aliases(parts[0].profile) if parts else set()
    originals = [part for part in texts if names.intersection(re.split(r"[./]", part.name.lower()))]
    similar_parts: dict[tuple[object, ...], list[Part]] = {}
    for part in texts if originals else []:
        for pattern in _list_name_patterns(part):
            similar_parts.setdefault(pattern, []).append(part)
    parallel_parts = {}
    for part in originals:
        candidates = (
            other
            for pattern in _list_name_patterns(part, names)
            for other in similar_parts[pattern]
            if _get_counterpart_language(part.name, other.name, part.profile)
        )
        if counterparts := [other.path for other in sorted(candidates, key=lambda other: other.name)]:
            parallel_parts[part.name] = replace(part, format="parallel", companions=tuple(counterparts))
    counterpart_paths = {counterpart for part in parallel_parts.values() for counterpart in part.companions}
    return [parallel_parts.get(part.name, part) for part in parts if part.path not in counterpart_paths]


def _read_line_batches(path: Path, encoding: str | None) -> Iterator[pl.DataFrame]:
    return (split_lines(block, first_line) for first_line, block in read_text_blocks(path, encoding))


def _count_lines(path: Path, encoding: str | None) -> int:
    """Return the number of the last non-blank line of `path`."""
    blocks = read_text_blocks(path, encoding)
    return max(
        (first_line + block.rstrip().count("\n") for first_line, block in blocks if not block.isspace()),
        default=0,
    )


def read_parallel(part: Part) -> Iterator[pl.DataFrame]:
    """Yield the lines of `part` paired with those of each companion, which must have as many lines."""
    encoding = part.options.encoding
    if not part.companions:
        raise TiwiziError(
            f"{part.name} has no translation file: give a directory with both, such as a.kab and a.eng"
        )
    line_count = _count_lines(part.path, encoding)
    for counterpart in part.companions:
        if (other_line_count := _count_lines(counterpart, encoding)) != line_count:
            raise TiwiziError(
                f"{part.name} has {line_count:,} lines and {counterpart.name} {other_line_count:,}, "
                f"so they cannot be paired: align them, or name {part.name} alone"
            )
        language = _get_counterpart_language(part.path.name, counterpart.name, part.profile)
        translations = _read_line_batches(counterpart, encoding)
        buffered = pl.Series(dtype=pl.String)
        for rows in _read_line_batches(part.path, encoding):
            rows = rows.filter(pl.col("line") <= line_count)
            while len(buffered) < rows.height:
                buffered = pl.concat([buffered, next(translations)["text"].alias("")])
            yield set_translation_language(
                rows.with_columns(translation=buffered.head(rows.height)), pl.lit(language)
            ).filter(pl.col("text").str.contains(r"\S") | pl.col("translation").is_not_null())
            buffered = buffered.slice(rows.height)


def set_translation_language(rows: pl.DataFrame, language: pl.Expr) -> pl.DataFrame:
    """Set `translation_language` to `language` in `rows`. Both it and a blank translation become null."""
    translated = pl.when(pl.col("translation").str.contains(r"\S"))
    return rows.with_columns(translated.then("translation"), translation_language=translated.then(language))
