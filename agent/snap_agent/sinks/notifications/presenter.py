"""Keeps each notification on the screen from its first successful delivery until it ends."""

import asyncio
import logging
from collections.abc import Coroutine, Hashable
from contextlib import suppress
from threading import Thread

from snap_agent.sinks.notifications.backends import Backend, Notification

log = logging.getLogger(__name__)

MIN_DISPLAY_S = 4.0  # an alert on a call's last words must still be readable
RETRY_INTERVAL_S = 2.0
CLOSE_TIMEOUT_S = 4.0


class Presenter:
    """Runs an event loop on its own thread, which also receives the user's clicks."""

    def __init__(self, backend: Backend) -> None:
        self.failure: str | None = None  # of the latest delivery
        self._backend, self._loop = backend, asyncio.new_event_loop()
        self._end_flags: dict[Hashable, asyncio.Event] = {}
        self._tasks: set[asyncio.Task[object]] = set()
        self._delivery_lock, self._closing = asyncio.Lock(), asyncio.Event()
        self._thread = Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def show_once(self, notification: Notification) -> None:
        """Try once to show `notification`, and leave it to the desktop or the user."""
        self._loop.call_soon_threadsafe(self._start_task, self._deliver(notification))

    def show_until_ended(self, key: Hashable, notification: Notification) -> None:
        """Show `notification` until `end_notification(key)`. It replaces any other with `key`."""
        self.end_notification(key)
        ended = self._end_flags[key] = asyncio.Event()
        self._loop.call_soon_threadsafe(self._start_task, self._present(notification, ended))

    def end_notification(self, key: Hashable) -> None:
        if ended := self._end_flags.pop(key, None):
            self._loop.call_soon_threadsafe(ended.set)

    def close(self) -> None:
        """Finish the deliveries, and withdraw what `show_until_ended` has shown."""
        for key in list(self._end_flags):
            self.end_notification(key)
        asyncio.run_coroutine_threadsafe(self._finish_tasks(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _start_task(self, coroutine: Coroutine[None, None, object]) -> None:
        self._tasks.add(task := self._loop.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)

    async def _finish_tasks(self) -> None:
        self._closing.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._tasks), CLOSE_TIMEOUT_S)

    async def _deliver(self, notification: Notification) -> bool:
        async with self._delivery_lock:
            try:
                await self._backend.show(notification)
                self.failure = None
            except OSError as error:
                if str(error) != self.failure:
                    log.warning("notification: %s", error)
                self.failure = str(error)
            return self.failure is None

    async def _present(self, notification: Notification, ended: asyncio.Event) -> None:
        while not await self._deliver(notification):  # at login, the desktop can start later
            if await _wait_for_flag(ended, RETRY_INTERVAL_S):
                return
        await _wait_for_flag(self._closing, MIN_DISPLAY_S)
        await ended.wait()
        await self._backend.withdraw(notification)


async def _wait_for_flag(flag: asyncio.Event, timeout_s: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(flag.wait(), timeout_s)
    return flag.is_set()
