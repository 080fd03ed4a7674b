"""`tiwizi eval`: evaluates several models on one benchmark, and writes the report and their cards."""

import gc
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from tiwizi import __version__
from tiwizi.details import EvaluationDetails
from tiwizi.errors import TiwiziError, require_extra
from tiwizi.evaluation.answers import estimate_win_rate
from tiwizi.evaluation.multiple_choice import ENGLISH_QUESTIONS_PATH
from tiwizi.evaluation.recipe import EvalRecipe, parse_endpoint
from tiwizi.evaluation.report import METRICS, ModelResults, Report, Score
from tiwizi.evaluation.testsets import BUILTIN_PROMPTS_NAME
from tiwizi.inputs import open_model, read_card_license
from tiwizi.llm import Client, Model
from tiwizi.manifest import CARD_FILENAME, MANIFEST_FILENAME, Input, Manifest, Result, merge_provenance
from tiwizi.profiles import Profile, load_profile
from tiwizi.recipes import make_location_portable
from tiwizi.release import (
    check_replaceable,
    create_release,
    hash_contents,
    is_release,
    read_manifest,
    update_manifest,
)
from tiwizi.utils.confidence_intervals import Estimate
from tiwizi.utils.files import (
    get_cache_directory,
    get_work_directory,
    hash_text,
    list_files,
    write_atomically,
)
from tiwizi.utils.logging import logger

if TYPE_CHECKING:
    from tiwizi.evaluation.runtime import Runtime


@dataclass(frozen=True)
class ResolvedModel:
    """A model, adapter, GGUF file or endpoint at `location`, shown as `name` in the report."""

    name: str
    location: str
    manifest: Manifest | None
    release_directory: Path | None
    """The local release whose card receives the scores."""
    hub_input: Input | None = None
    endpoint: Model | None = None

    @cached_property
    def inputs(self) -> list[Input]:
        """The model's provenance: the model itself, then its own inputs."""
        if self.endpoint:
            return [Input(name=self.name)]
        manifest, directory = self.manifest, self.release_directory
        license_id = manifest.licence if manifest else read_card_license(Path(self.location, CARD_FILENAME))
        revision = hash_contents(directory, manifest) if directory and manifest else ""
        own_input = self.hub_input or Input(name=self.name, revision=revision, licence=license_id)
        return [own_input, *(manifest.inputs if manifest else [])]

    @property
    def is_gguf(self) -> bool:
        return not self.endpoint and self.location.lower().endswith(".gguf") and Path(self.location).is_file()

    def list_model_files(self) -> list[Path]:
        """Return the files of the model and its ancestors, without cards and manifests, which change."""
        from tiwizi.lineage import open_lineage

        if self.is_gguf:
            return [Path(self.location)]
        lineage = open_lineage(self.location)
        return [
            directory / name
            for directory in (*lineage.directories, lineage.base)
            for name in list_files(directory)
            if name not in (CARD_FILENAME, MANIFEST_FILENAME)
        ]

    def load_runtime(self, recipe: EvalRecipe) -> "Runtime":
        if self.is_gguf:
            from tiwizi.evaluation.gguf_runtime import GgufRuntime

            return GgufRuntime(Path(self.location), recipe)
        from tiwizi.evaluation.torch_runtime import TorchRuntime

        return TorchRuntime(self.location, recipe)


def resolve_models(locations: Sequence[str], key_variable: str | None = None) -> list[ResolvedModel]:
    """Return the models at `locations`, with distinct names. A GGUF release gives one model per file.

    The environment variable `key_variable` contains the API key of the endpoints.
    """
    models = []
    for location in dict.fromkeys(locations):
        if endpoint := parse_endpoint(location):
            require_extra("synth", "openai")
            endpoint = endpoint.with_endpoint(endpoint.base_url, key_variable)
            endpoint.get_api_key()  # Reports a missing key before other models are scored.
            models.append(ResolvedModel(endpoint.label, endpoint.label, None, None, endpoint=endpoint))
        else:
            models += _resolve_location(location)
    if any(model.is_gguf for model in models):
        require_extra("gguf", "llama_cpp")
    name_counts = Counter(model.name for model in models)
    return [
        replace(model, name=f"{model.name} ({number})") if name_counts[model.name] > 1 else model
        for number, model in enumerate(models, 1)
    ]


