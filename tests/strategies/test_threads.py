import threading
import time

import joblib
import numba
import pytest
from threadpoolctl import threadpool_limits

from strategies._utils import threads
from strategies._utils.threads import (
    MIN_CELLS_PER_THREAD,
    get_thread_limit,
    limit_blas_threads,
    map_in_threads,
)

LARGE_CELL_COUNT = 100 * MIN_CELLS_PER_THREAD


def get_rows_and_thread_id(rows):
    return list(range(rows.start, rows.stop)), threading.get_ident()


def test_map_in_threads_splits_large_task_and_keeps_order(monkeypatch):
    monkeypatch.setattr(threads, "get_thread_limit", lambda: 3)
    results = map_in_threads(get_rows_and_thread_id, 7, LARGE_CELL_COUNT)
    rows, thread_ids = zip(*results, strict=True)
    assert rows == ([0, 1], [2, 3], [4, 5, 6])
    assert len(set(thread_ids)) > 1


def test_map_in_threads_runs_small_task_on_calling_thread():
    assert map_in_threads(get_rows_and_thread_id, 2, 1000) == [([0, 1], threading.get_ident())]


def test_map_in_threads_propagates_worker_exception(monkeypatch):
    monkeypatch.setattr(threads, "get_thread_limit", lambda: 2)
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda rows: 1 / (rows.stop - 2), 2, LARGE_CELL_COUNT)


def test_map_in_threads_respects_library_thread_limits(monkeypatch):
    with threadpool_limits(1):
        assert len(map_in_threads(get_rows_and_thread_id, 7, LARGE_CELL_COUNT)) == 1
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 1)
    assert len(map_in_threads(get_rows_and_thread_id, 7, LARGE_CELL_COUNT)) == 1


def test_thread_limit_respects_container_cpu_quota(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 1)
    monkeypatch.setattr(threads, "_get_cpu_count", threads._get_cpu_count.__wrapped__)
    assert get_thread_limit() == 1


def test_overlapping_blas_limits_restore_original_limit():
    def sleep_with_limit(rows):
        with limit_blas_threads():
            time.sleep(
                0.02 + 0.02 * rows.start
            )  # the first thread to enter is not the last to exit

    expected = get_thread_limit()
    map_in_threads(sleep_with_limit, 2, 1e9)
    assert get_thread_limit() == expected
