"""--webhook: HTTP POST, signed as the Standard Webhooks specification describes."""

import base64
import hmac
import logging
import re
import ssl
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import HTTPException
from ipaddress import ip_address
from urllib import request
from urllib.parse import SplitResult, quote, unquote_to_bytes, urlsplit

from snap_agent.errors import ConfigError
from snap_agent.history.journal import Message
from snap_agent.sinks.forwarding.forwarder import DeliveryError

log = logging.getLogger(__name__)

REQUEST_TIMEOUT_S = 15.0
MAX_RETRY_AFTER_S = 86_400.0
MIN_KEY_BYTES = 24  # the specification's minimum
OUTAGE_STATUSES = (408, 429, 502, 503, 504)
URL_PUNCTUATION = "%/:?@!$&'()*+,;=[]"


class WebhookTransport:
    """Follows no redirect, which could take an event to a host that the user did not name."""

    def __init__(self, url: str, secret: str | None) -> None:
        """Raises ConfigError, which quotes neither `url` nor `secret`."""
        parts = _parse_url(url)
        authority = parts.netloc.rpartition("@")[2].encode("idna").decode()
        base_url = f"{parts.scheme}://{authority}"
        self.name = f"webhook {base_url}"  # a path or a query may be a credential too
        self.destination = base_url + parts.path
        target = f"{parts.path or '/'}?{parts.query}".removesuffix("?")
        self._url = base_url + quote(target, URL_PUNCTUATION, errors="surrogateescape")
        self._key = None if secret is None else _decode_secret(secret)
        self._headers = {"Content-Type": "application/json", "User-Agent": "snap-agent"}
        if parts.username is not None:
            credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
        self._opener = request.OpenerDirector()
        self._opener.add_handler(request.HTTPHandler())
        if parts.scheme == "https":
            self._opener.add_handler(request.HTTPSHandler(context=ssl.create_default_context()))
        if not _is_loopback(parts.hostname or ""):
            self._opener.add_handler(request.ProxyHandler())
        if not self._key:
            log.warning("%s: requests are unsigned; set webhook_secret in the config", self.name)

    def send_message(self, message: Message) -> None:
        timestamp = str(int(time.time()))
        headers = self._headers | {"webhook-id": message.event_id, "webhook-timestamp": timestamp}
        if self._key:
            content = f"{message.event_id}.{timestamp}.{message.body}".encode()
            signature = base64.b64encode(hmac.digest(self._key, content, "sha256")).decode()
            headers["webhook-signature"] = f"v1,{signature}"
        post = request.Request(self._url, message.body.encode(), headers)
        try:
            with self._opener.open(post, timeout=REQUEST_TIMEOUT_S) as response:
                status, retry_after = response.status, response.headers.get("Retry-After", "")
        except HTTPException as error:  # its text can quote the request
            raise DeliveryError(f"no valid HTTP response ({type(error).__name__})") from None
        except OSError as error:
            raise DeliveryError(str(getattr(error, "reason", None) or error)) from None
        if not HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
            is_rejected = status not in OUTAGE_STATUSES
            raise DeliveryError(
                f"HTTP status {status}", is_rejected, parse_retry_after(retry_after)
            )

    def close(self) -> None:
        pass


def parse_retry_after(value: str) -> float:
    """Return the delay in seconds for a Retry-After header, or 0 if `value` is invalid."""
    delay_s = 0.0
    with suppress(ValueError, OverflowError):
        is_seconds = value.strip().isdecimal()
        delay_s = (
            float(value) if is_seconds else parsedate_to_datetime(value).timestamp() - time.time()
        )
    return min(max(delay_s, 0.0), MAX_RETRY_AFTER_S)


def _parse_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url.strip())
        host = (parts.hostname or "").encode("idna").decode()
        is_valid = parts.scheme in ("http", "https") and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[\w.:%-]+", host):
        raise ConfigError(
            "webhook is not a valid URL. Give https://HOST[:PORT]/PATH, and percent-encode any "
            "punctuation in a password."
        )
    if parts.scheme == "http" and not _is_loopback(host):
        raise ConfigError("webhook uses plain HTTP, which is for loopback only. Use https://.")
    return parts


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _decode_secret(secret: str) -> bytes:
    with suppress(ValueError):
        encoded = secret.strip().removeprefix("whsec_").rstrip("=")
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        if len(key) >= MIN_KEY_BYTES:
            return key
    raise ConfigError(
        f"webhook_secret is not whsec_ followed by {MIN_KEY_BYTES} or more bytes in base64. "
        "`openssl rand -base64 32` prints such a key."
    )
