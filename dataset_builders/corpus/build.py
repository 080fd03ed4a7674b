"""`build`: from a recipe to a corpus release."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tiwizi.dataset_builders.corpus.documents import write_documents
from tiwizi.dataset_builders.corpus.executors import preprocess_sources
from tiwizi.dataset_builders.corpus.planning import BuildPlan, plan_build
from tiwizi.dataset_builders.corpus.recipe import CorpusRecipe
from tiwizi.dataset_builders.corpus.reporting import build_manifest, check_nonempty
from tiwizi.dataset_builders.corpus.review_decisions import summarize_review
from tiwizi.dataset_builders.corpus.shard_writer import ShardWriter
from tiwizi.dataset_builders.corpus.split_assignment import deduplicate_and_split
from tiwizi.dataset_builders.corpus.versions import CorpusVersion, write_split_history
from tiwizi.decisions import read_decisions
from tiwizi.errors import TiwiziError
from tiwizi.manifest import Manifest
from tiwizi.release import check_replaceable, create_release
from tiwizi.utils.files import get_work_directory
from tiwizi.utils.logging import track_progress

_DISCARDED_DIRECTORY = "prepared-discarded"


def build(recipe: CorpusRecipe, out: str | Path) -> Manifest:
    """Normalize, filter, deduplicate and split text into a corpus release, and return its manifest.

    Args:
        recipe: the sources and the settings.
        out: the release directory. A corpus that is already there is replaced, and its splits are kept.
    """
    out = Path(out)
    replaced_manifest = check_replaceable(out, "corpus")
    if recipe.previous:
        previous: CorpusVersion | None = CorpusVersion.open(recipe.previous)
    else:
        previous = CorpusVersion.from_replaced_release(out, replaced_manifest)
    plan = plan_build(recipe, read_decisions(out, *filter(None, [recipe.previous])))
    _check_sources_outside(plan, out)
    with create_release(out) as release:
        with _open_scratch_directory(plan, out) as scratch_directory:
            batches = preprocess_sources(plan, scratch_directory)
            assignments = deduplicate_and_split(plan, batches, previous or _open_source_corpus(plan))
            writer = ShardWriter(plan, assignments.terms.inputs, release, scratch_directory)
            for batch in track_progress(batches, description="writing", total=len(batches), unit="batch"):
                writer.add_rows(assignments.annotate_batch(batch), plan.sources[batch.source_index])
            statistics = writer.finish()
            review = summarize_review(plan.decisions, plan.sources, batches)
        check_nonempty(statistics)
        documents = write_documents(writer.document_counts, release.directory)
        write_split_history(release.directory, release.shards, None if recipe.splits.redraw else previous)
        return release.finish(build_manifest(plan, release, statistics, previous, review, documents))


def _open_source_corpus(plan: BuildPlan) -> CorpusVersion | None:
    """Open the first corpus among the sources, to keep its splits: its rows no longer identify books."""
    locations = (source.corpus_location for source in plan.sources)
    return next((CorpusVersion.open(location) for location in locations if location), None)


def _check_sources_outside(plan: BuildPlan, out: Path) -> None:
    directory = out.resolve()
    for source in plan.sources:
        # A source may have thousands of files in one directory, and only a link can lead out of it.
        paths = {part.path if part.path.is_symlink() else part.path.parent for part in source.parts}
        if any(path.resolve().is_relative_to(directory) for path in paths):
            raise TiwiziError(
                f"{source.name} is read from {out}, which the build would replace: choose another --out"
            )


@contextmanager
def _open_scratch_directory(plan: BuildPlan, out: Path) -> Iterator[Path]:
    """Yield the directory for the chunks of `plan`. It is kept after a failure, so that a rerun resumes."""
    work_directory = get_work_directory(out)
    scratch_directory = work_directory / f"prepared-{plan.compute_fingerprint()}"
    shutil.rmtree(work_directory / _DISCARDED_DIRECTORY, ignore_errors=True)
    for stale_directory in set(work_directory.glob("prepared-" + "[0-9a-f]" * 16)) - {scratch_directory}:
        _discard_directory(stale_directory)
    scratch_directory.mkdir(mode=0o700, exist_ok=True)
    try:
        yield scratch_directory
        _discard_directory(scratch_directory)
    finally:
        for directory in (*scratch_directory.glob("*.partial"), scratch_directory, work_directory):
            with suppress(OSError):
                directory.rmdir()


def _discard_directory(directory: Path) -> None:
    """Rename `directory` before deleting it, so that a partly deleted chunk is never taken as complete."""
    shutil.rmtree(directory.rename(directory.with_name(_DISCARDED_DIRECTORY)))
