"""Exit statuses, one-line errors and --verbose."""

import pytest

from snap_agent.app.cli import main
from snap_agent.app.daemon import run_loop


@pytest.fixture
def inject_bug(monkeypatch):
    def raise_type_error(settings):
        raise TypeError("bug\x1b[31m")

    monkeypatch.setattr(run_loop, "run_agent", raise_type_error)


def test_bug_is_reported_as_internal_in_one_line(inject_bug, capsys):
    assert main(["--input", "a.wav"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("snap-agent: internal error: TypeError: bug\\x1b[31m.")
    assert "--verbose" in line


@pytest.mark.parametrize(("flags", "config"), [(["--verbose"], ""), ([], "verbose: true")])
def test_verbose_prints_the_traceback(inject_bug, capsys, tmp_path, flags, config):
    (tmp_path / "config.yaml").write_text(config)
    assert main(["--config", str(tmp_path / "config.yaml"), *flags]) == 1
    stderr = capsys.readouterr().err
    assert "in raise_type_error" in stderr
    assert "\x1b" not in stderr


@pytest.mark.parametrize("command", [[], ["history"]])
@pytest.mark.parametrize("verbose", [False, True])
def test_config_error_never_prints_the_token(capsys, tmp_path, command, verbose):
    (tmp_path / "config.yaml").write_text('token: "hunter2')
    assert (
        main([*command, "--config", str(tmp_path / "config.yaml"), *["--verbose"] * verbose]) == 2
    )
    stderr = capsys.readouterr().err
    assert ("Traceback" in stderr) == verbose
    assert "not valid YAML" in stderr
    assert "hunter2" not in stderr
