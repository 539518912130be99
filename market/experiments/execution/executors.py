"""Executing jobs on a local process pool or on a Dask cluster.

Each worker has one thread, so the number of workers changes no result.
"""

import atexit
import gc
import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from functools import partial
from importlib.util import find_spec
from multiprocessing import resource_tracker
from pathlib import Path, PurePosixPath
from typing import Any

import attrs
import numba
import psutil
from joblib.externals.loky import ProcessPoolExecutor
from threadpoolctl import threadpool_limits

from market.experiments.execution.environment import override_variables
from market.experiments.execution.job import (
    SINGLE_THREAD_ENVIRONMENT,
    Job,
    JobResult,
    create_unfinished_directory,
    execute_job,
    execute_local_job,
    publish_run,
)
from market.experiments.execution.run_cache import get_software_versions, list_distributions
from market.experiments.execution.serialization import read_variables
from market.experiments.execution.user_modules import UserModules
from strategies._utils.errors import InputError
from strategies._utils.plugin_files import get_module_file

IDLE_TIMEOUT_SECONDS = 60
CONNECT_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 60

JobResults = Generator[tuple[Job, JobResult], None, None]

_CRASH_RESULT = JobResult(error="its worker crashed, or was killed because memory ran out")
# At most one pool, which is kept between studies. Its key is its size and its installed code.
_pool_cache: dict[tuple[int, Hashable], ProcessPoolExecutor] = {}
_dask_job_lock = threading.Lock()  # concurrent jobs in one process would share `sys.modules`

warnings.filterwarnings("ignore", "A worker stopped while some jobs")  # loky replaces the worker


def run_on_process_pool(jobs: Sequence[Job], runs_directory: Path, worker_count: int) -> JobResults:
    """Yield each job with its result, in order of completion.

    A crash breaks the whole pool, so the jobs that were running are retried one at a time, and
    only a job that crashes by itself is reported as failed.
    """
    execute = partial(
        execute_local_job,
        runs_directory,
        working_directory=Path.cwd(),
        environment=dict(os.environ),
        search_path=list(sys.path),
    )
    pending = deque(jobs)
    while pending:
        interrupted_jobs = yield from _run_until_crash(execute, pending, worker_count)
        for job in interrupted_jobs:
            crashed_jobs = yield from _run_until_crash(execute, deque([job]), worker_count)
            if crashed_jobs:
                yield job, _CRASH_RESULT


def run_on_dask(jobs: Sequence[Job], runs_directory: Path, address: str) -> JobResults:
    """Yield each job with its result, in order of completion, and save its log locally.

    The workers need no shared disk. Dask reassigns the jobs of a worker that it loses.

    Raises:
        InputError: If the scheduler at `address` is unreachable, or has no usable worker.
    """
    try:
        import distributed
    except ImportError:
        raise InputError("a scheduler needs Dask: install recmarket's cluster extra") from None
    dask: Any = distributed
    try:
        client = dask.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None

    with client:
        _wait_for_worker(client, address)
        for worker, module_spec in client.run(find_spec, "market").items():
            if module_spec is None:
                raise InputError(f"recmarket is not installed on the worker at {worker}")
        versions = get_software_versions()
        futures = {client.submit(_execute_dask_job, job, versions, pure=False): job for job in jobs}
        completed = dask.as_completed(list(futures), loop=client.loop)
        while futures:
            while not completed.has_ready():
                _wait_for_worker(client, address)
                time.sleep(0.05)
            future = next(completed)
            job = futures.pop(future)
            try:
                result, files = future.result()
            except Exception as error:
                result = JobResult(error=f"the cluster failed to execute it: {error!r}")
            else:
                _save_run(files, runs_directory / job.name)
            future.release()
            yield job, result


