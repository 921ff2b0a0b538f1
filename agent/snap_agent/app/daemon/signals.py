"""Turns each way of ending the process into a request to stop, so that summaries are written."""

import atexit
import signal
import sys
import threading
import time

CTRL_CLOSE_EVENT = 2  # logoff and shutdown are higher; Ctrl-C and Ctrl-Break are lower
CLOSE_GRACE_S = 20.0  # Windows ends the process sooner

_console_handlers: list[object] = []  # Windows does not keep a ctypes callback alive


def stop_on_signals(stop: threading.Event) -> None:
    """Set `stop` on the first termination signal. Call from the main thread."""

    def request_stop(signal_number: int, frame: object) -> None:
        stop.set()
        signal.signal(signal_number, signal.SIG_DFL)  # a second signal terminates immediately

    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform == "win32":
        signal_numbers.append(signal.SIGBREAK)
    elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal_numbers.append(signal.SIGHUP)
    for signal_number in signal_numbers:
        signal.signal(signal_number, request_stop)
        # Python drops its handlers as it exits, and a late signal would replace the exit status.
        atexit.register(signal.signal, signal_number, signal.SIG_IGN)
    _stop_on_console_close(stop)  # last, because Windows calls the newest handler first


def _stop_on_console_close(stop: threading.Event) -> None:
    """Windows kills the process when the handler returns, and SIGBREAK's returns at once."""
    if sys.platform == "win32":
        import ctypes

        def handle_event(event_type: int) -> bool:
            if event_type >= CTRL_CLOSE_EVENT:
                stop.set()
                time.sleep(CLOSE_GRACE_S)
            return False

        handler = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(handle_event)
        _console_handlers.append(handler)
        ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, True)
