"""Reads tables as corpus rows, selecting the columns of the text, its translations and its provenance."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import polars as pl

from tiwizi.dataset_builders.readers.chats import is_message_table
from tiwizi.dataset_builders.readers.parallel import (
    get_language_aliases,
    parse_language_label,
    set_translation_language,
)
from tiwizi.dataset_builders.readers.parts import Part, concat_in_line_order
from tiwizi.dataset_builders.readers.plain import decode_legacy_cells
from tiwizi.dataset_builders.readers.tatoeba import SENTENCE_URL_PREFIX
from tiwizi.errors import TiwiziError, suggest_choice
from tiwizi.licenses import LICENSE_COLUMNS, combine_licenses, parse_license_cell
from tiwizi.tables import Table, TableReadOptions, read_table_batches
from tiwizi.tables.table import normalize_column_names
from tiwizi.utils.logging import logger

TEXT_COLUMN_NAMES = (
    "text",
    "sentence",
    "content",
    "texte",
    "phrase",
    "paragraph",
    "body",
    "message",
    "comment",
)
POSITION_COLUMN = "position"
"""The column that has the value of a row's `order_column`."""
_TRANSLATION_FIELD = "translation"
_SAMPLE_ROWS = 200
_MIN_ROWS_TO_IDENTIFY = 3
# As in the pairs that manythings.org makes of Tatoeba: "... #2877272 (CM) & #7059410 (Selyan)".
_ATTRIBUTION = r"(?i)Attribution: tatoeba\.org #\d+ \([^)]*\) & #(\d+) \(([^)]*)\)"
_ATTRIBUTION_LICENSE = r"(?i)^\s*(\S.*?)\s*Attribution: tatoeba\.org #"
_LICENSE_FIELD = re.compile(rf"(?:^|\.)(?:{'|'.join(LICENSE_COLUMNS)})(?:[._ ](?:id|name|url|type))?\d*$")
_LICENSE_SEPARATOR = "\x1f"
_NOT_PROSE = rf"{_ATTRIBUTION}|://|^\w+[ ./-]\w+\.?,?[ ./-]\d+$"
"""An attribution, a URL, or a date with the name of its month."""


class ColumnError(TiwiziError):
    """A column that the source names is missing, or has the wrong type."""


class NoTextError(TiwiziError):
    """No column is in the language, as in a budget or a list of members."""


@dataclass(frozen=True)
class ColumnSelection:
    text: str
    translations: dict[str, str]
    """The language of each translation column."""
    others: dict[str, pl.Expr]


def _build_read_options(part: Part) -> TableReadOptions:
    options = part.options
    texts = options.column or [*TEXT_COLUMN_NAMES, *get_language_aliases(part.profile), _TRANSLATION_FIELD]
    others = [options.translation_column, options.document_column, options.url_column, options.author_column]
    names = {name.partition(".")[0] for name in (*texts, *filter(None, others))}
    by_position = any(name.isdigit() for name in names)
    names = {name for name in names if not name.isdigit()} | set(TEXT_COLUMN_NAMES if by_position else ())
    return TableReadOptions(frozenset(names), guess_header=not by_position, encoding=options.encoding)


def check_columns(part: Part, order_column: str | None = None) -> None:
    """Raise what reading the first batch of `part` would raise about its columns."""
    for table in islice(read_table_batches(part.path, _build_read_options(part)), 1):
        if not table.frame.is_empty():
            try:
                _choose_columns(table, part, order_column)
            except NoTextError:
                if not part.may_be_unrelated:
                    raise


