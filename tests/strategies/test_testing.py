"""The conformance checks pass every valid strategy, and detect each deliberate defect."""

import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import settings

from market.simulation.serving import Oracle
from strategies import InputError, available
from strategies.testing import CheckFailed, check_strategy, checks, checks_for
from strategies.testing.rules import RULES
from tests.strategies import broken_strategies as broken
from tests.support import SLOW_STRATEGIES

EXAMPLE_COUNT = settings().max_examples  # so that the thorough profile searches longer here too
BUILT_IN_NAMES = [
    info.name
    for info in available()
    if info.package.startswith("recmarket ") and info.name not in ("oracle", *SLOW_STRATEGIES)
]
VARIANT_SPECS = [
    "popular,by=rating",
    "user-cf,neighbors=2,negative=true,shrinkage=2",
    "user-cf,neighbors=2,vote=equal",
    "item-cf,neighbors=2,similarity=pearson,negative=true",
    "user-cf,target=rating",
    "mf,target=rating,curiosity=1",
    "blend,ramp=3",
    "markov,window=2,decay=0,shrinkage=0",
    "diverse,base=popular,pool=2",
    "implicit,model=bpr,iterations=5",
    "implicit,model=bm25",
]
VALID_STRATEGIES = [
    broken.LowestIds,
    broken.NoisyScorer,
    broken.EpsilonGreedy,
    broken.MovingAverage,
    broken.RequiresRatings,
]
EXPECTED_FAILURES = {
    broken.ModifiesRatings: "history_unchanged",
    broken.ModifiesFeatures: "history_unchanged",
    broken.ModifiesClicks: "history_unchanged",
    broken.AssumesContextItem: "right_shape",
    broken.TransposesSlates: "right_shape",
    broken.ReturnsFloats: "right_shape",
    broken.ReturnsRaggedRows: "right_shape",
    broken.ReturnsTooFewScores: "right_shape",
    broken.AssumesNonemptyHistory: "empty_history",
    broken.AssumesFeatures: "empty_history",
    broken.AssumesKnownConsumer: "cold_consumer",
    broken.AssumesEligibleItem: "exhausted_catalogue",
    broken.AssumesNewPurchases: "whole_run",
    broken.ReturnsOneBasedIds: "existing_items",
    broken.PadsWithDuplicates: "distinct_items",
    broken.RecommendsOwnedItems: "eligible_items",
    broken.RecommendsItemsOffSale: "eligible_items",
    broken.RecommendsContextItem: "eligible_items",
    broken.RecommendsCartItems: "eligible_items",
    broken.FiltersByStaleHistory: "eligible_items",
    broken.FiltersAfterTruncating: "full_slates",
    broken.ReversesSlates: "sorted_by_score",
    broken.UsesGlobalNumpyRng: "no_global_randomness",
    broken.UsesGlobalPythonRng: "no_global_randomness",
    broken.UsesUnseededRng: "repeats_with_seed",
    broken.CountsSlatesAsImpressions: "no_own_tally",
    broken.DoubleCountsImpressions: "incremental_equals_fresh",
    broken.FitsOnce: "incremental_equals_fresh",
    broken.FitsOnceWithNoise: "incremental_equals_fresh",
    broken.DoubleCountsUnchangedHistory: "incremental_equals_fresh",
    broken.ReadsLastSessionColumn: "batch_independent",
    broken.SubtractsBatchMean: "batch_independent",
}


class CosineChoices:
    def compute_oracle_scores(self, consumers):
        return np.cos(consumers[:, None] + 2.0 * np.arange(self.n_items))


class OracleWithPreferences(Oracle):
    choices = CosineChoices()

    def score(self, history, consumers, rng):
        self.choices.n_items = history.n_items
        return super().score(history, consumers, rng)


