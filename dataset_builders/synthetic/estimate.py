"""Estimates the calls, tokens and cost of a run, without a request or an API key."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from pydantic import BaseModel

from tiwizi.dataset_builders.synthetic.curate import load_sources
from tiwizi.dataset_builders.synthetic.filters import Assessment, open_client
from tiwizi.dataset_builders.synthetic.generation import GenerationLoop, answer_questions
from tiwizi.dataset_builders.synthetic.prompts import Prompts, load_prompts
from tiwizi.dataset_builders.synthetic.recipes import CurateRecipe, FilterRecipe, SynthRecipe
from tiwizi.dataset_builders.synthetic.rows import Row, select_kept
from tiwizi.dataset_builders.synthetic.sampling_plan import RequestBuilder, Slot
from tiwizi.dataset_builders.synthetic.synth import create_filters, is_generation_complete
from tiwizi.llm import Model
from tiwizi.llm.messages import build_strict_schema
from tiwizi.profiles import Profile, load_profile

ASSUMED_YIELD = 0.8
# Token counts are calibrated on Qwen's tokenizer.
ENGLISH_TOKENS_PER_WORD = 1.45
MAX_BYTES_PER_TOKEN = 4.0
"""A lower bound on the tokens of code, and of scripts that are written without spaces."""
TOKENS_PER_WORD_PER_LETTER_BYTE = 3.2
"""For a language without `tokens_per_word`. It errs high: Maltese takes 3.2, Sorani 4.8, Tifinagh 6.2."""
CHAT_TEMPLATE_TOKENS = 15
JSON_TOKENS_PER_TURN = 20
SCORE_TOKENS = 85
INSTRUCTION_WORDS, INPUT_WORDS, CHAT_TURNS = 40, 150, 3
MAX_SAMPLED_SLOTS = 5000
MIN_BILLED_CALLS = 10


@dataclass(frozen=True)
class Estimate:
    """The remaining calls to one model. `cost` is in US dollars, or None without a price."""

    model: str
    calls: int
    tokens_in: int
    tokens_out: int
    cost: float | None


class _UsageEstimator:
    def __init__(self, recipe: FilterRecipe, profile: Profile, prompts: Prompts) -> None:
        self._recipe, self._judge, self._prompts = recipe, recipe.served_judge, prompts
        bytes_per_letter = mean(len(letter.encode()) for letter in profile.letters)
        self._tokens_per_word = prompts.tokens_per_word or TOKENS_PER_WORD_PER_LETTER_BYTE * bytes_per_letter
        self._judge_prompt_tokens = self._estimate_prompt_tokens(prompts.render(prompts.judge), Assessment)
        self._answer_prompt_tokens = self._estimate_prompt_tokens(prompts.render(prompts.answerer), None)
        self._totals = defaultdict[str, np.ndarray](lambda: np.zeros(3))

    def add_generation(self, builder: RequestBuilder, slot: Slot, call_count: float) -> None:
        """Add the calls of `call_count` rows like that of `slot`, including the judge's."""
        request, task = builder.build_requests(slot)[slot.generator_index], builder.plan.tasks[slot.task]
        assert request.shape
        turn_count = CHAT_TURNS if task.turns else 1
        prompt_tokens = self._estimate_prompt_tokens(f"{request.system} {request.user}", request.shape)
        passage_tokens = self._estimate_text_tokens(slot.passage.text) if slot.passage else 0
        question_tokens = self._tokens_per_word * (INSTRUCTION_WORDS + INPUT_WORDS * task.input)
        answer_tokens = self._tokens_per_word * self._prompts.lengths[slot.length]
        follow_up_tokens = self._tokens_per_word * INSTRUCTION_WORDS
        context_tokens = question_tokens + (answer_tokens + follow_up_tokens) * (turn_count - 1)
        if builder.is_evolved(slot):
            self._add(request.model, prompt_tokens, question_tokens + JSON_TOKENS_PER_TURN, call_count)
            prompt_tokens += question_tokens
        draft_tokens = context_tokens + answer_tokens if builder.writes_answers(task) else question_tokens
        self._add(request.model, prompt_tokens, draft_tokens + JSON_TOKENS_PER_TURN * turn_count, call_count)
        context_tokens += passage_tokens * (1 + (task.passage == "supplied"))
        if builder.recipe.answer_models and task.passage != "answer":
            mean_context = (question_tokens + passage_tokens + context_tokens) / 2
            self._add_answers(builder.recipe, mean_context, answer_tokens, call_count * turn_count)
            self._add(
                request.model, prompt_tokens + mean_context, follow_up_tokens, call_count * (turn_count - 1)
            )
        self._add_judging(builder.recipe, context_tokens, answer_tokens, turn_count, call_count)

    def add_question(self, recipe: SynthRecipe, question: Row, call_count: float) -> None:
        """Add the calls of `call_count` attempts at `question`, for an answer of the mean planned length."""
        context_tokens = self._estimate_text_tokens(" ".join(question.with_last_answer("").texts))
        answer_tokens = self._tokens_per_word * mean(self._prompts.lengths.values())
        self._add_answers(recipe, context_tokens, answer_tokens, call_count)
        self._add_judging(recipe, context_tokens, answer_tokens, len(question.turns), call_count)

    def add_unjudged_rows(self, rows: list[Row]) -> None:
        for row in rows:
            tokens = self._estimate_text_tokens(f"{row.system} {row.prompt} {row.answer} {row.passage}")
            self._add_judge_calls(tokens, len(row.turns), 1)

    def _add_answers(
        self, recipe: SynthRecipe, context_tokens: float, answer_tokens: float, call_count: float
    ) -> None:
        for model in recipe.answerers:
            tokens_in = self._answer_prompt_tokens + context_tokens
            self._add(model, tokens_in, answer_tokens, call_count / len(recipe.answerers))

    def _add_judging(
        self,
        recipe: SynthRecipe,
        context_tokens: float,
        answer_tokens: float,
        turn_count: int,
        call_count: float,
    ) -> None:
        """Add the score of each answer and, for a preference pair, the other answers and both comparisons."""
        self._add_judge_calls(context_tokens + answer_tokens, turn_count, call_count * recipe.answers)
        if recipe.answers > 1:
            self._add_answers(recipe, context_tokens, answer_tokens, call_count * (recipe.answers - 1))
            self._add_judge_calls(context_tokens + 2 * answer_tokens, turn_count, 2 * call_count)

    def _estimate_text_tokens(self, text: str) -> float:
        return max(len(text.split()) * self._tokens_per_word, len(text.encode()) / MAX_BYTES_PER_TOKEN)

    def get_estimates(self, usage: Mapping[str, Mapping[str, Any]]) -> list[Estimate]:
        """A model's billed `usage`, which includes its reasoning tokens, replaces the token estimate."""
        estimates = []
        for name, model in {model.name: model for model in self._recipe.called_models}.items():
            calls, tokens_in, tokens_out = map(round, self._totals[name].tolist())
            if (billed := usage.get(model.label)) and billed["calls"] >= MIN_BILLED_CALLS:
                tokens_in, tokens_out = (
                    round(billed[key] * calls / billed["calls"]) for key in ("tokens_in", "tokens_out")
                )
            estimates.append(
                Estimate(name, calls, tokens_in, tokens_out, model.compute_cost(tokens_in, tokens_out))
            )
        return estimates

    def _estimate_prompt_tokens(self, text: str, schema: type[BaseModel] | None) -> float:
        """Prompts are in English, with some words in the language. OpenAI bills the `schema` as input."""
        words = text.split()
        ascii_count = sum(map(str.isascii, words))
        tokens = ascii_count * ENGLISH_TOKENS_PER_WORD + (len(words) - ascii_count) * self._tokens_per_word
        properties = build_strict_schema(schema)["properties"] if schema else {}
        schema_bytes = len(json.dumps(properties, separators=(",", ":")))
        return tokens + schema_bytes / MAX_BYTES_PER_TOKEN + CHAT_TEMPLATE_TOKENS

    def _add_judge_calls(self, text_tokens: float, turn_count: int, call_count: float) -> None:
        if self._judge:
            # The judge reads each turn as two JSON messages.
            tokens_in = self._judge_prompt_tokens + text_tokens + 2 * JSON_TOKENS_PER_TURN * turn_count
            self._add(self._judge, tokens_in, SCORE_TOKENS, call_count)

    def _add(self, model: Model, tokens_in: float, tokens_out: float, call_count: float) -> None:
        self._totals[model.name] += np.array([1, tokens_in, tokens_out]) * call_count


