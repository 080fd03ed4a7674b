"""Text normalization and chat respelling, compiled from a profile into rules for `tiwizi.rules`."""

import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import regex

from tiwizi.errors import TiwiziError
from tiwizi.profiles import (
    URLS_AND_CODE_PATTERN,
    Profile,
    ProfileRule,
    Repair,
    get_script_pattern,
    load_profile,
)
from tiwizi.rules import Rewriter, Rule

if TYPE_CHECKING:
    import polars as pl

# Bounds how far a rule looks around a letter, so that a line with no spaces costs linear time.
_WORD_QUANTIFIER = "{0,40}"
_INVISIBLE = (
    r"[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
)
_MAY_COMPOSE = r"[^\x00-\u02ff\u1e00-\u1eff\u2010-\u2027]"
_NONSTANDARD_SPACES = r"\t\xa0\u1680\u2000-\u200a\u202f\u205f\u3000"

HALF_SPACE = "\u200c"
# Word's optional hyphen as it is saved, exported and pasted; zero-width, thin and direction characters.
HALF_SPACE_SUBSTITUTES = r"[\xad\x1f¬\u200b\u2009\u200a\u202f\u200e\u200f]"
ARABIC_LETTER = r"(?:(?=\p{L})\p{Arabic})"
# Not the honorific ligatures, such as U+FDFA, which stand for a phrase.
_PRESENTATION_FORM = r"[\ufb50-\ufd3d\ufdf2\ufdfc\ufe70-\ufefc]"


def _make_replacement_rule(find: str, replace: str) -> ProfileRule:
    return ProfileRule(find=find, when=find, replace=replace)


def _build_presentation_form_rules() -> list[ProfileRule]:
    """Replace Arabic presentation forms by letters. Where their shapes showed a break, put a half-space."""
    forms = regex.findall(_PRESENTATION_FORM, "".join(map(chr, range(0xFB50, 0xFEFD))))
    plain = {form: unicodedata.normalize("NFKC", form) for form in forms}
    # A vowel mark decomposes to a space or a tatweel before the mark.
    table = {form: letters.lstrip(" ـ") for form, letters in plain.items()}

    def select_forms(shape: str, letters: str = r"\p{L}+") -> str:
        return _make_character_class(
            "".join(
                form
                for form in forms
                if regex.match(f"<(?:{shape})>", unicodedata.decomposition(form))
                and regex.fullmatch(letters, table[form])
            )
        )

    joining = r"\p{L}*\p{Joining_Type=D}"
    breaks = (
        rf"(?<={select_forms('final', joining)}\p{{M}}*)(?={ARABIC_LETTER})"
        rf"(?!{select_forms('medial|final')}|[ءﺀ])"
        rf"|(?<={select_forms('isolated', joining)}\p{{M}}*)(?={select_forms('initial|isolated')})(?!ﺀ)"
        # Many fonts map the isolated shape to the letter itself. Only heh has an initial shape in all fonts.
        r"|(?<=\p{Joining_Type=D})(?<![\ufb50-\ufefc])(?=\ufeeb)"
    )
    return [
        ProfileRule(find=breaks, when=_PRESENTATION_FORM, replace=HALF_SPACE),
        ProfileRule(find=_PRESENTATION_FORM, when=_PRESENTATION_FORM, table=table),
    ]


