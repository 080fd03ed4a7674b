"""Publishing a release directory as one commit and one tag, with the manifest and card that are sent."""

import re
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    SpaceHardware,
    constants,
    get_token,
)
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from tiwizi.cards import build_configs, join_card, render_card, split_card
from tiwizi.details import CorpusDetails, SpaceDetails
from tiwizi.errors import TiwiziError
from tiwizi.hub.access import LOGIN_HINT, call_hub, translate_hub_errors
from tiwizi.hub.policy import check_files, check_history, check_splits, find_public_blocker
from tiwizi.hub.remote import InputResolver, Remote, record_push, validate_card
from tiwizi.manifest import CARD_FILENAME, MANIFEST_FILENAME, Manifest, Repository
from tiwizi.release import is_card_edited, read_manifest
from tiwizi.textfiles import read_text
from tiwizi.utils.files import hash_text
from tiwizi.utils.logging import logger

_UNPUBLISHED_LOCATION = re.compile("path/to/this/(?:directory|folder)")
"""The placeholder in the examples of a local card, as any version wrote it."""
_IDENTITY_FIELDS = {
    "kind",
    "title",
    "description",
    "language",
    "recipe",
    "counts",
    "scores",
    "results",
    "shards",
}
_VERSION = re.compile(r"v?\d+\.\d+\.\d+(-[0-9A-Za-z.]+)?", re.ASCII)


@dataclass(frozen=True)
class PushResult:
    """The `url` and `commit` of a pushed version, and the number of `withheld_rows`."""

    url: str
    commit: str
    withheld_rows: int


class Payload:
    """The files that the manifest in `directory` lists outside `local/`, once they pass `check_files`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.local = local = read_manifest(directory)
        self.manifest = local.to_published()
        self._scored_repositories: dict[str, Repository] = {}
        card = directory / CARD_FILENAME
        self._edited_card = (
            split_card(read_text(card), str(card)) if is_card_edited(directory, local) else None
        )
        check_files(directory, self.manifest)
        hidden_inputs = [
            source for source in local.inputs if source.private and source not in self.manifest.inputs
        ]
        if self._edited_card and (hidden_inputs or local.withheld_rows):
            raise TiwiziError(
                f"{card} was edited, and it describes sources that are not published: delete it, or put your "
                "text under 'description' in the recipe and build the release again"
            )

    def resolve_inputs(self, resolver: InputResolver) -> None:
        """Link the inputs to their repositories, and give a GGUF release its source model's scores."""
        self.manifest = manifest = resolver.resolve_inputs(self.manifest)
        source = manifest.inputs[0].published_as if manifest.kind == "gguf" and manifest.inputs else None
        # The model may have been evaluated since it was exported.
        if source and (model := resolver.fetch_manifest(source)):
            results = {
                (result.dataset, result.metric): result for result in manifest.source_results + model.results
            }
            self.manifest = manifest.model_copy(update={"source_results": list(results.values())})
        self._scored_repositories = resolver.find_scored_repositories(self.manifest)

    def render(
        self, repo: str, version: str, previous: Manifest | None = None, remote_card: str | None = None
    ) -> tuple[Manifest, str]:
        """Return the manifest and the card for a repository that now has `previous` and `remote_card`."""
        sent = manifest = _hide_dropped_sources(self.manifest, previous)
        if manifest.title == self.directory.resolve().name and not manifest.recipe.get("title"):
            manifest = manifest.model_copy(update={"title": repo.rpartition("/")[2]})
        metadata, body = split_card(
            render_card(manifest, repo, version, self._scored_repositories), CARD_FILENAME
        )
        if self._edited_card:
            local_metadata, local_body = split_card(render_card(self.local), CARD_FILENAME)
            metadata |= _find_edited_keys(self._edited_card[0], local_metadata)
            body = _apply_changes(local_body, body, self._edited_card[1])
            body = _UNPUBLISHED_LOCATION.sub(lambda _: repo, body)
        if manifest.repo_type == "dataset":
            names = {shard.config for release in (previous, manifest) if release for shard in release.shards}
            metadata["configs"] = build_configs(manifest.shards) + _list_other_configs(remote_card, names)
        card = join_card(metadata, body)
        return sent.model_copy(update={"files": manifest.files | {CARD_FILENAME: hash_text(card)}}), card

    def is_same_release(self, sent: Manifest, remote: Manifest | None) -> bool:
        """Return whether `remote` equals `sent`. Templates change, so only an edited card counts."""
        return (
            remote is not None
            and (remote.content_hash, remote.licences) == (sent.content_hash, sent.licences)
            and remote.model_dump_json(include=_IDENTITY_FIELDS)
            == sent.model_dump_json(include=_IDENTITY_FIELDS)
            and (not self._edited_card or remote.files.get(CARD_FILENAME) == sent.files[CARD_FILENAME])
        )


