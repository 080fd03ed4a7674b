"""Chooses a key for each word, since one key seldom fits all the text of a font.

A foreign word or a name keeps its keystrokes. A span that was typed for one font and set in another takes
an alternate key, although the page shows the wrong letters there.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import regex
from numpy.typing import NDArray

from tiwizi.dataset_builders.pdf.bidi import flip_ligature
from tiwizi.dataset_builders.pdf.datatypes import (
    CIPHER_BASE,
    NOTDEF_GLYPH_ID,
    UNSOLVED,
    Glyph,
    build_key_table,
    get_cipher_symbol,
)
from tiwizi.dataset_builders.pdf.language_scoring import LanguageScorer, Scores, find_words
from tiwizi.dataset_builders.pdf.solver import MIN_CONFIDENCE, Solution
from tiwizi.dataset_builders.pdf.word_likelihood import LOANWORD_COST, Ciphertext, strip_position_markers

Key = dict[int, str]

MIN_RECOVERED_TYPES, RECOVERY_WINDOW = 4, 200
"""An alternate key must turn this many unknown types into known words within a window of tokens."""
# In nats:
SHAPE_MISMATCH_COST = 12.0
KEY_SWITCH_COST, ALTERNATE_WORD_COST, INDICATOR_BONUS = 7.0, 0.7, 3.0
PROPER_NAME_BONUS = 2.0
"""The log-odds added for a capitalized word inside a sentence to be foreign."""
MAX_LETTER_BOX_FRACTION = 0.15
"""A missing-glyph box is punctuation if a missing letter completes at most this fraction of its words."""
MIN_MEDIAL_CAPITAL_WORDS = 4
"""A capital inside this many known words shows that the writer typed it for the small letter."""


@dataclass
class KeyAssignment:
    keys: list[Key]
    """The solution's main key comes first."""
    key_indexes: NDArray[np.intp]
    """The index in `keys` for each token."""


@dataclass
class _AlternateKey:
    key: Key
    indicators: set[str]
    """Cipher symbols that the solver read against their bitmaps, and that this key explains."""


