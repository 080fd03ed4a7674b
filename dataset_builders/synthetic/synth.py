"""`synth`: generates an instruction dataset from a topic tree, a corpus or a list of questions."""

import json
from collections import Counter
from pathlib import Path

from tiwizi.dataset_builders.synthetic.export import (
    count_rejections,
    format_counts,
    write_rejected,
    write_release,
)
from tiwizi.dataset_builders.synthetic.filters import Filters, open_client
from tiwizi.dataset_builders.synthetic.generation import GenerationLoop, answer_questions
from tiwizi.dataset_builders.synthetic.loading import strip_answers
from tiwizi.dataset_builders.synthetic.recipes import SynthRecipe
from tiwizi.dataset_builders.synthetic.rows import Row, select_kept
from tiwizi.dataset_builders.synthetic.sampling_plan import RequestBuilder
from tiwizi.errors import TiwiziError
from tiwizi.licenses import combine_licenses
from tiwizi.llm import Client, RunAbortedError
from tiwizi.llm.client import RESUME_HINT
from tiwizi.llm.response_cache import CACHE_FILENAME
from tiwizi.manifest import Input, Manifest, merge_provenance
from tiwizi.release import check_replaceable, is_release, read_manifest
from tiwizi.utils.files import get_work_directory, hash_text
from tiwizi.utils.logging import logger

_GENERATION_KEYS = (
    *("lang", "rows", "seed", "models", "judge", "topics", "prompts", "tasks", "task_weights"),
    *("corpus", "examples", "questions", "answer_models", "answers"),
)


class StoppedEarly(RunAbortedError):
    """The run was aborted, and the rows so far were released as `manifest` describes."""

    def __init__(self, message: str, manifest: Manifest) -> None:
        super().__init__(message)
        self.manifest = manifest


def synth(recipe: SynthRecipe, out: str | Path) -> Manifest:
    """Generate instructions with LLMs, filter them, and write a dataset release.

    Args:
        recipe: The language, models, row count and filters.
        out: The release directory. Replies are cached in `<out>.work`; cached rows that pass the filters are
            kept, and only the shortfall is generated.

    Raises:
        StoppedEarly: The budget, the endpoint or a low yield ended the run, and fewer rows were released.
    """
    out = Path(out)
    previous = check_replaceable(out, "instructions")
    builder, work_directory = RequestBuilder(recipe), get_work_directory(out)
    questions = builder.questions
    was_complete = is_generation_complete(builder, out)
    if (unlisted := builder.plan.unlisted_tasks) and not (was_complete or questions):
        logger.info(
            f"No domain lists {', '.join(unlisted)} under 'tasks', so the plan has none of these. "
            f"To plan one in every domain, give its weight, as in --task-weights {unlisted[0]}=5."
        )
    with open_client(recipe, out, cache_only=recipe.export or was_complete) as client:
        filters, unplanned_count = create_filters(builder, client, out), 0
        if questions:
            rows = answer_questions(select_kept(questions), builder, filters, client)
            rows += [row for row in questions if row.rejection]
        else:
            loop = GenerationLoop(recipe, builder, filters, client, out)
            rows, unplanned_count = loop.run(), loop.unplanned_row_count
        abort_reason = client.abort_reason
    kept_count, requested_count = len(select_kept(rows)), len(questions) or recipe.rows
    # A question may have no acceptable answer.
    is_finished = kept_count == requested_count or (questions and not (abort_reason or recipe.export))
    shortfall = None if is_finished else f"{kept_count:,} of the {requested_count:,} rows requested"
    if not kept_count:
        write_rejected(rows, path := work_directory / "rejected.jsonl")
        cause = f"{format_counts(count_rejections(rows))}: see {path}" if rows else "no reply"
        raise TiwiziError(f"{abort_reason or 'nothing to release'}. No row was kept ({cause})")
    if shortfall and abort_reason and previous and sum(shard.rows for shard in previous.shards) > kept_count:
        raise RunAbortedError(
            f"{abort_reason}. {out} is unchanged, as it has over {kept_count:,} rows. {RESUME_HINT}"
        )
    manifest = write_release(
        recipe,
        out,
        rows,
        _list_inputs(builder, select_kept(rows)),
        filters=filters,
        client=client,
        shortfall=None if was_complete else shortfall,
        unplanned_row_count=unplanned_count,
    )
    if unplanned_count:
        logger.info(
            f"Kept {unplanned_count:,} cached rows that were generated under other settings. "
            "For more rows under the current ones, raise --rows; to start again, use another --out."
        )
    if was_complete or not shortfall:
        _get_completion_marker(builder, out).touch()
    if shortfall and abort_reason:
        raise StoppedEarly(f"{abort_reason}. {out} has {shortfall}. {RESUME_HINT}", manifest)
    if shortfall:
        remedy = "omit --export" if recipe.export else "add --top-up"
        logger.info(
            f"No request was sent, and the cached replies give {shortfall}. To generate the rest, {remedy}."
        )
    return manifest


