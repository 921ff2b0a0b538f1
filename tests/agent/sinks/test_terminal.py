"""The terminal view, on hand-built events and in a real pseudo-terminal."""

import io
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest
from rich.console import Console

from helpers.events import ORIGIN, build_stream_events, build_summary, write_events
from helpers.support import AGENT_COMMAND
from snap_agent import Clear
from snap_agent.sinks.terminal import TerminalView


def render_events(events, is_streaming=False):
    console = Console(file=io.StringIO(), width=200)
    write_events(TerminalView(console, 1, is_streaming, list), events)
    return console.file.getvalue()


def test_speakers_are_named_only_if_there_are_several():
    output = render_events(build_stream_events(build_summary(0.1, 0.99, 0.2)))
    assert "Sounds synthetic at 0:08: call.wav, speaker 2" in output
    assert "Speaker 2 of 3 sounds synthetic from 0:04" in output
    assert "speaker" not in render_events(build_stream_events(build_summary(0.99))).lower()


@pytest.mark.parametrize(("is_streaming", "expected_count"), [(False, 1), (True, 2)])
def test_low_recall_is_stated_in_words(is_streaming, expected_count):
    rough, clean = (
        render_events([build_summary(0.1, expected_recall=recall)], is_streaming)
        for recall in (0.3, 0.8)
    )
    assert rough.count("too rough to judge: only about 30 %") == expected_count
    assert "rough" not in clean


def test_stream_is_alerting_until_every_speaker_clears():
    console = Console(file=io.StringIO(), width=200)
    view = TerminalView(console, 1, True, list)

    def render_row():
        with console.capture() as capture:
            console.print(view.render_streams())
        return capture.get().splitlines()[1]

    for event in build_stream_events(build_summary(0.1, 0.95, 0.99))[:-1]:
        view.write(event)
    assert re.match("SYNTHETIC.* speakers 2 and 3: call.wav", render_row())
    view.write(Clear(ORIGIN, 20, 24, 0.1, speaker=2))
    assert re.match("SYNTHETIC.* speaker 2: call.wav", render_row())
    view.write(Clear(ORIGIN, 16, 20, 0.1, speaker=1))
    assert re.match("alerted.* 3 speakers: call.wav", render_row())


@pytest.fixture
def run_in_terminal(stub_model_path, calls_directory):
    def run_agent_on_pty(*arguments, **variables):
        parent_end, child_end = pty.openpty()
        environment = {**os.environ, "TERM": "xterm-256color", "NO_COLOR": "", **variables}
        command, output = [*AGENT_COMMAND, "--model", stub_model_path, *arguments], b""
        with subprocess.Popen(
            command, stdout=child_end, stderr=child_end, env=environment, cwd=calls_directory
        ):
            os.close(child_end)
            with suppress(OSError):  # Linux reports a closed terminal as EIO
                while data := os.read(parent_end, 4096):
                    output += data
        os.close(parent_end)
        return output.decode()

    return run_agent_on_pty


@pytest.mark.slow
def test_table_is_sorted_and_names_are_escaped(run_in_terminal):
    output = run_in_terminal("--input", ".", COLUMNS="140")
    table = output[output.index("Verdict") :]
    assert "ALERT" in output
    assert table.index("Sounds synthetic") < table.index("Not detected") < table.index("Could not")
    assert "[red]\\x1b]0;x\\x07.wav" in table
    assert "\x1b]0;" not in output
    assert "31m" in output


@pytest.mark.slow
def test_narrow_terminal_without_colour(run_in_terminal):
    output = run_in_terminal("--input", ".", COLUMNS="40", NO_COLOR="1")
    assert not re.search(r"\x1b\[[\d;]*3[1-7]m", output)
    table = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", output[output.index("Verdict") :])
    assert max(map(len, table.splitlines())) <= 40
    assert "synthetic" in table


@pytest.mark.slow
def test_json_flag_in_a_terminal(run_in_terminal):
    assert run_in_terminal("--input", "a.wav", "--json").startswith('{"event": "ready"')
