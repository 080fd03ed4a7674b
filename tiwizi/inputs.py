"""Opening a dataset or a model from a directory or the Hub, with the provenance that its outputs inherit."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiwizi.cards import split_card
from tiwizi.errors import TiwiziError, suggest_choice
from tiwizi.licenses import UNKNOWN_LICENSE, combine_licenses, normalize_license
from tiwizi.manifest import (
    CARD_FILENAME,
    LOCAL_PREFIX,
    MANIFEST_FILENAME,
    Input,
    Manifest,
    Repository,
    RepoType,
    merge_provenance,
)
from tiwizi.recipes import make_location_portable
from tiwizi.release import hash_contents, is_release, read_manifest, report_edited_exports
from tiwizi.textfiles import read_text
from tiwizi.utils.files import hash_path

if TYPE_CHECKING:
    import polars as pl

# Repositories often contain the same weights again in other formats.
MODEL_FILES = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja", "*.tiktoken", CARD_FILENAME]
TOKENIZER_FILES = [pattern for pattern in MODEL_FILES if pattern != "*.safetensors"]
END_OF_TEXT = "<|endoftext|>"
_HUB_CACHE_PATH = re.compile(r"/(dataset|model)s--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})(?:/|$)")


@dataclass(frozen=True)
class OpenedModel:
    directory: Path
    inputs: list[Input]
    """The model or dataset itself, followed by all of its inputs."""
    manifest: Manifest | None
    """None if it is not a Tiwizi release."""

    @property
    def language(self) -> str | None:
        return self.manifest.language if self.manifest else None


@dataclass(frozen=True)
class OpenedDataset(OpenedModel):
    splits: "dict[str, pl.LazyFrame]"


def open_model(location: str | Path, files: list[str] = MODEL_FILES) -> OpenedModel:
    """Open the model, adapter or tokenizer at `location`. From the Hub, only `files` are downloaded."""
    return _open_location(str(location), "model", files)


def open_dataset(
    location: str | Path, config: str | None = None, *, publishable_only: bool = False
) -> OpenedDataset:
    """Open the splits of `config` at `location`. `publishable_only` omits the rows that `push` withholds."""
    import polars as pl

    location = str(location)
    opened = _open_location(
        location, "dataset", [MANIFEST_FILENAME, CARD_FILENAME, f"data/{config or 'default'}/*.parquet"]
    )
    manifest = opened.manifest
    if manifest is None:
        return OpenedDataset(
            opened.directory, opened.inputs, None, _load_external_splits(location, config, opened)
        )
    if manifest.repo_type != "dataset":
        raise TiwiziError(f"{location} is a {manifest.kind}, not a dataset")
    report_edited_exports(opened.directory, manifest)
    shards = [shard for shard in manifest.shards if shard.config == (config or "default")]
    if not shards:
        choices = suggest_choice(config or "default", {shard.config for shard in manifest.shards})
        raise TiwiziError(f"{location} has no config '{config or 'default'}'; {choices}")
    if publishable_only:
        shards = [shard for shard in shards if not shard.path.startswith(LOCAL_PREFIX)]
        if not shards:
            raise TiwiziError(f"{location} has no row that may be published")
    paths: dict[str, list[Path]] = {}
    for shard in shards:
        paths.setdefault(shard.split, []).append(opened.directory / shard.path)
    splits = {split: pl.scan_parquet(files, glob=False) for split, files in paths.items()}
    sources = _select_row_sources(list(splits.values()), manifest)
    sources = [source for source in sources if source.publishable or not publishable_only]
    own_input = opened.inputs[0].model_copy(
        update={"licence": combine_licenses(source.licence for source in sources)}
    )
    manifest = manifest.model_copy(update={"inputs": _restrict_sources(own_input, manifest.inputs)})
    inputs = merge_provenance([own_input], _restrict_sources(own_input, sources))
    return OpenedDataset(opened.directory, inputs, manifest, splits)


def _select_row_sources(splits: "list[pl.LazyFrame]", manifest: Manifest) -> list[Input]:
    """Return the inputs of `manifest` with rows in `splits`: another config's license does not apply."""
    import polars as pl

    if manifest.kind != "corpus" or "source" not in splits[0].collect_schema():
        return manifest.inputs
    names = set(pl.concat(split.select("source") for split in splits).unique().collect()["source"])
    sources = [source for source in manifest.inputs if source.name in names]
    return sources if len(sources) >= len(names) else manifest.inputs


def _restrict_sources(release: Input, sources: list[Input]) -> list[Input]:
    """Return `sources` with the restrictions of `release`, if it is a private or gated dataset."""
    repository = release.repository
    if repository and repository.type == "dataset" and repository.visibility != "public":
        return [source.with_repository(repository) for source in sources]
    return sources


def _load_external_splits(
    location: str, config: str | None, opened: OpenedModel
) -> "dict[str, pl.LazyFrame]":
    import datasets
    import polars as pl

    from tiwizi.hub.access import translate_hub_errors

    name, revision = (
        (location, None) if Path(location).exists() else (opened.inputs[0].name, opened.inputs[0].revision)
    )
    try:
        with translate_hub_errors(name):
            loaded = datasets.load_dataset(name, config, revision=revision)
    except (ValueError, RuntimeError, FileNotFoundError, datasets.exceptions.DatasetsError) as error:
        raise TiwiziError(
            f"{location} does not load ({error}): convert it to a dataset with 'tiwizi build'"
        ) from None
    return {split: pl.DataFrame(rows.data.table).lazy() for split, rows in loaded.items()}


