"""A process pool whose workers may be killed at any moment.

ProcessPoolExecutor's workers share one result pipe, so it waits forever for the rest of a result
whose writer was killed. Here each worker has its own pipe, which reports end-of-file instead.
"""

import logging
import multiprocessing
import os
import pickle
import signal
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, Generic, TypeVar

from snap_agent.errors import report_internal_error

Result = TypeVar("Result")

# Bounds the time spent on restarts if workers cannot run at all, for example for lack of memory.
MAX_RESTARTS = 2


class WorkerError(Exception):
    """A job has no result, because it raised an exception or its worker process ended."""


class WorkerPool(Generic[Result]):
    """Calls `function`, which must be picklable, in up to `process_count` processes.

    Log records of the workers are passed to this process's loggers.
    """

    def __init__(self, function: Callable[..., Result], process_count: int) -> None:
        pickled_function = pickle.dumps(function)
        self._workers = [_Worker(pickled_function) for _ in range(process_count)]
        self._idle_workers: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle_workers.put(worker)
        self._threads = ThreadPoolExecutor(process_count)

    def submit_job(self, *arguments: object) -> Future[Result | None]:
        """Return the future of `function(*arguments)`, which raises WorkerError on failure.

        Its result is None if the worker has used up MAX_RESTARTS, so that the job did not run.
        """
        return self._threads.submit(self._run_job, arguments)

    def close(self) -> None:
        """Cancel the pending jobs and kill the workers."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.disable()
        self._threads.shutdown()
        for worker in self._workers:
            worker.reap_process()

    def _run_job(self, arguments: tuple[object, ...]) -> Any:
        worker = self._idle_workers.get()
        try:
            return worker.run_job(arguments)
        finally:
            self._idle_workers.put(worker)


class _Worker:
    """One process, started on demand. Only `disable` may be called during `run_job`."""

    # Process.start() reaps all finished children, which races with join() on another thread.
    _process_lock = Lock()

    def __init__(self, pickled_function: bytes) -> None:
        self._pickled_function = pickled_function
        self._remaining_starts = 1 + MAX_RESTARTS
        self._process: multiprocessing.process.BaseProcess | None = None

    def run_job(self, arguments: tuple[object, ...]) -> Any:
        try:
            if not (self._process or self._start_process()):
                return None
            self._connection.send(arguments)
            reply = self._connection.recv_bytes()
        except (EOFError, OSError) as error:
            exit_code = self.reap_process()
            cause = error if exit_code is None else f"exit code {exit_code}"
            raise WorkerError(f"the worker process ended ({cause})") from error
        result, records = pickle.loads(reply)
        for record in records:
            if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                logger.handle(record)
        if isinstance(result, WorkerError):
            raise result
        return result

    def disable(self) -> None:
        """Kill the process, which ends a running job, and start no other."""
        with self._process_lock:
            self._remaining_starts = 0
            if self._process:
                self._process.kill()

    def reap_process(self) -> int | None:
        """Kill the process and return its exit code, or None if there is no process."""
        with self._process_lock:
            process, self._process = self._process, None
            if not process:
                return None
            process.kill()
            process.join()
            self._connection.close()
            return process.exitcode

    def _start_process(self) -> bool:
        context = multiprocessing.get_context("spawn")  # this process has threads and CUDA state
        with self._process_lock:
            if not self._remaining_starts:
                return False
            self._remaining_starts -= 1
            self._connection, child_end = context.Pipe()
            with child_end:  # once the child has the only copy, its exit closes the pipe
                process = context.Process(target=_serve_jobs, args=(child_end,), daemon=True)
                process.start()
            self._process = process
        # Not in `args`: start() hangs if the child dies before it has read a large argument.
        self._connection.send_bytes(self._pickled_function)
        return True


def _serve_jobs(parent: Connection) -> None:
    """Reply to each argument tuple with the result or a WorkerError, and the log records."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    Thread(target=_exit_with_parent, daemon=True).start()
    record_queue: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logger = logging.getLogger("snap_agent")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(QueueHandler(record_queue))
    records: list[logging.LogRecord] = []

    def encode_reply(result: object) -> bytes:
        records.extend(record_queue.get() for _ in range(record_queue.qsize()))
        return pickle.dumps((result, records), pickle.HIGHEST_PROTOCOL)

    with suppress(EOFError, ConnectionError):  # the parent has ended
        function = parent.recv()
        while True:
            arguments = parent.recv()
            try:
                reply = encode_reply(function(*arguments))
            except Exception as error:
                reply = encode_reply(WorkerError(report_internal_error(error)))
            parent.send_bytes(reply)
            records.clear()


def _exit_with_parent() -> None:
    """End a running job too if the parent is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
