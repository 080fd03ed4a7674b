"""Drafts the profile directory of a new language from a sample of its text."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl
import regex
import yaml
from iso639 import Lang, is_language

from tiwizi.charmodel.model import has_model
from tiwizi.charmodel.statistics import (
    create_directory_atomically,
    is_missing_or_empty,
    learn_statistics,
    validate_language_code,
)
from tiwizi.errors import TiwiziError
from tiwizi.normalize import ARABIC_LETTER, HALF_SPACE, Normalizer
from tiwizi.profiles import (
    DEFAULT_REPAIRS,
    PROFILE_FILENAME,
    Profile,
    ProfileRule,
    Repair,
    get_script_pattern,
    load_profile,
)
from tiwizi.utils.logging import logger

MIN_WORDS = 200
# With fewer words, the identifier rejects 10% or more of new text in the language.
MIN_WORDS_FOR_STATISTICS = 2_000
# Rarer letters mostly come from foreign names.
MIN_LETTER_FREQUENCY = 2e-4
MIN_DISTINCT_LETTER_RATIO = 0.05
MIN_SUPPORTING_WORDS = 3
# By letter: the similar-looking characters that are typed for it. Only those in the sample are used.
KNOWN_LOOKALIKES = {
    "ɛ": "εԑєϵσς", "ɣ": "γɤ", "ə": "ǝә", "ǝ": "əә", "ɔ": "ͻↄᴐ", "ŋ": "ηƞ", "ɩ": "ι", "ʋ": "υ",
    "ɖ": "đð", "ǧ": "ğ", "ğ": "ǧ", "ș": "ş", "ş": "ș", "ț": "ţ", "ţ": "ț", "ی": "يى", "ي": "ی",
    "ک": "ك", "ك": "ک",
    "a": "а", "c": "с", "e": "е", "i": "і", "j": "ј", "o": "оο", "p": "р", "x": "х", "y": "у",
    "а": "a", "с": "c", "е": "e", "і": "i", "ј": "j", "о": "o", "р": "p", "х": "x", "у": "y", "ә": "əǝ",
}  # fmt: skip
# Accents are typed on these for want of the accented letter, besides those above.
ACCENTED_LOOKALIKES = {"a": "α", "e": "ε", "i": "ι", "u": "υ", "n": "η"}
# By standard combining mark: those that are typed for it. Dot below, macron below, tilde.
MARK_VARIANTS = {
    "\u0323": "\u0329\u0325",
    "\u0331": "\u0332\u0320",
    "\u0303": "\u0342",
}
MODIFIER_APOSTROPHES, APOSTROPHES = "ʻʼꞌ", "ʻʼ'‘’`´ʽꞌ"
MIN_APOSTROPHE_FRACTION = 0.1
MIN_KURDISH_VOWEL_FREQUENCY = 0.005


@dataclass(frozen=True)
class ProfileDraft:
    """The alphabet and text direction inferred from a sample of `words` words."""

    letters: str
    rare_letters: str
    lookalikes: dict[str, str]
    direction: str
    words: int
    rules: list[ProfileRule] = field(default_factory=list)
    """Rules that unify the variant spellings in the sample."""
    repairs: list[Repair] = field(default_factory=DEFAULT_REPAIRS.copy)


def draft_profile(lines: Sequence[str], code: str, out: str | Path, name: str | None = None) -> ProfileDraft:
    """Draft a language's `profile.yaml` and word statistics, and return the alphabet that was found.

    Args:
        lines: Text in the language, as `read_sample` returns it.
        code: Its ISO 639-3 code and script, such as `shi_Latn`.
        out: A new or empty directory for the profile.
        name: Its name in English; by default, that of ISO 639.
    """
    out = Path(out)
    validate_language_code(code)
    if not is_missing_or_empty(out):
        raise TiwiziError(
            f"{out} is not empty: choose a new directory, or update it with `tiwizi statistics`"
        )
    draft = _infer_draft(lines, code)
    if draft.rules:
        logger.info("The text has variant spellings: check the draft's 'rules', which unify them")
    with create_directory_atomically(out) as directory:
        (directory / PROFILE_FILENAME).write_text(_render_profile(draft, code, name), encoding="utf-8")
        if draft.words >= MIN_WORDS_FOR_STATISTICS:
            learn_statistics(lines, load_profile(directory))
        else:
            outcome = (
                f"the built-in ones for {code} are used"
                if has_model(code)
                else "language identification is disabled"
            )
            logger.warning(f"Statistics need {MIN_WORDS_FOR_STATISTICS:,} words: {outcome}")
    return draft


def _infer_draft(lines: Sequence[str], code: str) -> ProfileDraft:
    """Infer the repairs and rules that `lines` need, and then the alphabet of the repaired text."""
    text = unicodedata.normalize("NFC", "\n".join(dict.fromkeys(lines)))
    lowercase = text.lower()
    rules = [*_draft_mark_rules(lowercase), *_draft_apostrophe_rules(lowercase), *_draft_heh_rules(lowercase)]
    repairs = DEFAULT_REPAIRS.copy()
    if len(regex.findall(f"{ARABIC_LETTER}{HALF_SPACE}{ARABIC_LETTER}", text)) >= MIN_SUPPORTING_WORDS:
        repairs.insert(repairs.index("invisible"), "half_spaces")
    profile = Profile(directory=Path(), code=code, name=code, letters="a", repairs=repairs, rules=rules)
    repaired = Normalizer(profile).column(pl.Series(text.split("\n"))).str.join("\n").item()
    return replace(_infer_alphabet(repaired, code), rules=rules, repairs=repairs)


def _draft_mark_rules(text: str) -> Iterator[ProfileRule]:
    """Fold each of `MARK_VARIANTS` that turns words of `text` into others of its words."""
    words = set(regex.findall(r"[\p{L}\p{M}]+", unicodedata.normalize("NFD", text)))
    for mark, variants in MARK_VARIANTS.items():
        for variant in variants:
            matches = [word for word in words if variant in word and word.replace(variant, mark) in words]
            # A precomposed letter, such as ḁ, is not what a missing key produces.
            if len(matches) >= MIN_SUPPORTING_WORDS and variant in text:
                pattern = rf"\u{ord(variant):04x}"
                yield ProfileRule(find=pattern, when=pattern, replace=rf"\u{ord(mark):04x}")


def _draft_apostrophe_rules(text: str) -> Iterator[ProfileRule]:
    """Unify the apostrophes after each letter: to a modifier letter if `text` has one, or the commonest.

    A language may have two, as Uzbek has ʻ after o and g and ʼ after other letters.
    """
    remaining = regex.findall(rf"([^\P{{L}}\p{{Lm}}])([{APOSTROPHES}])(?=\p{{L}})", text)
    while remaining:
        counts = Counter(apostrophe for _, apostrophe in remaining)
        target = max(
            counts,
            key=lambda item: (
                item in MODIFIER_APOSTROPHES and counts[item] >= MIN_SUPPORTING_WORDS,
                counts[item],
            ),
        )
        totals = Counter(letter for letter, _ in remaining)
        target_counts = Counter(letter for letter, apostrophe in remaining if apostrophe == target)
        letters = {
            letter
            for letter, count in target_counts.items()
            if count >= MIN_APOSTROPHE_FRACTION * totals[letter]
        }
        letters = letters or set(target_counts)
        if any(letter in letters and apostrophe != target for letter, apostrophe in remaining):
            variant = f"[{APOSTROPHES.replace(target, '')}]"
            # At the end of a word it may close a quotation.
            find = (
                rf"(?<=(?i:[{''.join(sorted(letters))}])){variant}"
                rf"(?:(?=\p{{L}})|(?<!(?<!\p{{L}})['‘’`].{{1,200}}))"
            )
            yield ProfileRule(find=find, when=variant, replace=target)
        remaining = [(letter, apostrophe) for letter, apostrophe in remaining if letter not in letters]


def _draft_heh_rules(text: str) -> Iterator[ProfileRule]:
    """In Kurdish spelling, fold the vowel ە as older keyboards type it, and the two forms of the letter h."""
    if text.count("ۆ") + text.count("ێ") < MIN_KURDISH_VOWEL_FREQUENCY * len(text):
        return
    yield ProfileRule(find=r"ه\u200c+", when=r"ه\u200c", replace="ە")
    words = set(regex.findall(r"\p{L}+", regex.sub(r"ه\u200c", "ە", text)))
    matches = [word for word in words if word.endswith("ه") and word[:-1] + "ە" in words]
    if len(matches) >= MIN_SUPPORTING_WORDS:
        # After a vowel, a final ه is the consonant.
        yield ProfileRule(find=r"(?<=\p{L})(?<![اۆێە])ه\b", when=r"\p{L}ه\b", replace="ە")
    if "ھ" in text and regex.search(r"ه\p{L}", text):
        if text.count("ھ") > len(regex.findall(r"ه\p{L}", text)):
            yield ProfileRule(find=r"ه(?=\p{L})", when=r"ه\p{L}", replace="ھ")
        else:
            yield ProfileRule(find=r"ھ(?=\p{L})", when=r"ھ\p{L}", replace="ه")


def _infer_alphabet(text: str, code: str) -> ProfileDraft:
    in_script = regex.compile(get_script_pattern(code))
    # A word mostly in another script is a quotation; a foreign letter in a native word may be a look-alike.
    words = {
        word: count
        for word, count in Counter(regex.findall(r"[\p{L}\p{M}]+", text.lower())).items()
        if len(in_script.findall(word)) * 2 >= len(word)
    }
    total = sum(words.values())
    if total < MIN_WORDS:
        raise TiwiziError(f"the text has {total} words in the script {code[-4:]}: give {MIN_WORDS} or more")
    counts: Counter[str] = Counter()
    for word, count in words.items():
        for letter in word:
            counts[letter] += count
    native = {letter for letter in counts if in_script.match(letter) or regex.match(r"[\p{M}\p{Lm}]", letter)}
    lookalikes = _find_known_lookalikes(counts, native, text.lower())
    lookalikes |= _infer_lookalikes(words, counts.keys() - native - set(lookalikes), native - set(lookalikes))
    for lookalike, letter in lookalikes.items():
        counts.update(dict.fromkeys(letter, counts.pop(lookalike)))
    native = (native - set(lookalikes)).union(*lookalikes.values())
    common = {letter for letter in native if counts[letter] >= MIN_LETTER_FREQUENCY * counts.total()}
    right_to_left = unicodedata.bidirectional(counts.most_common(1)[0][0]) in ("R", "AL")
    cased_lookalikes = {
        lookalike.upper(): letter.upper() for lookalike, letter in lookalikes.items()
    } | lookalikes
    observed_lookalikes = {
        lookalike: letter for lookalike, letter in cased_lookalikes.items() if lookalike in text
    }
    return ProfileDraft(
        _sort_letters(common),
        _sort_letters(native - common),
        observed_lookalikes,
        "rtl" if right_to_left else "ltr",
        total,
    )


def _find_known_lookalikes(counts: Counter[str], native: set[str], text: str) -> dict[str, str]:
    """Return the `KNOWN_LOOKALIKES` in `text` that are not `native`, or are rarer variants of a letter."""

    def is_distinct_letter(lookalike: str, letter: str) -> bool:
        # One writer has one keyboard, but Pashto has both ی and ي in most sentences.
        cooccurrences = [letter in line for line in text.split("\n") if lookalike in line]
        return counts[lookalike] > MIN_DISTINCT_LETTER_RATIO * counts[letter] and 2 * sum(
            cooccurrences
        ) > len(cooccurrences)

    return {
        lookalike: letter
        for letter, candidates in KNOWN_LOOKALIKES.items()
        for lookalike in candidates
        if letter in native
        and lookalike in counts
        and (
            lookalike not in native
            or (counts[lookalike] < counts[letter] and not is_distinct_letter(lookalike, letter))
        )
    }


def _infer_lookalikes(words: Collection[str], foreign_letters: set[str], native: set[str]) -> dict[str, str]:
    """Map each of `foreign_letters` to the `native` letter that turns its words into others of `words`."""
    lookalikes, mixed = {}, [word for word in words if len(word) > 2 and not foreign_letters.isdisjoint(word)]
    for foreign_letter in sorted(foreign_letters):
        affected_words = [word for word in mixed if foreign_letter in word]
        decomposed = unicodedata.normalize("NFD", foreign_letter)
        base, marks = decomposed[0], decomposed[1:]
        # A look-alike keeps its accents: ὸ is ò, although its words may also exist with o.
        candidates = {
            letter: unicodedata.normalize("NFC", letter + marks)
            for letter in sorted(native)
            if not marks or (letter.isalpha() and unicodedata.is_normalized("NFD", letter))
        }
        similar = {
            letter: accented
            for letter, accented in candidates.items()
            if marks and base in KNOWN_LOOKALIKES.get(letter, "") + ACCENTED_LOOKALIKES.get(letter, "")
        }
        match_counts = Counter(
            {
                letter: sum(word.replace(foreign_letter, letter) in words for word in affected_words)
                for letter in (similar or candidates).values()
            }
        )
        (letter, best_count), *others = match_counts.most_common(2)
        is_proven = best_count >= MIN_SUPPORTING_WORDS and all(
            best_count > 1.5 * count for _, count in others
        )
        if is_proven or (similar and affected_words and all(best_count > count for _, count in others)):
            lookalikes[foreign_letter] = letter
    return lookalikes


def _sort_letters(letters: set[str]) -> str:
    return "".join(sorted(letters, key=lambda letter: unicodedata.normalize("NFD", letter)))


def _render_profile(draft: ProfileDraft, code: str, name: str | None) -> str:
    def format_entry(comment: str, **keys: object) -> str:
        return f"# {comment}\n{yaml.safe_dump(keys, allow_unicode=True, sort_keys=False, width=1000)}"

    language = Lang(code[:3]) if is_language(code[:3], "pt3") else None
    names = {
        "name": name or (language.name.partition(" (")[0] if language else code),
        "aliases": [language.pt1] if language and language.pt1 else [],
    }
    is_latin = code.endswith("_Latn")
    special = [letter for letter in draft.letters if is_latin and letter.isalpha() and not letter.isascii()]
    return "\n".join(
        [
            format_entry("A draft: check each line.", code=code, **names, direction=draft.direction),
            format_entry(
                f"Rare letters, possibly foreign: {' '.join(draft.rare_letters) or 'none'}",
                letters=" ".join(draft.letters),
            ),
            format_entry("The letters that common keyboards lack.", special_letters=" ".join(special)),
            format_entry(
                "Suspected look-alikes. Delete any that is a letter of its own.", lookalikes=draft.lookalikes
            ),
            format_entry("The common repairs that apply.", repairs=draft.repairs),
            format_entry(
                "Variant spellings in the sample. Delete any rule that merges two letters.",
                rules=[rule.model_dump(exclude_none=True) for rule in draft.rules],
            ),
            format_entry("How each special letter is typed in chat, if people respell it.", chat_spelling={}),
            format_entry("Shown on the chat page.", example_prompts=[]),
        ]
    )
