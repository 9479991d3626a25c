"""Worker processes that may crash or hang without ending the check."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple

import torch

MOST_WORKERS = 8
_START_SECONDS = 300


class Failure(NamedTuple):
    status: Literal["crashed", "hung"]
    detail: str


class Worker:
    """A process that is replaced after any failure, since a CUDA fault spoils it for good."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._closed, self._started = timeout, False, False
        self._start()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's result, or a ``Failure``."""
        if self._closed:
            return Failure("crashed", "the check was interrupted")
        if self._connection.closed:
            self._start()
        try:
            if not self._started:
                self._started = self._receive(_START_SECONDS)
            self._connection.send((function, arguments))
            result = self._receive(self._timeout)
        except TimeoutError as error:
            result = Failure("hung", str(error))
        except (EOFError, OSError):
            self._process.join(1)
            result = Failure("crashed", f"the process ended with status {self._process.exitcode}")
        if isinstance(result, Failure):
            self._process.kill()
            self._connection.close()
        return result

    def close(self) -> None:
        self._closed = True
        self._process.kill()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        self._started = False
        theirs.close()

    def _receive(self, seconds: float) -> Any:
        if not self._connection.poll(seconds):
            raise TimeoutError(f"no answer in {seconds:g} s")
        return self._connection.recv()


@contextmanager
def started_workers(most: int, timeout: float) -> Iterator[list[Worker]]:
    """They import side by side, and touch no GPU until they are called."""
    workers = [Worker(timeout) for _ in range(min(most, _usual_count()))]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.close()


def share_out(workers: Sequence[Worker], tasks: Sequence[Callable[[Worker], None]]) -> None:
    """Give each task, in order, the next idle worker."""
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(task: Callable[[Worker], None]) -> None:
        worker = idle.get()
        try:
            task(worker)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    try:
        list(threads.map(run, tasks))
    finally:
        threads.shutdown(wait=False)  # after Ctrl-C, closing the workers ends the threads


def _usual_count() -> int:
    return min(max((os.cpu_count() or 1) // 2, 1), MOST_WORKERS)


def _serve(connection: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # what libraries print must stay out of the report
    os.environ.pop("TRITON_INTERPRET", None)
    torch.set_num_threads(2)
    connection.send(True)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send(function(*arguments))
        except Exception as error:
            connection.send(Failure("crashed", f"{type(error).__name__}: {error}".splitlines()[0]))
