"""The worker pool reports every failure, and never waits for a dead process."""

import logging
import multiprocessing
import operator
import os
import signal
import time
from functools import partial
from multiprocessing.connection import Connection

import pytest

from snap_agent.sources.files.worker_pool import MAX_RESTARTS, WorkerError, WorkerPool

pytestmark = pytest.mark.slow


@pytest.fixture
def pool():
    """One worker, which calls its first argument with the others."""
    yield (pool := WorkerPool(operator.call, 1))
    pool.close()
    assert not multiprocessing.active_children()


def die_while_replying():
    def write_half(connection, data):
        os.write(connection.fileno(), len(data).to_bytes(4) + data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    Connection.send_bytes = write_half
    return bytes(1000)


def test_worker_killed_during_its_reply_fails_only_that_job(pool):
    killed, following = pool.submit_job(die_while_replying), pool.submit_job(abs, -3)
    with pytest.raises(WorkerError, match="exit code -9"):
        killed.result()
    assert following.result() == 3


def test_exception_is_reported_with_its_traceback(pool, caplog):
    caplog.set_level(logging.DEBUG, "snap_agent")
    process_id = pool.submit_job(os.getpid).result()
    with pytest.raises(WorkerError, match="internal error: ZeroDivisionError"):
        pool.submit_job(divmod, 1, 0).result()
    assert "in _serve_jobs" in caplog.text
    with pytest.raises(WorkerError, match="cannot pickle memoryview"):
        pool.submit_job(memoryview, b"").result()
    assert caplog.text.count("Traceback") == 2
    assert pool.submit_job(os.getpid).result() == process_id


class ExitWhenUnpickled:
    def __reduce__(self):
        return os._exit, (3,)


def test_worker_that_cannot_start_is_not_restarted_forever():
    pool = WorkerPool(partial(print, ExitWhenUnpickled(), bytes(1_000_000)), 1)
    for _ in range(1 + MAX_RESTARTS):
        with pytest.raises(WorkerError, match="exit code 3"):
            pool.submit_job().result()
    assert pool.submit_job().result() is None
    pool.close()


def test_close_ends_running_and_pending_jobs(pool):
    pool.submit_job(os.getpid).result()
    running, pending = pool.submit_job(time.sleep, 3600), pool.submit_job(time.sleep, 3600)
    pool.close()
    assert running.done()
    assert pending.cancelled()
