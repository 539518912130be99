"""Process-wide memory settings. Without them, memory management takes half of a large run."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

MIN_COLLECTION_INTERVAL_SECONDS = 2.0
MAX_COLLECTION_TIME_SHARE = 0.02
MMAP_THRESHOLD_BYTES = 31 << 20  # just below glibc's limit of 32 MiB


def raise_mmap_threshold() -> None:
    """Make glibc's allocator reuse the memory of large temporary arrays.

    glibc serves a block above its mmap threshold with new pages and unmaps them on `free`, and the
    page faults cost more than filling the array. Freeing such a block raises the threshold to its
    size (see M_MMAP_THRESHOLD in mallopt(3)), so this allocates and frees one without touching it.
    The standard library does not wrap `mallopt`. With another allocator, this has no effect.
    """
    np.empty(MMAP_THRESHOLD_BYTES, np.uint8)


@contextmanager
def pause_garbage_collector() -> Iterator[Callable[[], None]]:
    """Replace automatic garbage collection with collection on a timer, inside the block.

    CPython starts a collection after a fixed number of allocations, and then traverses every
    visitor's process although none is garbage. `gc.set_threshold` cannot bound that cost as a share
    of the run time. Collection is still needed, because a strategy may create reference cycles.

    Yields:
        A function to call periodically. It collects garbage if the interval has elapsed, unless
        the application had already disabled the collector.
    """
    was_enabled = gc.isenabled()
    due_time = time.monotonic() + MIN_COLLECTION_INTERVAL_SECONDS

    def collect_if_due() -> None:
        nonlocal due_time
        start_time = time.monotonic()
        if was_enabled and start_time > due_time:
            gc.collect()
            interval = (time.monotonic() - start_time) / MAX_COLLECTION_TIME_SHARE
            due_time = start_time + max(MIN_COLLECTION_INTERVAL_SECONDS, interval)

    if was_enabled:  # otherwise a run in another thread may have enabled it again meanwhile
        gc.disable()
    try:
        yield collect_if_due
    finally:
        if was_enabled:
            gc.enable()
