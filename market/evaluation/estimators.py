"""The off-policy estimators, with their reward model, intervals and diagnostics.

An impression has the reward r and the importance weight w. The reward model predicts q for the
logged item and q' for the target's. Each estimator is a mean over the impressions:

    ips = w r        snips = w r / mean(w)        dm = q'        dr = q' + w (r - q)

docs/guides/off-policy.md has more.
"""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy import special

from market.evaluation.logged_feedback import LoggedFeedback
from market.evaluation.target_policy import TargetPolicy
from market.formatting import format_count, format_number
from market.simulation.fallback import MAX_FALLBACK_SHARE
from market.statistics import ALPHA, NO_ESTIMATE, Estimate
from strategies._utils.arrays import EMPTY, Floats, Ints

ESTIMATORS = ("ips", "snips", "dm", "dr")
MIN_EFFECTIVE_SAMPLE_SIZE = 10
MAX_STANDARD_ERRORS = 3  # between the mean weight and 1
PROPENSITY_TOLERANCE = 1e-3  # for the rounding of propensities in an imported file
PRIOR_REWARD_COUNT = 5.0  # at this many expected rewards, an item's data and the prior weigh alike

ESTIMATE_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(["strategy", "estimator"], pl.String),
    **dict.fromkeys(
        ["estimate", "low", "high", "ess", "mean_weight", "fallback_share"], pl.Float64
    ),
    **dict.fromkeys(["reward", "form", "withheld"], pl.String),
}


class RewardPredictions(NamedTuple):
    """The reward model's predictions, each `(n_impressions,)`."""

    logged: Floats  # for the logged item
    target: Floats  # for the item that the target sampled at that position, or 0 if none


def estimate_policy_value(label: str, logged: LoggedFeedback, target: TargetPolicy) -> pl.DataFrame:
    """Estimate the target's mean reward per impression.

    Args:
        label: The value of the column `strategy`.
        logged: The logging policy's impressions and rewards.
        target: The target, after it has served every step of `logged`.

    Returns:
        A row of `ESTIMATE_SCHEMA` for each estimator. If `withheld` is not null, it says why the
        estimate is unreliable, and the caller must not show the estimate.
    """
    weights = target.compute_importance_weights()
    rewards = logged.rewards
    reward_scale = _compute_size_biased_mean(rewards) or 1.0
    predictions = predict_rewards(
        logged, target.items, target.compute_training_weights(), reward_scale
    )
    mean_weight = weights.mean()
    size_biased_weight = _compute_size_biased_mean(weights)

    reward_increment = size_biased_weight * reward_scale / len(rewards)
    # The sample variance is too low if the impressions with the largest weights have no reward.
    reward_variances = predictions.logged * (reward_scale - predictions.logged).clip(0)
    model_variance = float(np.square(weights) @ reward_variances) / len(rewards) ** 2

    def add_interval(mean: float, terms: Floats, scale: float = 1.0) -> Estimate:
        variance = _compute_clustered_variance(logged, terms)
        estimate = _compute_gamma_interval(mean, variance, model_variance, reward_increment)
        return Estimate(*(float(scale * value) for value in estimate))

    ips_terms = weights * rewards
    ips = add_interval(ips_terms.mean(), ips_terms)
    snips = NO_ESTIMATE
    if mean_weight:
        centered_terms = ips_terms - weights * ips.mean / mean_weight
        fill_rate = (target.items != EMPTY).mean()
        snips = add_interval(ips.mean, centered_terms, scale=fill_rate / mean_weight)
    # dm has no interval, because its main error is the model's bias, which is unknown.
    dm = Estimate(float(predictions.target.mean()), np.nan, np.nan)
    dr_terms = predictions.target + weights * (rewards - predictions.logged)
    dr = add_interval(dr_terms.mean(), dr_terms)

    ess = weights.sum() / (size_biased_weight or 1.0)
    reason = _find_withholding_reason(logged, target, weights, ess)
    reasons = dict.fromkeys(ESTIMATORS, reason)
    if not reason and not dr.low <= dm.mean <= dr.high:
        reasons["dm"] = "it lies outside the interval of dr, so its model does not fit this log"
    diagnostics = ess, mean_weight, target.fallback_share
    rows = [
        (label, name, *estimate, *diagnostics, logged.reward, logged.form, reasons[name])
        for name, estimate in zip(ESTIMATORS, (ips, snips, dm, dr), strict=True)
    ]
    return pl.DataFrame(rows, ESTIMATE_SCHEMA, orient="row").fill_nan(None)


