"""Per-row work, which executors run in parallel: normalization, filters, language identification, hashing."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tiwizi.charmodel.identify import CHAT_SUFFIX, WordIdentifier, load_identifier
from tiwizi.dataset_builders.corpus.batches import BatchWriter
from tiwizi.dataset_builders.corpus.clustering import compute_signatures
from tiwizi.dataset_builders.corpus.deduplication import SHINGLE_WORDS, compute_shingle_sets
from tiwizi.dataset_builders.corpus.hashing import (
    Hashes,
    Indexes,
    TextBlock,
    combine_hashes,
    find_first_occurrences,
    hash_splitmix64,
    hash_texts,
    iterate_blocks,
)
from tiwizi.dataset_builders.corpus.planning import BuildPlan, Chunk, check_corpus_limits
from tiwizi.dataset_builders.corpus.publication import RowScreener
from tiwizi.dataset_builders.corpus.recipe import FilterName, Filters
from tiwizi.dataset_builders.corpus.review_decisions import apply_edits, apply_verdicts
from tiwizi.dataset_builders.readers import find_lost_letters
from tiwizi.dataset_builders.sources import FetchedSource
from tiwizi.normalize import Normalizer
from tiwizi.profiles import Profile

type LabelMatrix = NDArray[np.float32]
"""A row for each label, with the target language first, and a column for each row of text."""

_ITERATION_COUNT = 3
_PRIOR_ROW_COUNT = 3
"""The weight of the identifier's own prior in a document's mixture, in rows."""
_NEIGHBOR_WEIGHT = 0.5
_MIN_CERTAIN_PROBABILITY = 0.9999
_MAX_TARGET_BOOST = 12
"""The factor by which context may raise the target's odds, so that a foreign row is rejected anywhere."""
_MIN_PRINTED_CHAT_FRACTION = 0.5


def identify_in_context(
    identifier: WordIdentifier, evidence: LabelMatrix, rows: pl.DataFrame
) -> pl.DataFrame:
    """Return the columns of `identifier.identify` for `rows`, whose log-likelihoods are `evidence`.

    A short row has too little evidence of its own. Each document's mixture of labels is estimated by
    expectation-maximization, and serves with the neighboring rows as the prior.

    `rows` are in reading order, and have `file`, `document`, `continuous` and `page`.
    """
    is_start = pl.any_horizontal(
        pl.col(name).ne_missing(pl.col(name).shift()) for name in ("file", "document")
    )
    starts = rows.select(is_start.arg_true()).to_series().to_numpy().astype(np.int64)
    sizes = np.diff(starts, append=rows.height)
    default_prior = _normalize(np.exp(identifier.log_priors)[:, np.newaxis])
    has_words = evidence.any(axis=0)
    posteriors = evidence - evidence.max(axis=0)
    np.exp(posteriors, out=posteriors)
    posteriors *= default_prior
    _normalize(posteriors)[:, ~has_words] = 0
    # Most rows are certain, whatever their prior.
    uncertain = np.flatnonzero(has_words & (posteriors.max(axis=0) < _MIN_CERTAIN_PROBABILITY))
    documents = np.searchsorted(starts, uncertain, side="right") - 1
    likelihoods = posteriors[:, uncertain] / default_prior
    for _ in range(_ITERATION_COUNT):
        mixtures = _normalize(np.add.reduceat(posteriors, starts, axis=1) + _PRIOR_ROW_COUNT * default_prior)
        posteriors[:, uncertain] = _normalize(likelihoods * mixtures[:, documents])

    priors = np.repeat(mixtures, sizes, axis=1)
    is_chat_label = identifier.labels.str.ends_with(CHAT_SUFFIX).to_numpy()
    chat_fractions = priors[is_chat_label]
    weights = np.full(rows.height - 1, _NEIGHBOR_WEIGHT, np.float32)
    weights[starts[1:] - 1] = 0
    for prior, posterior, default in zip(priors, posteriors, default_prior, strict=True):
        prior[:-1] += weights * posterior[1:]
        prior[1:] += weights * posterior[:-1]
        np.maximum(prior, priors[0] * (default / default_prior[0] / _MAX_TARGET_BOOST), out=prior)
    # The chat label also fits loanwords, interjections and bilingual lines, which every book has.
    is_printed = rows["page"].is_not_null().to_numpy() & (chat_fractions < _MIN_PRINTED_CHAT_FRACTION)
    priors[is_chat_label] *= np.where(rows["continuous"], chat_fractions, 1) * ~is_printed
    with np.errstate(divide="ignore"):
        return identifier.classify(evidence, np.log(priors, out=priors))


