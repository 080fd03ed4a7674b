"""The sampling plan: the topic and style of each row, and the request that drafts it.

A row's cell (task, domain, register, length, difficulty and style) does not depend on the row count, so a
dataset can grow.
"""

import json
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from heapq import merge
from itertools import count, islice, repeat
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, create_model

from tiwizi.dataset_builders.synthetic.loading import load_source
from tiwizi.dataset_builders.synthetic.passages import Passage, extract_passages, open_corpus
from tiwizi.dataset_builders.synthetic.prompts import Option, Prompts, Task, load_prompts
from tiwizi.dataset_builders.synthetic.recipes import SynthRecipe
from tiwizi.dataset_builders.synthetic.rows import Row, select_kept
from tiwizi.dataset_builders.synthetic.topics import Domain, find_builtin_tree, read_domains
from tiwizi.errors import TiwiziError, suggest_choice
from tiwizi.llm import Request, quote_as_json
from tiwizi.manifest import Input
from tiwizi.profiles import load_profile

ATTEMPTS_PER_CELL = 3
"""Then the row moves to another cell, so that a cell which no model can fill does not block the run."""
TEMPERATURE = 0.9
TASK_PERIOD, STYLE_PERIOD = 1000, 20
"""The number of rows over which the weights are met."""
EVOLVED_DIFFICULTY = "hard"
EXAMPLES_PER_REQUEST = 3
MAX_EXAMPLE_CHARACTERS = 3000


def _serialize_answer(value: Any) -> Any:
    """Without an enforced schema, a model may nest the JSON that its task asks for."""
    return json.dumps(value, ensure_ascii=False, indent=2) if value and isinstance(value, dict) else value


OptionalText = Annotated[str, BeforeValidator(lambda text: text or "")]
AnswerText = Annotated[str, BeforeValidator(_serialize_answer)]


# Response schemas. Names, fields and docstrings are sent to the model; field names are in cache keys.
class Example(BaseModel):
    instruction: str
    input: OptionalText = ""
    output: AnswerText


class Turn(BaseModel):
    instruction: str
    output: str


class Conversation(Example):
    follow_ups: list[Turn] = []


@cache
def get_draft_schema(*, has_system: bool, has_answer: bool, has_turns: bool) -> type[BaseModel]:
    """Return `Example` or `Conversation`, with a leading `system` field or without the answers."""
    fields: dict[str, Any] = {"system": (OptionalText, "")} if has_system else {}
    for name, field in (Conversation if has_turns else Example).model_fields.items():
        if has_answer or name in ("instruction", "input"):
            fields[name] = (field.annotation, field)
    return create_model("Example", **fields)


@dataclass(frozen=True)
class Slot:
    """The parameters of one attempt at one row. A grounded row has a passage, and no domain."""

    row_index: int
    attempt_index: int
    task: str
    register: str
    length: str
    difficulty: str
    style: str
    generator_index: int
    domain: str = ""
    subtopic: str = ""
    persona: str = ""
    passage: Passage | None = None

    @property
    def labels(self) -> dict[str, str]:
        names = ("domain", "subtopic", "task", "register", "length", "difficulty", "style")
        return {name: getattr(self, name) for name in names if getattr(self, name)}


def interleave_by_weight(weights: Mapping[str, float], length: int) -> list[str]:
    """Return `length` names so that every prefix has each about in proportion to its weight."""
    if not any(weights.values()):
        raise TiwiziError(f"at least one of {', '.join(weights)} must have a weight > 0")
    streams = [
        zip(count((index + 0.5) / len(weights) / weight, 1 / weight), repeat(name))
        for index, (name, weight) in enumerate(weights.items())
        if weight
    ]
    return [name for _, name in islice(merge(*streams), length)]


@lru_cache(maxsize=512)
def _get_permutation(seed: str, size: int) -> list[int]:
    return random.Random(seed).sample(range(size), size)


def select_tasks(recipe: SynthRecipe, prompts: Prompts) -> dict[str, Task]:
    """Return the tasks that `recipe` selects, with its weights."""
    tasks = prompts.passage_tasks if recipe.corpus else prompts.tasks
    for name in {*recipe.tasks, *recipe.task_weights} - tasks.keys():
        raise TiwiziError(f"unknown task '{name}'; {suggest_choice(name, tasks)}")
    return {
        name: task.model_copy(update={"weight": recipe.task_weights.get(name, task.weight)})
        for name, task in tasks.items()
        if name in recipe.tasks or not recipe.tasks
    }


