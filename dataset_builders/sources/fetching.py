"""Fetching a source: listing, checking and downloading its files, and resolving its license and privacy."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import polars as pl

from tiwizi.dataset_builders.readers.format_detection import detect_format, plan_parts
from tiwizi.dataset_builders.readers.formats import LicenseTerms, get_license_terms, read_parts
from tiwizi.dataset_builders.readers.parts import Part
from tiwizi.dataset_builders.readers.tabular import ColumnError, check_columns
from tiwizi.dataset_builders.sources.listing import (
    Exclusions,
    Listing,
    RemoteFile,
    is_archive,
    is_shard,
    list_directory,
    reject_unmatched_patterns,
)
from tiwizi.dataset_builders.sources.recipe import Source
from tiwizi.errors import TiwiziError, require_extra
from tiwizi.inputs import mark_local_input
from tiwizi.licenses import UNKNOWN_LICENSE, combine_licenses, restate_license
from tiwizi.manifest import MANIFEST_FILENAME, Input
from tiwizi.profiles import Profile
from tiwizi.recipes import make_location_portable
from tiwizi.textfiles import strip_compression_suffix
from tiwizi.utils.files import get_cache_directory, hash_path
from tiwizi.utils.logging import logger, track_progress

SAMPLE_BYTES = 1 << 20
MAX_CHECKED_FILES = 20
_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".parquet")
_DELIMITED_SUFFIXES = (".csv", ".tsv")
_SUPPORTED_FORMATS = (
    "text, CSV, TSV, JSON, Parquet, Excel, Word (.docx, .odt), PDF, page images, HTML, EPUB, subtitles, "
    "gettext, TMX and MediaWiki files"
)
_HUB_CONCURRENCY = 4


@dataclass(frozen=True)
class FetchedSource:
    """A `source` whose files, `parts`, are on disk and have a detected format."""

    source: Source
    input: Input
    """For the manifest, with the effective license, privacy and right to publish."""
    parts: list[Part]
    corpus_location: str | None = None
    """The directory or Hub id of the release, if the source is a release of `build`."""
    matched_patterns: frozenset[str] = frozenset()
    """The exclude patterns that matched a file."""

    @property
    def name(self) -> str:
        return self.input.name

    def batches(self, parts: Sequence[Part] | None = None) -> Iterator[pl.DataFrame]:
        """Yield the rows of `parts`, by default of all parts, in `ROW_SCHEMA`."""
        with attribute_errors(self.source, {part.name: part.path for part in self.parts}):
            yield from read_parts(self.parts if parts is None else parts, self.source.order_column)


@contextmanager
def attribute_errors(source: Source, files: dict[str, Path] | None = None) -> Iterator[None]:
    """Name `source` and its archive in errors, and replace the cache paths of `files` by their names."""
    try:
        yield
    except TiwiziError as error:
        message = str(error)
        for name, path in (files or {}).items():
            if not path.is_relative_to(source.location):
                message = message.replace(str(path), name)
        archive = Path(make_location_portable(source.location)).name
        if is_archive(archive) and archive not in message and archive != source.label:
            message = f"{archive}: {message}"
        is_named = message.startswith(source.label) or (source.name is None and source.location in message)
        raise TiwiziError(message if is_named else f"{source.label}: {message}") from None


def fetch_source(source: Source, profile: Profile) -> FetchedSource:
    """Download and unpack what is not yet in the cache, and detect the format of each file.

    Args:
        source: the location of the files and the options for reading them.
        profile: the language, which selects files, configs and columns.
    """
    return fetch_listing(list_source(source, profile), source, profile)


def list_source(source: Source, profile: Profile) -> Listing:
    """List the files of `source` without downloading its data."""
    with attribute_errors(source):
        if source.format == "pdf":
            require_extra("pdf", "pymupdf")
        if source.is_url:
            from tiwizi.dataset_builders.sources.downloads import get_file_name, locate_url

            if source.location.endswith("/") and source.files:
                urls = {name: source.location + quote(name) for name in source.files}
            else:
                urls = {get_file_name(source.location): source.location}
            return Listing(remote_files={name: locate_url(url) for name, url in urls.items()})
        path = Path(source.location)
        if path.is_dir():
            return list_directory(path, source, profile)
        if path.is_file():
            return Listing({path.name: path})
        if path.exists():
            raise TiwiziError(f"{path} is a pipe or a device: save its text to a file")
        from tiwizi.hub.access import parse_hub_id

        dataset_id = parse_hub_id(source.location)
        # `texts/boook.txt` is a mistyped path, whose name must not be sent to the Hub.
        if dataset_id is None or path.parent.is_dir():
            raise TiwiziError(f"{source.location}: no such file or directory")
        from tiwizi.dataset_builders.sources.hub import list_dataset

        return list_dataset(dataset_id, source, profile)


def fetch_listing(
    listing: Listing, source: Source, profile: Profile, shared_patterns: Sequence[str] = ()
) -> FetchedSource:
    """Download, unpack and recognize the files in `listing`.

    `shared_patterns` exclude files as `source.exclude` does, but need not match in this source. If they
    exclude every file, the result has no parts.
    """
    exclusions = Exclusions([*source.exclude, *shared_patterns], source.location)
    with attribute_errors(source):
        listing = _download_files(listing, source, exclusions)
        revision = listing.repository.commit if listing.repository else _hash_files(listing.files)
        if source.sha256 and source.sha256.lower() != revision:
            raise TiwiziError(f"its files hash to {revision}, not to the recipe's sha256")
        listing = _unpack_archives(listing, source, profile, exclusions)
        files = _remove_excluded(listing, source, exclusions)
    with attribute_errors(source, files):
        is_corpus = listing.release_kind == "corpus"
        options = source.model_copy(update={"author_column": source.author_column or "author"})
        parts, unreadable = plan_parts(files, options if is_corpus else source, profile)
        if len(parts) > 1 and Path(source.location).is_dir():
            parts = [replace(part, may_be_unrelated=True) for part in parts]
        if files or not exclusions.matched_patterns:
            _report_unread(source, parts, listing.unread + unreadable, listing.output_directories)
        elif not exclusions.matched_patterns.intersection(shared_patterns):
            raise TiwiziError("its exclude patterns leave no file to read")
        if any(part.format == "pdf" for part in parts):
            require_extra("pdf", "pymupdf")
        return FetchedSource(
            source,
            _describe_input(source, revision, listing, files, parts),
            parts,
            listing.release_location if is_corpus else None,
            frozenset(exclusions.matched_patterns),
        )


def _download_files(listing: Listing, source: Source, exclusions: Exclusions) -> Listing:
    # A Hub dataset's revision is its commit, so its excluded files are not needed for a hash.
    skipped = exclusions.find_excluded(listing.remote_files) if listing.repository else set()
    remote = {name: file for name, file in listing.remote_files.items() if name not in skipped}
    with ThreadPoolExecutor(_HUB_CONCURRENCY) as pool:
        apply = map if source.is_url else pool.map
        downloads = apply(lambda file: file.download(), remote.values())
        paths = list(track_progress(downloads, description=source.label, total=len(remote), unit="file"))
    return replace(listing, files=listing.files | dict(zip(remote, paths, strict=True)), remote_files={})


def _hash_files(files: dict[str, Path]) -> str:
    """Return the SHA-256 of a single file, or of the list of several files' hashes."""
    hashes = {name: hash_path(path) for name, path in sorted(files.items())}
    listing = "".join(f"{sha} {name}\n" for name, sha in hashes.items()).encode(errors="replace")
    return next(iter(hashes.values())) if len(hashes) == 1 else hashlib.sha256(listing).hexdigest()


