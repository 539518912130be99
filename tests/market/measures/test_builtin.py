"""The values of the built-in metrics."""

import numpy as np
import polars as pl
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

import market
from tests.generators import scenarios
from tests.support import get_metric_series, load_small_scenario


@pytest.mark.parametrize(
    ("metric", "expected_overall", "expected_segment_a"),
    [
        ("precision", [0.5, 0], [1, None]),
        ("utility", [0.4, 0.1], [0.6, None]),
        ("ratings", [3, 4], [2, 2]),
        ("coverage", [0.25, 0.5], [0.25, 0.25]),
        ("step_coverage", [0.25, 0.25], [0.25, 0]),
        ("distinct_items", [1, 1.5], [1, 1]),
        ("jaccard", [1, 0.5], [None, None]),
        ("mean_popularity", [0, 0], [0, None]),
        ("gini", [0.75, 7 / 12], [0.75, 0.75]),
        ("recall", [1 / 3, None], [2 / 3, None]),
        ("ndcg", [0.5, None], [1, None]),
        ("regret", [0.3, 0.2], [0.1, None]),
        ("novelty", [np.log2(5), np.log2(7)], [np.log2(5), None]),
        ("diversity", [1, None], [1, None]),
        ("homogenisation", [1, np.sqrt(0.5)], [None, None]),
        ("purchases", [2, 1], [1, 0]),
        ("slate_share", [0.5, 1], [1, None]),
        ("fallback_share", [0.5, 0], [0.5, None]),
    ],
)
def test_metric_matches_known_values(tiny_log, metric, expected_overall, expected_segment_a):
    assert get_metric_series(tiny_log, metric) == pytest.approx(expected_overall)
    assert get_metric_series(tiny_log, metric, "a") == pytest.approx(expected_segment_a)


def test_gini_is_half_the_relative_mean_absolute_difference():
    log = market.run(load_small_scenario(), "popular")
    sales = np.bincount(log.purchases["item"], minlength=40)
    expected = np.abs(sales[:, None] - sales).mean() / (2 * sales.mean())
    assert get_metric_series(log, "gini")[-1] == pytest.approx(expected)


def test_jaccard_distinct_items_and_popularity_match_reference_loop():
    scenario = load_small_scenario(
        consumers__repeats=True, consumers__purchase_probability=0.5, steps=12
    )
    log = market.run(scenario, "popular,by=count,explore=0.5")
    partners = np.random.default_rng(1).integers(30, size=30)
    jaccard = get_metric_series(log, lambda log: market.paired_jaccard(log, partners))
    distinct_items = get_metric_series(log, "distinct_items")
    popularity = get_metric_series(log, "mean_popularity")
    for step in range(2, 13):
        purchases = log.purchases.filter(pl.col("step") <= step)
        item_sets = [set(purchases.filter(consumer=consumer)["item"]) for consumer in range(30)]
        pairs = [(item_sets[a], item_sets[b]) for a, b in enumerate(partners) if a != b]
        similarities = [len(a & b) / len(a | b) for a, b in pairs if a and b]
        assert jaccard[step - 1] == pytest.approx(np.mean(similarities))
        set_sizes = [len(items) for items in item_sets if items]
        assert distinct_items[step - 1] == pytest.approx(np.mean(set_sizes))
        sales = np.bincount(purchases.filter(pl.col("step") < step)["item"], minlength=40)
        impressions = log.impressions.filter(step=step)
        assert popularity[step - 1] == pytest.approx(sales[impressions["item"]].mean())
    assert 0 < jaccard[-1] < 1
    with pytest.raises(market.InputError, match="an id from 0 to 29 for each of the 30"):
        market.paired_jaccard(log, partners + 30)


def test_precision_does_not_count_padding_as_a_hit():
    class OnlyItemSeven:
        fallback = False

        def recommend(self, history, consumers, k, rng):
            return np.tile([7, -1, -1], (len(consumers), 1))

    class AllButItemSeven(market.Preferences):
        def draw(self, n_consumers, n_items, draws):
            return self

        def utility(self, consumers, items):
            _, items = np.broadcast_arrays(consumers, items)
            return np.where(items == 7, 0.0, 1.0)

    scenario = load_small_scenario(steps=1, site__slate=3, taste=AllButItemSeven())
    assert get_metric_series(market.run(scenario, OnlyItemSeven), "precision") == [0]


def test_long_tail_is_defined_by_earlier_sales():
    log = market.run(load_small_scenario(), "popular,by=count,explore=0.5")
    sales = np.bincount(log.purchases.filter(pl.col("step") < 6)["item"], minlength=40)
    is_tail = sales <= np.sort(sales)[::-1][8]
    expected = is_tail[log.purchases.filter(step=6)["item"]].mean()
    assert 0 < expected < 1
    assert get_metric_series(log, "long_tail_share")[-1] == expected
    assert get_metric_series(log, "long_tail_sales")[-1] == expected


def test_diversity_and_ndcg_match_reference_loop():
    log = market.run(load_small_scenario(steps=1, site__slate=3), "random")
    points = np.array(log.items["point"].to_list())
    discounts = 1 / np.log2([2, 3, 4])
    distances = []
    ndcg_scores = []
    for visit in log.visits.iter_rows(named=True):
        slate = log.impressions.filter(consumer=visit["consumer"])
        distances.append(pdist(points[slate["item"]], "cosine").mean())
        if visit["relevant_on_offer"]:
            ideal_dcg = discounts[: visit["relevant_on_offer"]].sum()
            ndcg_scores.append(discounts @ slate["relevant"].to_numpy() / ideal_dcg)
    assert get_metric_series(log, "diversity") == pytest.approx([np.mean(distances)])
    assert get_metric_series(log, "ndcg") == pytest.approx([np.mean(ndcg_scores)])


def test_utility_per_visit_counts_a_visit_without_purchase_as_zero(launch_log):
    utilities = launch_log.purchases.filter(step=4)["utility"]
    visit_count = len(launch_log.visits.filter(step=4))
    assert len(utilities) < visit_count
    expected = utilities.sum() / visit_count
    assert get_metric_series(launch_log, "utility_per_visit")[3] == pytest.approx(expected)


@given(scenarios, st.sampled_from([None, "visit", "cohort"]))
def test_only_signed_metrics_are_negative_in_any_scenario(scenario, by):
    log = market.run(scenario)
    assume(by != "cohort" or log.consumers["joined"].is_not_null().any())
    values = market.metrics(log, "all", by=by).drop_nulls("value")
    negative_metrics = set(values.filter(pl.col("value") <= -1e-9)["metric"])
    assert negative_metrics <= {"margin", "caused_purchases", "caused_revenue"}
