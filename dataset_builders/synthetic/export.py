"""Splits the kept rows and writes the release: Parquet shards, Alpaca files, rejected rows and the card."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tiwizi.chat_format import MESSAGES_DTYPE
from tiwizi.conversations import CONVERSATION_DTYPE, PAIR_COLUMNS
from tiwizi.dataset_builders.synthetic.deduplication import RowPair
from tiwizi.dataset_builders.synthetic.filters import Filters
from tiwizi.dataset_builders.synthetic.loading import REJECTED_PATH
from tiwizi.dataset_builders.synthetic.recipes import FilterRecipe, SynthRecipe
from tiwizi.dataset_builders.synthetic.rows import CRITERIA, LABELS, Row, select_kept
from tiwizi.decisions import summarize_decisions
from tiwizi.details import Deduplication, FilterStage, InstructionsDetails, ModelUsage
from tiwizi.llm import Client
from tiwizi.manifest import LOCAL_PREFIX, PRIVATE_PLACEHOLDER, Input, Manifest
from tiwizi.plots import write_bar_chart
from tiwizi.release import ReleaseWriter, create_release
from tiwizi.utils.logging import logger

MAX_BARS = 60
_STAGE_BY_REASON = {
    **dict.fromkeys(("duplicate", "in another set"), "dedup"),
    **dict.fromkeys(("low score", "unjudged", "no preference"), "judge"),
}


def _count_values(values: Iterable[str]) -> dict[str, int]:
    return dict(sorted(Counter(values).items(), key=lambda entry: (-entry[1], entry[0])))


def count_rejections(rows: Iterable[Row]) -> dict[str, int]:
    """Count the rejected among `rows` by reason, most frequent first."""
    return _count_values(row.rejection for row in rows if row.rejection)


def format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())


def compute_funnel(rows: list[Row], *, has_judge: bool) -> list[dict[str, Any]]:
    """Return, for each filter stage, how many of `rows` it removed by reason and how many remained."""
    stages, remaining, reasons = [], len(rows), count_rejections(rows)
    for stage in ("checks", "dedup", "judge")[: 3 if has_judge else 2]:
        removed = {
            reason: count
            for reason, count in reasons.items()
            if _STAGE_BY_REASON.get(reason, "checks") == stage
        }
        remaining -= sum(removed.values())
        stages.append({"stage": stage, "removed": removed, "left": remaining})
    return stages


def compute_mean_scores(rows: list[Row]) -> dict[str, float]:
    scores = {name: [row.scores[name] for row in rows if name in row.scores] for name in CRITERIA}
    return {name: round(mean(values), 3) for name, values in scores.items() if values}


def write_statistics(
    rows: list[Row], stages: list[dict[str, Any]], candidate_count: int, directory: Path
) -> dict[str, Any]:
    """Write plots of `rows` and `stages` under `directory`. Return their paths and the statistics."""
    labels = {name: _count_values(row.labels[name] for row in rows if name in row.labels) for name in LABELS}
    prompts = [row.prompt.casefold().split() for row in rows]
    first_words = _count_values(prompt[0][:30] for prompt in prompts if prompt)
    bigrams = [pair for prompt in prompts for pair in pairwise(prompt)]
    lengths = [len(row.output.split()) for row in rows]
    bins = Counter(min(length // 50, 10) * 50 for length in lengths)
    charts = {
        "funnel": (
            "Rows remaining",
            {"candidates": candidate_count} | {f"after {stage['stage']}": stage["left"] for stage in stages},
        ),
        "domains": ("Rows per domain", labels["domain"]),
        "tasks": ("Rows per task type", labels["task"]),
        "openings": ("Most frequent first words of prompts", dict(list(first_words.items())[:15])),
        "lengths": ("Words per answer", {f"from {start}": bins[start] for start in sorted(bins)}),
    }
    plots = {f"plots/{name}.svg": chart for name, chart in charts.items() if chart[1]}
    for path, (title, values) in plots.items():
        write_bar_chart(directory / path, dict(list(values.items())[:MAX_BARS]), title=title)
    return {
        "plots": {path: title for path, (title, _) in plots.items()},
        "coverage": {
            name: {"values": len(counts), "fewest": min(counts.values()), "most": max(counts.values())}
            for name, counts in labels.items()
            if counts
        },
        "diversity": {
            "four_commonest_openings": round(sum(list(first_words.values())[:4]) / len(rows), 4),
            "distinct_word_pairs": round(len(set(bigrams)) / max(len(bigrams), 1), 4),
            "with_supplied_text": round(mean(bool(row.input) for row in rows), 4),
            "with_later_turns": round(mean(bool(row.follow_ups) for row in rows), 4),
            "median_answer_words": int(median(lengths)),
        },
    }


def convert_to_alpaca(row: Row) -> dict[str, Any]:
    """Return `row` as an Alpaca record, with earlier turns in LLaMA-Factory's `history` field."""
    *history, (user, assistant) = row.turns
    record: dict[str, Any] = {"instruction": user, "input": "", "output": assistant}
    if not history and row.instruction:
        record |= {"instruction": row.instruction, "input": row.input}
    if row.rejected_answer is not None:
        record |= {"chosen": record.pop("output"), "rejected": row.rejected_answer}
    return record | {"system": row.system, "history": history}


