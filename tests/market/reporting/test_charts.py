"""The titles, labels and errors of the charts in `market.charts`."""

import io
import re

import polars as pl
import pytest

import market
from market import charts
from market.reporting.charts.style import plot_bars
from tests.market.reporting.support import FailingInSmallCatalog
from tests.support import load_small_scenario


@pytest.fixture(scope="module")
def log():
    return market.run(load_small_scenario("storefront"))


@pytest.fixture(scope="module")
def failed_market_study():
    strategies = {"my_a": FailingInSmallCatalog, "my_b": FailingInSmallCatalog}
    vary = {"items.count": [15, 45]}
    return market.compare(load_small_scenario("storefront"), strategies, vary=vary, seeds=1, jobs=1)


def render_texts(chart):
    """Return the strings that the rendered chart shows."""
    image = io.StringIO()
    chart.save(image, format="svg")
    return re.findall(r"<text[^>]*>([^<]*)</text>", image.getvalue())


def get_title(chart):
    return chart.to_dict(validate=False)["title"]["text"]


def test_sweep_axis_shows_the_exact_values(failed_market_study):
    assert {"15", "45"} <= set(render_texts(charts.sweep(failed_market_study, metric="gini")))


def test_bar_axis_gives_each_tick_its_own_prefix():
    rows = pl.DataFrame({"bar": "a", "series": "a", "mean": 1900, "low": 1800, "high": 2000})
    chart = plot_bars(rows, ["a"], title="Title", x_title="x", subtitle="")
    assert {"0", "500", "1k"} <= set(render_texts(chart))


def test_differences_keeps_labels_and_states_the_unit(failed_market_study):
    texts = render_texts(charts.differences(failed_market_study))
    assert {"Difference from my_a", "difference in revenue per step"} <= set(texts)


def test_differences_does_not_name_one_of_several_baselines():
    strategies = ["item-cf", "random", "popular"]
    scenario = load_small_scenario("umeda2009-4", steps=10, site__slate=1)
    vary = {"consumers.prior_ratings": [0, 5]}
    study = market.compare(scenario, strategies, vary=vary, seeds=1, jobs=1)
    assert set(study.summary["baseline"]) == {"item-cf", "random"}
    assert get_title(charts.differences(study)) == "Difference from each market's baseline"


def test_legend_marks_failed_strategies(failed_market_study):
    assert "my_a (failed)" in render_texts(charts.curves(failed_market_study))


@pytest.mark.parametrize(
    "name", ["cold_start", "long_tail", "ranks", "ratings_per_item", "segments", "sellers"]
)
def test_chart_of_a_failed_first_market_names_the_failure(failed_market_study, name):
    with pytest.raises(market.InputError, match=r"first market.*too few items"):
        getattr(charts, name)(failed_market_study)


@pytest.mark.parametrize("plot", [charts.differences, charts.sweep])
def test_comparison_chart_rejects_a_single_run(log, plot):
    with pytest.raises(market.InputError, match="this chart needs a study"):
        plot(log)


@pytest.mark.parametrize("plot", [charts.abtest, charts.validation])
def test_diagnostic_chart_rejects_a_run(log, plot):
    with pytest.raises(market.InputError, match="source must be a"):
        plot(log)


def test_curves_of_a_run_default_to_its_objective(log):
    assert get_title(charts.curves(log)) == "Revenue by step"


def test_cold_start_does_not_default_to_a_total(log):
    study = market.compare(load_small_scenario("storefront"), ["random"], seeds=1, jobs=1)
    for source in log, study:
        assert get_title(charts.cold_start(source)) == "Cold start: precision by visit"


def test_long_tail_excludes_items_launched_after_the_window():
    scenario = load_small_scenario(dynamics={"launches": {"at": [6], "count": 20}})
    study = market.compare(scenario, ["random"], window=(1, 5), seeds=1, jobs=1)
    points = pl.read_csv(io.StringIO(charts.long_tail(study).data["values"]))
    # The 20 items on sale all sell, so only the last of them completes the total.
    assert points.filter(x=90)["mean"].item() < 100
