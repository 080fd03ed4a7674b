"""The review page. `page.js` calls the methods of `Review`, which save decisions and return HTML."""

import base64
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import gradio as gr
import polars as pl
from pydantic import ValidationError, validate_call
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from tiwizi.dataset_builders.pdf.books import decode_books
from tiwizi.dataset_builders.pdf.datatypes import Book
from tiwizi.dataset_builders.pdf.report import GlyphFinding, create_environment, list_findings
from tiwizi.decisions import (
    Decision,
    DocumentDecision,
    LetterDecision,
    RowDecision,
    RowVerdict,
    estimate_error_rate,
    get_decisions_path,
    read_decisions,
    save_decision,
)
from tiwizi.errors import TiwiziError
from tiwizi.manifest import Manifest
from tiwizi.profiles import Profile, load_profile
from tiwizi.recipes import describe_validation_error
from tiwizi.release import read_manifest
from tiwizi.review.rows import DROPPED_REASONS, Query, RowTable
from tiwizi.spaces.markup import render_user_message
from tiwizi.spaces.serving import launch_blocks

PAGE_WIDTH_PIXELS = 1100


class BookFinder:
    """Finds the PDFs of the corpus `manifest`, which records their names without their directories.

    It looks beside the release in `directory`, in the working directory, and anywhere under `search_paths`.
    """

    def __init__(
        self, directory: Path, manifest: Manifest, profile: Profile, search_paths: Sequence[Path]
    ) -> None:
        self._manifest, self._profile, self._search_paths = manifest, profile, search_paths
        roots = [path if path.is_dir() else path.parent for path in search_paths]
        self._roots = [*roots, directory.resolve().parent, Path.cwd()]
        self._books: dict[Path, Book] = {}
        self._lock = threading.Lock()  # PyMuPDF is not thread-safe.

    def find_path(self, source: str, document: str | None) -> Path | None:
        """Return the file of `document` in `source`, or None if it is no PDF or cannot be opened here."""
        name = PurePosixPath(document or "")
        if name.suffix.lower() != ".pdf" or name.is_absolute() or ".." in name.parts:
            return None
        inputs = [each for each in self._manifest.inputs if each.name.startswith(source)]
        directories = [*(Path(each.location).name for each in inputs), ""]
        paths = [root / directory / name for root in self._roots for directory in directories]
        paths += sorted(
            self._paths_by_name.get(name.name, []),
            key=lambda path: path.parts[-len(name.parts) :] != name.parts,
        )
        return next((path for path in paths if path.is_file()), None) if find_spec("pymupdf") else None

    @cached_property
    def _paths_by_name(self) -> dict[str, list[Path]]:
        paths: dict[str, list[Path]] = {}
        for search_path in self._search_paths:
            for path in sorted(search_path.rglob("*.pdf", case_sensitive=False)):
                paths.setdefault(path.name, []).append(path)
        return paths

    def render_page(self, path: Path, page_number: int) -> str:
        """Return the 1-based `page_number` of the PDF at `path`, as the data URL of an image."""
        import pymupdf

        try:
            with self._lock, pymupdf.open(path) as document:
                page = document[page_number - 1]
                zoom = PAGE_WIDTH_PIXELS / max(page.rect.width, page.rect.height / 2)
                image = page.get_pixmap(matrix=pymupdf.Matrix(zoom, zoom)).tobytes("jpeg", jpg_quality=80)
        except (pymupdf.FileDataError, IndexError, ValueError) as error:
            raise TiwiziError(f"page {page_number} of {path} cannot be shown: {error}") from None
        return "data:image/jpeg;base64," + base64.b64encode(image).decode()

    def decode_book(self, source: str, path: Path) -> Book:
        """Decode the PDF at `path` with the font keys and word lists of `source`, as far as they are here."""
        settings: dict[str, Any] = next(
            (
                each
                for each in self._manifest.recipe.get("sources", [])
                if source == each.get("name", each["location"])
            ),
            {},
        )

        def find_files(names: Sequence[str]) -> list[Path]:
            paths = (next(filter(Path.exists, (root / name for root in self._roots)), None) for name in names)
            return list(filter(None, paths))

        with self._lock:
            if path not in self._books:
                keys = find_files([settings["font_keys"]] if "font_keys" in settings else [])
                words = find_files(settings.get("word_lists", []))
                (self._books[path],) = decode_books(
                    [path], self._profile, workers=1, keys=next(iter(keys), None), words=words
                )
            return self._books[path]


PAGE_SIZE = 20
_DIRECTORY = Path(__file__).parent

type Response = dict[str, Any]


@dataclass(frozen=True)
class _Document:
    """A PDF of the corpus that is on this machine."""

    source: str
    name: str
    private: bool
    path: Path


