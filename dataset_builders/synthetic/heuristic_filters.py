"""Heuristic filters: normalize the text, then reject degenerate rows and those in another language."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from copy import copy
from typing import NamedTuple

import polars as pl
import regex

from tiwizi.charmodel.identify import CHAT_SUFFIX, UNDETERMINED, load_candidate_models, load_identifier
from tiwizi.dataset_builders.synthetic.prompts import Prompts
from tiwizi.dataset_builders.synthetic.recipes import FilterRecipe
from tiwizi.dataset_builders.synthetic.rows import Row, select_kept
from tiwizi.errors import TiwiziError
from tiwizi.normalize import Normalizer
from tiwizi.pii_redaction import CODE_PATTERN
from tiwizi.profiles import Profile

MAX_CHARACTERS = 50_000
MAX_COMPARISON_WORDS = 30
MIN_WORDS_TO_IDENTIFY = 4
MIN_WORDS_IN_FOREIGN_ANSWER = 6
"""Fewer uncapitalized words may be names, units or a command."""
MIN_CODE_SYMBOLS_PER_WORD = 0.25
MIN_CODE_LINE_FRACTION = 0.7
MISSPELT_STYLE = "misspelt"
_NOT_PROSE = regex.compile(rf"{CODE_PATTERN}|https?://\S+|\$\$[^$]+\$\$|(?s:<think>.*?(?:</think>|\Z))")
_CODE_SYMBOL = regex.compile(r"[{}\[\]=_<>\\]|(?<=\w)\(|\":|;(?=\n|\Z)")
_QUOTATION = r"""«[^«»]{1,2000}+»|“[^“”]{1,2000}+”|"[^"\n]{1,2000}+"|(?<!\w)['‘][^'‘’\n]{1,80}+['’](?!\w)"""
_SUPPLIED_TEXT = regex.compile(r"(?s)(?::\s|\n).*")
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}\u200c]*")
_CONTENT = regex.compile(r"[\p{L}\p{N}\p{So}\p{Sm}]")
_TEMPLATE_TOKEN = regex.compile(r"<\|\w+\|>|</?think>|\[/?INST\]|<(?:start|end)_of_turn>")
_REPEATED_SYLLABLE = regex.compile(r"(\p{L}.{0,11}?)\1{11}", regex.DOTALL)
# Models sometimes emit a token from one of these scripts inside a word.
_FOREIGN_SCRIPT = r"[\p{Han}\p{Hangul}\p{Hiragana}\p{Katakana}\p{Thai}\p{Cyrillic}]"


def _extract_prose(text: str) -> str:
    """Return `text` without code, URLs and reasoning. Unfenced code or JSON has no prose."""
    prose = _NOT_PROSE.sub(" ", text)
    if len(_CODE_SYMBOL.findall(prose)) > MIN_CODE_SYMBOLS_PER_WORD * len(prose.split()):
        return ""
    lines = [line for line in prose.split("\n") if line.strip()]
    code_line_count = sum(line.startswith(("  ", "\t")) or bool(_CODE_SYMBOL.search(line)) for line in lines)
    return "" if code_line_count > max(1, MIN_CODE_LINE_FRACTION * len(lines)) else prose


def get_word_ngrams(text: str, length: int) -> list[tuple[str, ...]]:
    words = text.casefold().split()
    return list(zip(*(words[start:] for start in range(length)), strict=False))


def _is_repetitive(prose: str) -> bool:
    """Tell whether `prose` repeats a syllable 12 times, or under half of its word 4-grams are distinct."""
    ngrams = get_word_ngrams(prose, 4)
    repeats_phrases = len(ngrams) >= 12 and len(set(ngrams)) < len(ngrams) / 2
    return repeats_phrases or _REPEATED_SYLLABLE.search(prose) is not None


def _is_echo(row: Row) -> bool:
    return row.output in (row.instruction, row.turns[0][0]) or bool(row.input and row.output == row.input)


