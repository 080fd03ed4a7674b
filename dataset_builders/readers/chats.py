"""Reads chat exports as messages, oldest first. Senders and timestamps are never output."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import polars as pl

from tiwizi.dataset_builders.readers.chat_detection import (
    DIRECTION_MARKS,
    NUMERIC_DATE,
    TIME,
    remove_headers,
)
from tiwizi.dataset_builders.readers.parts import Part
from tiwizi.errors import TiwiziError
from tiwizi.pii_redaction import redact_messages
from tiwizi.tables.records import load_json
from tiwizi.tables.table import Table, split_lines
from tiwizi.textfiles import read_text
from tiwizi.utils.files import hash_text

MESSAGES_PER_BLOCK = 200
"""A conversation is split in blocks, since a reply leaks the message before it."""

_MERIDIEM = r"(?:\s?[^\d\s\]-]{1,10}){0,2}"
_DATETIME = (
    rf"(?:{NUMERIC_DATE}[,،]?(?: à)?{_MERIDIEM}\s{TIME}{_MERIDIEM}|{TIME}{_MERIDIEM}[,،] {NUMERIC_DATE})"
)
_TIMESTAMP = rf"^(?:\[{_DATETIME}\]|{_DATETIME}(?:\s[-–]|:))\s"
_FILE_SUFFIX = (
    r"\.(?:jpe?g|png|gif|webp|heic|mp[34]|mov|3gp|opus|ogg|m4a|aac|pdf|docx?|xlsx?|pptx?|vcf|zip|txt)"
)
_ATTACHMENT_MARKER = "(?i)" + "|".join(
    [
        rf"^.{{1,120}}{_FILE_SUFFIX}(?: \([^()]+\)|$| • [^<]*)",
        r"\b(?:IMG|VID|PTT|AUD|DOC|STK)-\d{8}-WA\d+\.?\w*(?: \([^()]+\))?",
        r"<[^<>]*\.\w{2,5}>|^<[^<>\d]* [^<>]*>|<[^<>]* [^<>]* [^<>]*>$|<(?:media omitted|médias omis)>",
        r"\b(?:image|video|audio|sticker|gif|document|contact card) omitted",
        r"\b(?:image|vidéo|audio|autocollant|sticker|gif|document) (?:absente?|omise?|manquante?|retirée?)$",
    ]
)
_WHATSAPP_NOTICE = (
    r"(?i)^(?:|<[^<>]*>|null|.{0,80}\.\w{3,4} \([^()]+\)"
    r"|(?:this message was deleted|you deleted this message|waiting for this message|missed \w+ call"
    r"|ce message a été supprimé|vous avez supprimé ce message|en attente de ce message|appel \w+ manqué"
    r"|live location shared|position en direct partagée|تم حذف هذه الرسالة|لقد حذفت هذه الرسالة"
    r"|این پیام حذف شده است|این پیام حذف شد)\.?|(?:location|position) ?: http.*|(?-i:POLL|SONDAGE) ?:.*)$"
)
_MESSENGER_NOTICE = re.compile(
    r"(?:.{1,60} )?(?:sent (?:an attachment|a (?:photo|link|sticker|voice message|live location|location))"
    r"|[Rr]eacted .{1,8} to your message|unsent a message|[Ll]iked a message"
    r"|(?:left|created|joined) the (?:group|call)|(?:added|removed) .{1,80} (?:to|from) the group"
    r"|(?:named the group|changed the (?:group|chat|theme)|set (?:the|your|h\w\w own) nickname).*"
    r"|(?:started|missed) (?:a|your) (?:video )?(?:call|chat).*|are now connected on Messenger"
    r"|envoyé une pièce jointe|réagi .{1,12} à votre message|quitté le groupe"
    r"|nommé le groupe.*|ajouté .{1,80} au groupe|défini (?:le|votre|son) pseudo.*)[. ]*"
)
# Meta writes each byte of UTF-8 as a character of its own.
_UTF8_BYTES = re.compile(r"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_EXPORT_KEYS = re.compile(
    r'"(?:participants|sender_name|senderName|from_id|guild|personal_information)"\s*:'
    r'|"(?:chats|contacts|left_chats)"\s*:\s*\{\s*"(?:about|list)"|"Here is the data you requested'
    r'|^\s*\{[^\[]*"messages"\s*:\s*\[\s*\{[^\[]*"(?:author|sender|creator)"\s*:'
)
# Telegram's, Meta's and Discord's, which are names or numbers.
_MESSAGE_TYPES = {"generic", "share", "text", "link", "media", "message", "default", "reply", "0", "19"}

# Field names are matched in lower case, with `_` for every separator.
_CORRESPONDENT_FIELD = re.compile(
    r"(?:^|_)(?:sender|recipient|expéditeur|expediteur|destinataire|absender|remitente|فرستنده|گیرنده|المرسل)"
    r"|^(?:is_)?from_me$"
)
_SENDER_FIELD = re.compile(
    _CORRESPONDENT_FIELD.pattern
    + r"|^(?:from|contact|phone|téléphone)_?(?:name|id|number|user)?$|^(?:address|attachments|reactions)$"
    r"|^(?:chat|thread|conversation)_?(?:id|name|session)$"
)
_AUTHOR_FIELD = re.compile(
    r"(?:^|_)(?:author|auteur|user|utilisateur|nick|pseudo|who|person|member|نویسنده|کاربر)_?(?:name|id)?$"
    r"|^(?:name|nom|de|isem|نام|الاسم|display_?name|screen_?name)$"
)
_TIME_FIELD = re.compile(
    r"timestamp|(?:^|_)(?:date|time|datetime|ts|sent|received|created|when|heure|تاریخ|زمان|ساعت|التاريخ|الوقت)"
    r"(?:_|at$|$)"
)
_MESSAGE_FIELD = re.compile(r"^(?:message|msg|sms|پیام|الرسالة)")
# Not `messages`, which is a column of instruction datasets.
_UNDATED_MESSAGE_FIELD = re.compile(r"^(?:message|msg|sms|پیام|الرسالة)(?:_text|_body)?$")
_PUBLICATION_FIELD = re.compile(r"^(?:title|titre|headline|عنوان|url|licen[cs]e|translation)$")
_LABEL_FIELD = re.compile(r"source|categor|topic|label|lang|publisher|section|genre|domain|site|book|city")
_CLOCK_CELL = r"^(?:[^:]{0,30}[\sT])?\d\d?:\d\d(?:\D.{0,24})?$|^1\d{9}(?:\d{3}|\.\d+)?$"
_PHONE_CELL = r"^(?:\+|0)\d(?: ?\d){7,13}$"
_FULL_NAME_CELL = r"^[\p{Lu}\p{Lo}][\p{L}'-]+(?: [\p{Lu}\p{Lo}][\p{L}'.-]*){1,3}$"
_NAME_CELL = r"^[\p{Lu}\p{Lo}][\w'.-]*(?: [\w'.-]+){0,3}$"
_SAMPLE_CELLS = 500


def is_message_table(table: Table | pl.DataFrame) -> bool:
    """Return whether `table` has a sender field and a time field, judged by column names and by values.

    Without a time field, it needs a field named for a sender, or one named for a message beside a person.
    The caller passes such rows through `redact_chat_frames`; `build` then treats them as private.
    Articles, which have an author and a date beside a title, a URL or a license, are not messages.
    """
    frame = table if isinstance(table, pl.DataFrame) else table.frame
    if frame.width < 2 and pl.Struct not in frame.dtypes:
        return False
    columns = dict(_sample_fields(frame.gather_every(frame.height // _SAMPLE_CELLS + 1)))

    def has_field(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, columns))

    def find_columns(pattern: str) -> list[str]:
        return [
            name for name, cells in columns.items() if cells.str.contains(pattern).sum() > 0.8 * len(cells)
        ]

    clock_columns = find_columns(_CLOCK_CELL)
    has_phone_numbers = any(
        cells.str.contains(_PHONE_CELL).sum() > len(cells) / 4 for cells in columns.values()
    )
    if not clock_columns and not has_field(_TIME_FIELD):
        has_correspondent = has_phone_numbers or has_field(_SENDER_FIELD) or has_field(_AUTHOR_FIELD)
        return has_field(_CORRESPONDENT_FIELD) or (
            has_correspondent and has_field(_UNDATED_MESSAGE_FIELD) and not has_field(_PUBLICATION_FIELD)
        )
    if has_field(_SENDER_FIELD) or has_phone_numbers:
        return True
    if has_field(_PUBLICATION_FIELD):
        return False
    if has_field(_AUTHOR_FIELD):
        return bool(clock_columns) or has_field(_MESSAGE_FIELD)
    # Without a known name, the sender is a column of personal names.
    names = [*find_columns(_FULL_NAME_CELL), *filter(str.isdigit, find_columns(_NAME_CELL))]
    return bool(clock_columns) and len(columns) > 2 and not all(map(_LABEL_FIELD.search, names))


def _sample_fields(frame: pl.DataFrame, prefix: str = "") -> Iterator[tuple[str, pl.Series]]:
    """Yield the normalized name and the non-blank cells of each field, including nested ones."""
    for column in frame:
        name = prefix + re.sub(r"[\W_]+", "_", column.name.lower()).strip("_")
        if column.dtype == pl.Struct:
            yield from _sample_fields(column.struct.unnest(), f"{name}_")
        elif column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object, pl.Duration):
            yield name, pl.Series(dtype=pl.String)
        else:
            cells = column.cast(pl.String).str.strip_chars()
            yield name, cells.filter(cells != "")


def is_whatsapp(head: str) -> bool:
    """Return whether `head` starts a WhatsApp export. It errs toward True: a missed one is not redacted."""
    lines = [line for line in re.sub(DIRECTION_MARKS, "", head).split("\n") if line.strip()]
    message_count = sum(map(bool, map(re.compile(_TIMESTAMP + r"[^:]{1,80}:\s").match, lines[:30])))
    return message_count > 1 or (message_count == 1 and bool(re.match(_TIMESTAMP, lines[0])))


def is_messenger(head: str) -> bool:
    """Return whether `head` starts the JSON export of a messaging application."""
    return bool(_EXPORT_KEYS.search(head))


def read_whatsapp(part: Part) -> Iterator[pl.DataFrame]:
    """Yield one row per message of the export `part`. The application's notices have a `problem`."""
    text, unmarked, body = pl.col("text"), pl.col("unmarked"), pl.col("body")
    lines = split_lines(read_text(part.path, part.options.encoding) + "\n", 1)
    lines = lines.with_columns(unmarked=text.str.replace_all(DIRECTION_MARKS, ""))
    lines = lines.with_columns(has_timestamp=unmarked.str.contains(_TIMESTAMP)).filter(
        unmarked.str.contains(r"\S")
    )
    if lines.height and not lines["has_timestamp"].any():
        raise TiwiziError(f"{part.name} is not a WhatsApp export: no line starts with a date and a time")
    # A sender's name contains no quote, whereas `X changed the subject to "Plan: Friday"` does.
    header = _TIMESTAMP + r'[^:"“«]{1,80}:\s?'
    lines = lines.with_columns(body=unmarked.str.replace(header, "").str.strip_chars())
    # An iPhone starts both its notices and its attachment markers with a direction mark.
    is_marked = text.str.contains(r"^\u200e?\[.*?: \u200e") & ~body.str.contains(_ATTACHMENT_MARKER)
    # A line without a timestamp continues the message.
    messages = lines.group_by(pl.col("has_timestamp").cum_sum(), maintain_order=True).agg(
        pl.col("line").first(),
        body.str.replace_all(_ATTACHMENT_MARKER, " ").str.join(" ").str.strip_chars(),
        from_app=(~unmarked.str.contains(header) | is_marked).first(),
    )
    is_notice = pl.col("from_app") | body.str.contains(_WHATSAPP_NOTICE)
    yield messages.select("line", text=body, problem=pl.when(is_notice).then(pl.lit("notice")))


