from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

import market
from market.cli.analysis import score_offline
from market.experiments.comparison.study import get_analysis
from market.reporting.study_summary import build_offline_table
from strategies import Scorer
from tests.support import load_small_scenario

# Rows of (consumer, item, day). Each consumer purchases a, and two items that nobody else does.
# Items b, c and d have four, three and one purchases.
TRAIN_ROWS = [
    *((consumer, "a", consumer % 4) for consumer in range(6)),
    *((consumer, f"own{consumer}{day}", day) for consumer in range(6) for day in (0, 3)),
    *((consumer, "b", 1) for consumer in (2, 3, 4, 5)),
    *((consumer, "c", 2) for consumer in (3, 4, 5)),
    (5, "d", 2),
]
TEST_ROWS = [(0, "c", 4), (0, "d", 4), (1, "b", 4), (1, "unseen", 4), (9, "a", 4), (9, "b", 4)]


def make_interactions(low_rated_pairs=()):
    """Return orders, or ratings if any (consumer, item) pairs are to have a low rating."""
    rows = []
    for consumer, item, day in TRAIN_ROWS + TEST_ROWS:
        rating = 1 if (consumer, item) in low_rated_pairs else 4
        rows.append((str(consumer), item, datetime(2024, 1, 1) + timedelta(day), rating))
    frame = pl.DataFrame(rows, ["user", "item", "date", "rating"], orient="row")
    return frame if low_rated_pairs else frame.drop("rating")


def make_spy(histories):
    """Return a strategy class that appends each history that it scores to `histories`."""

    class Spy(Scorer):
        def score(self, history, consumers, rng):
            histories.append(history)
            return np.zeros(history.n_items)

    return Spy


def test_offline_scores_match_hand_calculation():
    # Both test consumers get the slate [b, c]. One purchases c and d, and the other b.
    log = market.import_history(make_interactions())
    row = market.offline(log, ["popular"], k=2).row(0, named=True)
    rank_2_discount = 1 / np.log2(3)
    ndcg = (rank_2_discount / (1 + rank_2_discount) + 1) / 2
    expected = {"ndcg": ndcg, "recall": 0.75, "precision": 0.5, "consumers": 2, "reason": None}
    assert row == pytest.approx({"strategy": "popular"} | expected)


def test_offline_does_not_count_low_rating_as_hit():
    log = market.import_history(make_interactions(low_rated_pairs=[(1, "b")]))
    scores = market.offline(log, ["popular"], k=2)
    assert scores.select("recall", "consumers").row(0) == (0.5, 1)


def test_offline_history_has_only_training_period():
    calls = []

    class Spy(Scorer):
        def __init__(self, tag="none"):
            self.tag = tag

        def score(self, history, consumers, rng):
            calls.append((self.tag, len(history), history.n_consumers, history.n_items))
            return np.zeros(history.n_items)

    market.offline(market.import_history(make_interactions()), [Spy], values={"Spy.tag": "set"})
    market.offline(market.import_history(make_interactions()), [Spy("object")])
    assert calls == [(tag, len(TRAIN_ROWS), 6, 16) for tag in ("set", "object")]


@pytest.mark.slow
def test_offline_scores_of_fitted_scenario_equal_those_of_its_log(tmp_path, capsys):
    log = market.import_history(make_interactions(), tmp_path / "history")
    specs = ["oracle", "item-cf,neighbors=3", "popular+user-cf@3", "none", "popular"]
    scores = market.offline(tmp_path / "history", specs)
    assert scores["strategy"].to_list() == specs
    assert scores["ndcg"].is_null().to_list() == [True, False, True, True, False]
    assert scores.equals(market.offline(market.fit(log, tmp_path / "shop.toml"), specs))
    assert scores["reason"].is_null().equals(scores["ndcg"].is_not_null())

    score_offline(tmp_path / "shop.toml", ["popular", "linucb"])
    _, *_, popular_line, linucb_line = capsys.readouterr().out.splitlines()
    assert f"{scores['ndcg'][-1]:.4f}" in popular_line
    assert "needs consumer features" in linucb_line


@pytest.mark.slow
def test_study_reports_reason_for_missing_offline_score(tmp_path):
    class FailsOffline(Scorer):
        def score(self, history, consumers, rng):
            assert "unseen" in history.item_labels, "missing item label"
            return np.zeros(history.n_items)

    scenario = market.fit(market.import_history(make_interactions()), tmp_path / "shop.toml")
    strategies = ["popular", FailsOffline, "popular+random@2"]
    study = market.compare(
        scenario, strategies, seeds=1, jobs=1, sensitivity=False, values={"steps": 2}
    )
    reasons = [row[-1] for row in build_offline_table(get_analysis(study)).rows]
    popular_reason, failure_reason, schedule_reason = reasons
    assert not popular_reason
    assert "missing item label" in failure_reason
    assert "a schedule" in schedule_reason