class Review:
    """The release in `directory`, and the decisions on it. The arguments are those of `serve_review`."""

    def __init__(
        self, directory: Path, *, files: Sequence[Path] = (), lang: str | None = None, seed: int = 0
    ) -> None:
        self.directory, self.manifest = directory, read_manifest(directory)
        if self.manifest.kind not in ("corpus", "instructions"):
            raise TiwiziError(
                f"{directory} is a release of kind '{self.manifest.kind}': review opens the output of "
                "build, curate or synth"
            )
        for search_path in files:
            if not search_path.exists():
                raise TiwiziError(f"--files {search_path} does not exist")
        try:
            self._profile = load_profile(lang or self.manifest.language or "")
        except TiwiziError as error:
            raise TiwiziError(f"{error}; pass the release's profile directory with --lang") from None
        self._decisions, self._lock = read_decisions(directory), threading.RLock()
        self.table = RowTable(directory, self.manifest, self._profile, self._decisions, seed)
        self._finder = BookFinder(directory, self.manifest, self._profile, files)
        pdfs = self.table.rows.filter(pl.col("document").str.contains(r"(?i)\.pdf$"))
        names = pdfs.group_by("source", "document").agg(pl.col("private").any()).sort("source", "document")
        self._pdf_count = names.height
        self._documents = {
            (source, name): _Document(source, name, private, path)
            for source, name, private in names.iter_rows()
            if (path := self._finder.find_path(source, name))
        }
        context = {
            "profile": self._profile,
            "dropped_reasons": DROPPED_REASONS,
            "render_text": render_user_message,
        }
        environment = create_environment(_DIRECTORY)
        self._macros: Any = environment.get_template("page.html.jinja").make_module(context)

    def render_page(self) -> str:
        documents, path = list(self._documents.values()), get_decisions_path(self.directory)
        return str(self._macros.page(self.manifest, self.table, documents, self._pdf_count, path.name))

    def list_rows(self, query: Query) -> Response:
        """Return one page of the rows that match `query`."""
        with self._lock:
            # Another reviewer's file may have been added.
            self._decisions = read_decisions(self.directory)
            matches, offset = self.table.search(query, self._decisions), query.offset
            if offset is None:
                first_pending = 0 if query.view == "browse" else matches["is_pending"].arg_max() or 0
                offset = first_pending - first_pending % PAGE_SIZE
            cards = [
                (index, self._render_row(index, query.view == "sample"))
                for index in matches["index"][offset : offset + PAGE_SIZE]
            ]
            html = self._macros.row_list(cards, offset, matches.height, PAGE_SIZE)
            return {"html": html, "progress": self._render_progress()}

    def decide_row(
        self,
        index: int,
        action: Literal["keep", "drop", "edit", "reset"],
        edited: tuple[str, ...] | None = None,
        sampled: bool = False,
    ) -> Response:
        """Save `action` for the row at `index`, and return its new card."""
        row = self.table.rows.row(index, named=True)
        if not row["is_reviewable"]:
            raise TiwiziError(f"a row that was rejected as {row['reason']} cannot be changed")
        if edited is not None and not all(map(str.strip, edited)):
            raise TiwiziError("the text is empty: use Drop to remove the row")
        texts = _get_texts(row)
        if edited == texts and not self._find_verdict(row):
            action, edited = "keep", None
        fields = {"row": row["id"], "original": row["original"], "private": row["private"]}
        with self._lock:
            self._save(RowDecision(action=action, texts=texts, edited=edited, sampled=sampled, **fields))
            return {"html": self._render_row(index, sampled), "progress": self._render_progress()}

    def decide_document(self, index: int, action: Literal["drop", "reset"]) -> Response:
        """Save `action` for the document of the row at `index`."""
        self._save(_build_document_decision(self.table.rows.row(index, named=True), action))
        return {}

    def get_page_image(self, index: int, page: int) -> Response:
        """Return the 1-based `page` of the PDF that the row at `index` comes from."""
        row = self.table.rows.row(index, named=True)
        path = self._documents[row["source"], row["document"]].path
        return {"url": self._finder.render_page(path, page)}

    def list_glyphs(self, document_index: int, show_all: bool) -> Response:
        """Return the doubtful or reviewed glyphs of a PDF, or with `show_all` all that were decoded."""
        document, book = self._open_book(document_index)
        cards = [
            (index, self._macros.glyph(finding, chosen))
            for index, finding in enumerate(list_findings(book))
            if (chosen := self._find_letter(_build_letter_decision(document, book, finding))) is not None
            or show_all
            or finding.level != "sure"
        ]
        return {"html": self._macros.glyph_list(cards), "progress": self._render_progress()}

    def choose_letter(self, document_index: int, index: int, letter: str | None) -> Response:
        """Save `letter` for the glyph at `index` of `list_findings`, and return its new card."""
        document, book = self._open_book(document_index)
        finding = list_findings(book)[index]
        self._save(_build_letter_decision(document, book, finding, letter))
        return {"html": self._macros.glyph(finding, letter), "progress": self._render_progress()}

    def _open_book(self, document_index: int) -> tuple[_Document, Book]:
        document = list(self._documents.values())[document_index]
        return document, self._finder.decode_book(document.source, document.path)

    def _find_letter(self, decision: LetterDecision) -> str | None:
        return self._decisions.letters.get(decision.key, decision).letter

    def _find_verdict(self, row: dict[str, Any]) -> RowVerdict | None:
        return self._decisions.find_verdict(row["original"] or row["id"], private=row["private"])

    def _save(self, decision: Decision) -> None:
        with self._lock:
            decision = decision.model_copy(update={"time": self._decisions.get_next_time()})
            save_decision(self.directory, decision)
            self._decisions.add_event(decision)

    def _render_row(self, index: int, in_sample: bool) -> str:
        row = self.table.rows.row(index, named=True)
        verdict = self._find_verdict(row) if row["is_reviewable"] else None
        document = _build_document_decision(row, "drop") if row["document"] else None
        return str(
            self._macros.row_card(
                row,
                texts=verdict.edited if verdict and verdict.edited else _get_texts(row),
                verdict=verdict,
                is_pending=row["is_reviewable"] and not (verdict and (verdict.is_sampled or not in_sample)),
                is_document_dropped=document and document.key in self._decisions.documents,
                has_image=row["page"] and (row["source"], row["document"]) in self._documents,
            )
        )

    def _render_progress(self) -> str:
        with self._lock:
            verdicts = [verdict for verdict in self._decisions.rows.values() if not verdict.follows_edit]
            return str(self._macros.progress(self._decisions, verdicts, estimate_error_rate(verdicts)))


