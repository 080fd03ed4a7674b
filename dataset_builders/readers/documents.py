"""Reads the running text of web pages, EPUB books and subtitles."""

import html
import json
import posixpath
import re
import unicodedata
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

import polars as pl
import regex

from tiwizi.dataset_builders.readers.parts import Part
from tiwizi.dataset_builders.readers.plain import MAX_BOOK_CHARACTERS, parse_text_block
from tiwizi.errors import TiwiziError
from tiwizi.sentences import STRONG_TERMINATORS
from tiwizi.textfiles import open_bytes, read_text, reject_oversized

_BLOCK_TAGS = {
    *("p", "div", "br", "hr", "li", "dt", "dd", "td", "th", "pre", "blockquote", "caption", "figcaption"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "section", "article", "aside", "header", "footer", "address"),
}
_CONTAINER_TAGS = {*_BLOCK_TAGS, "ol", "ul"}
_SKIPPED_TAGS = {
    *("head", "script", "noscript", "style", "template", "nav", "svg", "math", "rt", "rp"),
    *("button", "select", "textarea", "iframe", "audio", "video"),
}
# The values of `epub:type`, and of `role` after `doc-`.
_SKIPPED_ROLES = {"noteref", "backlink", "pagebreak", "toc", "landmarks", "page-list", "pagelist"}
# Those of MediaWiki, WordPress, Bootstrap and Project Gutenberg.
_SKIPPED_CLASSES = {
    *("mw-editsection", "mw-cite-backlink", "screen-reader-text", "sr-only", "visually-hidden"),
    *("pagenum", "pg-boilerplate"),
}
_NOTE_ROLES = {"footnote", "footnotes", "endnote", "endnotes", "rearnote", "rearnotes", "references"}
_RAISED_CALL = re.compile(r"\s*(?:[\[(]?\d{1,3}(?:, ?\d{1,3})*[\])]?|[*†‡]+)\s*")
_LINKED_CALL = re.compile(rf"{_RAISED_CALL.pattern}|\s*(?:[\[(]?(?:[a-z]|[ivx]+)[\])]?|[↑^↩←]\W?)\s*")
_NOTE_LABEL = re.compile(r"^(?:\[?\d{0,3}[.)\]] )+")
_HIDDEN_STYLE = re.compile(r"(?i)display\s*:\s*none|visibility\s*:\s*hidden")
_SELF_CLOSING_TAG = re.compile(r"<(?!br\b)([a-zA-Z][\w:]*+)([^<>]*)/>")
_FONT_TAG = re.compile(r"(?i)</?font\b[^<>]*>")
# The start of Tiwizi's reports and review pages, which quote rejected and private text.
_OWN_PAGE = re.compile(
    r'<meta name="generator" content="Tiwizi'
    r"""|content="default-src 'none';[^<>]*>\s*<title>[^<>]*(?:: font keys| evaluation)</title>"""
)
_HEAD_SIZE = 4096
_MATCHED_CHARACTERS = 40
_DECLARED_CHARSET = re.compile(rb"(?i)(?:charset|<\?xml[^<>]*encoding)\s*=\s*[\"']?([\w-]+)")

# The classes of the HTML exports of Telegram, Meta, Discord and Google Voice, and of pages like them.
_MESSAGE_CLASS = re.compile(r"(?i)(?:^|[\s_-])(?:message|msg|bubble)(?:\s|$)|\b(?:_a6-g|_2lej)\b")
_SENDER_CLASS = re.compile(
    r"(?i)(?:^|[\s_-])(?:from|from_name|sender|author|user(?:name)?)(?:\s|$)|\b(?:_a6-h|_2lek)\b"
)
_MESSAGE_DETAIL_CLASS = re.compile(
    r"(?i)(?:^|[\s_-])(?:date|time|timestamp|dt|details|meta|userpic|reactions|service)(?:\s|$)"
    r"|\b(?:_a6-o|_a72d|_2lem|_a6-q)\b"
)

