"""One run of a study as a worker executes it: simulate, publish the log, and measure it."""

import os
import shutil
import sys
import uuid
from collections.abc import Callable
from pathlib import Path

import attrs
import polars as pl

from market.experiments.execution.run_cache import is_reusable, mark_finished, read_cpu_seconds
from market.experiments.execution.serialization import deserialize_job
from market.log.reader import Log, read_log
from market.simulation.cpu_time import measure_serving_time
from market.simulation.run_config import RunConfig
from market.simulation.simulation import Simulation
from strategies._utils.errors import InputError, RunError
from strategies._utils.plugins import find_user_frame

Simulate = Callable[[RunConfig, int, Path], object]  # writes a log to the directory
Measure = Callable[[Log], pl.DataFrame]

UNFINISHED_DIRECTORY = ".unfinished"  # beside the finished runs
SINGLE_THREAD_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "BLIS_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    "NUMEXPR_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "POLARS_MAX_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
}


@attrs.frozen
class Job:
    """One run, as text and bytes that a worker on any operating system can read.

    Attributes:
        name: The name of the run's directory.
        seed: The run's seed.
        simulation_payload: The serialized `Simulate` function and `RunConfig`.
        measure_payload: The serialized `Measure` function.
    """

    name: str
    seed: int
    simulation_payload: bytes
    measure_payload: bytes


@attrs.frozen
class JobResult:
    """The outcome of a job.

    Attributes:
        values: What was measured, unless the job failed.
        error: The error message, if the job failed.
        is_input_error: Whether the input is invalid, so that every other run would fail too.
        is_reused: Whether a finished run was only measured.
        cpu_seconds: The CPU time of making the run's slates, unless the job failed.
    """

    values: pl.DataFrame | None = None
    error: str | None = None
    is_input_error: bool = False
    is_reused: bool = False
    cpu_seconds: float | None = None


def simulate_run(config: RunConfig, seed: int, output_directory: Path) -> Log:
    """Run `config` on `seed`, and write the log to `output_directory`."""
    return Simulation(config, seed=seed, out=output_directory).run()


def execute_job(runs_directory: Path, job: Job) -> JobResult:
    """Simulate the job's run unless `runs_directory` has a reusable one, and measure its log."""
    directory = runs_directory / job.name
    try:
        is_reused = is_reusable(directory)
        if not is_reused:
            temporary_directory = create_unfinished_directory(runs_directory)
            with (
                deserialize_job(job.simulation_payload) as (simulate, config),
                measure_serving_time() as timer,
            ):
                simulate(config, job.seed, temporary_directory)
            mark_finished(temporary_directory, job.name, timer.seconds)
            publish_run(temporary_directory, directory)
        with deserialize_job(job.measure_payload) as measure:
            values = measure(read_log(directory))
        return JobResult(values, is_reused=is_reused, cpu_seconds=read_cpu_seconds(directory))
    except InputError as error:
        return JobResult(error=str(error), is_input_error=True)
    except RunError as error:
        return JobResult(error=f"{error}{_format_location(error.__cause__ or error)}")
    except Exception as error:
        return JobResult(error=f"{type(error).__name__}: {error}{_format_location(error)}")


def execute_local_job(
    runs_directory: Path,
    job: Job,
    *,
    working_directory: Path,
    environment: dict[str, str],
    search_path: list[str],
) -> JobResult:
    """Execute the job with the study's process settings, which a reused worker may not have."""
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment | SINGLE_THREAD_ENVIRONMENT)
    sys.path[:] = search_path
    sys.dont_write_bytecode = True  # cached bytecode hides an edit made within the same second
    return execute_job(runs_directory, job)


def create_unfinished_directory(runs_directory: Path) -> Path:
    """Create a directory for a run in progress, on the file system of `runs_directory`."""
    directory = runs_directory / UNFINISHED_DIRECTORY / uuid.uuid4().hex
    directory.mkdir(parents=True)
    return directory


def publish_run(temporary_directory: Path, directory: Path) -> None:
    """Move a finished run to `directory` atomically, after removing any earlier run there."""
    shutil.rmtree(directory, ignore_errors=True)
    temporary_directory.rename(directory)


def _format_location(error: BaseException) -> str:
    """Name the user's line that raised `error`, without a directory, since a study is shared."""
    frame = find_user_frame(error)
    return f" (at {Path(frame.filename).name}:{frame.lineno})" if frame else ""