def read_pasted_chat(rows: pl.DataFrame, senders: list[str]) -> pl.DataFrame:
    """Return `line`, `text` and `problem` for the `rows` of a detected chat, without headers or markers."""
    line = pl.element()
    is_sender = line.str.replace(r"^\w+ ?: |:$", "").is_in(senders)
    names = "|".join(map(pl.escape_regex, senders))
    message = remove_headers(line).str.replace(rf"^(?:<(?:{names})>|(?:{names}) ?:) ", "")
    text = (
        pl.col("text")
        .str.split("\n")
        .list.eval(message.str.replace_all(_ATTACHMENT_MARKER, " "))
        .list.eval(line.filter(~is_sender & ~line.str.contains(_TIMESTAMP)))
        .list.join(" ")
        .str.strip_chars()
    )
    is_notice = pl.when(pl.col("text").str.contains(_WHATSAPP_NOTICE)).then(pl.lit("notice"))
    return rows.select("line", "problem", text=text).with_columns(pl.col("problem").fill_null(is_notice))


def read_messenger(part: Part) -> Iterator[pl.DataFrame]:
    """Read the JSON export of Messenger, Instagram, Discord or Telegram: one chat or a whole account."""
    chats = _find_message_lists(load_json(part.path))
    if not chats:
        raise TiwiziError(f"{part.name} looks like a chat export, but it has no list of 'messages'")
    texts = [
        _get_message_text(message)
        for messages in chats
        # Only Meta's export has this key, and it lists the newest first.
        for message in (messages[::-1] if any("timestamp_ms" in item for item in messages) else messages)
    ]
    rows = pl.DataFrame({"text": texts}, schema={"text": pl.String})
    yield rows.with_row_index("line", 1).with_columns(
        problem=pl.when(pl.col("text").is_null()).then(pl.lit("notice"))
    )


