"""Detection of chats that were pasted into other text, by their message headers or by other signs of chat."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import polars as pl

MAX_HEADER_GAP = 40
"""The largest number of rows between two headers of one chat."""

DIRECTION_MARKS = "[\u200e\u200f\u202a-\u202e\u2066-\u2069]"
NUMERIC_DATE = r"\d{1,4}[./-] ?\d{1,2}[./-] ?\d{1,4}\.?"
TIME = r"\d{1,2}(?:[:.]| ?h ?)\d\d(?:[:.]\d\d)?"

_EXPORT_FIELD = r'"(?:sender_name|from_id)"\s*:|<sms [^<>]*address='
_CANDIDATE = rf"\d{DIRECTION_MARKS}?(?:[:./-] ?| ?h ?)\d|{_EXPORT_FIELD}"
_MERIDIEM = r"(?:\s?(?i:[ap]\.? ?m\b\.?|[صم]\b|[قب]\.ظ\.?|قبل\W?از\W?ظهر|بعد\W?از\W?ظهر))?"
_CLOCK = rf"\d{{1,2}}(?::\d\d(?::\d\d)?|h\d\d){_MERIDIEM}"
_MONTH = r"[^\s\d:,]{3,12}"
_DATE = (
    rf"(?:{NUMERIC_DATE}|\d\d?[ -]{_MONTH},?[ -]\d\d(?:\d\d)?|{_MONTH} \d\d?,? \d{{4}}|\d\d?/\d\d?"
    r"|(?i:today|yesterday|aujourd.hui|hier|امروز|دیروز|اليوم|أمس))"
)
_WEEKDAY = r"(?:[A-Za-z]{3,9}[.,]{0,2} )?"
_DATETIME = (
    rf'(?:{_WEEKDAY}{_DATE}(?:T|[\s",،;-]{{1,4}}(?:(?:at|à|um|ساعت) )?){TIME}(?:\.\d+)?{_MERIDIEM}'
    rf"(?:Z| ?(?:UTC|GMT)?[+-]\d\d:?\d\d| UTC| GMT)?|{TIME}{_MERIDIEM}[,،]? {NUMERIC_DATE})"
)
_TIMESTAMP = rf"(?:{_DATETIME}|{_CLOCK}|{NUMERIC_DATE})"
_NAME_CHARACTER = r'[^\s:,;!?()\[\]<>|…«»"؟،]'
_NAME_START = r'[^\s\d:.,;!?()\[\]<>|…«»"؟،–—-]'
_NAME = rf"(?:{_NAME_START}{_NAME_CHARACTER}*(?: {_NAME_CHARACTER}+){{0,4}}?|\+?\d[\d -]{{7,18}})"
_SENDER = rf"(?P<sender>{_NAME})"
_SEPARATOR = r"\s*[-–—|:,،•·]?\s*"
_NOT_SENDER = r"(?i)^(?:mis à jour|modifié|publié|updated|published|posted|source|lieu|date|heure|time)\b"


@dataclass(frozen=True)
class _HeaderForm:
    pattern: str
    min_headers: int
    """1 for a form that only chats have. 3 or more for one that schedules have: a sender must then recur."""
    is_unambiguous: bool = False
    """False if a transcript or scripture can have this form too."""


_FORMS = [
    # WhatsApp, Signal, Skype and current Telegram. Unanchored, since a PDF or a document joins lines.
    _HeaderForm(rf"[\[(]{_DATETIME}[\])]{_SEPARATOR}(?P<sender>[^:\[\]]{{1,60}}):(?:\s|$)", 1, True),
    _HeaderForm(rf'"?{_DATETIME}\s[-–—|]\s(?P<sender>[^:.!?]{{1,60}}|{_NAME}):(?:\s|$)', 1, True),
    # Telegram Desktop, and Discord's text export.
    _HeaderForm(rf"{_SENDER}[,،] \[{_DATETIME}\]:?", 1, True),
    _HeaderForm(rf"^\[{_DATETIME}\] {_SENDER}$", 1, True),
    # A JSON or XML export that is read as lines.
    _HeaderForm(rf"^.*(?P<sender>{_EXPORT_FIELD}).*", 1, True),
    _HeaderForm(rf"^{_SENDER}(?: [-–—] {_DATETIME}$| ?[\[(]{_DATETIME}[\])](?::|$))| — {_DATETIME}", 2, True),
    _HeaderForm(rf"^{_DATETIME}{_SEPARATOR}{_SENDER} ?[:>]\s", 2, True),
    # IRC, and the clipboard of many applications.
    _HeaderForm(rf"^[\[(]?{_TIMESTAMP}[\])]?\s*<(?P<sender>[^\s<>/]+)>\s", 2, True),
    _HeaderForm(rf"[\[(]{_CLOCK}[\])]{_SEPARATOR}{_SENDER} ?:\s", 2),
    _HeaderForm(rf"^\[?{_SENDER}\]?,? ?[\[(]{_CLOCK}[\])](?::|$)", 2),
    # Unknown forms: the timestamp before the sender, after the sender, or after the message.
    _HeaderForm(rf'^["\[(]?{_TIMESTAMP}["\])]?[\s"|,;:–—-]+{_SENDER}"?(?: ?[:>|\t]|[,;]| [-–—] |$)', 3),
    _HeaderForm(
        rf"^[\[<]?{_SENDER}[\]>]?(?:\s*(?:[-–—|,،•·@\t]|\s\s)\s*{_TIMESTAMP}(?:\s*[:|>\t]\s*|$| - )"
        rf"|\s*[\[(]{_TIMESTAMP}[\])]:?| (?:{_DATETIME}|{_CLOCK})(?:$|: ))",
        3,
    ),
    _HeaderForm(rf"^{_SENDER} ?: (?P<message>.+?)[\s\[(–—-]+(?:{_DATETIME}|{_CLOCK})[\])]?$", 3),
]
_TIMESTAMP_LINE = rf"^(?:[^\s\d:]+ ?: )?[\[(]?(?:{_DATETIME}|{_CLOCK})[\])]?$"
_SENDER_LINE = rf"^(?:(?i:from|de|sender|از) ?: )?{_SENDER}:?$"
# A recording's transcript counts from zero; a chat's clock rarely starts there.
_ELAPSED_TIME = r"^\D*(?:0:\d\d|00:0\d)(?::\d\d)?(?:$|[^\d:\s]|\s(?:[^AaPp]|.[^Mm.]))"
_VERSE_NUMBER = r"^\W?\d\d?:\d\d\W?\s+\p{L}"

# Without timestamps, a chat has the form of a play. These are the lines that a play lacks.
_UNDATED_HEADER = r"^(?:<([\w|-]{2,30})>|([^:\n]{1,40}?) ?:) "
_APPLICATION_NOTICE = (
    r"(?i:<(?:media omitted|médias omis|attached: .+|pièce jointe : .+)>|(?:image|video|audio) omitted"
    r"|this message was deleted|ce message a été supprimé|you sent|vous avez envoyé"
    r"|[^:.,\n]+ (?:replied to you|vous a répondu|sent an attachment|a envoyé une pièce jointe)"
    r"|messages and calls are end-to-end.*|les messages et les appels sont chiffrés.*)"
)
_UNDATED_KEYWORDS = [": ", "<", "omitted", "message", " sent", "envoyé", "replied", "répondu"]
_UNDATED_SIGN = (
    rf"^(?:(?:[^:\n]+: )?\u200e?{_APPLICATION_NOTICE}\.?$|(?:\+?\d[\d -]{{8,18}}|Me|You) ?: "
    r"|<[\w|-]{4,30}> [^<]*$|[^:.,\n]+: .*[\U0001F600-\U0001F64F\U0001F44D\U0001F923\u2764])"
)
_MIN_UNDATED_SIGNS = 3
_EXPORT_FILENAME = r"(?i)(?:^|/)(?:_chat\.txt$|whatsapp chat\b|discussion whatsapp\b|chat de whatsapp\b)"


@dataclass(frozen=True)
class DetectedChat:
    """The inclusive range of row indexes from a chat's first header to its last message."""

    file: str
    first_row: int
    last_row: int
    senders: list[str]
    is_self_contained: bool
    """True for a chat inside one table cell, or a single quoted message: the rest of `file` is unaffected."""