def push(directory: str | Path, repo: str, version: str, *, public: bool = False) -> PushResult:
    """Publish a release on the Hub, as one commit and one tag. A rerun completes an interrupted push.

    Args:
        directory: The release directory. Its `local/` subdirectory is never sent.
        repo: The repository id, `owner/name`. It is created if it does not exist.
        version: The tag, such as `v1.0.0`. An existing tag never moves.
        public: Whether the repository is to be public. If false, it must be private.

    Returns:
        The URL and the commit of `version`, and the number of rows that were withheld.
    """
    _check_version(version)
    payload, resolver = Payload(Path(directory)), InputResolver(public)
    repo_type = payload.manifest.repo_type
    with translate_hub_errors(repo, repo_type):
        payload.resolve_inputs(resolver)
    manifest = payload.manifest
    if public and (blocker := find_public_blocker(manifest)):
        raise TiwiziError(f"{directory} cannot be public: {blocker}")
    _check_token()
    if isinstance(manifest.details, SpaceDetails):
        _check_model_is_pushed(manifest.details)
    with translate_hub_errors(repo, repo_type):
        call_hub(lambda: validate_card(payload.render(repo, version)[1], repo_type))
        remote = call_hub(lambda: _open_or_create_repository(repo, manifest, public))
        is_private = call_hub(remote.is_private)
        if not is_private and not public:
            raise TiwiziError(
                f"{remote.repo} is public: add --public to publish there, or name a new repository"
            )
        if is_private and public:
            call_hub(lambda: check_history(remote, payload.directory, manifest, resolver))
        commit = call_hub(lambda: _commit_and_tag(remote, payload, version))
        if is_private and public:
            call_hub(remote.make_public)
    repository = Repository(
        id=remote.repo, type=repo_type, commit=commit, visibility="public" if public else "private"
    )
    record_push(payload.local.content_hash, repository)
    return PushResult(f"{remote.url}/tree/{version}", commit, payload.local.withheld_rows)


def check_push_target(version: str) -> None:
    """Raise now if `push` would reject `version`, or has no token, after a long run."""
    _check_version(version)
    _check_token()


def _check_version(version: str) -> None:
    if not _VERSION.fullmatch(version):
        raise TiwiziError(f"'{version}' is not a version such as v1.0.0")


def _check_token() -> None:
    if not get_token():
        raise TiwiziError(f"no Hugging Face token: {LOGIN_HINT}")


def _hide_dropped_sources(manifest: Manifest, previous: Manifest | None) -> Manifest:
    """Remove the dropped sources that `previous` does not name from `manifest`: they may be private."""

    def list_dropped(release: Manifest) -> list[str]:
        details = release.details
        return (
            details.changes.dropped_sources if isinstance(details, CorpusDetails) and details.changes else []
        )

    if not (dropped_names := list_dropped(manifest)):
        return manifest
    known_names = (
        {*(source.name for source in previous.inputs), *list_dropped(previous)} if previous else set()
    )
    details = manifest.get_details(CorpusDetails)
    assert details.changes is not None
    changes = details.changes.model_copy(
        update={"dropped_sources": [name for name in dropped_names if name in known_names]}
    )
    return manifest.model_copy(update={"details": details.model_copy(update={"changes": changes})})


