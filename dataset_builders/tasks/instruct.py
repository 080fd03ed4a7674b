"""`instruct`: builds instruction tasks from corpora and tables, and writes them as a release."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from tiwizi.chat_format import MESSAGES_DTYPE
from tiwizi.dataset_builders.tasks import from_corpus, from_records
from tiwizi.dataset_builders.tasks.context import TaskContext, check_source_columns
from tiwizi.dataset_builders.tasks.examples import SPLITS, Example, TaskResult, redact_examples
from tiwizi.dataset_builders.tasks.recipe import TableTask, Task, TasksRecipe, Translated
from tiwizi.details import LocalTasks, TasksDetails, TaskSummary
from tiwizi.errors import TiwiziError
from tiwizi.licenses import combine_licenses
from tiwizi.manifest import Input, Manifest, merge_provenance
from tiwizi.profiles import load_profile
from tiwizi.release import ReleaseWriter, check_replaceable, create_release
from tiwizi.utils.logging import track_progress

_BUILDERS: dict[str, Callable[[Any, TaskContext], TaskResult]] = {
    "translation": from_corpus.build_translation,
    "spelling": from_corpus.build_spelling,
    "continuation": from_corpus.build_continuation,
    "what-is": from_corpus.build_what_is,
    "conjugation": from_records.build_conjugation,
    "definitions": from_records.build_definitions,
    "replay": from_records.build_replay,
    "translated": from_records.build_translated,
}
_REQUIRED_CONTENT = {
    "translation": "pairs",
    "spelling": "whole sentences in the alphabet",
    "continuation": "paragraphs of several sentences",
    "what-is": "Wikipedia articles that open with their title",
}
_COLUMNS = ("id", "messages", "task", "language", "source", "licence", "url", "author")
_SCHEMA = pl.Schema((name, MESSAGES_DTYPE if name == "messages" else pl.String()) for name in _COLUMNS)


def instruct(recipe: TasksRecipe, out: str | Path) -> Manifest:
    """Build instruction tasks whose answers are real text, and write a dataset release.

    Args:
        recipe: The language, the corpus and the tasks.
        out: The release directory. The replies of a `translated` task are cached in `<out>.work`.
    """
    out = Path(out)
    check_replaceable(out, "tasks")
    context = TaskContext(recipe, load_profile(recipe.lang), out)
    # Tasks that make paid calls run last, once nothing else can fail.
    tasks = sorted(recipe.selected_tasks, key=lambda task: isinstance(task, Translated))
    for task in tasks:
        if isinstance(task, TableTask):
            with _name_task_in_errors(task):
                check_source_columns(task, context)
    results = {
        task.label: _build_task(task, context)
        for task in track_progress(tasks, description="tasks", unit="task")
    }
    with create_release(out) as writer:
        _write_shards(writer, results)
        return writer.finish(_build_manifest(context, results))


@contextmanager
def _name_task_in_errors(task: Task) -> Iterator[None]:
    try:
        yield
    except TiwiziError as error:
        raise TiwiziError(f"task {task.label}: {error} (to omit it: --skip {task.label})") from None


def _build_task(task: Task, context: TaskContext) -> TaskResult:
    with _name_task_in_errors(task):
        result = _BUILDERS[task.kind](task, context)
        result.examples = redact_examples(result.examples)
        _drop_duplicates(result)
        if not any(example.split == "train" for example in result.examples):
            cause = (
                f": the corpus has no {_REQUIRED_CONTENT[task.kind]}"
                if task.kind in _REQUIRED_CONTENT
                else ""
            )
            dropped = ", ".join(f"{count:,} {reason}" for reason, count in result.dropped.most_common())
            raise TiwiziError(
                f"it gave no rows for training{cause}" + (f" (dropped: {dropped})" if dropped else "")
            )
    return result


def _drop_duplicates(result: TaskResult) -> None:
    """Drop duplicate examples, and held-out examples whose prompt is in the training split."""
    distinct = list({example.id: example for example in result.examples}.values())
    train_prompts = {str(example.messages[:-1]) for example in distinct if example.split == "train"}
    kept = [
        example
        for example in distinct
        if example.split == "train" or str(example.messages[:-1]) not in train_prompts
    ]
    result.dropped += Counter({"repeated": len(result.examples) - len(kept)})
    result.examples = kept


def _convert_to_row(task: str, example: Example) -> tuple[Any, ...]:
    source = example.source
    origin = (source.name, source.licence, example.url, example.author)
    return (example.id, example.messages, task, example.language, *origin)


def _write_shards(writer: ReleaseWriter, results: dict[str, TaskResult]) -> None:
    """Rows are sorted by id, which interleaves the tasks for a trainer that reads only the first rows."""
    for split in SPLITS:
        for publishable in (True, False):
            rows = [
                _convert_to_row(task, example)
                for task, result in results.items()
                for example in result.examples
                if (example.split, example.source.publishable) == (split, publishable)
            ]
            frame = pl.DataFrame(rows, _SCHEMA, orient="row").sort("id", "task")
            writer.add_shard(frame, split=split, publishable=publishable)


def _collect_inputs(results: dict[str, TaskResult]) -> list[Input]:
    """Return the corpus and the sources that gave a row. The corpus's license covers only those sources."""
    counts = Counter(example.source for result in results.values() for example in result.examples)
    corpus_sources = [
        (result.corpus, example.source)
        for result in results.values()
        if result.corpus
        for example in result.examples
    ]
    licence = combine_licenses({source.licence for _, source in corpus_sources})
    corpus = [release.model_copy(update={"licence": licence}) for release, _ in corpus_sources[:1]]
    return merge_provenance(
        corpus, (source.model_copy(update={"rows": rows}) for source, rows in counts.items())
    )


