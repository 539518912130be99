"""Calibrating the strength of the slate to the lift that a strategy had in a real A/B test."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from market.config.schema import Scenario
from market.fitting.response import MAX_CONVERSION
from market.formatting import format_number
from market.log.schema import ALL_SEGMENTS
from market.measures.compute import metrics
from market.model.choice.logit import LogitChoice
from market.simulation.simulation import run
from strategies._utils.arrays import Floats
from strategies._utils.errors import InputError, prefix_errors, truncate_repr
from strategies.registry import load_strategy
from strategies.spec import Schedule

SEEDS = range(1000, 1030)  # disjoint from a study's default seeds
RELATIVE_TOLERANCE = 0.05  # of the standard error of a simulated lift
MIN_SEEDS = 4  # fewer gains agree by chance too often
MAX_TRIALS = 6 * len(SEEDS)
MAX_STRENGTH = 1000.0
MIN_ELASTICITY = 0.2  # of the gain with respect to the strength

# Ratios between two strengths.
MAX_POOL_RATIO = 1.4  # within which the gain is nearly linear
MIN_SECANT_RATIO = 2.0  # below which noise dominates the slope
MAX_STEP_RATIO = 10.0  # of an increase


class Lift(NamedTuple):
    """A strategy's relative gain over no slate: in revenue, or in purchases without prices."""

    strategy: str
    share: float

    @classmethod
    def from_spec(cls, spec: str | Mapping[str, float]) -> Self:
        """Parse `"popular=0.02"`, `"popular=2%"` or `{"popular": 0.02}`.

        Raises:
            InputError: Unless `spec` is one known strategy with a gain between 0 and 1.
        """
        error = InputError(
            "lift must be one strategy and a gain between 0 and 1, such as popular=0.02 or "
            f"popular=2%, got {truncate_repr(spec)}"
        )
        texts = [spec] if isinstance(spec, str) else [f"{key}={spec[key]}" for key in spec]
        try:
            (text,) = texts
            strategy, _, number = (part.strip() for part in text.rpartition("="))
            share = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            raise error from None
        if not (strategy and 0 < share < 1):
            raise error
        with prefix_errors("lift"):
            for stage in Schedule.of(strategy).stages:
                load_strategy(stage.strategy)
        return cls(strategy, share)


class StrengthSearch(NamedTuple):
    """The result of `search_strength`.

    Attributes:
        strength: The strength that gives the target, or None if none was found.
        last_gain: The mean gain at the last strength that was tried.
    """

    strength: float | None
    last_gain: float


class _Trial(NamedTuple):
    """The gain that one run measured."""

    strength: float
    gain: float


def calibrate_lift(scenario: Scenario, lift: Lift, on_trial: Callable[[], None]) -> dict[str, Any]:
    """Search for the strength of the slate with which `scenario` reproduces `lift`.

    Args:
        scenario: A fitted market.
        lift: The target.
        on_trial: Called before each run of the strategy.

    Returns:
        The fields of `lift`, and `values`, the keys that set that strength.

    Raises:
        InputError: If no strength reproduces the lift.
    """
    metric = "revenue" if scenario.has_prices else "purchases"

    @cache
    def simulate_total(strategy: str, strength: float, seed: int) -> float:
        log = run(scenario, strategy, seed, values=_to_overrides(scenario, strength))
        return float(metrics(log, metric).filter(segment=ALL_SEGMENTS)["value"].sum())

    def simulate_gain(strength: float, seed: int) -> float:
        on_trial()
        return simulate_total(lift.strategy, strength, seed) / simulate_total("none", 1.0, seed) - 1

    strength, last_gain = search_strength(simulate_gain, lift.share)
    if strength is None:
        raise InputError(
            f"lift: no strength of the slate makes {lift.strategy} add "
            f"{format_number(lift.share, 1, percent=True)} to {metric} in this market; "
            f"the last one tried gave {format_number(last_gain, 1, percent=True)}"
        )
    return lift._asdict() | {"values": _to_overrides(scenario, strength)}


