"""The synchronous client.

Its event loop runs in a background thread, so that replies arrive while the caller computes, and so that it
works in a notebook, which already runs a loop.
"""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Any, Self

from tiwizi.errors import TiwiziError, require_extra
from tiwizi.llm.budget import BudgetTracker
from tiwizi.llm.errors import RunAbortedError
from tiwizi.llm.messages import Reply, Request, Steps
from tiwizi.llm.model import Model, strip_directories
from tiwizi.llm.response_cache import ResponseCache, resolve_reply
from tiwizi.utils.logging import logger, track_progress

if TYPE_CHECKING:
    from tiwizi.llm.executor import RequestExecutor

RESUME_HINT = "Replies so far are cached: run the same command to resume"


class Client:
    """A context manager that sends requests to OpenAI-compatible endpoints and caches their replies.

    Args:
        directory: The directory of the response cache.
        models: The models that requests may use.
        concurrency: The maximum number of calls in flight per endpoint.
        budget: The maximum cost in US dollars, over all runs that share `directory`.
        timeout: Seconds per call.
        cache_only: Send no request and need no API key. An uncached reply has the status `missing`.
    """

    def __init__(
        self,
        directory: str | Path,
        models: Sequence[Model],
        *,
        concurrency: int = 8,
        budget: float | None = None,
        timeout: float = 300,
        cache_only: bool = False,
    ) -> None:
        self._directory, self._models = Path(directory), models
        self._budget, self._timeout, self._cache_only = budget, timeout, cache_only
        self.concurrency = concurrency
        self._executor: RequestExecutor | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            sends_requests = self._models and not self._cache_only
            if sends_requests:
                self._lock_cache(stack)
            self.cache = ResponseCache(self._directory)
            self.tracker = BudgetTracker(self.cache, self._models, self._budget)
            if sends_requests:
                self._start_executor(stack)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def _lock_cache(self, stack: ExitStack) -> None:
        require_extra("synth", "openai", "aiohttp", "filelock")
        from filelock import FileLock, Timeout

        for model in self._models:
            model.get_api_key()  # Report a missing key before any file is created.
        self._directory.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(self._directory / "replies.lock", blocking=False))
        except Timeout:
            raise TiwiziError(
                f"another run is using {self._directory}: each request would be billed twice"
            ) from None

    def _start_executor(self, stack: ExitStack) -> None:
        from tiwizi.llm.executor import RequestExecutor

        self._executor = executor = RequestExecutor(
            self.cache, self.tracker, self._models, self.concurrency, self._timeout
        )
        self.cache.open()
        stack.callback(self.cache.close)
        self._loop = asyncio.new_event_loop()
        thread = Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        stack.callback(self._stop_executor, executor, thread)

    def _stop_executor(self, executor: "RequestExecutor", thread: Thread) -> None:
        self._executor = None
        if executor.in_flight_count:
            logger.info(
                f"Waiting to cache {executor.in_flight_count} replies in flight; Ctrl-C discards them."
            )
        try:
            asyncio.run_coroutine_threadsafe(executor.close(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join()
            self._loop.close()

    def get_cached_reply(self, request: Request) -> Reply | None:
        return resolve_reply(
            self.cache.get_records(request.key), request.model, request.shape, request.max_schema_retries
        )

    def collect_outstanding_jobs(self, *, include_unindexed: bool = False) -> None:
        """Block until earlier runs' batch jobs of this client's models have ended and are cached.

        Format 1 stored jobs without cache keys. `include_unindexed` caches their answers under other keys,
        for a caller that recognizes replies by their content and will not repeat those requests.
        """
        if self._executor and include_unindexed:
            asyncio.run_coroutine_threadsafe(self._executor.collect_unindexed_jobs(), self._loop).result()
        if self._executor:
            asyncio.run_coroutine_threadsafe(self._executor.collect_outstanding_jobs(), self._loop).result()

    def submit(self, request: Request) -> Future[Reply]:
        """Start `request`. Once the run is aborted, an uncached reply has the status `missing`."""
        reply = self.get_cached_reply(request)
        if reply is None and self._executor and not self.abort_reason:
            return asyncio.run_coroutine_threadsafe(self._executor.execute(request), self._loop)
        future: Future[Reply] = Future()
        future.set_result(reply or Reply("missing"))
        return future

    def run_steps[T](self, steps: Steps[T]) -> Future[T | None]:
        """Send each list of requests that `steps` yields, and resume it with their replies.

        The result is its return value, or None if a reply is `missing`. After an uncached reply, `steps` runs
        in the event loop's thread, so it must not block.
        """
        result: Future[T | None] = Future()

        def advance(futures: list[Future[Reply]] | None) -> None:
            try:
                while futures is None or all(future.done() for future in futures):
                    replies = None if futures is None else [future.result() for future in futures]
                    if any(reply.status == "missing" for reply in replies or ()):
                        return result.set_result(None)
                    futures = list(map(self.submit, next(steps) if replies is None else steps.send(replies)))
                pending = next((future for future in futures if not future.done()), futures[0])
                pending.add_done_callback(lambda _: advance(futures))
            except StopIteration as stop:
                result.set_result(stop.value)
            except Exception as error:  # It is raised in the thread that waits for the result.
                result.set_exception(error)

        advance(None)
        return result

    def complete(self, requests: Sequence[Request], *, description: str = "requests") -> list[Reply]:
        """Return the replies to `requests` in order, or raise `RunAbortedError`.

        `description` labels the progress bar.
        """
        futures = [self.submit(request) for request in requests]
        replies = [
            future.result()
            for future in track_progress(futures, description=description, total=len(futures), unit="call")
        ]
        self.raise_if_aborted()
        return replies

    def raise_if_aborted(self) -> None:
        if self.abort_reason:
            raise RunAbortedError(f"{self.abort_reason}. {RESUME_HINT}")

    def abort(self, reason: str) -> None:
        """Start no further call, and report `reason` as `abort_reason`."""
        if self._executor:
            cancellation = self._executor.cancellation
            cancellation.reason = self.abort_reason or RunAbortedError(reason)
            self._loop.call_soon_threadsafe(cancellation.cancel, cancellation.reason)

    @property
    def abort_reason(self) -> RunAbortedError | None:
        return self._executor.cancellation.reason if self._executor else None

    @property
    def can_send(self) -> bool:
        """Whether uncached requests are sent, and `cache` is writable."""
        return self._executor is not None and not self.abort_reason

    def get_usage(self) -> dict[str, dict[str, Any]]:
        """Return each model's calls, tokens, cost (None without a price) and parameter adaptations."""
        adaptations = {
            deployment_id.rpartition(" ")[0]: names
            for deployment_id, names in self.cache.metadata["dialect"].items()
        }
        return {
            strip_directories(name): {
                **usage,
                "cost": usage["cost"] and round(usage["cost"], 6),
                "changes": adaptations.get(name, []),
            }
            for name, usage in sorted(self.tracker.usage.items())
        }