ROWS_PER_SHARD = 100_000
MIN_GROUPS_TO_SPLIT = 10
"""With fewer groups of similar rows, every row goes to `train`."""
_OPTIONAL_COLUMNS = (
    *("answer_model", "rejected_model", "supplied_text", "passage", "passage_split", "url", "author"),
)


def build_schema(rows: list[Row]) -> pl.Schema:
    """Return the columns of all the shards of `rows`. Those that few datasets need are added on demand."""
    has_extra_fields = any(row.masked_turns or row.reasoning for row in rows)
    conversation_columns = ["messages"] if all(row.rejected_answer is None for row in rows) else PAIR_COLUMNS
    used = {name for row in rows for name in _get_metadata(row)}
    schema = {
        "id": pl.String(),
        **dict.fromkeys(conversation_columns, CONVERSATION_DTYPE if has_extra_fields else MESSAGES_DTYPE),
        **dict.fromkeys((*LABELS, "judge", "judge_reason"), pl.String()),
        **dict.fromkeys(CRITERIA, pl.Int8()),
        "score": pl.Float64(),
        **dict.fromkeys(("source", "origin", "licence", *_OPTIONAL_COLUMNS), pl.String()),
    }
    return pl.Schema(
        {name: dtype for name, dtype in schema.items() if name in used or name not in _OPTIONAL_COLUMNS}
    )