def _build_common_rules(profile: Profile) -> dict[Repair, list[ProfileRule]]:
    return {
        "line_ends": [
            _make_replacement_rule(r"\r\n?", "\n"),
            _make_replacement_rule(r"[\x0b\x0c\x85\u2028\u2029]", " "),
        ],
        "half_spaces": [
            ProfileRule(
                find=rf"(?<=[\p{{L}}\p{{M}}]){HALF_SPACE_SUBSTITUTES}++(?=\u200c*{ARABIC_LETTER})",
                when=HALF_SPACE_SUBSTITUTES,
                replace=HALF_SPACE,
            ),
            ProfileRule(find=rf"(?<={ARABIC_LETTER}[\p{{M}}\u200c]?)¬+(?![\p{{L}}(])", when="¬", replace=""),
        ],
        "presentation_forms": _build_presentation_form_rules() if profile.code.endswith("_Arab") else [],
        "invisible": [
            _make_replacement_rule(_INVISIBLE, ""),
            # Joiners are spelling in Persian and join emoji; next to a Latin letter they are noise.
            ProfileRule(
                find=r"(?<=\p{Latin})[\u200c\u200d]+|(?<![\u200c\u200d])[\u200c\u200d]+(?=\p{Latin})",
                when=r"[\u200c\u200d]",
                replace="",
            ),
        ],
        "ligatures": [ProfileRule(find=r"[\ufb00-\ufb06]", when=r"[\ufb00-\ufb06]", form="NFKC")],
        "nfc": [ProfileRule(find=rf"[\s\S]?{_MAY_COMPOSE}+", when=_MAY_COMPOSE, form="NFC")],
        "hyphens": [_make_replacement_rule(r"[\u2010\u2011\ufe63\uff0d]", "-")],
        "spaces": [
            _make_replacement_rule(rf"[ {_NONSTANDARD_SPACES}]{{2,}}|[{_NONSTANDARD_SPACES}]", " "),
            _make_replacement_rule(r"(?m:^ | $)", ""),
        ],
    }


def _make_character_class(characters: str) -> str:
    return "[" + regex.sub(r"[\\\]\[^&~-]", r"\\\g<0>", characters) + "]"


def _build_lookalike_rules(profile: Profile) -> list[ProfileRule]:
    """Replace each look-alike of `profile` in words that have a native letter and none of another script."""
    if not profile.lookalikes:
        return []
    lookalike = _make_character_class("".join(profile.lookalikes))
    letter = _make_character_class(profile.letters + profile.letters.upper())
    script = get_script_pattern(profile.code)
    rest = rf"(?:{script}|\p{{M}}|\p{{Lm}}|{lookalike}){_WORD_QUANTIFIER}"
    foreign = rf"(?:(?!{script}|\p{{Lm}}|{lookalike})\p{{L}})"
    find = rf"{lookalike}(?<!{foreign}{rest})(?!{rest}{foreign})(?:(?<={letter}{rest})|(?={rest}{letter}))"
    return [ProfileRule(find=find, when=lookalike, table=profile.lookalikes)]


def _build_clitic_rules(profile: Profile) -> list[ProfileRule]:
    """Repair a clitic's hyphen that was typed as a dash, or with a space on one side."""
    before, after = profile.clitics.before, profile.clitics.after
    if not before and not after:
        return []

    def make_alternation(clitics: list[str]) -> str:
        return "(?:" + ("|".join(map(regex.escape, clitics)) or "(*FAIL)") + ")"

    # After a space, a dash may open a line of speech, whose first word may be spelled like a short clitic.
    unambiguous_clitics = [clitic for clitic in after if len(clitic) > 2]
    find = (
        rf"(?<=\p{{L}})(?:[–−]|- )(?={make_alternation(after)}(?![\w'’]))"
        rf"|(?<=\p{{Ll}}) -(?={make_alternation(unambiguous_clitics)}(?![\w'’]))"
        rf"|(?:[–−]|- )(?<=\p{{L}} {make_alternation(before)}(?:[–−]|- ))(?=\p{{Ll}})"
    )
    return [ProfileRule(find=find, when=r"\p{L}(?:[–−]|- | -)\p{Ll}", replace="-")]


def _serialize_rule(rule: ProfileRule, protect: str | None) -> Rule:
    """Return `rule` as a mapping whose pattern skips the spans that match `protect` or `rule.unless`."""
    data = rule.model_dump(exclude_none=True, exclude={"unless"})
    skipped = [f"(?:{span})(*SKIP)(*FAIL)" for span in (protect, rule.unless) if span]
    if skipped:
        # A branch reset keeps the numbers of the rule's own groups.
        data["find"] = f"(?|{'|'.join(skipped)}|(?:{rule.find}))"
    return data


