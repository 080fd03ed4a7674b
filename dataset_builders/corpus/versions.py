"""Earlier versions of a corpus: the split of every row that they had, and what has changed since."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import polars as pl

from tiwizi.dataset_builders.corpus.hashing import Hashes, hash_texts, parse_ids
from tiwizi.details import ConfigChanges, CorpusChanges, CorpusDetails
from tiwizi.errors import TiwiziError
from tiwizi.inputs import open_dataset
from tiwizi.manifest import (
    DERIVED_CONFIGS,
    LOCAL_PREFIX,
    MANIFEST_FILENAME,
    Input,
    Manifest,
    Shard,
    parse_manifest,
)
from tiwizi.pii_redaction import redact_contact_details
from tiwizi.release import is_release, read_manifest
from tiwizi.utils.logging import logger

SPLIT_NAMES = ["train", "validation", "test"]
TRAIN, VALIDATION, TEST = range(len(SPLIT_NAMES))
SPLIT_HISTORY = LOCAL_PREFIX + "split-history.parquet"
"""The `key` and `split` of every row of this and earlier builds. It is local: it has keys of removed rows."""

_NO_ROWS = pl.DataFrame(schema={"key": pl.UInt64, "split": pl.Int8})


@dataclass(frozen=True)
class CorpusVersion:
    """A corpus release in `directory`. `hub_location` is its Hub id, if it was downloaded."""

    directory: Path
    manifest: Manifest
    hub_location: str | None = None

    @classmethod
    def open(cls, location: str) -> Self:
        """Open the corpus at `location`, a directory or a Hub id."""
        is_local = is_release(Path(location))
        directory = Path(location) if is_local else open_dataset(location).directory
        manifest = read_manifest(directory)
        if manifest.kind != "corpus":
            raise TiwiziError(f"{location} is a {manifest.kind}, so it cannot be a corpus's previous version")
        for config in {shard.config for shard in manifest.shards if not (directory / shard.path).exists()}:
            open_dataset(location, config)
        return cls(directory, manifest, None if is_local else location)

    @classmethod
    def from_replaced_release(cls, out: Path, manifest: Manifest | None) -> Self | None:
        """Return the corpus in `out`, or None if `manifest` does not describe one."""
        if manifest is None or manifest.kind != "corpus":
            return None
        previous = cls(out, manifest)
        if previous._missing_shards and not (out / SPLIT_HISTORY).is_file():
            logger.warning(
                f"{out} lacks {previous._missing_shards[0].path}, so the rows of that shard may change splits"
            )
        return previous

    @cached_property
    def _missing_shards(self) -> list[Shard]:
        return [shard for shard in self.manifest.shards if not (self.directory / shard.path).is_file()]

    @cached_property
    def splits(self) -> pl.DataFrame:
        """The `key` and `split` of each row of this version."""
        shards = [
            shard for shard in _select_text_shards(self.manifest.shards) if shard not in self._missing_shards
        ]
        frames = [_read_splits(self.directory, shards)]
        # A release from before redaction has other ids for the rows that contain contact details.
        for shard in shards if self.manifest.get_details(CorpusDetails).redacted is None else []:
            texts = pl.read_parquet(self.directory / shard.path, columns=["text"], glob=False).to_series()
            redacted = redact_contact_details(texts).texts
            frames.append(_build_split_frame(hash_texts(redacted.filter(redacted != texts)), shard))
        return pl.concat(frames).unique("key", keep="first", maintain_order=True)

    @cached_property
    def split_history(self) -> pl.DataFrame:
        """`splits`, and the last split of each row that only earlier versions had."""
        frames = [self.splits]
        if (self.directory / SPLIT_HISTORY).is_file():
            frames.append(pl.read_parquet(self.directory / SPLIT_HISTORY, glob=False))
        elif self.hub_location:
            frames += _fetch_earlier_splits(self.hub_location, self.manifest)
        return pl.concat(frames).unique("key", keep="first", maintain_order=True)

    def compute_changes(
        self, directory: Path, shards: list[Shard], inputs: list[Input]
    ) -> CorpusChanges | None:
        """Compare the published part of this version with that of `shards` and `inputs`, in `directory`."""
        if shards == self.manifest.shards and inputs == self.manifest.inputs:
            # An identical rebuild is not a new version, and must give the same bytes.
            return self.manifest.get_details(CorpusDetails).changes
        if self._missing_shards:
            return None
        configs = {}
        for config in sorted(
            {shard.config for shard in _select_published_shards([*shards, *self.manifest.shards])}
        ):
            old = _read_splits(self.directory, _select_published_shards(self.manifest.shards, config))
            new = _read_splits(directory, _select_published_shards(shards, config))
            common = old.join(new, on="key")
            configs[config] = ConfigChanges(
                added=new.height - common.height,
                removed=old.height - common.height,
                moved=int((common["split"] != common["split_right"]).sum()),
            )
        return CorpusChanges(configs=configs, **_compare_sources(self.manifest.inputs, inputs))


def _select_published_shards(shards: list[Shard], config: str | None = None) -> list[Shard]:
    return [
        shard
        for shard in shards
        if not shard.path.startswith(LOCAL_PREFIX) and config in (None, shard.config)
    ]


def write_split_history(directory: Path, shards: list[Shard], previous: CorpusVersion | None) -> None:
    """Record the splits of `shards`, and those that `previous` knows of rows that are now absent."""
    frames = [
        _read_splits(directory, _select_text_shards(shards)),
        previous.split_history if previous else _NO_ROWS,
    ]
    (directory / LOCAL_PREFIX).mkdir(exist_ok=True)
    history = pl.concat(frames).unique("key", keep="first", maintain_order=True) if previous else frames[0]
    history.rechunk().write_parquet(directory / SPLIT_HISTORY, compression="uncompressed", statistics=False)


def _fetch_earlier_splits(location: str, latest: Manifest) -> Iterator[pl.DataFrame]:
    """Yield the splits of the tagged versions before `location`, newest first, back to the last redraw."""
    import pyarrow.parquet as pq
    from huggingface_hub import HfApi, HfFileSystem

    from tiwizi.hub.access import translate_hub_errors

    repo, _, revision = location.partition("@")
    api, seen_paths, manifest = HfApi(), {shard.path for shard in latest.shards}, latest
    with translate_hub_errors(repo, "dataset"):
        tagged = {tag.target_commit for tag in api.list_repo_refs(repo, repo_type="dataset").tags}
        commits = api.list_repo_commits(repo, repo_type="dataset", revision=revision or None)
        for commit in (entry.commit_id for entry in commits[1:] if entry.commit_id in tagged):
            if manifest.recipe.get("splits", {}).get("redraw"):
                return
            if not api.file_exists(repo, MANIFEST_FILENAME, repo_type="dataset", revision=commit):
                continue
            path = api.hf_hub_download(repo, MANIFEST_FILENAME, repo_type="dataset", revision=commit)
            manifest = parse_manifest(Path(path).read_bytes(), repo)
            for shard in _select_text_shards(manifest.shards) if manifest.kind == "corpus" else []:
                if shard.path not in seen_paths:
                    seen_paths.add(shard.path)
                    # Range requests fetch the id column alone.
                    with HfFileSystem().open(f"datasets/{repo}@{commit}/{shard.path}") as file:
                        ids = pl.Series(pq.read_table(file, columns=["id"])["id"])
                    yield _build_split_frame(parse_ids(ids), shard)


def _select_text_shards(shards: list[Shard]) -> list[Shard]:
    """A derived row or a translation pair takes the split of its text, which is in another config."""
    return [shard for shard in shards if not shard.config.startswith((*DERIVED_CONFIGS, "parallel_"))]


def _read_splits(directory: Path, shards: list[Shard]) -> pl.DataFrame:
    frames = [
        _build_split_frame(
            parse_ids(pl.read_parquet(directory / shard.path, columns=["id"], glob=False)["id"]), shard
        )
        for shard in shards
    ]
    return pl.concat([_NO_ROWS, *frames])


def _build_split_frame(keys: Hashes, shard: Shard) -> pl.DataFrame:
    return pl.DataFrame({"key": keys}).with_columns(split=pl.lit(SPLIT_NAMES.index(shard.split), pl.Int8))


def _compare_sources(before: list[Input], after: list[Input]) -> dict[str, list[str]]:
    old = {source.name: (source.revision, source.licence) for source in before if source.publishable}
    new = {source.name: (source.revision, source.licence) for source in after if source.publishable}
    # A source that is withheld now may have become private, so its name is not published.
    withheld = {source.name for source in after if not source.publishable}
    return {
        "new_sources": [name for name in new if name not in old],
        "updated_sources": [name for name in new if name in old and old[name] != new[name]],
        "dropped_sources": [name for name in old if name not in new and name not in withheld],
    }
