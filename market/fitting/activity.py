"""Fitting basket sizes and the pool of newcomers, and scaling their activity to the level."""

from typing import NamedTuple, Self

import attrs
import numpy as np
import polars as pl

from market.fitting.btyd import (
    SURVIVAL_PROBABILITY,
    VISIT_PROBABILITY,
    BtydFit,
    compute_expected_lifetime,
    predict_cohort_visits,
)
from market.fitting.dataset import get_visits
from market.fitting.level import Level, has_revenue
from market.fitting.splitting import find_cutoff_step
from market.model.fitted.dataset import InteractionDataset
from market.model.fitted.parameters import Activity, Calendar, rescale_baskets
from strategies._utils.arrays import Bools, Floats, Ints

NEWCOMER_POOL_SIZE = 1000
MAX_BASKET_SIZE = 1000
MIN_BASKET_DISPERSION = 0.02
BASKET_HALF_LIFE_FACTOR = 2  # a basket is weaker evidence than a visit, so it decays more slowly
PRIOR_VISITS = 20  # the pseudo-count of the long-run mean basket, against recent visits


class VisitorForecast(NamedTuple):
    """Expected activity within a horizon.

    There is an entry for each existing consumer, and then one for all newcomers of each template.
    """

    template_ids: Ints
    is_new: Bools
    visits: Floats
    basket_sizes: Floats
    basket_dispersion: float

    @classmethod
    def from_activity(
        cls, dataset: InteractionDataset, activity: Activity, level: Level, horizon: int
    ) -> Self:
        """Divide the forecast visits of the next `horizon` steps among the visitors."""
        n_arrivals, n_returns = level.predict_visits(dataset, horizon).sum(axis=1)
        lifetimes = compute_expected_lifetime(activity.dropout, horizon)
        existing_visits = activity.purchase_probability * lifetimes
        # On average, a newcomer arrives halfway through the horizon.
        new_lifetimes = compute_expected_lifetime(activity.return_dropout, horizon // 2 + 1) - 1
        n_new_returns = n_arrivals * np.mean(activity.return_probability * new_lifetimes)
        scale = (n_returns + 1e-9) / (existing_visits.sum() + n_new_returns)
        n_new_returns *= scale
        n_new_visits = n_arrivals + n_new_returns + 1e-9

        template_ids, template_indices, counts = np.unique(
            activity.template_ids, return_inverse=True, return_counts=True
        )
        new_purchases = (
            n_arrivals * activity.first_basket + n_new_returns * activity.return_basket + 1e-9
        )
        new_baskets = np.bincount(template_indices, new_purchases) / counts / n_new_visits
        new_visits = n_new_visits * counts / len(template_indices)
        return cls(
            template_ids=np.append(np.arange(dataset.n_consumers), template_ids),
            is_new=np.arange(dataset.n_consumers + len(template_ids)) >= dataset.n_consumers,
            visits=np.append(existing_visits * scale, new_visits),
            basket_sizes=np.append(activity.basket, new_baskets),
            basket_dispersion=activity.basket_dispersion,
        )


def fit_activity(
    dataset: InteractionDataset,
    btyd: BtydFit,
    level: Level,
    horizon: int,
    rng: np.random.Generator,
) -> tuple[Activity, pl.DataFrame]:
    """Fit the basket sizes, and sample the pool of newcomers from recent arrivals.

    Returns:
        The activity, and the visits with two more columns. `weight` decays with a visit's age.
        `scale` converts its basket size to that of a return visit.
    """
    cutoff = find_cutoff_step(dataset)
    step = pl.col("step")
    first_step = pl.col("first_step")
    visits = get_visits(dataset)
    age = step.max().over("consumer") - step
    visits = visits.with_columns(
        size=pl.col("size").cast(pl.Float64),
        first_step=step.min().over("consumer"),
        weight=0.5 ** (age / (BASKET_HALF_LIFE_FACTOR * btyd.half_life)),
    )

    first_visits = visits.filter(step == first_step).sort("consumer")
    candidates = np.flatnonzero(first_visits["step"] > cutoff)
    if not len(candidates):
        candidates = np.arange(len(first_visits))
    template_ids = np.resize(rng.permutation(candidates), NEWCOMER_POOL_SIZE)
    quantiles = (np.arange(NEWCOMER_POOL_SIZE) + 0.5) / NEWCOMER_POOL_SIZE
    classes = np.searchsorted(btyd.newcomer_prior.cumsum(), quantiles)

    # The spread of simulated sizes, at most geometric, explains part of that of first baskets.
    first_sizes = first_visits["size"].to_numpy()[template_ids]
    geometric_variance = np.mean(first_sizes * (first_sizes - 1)) / 2
    prior_weight = _compute_prior_weight(first_sizes.var(), geometric_variance)
    first_baskets = (first_sizes + prior_weight * first_sizes.mean()) / (1 + prior_weight)

    def rescale_to_recent(baskets: Floats, weights: Floats | None, cohort: pl.Expr) -> Floats:
        """Set the mean from recent returns, since baskets change with time and consumer age."""
        recent_sizes = visits.filter(step > cutoff, step > first_step, cohort)["size"].to_numpy()
        mean = float(np.average(baskets, weights=weights))
        target = (recent_sizes.sum() + PRIOR_VISITS * mean) / (len(recent_sizes) + PRIOR_VISITS)
        return rescale_baskets(baskets, mean, target).clip(1, MAX_BASKET_SIZE)

    sizes = _normalize_first_baskets(visits)
    baskets = estimate_consumer_means(visits, sizes)
    recent_baskets = rescale_to_recent(baskets, btyd.probability, first_step <= cutoff)
    recent_sizes = visits.filter(step > cutoff)["size"].to_numpy()
    activity = Activity(
        purchase_probability=btyd.probability,
        dropout=btyd.dropout,
        basket=recent_baskets,
        template_ids=template_ids,
        return_probability=VISIT_PROBABILITY[classes],
        return_dropout=1 - SURVIVAL_PROBABILITY[classes],
        first_basket=first_baskets.clip(1, MAX_BASKET_SIZE),
        return_basket=rescale_to_recent(baskets[template_ids], None, first_step > cutoff),
        arrival_rate=float(level.predict_visits(dataset, horizon)[0].mean()),
        basket_dispersion=_fit_dispersion(recent_sizes, recent_baskets, btyd.probability),
    )
    return activity, visits.with_columns(scale=pl.Series(sizes) / pl.col("size"))


def build_calendar(
    dataset: InteractionDataset,
    level: Level,
    activity: Activity,
    *,
    purchase_values: Floats,
    item_seasonality: Floats | None,
) -> Calendar:
    """Return the factors with which the consumers of `activity` have the totals of `level`.

    `purchase_values` is the mean revenue of each consumer's purchases.
    """
    n_steps = len(level.arrival_share.adjustments)
    arrival_share, return_share = level.predict_visit_shares(dataset, n_steps)
    arrivals, _ = level.predict_visits(dataset, n_steps)
    returns = predict_returns(activity, arrivals) + 1e-12
    values = purchase_values if has_revenue(dataset) else np.ones(dataset.n_consumers)
    sales_per_visit = predict_sales_per_visit(dataset, level, activity, values, n_steps)
    return Calendar(
        arrivals=attrs.evolve(level.visits, adjustments=arrival_share),
        traffic=attrs.evolve(level.visits, adjustments=return_share / returns),
        basket=attrs.evolve(level.sales_per_visit, adjustments=1 / (sales_per_visit + 1e-12)),
        item_seasonality=item_seasonality,
    )


def predict_sales_per_visit(
    dataset: InteractionDataset, level: Level, activity: Activity, values: Floats, n_steps: int
) -> Floats:
    """Return each step's mean at a basket factor of 1, given each consumer's value per purchase."""
    arrival_share, return_share = level.predict_visit_shares(dataset, n_steps)
    arrivals, _ = level.predict_visits(dataset, n_steps)
    pool_values = values[activity.template_ids]
    first_mean = np.mean(activity.first_basket * pool_values)
    return_mean = predict_returns(
        activity, arrivals, activity.basket * values, activity.return_basket * pool_values
    ) / predict_returns(activity, arrivals).clip(1e-300)
    return np.asarray(arrival_share * first_mean + return_share * return_mean)


def predict_returns(
    activity: Activity,
    arrivals: Floats,
    weights: Floats | float = 1.0,
    pool_weights: Floats | float = 1.0,
) -> Floats:
    """Return the expected return visits in each step of `arrivals`, at a traffic factor of 1.

    A visit counts as `weights` for an existing consumer, and as `pool_weights` for a newcomer.
    """
    impulse = np.eye(1, len(arrivals))[0]
    rates = weights * activity.purchase_probability
    pool_rates = pool_weights * activity.return_probability / len(activity.template_ids)
    existing = predict_cohort_visits(impulse, rates, activity.dropout)
    # A newcomer can return from the step after their first visit, unless they drop out first.
    cohort_sizes = np.append(0, arrivals[:-1])
    dropout = activity.return_dropout
    return existing + predict_cohort_visits(cohort_sizes, pool_rates * (1 - dropout), dropout)


def estimate_consumer_means(visits: pl.DataFrame, values: Floats) -> Floats:
    """Return each consumer's weighted mean, shrunk toward the global mean by empirical Bayes.

    Args:
        visits: The `consumer` and `weight` of each visit.
        values: A non-negative value for each visit.
    """
    consumers = visits["consumer"].to_numpy()
    weights = visits["weight"].to_numpy()
    counts = np.bincount(consumers)
    # On a linear scale, a few large buyers would dominate the within-consumer variance.
    log_values = np.log(values + values.mean() / 10 + 1e-12)
    residuals = log_values - (np.bincount(consumers, log_values) / counts)[consumers]
    within_variance = residuals @ residuals / max(1, len(values) - len(counts))
    prior_weight = _compute_prior_weight(log_values.var(), within_variance)
    global_mean = np.mean(np.bincount(consumers, values) / counts)
    sums = np.bincount(consumers, weights * values) + prior_weight * global_mean
    return np.asarray(sums / (np.bincount(consumers, weights) + prior_weight))


def _normalize_first_baskets(visits: pl.DataFrame) -> Floats:
    """Rescale first baskets to the mean of the others, since they may be a backlog of ratings."""
    sizes = visits["size"].to_numpy(writable=True)
    is_first = (visits["step"] == visits["first_step"]).to_numpy()
    if not is_first.all():
        first_sizes = sizes[is_first]
        sizes[is_first] = rescale_baskets(first_sizes, first_sizes.mean(), sizes[~is_first].mean())
    return sizes


def _compute_prior_weight(total_variance: float, within_variance: float) -> float:
    """Return the pseudo-count of the global mean, in observations of one consumer."""
    return within_variance / max(total_variance - within_variance, 1e-9)


def _fit_dispersion(real_sizes: Floats, mean_sizes: Floats, weights: Floats) -> float:
    """Return the `Activity.basket_dispersion` that gives as many pairs of items as `real_sizes`."""
    real = real_sizes - 1
    means = mean_sizes - 1
    if not (real.any() and means.any()):
        return 1.0
    real_moment = np.mean(real * (real - 1)) / real.mean() ** 2
    model_moment = np.average(means**2, weights=weights) / np.average(means, weights=weights) ** 2
    return float(np.clip(real_moment / model_moment - 1, MIN_BASKET_DISPERSION, 1))
