"""Reads gettext catalogs and TMX translation memories as sentence pairs, without interface markup."""

import gettext
import html
import re
from collections.abc import Iterator
from itertools import batched
from typing import Any

import polars as pl

from tiwizi.dataset_builders.readers.parallel import get_language_aliases, set_translation_language
from tiwizi.dataset_builders.readers.parts import Part
from tiwizi.errors import TiwiziError
from tiwizi.profiles import Profile
from tiwizi.textfiles import open_bytes, read_text

_PAIRS_PER_BATCH = 50_000
_PAIR_SCHEMA = pl.Schema(
    {
        "line": pl.UInt32,
        **dict.fromkeys(("text", "translation", "translation_language", "problem"), pl.String),
    }
)
type _Pair = tuple[int, str, str | None, str | None, str | None]

# printf, strftime, Qt, Python, Fluent, ICU, MediaWiki, i18next and shell variables, and Mozilla's entities.
_PLACEHOLDER = re.compile(
    r"(?<![\d%])%(?:(?:\(\w+\)|\d\$)?[-+#'_]?\d*(?:\.\d+)?[A-Za-z@]|[1-9]\b)"
    r"|\{\s?[$-]?[\w.:!-]*\s?\}|\{\w+, *(?:plural|select|number|date)|\{\{"
    r"|\$(?:[1-9]\b(?![.,]\d)|[A-Za-z_]|\(\w+\))|\b__\w+__\b|&[a-z]+[A-Z]\w+;"
)
# Drupal's variables. Unlike `_PLACEHOLDER`, they could be mentions, so they count only in a catalog's pair.
_DRUPAL_VARIABLE = re.compile(r"(?<![\w@!])[@!][a-z][a-z_]+")
# HTML, Pango, DocBook, React and OmegaT. An unknown tag must be closed, unlike `<none>` or `<file name>`.
_TAG = re.compile(
    r"<(?:br|hr|p|li|img)(?: [^<>]*)?>|</[\w:-]+>|<[\w:-]+(?: [^<>]*)?/>"
    r"|<([\w:-]+)(?: [^<>]*)?>(?=.{0,2000}?</\1>)",
    re.DOTALL,
)
_LINE_BREAK_TAG = re.compile(r"</?(?:br|hr|p|li|div|td|h\d|tab)\b")
_ENTITY = re.compile(r"&(?:[a-z]+|#\d+|#x[\da-fA-F]+);")
_OBSOLETE_LINE = re.compile(r"(?m)^#~.*")
_ACCESS_KEY = re.compile(r"[_&~](?=[^\W_])(?![a-z]+[A-Z]\w+;)")
_CREDITS = re.compile(r"(?i)translator[-_ ]credits|your (?:names|emails)")
_MESSAGE_KEY = re.compile(r"\w+(?:[._:/-]\w+)+")
_HEADER_FIELD = r'(?mi)^"{}: *([a-z]{{2,3}})(?![a-z])'
# Babel raises on a header that is still a template's, or has a date in another format.
_UNUSED_HEADER = re.compile(
    r'(?mi)^"(?:(?:POT-Creation|PO-Revision)-Date:|Language:|.*nplurals=INTEGER).*\\n"[ \t]*$'
)
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_INLINE_CODES = {"bpt", "ept", "it", "ph", "ut"}


def _parse_language_tag(tag: str, profile: Profile) -> str:
    """Return the ISO 639-3 code of a `tag` such as `en-US`, `fr_FR` or `kab@latin`."""
    from iso639 import Lang, is_language

    primary = re.split(r"[-_@.]", tag.strip().lower())[0]
    if primary in get_language_aliases(profile):
        return profile.code[:3]
    return (Lang(primary).pt3 if is_language(primary) else "") or primary


def _remove_markup(text: str) -> str:
    text = _TAG.sub(lambda tag: " " if _LINE_BREAK_TAG.match(tag[0]) else "", text).replace("%%", "%")
    return " ".join(_ENTITY.sub(lambda entity: html.unescape(entity[0]), text).split())


