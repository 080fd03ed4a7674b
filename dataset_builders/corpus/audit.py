"""`audit`: samples of the rows that a build would reject, and of the kept rows closest to each threshold."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from tiwizi.dataset_builders.corpus.batches import Batch
from tiwizi.dataset_builders.corpus.deduplication import DUPLICATE_REASONS
from tiwizi.dataset_builders.corpus.executors import preprocess_sources
from tiwizi.dataset_builders.corpus.planning import BuildPlan, plan_build
from tiwizi.dataset_builders.corpus.preprocessing import build_filters
from tiwizi.dataset_builders.corpus.recipe import CorpusRecipe
from tiwizi.dataset_builders.corpus.split_assignment import RowAssignments, deduplicate_and_split
from tiwizi.utils.files import get_cache_directory

_MAX_TEXT_WIDTH = 160
_COLUMNS = ["text", "file", "line", "key", "retained_key", "similarity", "language", "language_score"]


def audit(recipe: CorpusRecipe, samples: int = 5) -> list[str]:
    """Return the lines of a report on `recipe`, with `samples` rows per reason. No release is written."""
    plan = plan_build(recipe)
    with tempfile.TemporaryDirectory(dir=get_cache_directory("audits")) as scratch_directory:
        batches = preprocess_sources(plan, Path(scratch_directory))
        assignments = deduplicate_and_split(plan, batches, previous=None)
        return list(_format_report(plan, batches, assignments, samples))


def _format_report(
    plan: BuildPlan, batches: Sequence[Batch], assignments: RowAssignments, sample_size: int
) -> Iterator[str]:
    # For each reason, a score that grows as a row approaches rejection.
    scores: dict[str, pl.Expr] = {
        rule.name: rule.metric / rule.threshold for rule in build_filters(plan.profile, plan.recipe.filters)
    }
    scores["other_language"] = pl.when(~pl.col("chat_spelling")).then(1 - pl.col("language_score"))
    reason_counts: Counter[str | None] = Counter()
    cluster_sizes: Counter[int] = Counter()
    rejected_frames, borderline_frames = [], []
    for batch in batches:
        rows = _read_annotated_rows(assignments, batch)
        reason_counts.update(dict(rows["reason"].value_counts().iter_rows()))
        rejected_frames.append(
            _sample_groups(rows.drop_nulls("reason").select("reason", *_COLUMNS), "reason", sample_size)
        )
        kept = rows.filter(pl.col("reason").is_null(), "is_retained", ~pl.col("chat"))
        cluster_sizes.update(dict(kept["cluster"].value_counts().iter_rows()))
        for name, score in scores.items():
            scored = kept.select(*_COLUMNS, reason=pl.lit(name), score=score.cast(pl.Float64))
            borderline_frames.append(
                scored.filter(pl.col("score") > 0).top_k(sample_size, by=["score", "key"])
            )
    rejected = _sample_groups(pl.concat(rejected_frames), "reason", sample_size)
    borderline = pl.concat(borderline_frames)
    del cluster_sizes[0]
    largest_clusters = dict(sorted(cluster_sizes.items(), key=lambda item: (-item[1], item[0]))[:sample_size])
    retained, members = _look_up_rows(
        batches, assignments, rejected["retained_key"], list(largest_clusters), sample_size
    )

    yield f"{reason_counts.total():,} rows read, {reason_counts.pop(None, 0):,} would be kept"
    for reason in sorted(
        {*filter(None, reason_counts), *scores}, key=lambda name: (-reason_counts[name], name)
    ):
        show_language = reason == "other_language"
        yield f"\n{reason}: {reason_counts[reason]:,} rejected"
        for row in rejected.filter(reason=reason).iter_rows(named=True):
            yield _format_row("drop", row, show_language)
            if reason in DUPLICATE_REASONS:
                relation = f"{row['similarity']:.0%} similar to" if row["similarity"] else "overlaps"
                yield _format_row(f"  {relation}", retained[row["retained_key"]])
        closest = borderline.filter(reason=reason).sort("score", "key", descending=True).head(sample_size)
        yield from (_format_row("keep", row, show_language) for row in closest.iter_rows(named=True))
    for cluster, size in largest_clusters.items():
        yield f"\ncluster of {size:,} variants or lines of books: all kept, in one split"
        yield from (_format_row("keep", row) for row in members.filter(cluster=cluster).iter_rows(named=True))


def _read_annotated_rows(assignments: RowAssignments, batch: Batch) -> pl.DataFrame:
    return assignments.annotate_batch(batch).cast(dict.fromkeys(["file", "language", "reason"], pl.String))


def _sample_groups(rows: pl.DataFrame, column: str, sample_size: int) -> pl.DataFrame:
    """Sample `rows` for each value of `column`. Keys are hashes, so their order is pseudorandom."""
    return rows.unique([column, "key"], maintain_order=True).sort("key").group_by(column).head(sample_size)


def _look_up_rows(
    batches: Sequence[Batch],
    assignments: RowAssignments,
    keys: pl.Series,
    clusters: list[int],
    sample_size: int,
) -> tuple[dict[int, dict[str, object]], pl.DataFrame]:
    """Return the retained row for each of `keys`, and `sample_size` members of each of `clusters`."""
    rows_by_key: dict[int, dict[str, object]] = {}
    members = []
    for batch in batches:
        rows = _read_annotated_rows(assignments, batch).filter(pl.col("reason").is_null(), "is_retained")
        rows = rows.select("cluster", *_COLUMNS)
        matches = rows.filter(pl.col("key").is_in(keys.implode()))
        rows_by_key |= {row["key"]: row for row in matches.iter_rows(named=True)}
        in_clusters = pl.col("cluster").is_in(pl.Series(clusters, dtype=pl.UInt64).implode())
        members.append(_sample_groups(rows.filter(in_clusters), "cluster", sample_size))
    return rows_by_key, _sample_groups(pl.concat(members), "cluster", sample_size)


def _format_row(label: str, row: dict[str, object], show_language: bool = False) -> str:
    text = str(row["text"])
    text = text[:_MAX_TEXT_WIDTH] + "…" * (len(text) > _MAX_TEXT_WIDTH)
    language = f", {row['language']} {row['language_score']:.2f}" if show_language else ""
    line = f"  {label}  {text}  [{row['file']}:{row['line']}{language}]"
    # An unreadable row may contain terminal escape sequences.
    return "".join(char if char.isprintable() or char == "\u200c" else ascii(char)[1:-1] for char in line)
