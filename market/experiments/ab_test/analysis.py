"""What each simulated A/B test would have concluded, and the size that it needs for 80% power."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from market.experiments.ab_test.design import (
    ALL_A,
    ALL_B,
    CONSUMER_SPLITS,
    FIRST_TEST,
    INTERLEAVED,
    SWITCHBACK,
    TOTAL_PREFIX,
    ABTestDesign,
)
from market.experiments.ab_test.plan import ABTestPlan, build_plan
from market.experiments.ab_test.power import (
    compute_equivalent_effect,
    estimate_required_consumers,
    estimate_required_pairs,
    estimate_required_steps,
)
from market.experiments.result import ExperimentResult
from market.experiments.traffic.variance import TrafficProfile, VarianceCurve
from market.formatting import ZERO_TOLERANCE
from market.simulation.fallback import MAX_FALLBACK_SHARE
from market.statistics import (
    NO_ESTIMATE,
    Estimate,
    PairedDifference,
    Significance,
    classify_difference,
    estimate,
    estimate_proportion,
    get_power_multiplier,
    get_t_critical_value,
)
from strategies._utils.arrays import Floats


class WelchTest(NamedTuple):
    """Welch's t-test of B against A at one length. Each array has shape `(n_seeds,)`."""

    effect: Floats
    variance: Floats  # of `effect`
    degrees_of_freedom: Floats

    @property
    def mean_degrees_of_freedom(self) -> float:
        return estimate(self.degrees_of_freedom).mean

    @property
    def minimum_detectable_effect(self) -> float:
        multiplier = get_power_multiplier(self.mean_degrees_of_freedom)
        return float(multiplier * np.sqrt(estimate(self.variance).mean))


