"""The kept and rejected rows of a release as one table, and the queries of the review page over it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl
from pydantic import BaseModel, ConfigDict

from tiwizi.dataset_builders.corpus.hashing import format_ids, hash_splitmix64, hash_texts, parse_ids
from tiwizi.decisions import Decisions, is_overridable
from tiwizi.errors import TiwiziError
from tiwizi.manifest import DERIVED_CONFIGS, LOCAL_PREFIX, Input, Manifest, Shard
from tiwizi.normalize import Normalizer
from tiwizi.pii_redaction import redact_texts
from tiwizi.profiles import Profile

MAX_RELEASE_BYTES = 1_000_000_000
"""Of the files that are read. The table is in memory, and takes several times as much."""
DROPPED_REASONS = ["dropped_in_review", "dropped in review"]
_NEUTRAL_DOUBT = 0.5
"""For a row that a rule rejected, which has no score of its own."""
_SCHEMA = pl.Schema(
    {
        "id": pl.String(),
        # For a conversation, its messages joined.
        "text": pl.String(),
        "messages": pl.List(pl.Struct({"role": pl.String, "content": pl.String})),
        "source": pl.String(),
        "document": pl.String(),
        "page": pl.UInt32(),
        # Null for a kept row.
        "reason": pl.String(),
        "language": pl.String(),
        "score": pl.Float64(),
        # Translations, or the judge's explanation.
        "note": pl.String(),
        "is_withheld": pl.Boolean(),
        # From 0 to 1: how likely it is that keeping or rejecting the row was wrong.
        "doubt": pl.Float64(),
    }
)


class Query(BaseModel):
    """What the page asks to list. An empty string matches every row."""

    model_config = ConfigDict(extra="forbid")

    view: Literal["doubtful", "sample", "browse"]
    search: str = ""
    status: Literal["", "kept", "rejected", "reviewed"] = ""
    source: str = ""
    document: str = ""
    reason: str = ""
    min_score: float | None = None
    max_score: float | None = None
    offset: int | None = None
    """None for the first row that still needs a decision."""


class RowTable:
    """The rows of the release `manifest` in `directory`. `seed` orders the random sample."""

    def __init__(
        self, directory: Path, manifest: Manifest, profile: Profile, decisions: Decisions, seed: int
    ) -> None:
        self._normalizer = Normalizer(profile)
        load_rows = _load_corpus if manifest.kind == "corpus" else _load_instructions
        rows = load_rows(directory, manifest).rechunk()
        reasons = rows["reason"].drop_nulls().unique()
        overridable = [reason for reason in reasons if is_overridable(reason)]
        is_kept, names = pl.col("reason").is_null(), _map_input_names(manifest.inputs)
        private_names = [source.name for source in manifest.inputs if source.private]
        is_private = pl.col("source").is_in(private_names)
        if manifest.private and getattr(manifest.details, "generated", False):
            # The source of a generated row is a model, even if the row quotes a private passage.
            is_private = pl.col("is_withheld").fill_null(False)
        seed_hash = hash_splitmix64(np.array([seed]))
        rows = rows.with_row_index().with_columns(
            # A row without text is a call that failed.
            is_reviewable=(is_kept | pl.col("reason").is_in(overridable + DROPPED_REASONS))
            & (pl.col("text") != ""),
            private=is_private,
            source=pl.col("source").replace(names),
            doubt=pl.when(is_kept | pl.col("reason").is_in(overridable)).then("doubt"),
            lowercase=pl.col("text").str.to_lowercase(),
            sample_key=hash_splitmix64(parse_ids(rows["id"]) ^ seed_hash),
        )
        self.rows = rows.with_columns(
            document_row_count=is_kept.sum().over("source", "document"),
            original=self._find_original_ids(rows, decisions),
        )
        self.sources: list[str] = sorted(self.rows["source"].drop_nulls().unique())
        self.reasons: list[str] = sorted(reasons)

    def _find_original_ids(self, rows: pl.DataFrame, decisions: Decisions) -> pl.Expr:
        """Return, for each of `rows` that a rebuild made from an edit, the id that it has in its source."""
        verdicts = [verdict for verdict in decisions.rows.values() if not verdict.follows_edit]
        edits = {verdict.row_id: "\n".join(verdict.edited) for verdict in verdicts if verdict.edited}
        for row_id in rows.filter(pl.col("id").is_in(list(edits)))["id"].unique():
            del edits[row_id]
        if not edits:
            return pl.lit(None, pl.String)
        normalized = [self._normalizer(text) for text, _ in redact_texts(list(edits.values()))]
        texts = pl.Series([*edits.values(), *normalized])
        # These hashes ignore case, punctuation and spacing.
        ids = dict(zip(hash_texts(texts).tolist(), list(edits) * 2, strict=True))
        original = pl.lit(pl.Series(hash_texts(rows["text"]))).replace_strict(ids, default=None)
        return pl.when(pl.col("reason").is_null()).then(original)

    def search(self, query: Query, decisions: Decisions) -> pl.DataFrame:
        """Return the `index` of each row that matches `query`, in order, with whether it `is_pending`."""
        rows, source_id = self.rows.lazy(), pl.coalesce("original", "id")
        verdicts = decisions.rows.values()
        reviewed_ids = [
            verdict.row_id for verdict in verdicts if verdict.is_sampled or query.view != "sample"
        ]
        is_reviewed = source_id.is_in(pl.Series(reviewed_ids, dtype=pl.String).implode())
        if query.view == "sample":
            # The card describes the published rows. A filter would bias its error rate.
            rows = rows.filter(pl.col("reason").is_null())
            rows = rows.filter(pl.col("is_withheld") == pl.col("is_withheld").all()).sort("sample_key")
        else:
            rows = rows.filter(self._build_conditions(query, is_reviewed) or True)
        if query.view == "doubtful":
            rows = rows.filter("is_reviewable", pl.col("doubt").is_not_null())
            rows = rows.sort("doubt", "sample_key", descending=True).filter(pl.col("id").is_first_distinct())
        return rows.select("index", is_pending=~is_reviewed).collect()

    def _build_conditions(self, query: Query, is_reviewed: pl.Expr) -> list[pl.Expr]:
        search, document = query.search.strip(), pl.col("document").str.to_lowercase()
        spellings = list({search.lower(), self._normalizer(search).lower() or search})
        statuses = {
            "kept": pl.col("reason").is_null(),
            "rejected": pl.col("reason").is_not_null(),
            "reviewed": is_reviewed & pl.col("is_reviewable"),
        }
        conditions = [
            (search, pl.col("lowercase").str.contains_any(spellings)),
            (query.status, statuses.get(query.status, pl.lit(True))),
            (query.source, pl.col("source") == query.source),
            (query.document, document.str.contains(query.document.strip().lower(), literal=True)),
            (query.reason, pl.col("reason") == query.reason),
            (query.min_score is not None, pl.col("score") >= (query.min_score or 0)),
            (query.max_score is not None, pl.col("score") <= (query.max_score or 0)),
        ]
        return [condition for is_set, condition in conditions if is_set]


def _map_input_names(inputs: Sequence[Input]) -> dict[str, str]:
    """Map each input's name to its source's: a corpus qualifies the rows that have terms of their own."""
    return {
        source.name: source.name.removesuffix(suffix)
        for source in inputs
        for suffix in (f" ({source.licence})", " (private)", f" ({source.licence}, private)")
        if source.name.endswith(suffix)
    }


def _conform(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the columns of `_SCHEMA`, null where `rows` lack one."""
    return rows.select(
        (pl.col(name) if name in rows.columns else pl.lit(None)).cast(dtype).alias(name)
        for name, dtype in _SCHEMA.items()
    )


