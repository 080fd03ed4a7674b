"""Executes requests in the event loop: builds their bodies, retries them, and adapts rejected parameters."""

import asyncio
import random
import re
from collections import Counter
from collections.abc import Awaitable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, cycle, product
from typing import Any

from tiwizi.llm.batch import BatchQueue
from tiwizi.llm.budget import BudgetTracker
from tiwizi.llm.endpoint import Endpoint
from tiwizi.llm.errors import NO_CONNECTION, RATE_LIMITED, CallError, CancellationToken, RunAbortedError
from tiwizi.llm.messages import Reply, Request, build_strict_schema
from tiwizi.llm.model import Model
from tiwizi.llm.response_cache import (
    BatchJob,
    CallInfo,
    CompletionRecord,
    ResponseCache,
    parse_completion,
    resolve_reply,
)
from tiwizi.utils.logging import logger

# Each adaptation, with a pattern for the errors that require it. The names are stored in the response cache.
ADAPTATIONS = {
    "max_completion_tokens": r"\bmax_tokens",
    "no temperature": r"temperature",
    "no json_schema": r"response_format|json.schema|structured output",
    "no response_format": r"response_format|json.object|json mode",
    "no system message": r"system (role|message|prompt)|role.*system|developer instruction",
}
_TOO_LARGE = re.compile(r"too (large|long|high)|at most|(less|greater) than|exceed|maximum", re.I)
_REMINDER = "\n\nYour last reply was not the JSON object asked for. Reply with that object and nothing else."
INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 60.0
MAX_ERRORS = 7
MAX_RATE_LIMITS = 30
MAX_TRUNCATED_FRACTION = 0.02
MIN_MAX_TOKENS = 256
"""`max_tokens` is halved down to this value while a server rejects it as too large."""


def build_request_body(
    request: Request, adaptations: Collection[str], max_tokens: int, *, add_reminder: bool
) -> dict[str, Any]:
    """Return the chat completion body of `request`. `add_reminder` is for the retry of a malformed reply."""
    texts = [*chain(*request.history), request.user + (_REMINDER if add_reminder else "")]
    messages = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]
    if request.system and "no system message" in adaptations:
        messages[0]["content"] = f"{request.system}\n\n{texts[0]}"
    elif request.system:
        messages.insert(0, {"role": "system", "content": request.system})
    body: dict[str, Any] = {
        "model": request.model.name,
        "messages": messages,
        # `max_tokens` is the default because Ollama silently ignores the newer name.
        "max_completion_tokens" if "max_completion_tokens" in adaptations else "max_tokens": max_tokens,
    }
    if request.effective_temperature is not None and "no temperature" not in adaptations:
        body["temperature"] = request.effective_temperature
    if request.shape and "no json_schema" not in adaptations:
        schema = {
            "name": request.shape.__name__,
            "strict": True,
            "schema": build_strict_schema(request.shape),
        }
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif request.shape and "no response_format" not in adaptations:
        body["response_format"] = {"type": "json_object"}
    return body | request.model.parameters


def is_max_tokens_too_large(error: CallError) -> bool:
    text = f"{error.code} {error.message}"
    mentions_max_tokens = re.search(r"max_(\w+_)?tokens|in the completion|requested \d+ output tokens", text)
    return error.status in (400, 422) and bool(mentions_max_tokens and _TOO_LARGE.search(text))


def find_adaptation(error: CallError, applied: Collection[str]) -> str | None:
    """Return the first adaptation that matches `error` and is not among those already `applied`."""
    if error.status not in (400, 422, 501) or is_max_tokens_too_large(error):
        return None
    text = f"{error.code} {error.message}"
    matching = (name for name, pattern in ADAPTATIONS.items() if re.search(pattern, text, re.I))
    return next((name for name in matching if name not in applied), None)


