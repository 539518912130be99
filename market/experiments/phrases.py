"""The phrases that the verdicts of all experiments share."""

import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import polars as pl

from market.experiments.assumptions import (
    MONEY_TOTALS,
    UNSET_LABEL,
    Assumption,
    MoneyAssumptions,
    RevenueBias,
    is_number,
)
from market.experiments.result import ExperimentMetadata, ExperimentResult
from market.formatting import ZERO_TOLERANCE, format_number
from market.log.time_steps import add_steps
from market.measures.aggregation import Window
from market.statistics import MAX_SUGGESTED_SEEDS, POWER, Estimate, PairedDifference, predict_draw
from strategies._utils.arrays import Floats
from strategies.spec import format_value

_REVENUE_BIASES = {
    RevenueBias.FORCED_CHOICE_AND_ZERO_ELASTICITY: (
        "forces a purchase from the slate and has a price sensitivity of zero"
    ),
    RevenueBias.FORCED_CHOICE: "forces a purchase from the slate",
    RevenueBias.ZERO_ELASTICITY: "has a price sensitivity of zero",
}


def format_difference(difference: PairedDifference) -> str:
    """Format as `19.7% ± 0.4% higher`, or in absolute terms if a percentage has no meaning."""
    if abs(difference.absolute.mean) < ZERO_TOLERANCE:
        return "no higher or lower"
    direction = "higher" if difference.absolute.mean > 0 else "lower"
    return f"{_format_magnitude(difference)} {direction}"


def format_unit(metric: str) -> str:
    """Return the suffix that tells a mean amount of money from a verdict's totals."""
    return " per step" if metric in MONEY_TOTALS else ""


def format_money_difference(difference: PairedDifference, step_count: int) -> str:
    """Format a difference per step as its total, as in `2.1% ± 0.3% (7,400 ± 900) more`."""
    total = Estimate(*(value * step_count for value in difference.absolute))
    if abs(total.mean) < ZERO_TOLERANCE:
        return "no more or less"
    sizes = _get_abs_mean_and_half_width(total)
    decimals = _count_decimals(min(sizes))
    amount = " ± ".join(
        format_number(round(size, decimals), min(2, max(0, decimals))) for size in sizes
    )
    if not math.isnan(difference.relative.mean):
        amount = f"{_format_magnitude(difference)} ({amount})"
    return f"{amount} {'more' if total.mean > 0 else 'less'}"


def format_gain_range(difference: PairedDifference, step_count: int | None = None) -> str:
    """Format as `2.1% (7,400), and the 80% range is 0.5% to 4.0% (1,700 to 14,000)`.

    Args:
        difference: The difference on each draw. It is a percentage if that has a meaning.
        step_count: For an amount of money per step, the number of steps in its total.
    """
    columns = []
    if len(ratios := difference.ratios):
        numbers = predict_draw(ratios)[:3]
        decimals = max(1, _count_decimals(max(abs(ratios).max(), ZERO_TOLERANCE**0.5)) - 2)
        columns.append([format_number(number, decimals, percent=True) for number in numbers])
    amounts = predict_draw(difference.differences * (step_count or 1))
    if step_count or not columns:
        columns.append([format_number(number, digits=3) for number in amounts[:3]])
    template = "{} ({})" if len(columns) > 1 else "{}"
    median = template.format(*(column[0] for column in columns))
    bounds = template.format(*(f"{low} to {high}" for _, low, high in columns))
    return _join_range(median, bounds, amounts.coverage)


def format_prediction(values: Floats) -> str:
    """Format draws as `0.412, and the 80% range is 0.380 to 0.455`."""
    median, low, high, coverage = predict_draw(values)
    bounds = f"{format_number(low)} to {format_number(high)}"
    return _join_range(format_number(median), bounds, coverage)


def format_seed_advice(difference: PairedDifference, subject: str = "this effect") -> str:
    """Say whether more seeds would make an inconclusive difference significant."""
    differences = difference.differences
    if len(differences) < 2:
        return "One seed gives no interval; run more."
    if abs(differences).max() < ZERO_TOLERANCE:
        return "The values are equal on every seed, so more seeds will not help."
    required_count = difference.estimate_required_seeds()
    power = f"{format_number(POWER, percent=True)} power to detect {subject}"
    if required_count is None:
        return f"Even {MAX_SUGGESTED_SEEDS:,} seeds would not give {power}."
    extra_count = required_count - len(differences)
    seeds = "seed" if extra_count == 1 else "seeds"
    count = format_number(extra_count, digits=2)
    return f"About {count} more {seeds} would give {power}."


