"""An off-policy study's tables in words."""

from market.experiments import phrases
from market.experiments.off_policy.analysis import TRUTH_LABELS, OffPolicyAnalysis
from market.formatting import format_number
from market.measures.aggregation import Window
from market.statistics import PairedDifference, classify_difference, read_estimate


def format_verdict(analysis: OffPolicyAnalysis) -> str:
    """Describe the true values, and how well the estimators recover them."""
    result = analysis.result
    paragraphs = []
    if analysis.truths["same_requests"].count() > 1:
        paragraphs += [_format_winner(analysis, truth) for truth in TRUTH_LABELS]
    paragraphs += [_format_target(analysis, index) for index in range(len(analysis.targets))]
    window = Window(*result.design.window)
    paragraphs.append(f"The logger is {result.design.logger}, and values are for {window}.")
    paragraphs += phrases.format_failure_count(result)
    return "\n".join(paragraphs)


def _format_winner(analysis: OffPolicyAnalysis, truth: str) -> str:
    rows = analysis.winners.filter(truth=truth)
    setting = TRUTH_LABELS[truth].capitalize()
    if (winner := rows["winner"][0]) is None:
        return f"{setting}, we cannot separate the best targets, so there is no winner to pick."
    shares = ", ".join(
        f"{estimator} {format_number(share, percent=True)}"
        for estimator, share in rows.select("estimator", "picks_winner").iter_rows()
    )
    return f"{setting}, {winner} is best. The share of logs that say so: {shares}."


def _format_target(analysis: OffPolicyAnalysis, index: int) -> str:
    target = analysis.targets[index]
    truths = analysis.truths.row(index, named=True)
    reasons = analysis.result.values.filter(condition=index, estimator="ips")["withheld"]
    if (true_value := truths["same_requests"]) is None:
        reason = f"; on the first, {reasons.drop_nulls()[0]}" if reasons.count() else ""
        return f"{target} has no value in any run{reason}."
    shift = PairedDifference(
        analysis.get_values("deployed")[index], analysis.get_values("same_requests")[index]
    )
    caveat = "" if classify_difference(shift.absolute).is_conclusive else ", which may be chance"
    text = (
        f"{target} earns {read_estimate(truths, 'same_requests')} {analysis.unit} on the logger's "
        "requests. Deployed, and learning from its own data, its value is "
        f"{phrases.format_difference(shift)}{caveat}."
    )
    if reasons.count():
        text += (
            f" Its estimates were withheld on {reasons.count()} of {len(reasons)} logs; "
            f"on the first, {reasons.drop_nulls()[0]}."
        )
    if reasons.has_nulls() and true_value:
        errors = []
        rows = analysis.summary.filter(truth="same_requests", strategy=target).drop_nulls("error")
        for row in rows.iter_rows(named=True):
            error = format_number(row["error"] / true_value, percent=True)
            is_biased = classify_difference(read_estimate(row, "bias")).is_conclusive
            errors.append(f"{row['estimator']} {error}{' (biased)' if is_biased else ''}")
        text += f" The typical errors, as shares of the first value: {', '.join(errors)}."
    return text