def _resolve_location(location: str) -> list[ResolvedModel]:
    path = Path(location)
    if path.suffix.lower() == ".gguf" and not path.is_dir():
        if not path.is_file():
            raise TiwiziError(f"{path}: no such file")
        manifest = read_manifest(path.parent) if is_release(path.parent) else None
        if manifest is None or path.name not in manifest.files:
            return [ResolvedModel(path.name, location, None, None)]
        return [ResolvedModel(path.name, location, manifest, path.parent)]
    hub_input = None
    if path.is_dir():
        manifest, directory = (read_manifest(path), path) if is_release(path) else (None, None)
    else:
        opened = open_model(location, [MANIFEST_FILENAME, CARD_FILENAME])
        manifest, directory, hub_input = opened.manifest, None, opened.inputs[0]
    if manifest and manifest.kind not in ("model", "adapter", "gguf"):
        raise TiwiziError(f"{location} is a {manifest.kind}, not a model")
    if manifest and manifest.kind == "gguf":
        files = (directory or open_model(location, [MANIFEST_FILENAME, "*.gguf"]).directory).glob("*.gguf")
        return [ResolvedModel(file.name, str(file), manifest, directory, hub_input) for file in sorted(files)]
    return [ResolvedModel(make_location_portable(location), location, manifest, directory, hub_input)]


if TYPE_CHECKING:
    from tiwizi.evaluation.benchmark import Benchmark

HUB_TASK_BY_METRIC = {"chrf++": "translation", "accuracy": "multiple-choice"}
BUILTIN_SET_NAMES = (BUILTIN_PROMPTS_NAME, ENGLISH_QUESTIONS_PATH.name)
"""The model-written test sets that ship with Tiwizi."""
RESULT_CACHE_FORMAT = 2
KEYS_NOT_IN_FINGERPRINT = {"models", "judge", "update_cards"}


def write_evaluation(recipe: EvalRecipe, out: str | Path) -> Manifest:
    """Run `evaluate_models` as a stage, and return the manifest of its release.

    Args:
        recipe: The models, test sets and generation settings.
        out: The release directory to write.
    """
    evaluate_models(recipe, out)
    return read_manifest(Path(out))


def evaluate_models(recipe: EvalRecipe, out: str | Path | None = None) -> Report:
    """Score the models, add the scores to local models' cards, and return the report.

    Args:
        recipe: The models, test sets and generation settings.
        out: The release directory for the scores and the HTML report; by default, none is written.
    """
    out = None if out is None else Path(out)
    models = resolve_models(recipe.models, recipe.endpoint_key_env)
    require_extra("train", "torch", "evaluate", "sacrebleu")
    profile = _resolve_profile(recipe, models)
    _check_judge(recipe, models)
    if out:
        check_replaceable(out, "evaluation")
    from tiwizi.evaluation.benchmark import load_benchmark

    benchmark = load_benchmark(recipe, profile)
    if recipe.judge and not benchmark.prompts:
        raise TiwiziError(f"{profile.name} has no prompts whose answers could be judged: give --prompts")
    if any(model.endpoint for model in models) and not (benchmark.prompts or benchmark.translation_sets):
        raise TiwiziError("an endpoint returns no logits, so it needs the task 'answers' or 'translation'")
    prompts = benchmark.prompts.texts if benchmark.prompts else []
    report = Report(profile, recipe.dump_portable(), [], prompts, benchmark.translation_sets)
    work_directory = get_work_directory(out) if out else None
    # The report is saved after each model, so that a later failure loses no scores.
    for model in models:
        report.results.append(_evaluate_with_cache(model, benchmark, work_directory))
        gc.collect()  # Frees this model before the next one is loaded.
        _save_report(report, models, benchmark, out, complete=model is models[-1] and not recipe.judge)
    if recipe.judge:
        _add_win_rates(benchmark, report.results, work_directory or get_cache_directory("judge"))
        _save_report(report, models, benchmark, out, complete=True)
    return report


def _resolve_profile(recipe: EvalRecipe, models: Sequence[ResolvedModel]) -> Profile:
    languages = {model.manifest.language for model in models if model.manifest and model.manifest.language}
    if not recipe.lang and len(languages) != 1:
        raise TiwiziError("the models' manifests do not name exactly one language: give --lang")
    return load_profile(recipe.lang or languages.pop())


def _check_judge(recipe: EvalRecipe, models: Sequence[ResolvedModel]) -> None:
    if recipe.judge is None:
        return
    if len(models) < 2 or "answers" not in recipe.tasks:
        raise TiwiziError("--judge needs at least two models and the task 'answers'")
    require_extra("synth", "openai")
    recipe.judge.get_api_key()  # Reports a missing key before hours of generation.


def _evaluate_with_cache(
    model: ResolvedModel, benchmark: "Benchmark", work_directory: Path | None
) -> ModelResults:
    """Evaluate `model`, unless `work_directory` has its results for the same files, data and settings."""
    if model.endpoint:
        from tiwizi.evaluation.runtime import EndpointRuntime

        with TemporaryDirectory() as temporary_directory:
            directory = (work_directory or Path(temporary_directory)) / hash_text(
                model.endpoint.deployment_id
            )
            runtime = EndpointRuntime(model.endpoint, benchmark.recipe, directory)
            results = benchmark.evaluate_model(model.name, runtime)
        runtime.clear_cache()
        return results
    if work_directory is None:
        return benchmark.evaluate_model(model.name, model.load_runtime(benchmark.recipe))
    path = work_directory / "sheets" / f"{_compute_fingerprint(model, benchmark)}.json"
    with suppress(FileNotFoundError, ValueError):
        cached = json.loads(path.read_bytes())
        scores = [Score(**score | {"estimate": Estimate(*score["estimate"])}) for score in cached["scores"]]
        logger.info(f"{model.name}: using cached results for the same files, data and settings")
        return ModelResults(**cached | {"model": model.name, "scores": scores})
    results = _evaluate_with_cache(model, benchmark, None)
    path.parent.mkdir(exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(asdict(results)), encoding="utf-8")
    return results


