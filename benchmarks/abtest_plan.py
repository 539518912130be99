"""Print the tables in docs/results/abtest.md that check a test plan.

python -m benchmarks.abtest_plan real HISTORY CUTOFF_STEP
python -m benchmarks.abtest_plan shared|interleaved SHOP SEED_COUNT
"""

import sys
from collections.abc import Iterator

import attrs
import numpy as np
import polars as pl
from scipy import stats

import market
from benchmarks.measurement import print_header, print_row
from market.experiments.ab_test.plan import PlannedTest
from market.experiments.traffic.history import CAPPED_REVENUE, ConsumerHistory
from market.experiments.traffic.variance import (
    PlanDesign,
    apply_cuped,
    compute_covariates,
    measure_dataset,
)
from market.fitting.dataset import read_dataset
from market.formatting import format_interval
from market.statistics import ALPHA, estimate_proportion, get_power_multiplier

SPLIT_COUNT = 2000
WEEK_COUNTS = 4, 8, 24
# No split detects a realistic effect in the public shops, so the slate is made far stronger.
STRONG_SLATE = {
    "consumers.choice.influence": 1.0,
    "consumers.choice.attention": 10.0,
    "consumers.choice.displacement": 0.0,
}
CASES = {"shared": ("none", "popular", STRONG_SLATE), "interleaved": ("random", "popular", {})}
SAMPLE_FRACTION = 0.25
PILOT_SEEDS = range(1000, 1008)


def check_real_orders(directory: str, cutoff: int) -> None:
    """Plan from the steps through `cutoff`, and split the consumers of the later ones at random."""
    dataset = read_dataset(market.read_log(directory))
    train = attrs.evolve(dataset.select_rows(dataset.steps <= cutoff), last_step_fraction=1.0)
    traffic = measure_dataset(train)
    history = ConsumerHistory(dataset)
    history.amounts[CAPPED_REVENUE] = history.amounts["revenue"].minimum(traffic.revenue_cap)
    rng = np.random.default_rng(0)
    print_header("Metric", "Weeks", "Design", "Real error", "Planned", "A/A", "Power", "Saved")
    for metric in "revenue", CAPPED_REVENUE:
        for weeks in WEEK_COUNTS:
            length = round(weeks / history.step_weeks)
            starts = range(cutoff, dataset.last_step - length, length)
            errors = []
            for design in PlanDesign.SPLIT, PlanDesign.CUPED:
                planned = float(traffic.curves[metric][design].predict(weeks)) ** 0.5
                tests = [
                    test
                    for start in starts
                    for test in split_consumers(
                        history,
                        metric,
                        design,
                        range(start, start + length),
                        planned,
                        rng,
                        SPLIT_COUNT // len(starts),
                    )
                ]
                estimates, false_positives, detections = np.array(tests).T
                errors.append(estimates.std())
                shares = errors[-1], planned, false_positives.mean(), detections.mean()
                saved = 1 - (errors[-1] / errors[0]) ** 2
                print_row(metric, str(weeks), design, *(f"{x:.1%}" for x in (*shares, saved)))


def split_consumers(
    history: ConsumerHistory,
    metric: str,
    design: PlanDesign,
    steps: range,
    planned_error: float,
    rng: np.random.Generator,
    split_count: int,
) -> Iterator[tuple[float, bool, bool]]:
    """Yield each A/A estimate, its significance, and that with the detectable effect added to B."""
    is_known = history.sum_steps("purchases", 0, steps.stop) > 0
    values = history.sum_steps(metric, steps.start, steps.stop)[is_known]
    covariates = history.compute_covariate(metric, steps.start)[is_known]
    detectable = effect = get_power_multiplier(np.inf) * planned_error
    for _ in range(50):  # the effect scales B's standard deviation too
        effect = detectable * np.sqrt((1 + (1 + effect) ** 2) / 2)
    for _ in range(split_count):
        is_b = rng.random(len(values)) < 0.5
        difference, p_value = compare_arms(values, covariates, is_b, design)
        raised = np.where(is_b, values * (1 + effect), values)
        raised_difference, raised_p_value = compare_arms(raised, covariates, is_b, design)
        is_detected = raised_difference > 0 and raised_p_value < ALPHA
        yield difference / values.mean(), p_value < ALPHA, is_detected


