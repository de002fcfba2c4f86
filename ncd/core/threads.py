"""How ncd shares the processor: its own threads, one per core, and no others inside them."""

import functools
import os
from contextlib import AbstractContextManager
from typing import Any


def cores() -> int:
    """How many processor cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def one_blas_thread() -> AbstractContextManager[Any]:
    """Keep matrix products on their caller's thread.

    Ours are small, and BLAS's threads spin as they wait, which on a busy machine makes
    them many times slower.
    """
    return _blas().limit(limits=1)


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
