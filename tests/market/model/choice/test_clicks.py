"""Click choice, against the closed forms of its click models."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import market
import strategies
from tests.market.model.support import FixedUtility, get_breakdown
from tests.support import get_metric_series, load_small_scenario, make_history, make_rng

UTILITY = np.array([0.7, 0.5, 0.6, 0.2, 0.65, 0.55])
INTEREST = expit(20 * (UTILITY - 0.55))
N_CONSUMERS = 30_000


class RankById(strategies.Scorer):
    def score(self, history, consumers, rng):
        return -np.arange(history.n_items)


def run_one_step(product=None, purchase_probability=1.0, **choice):
    consumers = market.Consumers(
        count=N_CONSUMERS,
        purchase_probability=purchase_probability,
        browse_probability=1 - purchase_probability,
        choice=market.ClickChoice(**{"click": 0.8, "search": 0, "displacement": 0} | choice),
    )
    scenario = market.Scenario(
        steps=1,
        items=market.Items(count=6),
        taste=FixedUtility(UTILITY),
        consumers=consumers,
        site=market.Site(slate=4, product=product),
    )
    return market.run(scenario, RankById)


def test_position_based_click_rates_match_closed_form():
    expected = 0.8 * INTEREST[:4] / np.arange(1, 5) ** 0.7
    log = run_one_step(position_bias=0.7)
    assert get_breakdown(log, "ctr", "rank") == pytest.approx(expected, abs=0.008)
    expected_clicks = N_CONSUMERS * expected.sum()
    assert get_metric_series(log, "clicks") == pytest.approx([expected_clicks], rel=0.02)
    assert get_metric_series(log, "pages") == [N_CONSUMERS]


def test_cascade_click_rates_match_closed_form():
    attraction = 0.4 * INTEREST[:4]
    examination = np.cumprod(np.append(1, 0.8 * (1 - attraction[:3])))
    log = run_one_step(examination="cascade", perseverance=0.8, click=0.4)
    assert get_breakdown(log, "ctr", "rank") == pytest.approx(examination * attraction, abs=0.008)
    assert log.impressions.group_by("consumer").agg(pl.col("clicked").sum())["clicked"].max() == 1


def test_visitor_buys_first_clicked_item_that_converts():
    conversion = 0.8 * INTEREST[:4] / np.arange(1, 5) * 0.5 * INTEREST[:4]
    expected = conversion * np.cumprod(np.append(1, 1 - conversion[:3]))
    purchases = np.array(get_breakdown(run_one_step(buy=0.5), "purchases", "rank"))
    assert purchases / N_CONSUMERS == pytest.approx(expected, abs=0.008)


def test_each_click_opens_product_page_with_slate():
    product = market.ProductPage(slate=2)
    log = run_one_step(product, purchase_probability=0, go_on=0.5, examination="cascade")
    impressions = log.impressions
    opened = impressions.filter(placement="product").select("consumer", item="context").unique()
    clicked = impressions.filter("clicked").select("consumer", "item")
    assert opened.sort(pl.all()).equals(clicked.sort(pl.all()))
    assert get_breakdown(log, "pages", "placement") == [N_CONSUMERS, len(clicked)]
    assert log.purchases.is_empty()
    second_page = impressions.filter(page=2, context=0, rank=1)
    assert set(second_page["item"]) == {1}
    assert second_page["clicked"].mean() == pytest.approx(0.5 * 0.8 * INTEREST[1], abs=0.008)


def test_search_opens_best_result():
    log = run_one_step(market.ProductPage(), click=0, search=0.6, attention=6)
    assert set(log.purchases["item"]) == {0}
    assert len(log.purchases) / N_CONSUMERS == pytest.approx(0.6 * 0.8 * INTEREST[0], abs=0.008)
    assert log.visits["pages"].mean() == pytest.approx(1.6, abs=0.008)
    assert get_metric_series(log, "caused_purchases") == [0]


def test_strategy_receives_product_page_item_as_context():
    class NextItem:
        def recommend(self, history, consumers, k, rng):
            assert (history.context >= 0).sum() in (0, len(consumers))
            items = (history.context[consumers] + 1) % history.n_items
            eligible = history.eligibility.mask(consumers)[np.arange(len(consumers)), items]
            return np.where(np.arange(k) == 0, np.where(eligible, items, -1)[:, None], -1)

    scenario = load_small_scenario("storefront", site__product={"slate": 1}, consumers__count=300)
    log = market.run(scenario, NextItem)
    recommended = log.impressions.filter(placement="product", fallback=False)
    assert len(recommended) > 100
    assert (recommended["item"] == (recommended["context"] + 1) % 40).all()


def test_similar_uses_context_or_else_last_purchase():
    history = make_history([{0, 1}, {0, 1}, {0, 2}, {3, 4}, {3}, set()])
    similar = strategies.create("similar")
    consumers = np.array([4, 5])
    assert similar.recommend(history, consumers, 2, make_rng()).tolist() == [[4, -1], [-1, -1]]
    history.eligibility.set_context(consumers, np.array([1, 0]))
    assert similar.recommend(history, consumers, 2, make_rng()).tolist() == [[0, -1], [1, 2]]


def test_placements_partition_clicks_and_credited_purchases():
    log = market.run(load_small_scenario("storefront", consumers__count=600))
    for metric, total_metric in ("clicks", "clicks"), ("purchases", "credited_purchases"):
        home, product = get_breakdown(log, metric, "placement")
        assert min(home, product) > 0
        total = sum(get_metric_series(log, total_metric))
        assert home + product == total == sum(get_breakdown(log, metric, "rank"))


def test_product_pages_and_ctr_are_unavailable_under_first_choice():
    with pytest.raises(market.InputError, match="needs visitors who can decline"):
        market.run(load_small_scenario(site__product={"slate": 2}))
    with pytest.raises(market.InputError, match="this log has no clicks"):
        market.metrics(market.run(load_small_scenario()), "ctr")


def test_study_baseline_shows_no_slate_on_any_page():
    study = market.compare(
        load_small_scenario("storefront"), ["popular"], objective="clicks", seeds=1, jobs=1
    )
    assert study.log("none").impressions.is_empty()
    assert study.per_seed("none").tolist() == [0]
    assert "product" in study.log("popular").impressions["placement"]