def _normalize(weights: LabelMatrix) -> LabelMatrix:
    """Scale each column of `weights` to a sum of 1 in place, unless it is all zeros."""
    weights /= np.maximum(weights.sum(axis=0), np.finfo(np.float32).tiny)
    return weights


MAX_ROW_BYTES = 8_000_000

_MARKUP = r"</?[a-zA-Z][^<>]{0,200}>|\{\{|\}\}|\[\[|\]\]|&(?:[a-z]{2,8}|#\d+);|(?m:^\{?\|[-\w ]+=)"
_URL = r"(?:https?://|www\.)\S+"
# A replacement character, UTF-8 decoded as a Western code page, or a legacy font's sign inside a word.
_GARBLED = (
    r"[\ufffd\p{Co}]|[ÂÃÄÆÇÉØÙÚÛ][\u0080-\u00aa\u00ac-\u00ba\u00bc-\u00bf›˜€]|á[¸¹º]"
    r"|\p{L}[$£§¥]\p{Ll}|\p{Ll}{2}[$£§¥]|[$£§¥]\p{Ll}{2}"
)


@dataclass(frozen=True)
class QualityFilter:
    """Rejects a row whose `metric` exceeds `threshold`. Metrics are ratios, so long rows tolerate a flaw."""

    name: FilterName
    metric: pl.Expr
    """Over the columns `text`, `letter_count`, `word_count` and `repeated_fraction`."""
    threshold: float


def build_filters(profile: Profile, settings: Filters) -> list[QualityFilter]:
    """Return the filters that `settings` enables, for the script of `profile`."""
    text, letter_count, word_count = pl.col("text"), pl.col("letter_count"), pl.col("word_count")
    foreign_count = text.str.count_matches(rf"[\p{{L}}--[\p{{Lm}}{_build_script_class(profile)}]]")
    symbol_count = text.str.count_matches(r"[\p{N}\p{S}]").cast(pl.Int32)
    markup_count = text.str.count_matches(_MARKUP)
    url_fraction = (
        text.str.len_bytes() - text.str.replace_all(_URL, "").str.len_bytes()
    ) / text.str.len_bytes()
    filters = [
        QualityFilter("too_short", settings.min_words / word_count, 1),
        # The first 8 symbols do not count, so that `Deg 1998.` is kept.
        QualityFilter("mostly_symbols", (symbol_count - 8) / letter_count, 0.35),
        QualityFilter("other_alphabet", foreign_count / (letter_count - symbol_count).clip(1), 0.5),
        QualityFilter("markup", pl.max_horizontal(markup_count / word_count * 10, url_fraction), 0.5),
        QualityFilter("garbled", text.str.count_matches(_GARBLED) / word_count, 0.03),
        QualityFilter(
            "spaced_letters", pl.when(word_count >= 8).then(word_count / letter_count).otherwise(0), 0.75
        ),
        QualityFilter("repetitive", pl.col("repeated_fraction"), 0.75),
    ]
    return [rule for rule in filters if rule.name not in settings.without]