def _find_message_lists(content: Any) -> list[list[dict[str, Any]]]:
    if isinstance(content, list):
        content = {"messages": content}
    if not isinstance(content, dict):
        return []
    sections = [content.get(key) for key in ("chats", "left_chats")]
    chats = [
        content,
        *(chat for section in sections if isinstance(section, dict) for chat in section.get("list") or []),
    ]
    candidates = [chat.get("messages") for chat in chats if isinstance(chat, dict)]
    return [
        messages
        for messages in candidates
        if isinstance(messages, list) and all(isinstance(message, dict) for message in messages)
    ]


def _get_message_text(message: dict[str, Any]) -> str | None:
    """Return the text of `message`, or None for a notice, a call or an image."""
    is_removed = message.get("is_unsent") or message.get("isUnsent") or "call_duration" in message
    if is_removed or str(message.get("type", "generic")).lower() not in _MESSAGE_TYPES:
        return None
    text = message.get("content") or message.get("text") or message.get("body") or ""
    if isinstance(text, list):
        entities = [entity if isinstance(entity, dict) else {"text": entity} for entity in text]
        text = "".join(
            str(entity.get("text", "")) for entity in entities if "mention" not in str(entity.get("type"))
        )
    text = str(text)
    if "sender_name" in message:
        text = _UTF8_BYTES.sub(lambda match: match[0].encode("latin-1").decode(errors="ignore"), text)
    return None if not text or _MESSENGER_NOTICE.fullmatch(text) else text.encode(errors="ignore").decode()


def redact_chat_frames(frames: Iterable[pl.DataFrame], part: Part) -> Iterator[pl.DataFrame]:
    """Redact any reader's rows, and group them in blocks whose names do not reveal the contact."""
    chat = hash_text(part.name)[:8]
    previous_count = 0
    for rows in frames:
        problem = pl.col("problem") if "problem" in rows.columns else pl.lit(None, pl.String)
        text = redact_messages(pl.col("text"))
        is_emptied = (text == "") & pl.col("text").str.contains(r"\S")
        # Notices and unreadable rows name people, so only their line number is kept.
        rows = rows.select(
            pl.col("^(line|license)$"),
            text=pl.when(problem.is_null()).then(text),
            problem=problem.fill_null(pl.when(is_emptied).then(pl.lit("only a link or a number"))),
        )
        is_counted = (pl.col("text") != "").fill_null(False).cast(pl.Int64)
        block = (is_counted.cum_sum() - is_counted + previous_count) // MESSAGES_PER_BLOCK + 1
        yield rows.with_columns(document=f"chat-{chat}-" + block.cast(pl.String), continuous=True, chat=True)
        previous_count += rows.select(is_counted.sum()).item()
