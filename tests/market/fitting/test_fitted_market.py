"""Runs of a fitted market, and the scenario keys that change them."""

from datetime import timedelta

import attrs
import numpy as np
import polars as pl
import pytest

import market
from market.log.schema import ChangeType
from strategies.basic import Popular
from tests.market.fitting.histories import (
    MODEL_NAMES,
    MONDAY,
    START,
    fit_growing_shop,
    get_run_purchases,
)
from tests.support import assert_same_events

pytestmark = pytest.mark.slow


def get_label_pairs(log, purchases):
    consumers = log.consumers["label"][purchases["consumer"]]
    items = log.items["label"][purchases["item"]]
    return sorted(zip(consumers, items, strict=True))


def get_purchases_with_segments(log):
    return get_run_purchases(log).join(log.consumers, "consumer")


def test_run_starts_from_history(shop_directory, shop):
    history = market.read_log(shop_directory / "history")
    log = market.restore_labels(market.run(shop))
    expected_pairs = get_label_pairs(history, history.purchases)
    assert get_label_pairs(log, log.purchases.filter(step=0)) == expected_pairs
    columns = "label", "category", "price"
    assert log.items.select(columns).equals(history.items.select(columns))
    assert np.allclose(log.items["margin"], 0.3 * log.items["price"])
    assert 0 < market.metrics(log, "diversity")["value"].mean() < 2
    assert shop.description.endswith('a "shop"\nsteps = 1')


def test_strategies_see_step_of_each_prior_purchase():
    observed_steps = []

    class RecordingStrategy(Popular):
        def recommend(self, history, consumers, k, rng):
            observed_steps.append(np.array(history.steps))
            return super().recommend(history, consumers, k, rng)

    shop = fit_growing_shop()
    market.run(shop.scenario, RecordingStrategy, values={"steps": 1})
    expected = (shop.train["date"] - MONDAY).dt.total_days() - 98
    assert observed_steps[0].tolist() == expected.to_list()


def test_events_show_real_ids_titles_and_prices():
    shop = fit_growing_shop()
    customer = shop.train["customer"][0]
    prior_purchases = [
        (int(event["item"]), event["title"], event["quantity"], event["price"])
        for event in market.events(market.restore_labels(shop.log, shop.scenario), customer)
        if event.get("source") == "prior"
    ]
    orders = shop.train.filter(customer=customer)
    expected = orders.select("product", "title", "quantity", "unit price").rows()
    assert sorted(prior_purchases) == sorted(expected)
    items = {event["item"] for event in market.events(shop.log) if event["event"] == "purchase"}
    assert any(item.startswith("new:") for item in items)


@pytest.mark.parametrize("steps", [10, 30])
def test_newcomers_arrive_at_rate_and_buy_on_joining(shop, steps):
    log = market.run(shop, values={"steps": steps})
    newcomers = log.consumers.filter(segment="new")
    assert len(newcomers) == round(steps * shop.consumers.segments["new"].per_step) > 0
    first_steps = log.purchases.group_by("consumer").agg(pl.col("step").min())
    joined = newcomers.join(first_steps, "consumer", maintain_order="left")
    assert joined["step"].equals(newcomers["joined"])
    assert newcomers["joined"].max() == steps


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_top_five_percent_of_items_are_relevant(shop, model):
    log = market.run(shop, "oracle", values={"taste.model": model, "objective": "utility"})
    assert set(log.visits["relevant_on_offer"]) == {3}
    assert (log.impressions["relevant"] == (log.impressions["rank"] <= 3)).all()


def test_each_sensitivity_value_changes_run(shop):
    def compute_total_utility(overrides):
        base_overrides = {"dynamics.retirements.rate": 1, "consumers.choice.attention": 1}
        base_overrides["site.product.strategy"] = "similar"
        log = market.run(shop, "mf", values=base_overrides | overrides)
        return get_purchases_with_segments(log)["utility"].sum()

    price_keys = "items.margin", "consumers.choice.price_sensitivity"  # these need a promotion
    variants = [
        {key: value}
        for key, values in shop.sensitivity.items()
        for value in values
        if key not in price_keys
    ]
    assert len(set(map(compute_total_utility, [{}, *variants]))) == 1 + len(variants) == 18


def test_mean_probability_and_basket_can_be_overridden(shop):
    overrides = {"consumers.purchase_probability": 0.9, "consumers.basket": 1}
    simulation = market.Simulation(shop, "none", values=overrides)
    probability = simulation.world.consumers.purchase_probability[: shop.consumers.count]
    assert probability.mean() == pytest.approx(0.9)
    assert probability.max() <= 1
    purchases = get_purchases_with_segments(simulation.run()).filter(segment="existing")
    assert not purchases.select("step", "consumer").is_duplicated().any()


