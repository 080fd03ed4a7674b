"""Chat messages: their roles and content, their validity, and how a chat template renders them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import polars as pl
from jinja2 import TemplateError

from tiwizi.errors import TiwiziError

Chat = list[dict[str, str]]
ROLES = ("system", "user", "assistant")
MESSAGES_DTYPE = pl.List(pl.Struct({"role": pl.String, "content": pl.String}))
_ROLE_ALIASES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
}


def iterate_records(frame: pl.DataFrame) -> Iterator[dict[str, Any]]:
    """Yield the rows of `frame` as dictionaries, with JSON-typed values decoded."""
    columns = pl.Struct(frame.schema)
    return (_decode_json_values(record, columns) for record in frame.iter_rows(named=True))


def _decode_json_values(value: Any, dtype: object) -> Any:
    """`datasets` stores a value as JSON text when its type varies between records."""
    if value is None:
        return None
    if isinstance(dtype, pl.Struct):
        return {field.name: _decode_json_values(value[field.name], field.dtype) for field in dtype.fields}
    if isinstance(dtype, pl.List):
        return [_decode_json_values(item, dtype.inner) for item in value]
    is_json = isinstance(dtype, pl.Extension) and dtype.ext_name() == "arrow.json"
    return json.loads(value) if is_json else value


def parse_content(content: Any) -> str | None:
    """Return the text of a message's `content`, or None if it is missing or not only text, as with an image.

    OpenAI's text parts are joined with line feeds, as inference servers join them.
    """
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text") for part in content]
        return "\n".join(filter(None, texts)) if all(isinstance(text, str) for text in texts) else None
    return None if content is None or isinstance(content, list | dict) else str(content)


def parse_message(message: Any, default_content: str | None = None) -> dict[str, str | None]:
    """Return the `role` and `content` of an OpenAI or ShareGPT `message`; each is None if it is invalid.

    Aliases such as `human` become one of `ROLES`. A message that calls a tool gets the role `tool`, and one
    with no content gets `default_content`.
    """
    items = message.items() if isinstance(message, dict) else ()
    fields = {name.strip().lower(): value for name, value in items if value is not None}
    role = str(fields.get("role") or fields.get("from") or "").strip().lower()
    if fields.get("tool_calls") or fields.get("function_call"):
        role = "tool"
    content = fields.get("content") or fields.get("value", fields.get("content", default_content))
    return {"role": _ROLE_ALIASES.get(role, role) or None, "content": parse_content(content)}


def has_messages(schema: pl.Schema) -> bool:
    """Tell whether `schema` has a `messages` column of the type that `normalize_messages` returns."""
    return schema.get("messages") == MESSAGES_DTYPE


def normalize_messages(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Apply `parse_message` to the `messages` column of `rows`. A column of anything else is unchanged."""
    dtype = rows.collect_schema().get("messages")
    if dtype == MESSAGES_DTYPE:  # The common case stays lazy.
        role = pl.field("role").str.strip_chars().str.to_lowercase().replace(_ROLE_ALIASES | {"": None})
        return rows.with_columns(pl.col("messages").list.eval(pl.element().struct.with_fields(role)))
    inner = dtype.inner if isinstance(dtype, pl.List) else None
    names = {field.name.strip().lower() for field in inner.fields} if isinstance(inner, pl.Struct) else set()
    if not (isinstance(inner, pl.Extension) or (names & {"role", "from"} and names & {"content", "value"})):
        return rows
    table = rows.collect()
    records = iterate_records(table.select("messages"))
    chats = [list(map(parse_message, record["messages"] or ())) for record in records]
    return table.with_columns(pl.Series("messages", chats, MESSAGES_DTYPE)).lazy()


def merge_system_turn(chat: Sequence[dict[str, str]]) -> Chat:
    """Prepend the system message of `chat` to its first user message, for templates with no system role."""
    if [message["role"] for message in chat[:2]] != ["system", "user"]:
        return list(chat)
    system, question, *rest = chat
    return [{"role": "user", "content": f"{system['content']}\n\n{question['content']}"}, *rest]


def find_conversation_error(chat: Sequence[Mapping[str, Any]]) -> str | None:
    """Return the reason why `chat` can be neither trained on nor scored, or None if it is valid."""
    if other_roles := {message["role"] for message in chat if message} - {None, "", *ROLES}:
        return "uses tools" if "tool" in other_roles else f"has a role other than {', '.join(ROLES)}"
    if not all(message and message["role"] and message["content"] is not None for message in chat):
        return "a message has no role or no text"
    answers = [message["content"] for message in chat if message["role"] == "assistant"]
    if not answers or not all(answer.strip() for answer in answers):
        return "no answer"
    is_trained = any(message["role"] == "assistant" and message.get("weight") != 0 for message in chat)
    return None if is_trained else "every answer has weight 0"


def find_end_of_turn_id(tokenizer: Any) -> int | None:
    """Return the special token that follows an answer in the chat template of `tokenizer`, if any.

    It often differs from a base model's EOS token.
    """
    return next(iter(_list_end_of_turn_ids(tokenizer)), None)


def _list_end_of_turn_ids(tokenizer: Any) -> list[int]:
    """Cohere 2 has two: it ends the response, then the turn."""
    if not tokenizer.chat_template:
        return []
    messages = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
    try:
        rendered = tokenizer.apply_chat_template(messages, tokenize=False)
    except TemplateError as error:
        raise TiwiziError(f"the model's chat template fails on a question and its answer: {error}") from None
    suffix_ids = tokenizer.encode(rendered.rpartition("Answer")[2], add_special_tokens=False)
    return [token for token in suffix_ids if token in tokenizer.added_tokens_decoder]


def stops_at_end_of_turn(tokenizer: Any, stop_ids: Sequence[int]) -> bool:
    """Tell whether the EOS token or one of `stop_ids` ends a turn in the chat template of `tokenizer`.

    Qwen's base models ship with a chat template that they were not trained on, and do not stop there.
    """
    turn_end_ids = _list_end_of_turn_ids(tokenizer)
    return not turn_end_ids or not {tokenizer.eos_token_id, *stop_ids}.isdisjoint(turn_end_ids[:2])
