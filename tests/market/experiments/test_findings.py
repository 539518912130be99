"""The typed findings of a study. test_verdict.py covers their wording."""

import numpy as np
import pytest

import market
from market.experiments.comparison.findings import build_findings
from market.experiments.comparison.study import get_analysis
from market.statistics import Significance, classify_difference
from strategies import Random, Scorer
from strategies.basic import NoSlate
from tests.support import load_small_scenario

pytestmark = pytest.mark.slow


class ServesTwoConsumers(Random):
    fallback = False

    def recommend(self, history, consumers, k, rng):
        slates = super().recommend(history, consumers, k, rng)
        return np.where((consumers < 2)[:, None], slates, -1)


class Failing(Random):
    def __init__(self, max_items: int = 0):
        self.max_items = max_items

    def score(self, history, consumers, rng):
        assert history.n_items <= self.max_items
        return super().score(history, consumers, rng)


class NoScores(Scorer):
    def score(self, history, consumers, rng):
        return np.full(history.n_items, np.nan)


def get_findings(study):
    return build_findings(get_analysis(study))


def get_leaderboard(strategies, scenario=None, **options):
    study = market.compare(scenario or load_small_scenario(), strategies, **options)
    [leaderboard] = get_findings(study).leaderboards
    return leaderboard


@pytest.mark.parametrize("objective", ["utility", "regret"])
def test_significant_leader_is_the_winner(objective):
    study = market.compare(
        load_small_scenario(), ["random", "oracle"], seeds=3, objective=objective
    )
    assert get_findings(study).leaderboards[0].winner == "oracle"
    assert study.summary.filter(metric=objective)["verdict"].to_list() == ["baseline", "better"]


def test_equal_strategies_are_tied():
    board = get_leaderboard({"a": "random", "b": Random}, seeds=3)
    assert (board.winner, board.leader, board.tied) == (None, "a", ["b"])


def test_one_seed_gives_no_winner():
    board = get_leaderboard(["random", "oracle"], seeds=1)
    assert (board.winner, board.tied) == (None, ["random"])


def test_leads_are_ordered_by_score_and_the_rival_is_the_baseline():
    strategies = {"first": "random", "best": "oracle", "second": "oracle,explore=0.5"}
    board = get_leaderboard(strategies, seeds=4)
    assert (board.winner, board.rival, list(board.leads)) == ("best", "first", ["second", "first"])
    assert all(lead.absolute.low > 0 for lead in board.leads.values())


def test_single_strategy_is_compared_across_markets():
    board = get_leaderboard("oracle", vary={"items.count": [10, 200]}, seeds=3)
    assert board.winner == "items.count=200"


def test_sensitivity_finds_an_overturned_winner():
    class Contrarian:
        """Buys the worst item after a good slate, and the best item after a bad one."""

        def choose(self, world, shoppers, draws):
            utility = world.preferences.utility(shoppers.consumers[:, None], np.arange(40)[None, :])
            is_good_slate = utility[np.arange(len(utility)), shoppers.slates[:, 0]] > 0.6
            scores = np.where(is_good_slate[:, None], -utility, utility)
            eligible = world.eligibility.mask(shoppers.consumers)
            return np.where(eligible, scores, -np.inf).argmax(axis=1)

    scenario = load_small_scenario(sensitivity={"consumers.choice": [Contrarian()]})
    board = get_leaderboard(["oracle", "random"], scenario, seeds=8)
    [reversal] = board.reversals
    assert (reversal.key, reversal.rival) == ("consumers.choice", *board.leads)
    assert board.best_probabilities == {"oracle": 0.5, "random": 0.5}


def test_lead_over_no_slate_can_be_inconclusive():
    scenario = load_small_scenario("umeda2009-2", items__price=2, objective="revenue")
    board = get_leaderboard(["random", "popular"], scenario, seeds=3)
    assert classify_difference(board.no_slate_lead.absolute) == Significance.INCONCLUSIVE


def test_strategy_without_scores_has_no_figures_and_cannot_win():
    study = market.compare(load_small_scenario(), [NoScores, "oracle"], seeds=2, objective="gini")
    assert study.per_seed("NoScores").mean() < study.per_seed("oracle").mean()
    findings = get_findings(study)
    [board] = findings.leaderboards
    assert (board.leader, board.baseline, board.withheld) == ("oracle", "oracle", {"NoScores": 1})
    assert findings.valueless_run_count == 0
    rows = study.summary.filter(strategy="NoScores")
    assert set(rows["verdict"]) == {"mostly fallback"}
    assert rows.drop_nulls("mean")["metric"].to_list() == ["fallback_share"]


def test_withheld_strategies_share_one_sentence():
    strategies = {"a": NoScores, "b": NoScores, "oracle": "oracle"}
    verdict = market.compare(load_small_scenario(), strategies, seeds=1, jobs=1).verdict
    assert (
        "a and b left 100% and 100% of their positions to the site's fallback, "
        "so there is no verdict on them."
    ) in verdict


def test_objective_is_total_utility_if_any_market_has_churn():
    scenario = market.Scenario(
        steps=3,
        items=market.Items(count=20),
        consumers=market.Consumers(count=20),
        dynamics={"churn": market.Churn()},
    )
    assert market.load_scenario(scenario, {"dynamics.churn": False}).objective != "total_utility"
    study = market.compare(scenario, "random", vary={"dynamics.churn": [False, True]}, seeds=1)
    assert study.objective == "total_utility"


