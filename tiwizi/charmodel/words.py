"""Word tokenization for the character model, and the reading of word lists and Hunspell dictionaries."""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import regex

from tiwizi.errors import TiwiziError
from tiwizi.textfiles import read_text

# Digits belong to a word that has a letter, because chat writes ɛ as 3. Hyphens, apostrophes and the
# Persian half-space all separate words, so `yenna-yas` is two and a missing half-space changes nothing.
WORD_PATTERN = r"\d*\p{L}[\p{L}\p{M}\d]*"

# Persian and Arabic are each often typed with the other's yeh and kaf, and vowel marks are optional.
LETTER_VARIANTS = {"ي": "ی", "ى": "ی", "ك": "ک", "ـ": ""} | {chr(mark): "" for mark in range(0x64B, 0x653)}

_WORD = regex.compile(WORD_PATTERN)
_HYPHENATED_PAIR = regex.compile(f"({WORD_PATTERN})[-‐‑](?=({WORD_PATTERN}))")
_LETTER_VARIANT = regex.compile(f"[{''.join(LETTER_VARIANTS)}]")
MAX_HUNSPELL_FORMS = 3_000_000


def fold_case(text: str) -> str:
    """Return `text` in NFC and lowercase, with `LETTER_VARIANTS` unified."""
    return _LETTER_VARIANT.sub(
        lambda match: LETTER_VARIANTS[match[0]], unicodedata.normalize("NFC", text).lower()
    )


def split_words(text: str) -> list[str]:
    """Return the words of `text`, case-folded as the character model expects them."""
    return _WORD.findall(fold_case(text))


def find_hyphenated_pairs(text: str) -> list[str]:
    """Return the hyphenated word pairs of `text`: `yenna-yas-d` gives `yenna-yas` and `yas-d`."""
    return [f"{left}-{right}" for left, right in _HYPHENATED_PAIR.findall(fold_case(text))]


def read_word_lists(paths: Sequence[Path]) -> list[str]:
    """Return the sorted distinct words of `paths`: plain lists, or expanded Hunspell `.dic` files."""
    words: set[str] = set()
    for path in paths:
        text = (
            "\n".join(_expand_hunspell_dictionary(path)) if path.suffix.lower() == ".dic" else read_text(path)
        )
        file_words = split_words(text)
        if not file_words:
            raise TiwiziError(f"{path} contains no words")
        words.update(file_words)
    return sorted(words)


def _expand_hunspell_dictionary(path: Path) -> set[str]:
    from spylls.hunspell import readers  # type: ignore[import-untyped]
    from spylls.hunspell.readers.file_reader import FileReader  # type: ignore[import-untyped]

    affix_file = path.with_suffix(".AFF" if path.suffix.isupper() else ".aff")
    if not affix_file.is_file():
        raise TiwiziError(f"{path} needs its Hunspell affix file: put {affix_file.name} beside it")
    try:
        rules, context = readers.read_aff(FileReader(str(affix_file)))
        dictionary = readers.read_dic(
            FileReader(str(path), encoding=context.encoding), aff=rules, context=context
        )
    except (ValueError, LookupError, TypeError) as error:
        raise TiwiziError(f"{path} is not a readable Hunspell dictionary: {error}") from error
    forms: set[str] = set()
    for entry in dictionary.words:
        if not entry.flags & {rules.FORBIDDENWORD, rules.ONLYINCOMPOUND}:
            forms.update(_generate_inflections(entry.stem, entry.flags, rules))
        if len(forms) > MAX_HUNSPELL_FORMS:
            raise TiwiziError(
                f"{path} has over {MAX_HUNSPELL_FORMS:,} word forms: give a list of the common ones"
            )
    return forms


def _generate_inflections(stem: str, flags: set[str], rules: Any) -> Iterator[str]:
    """Yield `stem` with up to two suffixes and one prefix, as its `flags` and the affix `rules` allow."""
    suffixed: list[tuple[str, list[Any]]] = [(stem, [])]
    for form, first in _apply_suffixes(stem, flags, rules):
        suffixed.append((form, [first]))
        suffixed.extend(
            (longer, [first, second]) for longer, second in _apply_suffixes(form, first.flags, rules)
        )
    for form, suffixes in suffixed:
        continuation_flags = set().union(*(suffix.flags for suffix in suffixes))
        needs_prefix = rules.CIRCUMFIX in continuation_flags
        if not needs_prefix and rules.NEEDAFFIX not in (suffixes[-1].flags if suffixes else flags):
            yield form
        for flag in flags | continuation_flags:
            for prefix in rules.PFX.get(flag, ()):
                if (
                    (rules.CIRCUMFIX in prefix.flags) == needs_prefix
                    and all(prefix.crossproduct and suffix.crossproduct for suffix in suffixes)
                    and form.startswith(prefix.strip)
                    and prefix.cond_regexp.search(form)
                ):
                    yield prefix.add + form.removeprefix(prefix.strip)


def _apply_suffixes(stem: str, flags: set[str], rules: Any) -> Iterator[tuple[str, Any]]:
    for flag in flags:
        for suffix in rules.SFX.get(flag, ()):
            if stem.endswith(suffix.strip) and suffix.cond_regexp.search(stem):
                yield stem.removesuffix(suffix.strip) + suffix.add, suffix
