"""Fitting all parameters to one dataset. Each backtest repeats exactly this on its train set."""

from functools import partial
from typing import Any, NamedTuple, cast

import attrs
import numpy as np

from market.fitting.activity import VisitorForecast, build_calendar, fit_activity
from market.fitting.baskets import LinkTargets, LogitTerms, add_links
from market.fitting.btyd import fit_btyd
from market.fitting.choice import (
    RepeatPurchaseEffects,
    fit_appeal,
    fit_repeat_effects,
    fit_taste_weight,
)
from market.fitting.dataset import get_visits, has_repeats
from market.fitting.follow_ups import fit_follow_ups
from market.fitting.interest import (
    TREND_WEIGHT,
    InterestFitter,
    build_interest,
    compute_trends,
    fit_repeat_offset,
    fit_selection,
)
from market.fitting.items import fit_launches, tune_share_forecaster
from market.fitting.level import Level
from market.fitting.preferences import (
    AffinityT,
    TunedAffinity,
    fit_neighbors,
    get_factor_fit_functions,
    normalize_ratings,
    tune_affinity,
)
from market.fitting.seasonality import (
    compute_mean_seasonality,
    fit_item_seasonality,
    is_item_seasonality_plausible,
)
from market.fitting.spending import fit_spending
from market.fitting.splitting import TEST_FRACTION, find_cutoff_step, split_by_mask, split_by_time
from market.model.fitted.dataset import InteractionDataset
from market.model.fitted.interest import DEFAULT_SELECTION, UtilityModel
from market.model.fitted.parameters import FittedParameters, TasteModel, get_rating_range
from strategies._utils.arrays import Floats

MAX_RATING_LEVELS = 101
DEFAULT_UTILITY_NOISE = 0.25  # if no rating can be held out
OLD_RATING_WEIGHT = 0.05  # relative to a recent rating, in the target distribution of ratings


class FitResult(NamedTuple):
    """The fitted arrays, and the scalars that go in the scenario file.

    Attributes:
        parameters: The fitted arrays.
        taste_weight: The logit coefficient of utility.
        rating_noise: The standard deviation of a rating, or None for orders.
        repeats: Whether a consumer can buy an item again.
        shares: The forecast share of sales, `(n_items,)`.
        launch_rate: The number of new items in a step.
        interest_fitter: Fits the interest again, to a part of the history.
    """

    parameters: FittedParameters
    taste_weight: float
    rating_noise: float | None
    repeats: bool
    shares: Floats
    launch_rate: float
    interest_fitter: InterestFitter