def _build_script_class(profile: Profile) -> str:
    """Return a regex class of the letters of `profile` and of their script, which covers loans and names."""
    letters = "".join(rf"\x{{{ord(letter):x}}}" for letter in profile.letters + profile.letters.upper())
    script = rf"\p{{Script={profile.code.partition('_')[2]}}}"
    try:
        pl.Series([""]).str.contains(script)
    except pl.exceptions.ComputeError:
        # Codes such as Hans and Jpan name no single Unicode script.
        return r"\p{L}"
    return letters + script


def _find_failed_filter(filters: list[QualityFilter]) -> pl.Expr:
    """Return an expression for the name of the first of `filters` that rejects a row, or null."""
    text = pl.col("text")
    return pl.coalesce(
        pl.when(text.str.len_bytes() == 0).then(pl.lit("empty")),
        pl.when(~text.str.contains(r"\p{L}")).then(pl.lit("no_letters")),
        *(pl.when(rule.metric > rule.threshold).then(pl.lit(rule.name)) for rule in filters),
    )


class Preprocessor:
    """Reads the chunks of `plan`, and writes their rows with keys, signatures and rejection reasons."""

    def __init__(self, plan: BuildPlan) -> None:
        self._plan = plan
        self._row_count = self._byte_count = 0
        self._normalizer = Normalizer(plan.profile)
        self._failed_filter = _find_failed_filter(build_filters(plan.profile, plan.recipe.filters))
        engine = plan.recipe.identifier
        self._identifier = None if engine == "none" else load_identifier(plan.profile, engine)

    def process_chunk(self, chunk: Chunk, scratch_directory: Path) -> None:
        """Write the batches of `chunk` atomically to a directory in `scratch_directory`, unless it exists."""
        directory = scratch_directory / chunk.name
        if directory.exists():
            return
        partial_directory = directory.with_suffix(".partial")
        shutil.rmtree(partial_directory, ignore_errors=True)
        partial_directory.mkdir()
        source = self._plan.sources[chunk.source_index]
        screener = RowScreener(source, chunk.parts)
        for index, rows in enumerate(source.batches(chunk.parts)):
            # The size of a compressed file does not bound the size of its text.
            self._row_count += rows.height
            self._byte_count += int(rows["text"].str.len_bytes().sum())
            check_corpus_limits(row_count=self._row_count, byte_count=self._byte_count)
            if not rows.is_empty():
                writer = BatchWriter(partial_directory / f"{index:06d}")
                self._process_batch(screener.screen_rows(rows).rechunk(), source, writer)
        partial_directory.rename(directory)

    def _process_batch(self, rows: pl.DataFrame, source: FetchedSource, writer: BatchWriter) -> None:
        too_long = pl.when(pl.col("text").str.len_bytes() > MAX_ROW_BYTES).then(pl.lit("too_long"))
        is_damaged = pl.lit(find_lost_letters(rows, self._plan.profile)) & ~pl.col("chat")
        lost_letters = pl.when(is_damaged).then(pl.lit("lost_letters"))
        rows = rows.with_columns(problem=pl.coalesce("problem", too_long, lost_letters))
        screened_texts = rows["text"]
        if decisions := self._plan.decisions:
            rows = apply_edits(decisions, rows, source, self._compute_keys)
        rows = rows.with_columns(raw_text="text")
        texts = rows.select(
            pl.when(pl.col("problem").is_null()).then("text").otherwise(pl.lit(""))
        ).to_series()
        # Sources have many duplicates, so each distinct text is analyzed once.
        first_rows = find_first_occurrences(texts.hash().to_numpy(), np.arange(rows.height, dtype=np.int32))
        is_first = first_rows == np.arange(rows.height)
        text_indexes = np.cumsum(is_first)[first_rows] - 1
        features = self._analyze_texts(texts.filter(is_first), writer)
        rows = rows.drop("text").hstack(features[text_indexes])
        rows = rows.hstack(self._identify_languages(features["text"], text_indexes, rows))
        is_term = pl.col("kind").eq_missing("glossary") | source.source.single_words
        rows = self._add_reasons(_add_keys(rows.with_columns(is_term=is_term)))
        rows = rows.with_columns(is_redacted=rows["text"] == screened_texts)
        rows = apply_verdicts(rows) if decisions else rows.with_columns(is_dropped=False, is_edited=False)

        eligible = np.flatnonzero((rows["reason"].is_null() & ~rows["chat"]).to_numpy())
        for column in ("document_key", "translation_key"):
            keys = rows[column].to_numpy()[eligible]
            writer.add_signatures(text_indexes[eligible[keys != 0]], hash_splitmix64(keys[keys != 0]))
        # A text's representative is the row that deduplication retains: a line of a book, or else the first.
        ranked = eligible[np.argsort(rows["document_key"].to_numpy()[eligible] == 0, kind="stable")]
        representatives = np.full(features.height, -1)
        representatives[text_indexes[ranked[::-1]]] = ranked[::-1]
        writer.finish(rows, representatives)

    def _compute_keys(self, rows: pl.DataFrame) -> Hashes:
        """Return the key of each of `rows` before any edit, which is what a reviewer's decision names."""
        texts = rows["text"].zip_with(rows["problem"].ne_missing("too_long"), pl.Series([""]))
        texts = self._normalizer.column(texts).str.strip_chars()
        keys = hash_texts(self._plan.evaluation_index.remove_sentences(texts)[0])
        return _add_keys(rows.with_columns(key=keys))["key"].to_numpy()

    def _analyze_texts(self, raw_texts: pl.Series, writer: BatchWriter) -> pl.DataFrame:
        """Return the normalized text, key, counts and failed filter of each of `raw_texts`."""
        texts = self._normalizer.column(raw_texts).str.strip_chars()
        texts, is_shortened, is_evaluation = self._plan.evaluation_index.remove_sentences(texts)
        blocks = (_analyze_block(block, offset, writer) for offset, block in iterate_blocks(texts))
        features = pl.concat(blocks, rechunk=True).with_columns(
            text=texts, is_shortened=is_shortened, is_evaluation=is_evaluation
        )
        word_offset = pl.col("word_count").cum_sum() - pl.col("word_count")
        return (
            features.lazy().with_columns(failed_filter=self._failed_filter, word_offset=word_offset).collect()
        )

    def _identify_languages(
        self, texts: pl.Series, text_indexes: Indexes, rows: pl.DataFrame
    ) -> pl.DataFrame:
        """Label `rows`, whose distinct `texts` are at `text_indexes`."""
        unchecked = {
            "language": pl.lit(self._plan.profile.code),
            "score": pl.lit(None, pl.Float32),
            "keep": pl.lit(True),
            "chat": pl.lit(False),
        }
        if self._identifier is None:
            labels = rows.with_columns(**unchecked)
        elif isinstance(self._identifier, WordIdentifier):
            evidence = self._identifier.compute_log_likelihoods(texts).take(text_indexes, axis=1)
            labels = identify_in_context(self._identifier, evidence, rows)
        else:
            labels = self._identifier.identify(texts)[text_indexes]
        if (is_entry := rows["kind"].eq_missing("glossary")).any():
            # A glossary's terms are rare words, whose language its reader has already determined.
            labels = labels.with_columns(
                pl.when(is_entry).then(value).otherwise(name).alias(name) for name, value in unchecked.items()
            )
        is_foreign = ~(pl.col("keep") | pl.col("chat"))
        return labels.select("language", language_score="score", chat_spelling="chat", is_foreign=is_foreign)

    def _add_reasons(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add the rejection `reason` to `rows`, and drop the columns that only served to compute it."""
        problem, translation_key = pl.col("problem"), pl.col("translation_key")
        is_contaminated = translation_key.is_in(pl.Series(self._plan.evaluation_index.row_keys).implode())
        # A text that lost a sentence no longer matches its translation.
        is_contaminated |= pl.col("is_evaluation") | (pl.col("is_shortened") & (translation_key != 0))
        reason = (
            pl.when(problem.is_not_null())
            .then(problem.str.to_lowercase().str.replace_all("[ -]", "_"))
            .when(is_contaminated)
            .then(pl.lit("evaluation_sentence"))
            # Replies in French or with only an emoji are kept: a conversation with gaps is useless.
            .when(pl.col("chat") & (pl.col("failed_filter") != "empty").fill_null(True))
            .then(None)
            .when(pl.col("kind").eq_missing("glossary") & (pl.col("failed_filter") == "too_short"))
            .then(None)
            .when(pl.col("failed_filter").is_not_null())
            .then("failed_filter")
            .when("is_foreign")
            .then(pl.lit("other_language"))
            .when(translation_key == pl.col("key"))
            .then(pl.lit("untranslated"))
        )
        text = pl.when(problem.is_null()).then("text").otherwise("raw_text")
        temporary = ["raw_text", "problem", "is_evaluation", "failed_filter", "is_foreign"]
        return rows.with_columns(reason=reason, text=text).drop(temporary)


def _analyze_block(block: TextBlock, text_offset: int, writer: BatchWriter) -> pl.DataFrame:
    """Return the keys and filter inputs of `block`, and pass its signatures and shingles to `writer`."""
    rows, hashes = map(np.concatenate, zip(*compute_signatures(block), strict=True))
    writer.add_signatures(rows + text_offset, hashes)
    writer.add_words(block.word_hashes)
    sets = compute_shingle_sets(block)
    writer.add_shingles(text_offset, sets)
    repeated_fractions = np.zeros(len(block.keys), np.float32)
    repeated_fractions[sets.rows] = 1 - sets.sizes / (block.word_counts[sets.rows] - SHINGLE_WORDS + 1)
    return pl.DataFrame(
        {
            "key": block.keys,
            "letter_count": block.letter_counts.astype(np.int32),
            "word_count": block.word_counts.astype(np.int32),
            "repeated_fraction": repeated_fractions,
        }
    )


def _add_keys(rows: pl.DataFrame) -> pl.DataFrame:
    """Add `translation_key`, `pair_key` and `document_key` to `rows`. Each is 0 where it does not apply."""
    translations = rows["translation"]
    if (has_translation := translations.is_not_null()).any():
        translations = translations.str.normalize("NFC").str.strip_chars()
    translation_keys = np.zeros(rows.height, np.uint64)
    translation_keys[has_translation.to_numpy()] = hash_texts(translations.filter(has_translation))
    language_keys = _hash_names(rows["translation_language"], has_translation)
    pair_keys = combine_hashes(rows["key"].to_numpy(), translation_keys, language_keys) * (
        translation_keys != 0
    )
    # A glossary's entries are independent, so each gets its own split.
    is_prose = rows["continuous"] & rows["kind"].ne_missing("glossary")
    document_keys = _hash_names(rows["document"], is_prose | rows["chat"])
    if rows["chat"].any():
        # Repeated messages are distinguished by their document and line.
        message_keys = combine_hashes(rows["key"].to_numpy(), document_keys, rows["line"].to_numpy())
        rows = rows.with_columns(key=pl.when("chat").then(pl.Series(message_keys)).otherwise("key"))
    return rows.with_columns(
        translation=translations,
        translation_key=translation_keys,
        pair_key=pair_keys,
        document_key=document_keys,
    )


def _hash_names(names: pl.Series, mask: pl.Series) -> Hashes:
    """Hash the `names` in `mask`, hex-encoded because `a-1.txt` and `A1.txt` are different documents."""
    runs = names.filter(mask).fill_null("").rle().struct.unnest()
    keys = np.zeros(len(names), np.uint64)
    keys[mask.to_numpy()] = np.repeat(hash_texts(runs["value"].str.encode("hex")), runs["len"].to_numpy())
    return keys