def _strip_text(text: str) -> str:
    text = text.rstrip().lstrip("\r\n")
    return text if text.startswith(("    ", "\t")) else text.lstrip()  # Keep indented code.


class RowNormalizer:
    """Normalizes rows in the language of `profile`, except where the exact spelling is the content."""

    def __init__(self, profile: Profile, prompts: Prompts) -> None:
        # The `spaces` repair would remove the indentation of code and lists.
        overrides = {
            "repairs": [repair for repair in profile.repairs if repair != "spaces"],
            "protect": "|".join(filter(None, (CODE_PATTERN, profile.protect, _QUOTATION))),
        }
        self._normalizer = Normalizer(profile.model_copy(update=overrides))
        self._asks_verbatim = regex.compile(prompts.asks_verbatim, regex.I)

    def apply(self, row: Row) -> None:
        """Normalize `row` in place, and set `row.was_normalized` if that changed it."""
        row.map_texts(_strip_text)
        if any(map(self._asks_verbatim.search, (row.instruction, *(user for user, _ in row.follow_ups)))):
            return
        is_misspelt = row.labels.get("style") == MISSPELT_STYLE
        normalized = copy(row)
        normalized.map_turns(str if is_misspelt else self._normalize_prompt, self.normalize_text)
        changes = [pair for pair in zip(row.texts, normalized.texts, strict=False) if pair[0] != pair[1]]
        if changes and not any(self._merges_forms(*change) for change in changes):
            vars(row).update(vars(normalized), was_normalized=True)

    def normalize_text(self, text: str) -> str:
        return _strip_text(self._normalizer(text))

    def _normalize_prompt(self, text: str) -> str:
        """What follows a colon or a line break may be supplied text, and is unchanged."""
        supplied = _SUPPLIED_TEXT.search(text)
        end = supplied.start() if supplied else len(text)
        return _strip_text(self._normalizer(text[:end]) + text[end:])

    @staticmethod
    def _merges_forms(original: str, normalized: str) -> bool:
        """Tell whether a short text has two spellings of one word, as a comparison of them has."""
        before, after = (Counter(_WORD.findall(text)) for text in (original, normalized))
        return before.total() <= MAX_COMPARISON_WORDS and any(word in before for word in after - before)


class _Sample(NamedTuple):
    """The identified language of one text."""

    language: str
    is_allowed: bool
    word_count: int
    uncapitalized_count: int

    @property
    def is_identifiable(self) -> bool:
        return self.word_count >= MIN_WORDS_TO_IDENTIFY


type _Turn = tuple[_Sample, _Sample]


