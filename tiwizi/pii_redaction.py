"""Redaction of e-mail addresses, phone numbers and URL credentials in Polars string columns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from urllib.parse import unquote

import numpy as np
import polars as pl
import regex

REDACTION_KINDS = ("email_addresses", "phone_numbers", "url_credentials")
EMAIL_PLACEHOLDER, PHONE_PLACEHOLDER = "[email]", "[phone]"

# Phones wrap numbers and names in bidirectional control characters.
_FORMAT_CHARACTERS = r"\u00ad\u200b-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff"
_AT_SIGN = r"(?:[@＠]|%40| ?[\[({](?:at|AT|arobase|@)[\])}] ?)"
_CANDIDATE = rf"{_AT_SIGN}|://|www\.|\d(?:[^\p{{L}}\d]{{0,4}}\d){{6}}"
"""A necessary condition, which Polars tests first: few rows reach the slower Python patterns."""
_CANDIDATE_SEARCH = regex.compile(_CANDIDATE)
_CONTEXT_LENGTH = 100
"""In characters: a match and its label end before the first space that is this far from a candidate."""

_DOT = r"(?:\.| ?[\[({](?:dot|DOT|point|\.)[\])}] ?)"
_EMAIL = re.compile(
    # The local part is in a cased script, so that an adjacent Persian or Arabic word is not consumed.
    r"(?<![0-9A-Za-zÀ-ԯḀ-ỿ_])(?!git@)[0-9A-Za-zÀ-ԯḀ-ỿ_][0-9A-Za-zÀ-ԯḀ-ỿ_.%+-]{0,63}"
    rf"(?:{_AT_SIGN}(?:[\w-]{{1,63}}{_DOT}){{1,5}}(?:[a-z]{{2,24}}|[A-Z]{{2,24}}|Com|Fr|Net|Org)(?![A-Za-z])"
    r"|(?i: ?@ ?(?:[\w-]{1,63}\. ?){1,3}(?:com|org|net|edu|fr|dz|ir)\b|@(?:gmail|yahoo|hotmail|outlook)\b))"
)

_SEPARATOR = rf"[ \u00a0\u2009\u202f./()\u2010-\u2015{_FORMAT_CHARACTERS}-]{{0,3}}"
_NEXT_DIGIT = rf"(?:{_SEPARATOR}\d)"
_YEAR = r"(?:1[2-9]|20)\d\d"
_CURRENCY = r"(?:[€$£%]|(?i:da|dzd|eur|usd|dinars?|euros?|dollars?)\b|تومان|ریال|دینار|دينار|دج)"
_PHONE_LABEL = (
    r"(?i:\b(?:t[eé]l(?:[eé]phone)?|phone|fax|mobile?|portable|gsm|whatsapp|viber|tili[ɣγ]ri|tilifun)\b"
    r"|تلفن|تماس|موبا[یي]ل|شماره همراه|ف[اـ]?[کك]س|نمابر|دورنگار|هاتف|جوال)"
)
_NOT_PHONE = "|".join(
    [
        r"(?i:ISBN|ISSN|شابک|ردمك)(?:-?1[03])?\W{0,4}\d[\d -]{7,15}[\dXx]",
        rf"0\d {_YEAR} ?[-–] ?{_YEAR}(?!\d)",
        r"0,? 1,? 2,? 3,? 4(?:,? \d\b)+",
        r"97[89](?:[ -]?\d){10}(?!\d)|\d-\d{2,7}-\d{1,6}-[\dX](?![\d-])",
        rf"(?:\d\d?[ ./-]\d\d?[ ./-]{_YEAR}|{_YEAR}[./-]\d\d?[./-]\d\d?)(?!\d)",
        r"[0-3]\d(?P<date_separator>[./-])[01]\d(?P=date_separator)\d\d(?!(?P=date_separator)?\d)",
        r"\d\d?[.:]\d\d ?[-–] ?\d\d?[.:]\d\d(?![.-]?\d)",
        r"\+?[1-9]\d{0,2}(?:[ \u00a0\u202f.,]\d{3}){0,6}[ \u00a0\u202f.,]000(?![ .]?\d)",
        rf"\+?[1-9]\d{{0,2}}(?:[ \u00a0\u202f.,]?\d{{3}}){{1,6}} ?{_CURRENCY}",
        r"[1-9]\d{0,2}(?:[ \u00a0\u202f.,]\d{3}){2,6}(?!\d)",
        r"\+?\d{1,3}[.,٫]\d{5,}(?<![.]\d{9})(?!\d)|0[.,٫/]\d+",
    ]
)
_PHONE_FORMS = "|".join(
    [
        # International: a prefix, a country code and up to 15 digits in all.
        rf"\(?(?:\+|(?<![A-Za-z][_-])00)[ (]?[1-9]{_NEXT_DIGIT}{{8,13}}",
        # National, with the trunk prefix 0: Iran and Britain have 11 digits, France 10, Algeria 9 or 10.
        rf"\(?0{_SEPARATOR}[1-9]{_NEXT_DIGIT}{{7,9}}",
        # North America, and Iranian mobile numbers without the trunk prefix.
        r"(?:\([2-9]\d\d\) ?|[2-9]\d\d[ .-])\d{3}[ .-]\d{4}",
        # A country code without its prefix.
        r"21[23] ?[567](?: ?\d){8}|33 ?[67](?: ?\d){8}|98 ?9(?: ?\d){9}",
        # Right-to-left text stores an Iranian number in visual order.
        r"[2-9]\d{7} ?[-–] ?0[1-8]\d|\d{4} \d{3} 09\d\d|(?:989\d{9}|213\d{9})\+",
    ]
)
# A number ends at a word boundary if it can: in "0555123456 3lik" the 3 is a letter.
_PHONE = re.compile(
    rf"(?P<label>{_PHONE_LABEL}[^\w\n(+]{{0,5}})(?!{_YEAR}[./-]|\d\d?[./-]\d\d?[./-]{_YEAR})"
    rf"(?P<labeled>{_PHONE_FORMS}|\(?\+?\d{_NEXT_DIGIT}{{6,13}})\b(?! ?{_CURRENCY})"
    rf"|(?<!\d)(?:{_NOT_PHONE}|(?P<number>(?:{_PHONE_FORMS})(?!\w)|(?:{_PHONE_FORMS})(?!\d)))"
)
_ASCII_DIGITS = {
    code: str(unicodedata.decimal(chr(code))) for code in range(0x80, 0x10000) if chr(code).isdecimal()
} | {ord("＋"): "+"}

_URL = re.compile(r"(?i:\b[a-z][a-z0-9+]{1,15}://|\bwww\.)[^\s<>\"«»]*[^\s<>\"«».,;:!?)\]'`،؛]")
_USERINFO = re.compile(r"^((?:[\w+]+:)?//)(?:[^/?#:@]*:(?!\d+[/?#])[^?]*|[^/?#]*)@")
_SESSION_SEGMENT = re.compile(r"(?i);\w*sess\w*=[^/?#;]*")
_CREDENTIAL_PARAMETER = re.compile(
    r"(?i)(?:^|[?&;#])(?:[^=&;?#]{0,40}(?:token|signature|secret|passw|credential|session|sessid|hmac|jwt)"
    r"[^=&;?#]{0,40}|[^=&;?#]{0,40}(?:key|auth|authorization)|x-(?:amz|goog)-[\w-]+"
    r"|sig|sign|pwd?|pass|sid|code|hash|md5|otp|ticket|policy|expires)="
    # A long value of letters and digits is opaque, whatever its name.
    r"|=(?=[A-Za-z_-]{0,40}\d)(?=[\d_-]{0,40}[A-Za-z])[A-Za-z0-9]{20}|=eyJ|://[^/@\s]*:[^/@\s]*@"
)
_PAGE_PARAMETER = re.compile(r"(?:id|p|page|page_id|title|oldid|curid|v|lang)=[^=?/:]*")

_CHAT_MENTION = r"@\u2068[^\u2069]*\u2069|<@[!&]?\d+>"
_CHAT_DOMAINS = "com|net|org|info|edu|gov|io|me|ly|be|gl|gg|co|tv|app|fr|dz|ma|tn|ca|uk|ir"
_CHAT_ADDRESS = "|".join(
    [
        r"(?i:[a-z][a-z0-9+]*://|www\.)\S+",
        r"[\w.+%-]+ ?(?:@|\[at\]|\(at\)) ?[\w-]+(?:\.[\w-]+)+",
        rf"(?i:\b(?:[a-z0-9-]+\.)+(?:[a-z]{{2,}}/\S*|(?:{_CHAT_DOMAINS})\b))",
        r"\B@[\w.]*\w",
    ]
)
# Dates and year ranges have as many digits as a phone number, but no digit follows them.
_CHAT_DATE = (
    rf"\b(?:{_YEAR} ?[-/] ?{_YEAR}|\d\d?[./-]\d\d?[./-]{_YEAR}|{_YEAR}-\d\d-\d\d)[\s./-]?(?:$|[^\d\s./-])"
)
_CHAT_DIGITS = r"(?:\+ ?)?\(?\d(?:[\s./()\u2010-\u2015-]{0,3}\d){7,}"

CODE_PATTERN = r"```(?:[^`]++|`(?!``))*+(?:```|\Z)|`[^`\n]++`"
"""A Markdown code block or code span."""
# A protected span is replaced with one of these private-use characters while the rest is redacted.
_MASKS = range(0xF0000, 0xFFFFE)
_MASK = regex.compile(f"[{chr(_MASKS[0])}-{chr(_MASKS[-1])}]")
_PLACEHOLDER = r"(?:\$?\{[^{}\s]*\}|\$\w+|<\w+>|%s|YOUR_\w+|(?:API|ACCESS)_\w+|pass(?:word)?)"
_PROTECTED_ANYWHERE = "|".join(
    [
        _MASK.pattern,
        # Reserved for documentation by RFC 2606, unless it is the password and host of a URL.
        r"(?<![\w.+%-])(?<!://\S{0,200})[\w.+%-]{1,64}@(?:[\w-]{1,63}\.){0,5}"
        r"(?i:example\.(?:com|org|net)|example|test|invalid|localhost)(?![\w-]|\.\w)",
        r"(?<!\d)(?:\+1[ .-]?)?\(?[2-9]\d\d\)?[ .-]?555[ .-]?01\d\d(?!\d)",
        rf"(?<=[?&])\w{{1,40}}={_PLACEHOLDER}(?![\w%-])",
        rf"(?<=://)(?:\w{{1,40}}|{_PLACEHOLDER}):{_PLACEHOLDER}@",
    ]
)
_PHONE_IN_CODE = (
    r"""(?<=["'`]|[:=#] ?)(?!0123456789|[01]{8})(?:\+|0)[\d ()-]{8,18}(?=["'`]|$)"""
    r"|(?<![\w.)\]])(?:\+[1-9]\d{10,13}|0[5-9]\d{8,9})(?![\w.])"
    r"|(?i:tel|phone|mobile)\w{0,10}\W{1,5}\d[\d ().-]{6,18}"
)
_PROTECTED_IN_CODE = "|".join(
    [
        _PROTECTED_ANYWHERE,
        # Matrix multiplication, as in `x@w.reshape`: the suffix is a method call or no top-level domain.
        r"(?<!://\S{0,200})@(?= ?(?:[\w-]++\.){1,5}+"
        r"(?:\w++\(|(?!(?i:com|org|net|edu|gov|info|biz|dev|[a-z]{2})\b)))",
        rf"(?:{_PHONE_IN_CODE})(*SKIP)(*FAIL)",
        # Other numbers, unless they are part of an address or a URL.
        r"(?<!(?:://|@)\S{0,200})\d++(?![\w.+%-]{0,64}@)",
    ]
)
_CODE_OR_PROTECTED = regex.compile(rf"(?P<code>{CODE_PATTERN})|{_PROTECTED_ANYWHERE}")
_PROTECTED_CODE = regex.compile(_PROTECTED_IN_CODE, regex.MULTILINE)


@dataclass(frozen=True)
class RedactedColumn:
    """Redacted `texts`. `row_counts` has a row for each text and a column for each of `REDACTION_KINDS`."""

    texts: pl.Series
    row_counts: pl.DataFrame

    @property
    def counts(self) -> Counter[str]:
        """The total of each kind that occurred."""
        return +Counter({column.name: int(column.sum()) for column in self.row_counts})


def redact_contact_details(texts: pl.Series, mask: pl.Series | None = None) -> RedactedColumn:
    """Replace e-mail addresses and phone numbers in `texts` with placeholders, and strip URL credentials.

    Dates, prices and ISBNs are kept, as are nulls, whitespace and line breaks. The function is idempotent.
    With `mask`, the texts outside it are skipped.
    """
    return _redact_column(texts, _CANDIDATE, _redact_candidate_spans, mask)


def redact_urls(urls: pl.Series) -> RedactedColumn:
    """Strip passwords, signed queries and contact details from `urls`, a column with one URL in each cell."""
    return _redact_column(urls, r"[@?#;]|%40|^(?i:tel|sms):", _redact_url_cell)


def redact_texts(texts: Sequence[str]) -> list[tuple[str, Counter[str]]]:
    """Return each of `texts` redacted, with its number of redactions of each kind.

    Addresses reserved for examples and placeholders such as `?key={key}` are kept. In Markdown code, so are
    operators and numbers that only resemble an e-mail address or a phone number.
    """
    unprotected = redact_contact_details(pl.Series(texts, dtype=pl.String)).texts
    results = []
    for text, redacted in zip(texts, unprotected, strict=True):
        results.append((text, Counter[str]()) if redacted == text else _redact_unprotected_spans(text))
    return results


def _redact_unprotected_spans(text: str) -> tuple[str, Counter[str]]:
    masks: dict[str, str] = {}

    def mask(match: "regex.Match[str]") -> str:
        if match.lastgroup == "code":
            return _PROTECTED_CODE.sub(mask, match[0])
        if len(masks) == len(_MASKS):
            return masks.get(match[0], match[0])
        return masks.setdefault(match[0], chr(_MASKS[len(masks)]))

    redacted = redact_contact_details(pl.Series([_CODE_OR_PROTECTED.sub(mask, text)]))
    spans = {character: span for span, character in masks.items()}
    return _MASK.sub(lambda match: spans.get(match[0], match[0]), redacted.texts[0]), redacted.counts


def redact_messages(text: pl.Expr) -> pl.Expr:
    """Remove every link, address, mention and long number from chat messages, and join their lines.

    No placeholder is inserted: these are frequent in chats, and a model would learn to generate it.
    """
    return (
        text.str.replace_all(_CHAT_MENTION, " ")
        .str.replace_all(r"[\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff]", "")
        .str.replace_all(_CHAT_ADDRESS, " ")
        .str.replace_all(rf"({_CHAT_DATE})|{_CHAT_DIGITS}\b|{_CHAT_DIGITS}", "${1}")
        .str.replace_all(r"\s+", " ")
        .str.strip_chars()
    )


def _redact_column(
    column: pl.Series,
    candidate_pattern: str,
    redact: Callable[[str, Counter[str]], str],
    mask: pl.Series | None = None,
) -> RedactedColumn:
    column = column.cast(pl.String)
    row_counts = np.zeros((len(REDACTION_KINDS), len(column)), np.uint32)
    selected = column if mask is None else pl.select(pl.when(mask).then(column)).to_series()
    indexes = selected.str.contains(candidate_pattern).arg_true()
    changed: dict[int, str] = {}
    for index, text in zip(indexes, column.gather(indexes), strict=True):
        counts = Counter[str]()
        if (redacted := redact(text, counts)) != text:
            changed[index] = redacted
            row_counts[:, index] = [counts[kind] for kind in REDACTION_KINDS]
    if changed:
        column = column.clone().scatter(list(changed), list(changed.values()))
    return RedactedColumn(column, pl.DataFrame(dict(zip(REDACTION_KINDS, row_counts, strict=True))))


def _redact_candidate_spans(text: str, counts: Counter[str]) -> str:
    """Redact the spans of `text` around its candidates: the patterns are too slow to scan a long text."""
    spans: list[list[int]] = []
    for match in _CANDIDATE_SEARCH.finditer(text, concurrent=False):
        if spans and match.end() + _CONTEXT_LENGTH <= spans[-1][1]:
            continue
        # A span ends at spaces, since a URL may have any length.
        start = text.rfind(" ", spans[-1][1] if spans else 0, max(match.start() - _CONTEXT_LENGTH, 0))
        stop = text.find(" ", match.end() + _CONTEXT_LENGTH) % (len(text) + 1)
        if spans and start < 0:
            spans[-1][1] = stop
        else:
            spans.append([start + 1, stop])
    offsets = pairwise([0, *chain.from_iterable(spans), len(text)])
    pieces = [text[start:stop] for start, stop in offsets]
    pieces[1::2] = [_redact_text(piece, counts) for piece in pieces[1::2]]
    return "".join(pieces)


def _redact_text(text: str, counts: Counter[str]) -> str:
    text = _URL.sub(lambda match: _strip_credentials(match[0], counts), text)
    return _redact_phone_numbers(_redact_email_addresses(text, counts), counts)


def _redact_url_cell(url: str, counts: Counter[str]) -> str:
    url = _redact_email_addresses(_strip_credentials(url.strip(), counts), counts)
    # Digits in a path are page ids.
    return _redact_phone_numbers(url, counts) if url.lower().startswith(("tel:", "sms:")) else url


def _redact_email_addresses(text: str, counts: Counter[str]) -> str:
    if not re.search(_AT_SIGN, text):
        return text
    text, count = _EMAIL.subn(EMAIL_PLACEHOLDER, text)
    counts["email_addresses"] += count
    return text


def _redact_phone_numbers(text: str, counts: Counter[str]) -> str:
    pieces, offset = [], 0
    # Translation preserves offsets, so the digits that remain keep their script.
    for match in _PHONE.finditer(text.translate(_ASCII_DIGITS)):
        start, end = match.span("labeled" if match["labeled"] else "number")
        if start >= 0:
            start += text[start] == "(" and ")" not in text[start:end]
            pieces += [text[offset:start], PHONE_PLACEHOLDER]
            offset = end
            counts["phone_numbers"] += 1
    return "".join([*pieces, text[offset:]])


def _strip_credentials(url: str, counts: Counter[str]) -> str:
    """A query with a credential keeps only the parameters that identify the page."""
    address, hash_sign, fragment = _SESSION_SEGMENT.sub("", _USERINFO.sub(r"\1", url)).partition("#")
    path, separator, query = address.partition("?")
    if _CREDENTIAL_PARAMETER.search(unquote(query)):
        query = "&".join(
            parameter
            for parameter in query.split("&")
            if _PAGE_PARAMETER.fullmatch(parameter) and not _CREDENTIAL_PARAMETER.search(unquote(parameter))
        )
        separator = "?" if query else ""
    fragment = "" if _CREDENTIAL_PARAMETER.search(unquote(fragment)) else hash_sign + fragment
    stripped = path + separator + query + fragment
    counts["url_credentials"] += stripped != url
    return stripped
