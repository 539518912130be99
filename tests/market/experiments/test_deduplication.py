"""The files that the logs of a study share."""

import os
import shutil

import pytest

import market
from market.experiments.execution import deduplication
from tests.market.fitting.histories import fit_loyal_shop
from tests.support import assert_same_events


@pytest.fixture
def run_study(monkeypatch, tmp_path):
    monkeypatch.setattr(deduplication, "MIN_FILE_BYTES", 0)
    scenario = fit_loyal_shop().scenario

    def run():
        market.compare(scenario, ["popular", "random"], seeds=2, sensitivity=False, out=tmp_path)
        return sorted(tmp_path.glob("runs/*-seed*"))

    return run


def count_history_files(log_directories):
    return len({(path / "purchases/000000.parquet").stat().st_ino for path in log_directories})


@pytest.mark.slow
def test_history_is_stored_once_and_outlives_other_logs(run_study):
    *other_directories, directory = run_study()
    assert len(other_directories) > 2
    assert count_history_files([*other_directories, directory]) == 1
    for other_directory in other_directories:
        shutil.rmtree(other_directory)
    assert_same_events(
        market.read_log(directory), market.run(fit_loyal_shop().scenario, "random", 1)
    )


@pytest.mark.slow
def test_logs_keep_their_copies_without_hard_links(run_study, monkeypatch):
    def refuse_link(*paths):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse_link)
    directories = run_study()
    assert count_history_files(directories) == len(directories)
    for directory in directories:
        market.read_log(directory).verify()
