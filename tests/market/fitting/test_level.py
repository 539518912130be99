"""The forecast of the level, and a stated growth."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import market
from market.fitting.dataset import read_dataset
from market.fitting.level import fit_level
from market.fitting.smoothing import fit_trend
from tests.market.fitting.histories import (
    MONDAY,
    diagnose_history,
    generate_orders,
    get_run_purchases,
)


def compute_season(week):
    return 3 if week % 52 < 3 or week % 52 > 42 else 1.5


def forecast_weeks(traffic, n_weeks):
    """Return the level after `n_weeks`, and its forecast of 13 more over their real visits."""
    orders = generate_orders(n_weeks + 13, traffic=traffic, step_days=7)
    is_train = pl.col("date") < MONDAY + timedelta(weeks=n_weeks)
    dataset = read_dataset(market.import_history(orders.filter(is_train)))
    level = fit_level(dataset, 13)
    n_visits = orders.filter(~is_train).n_unique(["date", "customer"])
    return level, level.visits.predict(dataset, 13).sum() / n_visits


@pytest.mark.parametrize("growth", [-0.006, 0, 0.006])
def test_trend_is_followed_and_damped(growth):
    orders = generate_orders(208, traffic=lambda day: np.exp(growth * (day - 90)))
    is_train = pl.col("date") < MONDAY + timedelta(180)
    dataset = read_dataset(market.import_history(orders.filter(is_train)))
    visits = fit_level(dataset, 91).visits.predict(dataset, 1401)
    assert visits[1400] == pytest.approx(visits[700], rel=0.01)
    if growth > 0:
        assert 1.03 < visits[28] / visits[0] < np.exp(28 * growth)
        assert np.exp(28 * growth) < visits[1400] / visits[0] <= 2
    expected = orders.filter(~is_train).n_unique(["date", "customer"])
    assert visits[:28].sum() == pytest.approx(expected, rel=0.12)


def test_naive_forecast_is_kept_if_no_smoother_beats_it():
    counts = np.resize([10.0, 10, 10, 90, 90], 60)
    forecast, _ = fit_trend(counts, np.ones(60), 5)
    assert forecast.level == pytest.approx(counts[-5:].mean(), rel=1e-9)
    assert forecast.growth == 0


@pytest.mark.parametrize(
    ("traffic", "n_weeks", "is_seasonal"),
    [
        pytest.param(compute_season, 53, True, id="peak"),
        pytest.param(lambda week: compute_season(week) * 1.006**week, 66, True, id="growing peak"),
        pytest.param(lambda week: 4 if 44 < week < 52 else 1.2, 52, True, id="calendar year"),
        pytest.param(lambda week: min(3, 0.3 + week / 8), 53, False, id="ramp"),
        pytest.param(lambda week: 2, 60, False, id="constant"),
        pytest.param(lambda week: 1.015**week, 53, False, id="growth"),
        pytest.param(lambda week: 4.5 if week < 12 else 1, 53, False, id="launch"),
    ],
)
def test_last_year_is_followed_only_in_seasonal_shop(traffic, n_weeks, is_seasonal):
    level, ratio = forecast_weeks(traffic, n_weeks)
    assert level.is_seasonal == is_seasonal
    assert ratio == pytest.approx(1, abs=0.15)


def test_incomplete_first_step_is_not_growth():
    _, ratio = forecast_weeks(lambda week: compute_season(week) if week else 0.5, 53)
    assert ratio == pytest.approx(1, abs=0.15)


@pytest.mark.slow
def test_backtest_forecasts_ignore_test_period():
    orders = generate_orders(60)
    is_late = pl.col("date") >= MONDAY + timedelta(52)
    changed = orders.with_columns(pl.col("quantity") * pl.when(is_late).then(3).otherwise(1))
    original_rows, changed_rows = (
        diagnose_history(market.import_history(table)).tables["backtests"].filter(kind="level")
        for table in (orders, changed)
    )
    assert original_rows["simulated"].equals(changed_rows["simulated"])
    assert not original_rows["real"].equals(changed_rows["real"])


@pytest.mark.parametrize(("n_weeks", "growth"), [(30, 0.3), (54, 0.2), (54, -0.2)])
@pytest.mark.slow
def test_run_has_stated_growth_over_reference_period(n_weeks, growth):
    orders = generate_orders(n_weeks, traffic=compute_season, step_days=7)
    scenario = market.fit(market.import_history(orders), growth=growth)
    has_year = n_weeks >= 52
    weeks = (orders["date"] - MONDAY).dt.total_days() // 7
    is_reference = (weeks + 52 - n_weeks).is_between(0, min(52, scenario.steps) - 1)
    if not has_year:
        is_reference = weeks >= n_weeks - scenario.steps
    reference = orders.filter(is_reference)
    revenue = reference["unit price"].dot(reference["quantity"])
    revenue *= scenario.steps / reference["date"].n_unique()

    row = market.fit_check(scenario).forecast.row(-1, named=True)
    assert row["last_year" if has_year else "period_before"] == pytest.approx(revenue)
    assert row["forecast"] == pytest.approx((1 + growth) * revenue)
    runs = pl.concat(get_run_purchases(market.run(scenario, "none", seed)) for seed in range(4))
    assert runs["price"].dot(runs["quantity"]) / 4 == pytest.approx(row["forecast"], rel=0.05)


@pytest.mark.slow
def test_command_shows_last_year_beside_stated_growth(cli):
    market.import_history(generate_orders(54, traffic=compute_season, step_days=7), "history")
    output = " ".join(cli("fit", "history", "--growth", "-0.1").out.split())
    assert "total forecast period before last year" in output
    assert "a change of -10% from the same period last year" in output


@pytest.mark.parametrize("growth", [-1, 13, float("nan"), "high"])
def test_invalid_growth_is_rejected_before_reading_history(growth):
    with pytest.raises(market.InputError, match="growth"):
        market.fit("no such history", growth=growth)
