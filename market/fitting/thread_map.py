"""Running long, independent tasks in threads, while the caller stays interruptible."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

from strategies._utils.threads import get_thread_limit, limit_blas_threads

POLL_INTERVAL_SECONDS = 0.1


@contextmanager
def open_thread_map(
    max_threads: int, on_complete: Callable[[], None]
) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a function like `map` that queues its tasks at once. BLAS has one thread meanwhile.

    Unlike a `ThreadPoolExecutor`, this does not wait for running tasks after an interrupt or error.

    Args:
        max_threads: The thread count, unless `get_thread_limit` is lower.
        on_complete: Called in a task's thread when the task has succeeded.
    """

    def run_task(function: Callable[[Any], Any], argument: Any) -> Any:
        result = function(argument)
        on_complete()
        return result

    def map_tasks(function: Callable[[Any], Any], arguments: Iterable[Any]) -> Iterator[Any]:
        tasks = [pool.apply_async(run_task, (function, argument)) for argument in arguments]
        return map(_wait_for_result, tasks)

    with ThreadPool(min(max_threads, get_thread_limit())) as pool, limit_blas_threads():
        yield map_tasks


def _wait_for_result(task: "AsyncResult[Any]") -> Any:
    # Once Polars has installed its SIGINT handler, Ctrl-C does not end a wait without a timeout.
    while not task.ready():
        task.wait(POLL_INTERVAL_SECONDS)
    return task.get()