def detect_chats(rows: pl.DataFrame, record_files: Collection[str] = ()) -> list[DetectedChat]:
    """Find the chats in `rows`, which have `text` and `file`, at any position.

    The rows of `record_files` are independent records, such as table cells, so one may hold a complete chat.
    """
    chats = _detect_dated_chats(rows, record_files)
    dated_files = {chat.file for chat in chats if not chat.is_self_contained}
    return chats + [chat for chat in _detect_undated_chats(rows) if chat.file not in dated_files]


def _detect_undated_chats(rows: pl.DataFrame) -> Iterator[DetectedChat]:
    """Find the runs of rows with several of `_UNDATED_SIGN`, and the files that are named as exports are."""
    row, file, text = pl.col("row"), pl.col("file"), pl.col("text")
    files = rows["file"].rle().struct["value"]
    exports = files.filter(files.str.contains(_EXPORT_FILENAME))
    candidates = rows.select("file", "text").with_row_index("row")
    signs = candidates.filter(text.str.contains_any(_UNDATED_KEYWORDS)).filter(
        text.str.contains(_UNDATED_SIGN)
    )
    if len(exports):
        named = candidates.filter(file.is_in(exports.implode()), text.is_not_null())
        signs = pl.concat([signs, named]).sort("row")
    if signs.is_empty():
        return
    starts_run = ((row.diff() > MAX_HEADER_GAP) | (file != file.shift())).fill_null(True)
    runs = signs.group_by(starts_run.cum_sum().alias("run"), maintain_order=True).agg(
        file.first(), first_row=row.min(), last_row=row.max(), count=pl.len()
    )
    runs = runs.filter((pl.col("count") >= _MIN_UNDATED_SIGNS) | file.is_in(exports.implode()))
    for name, first_row, last_row in runs.select("file", "first_row", "last_row").iter_rows():
        headers = rows["text"][first_row : last_row + 1].str.extract_groups(_UNDATED_HEADER).struct.unnest()
        names = headers.select(pl.coalesce(pl.all())).to_series().drop_nulls()
        yield DetectedChat(
            name, first_row, last_row, names.filter(names.is_duplicated()).unique().to_list(), False
        )


