"""Markdown for cards: escaping of user text, and labels and Hub links for the inputs of a release."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from tiwizi.details import TuningDetails
from tiwizi.manifest import PRIVATE_PLACEHOLDER, Input, Manifest, Repository

_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|#~$!]|(?<!\w)_|_(?!\w)")
HUB_URL = "https://huggingface.co"
_URL_PREFIXES = {"model": "", "dataset": "datasets/", "space": "spaces/"}
_LOCATION_KEYS = {
    *("location", "previous", "corpus", "model", "models", "dataset_name", "replay_dataset"),
    *("model_name_or_path", "tokenizer_name_or_path"),
}
# As in "corpus (test)", "corpus (rows held out of train)" and "owner/name@v1.0.0 config test: source".
_SPLIT = r"(?:@(?P<revision>\S+))?(?: (?P<config>\w[\w.-]*))?? (?:\((?:rows held out of )?)?"
_SPLIT += r"(?P<split>train|validation|dev|devtest|test)\b"
_HUB_ID = r"\w[\w.-]*/\w[\w.-]*"


class Markdown(str):
    """Text that is already safe to put in a card."""


def escape_markdown(value: object) -> str:
    """Return `value` as one line that cannot add a link, an image, HTML or a table cell."""
    if isinstance(value, Markdown):
        return value
    text = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", re.sub(r"\s+", " ", str(value)))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _build_fence(text: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])


def format_code(value: object) -> Markdown:
    """Return `value` as inline code, for use outside a table."""
    text = " ".join(str(value).split())
    fence = _build_fence(text, 1)
    padding = " " if "`" in text else ""
    return Markdown(f"{fence}{padding}{text}{padding}{fence}" if text else "")


def format_code_cell(value: object) -> Markdown:
    """Return `value` as inline code in a table cell, where a pipe must be escaped even inside code."""
    return Markdown(format_code(value).replace("|", "\\|"))


def format_code_block(value: object, language: str = "") -> Markdown:
    """Return `value` as a fenced block. Templates use `{% filter fenced %}`, with `| verbatim` inside."""
    text = str(value).strip("\n")
    fence = _build_fence(text, 3)
    return Markdown(f"{fence}{language}\n{text}\n{fence}\n")


@dataclass(frozen=True)
class ScoredDataset:
    """The fields of a `model-index` dataset."""

    name: str
    type: str
    config: str | None = None
    split: str | None = None
    revision: str | None = None


class References:
    """Maps the input names in `manifest` to labels. If `published`, no label is a local directory name."""

    def __init__(
        self, manifest: Manifest, scored_repositories: Mapping[str, Repository], *, published: bool
    ) -> None:
        self._manifest, self._published = manifest, published
        self._scored_repositories = scored_repositories
        self._inputs = {source.name: source for source in reversed(manifest.inputs)}

    def get_repository(self, reference: str | Input | None) -> Repository | None:
        source = self._get_input(reference)
        return source.hub_repository if source else None

    def is_local_directory(self, reference: str | Input) -> bool:
        source = self._get_input(reference)
        if (
            source is None
            or source.name == PRIVATE_PLACEHOLDER
            or not re.fullmatch("[0-9a-f]{64}", source.revision)
        ):
            return False
        return bool(source.kind) or (source.rows is None and not source.name.endswith((".txt", ".gguf")))

    def get_label(self, reference: str | Input) -> str:
        source = self._get_input(reference)
        if source is None:
            return str(reference)
        if source.published_as:
            return source.published_as.id
        if self._published and self.is_local_directory(source):
            return f"unpublished {source.kind or 'input'}"
        return source.name

    def format_link(self, reference: str | Input) -> Markdown:
        label, repository = escape_markdown(self.get_label(reference)), self.get_repository(reference)
        return Markdown(f"[{label}]({get_url(repository)})" if repository else label)

    def relabel_recipe(self, value: Any, key: str = "") -> Any:
        """Return the recipe `value` with labels in place of the locations of inputs."""
        if isinstance(value, dict):
            return {name: self.relabel_recipe(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self.relabel_recipe(item, key) for item in value]
        return self.get_label(value) if isinstance(value, str) and key in _LOCATION_KEYS else value

    def parse_dataset(self, name: str, revision: str | None = None) -> ScoredDataset:
        """Split `name`, a `Result.dataset`, into an id or a slug, a config, a split and a revision.

        Without `revision`, the score is taken to be from the input of that name, as a training run's is.
        """
        name = " ".join(name.split()) or "evaluation set"
        if name == "validation" and isinstance(self._manifest.details, TuningDetails):
            name = f"{self._manifest.details.data} (validation)"
        input_names = "".join(
            f"{re.escape(input_name)}|"
            for input_name in sorted(self._inputs, key=len, reverse=True)
            if input_name
        )
        match = re.match(rf"(?P<dataset>{input_names}\S+?){_SPLIT}", name)
        if match is None:
            return ScoredDataset(name, _slugify(name.partition(",")[0].partition(" (")[0]), revision=revision)
        source = self._find_scored_input(match["dataset"], revision)
        label, repository = self.get_label(source or match["dataset"]), self.get_repository(source)
        if match["revision"] and not revision:
            revision = match["revision"]
        elif source:
            revision = repository.commit if repository else source.revision
        is_hub_id = re.fullmatch(_HUB_ID, label, re.ASCII)
        return ScoredDataset(
            name=label + name[match.end("dataset") :],
            type=repository.id if repository else label if is_hub_id else _slugify(label),
            config=match["config"],
            split=match["split"],
            revision=revision or None,
        )

    def _find_scored_input(self, name: str, revision: str | None) -> Input | None:
        """Return the dataset `name` at `revision`, which may have been rebuilt since it was an input."""
        source = self._inputs.get(name)
        if revision is None or (source and source.revision == revision):
            return source
        update = {"revision": revision, "published_as": self._scored_repositories.get(revision)}
        if source is None and update["published_as"] is None:
            return None
        return (source or Input(name=name)).model_copy(update=update)

    def _get_input(self, reference: str | Input | None) -> Input | None:
        return self._inputs.get(reference) if isinstance(reference, str) else reference


def get_url(repository: Repository) -> str:
    return f"{HUB_URL}/{_URL_PREFIXES[repository.type]}{quote(repository.id)}"


def _slugify(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name.replace("'", "")).strip("-.") or "evaluation-set"
