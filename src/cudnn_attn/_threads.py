"""Worker threads, and locks that survive a fork."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any


def release_after_fork[Lock](lock: Lock) -> Lock:
    """Return ``lock``, which a forked child gets unlocked: its holder's thread is not copied."""
    if sys.platform != "win32":
        untyped: Any = lock  # the standard library resets its own locks with this method
        os.register_at_fork(after_in_child=untyped._at_fork_reinit)
    return lock


def run_on_threads[T](jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Wait for all the jobs. Return their results, or raise the first one's error.

    An executor would refuse work once the main thread has returned.
    """

    def run(job: Callable[[], T], outcome: Future[T]) -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    outcomes: list[Future[T]] = [Future() for _ in jobs]
    threads = [threading.Thread(target=run, args=pair) for pair in zip(jobs, outcomes, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [outcome.result() for outcome in outcomes]
