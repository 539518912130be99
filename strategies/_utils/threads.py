"""Multithreading whose results do not depend on the number of threads."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import pairwise
from threading import Lock
from typing import TypeVar

import numba
import scipy.linalg  # noqa: F401  # loads SciPy's separate BLAS, so that threadpoolctl finds it
from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")

MIN_CELLS_PER_THREAD = 1 << 19  # about 1 ms of work, ten times the cost of starting a thread

_get_controller = cache(ThreadpoolController)  # scanning the loaded libraries takes milliseconds
_blas_lock = Lock()
_blas_limit = ExitStack()
_blas_reference_count = 0


def map_in_threads(
    function: Callable[[slice], Result], row_count: int, cell_count: float
) -> list[Result]:
    """Call `function` on consecutive slices of rows in parallel, and return the results in order.

    Args:
        function: A kernel or NumPy code that releases the GIL. A row's result must not depend on
            its slice, because the slices depend on the machine.
        row_count: The number of rows.
        cell_count: The approximate number of array cells that all rows access. A small task runs
            on the calling thread.
    """
    thread_count = min(row_count, int(cell_count // MIN_CELLS_PER_THREAD))
    if thread_count > 1:
        thread_count = min(thread_count, get_thread_limit())
    if thread_count < 2:
        return [function(slice(0, row_count))]
    boundaries = [row_count * index // thread_count for index in range(thread_count + 1)]
    first_slice, *other_slices = (slice(start, stop) for start, stop in pairwise(boundaries))

    # Only the thread that limits BLAS can remove the limit, so the caller holds it for all threads.
    # A pool that outlived the call would hang in a forked process.
    with limit_blas_threads(), ThreadPoolExecutor(len(other_slices)) as pool:
        other_results = pool.map(function, other_slices)
        return [function(first_slice), *other_results]


def get_thread_limit() -> int:
    """Return the minimum of the CPU count and the current Numba, BLAS and OpenMP thread limits.

    The result therefore respects `NUMBA_NUM_THREADS`, `OMP_NUM_THREADS` and `threadpoolctl`.
    """
    limits = (library.num_threads for library in _get_controller().lib_controllers)
    return int(min([_get_cpu_count(), numba.config.NUMBA_NUM_THREADS, *filter(None, limits)]))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread in the block, because the thread count changes how sums round.

    The limit is process-wide, so it is reference-counted and removed when the last block exits.
    """
    global _blas_reference_count
    with _blas_lock:
        if _blas_reference_count == 0:
            _blas_limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _blas_reference_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_reference_count -= 1
            if _blas_reference_count == 0:
                _blas_limit.close()


@cache
def _get_cpu_count() -> int:
    """Return the number of usable CPUs, which respects a container's quota."""
    import joblib  # deferred, because the import is slow and small runs never need it

    return int(joblib.cpu_count())