def _compute_fingerprint(model: ResolvedModel, benchmark: "Benchmark") -> str:
    """Hash everything that determines the results. Files are identified by size and mtime, for speed."""
    profile_directory = benchmark.profile.directory
    files = [*model.list_model_files(), *(profile_directory / name for name in list_files(profile_directory))]
    file_states = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    test_sets = (
        benchmark.text_sets,
        benchmark.conversation_sets,
        benchmark.translation_sets,
        benchmark.question_sets,
        benchmark.prompts,
    )
    settings = benchmark.recipe.model_dump_json(exclude=KEYS_NOT_IN_FINGERPRINT)
    return hash_text(repr([RESULT_CACHE_FORMAT, __version__, file_states, test_sets, settings]))


def _add_win_rates(
    benchmark: "Benchmark", all_results: Sequence[ModelResults], cache_directory: Path
) -> None:
    """Add to each of `all_results` after the first its win rate against the first."""
    judge, prompts, (baseline, *candidates) = benchmark.recipe.judge, benchmark.prompts, all_results
    assert judge and prompts
    dataset = f"{prompts.name}, against {baseline.model}, judged by {judge.label}"
    with Client(cache_directory, [judge]) as client:
        for results in candidates:
            win_rate = estimate_win_rate(
                client, judge, benchmark.profile.name, prompts.texts, results.answers, baseline.answers
            )
            if win_rate is None:
                raise TiwiziError(f"{judge.name} returned no valid verdict")
            results.scores.append(Score(dataset, "win_rate", win_rate))


def _build_manifest(report: Report, models: Sequence[ResolvedModel], complete: bool) -> Manifest:
    inputs = merge_provenance(*(model.inputs for model in models))
    scores = [score for results in report.results for score in results.scores]
    # The card describes what was scored: a requested task with no data does not run.
    scored_tasks = {METRICS[score.metric].task for score in scores}
    set_names = {score.dataset.partition(" (")[0] for score in scores}
    if any(score.private for score in scores):
        inputs.append(Input(name="private test text", private=True))
    return Manifest(
        kind="evaluation",
        title=f"{report.profile.name} evaluation",
        language=report.profile.code,
        recipe=report.settings
        | {"tasks": [task for task in report.settings["tasks"] if task in scored_tasks]},
        inputs=inputs,
        details=EvaluationDetails(
            table=report.build_rows(),
            has_generations=any(results.answers or results.translations for results in report.results),
            builtin_sets=[name for name in BUILTIN_SET_NAMES if name in set_names],
        ),
        complete=complete,
    )


def _save_report(
    report: Report, models: Sequence[ResolvedModel], benchmark: "Benchmark", out: Path | None, complete: bool
) -> None:
    """Write `report` as the release `out`, if given, and update the cards of the evaluated `models`."""
    if out:
        with create_release(out) as writer:
            report.write_files(writer.directory)
            writer.finish(_build_manifest(report, models, complete))
    for model, results in zip(models, report.results, strict=False):
        if benchmark.recipe.update_cards and model.release_directory:
            dataset_suffix = f", {Path(model.location).name}" if model.is_gguf else ""
            try:
                _add_scores_to_card(model.release_directory, results.scores, benchmark, dataset_suffix)
            except OSError as error:  # Kaggle mounts models read-only.
                logger.warning(f"the card of {model.name} was not updated: {error.strerror}")


def _add_scores_to_card(
    release_directory: Path, scores: Sequence[Score], benchmark: "Benchmark", dataset_suffix: str
) -> None:
    """Add the public `scores` to a release. Each replaces an earlier result for its dataset and metric."""
    manifest = read_manifest(release_directory)
    new_results = [
        Result(
            task=HUB_TASK_BY_METRIC.get(score.metric, "text-generation"),
            dataset=score.dataset + dataset_suffix,
            metric=score.metric,
            value=score.estimate.value,
            low=score.estimate.low,
            high=score.estimate.high,
            revision=benchmark.get_revision(score.dataset),
        )
        for score in scores
        if not score.private
    ]
    merged = {(result.dataset, result.metric): result for result in [*manifest.results, *new_results]}
    if (results := list(merged.values())) != manifest.results:
        update_manifest(release_directory, manifest.model_copy(update={"results": results}))
