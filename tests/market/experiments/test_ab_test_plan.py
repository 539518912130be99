"""The test plan: its power, what it recommends, and its use by `compare` and `abtest`."""

import math
import shutil

import numpy as np
import polars as pl
import pytest
from scipy import stats

import market
from market.experiments.ab_test.plan import build_plan, plan_next_test
from market.experiments.ab_test.verdict import format_plan
from market.experiments.comparison.findings import build_findings
from market.experiments.comparison.study import get_analysis
from market.experiments.result import get_result
from market.experiments.traffic.variance import (
    PlanDesign,
    VarianceCurve,
    apply_cuped,
    measure_dataset,
)
from market.statistics import Estimate, PairedDifference
from tests.market.experiments.orders import make_dataset, sample_orders

HISTORY_WEEKS = 30
TRAFFIC = measure_dataset(make_dataset(sample_orders(np.random.default_rng(0), HISTORY_WEEKS)))
SAMPLE = {"consumers.count": 100, "consumers.segments.new.per_step": 0, "steps": 4}


def make_plan(effects, objective="revenue", spread=0.01, **options):
    """Plan from three seeds, on which each metric's effect varies by the fraction `spread`."""
    factors = 1 + spread * np.array([-1, 0, 1])
    differences = {
        metric: PairedDifference(1 + effect * factors, np.ones(3))
        for metric, effect in effects.items()
    }
    options = {"a": "a", "b": "b", "objective": objective, "lower_is_better": False} | options
    return build_plan(TRAFFIC, differences, **options)


def get_test(plan, design, metric="revenue"):
    (test,) = (test for test in plan.tests if (test.design, test.metric) == (design, metric))
    return test


def simulate_rejection_rate(design, weeks, effect):
    """Return the share of significant tests, on new shops whose arm B has `effect`."""
    rng = np.random.default_rng(1)
    rejections = []
    for _ in range(20):
        history, revenue = np.hsplit(sample_orders(rng, HISTORY_WEEKS + weeks), [HISTORY_WEEKS])
        covariates = history.sum(axis=1, keepdims=True)
        for is_b in rng.random((25, len(revenue))) < 0.5:
            values = revenue.sum(axis=1) * np.where(is_b, 1 + effect, 1)
            if design == PlanDesign.CUPED:
                values = apply_cuped(values, covariates)
            test = stats.ttest_ind(values[is_b], values[~is_b], equal_var=False)
            rejections.append(test.pvalue < 0.05)
    return np.mean(rejections)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    rng = np.random.default_rng(0)
    dataset = make_dataset(sample_orders(rng, 16, consumer_count=400))
    rows = np.repeat(np.arange(len(dataset)), 3)
    items = rng.zipf(1.3, len(rows)) % 40
    orders = {
        "customer": dataset.consumers[rows],
        "product": items,
        "date": np.datetime64("2023-12-31") + 7 * dataset.steps[rows],
        "price": 5 + items,
    }
    pl.DataFrame(orders).write_csv(directory / "orders.csv")
    return market.fit(market.import_history(directory / "orders.csv", step="1w"))


@pytest.mark.parametrize(("design", "effect"), [(PlanDesign.SPLIT, 0.14), (PlanDesign.CUPED, 0.1)])
@pytest.mark.slow
def test_planned_weeks_give_the_nominal_error_rates(design, effect):
    weeks = int(get_test(make_plan({"revenue": effect}), design).weeks)
    assert simulate_rejection_rate(design, weeks, effect) == pytest.approx(0.8, abs=0.07)
    assert simulate_rejection_rate(design, weeks, 0) == pytest.approx(0.05, abs=0.025)


def test_switchback_lasts_whole_pairs_with_the_nominal_power():
    weeks = get_test(make_plan({"revenue": 0.04}), PlanDesign.SWITCHBACK).weeks
    error = np.sqrt(TRAFFIC.curves["revenue"][PlanDesign.SWITCHBACK].predict(weeks))
    degrees_of_freedom = weeks / 2 - 1
    power = stats.nct.sf(stats.t.ppf(0.975, degrees_of_freedom), degrees_of_freedom, 0.04 / error)
    assert weeks % 2 == 0
    assert 0.79 < power < 0.86


def test_no_length_overcomes_the_differences_between_consumers():
    plan = make_plan({"revenue": 0.08})
    assert get_test(plan, PlanDesign.SPLIT).weeks == math.inf
    assert (plan.best.design, plan.is_feasible) == (PlanDesign.CUPED, True)
    assert [test.weeks for test in plan.tests] == sorted(test.weeks for test in plan.tests)


def test_weeks_range_follows_the_interval_of_the_effect():
    best = make_plan({"revenue": 0.1}, spread=0.1).best
    expected = [
        make_plan({"revenue": end}).best.weeks for end in (best.effect.high, best.effect.low)
    ]
    assert list(best.weeks_range) == expected
    assert expected[0] < best.weeks < expected[1]


