"""The checkpoints of one run: which are complete, which to retain, and their copy on the Hub.

Their directory is named by a hash of the settings and the data, so a changed recipe neither resumes from
another run's weights nor overwrites them.
"""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token

from tiwizi.errors import TiwiziError, check_format_version
from tiwizi.hub.access import LOGIN_HINT, translate_hub_errors
from tiwizi.hub.remote import Remote
from tiwizi.utils.files import hash_text, list_files
from tiwizi.utils.logging import logger

CHECKPOINT_FORMAT = 1
COMPLETION_MARKER = "whole.json"
"""Written last, with the size of every other file."""
RETAINED_CHECKPOINT_COUNT = 2


@dataclass(frozen=True)
class Checkpoint:
    directory: Path

    @property
    def step(self) -> int:
        return int(self.directory.name.rpartition("-")[2])

    def mark_complete(self, **metadata: Any) -> None:
        """Write the completion marker, with `metadata` and the size of every file."""
        names = [name for name in list_files(self.directory) if name != COMPLETION_MARKER]
        sizes = {name: (self.directory / name).stat().st_size for name in names}
        (self.directory / COMPLETION_MARKER).write_text(
            json.dumps({"format": CHECKPOINT_FORMAT, "sizes": sizes, **metadata}), "utf-8"
        )

    def read_metadata(self) -> dict[str, Any]:
        """Return the completion marker's fields, or an empty dict if the checkpoint is incomplete."""
        with suppress(FileNotFoundError, ValueError):
            marker: dict[str, Any] = json.loads((self.directory / COMPLETION_MARKER).read_bytes())
            check_format_version(marker["format"], CHECKPOINT_FORMAT, self.directory)
            if all((self.directory / name).stat().st_size == size for name, size in marker["sizes"].items()):
                return marker
        return {}


def list_checkpoints(directory: Path) -> list[Checkpoint]:
    """Return the checkpoints in `directory`, complete or not, oldest first."""
    found = [Checkpoint(path) for path in directory.glob("checkpoint-*") if path.name[11:].isdecimal()]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


class Checkpoints:
    """The checkpoints under `root` of the run that `settings` define.

    The latest `retained_count` are kept, with the best one.
    """

    def __init__(self, root: Path, settings: dict[str, Any], retained_count: int | None = None) -> None:
        self.settings = settings
        self.retained_count = max(retained_count or RETAINED_CHECKPOINT_COUNT, 1)
        self.directory = root / hash_text(json.dumps(settings, sort_keys=True))[:12]

    def get_checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(self.directory / f"checkpoint-{step}")

    def find_latest(self) -> Checkpoint | None:
        """Return the latest complete checkpoint."""
        return next(
            (found for found in reversed(list_checkpoints(self.directory)) if found.read_metadata()), None
        )

    def add(self, step: int, *, best_step: int | None, finished: bool, seconds: float) -> None:
        """Mark the checkpoint of `step` complete, then delete all but the latest ones and their best."""
        self.get_checkpoint(step).mark_complete(
            settings=self.settings, best_step=best_step, finished=finished, seconds=seconds
        )
        checkpoints = list_checkpoints(self.directory)
        kept = {checkpoint.step for checkpoint in checkpoints[-self.retained_count :]}
        kept |= {self.get_checkpoint(newer).read_metadata().get("best_step") or newer for newer in kept}
        for checkpoint in checkpoints:
            if checkpoint.step not in kept:
                shutil.rmtree(checkpoint.directory)

    def remove_incomplete(self) -> None:
        for checkpoint in list_checkpoints(self.directory):
            if not checkpoint.read_metadata():
                logger.info(f"Skipping {checkpoint.directory.name}, which is incomplete.")
                shutil.rmtree(checkpoint.directory)

    def report_other_runs(self) -> None:
        """Log which settings differ from those of any unfinished run, to explain why it is not resumed."""
        for directory, metadata in self._list_other_runs():
            if not metadata["finished"]:
                earlier, current = metadata["settings"], self.settings
                changed = ", ".join(key for key in earlier | current if earlier.get(key) != current.get(key))
                logger.info(f"Starting a new run: the unfinished run in {directory} differs in {changed}.")

    def remove_finished_runs(self) -> None:
        """Delete the checkpoints of other finished runs, whose release this run has replaced."""
        for directory, metadata in self._list_other_runs():
            if metadata["finished"]:
                shutil.rmtree(directory)

    def _list_other_runs(self) -> list[tuple[Path, dict[str, Any]]]:
        runs = {directory: list_checkpoints(directory) for directory in self.directory.parent.glob("*")}
        newest = [(directory, found[-1].read_metadata()) for directory, found in runs.items() if found]
        return [
            (directory, metadata)
            for directory, metadata in newest
            if metadata and directory != self.directory
        ]


