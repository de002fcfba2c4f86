"""How ncd shares the processor: its own threads, one per core, and no others inside them."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_turn, _limits = threading.RLock(), list[Any]()
_worker = threading.local()


def cores() -> int:
    """How many processor cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def thread_pool(workers: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """A pool that Ctrl-C does not wait for. What is running then ends in the background."""
    stop = threading.Event()
    pool = ThreadPoolExecutor(workers, name, lambda: setattr(_worker, "stop", stop))
    try:
        yield pool
    except (KeyboardInterrupt, GeneratorExit):  # the second, where it comes in a caller's loop
        stop.set()
        raise
    finally:
        pool.shutdown(not stop.is_set(), cancel_futures=True)


def end_if_stopped() -> None:
    """End a long task of a `thread_pool` after Ctrl-C, as Python waits for it before it exits."""
    if hasattr(_worker, "stop") and _worker.stop.is_set():
        raise CancelledError


def in_threads(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Do some work on every core, a few items ahead, and yield the results in order."""
    with one_blas_thread(), thread_pool(cores(), "ncd") as pool:
        pending: deque[Future[_Result]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > cores():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep matrix products on their caller's thread.

    Ours are small, and BLAS's threads spin as they wait, which on a busy machine makes
    them many times slower. Uses may overlap in any order: the last to end restores the setting.
    """
    with _turn:
        _limits.append(_limits[0] if _limits else _blas().limit(limits=1))
    try:
        yield
    finally:
        with _turn:
            if len(_limits) == 1:
                _limits[0].restore_original_limits()
            _limits.pop()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
