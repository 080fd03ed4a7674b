"""Classifies an endpoint's errors: retry the request, fail the request, or abort the run."""

import asyncio
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Self

from tiwizi.errors import TiwiziError
from tiwizi.llm.model import Model

NO_CONNECTION = 0
TIMED_OUT = 408
RATE_LIMITED = 429
MAX_RETRY_AFTER_SECONDS = 900
"""A longer `Retry-After` indicates a daily quota, and aborts the run."""
_OUT_OF_CREDIT = re.compile(
    r"insufficient.(quota|credit|balance|funds)|credit balance|billing.hard.limit", re.I
)
_INVALID_KEY = re.compile(r"API.key.(?:not valid|invalid|expired)|pass a valid API key", re.I)


class RunAbortedError(TiwiziError):
    """No further request can be sent. Every reply so far is cached, so a rerun resumes."""


class CancellationToken:
    """After `cancel()`, `check()` and `sleep()` raise `RunAbortedError`."""

    def __init__(self) -> None:
        self.reason: RunAbortedError | None = None
        self._cancelled = asyncio.Event()

    def cancel(self, reason: RunAbortedError) -> None:
        self.reason = self.reason or reason
        self._cancelled.set()

    def check(self) -> None:
        if self.reason:
            raise RunAbortedError(*self.reason.args)

    async def sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._cancelled.wait(), seconds)
        self.check()


@dataclass
class CallError(Exception):
    """One call failed. `status` is its HTTP status, or `NO_CONNECTION`."""

    status: int
    message: str
    code: str = ""
    """The `code`, `type` and `param` fields of the error body."""
    retry_after: float | None = None
    may_be_billed: bool = False
    """The request was sent and no response arrived."""

    @classmethod
    def from_response(cls, status: int, body: Any, headers: Mapping[str, str]) -> Self:
        """Parse an error `body`. With `status` 200, a router forwarded it, and its `code` is the status."""
        body = body[0] if isinstance(body, list) and body else body  # Gemini sends a list.
        error = body.get("error", body) if isinstance(body, dict) else body
        error = error if isinstance(error, dict) else {"message": str(error or "no details")}
        if status == 200:
            status = error["code"] if error.get("code") in range(400, 600) else 502
        code = " ".join(str(error.get(field) or "") for field in ("code", "type", "param"))
        message, metadata = str(error.get("message") or error), error.get("metadata")
        if isinstance(metadata, dict) and metadata.get("raw"):  # OpenRouter's message is generic.
            message += f": {metadata['raw']}"
        return cls(status, message, code, _parse_retry_after(headers))

    @property
    def is_retryable(self) -> bool:
        return self.status in (NO_CONNECTION, TIMED_OUT, 409, RATE_LIMITED) or self.status >= 500

    def raise_if_fatal(self, model: Model, *, has_succeeded: bool) -> None:
        """Raise `RunAbortedError` if every request to `model` would fail in the same way.

        `has_succeeded` tells whether the endpoint has completed any call in this run.
        """
        response = f"{model.host} returned: {self}"
        if self.status == 402 or _OUT_OF_CREDIT.search(f"{self.code} {self.message}"):
            raise RunAbortedError(f"the account for {model.name} is out of credit ({response})")
        # Some routers return 403 for a single prompt that their moderation flags.
        is_forbidden = self.status == 403 and not has_succeeded and "flagged" not in self.message
        if self.status == 401 or is_forbidden or (self.status == 400 and _INVALID_KEY.search(self.message)):
            remedy = f"check {model.key_variable}" if model.key_variable else "give --api-key-env"
            raise RunAbortedError(f"the API key for {model.name} was rejected: {remedy} ({response})")
        if self.status in (404, 405) or "model_not_found" in self.code or "not a valid model" in self.message:
            raise RunAbortedError(
                f"the endpoint has no model '{model.name}': check the name, and that the URL ends in /v1 "
                f"({response})"
            )
        if (self.retry_after or 0) > MAX_RETRY_AFTER_SECONDS:
            raise RunAbortedError(
                f"{model.name} is rate-limited for another {self.retry_after:.0f} s ({response})"
            )

    def __str__(self) -> str:
        return " ".join(f"{self.status or ''} {self.message}".split())[:300]


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds. `headers` may give milliseconds, seconds or an HTTP date."""
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(header, "")):
            return float(headers[header]) * unit
    try:
        return max(0.0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    except ValueError:
        return None