def predict_rewards(
    logged: LoggedFeedback, target_items: Ints, weights: Floats, reward_scale: float
) -> RewardPredictions:
    """Predict each reward as a rate by position times a factor by item, both with shrinkage.

    The model is cross-fitted on two folds of the requests, so no reward predicts itself.

    Args:
        logged: The impressions and their rewards.
        target_items: The target's item at each logged position, or `EMPTY`, `(n_impressions,)`.
        weights: The sample weights for the item factors, `(n_impressions,)`. They match the logged
            impressions to the target's, which would otherwise be credited with the logging
            policy's personalization.
        reward_scale: The typical size of a nonzero reward.
    """
    request_indices, positions, items = logged.positions
    rewards = logged.rewards
    n_items = max(items.max(), target_items.max()) + 1
    n_positions = positions.max() + 1
    prior = PRIOR_REWARD_COUNT * reward_scale
    # The weights sum to the effective sample size, so that they are on the scale of the prior.
    weights = weights * weights.sum() / (np.square(weights).sum() or 1.0)
    request_folds = np.random.default_rng(0).integers(2, size=len(logged.steps), dtype=bool)
    folds = request_folds[request_indices]

    predictions = RewardPredictions(logged=np.zeros(len(rewards)), target=np.zeros(len(rewards)))
    for test in folds, ~folds:
        train = ~test
        mean_reward = max(rewards[train].sum(), reward_scale) / max(1, train.sum())
        position_rewards = np.bincount(positions[train], rewards[train], n_positions)
        position_counts = np.bincount(positions[train], minlength=n_positions)
        position_rates = (position_rewards + prior) / (position_counts + prior / mean_reward)
        base_rates = position_rates[positions]

        observed = np.bincount(items[train], (weights * rewards)[train], n_items)
        expected = np.bincount(items[train], (weights * base_rates)[train], n_items)
        pooled_factor = (observed.sum() + prior) / (expected.sum() + prior)
        item_factors = (observed + prior * pooled_factor) / (expected + prior)

        predictions.logged[test] = base_rates[test] * item_factors[items[test]]
        filled = np.flatnonzero(test & (target_items != EMPTY))
        predictions.target[filled] = base_rates[filled] * item_factors[target_items[filled]]
    return predictions


def _find_withholding_reason(
    logged: LoggedFeedback, target: TargetPolicy, weights: Floats, ess: float
) -> str | None:
    """Return why the log cannot support an estimate for the target, or None if it can."""
    is_filled = target.items != EMPTY
    if not is_filled.any():
        return "its slates are empty, so it has no impressions to be rewarded for"
    if target.fallback_share > MAX_FALLBACK_SHARE:
        share = format_number(target.fallback_share, percent=True)
        cause = "" if logged.has_returning_consumers else ", and no consumer id is in two steps"
        return f"fallback chose {share} of its items{cause}"
    if logged.has_complete_slates and target.impression_count > is_filled.sum():
        return "the logger left positions empty that it would fill"
    if ess < MIN_EFFECTIVE_SAMPLE_SIZE:
        return (
            "the logger almost never showed what it would: the effective sample size is "
            f"{format_number(ess, 0)} of {format_count(len(weights), 'impression')}"
        )
    # If the logger's support includes the target's, the mean weight of a filled position is 1.
    mean_weight = weights.sum() / is_filled.sum()
    residuals = weights - is_filled
    # A sample with too few matches underestimates the variance by the same factor.
    standard_error = np.sqrt(_compute_clustered_variance(logged, residuals) / min(1, mean_weight))
    if abs(residuals.mean()) <= MAX_STANDARD_ERRORS * standard_error + PROPENSITY_TOLERANCE:
        return None
    if mean_weight < 1:
        coverage = format_number(np.floor(100 * mean_weight) / 100, percent=True)
        return f"the log covers only about {coverage} of what it would show"
    return (
        f"its weights average {format_number(mean_weight, 2)} and not 1, so the log's propensities "
        "must be wrong"
    )


def _compute_size_biased_mean(values: Floats) -> float:
    """Compute the mean of `values` when each is sampled in proportion to its size."""
    return float(np.square(values).sum() / values.sum()) if values.any() else 0.0


def _compute_clustered_variance(logged: LoggedFeedback, terms: Floats) -> float:
    """Compute the variance of the mean of per-impression `terms`, clustered by request."""
    request_sums = np.bincount(logged.positions.rows, terms - terms.mean())
    return float(np.square(request_sums).sum()) / len(terms) ** 2


def _compute_gamma_interval(
    mean: float, variance: float, model_variance: float, reward_increment: float
) -> Estimate:
    """Compute an interval from gamma distributions, as for a weighted count of rare events.

    The upper bound allows for one more reward than was observed, which adds `reward_increment` to
    the mean, and uses `model_variance` if that exceeds the sample `variance`.
    """

    def compute_quantile(probability: float, mean: float, variance: float) -> float:
        if not (mean > 0 and variance > 0):
            return mean
        return float(special.gammaincinv(mean**2 / variance, probability) * variance / mean)

    low = compute_quantile(ALPHA / 2, mean, variance)
    high = compute_quantile(
        1 - ALPHA / 2,
        max(mean, 0) + reward_increment,
        max(variance, model_variance) + reward_increment**2,
    )
    return Estimate(float(mean), low, max(high, mean))
