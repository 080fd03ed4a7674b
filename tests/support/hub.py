"""A Hub on loopback, for the real `huggingface_hub` and `datasets` clients.

Like the real service, it validates cards, truncates `siblings`, paginates listings, redirects renamed
repositories and LFS downloads, restricts private and gated repositories, and sends `RateLimit` with a 429.
"""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from tests.support.hub_cards import find_card_errors, parse_front_matter
from tests.support.loopback import LoopbackServer

TOKEN = "hf_loopback_token"
SPACE_PLACEHOLDER = (
    "Check out the configuration reference at https://huggingface.co/docs/hub/spaces-config-reference"
)
LFS_SUFFIXES = (".parquet", ".safetensors", ".gguf", ".bin", ".pt")
API = r"/api/(?P<kind>model|dataset|space)s/(?P<repo>[^/]+/[^/]+)"
WEB = r"/(?:(?P<kind>dataset|space)s/)?(?P<repo>[^/]+/[^/]+?)"


class RequestError(Exception):
    def __init__(self, status, code="", message=""):
        self.status, self.code, self.message = status, code, message or code


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    access_granted: bool = True
    """Whether the owner of `TOKEN` has accepted the terms of a gated repository."""
    settings: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)
    other_refs: dict = field(default_factory=dict)
    """The files of each branch or pull request, by a ref such as `refs/heads/draft` or `refs/pr/1`."""

    @property
    def head(self):
        return next(reversed(self.commits))

    def commit(self, files):
        self.commits[hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()] = files
        return self.head

    def resolve(self, revision):
        if revision in self.other_refs:
            return _hash_ref(revision)
        commit = self.head if revision in (None, "main") else self.tags.get(revision, revision)
        if commit not in self.all_commits:
            raise RequestError(404, "RevisionNotFound")
        return commit

    def get_files(self, revision="main"):
        return self.all_commits[self.resolve(revision)]

    @property
    def all_commits(self):
        return self.commits | {_hash_ref(ref): files for ref, files in self.other_refs.items()}


def _hash_ref(ref):
    return hashlib.sha1(ref.encode()).hexdigest()


@dataclass
class Fault:
    pattern: str
    status: int | None
    times: int
    skip: int
    after_applying: bool
    halfway: bool