def _remove_access_keys(text: str, translation: str) -> tuple[str, str]:
    """Remove the marker of a keyboard shortcut, as in `_Open` or `Sa&ve`, from both sides of a pair."""
    # A translator may add a marker that the source text lacks.
    marked_side = translation if _ACCESS_KEY.search(translation) or text[:1] not in "_&" else text
    marked_words = [word for word in marked_side.split() if _ACCESS_KEY.search(word)]
    if len(marked_words) != 1 or len(markers := _ACCESS_KEY.findall(marked_words[0])) != 1:
        return text, translation
    word, marker = marked_words[0].strip(".,:;!?…()\"'“”"), markers[0]
    # An identifier, such as `file_name` or `R&D`, is the same on both sides.
    if (word in text and not word.startswith(marker)) or "://" in word:
        return text, translation
    pattern = re.compile(rf" ?\({marker}\w\)|{marker}(?=[^\W_])")
    return pattern.sub("", text, count=1), pattern.sub("", translation, count=1)


def _build_pair(line: int, text: str, translation: str = "", language: str | None = None) -> _Pair:
    text, translation = _remove_markup(text), _remove_markup(translation)
    if _PLACEHOLDER.search(text):
        return line, text, translation, language, "placeholder"
    text, translation = (side.replace("&&", "&") for side in _remove_access_keys(text, translation))
    # A singular form often spells out the number that its source has as a variable.
    return line, text, "" if _PLACEHOLDER.search(translation) else translation, language, None


def _build_frames(pairs: Iterator[_Pair]) -> Iterator[pl.DataFrame]:
    for batch in batched(pairs, _PAIRS_PER_BATCH):
        rows = pl.DataFrame(batch, schema=_PAIR_SCHEMA, orient="row")
        yield set_translation_language(rows, pl.col("translation_language"))


def read_catalog(part: Part) -> Iterator[pl.DataFrame]:
    """Yield each message of the gettext catalog `part`, and each plural form, with its source text."""
    return _build_frames(_iterate_catalog_pairs(part))


def _iterate_catalog_pairs(part: Part) -> Iterator[_Pair]:
    content = read_text(part.path, part.options.encoding)
    messages, singular_index = _parse_catalog(content, part)
    own = part.profile.code[:3]
    target, source = (
        (match := re.search(_HEADER_FIELD.format(name), content))
        and _parse_language_tag(match[1], part.profile)
        for name in ("Language", "X-Source-Language")
    )
    forms = [(message, *form) for message in messages for form in _list_forms(message, singular_index)]
    source_texts = [source_text for _, source_text, _ in forms]
    has_keys = sum(map(bool, map(_MESSAGE_KEY.fullmatch, source_texts))) > len(forms) / 2
    source = part.options.translation_language or source or _identify_source_language(source_texts, part)
    source = _parse_language_tag(source, part.profile)
    is_reversed = source == own and target not in (None, own)
    # An editor may leave the source's language in the header of a translation.
    is_named = get_language_aliases(part.profile).intersection(re.split(r"[\W_]", part.name.lower()))
    is_foreign = target not in (None, own, source) and not is_named and not is_reversed
    for message, source_text, text in forms:
        line = message.lineno
        if _CREDITS.fullmatch(source_text):
            yield line, "", None, None, "translator credits"  # Names and e-mail addresses.
        elif is_reversed:
            yield _build_pair(line, source_text, "" if message.fuzzy else text, target)
        elif not text:
            yield line, "", None, None, "untranslated"
        elif is_foreign or message.fuzzy:
            yield line, text, None, None, "other language" if is_foreign else "fuzzy translation"
        elif any(variable in text for variable in _DRUPAL_VARIABLE.findall(source_text)):
            yield line, text, source_text, source, "placeholder"
        else:
            yield _build_pair(line, text, "" if has_keys or source == own else source_text, source)


