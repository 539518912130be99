"""A fit recovers the seasonality of generated orders."""

import numpy as np
import polars as pl
import pytest

import market
from market.log.schema import ChangeType
from tests.market.fitting.histories import (
    MONDAY,
    diagnose_history,
    fit_growing_shop,
    generate_orders,
    get_run_purchases,
)

pytestmark = pytest.mark.slow


def test_weekly_factors_continue_from_last_real_day():
    shop = fit_growing_shop()
    check = market.fit_check(shop.scenario)
    assert check.starts == "2023-04-11"  # a Tuesday
    assert check.step == "1d"
    visits = np.bincount(shop.log.visits["step"].to_numpy() % 7, minlength=7)
    assert visits[6] == 0
    assert visits[0] / 6 > 1.15 * visits[2:4].mean() / 7  # the run has only six Mondays
    assert diagnose_history(shop.history).findings.is_under_a_year


def test_year_that_ends_at_peak_predicts_low_season_and_seasonal_items():
    def is_peak(week):
        return week % 52 < 3 or week % 52 > 46

    orders = generate_orders(
        54,
        traffic=lambda week: 3.5 if is_peak(week) else 1.5,
        odds=lambda week: np.where(np.arange(60) < 15, 5 if is_peak(week) else 0.05, 1),
        step_days=7,
    )
    history = market.import_history(orders)
    assert not diagnose_history(history).findings.is_under_a_year
    log = market.run(market.fit(history), "none", values={"steps": 50})
    purchases = get_run_purchases(log).join(log.items, "item")
    purchases = purchases.with_columns(is_seasonal=pl.col("label").cast(int) < 15)
    spring = purchases.filter(pl.col("step").is_between(5, 17))
    winter = purchases.filter(pl.col("step").is_between(48, 50))
    previous_spring = orders.filter((pl.col("date") - MONDAY).dt.total_days().is_between(42, 126))
    assert len(spring) == pytest.approx(len(previous_spring), rel=0.2)
    assert len(winter) / 3 > 1.7 * len(spring) / 13
    assert spring["is_seasonal"].mean() < 0.05
    assert winter["is_seasonal"].mean() > 0.4


def test_season_dynamic_multiplies_fitted_traffic():
    shop = fit_growing_shop()
    overrides = {"steps": 48, "dynamics.season": {"visits": [1, 0.5], "length": 7}}
    baseline, seasonal = (
        log.changes.filter(change=ChangeType.TRAFFIC).select("step", "value")
        for log in (shop.log, market.run(shop.scenario, "none", values=overrides))
    )
    traffic = baseline.join(seasonal.unique("step", keep="last"), "step", suffix="_seasonal")
    assert len(traffic) == 48
    expected = traffic["value"].to_numpy() * np.where(traffic["step"] // 7 % 2, 0.5, 1)
    assert traffic["value_seasonal"].to_numpy() == pytest.approx(expected)
