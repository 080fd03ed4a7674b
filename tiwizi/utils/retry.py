"""Retries of synchronous HTTP requests, which wait as long as the server requests."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx2
from huggingface_hub.utils import parse_ratelimit_headers
from tenacity import RetryCallState, RetryError, Retrying, retry_if_exception, stop_after_attempt

from tiwizi.errors import TiwiziError
from tiwizi.utils.logging import logger

RETRY_DELAYS: tuple[float, ...] = (1, 3, 9)
"""The minimum wait before each retry, in seconds."""
MAX_RETRY_DELAY = 300
"""The length of the Hub's rate limit window, in seconds."""


class UnreachableError(TiwiziError):
    """Every attempt failed with a transient error, so the caller may fall back on a cache."""


def get_status_code(error: BaseException | None) -> int | None:
    """Return the HTTP status of the response in `error`, or None if it has no response."""
    return getattr(getattr(error, "response", None), "status_code", None)


def is_transient_error(error: BaseException) -> bool:
    """Return whether `error` is a transport error, or HTTP 408, 429 or 5xx."""
    status = get_status_code(error) or 0
    return isinstance(error, httpx2.TransportError) or status in (408, 429) or status >= 500


def call_with_retries[T](
    request: Callable[[], T],
    server: str,
    *,
    should_retry: Callable[[BaseException], bool] = is_transient_error,
    reraise: bool = False,
) -> T:
    """Call `request`, and retry after each of `RETRY_DELAYS`, or later if the response requests it.

    Args:
        request: The function that sends the request.
        server: The name of the server in messages. It must contain no credentials.
        should_retry: Selects the errors to retry. Any other error propagates at once.
        reraise: Whether the last attempt raises its own error instead of `UnreachableError`.
    """

    def log_retry(state: RetryCallState) -> None:
        logger.info(
            f"{server} {_describe_failure(_get_error(state))}; retrying in {state.upcoming_sleep:.0f} s"
        )

    retrying = Retrying(
        retry=retry_if_exception(should_retry),
        stop=stop_after_attempt(len(RETRY_DELAYS) + 1),
        wait=_compute_delay,
        before_sleep=log_retry,
        reraise=reraise,
    )
    try:
        return retrying(request)
    except RetryError as error:
        # The cause is not chained: its text contains the URL, which may be signed.
        raise UnreachableError(
            f"{server} {_describe_failure(error.last_attempt.exception(), 'kept answering')}"
        ) from None


def _get_error(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _describe_failure(error: BaseException | None, verb: str = "answered") -> str:
    status = get_status_code(error)
    return f"{verb} {status}" if status else f"could not be reached ({type(error).__name__})"


def _compute_delay(state: RetryCallState) -> float:
    backoff = RETRY_DELAYS[min(state.attempt_number, len(RETRY_DELAYS)) - 1]
    response = getattr(_get_error(state), "response", None)
    requested_delay = 0 if response is None else _parse_requested_delay(response.headers)
    return min(MAX_RETRY_DELAY, max(backoff, requested_delay))


def _parse_requested_delay(headers: Mapping[str, str]) -> float:
    """Return the seconds in `Retry-After`, which may be a date, or until an exhausted `RateLimit` resets."""
    retry_after = headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0
