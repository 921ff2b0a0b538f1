"""The task's XML, and install-service with a fake `schtasks` that runs the task's real command."""

import os
import subprocess
from xml.etree import ElementTree

import psutil

from helpers.waiting import wait_until
from snap_agent.app.cli import main
from snap_agent.app.daemon.ipc import list_running_agents
from snap_agent.app.service import installation, managers
from snap_agent.app.service.supervisor import get_log_path
from snap_agent.errors import SnapError


class FakeSchtasks:
    """Wine's `schtasks` cannot run or end a task."""

    def __init__(self):
        self.task = self.process = None

    def __call__(self, program, verb, name_flag, name, *options):
        if verb == "/create":
            self.task = ElementTree.parse(options[1])
        elif self.task is None:
            raise SnapError("no such task")
        elif verb == "/run":
            command, arguments, directory = (node.text for node in self.task.find(".//{*}Exec"))
            self.process = subprocess.Popen(f'"{command}" {arguments}', cwd=directory)
        elif verb == "/end" and self.process:
            self.process.kill()
        elif verb == "/delete":
            self.task = None


def test_task_xml_is_valid_in_any_code_page(run_command, directory):
    environment = os.environ | dict.fromkeys(["LOGNAME", "USERNAME"], "Иван José")
    result = run_command(
        "--print-service", "windows", "--input", "loopback", cwd=directory, env=environment
    )
    task = ElementTree.fromstring(result.stdout)
    assert task.findtext(".//{*}LogonTrigger/{*}UserId").endswith("\\Иван José")
    assert task.findtext(".//{*}WorkingDirectory") == str(directory)
    assert task.findtext(".//{*}Command").endswith("pythonw.exe")
    assert task.findtext(".//{*}Priority") == "4"


def test_task_is_installed_restarted_and_removed(stub_model_path, directory, monkeypatch):
    def list_pids():
        return {agent["pid"] for agent in list_running_agents()}

    monkeypatch.setattr(managers, "run_manager_command", schtasks := FakeSchtasks())
    monkeypatch.setattr(installation, "SETTLE_S", 0)
    flags = "--model", str(stub_model_path), "--follow", "--input", str(directory)
    try:
        assert main(["install-service", *flags]) == 0, get_log_path().read_text("utf-8")
        [first_pid] = list_pids()
        psutil.Process(first_pid).kill()
        wait_until(lambda: list_pids() - {first_pid}, "the restart")
    finally:
        assert main(["uninstall-service"]) == 0
    assert (schtasks.task, list_pids()) == (None, set())
