"""Conversations as training examples, with the loss on the assistant's turns."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from jinja2 import TemplateError
from tokenizers import AddedToken, Encoding

from tiwizi.chat_format import find_conversation_error, find_end_of_turn_id, merge_system_turn
from tiwizi.errors import TiwiziError
from tiwizi.evaluation.likelihood import adds_bos_token
from tiwizi.textfiles import read_text
from tiwizi.training.adapters.mixture import iterate_mixture
from tiwizi.training.adapters.model import BaseModelState
from tiwizi.training.adapters.recipes import ConversationRecipe, SftRecipe
from tiwizi.training.adapters.trainer import Example, count_tokens
from tiwizi.training.adapters.tuning import TrainingData, TuningSources, add_new_tokens, list_mixture_parts
from tiwizi.training.core.decoder import IGNORE_INDEX
from tiwizi.training.core.dry_run import Plan
from tiwizi.utils.logging import logger, track_progress

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CHATML_TOKENS = "<|im_start|>", "<|im_end|>"
# Put around each answer before the template runs, these find it again in any template. Unicode
# reserves them for such use.
ANSWER_START, ANSWER_END = "\ufdd0", "\ufdd1"
TRUNCATED, PROMPT_TOO_LONG = "truncated", "dropped: the prompt fills max_length"

COMPLETE = "complete"
MAX_TOO_LONG_FRACTION = 0.05
REASONING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)

Chat = Sequence[dict[str, Any]]


class Encoded(NamedTuple):
    """A conversation's `status`, as the card counts it, and its `example` unless it is dropped."""

    status: str
    example: Example | None = None


def set_chat_template(tokenizer: Any, choice: str | None) -> None:
    """Give `tokenizer` the template `choice`. With None it keeps its own, or gets ChatML if it has none."""
    if choice == "chatml" or (choice is None and not tokenizer.chat_template):
        tokenizer.chat_template = CHATML
        tokenizer.add_tokens(
            [AddedToken(token, special=True) for token in CHATML_TOKENS], special_tokens=True
        )
    elif choice is not None:
        tokenizer.chat_template = read_text(Path(choice))
    # llama.cpp puts this token before every prompt, and the base has never read a text without it.
    template = tokenizer.get_chat_template()
    writes_start = "bos_token" in template or str(tokenizer.bos_token) in template
    if adds_bos_token(tokenizer) and not writes_start:
        tokenizer.chat_template = "{{ bos_token }}" + template