def _open_location(location: str, repo_type: RepoType, files: list[str]) -> OpenedModel:
    directory = Path(location)
    if is_release(directory) or directory.is_dir():
        name, repository = make_location_portable(location), None
    else:
        directory, repository = _download_snapshot(location, repo_type, files)
        name = repository.id
    manifest = read_manifest(directory) if is_release(directory) else None
    if repository:
        revision = repository.commit
    else:
        revision = hash_contents(directory, manifest) if manifest else hash_path(directory)
    own_input = Input(
        name=name,
        location=name,
        revision=revision,
        licence=manifest.licence if manifest else read_card_license(directory / CARD_FILENAME),
        kind=manifest.kind if manifest else None,
    )
    own_input = (
        own_input.with_repository(repository) if repository else mark_local_input(own_input, directory)
    )
    sources = _restrict_sources(own_input, manifest.inputs if manifest else [])
    return OpenedModel(directory, merge_provenance([own_input], sources), manifest)


def mark_hub_input(source: Input, repo_type: RepoType) -> Input:
    """Return `source` with the visibility of its Hub repository: private, or not publishable if gated.

    `source.location` is the repository id and `source.revision` its commit. If the Hub is unreachable and
    was never queried about the repository, `source` is private until `push` finds the repository public.
    """
    from tiwizi.hub.access import get_visibility

    repo = source.location.partition("@")[0]
    visibility = get_visibility(repo, repo_type)
    return source.with_repository(
        Repository(id=repo, type=repo_type, commit=source.revision, visibility=visibility)
    )


def mark_local_input(source: Input, path: Path) -> Input:
    """Return `source` with the restrictions that follow from where the file or directory `path` lies.

    A snapshot in the Hub cache has the visibility of its repository. Anything under a release's `local/` is
    private, and so is a release that has lost its manifest, which alone recorded what went into it.
    """
    if cached := _HUB_CACHE_PATH.search(path.absolute().as_posix()):
        from tiwizi.hub.access import get_visibility

        repo_type: RepoType = "dataset" if cached[1] == "dataset" else "model"
        repo = f"{cached[2]}/{cached[3]}"
        visibility = get_visibility(repo, repo_type)
        return source.with_repository(
            Repository(id=repo, type=repo_type, commit=cached[4], visibility=visibility)
        )
    path = path.resolve()
    in_local_directory = any(
        f"{directory.name}/" == LOCAL_PREFIX
        and (is_release(directory.parent) or _has_lost_manifest(directory.parent))
        for directory in (path, *path.parents)
    )
    if in_local_directory or _has_lost_manifest(path):
        return source.model_copy(update={"private": True})
    return source


def _has_lost_manifest(directory: Path) -> bool:
    if not directory.is_dir() or is_release(directory):
        return False
    has_withheld_shards = any(directory.glob(f"{LOCAL_PREFIX}data/*/*-[0-9][0-9][0-9][0-9][0-9]-*.parquet"))
    return has_withheld_shards or "tiwizi" in (
        _read_front_matter(directory / CARD_FILENAME).get("tags") or ()
    )


def _download_snapshot(location: str, repo_type: RepoType, files: list[str]) -> tuple[Path, Repository]:
    from huggingface_hub import snapshot_download

    from tiwizi.hub.access import DelayedProgressBar, get_visibility, parse_hub_id, translate_hub_errors

    if Path(location).exists():
        remedy = "convert it with 'tiwizi build'" if repo_type == "dataset" else "pass its directory"
        raise TiwiziError(f"{location} is a file, not a {repo_type}: {remedy}")
    target = parse_hub_id(location)
    if target is None:
        raise TiwiziError(f"{location}: no such directory, and not a Hub id of the form owner/name")
    # First, because it retries after a rate limit, on which `snapshot_download` would serve a stale cache.
    visibility = get_visibility(target.repo, repo_type)
    with translate_hub_errors(target.repo):
        snapshot = Path(
            snapshot_download(
                target.repo,
                repo_type=repo_type,
                revision=target.revision,
                allow_patterns=files,
                tqdm_class=DelayedProgressBar,
            )
        )
    return snapshot, Repository(id=target.repo, type=repo_type, commit=snapshot.name, visibility=visibility)


def _read_front_matter(card: Path) -> dict[str, Any]:
    try:
        return split_card(read_text(card), str(card))[0]
    except TiwiziError:  # A model with a missing or invalid card is still usable, if not publishable.
        return {}


def read_card_license(card: Path) -> str:
    """Return the license that `card` states, or the most restrictive if it lists several."""
    metadata = _read_front_matter(card)
    if "tiwizi" in (metadata.get("tags") or ()) and not card.with_name(MANIFEST_FILENAME).is_file():
        return UNKNOWN_LICENSE  # Only the lost manifest could tell whether private text went into it.
    license_id = metadata.get("license") or UNKNOWN_LICENSE
    if license_id == "other":
        license_id = metadata.get("license_name") or license_id
    return (
        combine_licenses(map(str, license_id))
        if isinstance(license_id, list)
        else normalize_license(str(license_id))
    )