def _unpack_archives(listing: Listing, source: Source, profile: Profile, exclusions: Exclusions) -> Listing:
    archives = set(filter(is_archive, listing.files))
    files = {name: path for name, path in listing.files.items() if name not in archives}
    all_names, unread = [*listing.all_names, *listing.files], list(listing.unread)
    outputs = list(listing.output_directories)
    for name in sorted(archives - exclusions.find_excluded(archives)):
        from tiwizi.dataset_builders.sources.archives import list_archive

        # Patterns that selected the archive do not also select among its members.
        is_source = not Path(source.location).is_dir() and source.location.endswith(name)
        members = list_archive(listing.files[name], name, source if is_source else None, profile)
        if members.release_location:
            return replace(members, repository=listing.repository)
        prefix = "" if is_source else f"{name}/"
        files |= {prefix + member: path for member, path in members.files.items()}
        all_names += (prefix + member for member in members.all_names)
        outputs += (prefix + member for member in members.output_directories)
        unread += (prefix + member for member in members.unread)
    return replace(listing, files=files, all_names=all_names, unread=unread, output_directories=outputs)


def _remove_excluded(listing: Listing, source: Source, exclusions: Exclusions) -> dict[str, Path]:
    excluded = exclusions.find_excluded(listing.all_names)
    unmatched = [pattern for pattern in source.exclude if pattern not in exclusions.matched_patterns]
    reject_unmatched_patterns(unmatched, listing.all_names)
    # A symbolic link must not bring an excluded file back.
    targets = {listing.files[name].resolve() for name in excluded.intersection(listing.files)}
    # A name that is not UTF-8 could not be written to a table.
    return {
        name.encode(errors="replace").decode(): path
        for name, path in listing.files.items()
        if not targets or path.resolve() not in targets
    }


