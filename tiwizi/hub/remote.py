"""Remote repositories as `push` reads and writes them, and the lookup of a release's inputs on the Hub."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import CommitOperation, HfApi, RepoFile, constants
from huggingface_hub.errors import (
    GatedRepoError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status
from pydantic import ValidationError

from tiwizi.cards import split_card
from tiwizi.errors import TiwiziError
from tiwizi.hub.access import call_hub, fetch_visibility, parse_hub_id
from tiwizi.manifest import (
    CARD_FILENAME,
    MANIFEST_FILENAME,
    Input,
    Manifest,
    Repository,
    RepoType,
    Visibility,
    parse_manifest,
)
from tiwizi.textfiles import read_text
from tiwizi.utils.files import get_cache_directory, hash_path, hash_text, write_atomically

_GENERATED_CARD_BODY = re.compile(r"\s*(Check out the configuration reference at \S+\s*)?")
"""The Hub gives a new repository a card with front matter alone, and a new Space this one line."""
_LISTED_VISIBILITIES = ("public", "gated")


def validate_card(card: str, repo_type: RepoType) -> None:
    """Raise if the Hub would reject the front matter of `card`. It needs no repository."""
    # `RepoCard.validate` ignores HF_ENDPOINT.
    response = get_session().post(
        f"{constants.ENDPOINT}/api/validate-yaml",
        json={"content": card, "repoType": repo_type},
        headers=build_hf_headers(),
    )
    if response.status_code == 400 and (errors := response.json().get("errors")):
        messages = "; ".join(" ".join(str(error.get("message")).split()) for error in errors)
        raise TiwiziError(f"the Hub rejects the front matter of {CARD_FILENAME}: {messages}")
    hf_raise_for_status(response)


@dataclass(frozen=True)
class Remote:
    """The Hub repository `repo`, whose web page is `url`."""

    repo: str
    repo_type: RepoType
    url: str

    def get_head(self) -> str:
        return str(HfApi().repo_info(self.repo, repo_type=self.repo_type).sha)

    def is_private(self) -> bool:
        return bool(HfApi().repo_info(self.repo, repo_type=self.repo_type).private)

    def get_tags(self) -> dict[str, str]:
        return {
            tag.name: tag.target_commit
            for tag in HfApi().list_repo_refs(self.repo, repo_type=self.repo_type).tags
        }

    def has_revision(self, revision: str) -> bool:
        return HfApi().revision_exists(self.repo, revision, repo_type=self.repo_type)

    def list_commits(self) -> list[str]:
        """Return the commits of every tag, branch and pull request, tagged ones first."""
        response = get_session().get(
            f"{constants.ENDPOINT}/api/{self.repo_type}s/{self.repo}/refs",
            params={"include_prs": 1},
            headers=build_hf_headers(),
        )
        hf_raise_for_status(response)
        refs = {
            ref["name"] if ref["name"] == "main" else ref["targetCommit"]: ref["targetCommit"]
            for group in ("branches", "pullRequests", "tags")
            for ref in response.json().get(group, [])
        }
        commits: list[str] = []
        for revision, head in refs.items():
            if head not in commits:
                history = HfApi().list_repo_commits(self.repo, repo_type=self.repo_type, revision=revision)
                commits += [commit.commit_id for commit in history]
        return list(dict.fromkeys([*self.get_tags().values(), *commits]))

    def find_foreign_files(self, commit: str, manifest: Manifest | None) -> list[str]:
        """Return the files at `commit` that neither the Hub nor the release `manifest` put there."""
        expected, foreign = manifest.files if manifest else {}, []
        for file in HfApi().list_repo_tree(
            self.repo, recursive=True, revision=commit, repo_type=self.repo_type
        ):
            if not isinstance(file, RepoFile) or file.path in (".gitattributes", MANIFEST_FILENAME):
                continue
            if file.path == CARD_FILENAME:
                body = (
                    ""
                    if manifest
                    else split_card(
                        self.read_text(CARD_FILENAME, commit) or "", f"{self.repo}/{CARD_FILENAME}"
                    )[1]
                )
                is_expected = _GENERATED_CARD_BODY.fullmatch(body) is not None
            else:
                is_expected = file.path in expected and expected[file.path] == (
                    file.lfs.sha256 if file.lfs else hash_path(self.download_file(file.path, commit))
                )
            if not is_expected:
                foreign.append(file.path)
        return foreign

    def list_files(self, commit: str) -> set[str]:
        return set(HfApi().list_repo_files(self.repo, repo_type=self.repo_type, revision=commit))

    def download_file(self, name: str, commit: str) -> Path:
        return Path(HfApi().hf_hub_download(self.repo, name, repo_type=self.repo_type, revision=commit))

    def read_text(self, name: str, commit: str) -> str | None:
        """Return the text of the file `name` at `commit`, or None if it does not exist."""
        try:
            return read_text(self.download_file(name, commit))
        except RemoteEntryNotFoundError:
            return None

    def read_manifest(self, commit: str) -> Manifest | None:
        text = self.read_text(MANIFEST_FILENAME, commit)
        return parse_manifest(text.encode(), self.repo) if text else None

    def create_commit(self, operations: list[CommitOperation], message: str, *, parent: str) -> str:
        """Apply `operations` as one commit on top of `parent`, and return its id."""
        try:
            return (
                HfApi()
                .create_commit(
                    self.repo,
                    operations,
                    commit_message=message,
                    repo_type=self.repo_type,
                    parent_commit=parent,
                )
                .oid
            )
        except RuntimeError as error:
            # The client wraps the cause of a failed upload, which determines whether to retry.
            raise error.__cause__ or error from None
        except ValueError as error:
            raise TiwiziError(
                f"{self.repo}: the commit was rejected: {' '.join(str(error).split())}"
            ) from None

    def create_tag(self, version: str, commit: str) -> None:
        HfApi().create_tag(self.repo, tag=version, revision=commit, repo_type=self.repo_type)

    def make_public(self) -> None:
        HfApi().update_repo_settings(self.repo, private=False, repo_type=self.repo_type)


def record_push(content_hash: str, repository: Repository) -> None:
    """Record that the release with `content_hash`, by which derived releases know it, is in `repository`."""
    directory = _get_record_directory(content_hash)
    directory.mkdir(exist_ok=True)
    with write_atomically(directory / hash_text(repository.id)[:32]) as temporary_path:
        temporary_path.write_text(repository.model_dump_json(), encoding="utf-8")


def _get_record_directory(content_hash: str) -> Path:
    return get_cache_directory("pushed") / hash_text(f"{constants.ENDPOINT} {content_hash}")[:32]


def _read_push_records(content_hash: str) -> list[Repository]:
    """Return the repositories that the release with `content_hash` was pushed to, newest first."""
    repositories = []
    for path in sorted(
        _get_record_directory(content_hash).glob("[!.]*"), key=lambda path: -path.stat().st_mtime
    ):
        try:
            repositories.append(Repository.model_validate_json(path.read_bytes()))
        except ValidationError:  # The next push of that release rewrites a corrupt record.
            continue
    return repositories


@dataclass
class InputResolver:
    """Links inputs to their repositories, querying each once. With `public`, it links no private one."""

    public: bool
    _visibilities: dict[tuple[str, RepoType], Visibility] = field(default_factory=dict)
    _manifests: dict[tuple[str, str], Manifest | None] = field(default_factory=dict)

    def resolve_inputs(self, manifest: Manifest) -> Manifest:
        """Return the published `manifest` with its inputs as the Hub now shows them."""
        inputs = [self._refresh_visibility(self._link_input(source)) for source in manifest.inputs]
        published = self.list_public_revisions(inputs) if any(map(_lacks_visibility, inputs)) else set()
        for index, source in enumerate(inputs):
            if _lacks_visibility(source):
                repository = self._find_repository(source)
                # `build` has always checked visibility, and its recipe may override the result.
                is_checked = manifest.kind == "corpus" or source.revision in published
                inputs[index] = (
                    source.model_copy(update={"repository": repository})
                    if is_checked
                    else source.with_repository(repository)
                )
        return manifest.model_copy(update={"inputs": inputs})

    def list_public_revisions(self, inputs: list[Input]) -> set[str]:
        """Return the revisions of the `inputs` that anyone can obtain, and of their published sources."""
        revisions = set()
        for source in inputs:
            repository = source.hub_repository
            if repository and self._get_visibility(repository.id, repository.type) in _LISTED_VISIBILITIES:
                revisions.add(source.revision)
                if source.kind or source.published_as:
                    manifest = self.fetch_manifest(repository)
                    revisions |= {
                        item.revision for item in (manifest.inputs if manifest else ()) if item.publishable
                    }
        return revisions - {""}

    def fetch_manifest(self, repository: Repository) -> Manifest | None:
        key = repository.id, repository.commit
        if key not in self._manifests:
            remote = Remote(repository.id, repository.type, "")
            try:
                self._manifests[key] = call_hub(lambda: remote.read_manifest(repository.commit))
            except (RepositoryNotFoundError, RevisionNotFoundError, GatedRepoError):
                self._manifests[key] = None
        return self._manifests[key]

    def find_scored_repositories(self, manifest: Manifest) -> dict[str, Repository]:
        """Return where each dataset revision that `manifest` has a score on was pushed, if linkable."""
        revisions = {result.revision for result in manifest.results + manifest.source_results}
        linked = [self._link_input(Input(name="", revision=revision)) for revision in revisions if revision]
        return {source.revision: source.published_as for source in linked if source.published_as}

    def _link_input(self, source: Input) -> Input:
        if source.private:
            return source
        candidates = [
            *([source.published_as] if source.published_as else []),
            *_read_push_records(source.revision),
        ]
        current = sorted(
            map(self._update_repository, candidates), key=lambda repository: repository.is_hidden
        )
        linkable_visibilities = _LISTED_VISIBILITIES if self.public else (*_LISTED_VISIBILITIES, "private")
        for repository in current:
            if repository.visibility in linkable_visibilities and (
                manifest := self.fetch_manifest(repository)
            ):
                return source.model_copy(update={"published_as": repository, "kind": manifest.kind})
        return source.model_copy(update={"published_as": None})

    def _refresh_visibility(self, source: Input) -> Input:
        if not (source.repository and source.has_hidden_repository):
            return source
        return source.model_copy(update={"private": False}).with_repository(
            self._update_repository(source.repository)
        )

    def _find_repository(self, source: Input) -> Repository:
        repo = source.location.partition("@")[0]
        is_model = source.rows is None and self._get_visibility(repo, "model") != "unknown"
        # A model and a dataset may share an id; the commit tells them apart.
        if is_model and self._get_visibility(repo, "dataset") != "unknown":
            is_model = call_hub(lambda: Remote(repo, "model", "").has_revision(source.revision))
        repo_type: RepoType = "model" if is_model else "dataset"
        visibility = self._get_visibility(repo, repo_type)
        return Repository(id=repo, type=repo_type, commit=source.revision, visibility=visibility)

    def _update_repository(self, repository: Repository) -> Repository:
        return repository.model_copy(
            update={"visibility": self._get_visibility(repository.id, repository.type)}
        )

    def _get_visibility(self, repo: str, repo_type: RepoType) -> Visibility:
        if (repo, repo_type) not in self._visibilities:
            self._visibilities[repo, repo_type] = call_hub(lambda: fetch_visibility(repo, repo_type))
        return self._visibilities[repo, repo_type]


def _lacks_visibility(source: Input) -> bool:
    """Whether `source` was read from the Hub by code that did not record its repository's visibility."""
    is_from_hub = parse_hub_id(source.location) is not None and re.fullmatch("[0-9a-f]{40}", source.revision)
    return bool(is_from_hub) and source.repository is None and not source.private