class ABTestAnalysis:
    """The statistics of an A/B test, whose result holds the rows of `measure_arms`."""

    def __init__(self, result: ExperimentResult[ABTestDesign]) -> None:
        self.result = result
        self.design = result.design
        self._lengths: list[int] = result.values["length"].unique().sort().to_list()

    @cached_property
    def summary(self) -> pl.DataFrame:
        """A row for each design, split and test length."""
        rows = []
        for condition, (design, split) in enumerate(self.design.designs, start=FIRST_TEST):
            has_cuped = self.result.values["cuped"].any() and design in CONSUMER_SPLITS
            for cuped in [False, True] if has_cuped else [False]:
                tests = {
                    length: self._run_welch_test(condition, length, cuped)
                    for length in self._lengths
                }
                for length, sizes in self._estimate_required_sizes(design, tests).items():
                    row = {"design": design, "split": split, "cuped": cuped, "length": length}
                    rows.append(row | self._evaluate_test(design, tests[length], length) | sizes)
        return _add_traffic_saved(pl.DataFrame(rows).fill_nan(None))

    @cached_property
    def plan(self) -> ABTestPlan | None:
        """The real tests, unless there is no history or fallback made most of an arm's slates."""
        design = self.design
        if design.traffic is None or self.excessive_fallback_shares:
            return None
        differences = {}
        for column in self.result.values.columns:
            if column.startswith(TOTAL_PREFIX):
                totals = self._pivot_truth(column, design.lengths[-1])
                metric = column.removeprefix(TOTAL_PREFIX)
                differences[metric] = PairedDifference(totals[ALL_B], totals[ALL_A])
        differences[design.objective] = self.get_true_effect(design.lengths[-1])
        return build_plan(
            design.traffic,
            differences,
            a=design.a,
            b=design.b,
            objective=design.objective,
            lower_is_better=design.lower_is_better,
            interleaving=self._scale_interleaving(design.traffic),
        )

    @cached_property
    def excessive_fallback_shares(self) -> dict[str, float]:
        """The share of fallback in each arm's slates, where it exceeds the maximum."""
        if "fallback_share" not in self.result.values:  # formats 1 and 2
            return {}
        runs = self._pivot_truth("fallback_share", self.design.lengths[-1])
        shares = {"A": estimate(runs[ALL_A]).mean, "B": estimate(runs[ALL_B]).mean}
        return {arm: share for arm, share in shares.items() if share > MAX_FALLBACK_SHARE}

    def get_true_effect(self, length: int) -> PairedDifference:
        """Return the difference between the all-B and the all-A runs, through step `length`."""
        means = self._pivot_truth("mean", length)
        return PairedDifference(means[ALL_B], means[ALL_A])

    def _pivot_truth(self, column: str, length: int) -> Floats:
        """Return `column` of the runs without arms, shape `(n_conditions, n_seeds)`."""
        rows = self.result.values.filter(arm="", length=length, cuped=False)
        return self.result.pivot_by_seed(rows, column)

    def _scale_interleaving(self, traffic: TrafficProfile) -> tuple[Estimate, VarianceCurve] | None:
        """Return any interleaved test's relative effect, and its variance at the real traffic.

        No history has that variance, so the simulated one is scaled by the volume of purchases.
        """
        designs = [design for design, _ in self.design.designs]
        step_counts = np.array(self._lengths) - self.design.first_step + 1
        if INTERLEAVED not in designs or len(step_counts) < 2:
            return None
        condition = FIRST_TEST + designs.index(INTERLEAVED)
        tests = [self._run_welch_test(condition, length, cuped=False) for length in self._lengths]
        level = estimate(self.get_true_effect(self._lengths[-1]).control).mean
        if not level > 0:
            return None
        purchases = self._pivot_truth(f"{TOTAL_PREFIX}purchases", self._lengths[-1])[ALL_A]
        real_purchases = traffic.weekly_totals["purchases"] * traffic.step_weeks
        variances = np.array([estimate(test.variance).mean for test in tests]) / level**2
        variances *= estimate(purchases).mean / real_purchases
        is_long = step_counts >= step_counts[-1] / 4
        weeks = step_counts[is_long] * traffic.step_weeks
        curve = VarianceCurve.from_measurements(weeks, variances[is_long])
        return estimate(tests[-1].effect / level), curve

    def _run_welch_test(self, condition: int, length: int, cuped: bool) -> WelchTest:
        rows = self.result.values.filter(condition=condition, length=length, cuped=cuped)
        # Each has shape (2, n_seeds), with A first.
        means, variances, sizes = (
            np.array(
                [self.result.pivot_by_seed(rows.filter(arm=arm), column)[condition] for arm in "AB"]
            )
            for column in ("mean", "variance", "n")
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            squared_errors = variances / sizes
            variance = squared_errors.sum(axis=0)
            degrees_of_freedom = variance**2 / (squared_errors**2 / (sizes - 1)).sum(axis=0)
        return WelchTest(
            means[1] - means[0], variance, np.where(variance == 0, 1, degrees_of_freedom)
        )

    def _evaluate_test(self, design: str, test: WelchTest, length: int) -> dict[str, Any]:
        """Return the summary's columns on one test's estimate, bias and error rates."""
        truth = self.get_true_effect(length)
        is_valid = ~np.isnan(test.effect + test.variance)
        threshold = get_t_critical_value(test.degrees_of_freedom) * np.sqrt(test.variance)
        rejects = (np.abs(test.effect) > threshold + ZERO_TOLERANCE)[is_valid]
        power = wrong_winner = bias = NO_ESTIMATE
        if classify_difference(truth.absolute).is_conclusive:
            has_true_sign = np.sign(test.effect[is_valid]) == np.sign(truth.absolute.mean)
            power = estimate_proportion(rejects & has_true_sign)
            wrong_winner = estimate_proportion(rejects & ~has_true_sign)
        if design != INTERLEAVED:  # which estimates the direction of the effect, and not its size
            bias = estimate(test.effect - truth.by_seed)
        return {
            "seeds": len(rejects),
            **truth.absolute.under("true_effect"),
            **estimate(test.effect).under("estimate"),
            **bias.under("bias"),
            **power.under("power"),
            "wrong_winner": wrong_winner.mean,
            "rejects": estimate_proportion(rejects).mean,
        }

    def _estimate_required_sizes(
        self, design: str, tests: dict[int, WelchTest]
    ) -> dict[int, dict[str, float]]:
        """Return the summary's planning columns for each length that the user asked for."""
        detectable = np.array([test.minimum_detectable_effect for test in tests.values()])
        effects = self._get_target_effects(design, tests)
        elapsed_steps = self.design.first_step - 1.0
        required_steps = estimate_required_steps(
            np.array(self._lengths) - elapsed_steps, effects, detectable
        )
        required_consumers = np.full(len(tests), np.nan)
        # A switchback uses whole pairs of periods, and more consumers do not add any.
        if design == SWITCHBACK:
            pair_length = 2 * (self.design.period or 1)
            elapsed_pair_count = np.ceil(elapsed_steps / pair_length)
            pair_count = np.ceil((elapsed_steps + required_steps) / pair_length)
            if detectable[-1] > abs(effects[-1]):  # its degrees of freedom grow with its length
                longest = tests[self._lengths[-1]]
                pair_count = elapsed_pair_count + estimate_required_pairs(
                    round(longest.mean_degrees_of_freedom) + 1,
                    effects[-1],
                    estimate(longest.variance).mean,
                )
            required_steps = pair_count * pair_length - elapsed_steps
        elif self.design.consumers:
            degrees_of_freedom = np.array([test.mean_degrees_of_freedom for test in tests.values()])
            required_consumers = estimate_required_consumers(
                self.design.consumers, effects, detectable, degrees_of_freedom
            )
        return {
            length: {
                "smallest_effect": np.nan if design == INTERLEAVED else detectable[index],
                "consumers_needed": required_consumers[index],
                "steps_needed": required_steps,
            }
            for index, length in enumerate(tests)
            if length in self.design.lengths
        }

    def _get_target_effects(self, design: str, tests: dict[int, WelchTest]) -> Floats:
        """Return the effect to detect at each length, discounted for its variance between seeds.

        It is the true effect, or the test's if that is biased. It is NaN where its sign is not the
        true winner's, and unless the longest test clearly agrees with the truth on the winner.
        """
        effects = np.full(len(tests), np.nan)
        longest = tests[self._lengths[-1]]
        truth = self.get_true_effect(self._lengths[-1])
        significance = classify_difference(truth.absolute)
        bias = classify_difference(estimate(longest.effect - truth.by_seed))
        is_unbiased = design != INTERLEAVED and bias == Significance.INCONCLUSIVE
        has_true_winner = classify_difference(estimate(longest.effect)) == significance
        if not significance.is_conclusive or not (is_unbiased or has_true_winner):
            return effects
        for index, (length, test) in enumerate(tests.items()):
            effect = estimate(test.effect).mean
            seed_variance = _compute_variance(test.effect) - estimate(test.variance).mean
            if is_unbiased:
                true_effects = self.get_true_effect(length).differences
                effect = estimate(true_effects).mean
                # An upper bound, which is far less noisy if the test is underpowered.
                seed_variance = min(seed_variance, _compute_variance(true_effects))
            if effect * truth.absolute.mean > 0:
                effects[index] = compute_equivalent_effect(
                    effect, max(seed_variance, 0), test.mean_degrees_of_freedom
                )
        return effects


def _compute_variance(values: Floats) -> float:
    """Return the sample variance without NaN, or 0 for fewer than two values."""
    sample = values[~np.isnan(values)]
    return float(sample.var(ddof=1)) if len(sample) > 1 else 0.0


def _add_traffic_saved(summary: pl.DataFrame) -> pl.DataFrame:
    """Compare CUPED with the unadjusted test, and interleaving with the best consumer split."""
    is_unadjusted = ~pl.col("cuped")
    variance = pl.col("smallest_effect") ** 2
    unadjusted_variance = variance.filter(is_unadjusted).first().over("design", "split", "length")
    consumers = pl.col("consumers_needed").replace(np.inf, None)
    is_split = is_unadjusted & pl.col("design").is_in(CONSUMER_SPLITS)
    best_split_consumers = consumers.filter(is_split).min().over("length")
    traffic_saved = (
        pl.when("cuped")
        .then(1 - variance / unadjusted_variance)
        .when(design=INTERLEAVED)
        .then(1 - consumers / best_split_consumers)
    )
    return summary.with_columns(traffic_saved=traffic_saved.fill_nan(None))
