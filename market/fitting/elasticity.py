"""Estimating how demand responds to price, from the price changes in a history.

The price sensitivity compares the items whose prices moved with the other items in the same period.
It is the elasticity of the number of purchases plus that of the units in a purchase. The
substitution then compares the total units of all items between steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from market.fitting.dataset import get_visits
from market.fitting.uncertain_keys import UNCERTAIN_KEYS
from market.model.fitted.dataset import HOURS_PER_UNIT, InteractionDataset
from market.statistics import get_t_critical_value
from strategies._utils.arrays import Floats, Ints

DEFAULT_SENSITIVITY = UNCERTAIN_KEYS["consumers.choice.price_sensitivity"].value
MAX_SENSITIVITY = 20.0
MAX_HALF_WIDTH = 1.0  # of an informative confidence interval; the assumed range is little wider
MIN_LOG_PRICE_STD = 0.02  # of an item whose price moved
MAX_WITHIN_VARIANCE_RATIO = 0.25  # of an item's log price: within periods, over between periods
MIN_DEGREES_OF_FREEDOM = 5  # of an item's variance within periods
MIN_SALES_FRACTION = 0.1  # of the moved items, since a few on clearance are not representative
MIN_CONTROLLED_FRACTION = 0.02  # of the variance of prices, that is not common to all items
MIN_ITEMS = 5
MAX_ITEMS = 2000  # of those that moved, and of the controls
MAX_ITERATIONS = 60
CONVERGENCE_TOLERANCE = 1e-4

DEFAULT_SUBSTITUTION = UNCERTAIN_KEYS["consumers.choice.substitution"].value
MAX_SUBSTITUTION_HALF_WIDTH = 0.3  # that of the assumed range
MAX_NOISE_FRACTION = 0.5  # of the variance of the price index, that is sampling error
MIN_STEPS = 10  # beyond the number of coefficients


class PriceEstimate(NamedTuple):
    """The keys of `FitCheck.price_sensitivity` and `FitCheck.substitution`.

    Attributes:
        value: The estimate, or the default.
        low: The lower end of its 95% confidence interval.
        high: The upper end.
        fitted: Whether the history identified `value`.
        items: The number of items whose price changes it is based on.
        error: The standard error.
    """

    value: float
    low: float | None = None
    high: float | None = None
    fitted: bool = False
    items: int = 0
    error: float | None = None


class _Slope(NamedTuple):
    """A regression coefficient, with each item's part of its error and of its information."""

    value: float
    influences: Floats
    information: Floats


def fit_price_sensitivity(dataset: InteractionDataset) -> PriceEstimate:
    """Estimate the sensitivity with periods of one step, or of a week if those are too sparse."""
    if dataset.paid is None or dataset.start is None:
        return PriceEstimate(DEFAULT_SENSITIVITY)
    for period_length in sorted({1, _count_steps_per_week(dataset)}):
        panel = _build_panel(dataset, period_length)
        n_moved = panel.filter("has_moved")["item"].n_unique()
        if n_moved < MIN_ITEMS:
            continue
        value, error, half_width = _estimate_sensitivity(panel, dataset)
        if half_width <= MAX_HALF_WIDTH and value + half_width > 0:
            return _build_estimate(value, error, half_width, MAX_SENSITIVITY, n_moved)
    return PriceEstimate(DEFAULT_SENSITIVITY)


def fit_substitution(dataset: InteractionDataset, sensitivity: PriceEstimate) -> PriceEstimate:
    """Estimate the share of a discount's extra units that other items lose.

    If prices multiply the demand of a step by `index`, its units change by a factor of about
    `index ** (1 - substitution)`. The regression allows for a trend, the day of the week, and
    errors that persist from step to step.
    """
    default = PriceEstimate(DEFAULT_SUBSTITUTION)
    if not (sensitivity.low and sensitivity.error):
        return default
    steps, log_units, log_index, noise = _compute_price_index(dataset, sensitivity.value)
    weekdays = steps % _count_steps_per_week(dataset)
    controls = np.column_stack([steps, weekdays[:, None] == np.unique(weekdays)])
    degrees_of_freedom = len(steps) - controls.shape[1] - 3
    if degrees_of_freedom < MIN_STEPS:
        return default

    table = np.column_stack([log_units, log_index, controls])
    correlation = 0.0
    for _ in range(5):  # the method of Cochrane and Orcutt
        whitened = table[1:] - correlation * table[:-1]
        coefficients = np.linalg.lstsq(whitened[:, 2:], whitened[:, :2])[0]
        response, index = (whitened[:, :2] - whitened[:, 2:] @ coefficients).T
        # Sampling error in the index would bias the slope toward 0.
        signal = index @ index - (1 + correlation**2) * noise * degrees_of_freedom
        if signal <= (1 - MAX_NOISE_FRACTION) * (index @ index):
            return default
        slope = response @ index / signal
        residuals = (table[:, :2] - controls @ coefficients) @ [1, -slope]
        correlation = max(0, residuals[1:] @ residuals[:-1] / (residuals @ residuals + 1e-12))

    variance = np.sum((response - slope * index) ** 2) / degrees_of_freedom
    slope_error = np.sqrt(variance * (index @ index)) / signal
    # The log of the index is proportional to the sensitivity, whose error therefore carries over.
    error = float(np.hypot(slope_error, slope * sensitivity.error / sensitivity.value))
    half_width = float(get_t_critical_value(degrees_of_freedom) * error)
    if half_width > MAX_SUBSTITUTION_HALF_WIDTH:
        return default
    return _build_estimate(1 - slope, error, half_width, 1, sensitivity.items)


