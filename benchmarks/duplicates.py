"""Precision and recall of the filters for instructions: duplicates, language and `--against`.

    TIWIZI_DATA=... python benchmarks/duplicates.py

The rule's two constants were chosen on the 150 Persian pairs, so its unbiased figure is the cross-validated
one: the constants are chosen again on four fifths of the pairs, and scored on the rest.
"""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import RepeatedStratifiedKFold

from tiwizi.dataset_builders.synthetic import deduplication as rule
from tiwizi.dataset_builders.synthetic.curate import load_sources
from tiwizi.dataset_builders.synthetic.decontamination import ContainmentIndex
from tiwizi.dataset_builders.synthetic.encoder import Encoder
from tiwizi.dataset_builders.synthetic.heuristic_filters import HeuristicFilters, RowNormalizer
from tiwizi.dataset_builders.synthetic.prompts import load_prompts
from tiwizi.dataset_builders.synthetic.recipes import ENCODER, CurateRecipe, FilterRecipe
from tiwizi.dataset_builders.synthetic.rows import Row
from tiwizi.profiles import load_profile
from tiwizi.recipes import read_yaml

Flags = NDArray[np.bool_]
REPEATS = 20
SELF_INSTRUCT_DUPLICATES = {21, 231, 466, 486, 492}
"""The row numbers that repeat an earlier row, among those with a similar one. Model-labelled."""
GRID = [(weight, neutral) for weight in (0.25, 0.5, 0.75, 1.0) for neutral in np.arange(0.25, 0.5, 0.01)]


def read_records(name: str) -> list[dict[str, Any]]:
    lines = Path(os.environ["TIWIZI_DATA"], "fa", name).read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def compute_precision_recall(predicted: Flags, truth: Flags) -> tuple[float, float]:
    true_positives = (predicted & truth).sum()
    return true_positives / max(predicted.sum(), 1), true_positives / truth.sum()


def print_row(name: str, predicted: Flags, truth: Flags) -> None:
    precision, recall = compute_precision_recall(predicted, truth)
    print(f"| {name} | {precision:.2f} | {recall:.2f} |")


class Pairs:
    def __init__(self, texts: Sequence[tuple[str, str]], answers: dict[str, str]) -> None:
        profile = load_profile("fa")
        prompts = load_prompts(profile)
        normalize = RowNormalizer(profile, prompts).normalize_text
        self.rows = [
            [Row(normalize(text), "", normalize(answers.get(text, ""))) for text in pair] for pair in texts
        ]
        vectors = Encoder(ENCODER).encode([row.prompt for pair in self.rows for row in pair])
        self.cosines = (vectors[::2] * vectors[1::2]).sum(axis=1)
        self.similarity = rule.DuplicateRule(FilterRecipe(lang="fa"), prompts, profile.code)
        self.is_distinguishable = np.array([self.similarity.are_distinguishable(*pair) for pair in self.rows])

    def predict_duplicates(self) -> Flags:
        scores = [
            self.similarity.score(a, b, cos) for (a, b), cos in zip(self.rows, self.cosines, strict=True)
        ]
        return np.asarray((np.array(scores) >= self.similarity.threshold) & ~self.is_distinguishable)

    def cross_validate(self, truth: Flags) -> tuple[Flags, Flags]:
        overlaps = np.minimum(
            [rule.compute_ngram_overlap(a.answer, b.answer) for a, b in self.rows], rule.MAX_ANSWER_OVERLAP
        )
        rules = [
            (self.cosines + weight * (overlaps - neutral) >= rule.DUPLICATE_SCORE) & ~self.is_distinguishable
            for weight, neutral in GRID
        ]

        def select_best_rule(indexes: NDArray[np.int64]) -> int:
            # F0.5: removing a distinct question is worse than keeping a repeat.
            scores = [compute_precision_recall(predicted[indexes], truth[indexes]) for predicted in rules]
            return int(np.argmax([p * r / (0.25 * p + r) if r else 0 for p, r in scores]))

        print(
            "Chosen on all pairs: weight {:.2f}, neutral overlap {:.2f}".format(
                *GRID[select_best_rule(np.arange(len(truth)))]
            )
        )
        folds = list(RepeatedStratifiedKFold(n_repeats=REPEATS, random_state=0).split(truth, truth))
        predicted = [
            rules[select_best_rule(train_indexes)][test_indexes] for train_indexes, test_indexes in folds
        ]
        return np.concatenate(predicted), np.concatenate([truth[test_indexes] for _, test_indexes in folds])


