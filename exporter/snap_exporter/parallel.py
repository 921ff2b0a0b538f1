"""Parallel processing of clips, with a progress bar."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

from snap_agent.model.runtime import count_usable_cores

Job = TypeVar("Job")
Result = TypeVar("Result")

MAX_PENDING_JOBS = 512


def map_clips(
    process_job: Callable[[Job], Result], jobs: Sequence[Job], title: str
) -> Iterator[Result]:
    """Yield the results of `jobs` in order, one job per core: decoding and gating are serial."""
    pool = ThreadPoolExecutor(count_usable_cores())
    try:
        with tqdm(desc=title, total=len(jobs), unit="clip", delay=1, mininterval=1) as progress:
            for start in range(0, len(jobs), MAX_PENDING_JOBS):
                for result in pool.map(process_job, jobs[start : start + MAX_PENDING_JOBS]):
                    progress.update()
                    yield result
    finally:
        pool.shutdown(cancel_futures=True)
