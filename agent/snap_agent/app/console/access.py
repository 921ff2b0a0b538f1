"""Admits only the user who started the console.

Every path begins with a secret. It is not a cookie, which a browser would also send to any other
user's server on the same host. On Linux, where `ps` shows a browser's arguments to every user, the
peer socket's owner is checked too.
"""

import hmac
import os
import socket
import sys
from pathlib import Path

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

REJECTION = "Access denied. Run `snap-agent console` as its user, and open the URL that it prints."
RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; "
        "media-src 'self'; connect-src 'self'; base-uri 'self'; form-action 'self'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
TCP_ESTABLISHED = "01"
IPV4_MAPPED_PREFIX = bytes(10) + b"\xff\xff"


class AccessControl:
    """ASGI middleware. A rejected request's body is never read."""

    def __init__(self, app: ASGIApp, secret: str, port: int) -> None:
        self._app, self._prefix = app, f"/{secret}/".encode()
        self._hosts = {f"{name}:{port}".removesuffix(":80") for name in ("127.0.0.1", "localhost")}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(RESPONSE_HEADERS)
                # Only static files have an ETag. The browser's disk cache must hold no call.
                headers["Cache-Control"] = "max-age=86400" if "etag" in headers else "no-store"
            await send(message)

        rejection = PlainTextResponse(REJECTION, 403, {"Connection": "close"})
        app = self._app if self._is_allowed(scope) else rejection
        await app(scope, receive, send_with_headers)

    def _is_allowed(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        host = headers.get("host")
        return (
            hmac.compare_digest(scope["raw_path"][: len(self._prefix)], self._prefix)
            and host in self._hosts
            and headers.get("origin") in (None, f"http://{host}")
            and headers.get("sec-fetch-site") in (None, "none", "same-origin")
            # Root can read the history anyway, and relays WSL's connections.
            and (sys.platform != "linux" or find_peer_uid(scope) in (0, os.geteuid()))
        )


def find_peer_uid(scope: Scope) -> int | None:
    """Return the owner of the client's socket, or None if it is no longer connected. Linux only."""
    if not (scope["client"] and scope["server"]):
        return None
    for table, prefix in (("tcp", b""), ("tcp6", IPV4_MAPPED_PREFIX)):
        if not (file := Path("/proc/net", table)).exists():
            continue
        expected = [_format_address(prefix, *scope[end]) for end in ("client", "server")]
        with file.open() as lines:
            for fields in map(str.split, lines):
                if fields[1:4] == [*expected, TCP_ESTABLISHED]:
                    return int(fields[7])
    return None


def _format_address(prefix: bytes, host: str, port: int) -> str:
    """Return an address as the kernel prints it: 32-bit words in native byte order."""
    words = memoryview(prefix + socket.inet_aton(host)).cast("I")
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
