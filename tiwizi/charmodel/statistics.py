"""Learns a language's word statistics, and those of its chat spelling, from text."""

import random
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import polars as pl
import regex

from tiwizi.charmodel.identify import WordIdentifier
from tiwizi.charmodel.model import (
    CHAT_WORDS_FILENAME,
    NEIGHBORS_DIRECTORY,
    WORDS_FILENAME,
    CharModel,
    WordCounts,
    count_words,
    load_model,
    write_counts,
)
from tiwizi.charmodel.words import fold_case, read_word_lists, split_words
from tiwizi.errors import TiwiziError
from tiwizi.normalize import Normalizer
from tiwizi.profiles import CODE_PATTERN, LANGUAGES_DIRECTORY, PROFILE_FILENAME, Profile, load_profile
from tiwizi.recipes import Recipe, read_yaml, validate_recipe
from tiwizi.utils.files import list_files
from tiwizi.utils.logging import logger, track_progress

CHAT_SPELLINGS_FILENAME = "chat-habits.yaml"
MAX_CHAT_WORDS = 15_000
MAX_SPELLINGS_PER_WORD = 24
# Only these are filtered out: the model of a close relative would match much of a small sample.
CONTACT_LANGUAGES = ("eng_Latn", "fra_Latn", "arb_Arab")
MAX_FOREIGN_LINE_SCORE = 0.01
OVERLAP_NGRAM_LENGTH = 6
MAX_WORD_LENGTH = 40
MAX_VOCABULARY_SIZE = 400_000


class ChatSpellings(Recipe):
    """The keys of `chat-habits.yaml`."""

    spellings: dict[str, list[str]]
    """The chat spellings of each letter or letter group. Listing one twice doubles its weight."""


def load_chat_spellings(profile: Profile) -> Mapping[str, list[str]]:
    """Return the spellings in the `chat-habits.yaml` of `profile`, or else its `chat_spelling`."""
    path = profile.directory / CHAT_SPELLINGS_FILENAME
    if path.is_file():
        return validate_recipe(ChatSpellings, read_yaml(path), str(path)).spellings
    return {letter: [spelling] for letter, spelling in profile.chat_spelling.items()}


