"""The machine-wide config file, below the user's and the flags."""

import pytest

from snap_agent import ConfigError
from snap_agent.app.cli.main import main
from snap_agent.app.config.paths import read_history_setting
from snap_agent.app.config.settings import load_settings


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The paths of the machine's and the user's config.yaml."""
    paths = []
    for variable in "XDG_CONFIG_DIRS", "XDG_CONFIG_HOME":
        monkeypatch.setenv(variable, str(tmp_path / variable))
        paths.append(tmp_path / variable / "snap-agent" / "config.yaml")
        paths[-1].parent.mkdir(parents=True)
        paths[-1].touch(0o644)
    return paths


def test_each_layer_overrides_only_the_keys_that_it_sets(files):
    files[0].write_text("{notify: true, idle_s: 5, threads: 1, false_alarm_rate: 0.02, history: h}")
    files[1].write_text("{notify: false, threads: 2, threshold: 0.7}")
    settings = load_settings(None, {"threads": 3})
    assert (settings.notify, settings.idle_s, settings.threads) == (False, 5, 3)
    assert (settings.threshold, settings.false_alarm_rate) == (0.7, None)
    assert read_history_setting(None).name == "h"
    files[1].write_text("history: null")
    assert read_history_setting(None) is load_settings(None, {}).history is None


def test_error_names_the_machine_file(files):
    files[0].write_text("threads: many")
    with pytest.raises(ConfigError, match=r"XDG_CONFIG_DIRS.*threads is 'many'"):
        load_settings(None, {"threads": 3})


def test_world_writable_machine_file_is_ignored(files, caplog):
    files[0].write_text("hook: [program]")
    files[0].chmod(0o666)
    assert load_settings(None, {}).hook == ()
    assert "is ignored" in caplog.text


def test_check_shows_origins_and_no_secret(files, capsys, monkeypatch):
    monkeypatch.setattr("snap_agent.app.cli.check.DEVICE_TYPES", ())
    files[0].write_text(
        "{idle_s: 5, webhook: 'https://localhost/hunter2', webhook_secret: hunter2}"
    )
    files[1].write_text("notify: true")
    main(["--check", "--model", str(files[1])])
    output = capsys.readouterr().out
    assert f"idle_s: 5.0, from {files[0]}" in output
    assert f"notify: true, from {files[1]}" in output
    assert "from command line" in output and "hunter2" not in output
