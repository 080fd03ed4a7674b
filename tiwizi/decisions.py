"""A reviewer's decisions: the JSON Lines files beside a release, and their effect on a rebuild.

Each line is one event with its time, so files merge by concatenation, in any order. A decision sets only a
row's text and whether it is kept. License and privacy always come from the row's source.
"""

import glob
import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Literal, Self

import polars as pl
from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from tiwizi.details import ErrorRate, ReviewSummary
from tiwizi.errors import TiwiziError, check_format_version
from tiwizi.recipes import describe_validation_error
from tiwizi.textfiles import read_text
from tiwizi.utils.confidence_intervals import estimate_proportion
from tiwizi.utils.files import hash_text
from tiwizi.utils.logging import logger

FORMAT_VERSION = 1
DECISIONS_FILE_PATTERN = "*.decisions*.jsonl"
MAX_LISTED_UNMATCHED = 10
_OVERRIDABLE_REASONS = {
    *("too_short", "mostly_symbols", "other_alphabet", "markup", "garbled", "spaced_letters", "repetitive"),
    *("other_language", "untranslated", "lost_letters", "unsolved_glyph", "garbage_text"),
    *("undecoded_font", "low_ocr_confidence", "wrong_language", "refusal", "echo", "repetition", "truncated"),
    *("addresses_the_judge", "low_score", "unjudged", "template_token", "invalid_JSON"),
}