REPOSITORY_PREFIX = "tiwizi-checkpoints/"


def list_hub_runs(repo: str) -> set[str]:
    """Return the directory names of the runs in `repo`, which need not exist."""
    if get_token() is None:
        return set()
    with translate_hub_errors(repo, "model"):
        repo_id = repo if "/" in repo else f"{HfApi().whoami()['name']}/{repo}"
        names = HfApi().list_repo_files(repo_id) if HfApi().repo_exists(repo_id) else []
    return {name.split("/")[1] for name in names if name.startswith(REPOSITORY_PREFIX)}


class HubCheckpoints:
    """Mirrors `checkpoints` in the private repository `repo`."""

    def __init__(self, repo: str, checkpoints: Checkpoints) -> None:
        if get_token() is None:
            raise TiwiziError(f"checkpoint_repo needs a Hub token: {LOGIN_HINT}")
        self.checkpoints = checkpoints
        self.prefix = f"{REPOSITORY_PREFIX}{checkpoints.directory.name}/"
        with translate_hub_errors(repo, "model"):
            url = HfApi().create_repo(repo, private=True, exist_ok=True)
            self.remote = Remote(url.repo_id, "model", str(url))
            self._check_repository()

    def _check_repository(self) -> tuple[str, set[str]]:
        """Check that the repository is private and dedicated; return its head commit and this run's files."""
        repo, head = self.remote.repo, self.remote.get_head()
        if not self.remote.is_private():
            raise TiwiziError(f"{repo} is public, and checkpoints go only to a private repository")
        names = self.remote.list_files(head)
        if any(not name.startswith(REPOSITORY_PREFIX) for name in names - {".gitattributes", "README.md"}):
            # Its history is about to be squashed.
            raise TiwiziError(f"{repo} holds other files: give the checkpoints a repository of their own")
        return head, {name for name in names if name.startswith(self.prefix)}

    def download(self) -> None:
        """Download the Hub's checkpoints if they are later than the local ones."""
        with translate_hub_errors(self.remote.repo, "model"):
            head, names = self._check_repository()
            remote_steps = {
                Checkpoint(Path(name.removeprefix(self.prefix).partition("/")[0])).step for name in names
            }
            local = self.checkpoints.find_latest()
            if not remote_steps or (local and local.step >= max(remote_steps)):
                return
            logger.info(f"Fetching checkpoint-{max(remote_steps)} from {self.remote.repo}.")
            self.checkpoints.directory.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=self.checkpoints.directory) as download:
                HfApi().snapshot_download(
                    self.remote.repo, revision=head, allow_patterns=f"{self.prefix}*", local_dir=download
                )
                for directory in Path(download, self.prefix).iterdir():
                    shutil.rmtree(self.checkpoints.directory / directory.name, ignore_errors=True)
                    directory.rename(self.checkpoints.directory / directory.name)

    def upload(self, steps: set[int]) -> None:
        """Replace the Hub's checkpoints by those of `steps`, in one commit. A failure is only a warning."""
        directories = [self.checkpoints.get_checkpoint(step).directory for step in steps]
        target_files = {
            f"{self.prefix}{directory.name}/{name}": directory / name
            for directory in directories
            for name in list_files(directory)
        }
        try:
            with translate_hub_errors(self.remote.repo, "model"):
                head, remote_files = self._check_repository()
                changes: list[CommitOperation] = [
                    *(
                        CommitOperationAdd(name, path)
                        for name, path in target_files.items()
                        if name not in remote_files
                    ),
                    *(CommitOperationDelete(name) for name in sorted(remote_files - target_files.keys())),
                ]
                if changes:
                    self.remote.create_commit(changes, f"Checkpoint {max(steps)}", parent=head)
                    # Deleted files count against the storage quota for as long as a commit holds them.
                    HfApi().super_squash_history(self.remote.repo)
        except TiwiziError as error:
            logger.warning(f"checkpoint-{max(steps)} may be on this machine only. {error}")
