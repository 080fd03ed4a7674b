"""Datasets on the Hugging Face Hub, read from their files at one commit. Loading scripts are never run."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile, constants, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from pydantic import BaseModel

from tiwizi.dataset_builders.readers.formats import LicenseTerms
from tiwizi.dataset_builders.readers.parallel import get_language_aliases
from tiwizi.dataset_builders.readers.parts import ensure_list
from tiwizi.dataset_builders.sources.downloads import request_range
from tiwizi.dataset_builders.sources.listing import (
    Listing,
    RemoteFile,
    find_releases,
    is_selected,
    list_unread,
    matches_any_pattern,
    remove_outputs,
    select_shards,
)
from tiwizi.dataset_builders.sources.recipe import Source
from tiwizi.errors import TiwiziError, suggest_choice
from tiwizi.hub.access import DelayedProgressBar, HubId, translate_hub_errors
from tiwizi.licenses import combine_licenses
from tiwizi.manifest import MANIFEST_FILENAME, Repository, Visibility
from tiwizi.profiles import Profile
from tiwizi.utils.files import get_cache_directory, hash_text, write_atomically
from tiwizi.utils.logging import logger
from tiwizi.utils.retry import UnreachableError, call_with_retries

CACHE_FORMAT = 2


class HubDataset(BaseModel):
    """A dataset's metadata. It is cached, so that a build can be repeated offline."""

    name: str
    commit: str
    files: dict[str, int]
    """The size of each file in bytes, by name."""
    card: dict[str, Any]
    visibility: Visibility

    def download(self, name: str) -> Path:
        request = partial(
            hf_hub_download,
            self.name,
            name,
            repo_type="dataset",
            revision=self.commit,
            tqdm_class=DelayedProgressBar,
        )
        with translate_hub_errors(self.name, "dataset"):
            return Path(str(call_with_retries(request, "the Hub")))

    def read_range(self, name: str, offset: int, length: int) -> tuple[bytes, int | None]:
        if constants.HF_HUB_OFFLINE:
            raise TiwiziError(f"{name} is not in the cache, and HF_HUB_OFFLINE is set")
        url = hf_hub_url(self.name, name, repo_type="dataset", revision=self.commit)
        request = partial(request_range, url, offset, length, build_hf_headers(), hf_raise_for_status)
        with translate_hub_errors(self.name, "dataset"):
            return call_with_retries(request, "the Hub")[0], self.files[name]

    def locate_file(self, name: str) -> RemoteFile:
        cached = try_to_load_from_cache(self.name, name, revision=self.commit, repo_type="dataset")
        return RemoteFile(
            partial(self.download, name), partial(self.read_range, name), isinstance(cached, str)
        )


def list_dataset(dataset_id: HubId, source: Source, profile: Profile) -> Listing:
    """List the files of `dataset_id` that `source` selects, by default for the language of `profile`."""
    with translate_hub_errors(dataset_id.repo):
        dataset = _fetch_dataset(dataset_id)
    all_names = sorted(dataset.files)
    # A repository may have a manifest.json in each of thousands of directories: only the root's is fetched.
    releases = find_releases(
        (name for name in all_names if not name.endswith(f"/{MANIFEST_FILENAME}")), dataset.download
    )
    candidates, outputs = remove_outputs(all_names, releases)
    if "" in releases:
        names, terms, kind = select_shards(all_names, dataset.download, source)
        unread: list[str] = []
    else:
        names, unread = _select_data_files(dataset, candidates, source, profile)
        licenses = ensure_list(dataset.card.get("license"))
        license_id = combine_licenses(map(str, licenses)) if licenses else None
        terms, kind = LicenseTerms(license_id, f"{dataset_id.repo} on Hugging Face"), None
    return Listing(
        remote_files={name: dataset.locate_file(name) for name in names},
        all_names=all_names,
        unread=unread,
        output_directories=outputs,
        repository=Repository(
            id=dataset.name, type="dataset", commit=dataset.commit, visibility=dataset.visibility
        ),
        terms=terms,
        release_kind=kind,
        release_location=source.location if kind else None,
    )


