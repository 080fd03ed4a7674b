"""The generation history: what each cached reply was requested for.

A cache key is a hash of the prompt, so a changed plan cannot find earlier replies by their keys. The history
lists them in the order in which they were requested, with all that is needed to turn each into a row.
"""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from tiwizi.conversations import Record
from tiwizi.dataset_builders.synthetic.deduplication import split_folded_words
from tiwizi.dataset_builders.synthetic.loading import read_candidates
from tiwizi.dataset_builders.synthetic.prompts import Task
from tiwizi.dataset_builders.synthetic.rows import LABELS
from tiwizi.dataset_builders.synthetic.sampling_plan import (
    ATTEMPTS_PER_CELL,
    Conversation,
    Example,
    RequestBuilder,
    Slot,
    get_draft_schema,
)
from tiwizi.llm import Client, Reply, Request
from tiwizi.llm.messages import DERIVED_KEY_PREFIX, parse_json_object
from tiwizi.llm.response_cache import resolve_reply
from tiwizi.normalize import Normalizer
from tiwizi.release import is_release, read_manifest

NAMESPACE = "generation"


@dataclass(frozen=True)
class Attempt:
    """One generation request. The field names are stored in the response cache."""

    key: str
    model: str
    language: str
    row_index: int | None = None
    """None if the reply was cached without history, and neither the plan nor the release identifies it."""
    attempt_index: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    requires_input: bool = False
    multi_turn: bool = False
    task: dict[str, Any] = field(default_factory=dict)
    """The other fields of its `Task`."""
    word_count: int = 0
    writes_answers: bool = True
    is_evolved: bool = False
    answer_model: str | None = None
    passage_id: str | None = None
    example_sources: list[dict[str, Any]] = field(default_factory=list)
    """The inputs of the seed examples in its prompt, whose terms apply to its row in any later run."""

    @classmethod
    def from_slot(cls, slot: Slot, request: Request, builder: RequestBuilder) -> Self:
        task, answer_models = builder.plan.tasks[slot.task], builder.recipe.answer_models
        sources = dict.fromkeys(row.input_source for row in builder.select_examples(slot))
        position = slot.row_index + slot.attempt_index
        return cls(
            key=request.key,
            model=request.model.name,
            language=builder.profile.code,
            row_index=slot.row_index,
            attempt_index=slot.attempt_index,
            labels=slot.labels,
            requires_input=task.input,
            multi_turn=task.turns,
            task=task.model_dump(exclude={"input", "turns", "weight"}, exclude_defaults=True),
            word_count=builder.prompts.lengths[slot.length],
            writes_answers=builder.writes_answers(task),
            is_evolved=builder.is_evolved(slot),
            answer_model=answer_models[position % len(answer_models)].name if answer_models else None,
            passage_id=slot.passage.id if slot.passage else None,
            example_sources=[source.model_dump(mode="json") for source in sources if source],
        )

    def get_task(self) -> Task:
        return Task(**{"brief": ""} | self.task, input=self.requires_input, turns=self.multi_turn)

    @property
    def schema(self) -> type[BaseModel]:
        """The schema of the draft."""
        has_answer = self.writes_answers and not self.is_evolved
        return get_draft_schema(
            has_system=self.get_task().system, has_answer=has_answer, has_turns=self.multi_turn
        )

    def is_in_plan(self, builder: RequestBuilder) -> bool:
        """Tell whether the plan of `builder` makes this same request."""
        if self.row_index is None:
            return False
        slot = builder.plan.get_slot(self.row_index, self.attempt_index)
        return any(request.key == self.key for request in builder.build_requests(slot))


def save_attempt(client: Client, attempt: Attempt) -> None:
    """Append `attempt` to the history, unless `client` has stopped sending or never sends."""
    if client.can_send:
        fields = asdict(attempt)
        client.cache.set_metadata(NAMESPACE, fields.pop("key"), fields)


