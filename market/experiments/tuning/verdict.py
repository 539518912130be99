"""The outcome of tuning in words. Every gain that it states is from the held-out seeds."""

import polars as pl

from market.experiments.comparison import verdict as study_verdict
from market.experiments.comparison.analysis import StudyAnalysis
from market.experiments.comparison.findings import build_findings
from market.experiments.phrases import format_difference
from market.experiments.tuning.space import ParameterRange
from market.experiments.tuning.trials import SearchRecord, TrialState
from market.formatting import format_count, format_list, format_number
from market.statistics import PairedDifference, Significance, classify_difference

UNTUNED_LABEL = "untuned"
TUNED_LABEL = "tuned"
BOUND_MARGIN = 0.05  # a value within this fraction of its range from a bound is near it


def compute_gain(analysis: StudyAnalysis) -> PairedDifference:
    """Return the tuned strategy's difference from the untuned one, in the held-out study."""
    values = analysis.get_run_values(analysis.objective)
    tuned, untuned = (
        values[analysis.design.find_condition(label, None)]
        for label in (TUNED_LABEL, UNTUNED_LABEL)
    )
    return PairedDifference(tuned, untuned)


def format_headlines(analysis: StudyAnalysis, search: SearchRecord, spec: str) -> list[str]:
    """Return the held-out gain of the best trial, whose spec is `spec`, and what follows."""
    gain = compute_gain(analysis)
    significance = classify_difference(gain.absolute, analysis.lower_is_better)
    if significance is Significance.NO_VALUE:
        return [f"The held-out seeds give no comparison with {search.strategy}."]
    average = study_verdict.format_averaging(analysis)
    measurement = (
        f"On {format_count(len(gain.differences), 'seed')} that the search never saw, the best "
        f"trial's {study_verdict.format_objective(analysis)} is {format_difference(gain)} than "
        f"that of {search.strategy}{average}."
    )
    if significance is Significance.BETTER:
        return [measurement, f"Use this spec: {spec}"]
    return [measurement, f"That shows no gain, so keep {search.strategy}."]


def format_remarks(
    analysis: StudyAnalysis, search: SearchRecord, trials: pl.DataFrame
) -> list[str]:
    """Return a paragraph on the search, and then the verdict of the held-out study."""
    best_trial = trials.row(by_predicate=pl.col("trial") == search.best_trial, named=True)
    state_counts = dict(trials["state"].value_counts().rows())
    sentences = [
        f"The search tried {format_list(list(map(_format_range, search.ranges)))} in "
        f"{format_count(len(trials), 'trial')}, on up to {format_count(len(search.seeds), 'seed')}."
    ]
    if count := state_counts.get(TrialState.PRUNED):
        sentences.append(f"It stopped {count} of them early.")
    if count := state_counts.get(TrialState.NO_VALUE):
        sentences.append(
            f"{count} gave no {analysis.objective}, because a run failed or the site's fallback "
            "filled most positions."
        )
    sentences.append(f"Its best trial, called {TUNED_LABEL} here, is {best_trial['spec']}.")
    gain = compute_gain(analysis).absolute
    if classify_difference(gain, analysis.lower_is_better) is Significance.BETTER:
        sentences += [
            f"{entry.key} is near an end of its range, so try a wider one if it has valid values."
            for entry in search.ranges
            if not BOUND_MARGIN < entry.normalize_value(best_trial[entry.key]) < 1 - BOUND_MARGIN
        ]
    findings = build_findings(analysis)
    return [
        " ".join(sentences),
        *study_verdict.format_headlines(analysis, findings),
        *study_verdict.format_qualifications(analysis, findings),
    ]


def _format_range(entry: ParameterRange) -> str:
    low, high = (format_number(bound, digits=9) for bound in (entry.low, entry.high))
    kind = "integers" if entry.is_integer else "real numbers"
    scale = ", logarithmic" if entry.is_logarithmic else ""
    return f"{entry.key} from {low} to {high} ({kind}{scale})"
