import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import stats

import market
import strategies
from market.experiments.ab_test.attribution import validate_attribution
from market.experiments.ab_test.design import ALL_B
from market.experiments.result import get_result
from market.measures.registry import BUILTIN_METRICS
from market.reporting.experiment_summaries import summarize_ab_test
from tests.support import SMALL_FLAGS, load_small_scenario


@pytest.mark.slow
def test_aa_test_has_the_nominal_rejection_rate():
    test = market.abtest(
        load_small_scenario(steps=3, consumers__count=60, site__slate=2),
        "user-cf",
        "user-cf",
        designs=["shared", "separate", "interleaved"],
        splits=[0.5],
        before=1,
        lengths=[3],
        seeds=80,
        objective="precision",
    )
    assert test.summary["true_effect"].to_list() == [0] * 5
    assert test.summary.select("power", "consumers_needed").null_count().row(0) == (5, 5)
    assert 0.01 < test.summary["rejects"].mean() < 0.11
    assert test.summary["rejects"].max() < 0.15
    # An effect of 2.8 times the estimates' real spread is found four times in five.
    for row in test.summary.drop_nulls("smallest_effect").iter_rows(named=True):
        spread = (row["estimate_high"] - row["estimate"]) / stats.t.ppf(0.975, 79) * np.sqrt(80)
        assert row["smallest_effect"] == pytest.approx(2.8 * spread, rel=0.25)


@pytest.mark.slow
def test_nonlearning_strategies_have_no_bias():
    test = market.abtest(
        load_small_scenario(steps=2, consumers__count=100),
        "random",
        "oracle",
        splits=[0.2],
        seeds=20,
    )
    for row in test.summary.iter_rows(named=True):
        # A 95% interval misses one time in twenty by design. One twice as wide all but never does.
        assert abs(row["bias"]) < row["bias_high"] - row["bias_low"]
        assert abs(row["bias"]) < 0.05 * row["true_effect"]
        assert (row["power"], row["wrong_winner"]) == (1, 0)


