"""Estimating the response to a slate from logs of exposures. See `OfferResponse` for the model."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np
import polars as pl
import scipy  # which loads a submodule when it is first used

from market.fitting.calibration import FitResult
from market.fitting.check import SCHEMAS
from market.fitting.dataset import get_purchases
from market.fitting.exposures import Exposures
from market.fitting.interest import compute_trends
from market.fitting.regression import fit_logistic_regression
from market.fitting.uncertain_keys import UNCERTAIN_KEYS
from market.log.schema import VISIT_KEY
from market.model.choice.offers import accept_offer, compute_affordability
from market.model.fitted.dataset import InteractionDataset
from market.model.fitted.interest import InterestModel
from market.model.fitted.parameters import FittedParameters, convert_ratings_to_utility
from market.model.random_streams import Draws
from market.statistics import get_t_critical_value
from strategies._utils.arrays import Floats, Ints
from strategies._utils.errors import InputError

MIN_EVENTS = 20  # ratings, clicks or purchases, for an estimate
MAX_ROWS = 500_000  # of a log, beyond which its pairs are sampled
N_FOLDS = 4
MIN_SELECTIVITY = 0.05  # the offsets of the interest are divided by it
MIN_ATTENTION = 0.001
MAX_CONVERSION = 0.999
N_SAMPLED_OFFERS = 10_000
DISPLACEMENT = UNCERTAIN_KEYS["consumers.choice.displacement"].value

_PAIR = ["consumer", "item"]


class ParameterEstimate(NamedTuple):
    """The value of a scenario key, and its standard error. That is 0 if the key is not varied."""

    value: float
    error: float = 0.0


Estimates = dict[str, ParameterEstimate]  # by dotted key


def validate_exposures(exposures: Exposures, dataset: InteractionDataset) -> None:
    """Raise `InputError` unless a response can be estimated from `exposures`."""
    outcomes = exposures.known_rows["outcome"]
    if exposures.outcome == "rating" and dataset.ratings is None:
        raise InputError("it holds ratings, but the history has none; import its clicks instead")
    count = len(outcomes) if exposures.outcome == "rating" else int(outcomes.sum())
    if count < MIN_EVENTS:
        raise InputError(
            f"it has {count} {exposures.outcome}s among the history's consumers and items, "
            f"and an estimate needs {MIN_EVENTS}"
        )


def fit_response(fit_result: FitResult, logs: Sequence[Exposures], n_steps: int) -> FitResult:
    """Estimate the keys that `logs` determine, for runs of `n_steps`.

    Returns:
        The fit, with the estimates under `exposures` in its check. If a log has impressions, it has
        a new model of interest too.
    """
    parameters = fit_result.parameters
    estimates: Estimates = {}
    if ratings := [log.known_rows for log in logs if log.outcome == "rating"]:
        estimates["taste.selection"] = _fit_selection(parameters, pl.concat(ratings))
    interest = parameters.interest
    if impression_logs := [log for log in logs if log.outcome != "rating"]:
        interest, impression_estimates = _fit_impressions(fit_result, impression_logs, n_steps)
        estimates |= impression_estimates
    response = {
        "estimates": {key: list(map(float, estimate)) for key, estimate in estimates.items()},
        "has_clicks": any(log.outcome == "click" for log in logs),
        "digests": [log.compute_digest() for log in logs],
    }
    check = parameters.check | {"exposures": response}
    return fit_result._replace(parameters=attrs.evolve(parameters, interest=interest, check=check))


def tabulate_estimates(check: dict[str, Any]) -> pl.DataFrame:
    """Return `FitCheck.response`, given a check to which `fit_response` may have added."""
    critical_value = get_t_critical_value(np.inf)
    rows = [
        (key, value, value - critical_value * error, value + critical_value * error)
        for key, (value, error) in check.get("exposures", {}).get("estimates", {}).items()
        if error
    ]
    return pl.DataFrame(rows, SCHEMAS["response"], orient="row")


def _fit_impressions(
    fit_result: FitResult, impression_logs: list[Exposures], n_steps: int
) -> tuple[InterestModel, Estimates]:
    if len({log.outcome for log in impression_logs}) > 1:
        raise InputError("exposures: some logs record clicks and others do not; give one kind")

    # The first log sets the level of clicks, and a site's own choices would bias that.
    impression_logs.sort(key=lambda log: not log.is_randomized)
    parameters = fit_result.parameters
    rows = _cross_fit_features(fit_result, impression_logs)
    interest, estimates, row_interest = _fit_clicks(fit_result, rows, n_steps)
    rows = rows.with_columns(interest=row_interest)
    if impression_logs[0].outcome == "click":
        visits = pl.concat(map(_summarize_visits, impression_logs))
        estimates |= _fit_purchases(parameters, rows.filter("has_purchases", outcome=1), visits)
    return interest, estimates


def _fit_selection(parameters: FittedParameters, rows: pl.DataFrame) -> ParameterEstimate:
    """Regress the errors of the predicted ratings on the interest."""
    dataset = parameters.dataset
    assert parameters.selection and dataset.ratings is not None
    rows = rows.join(get_purchases(dataset), _PAIR, "anti", maintain_order="left")
    if len(rows) < MIN_EVENTS:
        raise InputError(
            f"exposures: only {len(rows)} of the ratings are not in the history too, and an "
            f"estimate needs {MIN_EVENTS}; import the history without the randomized ratings"
        )
    consumers, items = rows.select(_PAIR).to_numpy().T
    to_utility = partial(convert_ratings_to_utility, rating_levels=parameters.rating_levels)
    predicted = parameters.factors.affinity.predict(consumers, items)
    errors = to_utility(rows["outcome"].to_numpy()) - predicted
    line = scipy.stats.linregress(parameters.selection.predict(consumers, items), errors)
    rating_std = to_utility(dataset.ratings).std() or 1.0
    return ParameterEstimate(max(0, line.slope / rating_std), line.stderr / rating_std)


def _cross_fit_features(fit_result: FitResult, logs: list[Exposures]) -> pl.DataFrame:
    """Compute the exposures' features from a history that lacks the purchases that they led to.

    Such a purchase would predict itself. So the pairs of a consumer and an item are split into
    folds, and each fold's features come from a fit without the purchases from its slates.

    Returns:
        The exposures of pairs that are not in that history, with the index of their `log`, the two
        terms of the interest, and the log purchase counts `activity` and `popularity`.
    """
    parameters = fit_result.parameters
    dataset = parameters.dataset
    samples = []
    for index, log in enumerate(logs):
        rows = log.known_rows.filter(~pl.col("owned"))
        pairs = rows["consumer"].to_numpy() * dataset.n_items + rows["item"].to_numpy()
        folds = N_FOLDS * Draws("exposures").uniform(pairs) * max(1, len(rows) / MAX_ROWS)
        samples.append(rows.with_columns(log=index, pair=pairs, fold=folds.astype(np.int64)))
    rows = pl.concat(samples, how="vertical_relaxed").filter(pl.col("fold") < N_FOLDS)

    parts = []
    for fold in rows.partition_by("fold") or [rows]:
        train = dataset.select_rows(~np.isin(dataset.pair_keys, fold.filter("bought")["pair"]))
        model = parameters.interest or parameters.selection
        if model is None or len(train) < len(dataset):
            model = fit_result.interest_fitter.refit(train)
        fold = fold.filter(~np.isin(fold["pair"], train.pair_keys))
        consumers, items = fold.select(_PAIR).to_numpy().T
        factor_term, neighbor_term = model.compute_terms(consumers, items)
        activity, popularity = _compute_log_counts(train)
        parts.append(
            fold.with_columns(
                factor_term=factor_term,
                neighbor_term=neighbor_term,
                activity=activity[consumers],
                popularity=popularity[items],
            )
        )
    rows = pl.concat(parts)
    if (response_count := len(rows.filter(outcome=1))) < MIN_EVENTS:
        raise InputError(
            f"exposures: only {response_count} responses are to items that the consumer had "
            f"not bought, and an estimate needs {MIN_EVENTS}"
        )
    return rows


def _compute_log_counts(dataset: InteractionDataset) -> tuple[Floats, Floats]:
    """Return the log of 1 plus the number of purchases, by consumer and by item."""
    return (
        np.log1p(np.bincount(dataset.consumers, minlength=dataset.n_consumers)),
        np.log1p(np.bincount(dataset.items, minlength=dataset.n_items)),
    )


def _fit_clicks(
    fit_result: FitResult, rows: pl.DataFrame, n_steps: int
) -> tuple[InterestModel, Estimates, Floats]:
    """Fit the click model, with the offsets of the interest as further coefficients.

    Returns:
        The interest with those offsets, the estimates, and the interest of each of `rows`.
    """
    parameters = fit_result.parameters
    dataset = parameters.dataset
    model = parameters.interest or parameters.selection
    assert model and parameters.calendar
    consumers, items, ranks, logs = rows.select(*_PAIR, "rank", "log").to_numpy().T
    outcomes = rows["outcome"].to_numpy()
    basket_factor = parameters.calendar.basket.predict(dataset, n_steps).mean()
    log_baskets = np.log((parameters.activity.basket * basket_factor).clip(1))
    trends = compute_trends(dataset, fit_result.shares)
    features = rows.select(
        mean_term=(pl.col("factor_term") + pl.col("neighbor_term")) / 2,
        term_difference=pl.col("neighbor_term") - pl.col("factor_term"),
        activity="activity",
        basket=log_baskets[consumers],
        popularity="popularity",
        trend=trends[items],
    ).to_numpy()
    # With features centered on the clicks, the intercept is independent of the other estimates.
    means = np.average(features, 0, outcomes)
    other_logs = logs[:, None] == np.unique(logs)[1:]
    fit = fit_logistic_regression(
        np.column_stack([features - means, np.ones(len(rows)), other_logs]),
        outcomes,
        consumers,
        offset=log_baskets[consumers],
        ranks=ranks,
        items=items,
        n_items=dataset.n_items,
    )

    # The interest is the linear predictor without its intercept, divided by the selectivity.
    selectivity = max(fit.coefficients[0], MIN_SELECTIVITY)
    weights = fit.coefficients[: len(means)] / selectivity
    weights[:2] = 1, weights[1].clip(-0.5, 0.5)
    item_effects = fit.item_effects / selectivity
    activity, popularity = _compute_log_counts(dataset)
    model = attrs.evolve(
        model,
        consumer_offsets=weights[2:4] @ [activity, log_baskets] - weights @ means,
        item_offsets=weights[4:] @ [popularity, trends] + item_effects,
    )
    attention = max(np.exp(-fit.coefficients[len(means)]), MIN_ATTENTION)
    attention_error = attention * fit.errors[len(means)]
    estimates = {
        "taste.neighbor_weight": ParameterEstimate(0.5 + weights[1], fit.errors[1] / selectivity),
        "consumers.choice.influence": ParameterEstimate(1.0),  # only its ratio to attention counts
        "consumers.choice.attention": ParameterEstimate(attention, attention_error),
        "consumers.choice.selectivity": ParameterEstimate(selectivity, fit.errors[0]),
    }
    if np.ptp(ranks):
        position_bias = ParameterEstimate(fit.coefficients[-1], fit.errors[-1])
        estimates["consumers.choice.position_bias"] = position_bias
    return model, estimates, (features - means) @ weights + item_effects[items]


def _summarize_visits(log: Exposures) -> pl.DataFrame:
    """Count the purchases of each visit whose purchases are known: `from_slate` and `organic`."""
    rows = log.rows.filter("has_purchases", log.is_timed)
    visits = rows.group_by(VISIT_KEY).agg(from_slate=pl.col("item").filter("bought").n_unique())
    visits = visits.join(log.purchases.unique().group_by(VISIT_KEY).len(), VISIT_KEY, "left")
    visits = visits.sort(VISIT_KEY)  # so that sums round alike in every fit
    return visits.select("from_slate", organic=pl.col("len").fill_null(0) - pl.col("from_slate"))


def _fit_purchases(
    parameters: FittedParameters, clicks: pl.DataFrame, visits: pl.DataFrame
) -> Estimates:
    """Estimate the share of visits that only browse, and the conversion of clicks."""
    if clicks["bought"].sum() < MIN_EVENTS:
        return {}
    dataset = parameters.dataset
    consumers, items = clicks.select(_PAIR).to_numpy().T
    costs = np.ones(dataset.n_items)
    if dataset.price is not None:
        costs = dataset.price * parameters.quantity_model.item_units
    estimates: Estimates = {}
    # The share of the clicks that an intent to buy would turn into a purchase.
    sold_items = clicks.filter("bought")["item"].to_numpy()
    acceptance, displaced_share = _simulate_displacement(dataset, costs, sold_items)
    realized_share = acceptance

    # The market reproduces every visit that had a purchase as a visit to buy.
    buyer_share = visits.select((pl.sum_horizontal(pl.all()) > 0).mean()).item() or 1.0
    if buyer_share < 1:
        # A buyer who accepts an offer buys something else too, unless it displaces their only pick.
        sizes = visits.filter(pl.col("organic") > 0, from_slate=0)["organic"].to_numpy()
        visible_share = 1 - displaced_share * np.count_nonzero(sizes == 1) / (len(sizes) + 1)
        has_organic = visits.filter(pl.col("from_slate") > 0)["organic"].to_numpy() > 0
        buyer_sales = np.clip(has_organic.mean() / visible_share, buyer_share, 1)
        buyer_sales_error = scipy.stats.sem(has_organic) / visible_share
        buyer_rate = acceptance * buyer_share
        factor = buyer_rate / (1 - buyer_share)
        estimates["consumers.choice.browsing"] = ParameterEstimate(
            factor * (1 / buyer_sales - 1), factor * buyer_sales_error / buyer_sales**2
        )
        realized_share = buyer_rate / buyer_sales
        browse_probability = _compute_browse_probability(parameters, 1 / buyer_share - 1)
        estimates["consumers.browse_probability"] = ParameterEstimate(browse_probability)

    fit = fit_logistic_regression(
        np.column_stack([np.ones(len(clicks)), clicks["interest"]]),
        clicks["bought"].cast(float).to_numpy(),
        consumers,
        scale=realized_share * compute_affordability(costs)[items],
    )
    conversion = min(scipy.special.expit(fit.coefficients[0]), MAX_CONVERSION)
    return estimates | {
        "consumers.choice.conversion": ParameterEstimate(
            conversion, conversion * (1 - conversion) * fit.errors[0]
        ),
        "consumers.choice.conversion_selectivity": ParameterEstimate(
            fit.coefficients[1], fit.errors[1]
        ),
    }


def _simulate_displacement(
    dataset: InteractionDataset, costs: Floats, offered_items: Ints
) -> tuple[float, float]:
    """Pair the offers with random real baskets, of which each can lose its most expensive pick.

    Returns:
        The share of the offers that are accepted, and the share of those that displace the pick.
    """
    purchases = get_purchases(dataset).select(*VISIT_KEY, cost=costs[dataset.items])
    max_costs = purchases.group_by(VISIT_KEY, maintain_order=True).max()["cost"].to_numpy()
    rng = np.random.default_rng(0)
    offer_costs = costs[rng.choice(offered_items, N_SAMPLED_OFFERS)]
    pick_costs = rng.choice(max_costs, N_SAMPLED_OFFERS)
    acceptance_samples, displacement_samples = rng.random((2, N_SAMPLED_OFFERS))
    is_accepted = accept_offer(offer_costs, pick_costs, DISPLACEMENT, acceptance_samples)
    is_displaced = displacement_samples * pick_costs < DISPLACEMENT * offer_costs
    return float(is_accepted.mean()), float(is_displaced[is_accepted].mean())


def _compute_browse_probability(parameters: FittedParameters, visit_ratio: float) -> float:
    """Return the mean probability that gives `visit_ratio` browsing visits for each buying one."""
    probability = parameters.activity.purchase_probability
    # `ActivityDynamic` makes it proportional to each consumer's purchase probability.
    factor = visit_ratio * probability.sum() / (probability @ (1 - probability) + 1e-12)
    return float(np.minimum(1, factor * probability).mean())