def read_tabular(part: Part, order_column: str | None = None) -> Iterator[pl.DataFrame]:
    """Yield the rows of a table. From the first batch of messages on, frames have the column `chat`."""
    columns, layout, last_line = None, None, 0
    is_chat = part.options.format == "chat"
    for table in read_table_batches(part.path, _build_read_options(part)):
        frame = _flatten_structs(table.frame)
        is_chat = is_chat or (not frame.is_empty() and is_message_table(table))
        marker = {"chat": True} if is_chat else {}
        if frame.is_empty():
            yield table.unreadable.with_columns(**marker)
            continue
        # Line numbers restart on each sheet, whose columns may be in another order.
        if columns is None or frame.columns != layout or table.lines[0] <= last_line:
            try:
                columns, layout = _choose_columns(table, part, order_column), frame.columns
            except NoTextError as error:
                if not part.may_be_unrelated:
                    raise
                logger.info(f"skipped:  {error}")
                yield pl.DataFrame({"line": table.lines, "text": "", "problem": "no text column"})
                continue
        last_line = table.lines[-1]
        rows = _select_rows(replace(table, frame=frame), columns)
        rows = rows if is_chat else decode_legacy_cells(rows, part)
        yield concat_in_line_order(rows, table.unreadable).with_columns(**marker)


def read_common_voice(part: Part) -> Iterator[pl.DataFrame]:
    """Yield only the sentences of `part`. An unreadable row's text is dropped: it may describe a speaker."""
    for table in read_table_batches(
        part.path, TableReadOptions(frozenset({"sentence"}), encoding=part.options.encoding)
    ):
        if table.frame.height and "sentence" not in table.frame.columns:
            raise TiwiziError(f"{part.name} has no column 'sentence', as Common Voice's tables have")
        rows = table.unreadable.clear()
        if table.frame.height:
            # `is_used` is 0 for a sentence that was withdrawn, for its errors or its copyright.
            names = (name for name in table.frame.columns if re.fullmatch(r"is[ _-]?used", name))
            is_used = next(map(pl.col, names), pl.lit(None))
            is_withdrawn = is_used.cast(pl.String).str.contains(r"(?i)^\s*(?:0(?:\.0*)?|false)\s*$")
            problem = pl.when(is_withdrawn).then(pl.lit("withdrawn"))
            rows = table.frame.select(text="sentence", line=table.lines, problem=problem)
        yield concat_in_line_order(rows, table.unreadable.with_columns(text=pl.lit("")))


def _flatten_structs(frame: pl.DataFrame) -> pl.DataFrame:
    while nested := [name for name, dtype in frame.schema.items() if dtype == pl.Struct]:
        frame = frame.unnest(nested, separator=".")
        frame.columns = normalize_column_names(frame.columns)
    if any(dtype in (pl.Categorical, pl.Enum) for dtype in frame.dtypes):
        return frame.cast({pl.selectors.categorical() | pl.selectors.enum(): pl.String})
    return frame


def _select_rows(table: Table, columns: ColumnSelection) -> pl.DataFrame:
    def cast_to_text(name: str) -> pl.Expr:
        if table.frame.schema[name] == pl.List(pl.String):
            return pl.col(name).list.join("\n")
        return pl.col(name).cast(pl.String)

    expressions = {"text": cast_to_text(columns.text), "line": pl.lit(table.lines)}
    expressions |= _extract_terms(table.frame) | columns.others
    pairs = [
        set_translation_language(
            table.frame.select(**expressions, translation=cast_to_text(name)), pl.lit(language)
        )
        for name, language in columns.translations.items()
    ]
    return concat_in_line_order(*pairs) if pairs else table.frame.select(**expressions)


def _extract_terms(frame: pl.DataFrame) -> dict[str, pl.Expr]:
    """Return the `license` that each row states, and the `url` and `author` in a Tatoeba attribution."""
    names = [name for name in frame.columns if _LICENSE_FIELD.search(name)]
    cells = [_join_cells(frame[name]) for name in names]
    terms = {}
    for column in frame.select(pl.col(pl.String)):
        if column.str.contains_any(["Attribution: tatoeba.org #"], ascii_case_insensitive=True).any():
            credit = pl.col(column.name)
            cells.append(credit.str.extract(_ATTRIBUTION_LICENSE))
            terms["url"] = SENTENCE_URL_PREFIX + credit.str.extract(_ATTRIBUTION, 1)
            terms["author"] = credit.str.extract(_ATTRIBUTION, 2)
    if cells:
        specified = pl.concat_str(cells, separator=_LICENSE_SEPARATOR, ignore_nulls=True)
        joined = frame.select(specified).to_series()
        terms["license"] = specified.replace_strict(
            {cell: _combine_cells(cell) for cell in joined.unique()}, return_dtype=pl.String
        )
    return terms


