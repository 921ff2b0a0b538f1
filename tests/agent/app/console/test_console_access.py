"""Only the user who started the console gets anything from it."""

import os
import socket
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlsplit
from urllib.request import urlopen

import psutil
import pytest

from helpers.console import run_console
from helpers.events import MODEL_INFO, build_summary
from helpers.support import get_root_prefix, run_command
from snap_agent.app.console.access import REJECTION
from snap_agent.history.records import open_records
from snap_agent.history.store import HistoryStore

REQUESTS = [
    *(("GET", path) for path in ("", "calls", "calls/1", "calls/1/audio.wav", "static/console.js")),
    *(("POST", path) for path in ("check", "learn", "agents/1/pause")),
    *(("PUT", "calls/1/label"), ("DELETE", "calls/1"), ("OPTIONS", "calls/1")),
]
REQUEST_AS_USER_SCRIPT = """
import os, socket, sys
uid, port = map(int, sys.argv[1:])
os.setuid(uid)
with socket.socket() as connection:
    connection.connect((b"127.0.0.1", port))
    connection.sendall(b"GET /secret/calls HTTP/1.1\\r\\nHost: 127.0.0.1:%d\\r\\n\\r\\n" % port)
    print(connection.recv(12).decode())
"""


def test_foreign_requests_get_nothing_and_change_nothing(console):
    with closing(HistoryStore(console.history, MODEL_INFO, "")) as store:
        store.write(build_summary(0.99))
    foreign_options = [
        *({"prefix": prefix} for prefix in ("/", "/secre/", "/secrets/", "/x/../secret/")),
        {"headers": {"Host": f"rebound.example:{console.port}"}},
        {"headers": {"Host": "127.0.0.1:1"}},
        {"headers": {"Origin": "http://127.0.0.1:1"}},
        {"headers": {"Origin": "null"}},
        {"headers": {"Sec-Fetch-Site": "cross-site"}},
        {"headers": {"Sec-Fetch-Site": "same-site"}},
    ]
    for options in foreign_options:
        for method, path in REQUESTS:
            response = console.send_request(path, method, "genuine", **options)
            assert (response.status, response.text) == (403, REJECTION), (options, path)
    with open_records(console.history) as records:
        assert records.find_record(1).label is None
    own_headers = {"Origin": f"http://127.0.0.1:{console.port}", "Sec-Fetch-Site": "same-origin"}
    response = console.send_request("calls/1/label", "PUT", "genuine", own_headers)
    assert (response.status, response.headers["Cache-Control"]) == (204, "no-store")
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


def test_other_user_is_rejected_even_with_the_url(console):
    root_prefix = get_root_prefix("to act as another user")
    command = [*root_prefix, sys.executable, "-BS", "-c", REQUEST_AS_USER_SCRIPT]
    uids = str(os.getuid()), "65534"
    lines = [subprocess.check_output([*command, uid, str(console.port)]) for uid in uids]
    assert lines == [b"HTTP/1.1 200\n", b"HTTP/1.1 403\n"]


@pytest.mark.slow
def test_command_binds_loopback_and_is_reused(tmp_path):
    flags = "console", "--history", tmp_path / "h.db"
    with run_console(tmp_path / "h.db") as url:
        assert "No agent is listening" in urlopen(url).read().decode()
        listeners = [
            connection.laddr.ip
            for child in psutil.Process().children()
            for connection in child.net_connections()
            if connection.laddr.port == urlsplit(url).port and connection.status == "LISTEN"
        ]
        assert listeners == ["127.0.0.1"]
        result = run_command(
            *flags, "--call", "a/b", env=os.environ | {"BROWSER": "echo opened %s"}
        )
        call_url = f"{url}alerts/a%2Fb"
        assert (result.returncode, result.stdout) == (0, f"{call_url}\nopened {call_url}\n")
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        result = run_command(*flags, "--no-browser", "--port", occupant.getsockname()[1])
    assert (result.returncode, result.stdout, "another --port" in result.stderr) == (2, "", True)
