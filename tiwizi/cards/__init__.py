"""Cards, rendered from a manifest alone: the body from `<kind>.md.jinja`, the front matter and the scores."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined, TemplateError

from tiwizi.cards.references import (
    Markdown,
    References,
    ScoredDataset,
    escape_markdown,
    format_code,
    format_code_block,
    format_code_cell,
)
from tiwizi.details import REDACTION_LABELS, ExtensionDetails, TuningDetails
from tiwizi.errors import TiwiziError
from tiwizi.licenses import NOT_ON_HUB
from tiwizi.manifest import DERIVED_CONFIGS, MANIFEST_FILENAME, Manifest, Repository, Result, Shard
from tiwizi.recipes import parse_yaml

_RATIO = ".1%"
_METRICS = {
    "bits_per_character": ("Bits per character", ".3f"),
    "answer_loss": ("Answer loss (nats per token)", ".3f"),
    "answer_bits_per_character": ("Answer bits per character", ".3f"),
    "accuracy": ("Accuracy", _RATIO),
    "chrf++": ("chrF++", ".1f"),
    "answers_in_language": ("Answers entirely in the language", _RATIO),
    "sentences_in_language": ("Sentences in the language", _RATIO),
    "unknown_words": ("Unknown word rate", _RATIO),
    "repetition": ("Repetition rate", _RATIO),
    "stops": ("Answers that end before the token limit", _RATIO),
    "win_rate": ("Judge win rate", _RATIO),
}


def get_metric_name(metric: str) -> str:
    return _METRICS[metric][0] if metric in _METRICS else metric.replace("_", " ").capitalize()


def format_score(value: float, metric: str) -> str:
    return format(value, _METRICS[metric][1] if metric in _METRICS else ".3f")


def build_model_index(results: list[Result], references: References) -> list[dict[str, Any]]:
    """Return the `results` of a `model-index`, with one entry for each task and dataset.

    The Hub identifies a dataset without its name. Where only the names differ, as for two samples, sources
    or directions of one split, each metric carries that name.
    """
    groups: dict[tuple[str, ScoredDataset], list[tuple[str, Result]]] = {}
    for result in results:
        if math.isfinite(result.value):
            dataset = references.parse_dataset(result.dataset, result.revision)
            groups.setdefault((result.task, replace(dataset, name="")), []).append((dataset.name, result))
    entries = []
    for (task, dataset), rows in groups.items():
        names = [name for name, _ in rows]
        is_ambiguous = len(set(names)) > 1
        metrics = [
            {"type": result.metric, "name": get_metric_name(result.metric), "value": round(result.value, 4)}
            | ({"name": f"{get_metric_name(result.metric)}: {name}", "config": name} if is_ambiguous else {})
            for name, result in rows
        ]
        fields = asdict(replace(dataset, name=_join_shared_words(names) or dataset.type))
        fields = {key: value for key, value in fields.items() if value}
        entries.append({"task": {"type": task}, "dataset": fields, "metrics": metrics})
    return entries


def _join_shared_words(names: list[str]) -> str:
    """Return the words that all `names` start with, without a qualifier like `(20 of 900)` that differs."""
    if len(set(names)) == 1:
        return names[0]
    columns = zip(*(re.split(r" \(|[,:] ", name)[0].split() for name in names), strict=False)
    return " ".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


_SIZE_CATEGORIES = ["n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M", "100M<n<1B"]
_SPLIT_ORDER = {"train": 0, "validation": 1, "test": 2}
UNPUBLISHED_LOCATION = "path/to/this/directory"
"""The location in a card's examples until the release is pushed."""


def render_card(
    manifest: Manifest,
    repo: str | None = None,
    version: str | None = None,
    scored_repositories: Mapping[str, Repository] | None = None,
) -> str:
    """Return the README of the release `manifest`.

    Args:
        manifest: The release.
        repo: The repository that it is being pushed to, if any.
        version: The tag that it is being pushed as.
        scored_repositories: Where the datasets of its results were pushed, by `Result.revision`.
    """
    references = References(manifest, scored_repositories or {}, published=repo is not None)
    # The default title of a GGUF release or a Space is the directory name of its model.
    if repo and references.is_local_directory(manifest.title):
        manifest = manifest.model_copy(update={"title": repo.rpartition("/")[2]})
    try:
        template = _get_environment().get_template(f"{manifest.card or manifest.kind}.md.jinja")
        body = template.render(
            manifest=manifest, details=manifest.details, references=references, repo=repo, version=version
        )
    except (TemplateError, TypeError) as error:
        raise TiwiziError(
            f"no card can be rendered from this {MANIFEST_FILENAME}; was it edited? ({error})"
        ) from error
    return join_card(build_front_matter(manifest, references, repo), body)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        undefined=StrictUndefined,
        finalize=escape_markdown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        code=format_code,
        fenced=format_code_block,
        verbatim=Markdown,
        yaml=_dump_yaml,
        number="{:,}".format,
        code_cell=format_code_cell,
        metric_name=get_metric_name,
        score=format_score,
    )
    environment.globals.update(REDACTION_LABELS=REDACTION_LABELS, UNPUBLISHED_LOCATION=UNPUBLISHED_LOCATION)
    return environment


