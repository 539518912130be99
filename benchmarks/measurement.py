"""Measuring time and peak memory, each time in a new process, and printing Markdown tables."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from joblib.externals.loky import ProcessPoolExecutor

THREAD_VARIABLES = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "POLARS_MAX_THREADS",
]
BIN_DIRECTORY = Path(sys.executable).parent
MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024

Workload = Callable[[], object]
Overrides = dict[str, Any]


class Cost(NamedTuple):
    """The elapsed time and the peak resident memory of a workload."""

    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s, {self.megabytes:,.0f} MB"


def measure_call(
    workload: Workload, warm_up: Workload | None = None, *, repeats: int = 1, threads: int = 1
) -> Cost:
    """Return the lowest cost of `workload()`, after `warm_up()` has imported and compiled."""
    with ProcessPoolExecutor(1, env=get_thread_environment(threads)) as pool:
        return pool.submit(_time_workload, workload, warm_up, repeats).result()


def measure_command(
    *arguments: object,
    environment: Mapping[str, str] | None = None,
    repeats: int = 1,
    bin_directory: Path = BIN_DIRECTORY,
) -> Cost:
    """Return the lowest cost of a `recmarket` command, run each time in a new directory."""
    command = [str(bin_directory / "recmarket"), *map(str, arguments)]
    # A command's peak memory starts from that of its parent, so the parent is a new process too.
    with ProcessPoolExecutor(1) as pool:
        return min(
            pool.submit(_time_command, command, environment or {}).result() for _ in range(repeats)
        )


def run_with_log(scenario: str, strategy: str, **overrides: Any) -> None:
    """Run a simulation that writes its log to a temporary directory."""
    import market

    with tempfile.TemporaryDirectory() as directory:
        market.run(scenario, strategy, seed=7, values=overrides, out=directory)


def get_thread_environment(thread_count: int) -> dict[str, str]:
    """Return the environment variables that limit every library to `thread_count` threads."""
    return dict.fromkeys(THREAD_VARIABLES, str(thread_count))


def format_set_options(overrides: Overrides) -> list[str]:
    """Format `overrides` as the command line's `--set` options."""
    return [word for key, value in overrides.items() for word in ("--set", f"{key}={value}")]


def print_header(*column_names: str) -> None:
    """Print the header of a Markdown table."""
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _time_command(command: list[str], environment: Mapping[str, str]) -> Cost:
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=directory, env=os.environ | environment, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"recmarket {command[1:]} exited with {process.returncode}")
    return Cost(seconds, usage.ru_maxrss * MAXRSS_UNIT_BYTES / 1e6)


def _time_workload(workload: Workload, warm_up: Workload | None, repeats: int) -> Cost:
    if warm_up:
        warm_up()
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        workload()
        durations.append(time.perf_counter() - start_time)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return Cost(min(durations), usage.ru_maxrss * MAXRSS_UNIT_BYTES / 1e6)