_MAX_CUE_GAP_MILLISECONDS = 3_000
_MAX_JOINED_CHARACTERS = 400
_INLINE_TIMESTAMP = re.compile(r"<[\d:]+\.\d{3}>")
_SOUND_DESCRIPTION = re.compile(r"(?m)\[[^\[\]]*\]|^[-–— ]*\([^()]*\) *$|[♪♫]")
_SPEAKER_LABEL = regex.compile(r"(?m)^[-–—> ]*\p{Lu}{2}[\p{Lu}\p{M}\d .'-]*: +(?=.*\p{Ll})")
_VOICE_TAG = re.compile(r"<v(?:\.[^\s<>]*)? ([^<>]*)>")
_CUE_NUMBER = re.compile(r"\n(?: *\d+ *\n)?(?=[\d :,.]+-->)")
_INLINE_TURN = re.compile(r"(?<=[.!?…؟]) (?=[-–—] )")
_DIALOGUE_DASH = re.compile(r"^(?:[-–—]|>>)\s*")
_ELLIPSIS = r"(?:\.\.\.|…)"


@dataclass(frozen=True)
class _Paragraph:
    text: str
    is_note: bool = False
    is_link: bool = False
    """Whether all of its words are in links, as in a menu."""


def _parse_html(markup: str, part: Part) -> Any:
    """Return the root element of `markup`, which is HTML or XHTML and may be empty."""
    import lxml.html  # type: ignore[import-untyped]

    # An HTML parser takes XHTML's `<title/>` for a start tag, and nests old pages' unclosed `<font>` tags.
    markup = _SELF_CLOSING_TAG.sub(r"<\1\2></\1>", _FONT_TAG.sub("", markup))
    parser = lxml.html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    root = lxml.html.document_fromstring(markup.encode(errors="ignore") + b"<p>", parser)
    if errors := parser.error_log.filter_from_fatals():
        raise TiwiziError(
            f"{part.name}, line {errors[0].line}, cannot be parsed: {errors[0].message.strip()}"
        )
    return root


def _get_roles(element: Any) -> set[str]:
    roles = f"{element.get('epub:type', '')} {element.get('role', '')}"
    return {role.removeprefix("doc-") for role in roles.split()}


def _get_preceding_text(element: Any) -> str:
    """Return the text of the previous sibling of `element` and between them, or else of its parent."""
    if (previous := element.getprevious()) is not None:
        return str(previous.text_content() + (previous.tail or ""))
    parent = element.getparent()
    return str(parent.text or ("" if parent.tag in (*_BLOCK_TAGS, "body") else _get_preceding_text(parent)))


