"""Language identification, with the built-in character models or with GlotLID."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tiwizi.charmodel.model import (
    CHAT_WORDS_FILENAME,
    NEIGHBORS_DIRECTORY,
    WORDS_FILENAME,
    CharModel,
    NgramIndex,
    find_statistics_directory,
    has_model,
    read_model,
)
from tiwizi.charmodel.words import LETTER_VARIANTS, WORD_PATTERN
from tiwizi.errors import TiwiziError, require_extra
from tiwizi.inputs import open_model
from tiwizi.profiles import LANGUAGES_DIRECTORY, Profile, Relative

CHAT_SUFFIX = "-chat"
UNDETERMINED = "und"
ENGLISH = "eng_Latn"

# Any word may be a loanword or a name, which bounds the penalty that one word gives a language.
LOANWORD_RATE = 0.005
NAME_LOANWORD_RATE = 0.5
MIXED_LOANWORD_RATE = 0.2  # Chat code-switches, and an unknown language shares words by chance.
# Users choose sources for their language, so an ambiguous short line is assigned to it.
TARGET_LOG_PRIOR = 1.5
# The undetermined label uses the target's bigram model, or a uniform distribution over this many letters.
UNIFORM_ALPHABET_SIZE = 30
# A long text is in the target language if that leads by `MIN_EXCERPT_LOG_ODDS` in each of its excerpts.
EXCERPT_COUNT, EXCERPT_CHARACTERS = 4, 100
MIN_EXCERPT_LOG_ODDS = 5
MIN_SAMPLED_BYTES, MAX_SAMPLED_BYTES = 1000, 20_000  # The excerpts would not represent a longer text.

GLOTLID_REPOSITORY = "cis-lmu/glotlid"
GLOTLID_FILENAME = "model.bin"
GLOTLID_LOCATION_VARIABLE = "TIWIZI_GLOTLID"
FASTTEXT_LABEL_PREFIX = "__label__"
GLOTLID_TOP_K = 5


class Identifier(Protocol):
    def identify(self, texts: pl.Series) -> pl.DataFrame:
        """Return the columns `language`, `score` (of the target language), `keep` and `chat` for `texts`."""


def _build_predictions(languages: pl.Series, scores: pl.Series, code: str) -> pl.DataFrame:
    return pl.DataFrame({"language": languages, "score": scores.cast(pl.Float32)}).with_columns(
        keep=pl.col("language") == code, chat=pl.col("language") == code + CHAT_SUFFIX
    )


class WordIdentifier:
    """Classifies a text as the language of `profile`, one of `candidates`, or undetermined.

    A text's score is the sum of its words' scores, and each distinct word is scored once. `model` is the
    target language's.
    """

    def __init__(self, profile: Profile, model: CharModel, candidates: Mapping[str, CharModel]) -> None:
        self.code = profile.code
        self._letters = list({*profile.letters, *profile.letters.upper()})
        self.labels = pl.Series([self.code, *candidates, UNDETERMINED])
        relatives = [profile.relatives.get(label, Relative()) for label in self.labels[1:]]
        self.log_priors = np.array([TARGET_LOG_PRIOR, *(item.log_prior for item in relatives)], np.float32)
        self._shared_fractions = np.array([0, *(item.shared_fraction for item in relatives)])[:, np.newaxis]
        self._models = [model, *candidates.values()]
        self._counts = [
            pl.DataFrame({"word": list(counts), "count": np.fromiter(counts.values(), float)})
            for counts in (candidate.counts for candidate in self._models)
        ]

    def identify(self, texts: pl.Series) -> pl.DataFrame:
        return self.classify(self.compute_log_likelihoods(texts), self.log_priors[:, np.newaxis])

    def classify(self, log_likelihoods: NDArray[np.float32], log_priors: NDArray[np.float32]) -> pl.DataFrame:
        """Return the columns of `identify` for `log_likelihoods`. `log_priors` broadcasts against them."""
        totals = log_likelihoods + log_priors
        totals[:-1, ~log_likelihoods.any(axis=0)] = -np.inf
        totals -= totals.max(axis=0)
        # `argmax` is slow along this axis, and the target language wins most rows.
        others, winners = np.flatnonzero(totals[0] < 0), np.zeros(totals.shape[1], np.uint32)
        winners[others] = totals[:, others].argmax(axis=0)
        odds = np.exp(totals, out=totals)
        return _build_predictions(
            self.labels.gather(winners), pl.Series(odds[0] / odds.sum(axis=0, dtype=np.float64)), self.code
        )

    def compute_log_likelihoods(self, texts: pl.Series) -> NDArray[np.float32]:
        """Return the evidence for each of `labels` (rows) in each of `texts` (columns), before any prior.

        A text with no word has all zeros. A long text has the evidence of its excerpts if they are decisive.
        """
        texts = texts.cast(pl.String).fill_null("")
        indexes = texts.str.len_bytes().is_between(MIN_SAMPLED_BYTES, MAX_SAMPLED_BYTES).arg_true().to_numpy()
        if not len(indexes):
            return self._sum_token_scores(texts)
        evidence = self._sum_token_scores(
            pl.concat([texts.clone().scatter(indexes, ""), _extract_excerpts(texts.gather(indexes))])
        )
        excerpts = evidence[:, len(texts) :].reshape(len(evidence), EXCERPT_COUNT, -1)
        evidence[:, indexes] = excerpts.sum(axis=1)
        undecided = indexes[(excerpts[0] - excerpts[1:]).min(axis=(0, 1)) < MIN_EXCERPT_LOG_ODDS]
        if len(undecided):
            evidence[:, undecided] = self._sum_token_scores(texts.gather(undecided))
        return evidence[:, : len(texts)]

    def _sum_token_scores(self, texts: pl.Series) -> NDArray[np.float32]:
        # Splitting at spaces is far cheaper than a Unicode pattern, which then runs on distinct tokens only.
        rows = texts.str.split(" ")
        tokens, token_indexes = _factorize(rows.explode())
        evidence = self._score_tokens(tokens)
        row_starts = _compute_list_offsets(rows)
        # A capital inside a sentence suggests a name, and so does a word in another script.
        is_name = tokens.str.contains(r"^\P{L}*\p{Lu}").to_numpy().take(token_indexes)
        is_name[row_starts] = False
        is_name |= ~tokens.str.contains_any(self._letters).to_numpy().take(token_indexes)
        token_indexes += len(tokens) * is_name
        return np.stack([np.add.reduceat(scores.take(token_indexes), row_starts) for scores in evidence])

    def _score_tokens(self, tokens: pl.Series) -> NDArray[np.float32]:
        """Return a row per label: the score of each of `tokens` as an ordinary word, then as a name."""
        folded = tokens.str.normalize("NFC").str.to_lowercase().str.replace_many(LETTER_VARIANTS)
        parts = folded.str.extract_all(WORD_PATTERN)
        words, word_indexes = _factorize(parts.explode().drop_nulls())
        token_indexes = np.repeat(np.arange(len(tokens)), parts.list.len().to_numpy())
        posteriors = self._compute_posteriors(words)
        evidence = np.empty((len(posteriors), 2, len(tokens)), np.float32)
        is_mixed = self.labels.str.ends_with(CHAT_SUFFIX) | (self.labels == UNDETERMINED)
        default_rates = np.where(is_mixed, MIXED_LOANWORD_RATE, LOANWORD_RATE)[:, np.newaxis]
        for is_name, loanword_rate in enumerate(
            (default_rates, np.full_like(default_rates, NAME_LOANWORD_RATE))
        ):
            for label, scores in enumerate(
                np.log((1 - loanword_rate) * posteriors + loanword_rate / len(posteriors))
            ):
                evidence[label, is_name] = np.bincount(token_indexes, scores[word_indexes], len(tokens))
        return evidence.reshape(len(posteriors), -1)

    def _compute_posteriors(self, words: pl.Series) -> NDArray[np.float64]:
        """Return the probability of each label for each of `words`, under a uniform prior."""
        ngram_index = NgramIndex(words.to_list())
        queries = words.to_frame("word")
        scores = []
        for model, table in zip(self._models, self._counts, strict=True):
            counts = queries.join(table, on="word", how="left", maintain_order="left")["count"].fill_null(0)
            scores.append(model.interpolate(counts.to_numpy(), model.ngrams.log_probabilities(ngram_index)))
        bigram_scores = self._models[0].ngrams.log_probabilities(ngram_index, order=2)
        scores.append(np.maximum(bigram_scores, -math.log(UNIFORM_ALPHABET_SIZE) * ngram_index.lengths))
        odds = np.exp(scores - np.max(scores, axis=0))
        odds += self._shared_fractions * (odds[0] - odds)
        return np.asarray(odds / odds.sum(axis=0))


def _extract_excerpts(texts: pl.Series) -> pl.Series:
    """Return the first excerpt of each of `texts`, then the second, and so on. They are evenly spaced."""
    spacing = (texts.str.len_chars() - EXCERPT_CHARACTERS) // (EXCERPT_COUNT - 1)
    return pl.concat(
        texts.str.slice(pl.lit(spacing * index), EXCERPT_CHARACTERS) for index in range(EXCERPT_COUNT)
    )


def _factorize(values: pl.Series) -> tuple[pl.Series, NDArray[np.int64]]:
    """Return the distinct `values`, and the index of each value among them."""
    categories = pl.Categories.random()
    encoded = values.cast(pl.Categorical(categories))  # Keeps the categories alive.
    return categories.to_series(), encoded.to_physical().to_numpy().astype(np.int64)


def _compute_list_offsets(lists: pl.Series) -> NDArray[np.int64]:
    lengths = lists.list.len().to_numpy().astype(np.int64)
    return np.asarray(np.cumsum(lengths) - lengths)


def load_candidate_models(profile: Profile) -> dict[str, CharModel]:
    """Load English, the built-in languages in the script of `profile`, its neighbors and chat spelling."""
    script = profile.code.partition("_")[2]
    paths: list[Path] = [
        LANGUAGES_DIRECTORY / ENGLISH / WORDS_FILENAME,
        *sorted(LANGUAGES_DIRECTORY.glob(f"*_{script}/{WORDS_FILENAME}")),
        *sorted(profile.directory.glob(f"{NEIGHBORS_DIRECTORY}/*/{WORDS_FILENAME}")),
    ]
    files = {path.parent.name: path for path in paths if path.parent.name != profile.code}
    files[profile.code + CHAT_SUFFIX] = find_statistics_directory(profile) / CHAT_WORDS_FILENAME
    return {label: read_model(path) for label, path in files.items() if path.is_file()}


class GlotLidIdentifier:
    """GlotLID, a fastText model of about 2,000 languages. It has no chat label, so `builtin` detects chat."""

    def __init__(self, profile: Profile, builtin: Identifier | None) -> None:
        require_extra("glotlid", "fasttext")
        import fasttext

        location = os.environ.get(GLOTLID_LOCATION_VARIABLE) or GLOTLID_REPOSITORY
        path = (
            Path(location)
            if Path(location).is_file()
            else open_model(location, [GLOTLID_FILENAME]).directory / GLOTLID_FILENAME
        )
        try:
            self._model = fasttext.load_model(str(path))
        except ValueError:
            raise TiwiziError(f"{path} is not a fastText model") from None
        if FASTTEXT_LABEL_PREFIX + profile.code not in self._model.get_labels():
            raise TiwiziError(f"GlotLID does not support {profile.code}: use the built-in identifier")
        self._code, self._builtin = profile.code, builtin

    def identify(self, texts: pl.Series) -> pl.DataFrame:
        lines = texts.cast(pl.String).fill_null("").str.replace_all("\n", " ", literal=True)
        labels, probabilities = self._model.predict(lines.to_list(), k=GLOTLID_TOP_K)
        target_scores = [
            dict(zip(*row, strict=True)).get(FASTTEXT_LABEL_PREFIX + self._code, 0)
            for row in zip(labels, probabilities, strict=True)
        ]
        has_letters = lines.str.contains(r"\p{L}")
        languages = pl.Series(
            [row[0].removeprefix(FASTTEXT_LABEL_PREFIX) if row else UNDETERMINED for row in labels],
            dtype=pl.String,
        )
        languages = languages.set(~has_letters, UNDETERMINED)
        if self._builtin:
            languages = languages.set(self._builtin.identify(lines)["chat"], self._code + CHAT_SUFFIX)
        # fastText's probabilities can exceed 1 by a rounding error.
        return _build_predictions(
            languages, pl.Series(target_scores, dtype=pl.Float32).clip(0, 1) * has_letters, self._code
        )


def load_identifier(profile: Profile, engine: Literal["builtin", "glotlid"] = "builtin") -> Identifier | None:
    """Load a language identifier, or return None if the built-in engine has no statistics for the language.

    Args:
        profile: The language to identify.
        engine: `builtin` for the character model, or `glotlid`, which needs that extra and a download.
    """
    if engine == "glotlid":
        return GlotLidIdentifier(profile, load_identifier(profile))
    if not has_model(profile):
        return None
    return WordIdentifier(
        profile,
        read_model(find_statistics_directory(profile) / WORDS_FILENAME),
        load_candidate_models(profile),
    )
