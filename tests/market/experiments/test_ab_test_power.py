"""The size that an A/B test predicts, against the power of independent tests of that size."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from market.experiments.ab_test.analysis import ABTestAnalysis
from market.experiments.ab_test.design import ALL_A, ALL_B, FIRST_TEST, ABTestDesign
from market.experiments.ab_test.power import estimate_required_pairs, estimate_required_steps
from market.experiments.result import ExperimentMetadata, ExperimentResult

CONSUMER_COUNT = 400
SEED_COUNT = 4000


def sample_tests(rng, design, consumer_count, seed_deviation, noise):
    """Sample each seed's effect, with mean 1, and the arms of a test on normal outcomes."""
    effects = rng.normal(1, seed_deviation, SEED_COUNT)
    is_paired = design == "interleaved"
    size = int(consumer_count if is_paired else consumer_count // 2)
    arms = {}
    for arm, mean, deviation in ("A", 0, 0 if is_paired else noise), ("B", effects, noise):
        arms[arm] = {
            "mean": rng.normal(mean, deviation / np.sqrt(size), SEED_COUNT),
            "variance": deviation**2 * rng.chisquare(size - 1, SEED_COUNT) / (size - 1),
            "n": size,
        }
    return effects, arms


def predict_consumers(design, effects, arms):
    rows = [
        {"condition": ALL_A, "arm": "", "mean": np.zeros(SEED_COUNT)},
        {"condition": ALL_B, "arm": "", "mean": effects},
        *({"condition": FIRST_TEST, "arm": arm} | columns for arm, columns in arms.items()),
    ]
    constants = {"seed": range(SEED_COUNT), "length": 1, "cuped": False}
    result = ExperimentResult(
        name="normal",
        design=ABTestDesign(
            a="a",
            b="b",
            objective="clicks",
            lower_is_better=False,
            designs=[(design, 0.5)],
            lengths=[1],
            first_step=1,
            before=0,
            consumers=CONSUMER_COUNT,
            period=None,
        ),
        seeds=list(range(SEED_COUNT)),
        runs=[],
        values=pl.concat([pl.DataFrame(row | constants) for row in rows], how="diagonal"),
        metadata=ExperimentMetadata(scenario={}, versions={}),
    )
    return ABTestAnalysis(result).summary["consumers_needed"].item()


@pytest.mark.parametrize("design", ["shared", "interleaved"])
@pytest.mark.parametrize(("seed_deviation", "noise"), [(0, 5), (0.6, 5), (0, 1.2)])
@pytest.mark.slow
def test_predicted_consumers_give_the_nominal_power(design, seed_deviation, noise):
    rng = np.random.default_rng(0)
    pilot = sample_tests(rng, design, CONSUMER_COUNT, seed_deviation, noise)
    _, arms = sample_tests(rng, design, predict_consumers(design, *pilot), seed_deviation, noise)
    a, b = ((arm["mean"], np.sqrt(arm["variance"]), arm["n"]) for arm in arms.values())
    test = stats.ttest_ind_from_stats(*b, *a, equal_var=False)
    power = np.mean((test.pvalue < 0.05) & (test.statistic > 0))
    assert power == pytest.approx(0.8, abs=0.04)


def test_no_size_suffices_if_the_winner_varies_between_seeds():
    pilot = sample_tests(np.random.default_rng(0), "shared", CONSUMER_COUNT, 2, 5)
    assert predict_consumers("shared", *pilot) == np.inf


@pytest.mark.parametrize("measured_count", [2, 6])
def test_required_pairs_match_the_noncentral_t_distribution(measured_count):
    count = estimate_required_pairs(measured_count, 0.5, 1 / measured_count)
    power = stats.nct.sf(stats.t.ppf(0.975, count - 1), count - 1, 0.5 * np.sqrt(count))
    assert power == pytest.approx(0.8, abs=0.015)


def test_required_steps_follow_the_variance_model():
    steps = np.array([1.0, 2, 5, 10, 20])
    detectable = np.sqrt(0.5 + 100 / steps)
    ones = np.ones(5)
    assert estimate_required_steps(steps, 1.01 * ones, detectable) == np.ceil(100 / (1.01**2 - 0.5))
    assert estimate_required_steps(steps, -4 * ones, detectable) == 7
    assert estimate_required_steps(steps, 0.7 * ones, detectable) == np.inf
