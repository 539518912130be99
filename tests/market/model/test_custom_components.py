"""User-defined tastes, choices and metrics, and the errors that report their bugs."""

import numpy as np
import polars as pl
import pytest

import market
from tests.support import get_metric_series, load_small_scenario


class ParityTaste(market.Preferences):
    def draw(self, n_consumers, n_items, draws):
        return self

    def utility(self, consumers, items):
        return (consumers + items + 1) % 2.0


class RatedTaste(ParityTaste):
    def rating(self, consumers, items, utility, noise):
        return 1 + 4 * utility


class WrongAxisTaste(ParityTaste):
    def utility(self, consumers, items):
        return (np.ones((40, 5))[consumers] * np.ones((40, 5))[items]).sum(axis=1)


class NumericRelevanceTaste(ParityTaste):
    def relevant(self, consumers, items, utility):
        return utility


class ShortCategoriesTaste(ParityTaste):
    categories = np.arange(3)


class ArrayTaste:
    def draw(self, n_consumers, n_items, draws):
        return np.ones((n_consumers, n_items))


class FunctionChoice:
    def __init__(self, function):
        self.function = function

    def choose(self, world, shoppers, draws):
        return self.function(shoppers.slates)


def test_purchases_are_rated_only_if_taste_defines_rating():
    rated = market.run(load_small_scenario(taste=RatedTaste()), "random")
    assert set(rated.purchases["rating"]) == {1, 5}
    unrated = market.run(load_small_scenario(taste=ParityTaste()), "random")
    assert unrated.purchases["rating"].is_null().all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"taste": WrongAxisTaste()}, r"shape \(2, 3\), not \(2, 5\).*axis=-1"),
        ({"taste": NumericRelevanceTaste()}, "True or False"),
        ({"taste": ShortCategoriesTaste()}, r"array of 40 integers.*shape \(3,\)"),
        ({"taste": ArrayTaste()}, "must return a market.Preferences"),
        ({"taste": ParityTaste}, r"pass an object, ParityTaste\(\)"),
        ({"consumers.choice": lambda *_: 0}, "a method choose, not a function"),
        ({"objective": "utilty"}, "did you mean 'utility'"),
        ({"user-cf.neighbors": 5}, "no strategy here is user-cf"),
    ],
)
def test_invalid_component_is_rejected_before_step_1(overrides, message):
    with pytest.raises(market.InputError, match=message):
        market.run(load_small_scenario(), "random", values=overrides)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda slates: 3, "not an item for each"), (lambda slates: slates, "raise consumers.basket")],
)
def test_choice_result_of_wrong_shape_stops_run(function, message):
    scenario = load_small_scenario(site__slate=2, consumers__choice=FunctionChoice(function))
    with pytest.raises(market.RunError, match=message):
        market.run(scenario, "random")


def test_by_step_gives_empty_step_zero_sum_and_null_mean():
    log = market.run(load_small_scenario(consumers__joins=5))

    def aggregate_purchases(expression):
        return get_metric_series(log, lambda log: market.by_step(log, log.purchases, expression))

    assert aggregate_purchases(pl.len()) == [0, 0, 0, 0, 30, 30]
    assert aggregate_purchases(pl.col("utility").sum())[:4] == [0] * 4
    assert aggregate_purchases(pl.col("utility").mean())[:4] == [None] * 4


def test_metric_without_segments_rejects_cohort_breakdown():
    def count_sales(log):
        return log.purchases.group_by("step").agg(value=pl.len())

    log = market.run(load_small_scenario())
    assert get_metric_series(log, count_sales) == [30] * 6
    with pytest.raises(market.InputError, match="count_sales has no value by cohort"):
        market.metrics(log, count_sales, by="cohort")
