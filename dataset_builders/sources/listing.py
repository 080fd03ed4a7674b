"""Selecting the files to read from a directory, an archive or a repository.

Files that match `exclude` patterns are skipped, and so is Tiwizi's own output, which contains rejected and
private rows.
"""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path, PurePosixPath

from tiwizi.dataset_builders.ocr.images import is_image_name
from tiwizi.dataset_builders.readers.format_detection import has_readable_name, is_metadata_file
from tiwizi.dataset_builders.readers.formats import LicenseTerms
from tiwizi.dataset_builders.sources.recipe import Source
from tiwizi.decisions import DECISIONS_FILE_PATTERN
from tiwizi.errors import TiwiziError, suggest_choice
from tiwizi.manifest import LOCAL_PREFIX, MANIFEST_FILENAME, NotAReleaseError, Repository, parse_manifest
from tiwizi.profiles import Profile

_ARCHIVE = re.compile(r"\.(?:zip|tar|tgz|tar\.(?:gz|bz2|xz|zst))$", re.IGNORECASE)
_SHARD_NAME = r"\w+-\d{5}-[0-9a-f]{12}\.parquet"
_SHARD = rf"(?:{LOCAL_PREFIX})?data/(?P<config>[^/]+)/{_SHARD_NAME}"
_LOG = rf"{LOCAL_PREFIX}(?:rejected|clusters)/\d{{5}}\.parquet"
_DATASET_FILE = re.compile(rf"(?P<root>(?:[^/]+/)*?)(?:{_SHARD}|{_LOG})")
_WORK_FILE = re.compile(
    r"(?P<root>.+\.work/)(?:(?:replies|rejected)\.jsonl|finished-[0-9a-f]{16}|prepared-\w+/.+"
    r"|checkpoints/[0-9a-f]{12}/.+|sheets/[0-9a-f]+\.json)"
)


@dataclass(frozen=True)
class RemoteFile:
    download: Callable[[], Path]
    read_range: Callable[[int, int], tuple[bytes, int | None]]
    """From an offset and a length to those bytes, and the file's size if the server states it."""
    is_cached: bool


@dataclass(frozen=True)
class Listing:
    """The files of a source, by their names inside it."""

    files: dict[str, Path] = field(default_factory=dict)
    remote_files: dict[str, RemoteFile] = field(default_factory=dict)
    """Files to read that have not been downloaded yet."""
    all_names: list[str] = field(default_factory=list)
    """Includes the files and directories that are not read."""
    unread: list[str] = field(default_factory=list)
    """Files of an unsupported type."""
    output_directories: list[str] = field(default_factory=list)
    """Releases and work directories inside the source, which are skipped."""
    repository: Repository | None = None
    """Set for a Hub dataset."""
    terms: LicenseTerms = field(default_factory=LicenseTerms)
    """From a dataset card or a release's manifest."""
    release_kind: str | None = None
    """The `kind` in the manifest, if the source is a release that has one."""
    release_location: str | None = None


def is_release_file(name: str) -> bool:
    """Return whether `name` may be needed to recognize or read a release."""
    return _is_manifest_name(name) or bool(_DATASET_FILE.fullmatch(name))


def get_shard_config(name: str) -> str | None:
    """Return the config of the shard at `name`, relative to a release's root; None for another file."""
    match = re.fullmatch(_SHARD, name)
    return match["config"] if match else None


def _is_release_manifest(content: bytes) -> bool:
    try:
        parse_manifest(content, MANIFEST_FILENAME)
    except NotAReleaseError:
        return False
    except TiwiziError:
        # A damaged or newer release keeps its `format`. Without valid JSON, its shards identify it.
        try:
            return "format" in json.loads(content)
        except ValueError:
            return False
    return True


def find_releases(names: Iterable[str], locate: Callable[[str], Path]) -> set[str]:
    """Return the root of each release among `names`, with or without a manifest: "" or "directory/".

    `locate` returns the local path of a name. It is called only for manifests.
    """
    roots = set()
    for name in names:
        if _is_manifest_name(name):
            if _is_release_manifest(locate(name).read_bytes()):
                roots.add(name.removesuffix(MANIFEST_FILENAME))
        elif name.endswith(".parquet") and (match := _DATASET_FILE.fullmatch(name)):
            roots.add(match["root"])
    return roots


def find_output_directories(names: Collection[str], releases: Collection[str]) -> list[str]:
    """Return the subdirectories that are `releases` or work directories, each with a trailing slash."""
    roots = set(releases)
    siblings = tuple(f"{root[:-1]}.work/" for root in releases if root)
    for name in (name for name in names if ".work/" in name):
        roots |= {sibling for sibling in siblings if name.startswith(sibling)}
        if match := _WORK_FILE.fullmatch(name):
            roots.add(match["root"])
    return sorted(roots - {""})


