import socket
from http.client import HTTPConnection
from threading import Thread
from types import SimpleNamespace

import pytest

from helpers.support import TIMEOUT_S, wait_until
from snap_agent.app.config.settings import Settings
from snap_agent.app.console.server import open_server

SECRET = "secret"


class Console:
    """A client of a console that runs on a thread."""

    def __init__(self, history, port):
        self.history, self.port = history, port
        self.url = f"http://127.0.0.1:{port}/{SECRET}/"

    def send_request(self, path, method="GET", body=None, headers=(), prefix=f"/{SECRET}/"):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)
        connection.request(method, prefix + path, body, dict(headers))
        with connection.getresponse() as response:
            content = response.read()
        connection.close()
        text = content.decode(errors="replace")
        return SimpleNamespace(
            status=response.status, headers=response.headers, content=content, text=text
        )

    def wait_for_text(self, path, text):
        wait_until(lambda: text in self.send_request(path).text, f"{text!r} in {path!r}")
        return self.send_request(path).text


@pytest.fixture
def console(stub_model_path, tmp_path):
    history, settings = tmp_path / "h.db", Settings(model=str(stub_model_path))
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        open_server(listener, SECRET, history, settings, None) as server,
    ):
        client = Console(history, listener.getsockname()[1])
        (thread := Thread(target=server.run, args=[[listener]])).start()
        yield client
        server.should_exit = server.force_exit = True
        thread.join()
