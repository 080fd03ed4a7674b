"""Applies a reviewer's decisions to the sources of a build: font letters, then edits, then verdicts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from tiwizi.dataset_builders.corpus.batches import Batch, read_values
from tiwizi.dataset_builders.corpus.hashing import (
    Hashes,
    Indexes,
    Mask,
    format_ids,
    hash_texts,
    hash_texts_and_count_words,
    is_member,
)
from tiwizi.dataset_builders.corpus.passages import PassageDuplicates, fold_spelling
from tiwizi.dataset_builders.corpus.publication import redact_document_names
from tiwizi.dataset_builders.pdf.keys import write_key_directory
from tiwizi.dataset_builders.sources import FetchedSource
from tiwizi.decisions import Decisions, apply_decisions, is_overridable, summarize_decisions
from tiwizi.details import ReviewSummary
from tiwizi.sentences import join_sentence_table, split_clause_column, tabulate_sentences
from tiwizi.utils.files import hash_path

DROPPED_REASON = "dropped_in_review"
_MIN_COPY_SIMILARITY = 75
"""In percent of the letters of two clauses at the same position of two editions."""


def add_reviewed_letters(fetched: FetchedSource, decisions: Decisions) -> FetchedSource:
    """Return `fetched` with the letters of `decisions` added to the font keys of its PDFs."""
    if not decisions.letters or all(part.format != "pdf" for part in fetched.parts):
        return fetched
    font_keys = str(write_key_directory(fetched.source.font_keys, list(decisions.letters.values())))
    parts = [
        replace(part, options=part.options.model_copy(update={"font_keys": font_keys}))
        if part.format == "pdf"
        else part
        for part in fetched.parts
    ]
    return replace(fetched, parts=parts)


def apply_edits(
    decisions: Decisions,
    rows: pl.DataFrame,
    fetched: FetchedSource,
    compute_keys: Callable[[pl.DataFrame], Hashes],
) -> pl.DataFrame:
    """Replace the edited texts of the screened `rows`, and add the columns that `apply_verdicts` reads.

    `compute_keys` returns the key that each row has in a release without decisions.
    """
    effects = apply_decisions(
        decisions,
        redact_document_names(rows).select(
            "document",
            id=format_ids(compute_keys(rows)),
            source=pl.lit(fetched.name),
            private=pl.col("private") | pl.col("file_has_chat") | fetched.input.private,
        ),
    )
    # Such an edit deletes all the text. A chat message may consist of an emoji.
    is_emptied = (~pl.col("edited").list.first().str.contains(r"\p{L}") & ~pl.col("chat")).fill_null(False)
    rows = rows.hstack(effects).with_columns(
        is_dropped=pl.col("is_dropped") | is_emptied, edited=pl.when(~is_emptied).then("edited")
    )
    return rows.with_columns(
        text=pl.coalesce(pl.col("edited").list.first(), "text"),
        is_edited=pl.col("edited").is_not_null(),
        # The problem is cleared before the other checks, which would otherwise skip the row.
        problem=_remove_overridden(rows["problem"]),
    ).drop("edited")


def apply_verdicts(rows: pl.DataFrame) -> pl.DataFrame:
    """Set the `reason` of the dropped among `rows`, and clear that of the approved ones where it may be.

    A dropped row that would otherwise be kept gets its reason after deduplication, together with its copies.
    A dropped document gets it here, so that another copy can replace the document.
    """
    is_rejected = pl.col("is_dropped") & (pl.col("reason").is_not_null() | pl.col("is_document_dropped"))
    reason = pl.when(is_rejected).then(pl.lit(DROPPED_REASON)).otherwise(_remove_overridden(rows["reason"]))
    return rows.with_columns(reason=reason).drop("is_approved", "is_document_dropped")


def find_blocked_rows(decisions: Decisions, index: pl.DataFrame) -> Mask:
    """Return the dropped rows of `index` whose text is also removed from copies of higher priority.

    These are the rows that a reviewer saw in full. To drop the remainder of a duplicate is no verdict on the
    retained copy.
    """
    mask = index.select(pl.col("is_dropped") & pl.col("is_eligible")).to_series().to_numpy(writable=True)
    texts = [row.first.texts[0] for row in decisions.rows.values() if not row.first.private]
    mask[mask] = is_member(index["key"].to_numpy()[mask], hash_texts(pl.Series(texts, dtype=pl.String)))
    return mask


@dataclass(frozen=True)
class Deletion:
    """The `clauses` that a reviewer removed from `shown_text`, by an edit or by dropping a remainder."""

    shown_text: str
    clauses: list[str]
    is_edit: bool
    saw_full_row: bool
    unchanged_fraction: float
    """The fraction of the edited text, by length, that is in clauses of `shown_text`."""

    @property
    def word_count(self) -> int:
        return sum(len(clause.split()) for clause in self.clauses)


def find_deletions(
    decisions: Decisions, index: pl.DataFrame, batches: Sequence[Batch]
) -> dict[int, Deletion]:
    """Return the public deletions in `decisions`, by the index of their row."""
    mask = index.select((pl.col("is_edited") | pl.col("is_dropped")) & ~pl.col("is_blocked")).to_series()
    rows, deletions = np.flatnonzero(mask & index["is_prose"]), {}
    for row, (key, *_) in zip(rows.tolist(), read_values(batches, "decision_keys", rows), strict=True):
        if (verdict := decisions.rows[key]).first.private:
            continue
        shown = pl.Series(verdict.first.texts)
        clauses, unchanged_fraction = split_clause_column(shown)[1], 1.0
        if is_edit := index["is_edited"][row]:
            edited = split_clause_column(pl.Series(verdict.edited))[1]
            keys, edited_keys = hash_texts(clauses), hash_texts(edited)
            clauses = clauses.filter(~is_member(keys, edited_keys))
            unchanged_fraction = np.average(is_member(edited_keys, keys), weights=edited.str.len_chars())
        saw_full_row = format_ids(hash_texts(shown))[0] == verdict.row_id
        deletions[row] = Deletion(shown[0], clauses.to_list(), is_edit, saw_full_row, unchanged_fraction)
    return deletions


def apply_deletions_to_copies(
    deletions: Mapping[int, Deletion],
    pairs: Sequence[tuple[int, int]],
    retained_rows: Indexes,
    shortened: pl.DataFrame,
    index: pl.DataFrame,
    batches: Sequence[Batch],
) -> tuple[PassageDuplicates, Indexes]:
    """Like `apply_deletions`, for `pairs` of an edited row and a copy, whose retained row loses the text."""
    members = {(target, row) for target, copy in pairs for row in (target, int(retained_rows[copy]))}
    neighbors = pl.DataFrame(sorted(members), {"target": pl.Int64, "row": pl.Int64}, orient="row")
    neighbors = neighbors.filter(pl.len().over("target") > 1)
    rows, inverse = np.unique(neighbors["row"], return_inverse=True)
    texts = pl.Series(read_values(batches, "text", rows), dtype=pl.String).gather(inverse)
    neighbors = neighbors.with_columns(is_copy=pl.col("row") != pl.col("target"), text=texts)
    passages = PassageDuplicates(rows[retained_rows[rows] != rows], shortened=shortened, neighbors=neighbors)
    return apply_deletions(deletions, passages, index)


def apply_deletions(
    deletions: Mapping[int, Deletion], passages: PassageDuplicates, index: pl.DataFrame
) -> tuple[PassageDuplicates, Indexes]:
    """Remove `deletions` from the other copies. Return the new `passages`, and the rows to drop."""
    if passages.neighbors.is_empty():
        return passages, np.empty(0, np.int64)
    rows = passages.neighbors.select("row", "text").unique("row", maintain_order=True)
    remainders = dict(passages.shortened.select("row", "text").iter_rows())
    remainders |= dict.fromkeys(rows["row"].filter(rows["row"].is_in(passages.removed_rows)), "")
    texts = pl.Series([remainders.get(row, text) for row, text in rows.iter_rows()])
    table = tabulate_sentences(texts, clauses=True).with_row_index()
    remaining = _group_clauses(table, rows["row"])
    original = _group_clauses(tabulate_sentences(rows["text"], clauses=True).with_row_index(), rows["row"])
    deleted_indexes: set[int] = set()
    for (target,), neighbors in passages.neighbors.group_by("target"):
        own_rows, copy_rows = (neighbors.filter(is_copy=is_copy)["row"] for is_copy in (False, True))
        deleted_indexes |= _match_deletion(
            deletions[target],
            candidates={index: text for row in copy_rows for index, text in remaining[row].items()},
            own_clauses={text for row in own_rows for text in original[row].values()},
            lost_clauses=set(original[target].values()) - set(remaining[target].values()),
        )
    is_deleted = pl.col("index").is_in(list(deleted_indexes))
    texts = join_sentence_table(table.filter(~is_deleted), rows.height)
    keys, word_counts = hash_texts_and_count_words(texts)
    changed = rows.with_columns(text=texts, key=keys, word_count=word_counts)
    changed = changed[table.filter(is_deleted)["row"].unique(maintain_order=True)]
    # A text that lost a clause would no longer match its translation.
    is_dropped = ~changed["text"].str.contains(r"\p{L}") | (index["pair_key"].gather(changed["row"]) != 0)
    shortened = pl.concat([passages.shortened, changed.filter(~is_dropped)]).unique("row", keep="last")
    return replace(passages, shortened=shortened.sort("row")), changed["row"].filter(is_dropped).to_numpy()


def _fold_clauses(clauses: pl.Series) -> pl.Series:
    """Return `clauses` after `fold_spelling`, and without punctuation or spaces."""
    return fold_spelling(clauses).str.replace_all(r"[\p{P}\s]", "")


def _group_clauses(table: pl.DataFrame, rows: pl.Series) -> dict[int, dict[int, str]]:
    """Return the folded clauses of `table` by their index, for each of `rows`."""
    groups: dict[int, dict[int, str]] = {row: {} for row in rows}
    columns = rows.gather(table["row"]), table["index"], _fold_clauses(table["text"])
    for row, index, text in zip(*columns, strict=True):
        if text:
            groups[row][index] = text
    return groups


def _match_deletion(
    deletion: Deletion, candidates: dict[int, str], own_clauses: set[str], lost_clauses: set[str]
) -> set[int]:
    """Return the keys of the `candidates` that are another spelling of a clause of `deletion`.

    Args:
        deletion: what was removed from one row.
        candidates: the folded clauses that remain around that row's position in other copies.
        own_clauses: those around the row in its own document. A candidate may be a copy of one of these.
        lost_clauses: those of the row that were removed as duplicates of a better copy.
    """
    from rapidfuzz import fuzz, process

    matches, clauses = set(), _fold_clauses(pl.Series(deletion.clauses, dtype=pl.String)).to_list()
    competitors = own_clauses if deletion.is_edit else own_clauses - set(clauses)
    lost_text = "".join(sorted(lost_clauses))
    for clause in clauses:
        # If a corrected clause lost to a better copy, that copy has the only version.
        if (
            deletion.is_edit
            and fuzz.partial_ratio(clause, lost_text.ljust(len(clause))) >= _MIN_COPY_SIMILARITY
        ):
            continue
        # A remainder may be a variant of the retained copy's clause, and removed for that reason.
        cutoff = _MIN_COPY_SIMILARITY if deletion.saw_full_row or clause in lost_clauses else 100
        for text, score, key in process.extract_iter(
            clause, candidates, scorer=fuzz.ratio, score_cutoff=cutoff
        ):
            if all(fuzz.ratio(text, competitor) < score for competitor in competitors):
                matches.add(key)
    return matches


def _remove_overridden(reasons: pl.Series) -> pl.Expr:
    overridable = [reason for reason in reasons.drop_nulls().unique() if is_overridable(reason)]
    is_overridden = pl.col("is_approved") & pl.col(reasons.name).is_in(overridable)
    return pl.when(~is_overridden).then(reasons.name)


def summarize_review(
    decisions: Decisions, sources: Sequence[FetchedSource], batches: Sequence[Batch]
) -> ReviewSummary | None:
    """Count the `decisions` that match a row of `batches` or a PDF of `sources`, and log the others."""
    return summarize_decisions(decisions, _find_matched_keys(decisions, sources, batches))


def _find_matched_keys(
    decisions: Decisions, sources: Sequence[FetchedSource], batches: Sequence[Batch]
) -> Iterator[str]:
    for batch in batches:
        yield from batch.read_rows(["decision_keys"]).to_series().explode().drop_nulls().unique()
    if decisions.letters:
        hashes = {hash_path(part.path) for source in sources for part in source.parts if part.format == "pdf"}
        yield from (key for key, decision in decisions.letters.items() if decision.sha256 in hashes)
