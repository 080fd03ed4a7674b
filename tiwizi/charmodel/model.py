"""A word model: discounted word counts, interpolated with a character n-gram model for unseen words.

The character model is a 5-gram with interpolated Kneser-Ney smoothing. An n-gram is one integer, with 12 bits
per character and the last character in the lowest bits. Its context is then a right shift and its suffix is a
mask, so training and scoring each take a few sorts.
"""

import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiwizi.charmodel.words import find_hyphenated_pairs, read_word_lists, split_words
from tiwizi.errors import TiwiziError, check_format_version
from tiwizi.profiles import LANGUAGES_DIRECTORY, Profile
from tiwizi.utils.files import write_atomically

ORDER = 5
BITS_PER_SYMBOL = 12
SYMBOL_COUNT = 1 << BITS_PER_SYMBOL
BOUNDARY = "\0"

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]


class NgramIndex:
    """The distinct n-grams of `words`, computed once and then scored by any number of models."""

    def __init__(self, words: Sequence[str]) -> None:
        self.lengths = np.fromiter(map(len, words), np.int64, len(words)) + 1  # The end is predicted too.
        self.starts = np.cumsum(self.lengths) - self.lengths
        keys = _encode_ngrams(words, self.lengths)
        self.distinct: list[Integers] = []
        """The sorted n-grams of each order, unigrams first."""
        self.suffixes: list[Integers] = []
        """By order: the suffix index of each next-order n-gram or, for the last order, of each character."""
        for order in range(ORDER, 0, -1):
            keys, indexes = np.unique(keys & (SYMBOL_COUNT**order - 1), return_inverse=True)
            self.distinct.insert(0, keys)
            self.suffixes.insert(0, indexes)


def _encode_ngrams(words: Sequence[str], lengths: Integers) -> Integers:
    """Return the 5-gram that ends at each character, and at the end, of each of `words`."""
    padding = BOUNDARY * (ORDER - 1)
    text = padding + padding.join(words) + BOUNDARY
    code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.int64)
    # Latin, Greek, Cyrillic, Hebrew and Arabic keep their code points. The rest share the upper half,
    # where no two letters of one alphabet collide.
    half = SYMBOL_COUNT // 2
    symbols = np.where(code_points < half, code_points, half | (code_points & (half - 1)))
    keys = np.zeros(len(symbols) - len(padding), np.int64)
    for distance in range(ORDER):
        keys |= symbols[len(padding) - distance : len(symbols) - distance] << (BITS_PER_SYMBOL * distance)
    skipped = np.repeat(np.arange(len(words)) * (len(padding) - 1), lengths)
    return keys.take(np.arange(len(skipped)) + skipped)


@dataclass(frozen=True)
class _OrderTable:
    """The discounted probabilities and backoff weights of one n-gram order."""

    ngrams: Integers
    discounted: Floats
    contexts: Integers
    backoffs: Floats

    def interpolate(self, ngrams: Integers, lower_order: Floats | float) -> Floats:
        discounted = _look_up_values(self.ngrams, self.discounted, ngrams, default=0.0)
        return (
            discounted
            + _look_up_values(self.contexts, self.backoffs, ngrams >> BITS_PER_SYMBOL, default=1.0)
            * lower_order
        )


def _look_up_values(keys: Integers, values: Floats, queries: Integers, default: float) -> Floats:
    indexes = np.minimum(np.searchsorted(keys, queries), len(keys) - 1)
    return np.where(keys.take(indexes) == queries, values.take(indexes), default)


def _build_order_table(ngrams: Integers, counts: Integers) -> _OrderTable:
    singleton_count, doubleton_count = int((counts == 1).sum()), int((counts == 2).sum())
    discount = min(max(singleton_count / max(singleton_count + 2 * doubleton_count, 1), 0.5), 0.95)
    contexts = ngrams >> BITS_PER_SYMBOL
    starts = np.flatnonzero(np.diff(contexts, prepend=-1))
    followers = np.diff(starts, append=len(ngrams))
    totals = np.add.reduceat(counts, starts)
    discounted = (counts - discount) / np.repeat(totals, followers)
    return _OrderTable(ngrams, discounted, contexts[starts], discount * followers / totals)


def count_ngrams(words: Sequence[str]) -> tuple[Integers, Integers]:
    """Return the sorted 5-grams of `words` and their counts. Counting word types suits unseen words."""
    keys = _encode_ngrams(words, np.fromiter(map(len, words), np.int64, len(words)) + 1)
    return np.unique(keys, return_counts=True)


