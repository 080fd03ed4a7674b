"""The manifest of a build, from which its card is rendered, and its summary for the terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from tiwizi.charmodel.model import has_model
from tiwizi.dataset_builders.corpus.documents import build_document_table, format_documents
from tiwizi.dataset_builders.corpus.planning import BuildPlan
from tiwizi.dataset_builders.corpus.shard_writer import REJECTED_DIRECTORY, InputStatistics
from tiwizi.dataset_builders.corpus.versions import CorpusVersion
from tiwizi.details import CorpusDetails, EvaluationSetReference, ReviewSummary, RowCounts
from tiwizi.errors import TiwiziError
from tiwizi.licenses import LICENSE_HINT, UNKNOWN_LICENSE, may_publish
from tiwizi.manifest import DERIVED_CONFIGS, Input, Manifest
from tiwizi.plots import write_bar_chart
from tiwizi.release import ReleaseWriter


def check_nonempty(statistics: Sequence[InputStatistics]) -> None:
    """Raise, naming the rejection reasons, if `statistics` count no kept row."""
    if not any(entry.kept_count for entry in statistics):
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in _count_rejections(statistics).items())
        raise TiwiziError(f"every row was rejected ({reasons}): see samples of them with --audit")


def _count_rejections(statistics: Sequence[InputStatistics]) -> dict[str, int]:
    counts = sum((entry.rejections for entry in statistics), Counter[str]())
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _count_redactions(statistics: Sequence[InputStatistics]) -> dict[str, int]:
    return dict(sorted(sum((entry.redactions for entry in statistics), Counter[str]()).items()))


def _count_rows(statistics: Sequence[InputStatistics]) -> dict[str, int]:
    return {
        "rows_in": sum(entry.read_count for entry in statistics),
        "kept": sum(entry.kept_count for entry in statistics),
        "rejected": sum(entry.rejections.total() for entry in statistics),
        "shortened": sum(entry.shortened_count for entry in statistics),
        "words": sum(entry.word_count for entry in statistics),
    }


def _build_funnel(statistics: Sequence[InputStatistics]) -> RowCounts:
    return RowCounts(**_count_rows(statistics), reasons=_count_rejections(statistics))


def build_manifest(
    plan: BuildPlan,
    release: ReleaseWriter,
    statistics: Sequence[InputStatistics],
    previous: CorpusVersion | None,
    review: ReviewSummary | None,
    documents: pl.DataFrame,
) -> Manifest:
    """Return the manifest of `release`, with its changes since `previous`, and write its funnel plot."""
    recipe = plan.recipe
    inputs = [entry.input.model_copy(update={"rows": entry.kept_count}) for entry in statistics]
    # The card is published, so its figures cover only publishable sources.
    reported = [entry for entry in statistics if entry.input.publishable] or statistics
    funnel = _build_funnel(reported)
    write_bar_chart(
        release.directory / "funnel.svg",
        {"rows read": funnel.rows_in, **funnel.reasons, "rows kept": funnel.kept},
        title="Rows read, rejected and kept",
    )
    has_identifier = recipe.identifier == "glotlid" or (
        recipe.identifier == "builtin" and has_model(plan.profile)
    )
    details = CorpusDetails(
        language_name=plan.profile.name,
        identifier=recipe.identifier if has_identifier else None,
        funnel=funnel,
        redacted=_count_redactions(reported),
        sources={entry.input.name: _build_funnel([entry]) for entry in reported},
        evaluation_sets=[
            EvaluationSetReference(
                name="(private)" if source.private else source.name, revision=source.revision
            )
            for source in plan.evaluation_sets
        ],
        left_out=[
            source.label
            for source in plan.skipped_sources
            if may_publish(source.licence or UNKNOWN_LICENSE) and not source.private
        ],
        changes=previous.compute_changes(release.directory, release.shards, inputs) if previous else None,
        review=review,
        documents=build_document_table(documents.filter("is_published")),
    )
    rejected = {f"rejected_{reason}": count for reason, count in _count_rejections(statistics).items()}
    redacted = {f"redacted_{kind}": count for kind, count in _count_redactions(statistics).items()}
    return Manifest(
        kind="corpus",
        title=recipe.title or f"{plan.profile.name} corpus",
        description=recipe.description,
        language=plan.profile.code,
        recipe=_build_published_recipe(plan, statistics),
        inputs=inputs,
        counts=_count_rows(statistics) | rejected | redacted,
        details=details,
    )


def _build_published_recipe(plan: BuildPlan, statistics: Sequence[InputStatistics]) -> dict[str, Any]:
    """Return the recipe of `plan` without private sources, or skipped ones, whose terms are unknown."""
    private_names = {source.name for source in plan.sources}
    private_names -= {entry.source_name for entry in statistics if not entry.input.private}
    private_names |= {
        evaluation_set.name for evaluation_set in plan.evaluation_sets if evaluation_set.private
    }
    published = {
        key: [
            source
            for source in getattr(plan.recipe, key)
            if source not in plan.skipped_sources and source.label not in private_names
        ]
        for key in ("sources", "evaluation_sets")
    }
    recipe = plan.recipe.model_copy(update=published | {"skip": []}).dump_portable()
    for key in published:
        # The names of excluded files must not be published either.
        recipe[key] = [
            {
                name: value
                for name, value in source.items()
                if value not in (None, "", []) and name != "exclude"
            }
            for source in recipe[key]
        ]
    recipe.pop("exclude", None)
    return recipe


def format_summary(manifest: Manifest, out: Path) -> Iterator[str]:
    """Yield the lines that summarize `manifest`, whose release is in the directory `out`."""
    counts = manifest.counts
    yield f"{out}: {counts['kept']:,} rows kept of {counts['rows_in']:,}, {counts['words']:,} words"
    split_sizes: dict[str, Counter[str]] = {}
    for shard in manifest.shards:
        split_sizes.setdefault(shard.config, Counter())[shard.split] += shard.rows
    for config in sorted(split_sizes, key=lambda name: (name != "default", name)):
        yield f"  {config}: " + ", ".join(
            f"{size:,} {split}" for split, size in split_sizes[config].most_common()
        )
    if counts["rejected"]:
        yield f"Rejected rows, with their reasons, are in {out / REJECTED_DIRECTORY}:"
        yield from (
            f"  {count:>9,} {reason}" for reason, count in _select_counts(counts, "rejected_").items()
        )
    yield from format_documents(out)
    if redacted := [f"{count:,} {kind}" for kind, count in _select_counts(counts, "redacted_").items()]:
        yield f"Redacted: {', '.join(redacted).replace('_', ' ')}."
    changes = manifest.get_details(CorpusDetails).changes
    config_changes = changes.configs if changes else {}
    if moved_count := sum(
        change.moved for config, change in config_changes.items() if config not in DERIVED_CONFIGS
    ):
        yield f"{moved_count:,} rows changed split since the previous version."
    if unused := [source.name for source in manifest.inputs if not source.rows]:
        yield f"No row was kept from {', '.join(unused)}."
    if all(shard.split == "train" for shard in manifest.shards):
        yield "Nothing is held out: the text is short or all variants, or the previous splits were kept."
        yield "To reassign the splits, build with --redraw."
    for reason, names in _group_withheld_inputs(manifest.inputs).items():
        yield f"Rows of {', '.join(names)} load on this machine and are never published: {reason}."


def _select_counts(counts: dict[str, int], prefix: str) -> dict[str, int]:
    return {key.removeprefix(prefix): count for key, count in counts.items() if key.startswith(prefix)}


def _group_withheld_inputs(inputs: list[Input]) -> dict[str, list[str]]:
    """Return the names of the unpublishable `inputs`, by reason."""
    names: dict[str, list[str]] = {}
    for source in inputs:
        if source.private:
            reason = "they are private"
        elif source.licence == UNKNOWN_LICENSE:
            reason = f"their license is unknown; {LICENSE_HINT}"
        else:
            reason = "their terms forbid it"
        if source.rows and not source.publishable:
            names.setdefault(reason, []).append(source.name)
    return names
