"""Bad usage gives one line that names the problem, no events, and exit status 2."""

import os
import re
import sys

import pytest

from helpers.support import run_agent
from snap_agent.app.cli.main import build_parser, main


@pytest.fixture
def assert_usage_error(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def assert_rejected(arguments, expected_pattern):
        exit_status = main(arguments)
        output = capfd.readouterr()
        assert (exit_status, output.out) == (2, "")
        [message] = output.err.splitlines()
        assert re.search(expected_pattern, message), message

    return assert_rejected


@pytest.mark.parametrize(
    ("arguments", "expected_pattern"),
    [
        ("", "no input.*--input FILE"),
        ("--input a.wav --threshold 2", r"threshold is 2\.0.*< 1"),
        ("--input a.wav --threshold nan", "threshold is nan"),
        ("--input a.wav --model nope", "nope: no such model.*starter"),
        ("--input a.wav --model wavlm-large", "wavlm-large.*no fitted head.*snap-model fit"),
        ("--input a.wav --report a.wav", r"a\.wav.*ending in \.html"),
        ("--input a.wav --raw-format s16le", "both --raw-format and --raw-rate"),
        ("--input a.wav --hook no-such-program", "no-such-program: no such program"),
        ("--input sip://127.0.0.1", r"sip://127\.0\.0\.1.*not supported.*rtp://"),
        ("--input a.wav --start 5 --end 2", "start is 5 and end is 2"),
        ("--input a.wav --ignore missing.wav", r"ignore: missing\.wav: No such file"),
        ("--input a.wav --false-alarm-rate 0.02", "loud.*--threshold"),
        (
            "--input a.wav --false-alarm-rate 0.02 --threshold 0.5",
            "threshold and false_alarm_rate",
        ),
    ],
)
def test_bad_usage(assert_usage_error, stub_model_path, arguments, expected_pattern):
    assert_usage_error(["--model", str(stub_model_path), *arguments.split()], expected_pattern)


@pytest.mark.usefixtures("detector")
def test_false_alarm_rate_below_the_measured_range(assert_usage_error):
    arguments = ["--input", "a.wav", "--false-alarm-rate", "0.0001"]
    assert_usage_error(arguments, r"false_alarm_rate is 0\.0001.* 0\.\d+ to 0\.\d+")


def test_cuda_without_a_gpu(stub_model_path):
    """In a subprocess, because CUDA reads CUDA_VISIBLE_DEVICES only once."""
    arguments = "--model", stub_model_path, "--input", "a.wav", "--provider", "cuda"
    result = run_agent(*arguments, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, result.events) == (2, [])
    [message] = result.stderr.splitlines()
    assert "CUDA cannot be used" in message


def test_hook_keeps_backslashes_on_windows(monkeypatch):
    parser = build_parser()
    monkeypatch.setattr(sys, "platform", "win32")
    hook = parser.parse_args(["--hook", r'"C:\My Tools\a.exe" D:\out\#1']).hook
    assert hook == [r"C:\My Tools\a.exe", r"D:\out\#1"]
