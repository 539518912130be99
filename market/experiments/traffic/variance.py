"""The variance of an A/B test by its length, measured on a fitted market's real history.

The variance is that over random assignments of the real outcomes, so it needs no simulation, and
covers the whole shop even if the simulated market is a sample.
"""

from enum import StrEnum
from typing import Self

import attrs
import numpy as np
import scipy

from market.config.schema import Scenario
from market.experiments.traffic.history import ConsumerHistory, build_capped_revenue
from market.measures.base import Metric
from market.model.fitted.dataset import InteractionDataset
from strategies._utils.arrays import Floats, Ints

MIN_PERIOD_COUNT = 8  # half of a shorter history cannot separate the two terms of a variance
MAX_MEASURED_WEEKS = 52  # earlier traffic says little about the present
LENGTH_COUNT = 6


class PlanDesign(StrEnum):
    """A design that a plan ranks. Each gives B half of the consumers, periods or positions."""

    SPLIT = "split"
    CUPED = "split with CUPED"
    SWITCHBACK = "switchback"
    INTERLEAVED = "interleaving"


@attrs.frozen
class VarianceCurve:
    """The variance of a relative effect's estimate, which is `persistent + transient / weeks`.

    Attributes:
        persistent: The part due to lasting differences between consumers, who keep returning.
        transient: The part that a longer test averages out.
    """

    persistent: float
    transient: float

    @classmethod
    def from_measurements(cls, lengths: Floats, variances: Floats) -> Self:
        """Fit the curve by least squares of the relative errors, in the unit of `lengths`."""
        is_positive = variances > 0
        if not is_positive.any():
            return cls(0.0, 0.0)
        regressors = np.column_stack([np.ones(len(lengths)), 1 / lengths])[is_positive]
        regressors /= variances[is_positive, None]
        coefficients, _ = scipy.optimize.nnls(regressors, np.ones(len(regressors)))
        return cls(*coefficients.tolist())

    def predict(self, weeks: Floats | float) -> Floats:
        """Return the variance of a test of each length."""
        return np.asarray(self.persistent + self.transient / weeks)


@attrs.frozen(kw_only=True)
class TrafficProfile:
    """What a plan needs of the history. A study saves it, and it describes no single consumer.

    Attributes:
        consumer_count: The consumers in the history.
        step_weeks: The length of a step in weeks.
        period_weeks: The whole number of steps that is nearest to a week, in weeks. A test lasts
            a whole number of such periods, and a switchback may change arms after each.
        measured_weeks: The longest test that was measured. Longer ones are extrapolated.
        revenue_cap: The cap of `capped_revenue`, or None without prices.
        weekly_totals: The mean total of each metric in a week.
        curves: The variance, by metric and design.
    """

    consumer_count: int
    step_weeks: float
    period_weeks: float
    measured_weeks: float
    revenue_cap: float | None
    weekly_totals: dict[str, float]
    curves: dict[str, dict[PlanDesign, VarianceCurve]]

    @property
    def extra_metrics(self) -> list[Metric]:
        """The metrics that a study must measure for the plan, and that are not built in."""
        return [] if self.revenue_cap is None else [build_capped_revenue(self.revenue_cap)]

    @property
    def proxy_metrics(self) -> list[str | Metric]:
        """The metrics that a plan offers beside the objective."""
        names = ["purchases"] if self.revenue_cap is None else ["purchases", "revenue"]
        return [*names, *self.extra_metrics]


def measure_traffic(scenario: Scenario) -> TrafficProfile | None:
    """Return the profile of a fitted market's history, or None if it has none with real dates."""
    dataset = scenario.fitted.parameters.dataset if scenario.fitted else None
    return measure_dataset(dataset) if dataset and dataset.step else None