def compare_arms(
    values: np.ndarray, covariates: np.ndarray, is_b: np.ndarray, design: PlanDesign
) -> tuple[float, float]:
    """Return B's mean minus A's, and the p-value of Welch's t-test."""
    if design == PlanDesign.CUPED:
        values = apply_cuped(values, covariates[:, None])
    a, b = ((arm.mean(), arm.std(ddof=1), len(arm)) for arm in (values[~is_b], values[is_b]))
    return b[0] - a[0], stats.ttest_ind_from_stats(*b, *a, equal_var=False).pvalue


def check_simulated_shop(path: str, case: str, seed_count: int) -> None:
    """Plan from a sample of the shop, and run each test on the whole shop for its planned weeks."""
    a, b, overrides = CASES[case]
    shop = market.load_scenario(path, overrides)
    arrival_rate = shop.consumers.segments["new"].per_step
    sample = {
        "consumers.count": round(SAMPLE_FRACTION * shop.consumers.count),
        "consumers.segments.new.per_step": SAMPLE_FRACTION * arrival_rate,
    }
    options = {"designs": [case], "splits": [0.5], "seeds": PILOT_SEEDS, "jobs": 1}
    plan = market.abtest(shop, a, b, values=sample, **options).plan
    is_interleaved = case == "interleaved"
    designs = [PlanDesign.INTERLEAVED] if is_interleaved else [PlanDesign.SPLIT, PlanDesign.CUPED]
    tests = [test for test in plan.tests if test.design in designs and test.is_feasible]
    lengths = [round(test.weeks / plan.traffic.step_weeks) for test in tests]
    site = {
        "steps": max(lengths),
        "site.arms": {"A": {"strategy": a}, "B": {"strategy": b}},
        "site.interleaved": is_interleaved,
    }
    covariates = {test.metric: compute_covariates(shop, test.metric) for test in tests}
    detections = []
    for seed in range(seed_count):
        log = market.run(shop, values=site, seed=seed)
        detections.append(
            [
                detect_effect(log, test, length, covariates[test.metric], plan.traffic.revenue_cap)
                for test, length in zip(tests, lengths, strict=True)
            ]
        )
    print_header("Design", "Metric", "Effect", "Weeks", "Power")
    for test, outcomes in zip(tests, np.transpose(detections), strict=True):
        effect = format_interval(test.effect, decimals=1, percent=True)
        power = format_interval(estimate_proportion(outcomes), percent=True)
        print_row(test.design, test.metric, effect, f"{test.weeks:.0f}", power)


def detect_effect(
    log: market.Log, test: PlannedTest, length: int, covariates: np.ndarray, cap: float
) -> bool:
    """Return whether the first `length` steps show a significant effect of the planned sign."""
    sales = log.purchases.filter(pl.col("step").is_between(1, length))
    revenue = pl.col("price") * pl.col("quantity")
    if test.design == PlanDesign.INTERLEAVED:
        sales = sales.join(log.impressions, ["step", "consumer", "item"])
        amount = pl.when(team="B").then(revenue).otherwise(-revenue).sum()
    else:
        amount = {
            "revenue": revenue.sum(),
            CAPPED_REVENUE: revenue.sum().clip(upper_bound=cap),
            "purchases": pl.len(),
        }[test.metric]
    visits = sales.group_by("step", "consumer").agg(amount=amount)
    is_known = log.consumers["joined"].to_numpy() <= length
    values = np.bincount(visits["consumer"], visits["amount"], len(is_known))[is_known]
    if test.design == PlanDesign.INTERLEAVED:
        difference, p_value = stats.ttest_1samp(values, 0)
    else:
        consumers = log.consumers.filter(is_known)
        history = pl.Series(covariates).gather(consumers["history_consumer"]).fill_null(0)
        is_b = (consumers["arm"] == "B").to_numpy()
        difference, p_value = compare_arms(values, history.to_numpy(), is_b, test.design)
    return difference * test.effect.mean > 0 and p_value < ALPHA


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["real", directory, cutoff]:
            check_real_orders(directory, int(cutoff))
        case [case, path, seed_count] if case in CASES:
            check_simulated_shop(path, case, int(seed_count))
        case _:
            sys.exit(__doc__)