def _detect_dated_chats(rows: pl.DataFrame, record_files: Collection[str]) -> list[DetectedChat]:
    lines = _select_candidate_lines(rows)
    frames = list(_extract_headers(lines)) if lines.height else []
    if not frames:
        return []
    headers = pl.concat(frames).with_columns(is_record=pl.col("file").is_in(list(record_files)))
    row, file, form, sender = pl.col("row"), pl.col("file"), pl.col("form"), pl.col("sender")
    is_cell = pl.col("is_record") & (pl.col("count").sum().over(form, row) > 1)
    starts_group = (row.diff() > MAX_HEADER_GAP) | (file != file.shift()) | (form != form.shift())
    starts_group |= (row.diff() != 0) & (is_cell | is_cell.shift())
    groups = (
        headers.sort("form", "row", maintain_order=True)
        .with_columns(group=starts_group.fill_null(True).cum_sum())
        .group_by("group", maintain_order=True)
        .agg(
            pl.col(
                "file", "min_headers", "is_record", "is_unambiguous", "is_elapsed_time", "verse_count"
            ).first(),
            pl.col("count").sum(),
            first_row=row.min(),
            last_row=row.max(),
            end_row=(row + pl.col("is_header_only")).max(),
            senders=sender.drop_nulls().unique(),
        )
    )
    count, min_headers = pl.col("count"), pl.col("min_headers")
    sender_recurs = pl.col("senders").list.len() <= 0.75 * count
    # In scripture every verse starts like a time, as in `2:30`, and only a few go on like a header.
    is_scripture = (min_headers > 2) & (2 * count < pl.col("verse_count"))
    is_chat = pl.col("is_unambiguous") | ~(pl.col("is_elapsed_time") | is_scripture)
    chats = groups.filter(count >= min_headers, (min_headers < 3) | sender_recurs, is_chat)
    is_self_contained = (count == 1) | (pl.col("is_record") & (pl.col("first_row") == pl.col("last_row")))
    last_row = pl.when(pl.col("is_record") & (count > 1) & is_self_contained).then("last_row")
    selected = chats.select(
        "file", "first_row", last_row.otherwise("end_row"), "senders", is_self_contained.alias("contained")
    )
    return [DetectedChat(*values) for values in selected.iter_rows()]