def _parse_catalog(content: str, part: Part) -> tuple[list[Any], int]:
    """Return the messages of the catalog `content`, and the index of the plural form for a count of 1."""
    from babel.messages.pofile import PoFileError, read_po

    try:
        # Babel raises on `#~|`, which msgmerge writes in an obsolete entry.
        lines = _OBSOLETE_LINE.sub("#~", _UNUSED_HEADER.sub("", content)).split("\n")
        catalog = read_po(lines, ignore_obsolete=True, abort_invalid=True)
        singular_index = gettext.c2py(catalog.plural_expr)(1)
    except PoFileError as error:
        cause = str(error).rpartition(" on ")[0]
        raise TiwiziError(f"{part.name}, line {error.lineno + 1}, is not valid gettext: {cause}") from None
    except (ValueError, IndexError) as error:
        raise TiwiziError(f"{part.name} is not a valid gettext catalog: {error}") from None
    return [message for message in catalog if message.id], singular_index


def _list_forms(message: Any, singular_index: int) -> list[tuple[str, str]]:
    """Return the `(msgid, msgstr)` pairs of `message`. The other forms translate `msgid_plural`."""
    if not message.pluralizable:
        return [(message.id, message.string)]
    return [(message.id[index != singular_index], text) for index, text in enumerate(message.string)]


def _identify_source_language(texts: list[str], part: Part) -> str:
    """Return the language of the msgids `texts`: English, as gettext assumes, unless they clearly are not."""
    from tiwizi.charmodel.identify import load_identifier

    identifier = load_identifier(part.profile)
    label = identifier and identifier.identify(pl.Series([" ".join(texts[:500])]))["language"][0]
    return str(label) if label in ("fra_Latn", "arb_Arab", part.profile.code) else "eng"


def read_translation_memory(part: Part) -> Iterator[pl.DataFrame]:
    """Yield the segment in the language of each unit of the TMX file `part`, once for each translation."""
    return _build_frames(_iterate_memory_pairs(part))


def _iterate_memory_pairs(part: Part) -> Iterator[_Pair]:
    own, language_by_tag = part.profile.code[:3], dict[str, str]()
    for unit in _iterate_units(part):
        segments = []
        for variant in unit.iterfind("{*}tuv"):
            tag = variant.get(_XML_LANG) or variant.get("lang") or "und"
            if tag not in language_by_tag:
                language_by_tag[tag] = _parse_language_tag(tag, part.profile)
            segments.append(
                (language_by_tag[tag], "".join(map(_extract_segment, variant.iterfind("{*}seg"))))
            )
        texts = [text for language, text in segments if language == own and text.strip()]
        translations = [(text, language) for language, text in segments if language != own and text.strip()]
        if not texts:
            yield unit.sourceline, "", None, None, "untranslated"
        for text in texts:
            yield from [_build_pair(unit.sourceline, text, *other) for other in translations] or [
                _build_pair(unit.sourceline, text)
            ]
    if own not in language_by_tag.values() and not part.may_be_unrelated:
        found = ", ".join(sorted(language_by_tag)) or "none"
        raise TiwiziError(f"{part.name} has no segment in {part.profile.name}; its languages are: {found}")


def _iterate_units(part: Part) -> Iterator[Any]:
    """Stream the `tu` elements of `part`. Each is freed when the next is requested."""
    from lxml import etree  # type: ignore[import-untyped]

    with open_bytes(part.path) as stream:
        try:
            for _, unit in etree.iterparse(
                stream,
                tag="{*}tu",
                encoding=part.options.encoding,
                resolve_entities="internal",
                remove_comments=True,
            ):
                yield unit
                unit.clear()
                while unit.getprevious() is not None:
                    del unit.getparent()[0]
        except etree.XMLSyntaxError as error:
            raise TiwiziError(f"{part.name} is not valid TMX: {error.msg}") from None


def _extract_segment(element: Any) -> str:
    """Return the text of `element`. An inline code is formatting, unless it stands for a variable."""
    if (tag := str(element.tag).rpartition("}")[2]) in _INLINE_CODES:
        code = element.text or ""
        if _LINE_BREAK_TAG.match(code) or (code and code.isspace()) or element.get("type") in ("lb", "pb"):
            return " "
        return code if tag in ("ph", "ut") and _PLACEHOLDER.fullmatch(code) else ""
    return (element.text or "") + "".join(_extract_segment(child) + (child.tail or "") for child in element)
