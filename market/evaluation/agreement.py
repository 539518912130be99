"""Strategies' gains in a randomized experiment, and how well a predictor orders them."""

from typing import NamedTuple

import numpy as np
import scipy  # which loads a submodule when it is first used

from market.formatting import ZERO_TOLERANCE
from strategies._utils.arrays import Bools, Floats, Ints

SEPARATION_ERRORS = 2.0  # standard errors by which two gains must differ to have a known order


class Gains(NamedTuple):
    """The mean outcome of each strategy's items, minus that of random items.

    Attributes:
        values: `(n_strategies,)`.
        covariance: That of `values`, `(n_strategies, n_strategies)`.
    """

    values: Floats
    covariance: Floats

    @property
    def errors(self) -> Floats:
        return np.sqrt(self.covariance.diagonal())

    def select(self, mask: Bools) -> "Gains":
        """Return the gains of the strategies in `mask`."""
        return Gains(self.values[mask], self.covariance[np.ix_(mask, mask)])

    def find_separated_pairs(self) -> tuple[Ints, Ints]:
        """Return the better and the worse strategy of each pair whose order is known."""
        variances = self.errors[:, None] ** 2 + self.errors**2 - 2 * self.covariance
        margins = SEPARATION_ERRORS * np.sqrt(variances.clip(0)) + ZERO_TOLERANCE
        better, worse = np.nonzero(self.values[:, None] - self.values > margins)
        return better, worse


class Agreement(NamedTuple):
    """How well a predictor's scores agree with the observed gains.

    Attributes:
        tau: Kendall's rank correlation, or None if all scores or all gains are equal.
        correct_share: The share of the separated pairs that are in the right order, where a tie
            counts as half. None if no pair is separated.
        winner_index: The strategy with the highest score.
        winner_share: Its gain over the highest gain, or None if no gain is positive.
    """

    tau: float | None
    correct_share: float | None
    winner_index: int
    winner_share: float | None


def estimate_gains(outcomes: Floats, weights: Floats, consumers: Ints, matches: Bools) -> Gains:
    """Estimate each strategy's gain from the exposures that fall on its slates.

    Args:
        outcomes: The outcome of each exposure, `(n_exposures,)`.
        weights: Its inverse propensity, up to a factor.
        consumers: Its consumer. Standard errors are clustered by consumer.
        matches: Whether its item is on each strategy's slate, `(n_strategies, n_exposures)`.
    """
    # Subtracting a consumer's level lowers the variance. It is the mean of their other exposures,
    # and of one average exposure, so that it does not depend on the item.
    weights = weights / weights.mean()
    weighted = weights * outcomes
    other_sums = np.bincount(consumers, weighted)[consumers] - weighted + weighted.mean()
    other_weights = np.bincount(consumers, weights)[consumers] - weights + 1
    residuals = outcomes - other_sums / other_weights
    residuals -= np.average(residuals, weights=weights)

    values = np.empty(len(matches))
    influences = np.empty((len(matches), consumers.max() + 1))
    for index, is_match in enumerate(matches):
        shares = np.where(is_match, weights, 0) / weights[is_match].sum()
        values[index] = shares @ residuals
        terms = shares * (residuals - values[index]) - weights * residuals / len(weights)
        influences[index] = np.bincount(consumers, terms)
    return Gains(values, influences @ influences.T)


def measure_agreement(gains: Gains, scores: Floats) -> Agreement:
    """Compare `scores`, one for each strategy, with the observed `gains`."""
    better, worse = gains.find_separated_pairs()
    signs = np.sign(scores[better] - scores[worse])
    has_order = np.ptp(scores) > 0 and np.ptp(gains.values) > 0
    winner_index = int(scores.argmax())
    best_gain = gains.values.max()
    return Agreement(
        tau=float(scipy.stats.kendalltau(gains.values, scores).statistic) if has_order else None,
        correct_share=float(signs.mean() + 1) / 2 if len(signs) else None,
        winner_index=winner_index,
        winner_share=float(gains.values[winner_index] / best_gain) if best_gain > 0 else None,
    )
