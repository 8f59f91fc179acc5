"""Keeps a model usable in a process that was forked after, or during, a call."""

import os
import threading
from typing import Any
from weakref import WeakSet

from qconvert.torch_compat import torch_library

OMP_PAUSE_SOFT = 1
_locks: WeakSet["ForkSafeLock"] = WeakSet()


class ForkSafeLock:
    """A reentrant lock that is free in a forked child, where the thread that held it does not exist."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self.lock.acquire()

    def __exit__(self, *_: Any) -> None:
        self.lock.release()


def _free_locks() -> None:
    for each in _locks:
        if each.lock.acquire(blocking=False):  # the lock is free, or held by the thread that forked
            each.lock.release()
        else:
            each.lock = threading.RLock()


def _stop_openmp_threads() -> None:
    """A forked child would wait forever for GNU OpenMP's worker threads. Once stopped, they restart on demand."""
    if pause := getattr(torch_library(), "omp_pause_resource_all", None):
        pause(OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_openmp_threads, after_in_child=_free_locks)