def _fetch_dataset(dataset_id: HubId) -> HubDataset:
    cache_path = (
        get_cache_directory("datasets")
        / f"{hash_text(f'{CACHE_FORMAT} {constants.ENDPOINT} {dataset_id}')[:32]}.json"
    )
    cached = HubDataset.model_validate_json(cache_path.read_bytes()) if cache_path.exists() else None
    api, name = HfApi(), dataset_id.repo

    def list_files(commit: str) -> dict[str, int]:
        # The `siblings` of `dataset_info` may be truncated above 1,000 files.
        tree = api.list_repo_tree(name, recursive=True, revision=commit, repo_type="dataset")
        return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}

    try:
        info = call_with_retries(
            lambda: api.dataset_info(name, revision=dataset_id.revision, timeout=60), "the Hub"
        )
        commit = str(info.sha)
        is_current = cached is not None and cached.commit == commit
        files = (
            cached.files
            if cached and is_current
            else call_with_retries(lambda: list_files(commit), "the Hub")
        )
    except (UnreachableError, OfflineModeIsEnabled) as error:
        if cached is None:
            cause = error if isinstance(error, UnreachableError) else "HF_HUB_OFFLINE is set"
            raise TiwiziError(f"no such file or directory, and {cause}") from None
        logger.warning(f"{name}: the Hub is unreachable: using the cached commit {cached.commit[:7]}")
        return cached
    dataset = HubDataset(
        name=name,
        commit=commit,
        files=files,
        card=info.card_data.to_dict() if info.card_data else {},
        visibility="private" if info.private else "gated" if info.gated else "public",
    )
    with write_atomically(cache_path) as temporary_path:
        temporary_path.write_text(dataset.model_dump_json(), encoding="utf-8")
    return dataset


def _select_data_files(
    dataset: HubDataset, names: list[str], source: Source, profile: Profile
) -> tuple[list[str], list[str]]:
    """Return the files to read, and those of an unsupported type."""
    if source.config or not source.files:
        names = _list_config_files(dataset, names, source.config, profile)
    selected = [name for name in names if is_selected(name, source.files, profile)]
    script = dataset.name.partition("/")[2] + ".py"
    if (
        script in dataset.files
        and not source.files
        and not any(name.endswith(".parquet") for name in selected)
    ):
        raise TiwiziError(
            f"{dataset.name} is built by a script, and scripts are not run. Use the Hub's copy, "
            f"{dataset.name}@refs/convert/parquet, name its data with 'files', or download it"
        )
    return selected, list_unread(names, selected, source.files)


def _list_config_files(
    dataset: HubDataset, names: list[str], config: str | None, profile: Profile
) -> list[str]:
    declared = {str(entry["config_name"]): entry for entry in dataset.card.get("configs") or []}
    config = config or _choose_default_config(declared, profile)
    if config is None:
        return names
    if declared and config not in declared:
        raise TiwiziError(f"it has no config '{config}'; {suggest_choice(config, declared)}")
    entry = declared.get(config, {})
    directory = f"{entry['data_dir']}/" if entry.get("data_dir") else ""
    patterns = [
        directory + pattern.removeprefix("./")
        for split in ensure_list(entry.get("data_files"))
        for pattern in ensure_list(split["path"] if isinstance(split, dict) else split)
    ]
    if not patterns:
        patterns = [f"{directory}*"] if entry else [f"{config}/*", f"*/{config}/*"]
    return [name for name in names if matches_any_pattern(name, patterns)]


def _choose_default_config(declared: dict[str, Any], profile: Profile) -> str | None:
    """Return the only config, the one named for the language, or the default one."""
    for_language = [
        name
        for name in declared
        if get_language_aliases(profile).intersection(re.split(r"[._-]", name.lower()))
    ]
    default = [name for name, entry in declared.items() if name == "default" or entry.get("default")]
    for candidates in (list(declared), for_language, default):
        if len(candidates) == 1:
            return candidates[0]
    if declared:
        raise TiwiziError(
            f"it has several configs: set 'config' to one of {', '.join((for_language or [*declared])[:12])}"
        )
    return None
