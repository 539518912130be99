import gc
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import market
from market.experiments.comparison.study import get_analysis
from tests.support import SMALL_FLAGS, assert_same_events, get_metric_series, load_small_scenario

pytestmark = pytest.mark.slow

PLUGIN_SOURCE = """
import numpy as np
from strategies import Scorer
from {helper} import SIGN

class Mine(Scorer):
    def __init__(self, power=1):
        self.power = power

    def score(self, history, consumers, rng):
        return SIGN * np.arange(history.n_items) ** self.power
"""


def get_run_mtimes(directory):
    """Return the modification time of each finished run's manifest."""
    return {
        path.parent.name: path.stat().st_mtime_ns
        for path in Path(directory).glob("runs/*/run.json")
    }


def test_results_equal_single_runs_on_any_worker_count():
    serial, parallel = (
        market.compare(load_small_scenario(steps=3), ["random", "user-cf"], seeds=3, jobs=jobs)
        for jobs in (1, 2)
    )
    assert_frame_equal(serial.results, parallel.results, check_exact=True)
    assert_frame_equal(serial.summary, parallel.summary, check_exact=True)
    assert serial.results.columns == ["strategy", "seed", "step", "segment", "metric", "value"]

    curves = serial.by_step("user-cf")
    assert len(np.unique(curves, axis=0)) == 3
    assert curves[2].tolist() == get_metric_series(serial.log("user-cf", 2), "utility")
    assert curves[2].tolist() == pytest.approx(
        get_metric_series(market.run(load_small_scenario(steps=3), "user-cf", 2), "utility")
    )


def test_sweeps_cover_keys_parameters_and_placeholders():
    vary = {"step": [2, 4], "user-cf.neighbors": [3, 9], "consumers.count": [10, 20]}
    study = market.compare(
        load_small_scenario(), ["popular", "popular+user-cf@{step}"], vary=vary, seeds=2
    )
    rows = study.summary.filter(metric="ratings", **{"consumers.count": 20})
    assert rows.select("strategy", "{step}", "user-cf.neighbors", "mean").rows()[:3] == [
        ("popular", None, None, 120),
        ("popular+user-cf,neighbors=3@2", 2, 3, 120),
        ("popular+user-cf,neighbors=9@2", 2, 9, 120),
    ]
    assert len(study.results.filter(metric="ratings", step=1)) == 5 * 2 * 2
    log = study.log("popular+user-cf,neighbors=9@4", where={"consumers.count": 10})
    assert (len(log.consumers), log.switches["step"][1]) == (10, 4)


def test_resumed_study_runs_only_new_or_changed_conditions(cli):
    def count_new_runs(strategies, **options):
        before = get_run_mtimes("s")
        scenario = load_small_scenario()
        market.compare(scenario, strategies, out="s", report=False, resume=True, **options)
        assert before.items() <= get_run_mtimes("s").items()
        return len(get_run_mtimes("s")) - len(before)

    Path("mine.py").write_text(PLUGIN_SOURCE.format(helper="sign_of_mine"))
    Path("sign_of_mine.py").write_text("SIGN = 1")
    strategies = ["random", "mine.py:Mine"]
    assert count_new_runs(["random"], seeds=1) == 1
    assert count_new_runs(strategies, seeds=2) == 3
    assert count_new_runs(strategies, seeds=2, metrics="ndcg") == 0
    assert count_new_runs(strategies, seeds=1, values={"steps": 5}) == 2
    assert count_new_runs(strategies, seeds=1, values={"Mine.power": 2}) == 1


def test_default_objective_follows_overrides():
    items = market.Items(count=20)
    scenario = market.Scenario(steps=2, items=items, consumers=market.Consumers(count=20))
    options = {"values": {"items.price": 5}, "seeds": 1, "report": False}
    assert market.compare(scenario, "random", **options).objective == "revenue"
    assert market.abtest(scenario, "random", "popular", **options).objective == "revenue"


def test_temporary_log_outlives_its_study():
    log = market.compare(load_small_scenario(), "random", seeds=1).log("random")
    gc.collect()
    assert len(log.visits) == 6 * 30
    directory = log.folder
    del log
    gc.collect()
    assert not directory.exists()


