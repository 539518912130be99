"""A fit recovers the known parameters of generated histories."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import market
from market.fitting.dataset import has_repeats, read_dataset
from tests.market.fitting.histories import (
    MODEL_NAMES,
    PRICES,
    START,
    fit_growing_shop,
    fit_loyal_shop,
    fit_simulated_market,
    generate_one_off_ratings,
    generate_orders,
    get_run_purchases,
)
from tests.support import compute_metric_mean


def parse_ids(labels):
    """Return the generator's ids of the consumers or items that come from the history."""
    return np.array([int(label[1:]) for label in labels if label])


def compute_utility_table(scenario, model):
    """Return the generator's consumer ids and item ids, and the fitted utility of each pair."""
    world = market.Simulation(scenario, values={"taste.model": model}).world
    consumers = parse_ids(world.consumers.labels)
    items = parse_ids(world.items.labels)
    pairs = np.ix_(range(len(consumers)), range(len(items)))
    return consumers, items, world.preferences.utility(*pairs)


@pytest.mark.parametrize("model", MODEL_NAMES)
@pytest.mark.parametrize("rated", [True, False])
@pytest.mark.slow
def test_fit_recovers_tastes(rated, model):
    simulated = fit_simulated_market(rated=rated)
    consumers, items, fitted = compute_utility_table(simulated.scenario, model)
    real = simulated.world.preferences.utility(consumers[:, None], items[None, :])
    interactions = [
        (table - table.mean(axis=0) - table.mean(axis=1, keepdims=True)).ravel()
        for table in (real, fitted)
    ]
    assert np.corrcoef(*interactions)[0, 1] > 0.6


@pytest.mark.slow
def test_fit_recovers_activity():
    simulated = fit_simulated_market(rated=False)
    scenario = simulated.scenario
    population = market.Simulation(scenario).world.consumers
    real = simulated.world.consumers.purchase_probability[parse_ids(population.labels)]
    fitted = population.purchase_probability[: len(real)]
    for rate in 0.1, 0.4:
        assert fitted[real == rate].mean() == pytest.approx(rate, abs=0.04)
    assert scenario.consumers.basket == pytest.approx(3, rel=0.1)
    assert scenario.consumers.repeats
    assert scenario.consumers.choice.taste > 2


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_reordered_items_have_highest_utility(model):
    shop = fit_loyal_shop()
    consumers, items, utility = compute_utility_table(shop.scenario, model)
    top_items = items[np.argsort(-utility)[:, :3]]
    is_favorite = [
        np.isin(row, shop.favorites[consumer])
        for consumer, row in zip(consumers, top_items, strict=True)
    ]
    assert np.mean(is_favorite) > 0.95

    world = market.Simulation(shop.scenario, values={"taste.model": model}).world
    pairwise_utility = world.preferences.utility(np.full(len(items), 7), np.arange(len(items)))
    assert pairwise_utility == pytest.approx(utility[7])


@pytest.mark.parametrize("model", MODEL_NAMES)
@pytest.mark.slow
def test_popular_loses_among_loyal_consumers(model):
    scenario = market.load_scenario(fit_loyal_shop().scenario, {"taste.model": model, "steps": 20})
    popular, personalized, oracle = (
        compute_metric_mean(market.run(scenario, strategy), scenario.objective)
        for strategy in ("popular", "mf", "oracle")
    )
    assert popular < min(personalized, oracle)


@pytest.mark.slow
def test_fit_recovers_rating_noise_and_one_off_consumers():
    scenario = market.fit(market.import_history(generate_one_off_ratings(seed=1)))
    assert market.fit_check(scenario).prediction["better"].to_list() == [False, False]
    assert scenario.taste.noise == pytest.approx(np.sqrt(2), rel=0.15)
    assert scenario.consumers.segments["new"].per_step == pytest.approx(10)

    log = market.run(scenario, "none", values={"steps": 40})
    visitors = log.visits.group_by("consumer").len().join(log.consumers, "consumer")
    assert 0.04 < (visitors.filter(segment="new")["len"] > 1).mean() < 0.16
    one_offs = log.purchases.filter(step=0).group_by("consumer").len().filter(len=2)
    assert one_offs["consumer"].is_in(visitors["consumer"].implode()).mean() < 0.08


@pytest.mark.slow
def test_fit_reproduces_revenue_and_margin():
    rng = np.random.default_rng(0)
    n_rows = 4000
    items = rng.integers(0, 30, n_rows)
    orders = pl.DataFrame(
        {
            "user": rng.integers(0, 100, n_rows),
            "item": items,
            "date": [START + timedelta(days=row % 40) for row in range(n_rows)],
            "quantity": rng.integers(1, 2 + items),
            "price": 40.0 - items,
            "unit cost": 10.0,
        }
    )
    history = market.import_history(orders)
    log = market.run(market.fit(history), "none", values={"steps": 40})
    for metric in "revenue", "margin":
        expected = compute_metric_mean(history, metric)
        assert compute_metric_mean(log, metric) == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
def test_fit_recovers_unit_prices_and_consumer_quantities():
    shop = fit_growing_shop()
    real_items = shop.log.items.drop_nulls("label")
    assert real_items["price"].to_list() == PRICES[real_items["label"].cast(int)].tolist()

    purchases = get_run_purchases(shop.log)
    existing = purchases.join(
        market.restore_labels(shop.log, shop.scenario).consumers.drop_nulls("label"), "consumer"
    )
    is_bulk_buyer = pl.col("label").cast(int) % 20 == 0
    assert existing.filter(is_bulk_buyer)["quantity"].mean() == pytest.approx(20, rel=0.25)
    assert existing.filter(~is_bulk_buyer)["quantity"].mean() == pytest.approx(2, rel=0.15)
    assert (existing["quantity"] % 1 == 0).all()
    real_revenue = shop.test["unit price"].dot(shop.test["quantity"])
    assert purchases["price"].dot(purchases["quantity"]) == pytest.approx(real_revenue, rel=0.2)


@pytest.mark.slow
def test_fit_keeps_fractional_quantities():
    orders = generate_orders(20).with_columns(pl.col("quantity") / 8)
    purchases = get_run_purchases(market.run(market.fit(market.import_history(orders)), "none"))
    assert purchases["quantity"].median() == pytest.approx(orders["quantity"].median(), rel=0.3)


@pytest.mark.slow
def test_new_items_launch_at_real_rate_without_history():
    shop = fit_growing_shop()
    new_items = shop.log.items.filter(pl.col("launched") > 0)
    assert len(new_items) == pytest.approx(12, abs=3)
    assert new_items["label"].is_null().all()
    sales = shop.log.purchases.join(new_items, "item")
    assert (sales["step"] >= sales["launched"]).all()
    real_share = (~shop.test["product"].is_in(shop.train["product"].implode())).mean()
    assert len(sales) / len(get_run_purchases(shop.log)) == pytest.approx(real_share, abs=0.05)


@pytest.mark.parametrize(("repeat_count", "expected"), [(0, False), (3, False), (60, True)])
def test_repeats_count_unless_history_avoids_them(repeat_count, expected):
    rng = np.random.default_rng(0)
    baskets = [rng.permutation(40)[:10] for _ in range(200)]
    for basket in baskets[:repeat_count]:
        basket[-1] = basket[0]
    rows = [
        (consumer, item, START + timedelta(day))
        for consumer, basket in enumerate(baskets)
        for day, item in enumerate(basket.tolist())
    ]
    history = market.import_history(pl.DataFrame(rows, ["user", "item", "date"], orient="row"))
    assert has_repeats(read_dataset(history)) == expected