class SamplingPlan:
    """Assigns rows to the tasks of `recipe` by weight, and evenly to `passages` or else to `domains`."""

    def __init__(
        self,
        recipe: SynthRecipe,
        prompts: Prompts,
        domains: Mapping[str, Domain],
        passages: Sequence[Passage] = (),
    ) -> None:
        self._recipe, self._prompts, self._domains, self._passages = recipe, prompts, domains, passages
        self.tasks = select_tasks(recipe, prompts)
        self._domains_by_task, weights = {}, {}
        for name, task in self.tasks.items():
            fitting = [key for key, domain in domains.items() if name in domain.tasks or not task.specialized]
            self._domains_by_task[name] = fitting or list(domains)
            # A task that no domain lists is planned only if the recipe names it.
            is_planned = fitting or passages or name in (*recipe.tasks, *recipe.task_weights)
            weights[name] = task.weight if is_planned else 0
        self.unlisted_tasks = [name for name, task in self.tasks.items() if task.weight and not weights[name]]
        """The specialized tasks that are not planned, because no domain lists them."""
        # Keep the fraction of multi-turn rows when single-turn tasks have no domain.
        for turns in (False, True):
            group = [name for name, task in self.tasks.items() if task.turns == turns]
            scale = sum(self.tasks[name].weight for name in group) / (
                sum(map(weights.__getitem__, group)) or 1
            )
            weights |= {name: weights[name] * scale for name in group}
        self._schedule, self._stream_sizes = list[tuple[str, str, int]](), Counter[str]()
        for name in interleave_by_weight(weights, TASK_PERIOD):
            # The tasks that fit every domain share one rotation of the domains.
            stream = "" if len(self._domains_by_task[name]) == len(domains) else name
            self._schedule.append((name, stream, self._stream_sizes[stream]))
            self._stream_sizes[stream] += 1
        self._difficulties = self._expand_options(prompts.difficulties)
        self._styles = self._expand_options(prompts.styles)

    @staticmethod
    def _expand_options(options: Mapping[str, Option]) -> list[str]:
        return interleave_by_weight({name: option.weight for name, option in options.items()}, STYLE_PERIOD)

    def get_slot(self, row_index: int, attempt_index: int = 0) -> Slot:
        # The strings that seed each choice determine the prompts, and so the cache keys.
        cell, seed, prompts = row_index, self._recipe.seed, self._prompts
        if move_count := attempt_index // ATTEMPTS_PER_CELL:
            cell = random.Random(f"{seed} {row_index} {move_count}").getrandbits(32)
        period, offset = divmod(cell, TASK_PERIOD)
        name, stream, step = self._schedule[offset]
        style = self._choose("style", cell, self._styles)
        if self._passages or name in prompts.styles[style].excludes:
            style = next(iter(prompts.styles))
        excluded = {
            *prompts.styles[style].excludes,
            *([] if self.tasks[name].evolve else [EVOLVED_DIFFICULTY]),
        }

        def choose_compatible(stream: str, values: list[str]) -> str:
            return self._choose(stream, cell, [value for value in values if value not in excluded] or values)

        generators, lengths = range(len(self._recipe.models)), list(prompts.lengths)
        attempt_random = random.Random(f"{seed} attempt {row_index} {attempt_index}")
        material: dict[str, Any]
        if self._passages:  # A failed attempt is often due to its passage.
            index = attempt_random.getrandbits(32) if attempt_index else row_index + seed * TASK_PERIOD
            material = {"passage": (passage := self._passages[index % len(self._passages)])}
            # An answer that is longer than its passage would need facts from elsewhere.
            max_words = max(len(passage.text.split()), min(prompts.lengths.values()))
            lengths = [length for length in lengths if prompts.lengths[length] <= max_words]
        else:
            step += period * self._stream_sizes[stream]
            domain_name = self._choose(f"domain {stream}", step, names := self._domains_by_task[name])
            domain = self._domains[domain_name]
            subtopics = range(len(domain.subtopics))
            subtopic = self._choose(f"subtopic {stream} {domain_name}", step // len(names), subtopics)
            material = {
                "domain": domain_name,
                "subtopic": domain.subtopics[(subtopic + attempt_index) % len(subtopics)],
                "persona": attempt_random.choice(domain.askers or prompts.askers),
            }
        return Slot(
            row_index=row_index,
            attempt_index=attempt_index,
            task=name,
            register=choose_compatible("register", list(prompts.registers)),
            length=self._choose("length", cell, lengths),
            difficulty=choose_compatible("difficulty", self._difficulties),
            style=style,
            generator_index=(self._choose("generator", row_index, generators) + attempt_index)
            % len(generators),
            **material,
        )

    def _choose[T](self, stream: str, step: int, values: Sequence[T]) -> T:
        """Return element `step` of a sequence of random permutations of `values`, one per `stream`."""
        size = len(values)
        return values[_get_permutation(f"{self._recipe.seed} {stream} {step // size}", size)[step % size]]


class RequestBuilder:
    """Loads the prompts, material and plan of `recipe`, and builds the first request of each slot."""

    def __init__(self, recipe: SynthRecipe) -> None:
        self.recipe, self.profile, self.generators = recipe, load_profile(recipe.lang), recipe.generators
        self.prompts = load_prompts(self.profile, recipe.prompts)
        self.domains = read_domains(Path(recipe.topics) if recipe.topics else find_builtin_tree(self.profile))
        self.corpus_release: Input | None = None
        self.passages = {passage.id: passage for passage in self._load_passages()}
        self.examples, self.questions = self._load_examples(), self._load_questions()
        self.plan = SamplingPlan(recipe, self.prompts, self.domains, list(self.passages.values()))

    def _load_passages(self) -> list[Passage]:
        if not (recipe := self.recipe).corpus:
            return []
        corpus = open_corpus(recipe.corpus, self.profile, recipe.corpus_sources, publishable_only=False)
        self.corpus_release = corpus.release
        passages = extract_passages(
            corpus,
            joins_short_lines=bool(recipe.corpus_sources),
            publishable_only=not recipe.withheld_passages,
        )
        if not passages:
            raise TiwiziError(
                f"{recipe.corpus} has no publishable passage of connected text: --corpus-sources joins the "
                "short lines of the named sources, and --withheld-passages allows private and restricted text"
            )
        return passages

    def _load_examples(self) -> list[Row]:
        if not (source := self.recipe.examples):
            return []
        rows, _ = load_source(source, self.recipe.licence, "")
        rows = [
            row
            for row in select_kept(rows)
            if row.answer and sum(map(len, row.texts)) <= MAX_EXAMPLE_CHARACTERS
        ]
        if not rows:
            raise TiwiziError(
                f"{source.location} has no example of at most {MAX_EXAMPLE_CHARACTERS:,} characters"
            )
        return rows

    def _load_questions(self) -> list[Row]:
        if not (recipe := self.recipe).questions:
            return []
        # They are released as they are, so they take the recipe's license only if it states one.
        default_license = recipe.licence if "licence" in recipe.model_fields_set else None
        rows, _ = load_source(recipe.questions, default_license, "", prompts_only=True)
        if not select_kept(rows):
            raise TiwiziError(
                f"{recipe.questions.location} has no prompts in 'messages', 'instruction' or 'text'"
            )
        return rows[: recipe.rows] if "rows" in recipe.model_fields_set else rows

    def select_examples(self, slot: Slot) -> list[Row]:
        sampler = random.Random(f"{self.recipe.seed} examples {slot.row_index} {slot.attempt_index}")
        return sampler.sample(self.examples, min(EXAMPLES_PER_REQUEST, len(self.examples)))

    def writes_answers(self, task: Task) -> bool:
        """Tell whether the generator answers its own request."""
        return not self.recipe.answer_models and task.passage != "answer"

    def is_evolved(self, slot: Slot) -> bool:
        return slot.difficulty == EVOLVED_DIFFICULTY and self.plan.tasks[slot.task].evolve

    def render_reply_format(self, task: Task, word_count: int, *, has_answer: bool) -> dict[str, Any]:
        """Return the template variables that describe the reply for `task`."""
        prompts = self.prompts
        supplied_text = prompts.with_input if task.input else prompts.without_input
        follow_ups = f"\n{prompts.follow_ups}" if task.turns and has_answer else ""
        descriptions = {
            "system": task.system and prompts.with_system,
            "instruction": prompts.instruction,
            "input": supplied_text,
            "output": has_answer and prompts.output,
        }
        keys = "".join(f'\n"{key}": {text}' for key, text in descriptions.items() if text)
        return {
            "task": prompts.render(task.brief),
            "keys": prompts.keys + keys + follow_ups,
            "length": prompts.render(prompts.length, words=word_count) if has_answer else prompts.no_answer,
            "words": word_count,
            "input": supplied_text,
            "follow_ups": follow_ups,
        }

    def build_requests(self, slot: Slot) -> list[Request]:
        """Return the request for `slot` to each generator, in the order of the recipe."""
        prompts, task = self.prompts, self.plan.tasks[slot.task]
        has_answer = self.writes_answers(task) and not self.is_evolved(slot)
        examples = [row.messages for row in self.select_examples(slot)]
        user = prompts.render(
            prompts.passage_brief if slot.passage else prompts.brief,
            domain=slot.domain,
            subtopic=slot.subtopic,
            passage=quote_as_json(slot.passage and slot.passage.text),
            asker=slot.persona,
            register=prompts.registers[slot.register],
            style=prompts.styles[slot.style].brief,
            difficulty=prompts.difficulties[slot.difficulty].brief,
            examples=f"\n{prompts.render(prompts.examples, examples=quote_as_json(examples))}"
            if examples
            else "",
            number=f"{slot.row_index + 1}.{slot.attempt_index + 1}",
            **self.render_reply_format(task, prompts.lengths[slot.length], has_answer=has_answer),
        )
        schema = get_draft_schema(has_system=task.system, has_answer=has_answer, has_turns=task.turns)
        return [
            Request(model, prompts.render(prompts.writer), user, schema, TEMPERATURE)
            for model in self.generators
        ]
