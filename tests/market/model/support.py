"""A taste and a strategy whose results the tests can derive by hand."""

import numpy as np

import market
from tests.support import load_small_scenario


class FixedUtility(market.Preferences):
    """A user-defined taste in which item `i` has the utility `utilities[i]` for every consumer."""

    def __init__(self, utilities):
        self.utilities = np.array(utilities, float)

    def draw(self, n_consumers, n_items, draws):
        return self

    def utility(self, consumers, items):
        return self.utilities[items] + 0 * consumers


class ScriptedSlates:
    """A strategy that shows all visitors the next of `slates` in each step."""

    fallback = False

    def __init__(self, *slates):
        self.slates = list(slates)

    def recommend(self, history, consumers, k, rng):
        return np.tile(self.slates.pop(0), (len(consumers), 1))


def load_fixed_scenario(utilities, **overrides):
    """Load a small scenario whose items have `utilities`, and can be purchased repeatedly."""
    return load_small_scenario(
        taste=FixedUtility(utilities),
        items__count=len(utilities),
        consumers__repeats=True,
        **overrides,
    )


def get_breakdown(log, metric, by):
    return market.metrics(log, metric, by=by)["value"].to_list()
