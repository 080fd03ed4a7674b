import time
from email.utils import formatdate
from unittest.mock import Mock

import httpx2
import pytest

from tiwizi.utils.retry import UnreachableError, call_with_retries


@pytest.fixture
def delays(monkeypatch):
    monkeypatch.setattr("time.sleep", (recorded := []).append)
    return recorded


def build_error(status, headers=None):
    request = httpx2.Request("GET", "https://example.org/file?signature=secret")
    response = httpx2.Response(status, headers=headers, request=request)
    return httpx2.HTTPStatusError(str(request.url), request=request, response=response)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({}, 1),
        ({"Retry-After": "40"}, 40),
        ({"Retry-After": "86400"}, 300),
        ({"Retry-After": "soon"}, 1),
        ({"Retry-After": formatdate(0, usegmt=True)}, 1),
        ({"RateLimit": '"api";r=0;t=55'}, 55),
        ({"RateLimit": '"api";r=7;t=55'}, 1),
    ],
)
def test_the_delay_follows_the_response_headers(delays, headers, expected):
    assert call_with_retries(Mock(side_effect=[build_error(429, headers), "body"]), "server") == "body"
    assert delays == [expected]


def test_retry_after_may_be_a_date(delays):
    error = build_error(503, {"Retry-After": formatdate(time.time() + 60, usegmt=True)})
    call_with_retries(Mock(side_effect=[error, None]), "server")
    assert delays == [pytest.approx(60, abs=5)]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (build_error(502), "kept answering 502"),
        (httpx2.ConnectError(""), r"could not be reached \(ConnectError\)"),
    ],
)
def test_four_transient_failures_raise_unreachable_error(delays, error, message):
    with pytest.raises(UnreachableError, match=f"^server {message}$"):
        call_with_retries(Mock(side_effect=error), "server")
    assert delays == [1, 3, 9]
    with pytest.raises(type(error)):
        call_with_retries(Mock(side_effect=error), "server", reraise=True)


@pytest.mark.parametrize("error", [build_error(404), ValueError(), KeyboardInterrupt()])
def test_other_errors_are_not_retried(delays, error):
    with pytest.raises(type(error)):
        call_with_retries(Mock(side_effect=error), "server")
    assert delays == []
