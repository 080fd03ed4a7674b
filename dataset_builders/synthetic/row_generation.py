"""The calls that make one row: its draft, its evolution, its answers and the selection of a preference pair.

Each call after the draft is cached under the draft's key and its step, so changed prompts do not repeat it.
"""

import json
import random
from collections.abc import Sequence
from dataclasses import replace

import regex
from pydantic import BaseModel

from tiwizi.dataset_builders.synthetic.filters import Judge
from tiwizi.dataset_builders.synthetic.history import Attempt
from tiwizi.dataset_builders.synthetic.prompts import Task
from tiwizi.dataset_builders.synthetic.rows import Row, redact_rows
from tiwizi.dataset_builders.synthetic.sampling_plan import TEMPERATURE, RequestBuilder, get_draft_schema
from tiwizi.licenses import combine_licenses, may_publish
from tiwizi.llm import Model, Reply, Request, quote_as_json
from tiwizi.llm.messages import Steps
from tiwizi.llm.model import strip_directories
from tiwizi.manifest import Input

ANSWER_TEMPERATURE = 0.7
MAX_SIMULATED_FOLLOW_UPS = 2
_REJECTION_BY_STATUS = {"malformed": "malformed reply", "truncated": "truncated", "refused": "refusal"}
_CODE_FENCE = regex.compile(r"\A\s*```\w*|```\s*\Z")


# The response schema. Its field names are in cache keys.
class NextTurn(BaseModel):
    instruction: str


def _reject_reply(row: Row, reply: Reply) -> Row:
    return row.reject(_REJECTION_BY_STATUS.get(reply.status, "call failed"), reply=reply.text)


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(_CODE_FENCE.sub("", text)), dict | list)
    except (ValueError, RecursionError):
        return False


def apply_terms(row: Row, license_id: str, sources: Sequence[Input]) -> None:
    """Give the generated `row` the strictest of `license_id` and the terms of `sources`, its material."""
    row.is_synthetic, row.material = True, list(sources)
    row.licence = combine_licenses([license_id, *(source.licence for source in sources)])
    row.publishable = may_publish(row.licence) and all(source.publishable for source in sources)
    row.input_source = max(sources, key=lambda source: source.private, default=None)