class ChatFormat:
    """The stop token and turn structure of `tokenizer`'s chat template, found by rendering a sample.

    Unless `assistant_only_loss` is set, every token up to the last answer's end is a target.
    """

    def __init__(self, tokenizer: Any, assistant_only_loss: bool = True) -> None:
        self.tokenizer, self.assistant_only_loss = tokenizer, assistant_only_loss
        self.has_reasoning = "</think>" in tokenizer.get_chat_template()
        self.max_seen_length = 0
        """The most tokens that a conversation given to `encode` needs, before any truncation."""
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.control = re.compile("|".join(map(re.escape, [*sorted(special), ANSWER_START, ANSWER_END])))
        question, answer = [{"role": "user", "content": "?"}], {"role": "assistant", "content": "!"}
        try:
            prompt = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
            served_prompt = tokenizer.apply_chat_template(
                question, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
            rendered = self._render_with_markers([*question, answer])
        except TemplateError as error:
            raise TiwiziError(
                f"the chat template fails ({error}): fix it, or set chat_template: chatml"
            ) from None
        before, stop_id = rendered.partition(ANSWER_START)[0], find_end_of_turn_id(tokenizer)
        if stop_id is None:
            raise TiwiziError(
                "the chat template ends an answer on no special token: set chat_template: chatml"
            )
        self.stop_id = stop_id
        self.control_ids: list[int] = tokenizer.convert_tokens_to_ids(
            sorted(set(self.control.findall(rendered)) & special)
        )
        # What the model must write before its answer, such as Qwen3's empty thinking block.
        self.preamble = before.removeprefix(prompt) if before.startswith(prompt) else ""
        # What only a prompt ends with, such as the empty thought of Gemma 4's larger models.
        self.prompt_suffix = served_prompt.removeprefix(before) if served_prompt.startswith(before) else ""
        # Gemma 2's template rejects a system turn, and Mistral's leaves it out once there is an answer.
        system = {"role": "system", "content": ANSWER_END * 2}
        try:
            self.keeps_system = system["content"] in self._render_with_markers([system, *question, answer])
        except TemplateError:
            self.keeps_system = False

    def encode(self, chats: Sequence[Chat | None], max_length: int) -> list[Encoded]:
        """Return each of `chats` as an example of at most `max_length` tokens, or the reason to drop it."""
        rendered = [self._render_conversation(chat or []) for chat in chats]
        texts = [item[0] for item in rendered if isinstance(item, tuple)]
        batch = self.tokenizer(texts or [""], add_special_tokens=False, verbose=False)
        encodings = iter(batch.encodings)
        return [
            Encoded(f"dropped: {item}")
            if isinstance(item, str)
            else self._create_example(next(encodings), item[1], max_length)
            for item in rendered
        ]

    def tokenize(
        self, batches: Iterable[Sequence[Chat | None]], max_length: int, counts: Counter[str]
    ) -> Iterator[Example]:
        """Yield examples of `batches`, and tally in `counts` each as complete, truncated or dropped."""
        for chats in batches:
            for status, example in self.encode(chats, max_length):
                counts[status] += 1
                if example:
                    yield example

    def _prepare_messages(self, chat: Chat) -> Chat:
        """Return `chat` as the template receives it: answers are stripped, and reasoning is off."""
        messages = [
            {**message, "content": self._strip_answer(message["content"])}
            if message["role"] == "assistant"
            else message
            for message in chat
        ]
        return messages if self.keeps_system else merge_system_turn(messages)

    def _strip_answer(self, answer: str) -> str:
        return (REASONING.sub("", answer) if self.has_reasoning else answer).strip()

    def _create_example(self, encoding: Encoding, answers: list[tuple[int, int]], max_length: int) -> Encoded:
        tokens = np.array(encoding.ids, dtype=np.int32)
        is_target = self._find_targets(tokens, np.array(encoding.offsets)[:, 1], answers)
        self.max_seen_length = max(self.max_seen_length, int(np.flatnonzero(is_target).max(initial=0)))
        # Whatever follows the last target teaches nothing.
        indices = np.flatnonzero(is_target[1 : max_length + 1])
        if not len(indices):
            return Encoded(PROMPT_TOO_LONG)
        end = indices[-1] + 1
        targets = np.where(is_target, tokens, IGNORE_INDEX)[1 : end + 1].astype(np.int32)
        status = TRUNCATED if is_target[max_length + 1 :].any() else COMPLETE
        return Encoded(status, Example(tokens[:end], targets))

    def _find_targets(self, tokens: Any, token_ends: Any, answers: list[tuple[int, int]]) -> Any:
        is_target = np.zeros(len(tokens), dtype=bool)
        for start, end in answers:
            first, after = np.searchsorted(token_ends, [start, end], side="right")
            stops = np.flatnonzero(tokens[after:] == self.stop_id)
            if not len(stops):
                raise TiwiziError(
                    "the chat template ends its answers in different ways: set chat_template: chatml"
                )
            is_target[first if self.assistant_only_loss else 0 : after + stops[0] + 1] = True
        return is_target

    def _render_conversation(self, chat: Chat) -> tuple[str, list[tuple[int, int]]] | str:
        """Return the text of `chat` and the character spans of its trained answers, or why it is dropped."""
        if problem := find_conversation_error(chat) or find_conversation_error(
            chat := self._prepare_messages(chat)
        ):
            return problem
        # It would be read as the token itself, and could end a turn or open another.
        if any(self.control.search(message["content"]) for message in chat):
            return "contains a control token"
        try:
            parts = re.split(f"[{ANSWER_START}{ANSWER_END}]", self._render_with_markers(chat))
        except TemplateError:
            parts = []
        if len(parts) != 2 * sum(map(_is_trained, chat)) + 1:
            return "the template rejects it"
        parts[-3] += self.prompt_suffix
        edges = np.cumsum([len(part) for part in parts]).tolist()
        leads = [len(self.preamble) * part.endswith(self.preamble) for part in parts]
        return "".join(parts), [(edges[n] - leads[n], edges[n + 1]) for n in range(0, len(parts) - 1, 2)]

    def _render_with_markers(self, chat: Chat) -> str:
        messages = [
            {
                "role": message["role"],
                "content": ANSWER_START + message["content"] + ANSWER_END
                if _is_trained(message)
                else message["content"],
            }
            for message in chat
        ]
        # As in `eval` and the chat page. Some templates would ask for reasoning that the answers lack.
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, enable_thinking=False))


def _is_trained(message: dict[str, Any]) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


def apply_template(base_model: BaseModelState, choice: str | None) -> BaseModelState:
    """Return `base_model` with the chat template `choice`, and with any tokens that the template adds."""
    tokenizer, known = base_model.tokenizer, len(base_model.tokenizer)
    spellings = {token: tokenizer.encode(token, add_special_tokens=False) for token in CHATML_TOKENS}
    set_chat_template(tokenizer, choice)
    pieces = {tokenizer.convert_tokens_to_ids(token): old for token, old in spellings.items() if len(old) > 1}
    return base_model.with_tokens(tokenizer, pieces if len(tokenizer) > known else {})


