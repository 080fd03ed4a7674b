"""Fetching a recipe's sources, and dividing them into chunks that any process can preprocess."""

import json
import shlex
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from tiwizi import __version__
from tiwizi.dataset_builders.corpus.decontamination import EvaluationIndex, read_evaluation_sets
from tiwizi.dataset_builders.corpus.hashing import slice_by_size
from tiwizi.dataset_builders.corpus.recipe import CorpusRecipe
from tiwizi.dataset_builders.corpus.review_decisions import add_reviewed_letters
from tiwizi.dataset_builders.readers import Part
from tiwizi.dataset_builders.sources import FetchedSource, Source
from tiwizi.dataset_builders.sources.fetching import (
    check_parts,
    check_remote_files,
    fetch_listing,
    list_source,
)
from tiwizi.dataset_builders.sources.listing import Exclusions, Listing, reject_unmatched_patterns
from tiwizi.decisions import Decisions
from tiwizi.errors import TiwiziError, require_extra
from tiwizi.manifest import Input
from tiwizi.profiles import Profile, load_profile
from tiwizi.utils.files import hash_path, hash_text
from tiwizi.utils.logging import logger

MAX_CORPUS_BYTES = 10 * 10**9
"""Of all sources together. PDFs do not count, because they have little text for their size."""
MAX_CORPUS_ROWS = 50_000_000
_CHUNK_BYTES = 32 << 20
_CHECK_CONCURRENCY = 8


@dataclass(frozen=True)
class Chunk:
    """Consecutive `parts` of one source: the unit of parallel work and of resumption."""

    source_index: int
    parts: list[Part]
    name: str


