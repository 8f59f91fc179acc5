"""A process pool that survives the death of a worker, and whose workers end with their parent."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from qconvert.cli import terminal
from qconvert.cli.signals import exit_on_stop

MAX_WINDOWS_WORKERS = 61  # ProcessPoolExecutor refuses more
CONTAINER_MEMORY = Path("/sys/fs/cgroup/memory.max")
Result = TypeVar("Result")


def run_tasks(
    tasks: Sequence[Callable[[], Result]], processes: int | None, on_done: Callable[[], None]
) -> dict[int, Result]:
    """Each task's result by its index. A task is missing if its worker died in the pool and again in a retry alone."""
    cores = _cores()
    processes = min(processes or cores, len(tasks))
    if sys.platform == "win32":
        processes = min(processes, MAX_WINDOWS_WORKERS)
    results: dict[int, Result] = {}

    def record(index: int, result: Result) -> None:
        results[index] = result
        on_done()

    if processes <= 1:
        for index, task in enumerate(tasks):
            record(index, task())
        return results
    # A dead worker breaks its whole pool. A new pool goes on, and the interrupted tasks then run one at a time.
    for pool_size in (processes, 1):
        waiting = deque((index, task) for index, task in enumerate(tasks) if index not in results)
        while waiting:
            _run_pool(waiting, pool_size, max(1, cores // processes), record)
    return results


def affordable_processes(bytes_each: int) -> int:
    """How many workers to start: one for each core, if they fit in the memory of the machine or its container."""
    sizes = []
    with suppress(AttributeError, OSError, ValueError):  # Windows has no sysconf
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):  # without a limit it holds the word "max"
        sizes.append(int(CONTAINER_MEMORY.read_text()))
    return max(1, min([_cores(), *(size // bytes_each for size in sizes)]))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _run_pool(
    waiting: deque[tuple[int, Callable[[], Result]]], size: int, threads: int, record: Callable[[int, Result], None]
) -> None:
    """Takes a task from `waiting` whenever a worker is free, until none is left or a worker dies."""
    running: dict[Future[Result], int] = {}
    # Workers are spawned, since torch's thread pool does not survive a fork.
    with ProcessPoolExecutor(size, multiprocessing.get_context("spawn"), _start_worker, (threads,)) as pool:
        try:
            while waiting or running:
                while waiting and len(running) < size:
                    index, task = waiting[0]
                    running[pool.submit(_run_in_worker, task)] = index
                    waiting.popleft()  # only now, since submitting to a broken pool raises
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    record(running.pop(future), future.result())
        except BrokenExecutor:
            return
        except BaseException:
            for worker in multiprocessing.active_children():  # leaving the pool would wait for them otherwise
                worker.terminate()
            raise


def _start_worker(threads: int) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    warnings.showwarning = terminal.show_warning
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # an idle worker has nothing to clean up, so exit quietly
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    while True:  # repeat, since a signal that arrives just before a blocking call does not interrupt it
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)


def _run_in_worker(task: Callable[[], Result]) -> Result:
    try:
        with exit_on_stop(signal.SIGINT):
            return task()
    except SystemExit:
        os._exit(1)  # the pool would catch the exception, and give this worker another task