@pytest.mark.parametrize("effect", [0, 0.002, -0.002])
def test_infeasibility_is_the_first_sentence(effect):
    plan = make_plan({"revenue": effect})
    assert (plan.is_feasible, plan.proxy) == (False, None)
    assert format_plan(plan)[0].startswith("No test of revenue is feasible")


@pytest.mark.parametrize(
    ("effects", "interleaving"),
    [
        ({"capped_revenue": 0.3}, None),
        ({"purchases": 0.3}, None),
        ({}, (Estimate(0.3, 0.2, 0.4), VarianceCurve(0, 0.01))),
    ],
)
def test_shorter_test_of_another_question_is_never_the_recommendation(effects, interleaving):
    plan = make_plan({"revenue": 0.002} | effects, interleaving=interleaving)
    assert (plan.proxy, plan.proxy.measures_objective) == (plan.tests[0], False)
    assert (plan.best.metric, plan.best.design) == ("revenue", PlanDesign.CUPED)
    assert not plan.is_feasible
    assert "answers another question" in format_plan(plan)[1]


@pytest.mark.parametrize(("effect", "spread"), [(-0.3, 0.01), (0.3, 1)])
def test_proxy_must_clearly_favor_the_winner(effect, spread):
    assert make_plan({"revenue": 0.002, "purchases": effect}, spread=spread).proxy is None


def test_objective_without_a_history_gets_only_proxies():
    plan = make_plan({"regret": -0.1, "purchases": 0.3}, "regret", lower_is_better=True)
    assert (plan.best, plan.is_feasible, plan.proxy.metric) == (None, False, "purchases")


@pytest.mark.slow
def test_study_of_a_sample_plans_for_the_whole_shop_without_logs(shop, tmp_path):
    options = {"seeds": 2, "jobs": 1, "out": tmp_path, "report": False, "sensitivity": False}
    study = market.compare(shop, ["none", "popular"], values=SAMPLE, **options)
    log = study.log("popular")
    revenue = (pl.col("price") * pl.col("quantity")).sum()
    visits = log.purchases.filter(pl.col("step") > 0).group_by("step", "consumer").agg(revenue)
    shutil.rmtree(tmp_path / "runs")

    analysis = get_analysis(market.read_study(tmp_path))
    (board,) = build_findings(analysis).leaderboards
    plan = plan_next_test(analysis, board)
    assert (plan.a, plan.b) == (board.rival, board.leader)
    assert plan.traffic == measure_dataset(shop.fitted.parameters.dataset)
    assert {test.metric for test in plan.tests} == {"revenue", "capped_revenue", "purchases"}
    ratio = study.per_seed(plan.b).mean() / study.per_seed(plan.a).mean()
    assert plan.best.effect.mean == pytest.approx(ratio - 1)
    capped = visits["price"].clip(upper_bound=plan.traffic.revenue_cap).sum()
    assert study.by_step("popular", "capped_revenue")[0].sum() == pytest.approx(capped)
    assert capped < visits["price"].sum()


@pytest.mark.slow
def test_abtest_adjusts_by_the_real_history_and_saves_its_plan(shop, tmp_path):
    options = {"splits": [0.5], "lengths": [4], "seeds": 1, "jobs": 1, "out": tmp_path}
    test = market.abtest(shop, "none", "popular", designs=["shared"], values=SAMPLE, **options)
    log = market.read_log(tmp_path / get_result(test).runs[2].directory)
    revenue = pl.col("price") * pl.col("quantity")
    totals = log.purchases.group_by("consumer").agg(
        x=revenue.filter(pl.col("step") == 0).sum(), y=revenue.filter(pl.col("step") > 0).sum() / 4
    )
    x, y, arm = totals.join(log.consumers, "consumer").select("x", "y", "arm")
    residuals = y - np.polyfit(x, y, 1)[0] * x
    expected = residuals.filter(arm == "B").mean() - residuals.filter(arm == "A").mean()
    assert test.summary.filter("cuped")["estimate"].item() == pytest.approx(expected)
    assert test.verdict.startswith(format_plan(test.plan)[0])
    assert market.read_abtest(tmp_path).verdict == test.verdict
    assert "split with CUPED" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_interleavings_precision_does_not_depend_on_the_sample(shop):
    def get_detectable_effect(consumer_count):
        values = SAMPLE | {"consumers.count": consumer_count}
        options = {"designs": ["interleaved"], "values": values, "seeds": 5, "jobs": 1}
        plan = market.abtest(shop, "random", "popular", **options).plan
        return get_test(plan, PlanDesign.INTERLEAVED).detectable_effect

    assert get_detectable_effect(100) == pytest.approx(get_detectable_effect(390), rel=0.35)
