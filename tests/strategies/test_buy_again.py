"""The `buy-again` strategy."""

from collections import defaultdict

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import market
from strategies import BuyAgain, History, InputError
from strategies.buy_again import PRIOR_COUNT
from tests.support import load_small_scenario, make_rng, to_dense

# Each purchase is a step, a consumer and an item.
purchase_lists = st.lists(
    st.tuples(st.integers(-5, 5), st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=25
).map(sorted)


def build_history(purchases):
    steps, consumers, items = zip(*sorted(purchases), strict=True)
    return History.of(consumers, items, n_consumers=3, n_items=3, steps=steps, repeats=True)


def compute_reference_scores(purchases, current_step):
    steps_by_pair = defaultdict(list)
    for step, consumer, item in sorted(set(purchases)):
        steps_by_pair[consumer, item].append(step)
    intervals = [[], [], []]
    is_repeat = [[], [], []]
    for (_, item), steps in steps_by_pair.items():
        intervals[item] += np.diff(steps).tolist()
        is_repeat[item] += [step > steps[0] for step in steps]

    def compute_mean(values, item):
        prior = np.concatenate(values).mean() if any(intervals) else 1
        return np.mean(values[item] + [prior] * PRIOR_COUNT)

    scores = np.full((3, 3), np.nan)
    for (consumer, item), steps in steps_by_pair.items():
        due = (current_step - steps[-1]) / compute_mean(intervals, item)
        timing = 2 * due**0.5 / (1 + due)
        scores[consumer, item] = len(steps) * compute_mean(is_repeat, item) * timing
    return scores


@given(purchase_lists, st.integers(0, 25))
def test_incremental_scores_match_definition(purchases, first_count):
    history = build_history(purchases)
    consumers = np.array([2, 0, 1, 0])
    strategy = BuyAgain()
    strategy.score(history.head(first_count), consumers, make_rng())
    actual = to_dense(strategy.score(history, consumers, make_rng()), len(consumers))
    np.testing.assert_allclose(actual, compute_reference_scores(purchases, history.step)[consumers])


@pytest.mark.parametrize(("elapsed", "expected"), [(2, [0, 1, -1]), (20, [1, 0, -1])])
def test_item_ranks_first_when_its_interval_has_elapsed(elapsed, expected):
    purchases = [(-2 * index, 1, 0) for index in range(30)]
    purchases += [(-20 * index, 1, 1) for index in range(30)]
    history = attrs.evolve(build_history([*purchases, (0, 0, 0), (0, 0, 1)]), step=elapsed)
    assert BuyAgain().recommend(history, np.array([0]), 3, make_rng()).tolist() == [expected]


def test_market_without_repeats_is_rejected():
    with pytest.raises(InputError, match=r"consumers\.repeats is false"):
        market.Simulation(load_small_scenario(), "buy-again")
