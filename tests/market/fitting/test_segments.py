"""Imported segments in a fitted market's runs, metrics and reports."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import market
from market.experiments.comparison.findings import build_findings
from market.experiments.comparison.verdict import format_side_effects
from market.fitting.dataset import read_dataset
from market.fitting.splitting import split_by_time
from market.measures.aggregation import LogView
from market.reporting.charts.data import load_analysis
from tests.market.fitting.histories import START
from tests.support import load_small_scenario

pytestmark = pytest.mark.slow

MARKUP = "<img src=x>"
TIERS = [MARKUP, "=1+1", "new"]
NAMES = [MARKUP, "=1+1", "new (tier)"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with `history` and its fit `shop.toml`. Consumer `n` is in the tier `n % 3`."""
    directory = tmp_path_factory.mktemp("segments")
    rng = np.random.default_rng(0)
    rows = [
        (str(consumer), f"i{item}", START + timedelta(day), 1.0 + item, TIERS[consumer % 3])
        for day in range(30)
        for consumer in 200 - rng.choice(20 + 3 * day, 12, replace=False)
        for item in set(3 * rng.integers(0, 15, 3) + consumer % 3)
    ]
    orders = pl.DataFrame(rows, ["user", "item", "date", "price", "tier"], orient="row")
    history = market.import_history(orders, directory / "history", segment="tier")
    market.fit(history, directory / "shop.toml")
    return directory


@pytest.fixture(scope="module")
def log(directory):
    return market.run(directory / "shop.toml", "popular", values={"steps": 8})


@pytest.mark.parametrize("count", [30, 200])
def test_every_consumer_has_segment_of_their_template(directory, count):
    scenario = market.load_scenario(directory / "shop.toml", {"consumers.count": count})
    simulation = market.Simulation(scenario, "none")
    labels = scenario.fitted.parameters.dataset.consumer_labels
    template_ids = simulation.world.preferences.consumer_template_ids
    consumers = simulation.run(until=1).consumers
    assert set(consumers["segment"]) == {"existing", "new"}
    expected = [NAMES[int(labels[index]) % 3] for index in template_ids]
    assert consumers["history_segment"].to_list() == expected


def test_segments_follow_consumers_through_split_and_refit(directory, log):
    train = split_by_time(read_dataset(market.read_log(directory / "history"))).train
    assert train.segments == [NAMES[int(label) % 3] for label in train.consumer_labels]
    refit = read_dataset(log)
    ids = log.purchases.filter(pl.col("step") > 0)["consumer"].unique().sort()
    assert refit.segments == log.consumers["history_segment"].gather(ids).to_list()


@pytest.mark.parametrize("by", [None, "visit", "rank"])
def test_every_metric_has_both_kinds_of_segment(log, by):
    actual = market.metrics(log, "all", by=by)
    assert actual["segment"].unique(maintain_order=True).to_list() == [
        *("all", "existing", "new"),
        *NAMES,
    ]
    for column in "segment", "history_segment":
        consumers = log.consumers.with_columns(segment=column).drop("history_segment")
        expected = market.metrics(LogView(log, {"consumers": consumers.lazy()}), "all", by=by)
        is_included = pl.col("segment").is_in(["all", *consumers["segment"]])
        assert_frame_equal(actual.filter(is_included), expected)


@pytest.mark.parametrize("by", ["consumer", "cohort"])
def test_breakdown_of_consumers_counts_each_once(log, by):
    expected = market.metrics(log, "revenue").filter(segment="all")["value"].sum()
    assert market.metrics(log, "revenue", by=by)["value"].sum() == pytest.approx(expected)


def test_scenario_segment_cannot_have_imported_name(directory):
    overrides = {"consumers.segments.=1+1": {"per_step": 1}}
    with pytest.raises(market.InputError, match="has the name of an imported segment"):
        market.run(directory / "shop.toml", "none", values=overrides)


def test_verdict_gives_no_figure_for_inconclusive_segment_among_many():
    segments = {name: {"count": 6} for name in "abcd"} | {"e": {"count": 6, "prior_ratings": 20}}
    scenario = load_small_scenario(consumers__segments=segments)
    # Both strategies serve the segment "e" at random.
    study = market.compare(scenario, ["random", "oracle+random@own=20"], seeds=5, jobs=1)
    analysis = load_analysis(study)
    (paragraph,) = format_side_effects(analysis, build_findings(analysis))
    assert "utility for a consumers is" in paragraph
    assert paragraph.endswith("we cannot separate the two for e.")


def test_study_reports_segment_names_as_text(cli, directory, tmp_path):
    flags = ["--seeds", "2", "--jobs", "1", "--set", "steps=4", "--out", "study"]
    assert cli("compare", str(directory / "shop.toml"), "popular", "random", *flags).code == 0
    segments = set(pl.read_csv(tmp_path / "study" / "summary.csv")["segment"])
    assert segments == {"all", "existing", "new", MARKUP, "'=1+1", "new (tier)"}
    assert cli("report", "study").code == 0
    page = (tmp_path / "study" / "report.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert MARKUP not in page
