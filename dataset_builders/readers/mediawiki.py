"""Reads MediaWiki's XML exports, of any schema version, as one row of plain text per article."""

import re
from collections.abc import Collection, Iterator
from urllib.parse import urlencode, urlsplit
from xml.etree import ElementTree

import mwparserfromhell
import polars as pl
from mwparserfromhell import nodes
from mwparserfromhell.wikicode import Wikicode

from tiwizi.dataset_builders.readers.parts import Part
from tiwizi.errors import TiwiziError
from tiwizi.textfiles import open_text

_ARTICLES_PER_BATCH = 2000
_SCHEMA = pl.Schema({"text": pl.String, "document": pl.String, "url": pl.String, "line": pl.UInt32})
_WIKIMEDIA_BASE = re.compile(
    r"<base>\w+://([\w.-]+\.(?:wikipedia|wiktionary|wikibooks|wikiquote|wikisource|wikivoyage|wikimedia)\.org)/"
)
_MEDIA_AND_CATEGORY_KEYS = ("-2", "6", "14")

_HIDDEN_TAGS = {
    *("ref", "references", "table", "gallery", "imagemap", "timeline", "math", "chem", "score", "graph"),
    *("syntaxhighlight", "source", "pre", "includeonly", "mapframe", "templatestyles", "inputbox", "style"),
}
_HIDDEN_NAMESPACES = {"file", "image", "media", "category", "fichier", "catégorie"}
# Templates that render as words of a sentence, and the positional arguments that they show.
_INLINE_TEMPLATES = {
    **dict.fromkeys(("lang", "langue", "transl", "nowrap", "nobr", "small", "citation"), slice(-1, None)),
    **dict.fromkeys(("convert", "unité", "nombre"), slice(2)),
    "date": slice(3),
}
_MEDIA_FILE = re.compile(r"\.(?:jpe?g|png|gif|svg|tiff?|webp|og[gva]|webm|mp3|wav|pdf|djvu)$", re.IGNORECASE)
_INTERWIKI_PREFIX = re.compile(r"[a-z]{2,3}(?:-[a-z]+)*:|simple:")
# An item that is only a link is "See also" or "External links", whatever the wiki calls them.
_LINK_ITEM = re.compile(r"^\*+ *(?:\[\[[^\[\]\n]*\]\] *$|\[?https?://.*)", re.MULTILINE)
_HEADING_MARKER = "\ufdd0"
_SPACES = (re.compile(r"[^\S\n]+"), " ")
_CLEANUP_RULES = [
    _SPACES,
    # What the parser leaves of markup that was never closed.
    (re.compile(r"(?m)^ ?(?:\{\||[|!]|\{\{|\}\}).*|__[A-Z]+__|'{2,}|</?\w+(?: [^<>\n]*)?/?>"), ""),
    # What is left where a template stood.
    (re.compile(r" ?\([ ,;:]*\)|(?<=\()[ ,;:]+|[ ,;]{1,9}(?=\))| (?=[,.](?:\s|$))"), ""),
    _SPACES,
]


def find_wikimedia_host(part: Part) -> str | None:
    """Return the Wikimedia host that the dump `part` is from, or None for a wiki with its own license."""
    with open_text(part.path) as text:
        match = _WIKIMEDIA_BASE.search(text.read(4096))
    return match[1] if match else None


def _parse_elements(part: Part) -> Iterator[ElementTree.Element]:
    with open_text(part.path) as text:
        try:
            events = ElementTree.iterparse(text, ("start", "end"))
            _, root = next(events)
            for event, element in events:
                if event == "end":
                    element.tag = element.tag.rpartition("}")[2]
                    yield element
                    if element.tag == "page":
                        root.clear()
        except ElementTree.ParseError as error:
            raise TiwiziError(f"{part.name} is truncated or is not valid XML: {error}") from None


def read_dump(part: Part) -> Iterator[pl.DataFrame]:
    """Yield a row per article of `part`, skipping redirects and other namespaces. `line` counts pages."""
    base, namespaces = "", {}
    articles, page_number, latest = [], 0, (0, "")
    for element in _parse_elements(part):
        if element.tag == "base":
            base = element.text or ""
        elif element.tag == "namespace":
            namespaces[(element.text or "").lower()] = element.get("key")
        elif element.tag == "revision":
            latest = max(latest, (int(element.findtext("id") or 0), element.findtext("text") or ""))
            element.clear()  # A page's whole history would not fit in memory.
        elif element.tag == "page":
            (revision, wikitext), latest, page_number = latest, (0, ""), page_number + 1
            title = element.findtext("title") or ""
            if _is_article(element, title, wikitext, namespaces):
                hidden_namespaces = {
                    name for name, key in namespaces.items() if key in _MEDIA_AND_CATEGORY_KEYS
                }
                articles.append(
                    (
                        extract_plain_text(wikitext, hidden_namespaces),
                        title,
                        _build_revision_url(base, title, revision),
                        page_number,
                    )
                )
            if len(articles) == _ARTICLES_PER_BATCH:
                yield _build_frame(articles)
                articles = []
    yield _build_frame(articles)


