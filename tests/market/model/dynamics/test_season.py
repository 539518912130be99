"""The effect of a season's factors on visits and on the demand for a category."""

import numpy as np
import polars as pl
import pytest

import market


def run_with_seasons(**seasons):
    scenario = market.Scenario(
        steps=8,
        items=market.Items(count=40),
        taste=market.CategoryTaste(categories=4),
        consumers=market.Consumers(
            count=2000, purchase_probability=0.4, repeats=True, choice=market.LogitChoice(taste=0)
        ),
        dynamics={name: market.Season(**settings) for name, settings in seasons.items()},
    )
    return market.run(scenario, "none")


def test_visit_factors_of_two_seasons_multiply():
    log = run_with_seasons(week={"visits": [1, 0]}, year={"visits": [2, 0.5, 1], "length": 2})
    visits = np.bincount(log.visits["step"].to_numpy(), minlength=9)[1:]
    assert visits == pytest.approx(800 * np.array([2, 0, 0.5, 0, 1, 0, 2, 0]), rel=0.1)


def test_appeal_factors_multiply_category_odds():
    log = run_with_seasons(season={"category": 2, "appeal": [3, 1, 0, 1]})
    baseline = (log.items["category"] == "2").mean()
    purchases = log.purchases.join(log.items, "item").group_by("step")
    shares = purchases.agg(pl.col("category").eq("2").mean()).sort("step")["category"]
    peak = 3 * baseline / (1 + 2 * baseline)
    assert shares.to_list() == pytest.approx([peak, baseline, 0, baseline] * 2, abs=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs visits or appeal"),
        ({"appeal": [2]}, "must be set together, but category is unset"),
        ({"visits": [-1]}, "visits must be"),
        ({"category": "toys", "appeal": [2]}, "no category 'toys'; ids run from 0 to 3"),
    ],
)
def test_invalid_season_is_rejected(settings, message):
    with pytest.raises(market.InputError, match=message):
        run_with_seasons(season=settings)
