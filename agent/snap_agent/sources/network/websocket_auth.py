"""Authorization of the WebSocket handshake."""

import base64
import hmac
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import parse_qsl, urlsplit

from websockets.http11 import Request

FORWARDING_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "Via")


def check_authorization(request: Request, token: str | None) -> tuple[HTTPStatus, str] | None:
    """Return the HTTP status and reason for rejecting `request`, or None to accept it."""
    if not all(
        _is_trusted_origin(origin, request, token) for origin in request.headers.get_all("Origin")
    ):
        return HTTPStatus.FORBIDDEN, "its Origin header is that of a web page"
    if token:
        return (
            None
            if _has_valid_token(request, token)
            else (HTTPStatus.UNAUTHORIZED, "the token is missing or wrong")
        )
    if any(header in request.headers for header in FORWARDING_HEADERS):
        return HTTPStatus.FORBIDDEN, "it has a proxy's forwarding header, and no token is set"
    return None


def _is_trusted_origin(origin: str, request: Request, token: str | None) -> bool:
    """FreeSWITCH sends the URL that it dials as Origin. A browser sends its page's."""
    try:
        url = urlsplit(origin)
        if url.scheme in ("ws", "wss"):  # no page has such an origin
            return True
        if [url.netloc] != request.headers.get_all("Host"):
            return False
        # DNS rebinding lets a page match Host with its own name, but it lacks the token.
        return bool(token or url.hostname == "localhost" or ip_address(url.hostname or ""))
    except ValueError:
        return False


def split_target(request: Request) -> tuple[str, dict[str, str]]:
    """Return the path and the query parameters of `request`."""
    path, _, query = request.path.partition("?")
    return path, dict(parse_qsl(query))


def _has_valid_token(request: Request, token: str) -> bool:
    path, query = split_target(request)
    header_tokens = (
        candidate
        for value in request.headers.get_all("Authorization")
        for candidate in _parse_authorization(value)
    )
    # Twilio's stream URL can have no query and no headers, hence the path.
    candidates = [*header_tokens, query.get("token", ""), path.rpartition("/")[2]]
    return any(
        hmac.compare_digest(candidate.encode(errors="replace"), token.encode())
        for candidate in candidates
    )


def _parse_authorization(value: str) -> list[str]:
    """Return a bearer token, or the user name and the password of HTTP Basic."""
    scheme, _, credentials = value.rpartition(" ")
    if scheme.strip().lower() != "basic":
        return [credentials]
    try:
        return base64.b64decode(credentials).decode(errors="replace").split(":", 1)
    except ValueError:
        return []
