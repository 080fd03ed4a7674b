"""The publication check, which every release passes on its way to the Hub.

It fails closed: a row or an input is published only if it is shown to be publishable, whatever stage or
version of Tiwizi wrote it.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from tiwizi.details import REDACTION_LABELS, CorpusDetails, InstructionsDetails, TasksDetails
from tiwizi.errors import TiwiziError
from tiwizi.hub.remote import InputResolver, Remote
from tiwizi.licenses import LICENSE_HINT, may_publish
from tiwizi.manifest import CARD_FILENAME, DERIVED_CONFIGS, Manifest
from tiwizi.utils.files import hash_path

if TYPE_CHECKING:
    import polars as pl

_URL_WITH_PASSWORD = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]*://[^/?#@:]*:[^/?#]*@")
_METADATA_COLUMNS = {
    *("id", "source", "document", "origin", "licence", "language", "translation_language", "task", "judge")
}
_UNSCANNED_COLUMNS = {"id", "source", "licence", "language", "translation_language", "judge", "generator"}
"""Hashes and labels, which are not text from a source. A hash can look like a phone number."""
_ROWS_PER_BATCH = 10_000
_DERIVED_KINDS = ("tokenizer", "model", "adapter", "gguf")
"""An input of these kinds adds no text of its own: its sources are listed beside it."""


def check_files(directory: Path, manifest: Manifest) -> None:
    """Raise unless the files of the published `manifest` are unchanged and all their rows are publishable."""
    if manifest.repo_type == "dataset" and not manifest.shards:
        raise TiwiziError(
            f"no row of {directory} may be published: each is private, or its license is unknown or "
            f"forbids it. If the text has an open license, {LICENSE_HINT}, and build again"
        )
    for name, file_hash in manifest.files.items():
        if name != CARD_FILENAME and hash_path(directory / name) != file_hash:
            hint = ", and correct rows with 'tiwizi review'" * (manifest.kind in ("corpus", "instructions"))
            raise TiwiziError(
                f"{directory / name} has changed since the release was written: build it again{hint}"
            )
        if name.endswith(".parquet") and (problem := _find_unpublishable_rows(directory / name, manifest)):
            raise TiwiziError(f"{directory / name} has rows {problem}: build the release again")


def _find_unpublishable_rows(path: Path, manifest: Manifest) -> str | None:
    """Describe the first reason why the shard `path` of `manifest` may not be published, if any."""
    import pyarrow.parquet as pq

    columns = pq.read_schema(path).names

    def list_values(column: str) -> list[str]:
        with pq.ParquetFile(path) as file:
            values: list[str] = file.read([column], use_threads=False)[column].unique().to_pylist()
        return values

    if "source" not in columns:
        return "with no 'source' column"
    publishable = {source.name for source in manifest.inputs if source.publishable}
    if sources := [name for name in list_values("source") if name not in publishable]:
        return f"from '{sources[0]}', which is not a publishable input"
    if "licence" in columns and (
        restricted := [name for name in list_values("licence") if not may_publish(name)]
    ):
        return f"under the license '{restricted[0]}', which does not allow publishing"
    if "url" in columns and any(_URL_WITH_PASSWORD.match(url) for url in list_values("url") if url):
        return "with a password in their 'url'"
    return _find_contact_details(path, manifest)


def _is_redacted(manifest: Manifest) -> bool:
    """Return whether the stage that wrote `manifest` redacted all the text that it read from sources."""
    match manifest.details:
        case CorpusDetails(redacted=counts) | TasksDetails(redactions=counts):
            return counts is not None
        case InstructionsDetails(generated=is_generated, redactions=counts):
            # `synth` reads no source. The addresses in its rows are invented, and a rebuild would keep them.
            return is_generated or counts is not None
    return False


def _find_contact_details(path: Path, manifest: Manifest) -> str | None:
    """Describe the first column of the shard `path` that a rebuild would redact, without quoting it."""
    if _is_redacted(manifest):
        return None
    import polars as pl
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        columns = [name for name in file.schema_arrow.names if name not in _UNSCANNED_COLUMNS]
        for batch in file.iter_batches(_ROWS_PER_BATCH, columns=columns, use_threads=False):
            for column in pl.DataFrame(batch):
                if counts := _count_redactions(column, is_corpus=manifest.kind == "corpus"):
                    kinds = " and ".join(REDACTION_LABELS[kind] for kind in sorted(counts))
                    return f"with {kinds} in '{column.name}', which this release did not redact"
    return None


def _count_redactions(column: "pl.Series", *, is_corpus: bool) -> Counter[str]:
    """Count by kind what the rules for a corpus, or else for instruction data, would redact in `column`."""
    import polars as pl

    from tiwizi.pii_redaction import redact_contact_details, redact_texts, redact_urls

    if column.dtype == pl.List:
        return _count_redactions(column.explode(), is_corpus=is_corpus)
    if column.dtype == pl.Struct:
        return sum(
            (_count_redactions(field, is_corpus=is_corpus) for field in column.struct.unnest()), Counter()
        )
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return Counter()
    if column.name == "url":
        return redact_urls(column).counts
    if is_corpus:
        return redact_contact_details(column).counts
    return sum((counts for _, counts in redact_texts(column.drop_nulls().to_list())), Counter())


def find_public_blocker(manifest: Manifest) -> str | None:
    """Return why the published, resolved `manifest` must stay in a private repository, if it must."""
    if not manifest.inputs:
        return "its manifest lists no inputs, so its license is unknown"
    if any(source.private and not source.has_hidden_repository for source in manifest.inputs):
        return "it was made from private text, which a model can repeat; push it without --public"
    for source in manifest.inputs:
        if source.private and source.repository:
            state = "private" if source.repository.visibility == "private" else "private or deleted"
            return (
                f"it was made from the {state} repository {source.repository.id}; make that public first, "
                "or push without --public"
            )
    # A parent release only summarizes its sources, and they are listed after it.
    if restricted := [source for source in manifest.inputs if not may_publish(source.licence)]:
        return (
            f"the license of {restricted[-1].name} is {restricted[-1].licence}; if it has an open one, "
            f"{LICENSE_HINT}, or else train with publishable_only"
        )
    if manifest.repo_type == "dataset" and (gated := [item for item in manifest.inputs if not item.publish]):
        return f"it has rows of {gated[0].name}, which is gated; build it again"
    return None


def check_history(remote: Remote, directory: Path, manifest: Manifest, resolver: InputResolver) -> None:
    """Raise unless every commit of the private `remote` may become public along with `manifest`.

    Only the content of `manifest` is known to be meant for publication. Whatever an earlier commit has
    beyond it may have been removed on request.
    """
    remedy = "push to a new repository, or make this one public on the Hub if all its commits may be"
    tags = {commit: version for version, commit in remote.get_tags().items()}
    rows = _RowIndex(directory / shard.path for shard in manifest.shards)
    checked_hashes = set(manifest.files.values())
    for commit in remote.list_commits():
        earlier, version = remote.read_manifest(commit), tags.get(commit, f"commit {commit[:7]}")
        if foreign := remote.find_foreign_files(commit, earlier):
            raise TiwiziError(f"{remote.repo} is private and contains other files ({foreign[0]}): {remedy}")
        if earlier is None:
            continue
        earlier = resolver.resolve_inputs(earlier)
        if find_public_blocker(earlier):
            raise TiwiziError(f"{remote.repo} contains {version}, which cannot be public: {remedy}")
        if earlier.repo_type != "dataset":
            if removed := _find_removed_input(earlier, manifest, resolver):
                raise TiwiziError(
                    f"{remote.repo} contains {version}, made from a revision of {removed} that is not public "
                    f"and that this release does not use: {remedy}"
                )
            continue
        shards = [shard for shard in earlier.shards if earlier.files.get(shard.path) not in checked_hashes]
        paths = [
            remote.download_file(shard.path, commit)
            for shard in shards
            if shard.config not in DERIVED_CONFIGS
        ]
        if row_count := sum(map(rows.count_missing, paths)):
            raise TiwiziError(
                f"{remote.repo} contains {version}, with {row_count:,} rows that this release removes or "
                f"changes: {remedy}"
            )
        for path in paths:
            if problem := _find_contact_details(path, earlier):
                raise TiwiziError(f"{remote.repo} contains {version}, which has rows {problem}: {remedy}")
        checked_hashes |= set(earlier.files.values())


def _find_removed_input(earlier: Manifest, current: Manifest, resolver: InputResolver) -> str | None:
    """Return the name of an input of `earlier` that is neither public nor identical in `current`.

    Weights cannot be compared by row, so their inputs are compared by revision.
    """
    allowed_revisions = {source.revision or source.name for source in current.inputs}
    allowed_revisions |= resolver.list_public_revisions(earlier.inputs)
    for source in earlier.inputs:
        if source.kind not in _DERIVED_KINDS and (source.revision or source.name) not in allowed_revisions:
            return source.name
    return None


class _RowIndex:
    """The hashes of the text cells of some Parquet files, by column. Each column is read on first use."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = list(paths)
        self._hashes: dict[str, pl.Series] = {}

    def count_missing(self, path: Path) -> int:
        """Count the rows of `path` with a text, a translation, an author or another cell not in the index."""
        import polars as pl

        rows = pl.scan_parquet(path, glob=False)
        missing = [
            pl.col(column).is_not_null() & ~_hash_cells(column).is_in(self._get_hashes(column).implode())
            for column, dtype in rows.collect_schema().items()
            if column not in _METADATA_COLUMNS and not dtype.is_numeric()
        ]
        return int(rows.select(pl.any_horizontal(missing).sum()).collect().item())

    def _get_hashes(self, column: str) -> "pl.Series":
        import polars as pl

        if column not in self._hashes:
            frames = [pl.scan_parquet(path, glob=False) for path in self._paths]
            parts = [rows.select(_hash_cells(column)) for rows in frames if column in rows.collect_schema()]
            hashes = pl.concat([pl.LazyFrame(schema={column: pl.UInt64}), *parts])
            self._hashes[column] = hashes.unique().collect().to_series()
        return self._hashes[column]


