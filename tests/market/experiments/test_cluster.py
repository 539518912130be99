"""A real Dask scheduler and two worker processes on loopback, each in its own directory."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from polars.testing import assert_frame_equal

import market
from market.experiments.execution import executors
from tests.support import load_small_scenario, wait_until

distributed = pytest.importorskip("distributed")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]

CRASHING_PLUGIN = """
import os, signal, strategies

class Fatal(strategies.Random):
    def score(self, history, consumers, rng):
        if len(history) and os.path.exists({trigger!r}):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().score(history, consumers, rng)
"""
ENVIRONMENT_PLUGIN = """
import os, numpy as np, strategies

class Mine(strategies.Scorer):
    def score(self, history, consumers, rng):
        assert os.getenv("WORKER_ONLY") is None
        return int(os.environ["SCORE_SIGN"]) * np.arange(history.n_items)
"""
SCRIPT = """
import pathlib, sys
import numpy as np
import helper, market, strategies

class Mine(strategies.Scorer):
    def score(self, history, consumers, rng):
        return helper.get_sign() * np.arange(history.n_items)

helper.SIGN = -1
pathlib.Path(helper.__file__).unlink()  # as on a worker with another disk
options = dict(values={"steps": 2}, seeds=1, scheduler=sys.argv[1])
study = market.compare("yamashita2009", [Mine], **options)
print(study.log("Mine").purchases["item"][0])
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    processes = []

    def start_process(*arguments):
        directory = tmp_path_factory.mktemp("dask")
        options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "dask", *arguments, *options]
        processes.append(subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL))
        return directory

    try:
        directory = start_process("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        path = directory / "scheduler.json"
        wait_until(lambda: path.exists() and path.read_text().rstrip().endswith("}"))
        address = json.loads(path.read_text())["address"]
        worker_directories = [
            start_process("worker", address, "--nthreads", "1", "--no-nanny") for _ in range(2)
        ]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield SimpleNamespace(
            address=address, first_worker=processes[1], first_directory=worker_directories[0]
        )
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_study_survives_killed_worker_and_saves_logs_locally(cluster, cli):
    (cluster.first_directory / "crash").touch()
    Path("fatal.py").write_text(CRASHING_PLUGIN.format(trigger="crash"))

    def run_study(**options):
        strategies = ["fatal.py:Fatal", "user-cf"]
        return market.compare(load_small_scenario(), strategies, seeds=4, report=False, **options)

    remote = run_study(scheduler=cluster.address, out="s")
    assert cluster.first_worker.wait(10) == -9
    assert not remote.failures
    assert_frame_equal(remote.results, run_study().results)
    assert run_study(out="s", resume=True).reused == 8
    assert run_study(scheduler=cluster.address, out="s").reused == 4


def test_script_class_and_its_helper_need_no_shared_disk(cluster, cli):
    Path("helper.py").write_text("SIGN = 1\ndef get_sign(): return SIGN")
    Path("script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", cluster.address]
    assert subprocess.check_output(command, text=True) == "0\n"


def test_worker_gets_only_the_variables_that_a_plugin_names(cluster, cli, monkeypatch):
    Path("mine.py").write_text(ENVIRONMENT_PLUGIN)
    monkeypatch.setenv("SCORE_SIGN", "-1")
    monkeypatch.setenv("UNRELATED_TOKEN", "not for the cluster")
    submitted_jobs = []
    submit = distributed.Client.submit

    def record_job(client, function, job, *arguments, **options):
        submitted_jobs.append(job)
        return submit(client, function, job, *arguments, **options)

    monkeypatch.setattr(distributed.Client, "submit", record_job)
    with distributed.Client(cluster.address, set_as_default=False) as client:
        client.run(lambda: os.environ.update(SCORE_SIGN="1", WORKER_ONLY="1"))
        remote, local = (
            market.compare(load_small_scenario(), "mine.py:Mine", seeds=1, scheduler=address)
            for address in (cluster.address, None)
        )
        assert set(client.run(os.getenv, "SCORE_SIGN").values()) == {"1"}
    assert_frame_equal(remote.results, local.results)
    [job] = submitted_jobs
    assert b"not for the cluster" not in job.simulation_payload + job.measure_payload


def test_plugin_missing_on_worker_is_named(cluster, install):
    source = "import strategies\nclass Local(strategies.Random): pass"
    install("only_here", source, "[recmarket.strategies]\nlocal = only_here:Local")
    with pytest.raises(market.InputError, match=r"on a worker: .*unknown strategy 'local'"):
        market.compare(load_small_scenario(), "local", seeds=1, scheduler=cluster.address)


def test_worker_with_other_versions_is_rejected(cluster, monkeypatch):
    versions = executors.get_software_versions() | {"scipy": "0.1"}
    monkeypatch.setattr(executors, "get_software_versions", lambda: versions)
    with pytest.raises(market.InputError, match=r"a worker has scipy [\d.]+, not 0.1; install"):
        market.compare(load_small_scenario(), "random", seeds=1, scheduler=cluster.address)


def test_study_fails_when_last_worker_dies(cluster, cli, monkeypatch):
    monkeypatch.setattr(executors, "WORKER_TIMEOUT_SECONDS", 0.5)
    Path("fatal.py").write_text(CRASHING_PLUGIN.format(trigger="."))
    result = cli("compare", "yamashita2009", "fatal.py:Fatal", "--scheduler", cluster.address)
    assert "for a worker to join" in result.err
    assert "has no workers" in result.err