def test_figures_are_withheld_only_in_the_market_with_fallback():
    study = market.compare(load_small_scenario(), "user-cf", vary={"steps": [1, 6]}, seeds=1)
    [board] = get_findings(study).leaderboards
    assert (list(board.scores), board.withheld) == (["steps=6"], {"steps=1": 1})


def test_fallback_on_product_pages_is_not_attributed_to_the_strategy():
    overrides = {"steps": 1, "site.slate": 1, "site.product.slate": 20}
    strategies = ["oracle", "none", NoScores]
    study = market.compare("storefront", strategies, values=overrides, seeds=2, jobs=1)
    assert study.per_seed("none", "fallback_share").mean() > 0.5
    assert study.per_seed("oracle", "fallback_share").mean() > 0.5
    assert get_findings(study).leaderboards[0].withheld == {"NoScores": 1}


def test_fallback_share_is_found_in_one_segment():
    segments = {"new": {"share": 0.2, "joins": 6}}
    scenario = load_small_scenario(consumers__count=200, consumers__segments=segments)
    remedy = "popular+user-cf@own=1"
    study = market.compare(scenario, ["user-cf", remedy], seeds=2)
    shares = get_findings(study).fallback_shares
    assert (list(shares), list(shares["new"])) == (["new"], ["user-cf"])
    assert study.verdict.endswith("for best sellers, set site.fallback to popular.")
    assert study.per_seed(remedy, "fallback_share", segment="new").max() < 0.5


def test_gain_over_no_slate_does_not_depend_on_naming_none():
    scenario = load_small_scenario("storefront")
    without_none = market.compare(scenario, ["popular"], seeds=2, jobs=1)
    with_none = market.compare(scenario, ["none", "popular"], seeds=2, jobs=1)
    expected, actual = (
        study.summary.filter(strategy="popular", metric="revenue")["over_none"]
        for study in (without_none, with_none)
    )
    assert actual.equals(expected)
    assert with_none.log("no slate").impressions.is_empty()
    assert get_findings(with_none).fixed_specs == {"product": "similar"}
    assert get_findings(without_none).fixed_specs == {}


@pytest.mark.parametrize("strategy", ["none", NoSlate])
def test_labeled_none_is_the_only_baseline(strategy):
    scenario = load_small_scenario(items__price=2, objective="revenue")
    study = market.compare(scenario, {"No recommender": strategy, "none": "random"}, seeds=2)
    rows = study.summary.filter(metric="revenue").select("strategy", "difference", "over_none")
    assert rows.rows() == [("No recommender", None, None), ("none", 60, 60)]
    assert "no slate" not in study.verdict


def test_default_objective_cannot_be_won_by_selling_less():
    class TwoEnthusiasts(market.Preferences):
        def draw(self, n_consumers, n_items, draws):
            return self

        def utility(self, consumers, items):
            return np.where(consumers < 2, 0.9, 0.3) + 0.0 * items

    scenario = market.Scenario(
        steps=4,
        items=market.Items(count=40),
        consumers=market.Consumers(count=30),
        taste=TwoEnthusiasts(),
        site=market.Site(slate=1),
    )
    strategies = ["random", ServesTwoConsumers]
    study = market.compare(scenario, strategies, seeds=2)
    assert study.objective == "utility_per_visit"
    assert get_findings(study).leaderboards[0].winner == "random"
    assert study.summary.filter(metric="purchases")["mean"].to_list() == [30, 2]

    board = get_leaderboard(strategies, scenario, seeds=2, objective="utility")
    assert board.winner == "ServesTwoConsumers"
    assert board.leads["random"].relative.mean == pytest.approx(0.9 / 0.34 - 1)
    assert board.declines["purchases"].relative.mean == pytest.approx(2 / 30 - 1)


def test_click_rate_won_by_showing_less_has_a_decline_in_clicks():
    class OneBestSeller(Scorer):
        fallback = False

        def score(self, history, consumers, rng):
            sales = np.bincount(history.items, minlength=history.n_items)
            return np.where(np.arange(history.n_items) == sales.argmax(), 1.0, np.nan)

    overrides = {"steps": 10, "site.product": {"slate": 4}}
    strategies = ["popular", OneBestSeller]
    board = get_leaderboard(strategies, "storefront", seeds=3, objective="ctr", values=overrides)
    assert (board.leader, board.rival) == ("OneBestSeller", "popular")
    assert "clicks" in board.declines


def test_failed_rival_is_not_beaten():
    findings = get_findings(market.compare(load_small_scenario(), ["oracle", Failing], seeds=2))
    [board] = findings.leaderboards
    assert (board.winner, board.failed, board.unranked) == (None, ["Failing"], ["Failing"])


def test_draw_with_a_failed_run_is_no_evidence():
    scenario = load_small_scenario(sensitivity={"items.count": [35, 50]})
    study = market.compare(scenario, ["oracle", Failing(42)], seeds=4)
    findings = get_findings(study)
    [lead] = findings.leaderboards[0].leads.values()
    assert findings.failed_run_count == (study.assumptions["items.count"] > 42).sum() == 2
    assert len(lead.differences) == 2
    assert "the 33% range" in study.verdict


def test_rival_without_a_value_is_not_beaten():
    findings = get_findings(market.compare(load_small_scenario(), ["oracle", "none"], seeds=2))
    [board] = findings.leaderboards
    assert (board.winner, board.failed, board.unranked) == (None, [], ["none"])
    assert findings.valueless_run_count == 2
