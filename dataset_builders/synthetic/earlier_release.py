"""Keeps the rows of a finished release that was written before the score floor, under other filters.

A rerun filters the cached replies again, and today's normalization, checks and duplicate rule would change or
remove released rows. So the release's candidates are copied to its work directory, and their outcomes apply
for as long as the recipe's filter settings are the same.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from tiwizi.conversations import Record
from tiwizi.dataset_builders.synthetic.deduplication import split_folded_words
from tiwizi.dataset_builders.synthetic.loading import parse_record, read_candidates
from tiwizi.dataset_builders.synthetic.recipes import FilterRecipe, SynthRecipe
from tiwizi.dataset_builders.synthetic.rows import CRITERIA, LABELS, Row, redact_rows
from tiwizi.llm.response_cache import CACHE_FILENAME
from tiwizi.manifest import PRIVATE_PLACEHOLDER
from tiwizi.normalize import Normalizer
from tiwizi.profiles import Profile
from tiwizi.release import is_release, read_manifest
from tiwizi.utils.files import get_work_directory, write_atomically

SNAPSHOT_FILENAME = "earlier-release.json"
_FILTER_KEYS = (
    *("judge", "prompts", "skip_checks", "other_languages", "normalize"),
    *("encoder", "duplicate_score", "threshold", "validation_share", "test_share"),
)
_ROW_COLUMNS = {*LABELS, *CRITERIA, "id", "messages", "judge", "score", "source", "origin", "licence"}


def _load_snapshot(out: Path) -> dict[str, Any]:
    """Return the recipe and the candidates of the earlier release at `out`, and save them on first use."""
    path = get_work_directory(out) / SNAPSHOT_FILENAME
    if not path.with_name(CACHE_FILENAME).exists():
        return {}
    manifest = read_manifest(out) if is_release(out) else None
    if manifest and manifest.complete and "min_each_score" not in manifest.recipe:
        snapshot = {"recipe": manifest.recipe, "candidates": list(read_candidates(out))}
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(snapshot, ensure_ascii=False), encoding="utf-8")
    return json.loads(path.read_bytes()) if path.exists() else {}


def _has_same_filters(recipe: FilterRecipe, previous: dict[str, Any]) -> bool:
    """Compare `recipe` with the portable recipe `previous`. It may have more `against` sets."""
    current, previous = recipe.dump_portable(), FilterRecipe(lang=recipe.lang).dump_portable() | previous
    has_same_sets = set(previous["against"]) <= {*current["against"], PRIVATE_PLACEHOLDER}
    return has_same_sets and all(current[key] == previous[key] for key in _FILTER_KEYS)


class EarlierRelease:
    """The outcome of each candidate of the release `out`. Empty if the release has a score floor."""

    def __init__(self, recipe: FilterRecipe, profile: Profile, out: Path) -> None:
        snapshot = _load_snapshot(out)
        self._normalizer = Normalizer(profile)
        self._waives_floor = "min_each_score" not in recipe.model_fields_set
        # `curate` is rerun to get today's checks, which keep more of a user's rows.
        self._pins_outcomes = isinstance(recipe, SynthRecipe) and _has_same_filters(
            recipe, snapshot.get("recipe", {})
        )
        records = snapshot.get("candidates", [])
        redact_rows(rows := [parse_record(record) for record in records])
        self._records = defaultdict[str, list[Record]](list)
        for row, record in zip(rows, records, strict=True):
            if row.answer:
                self._records[self._compute_key(row)].append(record)

    def _compute_key(self, row: Row) -> str:
        text = " ".join(self._normalizer(message["content"]) for message in row.messages)
        return "".join(split_folded_words(text))

    def restore(self, rows: list[Row]) -> None:
        """Give each of the redacted `rows` that was a candidate its released scores, text and outcome."""
        for row in rows if self._records else ():
            if records := self._records.get(self._compute_key(row)):
                # Exact duplicates differ only in their origin.
                record = min(records, key=lambda item: (item["origin"] != row.origin, "reason" in item))
                records.remove(record)
                if self._waives_floor and "reason" not in record:
                    row.exempt_scores = {name: record[name] for name in CRITERIA if record.get(name)}
                if self._pins_outcomes:
                    _pin_outcome(row, record)


def _pin_outcome(row: Row, record: Record) -> None:
    texts = [message["content"] for message in record["messages"]]
    if len(texts) != len(row.messages):
        return
    if row.input:
        row.input = texts[0].split("\n\n", row.instruction.strip().count("\n\n") + 1)[-1]
    row.replace_messages(texts)
    row.redactions.clear()
    row.is_pinned, row.split, row.rejection, row.evidence = True, record.get("split"), None, {}
    # The scores are compared with the recipe's `min_score` again.
    if (reason := record.get("reason")) not in (None, "low score"):
        row.rejection = reason
        row.evidence = {name: record[name] for name in record if name not in {"reason", *_ROW_COLUMNS}}