@pytest.mark.slow
def test_command_runs_welchs_test_on_the_logged_arms(cli):
    flags = "--split", "0.3", "--length", "2", "--seeds", 1, "--out", "t"
    result = cli("abtest", "yamashita2009", "popular", "oracle", *SMALL_FLAGS, *flags)
    assert (result.code, "true effect" in result.out) == (0, True)
    assert "separate history" in Path("t/report.html").read_text()

    log = market.read_log(Path("t", get_result(market.read_abtest("t")).runs[2].directory))
    means = (
        log.purchases.filter(pl.col("step") <= 2).group_by("consumer").agg(pl.col("utility").mean())
    )
    a, b = (means.join(log.consumers.filter(arm=arm), "consumer")["utility"] for arm in "AB")
    shared = pl.read_csv("t/summary.csv").row(0, named=True)
    assert (shared["design"], len(b)) == ("shared", 9)
    assert shared["estimate"] == pytest.approx(b.mean() - a.mean())
    assert shared["rejects"] == (stats.ttest_ind(a, b, equal_var=False).pvalue < 0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splits": [1]}, "split must be"),
        ({"splits": [0.01]}, "fewer than two"),
        ({"lengths": [7]}, "length must be"),
        ({"objective": "gini"}, "no value for one"),
        ({"designs": ["interleaved"], "objective": "caused_revenue"}, "cannot attribute"),
        ({"designs": ["shared", "interleaved"], "objective": "conversion"}, "cannot attribute"),
        ({"designs": ["interleaved"], "splits": [0.2]}, "split=0.2 would change nothing"),
        ({"values": {"site.history": "separate"}}, "site.history would change nothing"),
        ({"values": {"site.arms.B.share": 0.2}}, "site.arms.B.share would change nothing"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(market.InputError, match=message):
        market.abtest(load_small_scenario(), "random", "popular", **options)


@pytest.mark.slow
def test_cuped_equals_the_regression_on_the_pre_period(tmp_path):
    scenario = load_small_scenario(steps=6, consumers__count=80)
    options = {"splits": [0.5], "lengths": [6], "before": 3, "seeds": 1, "report": False}
    test = market.abtest(scenario, "popular", "oracle", out=tmp_path, jobs=1, **options)
    logs = [market.read_log(tmp_path / run.directory) for run in get_result(test).runs]
    is_pre_period = pl.col("step") <= 3
    assert [log.visits.filter(is_pre_period)["strategy"].unique().item() for log in logs] == [
        "popular"
    ] * 4
    # The separate histories diverge only when the test begins.
    log = logs[2]
    assert logs[3].purchases.filter(is_pre_period).equals(log.purchases.filter(is_pre_period))

    utility = pl.col("utility")
    means = log.purchases.group_by("consumer").agg(
        x=utility.filter(is_pre_period).mean(), y=utility.filter(~is_pre_period).mean()
    )
    x, y, arm = means.join(log.consumers, "consumer").select("x", "y", "arm")
    residuals = y - np.polyfit(x, y, 1)[0] * x
    unadjusted, adjusted = test.summary.filter(design="shared").to_dicts()
    assert unadjusted["estimate"] == pytest.approx(
        y.filter(arm == "B").mean() - y.filter(arm == "A").mean()
    )
    a, b = (residuals.filter(arm == name) for name in "AB")
    assert adjusted["estimate"] == pytest.approx(b.mean() - a.mean())
    assert 0 < adjusted["traffic_saved"] < 1


def test_interleaving_drafts_each_arms_best_items_in_turn():
    arms = {"A": {"strategy": "oracle"}, "B": {"strategy": "random"}}
    scenario = load_small_scenario(steps=1, consumers__count=400, site__slate=5)
    overrides = {"site.arms": arms, "site.interleaved": True}
    log = market.run(scenario, values=overrides)
    oracle_slates = dict(
        market.run(scenario, "oracle").impressions.group_by("consumer").agg("item").rows()
    )
    for consumer, items, teams in log.impressions.group_by("consumer").agg("item", "team").rows():
        assert teams[0] != teams[1] and teams[2] != teams[3]
        for position in (position for position, team in enumerate(teams) if team == "A"):
            assert items[position] == next(
                i for i in oracle_slates[consumer] if i not in items[:position]
            )
    shares = log.impressions.group_by("rank").agg((pl.col("team") == "B").mean())["team"]
    assert shares.is_between(0.42, 0.58).all()
    assert log.visits.select("strategy", "arm").unique().rows() == [("interleaved", None)]


@pytest.mark.slow
def test_failed_arm_gives_no_estimate(tmp_path):
    class Failing:
        def recommend(self, history, consumers, k, rng):
            raise ValueError

    test = market.abtest(
        load_small_scenario(), "random", Failing, splits=[0.5], seeds=2, out=tmp_path
    )
    assert ALL_B in get_result(test).failed_conditions
    assert test.summary["true_effect"].count() == test.summary["bias"].count() == 0
    assert "B failed in every run" in (tmp_path / "report.html").read_text()


def test_effect_is_measured_over_the_window():
    scenario = load_small_scenario()
    test = market.abtest(scenario, "random", "oracle", splits=[0.5], window=(3, 6), seeds=1)
    assert (test.first_step, test.lengths) == (3, [3, 4, 6])
    mean_a, mean_b = (
        market.run(scenario, strategy).purchases.filter(pl.col("step") > 2)["utility"].mean()
        for strategy in ("random", "oracle")
    )
    assert test.summary["true_effect"][2] == pytest.approx(mean_b - mean_a)


def test_each_design_accepts_only_the_metrics_that_it_can_attribute():
    def list_accepted(design):
        names = set()
        for name, metric in BUILTIN_METRICS.items():
            with suppress(market.InputError):
                validate_attribution(metric, [design])
                names.add(name)
        return names

    item_metrics = {
        *("precision", "recall", "ndcg", "clicks", "ctr", "fallback_share"),
        *("utility", "total_utility", "utility_per_visit", "mean_rating"),
        *("purchases", "units", "revenue", "margin", "credited_purchases", "credited_revenue"),
    }
    visit_metrics = {
        *("conversion", "caused_purchases", "caused_revenue", "lost_sales", "regret"),
        *("pages", "impressions", "slate_share", "diversity"),
        *("novelty", "mean_popularity", "long_tail_share", "long_tail_sales"),
    }
    assert list_accepted("interleaved") == item_metrics
    assert list_accepted("switchback") == item_metrics | visit_metrics
    for design in "shared", "separate":
        assert list_accepted(design) == item_metrics | visit_metrics | {"visits"}


def test_interleaving_needs_a_custom_metric_to_be_of_items():
    def count_sales(log):
        return market.by_step(log, log.scan("purchases"), pl.len())

    arguments = load_small_scenario(), "random", "none"
    options = {"designs": ["interleaved"], "seeds": 1, "jobs": 1}
    with pytest.raises(market.InputError, match="of_items=True"):
        market.abtest(*arguments, objective=count_sales, **options)
    test = market.abtest(*arguments, objective=market.metric(of_items=True)(count_sales), **options)
    assert (test.summary["estimate"] < 0).all()


def test_verdict_names_no_winner_if_an_arm_is_mostly_fallback():
    class NoScores(strategies.Scorer):
        def score(self, history, consumers, rng):
            return np.full(history.n_items, np.nan)

    options = {"designs": ["shared"], "splits": [0.5], "seeds": 2, "jobs": 1}
    verdict = market.abtest(load_small_scenario(), NoScores, "oracle", **options).verdict
    assert "Fallback chose 100% of A's items" in verdict
    assert "B is better" not in verdict


@pytest.mark.slow
def test_many_designs_get_one_sentence_and_a_row_each():
    designs = ["shared", "separate", "interleaved"]
    options = {"splits": [0.2, 0.5], "before": 2, "seeds": 3, "jobs": 1}
    test = market.abtest(load_small_scenario(), "random", "oracle", designs=designs, **options)
    document = summarize_ab_test(test)
    (sentence,) = document.remarks
    table = document.sections[0].parts[0]
    powers = [row[table.header.index("power")] for row in table.rows]
    assert len(powers) == 9
    assert set(re.findall(r"\d+%(?! on B)", sentence)) == {
        select(powers, key=lambda text: int(text[:-1])) for select in (min, max)
    }
