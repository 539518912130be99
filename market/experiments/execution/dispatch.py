"""Executing every configuration of a study on every seed."""

import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Annotated

import attrs
import joblib
import polars as pl

from market.experiments.execution.deduplication import FileDeduplicator
from market.experiments.execution.executors import JobResults, run_on_dask, run_on_process_pool
from market.experiments.execution.job import (
    UNFINISHED_DIRECTORY,
    Job,
    JobResult,
    Measure,
    Simulate,
    simulate_run,
)
from market.experiments.execution.run_cache import MARKER_FILE, RunDescription, is_reusable
from market.experiments.execution.serialization import serialize_job
from market.experiments.result import RunRecord, add_run_columns
from market.formatting import format_count, format_number
from market.log.files import slugify
from market.progress import show_progress_bar, track_progress
from market.simulation.run_config import RunConfig
from market.simulation.simulation import Seed
from strategies._utils.errors import InputError, RunError, truncate_repr
from strategies._utils.validation import Range, validate_value
from strategies.spec import get_strategy_names

MAX_RUNS = 100_000
RUNS_DIRECTORY = "runs"


class AllRunsFailedError(RunError):
    """No run of a study succeeded."""


@attrs.frozen
class FinishedRuns:
    """The outcome of a study's runs.

    Attributes:
        runs: A record for each configuration and seed.
        values: The measured values, with the columns `condition` and `seed` added.
        reused_count: The number of finished runs that were only measured.
    """

    runs: list[RunRecord]
    values: pl.DataFrame
    reused_count: int


def resolve_seeds(seeds: int | Iterable[int]) -> list[int]:
    """Return the validated seeds. An integer `n` stands for the seeds 0 to `n - 1`."""
    if not isinstance(seeds, Iterable):
        return list(range(validate_value("seeds", seeds, Annotated[int, Range(1, MAX_RUNS)])))
    seed_list = [validate_value("seed", seed, Seed) for seed in islice(seeds, MAX_RUNS + 1)]
    if len(seed_list) > MAX_RUNS:
        raise InputError(
            f"seeds must be at most {MAX_RUNS:,} in number, not {truncate_repr(seeds)}"
        )
    if not seed_list or len(set(seed_list)) < len(seed_list):
        raise InputError(
            f"seeds must be one or more, all different, not {truncate_repr(seed_list)}"
        )
    return seed_list


def invalidate_runs(directory: Path) -> None:
    """Keep every run of the study in `directory` from being reused. Its log stays readable."""
    for marker in (directory / RUNS_DIRECTORY).glob(f"*/{MARKER_FILE}"):
        marker.unlink()


