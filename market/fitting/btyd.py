"""A discrete-time "buy till you die" model of each consumer's visit and dropout probabilities.

A consumer visits with a constant probability in each step, until they drop out permanently. Neither
probability is observed, so each consumer has a posterior over a grid of latent classes. A long time
since the last visit therefore lowers the expected number of future visits.
"""

from typing import NamedTuple, Self

import numpy as np
import polars as pl

from strategies._utils.arrays import Floats, Ints, split_batches

_VISIT_GRID, _DROPOUT_GRID = np.meshgrid(
    np.concatenate(
        [np.geomspace(0.0005, 0.02, 9), np.geomspace(0.028, 0.65, 20), [0.8, 0.9, 0.99]]
    ),
    [1e-6, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.9],
)
# The probabilities of each latent class in one step, `(n_classes,)`.
VISIT_PROBABILITY = _VISIT_GRID.ravel()
SURVIVAL_PROBABILITY = 1 - _DROPOUT_GRID.ravel()

DROPOUT_LEVELS = np.geomspace(0.9, 1e-6, 100)  # to which a consumer's dropout is rounded
MAX_COHORT_SAMPLE = 4000  # consumers from which the class prior of a cohort is estimated
EM_ITERATIONS = 200
RELATIVE_HALF_LIVES = np.inf, 1 / 2, 1 / 4, 1 / 8  # of a visit's weight, over the history's length


class BtydFit(NamedTuple):
    """The fitted model.

    Attributes:
        probability: The probability of a visit in the next step, `(n_consumers,)`.
        dropout: The probability of dropping out after each step, `(n_consumers,)`.
        newcomer_prior: The class prior of the most recent cohort, `(n_classes,)`.
        half_life: The number of steps in which the weight of a visit halves.
    """

    probability: Floats
    dropout: Floats
    newcomer_prior: Floats
    half_life: float


def fit_btyd(visits: pl.DataFrame, cutoff: int, horizon: int, rng: np.random.Generator) -> BtydFit:
    """Fit the model by empirical Bayes.

    Args:
        visits: The result of `get_visits`.
        cutoff: The visits after this step are the holdout on which the half-life is selected.
        horizon: The number of future steps over which each consumer's dropout is matched.
        rng: The generator for sampling consumers.
    """
    last_step = int(visits["step"][-1])
    summary = _RecencyFrequency.from_visits(visits, last_step, np.inf)
    # A history starts with its frequent buyers, so later consumers get a separate prior.
    age = summary.span + summary.idle_steps
    is_recent = age <= np.median(age)
    cohorts = [np.flatnonzero(mask) for mask in (~is_recent, is_recent) if mask.any()]
    samples = [np.sort(rng.permutation(cohort)[:MAX_COHORT_SAMPLE]) for cohort in cohorts]
    priors = [_fit_class_prior(summary.select_consumers(sample)) for sample in samples]
    holdouts = [_Holdout.from_visits(visits, sample, cutoff) for sample in samples]

    def compute_error(half_life: float) -> float:
        return sum(
            holdout.compute_error(prior, half_life)
            for holdout, prior in zip(holdouts, priors, strict=True)
        )

    half_life = min((fraction * last_step for fraction in RELATIVE_HALF_LIVES), key=compute_error)
    summary = _RecencyFrequency.from_visits(visits, last_step, half_life)
    class_values = np.column_stack(
        [VISIT_PROBABILITY * SURVIVAL_PROBABILITY, _compute_class_visits(horizon)]
    )
    means = np.empty((len(age), 2))
    for cohort, prior in zip(cohorts, priors, strict=True):
        means[cohort] = summary.select_consumers(cohort).compute_means(prior, class_values)

    # Select the single dropout that gives as many visits within the horizon as the posterior does.
    probability, expected_visits = means.T
    levels = np.searchsorted(
        compute_expected_lifetime(DROPOUT_LEVELS, horizon), expected_visits / (probability + 1e-300)
    )
    return BtydFit(
        probability=probability.clip(1e-9, 1),
        dropout=DROPOUT_LEVELS[np.minimum(levels, len(DROPOUT_LEVELS) - 1)],
        newcomer_prior=priors[-1],
        half_life=half_life,
    )


def compute_expected_lifetime(dropout: Floats, horizon: int) -> Floats:
    """Return the expected active steps among the next `horizon`, given activity in the first."""
    return np.asarray(-np.expm1(horizon * np.log1p(-dropout)) / dropout)


def predict_cohort_visits(cohort_sizes: Floats, probability: Floats, dropout: Floats) -> Floats:
    """Return the expected visits in each step, `(n_steps,)`.

    Args:
        cohort_sizes: The number of copies of a group that become active in each step, `(n_steps,)`.
        probability: The visit probability of each member of the group.
        dropout: The dropout probability of each member of the group.
    """
    levels, level_indices = np.unique(dropout, return_inverse=True)
    rates = np.bincount(level_indices, probability)
    visits_by_age = rates @ (1 - levels[:, None]) ** np.arange(len(cohort_sizes))
    return np.convolve(cohort_sizes, visits_by_age)[: len(cohort_sizes)]