@dataclass(frozen=True)
class BuildPlan:
    """A recipe with its profile loaded, its sources fetched and its evaluation sets indexed."""

    recipe: CorpusRecipe
    profile: Profile
    sources: list[FetchedSource]
    skipped_sources: list[Source]
    evaluation_sets: list[Input]
    evaluation_index: EvaluationIndex
    decisions: Decisions

    def list_chunks(self) -> list[Chunk]:
        """Divide each source at file boundaries. A chunk's name does not depend on the other sources."""
        execution = self.recipe.execution
        # An executor's task is already one of the workers.
        task_count, workers = (1, execution.workers) if execution.executor == "none" else (execution.tasks, 1)
        chunks = []
        for index, fetched in enumerate(self.sources):
            sizes = np.array([part.size for part in fetched.parts])
            max_bytes = min(_CHUNK_BYTES, int(sizes.sum()) // task_count + 1)
            # Sorting needs all the files of a source in one chunk.
            spans = [slice(0, len(sizes))] if fetched.source.order_column else slice_by_size(sizes, max_bytes)
            prefix = _hash_source(fetched)
            parts = [
                replace(part, workers=workers) if part.format == "pdf" else part for part in fetched.parts
            ]
            chunks += [Chunk(index, parts[span], f"{prefix}-{span.start}-{span.stop}") for span in spans]
        return chunks

    def compute_fingerprint(self) -> str:
        """Hash the settings that affect the preprocessed rows of every source."""
        inputs = [evaluation_set.model_dump() for evaluation_set in self.evaluation_sets]
        recipe = self.recipe.model_dump(include={"evaluation_sets", "identifier", "filters"})
        settings = [hash_path(self.profile.directory), recipe, inputs, self.decisions.compute_fingerprint()]
        return hash_text(json.dumps([__version__, *settings]))[:16]


def _hash_source(fetched: FetchedSource) -> str:
    source = fetched.source
    extras = [hash_path(Path(location)) for location in (source.font_keys, *source.word_lists) if location]
    files = [[part.name, *map(str, part.companions)] for part in fetched.parts]
    return hash_text(json.dumps([source.model_dump(), fetched.input.model_dump(), extras, files]))[:16]


def plan_build(recipe: CorpusRecipe, decisions: Decisions | None = None) -> BuildPlan:
    """Check and fetch the sources and the evaluation sets of `recipe`. `decisions` are a reviewer's."""
    decisions = decisions or Decisions()
    if recipe.deduplication.engine == "text-dedup":
        require_extra("text-dedup", "text_dedup")
    if recipe.execution.executor != "none":
        require_extra("scale", "datatrove")
    profile = load_profile(recipe.lang)
    skipped_sources = [
        source
        for source in (*recipe.sources, *recipe.evaluation_sets)
        if source.label in recipe.skip or source.is_absent
    ]
    for source in skipped_sources:
        if source.label not in recipe.skip:
            logger.info(f"{source.label} is skipped: provide a local copy with --source {source.label}=PATH")
    if all(source in skipped_sources for source in recipe.sources):
        raise TiwiziError("every source is skipped or absent, so there is nothing to build")
    sources, evaluation_sets = _fetch_sources(recipe, profile, skipped_sources)
    # The manifest records the recipe, and must not name a source that was excluded entirely.
    retained = [*skipped_sources, *(fetched.source for fetched in sources)]
    recipe = recipe.model_copy(
        update={"sources": [source for source in recipe.sources if source in retained]}
    )
    byte_count = sum(part.size for source in sources for part in source.parts if part.format != "pdf")
    check_corpus_limits(byte_count=byte_count)
    index = read_evaluation_sets(evaluation_sets, profile, uses_identifier=recipe.identifier != "none")
    sources = [add_reviewed_letters(source, decisions) for source in sources]
    evaluation_inputs = [fetched.input for fetched in evaluation_sets]
    return BuildPlan(recipe, profile, sources, skipped_sources, evaluation_inputs, index, decisions)


def check_corpus_limits(*, row_count: int = 0, byte_count: int = 0) -> None:
    """Raise if `row_count` exceeds `MAX_CORPUS_ROWS`, or `byte_count` exceeds `MAX_CORPUS_BYTES`."""
    if row_count > MAX_CORPUS_ROWS or byte_count > MAX_CORPUS_BYTES:
        limit = (
            f"{MAX_CORPUS_ROWS:,} rows" if row_count > MAX_CORPUS_ROWS else f"{MAX_CORPUS_BYTES / 1e9:g} GB"
        )
        raise TiwiziError(f"the sources exceed the limit of {limit} for a corpus")


def _fetch_sources(
    recipe: CorpusRecipe, profile: Profile, skipped_sources: list[Source]
) -> tuple[list[FetchedSource], list[FetchedSource]]:
    """Return the sources and the evaluation sets. All are checked before the first one is downloaded."""
    active = [source for source in recipe.sources if source not in skipped_sources]
    entries = [(source, recipe.exclude) for source in active]
    entries += [(source, []) for source in recipe.evaluation_sets if source not in skipped_sources]
    listings: dict[int, Listing] = {}
    fetched: dict[int, FetchedSource] = {}

    def fetch_entry(index: int) -> None:
        source, patterns = entries[index]
        fetched[index] = fetch_listing(listings[index], source, profile, patterns)
        check_parts(fetched[index])

    def check_entry(index: int) -> None:
        source, patterns = entries[index]
        listings[index] = listing = list_source(source, profile)
        if listing.remote_files:
            check_remote_files(
                listing, source, profile, Exclusions(source.exclude + patterns, source.location)
            )
        else:
            fetch_entry(index)

    def run_steps(steps: dict[int, Callable[[], None]]) -> None:
        failures = []
        for index, step in steps.items():
            try:
                step()
            except TiwiziError as error:
                failures.append((entries[index][0], error))
        if failures:
            raise TiwiziError(describe_failures(failures, recipe))

    # Remote sources are checked concurrently: each may spend all its retries on an unreachable server.
    with ThreadPoolExecutor(_CHECK_CONCURRENCY) as pool:
        run_steps(
            {
                index: partial(check_entry, index)
                if Path(source.location).exists()
                else pool.submit(check_entry, index).result
                for index, (source, _) in enumerate(entries)
            }
        )
    run_steps({index: partial(fetch_entry, index) for index in range(len(entries)) if index not in fetched})

    results = [fetched[index] for index in range(len(entries))]
    sources, evaluation_sets = results[: len(active)], results[len(active) :]
    matched = {pattern for source in sources for pattern in source.matched_patterns}
    names = [part.name for source in sources for part in source.parts]
    reject_unmatched_patterns([pattern for pattern in recipe.exclude if pattern not in matched], names)
    if not names:
        raise TiwiziError("the exclude patterns leave no file to read")
    for source in sources:
        if not source.parts:
            logger.info(f"{source.name} is skipped: the exclude patterns match all its files")
    return [source for source in sources if source.parts], evaluation_sets


def describe_failures(failures: Sequence[tuple[Source, TiwiziError]], recipe: CorpusRecipe) -> str:
    """Return one message for all `failures`, with the `--skip` flags that skip their sources."""
    failed = [source for source, _ in failures]
    can_skip = any(source not in failed for source in recipe.sources)
    flags = " ".join(f"--skip {shlex.quote(source.label)}" for source in failed if source.name and can_skip)
    if len(failures) == 1:
        return f"{failures[0][1]}" + (f" (to build without it: {flags})" if flags else "")
    lines = [f"({number}) {error}" for number, (_, error) in enumerate(failures, 1)]
    remedy = [f"(to build without them: {flags})"] if flags else []
    return "\n".join([f"{len(failures)} sources failed:", *lines, *remedy])
