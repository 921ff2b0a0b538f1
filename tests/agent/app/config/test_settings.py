"""Settings, as people write them."""

import msgspec
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.support import ROOT
from snap_agent import ConfigError
from snap_agent.app.config.settings import Settings, load_settings


def test_config_yaml_shows_every_setting_at_its_default():
    documented = yaml.safe_load((ROOT / "config.yaml").read_text())
    assert list(documented) == [field.name for field in msgspec.structs.fields(Settings)]
    assert load_settings(ROOT / "config.yaml", {}) == Settings()


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("treshold: 0.5", "unknown key treshold. Did you mean threshold?"),
        ("threshold: high", "threshold is 'high'. Expected `float"),
        ("threshold: 50", "threshold is 50. Expected `float` < 1"),
        ("provider: gpu", "provider is 'gpu'. Use one of auto, cpu, cuda"),
        ("threads: -1", "threads is -1. Expected `int` >= 0"),
        ("token: hunter2", "token is too weak"),
        ("token: hunter2hunter2hunter2\ntoken: null", "line 2, column 1: token is given twice"),
        ('token: "hunter2', "not valid YAML at line"),
        ("token: *hunter2", "not valid YAML at line"),
        ("format_version: 2\nnew_key: 1", "Upgrade"),
        ("model: [", "not valid YAML"),
        ("model:", "model is empty. Expected `str`"),
        ("- a list", "Expected `object`"),
        ("log_max_mb: .inf", "log_max_mb is inf. Expected `float` <="),
        ("log_max_mb: .nan", "log_max_mb is nan. Expected `float`"),
        ("log_backups: 99999999999999999999", "log_backups is 99999999999999999999. Expected"),
        ("threshold: 2027-13-45", "threshold is '2027-13-45'. Expected `float"),
        ("hook:\n\t- a", "TAB that cannot start any token. Use spaces instead of tabs."),
        ("inputs: [a, b\njson: true", "expected ',' or ']', but got ':'."),
        ('csv: "C:\\Users\\a.csv"', "Put a value that contains backslashes in single quotes."),
        ('csv: "C:\\0ld\\a.csv"', "csv has a NUL character."),
        ('csv: "\\ud800.csv"', "csv has a character that the locale's encoding"),
        ('csv: "\\Uffffffff"', "an escape is out of range"),
        ("inputs: ws://:1/?token=hunter2", "Write a list, in square brackets."),
        ("hook: [sleep, 5]", "hook[1] is 5. Expected `str`, got `int`. Put it in quotes."),
        ("token: !hunter2 a", "not valid YAML at line 1, column 8"),
        ("token: !!int hunter2", "line 1, column 8: the value is not a valid int"),
        ("threads: !!int [1]", "expected a scalar node"),
        ("json: !!bool maybe", "not a valid bool"),
        ("inputs: !!map a", "expected a mapping node"),
        ("inputs: &a [*a]", "inputs[0] is [["),
        ("[a]: 1", "unhashable key"),
        pytest.param("inputs: " + "[" * 1000, "nested too deeply", id="deep nesting"),
    ],
)
def test_bad_setting_names_the_key_and_the_fix(tmp_path, text, expected_message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError) as raised:
        load_settings(tmp_path / "config.yaml", {})
    assert expected_message in str(raised.value)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("model: 2027-13-45", Settings(model="2027-13-45")),
        ("inputs: [2027-01-31]", Settings(inputs=("2027-01-31",))),
        ("idle_s: 030", Settings(idle_s=30)),
        ("start: 1:30", Settings(start=90)),
    ],
)
def test_scalar_is_read_as_it_was_meant(tmp_path, text, expected):
    (tmp_path / "config.yaml").write_text(text)
    assert load_settings(tmp_path / "config.yaml", {}) == expected


YAML_FRAGMENTS = [
    *"[]{}:,'\"\\\t\n#&*!|>%@=?-~ ",
    *("!!int ", "!!float ", "!!set ", "!!binary ", "!!omap ", "!!timestamp ", "<<: ", "- "),
    *(".inf", ".nan", "1e999", "0x_", "0b_", "1:", "2027-13-45", "\\0", "\\ud800", "a", "1"),
]


@settings(max_examples=150)
@given(st.sampled_from(Settings.__struct_fields__), st.lists(st.sampled_from(YAML_FRAGMENTS)))
def test_any_value_is_loaded_or_rejected_with_a_message(tmp_path_factory, key, fragments):
    file = tmp_path_factory.getbasetemp() / "random.yaml"
    file.write_text(f"{key}: {''.join(fragments)}")
    try:
        result = load_settings(file, {})
    except ConfigError as error:
        result = str(error)
    assert isinstance(result, Settings) or result.endswith((".", "?"))


def test_home_directory_in_a_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    loaded = load_settings(None, {"csv": "~/a.csv", "inputs": ["~/calls", "ws://:1/"]})
    assert (loaded.csv, loaded.inputs) == (
        f"{tmp_path}/a.csv",
        (f"{tmp_path}/calls", "ws://:1/"),
    )