def assign_keys(solution: Solution, glyphs: Sequence[Glyph], scorer: LanguageScorer) -> KeyAssignment:
    """Assign each token the main key of `solution`, an alternate key, or a foreign or loanword key."""
    ciphertext, main_key = solution.ciphertext, build_key_table(solution.plaintexts)
    ambiguous = {CIPHER_BASE + index: glyphs[index] for index in sorted(ciphertext.types_by_glyph)}
    foreign_key = main_key | {
        code_point: glyph.foreign_plaintext
        for code_point, glyph in enumerate(solution.candidates, CIPHER_BASE)
        if glyph.foreign_plaintext
    }
    keystroke_key = foreign_key | {
        code_point: glyph.keystroke for code_point, glyph in ambiguous.items() if glyph.keystroke.isalpha()
    }
    loanword_key = main_key | {
        code_point: plaintext
        for code_point, plaintext in foreign_key.items()
        if plaintext.isascii() and plaintext.isalnum()
    }
    alternates = _find_alternate_keys(solution, ambiguous, main_key, scorer)
    keys = [
        main_key,
        *(alternate.key for alternate in alternates),
        foreign_key,
        loanword_key,
        foreign_key,
        keystroke_key,
    ]

    differing = {
        chr(code_point)
        for key in keys
        for code_point, plaintext in key.items()
        if plaintext != main_key[code_point]
    }
    differing.update(*(alternate.indicators for alternate in alternates))
    contested_types = [
        type_id for type_id, token in enumerate(ciphertext.types) if not differing.isdisjoint(token)
    ]
    if not alternates:
        deciphered = zip(
            contested_types,
            ciphertext.decipher_types(contested_types, main_key),
            ciphertext.decipher_types(contested_types, foreign_key),
            strict=True,
        )
        contested_types = [
            type_id
            for type_id, native_token, foreign_token in deciphered
            if ciphertext.type_foreign_probabilities[type_id] > 0.5
            or not scorer.is_only_native(native_token)
            or scorer.is_well_formed(foreign_token)
        ]
    positions = np.flatnonzero(np.isin(ciphertext.sequence, contested_types))
    rows = np.searchsorted(contested_types, ciphertext.sequence[positions])

    foreign_tokens = ciphertext.decipher_types(contested_types, foreign_key)
    name_bonus = (
        PROPER_NAME_BONUS * np.array([token[:1].isupper() for token in foreign_tokens], np.bool_)[rows]
    )
    foreign_prior = np.log(ciphertext.foreign_probabilities[positions]) + name_bonus
    native_prior = np.log1p(-ciphertext.foreign_probabilities[positions])
    loanword_tokens = ciphertext.decipher_types(contested_types, loanword_key)
    keystroke_tokens = ciphertext.decipher_types(contested_types, keystroke_key)
    # One row for each of the last four `keys`, in order.
    exception_scores = np.array(
        [
            scorer.score_foreign(foreign_tokens)[rows] + foreign_prior,
            scorer.score_native(loanword_tokens)[rows] + native_prior - LOANWORD_COST + name_bonus,
            scorer.score_borrowed(foreign_tokens)[rows] + native_prior - LOANWORD_COST + name_bonus,
            scorer.score_foreign(keystroke_tokens)[rows] + foreign_prior - SHAPE_MISMATCH_COST,
        ]
    )
    key_scores = (
        _score_keys(ciphertext, contested_types, main_key, alternates, scorer)[:, rows] + native_prior
    )
    # A lone symbol after a number is a unit.
    for column in np.flatnonzero(
        np.array([len(token) == 1 and not token.isalpha() for token in foreign_tokens], np.bool_)[rows]
    ):
        if ciphertext.segments[2 * positions[column] - 1].translate(foreign_key)[-1:].isdecimal():
            exception_scores[0, column] = 0
    path = _find_viterbi_path(np.maximum(key_scores, exception_scores.max(axis=0)))
    is_keyed = key_scores[path, np.arange(len(positions))] >= exception_scores.max(axis=0)
    key_indexes = np.zeros(len(ciphertext.sequence), np.intp)
    key_indexes[positions] = np.where(is_keyed, path, len(key_scores) + exception_scores.argmax(axis=0))
    return KeyAssignment(keys, key_indexes)


def decipher_text(solution: Solution, assignment: KeyAssignment) -> str:
    """Return the plaintext under `assignment`, with U+FFFD wherever a low-confidence mapping is used."""
    unsolved = {
        code_point: plaintext
        for code_point, (plaintext, confidence) in enumerate(
            zip(solution.plaintexts, solution.confidences, strict=True), CIPHER_BASE
        )
        if confidence < MIN_CONFIDENCE
    }
    keys = [
        key
        | {code_point: UNSOLVED for code_point, plaintext in unsolved.items() if key[code_point] == plaintext}
        for key in assignment.keys
    ]
    keys = [{code_point: flip_ligature(plaintext) for code_point, plaintext in key.items()} for key in keys]
    segments = list(solution.ciphertext.segments)
    for position in np.flatnonzero(assignment.key_indexes).tolist():
        segments[2 * position + 1] = segments[2 * position + 1].translate(
            keys[assignment.key_indexes[position]]
        )
    return strip_position_markers("".join(segments).translate(keys[0]))