class _Event(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    time: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    private: bool = False
    """Whether it was made on private data. It is then saved apart, and applies only to private rows."""


class RowDecision(_Event):
    """A decision on every row with the id `row`. `reset` cancels the earlier ones."""

    kind: Literal["row"] = "row"
    action: Literal["keep", "drop", "edit", "reset"]
    row: str
    original: str | None = None
    """If a rebuild made the row from an edit, the id that it has in its source."""
    texts: tuple[str, ...] = Field(min_length=1)
    """What the reviewer saw: the text of a corpus row, or each message of a conversation."""
    edited: tuple[str, ...] | None = None
    sampled: bool = False
    """Whether the row was offered as part of the random sample."""

    @model_validator(mode="after")
    def _check_edited(self) -> Self:
        if (self.action == "edit") != (self.edited is not None):
            raise ValueError("edited must be set if and only if action is 'edit'")
        if self.edited is not None and (
            len(self.edited) != len(self.texts) or not all(map(str.strip, self.edited))
        ):
            raise ValueError(f"edited must have {len(self.texts)} non-empty texts")
        return self

    @property
    def key(self) -> str:
        return _format_row_key(self.row, self.private)


def _format_row_key(row_id: str, private: bool) -> str:
    return f"{'private ' * private}row {row_id}"


class DocumentDecision(_Event):
    """A decision on all the rows of `document` in `source`. It takes precedence over those on its rows."""

    kind: Literal["document"] = "document"
    action: Literal["drop", "reset"]
    source: str
    document: str

    @property
    def key(self) -> str:
        return f"document {self.document} of {self.source}"


class LetterDecision(_Event):
    """The letter for `glyph` of `font` in the PDF with the hash `sha256`. None cancels the choice."""

    kind: Literal["letter"] = "letter"
    document: str
    sha256: str
    font: str
    glyph: str
    letter: Annotated[str, Field(pattern=r"^\S{0,8}$")] | None

    @property
    def key(self) -> str:
        return f"glyph {self.glyph} of {self.font} in {self.sha256[:16]}"


type Decision = RowDecision | DocumentDecision | LetterDecision
_DECISION_ADAPTER: TypeAdapter[Decision] = TypeAdapter(
    Annotated[RowDecision | DocumentDecision | LetterDecision, Field(discriminator="kind")]
)


@dataclass(frozen=True)
class RowVerdict:
    """The combined effect of the decisions on one row id."""

    row_id: str
    first: RowDecision
    is_dropped: bool = False
    edited: tuple[str, ...] | None = None
    is_sampled: bool = False
    follows_edit: bool = False
    """Whether its id is that of an edited text, which the sources need not contain."""

    @property
    def status(self) -> str:
        return "dropped" if self.is_dropped else "edited" if self.edited else "kept"


class Decisions:
    """The state that results from `events`, where a later decision overrides an earlier one."""

    def __init__(self, events: Iterable[Decision] = ()) -> None:
        self.rows: dict[str, RowVerdict] = {}
        self.documents: dict[str, DocumentDecision] = {}
        self.letters: dict[str, LetterDecision] = {}
        self._latest_time = datetime.min.replace(tzinfo=UTC)
        for event in sorted(set(events), key=lambda event: (event.time, event.model_dump_json())):
            self.add_event(event)

    def __bool__(self) -> bool:
        return bool(self.rows or self.documents or self.letters)

    def add_event(self, event: Decision) -> None:
        """Update the state with `event`, which must be later than all those before it."""
        self._latest_time = event.time
        match event:
            case RowDecision():
                self._update_rows(event)
            case DocumentDecision(action="drop"):
                self.documents[event.key] = event
            case LetterDecision(letter=str()):
                self.letters[event.key] = event
            case _:
                self.documents.pop(event.key, None)
                self.letters.pop(event.key, None)

    def _update_rows(self, event: RowDecision) -> None:
        # The edited text may be in a source too, so the decision applies under both ids.
        for row_id in filter(None, (event.original, event.row)):
            key = _format_row_key(row_id, event.private)
            follows_edit = event.original not in (None, row_id)
            verdict = self.rows.pop(key, None) or RowVerdict(row_id, event, follows_edit=follows_edit)
            if event.action != "reset":
                self.rows[key] = replace(
                    verdict,
                    is_dropped=event.action == "drop",
                    edited=event.edited or verdict.edited,
                    is_sampled=event.sampled or verdict.is_sampled,
                )

    def get_next_time(self) -> datetime:
        """Return a time that is later than every decision's, even one from a clock that runs ahead."""
        return max(datetime.now(UTC), self._latest_time + timedelta(microseconds=1))

    def find_verdict(self, row_id: str, *, private: bool) -> RowVerdict | None:
        """Return the verdict that `apply_decisions` uses for the row `row_id`."""
        return self.rows.get(_format_row_key(row_id, private)) or self.rows.get(
            _format_row_key(row_id, False)
        )

    def compute_fingerprint(self) -> str:
        """Hash the effect of the decisions on a rebuild; "" if there are none."""
        rows = [(key, row.status, row.edited, row.is_sampled) for key, row in sorted(self.rows.items())]
        letters = sorted((key, decision.letter) for key, decision in self.letters.items())
        return hash_text(json.dumps([rows, sorted(self.documents), letters])) if self else ""


def is_overridable(reason: str) -> bool:
    """Return whether keeping a row overrides its rejection for `reason`.

    Only judgments of quality are: a duplicate, an evaluation sentence or an unparsed record stays out.
    """
    return reason.replace(" ", "_").replace("-", "_") in _OVERRIDABLE_REASONS


def get_decisions_path(release: Path, *, private: bool = False) -> Path:
    """Return the file beside the directory `release` to which new decisions are appended."""
    release = release.resolve()
    return release.with_name(f"{release.name}.decisions{'.private' * private}.jsonl")


def save_decision(release: Path, decision: Decision) -> None:
    """Append `decision` to the file beside `release`, and flush it to disk."""
    hidden_fields = {
        name for name, value in decision if value is False or (value is None and name != "letter")
    }
    line = decision.model_dump_json(exclude=hidden_fields).encode() + b"\n"
    with get_decisions_path(release, private=decision.private).open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        # An editor may have removed the final newline.
        file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)
        file.flush()
        os.fsync(file.fileno())


def read_decisions(*releases: str | Path) -> Decisions:
    """Merge every file `NAME.decisions*.jsonl` beside each of the directories `releases`."""
    paths = [
        path
        for release in (Path(release).resolve() for release in releases)
        for path in sorted(release.parent.glob(f"{glob.escape(release.name)}.decisions*.jsonl"))
    ]
    return Decisions(event for path in paths for event in read_events(path))


def read_events(path: Path) -> list[Decision]:
    """Parse the decisions file at `path`, or raise `TiwiziError` for its first invalid line."""
    events = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        # Concatenated files may each start with a byte order mark.
        if line := line.strip().removeprefix("\ufeff"):
            events.append(_parse_event(line, f"{path}, line {number}"))
    return events


