"""Reads Tatoeba's exports: tab-separated, with no header or quoting, and with MySQL's escapes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import polars as pl

from tiwizi.dataset_builders.readers.parallel import set_translation_language
from tiwizi.dataset_builders.readers.parts import Part, concat_in_line_order
from tiwizi.errors import TiwiziError
from tiwizi.tables import TableReadOptions, read_table_batches
from tiwizi.tables.table import split_lines
from tiwizi.textfiles import open_text, read_text_blocks

SENTENCE_URL_PREFIX = "https://tatoeba.org/sentences/show/"

_SENTENCE_ROW = re.compile(r"\d+\t(?:[a-z]{3,4}|\\N)\t")
# As a spreadsheet saves it again: with commas or semicolons, or in quotes.
_RESAVED_ROW = re.compile(r'"\d+"[\t,;]|\d+[,;]')
_RESAVED_SENTENCE = re.compile(rf'(?:{_RESAVED_ROW.pattern})"?[a-z]{{3,4}}"?[\t,;]')
_LINKS_FILENAME = re.compile(r"(?:\w+-\w+_)?links[ (\d)]*\.[ct]sv", re.IGNORECASE)
_SENTENCES_FILENAME = re.compile(r"(?:([a-z]{3,4})_)?sentences(_detailed)?", re.IGNORECASE)
# Noncharacters stand for escaped characters while a block is cut into rows and cells.
_ESCAPED_NEWLINE = "\ufdd2"
_ESCAPE_PLACEHOLDERS = {"\\\\": "\ufdd0", "\\\t": "\ufdd1", "\\\n": _ESCAPED_NEWLINE}
_PLAIN_CELL_COUNT, _DETAILED_CELL_COUNT = 3, 6


def is_tatoeba(head: str, name: str) -> bool:
    """Return whether the file `name`, which starts with `head`, has the layout of a Tatoeba export."""
    if "\t" not in head and not _RESAVED_SENTENCE.match(head):
        return False
    lines = [line for line in head.replace("\\\n", " ").split("\n", 20)[:20] if line.strip()]
    rows = [line.split("\t") for line in lines if _SENTENCE_ROW.match(line)]
    if _SENTENCES_FILENAME.match(Path(name).name):
        return bool(rows or _RESAVED_SENTENCE.match(head))
    # A column of words that happen to be short has as many values as rows; one of languages has few.
    return len(rows) > 0.6 * len(lines) and len({cells[1] for cells in rows}) <= 1 + len(rows) // 2


def is_official_export(part: Part) -> bool:
    """Return whether Tatoeba's license applies to `part`, by its name: other tables have the same layout."""
    return part.options.format == "tatoeba" or bool(_SENTENCES_FILENAME.match(Path(part.name).name))


def _get_tatoeba_code(part: Part) -> str:
    # Tatoeba files Persian under the code of its Iranian variety.
    code = part.profile.code.partition("_")[0]
    return {"fas": "pes"}.get(code, code)


def attach_links(parts: list[Part]) -> list[Part]:
    """Attach the links and other languages' exports among `parts` to the target language's export."""
    matches = {
        part.name: _SENTENCES_FILENAME.match(Path(part.name).name)
        for part in parts
        if part.format == "tatoeba"
    }
    exports = {name: match for name, match in matches.items() if match}
    target_parts = [
        part
        for part in parts
        if part.name in exports and exports[part.name][1] in (None, _get_tatoeba_code(part))
    ]
    if not target_parts:
        return parts
    others = [part for part in parts if part.name in exports and part not in target_parts]
    links = [part for part in parts if _LINKS_FILENAME.match(Path(part.name).name)]
    companions = tuple(part.path for part in links + others)
    # The detailed export is the plain one with the contributors, whom the license asks us to credit.
    plain_names = {part.name.replace("_detailed", "") for part in target_parts if exports[part.name][2]}
    redundant = [part for part in target_parts if part.name in plain_names and not exports[part.name][2]]
    return [
        replace(part, companions=companions) if part in target_parts else part
        for part in parts
        if part not in redundant + others + links
    ]


def _read_records(path: Path) -> Iterator[pl.DataFrame]:
    """Yield the `line`, raw `text` and `cells` of each record in `path`."""
    with open_text(path) as text:
        is_resaved = bool(_RESAVED_ROW.match(text.read(20)))
    return _read_resaved_records(path) if is_resaved else _read_exported_records(path)


def _read_resaved_records(path: Path) -> Iterator[pl.DataFrame]:
    for table in read_table_batches(path, TableReadOptions(guess_header=False)):
        rows = table.frame.select(line=table.lines, cells=pl.concat_list(pl.all()))
        broken = table.unreadable.select("line", cells=pl.concat_list("text"))
        yield concat_in_line_order(rows, broken).with_columns(text=pl.col("cells").list.join("\t"))


