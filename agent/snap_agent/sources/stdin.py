"""The input `-`: standard input."""

import sys
from dataclasses import replace

from snap_agent.events import Error
from snap_agent.sources.context import SourceContext, SourceOptions
from snap_agent.sources.files.reader import InputFile, create_reader
from snap_agent.sources.source import Source, ThreadSource


def open_source(name: str, options: SourceOptions) -> Source:
    return ThreadSource(name, "piped", _read_stdin)


def _read_stdin(context: SourceContext, name: str) -> None:
    if sys.stdin is None:
        context.report_failure(name, "standard input is closed")
        return
    reader = replace(create_reader(context), compute_hashes=False)
    with open(sys.stdin.fileno(), "rb", closefd=False) as file:
        input_file = InputFile.from_open_file(name, file, is_explicit_input=True)
        if input_file.is_regular_file and not file.tell():  # a shell redirection
            items = context.iterate_pausable(reader.read_input(input_file))
        else:
            items = reader.read_pipe(name, file.fileno(), "", context.paused.is_set)
        # A stop request before any audio has arrived is not a failure of the input.
        context.enqueue_items(
            item for item in items if not (isinstance(item, Error) and context.stop.is_set())
        )