def _find_edited_keys(edited: dict[str, Any], generated: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of the front matter `edited` that differ from `generated`."""
    changes = {key: value for key, value in edited.items() if value != generated.get(key)}
    # The same scores in another layout were written by an earlier Tiwizi, in a form that the Hub rejects.
    if "model-index" in changes and _list_scores(changes["model-index"]) == _list_scores(
        generated.get("model-index")
    ):
        del changes["model-index"]
    return changes


def _list_scores(node: Any) -> list[str]:
    if isinstance(node, dict):
        return [repr(node["value"])] if "value" in node else _list_scores(list(node.values()))
    return sorted(score for item in node for score in _list_scores(item)) if isinstance(node, list) else []


def _apply_changes(before: str, after: str, text: str) -> str:
    """Replace each run of lines that differs between `before` and `after` where `text` still has it."""
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    for operation, old_start, old_end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
        if operation == "replace" and (lines := "".join(old[old_start:old_end])).strip():
            text = text.replace(lines, "".join(new[new_start:new_end]), 1)
    return text


def _list_other_configs(remote_card: str | None, names: set[str]) -> list[dict[str, Any]]:
    """Return the configs of `remote_card` outside `names`, which were added by other means."""
    listed = split_card(remote_card or "", f"the repository's {CARD_FILENAME}")[0].get("configs")
    return [config for config in listed or [] if config["config_name"] not in names]


def _check_model_is_pushed(space: SpaceDetails) -> None:
    """Raise unless the Hub has the file that `space` downloads, whose license and privacy it carries."""
    if not space.repo:
        return
    remote, revision = Remote(space.repo, "model", ""), space.revision or "main"
    with translate_hub_errors(remote.repo, remote.repo_type):
        try:
            model = call_hub(lambda: remote.read_manifest(revision))
        except (RepositoryNotFoundError, RevisionNotFoundError):
            model = None
    if model is None or model.files.get(space.file) != space.sha256:
        raise TiwiziError(
            f"{remote.repo}@{revision} does not contain this Space's {space.file}: push the GGUF release "
            "as that version first, or write the Space for another version"
        )


def _open_or_create_repository(repo: str, manifest: Manifest, public: bool) -> Remote:
    repo_type, details = manifest.repo_type, manifest.details
    # The old id of a renamed repository redirects, but creating it would make a second repository.
    with suppress(RepositoryNotFoundError):
        if "/" in repo:
            repo = HfApi().repo_info(repo, repo_type=repo_type).id
            prefix = "" if repo_type == "model" else f"{repo_type}s/"
            return Remote(repo, repo_type, f"{constants.ENDPOINT}/{prefix}{repo}")
    url = HfApi().create_repo(
        repo,
        repo_type=repo_type,
        private=not public,
        exist_ok=True,
        space_sdk=manifest.metadata["sdk"] if repo_type == "space" else None,
        space_hardware=SpaceHardware(details.hardware) if isinstance(details, SpaceDetails) else None,
    )
    return Remote(repo if "/" in repo else url.repo_id, repo_type, str(url))


def _commit_and_tag(remote: Remote, payload: Payload, version: str) -> str:
    """Commit `payload` to `remote` and tag it `version`, skipping what is done. Return the commit."""
    tagged_commit = remote.get_tags().get(version)
    head = tagged_commit or remote.get_head()
    previous, remote_card = remote.read_manifest(head), remote.read_text(CARD_FILENAME, head)
    sent, card = payload.render(remote.repo, version, previous, remote_card)
    if tagged_commit:
        if not payload.is_same_release(sent, previous):
            raise TiwiziError(
                f"{remote.repo} already has another {version}, and versions never move: use a new one"
            )
        return tagged_commit
    if previous and previous.kind != sent.kind:
        raise TiwiziError(
            f"{remote.repo} contains a {previous.kind}, which this {sent.kind} would delete: use another repo"
        )
    # A commit whose response was lost may have succeeded; then only its tag is missing.
    if previous != sent:
        remote_files = remote.list_files(head)
        _check_no_file_is_replaced(remote, head, remote_files, previous, sent)
        if previous:
            check_splits(payload.directory, sent, remote, previous, head)
        contents: dict[str, Path | bytes] = {name: payload.directory / name for name in sent.files}
        contents |= {CARD_FILENAME: card.encode(), MANIFEST_FILENAME: sent.to_json().encode()}
        stale_files = sorted(remote_files & previous.files.keys() - sent.files.keys()) if previous else []
        operations: list[CommitOperation] = [
            *(CommitOperationAdd(name, content) for name, content in contents.items()),
            *(CommitOperationDelete(name, is_folder=False) for name in stale_files),
        ]
        parent, head = head, remote.create_commit(operations, f"Release {version}", parent=head)
        if previous and remote_card and hash_text(remote_card) != previous.files.get(CARD_FILENAME):
            card_url = f"{remote.url}/blob/{parent}/{CARD_FILENAME}"
            logger.info(f"The card was edited on the Hub; that text remains at {card_url}")
    remote.create_tag(version, head)
    return head


def _check_no_file_is_replaced(
    remote: Remote, head: str, remote_files: set[str], previous: Manifest | None, sent: Manifest
) -> None:
    """Raise if `sent` would overwrite any of `remote_files` that the `previous` release does not list."""
    if previous is None:
        foreign = remote.find_foreign_files(head, None)
    else:
        foreign = sorted(remote_files & sent.files.keys() - previous.files.keys())
    if foreign:
        names = ", ".join(foreign[:3]) + (", ..." if foreign[3:] else "")
        raise TiwiziError(
            f"{remote.repo} has files that Tiwizi did not push ({names}), and is left unchanged: "
            "push to a new repository, or delete those files on the Hub first"
        )