def _read_exported_records(path: Path) -> Iterator[pl.DataFrame]:
    remainder = ""
    for first_line, block in read_text_blocks(path):
        for escape, placeholder in _ESCAPE_PLACEHOLDERS.items() if "\\" in block else ():
            block = block.replace(escape, placeholder)
        first_line -= remainder.count(_ESCAPED_NEWLINE)
        complete, end, remainder = (remainder + block).rpartition("\n")
        yield _split_cells(complete + end, first_line)
        first_line += complete.count("\n") + complete.count(_ESCAPED_NEWLINE) + len(end)
    if remainder:
        yield _split_cells(remainder + "\n", first_line)


def _split_cells(block: str, first_line: int) -> pl.DataFrame:
    text = pl.col("text")
    breaks = text.str.count_matches(_ESCAPED_NEWLINE, literal=True)
    rows = split_lines(block, first_line).with_columns(pl.col("line") + breaks.cum_sum() - breaks)
    return rows.filter(text.str.contains(r"\S")).with_columns(cells=text.str.split("\t"))


def _unescape_text(text: pl.Expr) -> pl.Expr:
    return text.str.replace_many(
        {placeholder: escape[1] for escape, placeholder in _ESCAPE_PLACEHOLDERS.items()}
    )


def _get_cell(index: int) -> pl.Expr:
    cell = pl.col("cells").list.get(index, null_on_oob=True)
    return pl.when(cell != r"\N").then(cell)


def _parse_id(index: int) -> pl.Expr:
    return _get_cell(index).str.strip_chars().cast(pl.UInt64, strict=False)


def _read_sentences(path: Path) -> Iterator[pl.DataFrame]:
    cells = pl.col("cells").list.len()
    is_valid = (cells >= _PLAIN_CELL_COUNT) & (cells == cells.mode().max()) & _parse_id(0).is_not_null()
    language = _get_cell(1).str.strip_chars().str.to_lowercase()
    is_valid &= language.str.contains("^[a-z]*$").fill_null(True)
    for rows in _read_records(path):
        yield rows.select(
            "line",
            id=_parse_id(0),
            language=pl.when(is_valid).then(language),
            text=_unescape_text(pl.when(is_valid).then(_get_cell(2)).otherwise("text")),
            author=pl.when(is_valid & (cells >= _DETAILED_CELL_COUNT)).then(_get_cell(3)),
            problem=pl.when(~is_valid).then(pl.lit("ragged row")),
        )


def _read_translations(part: Part, ids: pl.Series) -> pl.DataFrame:
    """Return the translations of the sentences `ids`. Links to absent sentences are ignored."""
    link_files = [path for path in part.companions if _LINKS_FILENAME.match(path.name)]
    links = [pl.DataFrame(schema={"id": pl.UInt64, "other": pl.UInt64})]
    for path in link_files:
        for rows in _read_records(path):
            for source_index, target_index in ((0, 1), (1, 0)):
                pairs = rows.select(id=_parse_id(source_index), other=_parse_id(target_index))
                links.append(pairs.filter(pl.col("id").is_in(ids.implode())))
    linked = pl.concat(links).unique()
    translations = [
        linked.join(
            rows.filter(pl.col("language") != _get_tatoeba_code(part)), left_on="other", right_on="id"
        )
        for path in [part.path, *part.companions]
        if path not in link_files
        for rows in _read_sentences(path)
    ]
    return pl.concat(translations).sort("id", "other").select("id", "language", translation="text")


def read_tatoeba(part: Part) -> Iterator[pl.DataFrame]:
    """Yield the sentences of `part` in the target language. Other languages supply only translations."""
    is_selected = (pl.col("language") == _get_tatoeba_code(part)) | pl.col("problem").is_not_null()
    batches = [rows.filter(is_selected).drop("language") for rows in _read_sentences(part.path)]
    if not any(rows["problem"].null_count() for rows in batches):
        raise TiwiziError(f"{part.name} has no sentence that Tatoeba marks '{_get_tatoeba_code(part)}'")
    rows = pl.concat(batches)
    if any(_LINKS_FILENAME.match(path.name) for path in part.companions):
        translations = _read_translations(part, rows["id"])
        rows = rows.join(translations, on="id", how="left", maintain_order="left_right")
        rows = set_translation_language(rows, pl.col("language")).drop("language")
    url = (
        SENTENCE_URL_PREFIX + pl.col("id").cast(pl.String)
        if is_official_export(part)
        else pl.lit(None, pl.String)
    )
    yield from rows.with_columns(url=url).drop("id").iter_slices(250_000)