class LanguageCheck:
    """Rejects rows that are neither in the language of `profile` nor in one of `other_languages`."""

    def __init__(self, profile: Profile, prompts: Prompts, other_languages: Sequence[str] = ()) -> None:
        self._profile, self._identifier = profile, load_identifier(profile)
        self._letters = set(profile.letters)
        self._asks_translation = regex.compile(prompts.asks_translation, regex.I)
        self._allowed = {profile.code, *map(self._resolve_language, other_languages)}

    def _resolve_language(self, code: str) -> str:
        from iso639 import Lang, is_language

        labels = [label for label in load_candidate_models(self._profile) if not label.endswith(CHAT_SUFFIX)]
        prefix = Lang(code).pt3 if is_language(code) else code
        for label in [self._profile.code, *labels] if self._identifier else ():
            if prefix in (label, label.partition("_")[0]):
                return label
        known = f"it can identify {', '.join(labels)}" if self._identifier else "it has no statistics"
        raise TiwiziError(
            f"--other-languages {code}: the identifier for {self._profile.name} does not know this language "
            f"({known}); use --skip-checks wrong_language instead"
        )

    def count_in_language(self, texts: list[str]) -> int:
        """Count the `texts` that are in the language. Short ones are ignored, unless all are short."""
        samples = [sample for sample in map(self._identify(texts).__getitem__, texts) if sample.word_count]
        long_samples = [sample for sample in samples if sample.is_identifiable]
        return sum(sample.is_allowed for sample in long_samples or samples)

    def apply(self, rows: list[Row], checks: Collection[str]) -> None:
        """Reject the `rows` in another language; with `strict_language` in `checks`, also doubtful ones."""
        texts = {row: [(row.instruction or row.input, row.output), *row.follow_ups] for row in rows}
        samples = self._identify([text for row in rows for turn in texts[row] for text in turn])
        for row in rows:
            turns = [(samples[user], samples[answer]) for user, answer in texts[row]]
            is_strict = "strict_language" in checks and "strict_language" not in row.skipped_checks
            check_turns = self._find_doubtful_turn if is_strict else self._find_foreign_answer
            if foreign := self._check_whole_row(row, turns) or check_turns(row, turns):
                row.reject("wrong language", language=foreign.language)

    def _check_whole_row(self, row: Row, turns: list[_Turn]) -> _Sample | None:
        """Return the longest text of `row` if none is in an allowed language."""
        samples = [sample for turn in turns for sample in turn if sample.word_count]
        if not samples or any(
            sample.is_allowed or sample.language.endswith(CHAT_SUFFIX) for sample in samples
        ):
            return None
        longest = max(samples, key=lambda sample: sample.word_count)
        min_words = MIN_WORDS_IN_FOREIGN_ANSWER if longest.language == UNDETERMINED else MIN_WORDS_TO_IDENTIFY
        has_own_letters = self._compute_alphabet_fraction(f"{row.prompt} {row.answer}") > 0
        return longest if longest.word_count >= min_words or not has_own_letters else None

    def _names_other_language(self, row: Row) -> bool:
        # The planned task `translate` is into the language.
        return row.labels.get("task") != "translate" and bool(
            self._asks_translation.search(f"{row.system} {row.prompt}")
        )

    def _find_doubtful_turn(self, row: Row, turns: list[_Turn]) -> _Sample | None:
        """Return a generated text that is not identified as the language that its task requires."""
        for user, answer in turns:
            if row.answer_language and self._identifier:
                if answer.is_identifiable and answer.language != row.answer_language:
                    return answer
                continue
            checked = [answer] if row.labels.get("style") == MISSPELT_STYLE else [user, answer]
            foreign = [sample for sample in checked if sample.is_identifiable and not sample.is_allowed]
            if len(foreign) > (bool(row.answer_language) or self._names_other_language(row)):
                return foreign[0]
        return None

    def _find_foreign_answer(self, row: Row, turns: list[_Turn]) -> _Sample | None:
        """Return an answer in a foreign language that nothing in the prompt calls for."""
        for index, (user, answer) in enumerate(turns):
            if (
                self._is_foreign_prose(answer)
                and index not in row.masked_turns
                and self._is_monolingual(row, user)
            ):
                return None if self._names_other_language(row) else answer
        return None

    def _is_foreign_prose(self, sample: _Sample) -> bool:
        is_known_language = sample.language != UNDETERMINED and not sample.language.endswith(CHAT_SUFFIX)
        is_long = sample.uncapitalized_count >= MIN_WORDS_IN_FOREIGN_ANSWER
        return not sample.is_allowed and is_known_language and is_long

    def _is_monolingual(self, row: Row, user: _Sample) -> bool:
        """A prompt with foreign text, such as a sentence to correct, may need a foreign answer."""
        return user.is_allowed and not row.input and self._compute_alphabet_fraction(row.prompt) > 0.8

    def _identify(self, texts: list[str]) -> dict[str, _Sample]:
        prose = {text: " ".join(_extract_prose(text).split()) for text in texts}
        if self._identifier and prose:
            languages = self._identifier.identify(pl.Series(list(prose.values())))["language"].to_list()
        else:  # A language without statistics is checked by its alphabet alone.
            fractions = map(self._compute_alphabet_fraction, prose.values())
            languages = [
                self._profile.code if fraction >= 0.5 else "other alphabet" for fraction in fractions
            ]
        samples = {}
        for text, language in zip(prose, languages, strict=True):
            words = _WORD.findall(prose[text])
            uncapitalized_count = sum(not word[0].isupper() for word in words)
            samples[text] = _Sample(language, language in self._allowed, len(words), uncapitalized_count)
        return samples

    def _compute_alphabet_fraction(self, text: str) -> float:
        letters = [character for character in text.lower() if character.isalpha()]
        return sum(letter in self._letters for letter in letters) / len(letters) if letters else 1.0


