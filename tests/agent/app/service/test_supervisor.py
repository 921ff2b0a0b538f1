"""`snap-agent supervise`, which launchd and the Task Scheduler run."""

import os
import signal

import pytest

from helpers.support import AGENT_COMMAND, TIMEOUT_S, run_command, run_in_background, wait_until
from snap_agent.app.daemon.ipc import list_running_agents
from snap_agent.app.service.supervisor import get_log_path

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def isolate_log(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


def test_configuration_error_is_logged_and_not_retried():
    assert run_command("supervise", "--input", "ftp://host", timeout=TIMEOUT_S).returncode == 0
    log = get_log_path().read_text()
    assert log.count("starting the agent") == 1
    assert "the URL scheme is not supported" in log


def test_crashed_agent_is_restarted_and_stops_with_its_supervisor(stub_model_path, tmp_path):
    def list_pids():
        return {agent["pid"] for agent in list_running_agents()}

    flags = "--model", stub_model_path, "--follow", "--input", tmp_path
    with run_in_background(*AGENT_COMMAND, "supervise", *flags) as supervisor:
        [first_pid] = wait_until(list_pids, "the agent")
        os.kill(first_pid, signal.SIGKILL)
        wait_until(lambda: "status -9" in get_log_path().read_text(), "the log line")
        wait_until(lambda: list_pids() - {first_pid}, "the restart")
        supervisor.kill()
        wait_until(lambda: not list_pids(), "the agent to stop")
