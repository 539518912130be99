"""The items with which the site fills the positions that a strategy left empty."""

import numpy as np

from market.config.schema import FallbackKind
from market.model.random_streams import Draws
from market.simulation.ranking import Ranking, SlatePositions
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints
from strategies.basic import Popular
from strategies.history import History
from strategies.rules import fill_within_limit

MAX_FALLBACK_SHARE = 0.5  # above it, a figure describes the fallback more than the strategy


class Fallback:
    """The site's ranking of all eligible items, with ties broken uniformly at random.

    Args:
        kind: With "random" all items tie. With "popular" they rank as under the strategy of that
            name, and those that have never sold tie for last.
    """

    def __init__(self, kind: FallbackKind = "random") -> None:
        self._popular = Popular() if kind == "popular" else None

    def rank_items(self, history: History, consumers: Ints, draws: Draws) -> Ranking:
        """Return the ranking for `consumers`, given the round's random stream `draws`."""
        draws = draws.of("fallback")
        scores = np.zeros(history.n_items)
        if self._popular is not None:
            popularity = self._popular.score(history, consumers, draws.generator())
            scores = np.nan_to_num(popularity, nan=-np.inf)
        return Ranking(consumers, history.eligibility, scores, draws.key)


def compute_fallback_propensities(
    fallback: Ranking, strategy_slates: Ints, slates: Ints
) -> tuple[Floats, Floats]:
    """Return the conditional and the marginal probability of each item that `fallback` added.

    Args:
        fallback: The ranking that filled the slates.
        strategy_slates: The strategy's items, of shape `(n_consumers, k)` and padded with -1.
        slates: The same slates after they were filled.

    Returns:
        Two arrays in the row-major order of the empty positions of `strategy_slates`.
    """
    is_fallback = strategy_slates == EMPTY
    rows, positions = is_fallback.nonzero()
    entries = SlatePositions(rows.copy(), positions.copy(), slates[is_fallback].clip(0))
    tie_ranges = fallback.find_tie_ranges_after(strategy_slates, entries)
    # The number of items that precede each one, if the strategy's are counted first.
    used_counts = (~is_fallback).sum(axis=1)[rows] + is_fallback.cumsum(axis=1)[is_fallback] - 1
    conditional = 1 / np.maximum(tie_ranges.stop - used_counts, 1)
    return conditional, 1 / np.maximum(tie_ranges.stop - tie_ranges.start, 1)


def fill_limited_slates(
    strategy_slates: Ints,
    consumers: Ints,
    history: History,
    fallback: Fallback | None,
    draws: Draws,
    limit: int,
) -> tuple[Ints, Bools]:
    """Complete a strategy's slates, with at most `limit` items of each category.

    The other arguments are those of `apply_fallback`.

    Returns:
        The slates, and a mask of the positions that the strategy did not fill.
    """
    slates = np.full(strategy_slates.shape, EMPTY)
    # A re-ranker around `rules`, such as `fair`, may have exceeded the limit.
    fill_within_limit(slates, history, limit, lambda rows, _: strategy_slates[rows])
    is_fallback = slates == EMPTY
    if fallback:

        def select_candidates(rows: Ints, length: int) -> Ints:
            return fallback.rank_items(history, consumers[rows], draws).select_top_items(length)

        fill_within_limit(slates, history, limit, select_candidates)
    return slates, is_fallback
