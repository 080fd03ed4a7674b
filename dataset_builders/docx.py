"""Reads the body of a Word or OpenDocument file, without headers, notes, or deleted or hidden text."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from tiwizi.errors import TiwiziError
from tiwizi.textfiles import reject_oversized

WORD_SUFFIXES = (".docx", ".odt")
_BODY_MEMBER = re.compile(r"word/document\d*\.xml|content\.xml")
CELL_END = "\x1e"
"""Ends the last line of a table cell if its row has another. It is whitespace to `str.split`."""
_TEXT_BY_TAG = {**dict.fromkeys(("br", "cr", "s", "line-break"), " "), "tab": "\t", "noBreakHyphen": "-"}
# Paragraph settings list tab stops; a text box is stored twice, once for old versions.
_SKIPPED_TAGS = {"pPr", "moveFrom", "Fallback", "note", "annotation", "tracked-changes", "frame"}


def read_document_text(path: Path) -> str:
    """Return the text of the document at `path`, one paragraph per line."""
    try:
        with zipfile.ZipFile(path) as package:
            name = next(filter(_BODY_MEMBER.fullmatch, package.namelist()))
            reject_oversized(path, package.getinfo(name).file_size)
            root = ElementTree.fromstring(package.read(name))
    except (zipfile.BadZipFile, StopIteration, ElementTree.ParseError):
        raise TiwiziError(f"{path} is damaged, locked or not a Word document") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]  # Word's strict and transitional namespaces differ.
    return "".join(_extract_text(root, is_word=name != "content.xml")) + "\n"


def _extract_text(element: ElementTree.Element, is_word: bool, in_paragraph: bool = False) -> Iterator[str]:
    """Yield the text under `element`: in `t` elements for Word, anywhere in a paragraph for OpenDocument."""
    is_paragraph = element.tag in ("p", "h")
    is_text = element.tag == "t" if is_word else in_paragraph or is_paragraph
    if element.tag in _SKIPPED_TAGS or _is_hidden(element):
        return
    if element.tag == "sym":
        yield chr(int(_get_attribute(element, "char") or "FFFD", 16))
    yield _TEXT_BY_TAG.get(element.tag, "")
    yield (element.text or "") if is_text else ""
    if element.tag in ("tr", "table-row"):
        cells = [text for child in element if (text := "".join(_extract_text(child, is_word)))]
        yield from (cell.removesuffix("\n") + f"{CELL_END}\n" for cell in cells[:-1])
        yield from cells[-1:]
        return
    for child in element:
        yield from _extract_text(child, is_word, is_text)
        yield (child.tail or "") if is_text else ""
    yield "\n" * is_paragraph


def _is_hidden(element: ElementTree.Element) -> bool:
    vanish = element.find("rPr/vanish") if element.tag == "r" else None
    return vanish is not None and _get_attribute(vanish, "val") not in ("0", "false", "off")


def _get_attribute(element: ElementTree.Element, name: str) -> str | None:
    return next((value for key, value in element.items() if key.endswith("}" + name)), None)