def _report_unread(source: Source, parts: list[Part], unread: list[str], outputs: list[str]) -> None:
    if outputs:
        logger.info(
            f"{source.label}: skipped Tiwizi's own output in {', '.join(name or '.' for name in outputs)}"
        )
    suffix_counts = Counter(Path(name).suffix.lower() or "without a suffix" for name in unread)
    summary = ", ".join(f"{count:,} {suffix}" for suffix, count in suffix_counts.most_common(6))
    if parts and unread:
        logger.info(f"{source.label}: skipped files of unsupported types: {summary} (such as {unread[0]})")
    elif not parts and source.files:
        raise TiwiziError(f"no readable file matches {', '.join(source.files)}")
    elif not parts:
        raise TiwiziError(
            f"nothing to read{f' ({summary})' if unread else ''}: Tiwizi reads {_SUPPORTED_FORMATS}"
        )


def _describe_input(
    source: Source, revision: str, listing: Listing, files: dict[str, Path], parts: list[Part]
) -> Input:
    format_terms = [get_license_terms(part) for part in parts]
    credits = "; ".join(dict.fromkeys(terms.credit for terms in format_terms if terms.credit))
    detected = Input(
        name=source.label,
        location=make_location_portable(source.location),
        revision=revision,
        licence=_resolve_license(source, listing.terms, format_terms),
        credit=source.credit or credits or listing.terms.credit,
        private=any(terms.private for terms in (listing.terms, *format_terms)),
        publish=all(terms.publish for terms in (listing.terms, *format_terms)),
    )
    if source.private:
        detected = detected.model_copy(update={"private": True})
    restricted = _apply_location_restrictions(detected, listing, files)
    if source.private is None and restricted.private and not (detected.private or restricted.repository):
        logger.info(
            f"{source.label} is treated as private: it has files of a Tiwizi release, whose terms only the "
            f"release's {MANIFEST_FILENAME} records. To publish, use the complete release as the source."
        )
    stated = source.model_dump(include={"private", "publish"}, exclude_none=True)
    return restricted.model_copy(update=stated)


def _apply_location_restrictions(source: Input, listing: Listing, files: dict[str, Path]) -> Input:
    """Restrict `source` if its repository is private or gated, or if `files` are detached from a release."""
    if not listing.release_kind and any(map(is_shard, files)):
        return source.model_copy(update={"private": True})
    if listing.repository:
        return source.with_repository(listing.repository)
    if listing.release_location:
        return mark_local_input(source, Path(listing.release_location))
    for path in {path.parent: path for path in files.values()}.values():
        source = source if source.repository else mark_local_input(source, path)
    return source


