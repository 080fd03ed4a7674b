"""Sends requests through the Batch API, and collects the jobs that earlier runs submitted."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import openai

from tiwizi.llm.endpoint import Endpoint
from tiwizi.llm.errors import TIMED_OUT, CallError, CancellationToken, RunAbortedError
from tiwizi.llm.model import Model
from tiwizi.llm.response_cache import BatchJob, CallInfo, CompletionRecord, ResponseCache, parse_completion
from tiwizi.utils.files import hash_text
from tiwizi.utils.logging import logger

MAX_REQUESTS = 50_000
MAX_BYTES = 190_000_000
DEBOUNCE_SECONDS = 0.5
MAX_POLL_SECONDS = 60.0
_TOKEN_LIMIT_CODE = "token_limit_exceeded"
_TERMINAL_STATUSES = ("completed", "expired", "cancelled", "failed")
type Responses = dict[str, dict[str, Any]]
"""The `status_code` and `body` of each response, by `custom_id`."""


def compute_custom_id(body: dict[str, Any], prior_call_count: int) -> str:
    return hash_text(json.dumps([body, prior_call_count]))[:32]


class _TokenLimitError(Exception):
    """The provider rejected a job, unbilled, because too many tokens would be enqueued."""


@dataclass
class _InputFile:
    lines: dict[str, bytes] = field(default_factory=dict)
    calls: dict[str, CallInfo] = field(default_factory=dict)
    byte_count: int = 0


class BatchQueue:
    """Groups concurrent calls to `model` into jobs, each recorded in `cache` before it is created."""

    def __init__(
        self, model: Model, endpoint: Endpoint, cache: ResponseCache, cancellation: CancellationToken
    ) -> None:
        self.model = model.model_copy(update={"batch": True})
        self._endpoint, self._cache, self._cancellation = endpoint, cache, cancellation
        self._sdk = endpoint.sdk.with_options(max_retries=5)
        self._pending: tuple[_InputFile, asyncio.Task[Responses]] | None = None
        # The namespace `batch` lists jobs by `custom_id` alone: only an identical request collects a result.
        self._unindexed_file_ids = {
            custom_id: file_id for file_id, ids in cache.metadata["batch"].items() for custom_id in ids
        }
        self._max_job_size: int | None = None
        """Set once the provider's limit on enqueued tokens is hit. Jobs then run one at a time."""
        self._running_job_count = 0
        self._job_ended = asyncio.Condition()
        self._unindexed_jobs: dict[str, asyncio.Task[Responses | None]] = {}

    def is_in_unindexed_job(self, build_body: Callable[[], dict[str, Any]], call: CallInfo) -> bool:
        """Tell whether `call` was already submitted. `build_body` is skipped if there is no such job."""
        return (
            bool(self._unindexed_file_ids)
            and compute_custom_id(build_body(), call.prior_call_count) in self._unindexed_file_ids
        )

    async def send(self, body: dict[str, Any], call: CallInfo) -> Any:
        """Add `body` to the next job, and return its completion or raise `CallError`."""
        custom_id = compute_custom_id(body, call.prior_call_count)
        try:
            responses = await (self._find_unindexed_job(custom_id) or self._enqueue(custom_id, body, call))
        except openai.APIError as error:
            raise self._convert_error(error) from None
        return _extract_completion(responses or {}, custom_id)

    async def collect(self, job: BatchJob) -> list[CompletionRecord]:
        """Wait for an earlier run's `job`, and return a record for each call that it completed."""
        is_same_endpoint = job.deployment_id == self.model.deployment_id
        try:
            responses = await self._fetch_responses(job.input_file_id)
        except openai.APIError as error:
            if is_same_endpoint:
                raise self._convert_error(error) from None
            responses = None
        if responses is None and not is_same_endpoint:
            return []  # It may be running at its own endpoint, so it stays outstanding.
        records, failed_ids = [], []
        for custom_id, call in job.calls.items():
            try:
                completion = _extract_completion(responses or {}, custom_id)
                records.append(parse_completion(completion, call, self.model))
            except CallError:
                failed_ids.append(custom_id)
        self._cache.mark_batch_calls_failed(job.input_file_id, failed_ids)
        return records

    async def collect_unindexed(self, input_file_id: str) -> list[CompletionRecord] | None:
        """Return the completions of a job that is listed by `custom_id` alone, keyed by that id.

        Return None if the endpoint has no such job, or if it is another model's.
        """
        try:
            first_line = (await self._sdk.files.content(input_file_id)).text.partition("\n")[0]
            body = json.loads(first_line)["body"]
            responses = (
                await self._fetch_responses(input_file_id) if body["model"] == self.model.name else None
            )
        except openai.NotFoundError:
            return None
        except openai.APIError as error:
            raise self._convert_error(error) from None
        records = []
        for custom_id in responses or ():
            with suppress(CallError):
                call = CallInfo(custom_id, 0, self.model.max_tokens, 0, 0, None)
                records.append(
                    parse_completion(_extract_completion(responses or {}, custom_id), call, self.model)
                )
        return None if responses is None else records

    def _convert_error(self, error: openai.APIError) -> RunAbortedError:
        return RunAbortedError(f"the Batch API failed: {self._endpoint.convert_error(error)}")

    def _find_unindexed_job(self, custom_id: str) -> asyncio.Task[Responses | None] | None:
        file_id = self._unindexed_file_ids.pop(custom_id, None)
        if file_id is None:
            return None
        if file_id not in self._unindexed_jobs:
            self._unindexed_jobs[file_id] = asyncio.create_task(self._fetch_responses(file_id))
        return self._unindexed_jobs[file_id]

    def _enqueue(self, custom_id: str, body: dict[str, Any], call: CallInfo) -> asyncio.Task[Responses]:
        request = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
        line = json.dumps(request, ensure_ascii=False).encode() + b"\n"
        if (
            not self._pending
            or len(self._pending[0].lines) == MAX_REQUESTS
            or self._pending[0].byte_count + len(line) > MAX_BYTES
        ):
            input_file = _InputFile()
            self._pending = input_file, asyncio.create_task(self._run_job(input_file))
        input_file, task = self._pending
        input_file.lines[custom_id] = line
        input_file.calls[custom_id] = call
        input_file.byte_count += len(line)
        return task

    async def _run_job(self, input_file: _InputFile) -> Responses:
        line_count = 0
        while line_count < len(input_file.lines):
            line_count = len(input_file.lines)
            await self._cancellation.sleep(DEBOUNCE_SECONDS)
        if self._pending and self._pending[0] is input_file:
            self._pending = None
        responses: Responses = {}
        custom_ids = list(input_file.lines)
        while custom_ids:
            async with self._job_ended:
                await self._job_ended.wait_for(lambda: not (self._max_job_size and self._running_job_count))
            part, was_limited = custom_ids[: self._max_job_size], self._max_job_size is not None
            self._running_job_count += 1
            try:
                responses |= await self._submit_job(input_file, part)
                del custom_ids[: len(part)]
            except _TokenLimitError as error:
                if was_limited and len(part) == 1:
                    raise RunAbortedError(
                        f"{error}; wait for the account's other batches, or omit --batch"
                    ) from None
                # The first failure may be due to concurrent jobs, and says little if its job was small.
                self._max_job_size = (len(part) + 1) // 2 if was_limited else MAX_REQUESTS
                logger.info("The limit on enqueued tokens is reached: sending smaller jobs, one at a time.")
            finally:
                self._running_job_count -= 1
                async with self._job_ended:
                    self._job_ended.notify_all()
        return responses

    async def _submit_job(self, input_file: _InputFile, custom_ids: list[str]) -> Responses:
        self._cancellation.check()
        content = b"".join(input_file.lines[custom_id] for custom_id in custom_ids)
        file_id = (await self._sdk.files.create(file=("batch.jsonl", content), purpose="batch")).id
        calls = {custom_id: input_file.calls[custom_id] for custom_id in custom_ids}
        self._cache.add_batch_job(BatchJob(file_id, self.model.name, self.model.deployment_id, calls))
        try:
            # Never retried: a call that timed out may have created the job.
            batch = await self._endpoint.sdk.batches.create(
                input_file_id=file_id, endpoint="/v1/chat/completions", completion_window="24h"
            )
        except openai.APIStatusError as error:
            if error.code != _TOKEN_LIMIT_CODE:  # Azure reports the limit here, and OpenAI in the job.
                raise
            self._cache.mark_batch_calls_failed(file_id, custom_ids)
            raise _TokenLimitError(self._endpoint.convert_error(error)) from None
        logger.info(
            f"Submitted batch {batch.id} with {len(calls):,} requests. It may take 24 h; a rerun resumes."
        )
        batch = await self._wait_for_terminal_status(batch)
        responses = await self._download_responses(batch)
        completed_ids = {key for key, response in responses.items() if response["status_code"] == 200}
        self._cache.mark_batch_calls_failed(file_id, sorted(calls.keys() - completed_ids))
        if batch.status == "failed":
            errors = (batch.errors and batch.errors.data) or []
            cause = self._endpoint.redact_key(" ".join(error.message or "" for error in errors[:1]))
            is_over_limit = any(error.code == _TOKEN_LIMIT_CODE for error in errors)
            raise (_TokenLimitError if is_over_limit else RunAbortedError)(
                f"batch {batch.id} failed: {cause}"
            )
        return responses

    async def _fetch_responses(self, input_file_id: str) -> Responses | None:
        """Wait for the job that reads `input_file_id`. Return None if the endpoint has no such job."""
        with suppress(openai.NotFoundError):  # Providers delete results after some weeks.
            async for batch in self._sdk.batches.list(limit=100):
                if batch.input_file_id == input_file_id:
                    logger.info(
                        f"Collecting earlier batch {batch.id}. To stop waiting, cancel it at the provider."
                    )
                    return await self._download_responses(await self._wait_for_terminal_status(batch))
        return None

    async def _wait_for_terminal_status(self, batch: openai.types.Batch) -> openai.types.Batch:
        delay = DEBOUNCE_SECONDS
        while batch.status not in _TERMINAL_STATUSES:
            await self._cancellation.sleep(delay)
            delay = min(2 * delay, MAX_POLL_SECONDS)
            batch = await self._sdk.batches.retrieve(batch.id)
        return batch

    async def _download_responses(self, batch: openai.types.Batch) -> Responses:
        results: list[dict[str, Any]] = []
        for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
            text = self._endpoint.redact_key((await self._sdk.files.content(file_id)).text)
            results += map(json.loads, filter(None, text.split("\n")))
        return {result["custom_id"]: result["response"] for result in results if result.get("response")}


def _extract_completion(responses: Responses, custom_id: str) -> Any:
    response = responses.get(custom_id)
    if response is None:
        raise CallError(TIMED_OUT, "the batch ended without a response to this request")
    if response["status_code"] != 200:
        raise CallError.from_response(response["status_code"], response.get("body"), {})
    return response["body"]
