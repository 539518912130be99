"""The order and the results of a study's jobs, executed in this process."""

import polars as pl
import pytest

from market.experiments.execution import dispatch
from market.experiments.execution.job import execute_job
from market.simulation.run_config import build_run_config
from tests.support import load_small_scenario

PLUGIN_SOURCE = """import json

class Raises:
    def recommend(self, *_):
        return json.loads("")
"""


@pytest.fixture
def run_jobs(monkeypatch, tmp_path):
    """Return a function that dispatches strategies, and executes each job `attempt_count` times."""

    def run(strategies, seeds, attempt_count=1):
        queue = []

        def execute_jobs(jobs, runs_directory, worker_count):
            for job in jobs:
                queue.append((job.name.partition("-")[0], job.seed))
                yield job, [execute_job(runs_directory, job) for _ in range(attempt_count)][-1]

        monkeypatch.setattr(dispatch, "run_on_process_pool", execute_jobs)
        configs = [build_run_config(load_small_scenario(steps=1), spec) for spec in strategies]
        dispatcher = dispatch.RunDispatcher(configs, seeds)
        return dispatcher.run(lambda log: pl.DataFrame({"value": [0]}), tmp_path), queue

    return run


def test_first_seed_runs_first_and_finished_runs_last(run_jobs):
    run_jobs(["none"], [3])
    _, queue = run_jobs(["none", "random"], [3, 1])
    assert queue == [("random", 3), ("none", 1), ("random", 1), ("none", 3)]


def test_retried_job_counts_as_reused_only_if_an_earlier_study_finished_it(run_jobs):
    reused_counts = [run_jobs(["none"], [0], attempt_count=2)[0].reused_count for _ in range(2)]
    assert reused_counts == [0, 1]


def test_failure_names_line_of_user_code(run_jobs, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN_SOURCE)
    finished, _ = run_jobs(["none", f"{tmp_path}/mine.py:Raises"], [0])
    assert finished.runs[1].error.endswith("(char 0) (at mine.py:5)")