def _dump_yaml(content: Any) -> str:
    return yaml.safe_dump(content, allow_unicode=True, sort_keys=False, width=1000)


def join_card(metadata: dict[str, Any], body: str) -> str:
    """Return the card with the front matter `metadata` and the Markdown `body`."""
    return f"---\n{_dump_yaml(metadata)}---\n\n{body.strip()}\n"


def split_card(text: str, location: str) -> tuple[dict[str, Any], str]:
    """Return the front matter and the body of the card `text`. Errors name `location`."""
    parts = re.match(r"(?s)(\s*---[ \t]*\n.*?)(?<=\n)---[ \t]*(?:\n|\Z)(.*)", text)
    metadata = parse_yaml(parts[1], location) if parts else None
    return metadata if isinstance(metadata, dict) else {}, parts[2] if parts else text


def build_front_matter(manifest: Manifest, references: References, repo: str | None) -> dict[str, Any]:
    """Return the metadata of `manifest` that the Hub validates and `load_dataset` follows."""
    metadata = _build_license_keys(manifest)
    extra = dict(manifest.metadata)
    if manifest.language and manifest.repo_type != "space":
        metadata |= _build_language_keys(extra.pop("language", [manifest.language]))
    if manifest.repo_type == "dataset":
        rows = sum(shard.rows for shard in manifest.shards if shard.config not in DERIVED_CONFIGS)
        metadata |= {
            "pretty_name": manifest.title,
            "task_categories": ["text-generation"],
            "size_categories": [_SIZE_CATEGORIES[min(max(len(str(rows)) - 3, 0), len(_SIZE_CATEGORIES) - 1)]],
            "configs": build_configs(manifest.shards),
        }
    metadata |= _build_link_keys(manifest, references, repo)
    if results := build_model_index(manifest.results, references):
        metadata["model-index"] = [{"name": manifest.title, "results": results}]
    return metadata | extra | {"tags": ["tiwizi", *extra.get("tags", [])]}


def _build_language_keys(codes: list[str]) -> dict[str, list[str]]:
    """Return the keys for the profile `codes`. The Hub accepts only ISO 639, and filters by 639-1."""
    from iso639 import Lang, is_language

    keys: dict[str, list[str]] = {}
    for code in (code.partition("_")[0] for code in codes):
        if is_language(code, ("pt1", "pt2b", "pt2t", "pt3")):
            language = Lang(code)
            short_code = language.pt1 or (language.macro() or language).pt1
            keys.setdefault("language", []).extend(filter(None, [short_code, language.pt3 or code]))
        else:
            keys.setdefault("language_bcp47", []).append(code)
    return {key: list(dict.fromkeys(values)) for key, values in keys.items()}


def _build_link_keys(manifest: Manifest, references: References, repo: str | None) -> dict[str, Any]:
    """Return the keys from which the Hub links a dataset, a model, its GGUF files and a Space."""
    if manifest.repo_type == "dataset" or not manifest.inputs:
        return {}
    if manifest.kind == "space":
        model = manifest.inputs[0].hub_repository
        return {"models": [model.id]} if model else {}
    # An input with a row count is a source of a dataset, which is listed itself.
    repositories = [source.hub_repository for source in manifest.inputs if source.rows is None]
    datasets = [repository.id for repository in repositories if repository and repository.type == "dataset"]
    keys: dict[str, Any] = {"datasets": list(dict.fromkeys(datasets))} if datasets else {}
    base, relation = None, "adapter" if manifest.kind == "adapter" else "finetune"
    if manifest.kind == "gguf":
        base, relation = manifest.inputs[0].hub_repository, "quantized"
    elif manifest.kind in ("model", "adapter"):
        details = manifest.details
        base = references.get_repository(
            details.base
            if isinstance(details, TuningDetails | ExtensionDetails)
            else manifest.recipe.get("model_name_or_path")
        )
    if base and base.id != repo:
        keys |= {"base_model": base.id, "base_model_relation": relation}
    return keys


def _build_license_keys(manifest: Manifest) -> dict[str, Any]:
    # A dataset's rows each keep their own license; any other release carries the most restrictive one.
    licenses = manifest.licences if manifest.repo_type == "dataset" else [manifest.licence]
    ids = sorted({"other" if name in NOT_ON_HUB else name for name in licenses})
    keys: dict[str, Any] = {"license": ids[0] if len(ids) == 1 else ids}
    if ids == ["other"] and len(licenses) == 1 and licenses != ids:
        keys["license_name"] = licenses[0]
    return keys


def build_configs(shards: list[Shard]) -> list[dict[str, Any]]:
    """Return the `configs` key for `shards`, with the default config and the train split first."""
    paths: dict[str, dict[str, list[str]]] = {}
    for shard in sorted(
        shards, key=lambda shard: (shard.config != "default", shard.config, _SPLIT_ORDER.get(shard.split, 3))
    ):
        paths.setdefault(shard.config, {}).setdefault(shard.split, []).append(shard.path)
    return [
        {
            "config_name": config,
            "data_files": [{"split": split, "path": files} for split, files in splits.items()],
        }
        for config, splits in paths.items()
    ]