def write_release(
    recipe: FilterRecipe,
    out: Path,
    rows: list[Row],
    inputs: list[Input],
    *,
    filters: Filters,
    client: Client,
    shortfall: str | None,
    unplanned_row_count: int = 0,
) -> Manifest:
    """Write the release `out` from `rows`, all the candidates, of which at least one is kept.

    `shortfall` says what is missing if the run stopped early. `unplanned_row_count` counts the cached rows
    that were generated under other settings.
    """
    kept, is_generated = select_kept(rows), isinstance(recipe, SynthRecipe)
    similar_pairs = filters.deduplicator.similar_pairs if filters.deduplicator else []
    judges = sorted({row.judge for row in kept if row.judge})
    schema = build_schema(kept)
    tags = ["instructions", "dpo" if "chosen" in schema else "sft"]
    splits = split_rows(kept, similar_pairs, recipe.validation_share, recipe.test_share)
    stages = compute_funnel(rows, has_judge=bool(recipe.judge) or any(row.judge for row in rows))
    # The card is published, so its topics and first words come only from publishable rows.
    described = [row for row in kept if row.publishable] or kept
    # An `against` set contributes no text, so it does not restrict the release. Its name may be private.
    public_recipe = recipe.dump_portable()
    public_recipe["against"] = [
        PRIVATE_PLACEHOLDER if reference_set.source.private else name
        for name, reference_set in zip(public_recipe["against"], filters.reference_sets, strict=True)
    ]
    lowest_scores = [min(row.scores.values()) for row in kept if row.scores and not row.is_approved]
    if below_floor := [score for score in lowest_scores if score < recipe.min_each_score]:
        public_recipe["min_each_score"] = min(below_floor)  # The card states it.
        logger.info(
            f"Kept {len(below_floor):,} rows of the earlier release that have a score under "
            f"{recipe.min_each_score}; to remove them, add --min-each-score {recipe.min_each_score}."
        )
    with create_release(out) as writer:
        for split, members in splits.items():
            members.sort(key=lambda row: row.sort_key)
            for publishable in (True, False):
                selected = [row for row in members if row.publishable == publishable]
                _write_split(writer, split, selected, schema, publishable=publishable)
        write_rejected(rows, writer.directory / REJECTED_PATH)
        manifest = Manifest(
            kind="instructions",
            title=recipe.title or f"{filters.profile.name} instructions",
            language=filters.profile.code,
            recipe=public_recipe,
            inputs=inputs,
            counts={"candidates": len(rows), "kept": len(kept), "rejected": len(rows) - len(kept)},
            scores=compute_mean_scores(kept),
            details=InstructionsDetails(
                generated=is_generated,
                language_name=filters.profile.name,
                judge=", ".join(judges) or None,
                unjudged_rows=sum(not row.scores for row in described),
                normalized_rows=sum(row.was_normalized for row in described),
                synthetic_rows=sum(row.is_synthetic for row in described),
                grounded_rows=sum(bool(row.passage) for row in described),
                preference_pairs=sum(row.rejected_answer is not None for row in described),
                stopped=shortfall,
                unplanned_rows=unplanned_row_count,
                funnel=[FilterStage(**stage) for stage in stages],
                dedup=Deduplication(
                    plain=filters.similarity.is_cosine_only,
                    bar=filters.similarity.threshold,
                    judged_pairs=filters.deduplicator.judged_pair_count if filters.deduplicator else 0,
                ),
                reference_prompts=[reference_set.prompt_count for reference_set in filters.reference_sets],
                redactions=dict(sum((row.redactions for row in described), Counter[str]())),
                usage={name: ModelUsage(**usage) for name, usage in client.get_usage().items()},
                review=summarize_decisions(
                    filters.decisions, (key for row in rows for key in row.decision_keys)
                ),
                **write_statistics(described, stages, len(rows), writer.directory),
            ),
            metadata={"tags": tags + ["synthetic"] * any(row.is_synthetic for row in kept)},
            complete=shortfall is None,
        )
        return writer.finish(manifest)