def _resolve_license(source: Source, location_terms: LicenseTerms, format_terms: list[LicenseTerms]) -> str:
    """Return `source.licence`, unless the source's own license is stricter."""
    own = [terms.licence for terms in (location_terms, *format_terms) if terms.licence]
    if source.licence is None:
        covered = location_terms.licence or all(terms.licence for terms in format_terms)
        return combine_licenses(own) if covered else UNKNOWN_LICENSE
    if (license_id := restate_license(source.licence, own)) != source.licence:
        logger.info(
            f"{source.label}: its own license, {license_id}, is stricter than {source.licence}, and applies"
        )
    return license_id


def check_remote_files(listing: Listing, source: Source, profile: Profile, exclusions: Exclusions) -> None:
    """Check the columns of the tables in `listing.remote_files`, and that a URL's files exist."""
    # A `.tsv` file may be one of Tatoeba's, which only its sibling files can show.
    has_columns = source.column or source.document_column or source.translation_column
    suffixes = _RECORD_SUFFIXES + (_DELIMITED_SUFFIXES if has_columns else ())
    names = sorted(listing.remote_files.keys() - exclusions.find_excluded(listing.remote_files))
    tables = [name for name in names if name.lower().endswith(suffixes)][:MAX_CHECKED_FILES]
    # The Hub's listing shows that its files exist; one request shows whether gated access is granted.
    for name in dict.fromkeys([*tables, *(names if source.is_url else names[:1])]):
        file = listing.remote_files[name]
        with (
            tempfile.TemporaryDirectory(dir=get_cache_directory("samples")) as directory,
            attribute_errors(source),
        ):
            if name in tables:
                sample = file.download() if file.is_cached else download_sample(file, Path(directory), name)
                if sample:
                    _check_sample(sample, name, source, profile)
            elif not file.is_cached:
                file.read_range(0, 1)


def download_sample(file: RemoteFile, directory: Path, name: str) -> Path | None:
    """Save the first lines of `file`, or a null row with its Parquet schema. None if that is impossible."""
    sample = directory / Path(name).name
    content, size = file.read_range(0, SAMPLE_BYTES)
    if len(content) < SAMPLE_BYTES or size == SAMPLE_BYTES:
        sample.write_bytes(content)
    elif sample.suffix.lower() != ".parquet":
        sample.write_bytes(content.rpartition(b"\n")[0])
    elif size is not None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            schema = pq.read_schema(pa.BufferReader(file.read_range(size - SAMPLE_BYTES, SAMPLE_BYTES)[0]))
        except (pa.ArrowException, OSError):  # The footer is larger, or the server ignores `Range`.
            return None
        pq.write_table(pa.table([pa.nulls(1, field.type) for field in schema], schema.names), sample)
    return sample if sample.exists() else None


def _check_sample(sample: Path, name: str, source: Source, profile: Profile) -> None:
    try:
        if detect_format(sample, name, source) == "table":
            check_columns(Part(sample, name, "table", source, profile), source.order_column)
    except ColumnError:
        raise
    except TiwiziError:
        pass  # Truncation may have caused it. The complete file is checked after the download.


def check_parts(fetched: FetchedSource) -> None:
    """Check the columns of the first tables of a source, except large ones that must be parsed whole."""
    streamed_suffixes = _RECORD_SUFFIXES + _DELIMITED_SUFFIXES
    tables = [
        part
        for part in fetched.parts
        if part.format == "table"
        and (
            part.size <= SAMPLE_BYTES
            or strip_compression_suffix(Path(part.name)).suffix.lower() in streamed_suffixes
        )
    ]
    for part in tables[:MAX_CHECKED_FILES]:
        with attribute_errors(fetched.source, {part.name: part.path}):
            check_columns(part, fetched.source.order_column)
