"""--syslog: RFC 5424 messages whose text is the event's JSON."""

import errno
import json
import os
import re
import select
import socket
import sys
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from snap_agent.errors import ConfigError
from snap_agent.history.journal import Message

DEFAULT_PORT = 514
LOCAL_SOCKET = "/var/run/syslog" if sys.platform == "darwin" else "/dev/log"
SOCKET_TIMEOUT_S = 15.0
FACILITY_USER = 1
SEVERITY_WARNING, SEVERITY_INFO = 4, 6
MAX_BODY_BYTES = 7680  # with the header, below rsyslog's default limit of 8096
REQUIRED_FIELDS = ("event", "time", "event_id", "verdict", "p_synthetic")


class SyslogTransport:
    def __init__(self, address: str) -> None:
        """Raises ConfigError if `address` is invalid. Connects only when there is a message."""
        self._scheme, self._host, self._port = _parse_address(address)
        self.name = self.destination = f"syslog {address}"
        self._socket: socket.socket | None = None

    def send_message(self, message: Message) -> None:
        record = format_record(message)
        try:
            # A syslog server never writes, so a readable socket was closed or refused.
            if self._socket and select.select([self._socket], [], [], 0)[0]:
                self.close()
            connection = self._socket = self._socket or self._connect_socket()
            if self._scheme == "tcp":
                record = b"%d %b" % (len(record), record)  # RFC 6587 octet counting
            elif connection.type == socket.SOCK_STREAM:
                record += b"\n"
            connection.sendall(record)
            if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def _connect_socket(self) -> socket.socket:
        if self._scheme == "tcp":
            return socket.create_connection((self._host, self._port), SOCKET_TIMEOUT_S)
        if self._scheme == "udp":
            addresses = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_DGRAM)
            family, socket_type, _, _, address = min(addresses, key=lambda entry: entry[0])  # IPv4
            return _open_socket(family, socket_type, address)
        try:
            return _open_socket(socket.AF_UNIX, socket.SOCK_DGRAM, self._host)
        except OSError as error:
            if error.errno != errno.EPROTOTYPE:
                raise
        return _open_socket(socket.AF_UNIX, socket.SOCK_STREAM, self._host)


def format_record(message: Message) -> bytes:
    """Return `message` as one RFC 5424 record. It is ASCII, and has no line break."""
    fields = json.loads(message.body)
    is_warning = (
        fields["event"] == "alert"
        or fields.get("verdict") == "synthetic"
        or fields.get("healthy") is False
    )
    priority = 8 * FACILITY_USER + (SEVERITY_WARNING if is_warning else SEVERITY_INFO)
    host = re.sub(r"[^!-~]", "?", socket.gethostname())[:255] or "-"
    header = f"<{priority}>1 {fields['time']} {host} snap-agent {os.getpid()} {fields['event']} -"
    return f"{header} {_fit_body(fields)}".encode()


def _fit_body(fields: dict[str, Any]) -> str:
    """Omit the largest fields until the JSON fits, since a server would cut it mid-value."""
    while len(body := json.dumps(fields)) > MAX_BODY_BYTES:
        sizes = {key: len(json.dumps(value)) for key, value in fields.items()}
        largest = max(sizes.keys() - {*REQUIRED_FIELDS, "omitted"}, key=sizes.__getitem__)
        del fields[largest]
        fields.setdefault("omitted", []).append(largest)
    return body


def _open_socket(family: int, socket_type: int, address: Any) -> socket.socket:
    connection = socket.socket(family, socket_type)
    try:
        connection.settimeout(SOCKET_TIMEOUT_S)
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def _parse_address(address: str) -> tuple[str, str, int]:
    """Return the scheme ("unix", "udp" or "tcp"), the host or path, and the port."""
    path = LOCAL_SOCKET if address == "local" else re.sub(r"^unix:(//)?", "", address)
    if path.startswith("/"):
        if not hasattr(socket, "AF_UNIX"):
            raise ConfigError("this platform has no syslog socket. Give udp://HOST or tcp://HOST.")
        return "unix", path, 0
    with suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"udp://{address}")
        host = (parts.hostname or "").encode("idna").decode()
        has_extras = parts.path.strip("/") or parts.query or "@" in parts.netloc
        if parts.scheme in ("udp", "tcp") and host and parts.port != 0 and not has_extras:
            return parts.scheme, host, parts.port or DEFAULT_PORT
    raise ConfigError(
        "syslog is not a valid address. Give local, a socket's absolute path, udp://HOST[:PORT] "
        "or tcp://HOST[:PORT]."
    )
