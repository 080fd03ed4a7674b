"""The response cache: an append-only JSONL file with a record for each billed call."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel

from tiwizi.errors import check_format_version
from tiwizi.llm.errors import CallError
from tiwizi.llm.messages import Reply, Request, parse_json_object, strip_thinking
from tiwizi.llm.model import Model

FORMAT = 1
CACHE_FILENAME = "replies.jsonl"
MAX_TOKENS_MULTIPLIER = 4
"""A truncated reply is retried with `max_tokens` doubled, up to this multiple of the model's own."""
FALLBACK_BYTES_PER_TOKEN = 3.0
"""For a server that reports no usage. Qwen's has 3.2 on Persian, 2.3 on Kabyle, 4.1 on English."""
_COMMON_CONTEXT_LENGTHS = tuple(2**exponent for exponent in range(11, 19))


class CompletionRecord(NamedTuple):
    """One billed call. The field names are the stored format."""

    key: str
    model: str
    outcome: Literal["answered", "truncated", "refused", "prompt_cut"]
    text: str
    """Empty unless `outcome` is `answered` or `truncated`."""
    cap: int
    """The `max_tokens` of the call."""
    tokens_in: int
    tokens_out: int
    cost: float | None


class CallInfo(NamedTuple):
    """What is needed to budget a call and record its completion. Stored, in this order, for batch jobs."""

    key: str
    prior_call_count: int
    """The number of records that `key` had when the call was made."""
    max_tokens: int
    prompt_bytes: int
    prompt_words: int
    max_cost: float | None

    @classmethod
    def from_request(cls, request: Request, max_tokens: int, prior_call_count: int = 0) -> Self:
        # No tokenizer produces more tokens than the prompt has bytes.
        prompt_bytes = sum(
            len(text.encode()) for text in (request.system, *chain(*request.history), request.user)
        )
        max_cost = request.model.compute_cost(prompt_bytes, max_tokens)
        return cls(
            request.key, prior_call_count, max_tokens, prompt_bytes, len(request.user.split()), max_cost
        )


class BatchJob(NamedTuple):
    """A submitted batch job, with those of its `calls` (by `custom_id`) that have no result yet."""

    input_file_id: str
    model: str
    deployment_id: str
    calls: dict[str, CallInfo]


