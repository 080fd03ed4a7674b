"""One endpoint: its connection pool, its concurrency limit and its backoff state."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from typing import Any

import aiohttp
import httpx2
import openai

from tiwizi.llm.errors import NO_CONNECTION, TIMED_OUT, CallError, CancellationToken
from tiwizi.llm.model import OPENAI_URL, Model

MAX_CONSECUTIVE_FAILURES = 5
"""After this many the whole endpoint backs off. Before that, each request backs off by itself."""
_MAX_PLACEHOLDER_KEY_LENGTH = 8
_CONNECT_ERRORS = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_OMIT_ACCOUNT_HEADERS: dict[str, Any] = {"OpenAI-Organization": openai.omit, "OpenAI-Project": openai.omit}


class _Sdk(openai.AsyncOpenAI):
    def platform_headers(self) -> dict[str, str]:
        """Omit the headers that report the user's operating system and architecture."""
        return {}


class Endpoint:
    """The server of `model`, with at most `concurrency` calls in flight and `timeout` seconds for each."""

    def __init__(
        self, model: Model, concurrency: int, timeout: float, cancellation: CancellationToken
    ) -> None:
        self._api_key = model.get_api_key()
        limits = httpx2.Limits(max_connections=None, keepalive_expiry=4)
        self.sdk = _Sdk(
            base_url=model.url,
            # The SDK would read each of these from the environment, and send it to any host.
            api_key=self._api_key or "none",
            admin_api_key="",
            default_headers={} if model.url == OPENAI_URL else _OMIT_ACCOUNT_HEADERS,
            max_retries=0,
            timeout=httpx2.Timeout(timeout, connect=20),
            http_client=openai.DefaultAioHttpClient(limits=limits),
        )
        self._completions_url = f"{model.url}/chat/completions"
        self._cancellation = cancellation
        self._free_slot_count = concurrency
        self._waiters: dict[bool, deque[asyncio.Future[None]]] = {True: deque(), False: deque()}
        self._sequence_numbers = count()
        self._failed_sequence_numbers: set[int] = set()
        self._backoff_deadline = 0.0
        self.has_succeeded = False
        self.failing_keys: set[str] = set()
        """The keys of the requests that have failed since the last success."""

    @asynccontextmanager
    async def acquire_slot(self, *, high_priority: bool) -> AsyncIterator[int]:
        """Wait for a concurrency slot and for any endpoint backoff. Yield the call's sequence number."""
        if self._free_slot_count:
            self._free_slot_count -= 1
        else:
            waiter = asyncio.get_running_loop().create_future()
            self._waiters[high_priority].append(waiter)
            await waiter
        try:
            while (delay := self._backoff_deadline - time.monotonic()) > 0:
                await self._cancellation.sleep(delay)
            yield next(self._sequence_numbers)
        finally:
            if queue := self._waiters[True] or self._waiters[False]:
                queue.popleft().set_result(None)
            else:
                self._free_slot_count += 1

    async def send(self, body: dict[str, Any]) -> Any:
        """Post `body` as a chat completion, and return the decoded response or raise `CallError`."""
        try:
            # The SDK's typed request and response would cost more CPU than the rest of the call.
            response = await self.sdk.post(
                self._completions_url,
                content=json.dumps(body, ensure_ascii=False).encode(),
                cast_to=httpx2.Response,
            )
        except openai.APIError as error:
            raise self.convert_error(error) from None
        try:
            return json.loads(self.redact_key(response.content.decode(errors="replace")), strict=False)
        except ValueError:
            raise CallError(502, "the response is not JSON") from None

    def convert_error(self, error: openai.APIError) -> CallError:
        if isinstance(error, openai.APIStatusError):
            body = json.loads(self.redact_key(json.dumps(error.body)))
            return CallError.from_response(error.status_code, body, error.response.headers)
        cause = self.redact_key(str(error.__cause__ or error))
        # The transport reports a refused or dropped connection as a connect timeout.
        if isinstance(error.__cause__, httpx2.ReadTimeout):
            return CallError(TIMED_OUT, "the request timed out", may_be_billed=True)
        was_sent = not isinstance(error.__cause__ and error.__cause__.__cause__, _CONNECT_ERRORS)
        return CallError(NO_CONNECTION, cause, may_be_billed=was_sent)

    def redact_key(self, text: str) -> str:
        """Remove the API key, which servers quote in errors. A short key is a placeholder, like `ollama`."""
        if self._api_key and len(self._api_key) > _MAX_PLACEHOLDER_KEY_LENGTH:
            return text.replace(self._api_key, "[key]")
        return text

    def record_success(self) -> None:
        self.has_succeeded = True
        self.failing_keys.clear()

    def record_failure(self, key: str, sequence_number: int, delay: float) -> None:
        """Pause the endpoint for `delay` seconds if the calls just before `sequence_number` failed too."""
        self.failing_keys.add(key)
        self._failed_sequence_numbers.add(sequence_number)
        # Counted in the order of sending: errors return faster than completions, so they arrive in bursts.
        preceding = range(sequence_number - MAX_CONSECUTIVE_FAILURES + 1, sequence_number)
        if self._failed_sequence_numbers.issuperset(preceding):
            self._backoff_deadline = max(self._backoff_deadline, time.monotonic() + delay)