def is_shard(name: str) -> bool:
    return bool(re.fullmatch(_SHARD_NAME, name.rpartition("/")[2]))


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.search(name))


def matches_any_pattern(name: str, patterns: Iterable[str]) -> bool:
    """Match `patterns` against the path `name`, where `*` also matches `/`, and against its base name."""
    candidates = (name, PurePosixPath(name).name)
    globs = {glob for pattern in patterns for glob in (pattern, pattern.replace("**/", ""))}
    return any(
        glob == candidate or fnmatchcase(candidate, glob) for glob in globs for candidate in candidates
    )


def _is_metadata_file(name: str) -> bool:
    return is_metadata_file(name) or _is_manifest_name(name)


def _is_manifest_name(name: str) -> bool:
    return name.rpartition("/")[2] == MANIFEST_FILENAME


def is_selected(name: str, patterns: list[str], profile: Profile) -> bool:
    """Return whether `name` matches the source's `files` patterns or, without any, has a supported type."""
    if _is_metadata_file(name):
        return name in patterns
    if patterns:
        return matches_any_pattern(name, patterns) or matches_any_pattern(name.lower(), patterns)
    return is_archive(name) or has_readable_name(name, profile)


def list_unread(names: Iterable[str], selected: Iterable[str], patterns: list[str]) -> list[str]:
    """Return the `names` to report as unsupported: none if `patterns` made the selection."""
    return [] if patterns else sorted(name for name in {*names} - {*selected} if not is_metadata_file(name))


def remove_outputs(names: list[str], releases: set[str]) -> tuple[list[str], list[str]]:
    """Return the `names` outside Tiwizi's output directories, and those directories.

    A review's decisions are left out too: they quote dropped and private rows.
    """
    directories = find_output_directories(names, releases)
    names = [
        name
        for name in names
        if not (name.endswith(".jsonl") and PurePosixPath(name).match(DECISIONS_FILE_PATTERN))
    ]
    return [name for name in names if not name.startswith(tuple(directories))], directories


def _list_entries(root: Path) -> tuple[list[str], list[str]]:
    """Return the files and the directories under `root`. Hidden directories are listed but not entered."""

    def raise_error(error: OSError) -> None:
        raise error

    files: list[str] = []
    directories: list[str] = []
    visited = set()
    for current, children, names in os.walk(root, onerror=raise_error, followlinks=True):
        parent = Path(current)
        visited.add(parent.resolve())
        prefix = "".join(f"{part}/" for part in parent.relative_to(root).parts)
        directories += (prefix + name for name in children)
        children[:] = [
            name for name in sorted(children) if name[0] != "." and (parent / name).resolve() not in visited
        ]
        files += (prefix + name for name in names if (parent / name).is_file())
    return files, directories


def walk_directory(root: Path) -> Iterator[str]:
    """Yield the names of the files under `root`, except in hidden and output directories."""
    names, _ = _list_entries(root)
    yield from remove_outputs(names, find_releases(names, root.joinpath))[0]


def list_directory(directory: Path, source: Source, profile: Profile) -> Listing:
    """List the files in `directory` that `source` selects, or its shards if it is a release."""
    names, subdirectories = _list_entries(directory)
    releases = find_releases(names, directory.joinpath)
    if "" in releases:
        return list_release(directory, names, source)
    candidates, outputs = remove_outputs(names, releases)
    # A user's copy of a download may have the same files without their directories.
    patterns = source.files + [PurePosixPath(name).name for name in source.files if "*" not in name]
    selected = [name for name in candidates if is_selected(name, patterns, profile)]
    # Beside other kinds of text, images are figures or private photos rather than scanned pages.
    if not patterns and all(name.lower().endswith(".pdf") for name in selected):
        selected += [name for name in candidates if is_image_name(name) and not _is_metadata_file(name)]
    return Listing(
        {name: directory / name for name in selected},
        all_names=names + subdirectories,
        unread=list_unread(candidates, selected, source.files),
        output_directories=outputs,
    )


def list_release(directory: Path, names: list[str], source: Source) -> Listing:
    """List the release in `directory`, which contains the files `names`."""
    shards, terms, kind = select_shards(names, directory.joinpath, source)
    return Listing(
        {name: directory / name for name in shards},
        all_names=names,
        terms=terms,
        release_kind=kind,
        release_location=str(directory),
    )


