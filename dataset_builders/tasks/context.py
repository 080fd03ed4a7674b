"""What a task builder receives: the recipe, the language profile, its prompts and the source records."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import polars as pl

from tiwizi.chat_format import iterate_records
from tiwizi.conversations import LAYOUT_COLUMNS, find_enclosing_release
from tiwizi.dataset_builders.sources.fetching import (
    MAX_CHECKED_FILES,
    attribute_errors,
    download_sample,
    fetch_listing,
    list_source,
)
from tiwizi.dataset_builders.sources.listing import Exclusions, Listing
from tiwizi.dataset_builders.synthetic.loading import find_privacy_reason, resolve_record_license
from tiwizi.dataset_builders.tasks.examples import hash_to_unit_interval
from tiwizi.dataset_builders.tasks.recipe import InstructionTask, PromptedTask, TableTask, TasksRecipe
from tiwizi.errors import TiwiziError, suggest_choice
from tiwizi.licenses import LICENSE_COLUMNS, combine_licenses
from tiwizi.manifest import Input
from tiwizi.normalize import Normalizer
from tiwizi.profiles import Profile
from tiwizi.recipes import Recipe, read_yaml, validate_recipe
from tiwizi.tables import TableReadOptions, read_table_batches
from tiwizi.utils.files import get_cache_directory
from tiwizi.utils.logging import logger

TEMPLATES_FILENAME = "tasks.yaml"
_FIELD = re.compile(r"\{(\w+)\}")


class Templates(Recipe):
    """The keys of `tasks.yaml`."""

    prompts: dict[str, list[str]] = {}
    """By task. A key may end in the code of the other language, as in `translation-from-eng`."""
    labels: dict[str, str] = {}
    """The display names of a table's codes for tenses and persons."""


@dataclass(frozen=True)
class PromptRenderer:
    """Fills one of `templates`. Each must use all `required_fields`, and may use the keys of `constants`."""

    templates: list[str]
    required_fields: tuple[str, ...]
    constants: dict[str, str]

    def __post_init__(self) -> None:
        for template in self.templates:
            fields = set(_FIELD.findall(template))
            if not set(self.required_fields) <= fields <= {*self.required_fields, *self.constants}:
                required, optional = (
                    ", ".join(f"{{{name}}}" for name in names)
                    for names in (self.required_fields, self.constants)
                )
                raise TiwiziError(
                    f"the prompt {template!r} must have {required}, and may also have only {optional}"
                )

    def __call__(self, **values: str) -> str:
        """Choose a template by the hash of `values`. Substitution is one pass, so their braces stay text."""
        template = self.templates[
            int(hash_to_unit_interval("prompt", *values.values()) * len(self.templates))
        ]
        substitutions = self.constants | values
        return _FIELD.sub(lambda match: substitutions[match[1]], template)


@dataclass(frozen=True)
class TaskContext:
    recipe: TasksRecipe
    profile: Profile
    output_directory: Path
    listings: dict[str, Listing] = field(default_factory=dict)
    """By task label: the files of its source, listed before any is downloaded."""

    @property
    def language(self) -> str:
        """The ISO 639-3 code, without the script."""
        return self.profile.code.partition("_")[0]

    @cached_property
    def templates(self) -> Templates:
        """The language's own templates, followed by the built-in English ones."""
        builtin, own = (
            validate_recipe(Templates, read_yaml(path), str(path)) if path.is_file() else Templates()
            for path in (
                Path(__file__).with_name(TEMPLATES_FILENAME),
                self.profile.directory / TEMPLATES_FILENAME,
            )
        )
        keys = dict.fromkeys([*own.prompts, *builtin.prompts])
        prompts = {key: own.prompts.get(key, []) + builtin.prompts.get(key, []) for key in keys}
        return Templates(prompts=prompts, labels=builtin.labels | own.labels)

    @cached_property
    def normalizer(self) -> Normalizer:
        return Normalizer(self.profile)

    def build_renderer(
        self,
        task: PromptedTask,
        key: str,
        *required_fields: str,
        other_language: str | None = None,
        answer_in_other: bool = False,
    ) -> PromptRenderer:
        """Return a renderer for the prompts of `task`, or else the templates `key` and `key-other_language`.

        `{language}` is the language of the answer: `other_language` if `answer_in_other`, else the profile's.
        """
        prompts = self.templates.prompts
        names = [self.profile.name, *([get_language_name(other_language)] if other_language else [])]
        constants = dict(zip(("language", "other"), names[::-1] if answer_in_other else names, strict=False))
        templates = task.prompts or prompts.get(f"{key}-{other_language}", []) + prompts[key]
        return PromptRenderer(templates, required_fields, constants)


def get_language_name(code: str) -> str:
    """Return the English name of the language `code`, or `code` itself if it is unknown."""
    from iso639 import Lang, is_language

    return Lang(code).name.partition(" (")[0] if is_language(code) else code


ROW_LICENSE = "resolved license"
"""The column that `read_records` adds: the stricter of the source's license and the record's own."""
_SAMPLED_SUFFIXES = (".jsonl", ".ndjson", ".parquet", ".csv", ".tsv")
"""The formats whose columns can be read from part of a file."""