@attrs.frozen
class RunDispatcher:
    """The runs of a study, and how to execute them.

    A finished run of built-in parts is reused if its configuration and the software versions
    match. A run with user code or a third-party plugin is executed again, because nothing can
    tell what that code reads.

    Attributes:
        configs: The configuration of each condition.
        seeds: The seeds on which every configuration runs.
        jobs: The number of local workers. By default, as many as the cores and memory allow.
        scheduler: The address of a Dask scheduler to use instead of local workers.
        fresh: Reuse no run.
        resume: Also reuse a run with user code, if its names and plain parameters match.
        simulate: Writes the log of one configuration and seed to a directory.
    """

    configs: Sequence[RunConfig]
    seeds: list[int]
    jobs: int | None = None
    scheduler: str | None = None
    fresh: bool = False
    resume: bool = False
    simulate: Simulate = simulate_run

    def __attrs_post_init__(self) -> None:
        validate_value("jobs", self.jobs, Annotated[int, Range(1, 1024)] | None)
        if self.fresh and self.resume:
            raise InputError("fresh and resume cannot be combined: fresh reuses no run")
        run_count = len(self.configs) * len(self.seeds)
        if run_count > MAX_RUNS:
            raise InputError(
                f"that is {format_count(run_count, 'run')}; "
                f"a study can have {format_number(MAX_RUNS, 0)}"
            )

    def run(self, measure: Measure, directory: Path, title: str | None = None) -> FinishedRuns:
        """Execute or reuse every run in the study's `directory`, and apply `measure` to its log.

        The progress bar shows `title`, or else the scenario's name.

        Raises:
            InputError: If a run rejects its input.
            AllRunsFailedError: If every run fails.
        """
        runs_directory = directory / RUNS_DIRECTORY
        jobs_by_config, stale_names = self._create_jobs(measure)
        shutil.rmtree(runs_directory / UNFINISHED_DIRECTORY, ignore_errors=True)
        # Invalidate them all first, so that resuming this study cannot reuse an earlier study's
        # run. Each log stays readable until its replacement is finished.
        for name in stale_names:
            (runs_directory / name / MARKER_FILE).unlink(missing_ok=True)

        jobs_by_name = {job.name: job for jobs in jobs_by_config for job in jobs}
        finished = {name for name in jobs_by_name if (runs_directory / name / MARKER_FILE).exists()}
        # Finished runs go last, so that the remaining time is never underestimated. Parallel
        # workers start on one seed, so that each compiles other kernels for Numba's shared cache.
        queue = sorted(
            jobs_by_name.values(),
            key=lambda job: (job.name in finished, job.seed != self.seeds[0]),
        )
        scenario_name = self.configs[0].scenario.name
        results: dict[str, JobResult] = {}
        deduplicator = FileDeduplicator()
        with (
            track_progress("study", len(queue), scenario=scenario_name) as report_progress,
            show_progress_bar(title or scenario_name, len(queue)) as update_progress_bar,
            closing(self._execute_jobs(queue, runs_directory)) as job_results,
        ):
            for job, result in job_results:
                if result.is_input_error:
                    raise InputError(str(result.error))
                results[job.name] = result
                deduplicator.link_duplicates(runs_directory / job.name)
                report_progress(len(results))
                update_progress_bar(len(results))
        # A job that is retried after a crash can also reuse the run of its own first attempt.
        reused_count = sum(results[name].is_reused for name in finished)
        return _collect_results(jobs_by_config, results, reused_count)

    def _create_jobs(self, measure: Measure) -> tuple[list[list[Job]], list[str]]:
        """Return the jobs of each configuration, and the names of those that must not be reused."""
        measure_payload = serialize_job(measure)
        jobs_by_config = []
        stale_names = []
        occurrences: Counter[str] = Counter()
        for config in self.configs:
            description = RunDescription(self.simulate, config)
            slug = slugify(*get_strategy_names(config.schedules.values()))
            name = f"{slug}-{description.digest}"
            occurrences[name] += 1
            if description.has_user_code and occurrences[name] > 1:
                name += f"-{occurrences[name]}"  # the description omits what tells them apart
            payload = serialize_job(
                (self.simulate, config),
                description.plugin_modules,
                has_user_code=description.has_user_code,
            )
            jobs = [
                Job(f"{name}-seed{seed}", seed, payload, measure_payload) for seed in self.seeds
            ]
            jobs_by_config.append(jobs)
            if self.fresh or (description.has_user_code and not self.resume):
                stale_names += [job.name for job in jobs]
        return jobs_by_config, stale_names

    def _execute_jobs(self, jobs: list[Job], runs_directory: Path) -> JobResults:
        if self.scheduler is not None:  # finished runs are measured locally, where their logs are
            reusable = {job.name for job in jobs if is_reusable(runs_directory / job.name)}
            if remote_jobs := [job for job in jobs if job.name not in reusable]:
                yield from run_on_dask(remote_jobs, runs_directory, self.scheduler)
            jobs = [job for job in jobs if job.name in reusable]
        capacity = min(config.estimate_memory().count_concurrent_runs() for config in self.configs)
        worker_count = min(len(jobs), self.jobs or min(joblib.cpu_count(), capacity))
        yield from run_on_process_pool(jobs, runs_directory, worker_count)


def _collect_results(
    jobs_by_config: list[list[Job]], results: dict[str, JobResult], reused_count: int
) -> FinishedRuns:
    runs = []
    frames = []
    for index, jobs in enumerate(jobs_by_config):
        for job in jobs:
            result = results[job.name]
            directory = f"{RUNS_DIRECTORY}/{job.name}"
            runs.append(RunRecord(index, job.seed, directory, result.error, result.cpu_seconds))
            if result.values is not None:
                frames.append(add_run_columns(result.values, condition=index, seed=job.seed))
    if not frames:
        raise AllRunsFailedError(f"every run failed; the first: {runs[0].error}")
    return FinishedRuns(runs, pl.concat(frames), reused_count)