def prepare_conversations(
    recipe: SftRecipe, sources: TuningSources, base_model: BaseModelState, tokens: float
) -> TrainingData:
    """Tokenize about `tokens` tokens of training conversations, and the validation conversations."""
    train_rows = pl.concat(dataset.splits["train"].lazy() for dataset in sources.datasets)
    base_model = add_new_tokens(base_model, train_rows, recipe.add_tokens)
    chat = ChatFormat(base_model.tokenizer, recipe.assistant_only_loss)

    def encode(rows: list[dict[str, Any]]) -> Iterator[tuple[str, list[Example]]]:
        for status, example in chat.encode([row["messages"] for row in rows], recipe.max_length):
            yield status, [example] if example else []

    train = read_mixture(recipe, sources, "train", encode, max_tokens=tokens)
    validation = read_mixture(recipe, sources, "validation", encode, max_tokens=recipe.validation_tokens)
    # A base model has never seen its template's tokens, so their embeddings must be trained.
    return TrainingData(
        base_model,
        train.examples,
        validation.examples,
        {"stage": "sft", "chats": dict(train.status_counts)},
        list_mixture_parts(sources, train.token_counts, recipe.target_fraction),
        control_ids=chat.control_ids,
        stop_id=chat.stop_id,
        max_example_length=chat.max_seen_length,
    )


@dataclass
class MixtureSample:
    """The examples that were read from a mixture of datasets."""

    token_counts: list[int]
    """For each dataset."""
    examples: list[Example] = field(default_factory=list)
    status_counts: Counter[str] = field(default_factory=Counter)
    """A row that a weight repeats counts once."""


def read_mixture(
    recipe: ConversationRecipe,
    sources: TuningSources,
    split: str,
    encode: Callable[[list[dict[str, Any]]], Iterable[tuple[str, list[Example]]]],
    *,
    max_tokens: float = math.inf,
    max_examples: float = math.inf,
) -> MixtureSample:
    """Read `split` until a limit is reached. `encode` gives each row's status and, if kept, its examples."""
    sample = MixtureSample([0] * len(sources.datasets))

    def count_and_encode(rows: list[dict[str, Any]]) -> Iterator[list[Example]]:
        for row, (status, examples) in zip(rows, encode(rows), strict=True):
            sample.status_counts[f"dropped: {row['problem']}" if row["problem"] else status] += 1
            yield examples

    mixture = iterate_mixture(sources.datasets, split, count_and_encode, recipe.seed)
    for index, examples in track_progress(mixture, description="tokenizing", unit=" chats"):
        sample.examples += examples
        sample.token_counts[index] += count_tokens(examples)
        if sum(sample.token_counts) >= max_tokens or len(sample.examples) >= max_examples:
            break
    if not sample.examples:
        name, counts = "training" if split == "train" else split, format_counts(sample.status_counts)
        raise TiwiziError(f"no {name} conversation fits max_length {recipe.max_length} ({counts})")
    return sample


def format_counts(counts: dict[str, int]) -> str:
    """Format how many conversations were complete, truncated or dropped."""
    return "; ".join(f"{count:,} {status}" for status, count in Counter(counts).most_common())


def get_length_warning(counts: dict[str, int], recipe: ConversationRecipe) -> str | None:
    """Return a warning if `counts` has too many conversations longer than `recipe.max_length`."""
    fraction = sum(counts.get(status, 0) for status in (TRUNCATED, PROMPT_TOO_LONG)) / sum(counts.values())
    if fraction <= MAX_TOO_LONG_FRACTION:
        return None
    return f"{fraction:.0%} of the conversations do not fit in {recipe.max_length:,} tokens: raise max_length"


def log_status_counts(label: str, training_data: TrainingData, recipe: ConversationRecipe) -> None:
    """Log, after `label`, how many rows of `training_data` were complete, truncated or dropped."""
    logger.info(f"{label}: {format_counts(training_data.details['chats'])}")
    if warning := get_length_warning(training_data.details["chats"], recipe):
        logger.warning(warning)


def add_status_counts(
    plan: Plan, label: str, training_data: TrainingData, recipe: ConversationRecipe
) -> Plan:
    """Add to `plan` what `log_status_counts` would log, and the length of the longest row."""
    plan.metadata[label] = format_counts(training_data.details["chats"])
    plan.metadata["Longest"] = f"{training_data.max_example_length:,} tokens"
    if warning := get_length_warning(training_data.details["chats"], recipe):
        plan.warnings.append(warning)
    return plan