def _is_note_call(element: Any) -> bool:
    """Return whether `element` is a footnote call or a backlink. Exponents and notes are marked in place."""
    is_link = element.tag == "a" and "#" in element.get("href", "")
    if not (is_link or element.tag == "sup"):
        return False
    text = element.text_content()
    if not (_LINKED_CALL if is_link or element.xpath(".//a[@href]") else _RAISED_CALL).fullmatch(text):
        return False
    before = _get_preceding_text(element)
    if element.tag == "sup" and not len(element):
        # Without a link, a raised digit may be an exponent: those follow a unit or a number.
        if is_exponent := text.isdigit() and bool(re.search(r"(?:\d|\b[kcd]?m|\b[a-z])$", before)):
            element.text = text.translate(str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹"))
        return not is_exponent
    if not before.strip() and (block := next(element.iterancestors(*_BLOCK_TAGS), None)) is not None:
        if block.tag[0] == "h":
            return False
        # A note starts with a link to its call, whereas a numbered verse links to itself.
        targets = {href.partition("#")[2] for href in element.xpath("descendant-or-self::a/@href")}
        if targets.isdisjoint(block.xpath("descendant-or-self::*/@id | .//@name")):
            block.set("role", "doc-footnote")
    # A cross-reference, as in "see chapter 3", is a word of its sentence.
    is_word = is_link and text.isalnum() and not len(element) and re.search(r"\w $", before)
    return not is_word or "note" in element.get("class", "") + element.get("href")


def _remove_non_text(root: Any) -> None:
    """Remove the head, hidden text, navigation, page numbers and footnote calls under `root`."""
    for element in list(root.iterdescendants()):
        if element.tag == "body" or root not in element.iterancestors():
            continue
        # A collapsed section is `until-found`.
        is_hidden = element.attrib.pop("hidden", "until-found") != "until-found"
        if (
            is_hidden
            or _HIDDEN_STYLE.search(element.get("style", ""))
            or element.tag in _SKIPPED_TAGS
            or _get_roles(element) & _SKIPPED_ROLES
            or _SKIPPED_CLASSES.intersection(element.classes)
            or _is_note_call(element)
        ):
            element.drop_tree()


def _extract_paragraphs(root: Any) -> Iterator[_Paragraph]:
    """Yield the text of each block under `root`. A line break also ends a paragraph, as it does in verse."""
    from lxml import etree

    pieces: list[str] = []
    has_unlinked_word = False
    depths: Counter[str] = Counter()
    for event, element in etree.iterwalk(root, events=("start", "end")):
        roles = _get_roles(element).union(element.classes if element.tag in _CONTAINER_TAGS else ())
        tag = "note" if roles & _NOTE_ROLES else element.tag
        if tag in _BLOCK_TAGS or tag == "note" or element is root:
            for line in "".join(pieces).split("\n"):
                if text := " ".join(line.split()):
                    text = _NOTE_LABEL.sub("", text) if depths["note"] else text
                    yield _Paragraph(text, depths["note"] > 0, not has_unlinked_word)
            pieces, has_unlinked_word = [], False
        if tag != "a" or "href" in element.attrib:
            depths[tag] += 1 if event == "start" else -1
        text = (element.text if event == "start" else element.tail) or ""
        pieces.append(text if depths["pre"] else text.replace("\n", " "))
        has_unlinked_word |= not depths["a"] and any(map(str.isalpha, text))


def _build_rows(paragraphs: list[_Paragraph], part: Part, title: str | None = None) -> pl.DataFrame:
    """Return `paragraphs` as rows, whose `line` counts them. Legacy fonts are decoded as in a text file."""
    rows = parse_text_block("".join(f"{paragraph.text}\n" for paragraph in paragraphs) or "\n", 1, part)
    note_lines = [line for line, paragraph in enumerate(paragraphs, 1) if paragraph.is_note]
    return rows.with_columns(
        kind=pl.when(pl.col("line").is_in(note_lines))
        .then(pl.lit("note"))
        .otherwise(rows.get_column("kind", default=None)),
        title=pl.lit(" ".join((title or "").split()) or None, pl.String),
    )


def _build_rejection(problem: str) -> pl.DataFrame:
    return pl.DataFrame({"line": 1, "text": "", "problem": problem})


def read_web_page(part: Part) -> Iterator[pl.DataFrame]:
    """Yield the main text of the page `part`, without menus or comments. A saved chat gives its messages."""
    markup = _read_markup(part)
    if _OWN_PAGE.search(markup, endpos=_HEAD_SIZE):
        yield _build_rejection("tiwizi report")
        return
    root = _parse_html(markup, part)
    title = root.findtext(".//title")
    url = next(iter(root.xpath("//link[@rel='canonical'][starts-with(@href, 'http')]/@href")), None)
    _remove_non_text(root)
    if messages := _find_messages(root):
        texts = [" ".join(paragraph.text for paragraph in _extract_paragraphs(item)) for item in messages]
        yield pl.DataFrame({"text": texts}).with_row_index("line", 1).with_columns(chat=True)
        return
    if paragraphs := _select_main_paragraphs(root):
        yield _build_rows(paragraphs, part, title).with_columns(url=pl.lit(url and str(url), pl.String))
    else:
        yield _build_rejection("no main text")


def _select_main_paragraphs(root: Any) -> list[_Paragraph]:
    """Return the paragraphs of `root` that Trafilatura keeps. Its own output merges some of them."""
    with warnings.catch_warnings(action="ignore"):  # Its downloader lacks an optional dependency.
        import trafilatura

    paragraphs = [paragraph for paragraph in _extract_paragraphs(root) if not paragraph.is_link]
    main_text = _keep_letters(trafilatura.extract(root, include_comments=False) or "")
    selected, offset = [], 0
    for paragraph in paragraphs:
        start = _keep_letters(paragraph.text)[:_MATCHED_CHARACTERS]
        if (index := main_text.find(start, offset)) >= 0 or start in main_text:
            selected.append(paragraph)
            offset = index if index >= 0 else 0
    return selected


def _keep_letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", text))


def _read_markup(part: Part) -> str:
    """Return the text of `part`: Unicode, or else in the character set that the page declares."""
    try:
        return read_text(part.path, part.options.encoding)
    except TiwiziError as error:
        with open_bytes(part.path) as stream:
            declared = _DECLARED_CHARSET.search(stream.read(_HEAD_SIZE))
        if not declared or part.options.encoding:
            raise
        try:
            # Browsers read Latin-1 as the Windows code page.
            return read_text(part.path, re.sub(r"(?i)iso-8859-1$", "cp1252", declared[1].decode()))
        except LookupError:
            raise error from None


def _find_messages(root: Any) -> list[Any]:
    """Return the message elements of a chat page, without senders and times. Empty for any other page."""

    def find_by_class(parent: Any, pattern: re.Pattern[str]) -> list[Any]:
        return [item for item in parent.iterfind(".//*[@class]") if pattern.search(item.get("class"))]

    candidates = dict.fromkeys(find_by_class(root, _MESSAGE_CLASS))
    messages = [
        item for item in candidates if not any(parent in candidates for parent in item.iterancestors())
    ]
    if not any(find_by_class(message, _SENDER_CLASS) for message in messages):
        return []
    # A page's comments may have the same classes, but are not most of its text.
    if 2 * sum(len("".join(item.text_content().split())) for item in messages) < len(
        "".join(root.text_content().split())
    ):
        return []
    for message in messages:
        for element in {
            *find_by_class(message, _SENDER_CLASS),
            *find_by_class(message, _MESSAGE_DETAIL_CLASS),
        }:
            element.drop_tree()
    return [message for message in messages if "service" not in message.get("class")]


def read_epub(part: Part) -> Iterator[pl.DataFrame]:
    """Yield the paragraphs of the book `part` in reading order, without its table of contents."""
    from lxml import etree

    try:
        with zipfile.ZipFile(part.path) as package:
            title, names = _read_spine(package, part)
            reject_oversized(part.path, sum(package.getinfo(name).file_size for name in names))
            paragraphs: list[_Paragraph] = []
            for content in map(package.read, names):
                root = _parse_html(content.decode(json.detect_encoding(content)), part)
                _remove_non_text(root)
                chapter = list(_extract_paragraphs(root))
                paragraphs += [] if _is_navigation_page(chapter) else chapter
    except (zipfile.BadZipFile, zlib.error, KeyError, RuntimeError, UnicodeError, etree.LxmlError) as error:
        raise TiwiziError(f"{part.name} is damaged or is not an EPUB book: {error}") from None
    if not paragraphs:
        yield _build_rejection("no main text")
        return
    is_book = sum(len(paragraph.text) for paragraph in paragraphs) <= MAX_BOOK_CHARACTERS
    yield _build_rows(paragraphs, part, title).with_columns(continuous=is_book)


def _is_navigation_page(paragraphs: list[_Paragraph]) -> bool:
    """Return whether `paragraphs` are a table of contents or an index: links, under at most a heading."""
    link_lengths = [
        len(paragraph.text)
        for paragraph in paragraphs
        if paragraph.is_link and any(map(str.isalpha, paragraph.text))
    ]
    return len(link_lengths) > 1 and sum(link_lengths) > 0.75 * sum(
        len(paragraph.text) for paragraph in paragraphs
    )


def _read_spine(package: zipfile.ZipFile, part: Part) -> tuple[str | None, list[str]]:
    """Return the title of the book in `package`, and the member names of its chapters in reading order."""
    from lxml import etree

    def parse_member(name: str) -> Any:
        reject_oversized(part.path, package.getinfo(name).file_size)
        return etree.fromstring(package.read(name).lstrip(), etree.XMLParser(resolve_entities=False))

    package_name = parse_member("META-INF/container.xml").xpath("string(//*/@full-path)")
    root = parse_member(package_name)
    # EPUB 3 marks its table of contents in the manifest, and EPUB 2 in the guide.
    contents = {item.get("href", "") for item in root.iterfind(".//{*}reference[@type='toc']")}
    hrefs = {
        item.get("id"): item.get("href", "")
        for item in root.iterfind(".//{*}item")
        if "html" in item.get("media-type", "html")
        and "nav" not in item.get("properties", "").split()
        and item.get("href") not in contents
    }
    names = [
        posixpath.normpath(posixpath.join(posixpath.dirname(package_name), unquote(hrefs[item.get("idref")])))
        for item in root.iterfind(".//{*}itemref")
        if item.get("idref") in hrefs
    ]
    # Embedded fonts are also listed as encrypted in books without DRM.
    if "META-INF/encryption.xml" in package.namelist():
        encrypted = map(unquote, parse_member("META-INF/encryption.xml").xpath("//@URI"))
        if not set(names).isdisjoint(encrypted):
            raise TiwiziError(f"{part.name} is encrypted (DRM): use a copy without it")
    return root.findtext(".//{*}title"), list(dict.fromkeys(names))


def read_subtitles(part: Part) -> Iterator[pl.DataFrame]:
    """Yield the utterances of `part`. A sentence that spans cues is one row; `line` is its first cue."""
    utterances: list[tuple[int, str]] = []
    previous_end, previous_lines = 0, list[str]()
    for number, (start, end, lines) in enumerate(_iterate_cues(part), 1):
        # Rolling captions show each line again above the next.
        spoken = [_DIALOGUE_DASH.sub("", line) for line in lines]
        is_repeated = bool(lines) and start <= previous_end + 100 and spoken[0] in previous_lines[-1:]
        for index, (line, text) in enumerate(zip(lines[is_repeated:], spoken[is_repeated:], strict=True)):
            is_same_cue = index > 0
            is_near = is_same_cue or start - previous_end <= _MAX_CUE_GAP_MILLISECONDS
            if (
                utterances
                and text == line
                and is_near
                and _is_continued(utterances[-1][1], text, is_same_cue)
            ):
                first_number, previous = utterances.pop()
                if re.match(_ELLIPSIS, text):
                    previous, text = re.sub(f"{_ELLIPSIS}$", "", previous), text.lstrip(".… ")
                utterances.append((first_number, f"{previous.rstrip()} {text}"))
            elif text:
                utterances.append((number, text))
        previous_end, previous_lines = end, spoken
    options = part.options.model_copy(update={"wrapped": False})
    rows = _build_rows([_Paragraph(text) for _, text in utterances], replace(part, options=options))
    numbers = pl.Series([number for number, _ in utterances], dtype=pl.UInt32)
    yield rows.with_columns(line=numbers.gather(rows["line"] - 1), continuous=True)


def _is_continued(previous: str, text: str, is_same_cue: bool) -> bool:
    """Return whether `text` continues the sentence that `previous` leaves open."""
    if len(previous) > _MAX_JOINED_CHARACTERS:
        return False
    if re.search(f"{_ELLIPSIS}$", previous):
        return not text.lstrip(".… ")[:1].isupper()
    is_open = not re.search(rf"[{STRONG_TERMINATORS}][\s»”\")]*$", previous)
    return is_open and (is_same_cue or previous[-1] in ",،" or not text[:1].isupper())


def _iterate_cues(part: Part) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the start and end in milliseconds, and the spoken lines, of each cue of `part`."""
    import pysubs2

    content = _INLINE_TIMESTAMP.sub("", read_text(part.path, part.options.encoding))
    voices = [""]

    def mark_turn(tag: re.Match[str]) -> str:
        voices.append(tag[1])
        return "- " * (voices[-1] != voices[-2])

    # pysubs2 takes a cue's last numeric line for the next cue's number, so each cue is given one.
    content = _CUE_NUMBER.sub("\n\n0\n", _VOICE_TAG.sub(mark_turn, content)) + "\n\n0\n"
    is_webvtt = content.lstrip().startswith("WEBVTT")
    try:
        with warnings.catch_warnings(action="ignore"):  # About a time of day in a cue's text.
            cues = pysubs2.SSAFile.from_string(content, "vtt" if is_webvtt else None)
    except (pysubs2.Pysubs2Error, ValueError):
        raise TiwiziError(
            f"{part.name} has no subtitle times, such as 00:00:01,000 --> 00:00:04,000"
        ) from None
    for cue in sorted(cues.get_text_events(), key=lambda cue: cue.start):
        # In WebVTT, what follows a blank line is a comment, a style or the next cue's name.
        text = re.split(r"\n\s*\n", cue.plaintext)[0] if is_webvtt else cue.plaintext
        text = _SPEAKER_LABEL.sub("- ", _SOUND_DESCRIPTION.sub(" ", html.unescape(text)))
        lines = [" ".join(line.split()) for line in _INLINE_TURN.sub("\n", text).split("\n")]
        yield cue.start, cue.end, [line for line in lines if line]
