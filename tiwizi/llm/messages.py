"""Requests, replies and the parsing of structured output."""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

from pydantic import BaseModel

from tiwizi.llm.model import Model
from tiwizi.utils.files import hash_text

Status = Literal["ok", "malformed", "truncated", "refused", "rejected", "failed", "missing"]
"""`rejected`: a non-retryable HTTP error. `failed`: retries were exhausted. `missing`: never sent."""

DERIVED_KEY_PREFIX = "id-"
"""Marks the cache key of a request with a `cache_id`."""
_THINKING = re.compile(r"\A\s*<think>.*?(?:</think>|\Z)|\A(?!\s*[{`]).*?</think>", re.DOTALL)
_CONTROL_TOKEN = re.compile(r"<(?=[|\uff5c]|/?s>|\w+_of_\w+>|</?SYS|/?think>)|\[(?=/?INST\])")


@dataclass(frozen=True)
class Request:
    """A chat completion request that ends on a user message.

    Args:
        model: The model to call.
        system: The system message.
        user: The user message.
        shape: The response schema. Replies are validated against it whether or not the server enforces it.
        temperature: The sampling temperature, unless `model` sets its own.
        max_schema_retries: The maximum number of retries after a reply that does not match `shape`.
        high_priority: Send this request before other queued ones.
        history: The user and assistant message of each turn before `user`.
        initial_max_tokens: A lower `max_tokens` for the first call, if the reply is expected to be short.
            Providers count `max_tokens` against the rate limit. A truncated reply gets the model's.
        cache_id: Replaces the messages in the cache key, to tell samples of one prompt apart.
        accepts_truncation: Return a reply that reached `max_tokens`, with its text, and do not retry it.
    """

    model: Model
    system: str = ""
    user: str = ""
    shape: type[BaseModel] | None = None
    temperature: float | None = None
    max_schema_retries: int = 0
    high_priority: bool = False
    history: tuple[tuple[str, str], ...] = ()
    initial_max_tokens: int | None = None
    cache_id: str | None = None
    accepts_truncation: bool = False

    @cached_property
    def key(self) -> str:
        """The cache key. It omits the URL, the price and `max_tokens`, which may change between runs."""
        model = self.model
        fields = sorted(self.shape.model_fields) if self.shape else None
        content = [self.cache_id] if self.cache_id else [self.system, *self.history, self.user]
        identity = [model.name, model.parameters, self.effective_temperature, *content, fields]
        prefix = DERIVED_KEY_PREFIX if self.cache_id else ""
        return prefix + hash_text(json.dumps(identity, sort_keys=True))[:32]

    @property
    def effective_temperature(self) -> float | None:
        return self.temperature if self.model.temperature is None else self.model.temperature


@dataclass(frozen=True)
class Reply:
    status: Status
    text: str = ""
    """The model's text; for `rejected` and `failed`, the error message."""

    def parse_response[T: BaseModel](self, schema: type[T]) -> T | None:
        """Return `text` as an instance of `schema`, or None if the request failed or it does not match."""
        return parse_json_object(self.text, schema) if self.status == "ok" else None


type Steps[T] = Generator[list[Request], list[Reply], T]
"""A job of several dependent requests, for `Client.run_steps`."""


def parse_json_object[T: BaseModel](text: str, schema: type[T]) -> T | None:
    """Validate the single JSON object in `text` against `schema`. A code fence or prose may surround it."""
    try:
        # Not strict: models put literal newlines inside strings.
        value = json.loads(text[text.find("{") : text.rfind("}") + 1], strict=False)
        json.dumps(value, ensure_ascii=False).encode()  # Rejects lone surrogates.
        return schema.model_validate(value)
    except (ValueError, RecursionError):
        return None


def strip_thinking(text: str) -> str:
    return _THINKING.sub("", text, count=1).strip() if "think>" in text else text.strip()


def quote_as_json(value: object) -> str:
    """Serialize `value` as JSON for a prompt, with the control tokens of chat templates escaped."""
    text = json.dumps(value, ensure_ascii=False, indent=1)
    return _CONTROL_TOKEN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


@cache
def build_strict_schema(model_class: type[BaseModel]) -> dict[str, Any]:
    """Return the JSON schema of `model_class` for strict mode: all fields required, no others allowed."""
    schema = model_class.model_json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.update(required=list(part["properties"]), additionalProperties=False)
            for field in part["properties"].values():
                field.pop("default", None)
                # Anthropic rejects numeric bounds. A reply is validated against them in any case.
                minimum, maximum = field.pop("minimum", None), field.pop("maximum", None)
                if (
                    field.get("type") == "integer"
                    and None not in (minimum, maximum)
                    and maximum - minimum <= 100
                ):
                    field["enum"] = list(range(minimum, maximum + 1))
    return schema