def test_lower_consumer_count_samples_history(shop_directory, shop):
    history = market.read_log(shop_directory / "history")
    log = market.restore_labels(market.run(shop, values={"consumers.count": 20}))
    prior_purchases = log.purchases.filter(step=0)
    assert prior_purchases["consumer"].n_unique() == 20
    all_pairs = set(get_label_pairs(history, history.purchases))
    assert set(get_label_pairs(log, prior_purchases)) < all_pairs


def test_consumers_items_and_segments_can_be_added(shop):
    overrides = {
        "consumers.count": 300,
        "items.count": 90,
        "consumers.segments.existing.share": 0.5,
        "consumers.segments.idle": {"share": 0.5, "purchase_probability": 0},
    }
    log = market.run(shop, values=overrides)
    purchases = get_purchases_with_segments(log)
    assert len(log.consumers.filter(segment="idle")) == 150
    assert set(purchases["segment"]) == {"existing", "new"}
    assert purchases["item"].max() >= 60 > log.purchases.filter(step=0)["item"].max()


@pytest.mark.parametrize(
    "key", ["items.count", "items.price", "consumers.prior_ratings", "taste.noise"]
)
def test_override_that_conflicts_with_history_is_rejected(shop, key):
    with pytest.raises(market.InputError, match=key.replace("consumers.", "")):
        market.load_scenario(shop, {key: 5})


def test_scenario_modified_in_python_is_validated(shop):
    with pytest.raises(market.InputError, match="cannot be below"):
        market.run(attrs.evolve(shop, items=market.Items(count=5)))


def test_delayed_items_and_consumers_have_no_history(shop):
    log = market.run(shop, values={"dynamics.launches.rate": 1, "dynamics.arrivals.rate": 2})
    purchases = log.purchases.join(log.items, "item").join(log.consumers, "consumer")
    assert len(purchases.filter(pl.col("launched") > 0, pl.col("joined") > 1))
    assert (purchases["step"] >= purchases["launched"]).all()
    assert purchases.filter(step=0)["joined"].max() == 1


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_moving_tastes_affects_only_one_run(shop, model):
    shop = market.load_scenario(shop, {"taste.model": model})
    expected_log = market.run(shop)
    preferences = market.Simulation(shop).world.preferences
    items = np.arange(60)
    pairs = np.array([[0], [1]]), items[None, :]
    worst_item = preferences.utility(np.zeros(60, int), items).argmin()
    original_utility = preferences.utility(*pairs)
    preferences.move(np.array([0]), np.array([worst_item]), 0.9)
    gain = preferences.utility(*pairs) - original_utility
    assert np.allclose(gain[1], 0)
    is_same_category = preferences.categories == preferences.categories[worst_item]
    assert gain[0, is_same_category].mean() > 0 > gain[0].min()

    dynamics = {f"dynamics.{name}": {} for name in ("drift", "boredom", "churn")}
    assert ChangeType.TASTE in market.run(shop, values=dynamics).changes["change"]
    assert_same_events(expected_log, market.run(shop))


def test_sellers_and_promotions_use_imported_labels(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        (f"c{consumer}", str(100 + item), START + timedelta(day), 10.0)
        for day in range(20)
        for consumer in rng.choice(40, 10, replace=False)
        for item in rng.choice(12, 2, replace=False)
    ]
    orders = pl.DataFrame(rows, ["user", "item", "date", "price"], orient="row")
    sellers = ["north", "south", None] * 4
    catalog = pl.DataFrame({"item": [str(100 + item) for item in range(12)], "vendor": sellers})
    catalog.write_csv(tmp_path / "items.csv")
    history = market.import_history(orders, tmp_path / "history", items=tmp_path / "items.csv")
    market.fit(history, tmp_path / "shop.toml")

    dynamics = {"promotion": {"items": [103], "discount": 0.5}, "seller_exit": {"period": 2}}
    overrides = {"steps": 4, "items.stock": 50, "dynamics": dynamics}
    log = market.run(tmp_path / "shop.toml", "fair,base=popular", values=overrides)
    assert log.items.head(12).sort("label")["seller"].to_list() == sellers
    assert set(market.metrics(log, "revenue", by="seller")["seller"]) == {"north", "south"}
    discounted = log.purchases.filter(price=5).join(log.items, "item")
    assert set(discounted["label"]) == {"103"}
    assert discounted["step"].min() > 0
    with pytest.raises(market.InputError, match="seller comes from the real history"):
        market.load_scenario(tmp_path / "shop.toml", {"sellers.count": 2})