class NgramModel:
    """Estimated from the sorted 5-grams `ngrams` and their `counts`."""

    def __init__(self, ngrams: Integers, counts: Integers) -> None:
        self._tables = [_build_order_table(ngrams, counts)]
        for order in range(ORDER - 1, 0, -1):
            # Kneser-Ney counts a shorter n-gram by the longer ones that end in it.
            ngrams, counts = np.unique(ngrams & (SYMBOL_COUNT**order - 1), return_counts=True)
            self._tables.insert(0, _build_order_table(ngrams, counts))

    def log_probabilities(self, ngram_index: NgramIndex, order: int = ORDER) -> Floats:
        """Return the natural log-probability of each word of `ngram_index`, using n-grams up to `order`."""
        if not len(ngram_index.starts):
            return np.zeros(0)
        probabilities = np.full(len(ngram_index.distinct[0]), 1 / SYMBOL_COUNT)
        for index, table in enumerate(self._tables):
            if index:
                probabilities = probabilities.take(ngram_index.suffixes[index - 1])
            if index < order:
                probabilities = table.interpolate(ngram_index.distinct[index], probabilities)
        return np.asarray(
            np.add.reduceat(np.log(probabilities).take(ngram_index.suffixes[-1]), ngram_index.starts)
        )


FORMAT = 1
WORDS_FILENAME = "words.npz"
CHAT_WORDS_FILENAME = "chat-words.npz"
NEIGHBORS_DIRECTORY = "neighbours"


@dataclass(frozen=True)
class WordCounts:
    words: Mapping[str, int]
    pairs: Mapping[str, int] = field(default_factory=dict)
    credit: str = ""


def count_words(texts: Iterable[str]) -> WordCounts:
    """Count the case-folded words and hyphenated pairs of `texts`."""
    words: Counter[str] = Counter()
    pairs: Counter[str] = Counter()
    for text in texts:
        words.update(split_words(text))
        pairs.update(find_hyphenated_pairs(text))
    return WordCounts(words, pairs)