@dataclass(frozen=True)
class Records:
    frame: pl.DataFrame
    source: Input
    dropped: Counter[str]

    def get_source(self, licenses: Iterable[str]) -> Input:
        """Return the input of an example that is made of records under `licenses`."""
        return self.source.model_copy(update={"licence": combine_licenses(licenses)})


def cast_to_text(column: str) -> pl.Expr:
    """In NFC, or a decomposed `prétérit` would match no label."""
    return pl.col(column).cast(pl.String).str.strip_chars().str.normalize("NFC")


def _list_required_columns(task: TableTask) -> list[str]:
    return [*task.columns_by_role.values(), *task.where]


def _list_used_columns(task: TableTask) -> frozenset[str]:
    detects_format = isinstance(task, InstructionTask) and not (task.instruction and task.output)
    return frozenset([*_list_required_columns(task), *(LAYOUT_COLUMNS if detects_format else ())])


def _get_read_options(task: TableTask) -> TableReadOptions:
    columns = _list_used_columns(task).union(LICENSE_COLUMNS)
    return TableReadOptions(columns, skip_other_columns=True, encoding=task.source.encoding)


def _check_columns(task: TableTask, file_name: str, columns: list[str]) -> None:
    if _list_used_columns(task).isdisjoint(columns):
        raise TiwiziError(f"{file_name} has only {', '.join(columns)}: name the task's columns")
    for name in _list_required_columns(task):
        if name not in columns:
            raise TiwiziError(f"{file_name} has no column '{name}'; {suggest_choice(name, columns)}")


def check_source_columns(task: TableTask, context: TaskContext) -> None:
    """List `task.source` into `context.listings`, and validate its columns without downloading its data."""
    context.listings[task.label] = list_source(task.source, context.profile)
    for name, path in _iterate_samples(task, context):
        try:
            table = next(iter(read_table_batches(path, _get_read_options(task))), None)
        except TiwiziError:
            continue  # Truncation may be the cause. `read_records` validates the complete file.
        if table and not table.frame.is_empty():
            _check_columns(task, name, table.frame.columns)


def _iterate_samples(task: TableTask, context: TaskContext) -> Iterator[tuple[str, Path]]:
    """Yield the names and paths of the first tables of `task.source`, or of samples if they are remote."""
    source, listing = task.source, context.listings[task.label]
    if not listing.remote_files:
        parts = fetch_listing(listing, source, context.profile).parts
        yield from ((part.name, part.path) for part in parts[:MAX_CHECKED_FILES])
        return
    excluded = Exclusions(source.exclude, source.location).find_excluded(listing.remote_files)
    names = [
        name for name in listing.remote_files.keys() - excluded if name.lower().endswith(_SAMPLED_SUFFIXES)
    ]
    for name in sorted(names)[:MAX_CHECKED_FILES]:
        file = listing.remote_files[name]
        with tempfile.TemporaryDirectory(dir=get_cache_directory("samples")) as directory:
            with attribute_errors(source):
                sample = file.download() if file.is_cached else download_sample(file, Path(directory), name)
            if sample:
                yield name, sample


def read_records(task: TableTask, context: TaskContext) -> Records:
    """Read the columns that `task` uses, from the records of `task.source` that match `task.where`."""
    listing = context.listings[task.label]
    fetched = fetch_listing(listing, task.source, context.profile)
    source, columns, options = fetched.input, _list_used_columns(task), _get_read_options(task)
    frames = [pl.DataFrame(schema=dict.fromkeys([*_list_required_columns(task), ROW_LICENSE], pl.Null))]
    dropped, all_columns = Counter[str](), replace(options, skip_other_columns=False)
    for part in fetched.parts:
        has_manifest = bool(listing.release_kind or find_enclosing_release(part.path))
        first_batch = [table.frame for table in islice(read_table_batches(part.path, all_columns), 1)]
        if task.source.private is None and (reason := find_privacy_reason(first_batch, has_manifest)):
            logger.info(f"{part.name} is treated as private: {reason}. If it is not, set 'private: false'.")
            source = source.model_copy(update={"private": True, "repository": None})
        for table in read_table_batches(part.path, options):
            dropped.update(table.unreadable["problem"])
            if (frame := table.frame).is_empty():
                continue
            _check_columns(task, part.name, frame.columns)
            frame = frame.filter(True, *(cast_to_text(name) == value for name, value in task.where.items()))
            licenses = _resolve_licenses(frame, source.licence).alias(ROW_LICENSE)
            frames.append(frame.select(*(name for name in frame.columns if name in columns), licenses))
    return Records(pl.concat(frames, how="diagonal_relaxed"), source, dropped)


def _resolve_licenses(frame: pl.DataFrame, declared: str) -> pl.Expr | pl.Series:
    cells = frame.select(name for name in frame.columns if name.strip().lower() in LICENSE_COLUMNS)
    if cells.is_empty():
        return pl.lit(declared)
    return pl.Series([resolve_record_license(declared, record) for record in iterate_records(cells)])