def search_strength(simulate_gain: Callable[[float, int], float], target: float) -> StrengthSearch:
    """Find the strength at which the mean of `simulate_gain(strength, seed)` is `target`.

    The strength is updated after every run, so a poor guess costs only one. The estimate pools the
    latest run of each seed, and a seed is run again only if the strength has moved far from it. So
    the runs that refine the strength also bring the standard error within `RELATIVE_TOLERANCE`.
    """
    trials: dict[int, list[_Trial]] = defaultdict(list)
    strength = 1.0
    seed = SEEDS[0]
    for _ in range(MAX_TRIALS):
        trials[seed].append(_Trial(strength, simulate_gain(strength, seed)))
        strengths, gains = np.transpose([seed_trials[-1] for seed_trials in trials.values()])
        n_seeds = len(gains)
        mean_strength = float(strengths.mean())
        gain = float(gains.mean())
        residuals = gains - gain * strengths / mean_strength
        error = residuals.std(ddof=1) / n_seeds**0.5 if n_seeds >= MIN_SEEDS else np.inf
        if gain > 0:
            # A gain saturates like the probability of a click, so this is a Newton step on the
            # reciprocals of the gain and the strength.
            divisor = 1 + (gain / target - 1) / _estimate_elasticity(trials[SEEDS[0]])
            strength = min(MAX_STRENGTH, mean_strength / max(divisor, 1 / MAX_STEP_RATIO))

        ratios = _compute_ratios(strengths, strength)
        if ratios.max() > MAX_POOL_RATIO:
            seed = SEEDS[np.argmax(ratios > MAX_POOL_RATIO)]
        elif error >= RELATIVE_TOLERANCE * gain and n_seeds < len(SEEDS):
            seed = SEEDS[n_seeds]
        elif gain <= 0 or (mean_strength == MAX_STRENGTH and gain < target):
            break
        elif abs(target / gain - 1) < 2 * RELATIVE_TOLERANCE:
            return StrengthSearch(strength, gain)
        else:
            seed = SEEDS[ratios.argmax()]
    return StrengthSearch(None, gain)


def _estimate_elasticity(trials: list[_Trial]) -> float:
    """Estimate the elasticity of the gain at the last of `trials`, which share a seed.

    The secant goes to the farthest strength, where noise affects its slope least.
    """
    last = trials[-1]
    ratios = _compute_ratios(np.array([trial.strength for trial in trials]), last.strength)
    farthest = trials[ratios.argmax()]
    if ratios.max() < MIN_SECANT_RATIO or min(last.gain, farthest.gain) <= 0:
        return 1.0
    elasticity = (last.gain / farthest.gain - 1) / (last.strength / farthest.strength - 1)
    return min(1.0, max(MIN_ELASTICITY, elasticity))


def _compute_ratios(strengths: Floats, reference: float) -> Floats:
    """Return the factor, at least 1, by which each of `strengths` differs from `reference`."""
    return np.maximum(strengths / reference, reference / strengths)


def _to_overrides(scenario: Scenario, strength: float) -> dict[str, float]:
    """Scale the slate's gain by `strength`, through the first key that exposures did not fit."""
    assert scenario.fitted
    choice = scenario.consumers.choice
    assert isinstance(choice, LogitChoice)
    estimates = scenario.fitted.parameters.check.get("exposures", {}).get("estimates", {})
    if "consumers.choice.attention" not in estimates:
        values = {"influence": min(1, strength), "attention": choice.attention / max(1, strength)}
    elif choice.conversion and "consumers.choice.conversion" not in estimates:
        values = {"conversion": min(MAX_CONVERSION, choice.conversion * strength)}
    else:
        values = {"displacement": max(0, 1 - (1 - choice.displacement) * strength)}
    return {f"consumers.choice.{key}": float(f"{value:.3g}") for key, value in values.items()}
