import math

import pytest

from market.experiments.tuning.search import BATCH_SIZE, run_search
from market.experiments.tuning.space import ParameterRange
from market.experiments.tuning.trials import TrialState

WIDE_RANGE = ParameterRange("x", 1e-4, 1e4, is_integer=False)


def search_function(function, entry=WIDE_RANGE, **options):
    """Search a function of `x` that is the same on every seed."""

    def evaluate(settings, seed_count, title):
        return [function(setting["x"]) for setting in settings]

    defaults = {"trial_count": 32, "seed_count": 8, "lower_is_better": False}
    return run_search([entry], evaluate, **defaults | options)


@pytest.mark.parametrize("sign", [1, -1])
def test_search_completes_the_best_trial_of_a_logarithmic_range(sign):
    def get_distance(x):
        return abs(math.log10(x / 0.01))

    trials = search_function(lambda x: sign * get_distance(x), lower_is_better=sign > 0)
    best = min(trials, key=lambda trial: get_distance(trial.setting["x"]))
    assert get_distance(best.setting["x"]) < 0.5  # a linear scale would have no trial below 1
    assert (best.state, list(best.means)) == (TrialState.COMPLETE, [2, 4, 8])


def test_search_prunes_the_worse_half_of_a_batch_at_each_seed_count():
    trials = search_function(lambda x: x, trial_count=BATCH_SIZE, seed_count=7)
    trials.sort(key=lambda trial: trial.setting["x"])
    assert [trial.seed_count for trial in trials] == [2, 2, 2, 2, 4, 4, 7, 7]
    assert [trial.state for trial in trials] == [TrialState.PRUNED] * 6 + [TrialState.COMPLETE] * 2


def test_longer_search_starts_with_the_same_trials():
    entry = ParameterRange("x", 1, 1000, is_integer=True)
    short, long = (search_function(math.sin, entry, trial_count=count) for count in (16, 19))
    assert (long[:16], len(long)) == (short, 19)
    assert {type(trial.setting["x"]) for trial in long} == {int}


def test_search_continues_after_trials_with_no_value():
    trials = search_function(lambda x: x if x < 10 else math.nan)
    has_no_value = [trial.state is TrialState.NO_VALUE for trial in trials]
    assert has_no_value == [trial.setting["x"] >= 10 for trial in trials]
    assert 0 < sum(has_no_value) < len(trials)