def calibrate_market(
    dataset: InteractionDataset,
    level: Level,
    horizon: int,
    *,
    with_neighbors: bool = True,
    with_neighbor_complements: bool = True,
) -> FitResult:
    """Fit a market to `dataset`.

    Args:
        dataset: The history.
        level: The forecast of visits and sales.
        horizon: The number of future steps for which the forecasts are calibrated.
        with_neighbors: If false, the model `factors` also stands in for `neighbors`, to save time.
        with_neighbor_complements: If false, `neighbors` has none. Only its runs would use them.
    """
    rng = np.random.default_rng(0)
    repeats = has_repeats(dataset)
    rating_levels = _find_rating_levels(dataset)
    normalized = normalize_ratings(dataset, rating_levels)
    split = split_by_time(normalized)
    cutoff = split.train.last_step

    seasonality = fit_item_seasonality(dataset) if is_item_seasonality_plausible(split) else None
    btyd = fit_btyd(get_visits(dataset), cutoff, horizon, rng)
    activity, visits = fit_activity(dataset, btyd, level, horizon, rng)
    visitors = VisitorForecast.from_activity(dataset, activity, level, horizon)

    forecaster = tune_share_forecaster(split, rng)
    base_shares = forecaster.predict(dataset, seasonality)
    future_season = compute_mean_seasonality(seasonality, dataset, np.arange(1, horizon + 1))
    shares = base_shares * future_season / (base_shares @ future_season)
    recent_steps = np.arange(cutoff - dataset.last_step, 1)
    recent_shares = base_shares * compute_mean_seasonality(seasonality, dataset, recent_steps)
    spending = fit_spending(dataset, visits).adjust_for_shares(dataset.price, recent_shares, shares)
    calendar = build_calendar(
        dataset, level, activity, purchase_values=spending.mean_value, item_seasonality=seasonality
    )

    # The logit is calibrated halfway to the horizon, with the new items that are on sale by then.
    launches = fit_launches(dataset, shares, horizon, rng)
    copies_per_template = max(launches.rate * horizon / 2, 1e-3) / len(launches.template_ids)
    item_template_ids = np.append(np.arange(dataset.n_items), launches.template_ids)
    all_shares = np.append(shares, copies_per_template * launches.shares)
    all_shares /= all_shares.sum()

    # This needs whole baskets, which the random split below would divide.
    link_targets = LinkTargets.from_history(dataset, split) if dataset.ratings is None else None
    if len(split.warm_test) < len(split.test) / 3:  # few test consumers are in the train set
        is_test = rng.permutation(len(dataset)) < TEST_FRACTION * len(dataset)
        split = split_by_mask(normalized, is_test)
    train_selection = selection = None
    selection_weight = 0.0
    if normalized.ratings is not None:
        interest_fitter, train_selection, selection = fit_selection(normalized, split)
        selection_weight = DEFAULT_SELECTION * normalized.ratings.std()
    build_utility_model = partial(
        UtilityModel, rated=dataset.ratings is not None, selection_weight=selection_weight
    )
    tuned_factors = tune_affinity(get_factor_fit_functions(dataset), split, rng, repeats=repeats)
    utility_noise = float(np.nan_to_num(tuned_factors.rmse, nan=DEFAULT_UTILITY_NOISE))
    # A scenario has one taste weight, so both models use that of `factors`.
    train_model = build_utility_model(tuned_factors.train_affinity, selection=train_selection)
    taste_weight = fit_taste_weight(train_model, split, rng, repeats=repeats)

    relative_log_price = spending.quantity_model.compute_relative_log_price(dataset.price)
    logit_terms = LogitTerms(taste_weight, relative_log_price, np.log(future_season), repeats)

    def fit_taste_model(
        tuned: TunedAffinity[AffinityT], with_complements: bool = True
    ) -> TasteModel[AffinityT]:
        effects = RepeatPurchaseEffects()
        if repeats:
            train_shares = forecaster.predict(split.train)
            effects = fit_repeat_effects(
                build_utility_model(tuned.train_affinity),
                taste_weight,
                split,
                train_shares,
                activity.basket_dispersion,
                rng,
            )
        affinity = tuned.refit(normalized)
        appeal, price_preference, utilities = fit_appeal(
            build_utility_model(affinity, selection=selection),
            dataset,
            taste_weight=taste_weight,
            repeat_effects=effects if repeats else None,
            visitors=visitors,
            spending=spending,
            item_template_ids=item_template_ids,
            shares=all_shares,
            rng=rng,
        )
        noisy_utilities = rng.normal(utilities, utility_noise)
        model = TasteModel(
            affinity=affinity,
            appeal=appeal[: dataset.n_items] - np.log(future_season),
            launch_appeal=appeal[dataset.n_items :] - np.log(copies_per_template),
            prior_repeat_effect=effects.prior,
            new_repeat_effect=effects.new,
            price_preference=price_preference,
            rating_thresholds=_fit_rating_thresholds(dataset, rating_levels, noisy_utilities),
        )
        if link_targets is None:
            return model
        targets = link_targets if with_complements else link_targets.drop_complements()
        return add_links(model, logit_terms, targets, dataset, visitors)

    factors = fit_taste_model(tuned_factors)
    neighbors = cast(Any, factors)
    tuned_neighbors = cast(Any, tuned_factors)
    if with_neighbors:
        tuned_neighbors = tune_affinity([fit_neighbors], split, rng, repeats=repeats)
        neighbors = fit_taste_model(tuned_neighbors, with_neighbor_complements)
    interest = None
    if dataset.ratings is None:
        interest_fitter = InterestFitter(tuned_factors, tuned_neighbors)
        interest = attrs.evolve(
            build_interest(factors.affinity, neighbors.affinity),
            # An affinity grows with the basket size, by which the choice model multiplies again.
            consumer_offsets=np.log(activity.mean_basket / activity.basket),
            item_offsets=TREND_WEIGHT * compute_trends(dataset, base_shares),
            repeat_offset=fit_repeat_offset(interest_fitter, split) if repeats else 0.0,
        )
    parameters = FittedParameters(
        dataset=dataset,
        activity=activity,
        calendar=calendar,
        quantity_model=spending.quantity_model,
        launch_template_ids=launches.template_ids,
        factors=factors,
        neighbors=neighbors,
        interest=interest,
        selection=selection,
        rating_levels=rating_levels,
        check={},
        follow_ups=fit_follow_ups(dataset),
    )
    rating_noise = None
    if dataset.ratings is not None:
        rating_noise = utility_noise * get_rating_range(rating_levels)
    return FitResult(
        parameters, taste_weight, rating_noise, repeats, shares, launches.rate, interest_fitter
    )


def _find_rating_levels(dataset: InteractionDataset) -> Floats:
    """Return the distinct ratings, or their percentiles if the scale is continuous."""
    if dataset.ratings is None:
        return np.empty(0)
    levels = np.unique(dataset.ratings)
    if len(levels) <= MAX_RATING_LEVELS:
        return levels
    quantiles = np.linspace(0, 1, MAX_RATING_LEVELS)
    return np.unique(np.quantile(dataset.ratings, quantiles, method="nearest"))


def _fit_rating_thresholds(
    dataset: InteractionDataset, levels: Floats, utilities: Floats
) -> Floats:
    """Return the quantiles of `utilities` that reproduce the recent distribution of ratings."""
    if dataset.ratings is None:
        return np.empty(0)
    level_indices = np.searchsorted((levels[1:] + levels[:-1]) / 2, dataset.ratings)
    weights = np.where(dataset.steps > find_cutoff_step(dataset), 1, OLD_RATING_WEIGHT)
    cumulative = np.bincount(level_indices, weights, len(levels)).cumsum()
    return np.asarray(np.quantile(utilities, cumulative[:-1] / cumulative[-1]))