def _read_shards(directory: Path, shards: Sequence[Shard]) -> list[pl.DataFrame]:
    return [
        pl.read_parquet(directory / shard.path, glob=False).with_columns(
            is_withheld=shard.path.startswith(LOCAL_PREFIX)
        )
        for shard in shards
    ]


def _check_size(directory: Path, shards: Sequence[Shard], rejected_paths: Sequence[Path]) -> None:
    paths = [*(directory / shard.path for shard in shards), *rejected_paths]
    if (byte_count := sum(path.stat().st_size for path in paths)) > MAX_RELEASE_BYTES:
        raise TiwiziError(
            f"{directory} has {byte_count / 1e9:.1f} GB of rows, and review opens at most "
            f"{MAX_RELEASE_BYTES / 1e9:g} GB: build and review fewer sources, then copy the decisions file"
        )


def _load_corpus(directory: Path, manifest: Manifest) -> pl.DataFrame:
    shards = [shard for shard in manifest.shards if shard.config not in DERIVED_CONFIGS]
    rejected_paths = sorted((directory / LOCAL_PREFIX / "rejected").glob("*.parquet"))
    _check_size(directory, shards, rejected_paths)
    frames = _read_shards(directory, shards)
    rejected = [pl.read_parquet(path, glob=False) for path in rejected_paths]
    # The rejection log of earlier releases has neither column.
    rejected = [
        rows if "id" in rows.columns else rows.with_columns(id=_compute_ids(rows), document="file")
        for rows in rejected
    ]
    rows = pl.concat(
        [*(rows for rows in frames if "translation" not in rows.columns), *rejected], how="diagonal_relaxed"
    )
    if pairs := [rows.select("text", "translation") for rows in frames if "translation" in rows.columns]:
        translations = pl.concat(pairs).pipe(lambda pairs: pairs.with_columns(id=_compute_ids(pairs)))
        notes = translations.group_by("id").agg(note=pl.col("translation").str.join("\n"))
        rows = rows.join(notes, on="id", how="left", maintain_order="left")
    score = pl.min_horizontal(pl.col("^(language_score|ocr_confidence)$"))
    rows = _conform(rows.with_columns(score=score))
    # The score is the probability that the row is good text in the language, which a rule may have overruled.
    score, reason = pl.col("score").fill_null(1), pl.col("reason")
    weight = pl.when(reason == "other_language").then(1).otherwise(_NEUTRAL_DOUBT)
    doubt = pl.when(reason.is_null()).then(1 - score).otherwise(weight * score)
    return rows.with_columns(doubt=doubt, score=pl.col("score").round(2))


