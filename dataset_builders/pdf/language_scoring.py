"""Scores deciphered tokens in the book's language and in the foreign languages that it quotes."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tiwizi.charmodel.model import CharModel, has_model, load_model, score_with_models
from tiwizi.dataset_builders.pdf.datatypes import PREPOSED_MARK, SUPERSCRIPT_DELIMITER
from tiwizi.dataset_builders.pdf.keys import load_known_fonts
from tiwizi.profiles import Profile

Scores = NDArray[np.float64]

# Position markers prefix a token, since its position predicts its capitalization.
SENTENCE_START, LINE_START = "\x02", "\x03"
OPENERS, CLOSERS, JOINERS = '(«“„["', '.,;:!?…)»”]"°', "-'’/"
PUNCTUATION = OPENERS + CLOSERS + JOINERS + "–—‘•*" + SUPERSCRIPT_DELIMITER

# Costs are negative log-probabilities in nats. By position marker: (lowercase, capitalized).
CASE_COSTS = {"": (0.0, 1.8), SENTENCE_START: (2.2, 0.0), LINE_START: (0.5, 0.7)}
ALL_CAPITALS_COST, MIXED_CASE_COST = 4.0, 10.0
PUNCTUATION_COST, RARE_SYMBOL_COST, MISPLACED_SYMBOL_COST = 3.0, 9.0, 6.0
RESPELLING_COST, ROMAN_NUMERAL_COST = 3.0, 3.0
MAX_WORD_LENGTH = 16
"""A longer token is more likely to be several words without spaces."""
MAX_FOREIGN_LOG_ODDS = 4.0
ACCENT_COST, RARE_ACCENT_COST = 2.5, 7.0
"""For an accent in a borrowed name. It is rare if no foreign language has it."""

_find_words_and_symbols = re.compile(r"([^\W\d_²³¹¼½¾]+)|(.)", re.DOTALL).findall
_is_roman_numeral = re.compile(r"(?=..|V)X{0,3}(IX|IV|V?I{0,3})").fullmatch
_substitute_preposed_marks = re.compile(f"((?:{PREPOSED_MARK}[\u0300-\u036f])+)(.?)").sub


find_words = re.compile(rf"[^\s\d{re.escape(PUNCTUATION)}]+").findall
"""Unlike the language's own word pattern, it keeps a keystroke inside its word, as in `ne$`."""


def compose_marks(text: str) -> str:
    """Return `text` in NFC, with each preposed mark moved after its letter."""
    if PREPOSED_MARK in text:
        # A mark that is typed twice is drawn once.
        text = _substitute_preposed_marks(
            lambda match: match[2] + "".join(dict.fromkeys(match[1][1::2])), text
        )
    return unicodedata.normalize("NFC", text)


