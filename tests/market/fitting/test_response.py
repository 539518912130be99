"""`fit --exposures`: the estimates, and the lifts that a market with them predicts."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import market
from market.fitting.dataset import read_dataset
from market.fitting.exposures import read_exposures
from market.fitting.response import _summarize_visits
from tests.market.fitting.experiments import (
    export_rows,
    fit_rating_experiment,
    generate_rating_experiment,
    import_clicks,
    import_orders,
    load_storefront,
    run_small_storefront,
)
from tests.support import compute_metric_mean, get_metric_series

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def log():
    return run_small_storefront()


@pytest.fixture(scope="module")
def shop(log):
    return market.fit(log, exposures=log)


def test_position_bias_is_recovered_with_its_error(shop):
    error = shop.sensitivity["consumers.choice.position_bias"]["error"]
    assert 0.01 < error < 0.1
    assert shop.consumers.choice.position_bias == pytest.approx(1, abs=3 * error)
    assert "consumers.choice.influence" not in shop.sensitivity
    row = market.fit_check(shop).response.row(by_predicate=pl.col("key").str.ends_with("bias"))
    assert row[1] == pytest.approx(shop.consumers.choice.position_bias, rel=1e-3)


def test_market_reproduces_visits_and_clicks_of_logging_strategy(log, shop):
    simulated = market.run(shop, "popular,explore=0.5", values={"steps": 10})
    for metric in "visits", "conversion", "ctr":
        expected = compute_metric_mean(log, metric)
        assert compute_metric_mean(simulated, metric) == pytest.approx(expected, rel=0.2), metric
    buying = simulated.purchases.join(simulated.visits, ["step", "consumer"])["buying"]
    assert not buying.all()  # a slate has converted a browser


def test_visit_summary_has_reproducible_order(log):
    """The order affects the rounding of a standard error, and so the digest of the fit."""
    exposures = read_exposures(log, read_dataset(log))
    assert _summarize_visits(exposures).equals(_summarize_visits(exposures))


def test_imported_logs_give_same_estimates_as_run(log, shop):
    choice = market.fit(import_orders(log, 40), exposures=import_clicks(log)).consumers.choice
    for name in "position_bias", "selectivity", "attention", "conversion":
        expected = getattr(shop.consumers.choice, name)
        assert getattr(choice, name) == pytest.approx(expected, rel=0.1), name


def test_clicks_that_ignore_preferences_give_no_selectivity(log):
    """The purchases that clicks lead to must not make the clicks look selective."""
    rng = np.random.default_rng(0)
    impressions = log.impressions.with_columns(click=rng.random(len(log.impressions)) < 0.02)
    purchases = log.purchases.filter(source="organic").select("step", "consumer", "item")
    purchases = pl.concat([purchases, impressions.filter("click").select(purchases.columns)])
    clicks = export_rows(impressions, click="click")
    shop = market.fit(
        market.import_history(export_rows(purchases)),
        exposures=market.import_impressions(clicks, position="none", propensity="none"),
    )
    assert shop.consumers.choice.selectivity < 0.15
    assert shop.sensitivity["consumers.choice.position_bias"] == (0.3, 0.7)


def test_conversion_is_assumed_if_exposures_follow_history(log):
    later = export_rows(log.impressions.filter("explored", pl.col("step") > 25), click="clicked")
    shop = market.fit(
        import_orders(log, 25), exposures=market.import_impressions(later, randomized=True)
    )
    assert "error" in shop.sensitivity["consumers.choice.selectivity"]
    assert shop.sensitivity["consumers.choice.conversion"] == (0.02, 0.18)
    assert shop.consumers.browse_probability == 0


def test_run_without_clicks_is_fitted_by_its_purchases():
    overrides = {"steps": 30, "dynamics": {}, "items.count": 150, "taste.ratings": False}
    log = market.run("living-shop", "random", values=overrides)
    choice = market.fit(log, exposures=log).consumers.choice
    assert choice.conversion is None
    assert choice.position_bias == pytest.approx(0.5, abs=0.25)


def test_randomized_ratings_estimate_selection():
    history, randomized = generate_rating_experiment()
    shop = market.fit(history, exposures=market.import_history(randomized, randomized=True))
    assert shop.taste.selection > 5 * shop.sensitivity["taste.selection"]["error"]
    shuffled = randomized.with_columns(pl.col("item").shuffle(0)).unique(["user", "item"])
    unrelated = market.fit(history, exposures=market.import_history(shuffled, randomized=True))
    assert unrelated.taste.selection < shop.taste.selection / 5


def test_selection_lowers_ratings_of_random_items():
    def simulate_mean_rating(selection):
        choice = {"kind": "logit", "forced": True, "influence": 1, "taste": 0}
        overrides = {"steps": 3, "site.slate": 1, "consumers.choice": choice, "sensitivity": {}}
        overrides["taste.selection"] = selection
        log = market.run(fit_rating_experiment(), "random", values=overrides)
        return np.mean(get_metric_series(log, "mean_rating"))

    real_mean = generate_rating_experiment().randomized["rating"].mean()
    assert real_mean < simulate_mean_rating(0.6) < simulate_mean_rating(0)


def test_invalid_exposures_are_rejected_with_cause(log):
    history = import_orders(log, 40)
    clicks = export_rows(log.impressions, click="clicked")
    ratings = export_rows(log.impressions, rating="rank").unique(["customer", "product"])
    cases = {
        "holds no exposures": history,
        "same ids": market.import_impressions(
            clicks.with_columns(customer=pl.format("c{}", "customer")), randomized=True
        ),
        "an estimate needs 20": market.import_impressions(clicks[:50], randomized=True),
        "the history has none": market.import_history(ratings, randomized=True),
    }
    for message, exposures in cases.items():
        with pytest.raises(market.InputError, match=message):
            market.fit(history, exposures=exposures)


def test_lift_with_exposures_keeps_estimates(log, shop):
    calibrated = market.fit(log, exposures=log, lift="mf=10%")
    assert calibrated.consumers.choice.attention == shop.consumers.choice.attention
    totals = [
        sum(
            sum(get_metric_series(market.run(calibrated, name, seed), "revenue"))
            for seed in range(5)
        )
        for name in ("mf", "none")
    ]
    assert totals[0] / totals[1] - 1 == pytest.approx(0.1, rel=0.2)


def test_market_fitted_to_storefront_recovers_lifts():
    names = ["random", "popular", "user-cf", "item-cf", "mf"]
    true_lifts = []
    fitted_lifts = []

    def measure_lift(log):
        caused, revenue = (
            sum(get_metric_series(log, metric)[-14:]) for metric in ("caused_revenue", "revenue")
        )
        return caused / (revenue - caused)

    for seed in range(3):
        simulation = market.Simulation(load_storefront(steps=74), "popular,explore=0.2", seed)
        history = simulation.run(until=60)
        shop = market.load_scenario(market.fit(history, exposures=history), {"steps": 14})
        forks = [simulation.fork() for _ in names]
        for fork, name in zip(forks, names, strict=True):
            fork.switch(name)
        true_lifts.append([measure_lift(fork.run()) for fork in forks])
        fitted_lifts.append([measure_lift(market.run(shop, name)) for name in names])
        assert stats.kendalltau(true_lifts[-1], fitted_lifts[-1]).statistic >= 0.6
    assert np.mean(fitted_lifts, axis=0) == pytest.approx(np.mean(true_lifts, axis=0), rel=0.25)
