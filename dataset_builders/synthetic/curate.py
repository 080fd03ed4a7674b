"""`curate`: filters existing instruction datasets."""

from collections import Counter
from pathlib import Path

from tiwizi.dataset_builders.synthetic.deduplication import BLOCK_SIZE
from tiwizi.dataset_builders.synthetic.export import count_rejections, format_counts, write_release
from tiwizi.dataset_builders.synthetic.filters import Filters, open_client
from tiwizi.dataset_builders.synthetic.loading import load_source
from tiwizi.dataset_builders.synthetic.recipes import CurateRecipe
from tiwizi.dataset_builders.synthetic.rows import Row, select_kept
from tiwizi.errors import TiwiziError
from tiwizi.manifest import Input, Manifest, merge_provenance
from tiwizi.release import check_replaceable
from tiwizi.utils.logging import track_progress


def curate(recipe: CurateRecipe, out: str | Path) -> Manifest:
    """Redact, normalize, deduplicate and optionally judge instruction datasets, and write a release.

    Args:
        recipe: The sources, their language and the filters.
        out: The release directory. The judge's replies are cached in `<out>.work`.
    """
    out = Path(out)
    check_replaceable(out, "instructions")
    rows, inputs = load_sources(recipe)
    with open_client(recipe, out, cache_only=recipe.export) as client:
        filters = Filters(recipe, client, out)
        with track_progress(rows, description="filtering", total=len(rows), unit="row") as bar:
            for start in range(0, len(rows), BLOCK_SIZE):
                filters.apply(block := rows[start : start + BLOCK_SIZE])
                bar.update(len(block))
        replies = {row: filters.request_scores(row) for row in select_kept(rows)}
        for row in track_progress(replies, description="judging", unit="row") if filters.judge else replies:
            filters.apply_scores(row, replies[row])
        client.raise_if_aborted()
    kept_counts = Counter(row.input_source for row in select_kept(rows))
    if not kept_counts:
        reasons = format_counts(count_rejections(rows))
        raise TiwiziError(f"no row was kept: {reasons}" if rows else "the sources have no rows")
    inputs = [source.model_copy(update={"rows": kept_counts[source]}) for source in inputs]
    unjudged_count = sum(row.awaits_judge for row in rows)
    shortfall = f"{unjudged_count:,} rows still to be judged" if unjudged_count else None
    return write_release(recipe, out, rows, inputs, filters=filters, client=client, shortfall=shortfall)


def load_sources(recipe: CurateRecipe) -> tuple[list[Row], list[Input]]:
    """Return the rows and inputs of `recipe.sources`, publishable rows first: the first duplicate is kept."""
    sources = [
        source.model_copy(update={"columns": source.columns or recipe.columns}) for source in recipe.sources
    ]
    loaded = [load_source(source, recipe.licence, recipe.credit) for source in sources]
    rows = sorted((row for rows, _ in loaded for row in rows), key=lambda row: not row.publishable)
    return rows, merge_provenance(*(inputs for _, inputs in loaded))