def write_counts(counts: WordCounts, path: Path) -> None:
    """Write `counts` to `path` atomically. Equal counts give identical bytes."""
    arrays: dict[str, Any] = {"format": np.array(FORMAT), "credit": np.array(counts.credit)}
    for name, table in (("words", counts.words), ("pairs", counts.pairs)):
        entries = sorted(table)
        arrays[name] = np.frombuffer("\n".join(entries).encode(), np.uint8)
        arrays[f"{name}_counts"] = np.array([table[entry] for entry in entries], np.uint32)
    ngrams, ngram_counts = count_ngrams(list(counts.words))
    arrays |= {"ngram_steps": np.diff(ngrams, prepend=0), "ngram_counts": ngram_counts.astype(np.uint32)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        np.savez_compressed(stream, allow_pickle=False, **arrays)


def read_counts(path: Path, name: str) -> dict[str, int]:
    """Return the table `name`, `words` or `pairs`, of the statistics file `path`."""
    with _open_statistics(path) as arrays:
        entries = arrays[name].tobytes().decode().split()
        return dict(zip(entries, arrays[f"{name}_counts"].tolist(), strict=True))


def read_ngrams(path: Path) -> tuple[Integers, Integers]:
    """Return the sorted 5-grams of the statistics file `path`, and their counts."""
    with _open_statistics(path) as arrays:
        return np.cumsum(arrays["ngram_steps"]), arrays["ngram_counts"].astype(np.int64)


@contextmanager
def _open_statistics(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as stream, np.load(stream) as arrays:
            check_format_version(int(arrays["format"]), FORMAT, path)
            yield arrays
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise TiwiziError(f"{path} is corrupt: regenerate it with `tiwizi statistics`") from error


DISCOUNT = 0.7
# Out-of-domain text has more unseen words than a corpus's own counts predict.
MIN_UNSEEN_WORD_MASS = 0.1


class CharModel:
    """Scores words that are case-folded as `split_words` returns them. Logarithms are natural.

    Args:
        counts: The count of each word.
        pairs: Loads the counts of hyphenated pairs, when they are first needed.
        ngrams: The character model; by default, estimated from `counts`.
    """

    def __init__(
        self,
        counts: Mapping[str, int],
        pairs: Callable[[], Mapping[str, int]] = dict,
        ngrams: NgramModel | None = None,
    ) -> None:
        self.counts = counts
        self.ngrams = ngrams or NgramModel(*count_ngrams(list(counts)))
        self.total = sum(counts.values())
        self._read_pairs = pairs
        self._unseen_mass = max(DISCOUNT * len(counts) / self.total, MIN_UNSEEN_WORD_MASS)
        self._count_weight = (1 - self._unseen_mass) / (self.total - DISCOUNT * len(counts))

    @cached_property
    def pairs(self) -> Mapping[str, int]:
        """The counts of adjacent words in hyphenated forms, such as `yenna-yas`."""
        return self._read_pairs()

    @cached_property
    def letters(self) -> dict[str, float]:
        """The relative frequency of each letter in running text, most frequent first."""
        code_points = np.frombuffer("".join(self.counts).encode("utf-32-le"), np.uint32)
        lengths = np.fromiter(map(len, self.counts), np.int64, len(self.counts))
        totals = np.bincount(
            code_points, np.fromiter(self.counts.values(), float, len(lengths)).repeat(lengths)
        )
        frequencies = totals / totals.sum()
        return {
            chr(code_point): float(frequencies[code_point])
            for code_point in np.argsort(-frequencies)
            if frequencies[code_point]
        }

    def log_probabilities(self, words: Sequence[str]) -> Floats:
        """Return the log-probability of each of `words`."""
        return score_with_models(words, [self])[0]

    def score_spellings(self, words: Sequence[str]) -> Floats:
        """Return the log-probability of each of `words` under the character model alone."""
        return self.ngrams.log_probabilities(NgramIndex(words))

    def interpolate(self, counts: Floats, spelling: Floats) -> Floats:
        """Return the log-probabilities of words from their `counts` and `spelling` log-probabilities."""
        result = spelling + math.log(self._unseen_mass)
        seen = np.flatnonzero(counts)
        result[seen] = np.log((counts[seen] - DISCOUNT) * self._count_weight + np.exp(result[seen]))
        return result

    def hyphen_log_odds(self, breaks: Sequence[tuple[str, str]]) -> list[float]:
        """Return the log-odds of `left-right` to `leftright` for each `(left, right)` of `breaks`."""
        words = [word for left, right in breaks for word in (left, right, left + right)]
        probabilities = np.exp(self.log_probabilities(words).clip(min=-300)).reshape(-1, 3).tolist()
        return [
            self._compute_hyphen_log_odds(*halves, *triple)
            for halves, triple in zip(breaks, probabilities, strict=True)
        ]

    def _compute_hyphen_log_odds(
        self, left: str, right: str, first: float, second: float, joined: float
    ) -> float:
        """`first`, `second` and `joined` are the probabilities of `left`, `right` and `left + right`."""
        before, followers, after = self._hyphen_counts
        # Each estimate backs off to one that ignores `left`, most for a clitic, which has many hosts.
        backoff_weight = 5 + followers[left]
        hyphen_follows = (before[left] + 2 * (self._hyphen_total + 1) / (self.total + 2)) / (
            self.counts.get(left, 0) + 2
        )
        after_any = (after[right] + (len(after) + 1) * second) / (len(self.pairs) + len(after) + 1)
        after_left = (self.pairs.get(f"{left}-{right}", 0) + backoff_weight * after_any) / (
            before[left] + backoff_weight
        )
        return math.log(first) + math.log(hyphen_follows * after_left) - math.log(joined)

    @cached_property
    def _hyphen_total(self) -> int:
        return sum(self.pairs.values())

    @cached_property
    def _hyphen_counts(self) -> tuple[Counter[str], Counter[str], Counter[str]]:
        """By word: the number of hyphens after it, and of distinct right and left neighbors."""
        before: Counter[str] = Counter()
        followers: Counter[str] = Counter()
        after: Counter[str] = Counter()
        for pair, count in self.pairs.items():
            left, _, right = pair.partition("-")
            before[left] += count
            followers[left] += 1
            after[right] += 1
        return before, followers, after


def score_with_models(words: Sequence[str], models: Sequence[CharModel]) -> list[Floats]:
    """Return the log-probabilities of `words` under each of `models`, which share one n-gram index."""
    ngram_index = NgramIndex(words)
    return [
        model.interpolate(
            np.fromiter(map(model.counts.get, words, repeat(0)), np.float64, len(words)),
            model.ngrams.log_probabilities(ngram_index),
        )
        for model in models
    ]


def find_statistics_directory(language: Profile | str) -> Path:
    """Return the directory of `language` if it has statistics, else the built-in one for its code."""
    if isinstance(language, str):
        return LANGUAGES_DIRECTORY / language
    return (
        language.directory
        if (language.directory / WORDS_FILENAME).is_file()
        else LANGUAGES_DIRECTORY / language.code
    )


def has_model(language: Profile | str) -> bool:
    return (find_statistics_directory(language) / WORDS_FILENAME).is_file()


def load_model(language: Profile | str, extra: Sequence[str | Path] = ()) -> CharModel:
    """Load the character model of a language.

    Args:
        language: A profile, or a code such as `fra_Latn`.
        extra: Word lists or Hunspell `.dic` files whose words are added to the model.
    """
    path = find_statistics_directory(language) / WORDS_FILENAME
    if not path.is_file():
        raise TiwiziError(
            f"{path.parent.name} has no word statistics: generate them with `tiwizi statistics`"
        )
    return read_model(path, [Path(word_list) for word_list in extra])


load_char_model = load_model
"""Its name in the public API, where `load_model` loads a language model."""


def read_model(path: Path, extra: Sequence[Path] = ()) -> CharModel:
    """Load the statistics file `path` with the word lists `extra`. It is cached until a file changes."""
    files = (path, *map(Path, extra))
    return _read_model_cached(files, tuple(file.stat().st_mtime_ns for file in files))


@cache
def _read_model_cached(files: tuple[Path, ...], _versions: tuple[int, ...]) -> CharModel:
    path, *extra = files
    counts, pairs = read_counts(path, "words"), partial(read_counts, path, "pairs")
    if not extra:
        return CharModel(counts, pairs, NgramModel(*read_ngrams(path)))
    return CharModel(dict.fromkeys(read_word_lists(extra), 1) | counts, pairs)
