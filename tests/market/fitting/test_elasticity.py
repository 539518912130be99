"""The estimates of price sensitivity and substitution."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import market
from market.fitting.dataset import read_dataset
from market.fitting.elasticity import fit_price_sensitivity, fit_substitution
from market.fitting.uncertain_keys import UNCERTAIN_KEYS
from tests.market.fitting.histories import MONDAY, PRICES, generate_orders, get_run_purchases

SALE_FACTOR = 0.7


def generate_sale_history(share, seed=0, substitution=0.0, unit_elasticity=0.0):
    """Generate 12 weeks in which `share` of the items have three sales. The elasticity is 2."""
    rng = np.random.default_rng(seed)
    is_sale = (np.arange(84)[:, None] // 7 % 4 == 2) & (np.arange(60) < share * 60)
    factors = np.where(is_sale, SALE_FACTOR, 1)
    popularity = np.resize([4, 2, 1], 60) / 140
    index = (popularity * factors**-2).sum(axis=1, keepdims=True)
    traffic = 250 * rng.lognormal(0, 0.05, (84, 1)) * (substitution / index + 1 - substitution)
    counts = rng.poisson(traffic * popularity * factors ** (unit_elasticity - 2))
    days, items = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), 60)
    columns = {
        "customer": rng.integers(0, 1000, len(days)),
        "product": items,
        "quantity": 1 + rng.poisson(2 * factors[days, items] ** -unit_elasticity - 1),
        "unit price": PRICES[items] * factors[days, items],
        "date": np.datetime64(MONDAY) + days * np.timedelta64(timedelta(1)),
    }
    return market.import_history(pl.DataFrame(columns))


@pytest.mark.parametrize(("share", "unit_elasticity"), [(0.25, 0), (0.5, 0), (0.5, 1), (0.5, 2)])
def test_joint_sale_recovers_sensitivity_from_purchases_and_units(share, unit_elasticity):
    dataset = read_dataset(generate_sale_history(share, unit_elasticity=unit_elasticity))
    sensitivity = fit_price_sensitivity(dataset)
    assert sensitivity.items == 60 * share
    assert sensitivity.error < 0.15
    assert sensitivity.value == pytest.approx(2, abs=3 * sensitivity.error)


def test_sale_of_all_items_leaves_both_values_assumed():
    dataset = read_dataset(generate_sale_history(1))
    sensitivity = fit_price_sensitivity(dataset)
    assert not sensitivity.fitted
    assert sensitivity.value == UNCERTAIN_KEYS["consumers.choice.price_sensitivity"].value
    assert sensitivity.error is None
    assert not fit_substitution(dataset, sensitivity).fitted


@pytest.mark.slow
def test_intervals_cover_true_values_as_often_as_claimed():
    covered = []
    for seed in range(40):
        dataset = read_dataset(generate_sale_history(0.5, seed, substitution=0.4))
        sensitivity = fit_price_sensitivity(dataset)
        substitution = fit_substitution(dataset, sensitivity)
        covered.append(
            [sensitivity.low <= 2 <= sensitivity.high, substitution.low <= 0.4 <= substitution.high]
        )
    # With a true coverage of 95%, the probability of a lower count is 0.3%.
    assert np.sum(covered, axis=0).min() >= 34


@pytest.mark.parametrize("substitution", [0, 1])
@pytest.mark.slow
def test_fitted_market_reproduces_revenue_of_sale(substitution):
    scenario = market.fit(generate_sale_history(0.5, substitution=substitution))

    def simulate_revenue(discount):
        promotion = {"items": [str(item) for item in range(30)], "discount": discount}
        log = market.run(scenario, "none", values={"steps": 28, "dynamics.promotion": promotion})
        return get_run_purchases(log).select(pl.col("price").dot("quantity")).item()

    values = np.resize([4, 2, 1], 60) * PRICES
    index = (1 + SALE_FACTOR**-2) / 2
    expected = np.average(np.where(np.arange(60) < 30, 1 / SALE_FACTOR, 1), weights=values)
    expected *= substitution / index + 1 - substitution
    assert simulate_revenue(0.3) / simulate_revenue(0) == pytest.approx(expected, rel=0.08)


@pytest.mark.parametrize("elasticity", [0, 1, 2.5])
def test_interval_covers_true_elasticity(elasticity):
    factors = np.random.default_rng(1).choice([1, 0.85, 0.7], (20, 60), p=[0.6, 0.2, 0.2])
    orders = generate_orders(
        140,
        odds=lambda day: factors[day // 7] ** -elasticity,
        price=lambda day: PRICES * factors[day // 7],
    )
    sensitivity = fit_price_sensitivity(read_dataset(market.import_history(orders)))
    assert sensitivity.fitted
    assert sensitivity.low <= elasticity <= sensitivity.high < sensitivity.low + 0.7


@pytest.mark.slow
def test_quantity_discounts_leave_default_sensitivity(tmp_path):
    discount = pl.when(pl.col("quantity") > 2).then(0.8).otherwise(1)
    orders = generate_orders(60).with_columns(pl.col("unit price") * discount)
    check = market.fit_check(market.fit(market.import_history(orders), tmp_path / "shop.toml"))
    assert not check.price_sensitivity["fitted"]
    assert "price_sensitivity = 2.62  # ASSUMED" in (tmp_path / "shop.toml").read_text()