def remove_headers(text: pl.Expr) -> pl.Expr:
    """Remove the message headers of every known form from `text`, which is one line."""
    text = text.str.replace_all(DIRECTION_MARKS, "").str.strip_chars()
    for form in _FORMS:
        text = text.str.replace_all(form.pattern, " ${message}")
    return text.str.replace(_TIMESTAMP_LINE, "").str.strip_chars()


def _select_candidate_lines(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the lines that may have a timestamp, each with its `row`, `previous` line and `next` line."""
    text = pl.col("text")
    matches = rows["text"].str.contains(_CANDIDATE).fill_null(False)
    is_near_match = matches | matches.shift(1, fill_value=False) | matches.shift(-1, fill_value=False)
    return (
        rows.select("file", "text")
        .with_row_index("row")
        .filter(is_near_match)
        .with_columns(pl.col("row").cast(pl.Int64), text.str.split("\n"))
        .explode("text")
        .with_columns(text.str.replace_all(DIRECTION_MARKS, "").str.strip_chars())
        .filter(text != "")
        .with_columns(previous=text.shift(1), next=text.shift(-1))
        .filter(text.str.contains(_CANDIDATE))
        # The meridiem is optional, and its word boundary would make the search of a long line slow.
        .filter(text.str.contains(f"{_TIMESTAMP.replace(_MERIDIEM, '')}|{_EXPORT_FIELD}"))
    )


def _extract_headers(lines: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield the headers of each form that occurs. Patterns are slow to compile, so the others are skipped."""
    text, sender = pl.col("text"), pl.col("sender")
    is_verse = text.str.contains(_VERSE_NUMBER).cast(pl.Int32)
    nearby_verses = is_verse.rolling_sum(MAX_HEADER_GAP, min_samples=1, center=True).over("file")
    lines = lines.with_columns(verse_count=is_verse * nearby_verses)
    # Text copied from a web page has the sender and the timestamp on adjacent lines, in either order.
    adjacent_form = _HeaderForm(_TIMESTAMP_LINE, 3)
    adjacent = [(adjacent_form, pl.col(name).str.extract(_SENDER_LINE)) for name in ("previous", "next")]
    for index, (form, extract_sender) in enumerate([*((form, None) for form in _FORMS), *adjacent]):
        # A word boundary makes the search of a long line slow, so the first test ignores it.
        matched = lines.filter(lines["text"].str.contains(form.pattern.replace(r"\b", "")))
        if matched.is_empty() or (matched := matched.filter(text.str.contains(form.pattern))).is_empty():
            continue
        if extract_sender is None:
            extract_sender = text.str.extract_groups(form.pattern).struct["sender"]
        matched = matched.with_columns(sender=extract_sender)
        min_headers = pl.lit(form.min_headers)
        if form is adjacent_form:
            matched = matched.filter(~sender.str.ends_with("."))
        elif form.min_headers > 2:
            # A schedule gives the date once, and a chat repeats it with every time.
            min_headers = pl.when(text.str.contains(_DATETIME)).then(2).otherwise(min_headers)
        yield matched.filter(~sender.str.contains(_NOT_SENDER).fill_null(False)).select(
            *("file", "row", "sender", "verse_count"),
            form=pl.lit(index),
            min_headers=min_headers,
            is_unambiguous=pl.lit(form.is_unambiguous),
            count=text.str.count_matches(form.pattern),
            is_header_only=text.str.replace(form.pattern, "${message}") == "",
            is_elapsed_time=text.str.contains(_ELAPSED_TIME),
        )