def estimate_synth(recipe: SynthRecipe, out: str | Path) -> list[Estimate]:
    """Estimate the calls that `synth(recipe, out)` would make, given the replies cached for `out`."""
    out, builder = Path(out), RequestBuilder(recipe)
    estimator = _UsageEstimator(recipe, builder.profile, builder.prompts)
    with open_client(recipe, out, cache_only=True) as client:
        if recipe.export or is_generation_complete(builder, out):
            return estimator.get_estimates({})
        cached, questions = list[Row](), select_kept(builder.questions)
        if client.tracker.call_count:
            filters = create_filters(builder, client, out)
            cached = (
                answer_questions(questions, builder, filters, client)
                if questions
                else GenerationLoop(recipe, builder, filters, client, out).run()
            )
        shortfall = (len(questions) or recipe.rows) - len(select_kept(cached))
        estimator.add_unjudged_rows(unjudged := [row for row in cached if row.awaits_judge][:shortfall])
        sample = range(min(len(questions) or recipe.rows, MAX_SAMPLED_SLOTS))
        call_count = (shortfall - len(unjudged)) / ASSUMED_YIELD / len(sample)
        for index in sample:
            if questions:
                estimator.add_question(recipe, questions[index], call_count)
            else:
                estimator.add_generation(builder, builder.plan.get_slot(index), call_count)
    return estimator.get_estimates(client.get_usage())


def estimate_curate(recipe: CurateRecipe) -> list[Estimate]:
    """Estimate the judge's calls for `recipe`, assuming that every row reaches it and none is cached."""
    profile = load_profile(recipe.lang)
    estimator = _UsageEstimator(recipe, profile, load_prompts(profile, recipe.prompts))
    rows = select_kept(load_sources(recipe)[0])
    estimator.add_unjudged_rows([row for row in rows if recipe.judge and row.judge != recipe.judge.label])
    return estimator.get_estimates({})
