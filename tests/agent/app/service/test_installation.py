"""install-service and uninstall-service, with a fake `systemctl` that runs the real unit."""

import io
import os
import plistlib
import shlex
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from helpers.live import send_command
from helpers.sound_servers import isolate_sound_environment, run_pulseaudio
from helpers.support import run_in_background
from snap_agent.app.cli import main
from snap_agent.app.config.paths import get_default_history_path
from snap_agent.app.service import installation, managers


class FakeSystemctl:
    def __init__(self, unit_path, stack):
        self.unit_path, self.stack = unit_path, stack
        self.process, self.is_enabled = None, False

    def __call__(self, *arguments):
        match arguments:
            case ("enable", _):
                self.is_enabled = True
            case ("restart", _):
                self.stack.close()
                command_line = self.unit_path.read_text().partition("ExecStart=")[2].split("\n")[0]
                self.command = shlex.split(command_line)
                self.process = self.stack.enter_context(run_in_background(*self.command))
            case ("disable", "--now", _):
                self.is_enabled = False
                self.process.terminate()
                self.process.wait()
            case ("show", "--property=MainPID", *_):
                return str(self.process.pid if self.process.poll() is None else 0)
        return ""


@pytest.fixture
def systemctl(tmp_path, monkeypatch):
    (tmp_path / "systemctl").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    for name in "XDG_CONFIG_HOME", "XDG_DATA_HOME":
        monkeypatch.setenv(name, str(tmp_path))
    with ExitStack() as stack:
        fake = FakeSystemctl(tmp_path / "systemd/user/snap-agent.service", stack)
        monkeypatch.setattr(managers, "_run_systemctl", fake)
        yield fake


@pytest.mark.slow
def test_service_is_installed_checked_and_removed(systemctl, stub_model_path, monkeypatch, capsys):
    arguments = ["install-service", "--model", str(stub_model_path)]
    with isolate_sound_environment(monkeypatch) as directory:
        assert main(arguments) == 1  # there is no sound server yet
        assert "journalctl" in capsys.readouterr().err
        with run_pulseaudio(directory):
            assert main(arguments) == 0
            assert "You will not see its alerts yet" in capsys.readouterr().out  # no desktop
            assert systemctl.is_enabled and "--notify" in systemctl.command
            assert [source["input"] for source in send_command("status")["inputs"]] == ["app:auto"]
            assert main(["uninstall-service"]) == 0
    assert (systemctl.process.returncode, systemctl.is_enabled) == (0, False)
    assert get_default_history_path().exists() and not systemctl.unit_path.exists()
    assert main(["uninstall-service"]) == 0


@pytest.mark.parametrize(
    ("answer", "is_terminal", "config", "expected"),
    [
        ("Yes\n", True, "{}", True),
        ("\n", True, "{}", False),
        ("", True, "{}", False),
        ("y\n", False, "{}", False),
        ("y\n", True, "keep_audio: false", False),
    ],
    ids=["yes", "default", "end of input", "script", "already decided"],
)
def test_audio_is_kept_only_after_a_yes(
    systemctl, stub_model_path, tmp_path, monkeypatch, answer, is_terminal, config, expected
):
    (config_path := tmp_path / "config.yaml").write_text(config)
    monkeypatch.setattr("sys.stdin", stdin := io.StringIO(answer))
    stdin.isatty = lambda: is_terminal
    monkeypatch.setattr(managers, "_run_systemctl", lambda *arguments: "0")  # nothing starts
    main(["install-service", "--model", str(stub_model_path), "--config", str(config_path)])
    assert ("--keep-audio" in systemctl.unit_path.read_text()) == expected


@pytest.mark.parametrize("command", ["install-service", "uninstall-service"])
def test_foreign_unit_is_kept(systemctl, command, capsys):
    systemctl.unit_path.parent.mkdir(parents=True)
    systemctl.unit_path.write_text("[Service]\n")
    assert main([command]) == 2
    assert "was not written by snap-agent" in capsys.readouterr().err
    assert systemctl.unit_path.read_text() == "[Service]\n"


@pytest.mark.parametrize(
    "flags",
    [
        ["--input", "call.wav"],
        ["--check"],
        ["--hook", "absent"],
        ["--webhook", "https://user:secret@localhost"],
    ],
)
def test_unusable_flags_install_nothing(systemctl, flags):
    assert main(["install-service", *flags]) == 2
    assert not systemctl.unit_path.exists()


@pytest.mark.slow
def test_launchd_job_is_installed_replaced_and_removed(stub_model_path, tmp_path, monkeypatch):
    """A fake `launchctl` runs the plist's command, which is the real supervisor."""
    processes = []

    def run_launchctl(program, verb, target, path=None):
        assert target.startswith(f"gui/{os.getuid()}")
        if verb == "bootstrap":
            command = plistlib.loads(Path(path).read_bytes())["ProgramArguments"]
            processes.append(stack.enter_context(run_in_background(*command)))
        elif processes:
            processes[-1].terminate()

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(managers, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(managers, "run_manager_command", run_launchctl)
    monkeypatch.setattr(installation, "SETTLE_S", 0)
    flags = "--model", str(stub_model_path), "--follow", "--input"
    with ExitStack() as stack:
        for name in "first", "second":
            (tmp_path / name).mkdir()
            assert main(["install-service", *flags, str(tmp_path / name)]) == 0
            assert send_command("status")["inputs"][0]["input"] == str(tmp_path / name)
        assert main(["uninstall-service"]) == 0
        assert [process.wait() for process in processes] == [0, 0]
    assert not list(tmp_path.glob("Library/LaunchAgents/*"))