def _summarize_task(task: Task, result: TaskResult) -> TaskSummary:
    row_counts = Counter(example.split for example in result.examples)
    return TaskSummary(
        kind=task.kind,
        train=row_counts["train"],
        validation=row_counts["validation"],
        test=row_counts["test"],
        characters=sum(example.character_count for example in result.examples if example.split == "train"),
        dropped=dict(result.dropped.most_common()),
        model=task.model.label if isinstance(task, Translated) else None,
    )


def _select_published(results: dict[str, TaskResult]) -> dict[str, TaskResult]:
    """Return the results that the card describes: the publishable examples, or all if none is."""
    publishable = {
        label: replace(result, examples=examples)
        for label, result in results.items()
        if (examples := [example for example in result.examples if example.source.publishable])
    }
    return publishable or results


def _dump_public_recipe(recipe: TasksRecipe, published: dict[str, TaskResult]) -> dict[str, Any]:
    """Return `recipe` without skipped or withheld tasks or `exclude` patterns, which may be private."""
    tasks = [task for task in recipe.selected_tasks if task.label in published]
    content = recipe.model_copy(update={"tasks": tasks, "skip": []}).dump_portable()
    for task, keys in zip(tasks, content["tasks"], strict=True):
        keys.get("source", {}).pop("exclude", None)
        if keys.get("sources"):
            keys["sources"] = sorted({example.source.name for example in published[task.label].examples})
    return content


def _build_manifest(context: TaskContext, results: dict[str, TaskResult]) -> Manifest:
    recipe, profile, published = context.recipe, context.profile, _select_published(results)
    tasks, published_tasks = (
        {
            task.label: _summarize_task(task, rows[task.label])
            for task in recipe.selected_tasks
            if task.label in rows
        }
        for rows in (results, published)
    )
    redactions = sum(
        (example.redactions for result in published.values() for example in result.examples), Counter[str]()
    )
    languages = {example.language for result in published.values() for example in result.examples}
    return Manifest(
        kind="tasks",
        title=recipe.title or f"{profile.name} instruction tasks",
        description=recipe.description,
        language=profile.code,
        recipe=_dump_public_recipe(recipe, published),
        inputs=_collect_inputs(results),
        counts={split: sum(getattr(task, split) for task in tasks.values()) for split in SPLITS},
        details=TasksDetails(
            language_name=profile.name,
            tasks=published_tasks,
            redactions=dict(redactions),
            local=LocalTasks(tasks=tasks),
        ),
        metadata={"language": [context.language, *sorted(languages - {context.language})]},
    )