class Normalizer(Rewriter):
    """Repairs text and never rejects it. Call it on a string, or use `column` on a polars Series.

    Args:
        profile: The language, whose repairs and rules are applied.
    """

    def __init__(self, profile: Profile) -> None:
        common = _build_common_rules(profile)
        rules = [
            *(rule for name in profile.repairs for rule in common[name]),
            *_build_lookalike_rules(profile),
            *profile.rules,
            *_build_clitic_rules(profile),
        ]
        super().__init__([_serialize_rule(rule, profile.protect) for rule in rules])


class ChatRespeller(Rewriter):
    """Converts standard spelling to chat spelling. Text that is already in chat spelling is unchanged.

    Args:
        profile: The language, whose `chat_spelling` is applied.
    """

    def __init__(self, profile: Profile) -> None:
        lowercase_table = profile.chat_spelling
        table = lowercase_table | {
            letter.upper(): spelling.capitalize() for letter, spelling in lowercase_table.items()
        }
        # `c` is typed `ch`, so a `ch` that is already there must not grow.
        table |= {spelling: spelling for letter, spelling in table.items() if spelling.startswith(letter)}
        self._table = dict(sorted(table.items(), key=lambda entry: -len(entry[0])))
        letters = ProfileRule(find="|".join(map(regex.escape, self._table)), table=self._table)
        hyphens = ProfileRule(find=r"(?<=\p{L})-(?=\p{L})", replace="")
        super().__init__(
            [_serialize_rule(rule, URLS_AND_CODE_PATTERN) for rule in (hyphens, letters) if table]
        )

    def column(self, texts: "pl.Series") -> "pl.Series":
        # Nearly every row changes, so this stays inside polars. Matches cannot overlap, hence two passes.
        if not self._table:
            return texts
        protected_indexes = texts.str.contains(r"://|www\.|@|```").arg_true()
        protected_rows = [self(text) for text in texts.gather(protected_indexes)]
        for _ in range(2):
            texts = texts.str.replace_all(r"(\p{L})-(\p{L})", "${1}${2}")
        texts = texts.str.replace_many(list(self._table), list(self._table.values()), leftmost=True)
        return texts.scatter(protected_indexes, protected_rows) if protected_rows else texts


def normalize_lines(
    lines: Iterable[str], language: str | Path, *, chat: bool = False, cells: bool = False
) -> Iterator[str]:
    """Yield each line normalized, with its line ending if it had one.

    Args:
        lines: The text to repair.
        language: A language's alias or code, or the directory of its profile.
        chat: Whether to respell the result as people type it in chat.
        cells: Whether tabs separate a table's columns, and so are kept.
    """
    profile = load_profile(language)
    if chat and not profile.chat_spelling:
        raise TiwiziError(f"the profile of {profile.name} has no 'chat_spelling'")
    normalizer, respeller = Normalizer(profile), ChatRespeller(profile)
    repair = (lambda line: respeller(normalizer(line))) if chat else normalizer
    if cells:
        return ("\t".join(map(repair, line.split("\t"))) for line in lines)
    return (line if is_code else repair(line) for line, is_code in _mark_code_fences(lines, profile.protect))


def _mark_code_fences(lines: Iterable[str], protect: str | None) -> Iterator[tuple[str, bool]]:
    """Yield each of `lines`, and whether it is in a multi-line code fence that matches `protect`."""
    fence: list[str] = []
    for line in lines:
        is_delimiter = line.count("```") == 1 and line.lstrip().startswith("```")
        if not fence and not is_delimiter:
            yield line, False
            continue
        fence.append(line)
        if is_delimiter and len(fence) > 1:
            is_code = bool(protect and regex.fullmatch(protect, "".join(fence).strip()))
            yield from ((fenced_line, is_code) for fenced_line in fence)
            fence = []
    yield from ((line, False) for line in fence)
