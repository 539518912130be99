"""The variances that a history gives, against random splits of the orders that follow it."""

import attrs
import numpy as np
import pytest
from scipy import stats

from market.experiments.traffic.history import CAPPED_REVENUE, ConsumerHistory
from market.experiments.traffic.variance import (
    PlanDesign,
    VarianceCurve,
    apply_cuped,
    measure_dataset,
)
from tests.market.experiments.orders import make_dataset, sample_orders


@pytest.mark.parametrize(("step", "steps_per_week"), [("1w", 1), ("1d", 7)])
@pytest.mark.parametrize("weeks", [2, 20])
def test_curves_predict_the_variance_of_later_aa_tests(step, steps_per_week, weeks):
    rng = np.random.default_rng(0)
    revenue = sample_orders(rng, (40 + weeks) * steps_per_week, steps_per_week)
    train, test = np.hsplit(revenue, [40 * steps_per_week])
    curves = measure_dataset(make_dataset(train, step)).curves["revenue"]
    values = test.sum(axis=1)
    adjusted = apply_cuped(values, train.sum(axis=1, keepdims=True))
    is_b = rng.random((1000, len(values))) < 0.5
    for design, outcomes in (PlanDesign.SPLIT, values), (PlanDesign.CUPED, adjusted):
        effects = is_b @ outcomes / is_b.sum(axis=1) - ~is_b @ outcomes / (~is_b).sum(axis=1)
        expected = np.var(effects / values.mean())
        assert curves[design].predict(weeks) == pytest.approx(expected, rel=0.2)


def test_split_has_the_variance_floor_of_the_consumers_rates():
    revenue = sample_orders(np.random.default_rng(0), 40)
    curves = measure_dataset(make_dataset(revenue)).curves["revenue"]
    rates = stats.beta(1, 3)
    expected = 4 * rates.var() / rates.mean() ** 2 / len(revenue)
    assert curves[PlanDesign.SPLIT].persistent == pytest.approx(expected, rel=0.2)
    assert curves[PlanDesign.CUPED].persistent < expected / 3


def test_switchback_has_the_variance_of_the_weekly_totals():
    levels = np.resize([0.9, 1.1], 12)
    curve = measure_dataset(make_dataset(np.tile(levels, (5, 1)))).curves["revenue"]
    assert curve[PlanDesign.SWITCHBACK].predict(8) == pytest.approx(0.2**2 / 4)


def test_incomplete_last_step_is_not_measured():
    revenue = sample_orders(np.random.default_rng(0), 13)
    dataset = attrs.evolve(make_dataset(revenue), last_step_fraction=0.2)
    expected = measure_dataset(make_dataset(revenue[:, :-1]))
    assert measure_dataset(dataset).curves["revenue"] == expected.curves["revenue"]


def test_short_history_has_no_profile():
    revenue = sample_orders(np.random.default_rng(0), 55)
    assert measure_dataset(make_dataset(revenue, "1d")) is None


def test_cap_applies_to_a_visit_and_not_to_a_purchase():
    dataset = make_dataset(np.arange(1.0, 102)[:, None])
    history = ConsumerHistory(dataset.select_rows(np.repeat(np.arange(101), 2)))
    assert history.revenue_cap == 200
    assert history.sum_steps(CAPPED_REVENUE, 0, 1)[-3:].tolist() == [198, 200, 200]


def test_cuped_keeps_the_mean_and_skips_missing_covariates():
    covariates = np.array([[1, np.nan], [2, np.nan], [3, np.nan], [np.nan, np.nan]])
    assert apply_cuped(np.array([2.0, 4, 6, 9]), covariates) == pytest.approx([4, 4, 4, 9])


def test_curve_recovers_both_terms():
    weeks = np.array([1.0, 3, 9])
    curve = VarianceCurve.from_measurements(weeks, 0.5 + 4 / weeks)
    assert attrs.astuple(curve) == pytest.approx((0.5, 4))
