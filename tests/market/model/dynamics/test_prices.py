"""Sellers' pricing and promotions."""

import numpy as np
import polars as pl
import pytest
from scipy.optimize import minimize_scalar

import market
from tests.market.model.support import FixedUtility
from tests.support import load_small_scenario

QUALITY = np.array([1.0, 0.5, 0.0])
SENSITIVITY = 3.0


def make_oligopoly(pricing, steps):
    """Make three sellers of one item each, under plain logit demand with an outside option."""
    choice = market.LogitChoice(forced=True, influence=0, nothing=0, price_sensitivity=SENSITIVITY)
    return market.Scenario(
        steps=steps,
        items=market.Items(count=3, price=10, margin=0.3, margin_spread=0.05),
        sellers=market.Sellers(count=3),
        taste=FixedUtility(QUALITY),
        consumers=market.Consumers(count=5000, repeats=True, choice=choice),
        site=market.Site(slate=1, strategy="none"),
        dynamics={"pricing": pricing},
    )


def solve_nash_prices(cost):
    """Iterate each seller's numerical best response to the other sellers' prices."""
    prices = np.full(3, 10.0)

    def compute_loss(price, seller):
        trial_prices = np.where(np.arange(3) == seller, price, prices)
        odds = np.exp(QUALITY) * (trial_prices / 10) ** -SENSITIVITY
        return -(price - cost[seller]) * odds[seller] / (1 + odds.sum())

    for seller in [0, 1, 2] * 30:
        prices[seller] = minimize_scalar(compute_loss, bounds=(1, 100), args=(seller,)).x
    return prices


def set_best_response_prices(world, outcome, draws):
    items = world.items
    opportunity_cost = (world.earnings(outcome.purchases) / len(outcome.visitors))[items.seller]
    cost = items.price - items.margin
    world.set_price([0, 1, 2], (cost + opportunity_cost) * SENSITIVITY / (SENSITIVITY - 1))


@pytest.mark.parametrize(
    ("pricing", "steps", "tolerance"),
    [
        (set_best_response_prices, 20, 0.02),
        (market.Pricing(period=1, trial=0.1, rate=0.5), 160, 0.07),
    ],
    ids=["best response", "trials, whose error has a standard deviation of 2.5%"],
)
def test_prices_converge_to_nash_equilibrium(pricing, steps, tolerance):
    log = market.run(make_oligopoly(pricing, steps))
    expected = solve_nash_prices((log.items["price"] - log.items["margin"]).to_numpy())
    changes = log.changes.filter(pl.col("step") > steps / 4, change="price")
    prices = changes.group_by("item").agg(pl.col("value").log().mean().exp()).sort("item")["value"]
    assert (expected > 12).all()  # so that unchanged prices fail
    assert prices.to_list() == pytest.approx(expected, rel=tolerance)


def test_pricing_stops_at_limit_under_inelastic_demand():
    dynamics = {"pricing": market.Pricing(period=1, trial=0.2, rate=1, limit=1.5)}
    scenario = load_small_scenario(
        steps=20, items__price=10, consumers__repeats=True, sellers__count=1
    )
    prices = market.run(scenario, values={"dynamics": dynamics}).purchases["price"]
    assert prices.max() == pytest.approx(10 * 1.5 * 1.2)


def test_promotion_discounts_selected_items_and_log_keeps_base_price():
    promotion = market.Promotion(discount=0.25, items=[7], categories=[2], last=3)
    overrides = {"taste": {"kind": "category"}, "items.price": 8, "dynamics": {"sale": promotion}}
    log = market.run(load_small_scenario(consumers__prior_ratings=5), "random", values=overrides)
    assert log.items["price", "margin"].rows() == [pytest.approx((8, 2.4))] * 40
    purchases = log.purchases.join(log.items.drop("price"), "item")
    is_selected = (pl.col("item") == 7) | (pl.col("category") == "2")
    is_discounted = purchases.select(is_selected & pl.col("step").is_between(1, 3)).to_series()
    assert is_discounted.any()
    assert purchases["price"].to_list() == np.where(is_discounted, 6, 8).tolist()


def test_prices_written_in_start_become_base_prices():
    class InitialPrices:
        def start(self, world, draws):
            world.items.price[:] = 4

        def __call__(self, world, outcome, draws):
            pass

    dynamics = {"initial": InitialPrices(), "sale": market.Promotion(discount=0.5, share=0.25)}
    log = market.run(load_small_scenario(items__price=10, dynamics=dynamics))
    assert set(log.items["price"]) == {4}
    assert log.changes["value"].to_list() == [2] * 10


def test_discount_takes_substitution_share_of_gain_from_other_items():
    scenario = load_small_scenario(
        "marketplace",
        consumers__count=9000,
        consumers__choice__taste=0,
        items__stock=None,
        items__price_spread=0,
    )

    def count_purchases(discount):
        dynamics = {"promotion": {"discount": discount, "items": [0]}}
        log = market.run(scenario, "none", values={"dynamics": dynamics})
        return np.bincount(log.purchases["item"] == 0)

    unpromoted_change, promoted_change = count_purchases(0.3) - count_purchases(0)
    assert -unpromoted_change / promoted_change == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"dynamics.promotion": {}}, "set items.price"),
        ({"items.price": 1, "dynamics.promotion.items": [40]}, "no item 40"),
        ({"items.price": 1, "dynamics.promotion.categories": [0]}, "items have no categories"),
        ({"items.price": 1, "dynamics.promotion.first": 7}, "after the last step"),
        ({"dynamics.promotion": {"first": 3, "last": 2}}, "before first"),
        ({"sellers.count": 2, "dynamics.pricing": {}}, "set items.price"),
    ],
)
def test_invalid_price_settings_are_rejected_before_step_1(overrides, message):
    with pytest.raises(market.InputError, match=message):
        market.Simulation(load_small_scenario(), values=overrides)


class ScaleFirstSellersPrices:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, world, outcome, draws):
        if outcome.step == 1:
            items = world.items.seller == 0
            world.set_price(items, self.factor * world.items.price[items])


@pytest.mark.parametrize("choice", ["logit", "clicks"])
@pytest.mark.slow
def test_seller_has_optimal_price_at_default_sensitivity(choice):
    def measure_margin(factor):
        scenario = market.Scenario(
            steps=3,
            items=market.Items(count=100, price=10, price_spread=0.3),
            sellers=market.Sellers(count=10, specialised=False),
            consumers=market.Consumers(count=5000, repeats=True),
            dynamics={"scale": ScaleFirstSellersPrices(factor)},
        )
        log = market.run(scenario, "none", values={"consumers.choice": choice})
        return market.metrics(log, "margin", by="seller", window=(2, 3))["value"][0]

    limit = market.Pricing().limit
    margins = [measure_margin(factor) for factor in np.geomspace(1 / limit, limit, 7)]
    assert max(margins) > 1.2 * max(margins[0], margins[-1])
