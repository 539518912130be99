"""Bandits that learn from impressions, under the position-based click model.

An impression's reward is 1 if it was clicked or purchased. Its examination probability is
`rank ** -position_bias`, so an unrewarded impression low on a slate is only weak evidence.
"""

from typing import Annotated

import attrs
import numpy as np
from scipy import sparse

from strategies._utils.arrays import Bools, Floats, Ints, split_batches, standardize_columns
from strategies._utils.errors import InputError
from strategies._utils.threads import limit_blas_threads
from strategies._utils.validation import Range, Weight, strategy_class
from strategies.base import Scorer, require_features
from strategies.history import Cursor, History
from strategies.impressions import Impressions
from strategies.memory import MemoryRequirements, RunSize

PositionBias = Annotated[float, Range(0, 20)]

MAX_FEATURES = 100  # LinUCB then stores two matrices of 80 kB for each item
SCORE_DECIMALS = 12  # rounding makes mathematically equal scores tie


@strategy_class
class Thompson(Scorer):
    """Thompson sampling: items ranked by a posterior sample of their click rates for each visitor.

    An item's rewards are Poisson in its examinations, to which an impression at rank r adds
    `r ** -position_bias`. With m the mean rate of all items:

        score(j) ~ Gamma(shape = prior + rewards(j), rate = prior / m + examinations(j))

    Attributes:
        prior: The strength of the prior, as a number of rewards at the rate m.
        position_bias: The exponent by which examination falls with rank. 0 ignores ranks.
    """

    prior: Annotated[float, Range(0.01, 10**9)] = 10.0
    position_bias: PositionBias = 1.0

    _cursor: Cursor = attrs.field(init=False, repr=False, factory=Cursor)
    _rewards: Floats = attrs.field(init=False, repr=False)
    _examinations: Floats = attrs.field(init=False, repr=False)

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Estimate the bytes of the impressions."""
        return size.impressions_read

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Floats:
        impressions = history.impressions
        if not self._cursor.follows(impressions):
            self._rewards = np.zeros(history.n_items)
            self._examinations = np.zeros(history.n_items)
        new = self._cursor.advance(impressions)
        np.add.at(self._rewards, new.items[_is_rewarded(new)], 1.0)
        np.add.at(self._examinations, new.items, _compute_examination(new, self.position_bias))

        mean_rate = _estimate_mean_rate(self._rewards.sum(), self._examinations.sum())
        samples = rng.standard_gamma(self.prior + self._rewards, (len(consumers), history.n_items))
        return samples / (self.prior / mean_rate + self._examinations)


@strategy_class
class LinUCB(Scorer):
    """A linear model of each item's click rate, with an upper confidence bound (Li et al., 2010).

    x is a 1 followed by the consumer's standardized features, and m is the mean rate of all items.
    The sums run over an item's impressions, each with the weight w = `rank ** -position_bias`:

        A = regularisation I + sum(w x x'),   b = (regularisation m, 0, ...) + sum(reward x)
        score = x' A^-1 b + alpha sqrt(m x' A^-1 x)

    Attributes:
        alpha: The width of the confidence bound. 0 disables exploration.
        regularisation: The L2 penalty, which shrinks each item's rate toward m.
        position_bias: The exponent by which examination falls with rank. 0 ignores ranks.
    """

    alpha: Weight = 0.1
    regularisation: Annotated[float, Range(0.001, 10**9)] = 30.0
    position_bias: PositionBias = 1.0

    _cursor: Cursor = attrs.field(init=False, repr=False, factory=Cursor)
    _features: Floats = attrs.field(init=False, repr=False)  # by consumer, x
    _gram: Floats = attrs.field(init=False, repr=False)  # by item, sum(w x x')
    _reward_sums: Floats = attrs.field(init=False, repr=False)  # by item, sum(reward x)
    _inverse: Floats = attrs.field(init=False, repr=False)  # by item, A^-1

    def accept(self, history: History) -> None:
        """Raise `InputError` unless the consumers have from 1 to `MAX_FEATURES` features."""
        feature_count = require_features(history.consumer_features, "consumer").shape[1]
        if feature_count > MAX_FEATURES:
            raise InputError(
                f"consumer_features must have at most {MAX_FEATURES} columns, got {feature_count:,}"
            )

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Estimate the bytes of the per-item matrices and of the impressions."""
        width = min(size.dimensions, MAX_FEATURES) + 1
        return {**size.impressions_read, "items.count": 40 * size.items * width**2}

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Floats:
        impressions = history.impressions
        if not self._cursor.follows(impressions):
            self._reset_state(history)
        with limit_blas_threads():
            self._update_state(self._cursor.advance(impressions))
            # x[0] is 1, so the first coordinates are the sums of rewards and of examinations.
            total_rewards = self._reward_sums[:, 0].sum()
            mean_rate = _estimate_mean_rate(total_rewards, self._gram[:, 0, 0].sum())
            coefficients = np.einsum("jab,jb->ja", self._inverse, self._reward_sums)
            coefficients += self.regularisation * mean_rate * self._inverse[:, 0]

            x = self._features[consumers]
            flat_inverse = self._inverse.reshape(history.n_items, -1)
            scores = x @ coefficients.T
            for batch in split_batches(len(x), flat_inverse.shape[1]):
                variances = mean_rate * _compute_outer_products(x[batch]) @ flat_inverse.T
                scores[batch] += self.alpha * np.sqrt(variances, out=variances)
        return np.asarray(scores.round(SCORE_DECIMALS, out=scores))

    def _reset_state(self, history: History) -> None:
        features = standardize_columns(require_features(history.consumer_features, "consumer"))
        self._features = np.column_stack([np.ones(len(features)), features])
        width = self._features.shape[1]
        self._gram = np.zeros((history.n_items, width, width))
        self._reward_sums = np.zeros((history.n_items, width))
        self._inverse = self._gram + np.eye(width) / self.regularisation

    def _update_state(self, new: Impressions) -> None:
        rewarded = _is_rewarded(new)
        np.add.at(self._reward_sums, new.items[rewarded], self._features[new.consumers[rewarded]])
        examination = _compute_examination(new, self.position_bias)
        width = self._features.shape[1]
        for batch in split_batches(len(new), width**2):
            items, item_indices = np.unique(new.items[batch], return_inverse=True)
            consumers, consumer_indices = np.unique(new.consumers[batch], return_inverse=True)
            weights = sparse.csr_array((examination[batch], (item_indices, consumer_indices)))
            sums = np.asarray(weights @ _compute_outer_products(self._features[consumers]))
            self._gram[items] += sums.reshape(-1, width, width)
        updated_items = np.unique(new.items)
        self._inverse[updated_items] = np.linalg.inv(
            self._gram[updated_items] + self.regularisation * np.eye(width)
        )


def _is_rewarded(impressions: Impressions) -> Bools:
    """Mark clicks, and purchases too, which are the only reward in a market without clicks."""
    return impressions.clicked | impressions.bought


def _compute_examination(impressions: Impressions, position_bias: float) -> Floats:
    return np.power(impressions.ranks, -position_bias, dtype=np.float64)


def _estimate_mean_rate(total_rewards: float, total_examinations: float) -> float:
    """Return the Laplace-smoothed rate over all items, which is the prior mean of each item."""
    return (total_rewards + 1) / (total_examinations + 2)


def _compute_outer_products(x: Floats) -> Floats:
    """Return each row's x x', flattened."""
    return (x[:, :, None] * x[:, None, :]).reshape(len(x), -1)