def format_period(metadata: ExperimentMetadata, window: Window) -> str:
    """Format as `From 1 June 2011 to 19 July 2011`, or as `Over steps 1 to 7` without dates."""
    check = metadata.fit_check
    if check is None or not check.starts or not check.step:
        return f"Over {window}"
    elapsed_steps = pl.lit(pl.Series([window.first - 1, window.last]))
    start, end = pl.select(add_steps(check.starts, check.step, elapsed_steps)).to_series()
    end -= timedelta(seconds=1)
    return f"From {start.day} {start:%B %Y} to {end.day} {end:%B %Y}"


def format_revenue_bias(money: MoneyAssumptions | None) -> list[str]:
    """Return a paragraph on why monetary metrics are invalid in this market, if they are."""
    if money is None or money.revenue_bias is None:
        return []
    return [
        f"The choice model {_REVENUE_BIASES[money.revenue_bias]}, so slates of expensive items "
        "inflate revenue. For a verdict on money, use logit or click choice with its defaults."
    ]


def format_assumptions(money: MoneyAssumptions | None) -> list[str]:
    """Return a paragraph on the assumptions of an experiment that draws none, if there are any."""
    if money is None:
        return []
    sentences = [format_held_assumptions(money.assumptions)] if money.assumptions else []
    sentences += format_money_notes(money)
    return [" ".join(sentences)] if sentences else []


def format_held_assumptions(assumptions: list[Assumption]) -> str:
    """Return a sentence that gives the stated value and the distribution of each assumption."""
    entries = [
        f"{name} = {format_key_value(assumption.stated)} ({format_distribution(assumption)})"
        for name, assumption in _shorten_keys(assumptions).items()
    ]
    return (
        "These assumptions are held at one value, so no interval includes their uncertainty: "
        f"{', '.join(entries)}."
    )


def format_distributions(assumptions: list[Assumption]) -> str:
    """Format as `influence (0.1 to 1), model (factors or neighbors)`."""
    entries = _shorten_keys(assumptions).items()
    return ", ".join(f"{name} ({format_distribution(assumption)})" for name, assumption in entries)


def format_distribution(assumption: Assumption) -> str:
    """Format as `0.1 to 1`, as `factors or neighbors`, or as `1.5 with standard error 0.2`."""
    if assumption.error is not None:
        mean = format_key_value(assumption.stated)
        return f"{mean} with standard error {format_key_value(assumption.error)}"
    separator = " to " if assumption.bounds else " or "
    return separator.join(map(format_key_value, assumption.bounds or assumption.choices))


def format_key_value(value: Any, digits: int = 4) -> str:
    """Format the value of a scenario key. A component goes by its class or its kind."""
    if is_number(value):
        return format_number(value, digits=digits)
    if isinstance(value, dict) and "kind" in value:
        return str(value.get("class", value["kind"]))
    return UNSET_LABEL if value is None else format_value(value)


def format_money_notes(money: MoneyAssumptions) -> Iterator[str]:
    """Yield a sentence each on a calibrated lift and on an assumed margin, where they apply."""
    if money.lift:
        share = format_number(money.lift["share"], 1, percent=True)
        yield f"The slate's strength was calibrated so that {money.lift['strategy']} adds {share}."
    if money.is_margin_assumed:
        yield "The history has no margins, so every figure of margin follows from items.margin."


def format_failure_count(result: ExperimentResult[Any]) -> list[str]:
    """Return a paragraph on the failed runs, if there are any."""
    if not result.failures:
        return []
    return [f"{len(result.failures)} of {len(result.runs)} runs failed, and are excluded."]


def _join_range(median: str, bounds: str, coverage: float) -> str:
    if math.isnan(coverage):
        return median
    return f"{median}, and the {format_number(coverage, percent=True)} range is {bounds}"


def _shorten_keys(assumptions: list[Assumption]) -> dict[str, Assumption]:
    """Name each assumption by the last part of its key, unless another shares that."""
    names = [assumption.key.rpartition(".")[2] for assumption in assumptions]
    return {
        name if names.count(name) == 1 else assumption.key: assumption
        for name, assumption in zip(names, assumptions, strict=True)
    }


def _format_magnitude(difference: PairedDifference) -> str:
    """Format the unsigned mean and half-width, with at least two significant digits."""
    is_relative = not math.isnan(difference.relative.mean)
    sizes = _get_abs_mean_and_half_width(
        difference.relative if is_relative else difference.absolute
    ) or [0.0]
    decimals = _count_decimals(max(*sizes, ZERO_TOLERANCE))
    decimals = max(1, decimals - 2) if is_relative else max(0, decimals + 1)
    return " ± ".join(format_number(size, decimals, percent=is_relative) for size in sizes)


def _get_abs_mean_and_half_width(estimate: Estimate) -> list[float]:
    """Return the absolute mean and, if there is an interval, its half-width."""
    sizes = abs(estimate.mean), estimate.high - estimate.mean
    return [size for size in sizes if size > ZERO_TOLERANCE]


def _count_decimals(size: float) -> int:
    """Return the decimals that give `size` two significant digits. They are negative above 99."""
    return 1 - math.floor(math.log10(size))