def _parse_event(line: str, location: str) -> Decision:
    try:
        fields = json.loads(line)
        if isinstance(fields, dict) and isinstance(fields.get("format"), int):
            check_format_version(fields["format"], FORMAT_VERSION, location)
        return _DECISION_ADAPTER.validate_python(fields)
    except ValueError as error:
        cause = describe_validation_error(error) if isinstance(error, ValidationError) else "invalid JSON"
        raise TiwiziError(f"{location} is not a decision ({cause}): correct or delete it") from None


def apply_decisions(decisions: Decisions, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the effect of `decisions` on each of `rows`, in the same order.

    Args:
        decisions: From `read_decisions`.
        rows: The columns `id`, `source`, `document` and `private`, as a release would have them.

    Returns:
        The columns `is_dropped`; `is_document_dropped`; `is_approved`, which cancels a rejection that
        `is_overridable`; `edited`, the replacement texts or null; and `decision_keys`, which
        `summarize_decisions` takes.
    """
    verdicts = pl.DataFrame(
        [(key, verdict.is_dropped, verdict.edited) for key, verdict in decisions.rows.items()],
        {"row_key": pl.String, "is_dropped": pl.Boolean, "edited": pl.List(pl.String)},
        orient="row",
    )

    def select_known(key: pl.Expr, known_keys: Iterable[str]) -> pl.Expr:
        return pl.when(key.is_in(pl.Series(list(known_keys), dtype=pl.String).implode())).then(key)

    public_key = select_known(_format_row_key("", False) + pl.col("id"), decisions.rows)
    private_key = pl.when("private").then(
        select_known(_format_row_key("", True) + pl.col("id"), decisions.rows)
    )
    document_key = pl.format("document {} of {}", pl.col("document").cast(pl.String), "source")
    matched = rows.select(
        row_key=pl.coalesce(private_key, public_key),
        public_key=public_key,
        document_key=select_known(document_key, decisions.documents),
    ).join(verdicts, on="row_key", how="left", maintain_order="left")
    is_dropped = pl.col("is_dropped").fill_null(False) | pl.col("document_key").is_not_null()
    return matched.select(
        is_dropped=is_dropped,
        is_document_dropped=pl.col("document_key").is_not_null(),
        is_approved=pl.col("row_key").is_not_null() & ~is_dropped,
        edited=pl.when(~is_dropped).then("edited"),
        decision_keys=pl.concat_list("row_key", "public_key", "document_key").list.drop_nulls(),
    )


def summarize_decisions(decisions: Decisions, matched_keys: Iterable[str]) -> ReviewSummary | None:
    """Count the `decisions` among `matched_keys` for the card, and log a warning that lists the others."""
    if not decisions:
        return None
    matched = set(matched_keys)
    rows = {key: verdict for key, verdict in decisions.rows.items() if not verdict.follows_edit}
    descriptions = {key: f"{row.status} row {row.first.texts[0][:60]!r}" for key, row in rows.items()}
    descriptions |= {key: f"dropped {key!r}" for key in decisions.documents}
    descriptions |= {
        key: f"glyph {letter.glyph!r} of {letter.document!r}" for key, letter in decisions.letters.items()
    }
    if unmatched := [text for key, text in descriptions.items() if key not in matched]:
        listed = "".join(f"\n  {text}" for text in unmatched[:MAX_LISTED_UNMATCHED])
        logger.warning(f"{len(unmatched):,} of the review decisions match no row or file:{listed}")
    # The card is published, so it says nothing of private rows.
    verdicts = [row for key, row in rows.items() if key in matched and not row.first.private]
    counts = Counter(verdict.status for verdict in verdicts)
    return ReviewSummary(
        kept=counts["kept"],
        dropped=counts["dropped"],
        edited=counts["edited"],
        documents=sum(key in matched and not event.private for key, event in decisions.documents.items()),
        letters=sum(key in matched and not event.private for key, event in decisions.letters.items()),
        unmatched=len(unmatched),
        sample=estimate_error_rate(verdicts),
    )


def estimate_error_rate(verdicts: Sequence[RowVerdict]) -> ErrorRate | None:
    """Return the error rate of the sampled among `verdicts`, or None if none is sampled."""
    sample = [verdict for verdict in verdicts if verdict.is_sampled and not verdict.follows_edit]
    if not sample:
        return None
    outcomes = [verdict.status != "kept" for verdict in sample]
    _, low, high, row_count = estimate_proportion(outcomes)
    return ErrorRate(rows=row_count, errors=sum(outcomes), low=round(low, 4), high=round(high, 4))