def _join_cells(column: pl.Series) -> pl.Expr:
    if column.dtype in (pl.List(pl.String), pl.List(pl.Null)):
        return pl.col(column.name).cast(pl.List(pl.String)).list.join(_LICENSE_SEPARATOR)
    if column.dtype.is_nested():
        return pl.when(pl.col(column.name).is_not_null()).then(pl.lit("other"))
    return pl.col(column.name).cast(pl.String)


def _combine_cells(joined: str) -> str | None:
    """Return the strictest of the licenses in `joined`, or None if it states none."""
    licenses = {*map(parse_license_cell, joined.split(_LICENSE_SEPARATOR))} - {None}
    return combine_licenses(filter(None, licenses)) if licenses else None


def _choose_columns(table: Table, part: Part, order_column: str | None) -> ColumnSelection:
    options = part.options
    requested = [
        options.translation_column,
        options.document_column,
        options.url_column,
        options.author_column,
    ]
    frame = _flatten_structs(table.mask_hidden_columns([*options.column, *requested, order_column]))
    if frame.columns == ["1"] and not options.column:
        return ColumnSelection("1", {}, {})
    text, translations = _find_text_and_translations(frame, part)
    if options.translation_column:
        name = _find_column(frame, [options.translation_column], part)
        label = options.translation_language or name.rpartition(".")[2]
        language = parse_language_label(label, part.profile) or options.translation_language
        if language is None:
            raise ColumnError(f"{part.name}: set 'translation_language' to the language of column '{name}'")
        translations = {name: language}
    others = _find_provenance_columns(frame, part)
    if order_column:
        others[POSITION_COLUMN] = _parse_positions(frame[_find_column(frame, [order_column], part)], part)
    return ColumnSelection(text, translations, others)


def _parse_positions(column: pl.Series, part: Part) -> pl.Expr:
    if not column.dtype.is_nested():
        positions = pl.col(column.name).cast(pl.String).str.strip_chars().cast(pl.Float64, strict=False)
        if not column.count() or column.to_frame().select(positions.count()).item():
            return positions
    raise ColumnError(f"{part.name}: order_column '{column.name}' must contain numbers")


def _find_column(frame: pl.DataFrame, names: list[str], part: Part) -> str:
    for name in names:
        if name in frame.columns:
            return name
        if name.isdigit() and 1 <= int(name) <= frame.width:
            return frame.columns[int(name) - 1]
    if frame.columns[0] == "1" and all(name.isdigit() for name in frame.columns):
        raise ColumnError(
            f"{part.name} has no header with '{names[0]}'; its columns are {_describe_columns(frame)}"
        )
    raise ColumnError(f"{part.name} has no column '{names[0]}'; {suggest_choice(names[0], frame.columns)}")


def _describe_columns(frame: pl.DataFrame) -> str:
    """List the columns of `frame` for an error message, each unnamed one with its first cell."""
    return ", ".join(
        f"{name} ({str(frame[name][0])[:20]!r})" if name.isdigit() else name for name in frame.columns[:20]
    )


def _find_text_and_translations(frame: pl.DataFrame, part: Part) -> tuple[str, dict[str, str]]:
    texts = [
        name for name, dtype in frame.schema.items() if dtype in (pl.String, pl.Null, pl.List(pl.String))
    ]
    target_columns = [name for name in texts if name.rpartition(".")[2] in get_language_aliases(part.profile)]
    if part.options.column:
        text = _find_column(frame, part.options.column, part)
    elif (
        named := target_columns
        or [name for name in TEXT_COLUMN_NAMES if name in texts]
        or {"text"} & {*frame.columns}
    ):
        text = next(iter(named))
    else:
        return _find_text_by_language(_sample_prose_columns(frame.select(texts)), frame, part)
    if text not in texts:
        raise ColumnError(f"{part.name}: column '{text}' has type {frame.schema[text]}, not text")
    siblings = [name for name in texts if name != text and name not in target_columns]
    languages = {name: parse_language_label(name.rpartition(".")[2], part.profile) for name in siblings}
    translations = {name: language for name, language in languages.items() if language}
    if text in target_columns and translations:
        return text, translations
    # Beside `text`, a column called `to` or `de` may not name a language, so check its content.
    prose = (
        _sample_prose_columns(frame.select(texts))
        if translations or (text in target_columns and siblings)
        else []
    )
    return text, _find_translation(prose, text, _identify_languages(prose, part))