def _hash_cells(column: str) -> "pl.Expr":
    import polars as pl

    return pl.struct(column).struct.json_encode().hash().alias(column)


if TYPE_CHECKING:
    import polars as pl


def check_splits(directory: Path, sent: Manifest, remote: Remote, published: Manifest, commit: str) -> None:
    """Raise if the corpus `sent`, in `directory`, moves rows of `published` between splits without `redraw`.

    `published` is the manifest of `remote` at `commit`.
    """
    if sent.kind != "corpus" or "splits" not in sent.recipe or sent.recipe["splits"]["redraw"]:
        return
    # A shard's name contains its hash, so one that is also in `sent` need not be downloaded.
    before = _read_splits(
        published, lambda name: directory / name if name in sent.files else remote.download_file(name, commit)
    )
    joined = before.join(_read_splits(sent, directory.joinpath), on="id")
    if moved_count := (joined["split"] != joined["split_right"]).sum():
        raise TiwiziError(
            f"{moved_count:,} rows of {directory} are in another split in {remote.repo}: "
            f"build it again with --previous {remote.repo}, or with --redraw to move them"
        )


def _read_splits(manifest: Manifest, resolve_path: Callable[[str], Path]) -> "pl.DataFrame":
    import polars as pl

    return pl.concat(
        pl.read_parquet(resolve_path(shard.path), columns=["id"], glob=False).with_columns(
            split=pl.lit(shard.split)
        )
        for shard in manifest.shards
        if shard.config not in DERIVED_CONFIGS
    ).unique()