def test_corrupt_run_is_repeated(tmp_path):
    study = market.compare(load_small_scenario(), "random", seeds=1, out=tmp_path, report=False)
    (part,) = tmp_path.glob("runs/*/purchases/*")
    part.write_bytes(part.read_bytes()[:100])
    again = market.compare(load_small_scenario(), "random", seeds=1, out=tmp_path, report=False)
    assert_frame_equal(again.results, study.results)


def test_script_needs_no_main_guard(tmp_path):
    script = """
import sys, numpy as np, market, strategies
TILT = {"sign": int(sys.argv[1]), "tags": {"a", "b", "c"}}
class Mine(strategies.Scorer):
    def score(self, history, consumers, rng):
        return TILT["sign"] * np.arange(history.n_items)
study = market.compare("yamashita2009", [Mine], values={"steps": 2}, seeds=1, out="s", report=False)
print(study.reused, study.log("Mine").purchases["item"][0])
"""
    (tmp_path / "script.py").write_text(script)
    outputs = [
        subprocess.check_output([sys.executable, "script.py", sign], cwd=tmp_path, text=True)
        for sign in ("1", "1", "-1")
    ]
    assert outputs == ["0 499\n", "0 499\n", "0 0\n"]


def test_failure_or_crash_loses_no_other_run(cli):
    Path("bad.py").write_text(
        "import os\nclass Raises:\n    def recommend(self, *_): raise KeyError('oops')\n"
        "class Crashes:\n    def recommend(self, *_): os._exit(9)\n"
    )
    result = cli(
        "compare",
        "yamashita2009",
        "random",
        "bad.py:Raises",
        "bad.py:Crashes",
        *SMALL_FLAGS,
        "--seeds",
        1,
        "--out",
        "s",
    )
    assert result.code == 1
    assert "bad.py:Raises, seed 0: step 1: strategy bad.py:Raises: KeyError: 'oops'" in result.err
    assert "bad.py:Crashes, seed 0: its worker crashed" in result.err
    assert "2 of 3 runs failed" in result.out
    assert pl.read_csv("s/summary.csv").filter(metric="utility")["seeds"].to_list() == [1, 0, 0]
    assert set(pl.read_csv("s/summary.csv")["verdict"]) == {"baseline", "failed"}
    assert "random" in cli("metrics", "s", "--metric", "ndcg").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["random", "random"], "twice"),
        (["random+popular@{t}"], "--vary t="),
        (["random", "--vary", "t=1,2"], "unknown key 't'"),
        (["random", "--vary", "user-cf.neighbors=1,2"], "no strategy here is user-cf"),
        (["user-cf", "--vary", "user-cf.neighbors=1,x"], "neighbors must be"),
        (["random", "--vary", "site.slate=1,1"], "all different"),
        (["random", "--vary", "steps=1,2"], "both set and varied"),
        (["random", "--vary", "site.strategy=a,b"], "cannot change site.strategy"),
        (["mine.py"], "as in mine.py:Class"),
        (["random", "--vary", "mine.py:Best.window=1,2"], "as Best.window"),
        (["random", "--seeds", "0"], "seeds must be"),
        (["random", "--jobs", "0"], "jobs must be"),
        (["random", "--objective", "utilty"], "did you mean 'utility'"),
    ],
)
def test_invalid_study_is_rejected_before_any_write(cli, arguments, message):
    result = cli("compare", "yamashita2009", *arguments, *SMALL_FLAGS, "--out", "s")
    assert (result.code, Path("s").exists()) == (2, False)
    assert message in result.err


def test_added_metric_supports_another_window():
    def sum_item_ids(log):
        return market.by_step(log, log.purchases, pl.col("item").sum())

    study = market.compare(load_small_scenario(), "random", seeds=1, window=(4, 6)).with_metrics(
        sum_item_ids
    )
    expected = study.log("random").purchases.filter(step=2)["item"].sum()
    assert study.per_seed("random", "sum_item_ids", steps=(2, 2)).tolist() == [expected]


class OffsetChoice:
    """Buys the first eligible item from id `2 * delta` on."""

    def __init__(self, delta: int):
        self.delta = delta
        self._offset = 2 * delta

    def choose(self, world, shoppers, draws):
        eligible = world.eligibility.mask(shoppers.consumers)
        return self._offset + eligible[:, self._offset :].argmax(axis=1)