@pytest.mark.slow
def test_history_has_labels_and_item_features_offline_and_in_run(tmp_path):
    is_rare = pl.col("item").str.starts_with("own")
    orders = make_interactions().with_columns(
        category=pl.when(is_rare).then(pl.lit("rare")).otherwise(pl.lit("staple")),
        title=pl.when(pl.col("item") == "a").then(pl.lit("Red mug")).otherwise(pl.lit("Blue mug")),
    )
    # The rows are reversed, so that the offline split must renumber the items.
    scenario = market.fit(market.import_history(orders.reverse()), tmp_path / "shop.toml")
    histories = []
    market.offline(scenario, [make_spy(histories)])
    market.run(scenario, make_spy(histories), values={"steps": 1})
    for history, rows in (histories[0], TRAIN_ROWS), (histories[-1], TRAIN_ROWS + TEST_ROWS):
        consumer_labels = history.consumer_labels[history.consumers]
        pairs = zip(consumer_labels, history.item_labels[history.items], strict=True)
        assert sorted(pairs) == sorted((str(consumer), item) for consumer, item, _ in rows)
        assert history.steps.min() < history.steps.max() == 0
        features = dict(zip(history.item_labels, history.item_features.tolist(), strict=True))
        assert features["a"] != features["b"] == features["c"] != features["own00"]


def test_offline_attributes_of_fitted_scenario_match_live_attributes(tmp_path):
    orders = make_interactions().with_columns(
        price=pl.col("item").str.len_chars() + 0.5,
        seller=pl.col("item").replace_strict(
            {"a": "Zenith", "b": "Acme", "unseen": "Mid"}, default=None
        ),
        category=pl.col("item").replace_strict(
            {"a": "tea", "c": "jam", "unseen": "oil"}, default=None
        ),
    )
    scenario = market.fit(market.import_history(orders), tmp_path / "shop.toml")
    overrides = {"items.stock": 7}
    histories = []
    market.offline(scenario, [make_spy(histories)], values=overrides)
    live_history = market.Simulation(scenario, values=overrides).history

    (history,) = histories
    assert set(history.attributes) == {"price", "margin", "seller", "category", "stock", "launched"}
    live_items = [live_history.item_labels.tolist().index(label) for label in history.item_labels]
    expected = {name: array[live_items] for name, array in live_history.attributes.items()}
    np.testing.assert_equal(dict(history.attributes), expected)


def test_offline_history_of_run_has_stock_and_launches():
    log = market.run(load_small_scenario("storefront", consumers__count=600, items__stock=1000))
    histories = []
    market.offline(log, [make_spy(histories)])
    (history,) = histories
    sales = log.purchases.filter(pl.col("step").is_between(1, history.step - 1))
    assert history.attributes["stock"].sum() == 1000 * history.n_items - sales["quantity"].sum()
    assert history.attributes["launched"].tolist() == log.items["launched"].to_list()


@pytest.mark.parametrize(("scored_items", "expected"), [(["b", "c"], 0.25), ([], None)])
def test_offline_gives_no_credit_for_fallback(scored_items, expected):
    class Partial(Scorer):
        def score(self, history, consumers, rng):
            return np.where(np.isin(history.item_labels, scored_items), 1.0, np.nan)

    scores = market.offline(market.import_history(make_interactions()), [Partial], k=4)
    # Each test consumer has one hit among b and c, so the precision is 1 / 4.
    assert scores["precision"][0] == expected
    assert scores["reason"][0] == (
        None if expected else "it recommends nothing to any test consumer"
    )


def test_offline_withholds_score_of_bandit_without_impressions():
    log = market.import_history(make_interactions())
    for reason in market.offline(log, ["thompson", "diverse,base=thompson"])["reason"]:
        assert "learns from impressions" in reason


def test_offline_history_of_run_leaves_no_step_to_explore_for():
    histories = []
    market.offline(market.run(load_small_scenario(), "random"), [make_spy(histories)])
    assert histories[0].last_step is None


def test_offline_rejects_invalid_input():
    log = market.import_history(make_interactions())
    for source, options, message in [
        (market.load_scenario("yamashita2009"), {}, "not a fitted market"),
        (log, {"k": 0}, "k must be"),
        (log, {"values": {"steps": 3}}, "scenario's key"),
        (log, {"values": {"popular.bye": 3}}, "unknown parameter"),
        (log, {"values": {"mf.factors": 3}}, "no strategy here is mf"),
    ]:
        with pytest.raises(market.InputError, match=message):
            market.offline(source, ["popular"], **options)