class RequestExecutor:
    """Calls `models` within the budget of `tracker`, and writes each completion to `cache`.

    `concurrency` limits the calls in flight per endpoint, and `timeout` the seconds per call.
    """

    def __init__(
        self,
        cache: ResponseCache,
        tracker: BudgetTracker,
        models: Sequence[Model],
        concurrency: int,
        timeout: float,
    ) -> None:
        self._cache, self._tracker = cache, tracker
        self.cancellation = CancellationToken()
        model_by_endpoint = {(model.url, model.key_variable): model for model in models}
        self._endpoints = {
            key: Endpoint(model, concurrency, timeout, self.cancellation)
            for key, model in model_by_endpoint.items()
        }
        self._batch_queues = {
            model.deployment_id: BatchQueue(model, self._get_endpoint(model), cache, self.cancellation)
            for model in models
        }
        self._collection: asyncio.Task[None] | None = None
        self._collection_lock = asyncio.Lock()
        self._tasks: dict[str, asyncio.Task[Reply | None]] = {}
        self._warnings: set[tuple[str, str]] = set()
        self.in_flight_count = 0

    async def execute(self, request: Request) -> Reply:
        """Return the final reply to `request`. Concurrent requests with the same key share their calls."""
        if request.key not in self._tasks:
            task = asyncio.create_task(self._cancel_on_fatal_error(self._call_until_resolved(request)))
            task.add_done_callback(lambda _: self._tasks.pop(request.key))
            self._tasks[request.key] = task
        return await self._tasks[request.key] or Reply("missing")

    async def collect_outstanding_jobs(self) -> None:
        """Wait, once, for earlier runs' batch jobs of this run's models, and cache all their results."""
        self._collection = self._collection or asyncio.create_task(self._collect_jobs())
        # The lock is fair. Without it, a caller that arrives as the task ends overtakes those waiting.
        async with self._collection_lock:
            await self._collection

    async def collect_unindexed_jobs(self) -> None:
        """Cache the uncollected answers of the jobs in the namespace `batch`, which has no cache keys."""
        texts = {record.text for records in self._cache.records.values() for record in records}
        for file_id, queue in product(list(self._cache.metadata["batch"]), self._batch_queues.values()):
            if file_id in self._cache.metadata["batch_collected"]:
                continue
            if (records := await self._cancel_on_fatal_error(queue.collect_unindexed(file_id))) is not None:
                for record in records:
                    if record.outcome == "answered" and record.text not in texts:
                        self._add_record(record)
                self._cache.set_metadata("batch_collected", file_id, True)

    async def close(self) -> None:
        """Start no further call, and wait for those in flight, which are billed."""
        self.cancellation.cancel(RunAbortedError("the client is closed"))
        await asyncio.gather(*self._tasks.values(), *filter(None, [self._collection]), return_exceptions=True)
        for endpoint in self._endpoints.values():
            await endpoint.sdk.close()

    def _get_endpoint(self, model: Model) -> Endpoint:
        return self._endpoints[model.url, model.key_variable]

    async def _cancel_on_fatal_error[T](self, operation: Awaitable[T]) -> T | None:
        try:
            return await operation
        except RunAbortedError as reason:
            self.cancellation.cancel(reason)
        except OSError as error:
            self.cancellation.cancel(RunAbortedError(f"cannot write {self._cache.path}: {error.strerror}"))
        return None

    async def _collect_jobs(self) -> None:
        jobs = self._cache.find_outstanding_jobs()
        await asyncio.gather(*(self._cancel_on_fatal_error(self._collect_job(job)) for job in jobs))
        self._tracker.update_outstanding_cost()

    async def _collect_job(self, job: BatchJob) -> None:
        # A model's URL may have changed since the job was submitted.
        same_name = (queue for queue in self._batch_queues.values() if queue.model.name == job.model)
        if queue := self._batch_queues.get(job.deployment_id) or next(same_name, None):
            for record in await queue.collect(job):
                self._add_record(record)

    def _add_record(self, record: CompletionRecord) -> None:
        self._cache.add_record(record)
        self._tracker.add_usage(record)

    async def _call_until_resolved(self, request: Request) -> Reply:
        # Those jobs may hold this request's reply, and their cost decides what is left of the budget.
        await self.collect_outstanding_jobs()
        model, error_counts, accepted_max_tokens = request.model, Counter[str](), None
        while True:
            records = self._cache.get_records(request.key)
            if request.accepts_truncation and records and records[-1].outcome == "truncated":
                return Reply("truncated", records[-1].text)
            if reply := resolve_reply(records, model, request.shape, request.max_schema_retries):
                return reply
            truncated_at = max((record.cap for record in records if record.outcome == "truncated"), default=0)
            max_tokens = accepted_max_tokens or self._choose_max_tokens(request, truncated_at)
            if max_tokens <= truncated_at:
                return Reply("truncated")
            try:
                delay = await self._call(request, max_tokens, error_counts)
            except CallError as error:
                if is_max_tokens_too_large(error) and max_tokens // 2 >= MIN_MAX_TOKENS:
                    accepted_max_tokens = max_tokens // 2
                    continue
                self._warn_once(model, error)
                return Reply("failed" if error.is_retryable else "rejected", str(error))
            if delay:
                await self.cancellation.sleep(delay)

    def _choose_max_tokens(self, request: Request, truncated_at: int) -> int:
        model, usage = request.model, self._tracker.usage.get(request.model.name)
        # A reasoning model needs more than a short reply's tokens, and each truncated call is billed.
        is_often_truncated = usage and usage["truncated"] > MAX_TRUNCATED_FRACTION * usage["calls"]
        if request.initial_max_tokens and not truncated_at and not is_often_truncated:
            return min(request.initial_max_tokens, model.max_tokens)
        return max(model.max_tokens, 2 * truncated_at)

    async def _call(self, request: Request, max_tokens: int, error_counts: Counter[str]) -> float:
        """Make one call. Return the seconds to wait before a retry, or raise a final `CallError`."""
        records = self._cache.get_records(request.key)
        queue = self._batch_queues[request.model.deployment_id]
        call = CallInfo.from_request(request, max_tokens, len(records))
        build_body = partial(
            build_request_body,
            request,
            max_tokens=max_tokens,
            add_reminder=any(record.text for record in records if record.outcome == "answered"),
        )
        # An earlier run's batch job is collected even by a run without `batch`.
        if queue.is_in_unindexed_job(lambda: build_body(self._get_adaptations(request.model)), call):
            request = replace(request, model=request.model.model_copy(update={"batch": True}))
        model, endpoint = request.model, self._get_endpoint(request.model)
        high_priority = request.high_priority or bool(error_counts)
        slot = nullcontext(0) if model.batch else endpoint.acquire_slot(high_priority=high_priority)
        async with slot as sequence_number, self._tracker.reserve(call):
            self.cancellation.check()
            body = build_body(adaptations := self._get_adaptations(model))
            self.in_flight_count += not model.batch
            try:
                with nullcontext() if model.batch else self._tracker.track_in_flight(call):
                    completion = await (queue.send(body, call) if model.batch else endpoint.send(body))
                    record = parse_completion(completion, call, model)
            except CallError as error:
                if adaptation := find_adaptation(error, adaptations):
                    self._add_adaptation(model, adaptation)
                    return 0
                delay = self._compute_retry_delay(error, model, error_counts)
                endpoint.record_failure(request.key, sequence_number, delay)
                return 0 if model.batch else delay
            finally:
                self.in_flight_count -= not model.batch
            endpoint.record_success()
            self._add_record(record)
        if record.outcome == "prompt_cut":
            raise CallError(
                413,
                f"the server truncated a prompt to {record.tokens_in} tokens: increase its context length "
                "(OLLAMA_CONTEXT_LENGTH, llama-server -c) and run again",
            )
        return 0

    def _compute_retry_delay(self, error: CallError, model: Model, error_counts: Counter[str]) -> float:
        """Count `error` in the request's `error_counts`, and raise if it must not be retried."""
        endpoint = self._get_endpoint(model)
        error.raise_if_fatal(model, has_succeeded=endpoint.has_succeeded)
        if not error.is_retryable:
            raise error
        category = "rate_limit" if error.status == RATE_LIMITED else "other"
        error_counts[category] += 1
        if error.status == NO_CONNECTION and not endpoint.has_succeeded and error_counts["other"] > 2:
            raise RunAbortedError(
                f"cannot connect to {model.host} for {model.name}: is the server running? ({error})"
            )
        if error_counts["rate_limit"] >= MAX_RATE_LIMITS:
            raise RunAbortedError(
                f"{model.name} returned HTTP 429 on {MAX_RATE_LIMITS} attempts; "
                f"reduce --concurrency or retry later ({error})"
            )
        if error_counts["other"] >= MAX_ERRORS:
            if len(endpoint.failing_keys) > 2 or error.status == NO_CONNECTION:
                raise RunAbortedError(f"{model.host} failed {MAX_ERRORS} attempts for {model.name} ({error})")
            raise error
        backoff = min(INITIAL_BACKOFF_SECONDS * 2.0 ** (error_counts[category] - 1), MAX_BACKOFF_SECONDS)
        return error.retry_after or backoff * random.uniform(0.75, 1.25)

    def _get_adaptations(self, model: Model) -> list[str]:
        return list(self._cache.metadata["dialect"].get(model.deployment_id, []))

    def _add_adaptation(self, model: Model, adaptation: str) -> None:
        if adaptation not in (adaptations := self._get_adaptations(model)):
            self._cache.set_metadata("dialect", model.deployment_id, [*adaptations, adaptation])
            logger.info(f"{model.name} rejected a parameter; retrying with: {adaptation}")

    def _warn_once(self, model: Model, error: CallError) -> None:
        if (key := (model.name, str(error.status))) not in self._warnings:
            self._warnings.add(key)
            logger.warning(f"A request to {model.name} failed: {error}")
