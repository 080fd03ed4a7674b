"""Collects the test sets of a run, and evaluates one model on them."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tiwizi.errors import TiwiziError
from tiwizi.evaluation.metrics.answer_form import AnswerForm
from tiwizi.evaluation.metrics.bits_per_character import BitsPerCharacter
from tiwizi.evaluation.metrics.choice_accuracy import ChoiceAccuracy
from tiwizi.evaluation.metrics.chrf_plus_plus import ChrfPlusPlus
from tiwizi.evaluation.multiple_choice import (
    ENGLISH_QUESTIONS_PATH,
    QuestionSet,
    compute_choice_costs,
    read_question_set,
)
from tiwizi.evaluation.recipe import DataSource, EvalRecipe, parse_endpoint
from tiwizi.evaluation.report import ModelResults, Score
from tiwizi.evaluation.runtime import EndpointRuntime, Runtime, score_reference_answers
from tiwizi.evaluation.testsets import (
    BUILTIN_PROMPTS_NAME,
    ConversationSet,
    Sampler,
    TextSet,
    TranslationSet,
    get_set_name,
    load_builtin_prompts,
    parse_conversation_set,
    read_dataset_revisions,
    read_held_out_table,
    read_prompts,
    read_translation_sets,
    split_by_source,
)
from tiwizi.profiles import Profile
from tiwizi.utils.logging import logger


@dataclass
class Benchmark:
    """The test sets that `recipe` selects for the language of `profile`."""

    recipe: EvalRecipe
    profile: Profile
    text_sets: list[TextSet] = field(default_factory=list)
    conversation_sets: list[ConversationSet] = field(default_factory=list)
    translation_sets: list[TranslationSet] = field(default_factory=list)
    question_sets: list[QuestionSet] = field(default_factory=list)
    prompts: TextSet | None = None
    revisions: dict[str, str] = field(default_factory=dict)

    def get_revision(self, set_name: str) -> str | None:
        """Return the revision of the dataset that the test set `set_name` was read from, if any."""
        prefixes = [prefix for prefix in self.revisions if set_name.startswith((f"{prefix} ", f"{prefix}:"))]
        return self.revisions.get(set_name) or self.revisions.get(max(prefixes, key=len, default=""))

    def evaluate_model(self, model_name: str, runtime: Runtime | EndpointRuntime) -> ModelResults:
        """Run every task that `runtime` supports. `model_name` labels the results and the log messages."""
        results = ModelResults(model_name)
        if isinstance(runtime, Runtime):
            if "bits" in self.recipe.tasks:
                results.scores += self._score_likelihood(model_name, runtime)
            results.scores += self._score_choices(model_name, runtime)
        for translation_set in self.translation_sets:
            logger.info(f"{model_name}: {translation_set.name}")
            translations = _generate_translations(runtime, translation_set)
            results.translations[translation_set.name] = translations
            is_into_language = translation_set.target_language == self.profile.name
            results.scores += _compute_metric(
                ChrfPlusPlus,
                translation_set.name,
                predictions=translations,
                references=[reference for _, reference in translation_set.pairs],
                lang=str(self.profile.directory) if is_into_language and self.recipe.normalize else None,
                seed=self.recipe.seed,
            )
        if self.prompts:
            logger.info(f"{model_name}: answering {self.prompts.name}")
            self._answer_prompts(runtime, self.prompts, results)
        return results

    def _score_choices(self, model_name: str, runtime: Runtime) -> Iterator[Score]:
        for question_set in self.question_sets:
            logger.info(f"{model_name}: {question_set.name}")
            costs = compute_choice_costs(runtime.scorer, question_set)
            _check_finite(model_name, [cost for row in costs for cost in row])
            yield from _compute_metric(
                ChoiceAccuracy,
                question_set.name,
                private=question_set.private,
                predictions=costs,
                references=[question.answer_index for question in question_set.questions],
            )

    def _score_likelihood(self, model_name: str, runtime: Runtime) -> Iterator[Score]:
        # A row that is in both a dataset's sample and its source's sample is scored once.
        texts = list(dict.fromkeys(text for text_set in self.text_sets for text in text_set.texts))
        answers = [answer for conversations in self.conversation_sets for _, answer in conversations.turns]
        if _is_tokenizer_lossy(runtime, texts + answers):
            logger.warning(
                f"{model_name}: the tokenizer is lossy, so its bits per character are invalid and omitted"
            )
            return
        logger.info(f"{model_name}: held-out text")
        bits_by_text = dict(zip(texts, runtime.scorer.compute_text_bits(texts), strict=True))
        _check_finite(model_name, list(bits_by_text.values()))
        for text_set in self.text_sets:
            yield from _compute_metric(
                BitsPerCharacter,
                text_set.name,
                private=text_set.private,
                predictions=[bits_by_text[text] for text in text_set.texts],
                references=text_set.texts,
                seed=self.recipe.seed,
            )
        for conversations in self.conversation_sets:
            estimates = score_reference_answers(runtime, conversations.turns, self.recipe.seed)
            _check_finite(model_name, [estimate.value for estimate in estimates.values()])
            for metric, estimate in estimates.items():
                yield Score(conversations.name, metric, estimate, conversations.private)

    def _answer_prompts(
        self, runtime: Runtime | EndpointRuntime, prompts: TextSet, results: ModelResults
    ) -> None:
        """Add the answers to `prompts`, and their scores, to `results`."""
        references = [
            answer
            for conversations in self.conversation_sets
            if conversations.prompts is prompts
            for _, answer in conversations.turns
        ]
        if isinstance(runtime, Runtime):
            _warn_if_token_limit_is_low(runtime, references)
        answers = runtime.generate_answers(prompts.texts, references)
        results.answers = [answer.text for answer in answers]
        results.stopped = [answer.stopped for answer in answers]
        results.scores += _compute_metric(
            AnswerForm,
            prompts.name,
            private=prompts.private,
            predictions=results.answers,
            prompts=prompts.texts,
            stopped=results.stopped,
            lang=str(self.profile.directory),
            seed=self.recipe.seed,
        )


def load_benchmark(recipe: EvalRecipe, profile: Profile) -> Benchmark:
    """Read and sample the test sets of `recipe`, so that invalid data is reported before any model loads."""
    sample, benchmark = Sampler(recipe.limit, recipe.seed), Benchmark(recipe, profile)
    default_texts = [] if recipe.texts else load_builtin_prompts(profile)
    sources = [TextSet(BUILTIN_PROMPTS_NAME, default_texts)] if default_texts else []
    for name, table, private_sources in map(read_held_out_table, recipe.texts):
        if "messages" in table.columns:
            conversations = parse_conversation_set(name, table, bool(private_sources), profile, sample)
            benchmark.conversation_sets.append(conversations)
        else:
            sources += split_by_source(name, table, private_sources, profile)
    if "bits" in recipe.tasks:
        benchmark.text_sets = [
            TextSet(*sample(source.name, source.texts), source.private) for source in sources
        ]
    if "translation" in recipe.tasks:
        for files in recipe.parallel:
            benchmark.translation_sets += read_translation_sets(
                files, profile, sample, normalize=recipe.normalize
            )
    if "choices" in recipe.tasks:
        locations = [*recipe.choices, DataSource(location=str(ENGLISH_QUESTIONS_PATH))]
        benchmark.question_sets = [
            read_question_set(location, profile, sample, normalize=recipe.normalize) for location in locations
        ]
    if "answers" in recipe.tasks:
        benchmark.prompts = _select_prompts(benchmark, sample)
    choices = recipe.choices if "choices" in recipe.tasks else []
    benchmark.revisions = read_dataset_revisions([*recipe.texts, *choices])
    has_texts = "bits" in recipe.tasks and (benchmark.text_sets or benchmark.conversation_sets)
    if not (has_texts or benchmark.translation_sets or benchmark.question_sets or benchmark.prompts):
        raise TiwiziError(
            f"there is no data for {' or '.join(recipe.tasks)}: give --text, --parallel or --prompts"
        )
    for test_sets in (
        benchmark.text_sets,
        benchmark.conversation_sets,
        benchmark.translation_sets,
        benchmark.question_sets,
    ):
        _check_names_are_distinct([test_set.name for test_set in test_sets])
    return benchmark


def _select_prompts(benchmark: Benchmark, sample: Sampler) -> TextSet | None:
    """Return the recipe's prompts, else those of the first held-out conversations, else the built-in ones."""
    if path := benchmark.recipe.prompts:
        return TextSet(*sample(get_set_name(path), read_prompts(Path(path))))
    # A judge or an endpoint is a third party, so it never receives a private set.
    has_third_party = benchmark.recipe.judge or any(map(parse_endpoint, benchmark.recipe.models))
    for prompts in (conversations.prompts for conversations in benchmark.conversation_sets):
        if prompts.texts and not (prompts.private and has_third_party):
            return prompts
    builtin_prompts = load_builtin_prompts(benchmark.profile)
    return TextSet(*sample(BUILTIN_PROMPTS_NAME, builtin_prompts)) if builtin_prompts else None


