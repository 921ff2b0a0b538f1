"""--syslog, against a private rsyslog."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from helpers.events import ORIGIN, build_summary
from helpers.in_process import run_batch
from helpers.support import TIMEOUT_S, find_free_port, require_dependency, wait_until, write_wav
from snap_agent import Alert, ConfigError
from snap_agent.history.journal import create_message
from snap_agent.sinks.forwarding.forwarder import Forwarder
from snap_agent.sinks.forwarding.syslog import SyslogTransport, format_record

CALLER = 'Zoë "Ø"\nÅström 山田]'
RSYSLOG_CONFIG = """
module(load="imuxsock" SysSock.Use="off")
module(load="imudp")
module(load="imtcp")
module(load="mmjsonparse")
input(type="imudp" address="127.0.0.1" port="{udp_port}")
input(type="imtcp" address="127.0.0.1" port="{tcp_port}")
input(type="imuxsock" Socket="{directory}/s" UseSpecialParser="off")
template(name="fields" type="string"
         string="%protocol-version% %pri-text% %app-name% %msgid% %parsesuccess% %$!%\\n")
action(type="mmjsonparse" cookie="")
if $app-name == "snap-agent" then action(type="omfile" file="{directory}/out" template="fields")
"""


@contextmanager
def run_rsyslog(directory, udp_port, tcp_port):
    executable = shutil.which("rsyslogd", path=f"{os.environ['PATH']}:/usr/sbin")
    require_dependency(executable, "rsyslogd")
    config = directory / "rsyslog.conf"
    config.write_text(
        RSYSLOG_CONFIG.format(directory=directory, udp_port=udp_port, tcp_port=tcp_port)
    )
    with subprocess.Popen([executable, "-n", "-f", config, "-i", "NONE"]) as process:
        try:
            wait_until((directory / "s").exists, "rsyslog's socket")
            yield
        finally:
            process.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["unix", "udp", "tcp"])
def test_rsyslog_parses_alerts_before_and_after_a_restart(tmp_path_factory, scheme):
    directory = tmp_path_factory.mktemp("log")
    ports = {"udp": find_free_port(socket.SOCK_DGRAM), "tcp": find_free_port()}
    address = f"{scheme}://127.0.0.1:{ports[scheme]}" if scheme in ports else f"{directory}/s"
    (output := directory / "out").touch()
    with closing(Forwarder(SyslogTransport(address), None, bool)) as sink:
        for event_id in "first", "second":
            with run_rsyslog(directory, *ports.values()):
                sink.write(Alert(replace(ORIGIN, caller=CALLER), 0, 2, 0.99, event_id=event_id))
                wait_until(lambda text=event_id: text.encode() in output.read_bytes(), "the record")
    records = [line.split(" ", 5) for line in output.read_text("utf-8").splitlines()]
    assert [record[:5] for record in records] == [
        ["1", "user.warning", "snap-agent", "alert", "OK"]
    ] * 2
    assert [json.loads(record[5])["caller"] for record in records] == [CALLER] * 2


def test_run_sends_its_alert_and_summary(stub_model_path, loud, tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(TIMEOUT_S)
        wav = write_wav(tmp_path / "a.wav", loud[:48_000])
        agent = run_batch(stub_model_path, wav, syslog=f"127.0.0.1:{server.getsockname()[1]}")
        actual = [json.loads(server.recv(8192).split(b" ", 7)[7])["event_id"] for _ in range(2)]
    assert actual == [event["event_id"] for event in agent.events if "event_id" in event]


def test_oversized_summary_stays_valid_json():
    summary = build_summary(0.1, event_id="a", spans=((1.5, 2.5),) * 2000)
    record = format_record(create_message(summary))
    fields = json.loads(record.split(b" ", 7)[7])
    assert record.startswith(b"<14>1 ") and len(record) < 8096
    assert (fields["omitted"], fields["input"]) == (["spans"], "call.wav")


@pytest.mark.parametrize("address", ["tls://localhost", "udp://", "localhost:x", "dev/log"])
def test_invalid_address_is_rejected(address):
    with pytest.raises(ConfigError, match="not a valid address"):
        SyslogTransport(address)