def _run_until_crash(
    execute: Callable[[Job], JobResult], pending: deque[Job], worker_count: int
) -> Generator[tuple[Job, JobResult], None, list[Job]]:
    """Execute `pending` until it is empty or the pool breaks, and return the interrupted jobs."""
    pool = _get_pool(worker_count)
    running: dict[Future[JobResult], Job] = {}
    try:
        while pending or running:
            while pending and len(running) < worker_count:
                future = pool.submit(execute, pending[0])  # if this raises, the job stays pending
                running[future] = pending.popleft()
            # Polars' signal handler keeps Ctrl-C from ending a wait that has no timeout.
            for future in wait(running, timeout=0.2, return_when=FIRST_COMPLETED).done:
                result = future.result()
                yield running.pop(future), result
    except BaseException as error:
        _pool_cache.clear()
        pool.shutdown(kill_workers=True)
        # loky does not wait for this thread, which releases its semaphores. If the process exits
        # in the middle of that, the resource tracker warns of a leak.
        for thread in threading.enumerate():
            if thread.name == "QueueFeederThread":
                thread.join(timeout=1)
        if not isinstance(error, BrokenExecutor):
            raise
    return list(running.values())


def _get_pool(worker_count: int) -> ProcessPoolExecutor:
    """Return the cached pool, or a new one if it is too small or has imported outdated code."""
    compiled_modules = UserModules.from_sys_modules().compiled.values()
    files = (Path(get_module_file(vars(module))) for module in compiled_modules)
    modification_times = [(file, file.stat().st_mtime_ns) for file in files]
    installed_code = frozenset([*list_distributions(), *modification_times])
    for (size, pool_code), pool in _pool_cache.items():
        if size >= worker_count and pool_code == installed_code:
            return pool

    _pool_cache.clear()
    pool = ProcessPoolExecutor(
        worker_count,
        timeout=IDLE_TIMEOUT_SECONDS,
        env=SINGLE_THREAD_ENVIRONMENT,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
    )
    _pool_cache[worker_count, installed_code] = pool
    if sys.platform != "win32":  # workers inherit the signal mask, and so ignore Ctrl-C at startup
        resource_tracker.ensure_running()  # starting it later would unblock the signal
        original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            pool.submit(int)  # the first task starts the workers
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)
    return pool


def _initialize_worker(study_pid: int) -> None:
    """Leave Ctrl-C to the study's process, and exit when it does, even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    atexit.register(gc.freeze)  # the study waits for the final collection, which then skips all
    parent_pid = os.getppid()  # equal to `study_pid`, except on Windows

    def exit_with_study() -> None:
        while os.getppid() == parent_pid and psutil.pid_exists(study_pid):
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=exit_with_study, daemon=True).start()


def _wait_for_worker(client: Any, address: str) -> None:
    if client.nthreads():
        return
    message = f"waiting up to {WORKER_TIMEOUT_SECONDS} seconds for a worker to join {address}"
    warnings.warn(message, stacklevel=1)
    try:
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise InputError(f"the scheduler at {address} has no workers") from None


def _execute_dask_job(
    job: Job, expected_versions: dict[str, str]
) -> tuple[JobResult, dict[str, bytes]]:
    """Return the job's result, and the content of its log's files by relative path."""
    versions = get_software_versions()
    mismatches = [
        f"{package} {versions.get(package)}, not {expected}"
        for package, expected in expected_versions.items()
        if versions.get(package) != expected
    ]
    if mismatches:
        advice = "install the same versions on every worker, and restart them"
        message = f"a worker has {'; '.join(mismatches)}; {advice}"
        return JobResult(error=message, is_input_error=True), {}

    numba.set_num_threads(1)
    environment = {
        **read_variables(job.simulation_payload),
        **read_variables(job.measure_payload),
        **SINGLE_THREAD_ENVIRONMENT,
    }
    del environment["NUMBA_NUM_THREADS"]  # Numba rejects a change after its threads have started
    with (
        _dask_job_lock,
        threadpool_limits(1),
        tempfile.TemporaryDirectory() as runs_directory,
        override_variables(environment),
    ):
        result = execute_job(Path(runs_directory), job)
        if result.is_input_error:
            result = attrs.evolve(result, error=f"on a worker: {result.error}")
        directory = Path(runs_directory, job.name)
        paths = [path for path in directory.rglob("*") if path.is_file()]
        return result, {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def _save_run(files: dict[str, bytes], directory: Path) -> None:
    if not files:  # the simulation failed
        return
    temporary_directory = create_unfinished_directory(directory.parent)
    for name, content in files.items():
        path = temporary_directory.joinpath(*PurePosixPath(name).parts[-2:])
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    publish_run(temporary_directory, directory)
