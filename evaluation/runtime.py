"""The interface that evaluation uses for a model, and its implementation for OpenAI-compatible endpoints."""

import math
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import TemplateError

from tiwizi.chat_format import Chat, merge_system_turn
from tiwizi.errors import TiwiziError
from tiwizi.evaluation.likelihood import Scorer, estimate_bits_per_character
from tiwizi.evaluation.recipe import EvalRecipe
from tiwizi.llm import Client, Model, Request
from tiwizi.utils.confidence_intervals import Estimate, bootstrap_statistic
from tiwizi.utils.logging import logger, track_progress

MIN_TOKEN_LIMIT = 192
DEFAULT_TOKEN_LIMIT = 768
"""The limit on new tokens for prompts that have no reference answers."""


@dataclass(frozen=True)
class Answer:
    text: str
    stopped: bool
    """Whether the model generated a stop token before the token limit."""


class Runtime(ABC):
    """Scores and generates text with one model, under the settings of `recipe`."""

    recipe: EvalRecipe
    scorer: Scorer
    template: str | None
    stop_ids: Collection[int]

    @abstractmethod
    def apply_chat_template(self, chat: Chat) -> list[int]:
        """Return the tokens of `chat` in the chat template, including the generation prompt."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def generate_tokens(
        self, prompts: Sequence[list[int]], max_new_tokens: int, stop_at_newline: bool
    ) -> list[list[int]]:
        """Return the new tokens for each of `prompts`, including the stop token if there is one."""

    @property
    def follows_instructions(self) -> bool:
        # A template with no roles only separates rows of text.
        return "role" in (self.template or "")

    def compute_token_limit(self, references: Sequence[str]) -> int:
        """Return the limit on new tokens for answers like `references`.

        It is counted in this model's tokens, so that an inefficient tokenizer is not scored as not stopping.
        """
        limits = (max(len(self.scorer.encode(text)) * 3 // 2, MIN_TOKEN_LIMIT) for text in references)
        limit = self.recipe.max_new_tokens or max(limits, default=DEFAULT_TOKEN_LIMIT)
        return min(limit, self.scorer.context // 2)

    def compute_batch_size(self, sequence_length: int) -> int:
        """Return how many sequences of `sequence_length` tokens, prompt included, to generate at once."""
        return 1

    def encode_prompt(self, chat: Chat) -> list[int]:
        """Tokenize `chat` as a prompt: in the chat template, or with one line per turn if there is none."""
        if not self.template:
            lines = "".join(f"{message['content']}\n" for message in chat)
            return [self.scorer.start, *self.scorer.encode(lines)]
        try:
            return self.apply_chat_template(chat)
        except (TemplateError, ValueError) as error:
            if (merged := merge_system_turn(chat)) != chat:
                return self.encode_prompt(merged)
            raise TiwiziError(f"the model's chat template rejects a conversation: {error}") from None

    def encode_answer(self, prompt: list[int], answer: str) -> list[int]:
        """Tokenize `answer` as it follows `prompt`. SentencePiece adds no space after a line feed."""
        prefix = "\n" if self.decode(prompt[-1:]).endswith("\n") else ""
        return self.scorer.encode(prefix + answer)[len(self.scorer.encode(prefix)) :]

    def generate_answers(self, messages: Sequence[str], references: Sequence[str] = ()) -> list[Answer]:
        """Answer each of the user `messages`. `references` set the token limit."""
        prompts = [self.encode_prompt([{"role": "user", "content": message}]) for message in messages]
        return self._generate_in_batches(prompts, references, stop_at_newline=False)

    def complete_lines(self, texts: Sequence[str], references: Sequence[str] = ()) -> list[Answer]:
        """Continue each of `texts` up to a line feed. `references` set the token limit."""
        prompts = [self.scorer.encode_prompt(text) for text in texts]
        return self._generate_in_batches(prompts, references, stop_at_newline=True)

    def _generate_in_batches(
        self, prompts: list[list[int]], references: Sequence[str], stop_at_newline: bool
    ) -> list[Answer]:
        token_limit = self.compute_token_limit(references)
        max_prompt_length = self.scorer.context - token_limit
        if truncated_count := sum(len(prompt) > max_prompt_length for prompt in prompts):
            logger.warning(
                f"{truncated_count} of {len(prompts)} prompts are truncated to their last "
                f"{max_prompt_length} tokens, to fit in the context with an answer"
            )
        prompts = [prompt[-max_prompt_length:] for prompt in prompts]
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        answers: dict[int, Answer] = {}
        batch_size = self.compute_batch_size(max(map(len, prompts)) + token_limit)
        for offset in track_progress(
            range(0, len(order), batch_size), description="generating", unit="batch"
        ):
            batch = order[offset : offset + batch_size]
            outputs = self.generate_tokens([prompts[index] for index in batch], token_limit, stop_at_newline)
            for index, tokens in zip(batch, outputs, strict=True):
                answers[index] = self._decode_answer(tokens, stop_at_newline)
        return [answers[index] for index in range(len(prompts))]

    def _decode_answer(self, tokens: list[int], stop_at_newline: bool) -> Answer:
        end = next((index for index, token in enumerate(tokens) if token in self.stop_ids), None)
        text = self.decode(tokens[:end])
        return Answer((text.partition("\n")[0] if stop_at_newline else text).strip(), stopped=end is not None)


def score_reference_answers(
    runtime: Runtime, turns: Sequence[tuple[Chat, str]], seed: int
) -> dict[str, Estimate]:
    """Score the answer of each `(history, answer)` of `turns`, and its stop token.

    `answer_loss` is in nats per token, as a trainer reports it. Only `answer_bits_per_character` is
    comparable between tokenizers.
    """
    answers = [answer for _, answer in turns]
    prompts = [runtime.encode_prompt(history) for history, _ in turns]
    replies = [runtime.encode_answer(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
    bits = runtime.scorer.compute_reply_bits(list(zip(prompts, replies, strict=True)), runtime.stop_ids)
    rows = [(cost * math.log(2), len(reply) + 1) for cost, reply in zip(bits, replies, strict=True)]
    return {
        "answer_loss": bootstrap_statistic(rows, lambda sums: sums[0] / sums[1], seed),
        "answer_bits_per_character": estimate_bits_per_character(bits, answers, seed),
    }


@dataclass(frozen=True)
class EndpointRuntime:
    """The chat `model`, which returns no logits. Its replies are cached in `cache_directory`."""

    model: Model
    recipe: EvalRecipe
    cache_directory: Path

    def generate_answers(self, messages: Sequence[str], references: Sequence[str] = ()) -> list[Answer]:
        """Answer each of the user `messages`. `references` set the token limit."""
        # The tokenizer is unknown, but a token has at least one byte.
        limits = (max(len(text.encode()), MIN_TOKEN_LIMIT) for text in references)
        limit = self.recipe.max_new_tokens or max(limits, default=DEFAULT_TOKEN_LIMIT)
        model = self.model.model_copy(update={"max_tokens": limit})
        requests = [
            Request(
                model,
                user=message,
                temperature=self.recipe.temperature,
                accepts_truncation=True,
                cache_id=f"{limit} {message}",
            )
            for message in messages
        ]
        with Client(self.cache_directory, [model]) as client:
            replies = client.complete(requests, description="generating")
        # Scoring a failed call as an empty answer would blame the model for the server.
        if failures := [reply for reply in replies if reply.status not in ("ok", "truncated", "refused")]:
            raise TiwiziError(
                f"{model.label} did not answer {len(failures)} of {len(replies)} prompts: {failures[0].text}"
            )
        if all(reply.status == "truncated" and not reply.text for reply in replies):
            raise TiwiziError(
                f"{model.label} wrote no answer in {limit} tokens, which it may have spent on reasoning: "
                "increase --max-new-tokens"
            )
        return [Answer(reply.text, stopped=reply.status != "truncated") for reply in replies]

    def clear_cache(self) -> None:
        """The cache only resumes an interrupted run: by the next one, the name may serve another model."""
        shutil.rmtree(self.cache_directory, ignore_errors=True)