@pytest.mark.parametrize("strategy", [*BUILT_IN_NAMES, *VARIANT_SPECS, OracleWithPreferences])
@pytest.mark.slow
def test_built_in_strategy_passes_all_checks(strategy):
    check_strategy(strategy, examples=EXAMPLE_COUNT)


@pytest.mark.parametrize("strategy", VALID_STRATEGIES)
@pytest.mark.slow
def test_valid_strategy_passes_all_checks(strategy):
    check_strategy(strategy, examples=EXAMPLE_COUNT)


@pytest.mark.parametrize("check", checks_for(broken.LowestIds(), examples=10), ids=str)
def test_checks_work_as_pytest_parameters(check):
    check()


@pytest.mark.parametrize(("strategy", "expected"), EXPECTED_FAILURES.items())
@pytest.mark.slow
def test_defect_first_fails_expected_check(strategy, expected, monkeypatch):
    checks._sample_cases(EXAMPLE_COUNT, None)  # fills the cache before the search is disabled
    monkeypatch.setattr(checks, "_search_cases", lambda *_: None)  # slow, and tested below
    results = checks.run_checks(checks_for(strategy, examples=EXAMPLE_COUNT))
    assert next(check.name for check, failure in results if failure) == expected


def test_every_rule_has_failing_strategy():
    assert set(EXPECTED_FAILURES.values()) == {rule.name for rule in RULES}


@pytest.mark.slow
def test_undeclared_warm_start_fails():
    strategy = broken.MovingAverage()
    strategy.warm_start = False
    with pytest.raises(CheckFailed, match="set warm_start = True"):
        check_strategy(strategy, examples=10)


@pytest.mark.slow
def test_failure_report_has_minimal_case_and_advice(cli):
    result = cli("check", f"{broken.__file__}:RecommendsOwnedItems", "--examples", EXAMPLE_COUNT)
    assert result.code == 1
    assert "FAILED  eligible_items" in result.out
    assert (
        "    n_consumers=1, n_items=1, feedback=purchases\n"
        "    consumer 0 buys item 0\n"
        "    step 1: k=1 for consumers [0]\n"
    ) in result.out
    assert "already owns item 0" in result.out
    assert "history.eligibility.mask" in result.out


@pytest.mark.slow
def test_failure_report_has_cart_and_session():
    with pytest.raises(CheckFailed) as error:
        check_strategy(broken.RecommendsCartItems, examples=EXAMPLE_COUNT)
    # Shrinking is heuristic, so the ids depend on the release of Hypothesis.
    report = str(error.value)
    consumer, item = re.search(
        r"consumer (\d) got .*, but has item (\d) in the cart", report
    ).groups()
    assert f"    consumer {consumer} has the session {{'basket': [{item}]}}\n" in report
    assert re.search(rf"k=1 for consumers \[.*{consumer}.*\], in the cart\n", report)


def test_exception_reports_user_source_line_and_stops_checks(cli):
    result = cli("check", f"{broken.__file__}:AssumesNonemptyHistory", "--examples", EXAMPLE_COUNT)
    assert result.code == 1
    assert "return count_purchases(history) / history.ratings.max()" in result.out
    assert "2 passed, 1 failed, 13 not run" in result.out


def test_check_command_warns_if_all_slates_are_empty(cli):
    assert "offered no item" in cli("check", "none", "--examples", 10).out


@pytest.mark.slow
def test_check_command_passes_and_writes_no_files(tmp_path):
    command = [sys.executable, "-m", "market", "check", "popular,explore=0.1", "--examples", "10"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0
    assert result.stdout.splitlines()[-1] == "16 passed, 0 failed"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ("usercf", "did you mean 'user-cf'"),
        ("random+popular@3", "one at a time"),
        (broken.OmitsRngParameter, r"score\(self, history, consumers, rng\)"),
        (broken.RejectsEveryMarket, "rejects every generated market.*a million items"),
    ],
)
def test_check_strategy_rejects_invalid_input(strategy, message):
    with pytest.raises(InputError, match=message):
        check_strategy(strategy)