def _check_names_are_distinct(names: list[str]) -> None:
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise TiwiziError(f"two test sets are named {duplicates[0]}: rename one, to distinguish their scores")


def _compute_metric(metric_class: Any, dataset: str, private: bool = False, **inputs: Any) -> list[Score]:
    estimates = metric_class(keep_in_memory=True).compute(**inputs)
    return [Score(dataset, name, estimate, private) for name, estimate in estimates.items()]


def _generate_translations(runtime: Runtime | EndpointRuntime, translation_set: TranslationSet) -> list[str]:
    source, target = translation_set.source_language, translation_set.target_language
    texts, references = zip(*translation_set.pairs, strict=True)
    if isinstance(runtime, EndpointRuntime) or runtime.follows_instructions:
        instruction = f"Translate this from {source} into {target}. Reply with the translation only.\n\n"
        answers = runtime.generate_answers([instruction + text for text in texts], references)
    else:
        few_shot_prefix = "".join(
            f"{source}: {text}\n{target}: {translation}\n\n" for text, translation in translation_set.examples
        )
        prompts = [f"{few_shot_prefix}{source}: {text}\n{target}:" for text in texts]
        answers = runtime.complete_lines(prompts, references)
    # Chat models often add a heading, which is not a translation error.
    heading = re.compile(rf"^(?:Translation|{re.escape(target)}):\s*")
    return [heading.sub("", answer.text) for answer in answers]


def _warn_if_token_limit_is_low(runtime: Runtime, references: Sequence[str]) -> None:
    limit = runtime.compute_token_limit(references)
    longer_count = sum(len(runtime.scorer.encode(text)) >= limit for text in references)
    if longer_count > len(references) / 10:
        logger.warning(
            f"{longer_count / len(references):.0%} of the held-out answers exceed the limit of {limit} new "
            "tokens, which lowers the stop rate: increase --max-new-tokens and --context"
        )


def _is_tokenizer_lossy(runtime: Runtime, texts: Sequence[str]) -> bool:
    """Tell whether over 1% of `texts` change in a round trip, as with lowercasing or an unknown token."""
    changed_count = sum(runtime.decode(runtime.scorer.encode(text)).split() != text.split() for text in texts)
    return changed_count > len(texts) / 100


def _check_finite(model_name: str, values: Sequence[float]) -> None:
    if not all(map(math.isfinite, values)):
        raise TiwiziError(
            f"{model_name} returns non-finite logits: try --precision fp32; if they persist, it diverged"
        )