class ResponseCache:
    """The records and metadata in `directory`. Readable at once, and writable after `open()`."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / CACHE_FILENAME
        self.records: dict[str, list[CompletionRecord]] = defaultdict(list)
        self.metadata: dict[str, dict[str, Any]] = defaultdict(dict)
        """Values by namespace and name, in the order in which they were last written."""
        if self.path.exists():
            self._load()

    def _load(self) -> None:
        with self.path.open("rb") as lines:
            for line in lines:
                try:
                    entry = json.loads(line)
                except ValueError:
                    continue  # A killed process wrote part of a line: that call is repeated.
                check_format_version(entry.get("format", FORMAT), FORMAT, self.path)
                if "key" in entry:
                    record = CompletionRecord(*(entry[field] for field in CompletionRecord._fields))
                    self.records[record.key].append(record)
                elif "note" in entry:
                    self._update_metadata(entry["note"], entry["name"], entry["value"])

    def open(self) -> None:
        self._file = self.path.open("ab")
        # The newline terminates a partial line left by a killed process.
        self._file.write(b"\n" if self._file.tell() else b"")
        self._append({"format": FORMAT})

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def get_records(self, key: str) -> list[CompletionRecord]:
        return self.records.get(key, [])

    def add_record(self, record: CompletionRecord) -> None:
        self._append(record._asdict())
        self.records[record.key].append(record)

    def set_metadata(self, namespace: str, name: str, value: object) -> None:
        self._append({"note": namespace, "name": name, "value": value})
        self._update_metadata(namespace, name, value)

    def add_batch_job(self, job: BatchJob) -> None:
        fields = {"model": job.model, "deployment_id": job.deployment_id, "calls": job.calls}
        self.set_metadata("batch_job", job.input_file_id, fields)

    def mark_batch_calls_failed(self, input_file_id: str, custom_ids: Sequence[str]) -> None:
        """Record that the job ended without a billed result for `custom_ids`."""
        if custom_ids:
            earlier = self.metadata["batch_failures"].get(input_file_id, [])
            self.set_metadata("batch_failures", input_file_id, [*earlier, *custom_ids])

    def find_outstanding_jobs(self) -> list[BatchJob]:
        """Return the batch jobs that have calls with neither a record nor a recorded failure."""
        jobs = []
        for input_file_id, fields in self.metadata["batch_job"].items():
            failed_ids = set(self.metadata["batch_failures"].get(input_file_id, ()))
            calls = {custom_id: CallInfo(*call) for custom_id, call in fields["calls"].items()}
            outstanding = {
                custom_id: call
                for custom_id, call in calls.items()
                if custom_id not in failed_ids and len(self.get_records(call.key)) <= call.prior_call_count
            }
            if outstanding:
                jobs.append(BatchJob(input_file_id, fields["model"], fields["deployment_id"], outstanding))
        return jobs

    def _update_metadata(self, namespace: str, name: str, value: object) -> None:
        self.metadata[namespace].pop(name, None)
        self.metadata[namespace][name] = value

    def _append(self, entry: dict[str, Any]) -> None:
        self._file.write(json.dumps(entry, ensure_ascii=False).encode() + b"\n")
        self._file.flush()


def parse_completion(completion: Any, call: CallInfo, model: Model) -> CompletionRecord:
    """Convert `completion`, the response body of `call`, to a record priced for `model`."""
    try:
        choice = completion["choices"][0]
        if (finish_reason := choice.get("finish_reason")) == "error":  # The text is partial.
            raise CallError.from_response(200, choice.get("error") or completion.get("error"), {})
        message = choice["message"]
        content = message.get("content") or ""
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        text = text.encode(errors="replace").decode()
        usage = completion.get("usage") or {}
        prompt_tokens = int(usage.get("prompt_tokens") or 0)
        tokens_out = int(usage.get("completion_tokens") or len(text.encode()) / FALLBACK_BYTES_PER_TOKEN)
        # Some providers bill reasoning tokens but report them only in the total.
        tokens_out = max(tokens_out, int(usage.get("total_tokens") or 0) - prompt_tokens)
    except (LookupError, TypeError, AttributeError, ValueError):
        # Routers forward a provider's error with status 200.
        raise CallError.from_response(200, completion, {}) from None
    tokens_in = prompt_tokens or int(call.prompt_bytes / FALLBACK_BYTES_PER_TOKEN)
    cost = model.compute_cost(tokens_in, tokens_out)
    record = CompletionRecord(
        call.key, model.name, "answered", "", call.max_tokens, tokens_in, tokens_out, cost
    )
    if message.get("refusal") or finish_reason == "content_filter":
        return record._replace(outcome="refused")
    if _is_prompt_truncated(call, prompt_tokens, completion.get("system_fingerprint")):
        return record._replace(outcome="prompt_cut")
    if finish_reason == "length":
        return record._replace(outcome="truncated", text=strip_thinking(text))
    return record._replace(text=strip_thinking(text))


def _is_prompt_truncated(call: CallInfo, prompt_tokens: int, fingerprint: str | None) -> bool:
    """Ollama truncates a prompt to its context length or half of it, and only `prompt_tokens` shows it."""
    if prompt_tokens < _COMMON_CONTEXT_LENGTHS[0] // 2:
        return False
    has_truncated_length = any(
        prompt_tokens in (length - 1, length)
        or (prompt_tokens - length // 2 in (2, 3) and call.prompt_bytes > length)
        for length in _COMMON_CONTEXT_LENGTHS
    )
    return prompt_tokens < call.prompt_words or (has_truncated_length and fingerprint in (None, "fp_ollama"))


def resolve_reply(
    records: Sequence[CompletionRecord], model: Model, schema: type[BaseModel] | None, max_retries: int = 0
) -> Reply | None:
    """Return the final reply that one request's `records` give, or None if it needs another call.

    A reply that does not match `schema` is final after `max_retries` further calls.
    """
    if not records:
        return None
    last = records[-1]
    if last.outcome == "answered":
        if schema is None or parse_json_object(last.text, schema) is not None:
            return Reply("ok", last.text)
        answer_count = sum(record.outcome == "answered" for record in records)
        return Reply("malformed", last.text) if answer_count > max_retries else None
    if last.outcome == "refused":
        return Reply("refused")
    if last.outcome == "truncated" and last.cap >= MAX_TOKENS_MULTIPLIER * model.max_tokens:
        return Reply("truncated")
    return None
