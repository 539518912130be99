"""The difference between two strategies as a range, at the scale of the whole shop."""

import math
from typing import NamedTuple

import numpy as np

from market.experiments.comparison.analysis import StudyAnalysis
from market.experiments.result import ExperimentMetadata
from market.fitting.history_summary import HistorySummary
from market.statistics import ALPHA, PairedDifference, Prediction, predict_draw
from strategies._utils.arrays import Floats

# The metrics that are sums over consumers and steps, so that they have a total for a period.
COUNT_TOTALS = ("purchases", "units", "clicks")


class Gain(NamedTuple):
    """A difference's range over the draws, or its mean's interval if nothing was drawn.

    Attributes:
        absolute: In the metric's units. A sum over consumers is a total over the measured steps.
        relative: As a fraction of the control, or None if that has no meaning.
    """

    absolute: Prediction
    relative: Prediction | None


def estimate_gain(analysis: StudyAnalysis, values: Floats, treatment: int, control: int) -> Gain:
    """Compare two conditions on `values`, which has shape `(n_conditions, n_seeds)`."""
    difference = PairedDifference(values[treatment], values[control], analysis.comparison_count)
    if analysis.draws:
        absolute = predict_draw(difference.differences)
        relative = predict_draw(difference.ratios)
    else:
        absolute = Prediction(*difference.absolute, coverage=1 - ALPHA)
        relative = Prediction(*difference.relative, coverage=1 - ALPHA)
    return Gain(absolute, None if math.isnan(relative.median) else relative)


def compute_shop_totals(analysis: StudyAnalysis, metric: str) -> Floats:
    """Return each run's total of a sum over consumers, `(n_conditions, n_seeds)`.

    If the study took a sample of a fitted market's consumers, the total is that of all of them.
    """
    metadata = analysis.result.metadata
    totals = analysis.get_run_values(metric) * analysis.steps.length
    history = get_history_summary(metadata)
    if history is None:
        return totals
    consumers = metadata.scenario["consumers"]
    scale = max(1, history["consumer_count"] / consumers["count"])
    # Newcomers arrive at their own rate, which the user may or may not have lowered in proportion.
    rates = {
        name: segment["per_step"]
        for name, segment in consumers["segments"].items()
        if segment.get("per_step")
    }
    if not rates:
        return scale * totals
    arrival_scale = np.clip(history["arrival_rate"] / sum(rates.values()), 1, scale)
    arrival_totals = analysis.steps.length * np.nansum(
        [analysis.get_run_values(metric, name) for name in rates], axis=0
    )
    return np.asarray(scale * (totals - arrival_totals) + arrival_scale * arrival_totals)


def get_history_summary(metadata: ExperimentMetadata) -> HistorySummary | None:
    """Return the summary of a fitted market's history, unless 0.2.0 or earlier fitted it."""
    return (metadata.fit or {}).get("history")
