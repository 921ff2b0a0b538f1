"""Retries hub requests after transient failures, with exponential backoff."""

import logging
import random
from collections.abc import Callable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from time import sleep, time
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

BACKOFF_DELAYS_S = (1, 2, 4, 8, 16)
MAX_JITTER_FRACTION = 0.25  # keeps machines that start together from retrying together
MAX_RETRY_AFTER_S = 600  # twice the length of the hub's rate limit window
# Matched by name: huggingface_hub raises these from httpx in 1.x, and from httpx2 in 2.x.
TRANSPORT_ERROR_NAMES = {"NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError"}


def call_with_retries(request: Callable[[], Result]) -> Result:
    """Return `request()`, calling it again after each transient failure.

    Each delay is the next of BACKOFF_DELAYS_S, or the response's Retry-After if that is longer.
    Raises the last error if it is permanent, if the retries are exhausted, or if Retry-After
    exceeds MAX_RETRY_AFTER_S.
    """
    for retry_number, backoff_s in enumerate(BACKOFF_DELAYS_S, 1):
        try:
            return request()
        except Exception as error:
            retry_after_s = _parse_retry_after_s(error)
            if not is_transient(error) or retry_after_s > MAX_RETRY_AFTER_S:
                raise
            delay_s = max(backoff_s * random.uniform(1, 1 + MAX_JITTER_FRACTION), retry_after_s)
            log.info(
                "download failed (%s); retry %d of %d in %.0f s",
                *(format_cause(error), retry_number, len(BACKOFF_DELAYS_S), delay_s),
            )
        sleep(delay_s)
    return request()


def is_transient(error: BaseException) -> bool:
    """Return whether the request that raised `error` may succeed later without any change."""
    cause = _unwrap_error(error)
    if isinstance(cause, HfHubHTTPError):
        status = cause.response.status_code
        return status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500
    return any(base.__name__ in TRANSPORT_ERROR_NAMES for base in type(cause).__mro__)


def format_cause(error: BaseException) -> str:
    """Return a short description of `error` without its URL, which may contain a signature."""
    cause = _unwrap_error(error)
    if isinstance(cause, HfHubHTTPError):
        return f"HTTP status {cause.response.status_code}"
    return getattr(cause, "strerror", None) or type(cause).__name__


def _unwrap_error(error: BaseException) -> BaseException:
    """`hf_hub_download` wraps a failed metadata request in LocalEntryNotFoundError."""
    return (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error


def _parse_retry_after_s(error: BaseException) -> float:
    """Return the delay in the Retry-After header (seconds or an HTTP date), or 0."""
    cause = _unwrap_error(error)
    if isinstance(cause, HfHubHTTPError):
        value = cause.response.headers.get("Retry-After", "")
        with suppress(ValueError, OverflowError):
            return mktime_tz(date) - time() if (date := parsedate_tz(value)) else int(value)
    return 0
