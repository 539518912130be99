import numpy as np
import polars as pl
import pytest

import market
from market.log.events import apply_labels
from strategies import Scorer
from strategies.basic import Popular
from tests.market.reporting.titled_shop import CONSUMER_PREFIX, MARKUP, fit_shop, generate_orders
from tests.support import SMALL_FLAGS, load_small_scenario

pytestmark = pytest.mark.slow


class OneItem(Scorer):
    """Scores one item, and leaves the other positions to the fallback."""

    def __init__(self, item=0):
        self.item = item

    def score(self, history, consumers, rng):
        return np.where(np.arange(history.n_items) == self.item, 1.0, np.nan)


def get_logged_slate(log, consumer, step):
    impressions = apply_labels(log, log.impressions.filter(consumer=consumer, step=step, page=1))
    return impressions.select("rank", pl.col("item").cast(pl.String), "fallback").rows()


@pytest.mark.parametrize("strategy", ["item-cf", "random", "popular,explore=0.5", OneItem, "none"])
def test_preview_equals_first_step_of_run(strategy):
    log = market.restore_labels(market.run(fit_shop(), strategy, seed=2), fit_shop())
    for consumer in log.visits.filter(step=1)["consumer"].gather([0, 20]):
        label = log.consumers["label"][consumer]
        preview = market.preview_slates(fit_shop(), [strategy], consumer=label, seed=2)
        actual = preview.slates.select("rank", "item", "fallback").rows()
        assert actual == get_logged_slate(log, consumer, 1)
        assert len(actual) == (0 if strategy == "none" else 4)


def test_preview_serves_consumer_who_does_not_visit():
    log = market.restore_labels(market.run(fit_shop()), fit_shop())
    absent = log.consumers.join(log.visits.filter(step=1), "consumer", "anti")["label"][0]
    preview = market.preview_slates(
        fit_shop(), {"mine": OneItem}, consumer=absent, values={"OneItem.item": 3}
    )
    assert preview.slates["fallback"].to_list() == [False, True, True, True]
    assert preview.slates.row(0, named=True)["item"] == log.items["label"][3]
    assert preview.slates["strategy"].unique().to_list() == ["mine"]


def test_preview_lists_real_purchases_with_titles_and_prices():
    preview = market.preview_slates(fit_shop(), "item-cf")
    orders = generate_orders().filter(customer=preview.consumer)
    expected = orders.group_by("sku", "price").agg(pl.col("date").dt.week().n_unique())
    assert {*preview.purchases.select("item", "price", "purchase_count").rows()} == {
        *expected.rows()
    }
    assert preview.purchases["last_step"].is_sorted(descending=True)
    assert preview.purchases["last_step"][0] == orders["date"].dt.week().max() - 12
    assert preview.slates["title"].str.starts_with(MARKUP).all()
    counts = dict(expected.select("sku", "date").rows())
    for item, count in preview.slates.select("item", "purchase_count").rows():
        assert count == counts.get(item, 0)


def test_synthetic_preview_equals_switch_on_last_step():
    scenario = load_small_scenario("storefront", site__strategy="random")
    log = market.run(scenario, "random+user-cf@6")
    consumer = log.visits.filter(step=6)["consumer"][0]
    preview = market.preview_slates(scenario, ["popular", "user-cf"], consumer=consumer)
    slate = preview.slates.filter(strategy="user-cf").select("rank", "item", "fallback")
    assert slate.rows() == get_logged_slate(log, consumer, 6) != []
    purchases = log.purchases.filter(pl.col("step") < 6, consumer=consumer)
    assert preview.purchases["purchase_count"].sum() == len(purchases)


def test_preview_matches_id_that_was_exported_as_float():
    assert market.preview_slates(load_small_scenario(), "random", consumer="7.0").consumer == "7"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"consumer": "nobody"},
            f"no consumer 'nobody'; the history's ids look like '{CONSUMER_PREFIX}",
        ),
        (
            {"consumer": f"{CONSUMER_PREFIX}5", "values": {"consumers.count": 1}},
            "not in the sample, so set consumers.count to 120",
        ),
        (
            {"consumer": f"{CONSUMER_PREFIX}5", "values": {"consumers.joins": 2}},
            "is not in the market on step 1",
        ),
        ({"values": {"site.cart.slate": 2, "site.placement": "cart"}}, "only the home page"),
        ({"step": 4}, "step must be"),
        ({"values": {"mf.factors": 4}}, "no strategy here is mf"),
    ],
)
def test_preview_rejects_bad_input(options, message):
    with pytest.raises(market.InputError, match=message):
        market.preview_slates(fit_shop(), "popular", **options)


@pytest.mark.parametrize(("strategies", "message"), [([], "empty"), (["mf", "mf"], "twice")])
def test_preview_needs_distinct_strategies(strategies, message):
    with pytest.raises(market.InputError, match=message):
        market.preview_slates(load_small_scenario(), strategies)


def test_slates_command_prints_purchases_and_marks_fallback(cli):
    result = cli("slates", "yamashita2009", "Today=none", "user-cf", "--step", 1, *SMALL_FLAGS)
    assert result.code == 0
    assert "bought 0 items before step 1." in result.out
    assert "Today:\n(empty)" in result.out
    assert result.out.rstrip().endswith("fallback")


def test_single_strategy_class_needs_no_list():
    scenario = load_small_scenario()
    preview = market.preview_slates(scenario, Popular)
    assert preview.slates.equals(market.preview_slates(scenario, [Popular]).slates)
