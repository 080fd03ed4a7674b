"""Runs a chain of stages, each into its own release directory, unless its fingerprint is unchanged."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel

from tiwizi import __version__
from tiwizi.chain.plan import BUILTIN_RECIPES, PlannedStage, plan_chain
from tiwizi.dataset_builders.sources.listing import walk_directory
from tiwizi.dataset_builders.sources.recipe import Source
from tiwizi.decisions import read_decisions
from tiwizi.errors import TiwiziError, require_extra
from tiwizi.manifest import Manifest
from tiwizi.recipes import Recipe, make_location_portable
from tiwizi.release import hash_contents, is_release, read_manifest, update_manifest
from tiwizi.utils.files import get_cache_directory, hash_path, hash_text
from tiwizi.utils.logging import logger


def compute_fingerprint(recipe: Recipe) -> str:
    """Hash the settings of `recipe` and the contents of its inputs. The paths of the inputs do not count."""
    parts: dict[str, list[str]] = {}
    for source in _find_sources(recipe):
        if source.is_absent:
            parts[source.location] = []
        elif source.is_url and source.location.endswith("/") and source.files:
            parts.setdefault(source.location, []).extend(
                source.location + quote(name) for name in source.files
            )

    def describe_parts(location: str) -> list[str]:
        return [_describe_input(part) for part in parts.get(location, [location])]

    settings = recipe.model_dump(mode="json", context={"location": describe_parts})
    return hash_text(json.dumps([__version__, type(recipe).__name__, settings], sort_keys=True))


def is_up_to_date(out: Path, manifest: Manifest, expected_fingerprint: str) -> bool:
    """Whether the release in `out` has `expected_fingerprint`, and its files are unchanged."""
    return (
        manifest.fingerprint == expected_fingerprint and hash_contents(out, manifest) == manifest.content_hash
    )


def _find_sources(value: object) -> Iterator[Source]:
    if isinstance(value, Source):
        yield value
    elif isinstance(value, BaseModel | list):
        for item in value if isinstance(value, list) else dict(value).values():
            yield from _find_sources(item)


def _describe_input(location: str) -> str:
    """Return the portable name of `location` with a hash or a revision of its contents."""
    path = Path(location)
    if is_release(path):
        manifest = read_manifest(path)
        # A GGUF file and a Space take their model's title.
        inherited_fields = {"inputs", "language", *(["title"] if manifest.repo_type != "dataset" else [])}
        state = hash_contents(path, manifest) + manifest.model_dump_json(include=inherited_fields)
    elif path.is_dir():
        state = str(
            {
                name: hash_path(path / name)
                for name in sorted(walk_directory(path))
                if Path(name).name[0] != "."
            }
        )
    else:
        state = hash_path(path) if path.exists() else _get_remote_revision(location)
    return f"{make_location_portable(location)} {state}"


def _get_remote_revision(location: str) -> str:
    """Return the revision of a URL or Hub id. Offline, the cached one is used, so that no stage reruns."""
    cache_path = get_cache_directory("revisions") / hash_text(location)
    is_url = location.startswith(("http://", "https://"))
    # It is empty if it cannot be fetched; the stage then reports the error.
    if revision := _fetch_url_revision(location) if is_url else _fetch_hub_revision(location):
        cache_path.write_text(revision, encoding="utf-8")
    return cache_path.read_text(encoding="utf-8") if cache_path.exists() else ""


def _fetch_url_revision(url: str) -> str:
    import httpx2

    from tiwizi.dataset_builders.sources.downloads import build_user_agent, download

    with suppress(httpx2.HTTPError, httpx2.InvalidURL, TiwiziError):
        response = httpx2.head(
            url, headers={"User-Agent": build_user_agent()}, follow_redirects=True, timeout=30
        )
        version = response.is_success and (
            response.headers.get("etag") or response.headers.get("last-modified")
        )
        # A shared spreadsheet has neither, and a signed URL rejects HEAD.
        return version or hash_path(download(url))
    return ""


def _fetch_hub_revision(location: str) -> str:
    from tiwizi.hub.access import get_current_commit, parse_hub_id

    commits = []
    if hub_id := parse_hub_id(location):
        # A location does not say which kind of repository it names.
        for repo_type in ("model", "dataset"):
            with suppress(TiwiziError):
                commits.append(get_current_commit(hub_id, repo_type))
    return " ".join(commits)


@dataclass(frozen=True)
class StageResult:
    folder: Path
    """The release directory. The attribute's name is part of the documented API."""
    manifest: Manifest
    skipped: bool


def run(
    recipe: str | Path, out: str | Path, flags: Mapping[str, Any] | None = None
) -> dict[str, StageResult]:
    """Run a chain's stages in order, skipping unchanged ones, and return each stage's release by name.

    Args:
        recipe: The chain's YAML file, or the name of a built-in chain.
        out: The directory that receives one release directory per stage.
        flags: Overrides, keyed by an option's name or by `stage.key`.
    """
    stages = plan_chain(recipe, Path(out), flags or {})
    return {
        name: _run_stage(f"[{number}/{len(stages)}] {name}", stage)
        for number, (name, stage) in enumerate(stages.items(), 1)
    }


def demo(out: str | Path) -> dict[str, StageResult]:
    """Run the demo chain offline, from the embedded sample to a GGUF file, and return its releases by name.

    Args:
        out: The directory that receives one release directory per stage.
    """
    require_extra("gguf")
    return run(BUILTIN_RECIPES / "demo.yaml", out)


def _run_stage(label: str, stage: PlannedStage) -> StageResult:
    out = stage.directory
    expected_fingerprint = compute_fingerprint(stage.recipe) + read_decisions(out).compute_fingerprint()
    previous = read_manifest(out) if is_release(out) else None
    if previous and is_up_to_date(out, previous, expected_fingerprint):
        logger.info(f"{label}: unchanged, skipped")
        return StageResult(out, previous, skipped=True)
    logger.info(label)
    manifest = stage.command.run_stage(stage.recipe, out)
    if not manifest.complete:
        raise TiwiziError(f"{out} is incomplete; its progress is saved, and the same command resumes it")
    if previous and previous.content_hash == manifest.content_hash:
        # The evaluation that added scores to its card will be skipped.
        manifest = manifest.model_copy(update={"results": previous.results or manifest.results})
    manifest = manifest.model_copy(update={"fingerprint": expected_fingerprint})
    return StageResult(out, update_manifest(out, manifest), skipped=False)
