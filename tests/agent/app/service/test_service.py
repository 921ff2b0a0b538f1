"""--print-service."""

import plistlib
import subprocess
from xml.etree import ElementTree

import pytest

from helpers.support import find_executable
from snap_agent.app.cli import main

SOURCE = 'mic:50% "USB" & $HOME'


@pytest.fixture
def render_definition(capsys):
    def run_print_service(manager):
        assert main(["--print-service", manager, "--input", SOURCE]) == 0
        return capsys.readouterr().out

    return run_print_service


def test_launchd_plist_keeps_arguments(render_definition):
    definition = plistlib.loads(render_definition("launchd").encode())
    assert definition["ProgramArguments"][-2:] == ["--input", SOURCE]
    assert "supervise" in definition["ProgramArguments"]
    assert definition["ProcessType"] == "Interactive"
    assert definition["StandardErrorPath"].endswith("snap-agent.log")


@pytest.mark.parametrize("manager", ["launchd", "windows"])
def test_control_character_is_rejected(manager, capsys):
    assert main(["--print-service", manager, "--input", "mic:\x1b"]) == 2
    assert "XML cannot represent" in capsys.readouterr().err


def test_windows_task_quotes_arguments(render_definition):
    task = ElementTree.fromstring(render_definition("windows"))
    arguments = task.findtext(".//{*}Arguments")
    assert arguments.endswith('--input "mic:50% \\"USB\\" & $HOME"')
    assert "--history" in arguments
    assert task.findtext(".//{*}LogonTrigger/{*}UserId")


def test_systemd_unit_escapes_arguments_and_verifies(render_definition, tmp_path):
    unit_path = tmp_path / "snap-agent.service"
    unit_path.write_text(render_definition("systemd"))
    assert '"mic:50%% \\"USB\\" & $$HOME"' in unit_path.read_text()
    command = [find_executable("systemd-analyze"), "verify", unit_path]
    result = subprocess.run(command, capture_output=True)
    assert (result.returncode, b"snap-agent" in result.stderr) == (0, False)