def measure_self_instruct() -> None:
    """The rule was revised after reading this set's errors, so it is a development set."""
    recipe = CurateRecipe.model_validate(
        {"lang": "fa", "sources": [Path(os.environ["TIWIZI_DATA"], "fa/self-instruct.jsonl")]}
    )
    (rows, _), profile = load_sources(recipe), load_profile("fa")
    prompts = load_prompts(profile)
    HeuristicFilters(recipe, profile, prompts).apply(rows)
    rule.Deduplicator(Encoder(ENCODER), rule.DuplicateRule(recipe, prompts, profile.code)).apply(rows)
    removed = {number for number, row in enumerate(rows, 1) if row.rejection == "duplicate"}
    print(
        f"\nSelf-Instruct, {len(rows)} rows: {len(removed)} removed as duplicates, of which "
        f"{len(removed & SELF_INSTRUCT_DUPLICATES)} are among the {len(SELF_INSTRUCT_DUPLICATES)} known; "
        f"{sum(row.rejection == 'wrong language' for row in rows)} in the wrong language"
    )


def measure_near_misses() -> None:
    """Long answers are the worst case: both rows add the same unrelated text to their short answers."""

    def expand(template: str) -> tuple[str, str]:
        first, second = (re.sub(r"\{(.*?)\|(.*?)\}", group, template) for group in (r"\1", r"\2"))
        return first, second

    outputs = (row["output"].split() for row in read_records("instructions-4007.jsonl"))
    shared_text = " ".join(next(words for words in outputs if len(words) >= 60)[:60])
    print("\n| Removed | Pairs | Short answers | Long answers | No answers |\n|---|--:|--:|--:|--:|")
    for kind, templates in read_yaml(Path(__file__).with_name("near_miss_pairs.yaml")).items():
        texts = [expand(prompt) for prompt, _ in templates]
        short = {text: answer for pair in templates for text, answer in zip(*map(expand, pair), strict=True)}
        long = {text: f"{answer} {shared_text}" for text, answer in short.items()}
        counts = [Pairs(texts, answers).predict_duplicates().sum() for answers in (short, long, {})]
        print(f"| {kind} | {len(texts)} | {' | '.join(map(str, counts))} |")


def measure_decontamination() -> None:
    questions = read_records("parsinlu-multiple-choice.jsonl")
    index = ContainmentIndex([Row(record["question"]) for record in questions])
    print(f"\n| {len(questions):,} ParsiNLU questions | Rejected by containment |\n|---|--:|")

    def print_rejected(name: str, rows: list[Row]) -> None:
        index.apply(rows)
        print(f"| {name} | {sum(bool(row.rejection) for row in rows):,} of {len(rows):,} |")

    for name, separator in (("on their own lines", "\n"), ("on the same line", " ")):
        texts = [
            separator.join(
                [record["question"], *(f"{n}) {text}" for n, text in enumerate(record["candidates"], 1))]
            )
            for record in questions
        ]
        print_rejected(f"options {name}", [Row(text, output="۱") for text in texts])
        print_rejected(
            "the same, in a second turn", [Row("سلام", "", "سلام", [(text, "۱")]) for text in texts]
        )
    unrelated = read_records("instructions-4007.jsonl")
    print_rejected("unrelated rows", [Row(row["instruction"], output=row["output"]) for row in unrelated])


def main() -> None:
    labeled = read_records("duplicate-pairs.jsonl")
    texts = [(pair["a"], pair["b"]) for pair in labeled]
    truth = np.array([pair["duplicate"] for pair in labeled])
    pairs = Pairs(
        texts, {row["instruction"]: row["output"] for row in read_records("instructions-4007.jsonl")}
    )
    held_out = pairs.cross_validate(truth)
    print(
        f"\n| {len(truth)} instruction pairs, {truth.sum()} duplicates | Precision | Recall |\n|---|--:|--:|"
    )
    print_row("default rule, cross-validated", *held_out)
    print_row("default rule, on the pairs that chose it", pairs.predict_duplicates(), truth)
    print_row("default rule with no answers", Pairs(texts, {}).predict_duplicates(), truth)
    for cosine in (0.9, 0.75):
        print_row(f"cosine {cosine}", pairs.cosines >= cosine, truth)

    questions = read_records("parsinlu-qqp-dev.jsonl")
    truth = np.array([pair["label"] == "1" for pair in questions])
    pairs = Pairs([(pair["q1"], pair["q2"]) for pair in questions], {})
    print(f"\n| {len(truth)} ParsiNLU pairs, {truth.sum()} duplicates | Precision | Recall |\n|---|--:|--:|")
    print_row("default rule with no answers", pairs.predict_duplicates(), truth)
    for cosine in (0.9, 0.75):
        print_row(f"cosine {cosine}", pairs.cosines >= cosine, truth)
    measure_near_misses()
    measure_self_instruct()
    measure_decontamination()


if __name__ == "__main__":
    main()