def _is_article(
    page: ElementTree.Element, title: str, wikitext: str, namespaces: dict[str, str | None]
) -> bool:
    # Before schema 0.6 only the title tells the namespace, and only the text a redirect.
    prefix = title.partition(":")[0].lower() if ":" in title else ""
    namespace = page.findtext("ns") or namespaces.get(prefix) or "0"
    is_redirect = page.find("redirect") is not None or re.match(
        r"\s*#\w+\s*:?\s*\[\[[^\]]+\]\]\s*$", wikitext
    )
    return namespace == "0" and not is_redirect


def _build_revision_url(base: str, title: str, revision: int) -> str | None:
    site = urlsplit(base)
    if not site.netloc:
        return None
    script = site.path.partition("index.php")[0] if "index.php" in site.path else "/w/"
    query = urlencode({"title": title.replace(" ", "_"), "oldid": revision})
    return f"{site.scheme}://{site.netloc}{script}index.php?{query}"


def _build_frame(articles: list[tuple[str, str, str | None, int]]) -> pl.DataFrame:
    return pl.DataFrame(articles, schema=_SCHEMA, orient="row").with_columns(continuous=True)


def extract_plain_text(wikitext: str, hidden_namespaces: Collection[str] = ()) -> str:
    """Return the prose of `wikitext`, one paragraph per line, without tables, references or captions.

    `hidden_namespaces` are the wiki's own lowercase names for File and Category.
    """
    # Unbalanced quotes would make the parser treat all the enclosing markup as text.
    parsed = mwparserfromhell.parse(_LINK_ITEM.sub("", wikitext), skip_style_tags=True)
    text = "".join(_render_nodes(parsed, {*_HIDDEN_NAMESPACES, *hidden_namespaces}))
    for pattern, replacement in _CLEANUP_RULES:
        text = pattern.sub(replacement, text)
    lines = [line.strip() for line in text.split("\n") if re.search(r"\w", line)]
    # A heading with nothing under it headed a table, a gallery or the references.
    paragraphs = [
        line.lstrip(_HEADING_MARKER + " ")
        for line, following in zip(lines, [*lines[1:], _HEADING_MARKER], strict=False)
        if not (
            line.startswith(_HEADING_MARKER) and 0 < _get_heading_level(following) <= _get_heading_level(line)
        )
    ]
    return "\n".join(paragraphs)


def _get_heading_level(line: str) -> int:
    return len(line) - len(line.lstrip(_HEADING_MARKER))


def _render_nodes(code: Wikicode, hidden: set[str]) -> Iterator[str]:
    for node in code.nodes:
        match node:
            case nodes.Text():
                yield node.value
            case nodes.HTMLEntity():
                yield node.normalize()
            case nodes.Heading():
                yield _HEADING_MARKER * node.level
                yield from _render_nodes(node.title, hidden)
            case nodes.Wikilink() if _is_visible_link(node, hidden):
                yield "".join(_render_nodes(node.text or node.title, hidden)).removeprefix(":")
            case nodes.ExternalLink() if node.title:
                yield from _render_nodes(node.title, hidden)
            case nodes.Tag() if (tag := str(node.tag).strip().lower()) not in _HIDDEN_TAGS:
                yield "\n" if tag in ("br", "p", "div") else ""
                yield from _render_nodes(node.contents, hidden) if node.contents else ()
            case nodes.Template():
                yield _render_template(node, hidden)


def _is_visible_link(link: nodes.Wikilink, hidden: set[str]) -> bool:
    title = str(link.title).strip()
    prefix, colon, _ = title.partition(":")
    if not colon or not prefix:
        return True
    is_interlanguage = _INTERWIKI_PREFIX.match(title) and link.text is None
    return not (prefix.strip().lower() in hidden or _MEDIA_FILE.search(title) or is_interlanguage)


def _render_template(template: nodes.Template, hidden: set[str]) -> str:
    name, _, argument = str(template.name).strip().partition(":")
    if name.lower() == "formatnum":
        return argument if "{" not in argument else ""
    visible_slice = _INLINE_TEMPLATES.get(name.lower().partition("-")[0], slice(0))
    values = [parameter.value for parameter in template.params if not parameter.showkey][visible_slice]
    return " ".join("".join(_render_nodes(value, hidden)).strip() for value in values)
