"""The tables and findings of the fit check."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import market
from market.fitting.diagnostics import Grade, TasteOutcome
from market.log.schema import ALL_SEGMENTS
from market.measures.formulas import compute_gini
from market.statistics import Estimate, estimate
from tests.market.fitting.histories import (
    MODEL_NAMES,
    MONDAY,
    START,
    diagnose_history,
    fit_growing_shop,
    fit_loyal_shop,
    fit_simulated_market,
    generate_one_off_ratings,
    generate_orders,
    to_export,
)

pytestmark = pytest.mark.slow


def compute_findings(history):
    return diagnose_history(history).findings


def get_measure_column(check, column):
    return dict(check.measures.select("measure", column).rows())


@pytest.mark.parametrize("rated", [True, False])
def test_stationary_market_is_within_tolerance(rated):
    check = market.fit_check(fit_simulated_market(rated=rated).scenario)
    within = get_measure_column(check, "within")
    assert within["purchases per step"]
    assert within["Gini of sales"]
    prefix = "share of rating" if rated else "repeat"
    shares = check.measures.filter(pl.col("measure").str.starts_with(prefix))
    assert len(shares) == (5 if rated else 1)
    # Consumers exhaust their favorite items, so the share of top ratings is not quite stationary.
    assert (shares["error"] < 0.05).all()
    assert check.prediction["better"].all()
    assert set(check.distributions["source"]) == {"real", "simulated"}


def test_tastes_of_loyal_consumers_are_better_only_with_repeats():
    shop = fit_loyal_shop()
    findings = compute_findings(shop.history)
    assert findings.grade is Grade.GOOD
    assert findings.taste_outcomes["factors"] is TasteOutcome.BETTER_ONLY_WITH_REPEATS
    assert len(market.fit_check(shop.scenario).warnings) == 1


def test_fit_of_random_ratings_is_not_good_and_warns_about_tastes(cli):
    rng = np.random.default_rng(0)
    rows = [
        (step, consumer, item, rng.integers(1, 3))
        for consumer in range(300)
        for step, item in enumerate(rng.permutation(200)[:30])
    ]
    findings = compute_findings(market.import_history(to_export(rows), "history"))
    assert findings.misses == []
    assert findings.grade is Grade.FAIR
    assert findings.rated
    assert findings.taste_outcomes["factors"] is TasteOutcome.NOT_BETTER

    output = cli("fit", "history").out
    warnings = market.fit_check("shop.toml").warnings
    assert len(warnings) == 2
    page = market.report(market.run("shop.toml", values={"steps": 2}), "run.html").read_text()
    paragraphs = "".join(f"<p>{warning}</p>" for warning in warnings)
    assert f'<div class="warning">{paragraphs}</div>' in page
    for word in "yes", "NO":
        assert page.count(f">{word}</td>") == output.count(f"  {word}\n") > 0


def test_no_model_beats_biases_on_random_ratings():
    findings = compute_findings(market.import_history(generate_one_off_ratings(seed=1)))
    assert findings.taste_outcomes == dict.fromkeys(MODEL_NAMES, TasteOutcome.NOT_BETTER)


def test_backtests_do_not_fit_test_period():
    ratings = generate_one_off_ratings()
    is_late = pl.col("timestamp") >= START + timedelta(days=52)
    changed_ratings = ratings.with_columns(rating=pl.when(is_late).then(5).otherwise("rating"))
    changed_history = market.import_history(changed_ratings)
    original = diagnose_history(market.import_history(ratings))
    changed = diagnose_history(changed_history)
    assert original.tables["measures"]["simulated"].equals(changed.tables["measures"]["simulated"])
    assert changed.findings.grade is Grade.POOR
    misses = {miss.measure: miss for miss in changed.findings.misses}
    assert misses["share of rating 5"].error > misses["share of rating 5"].tolerance

    # The final fit does use the whole history.
    purchases = market.run(market.fit(changed_history)).purchases
    assert purchases.filter(pl.col("step") > 0)["rating"].mean() > 3.6


def test_check_has_level_and_shape_at_three_cutoffs():
    shop = fit_growing_shop()
    check = market.fit_check(shop.scenario)
    assert check.backtests["cutoff"].n_unique() == 3
    kinds = get_measure_column(check, "kind")
    assert kinds["revenue per step"] == "level"
    assert kinds["spread of spend"] == kinds["top 1% of buyers' share of revenue"] == "shape"

    row = check.backtests.filter(measure="visits per step").row(-1, named=True)
    n_steps = row["steps"]
    visit_days = (shop.train.unique(["date", "customer"])["date"] - MONDAY).dt.total_days()
    for column, first_day in ("real", row["cutoff"]), ("naive", row["cutoff"] - n_steps):
        n_visits = visit_days.is_between(first_day, first_day + n_steps - 1).sum()
        assert row[column] == n_visits / n_steps


def test_traffic_surge_misses_level_and_widens_totals_but_not_differences():
    orders = generate_orders(50, traffic=lambda day: 2.5 if day >= 45 else 1)
    scenario = market.fit(market.import_history(orders))
    check = market.fit_check(scenario)
    within = get_measure_column(check, "within")
    assert not within["visits per step"]
    assert not within["revenue per step"]
    assert within["purchases per step, of known items"]
    assert within["Gini of sales"]

    total = Estimate(100, 99, 101)
    stationary_check = market.fit_check(fit_growing_shop().scenario)
    stationary_high = stationary_check.add_forecast_error(total, "visits", 7).high
    assert check.add_forecast_error(total, "visits", 7).high > stationary_high > 102
    assert check.add_forecast_error(total, "gini", 7) == total

    study = market.compare(scenario, ["none", "popular"], seeds=2, values={"steps": 3}, jobs=1)
    row = study.summary.filter(strategy="popular", metric="revenue", segment=ALL_SEGMENTS)
    revenue = study.per_seed("popular", "revenue")
    assert row["high"].item() > 1.5 * row["mean"].item()
    assert row["high"].item() == check.add_forecast_error(estimate(revenue), "revenue", 3).high
    difference = estimate(revenue - study.per_seed("none", "revenue"))
    assert row["difference_high"].item() == pytest.approx(difference.high)


def test_gini_of_equal_and_concentrated_sales():
    assert compute_gini(np.array([3, 3, 3])) == pytest.approx(0)
    assert compute_gini(np.array([0, 8, 0, 0])) == pytest.approx(0.75)
