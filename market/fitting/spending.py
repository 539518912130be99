"""Fitting the quantity of a purchase, and the mean value of each consumer's purchases."""

from typing import NamedTuple, Self

import numpy as np
import polars as pl

from market.fitting.activity import estimate_consumer_means
from market.fitting.dataset import get_purchases
from market.fitting.splitting import find_cutoff_step
from market.model.fitted.dataset import InteractionDataset
from market.model.fitted.parameters import QuantityModel
from strategies._utils.arrays import Floats

# Pseudo-counts of average purchases.
ITEM_PRIOR_COUNT = 2
CONSUMER_PRIOR_COUNT = 10
MAX_VALUE_QUANTILE = 0.9995  # values are capped here, so one outlier cannot set an item's units
MAX_LOG_STD = 1.5


class Spending(NamedTuple):
    """The fitted quantities and purchase values.

    Attributes:
        quantity_model: The units in a purchase.
        mean_value: The mean value of a purchase, `(n_consumers,)`.
        n_purchases: The recency-weighted count of purchases behind `mean_value`.
    """

    quantity_model: QuantityModel
    mean_value: Floats
    n_purchases: Floats

    def adjust_for_shares(
        self, price: Floats | None, recent_shares: Floats, future_shares: Floats
    ) -> Self:
        """Return a copy whose `mean_value` reflects a change in the items' shares of sales."""
        values = np.exp(self.quantity_model.compute_relative_log_price(price))
        future_mean = np.average(values, weights=future_shares)
        recent_mean = np.average(values, weights=recent_shares)
        return self._replace(mean_value=self.mean_value * (future_mean / recent_mean))


def fit_spending(dataset: InteractionDataset, visits: pl.DataFrame) -> Spending:
    """Fit quantities and purchase values. Without prices, every unit has a value of 1.

    `visits` is the table that `fit_activity` returns.
    """
    if dataset.quantities is None and dataset.paid is None:
        ones = np.ones(dataset.n_consumers)
        single_units = QuantityModel.from_single_units(dataset.n_consumers, dataset.n_items)
        return Spending(single_units, mean_value=ones, n_purchases=ones)
    base_prices = np.ones(dataset.n_items) if dataset.price is None else dataset.price.clip(1e-9)
    unit_prices = base_prices[dataset.items] if dataset.paid is None else dataset.paid.clip(1e-9)

    purchases = get_purchases(dataset).join(
        visits.with_row_index("visit"), ["consumer", "step"], maintain_order="left"
    )
    visit_ids = purchases["visit"].to_numpy()
    weights = purchases["weight"].to_numpy()
    basket_scale = visits["scale"].to_numpy()
    sizes = np.bincount(visit_ids)
    mean_sizes = estimate_consumer_means(visits, sizes * basket_scale)
    size_weighted_visits = visits.with_columns(pl.col("weight") * pl.Series(sizes / sizes.mean()))
    is_recent = dataset.steps >= min(find_cutoff_step(dataset) + 1, dataset.last_step)

    def estimate_purchase_means(values: Floats) -> Floats:
        """Cap each mean by the mean per visit, since small baskets often have large quantities."""
        totals = np.bincount(visit_ids, values)
        purchase_means = estimate_consumer_means(size_weighted_visits, totals / sizes)
        visit_means = estimate_consumer_means(visits, totals * basket_scale)
        return np.minimum(purchase_means, visit_means / mean_sizes) + 1e-12

    def rescale_to_recent(means: Floats, values: Floats, factors: Floats | float = 1.0) -> Floats:
        """Rescale `means` so that `means * factors` sums to `values` over recent purchases."""
        predicted = means[dataset.consumers] * factors
        observed_total = values[is_recent].sum() + 1e-12
        return np.asarray(means * observed_total / (predicted[is_recent].sum() + 1e-12))

    min_units = 1.0 if np.all(dataset.units % 1 == 0) else 0.0
    extra_units, log_std = _fit_extra_units(dataset, base_prices, min_units)

    # A consumer's scale is the value of their extra units, over an average buyer's of those items.
    n_purchases = np.bincount(dataset.consumers, weights).astype(float)
    baseline_values = (base_prices * extra_units)[dataset.items]
    baseline_sums = np.bincount(dataset.consumers, weights * baseline_values)
    prior_sum = CONSUMER_PRIOR_COUNT * baseline_values.mean()
    baseline_means = (baseline_sums + prior_sum) / (n_purchases + CONSUMER_PRIOR_COUNT)
    extra_values = unit_prices * (dataset.units - min_units)
    consumer_scale = estimate_purchase_means(extra_values) / (baseline_means + 1e-12)
    quantity_model = QuantityModel(
        min_units=min_units,
        extra_units=extra_units,
        consumer_scale=rescale_to_recent(consumer_scale, extra_values, baseline_values),
        log_std=log_std,
    )
    values = unit_prices * dataset.units
    mean_value = rescale_to_recent(estimate_purchase_means(values), values)
    return Spending(quantity_model, mean_value, n_purchases)


def _fit_extra_units(
    dataset: InteractionDataset, base_prices: Floats, min_units: float
) -> tuple[Floats, float]:
    """Fit `QuantityModel.extra_units` and `log_std`, alternating item and consumer effects.

    An item with few sales is shrunk toward the items of similar price.
    """
    consumers = dataset.consumers
    items = dataset.items
    price = base_prices[items]
    max_value = np.quantile(price * dataset.units, MAX_VALUE_QUANTILE)
    observed = np.minimum(dataset.units - min_units, max_value / price)
    _, price_bins = np.unique(np.floor(np.log2(base_prices)), return_inverse=True)
    item_sums = np.bincount(items, observed)
    observed_values = np.bincount(consumers, price * observed)
    prior_value = CONSUMER_PRIOR_COUNT * np.mean(price * observed) + 1e-12
    scale = np.ones(len(dataset))
    for _ in range(4):
        exposure = np.bincount(items, scale)
        bin_means = np.bincount(price_bins, item_sums) / np.bincount(price_bins, exposure)
        prior_sums = ITEM_PRIOR_COUNT * bin_means[price_bins]
        extra_units = (item_sums + prior_sums) / (exposure + ITEM_PRIOR_COUNT)
        expected_values = np.bincount(consumers, price * extra_units[items])
        scale = ((observed_values + prior_value) / (expected_values + prior_value))[consumers]
    mean = extra_units[items] * scale
    rounding_variance = min_units * (mean % 1) * (1 - mean % 1)
    variance = (observed - mean) ** 2 - rounding_variance
    relative_variance = max(0.0, float(price**2 @ variance)) / (price**2 @ mean**2 + 1e-300)
    return extra_units, min(float(np.sqrt(np.log1p(relative_variance))), MAX_LOG_STD)
