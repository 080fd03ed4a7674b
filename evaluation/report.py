"""The results of a run, as a Markdown table, as JSON, and as an HTML page with the models' outputs."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import regex
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tiwizi.cards import format_score, get_metric_name
from tiwizi.evaluation.answers import Sentence, identify_sentences
from tiwizi.evaluation.recipe import Task
from tiwizi.evaluation.testsets import TranslationSet
from tiwizi.manifest import LOCAL_PREFIX
from tiwizi.profiles import Profile
from tiwizi.utils.confidence_intervals import Estimate

FORMAT = 1
# Outputs quote test sets and may repeat private training text, so they are never published.
HTML_REPORT_PATH = LOCAL_PREFIX + "report.html"
ANSWERS_PATH = LOCAL_PREFIX + "answers.json"
SCORES_PATH = "scores.json"
MAX_TRANSLATIONS_SHOWN = 25


class MetricProperties(NamedTuple):
    task: Task
    higher_is_better: bool


METRICS = {
    "bits_per_character": MetricProperties("bits", False),
    "answer_loss": MetricProperties("bits", False),
    "answer_bits_per_character": MetricProperties("bits", False),
    "accuracy": MetricProperties("choices", True),
    "chrf++": MetricProperties("translation", True),
    "answers_in_language": MetricProperties("answers", True),
    "sentences_in_language": MetricProperties("answers", True),
    "unknown_words": MetricProperties("answers", False),
    "repetition": MetricProperties("answers", False),
    "stops": MetricProperties("answers", True),
    "win_rate": MetricProperties("answers", True),
}
"""In the order of the table's rows."""


@dataclass(frozen=True)
class Score:
    dataset: str
    metric: str
    estimate: Estimate
    private: bool = False
    """Whether the dataset's name is private, in which case the score is not added to model cards."""


@dataclass
class ModelResults:
    """One model's scores and generated text. The result cache stores these fields by name."""

    model: str
    scores: list[Score] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    stopped: list[bool] = field(default_factory=list)
    translations: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    """The `results` of each model, with the `settings` and the test data that produced them."""

    profile: Profile
    settings: dict[str, Any]
    results: list[ModelResults]
    prompts: Sequence[str] = ()
    translation_sets: Sequence[TranslationSet] = ()

    def build_rows(self) -> list[list[str]]:
        """Return a header row, then a row per metric and test set, with a column per model."""
        columns = [
            {(score.metric, score.dataset): _format_estimate(score) for score in results.scores}
            for results in self.results
        ]
        keys = dict.fromkeys(key for column in columns for key in column)
        rows = [["Metric", "Data", *(results.model for results in self.results)]]
        for metric, dataset in sorted(keys, key=lambda key: [*METRICS].index(key[0])):
            label = f"{get_metric_name(metric)} {'↑' if METRICS[metric].higher_is_better else '↓'}"
            rows.append([label, dataset, *(column.get((metric, dataset), "") for column in columns)])
        return rows

    def table(self) -> str:
        """Return the scores as a Markdown table."""
        return format_markdown_table(self.build_rows())

    def write_files(self, directory: Path) -> None:
        """Write the scores, the generated text and the HTML page under `directory`."""
        scores = [
            {"model": results.model, "metric": score.metric, "dataset": score.dataset}
            | score.estimate._asdict()
            for results in self.results
            for score in results.scores
        ]
        outputs = [
            {key: getattr(results, key) for key in ("model", "answers", "stopped", "translations")}
            for results in self.results
        ]
        (directory / LOCAL_PREFIX).mkdir()
        for name, text in {
            SCORES_PATH: _dump_json(scores=scores),
            ANSWERS_PATH: _dump_json(prompts=list(self.prompts), models=outputs),
            HTML_REPORT_PATH: self._render_html(),
        }.items():
            (directory / name).write_text(text, encoding="utf-8", newline="\n")

    def _render_html(self) -> str:
        environment = Environment(
            loader=FileSystemLoader(Path(__file__).parent),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
        )
        environment.filters["direction"] = detect_text_direction
        answers = [
            identify_sentences(self.prompts, results.answers, self.profile) for results in self.results
        ]
        return environment.get_template("report.html.jinja").render(
            report=self,
            answers=[[list(_group_into_lines(answer)) for answer in column] for column in answers],
            max_translations=MAX_TRANSLATIONS_SHOWN,
        )


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows`, of which the first is the header, with aligned columns."""
    from tabulate import tabulate  # type: ignore[import-untyped]

    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    return str(tabulate(cells[1:], headers=cells[0], tablefmt="github", disable_numparse=True))


def _dump_json(**content: Any) -> str:
    return json.dumps({"format": FORMAT, **content}, ensure_ascii=False, indent=1) + "\n"


def _format_estimate(score: Score) -> str:
    value, low, high = (format_score(number, score.metric) for number in score.estimate[:3])
    return f"{value} ({low} to {high})"


def _group_into_lines(sentences: Iterable[Sentence]) -> Iterator[list[Sentence]]:
    """Group `sentences` into lines, which each get a text direction. A code block counts as one line."""
    line: list[Sentence] = []
    for sentence in sentences:
        is_code = sentence.text.startswith("```")
        if sentence.text == "\n" or is_code:
            yield from filter(None, [line, [sentence] if is_code else []])
            line = []
        else:
            line.append(sentence)
    yield line


def detect_text_direction(text: str) -> str:
    """Return the direction of the majority of the words of `text`.

    `dir="auto"` uses the first word, which is wrong for Persian that starts with `Python`.
    """
    words = regex.findall(r"(\p{Bidi_Class=L}+)|[\p{Bidi_Class=R}\p{Bidi_Class=AL}]+", text)
    return "rtl" if words and not text.startswith("```") and words.count("") * 2 >= len(words) else "ltr"