def measure_dataset(dataset: InteractionDataset) -> TrafficProfile | None:
    """Measure the variances in `dataset`, or return None if it is too short."""
    history = ConsumerHistory(dataset)
    period_steps = max(1, round(1 / history.step_weeks))
    period_weeks = period_steps * history.step_weeks
    stop = dataset.last_step - int(dataset.last_step_fraction < 1)
    period_count = stop // period_steps
    if period_count < MIN_PERIOD_COUNT:
        return None
    recent_count = min(period_count, max(MIN_PERIOD_COUNT, int(MAX_MEASURED_WEEKS / period_weeks)))
    bounds = stop - period_steps * np.arange(recent_count, -1, -1)
    # Splits are measured in the later half, so that each has a history for CUPED.
    split_count = min(recent_count, period_count // 2)
    split_bounds = bounds[-split_count - 1 :]
    lengths = np.unique(np.geomspace(1, split_count, LENGTH_COUNT).round().astype(int))

    weekly_totals = {}
    curves = {}
    for metric, amounts in history.amounts.items():
        totals = np.diff(np.append(0, amounts.sum(axis=0).cumsum())[bounds])
        mean_total = totals[-split_count:].mean()
        if min(mean_total, totals.mean()) <= 0:  # a relative effect is undefined
            continue
        weekly_totals[metric] = float(mean_total / period_weeks)
        variances = np.array([_measure_splits(history, metric, split_bounds, n) for n in lengths])
        split, cuped = variances.T / (lengths * mean_total) ** 2
        pair_variance = np.mean(np.diff(totals) ** 2) / totals.mean() ** 2
        curves[metric] = {
            PlanDesign.SPLIT: VarianceCurve.from_measurements(lengths * period_weeks, split),
            PlanDesign.CUPED: VarianceCurve.from_measurements(lengths * period_weeks, cuped),
            PlanDesign.SWITCHBACK: VarianceCurve(0.0, float(pair_variance * 2 * period_weeks)),
        }
    return TrafficProfile(
        consumer_count=dataset.n_consumers,
        step_weeks=history.step_weeks,
        period_weeks=period_weeks,
        measured_weeks=split_count * period_weeks,
        revenue_cap=history.revenue_cap,
        weekly_totals=weekly_totals,
        curves=curves,
    )


def compute_covariates(scenario: Scenario, metric: str) -> Floats | None:
    """Return `metric` for each consumer of a fitted market's history, if that records it."""
    if not scenario.fitted:
        return None
    dataset = scenario.fitted.parameters.dataset
    history = ConsumerHistory(dataset)
    if metric not in history.amounts:
        return None
    return history.compute_covariate(metric, dataset.last_step)


def apply_cuped(values: Floats, covariates: Floats) -> Floats:
    """Subtract from `values` what the covariates predict, with one regression for both arms.

    The covariates predate the test, so the arms' difference keeps its expectation.

    Args:
        values: Each consumer's outcome, shape `(n_consumers,)`.
        covariates: Shape `(n_consumers, n_covariates)`. A NaN causes no adjustment.
    """
    centered = np.ma.masked_invalid(covariates).anom(axis=0).filled(0)
    slopes, *_ = np.linalg.lstsq(centered, values)
    return np.asarray(values - centered @ slopes)


def _measure_splits(history: ConsumerHistory, metric: str, bounds: Ints, length: int) -> Floats:
    """Return the variance of an even split's estimate of the total effect, without and with CUPED.

    It is the mean over consecutive tests of `length` periods, whose step indices are in `bounds`.
    """
    variances = []
    for index in range(len(bounds) - 1, length - 1, -length):
        start = int(bounds[index - length])
        stop = int(bounds[index])
        is_known = history.sum_steps("purchases", 0, stop) > 0
        values = history.sum_steps(metric, start, stop)[is_known]
        adjusted = apply_cuped(values, history.compute_covariate(metric, start)[is_known, None])
        variances.append(4 * len(values) * np.var([values, adjusted], axis=1))
    return np.asarray(np.mean(variances, axis=0))