def test_priced_study_adds_a_no_slate_reference():
    study = market.compare(load_small_scenario(items__price=2), ["random"], seeds=2)
    revenue = study.summary.filter(metric="revenue").select("strategy", "mean", "over_none")
    assert revenue.rows() == [("random", 60, 60), ("none", 0, None)]


def test_bands_are_clipped_at_zero_only_for_nonnegative_metrics():
    study = market.compare(load_small_scenario("storefront"), "random", seeds=2, jobs=1)
    minimums = dict(study.curves.group_by("metric").agg(pl.min("low")).rows())
    assert minimums["revenue"] == minimums["clicks"] == 0 > minimums["caused_revenue"]


def test_varied_objects_are_labeled_by_their_parameters():
    vary = {"consumers.choice": [OffsetChoice(0), OffsetChoice(10)]}
    study = market.compare(load_small_scenario(), ["random", "popular"], vary=vary, seeds=1)
    expected = [f"consumers.choice=OffsetChoice(delta={delta})" for delta in (0, 10)]
    assert list(get_analysis(study).groups) == expected


def test_keyword_of_a_custom_object_can_be_varied():
    scenario = load_small_scenario(consumers__choice=OffsetChoice(0))
    study = market.compare(scenario, "random", vary={"consumers.choice.delta": [0, 10]}, seeds=1)
    log = study.log("random", where={"consumers.choice.delta": 10})
    assert log.purchases["item"].min() == 20
    assert log.manifest.scenario["consumers"]["choice"]["delta"] == 10
    verification = market.verify(log, values={"consumers.choice": OffsetChoice(3)})
    assert "consumers.choice.delta 10 -> 3" in str(verification)
    with pytest.raises(market.InputError, match="delta must be an integer"):
        market.load_scenario(scenario, {"consumers.choice.delta": "x"})


def test_varied_objects_with_equal_labels_are_numbered():
    vary = {"dynamics.noop": [lambda *_: None, lambda *_: None]}
    study = market.compare(load_small_scenario(), "random", vary=vary, seeds=1)
    labels = study.summary.filter(metric="utility")["dynamics.noop"]
    assert labels.to_list() == ["<lambda> #1", "<lambda> #2"]


def test_study_is_measured_over_its_window(cli):
    flags = *SMALL_FLAGS, "--seeds", 2, "--objective", "gini", "--out", "s"
    result = cli("compare", "yamashita2009", "random", "popular", *flags, "--window", "4:")
    assert "on gini over steps 4 to 6" in result.out.lower()
    assert "purchases per step" in result.out
    assert "peak" not in Path("s/summary.csv").read_text()

    windowed = market.read_study("s")
    full = market.compare(load_small_scenario(), "popular", seeds=2)
    expected = market.metrics(windowed.log("popular", 1), "gini", window=(4, 6))["value"][-1]
    assert windowed.per_seed("popular")[1] == expected != full.per_seed("popular", "gini")[1]
    assert full.per_seed("popular", "gini", steps=(4, 6))[1] == expected
    early_means = full.by_step("popular")[:, :2].mean(axis=1)
    assert windowed.per_seed("popular", "utility", steps=(1, 2)) == pytest.approx(early_means)


def test_objective_can_name_a_metric_of_a_dict():
    def compute_share(log, rating):
        return market.by_step(log, log.purchases, (pl.col("rating") == rating).mean())

    metrics = {"fives": partial(compute_share, rating=5), "ones": partial(compute_share, rating=1)}
    study = market.compare(
        load_small_scenario(), ["random", "oracle"], metrics=metrics, objective="fives", seeds=3
    )
    assert study.objective == "fives"
    assert study.summary.filter(metric="fives")["verdict"].to_list() == ["baseline", "better"]
    assert study.metrics("ones").equals(study.results.filter(metric="ones"))


def test_only_oracle_runs_again_for_another_objective(tmp_path):
    scenario = load_small_scenario("storefront", items__margin_spread=0.3)
    options = {"seeds": 1, "out": tmp_path, "report": False, "jobs": 1}
    market.compare(scenario, ["popular", "oracle"], **options)
    study = market.compare(scenario, ["popular", "oracle"], objective="margin", **options)
    assert study.reused == 2  # `popular`, and the control without a slate
    expected = market.run(scenario, "oracle", values={"objective": "margin"})
    assert_same_events(study.log("oracle", 0), expected)