class RowGenerator:
    """Makes rows with the models and prompts of `builder`. `judge` selects the preference pairs."""

    def __init__(self, builder: RequestBuilder, judge: Judge | None) -> None:
        self._builder, self._recipe, self._prompts, self._judge = (
            builder,
            builder.recipe,
            builder.prompts,
            judge,
        )
        self._generators = {model.name: model for model in builder.generators}
        self._answerers = builder.recipe.answerers

    def generate(self, attempt: Attempt, draft: Request | Reply) -> Steps[Row]:
        """Return the row of `attempt`, from its first request or that request's cached reply."""
        row, task = self._create_row(attempt), attempt.get_task()
        reply = draft if isinstance(draft, Reply) else (yield [draft])[0]
        parsed = reply.parse_response(attempt.schema)
        if parsed and not parsed.model_dump()["instruction"].strip():
            # Some briefs ask for an empty reply if the passage does not suit the task.
            return row.reject("unsuitable passage" if row.passage else "empty")
        if parsed and attempt.is_evolved:
            request = self.build_evolution(attempt, parsed.model_dump(), row.passage)
            [reply] = yield [request]
            parsed = reply.parse_response(request.shape or BaseModel)
        if parsed is None:
            return _reject_reply(row, reply)
        fields = parsed.model_dump()
        row.system, row.instruction = fields.get("system", ""), fields["instruction"]
        row.input = (
            fields["input"] if task.passage is None else row.passage if task.passage == "supplied" else ""
        )
        if task.passage == "supplied":  # A model may copy the passage although it is attached.
            row.instruction = row.instruction.replace(row.passage, "")
        row.output = row.passage if task.passage == "answer" else fields.get("output", "")
        row.follow_ups = [(turn["instruction"], turn["output"]) for turn in fields.get("follow_ups", ())]
        for is_missing, reason in (
            (not row.instruction.strip(), "empty"),
            (task.input and not row.input.strip(), "no supplied text"),
            (task.system and not row.system.strip(), "no system prompt"),
            (task.turns and attempt.writes_answers and not row.follow_ups, "no later turn"),
        ):
            if is_missing:
                return row.reject(reason)
        model_index = (attempt.row_index or 0) + attempt.attempt_index
        if not attempt.writes_answers and task.passage != "answer":
            row = yield from self._simulate_conversation(row, attempt, model_index)
        if not row.rejection:
            row = yield from self._add_preference(row, attempt.key, model_index, task, attempt.word_count)
        is_invalid = task.structured and not row.rejection and not _is_json(row.output)
        return row.reject("invalid JSON") if is_invalid else row

    def answer_question(self, question: Row, question_index: int, attempt_index: int) -> Steps[Row]:
        """Return a copy of `question`, a row of the user's, with a generated last answer."""
        last_turn = len(question.turns) - 1
        row = replace(
            question.with_last_answer(""),
            masked_turns=question.masked_turns - {last_turn},
            reasoning={index: text for index, text in question.reasoning.items() if 0 <= index < last_turn},
            redactions=question.redactions.copy(),
            sort_key=(question_index,),
            # The user's prompt may call for a refusal, and be in any language or spelling.
            skipped_checks=frozenset({"refusal", "strict_language"}),
        )
        apply_terms(row, self._recipe.licence, list(filter(None, [question.input_source])))
        # The model depends on the prompt and not on its position, so that the list can be edited.
        key, model_index = f"{row.id} {attempt_index}", int(row.id, 16) + attempt_index
        model = self._select_answerer(model_index)
        row.labels = question.labels | {"generator": model.label}
        [reply] = yield [self.build_answer_request(row, model, f"{key} answer")]
        if reply.status != "ok":
            return _reject_reply(row, reply)
        return (yield from self._add_preference(row.with_last_answer(reply.text), key, model_index))

    def _create_row(self, attempt: Attempt) -> Row:
        generator = strip_directories(attempt.model)
        row = Row(
            labels=attempt.labels | {"generator": generator},
            source=generator,
            origin="earlier run",
            skipped_checks=frozenset(attempt.get_task().skip_checks),
            answer_language=attempt.get_task().answer_language,
        )
        if attempt.row_index is not None:
            row.origin = f"row {attempt.row_index + 1}, try {attempt.attempt_index + 1}"
            row.sort_key = (attempt.attempt_index, attempt.row_index)
        sources = list(map(Input.model_validate, attempt.example_sources))
        if attempt.passage_id:
            passage = self._builder.passages[attempt.passage_id]
            row.passage, row.split, row.attribution = passage.text, passage.split, passage.attribution
            row.source = passage.source.name
            sources.insert(0, passage.source)
        apply_terms(row, self._recipe.licence, sources)
        return row

    def build_evolution(self, attempt: Attempt, draft: dict[str, str], passage: str) -> Request:
        """Return the request that makes `draft` harder and, if the generator writes answers, answers it."""
        prompts, task = self._prompts, attempt.get_task()
        user = prompts.render(
            prompts.evolve,
            draft=quote_as_json(draft),
            method=random.Random(attempt.key).choice(prompts.evolutions),
            **self._builder.render_reply_format(task, attempt.word_count, has_answer=attempt.writes_answers),
        )
        schema = get_draft_schema(
            has_system=task.system, has_answer=attempt.writes_answers, has_turns=task.turns
        )
        return self._build_generator_request(attempt, user, schema, "evolution", passage)

    def _build_generator_request(
        self, attempt: Attempt, user: str, schema: type[BaseModel], step: str, passage: str
    ) -> Request:
        system = "\n".join(
            filter(None, (self._prompts.render(self._prompts.writer), self._render_passage(passage)))
        )
        model, cache_id = self._generators[attempt.model], f"{attempt.key} {step}"
        return Request(model, system, user, schema, TEMPERATURE, high_priority=True, cache_id=cache_id)

    def _render_passage(self, passage: str) -> str:
        return passage and self._prompts.render(self._prompts.answer_passage, passage=quote_as_json(passage))

    def _select_answerer(self, index: int) -> Model:
        return self._answerers[index % len(self._answerers)]

    def build_answer_request(
        self, row: Row, model: Model, cache_id: str, task: Task | None = None, word_count: int = 0
    ) -> Request:
        """Return the request for the last answer of `row`, as a plain conversation."""
        prompts, (*history, (question, _)) = self._prompts, row.turns
        instructions = [
            prompts.render(prompts.answerer),
            prompts.render(task.answer) if task else "",
            prompts.render(prompts.length, words=word_count) if word_count else "",
            self._render_passage(row.passage) if row.passage != row.input else "",
        ]
        system = "\n\n".join(filter(None, ("\n".join(filter(None, instructions)), row.system)))
        return Request(
            model,
            system,
            question,
            None,
            ANSWER_TEMPERATURE,
            high_priority=True,
            history=tuple(history),
            cache_id=cache_id,
        )

    def _simulate_conversation(self, row: Row, attempt: Attempt, model_index: int) -> Steps[Row]:
        """Alternate between an answer model and the generator, which writes the user's later turns."""
        named = (model for model in self._answerers if model.name == attempt.answer_model)
        model, task = next(named, self._select_answerer(model_index)), attempt.get_task()
        row.labels["answer_model"] = model.label
        follow_up_count = random.Random(attempt.key).randint(1, MAX_SIMULATED_FOLLOW_UPS) if task.turns else 0
        for turn in range(1 + follow_up_count):
            if turn:
                user = self._prompts.render(
                    self._prompts.next_turn,
                    conversation=quote_as_json(row.messages),
                    task=self._prompts.render(task.brief),
                )
                [reply] = yield [
                    self._build_generator_request(attempt, user, NextTurn, f"{model.name} turn {turn}", "")
                ]
                if (next_turn := reply.parse_response(NextTurn)) is None:
                    return _reject_reply(row, reply)
                row.follow_ups = [*row.follow_ups, (next_turn.instruction, "")]
            cache_id = f"{attempt.key} answer {turn}"
            [reply] = yield [self.build_answer_request(row, model, cache_id, task, attempt.word_count)]
            if reply.status != "ok":
                return _reject_reply(row, reply)
            row = row.with_last_answer(reply.text)
        return row

    def _add_preference(
        self, row: Row, key: str, model_index: int, task: Task | None = None, word_count: int = 0
    ) -> Steps[Row]:
        """Sample other last answers for `row`, if the recipe asks for them, and return the judge's pair."""
        if self._recipe.answers == 1 or self._judge is None:
            return row
        models = [self._select_answerer(model_index + offset) for offset in range(1, self._recipe.answers)]
        prompt_id = row.with_last_answer("").id
        replies = yield [
            self.build_answer_request(row, model, f"{key} {prompt_id} sample {index}", task, word_count)
            for index, model in enumerate(models)
        ]
        candidates = {row.turns[-1][1].strip(): row}
        for model, reply in zip(models, replies, strict=True):
            if reply.status == "ok" and reply.text:
                labels = row.labels | {"answer_model": model.label}
                candidate = replace(
                    row.with_last_answer(reply.text), labels=labels, redactions=row.redactions.copy()
                )
                candidates.setdefault(reply.text, candidate)
        if len(candidates) < 2:
            return row.reject("no distinct rejected answer")
        redact_rows(list(candidates.values()))  # Before the judge receives them.
        return (yield from self._judge.select_pair(list(candidates.values())))