def create_filters(builder: RequestBuilder, client: Client, out: Path) -> Filters:
    """Return the filters of the recipe of `builder`, which also reject copies of its seed examples."""
    return Filters(builder.recipe, client, out, list(map(strip_answers, builder.examples)))


def is_generation_complete(builder: RequestBuilder, out: Path) -> bool:
    """Tell whether a run with these generation settings finished, so that other filters must cost nothing."""
    if builder.recipe.top_up or not (get_work_directory(out) / CACHE_FILENAME).exists():
        return False
    return _get_completion_marker(builder, out).exists() or _has_finished_release(builder.recipe, out)


def _has_finished_release(recipe: SynthRecipe, out: Path) -> bool:
    """Tell whether a version with other built-in prompts, and so another marker, finished `recipe`."""
    manifest = read_manifest(out) if is_release(out) else None
    if (
        not (manifest and manifest.complete)
        or "models" not in manifest.recipe
        or "answers" in manifest.recipe
    ):
        return False
    defaults = SynthRecipe(lang=recipe.lang, models=recipe.models).dump_portable()
    current, previous = recipe.dump_portable(), defaults | manifest.recipe
    return all(current[key] == previous[key] for key in _GENERATION_KEYS)


def _get_completion_marker(builder: RequestBuilder, out: Path) -> Path:
    """Return a path that is named after a hash of all the settings except the filters' thresholds."""
    recipe = builder.recipe
    settings = [
        [(model.name, model.temperature, model.parameters) for model in recipe.called_models],
        recipe.model_dump(include={"rows", "seed", "tasks", "task_weights", "answers"}),
        len(recipe.answer_models),
        {name: domain.model_dump() for name, domain in builder.domains.items()},
        builder.prompts.model_dump(),
        [*builder.passages, *(row.id for row in (*builder.examples, *builder.questions))],
    ]
    return get_work_directory(out) / f"finished-{hash_text(json.dumps(settings))[:16]}"


def _list_inputs(builder: RequestBuilder, rows: list[Row]) -> list[Input]:
    """Return the models that wrote `rows`, and the sources of their material."""
    roles = ("generator", "answer_model", "rejected_model")
    model_counts = Counter(name for row in rows for name in {row.labels.get(role) for role in roles} if name)
    models = [
        Input(
            name=name, licence=builder.recipe.licence, credit=f"Written by the model {name}", rows=row_count
        )
        for name, row_count in sorted(model_counts.items())
    ]
    source_counts = Counter(source for row in rows for source in row.material)
    sources = [source.model_copy(update={"rows": row_count}) for source, row_count in source_counts.items()]
    if builder.corpus_release and (licenses := {row.material[0].licence for row in rows if row.passage}):
        sources.insert(0, builder.corpus_release.model_copy(update={"licence": combine_licenses(licenses)}))
    return merge_provenance(models, sources)
