"""mic and loopback: supervises the capture process, and restarts it when the device fails."""

import time
from collections.abc import Generator
from contextlib import closing, suppress

from snap_agent.errors import InputError
from snap_agent.sources.context import POLL_INTERVAL_S, SourceContext, SourceOptions
from snap_agent.sources.devices.all_outputs import listen_to_all_outputs
from snap_agent.sources.devices.call_tracker import CallTracker
from snap_agent.sources.devices.capture_process import (
    CHUNK_S,
    NO_AUDIO_MESSAGE,
    OPEN_TIMEOUT_S,
    READ_TIMEOUT_S,
    RETRY_INTERVAL_S,
    CapturedChunk,
    capture_device,
    start_device_process,
)
from snap_agent.sources.devices.servers.connection import has_sound_server
from snap_agent.sources.source import Source, ThreadSource


def open_source(name: str, options: SourceOptions) -> Source:
    is_all_outputs = name in ("loopback", "loopback:") and has_sound_server()
    listen = listen_to_all_outputs if is_all_outputs else listen_to_device
    return ThreadSource(name, "live", listen, is_device=True)


def listen_to_device(context: SourceContext, name: str) -> None:
    tracker = CallTracker(context, name)
    while not context.stop.is_set():
        if context.paused.is_set():
            tracker.pause_capture()
            context.stop.wait(POLL_INTERVAL_S)
            continue
        try:
            with closing(_capture_chunks(context, name)) as chunks:
                for chunk in chunks:
                    tracker.on_audio(chunk)
        except InputError as error:
            if not (tracker.has_received_audio or context.options.waits_for_devices):
                context.report_failure(name, str(error))
                return
            tracker.handle_device_loss(str(error))
            context.stop.wait(RETRY_INTERVAL_S)
    tracker.close()


def _capture_chunks(context: SourceContext, name: str) -> Generator[CapturedChunk]:
    device_type, _, device_name = name.partition(":")
    deadline = time.monotonic() + OPEN_TIMEOUT_S
    with start_device_process(capture_device, device_type, device_name) as parent_end:
        with suppress(EOFError, OSError):
            while not context.stop.is_set() and time.monotonic() < deadline:
                is_ready = parent_end.poll(2 * CHUNK_S)
                if context.paused.is_set():
                    return
                if is_ready:
                    message = parent_end.recv()
                    if isinstance(message, str):
                        raise InputError(message)
                    yield message
                    deadline = time.monotonic() + READ_TIMEOUT_S
        # A service manager signals the capture process too, a moment before this one notices.
        if not context.stop.wait(2 * CHUNK_S):
            raise InputError(NO_AUDIO_MESSAGE)