def _get_texts(row: dict[str, Any]) -> tuple[str, ...]:
    return tuple(message["content"] for message in row["messages"]) if row["messages"] else (row["text"],)


def _build_document_decision(row: dict[str, Any], action: Literal["drop", "reset"]) -> DocumentDecision:
    return DocumentDecision(
        action=action, source=row["source"], document=row["document"], private=row["private"]
    )


def _build_letter_decision(
    document: _Document, book: Book, finding: GlyphFinding, letter: str | None = None
) -> LetterDecision:
    return LetterDecision(
        document=document.name,
        sha256=book.sha256,
        font=finding.font,
        glyph=finding.entry.name,
        letter=letter,
        private=document.private,
    )


def _expose_method(method: Callable[..., Response]) -> Callable[[dict[str, Any]], Response]:
    """Wrap `method` as a server function, which takes its arguments as a JSON object and returns errors."""
    validated = validate_call(method)

    def call_method(arguments: dict[str, Any]) -> Response:
        try:
            return validated(**arguments)
        except ValidationError as error:
            return {"error": describe_validation_error(error)}
        except (TiwiziError, OSError) as error:
            return {"error": str(error)}

    call_method.__name__ = method.__name__
    return call_method


@contextmanager
def serve_review(
    directory: str | Path,
    *,
    files: Sequence[str | Path] = (),
    lang: str | None = None,
    seed: int = 0,
    port: int | None = None,
) -> Iterator[str]:
    """Serve the review page on loopback while the `with` block runs, and yield its URL.

    Args:
        directory: A release of `build`, `curate` or `synth`. Decisions are saved beside it.
        files: More PDFs or directories in which to look for the books of a corpus.
        lang: A language code or profile directory; by default, the release's language.
        seed: The seed of the random sample.
        port: The port to listen on; by default the first free one from 7860.
    """
    review = Review(Path(directory), files=list(map(Path, files)), lang=lang, seed=seed)
    methods: list[Callable[..., Response]] = [review.list_rows, review.decide_row, review.decide_document]
    methods += [review.get_page_image, review.list_glyphs, review.choose_letter]
    with gr.Blocks(
        title=f"Review: {review.manifest.title}", analytics_enabled=False, fill_width=True
    ) as page:
        gr.HTML(
            review.render_page(),
            js_on_load="mountReview(element, server)",
            server_functions=list(map(_expose_method, methods)),
            apply_default_css=False,
            elem_id="review",
        )
    # The rows may be private, so a web site whose name resolves to loopback must not be answered.
    middleware = [Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])]
    try:
        url = launch_blocks(
            page, _DIRECTORY, server_name="127.0.0.1", server_port=port, app_kwargs={"middleware": middleware}
        )
    except OSError:
        raise TiwiziError(f"cannot listen on port {port or 7860}: choose another --port") from None
    try:
        yield url
    finally:
        page.close(verbose=False)
