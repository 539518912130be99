"""The number of consumers or steps with which an A/B test has the power `POWER`."""

import numpy as np
import scipy

from market.experiments.traffic.variance import VarianceCurve
from market.statistics import POWER, get_power_multiplier, get_t_critical_value
from strategies._utils.arrays import Floats

MAX_EXTRAPOLATION = 100  # no length is predicted beyond this multiple of the longest test


def compute_equivalent_effect(
    effect: float, seed_variance: float, degrees_of_freedom: float
) -> float:
    """Return the constant effect that needs as large a test as one that varies between seeds.

    A test with the standard error `s` has the power `POWER` if

        abs(effect) = critical_value * s + power_quantile * sqrt(s**2 + seed_variance)

    The result is the minimum detectable effect at that `s`, with the sign of `effect`. It is 0 if
    the effect has the opposite sign on so many seeds that no test has that power.

    Args:
        effect: The mean over seeds.
        seed_variance: The variance between seeds, without that from sampling consumers or periods.
        degrees_of_freedom: Those of the t-test.
    """
    critical_value = get_t_critical_value(degrees_of_freedom)
    power_quantile = scipy.special.stdtrit(degrees_of_freedom, POWER)
    root = np.sqrt(effect**2 + (critical_value**2 - power_quantile**2) * seed_variance)
    size = (critical_value * abs(effect) - power_quantile * root) / (
        critical_value - power_quantile
    )
    return float(np.sign(effect) * np.maximum(size, 0))


def estimate_required_consumers(
    consumer_count: int, effects: Floats, detectable: Floats, degrees_of_freedom: Floats
) -> Floats:
    """Return the consumers that each length needs, which are infinite for an effect of 0.

    Args:
        consumer_count: The consumers of the measured test.
        effects: The effect at each length, shape `(n_lengths,)`.
        detectable: The minimum detectable effect at each length.
        degrees_of_freedom: Those of the measured test at each length.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = (detectable / effects) ** 2
    # A smaller test has a higher critical value, which costs z**2 / 2 degrees of freedom
    # (Guenther 1981). `detectable` includes the fraction `ratios` of that cost.
    corrections = get_t_critical_value(np.inf) ** 2 / 2 / degrees_of_freedom
    return np.asarray(np.ceil(consumer_count * (ratios + corrections * (1 - ratios).clip(0))))


def estimate_required_pairs(pair_count: int, effect: float, variance: float) -> float:
    """Return the pairs of periods that a switchback needs, or infinity if none suffice.

    Args:
        pair_count: The pairs of the measured test, which has too few.
        effect: The effect to detect.
        variance: That of the measured test's estimate.
    """
    counts = np.arange(pair_count + 1, MAX_EXTRAPOLATION * pair_count)
    detectable = get_power_multiplier(counts - 1) * np.sqrt(variance * pair_count / counts)
    return float(counts[detectable <= abs(effect)].astype(float).min(initial=np.inf))


def estimate_required_steps(step_counts: Floats, effects: Floats, detectable: Floats) -> float:
    """Return the test length from which on the effect is detectable.

    Beyond the measured lengths, the effect is assumed constant and the variance `a + b / steps`,
    where `a` comes from persistent differences between consumers.

    Args:
        step_counts: The measured lengths in increasing order, shape `(n_lengths,)`.
        effects: The effect at each length.
        detectable: The minimum detectable effect at each length.

    Returns:
        The number of steps, infinity if no length suffices, or NaN if it cannot be estimated.
    """
    is_measured = ~np.isnan(effects + detectable)
    if not is_measured.any():
        return np.nan
    step_counts = step_counts[is_measured]
    effects = effects[is_measured]
    detectable = detectable[is_measured]
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = (effects * np.sign(effects[-1])).clip(0) / detectable
    squared_ratios = np.nan_to_num(ratios, posinf=1) ** 2
    underpowered = np.flatnonzero(squared_ratios < 1)
    if not len(underpowered):
        return float(step_counts[0])
    if underpowered[-1] < len(step_counts) - 1:
        bracket = slice(underpowered[-1], underpowered[-1] + 2)
        return float(np.ceil(np.interp(1, squared_ratios[bracket], step_counts[bracket])))

    is_long = (step_counts >= step_counts[-1] / 4) & (detectable > 0)
    if is_long.sum() < 2:
        return np.nan
    # The squared detectable effect is proportional to the variance, so it follows such a curve.
    curve = VarianceCurve.from_measurements(step_counts[is_long], detectable[is_long] ** 2)
    slack = effects[-1] ** 2 - curve.persistent
    if slack <= 0 or curve.transient / slack > MAX_EXTRAPOLATION * step_counts[-1]:
        return np.inf
    return float(max(np.ceil(curve.transient / slack), step_counts[-1] + 1))
