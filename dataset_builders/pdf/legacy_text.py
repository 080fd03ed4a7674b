"""Detects and decodes plain text that was copied out of a legacy font. Nothing here needs PyMuPDF."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import polars as pl

from tiwizi.dataset_builders.pdf.datatypes import Book, Glyph, Passage, get_cipher_symbol
from tiwizi.dataset_builders.pdf.keys import load_known_fonts, read_keys, select_key
from tiwizi.profiles import Profile
from tiwizi.utils.files import hash_text

SAMPLE_COUNT, SAMPLE_LENGTH = 6, 1200
MIN_SYMBOLS = 4
_CONTEXT_LINES = 3
_MIN_CHANGED_WORDS = 8
# Legacy fonts have 8-bit code pages; Word maps a symbol font to private code points.
_KEYSTROKE = r"[\x21-\xff\u0152-\u0192\u2020-\u2030\u2122\u2200-\u22ff\uf000-\uf0ff]"
_CHAT_SPELLING = r"[a-z][3579][a-z]|[\x{1F000}-\x{1FAFF}]"


def looks_legacy(text: str, profile: Profile) -> bool:
    """Return whether much of `text` is in the language of `profile`, with symbols for its special letters."""
    known = load_known_fonts(profile)
    if not (known.telltale_words and profile.special_letters):
        return False
    symbol = _build_symbol_pattern(profile)
    find_symbols_in_words = re.compile(rf"{symbol}(?:(?=[a-z])|(?<=[a-z].))").findall
    find_special_letters = re.compile(f"[{profile.special_letters}]").findall
    telltale_words = set(known.telltale_words)
    legacy_count = modern_count = 0
    symbols: set[str] = set()
    for start in range(0, len(text), max(len(text) // SAMPLE_COUNT, SAMPLE_LENGTH)):
        sample = text[start : start + SAMPLE_LENGTH]
        words = sample.split()
        sample_symbols = find_symbols_in_words(sample)
        special_count = len(find_special_letters(sample))
        if (
            50 * len(sample_symbols) > len(words)
            and len(sample_symbols) > max(special_count, MIN_SYMBOLS - 1)
            and 40 * sum(word in telltale_words for word in words) > len(words)
        ):
            legacy_count += 1
            symbols.update(sample_symbols)
        else:
            modern_count += special_count > 0
    return len(symbols) > 1 and 2 * legacy_count >= modern_count


def decode_legacy_passages(
    lines: pl.Series, profile: Profile, decode: Callable[[str], Book]
) -> dict[int, str]:
    """Return the decoded text, by index, of the `lines` in legacy passages, however few they are.

    The passages are solved together by `decode`. Foreign names and chat spelling have symbols in words too,
    so a passage is replaced only if it is legacy on its own or most of its changed words become real words.
    """
    passages = _find_candidate_passages(lines, profile)
    indexes = [index for passage in passages for index in passage]
    if not indexes:
        return {}
    from tiwizi.charmodel.model import has_model, load_model

    vocabulary = load_model(profile).counts if has_model(profile) else {}
    decoded = {
        indexes[line.page - 1]: line.text for line in decode("\n".join(lines.gather(indexes))).passages
    }
    accepted: dict[int, str] = {}
    for passage in passages:
        original = "\n".join(lines.gather(passage))
        replacement = {index: decoded.get(index, "") for index in passage}
        changed = _split_words("\n".join(replacement.values())) - _split_words(original)
        if 2 * sum(word in vocabulary for word in changed) > len(changed) or (
            len(changed) >= _MIN_CHANGED_WORDS and looks_legacy(original, profile)
        ):
            accepted |= replacement
    return accepted


def _split_words(text: str) -> set[str]:
    return set(re.findall(r"[\w\ufffd]+", unicodedata.normalize("NFC", text).lower()))


def find_symbol_lines(lines: pl.Series, profile: Profile) -> pl.Series:
    """Return which of `lines` have a symbol in a word. `looks_legacy` is false for a text without any."""
    symbol = _build_symbol_pattern(profile)
    return lines.str.contains(f"{symbol}[a-z]|[a-z]{symbol}")


def find_suspect_lines(lines: pl.Series, profile: Profile) -> pl.Series:
    """Return which of `lines` may be legacy. `decode_legacy_passages` changes nothing if none is."""
    mask = pl.zeros(len(lines), pl.Boolean, eager=True)
    if not (load_known_fonts(profile).telltale_words and profile.special_letters):
        return mask
    indexes = lines.str.contains(_build_lowercase_word_pattern(profile)).arg_true()
    is_modern = lines.gather(indexes).str.contains(f"[{profile.special_letters}]")
    return mask.scatter(indexes.filter(~is_modern), True)


def _build_lowercase_word_pattern(profile: Profile) -> str:
    symbol = f"[{_build_symbol_pattern(profile)}&&{_KEYSTROKE}]"
    return f"(?:^|[ -])(?:[a-z]+{symbol}|{symbol}[a-z])"


def _find_candidate_passages(lines: pl.Series, profile: Profile) -> list[list[int]]:
    """Return the line indexes of each passage around `lines` that have symbols inside words.

    A line in modern or chat spelling ends a passage.
    """
    if not find_suspect_lines(lines, profile).any():
        return []
    telltale_words = load_known_fonts(profile).telltale_words
    symbol = f"[{_build_symbol_pattern(profile)}&&{_KEYSTROKE}]"
    symbol_in_word, special_letter = f"{symbol}[a-z]|[a-z]{symbol}", f"[{profile.special_letters}]"
    has_symbol = lines.str.contains(symbol_in_word)
    lowercase_word = _build_lowercase_word_pattern(profile)
    text, is_modern = pl.col("text"), pl.col("is_modern")

    def sum_nearby(values: pl.Expr) -> pl.Expr:
        return values.cast(pl.Int32).rolling_sum(2 * _CONTEXT_LINES + 1, min_samples=1, center=True)

    has_modern_letters = text.str.count_matches(special_letter) >= pl.col("symbols").clip(1)
    nearby = (
        pl.LazyFrame({"text": lines, "has_symbol": has_symbol})
        .with_row_index()
        .filter(sum_nearby(pl.col("has_symbol")) > 0)
        .with_columns(
            symbols=text.str.count_matches(symbol_in_word),
            has_lowercase_word=text.str.contains(lowercase_word),
            words=text.str.count_matches(r"\S+"),
            stopwords=text.str.count_matches(rf"(?i)(?:^|\s)(?:{'|'.join(telltale_words)})\b"),
        )
        .with_columns(is_modern=has_modern_letters | text.str.contains(_CHAT_SPELLING))
        .with_columns(passage=(is_modern | (pl.col("index").diff() > 1)).cum_sum())
        .filter(~is_modern)
    )
    symbols, words, stopwords = (pl.col(name).sum() for name in ("symbols", "words", "stopwords"))
    passages = nearby.group_by("passage", maintain_order=True).agg(
        "index",
        pl.col("has_lowercase_word").any(),
        is_candidate=50 * symbols > words,
        is_in_language=40 * stopwords > words,
    )
    candidates = passages.filter("is_candidate").collect()
    # Where most candidates have symbols only in capitalized words, those are foreign names.
    candidates = candidates.filter(pl.col("has_lowercase_word") | (pl.col("has_lowercase_word").mean() > 0.6))
    # Titles and verse have few frequent words, so one passage in the language suffices for all.
    return candidates["index"].to_list() if candidates["is_in_language"].any() else []


def _build_symbol_pattern(profile: Profile) -> str:
    """Return a character class for what may stand for a special letter, valid in both Python and Polars."""
    # é, è and à occur in any French text, and digits in chat spelling.
    letters = profile.letters + profile.letters.upper() + load_known_fonts(profile).older_letters
    excluded = re.escape(letters + "".join(profile.lookalikes))
    return rf"[^\s\d{excluded}éèà.,;:!?…()\[\]«»“”\"'’‘/*_=<>–—\xad\u0300-\u036f-]"


def decode_text(
    text: str,
    profile: Profile,
    *,
    name: str = "",
    keys: str | Path | None = None,
    words: Sequence[str | Path] = (),
    unwrap: bool = True,
) -> Book:
    """Decode `text`, which was copied out of a legacy font, into the language of `profile`.

    Args:
        name: the name of the returned book.
        keys: a corrected key file, or a directory of them.
        words: word lists or Hunspell `.dic` files to add to the statistics.
        unwrap: whether to join hard-wrapped lines. If False, each non-blank line is a passage.
    """
    # Imported late, so that `looks_legacy` does not load the solver.
    from tiwizi.dataset_builders.pdf.decoder import Decoder
    from tiwizi.dataset_builders.pdf.glossary import extract_text_entries
    from tiwizi.dataset_builders.pdf.paragraphs import unwrap_lines

    text = re.sub("\xad *$", "-", unicodedata.normalize("NFC", text), flags=re.MULTILINE).replace("\xad", "")
    lines = [" ".join(line.split()) for line in text.split("\n")]
    cleaned = "\n".join(lines).strip("\n")
    book = Book(name, sha256=hash_text(cleaned))
    characters = sorted(set(cleaned) - {" ", "\n"})
    glyphs = [Glyph("text", character) for character in characters]
    table = {ord(character): get_cipher_symbol(index) for index, character in enumerate(characters)}
    decoder = Decoder(profile, select_key(book.sha256, read_keys(keys)), list(map(Path, words)))
    decoded = decoder.decode([line.translate(table) for line in lines], glyphs, book)
    if unwrap:
        entries = extract_text_entries(decoded, profile, text.split("\n"))
        paragraphs = unwrap_lines(decoded, decoder.build_dehyphenator([line for line in decoded if line]))
        book.passages = sorted(paragraphs + entries, key=lambda passage: passage.page)
    else:
        book.passages = [Passage(line, number) for number, line in enumerate(decoded, 1) if line]
    return book
