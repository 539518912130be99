"""Confidence intervals and paired differences over seeds."""

from enum import StrEnum
from typing import Any, NamedTuple

import attrs
import numpy as np
import polars as pl
import scipy
from numpy.typing import ArrayLike

from market.formatting import ZERO_TOLERANCE, format_interval
from strategies._utils.arrays import Floats

ALPHA = 0.05
POWER = 0.8
RANGE_COVERAGE = 0.8  # the least and the greatest of nine draws have this coverage
MAX_SUGGESTED_SEEDS = 1000
MAX_RELATIVE_CHANGE = 100  # beyond this multiple of the baseline, the baseline counts as zero
# Yamashita et al.'s summary of a learning curve.
RISE_THRESHOLD = 0.05
PEAK_STEPS = 30


class Estimate(NamedTuple):
    """A mean with its confidence interval.

    Attributes:
        mean: The point estimate.
        low: The lower bound, or NaN with fewer than two values.
        high: The upper bound, or NaN with fewer than two values.
    """

    mean: float
    low: float
    high: float

    def under(self, name: str) -> dict[str, float]:
        """Return the three values as the columns `NAME`, `NAME_low` and `NAME_high`."""
        return dict(zip(get_estimate_columns(name), self, strict=True))

    def __str__(self) -> str:
        return format_interval(self)


NO_ESTIMATE = Estimate(np.nan, np.nan, np.nan)


class Prediction(NamedTuple):
    """The median of some draws, with a prediction interval for one more draw.

    Attributes:
        median: The median.
        low: The lower bound, or NaN with fewer than two values.
        high: The upper bound, or NaN with fewer than two values.
        coverage: The probability that the next draw is within the bounds.
    """

    median: float
    low: float
    high: float
    coverage: float


class Significance(StrEnum):
    """What the interval of a difference shows. The values appear in a summary's `verdict`."""

    BETTER = "better"
    WORSE = "worse"
    INCONCLUSIVE = "cannot separate these"
    NO_VALUE = "no value"

    @property
    def is_conclusive(self) -> bool:
        return self in (Significance.BETTER, Significance.WORSE)


@attrs.frozen(eq=False)
class PairedDifference:
    """The difference between two conditions, paired by seed.

    Attributes:
        treatment: One value per seed, shape `(n_seeds,)`. A NaN on either side drops the seed.
        control: The values that are subtracted, of the same shape.
        comparisons: The number of comparisons for the Bonferroni correction.
    """

    treatment: Floats
    control: Floats
    comparisons: int = 1

    @property
    def by_seed(self) -> Floats:
        """The difference on every seed, shape `(n_seeds,)`: NaN where a side has no value."""
        return self.treatment - self.control

    @property
    def differences(self) -> Floats:
        """The difference for each seed on which both sides have a value."""
        differences = self.by_seed
        return differences[~np.isnan(differences)]

    @property
    def absolute(self) -> Estimate:
        return estimate(self.differences, self.comparisons)

    @property
    def relative(self) -> Estimate:
        """The difference as a fraction of the control's mean, if that is clearly positive."""
        control = self.control[~np.isnan(self.by_seed)]
        absolute = self.absolute
        if not len(control) or control.min() <= 0:
            return NO_ESTIMATE
        if np.nanmax(np.abs(absolute)) > MAX_RELATIVE_CHANGE * control.mean():
            return NO_ESTIMATE
        return Estimate(*(value / control.mean() for value in absolute))

    @property
    def ratios(self) -> Floats:
        """Each seed's difference as a fraction of its control, or nothing without `relative`."""
        if np.isnan(self.relative.mean):
            return np.empty(0)
        return self.differences / self.control[~np.isnan(self.by_seed)]

    def estimate_required_seeds(self) -> int | None:
        """Return the seed count with which a difference of this size has the power `POWER`.

        It needs two or more differences, and is None above `MAX_SUGGESTED_SEEDS`.
        """
        differences = self.differences
        counts = np.arange(len(differences) + 1, MAX_SUGGESTED_SEEDS + 1)
        threshold = get_power_multiplier(counts - 1, self.comparisons) * differences.std(ddof=1)
        sufficient = counts[threshold < abs(differences.mean()) * np.sqrt(counts)]
        return int(sufficient[0]) if len(sufficient) else None


def estimate(values: ArrayLike, comparisons: int = 1) -> Estimate:
    """Return the mean of `values` with its 95% Student's t interval.

    Args:
        values: One value per seed; NaN is ignored. Pass differences for a paired comparison.
        comparisons: The intervals of this many estimates hold jointly (Bonferroni).
    """
    sample = np.asarray(values, float)
    sample = sample[~np.isnan(sample)]
    if len(sample) < 2:
        return Estimate(float(sample[0]), np.nan, np.nan) if len(sample) else NO_ESTIMATE
    mean = sample.mean()
    standard_error = sample.std(ddof=1) / np.sqrt(len(sample))
    half_width = get_t_critical_value(len(sample) - 1, comparisons) * standard_error
    return Estimate(float(mean), float(mean - half_width), float(mean + half_width))


