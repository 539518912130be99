"""`import_impressions`, and off-policy estimates from its log."""

import io
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import market

HEADER = "timestamp,item_id,position,click,propensity_score\n"


def make_impressions(count=600):
    rng = np.random.default_rng(0)
    probabilities = np.array([0.5, 0.3, 0.2])
    item = rng.choice(3, count, p=probabilities)
    return pl.DataFrame(
        {
            "timestamp": [f"2024-03-{1 + n * 3 // count:02} 10:00:00" for n in range(count)],
            "item_id": np.array(["hat", "cap", "bag"])[item],
            "position": rng.integers(1, 3, count),
            "click": (rng.random(count) < 0.1 + 0.2 * item).astype(int),
            "propensity_score": probabilities[item],
        }
    )


@pytest.mark.parametrize("consumers", [None, ["ann", "bo", None] * 200])
def test_ope_estimates_match_direct_computation(cli, consumers):
    rows = make_impressions()
    (rows.with_columns(user_id=pl.Series(consumers)) if consumers else rows).write_csv(
        "impressions.csv"
    )
    result = cli("import", "--impressions", "impressions.csv", "--out", "log")
    assert result.code == 0
    assert "600  impressions kept" in result.out
    assert len(market.read_log("log").consumers) == (202 if consumers else 600)

    estimates = pl.read_csv(io.StringIO(cli("ope", "log", "random", "--format", "csv").out))
    weights = 1 / 3 / rows["propensity_score"]
    weighted_clicks = (weights * rows["click"]).sum()
    assert estimates["estimate"][:2].to_list() == pytest.approx(
        [weighted_clicks / 600, weighted_clicks / weights.sum()]
    )
    assert estimates["ess"][0] == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert "rules out the form slate" in cli("ope", "log", "random", "--form", "slate").err


def test_invalid_number_is_rejected_in_row_without_consumer():
    rows = pl.DataFrame(
        {"user": ["ann", None], "item": "a", "position": 1, "click": 0, "propensity": ["1", "1/2"]}
    )
    with pytest.raises(market.InputError, match="'1/2' in 'propensity' is not a number"):
        market.import_impressions(rows)


def test_target_strategy_sees_only_earlier_clicks():
    sizes_by_step = {}

    class Spy:
        def recommend(self, history, consumers, k, rng):
            sizes_by_step[history.step] = len(history), len(history.impressions)
            return np.tile(np.arange(k), (len(consumers), 1))

    rows = make_impressions()
    market.ope(market.import_impressions(rows), Spy)
    assert sizes_by_step == {
        day + 1: (rows["click"][: 200 * day].sum(), 200 * day) for day in range(3)
    }


def test_inconsistent_propensities_withhold_estimate():
    halved = make_impressions().with_columns(pl.col("propensity_score") / 2)
    estimates = market.ope(market.import_impressions(halved), "random")
    assert estimates["estimate"].is_null().all()
    assert "must be wrong" in estimates["withheld"][0]


def test_alternative_headers_and_formats_give_same_log(cli):
    rows = make_impressions(60)
    variant = rows.reverse().select(
        Slot=pl.col("position") - 1,
        SKU="item_id",
        Clicked=pl.when(click=1).then(pl.lit("yes")),
        pscore="propensity_score",
        Date="timestamp",
    )
    variant.write_csv("variant.csv", separator=";", decimal_comma=True)
    log = market.import_impressions("variant.csv", "log")
    columns = "step", "rank", "item", "clicked", "propensity"
    expected = market.import_impressions(rows).impressions
    assert sorted(log.impressions.select(columns).rows()) == sorted(expected.select(columns).rows())
    assert (cli("metrics", "log").code, cli("report", "log").code) == (0, 0)
    assert "60 impressions" in Path("log/report.html").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "2024-03-01,a,1,0,0", "'propensity_score' must be > 0 and <= 1, got 0;"),
        (HEADER + "2024-03-01,a,1,0,25", "each propensity .* got 25;.*--propensity"),
        (HEADER + "2024-03-01,a,1,3,0.5", "each click .* got '3';.*--click"),
        (HEADER + "2024-03-01,a,1,0,0.5\n2024-03-01,a,1,,0.5", "each click .* got a missing value"),
        (HEADER + "2024-03-01,a,1.5,0,0.5", "each position .* got 1.5;.*--position"),
        (HEADER + "2024-03-01,a,5000,0,0.5", "from 0 to 1,000, got 5000"),
        ("item,position,click,p\na,1,0,0.5", "(?s)no propensity column.*'p' "),
    ],
)
def test_invalid_file_is_rejected(tmp_path, text, message):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(market.InputError, match=message):
        market.import_impressions(tmp_path / "bad.csv")


def test_randomized_impressions_default_to_uniform_propensities():
    rows = make_impressions(60)
    log = market.import_impressions(rows.drop("position", "propensity_score"), randomized=True)
    assert log.manifest.details["randomized"] is True
    assert log.impressions.select("rank", "propensity").unique().rows() == [
        (1, pytest.approx(1 / 3))
    ]
    logged = market.import_impressions(rows, randomized=True).impressions["propensity"]
    assert sorted(logged) == pytest.approx(sorted(rows["propensity_score"]))
