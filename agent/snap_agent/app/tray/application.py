"""The tray icon and its menu, on Qt."""

import logging
import signal
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread

from PySide6.QtCore import Signal
from PySide6.QtGui import QIcon, QPixmap
from PySide6.QtWidgets import QApplication, QMenu, QSystemTrayIcon

from snap_agent.app.tray.icons import draw_icon
from snap_agent.app.tray.state import TrayState, request_state
from snap_agent.sinks.subprocesses import open_console

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 1.0
MAX_DESCRIPTION_LENGTH = 110  # Windows cuts a tooltip at 127 characters


class TrayIcon(QSystemTrayIcon):
    state_changed = Signal(object)

    def __init__(self, state: TrayState) -> None:
        super().__init__()
        self._commands: SimpleQueue[str] = SimpleQueue()
        self._menu = menu = QMenu()
        self._description_item = menu.addAction("")
        self._description_item.setEnabled(False)
        menu.addSeparator()
        self._pause_item = menu.addAction("&Pause", lambda: self._commands.put("pause"))
        self._resume_item = menu.addAction("&Resume", lambda: self._commands.put("resume"))
        menu.addAction("Open the &console", lambda: open_console(self._state.history))
        menu.addSeparator()
        menu.addAction("&Quit the tray (the agent keeps running)", QApplication.quit)
        self.setContextMenu(menu)
        self.activated.connect(self._on_activated)
        self.state_changed.connect(self._show_state)
        self._show_state(state)
        # On a thread, because an agent that hangs must not freeze the menu.
        Thread(target=self._poll_agents, args=[state], daemon=True).start()

    def _show_state(self, state: TrayState) -> None:
        self._state, description = state, state.description[:MAX_DESCRIPTION_LENGTH]
        self.setIcon(QIcon(QPixmap.fromImage(draw_icon(state.name))))
        # A tooltip that contains a tag is parsed as HTML, and & marks a menu item's shortcut.
        self.setToolTip(f"snap-agent\n{description.replace('<', '[').replace('>', ']')}")
        self._description_item.setText(description.replace("&", "&&"))
        self._pause_item.setEnabled(state.can_pause)
        self._resume_item.setEnabled(state.can_resume)

    def _on_activated(self, reason: QSystemTrayIcon.ActivationReason) -> None:
        if reason == QSystemTrayIcon.ActivationReason.DoubleClick:
            open_console(self._state.history)

    def _poll_agents(self, state: TrayState) -> None:
        while True:
            command = "status"
            with suppress(Empty):
                command = self._commands.get(timeout=POLL_INTERVAL_S)
            if (new_state := request_state(command)) != state:
                self.state_changed.emit(state := new_state)


def run_tray() -> int:
    """Show the icon until the user quits it. If there is no tray yet, Qt waits for one."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler cannot run inside Qt's loop
    application = QApplication(["snap-agent"])
    application.setQuitOnLastWindowClosed(False)
    if not QSystemTrayIcon.isSystemTrayAvailable():
        log.warning("this desktop has no tray yet. GNOME needs the AppIndicator extension.")
    icon = TrayIcon(request_state())
    icon.show()
    return application.exec()
