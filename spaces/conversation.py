"""Per-user conversation state, and streaming of replies."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__:
    from tiwizi.spaces.engine import BusyError, Engine, Reply, Sampling
    from tiwizi.spaces.labels import Labels
    from tiwizi.spaces.markup import render_notice, render_reply, render_user_message
    from tiwizi.spaces.metadata import ModelMetadata
    from tiwizi.spaces.prompts import Prompter
else:  # Tiwizi is not installed in a Space: `tiwizi space` copies these modules to its root.
    from engine import BusyError, Engine, Reply, Sampling
    from labels import Labels
    from markup import render_notice, render_reply, render_user_message
    from metadata import ModelMetadata
    from prompts import Prompter

FRAME_SECONDS = 0.125
"""The interval between page updates, whatever the generation speed."""
MAX_CHARACTERS_PER_TOKEN = 12
MAX_EXCHANGES = 100
MAX_SESSIONS = 10_000
MAX_IDLE_SECONDS = 12 * 3600

Messages = list[dict[str, str]]


class RefusedError(Exception):
    """A message was not sent to the model. The error's text tells the user why, in the page's language."""


@dataclass
class Exchange:
    """A user `message` and its `reply`."""

    message: str
    reply: Reply
    in_context: bool = True
    """False once it has been truncated from the prompt."""
    _rendered_state: tuple[str, str] | None = None
    _messages: Messages = field(default_factory=list)

    def get_status(self, labels: Labels) -> str:
        reply = self.reply
        if not self.in_context:
            return labels.out_of_context
        if reply.future.cancelled() or (reply.stopped and not reply.future.done()):
            return labels.stopped
        if not reply.future.done():
            return "" if reply.text else labels.reading if reply.started else labels.waiting
        if reply.future.exception():
            return labels.failed
        finished = "" if reply.text else labels.empty_reply
        statuses = {"stopped": labels.stopped, "length": labels.length_limit, "finished": finished}
        return statuses[reply.future.result()]

    def render_messages(self, direction: str, labels: Labels) -> Messages:
        """Return both messages as HTML, cached until they change: every update redraws the history."""
        # The status is read first, so that a reply which has ended is never shown incomplete.
        state = self.get_status(labels), self.reply.text
        if state != self._rendered_state:
            status, text = self._rendered_state = state
            self._messages = [
                {"role": "user", "content": render_user_message(self.message, direction)},
                {"role": "assistant", "content": render_reply(text, direction) + render_notice(status)},
            ]
        return self._messages


@dataclass
class Conversation:
    """One user's history, in memory only. Prompts are built from it, never from data sent by the browser."""

    exchanges: list[Exchange] = field(default_factory=list)
    cleared: list[Exchange] = field(default_factory=list)
    """What `undo_clear` restores, until the next message."""
    access_time: float = 0

    def stop(self) -> None:
        for exchange in self.exchanges:
            exchange.reply.stop()

    def clear(self) -> None:
        self.stop()
        self.exchanges, self.cleared = [], self.exchanges or self.cleared

    def undo_clear(self) -> None:
        self.exchanges, self.cleared = self.cleared or self.exchanges, []


class Sessions:
    """The conversations by session id. Gradio's own state ends with a connection, and these outlive it."""

    def __init__(self) -> None:
        self._conversations: dict[str | None, Conversation] = {}

    def get_conversation(self, session_id: str | None) -> Conversation:
        """Return the conversation of `session_id`, after evicting those that were idle for too long."""
        now = time.monotonic()
        # The dictionary is in order of access.
        while oldest := next(iter(self._conversations.items()), None):
            if now - oldest[1].access_time < MAX_IDLE_SECONDS and len(self._conversations) <= MAX_SESSIONS:
                break
            del self._conversations[oldest[0]]
        conversation = self._conversations.pop(session_id, None) or Conversation()
        conversation.access_time, self._conversations[session_id] = now, conversation
        return conversation

    def resume_conversation(self, session_id: str | None, previous_id: str) -> Conversation:
        """Return the conversation of `session_id`, with the history of `previous_id` copied to its start."""
        conversation = self.get_conversation(session_id)
        if previous_id != session_id and (previous := self._conversations.get(previous_id)):
            previous.stop()
            # A duplicated tab resumes a session that is still open, so that one keeps its history.
            conversation.exchanges = [*map(replace, previous.exchanges), *conversation.exchanges]
            conversation.cleared = [] if conversation.exchanges else previous.cleared
        return conversation