class LanguageScorer:
    """Gives tokens log-probabilities. It caches every score, so create one per book."""

    def __init__(self, profile: Profile, word_lists: Sequence[Path] = ()) -> None:
        known = load_known_fonts(profile)
        self.model = load_model(profile, word_lists)
        self.foreign_codes = [code for code in known.quoted_languages if has_model(code)]
        self.foreign_models = [load_model(code) for code in self.foreign_codes]
        self._foreign_words = {word for model in self.foreign_models for word in model.counts}
        self._letters = set(profile.letters + known.older_letters)
        self._accents = {letter for model in self.foreign_models for letter in model.letters}
        self._lookalikes = str.maketrans(profile.lookalikes)
        variant_count = max(map(len, known.also_spelt.values()), default=0)
        self._respellings = [
            {ord(letter): others[variant_index % len(others)] for letter, others in known.also_spelt.items()}
            for variant_index in range(variant_count)
        ]
        self._canonical_letters = {
            letter: others[0]
            for letter, others in known.also_spelt.items()
            if letter in profile.special_letters
        }
        self._variable_letters = set(known.also_spelt)
        self._parsed: dict[str, tuple[list[str], float]] = {}
        self._native_scores: dict[str, float] = {}
        self._foreign_scores: dict[str, float] = {}

    def score_native(self, tokens: Sequence[str]) -> Scores:
        """Return the log-probability of each of `tokens` in the book's language."""
        parsed, new_words = self._parse_tokens(tokens, self._native_scores)
        self._score_words(
            self._native_scores, [self.model], new_words, [self._list_respellings(word) for word in new_words]
        )
        return _sum_scores(parsed, self._native_scores)

    def score_foreign(self, tokens: Sequence[str]) -> Scores:
        """Return the best log-probability of each of `tokens` in the quoted foreign languages."""
        parsed, new_words = self._parse_tokens(tokens, self._foreign_scores)
        self._score_words(
            self._foreign_scores,
            self.foreign_models or [self.model],
            new_words,
            [self._strip_accents(word) for word in new_words],
        )
        return _sum_scores(parsed, self._foreign_scores)

    def compute_foreign_log_odds(self, tokens: Sequence[str]) -> Scores:
        """Return the log-odds that each of `tokens` is foreign, clipped so that no one word dominates."""
        log_odds = np.full(len(tokens), -MAX_FOREIGN_LOG_ODDS)
        ambiguous_indexes = [index for index, token in enumerate(tokens) if not self.is_only_native(token)]
        ambiguous_tokens = [tokens[index] for index in ambiguous_indexes]
        log_odds[ambiguous_indexes] = (
            self.score_foreign(ambiguous_tokens) - self.score_native(ambiguous_tokens)
        ).clip(-MAX_FOREIGN_LOG_ODDS, MAX_FOREIGN_LOG_ODDS)
        return log_odds

    def is_only_native(self, token: str) -> bool:
        """Return whether `token` is in the native lexicon alone: a fast path that avoids most scoring."""
        word = token.lstrip(SENTENCE_START + LINE_START).lower()
        return len(word) > 3 and self.model.counts.get(word, 0) > 1 and word not in self._foreign_words

    def is_foreign(self, token: str) -> bool:
        """Return whether `token` is in a foreign lexicon and has more than two letters."""
        word = token.lstrip(SENTENCE_START + LINE_START).lower()
        return len(word) > 2 and word in self._foreign_words

    def score_borrowed(self, tokens: Sequence[str]) -> Scores:
        """Return the log-probability of each of `tokens` as a name or a loanword in native text."""
        forms = [(self._strip_accents(token) or [(token, 0.0)])[0] for token in tokens]
        scores: Scores = self.score_native([form for form, _ in forms]) - [cost for _, cost in forms]
        return scores

    def get_canonical_letter(self, plaintext: str) -> str:
        """Return one representative for letters that writers interchange, such as ṛ and r."""
        canonical = self._canonical_letters.get(plaintext.lower(), plaintext)
        return canonical.upper() if plaintext.isupper() else canonical

    def split_token(self, token: str) -> list[str]:
        """Return the lowercase words of `token`."""
        return (self._parsed.get(token) or self._parse_token(token))[0]

    def is_native(self, word: str) -> bool:
        counts = self.model.counts
        return word in counts or any(other in counts for other, _ in self._list_respellings(word))

    def is_in_alphabet(self, phrase: str) -> bool:
        """Return whether `phrase` is words of the language's letters, with no capital inside a word."""
        words = re.split("[ '’-]", phrase)
        return all(
            word
            and self._letters.issuperset(word.lower())
            and (word.isupper() or word[1:] == word[1:].lower())
            for word in words
        )

    def has_foreign_letters_only(self, phrase: str) -> bool:
        """Return whether `phrase` lacks the letters that only the book's language has."""
        return (self._letters - self._accents).isdisjoint(phrase.lower())

    def is_known(self, word: str) -> bool:
        return word in self._foreign_words or self.is_native(word)

    def is_well_formed(self, token: str) -> bool:
        """Return whether `token` has only known words, with plausible capitalization and punctuation."""
        words, cost = self._parsed.get(token) or self._parse_token(token)
        return cost < RARE_SYMBOL_COST and all(map(self.is_known, words))

    def _parse_tokens(
        self, tokens: Sequence[str], score_cache: dict[str, float]
    ) -> tuple[list[tuple[list[str], float]], list[str]]:
        """Return the parse of each of `tokens`, and the distinct words that `score_cache` lacks."""
        parsed = [self._parsed.get(token) or self._parse_token(token) for token in tokens]
        return parsed, list({word: None for words, _ in parsed for word in words if word not in score_cache})

    def _parse_token(self, token: str) -> tuple[list[str], float]:
        """Return the lowercase words of `token`, and the cost of its capitalization and symbols."""
        marker = token[:1] if token[:1] in CASE_COSTS else ""
        text = token[len(marker) :]
        if not text.isascii():
            text = compose_marks(text.translate(self._lookalikes))
        if _is_roman_numeral(text):
            result: tuple[list[str], float] = [], ROMAN_NUMERAL_COST
        elif text.isalpha():
            result = [text.lower()], _get_case_cost(text, marker)
        else:
            pieces = [("", ""), *_find_words_and_symbols(text), ("", "")]
            cost = 0.0
            for (before, _), (word, symbol), (after, _) in zip(pieces, pieces[1:], pieces[2:], strict=False):
                cost += (
                    _get_case_cost(word, marker)
                    if word
                    else _get_symbol_cost(symbol, bool(before), bool(after))
                )
                marker = "" if word else marker
            result = [word.lower() for word, _ in pieces if word], cost
        self._parsed[token] = result
        return result

    def _list_respellings(self, word: str) -> list[tuple[str, float]]:
        if self._variable_letters.isdisjoint(word):
            return []
        return [
            (word.translate(table), RESPELLING_COST * rank) for rank, table in enumerate(self._respellings, 1)
        ]

    def _strip_accents(self, text: str) -> list[tuple[str, float]]:
        """Return `[(text without foreign accents, cost)]`, or [] if `text` has none."""
        if text.isascii():
            return []
        base_letters = [
            letter if letter.lower() in self._letters else unicodedata.normalize("NFD", letter)[0]
            for letter in text
        ]
        cost = sum(
            ACCENT_COST if letter in self._accents else RARE_ACCENT_COST
            for letter, base in zip(text, base_letters, strict=True)
            if letter != base
        )
        return [("".join(base_letters), cost)] if cost else []

    @staticmethod
    def _score_words(
        score_cache: dict[str, float],
        models: list[CharModel],
        words: list[str],
        variants_by_word: list[list[tuple[str, float]]],
    ) -> None:
        """Store in `score_cache` the best score in `models` of each of `words` or its variants."""
        if not words:
            return
        forms = words + [form for variants in variants_by_word for form, _ in variants]
        scores = dict(zip(forms, np.max(score_with_models(forms, models), axis=0).tolist(), strict=True))
        for word, variants in zip(words, variants_by_word, strict=True):
            score_cache[word] = (
                max(scores[word], *(scores[form] - cost for form, cost in variants))
                if variants
                else scores[word]
            )


def _sum_scores(parsed: list[tuple[list[str], float]], score_cache: dict[str, float]) -> Scores:
    return np.array([sum(map(score_cache.__getitem__, words)) - cost for words, cost in parsed], np.float64)


def _get_case_cost(word: str, marker: str) -> float:
    if word == word.lower():
        return CASE_COSTS[marker][0]
    if word[1:] == word[1:].lower():
        return CASE_COSTS[marker][1]
    return ALL_CAPITALS_COST if word.isupper() else MIXED_CASE_COST


def _get_symbol_cost(symbol: str, after_letter: bool, before_letter: bool) -> float:
    if symbol not in PUNCTUATION and not symbol.isdecimal():
        return RARE_SYMBOL_COST + MISPLACED_SYMBOL_COST * (after_letter or before_letter)
    is_misplaced = (after_letter and symbol not in CLOSERS + JOINERS) or (
        before_letter and symbol not in OPENERS + JOINERS
    )
    return PUNCTUATION_COST + MISPLACED_SYMBOL_COST * is_misplaced