class HeuristicFilters:
    """The checks of `recipe` for the language of `profile`, with the patterns of `prompts`."""

    def __init__(self, recipe: FilterRecipe, profile: Profile, prompts: Prompts) -> None:
        self._checks = recipe.checks
        self._normalizer = RowNormalizer(profile, prompts) if recipe.normalize else None
        self.language_check = LanguageCheck(profile, prompts, recipe.other_languages)
        refusal, addresses_judge = (
            regex.compile(text, regex.I) for text in (prompts.refusal, prompts.addresses_judge)
        )
        own_letter = f"[{regex.escape(profile.letters)}]"
        is_foreign = regex.match(_FOREIGN_SCRIPT, profile.letters) is None
        mixed_script = f"|{own_letter}{_FOREIGN_SCRIPT}|{_FOREIGN_SCRIPT}{own_letter}" if is_foreign else ""
        garbled = regex.compile(rf"\ufffd{mixed_script}")

        def check_answers(predicate: Callable[[str], object]) -> Callable[[Row], bool]:
            """An answer with weight 0 is meant to be faulty."""
            return lambda row: any(
                predicate(answer)
                for index, (_, answer) in enumerate(row.turns)
                if index not in row.masked_turns
            )

        is_answer_empty = check_answers(lambda answer: not _CONTENT.search(answer))
        is_answer_repetitive = check_answers(lambda answer: _is_repetitive(_NOT_PROSE.sub(" ", answer)))
        self._predicates: dict[str, Callable[[Row], bool]] = {
            "empty": lambda row: is_answer_empty(row) or not all(user for user, _ in row.turns),
            "addresses_the_judge": lambda row: any(map(addresses_judge.search, row.texts)),
            "refusal": check_answers(refusal.match),
            "echo": _is_echo,
            "repetition": lambda row: (
                is_answer_repetitive(row) or _is_repetitive(_NOT_PROSE.sub(" ", row.prompt))
            ),
            "garbled": check_answers(lambda answer: garbled.search(regex.sub(CODE_PATTERN, " ", answer))),
            "template_token": lambda row: any(
                _TEMPLATE_TOKEN.search(regex.sub(CODE_PATTERN, " ", text)) for text in row.texts
            ),
            "truncated": check_answers(lambda answer: answer.count("```") % 2),
        }

    def normalize(self, row: Row) -> None:
        if self._normalizer:
            self._normalizer.apply(row)

    def apply(self, rows: list[Row]) -> None:
        """Normalize `rows` in place, and reject those that fail a check."""
        for row in select_kept(rows):
            if "too_long" in self._checks and sum(map(len, row.texts)) > MAX_CHARACTERS:
                row.reject("too long")
                continue
            self.normalize(row)
            enabled = self._checks - row.skipped_checks
            failed = (
                name for name, predicate in self._predicates.items() if name in enabled and predicate(row)
            )
            if name := next(failed, None):
                row.reject(name.replace("_", " "))
            elif row.rejected_answer in ("", row.turns[-1][1]):
                row.reject("no distinct rejected answer")
        if "wrong_language" in self._checks:
            self.language_check.apply(select_kept(rows), self._checks)
