"""Shows and withdraws one notification, on each platform."""

import asyncio
import html
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol
from uuid import uuid4

from snap_agent.sinks.subprocesses import run_program

if TYPE_CHECKING:
    from desktop_notifier import DesktopNotifier

REQUEST_TIMEOUT_S = 15.0
ACTION_LABEL = "Open in the console"


@dataclass(frozen=True)
class Notification:
    title: str
    body: str  # plain text
    is_urgent: bool  # it stays on the screen, where the platform allows that
    action: Callable[[], None] | None = None
    identifier: str = field(default_factory=lambda: uuid4().hex)


class Backend(Protocol):
    async def show(self, notification: Notification) -> None:
        """Raises OSError if `notification` was not shown."""

    async def withdraw(self, notification: Notification) -> None:
        """Does nothing if `notification` is no longer shown."""


def create_backend() -> Backend:
    return AppleScriptBackend() if sys.platform == "darwin" else DesktopNotifierBackend()


class DesktopNotifierBackend:
    """D-Bus on Linux, and toasts on Windows."""

    def __init__(self) -> None:
        self._notifier: DesktopNotifier | None = None
        self._senders: dict[str, DesktopNotifier] = {}  # by identifier; a reconnection replaces one
        # It logs a failure with a traceback instead of raising it.
        logging.getLogger("desktop_notifier").setLevel(logging.CRITICAL)

    async def show(self, notification: Notification) -> None:
        try:
            await asyncio.wait_for(self._send_notification(notification), REQUEST_TIMEOUT_S)
        except Exception as error:  # D-Bus and WinRT have their own error types
            if bus := getattr(self._notifier and self._notifier._backend, "bus", None):
                bus.disconnect()  # the library never closes or reopens its connection
            self._notifier = None
            reason = str(error) or type(error).__name__
            raise OSError(f"the desktop's notification service is unavailable: {reason}") from error

    async def withdraw(self, notification: Notification) -> None:
        if sender := self._senders.pop(notification.identifier, None):
            with suppress(Exception):  # the user dismissed it, or the session has ended
                await asyncio.wait_for(sender.clear(notification.identifier), REQUEST_TIMEOUT_S)

    async def _send_notification(self, notification: Notification) -> None:
        import desktop_notifier as library

        notifier = self._notifier = self._notifier or library.DesktopNotifier("snap-agent", None)
        await notifier.get_capabilities()  # raises the reason if there is no service
        if not await notifier.has_authorisation():
            raise PermissionError("notifications are turned off in the system's settings")
        is_dispatched, action, body = asyncio.Event(), notification.action, notification.body
        await notifier.send_notification(
            library.Notification(
                notification.title,
                body if sys.platform == "win32" else html.escape(body, quote=False),
                library.Urgency.Critical if notification.is_urgent else library.Urgency.Normal,
                buttons=(library.Button(ACTION_LABEL, action),) if action else (),
                on_clicked=action,
                sound=library.DEFAULT_SOUND if notification.is_urgent else None,
                on_dispatched=is_dispatched.set,
                identifier=notification.identifier,
            )
        )
        if not is_dispatched.is_set():
            raise ConnectionError("it did not accept the notification")
        if notification.is_urgent:
            self._senders[notification.identifier] = notifier


class AppleScriptBackend:
    """Only a signed application bundle can give a notification an action, or withdraw it."""

    async def show(self, notification: Notification) -> None:
        script = "display notification (item 2 of argv) with title (item 1 of argv)"
        command = ["osascript", "-e", "on run argv", "-e", script, "-e", "end run"]
        command += [notification.title, notification.body]
        await asyncio.to_thread(run_program, command, "", REQUEST_TIMEOUT_S)

    async def withdraw(self, notification: Notification) -> None:
        pass
