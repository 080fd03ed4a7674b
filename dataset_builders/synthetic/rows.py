"""An instruction example, with its provenance and the results of the filters."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from tiwizi.conversations import Message
from tiwizi.decisions import is_overridable
from tiwizi.licenses import UNKNOWN_LICENSE
from tiwizi.manifest import Input
from tiwizi.pii_redaction import redact_texts
from tiwizi.utils.files import hash_text

LABELS = (
    *("domain", "subtopic", "task", "register", "length", "difficulty", "style"),
    *("generator", "answer_model", "rejected_model"),
)
CRITERIA = ("correctness", "fluency", "relevance", "completeness")


@dataclass(eq=False)
class Row:
    instruction: str = ""
    input: str = ""
    output: str = ""
    follow_ups: list[tuple[str, str]] = field(default_factory=list)
    """The user message and the assistant message of each later turn."""
    system: str = ""
    masked_turns: frozenset[int] = frozenset()
    """The indexes of the turns whose answer has weight 0: it is context, and is not trained on."""
    reasoning: dict[int, str] = field(default_factory=dict)
    """The `reasoning_content` of answers, by turn index. The index -1 is for `rejected_answer`."""
    rejected_answer: str | None = None
    """In a preference pair, the worse alternative to the last answer."""
    passage: str = ""
    """The corpus text that the row was generated from."""
    attribution: dict[str, str] = field(default_factory=dict)
    """The `url` and `author` of `passage`."""
    split: str | None = None
    """The split that the row must be in: that of `passage`, or the released one if `is_pinned`."""
    labels: dict[str, str] = field(default_factory=dict)
    source: str = ""
    origin: str = ""
    """Its position in the source (the line and any id) or in the sampling plan."""
    sort_key: tuple[int, ...] = ()
    """Orders the rows of a split."""
    licence: str = UNKNOWN_LICENSE
    publishable: bool = False
    input_source: Input | None = None
    """The input that the row's text comes from; None if models wrote all of it."""
    is_synthetic: bool = False
    material: list[Input] = field(default_factory=list)
    """The sources of the passage, question or seed examples that it was generated from."""
    skipped_checks: frozenset[str] = frozenset()
    """The checks that its task is meant to fail, as a safety task fails `refusal`."""
    answer_language: str | None = None
    """The code of the language that its task requires of the answer, if it is not the dataset's."""
    was_normalized: bool = False
    """Whether normalization changed its text."""
    redactions: Counter[str] = field(default_factory=Counter)
    judge: str | None = None
    scores: dict[str, int] = field(default_factory=dict)
    judge_reason: str | None = None
    exempt_scores: dict[str, int] = field(default_factory=dict)
    """The scores that it was released with before the score floor, which does not apply to them."""
    is_pinned: bool = False
    """Whether an earlier release fixes its text and the outcome of the checks and of deduplication."""
    rejection: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    """Details of the rejection, for `rejected.jsonl`."""
    is_approved: bool = False
    """Whether a reviewer kept or edited it."""
    decision_keys: list[str] = field(default_factory=list)
    """The reviewer's decisions that match it."""

    @property
    def turns(self) -> list[tuple[str, str]]:
        first_prompt = "\n\n".join(filter(None, (self.instruction, self.input)))
        return [(first_prompt, self.output), *self.follow_ups]

    @property
    def texts(self) -> list[str]:
        texts = [self.system, self.instruction, self.input, self.output, *chain(*self.follow_ups)]
        return [*texts, *self.reasoning.values(), *filter(None, [self.rejected_answer])]

    @property
    def prompt(self) -> str:
        return "\n".join(user for user, _ in self.turns)

    @property
    def answer(self) -> str:
        return "\n".join(assistant for _, assistant in self.turns if assistant)

    @property
    def messages(self) -> list[Message]:
        messages: list[Message] = [{"role": "system", "content": self.system}] if self.system else []
        for index, (user, assistant) in enumerate(self.turns):
            messages += [{"role": "user", "content": user}, self._build_answer(index, assistant)]
        return messages

    @property
    def rejected_messages(self) -> list[Message]:
        """The `rejected` column of a preference pair; empty for another row."""
        return [] if self.rejected_answer is None else [self._build_answer(-1, self.rejected_answer)]

    def _build_answer(self, index: int, text: str) -> Message:
        message: Message = {"role": "assistant", "content": text}
        if index in self.masked_turns:
            message["weight"] = 0
        return message | ({"reasoning_content": self.reasoning[index]} if index in self.reasoning else {})

    @property
    def id(self) -> str:
        return hash_text(json.dumps(self.messages + self.rejected_messages))[:16]

    @property
    def score(self) -> float | None:
        return sum(self.scores.values()) / len(self.scores) if self.scores else None

    @property
    def awaits_judge(self) -> bool:
        """Whether the judge's request was never sent, because the run was aborted or cache-only."""
        return self.evidence.get("status") == "missing"

    def map_texts(self, transform: Callable[[str], str]) -> None:
        """Replace the text of every message with the result of `transform`."""
        self.input = transform(self.input)
        self.map_turns(transform, transform)

    def map_turns(self, transform_user: Callable[[str], str], transform_other: Callable[[str], str]) -> None:
        """Apply `transform_user` to the user's texts except `input`, and `transform_other` to the others."""
        self.system, self.output = transform_other(self.system), transform_other(self.output)
        self.instruction = transform_user(self.instruction)
        self.follow_ups = [
            (transform_user(user), transform_other(answer)) for user, answer in self.follow_ups
        ]
        self.reasoning = {index: transform_other(text) for index, text in self.reasoning.items()}
        self.rejected_answer = self.rejected_answer and transform_other(self.rejected_answer)

    def with_last_answer(self, answer: str) -> "Row":
        """Return a copy whose last turn has `answer`."""
        if not self.follow_ups:
            return replace(self, output=answer)
        return replace(self, follow_ups=[*self.follow_ups[:-1], (self.follow_ups[-1][0], answer)])

    def reject(self, reason: str, **evidence: Any) -> "Row":
        """Mark this row as rejected for `reason`, unless a reviewer overrode that, and return it."""
        if not (self.is_approved and is_overridable(reason)):
            self.rejection, self.evidence = reason, evidence
        return self

    def replace_messages(self, texts: Sequence[str]) -> None:
        """Set the content of each of `messages` from `texts`."""
        if self.system:
            self.system, *texts = texts
        (prompt, self.output), *self.follow_ups = zip(texts[::2], texts[1::2], strict=True)
        if not f"\n\n{prompt}".endswith(f"\n\n{self.input}"):
            self.input = ""
        self.instruction = prompt[: -len(self.input)].removesuffix("\n\n") if self.input else prompt


def select_kept(rows: list[Row]) -> list[Row]:
    """Return those of `rows` that no filter has rejected."""
    return [row for row in rows if row.rejection is None]


def redact_rows(rows: list[Row]) -> None:
    """Redact the messages, labels and origin of `rows` in place, and update each row's `redactions`."""
    texts = list({text: None for row in rows for text in (*row.texts, *row.labels.values(), row.origin)})
    changes = {text: result for text, result in zip(texts, redact_texts(texts), strict=True) if result[1]}
    for row in rows if changes else ():

        def redact(text: str, row: Row = row) -> str:
            redacted, counts = changes.get(text, (text, Counter()))
            row.redactions.update(counts)
            return redacted

        row.map_texts(redact)
        row.origin, row.labels = redact(row.origin), {name: redact(text) for name, text in row.labels.items()}
