"""Built-in and custom metrics under each breakdown."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import market
from market.log.schema import VISIT_ITEM_KEY, VISIT_KEY
from market.measures.aggregation import Window
from market.measures.breakdowns import compute_consumer_means
from market.measures.registry import BUILTIN_METRICS
from tests.support import load_small_scenario


@pytest.fixture(scope="module")
def click_log():
    scenario = load_small_scenario(
        "storefront", consumers__count=300, consumers__repeats=True, items__count=25
    )
    return market.run(scenario, "popular")


def scan_clicks(log):
    purchases = log.scan("purchases").select(*VISIT_ITEM_KEY, purchased=True)
    clicks = log.scan("impressions").filter("clicked")
    return clicks.join(purchases, VISIT_ITEM_KEY, "left").fill_null(False)


@market.metric(of_items=True)
def converted_clicks(log):
    return market.by_step(log, scan_clicks(log), pl.col("purchased").sum())


@market.metric(of_items=True)
def repeat_share(log):
    rows = log.purchases.with_columns(is_repeat=~pl.struct("consumer", "item").is_first_distinct())
    return market.by_step(log, rows, pl.col("is_repeat").mean())


def sum_by_group(rows, by, column):
    """Return the nonzero sums of `column`, by the value of `by`."""
    sums = rows.group_by(by).agg(pl.sum(column)).drop_nulls()
    return {group: total for group, total in sums.rows() if total}


def test_by_item_has_a_row_at_each_increase_and_at_the_end(tiny_log):
    table = market.metrics(tiny_log, by="item").filter(segment="all")
    rows = table.select("step", "item", "value").rows()
    assert rows == [(1, 0, 2), (1, 3, 1), (2, 0, 2), (2, 1, 0), (2, 2, 1), (2, 3, 1)]


def test_by_visit_numbers_each_consumers_visits(tiny_log):
    table = market.metrics(tiny_log, "utility", by="visit").filter(segment="b")
    assert table.select("visit", "value").rows() == [(1, 0.2), (2, 0.1)]


def test_by_visit_skips_the_steps_between_visits():
    log = market.run(load_small_scenario("umeda2009-4", steps=10))
    first_visits = log.visits.unique("consumer", keep="first").select(VISIT_KEY)
    expected = log.impressions.join(first_visits, VISIT_KEY)["relevant"].mean()
    assert market.metrics(log, "precision", by="visit")["value"][0] == pytest.approx(expected)


def test_by_cohort_and_by_arm_group_consumers():
    scenario = load_small_scenario(
        consumers__segments__late={"count": 10, "joins": 4},
        site__arms={"all": {"strategy": "random"}, "B": {"strategy": "none"}},
    )
    log = market.run(scenario)
    by_cohort = market.metrics(log, "visits", by="cohort").filter(step=4)
    assert by_cohort.select("cohort", "value").rows() == [(1, 20), (4, 10)]
    by_arm = market.metrics(log, "impressions", by="arm").filter(step=6)
    assert by_arm.select("arm", "value").rows() == [("B", 0), ("all", 15)]


def test_by_segment_is_the_default_table_and_requires_segments():
    log = market.run(load_small_scenario(consumers__segments={"few": {"share": 0.5}}))
    assert market.metrics(log, by="segment").equals(market.metrics(log))
    with pytest.raises(market.InputError, match=r"no segments.*consumers\.segments\.NAME"):
        market.metrics(market.run(load_small_scenario()), by="segment")


def test_by_consumer_has_a_row_for_each_visit(launch_log):
    rows = market.metrics(launch_log, "revenue", by="consumer")
    assert_frame_equal(rows.select(VISIT_KEY), launch_log.visits.select(VISIT_KEY).sort(pl.all()))


def test_consumer_means_impute_zero_for_sums_but_not_for_means(launch_log):
    purchases = launch_log.purchases.filter(pl.col("step") >= 9)
    [revenue] = compute_consumer_means(launch_log, BUILTIN_METRICS["revenue"], [Window(9, 10)])
    [utility] = compute_consumer_means(launch_log, BUILTIN_METRICS["utility"], [Window(9, 10)])
    total_revenue = np.bincount(purchases["consumer"], purchases["price"], minlength=30)
    assert revenue["value"].to_list() == pytest.approx(total_revenue / 2)
    assert len(utility) == purchases["consumer"].n_unique() < 30


@pytest.mark.parametrize("by", ["visit", "age", "cohort", "consumer"])
def test_breakdown_counts_only_events_in_the_window(launch_log, by):
    purchases = launch_log.purchases.filter(pl.col("step").is_between(4, 8))
    if by == "age":
        purchases = purchases.join(launch_log.items.filter(pl.col("launched") > 0), "item")
    table = market.metrics(launch_log, "purchases", by=by, window=(4, 8))
    assert table["value"].sum() == len(purchases) > 0


def test_by_age_counts_an_item_only_at_its_ages_in_the_window(launch_log):
    step_at_age_3 = pl.col("launched") + 2
    items = launch_log.items.filter(pl.col("launched") > 0, step_at_age_3.is_between(6, 8))
    impressions = launch_log.impressions.join(items, "item").filter(step=step_at_age_3)
    table = market.metrics(launch_log, "impressions_per_item", by="age", window=(6, 8))
    assert table.filter(age=3)["value"].item() == pytest.approx(len(impressions) / len(items))


@pytest.mark.parametrize("by", ["placement", "rank"])
def test_pooled_steps_keep_joins_within_one_visit(click_log, by):
    table = market.metrics(click_log, converted_clicks, by=by).filter(segment="all")
    expected = sum_by_group(scan_clicks(click_log).collect(), by, "purchased")
    assert sum_by_group(table, by, "value") == expected


def test_by_seller_keeps_joins_within_one_consumer():
    log = market.run(load_small_scenario("marketplace", consumers__count=300), "popular")

    @market.metric(of_items=True)
    def converted_impressions(log):
        return market.by_step(log, log.impressions.join(log.purchases, VISIT_ITEM_KEY), pl.len())

    rows = log.impressions.join(log.purchases, VISIT_ITEM_KEY).join(log.items, "item")
    expected = sum_by_group(rows.with_columns(count=1), "seller", "count")
    table = market.metrics(log, converted_impressions, by="seller")
    assert sum_by_group(table, "seller", "value") == expected != {}


def test_by_rank_rejects_a_metric_that_reads_earlier_steps(click_log):
    with pytest.raises(market.InputError, match="repeat_share has no value by rank, which pools"):
        market.metrics(click_log, repeat_share, by="rank")


def test_error_for_undecorated_metric_names_the_flag(click_log):
    with pytest.raises(market.InputError, match=r"@market.metric\(of_items=True\)"):
        market.metrics(click_log, converted_clicks.function, by="placement")


def test_command_accepts_one_breakdown_and_notes_that_rank_pools_placements(cli):
    market.run(load_small_scenario("storefront"), out="r")
    assert "one --by at a time" in cli("metrics", "r", "--by", "rank", "--by", "placement").err
    assert "pools all kinds of page" in cli("metrics", "r", "--by", "rank").err


@pytest.mark.parametrize(
    ("name", "by"),
    [("ratings", "item"), ("caused_revenue", "placement"), ("pages", "rank"), ("novelty", "rank")],
)
def test_renamed_builtin_metric_keeps_its_breakdowns(click_log, name, by):
    expected = market.metrics(click_log, name, by=by).with_columns(metric=pl.lit("renamed"))
    assert_frame_equal(market.metrics(click_log, {"renamed": name}, by=by), expected)


def test_list_of_breakdowns_is_rejected(tiny_log):
    with pytest.raises(market.InputError, match=r"by must be .*seller"):
        market.metrics(tiny_log, by=["seller", "rank"])