def predict_draw(values: Floats) -> Prediction:
    """Return the median of `values` and their central range, which assumes no distribution.

    A further draw is below the `i`th smallest of `n` with probability `i / (n + 1)`, which is
    Weibull's definition of a quantile. So `n` values support a coverage of `(n - 1) / (n + 1)` at
    most, and the coverage is the smaller of that and `RANGE_COVERAGE`.
    """
    count = len(values)
    if count < 2:
        return Prediction(float(values[0]) if count else np.nan, np.nan, np.nan, np.nan)
    coverage = min(RANGE_COVERAGE, (count - 1) / (count + 1))
    levels = [0.5, (1 - coverage) / 2, (1 + coverage) / 2]
    median, low, high = np.quantile(values, levels, method="weibull").tolist()
    return Prediction(median, low, high, coverage)


def estimate_by_group(rows: pl.DataFrame, by: list[str]) -> pl.DataFrame:
    """Apply `estimate` to the column `value` of each group, giving `mean`, `low` and `high`."""
    value = pl.col("value")
    groups = rows.group_by(by, maintain_order=True).agg(
        mean=value.mean(), standard_error=value.std() / value.count().sqrt(), count=value.count()
    )
    critical_values = get_t_critical_value(groups["count"].cast(pl.Float64).to_numpy() - 1)
    half_width = pl.Series(critical_values).fill_nan(None) * pl.col("standard_error")
    mean = pl.col("mean")
    return groups.select(*by, mean, low=mean - half_width, high=mean + half_width)


def estimate_proportion(outcomes: ArrayLike) -> Estimate:
    """Return the fraction of true values in `outcomes`, with Wilson's 95% interval."""
    trials = np.size(outcomes)
    if not trials:
        return NO_ESTIMATE
    successes = int(np.count_nonzero(outcomes))
    z = float(scipy.special.ndtri(1 - ALPHA / 2))
    center = (successes + z**2 / 2) / (trials + z**2)
    half_width = z * np.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    return Estimate(successes / trials, center - half_width, center + half_width)


def classify_difference(difference: Estimate, lower_is_better: bool = False) -> Significance:
    """Classify a difference by whether its interval excludes zero, and on which side."""
    if np.isnan(difference.mean):
        return Significance.NO_VALUE
    if not (difference.low > ZERO_TOLERANCE or difference.high < -ZERO_TOLERANCE):
        return Significance.INCONCLUSIVE
    return Significance.BETTER if (difference.mean < 0) == lower_is_better else Significance.WORSE


def rise_and_peak(curve: Floats, level: float) -> tuple[float, float]:
    """Summarize a learning curve as Yamashita et al. do.

    Args:
        curve: A metric by step from step 1, shape `(n_steps,)`.
        level: The reference level, usually the mean under random slates.

    Returns:
        The first step at least 0.05 above `level`, and the mean from that step through 30 more.
        Both are NaN if the curve never rises.
    """
    indices = np.flatnonzero(curve >= level + RISE_THRESHOLD)
    if not len(indices):
        return np.nan, np.nan
    start = int(indices[0])
    return start + 1, float(np.nanmean(curve[start : start + PEAK_STEPS + 1]))


def get_estimate_columns(name: str) -> list[str]:
    """Return the names of the three columns in which a summary holds the estimate `name`."""
    prefix = "" if name == "mean" else f"{name}_"
    return [name, f"{prefix}low", f"{prefix}high"]


def read_estimate(row: dict[str, Any], name: str) -> Estimate:
    """Return the estimate `name` from a summary's row, with NaN for null."""
    return Estimate(*np.array([row[column] for column in get_estimate_columns(name)], float))


def get_t_critical_value(degrees_of_freedom: Any, comparisons: int = 1) -> Any:
    """Return the half-width of a two-sided interval in standard errors. It accepts arrays."""
    return scipy.special.stdtrit(degrees_of_freedom, 1 - ALPHA / 2 / max(1, comparisons))


def get_power_multiplier(degrees_of_freedom: Any, comparisons: int = 1) -> Any:
    """Return the minimum detectable effect of a t-test in standard errors. It accepts arrays."""
    power_quantile = scipy.special.stdtrit(degrees_of_freedom, POWER)
    return get_t_critical_value(degrees_of_freedom, comparisons) + power_quantile