def remove_separator_boxes(
    text: str, glyphs: Sequence[Glyph], plaintexts: list[str], scorer: LanguageScorer
) -> str:
    """Return the ciphertext `text` without the missing-glyph boxes that stand for punctuation.

    A font draws the same box for every character that it lacks. The box stays, unsolved, in a number, and
    where a character that the font lacks would complete a word.
    """
    key = build_key_table(plaintexts)
    for index, box in enumerate(glyphs):
        if box.glyph_id != NOTDEF_GLYPH_ID or box.bitmap or plaintexts[index] != UNSOLVED:
            continue
        symbol = get_cipher_symbol(index)
        drawn = {
            plaintext for glyph, plaintext in zip(glyphs, plaintexts, strict=True) if glyph.font == box.font
        }
        alphabet = {letter for model in (scorer.model, *scorer.foreign_models) for letter in model.letters}
        missing_letters = alphabet - drawn
        tokens = {token: token.translate(key).lower() for token in text.split() if symbol in token}
        incomplete = {
            token for token, plaintext in tokens.items() if _lacks_letter(plaintext, missing_letters, scorer)
        }
        if len(incomplete) > MAX_LETTER_BOX_FRACTION * len(tokens):
            continue
        letters = "".join(chr(code_point) for code_point, plaintext in key.items() if plaintext.isalpha())
        inner_boxes = re.compile(f"(?<=[^{symbol}]){symbol}+(?=[{letters or symbol}])")
        replacements = {
            token: inner_boxes.sub(" ", token).replace(symbol, "") for token in tokens.keys() - incomplete
        }
        text = "\n".join(
            " ".join(filter(None, (replacements.get(token, token) for token in line.split())))
            for line in text.split("\n")
        )
    return text


def _lacks_letter(token: str, missing_letters: set[str], scorer: LanguageScorer) -> bool:
    """Return whether the boxes of `token` may be a digit, a hyphen, or one of `missing_letters`."""
    if re.search(rf"\d{UNSOLVED}|{UNSOLVED}\d", token):
        return True
    words = [word for word in find_words(token) if UNSOLVED in word and word.strip(UNSOLVED)]
    return any(
        scorer.model.pairs.get(word.replace(UNSOLVED, "-"), 0) > 1
        or any(scorer.is_known(word.replace(UNSOLVED, letter)) for letter in missing_letters)
        for word in words
    )


def lower_medial_capitals(text: str, lookalikes: Mapping[str, str], scorer: LanguageScorer) -> str:
    """Replace a capital among `lookalikes` that was typed for the small letter, as Greek Σ often is for ɛ.

    A name may have a capital after a one-letter prefix, so that needs other words with the same habit.
    """
    for lookalike, capital in lookalikes.items():
        if not capital.isupper() or lookalike not in text:
            continue
        symbol = regex.escape(lookalike)
        medial = regex.compile(rf"(?<=\p{{Ll}}{symbol}?){symbol}|(?<=\p{{Lu}}){symbol}(?=\p{{Ll}})")
        lowered = {
            word: medial.sub(capital.lower(), word) for word in find_words(text) if lookalike in word[1:]
        }
        known = {
            word
            for word, form in lowered.items()
            if form != word and all(map(scorer.is_native, scorer.split_token(form)))
        }
        words = (
            lowered
            if len(known) >= MIN_MEDIAL_CAPITAL_WORDS
            else [word for word in known if word[1] != lookalike]
        )
        for word in sorted(words, key=len, reverse=True):
            text = text.replace(word, lowered[word])
    return text


def _score_keys(
    ciphertext: Ciphertext,
    type_ids: list[int],
    main_key: Key,
    alternates: list[_AlternateKey],
    scorer: LanguageScorer,
) -> Scores:
    """Return the scores of `type_ids` (columns) under `main_key` and each of `alternates` (rows)."""
    plaintexts = [
        ciphertext.decipher_types(type_ids, key)
        for key in (main_key, *(alternate.key for alternate in alternates))
    ]
    scores = np.array([scorer.score_native(words) for words in plaintexts]).reshape(len(plaintexts), -1)
    if not alternates:
        return scores
    # An out-of-vocabulary name may occur under the main key elsewhere in the book.
    book_counts: Counter[str] = Counter()
    for word, count in zip(
        ciphertext.decipher_types(range(len(ciphertext.types)), main_key),
        ciphertext.counts.tolist(),
        strict=True,
    ):
        book_counts[strip_position_markers(word)] += count
    for row, words, alternate in zip(scores[1:], plaintexts[1:], alternates, strict=True):
        other_counts = [
            book_counts[strip_position_markers(word)] * (word != main_word)
            for word, main_word in zip(words, plaintexts[0], strict=True)
        ]
        row[:] = np.log(np.exp(row.clip(min=-500)) + np.array(other_counts) / len(ciphertext.sequence) / 10)
        row += [
            INDICATOR_BONUS * (not alternate.indicators.isdisjoint(ciphertext.types[type_id]))
            - ALTERNATE_WORD_COST
            for type_id in type_ids
        ]
    return scores