def generate_chat_counts(standard: WordCounts, chat_spellings: Mapping[str, list[str]]) -> WordCounts:
    """Respell the most frequent words of `standard` with random choices from `chat_spellings`."""
    generator = random.Random(0)
    respelled_letters = regex.compile(r"\L<letters>", letters=list(chat_spellings))
    # Chat drops hyphens, so a word and its clitic become one word.
    words = Counter(standard.words) + Counter(
        {pair.replace("-", ""): count for pair, count in standard.pairs.items()}
    )
    chat_words: Counter[str] = Counter()
    for word, count in sorted(words.items(), key=lambda item: (-item[1], item[0]))[:MAX_CHAT_WORDS]:
        sample_count = min(1 + count // 20, MAX_SPELLINGS_PER_WORD)
        for _ in range(sample_count):
            spelling = respelled_letters.sub(lambda match: generator.choice(chat_spellings[match[0]]), word)
            chat_words.update(dict.fromkeys(split_words(spelling), count // sample_count))
    return WordCounts(chat_words, credit=standard.credit)


def learn_statistics(
    lines: Sequence[str],
    profile: Profile,
    out: str | Path | None = None,
    *,
    word_lists: Sequence[str | Path] = (),
    held_out: Sequence[str] = (),
    credit: str = "",
) -> WordCounts:
    """Count a language's words, and those of its chat spelling if it has one, and write the statistics.

    Repeated lines count once. Lines in English, French or Arabic, and words with a letter from outside the
    alphabet, do not count.

    Args:
        lines: Text in the language, as `read_sample` returns it.
        profile: The language's profile.
        out: The directory to write, by default the profile's own. A new one gets a copy of the profile.
        word_lists: Word lists or Hunspell `.dic` files, whose new words count once each.
        held_out: Test text. Lines that overlap with it do not count.
        credit: The attribution that is stored with the counts.
    """
    directory = _resolve_output_directory(profile, None if out is None else Path(out))
    normalizer = Normalizer(profile)
    texts = normalizer.column(pl.Series(lines, dtype=pl.String)).unique(maintain_order=True).to_list()
    if held_out:
        texts = remove_overlapping_texts(texts, normalizer.column(pl.Series(held_out)).to_list())
    counts = _count_alphabet_words(_remove_foreign_lines(texts, profile), profile)
    if not counts.words:
        raise TiwiziError(f"the text contains no {profile.name} words")
    listed_words = split_words(normalizer(" ".join(read_word_lists([Path(path) for path in word_lists]))))
    listed_counts = _filter_by_alphabet(WordCounts(dict.fromkeys(listed_words, 1)), profile)
    counts = replace(counts, words={**listed_counts.words, **counts.words}, credit=credit)
    chat_spellings = load_chat_spellings(profile)
    with _open_profile_directory(profile, directory) as target:
        if chat_spellings:
            write_counts(generate_chat_counts(counts, chat_spellings), target / CHAT_WORDS_FILENAME)
        else:
            (target / CHAT_WORDS_FILENAME).unlink(missing_ok=True)
        write_counts(counts, target / WORDS_FILENAME)
    return counts


def learn_neighbor_statistics(
    lines: Sequence[str], code: str, profile: Profile, out: Path | None = None, *, credit: str = ""
) -> WordCounts:
    """Count `lines`, in the language `code`, as a candidate for the language identifier of `profile`.

    `out` and `credit` are as in `learn_statistics`.
    """
    if validate_language_code(code) == profile.code:
        raise TiwiziError(f"{code} is the language itself, not a neighbor")
    directory, counts = _resolve_output_directory(profile, out), count_neighbor_words(lines, credit)
    with _open_profile_directory(profile, directory) as target:
        write_counts(counts, target / NEIGHBORS_DIRECTORY / code / WORDS_FILENAME)
    return counts


def count_neighbor_words(lines: Iterable[str], credit: str) -> WordCounts:
    counts = count_words(dict.fromkeys(lines))
    if not counts.words:
        raise TiwiziError("the text contains no words")
    return replace(_keep_most_frequent(counts, counts.words), credit=credit)


def validate_language_code(code: str) -> str:
    if not re.fullmatch(CODE_PATTERN, code):
        raise TiwiziError(f"'{code}' is not an ISO 639-3 code with its script, such as shi_Latn")
    return code


def _resolve_output_directory(profile: Profile, out: Path | None) -> Path:
    if out is None:
        if profile.directory.resolve().is_relative_to(LANGUAGES_DIRECTORY.resolve()):
            # An upgrade would overwrite it.
            raise TiwiziError(f"{profile.name} is built in: give --out DIR for a copy, then use --lang DIR")
        return profile.directory
    if not is_missing_or_empty(out) and not (
        (out / PROFILE_FILENAME).is_file() and load_profile(out).code == profile.code
    ):
        raise TiwiziError(f"{out} is neither empty nor a profile of {profile.code}: choose another directory")
    return out


def is_missing_or_empty(directory: Path) -> bool:
    return not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))


@contextmanager
def create_directory_atomically(out: Path) -> Iterator[Path]:
    """Yield a temporary directory that replaces `out`, which is missing or empty, if the block succeeds."""
    out = out.resolve()
    if out == Path.cwd():
        raise TiwiziError(f"{out} is the current directory: name a subdirectory")
    temporary_directory = out.with_name(f".{out.name}.partial")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir(parents=True)
    try:
        yield temporary_directory
        if out.exists():
            out.rmdir()
        temporary_directory.rename(out)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


@contextmanager
def _open_profile_directory(profile: Profile, directory: Path) -> Iterator[Path]:
    """Yield `directory` for writing. If it is missing or empty, it is created as a copy of `profile`."""
    if not is_missing_or_empty(directory):
        yield directory
        return
    names = list_files(profile.directory)
    with create_directory_atomically(directory) as temporary_directory:
        for name in names:
            (temporary_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(profile.directory / name, temporary_directory / name)
        yield temporary_directory


def remove_overlapping_texts(texts: Sequence[str], held_out: Sequence[str]) -> list[str]:
    """Return the `texts` that neither equal a line of `held_out` nor share a word 6-gram with it."""
    lines = [tuple(split_words(line)) for line in held_out]
    forbidden = {*lines, *_iterate_word_ngrams([word for line in lines for word in line])}
    return [
        text
        for text in track_progress(texts, description="decontaminating", total=len(texts), unit="line")
        if tuple(words := split_words(text)) not in forbidden
        and forbidden.isdisjoint(_iterate_word_ngrams(words))
    ]


def _iterate_word_ngrams(words: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(OVERLAP_NGRAM_LENGTH)), strict=False)


def _remove_foreign_lines(texts: list[str], profile: Profile) -> list[str]:
    """Remove the `texts` in `CONTACT_LANGUAGES`. Each half is classified by a model of the other half."""
    candidates = {code: load_model(code) for code in CONTACT_LANGUAGES if code != profile.code}
    halves, kept = (texts[::2], texts[1::2]), list[str]()
    for test_texts, training_texts in (halves, halves[::-1]):
        column, words = (
            pl.Series(test_texts, dtype=pl.String),
            _count_alphabet_words(training_texts, profile).words,
        )
        if words:
            predictions = WordIdentifier(profile, CharModel(words), candidates).identify(column)
            is_foreign = (predictions["score"] < MAX_FOREIGN_LINE_SCORE) & predictions["language"].is_in(
                list(candidates)
            )
            column = column.filter(~is_foreign)
        kept += column.to_list()
    if len(kept) < len(texts):
        logger.info(
            f"{len(texts) - len(kept):,} of {len(texts):,} lines excluded as English, French or Arabic"
        )
    return kept


def _count_alphabet_words(texts: Sequence[str], profile: Profile) -> WordCounts:
    chunks = ["\n".join(texts[start : start + 1000]) for start in range(0, len(texts), 1000)]
    counts = count_words(track_progress(chunks, description="counting", total=len(chunks), unit="batch"))
    return _filter_by_alphabet(counts, profile)


def _filter_by_alphabet(counts: WordCounts, profile: Profile) -> WordCounts:
    alphabet = set(fold_case(profile.letters))
    valid_words = [
        word for word in counts.words if len(word) <= MAX_WORD_LENGTH and alphabet.issuperset(word)
    ]
    return _keep_most_frequent(counts, valid_words)


def _keep_most_frequent(counts: WordCounts, words_to_keep: Iterable[str]) -> WordCounts:
    most_frequent = sorted(words_to_keep, key=lambda word: (-counts.words[word], word))[:MAX_VOCABULARY_SIZE]
    words = {word: counts.words[word] for word in most_frequent}
    pairs = {
        pair: count for pair, count in counts.pairs.items() if all(part in words for part in pair.split("-"))
    }
    return WordCounts(words, pairs)