class Chat:
    """Generates the replies of all conversations on one `engine`."""

    def __init__(self, engine: Engine, model_metadata: ModelMetadata) -> None:
        self.engine, self.model_metadata = engine, model_metadata
        self.labels = Labels.from_overrides(model_metadata.labels)
        self.prompter = Prompter(engine.llama)
        self.default_sampling = Sampling.from_metadata(engine.llama.metadata)

    async def stream_reply(
        self, conversation: Conversation, message: str | None, system: str, sampling: Sampling
    ) -> AsyncGenerator[Messages, None]:
        """Yield `conversation` as the reply to `message` grows. None regenerates the last reply.

        Raises:
            RefusedError: Before the first update, with `conversation` and its running reply unchanged.
        """
        previous = conversation.exchanges
        if message is None:
            previous, message = previous[:-1], previous[-1].message if previous else ""
        if not message.strip():
            yield self.render_conversation(conversation)
            return
        exchange = self._submit_message(previous, message, system, sampling)
        conversation.stop()
        conversation.exchanges, conversation.cleared = [*previous, exchange][-MAX_EXCHANGES:], []
        future = asyncio.wrap_future(exchange.reply.future)
        try:
            yield (messages := self.render_conversation(conversation))
            while not (await asyncio.wait([future], timeout=FRAME_SECONDS))[0]:
                if messages != (messages := self.render_conversation(conversation)):
                    yield messages
            yield self.render_conversation(conversation)
        finally:  # Also when a client cancels.
            exchange.reply.stop()

    def _submit_message(
        self, previous: list[Exchange], message: str, system: str, sampling: Sampling
    ) -> Exchange:
        context, normalize = self.engine.context, self.model_metadata.normalize_text
        max_prompt_tokens = context - min(sampling.max_tokens, context // 4)
        self._check_length(system, message, max_prompt_tokens)
        history = [exchange for exchange in previous if exchange.in_context and exchange.reply.text]
        texts = [text for past in history for text in (normalize(past.message), past.reply.text)]
        prompt, dropped_count = self.prompter.truncate_history(
            normalize(system), [*texts, normalize(message)], max_prompt_tokens
        )
        # The page has no controls for these two.
        sampling = replace(sampling, top_k=self.default_sampling.top_k, min_p=self.default_sampling.min_p)
        try:
            reply = self.engine.submit(prompt, sampling, one_line=self.model_metadata.one_line)
        except BusyError:
            raise RefusedError(self.labels.busy) from None
        for exchange in history[:dropped_count]:
            exchange.in_context = False
        return Exchange(message, reply)

    def _check_length(self, system: str, message: str, max_tokens: int) -> None:
        """Raise `RefusedError`, naming the text to shorten, unless both fit in `max_tokens` together."""
        max_length = self.engine.context * MAX_CHARACTERS_PER_TOKEN
        normalize = self.model_metadata.normalize_text

        def fits(system: str, message: str) -> bool:
            if len(system) + len(message) > max_length:
                return False
            tokens = self.prompter.encode_chat(normalize(system), [normalize(message)])
            return len(tokens) <= max_tokens

        if fits(system, message):
            return
        if system and (len(system) > len(message) or not fits(system, ".")):
            kept_message = message if fits(".", message) else "."
            label = self.labels.system_prompt_too_long
            excess = _count_excess_characters(system, lambda start: fits(start, kept_message))
        else:
            label = self.labels.message_too_long
            excess = _count_excess_characters(message, lambda start: fits(system, start))
        raise RefusedError(label.replace("{count}", str(excess)))

    def render_conversation(self, conversation: Conversation) -> Messages:
        return [
            message
            for past in conversation.exchanges
            for message in past.render_messages(self.model_metadata.direction, self.labels)
        ]


def _count_excess_characters(text: str, fits: Callable[[str], bool]) -> int:
    """Return how many characters to remove from the end of `text`, so that `fits` accepts the rest."""
    return bisect_left(range(len(text)), True, key=lambda count: fits(text[: len(text) - count]))
