import gc
import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import market
from market.log.schema import TABLES
from strategies import Scorer
from tests.market.experiments.support import spend_cpu_time
from tests.support import SAVED_DIRECTORY, SMALL_FLAGS, load_small_scenario


class Expensive(Scorer):
    def score(self, history, consumers, rng):
        spend_cpu_time(0.05)
        return rng.random(history.n_items)


class Failing(Scorer):
    def score(self, history, consumers, rng):
        raise ValueError


@pytest.mark.slow
def test_costs_are_those_of_the_strategies_and_survive_saving_and_reuse(tmp_path):
    def run_study(**options):
        scenario = load_small_scenario(
            steps=2, dynamics={"expensive": lambda *_: spend_cpu_time(0.05)}
        )
        strategies = ["random", Expensive, Failing]
        options |= {"seeds": 3, "jobs": 1, "out": tmp_path, "report": False}
        return market.compare(scenario, strategies, **options)

    study = run_study()
    costs = dict(study.costs.rows())
    assert 0 < costs["random"] < 0.05
    assert 0.1 <= costs["Expensive"] < 0.2
    assert costs["Failing"] is None
    for other in market.read_study(tmp_path), run_study(resume=True):
        assert_frame_equal(other.costs, study.costs, check_exact=True)

    summary_text = (tmp_path / "summary.csv").read_text()
    repeated = run_study(fresh=True)
    assert not repeated.costs.equals(study.costs)
    assert_frame_equal(repeated.results, study.results, check_exact=True)
    assert (tmp_path / "summary.csv").read_text() == summary_text


@pytest.mark.parametrize("version", [1, 2])
def test_study_of_an_earlier_format_has_logs_and_no_costs(tmp_path, version):
    shutil.copytree(SAVED_DIRECTORY / f"format-{version}" / "trials", tmp_path / "study")
    study = market.read_study(tmp_path / "study")
    assert study.costs["cpu_seconds"].to_list() == [None] * study.summary["strategy"].n_unique()
    runs = [frame.select("strategy", "seed") for frame in (study.results, study.scan("visits"))]
    assert_frame_equal(*(rows.lazy().unique() for rows in runs), check_row_order=False)


def test_scan_labels_the_rows_of_every_successful_run():
    strategies = {"switch": "random+popular@{step}", "plain": "random", "broken": Failing}
    vary = {"step": [2], "site.slate": [2, 3]}
    study = market.compare(
        load_small_scenario(steps=2), strategies, vary=vary, seeds=[4, 7], jobs=1
    )
    for table in TABLES:
        rows = study.scan(table).collect()
        assert rows.columns[:4] == ["strategy", "site.slate", "{step}", "seed"]
        run_rows = rows.filter(seed=7, **{"site.slate": 3, "{step}": 2})
        expected = study.log("switch", 7, {"site.slate": 3}).scan(table).collect()
        expected = expected.rename({"strategy": "serving_strategy"}, strict=False)
        assert_frame_equal(run_rows.drop(rows.columns[:4]), expected)
    switches = study.scan("switches").group_by("strategy", "{step}", "serving_strategy").len()
    assert set(switches.collect().rows()) == {
        ("plain", None, "random", 4),
        ("switch,step=2", 2, "random", 4),
        ("switch,step=2", 2, "popular", 4),
    }
    with pytest.raises(market.InputError, match="did you mean 'visits'"):
        study.scan("visit")


@pytest.mark.slow
def test_scan_keeps_the_logs_of_an_unsaved_study_until_it_is_collected():
    vary = {"rank": [2]}  # which is also a column of the table
    study = market.compare(load_small_scenario(), "random+popular@{rank}", vary=vary, seeds=1)
    directory = study.folder
    query = study.scan("impressions").filter(rank=1).select(pl.max("{rank}"), pl.len())
    expected = len(study.log("random+popular@2").visits)
    del study
    gc.collect()
    assert query.collect().row(0) == (2, expected)
    del query
    gc.collect()
    assert not directory.exists()


@pytest.mark.slow
def test_command_takes_labels_and_a_seed_range_and_prints_costs(cli):
    strategies = "old=random", "user-cf,neighbors=5", "new=random+popular@ratings=50"
    flags = *SMALL_FLAGS, "--seeds", "3:4", "--jobs", 1, "--out", "s"
    result = cli("compare", "yamashita2009", *strategies, *flags)
    study = market.read_study("s")
    assert study.seeds == [3, 4]
    assert study.costs["strategy"].to_list() == ["old", "user-cf,neighbors=5", "new"]
    assert study.log("new").manifest.strategy == "random+popular@ratings=50"
    header, first_row, *_ = result.out.splitlines()
    assert header.endswith("CPU per run")
    assert float(first_row.split()[-2]) == pytest.approx(study.costs["cpu_seconds"][0], rel=0.06)
    assert "CPU per run" in Path("s/report.html").read_text()