class _RecencyFrequency(NamedTuple):
    """The sufficient statistics of each consumer's visits."""

    weighted_returns: Floats  # the visits after the first, weighted by recency
    weighted_span: Floats  # `span`, with the same weights
    span: Floats  # the steps from the first visit to the last
    idle_steps: Floats  # since the last visit

    @classmethod
    def from_visits(cls, visits: pl.DataFrame, last_step: int, half_life: float) -> Self:
        step = pl.col("step")
        decay = 0.5 ** (1 / half_life)
        statistics = visits.group_by("consumer").agg(
            returns=(decay ** (step.max() - step)).slice(1).sum(),
            span=step.max() - step.min(),
            idle_steps=last_step - step.max(),
        )
        returns, span, idle_steps = statistics.sort("consumer").drop("consumer").to_numpy().T
        weighted_span = span if decay == 1 else (1 - decay**span) / (1 - decay)
        return cls(returns, weighted_span, span, idle_steps)

    def select_consumers(self, consumers: Ints | slice) -> Self:
        return type(self)(*(column[consumers] for column in self))

    def compute_likelihoods(self) -> tuple[Floats, Floats]:
        """Return the relative likelihood of the visits, and its part in which no dropout occurs.

        Both have the shape `(n_consumers, n_classes)`.
        """
        weighted_absences = self.weighted_span - self.weighted_returns
        counts = np.column_stack([self.weighted_returns, weighted_absences, self.span])
        log_likelihood = counts @ np.log(
            [VISIT_PROBABILITY, 1 - VISIT_PROBABILITY, SURVIVAL_PROBABILITY]
        )
        until_last_visit = np.exp(log_likelihood - log_likelihood.max(axis=1, keepdims=True))
        idle_probability = (1 - VISIT_PROBABILITY) * SURVIVAL_PROBABILITY
        active = np.exp(self.idle_steps[:, None] * np.log(idle_probability))
        dropped_out = (1 - SURVIVAL_PROBABILITY) / (1 - idle_probability) * (1 - active)
        return until_last_visit * (active + dropped_out), until_last_visit * active

    def compute_means(self, prior: Floats, class_values: Floats) -> Floats:
        """Return the posterior mean of each column of `class_values`, counting a dropout as 0."""
        means = np.empty((len(self.span), class_values.shape[1]))
        for batch in split_batches(len(means), len(prior)):
            likelihood, active = self.select_consumers(batch).compute_likelihoods()
            means[batch] = active @ (prior[:, None] * class_values) / (likelihood @ prior)[:, None]
        return means


class _Holdout(NamedTuple):
    """The visits of some consumers up to `cutoff`, and their counts in the `n_steps` after it."""

    train_visits: pl.DataFrame
    test_counts: Floats
    cutoff: int
    n_steps: int

    @classmethod
    def from_visits(cls, visits: pl.DataFrame, consumers: Ints, cutoff: int) -> Self:
        n_steps = max(1, int(visits["step"][-1]) - cutoff)
        visits = visits.filter(pl.col("consumer").is_in(pl.Series(consumers).implode()))
        train_visits = visits.filter(pl.col("step") <= cutoff)
        counts = (
            visits.join(train_visits, "consumer", "semi")
            .group_by("consumer")
            .agg(count=(pl.col("step") > cutoff).sum())
            .sort("consumer")
        )
        return cls(train_visits, counts["count"].to_numpy().astype(float), cutoff, n_steps)

    def compute_error(self, prior: Floats, half_life: float) -> float:
        """Return the squared error of the predicted counts, rescaled to the real total."""
        if not len(self.test_counts):
            return 0.0
        summary = _RecencyFrequency.from_visits(self.train_visits, self.cutoff, half_life)
        class_visits = _compute_class_visits(self.n_steps)
        predicted = summary.compute_means(prior, class_visits[:, None])[:, 0] + 1e-12
        rescaled = predicted * self.test_counts.sum() / predicted.sum()
        return float(np.sum((rescaled - self.test_counts) ** 2))


def _compute_class_visits(horizon: int) -> Floats:
    """Return the expected visits of an active member of each class in the next `horizon` steps."""
    lifetime = compute_expected_lifetime(1 - SURVIVAL_PROBABILITY, horizon)
    return np.asarray(VISIT_PROBABILITY * SURVIVAL_PROBABILITY * lifetime)


def _fit_class_prior(summary: _RecencyFrequency) -> Floats:
    """Run expectation-maximization, with a pseudo-count of one consumer over all classes."""
    likelihood, _ = summary.compute_likelihoods()
    n_consumers, n_classes = likelihood.shape
    prior = np.full(n_classes, 1 / n_classes)
    for _ in range(EM_ITERATIONS):
        class_sizes = prior * ((1 / (likelihood @ prior)) @ likelihood)
        prior = (class_sizes + 1 / n_classes) / (n_consumers + 1)
    return prior
