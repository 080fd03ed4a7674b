"""The texts of the chat page. A language profile overrides any of them, by name, under `labels`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Labels:
    """The English defaults. `{count}` stands for a number of characters."""

    message: str = "Message"
    send: str = "Send"
    stop: str = "Stop"
    retry: str = "Retry"
    clear: str = "Clear"
    undo_clear: str = "Undo clear"
    capitals: str = "Capitals"
    half_space: str = "half-space"
    settings: str = "Settings"
    system_prompt: str = "System prompt"
    temperature: str = "Temperature"
    top_p: str = "Top p"
    repeat_penalty: str = "Repetition penalty"
    max_tokens: str = "Max tokens"
    waiting: str = "Waiting for the model…"
    reading: str = "Reading…"
    stopped: str = "Stopped."
    failed: str = "The model failed. Please retry."
    empty_reply: str = "The model wrote nothing. Retry may help."
    length_limit: str = "Truncated at the length limit."
    out_of_context: str = "The model no longer sees this exchange."
    busy: str = "Not sent: many people are waiting for the model. Please try again in a minute."
    message_too_long: str = "Not sent: the message is too long. Please shorten it by {count} characters."
    system_prompt_too_long: str = (
        "Not sent: the system prompt, under Settings, is too long. Please shorten it by {count} characters."
    )
    introduction_assistant: str = ""
    """This and the next two replace the English introduction for their kind of model."""
    introduction_base: str = ""
    introduction_scratch: str = ""

    @classmethod
    def from_overrides(cls, overrides: Mapping[str, str]) -> "Labels":
        """Return the defaults with `overrides`. Unknown names, from a later version, are ignored."""
        return cls(**{name: text for name, text in overrides.items() if name in LABEL_NAMES})


LABEL_NAMES = [each.name for each in fields(Labels)]