def load_history(builder: RequestBuilder, client: Client, out: Path) -> list[tuple[Attempt, Reply]]:
    """Return the final replies of the generators of `builder` in its language, oldest first.

    `out` is the release that labels the replies that were cached without history.
    """
    attempts = [Attempt(key, **fields) for key, fields in client.cache.metadata[NAMESPACE].items()]
    recovered = _recover_attempts(builder, client, out)
    for attempt in recovered:
        save_attempt(client, attempt)
    generators = {model.name: model for model in builder.generators}
    history = []
    for attempt in (*attempts, *recovered):
        # A passage that has left the corpus, or may no longer be used, takes its rows with it.
        has_passage = attempt.passage_id is None or attempt.passage_id in builder.passages
        if attempt.model in generators and attempt.language == builder.profile.code and has_passage:
            records = client.cache.get_records(attempt.key)
            if reply := resolve_reply(records, generators[attempt.model], attempt.schema):
                history.append((attempt, reply))
    return history


def _recover_attempts(builder: RequestBuilder, client: Client, out: Path) -> list[Attempt]:
    """Reconstruct the history of the examples that are cached without one, those of the release first."""
    unlisted = {
        key: records[-1]
        for key, records in client.cache.records.items()
        if key not in client.cache.metadata[NAMESPACE]
        and not key.startswith(DERIVED_KEY_PREFIX)
        and records[-1].outcome == "answered"
    }
    examples = {
        key: example
        for key, record in unlisted.items()
        if (
            example := parse_json_object(record.text, Conversation) or parse_json_object(record.text, Example)
        )
    }
    if not examples:
        return []
    normalize = Normalizer(builder.profile)

    def get_content_key(prompt: str, answer: str) -> str:
        return "".join(split_folded_words(normalize(f"{prompt} {answer}")))

    planned = _match_plan(builder, unlisted.keys().__contains__, len(unlisted))
    language = (read_manifest(out).language if is_release(out) else None) or builder.profile.code
    released = {
        get_content_key(*(message["content"] for message in row["messages"][:2])): row
        for row in read_candidates(out)
        if "messages" in row
    }
    attempts, released_keys = dict(planned), set()
    for key, example in examples.items():
        row = released.get(get_content_key(f"{example.instruction} {example.input}", example.output))
        if row:
            released_keys.add(key)
        if key not in planned:
            multi_turn = isinstance(example, Conversation) and bool(example.follow_ups)
            attempt = Attempt(key, unlisted[key].model, language, multi_turn=multi_turn)
            attempts[key] = _copy_labels(attempt, row) if row else attempt
    return sorted(
        attempts.values(),
        key=lambda attempt: (
            attempt.row_index is None,
            attempt.key in examples and attempt.key not in released_keys,
            attempt.attempt_index,
            attempt.row_index or 0,
        ),
    )


def _match_plan(
    builder: RequestBuilder, is_unlisted: Callable[[str], bool], row_count: int
) -> dict[str, Attempt]:
    """Return the attempts at the first `row_count` rows of the plan whose key `is_unlisted`."""
    attempts = {}
    for row_index in range(row_count):
        last_match = -1
        for attempt_index in count():
            if attempt_index > last_match + ATTEMPTS_PER_CELL:  # A failed call leaves a gap.
                break
            slot = builder.plan.get_slot(row_index, attempt_index)
            for request in builder.build_requests(slot):
                if is_unlisted(request.key):
                    attempts[request.key] = Attempt.from_slot(slot, request, builder)
                    last_match = attempt_index
    return attempts


def _copy_labels(attempt: Attempt, row: Record) -> Attempt:
    position = re.fullmatch(r"row (\d+), try (\d+)", row["origin"])
    if not position:
        return attempt
    return replace(
        attempt,
        row_index=int(position[1]) - 1,
        attempt_index=int(position[2]) - 1,
        labels={name: row[name] for name in LABELS if name != "generator" and row.get(name)},
        requires_input=row.get("reason") == "no supplied text",
        multi_turn=attempt.multi_turn or row.get("reason") == "no later turn",
    )
