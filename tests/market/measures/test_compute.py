"""`market.metrics` with windows, and with a user's metrics."""

from functools import partial

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import market
from market.measures.formulas import compute_gini
from market.measures.registry import BUILTIN_METRICS
from tests.support import get_metric_series, load_small_scenario


def compute_rating_share(log, rating):
    return market.by_step(log, log.purchases, (pl.col("rating") == rating).mean())


def test_window_restarts_running_metrics_and_keeps_the_others(launch_log):
    in_window = pl.col("step").is_between(4, 8)
    windowed = market.metrics(launch_log, "all", window=(4, 8))
    purchased_items = launch_log.purchases.filter(in_window)["item"]
    is_launched = (launch_log.items["launched"] <= 8).to_numpy(allow_copy=True).astype(bool)
    sales = np.bincount(purchased_items, minlength=40)[is_launched]
    last_values = dict(windowed.filter(step=8).select("metric", "value").rows())
    assert last_values["gini"] == pytest.approx(compute_gini(sales))
    assert last_values["ratings"] == len(purchased_items)
    assert last_values["active_consumers"] == 30

    running_names = [name for name, metric in BUILTIN_METRICS.items() if metric.running]
    is_per_step = ~pl.col("metric").is_in(running_names)
    expected = market.metrics(launch_log, "all").filter(is_per_step, in_window)
    assert_frame_equal(windowed.filter(is_per_step), expected)


@pytest.mark.parametrize(
    ("window", "message"),
    [("3", "FIRST:LAST"), ("0:3", "first step must be"), ("4:3", "from 4 to 6"), (":7", "1 to 6")],
)
def test_invalid_window_is_rejected(cli, window, message):
    market.run(load_small_scenario(), "random", out="a")
    result = cli("metrics", "a", "--window", window)
    assert result.code == 2
    assert message in result.err


def test_custom_metric_loads_from_plugin_or_file(tiny_log, install):
    source = "import market, polars as pl\ndef best(log):\n"
    source += "    return market.by_step(log, log.purchases, pl.col('utility').max())"
    directory = install("custom_metric", source, "[recmarket.metrics]\nbest = custom_metric:best")
    assert get_metric_series(tiny_log, "best") == [0.6, 0.1]
    assert get_metric_series(tiny_log, f"{directory}/custom_metric.py:best") == [0.6, 0.1]


def test_custom_metric_with_invalid_result_or_exception_is_reported(tiny_log):
    with pytest.raises(market.InputError, match="frame with step and value"):
        market.metrics(tiny_log, lambda log: 3)
    with pytest.raises(market.RunError, match="metric <lambda>: ZeroDivisionError"):
        market.metrics(tiny_log, lambda log: 1 / 0)


def test_dict_keys_name_metrics(launch_log):
    fives = partial(compute_rating_share, rating=5)
    ones = partial(compute_rating_share, rating=1)
    table = market.metrics(launch_log, {"fives": fives, "ones": ones})
    values = table.filter(metric="ones")["value"].to_list()
    assert values == get_metric_series(launch_log, ones)
    assert values != get_metric_series(launch_log, fives)
    with pytest.raises(market.InputError, match="name metrics with a dict"):
        market.metrics(launch_log, [fives, ones])


def test_csv_output_is_deterministic(cli):
    scenario = load_small_scenario(consumers__count=1500, site__slate=5, items__price=3)
    market.run(scenario, "random", out="a")
    outputs = {cli("metrics", "a", "--metric", "all", "--format", "csv").out for _ in range(3)}
    assert len(outputs) == 1


@pytest.mark.parametrize("value", ["utility", pl.col("utility")])
def test_by_step_rejects_a_value_that_is_not_an_aggregation(tiny_log, value):
    with pytest.raises(market.InputError, match=r"by_step: value must .*utility"):
        market.by_step(tiny_log, tiny_log.purchases, value)