def _compute_ids(rows: pl.DataFrame) -> pl.Series:
    return format_ids(hash_texts(rows["text"]))


def _load_instructions(directory: Path, manifest: Manifest) -> pl.DataFrame:
    shards = [shard for shard in manifest.shards if shard.config == "default"]
    rejected_paths = list((directory / LOCAL_PREFIX).glob("rejected.jsonl"))
    _check_size(directory, shards, rejected_paths)
    frames = [
        # A preference pair is reviewed by its chosen answer.
        rows if "messages" in rows.columns else rows.with_columns(messages=pl.concat_list("prompt", "chosen"))
        for rows in _read_shards(directory, shards)
    ]
    columns = {name: _SCHEMA[name] for name in ("id", "messages", "source", "reason", "score")}
    records = [json.loads(line) for path in rejected_paths for line in path.read_bytes().splitlines()]
    frames.append(pl.DataFrame(records, columns | {"judge_reason": pl.String, "withheld": pl.Boolean}))
    message = pl.struct(pl.element().struct.field("role", "content"))
    rows = pl.concat(
        _conform(
            rows.rename({"judge_reason": "note", "withheld": "is_withheld"}, strict=False).with_columns(
                pl.col("messages").list.eval(message), document="source"
            )
        )
        for rows in frames
    )
    # Scores run from 1 to 5, and those near the threshold could have fallen on either side of it.
    distance = (pl.col("score") - (manifest.recipe.get("min_score") or 0)).abs() / 4
    unscored_doubt = pl.when(pl.col("reason").is_null()).then(0).otherwise(_NEUTRAL_DOUBT)
    return rows.with_columns(
        text=pl.col("messages")
        .list.eval(pl.element().struct.field("content"))
        .list.join("\n")
        .str.strip_chars(),
        doubt=(1 - distance).fill_null(unscored_doubt),
        score=pl.col("score").round(2),
    )