def _find_alternate_keys(
    solution: Solution, ambiguous: Mapping[int, Glyph], main_key: Key, scorer: LanguageScorer
) -> list[_AlternateKey]:
    """Return the known or shape-derived keys that recover words which are unknown under `main_key`."""
    ciphertext = solution.ciphertext
    ambiguous_types = sorted(
        {type_id for type_ids in ciphertext.types_by_glyph.values() for type_id in type_ids}
    )
    unknown_types = [
        type_id
        for type_id, token in zip(
            ambiguous_types, ciphertext.decipher_types(ambiguous_types, main_key), strict=True
        )
        if len(token) > 3 and not scorer.is_well_formed(token)
    ]
    shape_key = {
        code_point: candidates.plaintexts[int(candidates.shape_scores.argmax())]
        for code_point, candidates in enumerate(solution.candidates, CIPHER_BASE)
        if code_point in ambiguous and ambiguous[code_point].shape_scores
    }
    tables = [
        {
            code_point: encoding[glyph.keystroke]
            for code_point, glyph in ambiguous.items()
            if glyph.keystroke in encoding
        }
        for encoding in solution.encodings
    ]
    alternates: list[_AlternateKey] = []
    for table in (shape_key, *tables):
        changed = {
            chr(code_point) for code_point, plaintext in table.items() if plaintext != main_key[code_point]
        }
        affected = [type_id for type_id in unknown_types if not changed.isdisjoint(ciphertext.types[type_id])]
        recovered = [
            type_id
            for type_id, token in zip(
                affected, ciphertext.decipher_types(affected, main_key | table), strict=True
            )
            if all(map(scorer.is_native, scorer.split_token(token))) and scorer.is_well_formed(token)
        ]
        keystrokes = "".join(
            {
                ambiguous[ord(glyph)].keystroke
                for type_id in recovered
                for glyph in changed.intersection(ciphertext.types[type_id])
            }
        )
        # One changed letter, or only ASCII ones, would turn some names and loanwords into words by chance.
        if len(keystrokes) > 1 and not keystrokes.isascii() and _are_clustered(ciphertext, recovered):
            indicators = {
                chr(code_point)
                for code_point, plaintext in table.items()
                if plaintext == main_key[code_point] != shape_key.get(code_point, plaintext)
            }
            alternates.append(_AlternateKey(main_key | table, indicators))
    return alternates


def _are_clustered(ciphertext: Ciphertext, type_ids: list[int]) -> bool:
    """Return whether `MIN_RECOVERED_TYPES` of `type_ids` occur within one `RECOVERY_WINDOW`."""
    positions = np.flatnonzero(np.isin(ciphertext.sequence, type_ids))
    ends = np.searchsorted(positions, positions + RECOVERY_WINDOW)
    return any(
        len(set(ciphertext.sequence[positions[start:end]])) >= MIN_RECOVERED_TYPES
        for start, end in enumerate(ends)
    )


def _find_viterbi_path(scores: Scores) -> NDArray[np.intp]:
    """Return the best key (row of `scores`) for each word (column), at `KEY_SWITCH_COST` per switch."""
    key_count, length = scores.shape
    path = np.zeros(length, np.intp)
    if key_count == 1 or not length:
        return path
    totals = [0.0] + [-KEY_SWITCH_COST] * (key_count - 1)
    backpointers = []
    for column in scores.T.tolist():
        best = totals.index(max(totals))
        switch_score = totals[best] - KEY_SWITCH_COST
        backpointers.append([key if total >= switch_score else best for key, total in enumerate(totals)])
        totals = [max(total, switch_score) + score for total, score in zip(totals, column, strict=True)]
    key = totals.index(max(totals))
    for position in reversed(range(length)):
        path[position] = key
        key = backpointers[position][key]
    return path