def _sample_prose_columns(frame: pl.DataFrame) -> list[pl.Series]:
    """Return the first cells of each column of `frame` that contains varied words."""
    word_columns = [
        column.drop_nulls()
        for column in frame.head(_SAMPLE_ROWS).select(pl.col(pl.String))
        if (column.str.contains(r"\p{L}{2}") & ~column.str.contains(_NOT_PROSE)).sum() > len(column) / 2
    ]
    # Labels, such as a language, a category or the collector's name, take few values.
    varied = [column for column in word_columns if column.n_unique() > len(column) / 10]
    return [column for column in varied if column.n_unique() > 1 or len(column) == 1]


def _identify_languages(prose: list[pl.Series], part: Part) -> dict[str, str]:
    """Return the most common language of each column of `prose`, or {} if it cannot be identified."""
    from tiwizi.charmodel.identify import load_identifier

    if not prose or min(map(len, prose)) < _MIN_ROWS_TO_IDENTIFY:
        return {}
    identifier = load_identifier(part.profile)
    return {
        column.name: identifier.identify(column)["language"].mode().sort()[0]
        for column in prose
        if identifier
    }


def _find_text_by_language(
    prose: list[pl.Series], frame: pl.DataFrame, part: Part
) -> tuple[str, dict[str, str]]:
    """Select the text column by content: the only one of `prose`, or the only one in the language."""
    if len(prose) == 1 and prose[0].name.isdigit():
        return prose[0].name, {}
    languages = _identify_languages(prose, part)
    target_columns = [name for name, label in languages.items() if label.startswith(part.profile.code)]
    if len(target_columns) == 1:
        return target_columns[0], _find_translation(prose, target_columns[0], languages)
    hint = f"choose with --column from {_describe_columns(frame)}"
    if not prose or (languages and not target_columns):
        raise NoTextError(f"{part.name} has no column in {part.profile.name}; if it has, {hint}")
    raise TiwiziError(
        f"{part.name}: no column is called 'text' or '{part.profile.tag}'; {hint}, "
        "or read whole lines with --format text"
    )


def _find_translation(prose: list[pl.Series], text: str, languages: dict[str, str]) -> dict[str, str]:
    """Return `{column: language}` if `prose` has one column besides `text`, in another known language."""
    if len(prose) != 2 or text not in languages or not _have_similar_lengths(*prose):
        return {}
    codes = {name: label[:3] for name, label in languages.items()}
    return {name: code for name, code in codes.items() if code not in ("und", codes[text])}


def _have_similar_lengths(first: pl.Series, second: pl.Series) -> bool:
    """Return whether the cell lengths of `first` and `second` correspond, as a translation's do."""
    if len(first) != len(second):
        return False
    first_lengths, second_lengths = first.str.len_chars(), second.str.len_chars()
    return bool(
        ((first_lengths <= 2 * second_lengths + 10) & (second_lengths <= 2 * first_lengths + 10)).sum()
        >= 0.9 * len(first_lengths)
    )


def _find_provenance_columns(frame: pl.DataFrame, part: Part) -> dict[str, pl.Expr]:
    options = part.options
    specified = {
        "document": options.document_column,
        "url": options.url_column,
        "author": options.author_column,
    }
    # Authors are copied only on request: the column may contain private people's names.
    names = {role: role for role in ("document", "url") if frame.schema.get(role) == pl.String}
    names |= {role: _find_column(frame, [name], part) for role, name in specified.items() if name}
    columns = {role: pl.col(name).cast(pl.String) for role, name in names.items()}
    if "document" in names:
        columns["continuous"] = pl.col(names["document"]).is_not_null()
    return columns