def _count_steps_per_week(dataset: InteractionDataset) -> int:
    return max(1, round(HOURS_PER_UNIT["w"] / dataset.step_hours))


def _build_estimate(
    value: float, error: float, half_width: float, maximum: float, n_items: int
) -> PriceEstimate:
    value, low, high = np.clip([value, value - half_width, value + half_width], 0, maximum).tolist()
    return PriceEstimate(value, low, high, fitted=True, items=n_items, error=error)


def _build_panel(dataset: InteractionDataset, period_length: int) -> pl.DataFrame:
    """Return the `sales`, `units` and mean `log_price` of the usable bestsellers by period.

    An item whose price varies between buyers within a period, as with quantity discounts, neither
    identifies the elasticity nor serves as a control.
    """
    log_price = pl.col("log_price")
    sales = pl.col("sales")
    between_variance = pl.col("between_variance")
    columns = {"item": dataset.items, "price": dataset.paid, "units": dataset.units}
    panel = (
        pl.DataFrame(columns | {"period": (dataset.steps - 1) // period_length})
        .filter(pl.col("price") > 0)
        .with_columns(log_price=pl.col("price").log())
        .group_by("item", "period")
        .agg(
            log_price.mean(),
            pl.col("units").sum(),
            sales=pl.len().cast(pl.Int64),
            sum_of_squares=log_price.var(ddof=0) * pl.len(),
        )
        .sort("item", "period")
    )
    items = panel.group_by("item").agg(
        between_variance=log_price.filter(sales > 1).var(),
        within_variance=pl.col("sum_of_squares").sum() / (sales - 1).sum(),
        degrees_of_freedom=(sales - 1).sum(),
        sales=sales.sum(),
    )
    max_within_variance = MAX_WITHIN_VARIANCE_RATIO * between_variance.clip(MIN_LOG_PRICE_STD**2)
    items = items.filter(
        pl.col("degrees_of_freedom") >= MIN_DEGREES_OF_FREEDOM,
        pl.col("within_variance") <= max_within_variance,
    ).with_columns(has_moved=between_variance > MIN_LOG_PRICE_STD**2)
    if items.filter("has_moved")["sales"].sum() < MIN_SALES_FRACTION * len(dataset):
        items = items.clear()
    items = items.sort("degrees_of_freedom", "item").group_by("has_moved").tail(MAX_ITEMS)
    return panel.join(items.select("item", "has_moved"), "item", maintain_order="left")


def _estimate_sensitivity(
    panel: pl.DataFrame, dataset: InteractionDataset
) -> tuple[float, float, float]:
    """Return the estimate, its standard error clustered by item, and its interval's half-width."""
    items, periods = (panel[name].rank("dense").to_numpy() - 1 for name in ("item", "period"))
    sales = panel["sales"].to_numpy().astype(float)
    units = panel["units"].to_numpy()
    discount = -panel["log_price"].to_numpy()
    discount -= _compute_group_means(items, discount, sales)

    # A price is observed only if the item sells, so the count of purchases is zero-truncated.
    def predict_sales(rate: Floats) -> tuple[Floats, Floats]:
        mean = rate / -np.expm1(-rate)
        return mean, mean * (1 + rate - mean)

    def predict_units(rate: Floats) -> tuple[Floats, Floats]:
        return sales * rate, sales * rate

    purchases = _fit_slope(sales, predict_sales, discount, items, periods)
    if purchases is None:
        return DEFAULT_SENSITIVITY, np.inf, np.inf
    # An item's quantities count by their ratio to its mean, whatever its unit of measure.
    relative_units = units / _compute_group_means(items, units / sales, sales)
    quantities = _fit_slope(relative_units, predict_units, discount, items, periods)
    if quantities is None:
        return DEFAULT_SENSITIVITY, np.inf, np.inf

    # An item that another pick of the basket already holds cannot respond to its price.
    information = purchases.information
    item_share = float(information @ np.bincount(items, sales)) / len(dataset)
    responsive_fraction = max(0.01, 1 - item_share * (len(dataset) / len(get_visits(dataset)) - 1))
    influences = purchases.influences / responsive_fraction + quantities.influences
    # An item's residuals understate its errors by its leverage, and few items may dominate.
    error = float(np.sqrt(np.sum(influences**2 / (1 - information + 1e-12))))
    half_width = float(get_t_critical_value(1 / (information @ information)) * error)
    return purchases.value / responsive_fraction + quantities.value, error, half_width


def _fit_slope(
    counts: Floats,
    predict: Callable[[Floats], tuple[Floats, Floats]],
    regressor: Floats,
    items: Ints,
    periods: Ints,
) -> _Slope | None:
    """Regress the log rate on `regressor`, with a fixed effect for each item and each period.

    Args:
        counts: The response in each cell of the panel.
        predict: Returns the mean and variance of each count, given its rate.
        regressor: Its value in each cell, centered by item.
        items: The item of each cell, numbered from 0.
        periods: The period of each cell, numbered from 0.

    Returns:
        None if the period effects explain `regressor`, as when all prices move together.
    """
    log_rate = np.zeros(len(counts))
    partialed = regressor.copy()
    slope = 0.0

    def compute_residuals() -> tuple[Floats, Floats]:
        mean, variance = predict(np.exp(log_rate.clip(-12, 20)))
        return counts - mean, variance

    for _ in range(MAX_ITERATIONS):  # Newton's method on one block of coefficients at a time
        previous_log_rate = log_rate.copy()
        for groups in items, periods:
            residuals, variance = compute_residuals()
            log_rate += _compute_group_means(groups, residuals / variance, variance).clip(-1, 1)
            partialed -= _compute_group_means(groups, partialed, variance)
        residuals, variance = compute_residuals()
        curvature = variance @ partialed**2
        if curvature <= MIN_CONTROLLED_FRACTION * (variance @ regressor**2):
            return None
        update = float(np.clip(residuals @ partialed / curvature, -0.5, 0.5))
        slope += update
        log_rate += update * partialed
        if np.average(abs(log_rate - previous_log_rate), weights=variance) < CONVERGENCE_TOLERANCE:
            break
    influences, information = (
        np.bincount(items, values * partialed) / curvature
        for values in (compute_residuals()[0], variance * partialed)
    )
    return _Slope(slope, influences, information)


def _compute_price_index(
    dataset: InteractionDataset, sensitivity: float
) -> tuple[Ints, Floats, Floats, float]:
    """Compute the factor by which prices multiplied the demand in each step.

    Returns:
        The steps with sales, but for the first and last, which may be incomplete; their log units;
        their log index; and the mean sampling variance of that log index.
    """
    assert dataset.paid is not None
    rows = dataset.select_rows(
        (dataset.paid > 0) & (dataset.steps > 1) & (dataset.steps < dataset.last_step)
    )
    assert rows.paid is not None
    ones = np.ones(len(rows))
    steps, groups = np.unique(rows.steps, return_inverse=True)
    log_price = np.log(rows.paid)
    log_price -= _compute_group_means(rows.items, log_price, ones)
    # Each purchase, weighted by the inverse of its price's effect, counts as one at the base price.
    deflators = np.exp((sensitivity * log_price).clip(-2, 2))
    units = rows.units / _compute_group_means(rows.items, rows.units, ones)
    totals, base_totals = (np.bincount(groups, values) for values in (units, units * deflators))
    influences = units / totals[groups] - units * deflators / base_totals[groups]
    noise = float(influences @ influences / len(steps))
    return steps, np.log(totals), np.log(totals / base_totals), noise


def _compute_group_means(groups: Ints, values: Floats, weights: Floats) -> Floats:
    """Return, for each value, the weighted mean of its group."""
    sums = np.bincount(groups, values * weights)
    return np.asarray(sums[groups] / np.bincount(groups, weights)[groups])