def select_shards(
    names: list[str], locate: Callable[[str], Path], source: Source
) -> tuple[list[str], LicenseTerms, str | None]:
    """Return the shards of `source.config` in a release, the strictest terms of its inputs, and its kind.

    The kind is None for a release that has lost its manifest. `locate` returns the local path of a name.
    """
    if MANIFEST_FILENAME in names:
        manifest = parse_manifest(locate(MANIFEST_FILENAME).read_bytes(), source.label)
        configs = {shard.path: shard.config for shard in manifest.shards}
        credits = (parent.credit for parent in manifest.inputs if parent.credit and not parent.private)
        may_host = all(parent.publish for parent in manifest.inputs)
        terms = LicenseTerms(manifest.licence, "; ".join(dict.fromkeys(credits)), manifest.private, may_host)
        kind: str | None = manifest.kind
    else:
        configs = {name: config for name in sorted(names) if (config := get_shard_config(name))}
        terms, kind = LicenseTerms(), None
    requested = source.config or "default"
    if not configs:
        raise TiwiziError(f"it is a {kind or 'release without shards'}, not a dataset")
    if requested not in configs.values():
        raise TiwiziError(
            f"it has no config '{requested}'; {suggest_choice(requested, set(configs.values()))}"
        )
    shards = [name for name, config in configs.items() if config == requested]
    return [name for name in shards if matches_any_pattern(name, source.files or ["*"])], terms, kind


def _normalize_path(text: str) -> str:
    """macOS stores names decomposed, and it and Windows compare them case-insensitively."""
    return unicodedata.normalize("NFC", text.replace("\\", "/")).casefold()


def _split_path(path: str | Path) -> list[str]:
    return [component for component in _normalize_path(str(path)).split("/") if component not in ("", ".")]


def _get_absolute_paths(path: str) -> set[Path]:
    """Return `path` as an absolute path, with and without its symbolic links resolved."""
    return {Path(os.path.abspath(path)), Path(os.path.realpath(path))}  # noqa: PTH100


def _resolve_in_source(pattern: str, location: str) -> list[list[str]]:
    """Interpret `pattern` as a path that leads through the local source at `location`.

    Return the components that remain below the source, for each interpretation. An empty list of
    components means that `pattern` names the source itself, or a directory that contains it.
    """
    remainders = []
    roots = _get_absolute_paths(location)
    for target in map(_split_path, _get_absolute_paths(os.path.expanduser(pattern))):  # noqa: PTH111
        for root in map(_split_path, roots):
            if target[: len(root)] == root[: len(target)]:
                remainders.append(target[len(root) :])
    # A recipe's pattern is relative to the recipe, and a shell glob expands to sources below `pattern`.
    components = _split_path(pattern)
    for path in roots:
        root = _split_path(path)
        visible = len(path.relative_to(Path.cwd()).parts) if path.is_relative_to(Path.cwd()) else 1
        for start in range(len(root)):
            overlap = min(len(root) - start, len(components))
            is_visible = start + overlap > len(root) - max(visible, 1)
            if is_visible and root[start : start + overlap] == components[:overlap]:
                remainders.append(components[overlap:])
    return remainders


def _compile_pattern(pattern: str, location: str) -> set[str]:
    """Return `fnmatch` patterns for a name that has a slash added at each end."""
    components = _split_path(pattern)
    if not components:
        return set()
    prefix = "/" if _normalize_path(pattern).startswith(("/", "./")) else "*/"
    candidates = [(prefix, components)]
    if Path(location).exists():
        candidates += [("/", remainder) for remainder in _resolve_in_source(pattern, location)]
    globs = set()
    for anchor, remainder in candidates:
        path = "".join(f"{component}/" for component in remainder)
        # `a [1].txt` is a literal name more often than a character class.
        globs |= {f"{anchor}{spelling}*" for spelling in (path, path.replace("**/", ""), escape(path))}
    return globs


class Exclusions:
    """The `patterns` that exclude files from the source at `location`.

    A pattern matches a file, or a directory or archive with its contents, at any depth. `./` anchors it at
    the source's root. A path to the file from the current directory, or an absolute path, also matches.
    """

    def __init__(self, patterns: Iterable[str], location: str) -> None:
        self._globs = {pattern: _compile_pattern(pattern, location) for pattern in patterns}
        self.matched_patterns: set[str] = set()

    def find_excluded(self, names: Iterable[str]) -> set[str]:
        """Return the excluded `names`, and add the patterns that match them to `matched_patterns`."""
        excluded = set()
        for name in names if self._globs else ():
            path = f"/{_normalize_path(name)}/"
            for pattern, globs in self._globs.items():
                if any(fnmatchcase(path, glob) for glob in globs):
                    excluded.add(name)
                    self.matched_patterns.add(pattern)
        return excluded


def reject_unmatched_patterns(patterns: Collection[str], names: Iterable[str]) -> None:
    """Raise if there are unmatched `patterns`, with the closest of the file `names` as a suggestion."""
    if not patterns:
        return
    paths = {path for name in names for path in (PurePosixPath(name), *PurePosixPath(name).parents[:-1])}
    choices = sorted({text for path in paths for text in (str(path), path.name)})
    messages = []
    for pattern in patterns:
        closest = get_close_matches(pattern, choices, n=1)
        hint = f" (did you mean '{closest[0]}'?)" if closest else ""
        messages.append(f"exclude pattern '{pattern}' matches no file{hint}")
    raise TiwiziError("; ".join(messages))
