"""Forecasting each item's share of sales, and the launches of new items."""

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from market.fitting.dataset import find_launch_steps
from market.fitting.smoothing import fit_trend
from market.fitting.splitting import TrainTestSplit, find_cutoff_step
from market.measures.formulas import compute_gini
from market.model.fitted.dataset import InteractionDataset
from market.model.fitted.parameters import MONTHS
from strategies._utils.arrays import Floats, Ints

MAX_LAUNCH_TEMPLATES = 500


class ShareForecaster(NamedTuple):
    """A forecast of shares of sales as a mixture of recent, long-run and uniform shares.

    Attributes:
        half_life: The number of steps in which the weight of a sale in the recent shares halves.
        long_run_weight: The mixture weight of the shares over the whole history.
        uniform_weight: The mixture weight of equal shares.
        exponent: Applied to the shares below the mean, to restore the concentration that smoothing
            removes. Applying it to the others would exaggerate the best sellers.
    """

    half_life: float = np.inf
    long_run_weight: float = 0.0
    uniform_weight: float = 0.1
    exponent: float = 1.0

    def predict(
        self, dataset: InteractionDataset, item_seasonality: Floats | None = None
    ) -> Floats:
        """Return the shares, `(n_items,)`. With `item_seasonality`, they are deseasonalized."""
        steps = dataset.run_steps
        weights = (0.5 ** (-steps / self.half_life))[dataset.steps - 1]
        weights *= (1 - self.long_run_weight - self.uniform_weight) / weights.sum()
        weights += self.long_run_weight / len(dataset)
        shares = np.bincount(dataset.items, weights, dataset.n_items).astype(float)
        if item_seasonality is not None:
            months = dataset.get_year_bins(steps, MONTHS)[dataset.steps - 1]
            shares /= item_seasonality @ np.bincount(months, weights, MONTHS) / weights.sum()
        shares += self.uniform_weight / dataset.n_items
        shares *= np.minimum(1, shares / shares.mean()) ** (self.exponent - 1)
        return np.asarray(shares / shares.sum())


class LaunchForecast(NamedTuple):
    """The new items of a run.

    Attributes:
        rate: The number of launches in a step.
        template_ids: The real items that new ones copy.
        shares: The sales of one copy of each template, over those of all real items together.
    """

    rate: float
    template_ids: Ints
    shares: Floats


def tune_share_forecaster(split: TrainTestSplit, rng: np.random.Generator) -> ShareForecaster:
    """Select the mixture by the test set's likelihood, and the exponent by its Gini coefficient."""
    train, test = split
    sales = np.bincount(test.items, minlength=test.n_items)[: train.n_items]
    if not sales.any():
        return ShareForecaster()

    def compute_log_likelihood(forecaster: ShareForecaster) -> float:
        return float(sales @ np.log(forecaster.predict(train)))

    def compute_gini_error(forecaster: ShareForecaster) -> float:
        simulated_sales = rng.multinomial(sales.sum(), forecaster.predict(train))
        return abs(compute_gini(simulated_sales) - compute_gini(sales))

    half_lives = [np.inf, *(train.last_step / 2.0 ** np.arange(1, 8))]
    grid = product(half_lives, (0.05, 0.3), (0.01, 0.1, 0.3, 0.65))
    best = max((ShareForecaster(*values) for values in grid), key=compute_log_likelihood)
    candidates = (best._replace(exponent=exponent) for exponent in np.arange(0.8, 2.5, 0.1))
    return min(candidates, key=compute_gini_error)


def fit_launches(
    dataset: InteractionDataset, shares: Floats, horizon: int, rng: np.random.Generator
) -> LaunchForecast:
    """Forecast the launches of the next `horizon` steps from the items first sold recently.

    `shares` is the forecast share of sales of each item of `dataset`.
    """
    cutoff = find_cutoff_step(dataset)
    launch_steps = find_launch_steps(dataset)
    new_items = np.flatnonzero(launch_steps > cutoff)
    candidates = new_items if len(new_items) else np.arange(dataset.n_items)
    template_ids = np.sort(rng.permutation(candidates)[:MAX_LAUNCH_TEMPLATES])
    template_shares = shares[template_ids]
    if not len(new_items):
        return LaunchForecast(0.0, template_ids, template_shares)

    # In a short history, many first sales are of old items. So the rate may fall, but not rise.
    launch_counts = np.bincount(launch_steps - 1, minlength=dataset.last_step).astype(float)
    trend, _ = fit_trend(launch_counts, np.ones(dataset.last_step), horizon)
    recent_rate = launch_counts[cutoff:].mean()
    rate = float(np.clip(trend.predict(dataset, horizon).mean(), recent_rate / 2, recent_rate))

    # Solve for the share of one new item that explains the new items' sales after their first.
    recent = dataset.select_rows(dataset.steps > cutoff)
    step_sales = np.bincount(recent.steps)[cutoff + 1 :]
    n_on_sale = launch_counts[cutoff:].cumsum()
    n_later_sales = np.sum(launch_steps[recent.items] > cutoff) - len(new_items)

    def compute_excess_sales(share: float) -> float:
        return float(step_sales @ (1 - 1 / (1 + share * n_on_sale)) - n_later_sales)

    share = brentq(compute_excess_sales, 0, 1) if compute_excess_sales(1) > 0 else 1.0
    share *= recent_rate / rate  # the old items that a lower rate excludes had few sales
    share += 1 / (step_sales.mean() * (horizon + 1) / 2)  # the first sale, over the time on sale
    return LaunchForecast(rate, template_ids, share * template_shares / template_shares.mean())