def write_rejected(rows: list[Row], path: Path) -> None:
    """Write the rejected among `rows` to the JSONL file `path`, each with its reason and evidence."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for row in rows:
            if row.rejection:
                fields = {
                    name: value
                    for name, value in _convert_to_record(row).items()
                    if name not in ("prompt", "chosen")
                }
                record = {"reason": row.rejection, "withheld": not row.publishable, **fields, **row.evidence}
                file.write(json.dumps(record, ensure_ascii=False) + "\n")


def _get_metadata(row: Row) -> dict[str, Any]:
    optional = {
        "supplied_text": row.input,
        "passage": row.passage,
        "passage_split": row.passage and row.split,
    }
    return row.labels | row.attribution | {name: value for name, value in optional.items() if value}


def _convert_to_record(row: Row) -> dict[str, Any]:
    names = ("id", "messages", "judge", "judge_reason", "score", "source", "origin", "licence")
    record: dict[str, Any] = {name: getattr(row, name) for name in names} | _get_metadata(row) | row.scores
    record |= {"prompt": record["messages"][:-1], "chosen": record["messages"][-1:]}
    return record | ({"rejected": row.rejected_messages} if row.rejected_answer is not None else {})


def _write_split(
    writer: ReleaseWriter, split: str, rows: list[Row], schema: pl.Schema, *, publishable: bool
) -> None:
    import pyarrow as pa

    arrow_schema = schema.to_frame().to_arrow().schema
    for start in range(0, len(rows), ROWS_PER_SHARD):
        records = list(map(_convert_to_record, rows[start : start + ROWS_PER_SHARD]))
        frame = pl.DataFrame(pa.Table.from_pylist(records, arrow_schema))
        is_conversation = pl.selectors.by_dtype(CONVERSATION_DTYPE)
        default_weight = pl.element().struct.with_fields(pl.field("weight").fill_null(1))
        frame = frame.with_columns(is_conversation.list.eval(default_weight))
        writer.add_shard(frame, split=split, publishable=publishable)
    # The Alpaca format has no weights, so a masked answer would be trained on.
    if rows := [row for row in rows if not row.masked_turns]:
        path = writer.directory / ("" if publishable else LOCAL_PREFIX) / "alpaca" / f"{split}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = ",\n".join(json.dumps(convert_to_alpaca(row), ensure_ascii=False) for row in rows)
        path.write_text(f"[\n{lines}\n]\n", encoding="utf-8", newline="\n")


def split_rows(
    rows: list[Row], similar_pairs: Iterable[RowPair], validation_fraction: float, test_fraction: float
) -> dict[str, list[Row]]:
    """Assign `rows` to splits, keeping `similar_pairs` and rows with the same input text together."""
    groups = sorted(_group_similar_rows(rows, similar_pairs), key=hash_group)
    # A row keeps the split of its passage, and the rows that are similar to it follow.
    fixed = {
        row: row.split or split for group in groups if (split := _find_fixed_split(group)) for row in group
    }
    groups = [group for group in groups if group[0] not in fixed]
    split_by_row = dict(fixed)
    # Validation takes the lowest hash values and test the highest. Each gets at least one group.
    for split, fraction, ordered in (
        ("validation", validation_fraction, groups),
        ("test", test_fraction, groups[::-1]),
    ):
        # A chain of similar rows may be larger than the whole split.
        eligible = [group for group in ordered if len(group) <= max(2, fraction * len(rows) / 4)]
        selected = [
            group
            for group in eligible
            if (hash_group(group) if split == "validation" else 1 - hash_group(group)) < fraction
        ]
        if fraction and len(groups) >= MIN_GROUPS_TO_SPLIT:
            split_by_row |= {row: split for group in selected or eligible[:1] for row in group}
    splits = {
        name: [row for row in rows if split_by_row.get(row, "train") == name]
        for name in ("train", "validation", "test")
    }
    return {name: members for name, members in splits.items() if members}


def _find_fixed_split(group: list[Row]) -> str | None:
    return next((row.split for row in group if row.split), None)


def hash_group(group: list[Row]) -> float:
    """Hash the oldest prompt of `group` to [0, 1), so that a row keeps its split when the dataset grows."""
    return int.from_bytes(hashlib.sha256(group[0].prompt.encode()).digest()[:6]) / 2**48


def _group_similar_rows(rows: list[Row], similar_pairs: Iterable[RowPair]) -> list[list[Row]]:
    indexes = {row: index for index, row in enumerate(rows)}
    first_by_text: dict[str, Row] = {}
    same_text_pairs = [
        (first_by_text.setdefault(text, row), row) for row in rows for text in (row.input, row.prompt) if text
    ]
    edges = [
        (indexes[first], indexes[second])
        for first, second in (*similar_pairs, *same_text_pairs)
        if {first, second} <= indexes.keys()
    ]
    coordinates = np.array(edges, int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(edges)), tuple(coordinates)), shape=(len(rows), len(rows)))
    group_count, group_indexes = connected_components(graph, directed=False)
    groups: list[list[Row]] = [[] for _ in range(group_count)]
    for row, group_index in zip(rows, group_indexes, strict=True):
        groups[group_index].append(row)
    return groups