class HubDouble(LoopbackServer):
    """`repos[kind, "owner/name"]` holds the state, `add` seeds it, and `fail` breaks requests."""

    max_siblings = 1000
    page_size = 1000
    rate_limit_reset = 1
    """Seconds until the rate limit window ends, as reported with each 429."""
    paid_plan = False

    def __init__(self):
        self.repos, self.blobs, self.requests, self.faults = {}, {}, [], []
        self.redirects, self.downloads = {}, {}
        super().__init__(_Handler)

    def patch_environment(self, monkeypatch, home):
        import datasets
        from huggingface_hub import HfFileSystem, constants, hf_api

        environment = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HOME": home, "HF_HUB_DISABLE_XET": 1}
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        for module, values in {
            constants: {
                "ENDPOINT": self.url,
                "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
                "HF_HUB_CACHE": str(home / "hub"),
                "HF_TOKEN_PATH": str(home / "token"),
                "HF_HUB_DISABLE_XET": True,
            },
            hf_api.api: {"endpoint": self.url},
            datasets.config: {
                "HF_ENDPOINT": self.url,
                "HUB_DATASETS_URL": self.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
                "HF_DATASETS_CACHE": home / "datasets",
                "USE_PARQUET_EXPORT": False,
                "HF_UPDATE_DOWNLOAD_COUNTS": False,
            },
        }.items():
            for name, value in values.items():
                monkeypatch.setattr(module, name, value)
        HfFileSystem.clear_instance_cache()

    def add(self, kind, name, files, private=False, gated=False):
        """Commit `files` (text or bytes by path) on top of what the repository has."""
        repo = self.repos.setdefault((kind, name), Repo(private, gated))
        added = {path: body.encode() if isinstance(body, str) else body for path, body in files.items()}
        return repo.commit((repo.get_files() if repo.commits else {}) | added)

    def rename(self, kind, old_name, new_name):
        """Move a repository. Requests for `old_name` then get a 307."""
        self.repos[kind, new_name] = self.repos.pop((kind, old_name))
        self.redirects[kind, old_name] = new_name

    def fail(self, pattern, status=None, *, times=10**6, skip=0, after_applying=False, halfway=False):
        """Return `status` to requests that match `pattern` ("POST /path"), or close the connection.

        `lands` applies the request first. `halfway` closes the connection in the middle of the request body,
        or with `lands` of the response body.
        """
        self.faults.append(Fault(pattern, status, times, skip, after_applying, halfway))

    def find_fault(self, request):
        for fault in self.faults:
            if fault.times and re.search(fault.pattern, request):
                fault.skip -= 1
                if fault.skip < 0:
                    fault.times -= 1
                    return fault
        return None


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        self.hub = self.server.owner
        request = f"{self.command} {urlsplit(self.path).path}"
        self.hub.requests.append(request)
        fault = self.hub.find_fault(request)
        halfway, length = fault and fault.halfway, int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length // 2 if halfway and not fault.after_applying else length)
        if len(self.body) < length:
            return
        try:
            response = None if fault and not fault.after_applying else self.route(request)
        except RequestError as error:
            response = error.status, {"error": error.message}, {"X-Error-Code": error.code}
        if fault and fault.status is None and not (halfway and response is not None):
            return
        if fault and fault.status:
            rate_limit = {
                "RateLimit": f'"api";r=0;t={self.hub.rate_limit_reset}',
                "RateLimit-Policy": '"fixed window";"api";q=1000;w=300',
            }
            response = fault.status, {"error": "made to fail"}, rate_limit if fault.status == 429 else {}
        status, content, headers = response if isinstance(response, tuple) else (200, response, {})
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if halfway else content)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def route(self, request):
        for pattern, action in {
            "POST /api/repos/create": self.create,
            "POST /api/validate-yaml": self.validate,
            "(?:GET|HEAD) /cdn/resolve/(?P<oid>[^/]+)/.+": self.get_blob,
            "PUT /blobs/(?P<oid>.+)": self.put_blob,
            f"POST {API}/preupload/.+": self.preupload,
            f"POST {API}/commit/main": self.commit,
            f"POST {API}/tag/(?P<revision>.+)": self.tag,
            f"POST {API}/paths-info/(?P<revision>.+)": self.get_paths_info,
            f"POST {API}/super-squash/main": self.squash,
            f"PUT {API}/settings": self.change_settings,
            f"GET {API}/refs": self.list_all_refs,
            f"GET {API}/commits/(?P<revision>.+)": self.list_commits,
            f"GET {API}/tree/(?P<revision>[^/]+)/?(?P<path>.*)": self.list_tree,
            f"GET {API}(?:/revision/(?P<revision>.+))?": self.get_info,
            rf"POST {WEB}\.git/info/lfs/objects/batch": self.create_lfs_batch,
            f"(?:GET|HEAD) {WEB}/resolve/(?P<revision>[^/]+)/(?P<path>.+)": self.download,
        }.items():
            if match := re.fullmatch(pattern, request):
                parts = {name: value and unquote(value) for name, value in match.groupdict().items()}
                if "repo" in parts:
                    self.kind, self.name = parts.pop("kind") or "model", parts.pop("repo")
                    self.repo = self.hub.repos.get((self.kind, self.name))
                    if self.repo is None and (new_name := self.hub.redirects.get((self.kind, self.name))):
                        return 307, b"", {"Location": self.path.replace(self.name, new_name, 1)}
                    if self.repo is None or (self.repo.private and not self.logged_in):
                        raise RequestError(404 if self.logged_in else 401, "RepoNotFound")
                    if (
                        self.command in ("POST", "PUT")
                        and action != self.get_paths_info
                        and not self.logged_in
                    ):
                        raise RequestError(401, message="Invalid credentials in Authorization header")
                return action(**parts)
        raise RequestError(404)

    @property
    def logged_in(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def create(self):
        if not self.logged_in:
            raise RequestError(401)
        payload = json.loads(self.body)
        kind, name = (
            payload.get("type") or "model",
            f"{payload.get('organization') or 'me'}/{payload['name']}",
        )
        response = {"url": f"{self.hub.url}/{'' if kind == 'model' else kind + 's/'}{name}"}
        if (kind, name) in self.hub.repos:
            return 409, response, {}
        private = bool(payload.get("private")) or payload.get("visibility") == "private"
        files = {".gitattributes": ""}
        if kind == "space":
            space_count = sum(repo_type == "space" for repo_type, _ in self.hub.repos)
            if not self.hub.paid_plan and (payload.get("hardware") != "zero-a10g" or space_count >= 2):
                raise RequestError(402, message="A subscription is required")
            files["README.md"] = f"---\nsdk: {payload['sdk']}\n---\n\n{SPACE_PLACEHOLDER}\n"
        self.hub.add(kind, name, files, private)
        self.hub.repos[kind, name].settings = payload
        return response

    def validate(self):
        request = json.loads(self.body)
        errors = find_card_errors(request["content"], request.get("repoType") or "model")
        content = {"errors": [{"message": message} for message in errors], "warnings": []}
        return 400 if errors else 200, content, {}

    def change_settings(self):
        payload = json.loads(self.body)
        self.repo.private = bool(payload.get("private")) or payload.get("visibility") == "private"
        return {}

    def preupload(self):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(LFS_SUFFIXES) else "regular" for path in paths}
        return {
            "files": [
                {"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()
            ]
        }

    def create_lfs_batch(self):
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            if blob["oid"] not in self.hub.blobs:
                blob["actions"] = {"upload": {"href": f"{self.hub.url}/blobs/{blob['oid']}?signature=secret"}}
        return {"objects": objects}

    def put_blob(self, oid):
        self.hub.blobs[oid] = self.body
        return {}

    def commit(self):
        files = dict(self.repo.get_files())
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            match line["key"]:
                case "header" if value.get("parentCommit", self.repo.head) != self.repo.head:
                    raise RequestError(412)
                case "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile":
                    files[value["path"]] = self.hub.blobs[value["oid"]]
                case "deletedFile":
                    del files[value["path"]]
                case "deletedFolder":
                    files = {path: body for path, body in files.items() if not path.startswith(value["path"])}
        if errors := find_card_errors(files.get("README.md", b"").decode(), self.kind):
            raise RequestError(400, message=errors[0])
        commit = self.repo.commit(files)
        return {"commitOid": commit, "commitUrl": f"{self.hub.url}/{self.name}/commit/{commit}"}

    def tag(self, revision):
        name = json.loads(self.body)["tag"]
        if name in self.repo.tags:
            raise RequestError(409)
        self.repo.tags[name] = self.repo.resolve(revision)
        return {}

    def squash(self):
        self.repo.commits = {self.repo.head: self.repo.get_files()}
        return {}

    def list_all_refs(self):
        def list_refs(prefix):
            return [
                {"name": ref.removeprefix(prefix), "ref": ref, "targetCommit": commit}
                for ref, commit in commits.items()
                if ref.startswith(prefix)
            ]

        commits = {"refs/heads/main": self.repo.head} | {ref: _hash_ref(ref) for ref in self.repo.other_refs}
        commits |= {f"refs/tags/{tag}": commit for tag, commit in self.repo.tags.items()}
        prefixes = {"branches": "refs/heads/", "tags": "refs/tags/", "converts": "refs/convert/"}
        if "include_prs" in self.path:
            prefixes["pullRequests"] = "refs/pr/"
        return {key: list_refs(prefix) for key, prefix in prefixes.items()}

    def paginate(self, items):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        start = int(query.get("cursor", 0))
        end = start + self.hub.page_size
        next_url = f"{self.hub.url}{url.path}?{urlencode(query | {'cursor': end})}"
        return 200, items[start:end], {"Link": f'<{next_url}>; rel="next"'} if end < len(items) else {}

    def list_commits(self, revision):
        commits, last = list(self.repo.commits), self.repo.resolve(revision)
        commits = commits[: commits.index(last) + 1] if last in commits else [commits[0], last]
        fields = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
        return self.paginate([fields | {"id": commit} for commit in reversed(commits)])

    def get_info(self, revision):
        files = self.repo.get_files(revision)
        siblings = [{"rfilename": path, "size": len(body)} for path, body in sorted(files.items())]
        return {
            "id": self.name,
            "sha": self.repo.resolve(revision),
            "private": self.repo.private,
            "gated": self.repo.gated and "auto",
            "siblings": siblings[: self.hub.max_siblings],
            "cardData": parse_front_matter(files.get("README.md", b"").decode()) or None,
        }

    def list_entries(self, revision):
        entries = {}
        for path, body in self.repo.get_files(revision).items():
            entries[path] = {
                "type": "file",
                "path": path,
                "size": len(body),
                "oid": hashlib.sha1(body).hexdigest(),
            }
            if path.endswith(LFS_SUFFIXES):
                oid = hashlib.sha256(body).hexdigest()
                entries[path]["lfs"] = {"oid": oid, "size": len(body), "pointerSize": 130}
            while path := path.rpartition("/")[0]:
                entries[path] = {"type": "directory", "path": path, "oid": "0" * 40}
        return entries

    def get_paths_info(self, revision):
        payload = unquote(self.body.decode()).split("&")
        return [entry for path, entry in self.list_entries(revision).items() if f"paths={path}" in payload]

    def list_tree(self, revision, path):
        entries = self.list_entries(revision)
        if path and path not in entries:
            raise RequestError(404, "EntryNotFound")
        recursive = "recursive=true" in self.path.lower()
        pattern = re.compile(re.escape(path + "/" if path else "") + (".+" if recursive else "[^/]+"))
        return self.paginate([entry for name, entry in entries.items() if pattern.fullmatch(name)])

    def download(self, revision, path):
        if self.repo.gated and path != "README.md" and not (self.logged_in and self.repo.access_granted):
            raise RequestError(403 if self.logged_in else 401, "GatedRepo")
        headers = {"X-Repo-Commit": self.repo.resolve(revision)}
        body = self.repo.get_files(revision).get(path)
        if body is None:
            return 404, {}, headers | {"X-Error-Code": "EntryNotFound"}
        if not path.endswith(LFS_SUFFIXES):
            return self.send_range(body, headers | {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'})
        oid = hashlib.sha256(body).hexdigest()
        self.hub.downloads[oid] = body
        location = f"{self.hub.url}/cdn/resolve/{oid}/{quote(path)}?signature=secret"
        return (
            302,
            b"",
            headers | {"Location": location, "X-Linked-Etag": f'"{oid}"', "X-Linked-Size": len(body)},
        )

    def get_blob(self, oid):
        return self.send_range(self.hub.downloads[oid], {"ETag": f'"{oid}"'})

    def send_range(self, body, headers):
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return 206, body[int(span[1]) : int(span[2] or len(body)) + 1], headers
        return 200, body, headers
